"""Frequent episodes: X ==> Y and X, Y ==> Z, where each itemset matches a later record than the previous.

All itemsets of an episode have the same attributes: the axis, the flag, and any non-essential ones.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from cisa.learning.mining.associations import ItemsetMiner
from cisa.learning.mining.audit import Audit, factorize_rows
from cisa.learning.mining.occurrences import (
    FrequentPairs,
    count_pairs,
    count_triples,
    create_recency_list,
    find_minimal_occurrences,
    find_window_starts,
)
from cisa.learning.mining.patterns import (
    ESSENTIAL_ATTRIBUTES,
    MAX_PATTERNS,
    Focus,
    Itemset,
    Pattern,
    SearchSettings,
    build_limit_error,
)
from cisa.records import SECOND, Array

MAX_SYMBOLS = 2000  # itemsets over the same attributes
MAX_STEPS_PER_RECORD = 5000  # keeps the run time linear in the record count
_MAX_TRIPLE_COUNTERS = 1 << 24


class Timeline:
    """The records sorted by `reference` attributes, then by time. A position is an index in this order."""

    def __init__(self, audit: Audit, reference: Sequence[str]) -> None:
        assert audit.time is not None
        columns = ((audit.attributes[name].codes + 1, audit.attributes[name].size + 1) for name in reference)
        self.reference_ids = factorize_rows(columns, len(audit))[0]  # per record
        # Sorting packed (reference id, row) integers is several times faster than a stable argsort.
        sorted_keys = np.sort(self.reference_ids << 32 | np.arange(len(audit)))
        self.rows = sorted_keys & 0xFFFFFFFF
        self._sorted_reference_ids = sorted_keys >> 32
        self._times = audit.time[self.rows]
        self._window_starts: dict[float, Array] = {}

    @cached_property
    def positions(self) -> Array:
        """The position of each record: the inverse permutation of `rows`."""
        positions = np.empty_like(self.rows)
        positions[self.rows] = np.arange(len(self.rows))
        return positions

    def get_window_starts(self, seconds: float) -> Array:
        """Return for each position the first one with the same reference that is at most `seconds` older."""
        if seconds not in self._window_starts:
            starts = np.empty(len(self.rows), np.int64)
            find_window_starts(self._times, self._sorted_reference_ids, round(seconds * SECOND), starts)
            self._window_starts[seconds] = starts
        return self._window_starts[seconds]

    def find_occurrences(self, matches: Sequence[Array], seconds: float) -> Array:
        """Return the records of one episode's minimal occurrences, indexed by [itemset, occurrence].

        `matches` holds, for each itemset, the positions of the records that match it.
        """
        offsets = np.cumsum([0, *map(len, matches)])
        cursors = offsets[:-1].copy()
        positions = np.empty((len(matches), len(matches[-1])), np.int64)
        window_starts = self.get_window_starts(seconds)
        count = find_minimal_occurrences(np.concatenate(matches), offsets, window_starts, cursors, positions)
        return self.rows.take(positions[:, :count])


def _count_episodes(
    symbols: Array, symbol_count: int, window_starts: Array, min_count: int
) -> Iterator[tuple[list[int], int, int]]:
    """Yield each frequent episode of `symbols`, its count, and the count of its antecedent."""
    if symbol_count > MAX_SYMBOLS:
        raise build_limit_error("itemsets over the same attributes", MAX_SYMBOLS)
    single_counts = np.bincount(symbols + 1, minlength=symbol_count + 1)[1:]
    pair_matrix = np.zeros((symbol_count, symbol_count), np.int64)
    count_pairs(symbols, window_starts, create_recency_list(symbol_count), pair_matrix)
    second, first = np.nonzero(pair_matrix >= min_count)
    pair_count = len(first)
    if not pair_count:
        return
    offsets = np.searchsorted(second, np.arange(symbol_count + 1))
    step_count = pair_matrix.sum(axis=0) @ np.diff(offsets)
    if step_count > MAX_STEPS_PER_RECORD * len(symbols) or pair_count * symbol_count > _MAX_TRIPLE_COUNTERS:
        raise build_limit_error("steps per record", MAX_STEPS_PER_RECORD)
    triple_matrix = np.zeros((symbol_count, pair_count), np.int64)
    pairs = FrequentPairs(first.copy(), offsets, np.full(pair_count, -1), np.full(pair_count, -1))
    count_triples(symbols, window_starts, create_recency_list(symbol_count), pairs, triple_matrix)
    third, pair_indices = np.nonzero(triple_matrix >= min_count)
    if pair_count + len(third) > MAX_PATTERNS:
        raise build_limit_error("episodes", MAX_PATTERNS)

    pair_counts = pair_matrix[second, first]
    pair_episodes = np.column_stack((first, second))
    yield from zip(pair_episodes.tolist(), pair_counts.tolist(), single_counts[first].tolist(), strict=True)
    triple_counts = triple_matrix[third, pair_indices]
    triple_episodes = np.column_stack((pair_episodes[pair_indices], third))
    yield from zip(
        triple_episodes.tolist(), triple_counts.tolist(), pair_counts[pair_indices].tolist(), strict=True
    )


def _iter_symbol_sequences(
    audit: Audit, axis: tuple[str, ...], min_count: int
) -> Iterator[tuple[list[Itemset], Array]]:
    """Yield the frequent itemsets of each attribute set, and for each record the index of its itemset."""
    flag_name, *other_names = audit.attributes
    required = list(dict.fromkeys([*axis, flag_name]))
    optional = [name for name in other_names if name not in ESSENTIAL_ATTRIBUTES and name not in required]
    miner = ItemsetMiner(audit, required + optional, min_count)
    for group in miner.iter_groups(len(required)):
        yield group.itemsets, miner.encode_records(group)


def mine_episode_rules(audit: Audit, search: SearchSettings) -> list[Pattern]:
    """Return the episodes of each focus that have the support and confidence of `search`."""
    record_count = len(audit)
    min_count = search.get_min_count(record_count)
    references = {focus.reference for focus in search.foci}
    timelines = {reference: Timeline(audit, reference) for reference in references}
    rules: dict[Focus, list[Pattern]] = {focus: [] for focus in search.foci}
    for axis in dict.fromkeys(focus.axis for focus in rules):
        foci = [focus for focus in rules if focus.axis == axis]
        axis_references = {focus.reference for focus in foci}
        for itemsets, symbols in _iter_symbol_sequences(audit, axis, min_count):
            sorted_symbols = {reference: symbols[timelines[reference].rows] for reference in axis_references}
            for focus in foci:
                window_starts = timelines[focus.reference].get_window_starts(focus.seconds)
                episodes = _count_episodes(
                    sorted_symbols[focus.reference], len(itemsets), window_starts, min_count
                )
                for episode, count, antecedent_count in episodes:
                    confidence = count / antecedent_count
                    if confidence >= search.confidence:
                        sequence = tuple(itemsets[symbol] for symbol in episode)
                        rules[focus].append(Pattern(sequence, focus, count, count / record_count, confidence))
            if sum(map(len, rules.values())) > MAX_PATTERNS:
                raise build_limit_error("episodes", MAX_PATTERNS)
    return [rule for focus_rules in rules.values() for rule in focus_rules]
