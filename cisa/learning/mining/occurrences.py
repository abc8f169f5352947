"""Kernels that count the minimal occurrences of all episodes of two or three symbols, in one pass each.

An occurrence is minimal if it contains no other. One of (A, B) ends at a B if and only if an A occurred at or
after the previous B. One of (A, B, C) ends at a C if and only if one of (A, B) ended since the previous C.
The symbols are therefore held in a move-to-front list, and each record visits only the symbols up to its own.
"""

from typing import NamedTuple

import numpy as np

from cisa.compiled.kernels import inline, kernel
from cisa.records import Array


class RecencyList(NamedTuple):
    """A move-to-front list of symbols."""

    order: Array  # symbols, most recent first
    last_positions: Array  # per symbol: its latest position, or -1


class FrequentPairs(NamedTuple):
    """The frequent two-symbol episodes, sorted by their second symbol."""

    first_symbols: Array  # per pair
    offsets: Array  # the pairs whose second symbol is `s` are offsets[s]:offsets[s + 1]
    start_positions: Array  # per pair: the start of its latest minimal occurrence
    end_positions: Array  # per pair: the end of that occurrence


def create_recency_list(symbol_count: int) -> RecencyList:
    return RecencyList(np.arange(symbol_count), np.full(symbol_count, -1))


@kernel
def find_window_starts(times: Array, group_ids: Array, window_length: int, out_starts: Array) -> None:
    """Write for each position the first position of the same group that is within `window_length` of it."""
    start = 0
    for position in range(len(times)):
        while group_ids[start] != group_ids[position] or times[position] - times[start] > window_length:
            start += 1
        out_starts[position] = start


@inline
def _move_to_front(recency: RecencyList, symbol: int, position: int) -> None:
    displaced = symbol
    rank = 0
    while recency.order[rank] != symbol:
        recency.order[rank], displaced = displaced, recency.order[rank]
        rank += 1
    recency.order[rank] = displaced
    recency.last_positions[symbol] = position


@kernel
def count_pairs(symbols: Array, window_starts: Array, recency: RecencyList, counts: Array) -> None:
    """Add the minimal occurrences of each episode (A, B) to `counts[B, A]`."""
    for position in range(len(symbols)):
        symbol = symbols[position]
        if symbol >= 0:
            min_position = max(recency.last_positions[symbol], window_starts[position])
            for first_symbol in recency.order:
                if recency.last_positions[first_symbol] < min_position:
                    break
                counts[symbol, first_symbol] += 1
            _move_to_front(recency, symbol, position)


@kernel
def count_triples(
    symbols: Array, window_starts: Array, recency: RecencyList, pairs: FrequentPairs, counts: Array
) -> None:
    """Add the minimal occurrences of each frequent pair followed by a symbol C to `counts[C, pair]`."""
    for position in range(len(symbols)):
        symbol = symbols[position]
        window_start = window_starts[position]
        if symbol >= 0:
            min_position = max(recency.last_positions[symbol], window_start)
            for middle_symbol in recency.order:
                if recency.last_positions[middle_symbol] < min_position:
                    break
                for pair in range(pairs.offsets[middle_symbol], pairs.offsets[middle_symbol + 1]):
                    is_minimal = pairs.end_positions[pair] >= min_position
                    is_in_window = pairs.start_positions[pair] >= window_start
                    counts[symbol, pair] += is_minimal & is_in_window  # branch-free inner loop
            for pair in range(pairs.offsets[symbol], pairs.offsets[symbol + 1]):
                start_position = recency.last_positions[pairs.first_symbols[pair]]
                if start_position >= min_position:
                    pairs.start_positions[pair] = start_position
                    pairs.end_positions[pair] = position
            _move_to_front(recency, symbol, position)


@kernel
def find_minimal_occurrences(
    matches: Array, offsets: Array, window_starts: Array, cursors: Array, out_positions: Array
) -> int:
    """Write one episode's minimal occurrences to the columns of `out_positions`, and return their count.

    `matches[offsets[i]:offsets[i + 1]]` are the positions that match itemset `i`, in ascending order.
    `cursors[i]` must start at `offsets[i]`.
    """
    count = 0
    last_step = len(cursors) - 1
    previous_start = -1
    for index in range(offsets[last_step], offsets[last_step + 1]):
        start = matches[index]
        out_positions[last_step, count] = start
        for step in range(last_step - 1, -1, -1):
            while cursors[step] < offsets[step + 1] and matches[cursors[step]] < start:
                cursors[step] += 1
            start = matches[cursors[step] - 1] if cursors[step] > offsets[step] else -1
            out_positions[step, count] = start
        # If the occurrence is not minimal or exceeds the window, the next one overwrites its column.
        count += (start > previous_start) & (start >= window_starts[matches[index]])
        previous_start = start
    return count
