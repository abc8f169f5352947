"""Traversal of the connection history by any combination of keys.

Each combination has a hash chain through the history's ring buffer: an entry points to the previous one whose
keys hashed to the same bucket. A traversal skips hash collisions, so no result depends on the hash.
"""

import os
from typing import NamedTuple

import numpy as np

from cisa.compiled.index import compute_tag
from cisa.compiled.kernels import inline, kernel
from cisa.features.connections.history import MAX_LOOKBACK
from cisa.records import Array, Row

MAX_NEIGHBOURS = 511  # as in the KDD features; bounds the work per connection during a flood
SRC_HOST, DST_HOST, SERVICE, SRC_PORT = 1, 2, 4, 8
KEY_BITS = {"src_host": SRC_HOST, "dst_host": DST_HOST, "service": SERVICE, "src_port": SRC_PORT}
STILL_OPEN = 1 << 62  # the `close_time` of a connection that was not seen to close
_DURATION_TOLERANCE_MICROSECONDS = 1000  # rounding error of a stored duration

# The data that an end event adds to the history entry at `position`. `values` follows `AveragedField`.
END_ENTRY = np.dtype([("position", "i8"), ("close_time", "i8"), ("values", "f4", 3)], align=True)


class HashChain(NamedTuple):
    key_mask: int
    previous: Array  # by ring slot: the previous position in the same bucket
    heads: Array  # by bucket: the newest position
    secret: Array


class NeighbourQuery(NamedTuple):
    """A time window, a filter on the neighbours in it, and the field to sum over those that match."""

    duration: int  # microseconds
    key_mask: int  # keys that must be equal, in addition to those of the chain
    outcome_mask: int  # bit `outcome` is set if that outcome matches
    service_mask: Array  # by service key
    value_index: int  # into `END_ENTRY["values"]`, or -1 to count only


def create_hash_chain(key_mask: int, size: int) -> HashChain:
    secret = np.frombuffer(os.urandom(32), np.int64).copy()
    return HashChain(key_mask, previous=np.full(size, -1), heads=np.full(size, -1), secret=secret)


@inline
def _compare_keys(left: Row, right: Row) -> int:
    """Return the mask of the keys that are equal in `left` and `right`, without branching."""
    return int(
        SRC_HOST * (left.source == right.source)
        | DST_HOST * ((left.dst_lo == right.dst_lo) & (left.dst_hi == right.dst_hi))
        | SERVICE * (left.service == right.service)
        | SRC_PORT * (left.src_port == right.src_port)
    )


@kernel
def extend_chain(entries: Array, chain: HashChain, start: int, stop: int) -> None:
    """Link the entries at the positions in `range(start, stop)` into `chain`."""
    ring_mask = len(entries) - 1
    key_mask = chain.key_mask
    for position in range(start, stop):
        entry = entries[position & ring_mask]
        source = entry.source if key_mask & SRC_HOST else 0
        host = compute_tag(chain.secret, entry.dst_hi, entry.dst_lo, 0) if key_mask & DST_HOST else 0
        service = np.int64(entry.service) if key_mask & SERVICE else 0
        src_port = np.int64(entry.src_port) if key_mask & SRC_PORT else 0
        bucket = compute_tag(chain.secret, source, host, int(service << 16 | src_port)) & ring_mask
        chain.previous[position & ring_mask] = chain.heads[bucket]
        chain.heads[bucket] = position


@inline
def _has_ended_before(end: Row, anchor_end: Row) -> bool:
    """Return whether `end` is `anchor_end` or precedes it, for every possible batching of the input."""
    return bool(
        anchor_end.close_time == STILL_OPEN
        or end.position == anchor_end.position
        or end.close_time < anchor_end.close_time - _DURATION_TOLERANCE_MICROSECONDS
    )


@kernel
def aggregate_neighbours(
    entries: Array, end_entries: Array, chain: HashChain, query: NeighbourQuery, positions: Array, out: Array
) -> None:
    """Set `out[i]` to the neighbour count, the match count and the sum over matches for `positions[i]`."""
    ring_mask = len(entries) - 1
    for i in range(len(positions)):
        position = positions[i]
        anchor = entries[position & ring_mask]
        anchor_end = end_entries[position & ring_mask]
        stop_position = max(position - MAX_LOOKBACK, -1)
        visited_count = neighbour_count = match_count = 0
        value_sum = 0.0
        while position > stop_position and visited_count < MAX_NEIGHBOURS:
            entry = entries[position & ring_mask]
            if entry.latest < anchor.time - query.duration:
                break
            equal_keys = _compare_keys(entry, anchor)
            if equal_keys & chain.key_mask == chain.key_mask:
                visited_count += 1
                is_in_window = 0 <= anchor.time - entry.time <= query.duration
                neighbour_count += is_in_window
                has_keys = equal_keys & query.key_mask == query.key_mask
                has_outcome = query.outcome_mask >> entry.outcome & 1 > 0
                is_match = is_in_window & has_keys & has_outcome & query.service_mask[entry.service]
                if query.value_index < 0:
                    match_count += is_match
                elif is_match:
                    end = end_entries[position & ring_mask]
                    value = end["values"][query.value_index]
                    if (
                        end.position == position
                        and _has_ended_before(end, anchor_end)
                        and not np.isnan(value)
                    ):
                        match_count += 1
                        value_sum += value
            position = chain.previous[position & ring_mask]
        out[i, 0] = neighbour_count
        out[i, 1] = match_count
        out[i, 2] = value_sum
