"""A columnar table of distinct (source, target) pairs. A subset is an ascending array of row indices."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from cisa.records import SECOND, Array, Outcome, take_rows

UNKNOWN_OUTCOME_WEIGHT = 2 / 3  # relative to a failure, for a target whose outcome the input does not show
FLOOD_MIN_SOURCES = 500
FLOOD_SOURCES_PER_SECOND = 15  # below the rate that HOST_QUOTA_PER_MINUTE admits

type Region = tuple[int, ...]  # identifies a block of source addresses, target hosts or target ports


class Group(NamedTuple):
    """A set of coordinated sources that one search detected."""

    rows: Array
    detector: Literal["neighbours", "range"]
    regions: set[Region]  # concurrent groups with a common region belong to the same campaign


class PairTable:
    """Probes aggregated by (source, target) and sorted by source.

    `source`, `host` and `target` are dense ranks. `source_key` is the IPv4 address or the IPv6 /64.
    """

    def __init__(self, probes: Array) -> None:
        source_key = np.where(probes["src_hi"] != 0, probes["src_hi"], probes["src_lo"])
        service = probes["proto"].astype(np.int64) << 16 | probes["port"]
        host = compute_ranks(compute_ranks(probes["dst_lo"]) + len(probes) * compute_ranks(probes["dst_hi"]))
        source = compute_ranks(source_key)
        target = compute_ranks(host << 24 | service)
        pair_key = source * len(probes) + target
        order = pair_key.argsort(kind="stable")
        starts = find_run_starts(pair_key[order])
        rows = order[starts]
        times = probes["time"][order]

        self.probes = take_rows(probes, rows)
        self.source_key = source_key[rows]
        self.source = source[rows]
        self.host = host[rows]
        self.service = service[rows]
        self.target = target[rows]
        self.first_seen = np.minimum.reduceat(times, starts)
        self.last_seen = np.maximum.reduceat(times, starts)
        self.outcome = np.maximum.reduceat(probes["outcome"][order], starts)
        self.is_answered = (self.outcome == Outcome.ACCEPTED) | (self.outcome == Outcome.PERMITTED)

    def get_candidate_rows(self, dimension: int) -> Array:
        """Return the rows whose probe has the NEAR_* bit `dimension`."""
        return np.flatnonzero(self.probes["leads"] & dimension)

    def split_by_source(self, rows: Array) -> tuple[Array, Array]:
        """Return the start index in `rows` and the row count of each source."""
        starts = find_run_starts(self.source[rows])
        ends = np.concatenate((starts[1:], [len(rows)]))
        return starts, ends - starts

    def count_sources(self, rows: Array) -> int:
        return len(find_run_starts(self.source[rows]))

    def count_targets(self, rows: Array) -> tuple[int, int, int]:
        """Return the numbers of distinct targets, hosts and services in `rows`."""
        return (
            count_distinct(self.target[rows]),
            count_distinct(self.host[rows]),
            count_distinct(self.service[rows]),
        )

    def could_be_scan(self, rows: Array, min_sources: int, min_targets: int) -> bool:
        """Test the conditions common to all campaigns: many failed targets, few clients, and no flood."""
        starts, counts = self.split_by_source(rows)
        if len(starts) < min_sources:
            return False
        _, first_indices, target_indices, sources_per_target = np.unique(
            self.target[rows], return_index=True, return_inverse=True, return_counts=True
        )
        is_answered = self.is_answered[rows[first_indices]]
        is_unknown = self.outcome[rows[first_indices]] == Outcome.UNKNOWN
        if 2 * is_answered.sum() > len(first_indices):
            return False
        if (~is_answered & ~is_unknown).sum() + UNKNOWN_OUTCOME_WEIGHT * is_unknown.sum() < min_targets:
            return False
        # An answer is a scan hit only if it is in `rows` and at most two members contacted its target.
        # A source with any other answer is a client.
        is_hit = self.is_answered[rows] & (sources_per_target[target_indices] <= 2)
        hit_counts = np.add.reduceat(is_hit, starts, dtype=np.int64)
        is_client = self.probes["answered"][rows[starts]] > hit_counts
        if is_client.mean() > 1 / 3:
            return False
        span_seconds = np.ptp(self.first_seen[rows]) / SECOND
        has_flood_rate = len(starts) >= max(FLOOD_MIN_SOURCES, FLOOD_SOURCES_PER_SECOND * span_seconds)
        return not (has_flood_rate and (counts == 1).mean() > 1 / 2)


def compute_ranks(values: Array) -> Array:
    """Return the dense rank of each value, starting at 0."""
    return np.unique(values, return_inverse=True)[1]


def find_run_starts(sorted_values: Array) -> Array:
    """Return the index of the first occurrence of each distinct value."""
    return np.concatenate(([True], sorted_values[1:] != sorted_values[:-1])).nonzero()[0]


def compute_mode(values: Array) -> int:
    """Return the most frequent value, or the lowest such value in a tie."""
    sorted_values = np.sort(values)
    remaining_counts = sorted_values.searchsorted(sorted_values, "right") - np.arange(len(sorted_values))
    return int(sorted_values[remaining_counts.argmax()])


def count_distinct(values: Array) -> int:
    return len(set(values.tolist()))


def iter_runs(
    rows: Array, keys: Array, positions: Array, max_gap: int, min_length: int, max_runs: int
) -> Iterator[Array]:
    """Yield subsets of `rows` with equal `keys` and consecutive `positions` at most `max_gap` apart.

    Yield only the `max_runs` longest, and only those with at least `min_length` distinct positions.
    """
    if not len(rows):
        return
    order = np.lexsort((positions, keys))
    rows = rows[order]
    keys = keys[order]
    gaps = np.diff(positions[order]).view(np.uint64)
    is_start = np.append(True, (keys[1:] != keys[:-1]) | (gaps > max_gap))
    starts = np.flatnonzero(is_start)
    ends = np.append(starts[1:], len(rows))
    lengths = np.add.reduceat(is_start | np.append(True, gaps > 0), starts, dtype=np.int64)
    eligible_runs = np.flatnonzero(lengths >= min_length)
    for run in eligible_runs[np.argsort(-lengths[eligible_runs], kind="stable")[:max_runs]].tolist():
        yield np.sort(rows[starts[run] : ends[run]])
