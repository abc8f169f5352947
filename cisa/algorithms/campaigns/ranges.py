"""Detection of sources, at any addresses, that partition a range of hosts or ports.

Independent sources that choose targets in one range soon collide, as in the birthday problem. Sources that
share a target list do not. The score is the log-likelihood ratio of these two hypotheses, so background
noise does not raise it, whatever its volume.
"""

import math
from collections.abc import Iterator

import numpy as np

from cisa.algorithms.campaigns.kernels import NEAR_HOSTS, NEAR_PORTS
from cisa.algorithms.campaigns.pairs import Group, PairTable, compute_mode, compute_ranks, iter_runs
from cisa.compiled.kernels import inline, kernel
from cisa.records import Array

MAX_TARGET_GAP = 16  # hosts or ports between consecutive targets
REGION_SIZE = 4096  # hosts or ports; joins the parts of a campaign that are first detected separately
MAX_RANGES_PER_SEARCH = 64  # for hosts and for ports
MAX_GROUPS_PER_RANGE = 4
NOISE_FRACTION = 0.2  # of a campaign's probes, which may come from unrelated sources
ACCEPT_SCORE = 12.0  # odds of 160,000 to 1; raised for a few sources selected from many
REJECT_SCORE = -10.0
STARTS_PER_SEGMENT = 8


def find_range_groups(pairs: PairTable, min_sources: int, min_targets: int) -> Iterator[Group]:
    """Yield groups of sources that partition a range of hosts on one service, or of ports on one host."""
    probes = pairs.probes
    for dimension, positions in (
        (NEAR_HOSTS, probes["dst_lo"]),
        (NEAR_PORTS, probes["port"].astype(np.int64)),
    ):
        rows = pairs.get_candidate_rows(dimension)
        if dimension == NEAR_HOSTS:
            keys = compute_ranks(probes["dst_hi"][rows]) << 24 | pairs.service[rows]
            fixed_field = "port"
        else:
            keys = pairs.host[rows] << 8 | probes["proto"][rows]
            fixed_field = "dst_lo"
        for run in iter_runs(rows, keys, positions[rows], MAX_TARGET_GAP, min_targets, MAX_RANGES_PER_SEARCH):
            if pairs.count_sources(run) < min_sources:
                continue
            for group_rows in _TargetRange(pairs, run, positions[run]).iter_groups(min_sources):
                if not pairs.could_be_scan(group_rows, min_sources, min_targets):
                    continue
                probe = probes[group_rows[0]]
                range_key = (dimension, int(probe["dst_hi"]), int(probe["proto"]), int(probe[fixed_field]))
                blocks = np.unique(positions[group_rows] // REGION_SIZE).tolist()
                yield Group(group_rows, "range", {(*range_key, block) for block in blocks})


class _TargetRange:
    """The sources that probe one range, sorted by first probe time. A subset of them is a boolean mask."""

    def __init__(self, pairs: PairTable, rows: Array, positions: Array) -> None:
        starts, counts = pairs.split_by_source(rows)
        first_seen = np.minimum.reduceat(pairs.first_seen[rows], starts)
        source_order = first_seen.argsort(kind="stable")
        self._first_seen = first_seen[source_order]
        self._counts = counts[source_order]
        self._starts = self._counts.cumsum() - self._counts
        row_order = np.arange(len(rows)) + (starts[source_order] - self._starts).repeat(self._counts)
        self._rows = rows[row_order]
        self._positions = positions[row_order] - positions.min()
        # The positions of each source are in ascending order.
        spans = self._positions[self._starts + self._counts - 1] - self._positions[self._starts]
        self._is_contiguous = (spans < 2 * self._counts) & (self._counts > 1)
        self._width = int(self._positions.max()) + 1

    def iter_groups(self, min_sources: int) -> Iterator[Array]:
        """Yield the rows of each set of sources that partitions the range, highest margin first."""
        unassigned = np.ones(len(self._counts), np.bool_)
        for _ in range(MAX_GROUPS_PER_RANGE):
            results = [
                self._select_members(candidates)
                for candidates in self._iter_profiles(unassigned)
                if candidates.sum() >= min_sources
            ]
            margin, members = max(results, key=lambda result: result[0], default=(-1, unassigned))
            if margin < 0:
                return
            group = self._add_gap_fillers(self._remove_redundant_sources(members), unassigned)
            yield np.sort(self._rows[group.repeat(self._counts)])
            unassigned &= ~members & ~group

    def _iter_profiles(self, unassigned: Array) -> Iterator[Array]:
        """Yield distinct masks of similar sources, to be scored separately: members behave alike."""
        is_multi_target = unassigned & (self._counts > 1)
        yield unassigned & ~is_multi_target
        if is_multi_target.any():
            counts = self._counts[is_multi_target]
            modal_count = compute_mode(counts.repeat(counts))
            profiles = (self._is_contiguous, self._counts == modal_count, self._counts > 3, is_multi_target)
            masks = [profile & is_multi_target for profile in profiles]
            yield from {mask.tobytes(): mask for mask in masks}.values()

    def _select_members(self, candidates: Array) -> tuple[float, Array]:
        """Return the margin over the threshold, and the mask, of the best segment of `candidates`."""
        offsets = np.concatenate(([0], self._counts[candidates].cumsum()))
        visit_ids = np.zeros(self._width, np.int64)
        score, first, last = _find_best_segment(self._get_positions(candidates), offsets, visit_ids)
        members = np.zeros(len(candidates), np.bool_)
        if score < ACCEPT_SCORE:
            return -1, members
        members[np.flatnonzero(candidates)[first : last + 1]] = True
        counts = self._counts[members]
        # A contiguous block of targets counts as about two independent choices, whatever its length.
        positions = self._get_positions(members)
        coverage = min(1, len(positions) / (np.ptp(positions) + 1))
        choices_per_block = np.maximum(2, 1 + coverage * np.log(counts))
        choice_count = np.where(self._is_contiguous[members], choices_per_block, counts).sum()
        if counts.max() == 1 and not self._is_isolated_in_time(members, candidates):
            return -1, members
        threshold = ACCEPT_SCORE + 1.5 * math.log(len(candidates) / len(counts))
        return score * choice_count / counts.sum() - threshold, members

    def _is_isolated_in_time(self, members: Array, candidates: Array) -> bool:
        """Test whether `members` are at least two thirds of the `candidates` that start around their time.

        This rejects a flood that cycles through a range from spoofed addresses: each cycle is a partition.
        """
        start_time, end_time = self._first_seen[members][[0, -1]]
        is_concurrent = candidates & self._starts_between(
            2 * start_time - end_time, 2 * end_time - start_time
        )
        return bool(3 * members.sum() >= 2 * is_concurrent.sum())

    def _starts_between(self, start_time: int, end_time: int) -> Array:
        mask: Array = (self._first_seen >= start_time) & (self._first_seen <= end_time)
        return mask

    def _get_positions(self, sources: Array) -> Array:
        positions: Array = self._positions[sources.repeat(self._counts)]
        return positions

    def _count_hits(self, members: Array) -> Array:
        """Return, for each row, the number of `members` that probed its target."""
        hits_by_position = np.bincount(self._get_positions(members), minlength=self._width)
        hit_counts: Array = hits_by_position[self._positions]
        return hit_counts

    def _remove_redundant_sources(self, members: Array) -> Array:
        """Return the `members` with a target that no other member probed. The rest are unrelated sources."""
        retained: Array = members & np.logical_or.reduceat(self._count_hits(members) == 1, self._starts)
        return retained

    def _add_gap_fillers(self, members: Array, unassigned: Array) -> Array:
        """Add the sources that probed only what `members` left uncovered, such as a smaller last block."""
        if not members.any():
            return members
        start_time, end_time = self._first_seen[members][[0, -1]]
        tolerance = (end_time - start_time) // 4
        is_concurrent = (
            unassigned & ~members & self._starts_between(start_time - tolerance, end_time + tolerance)
        )
        covered = self._get_positions(members)
        min_position = covered.min() - MAX_TARGET_GAP
        max_position = covered.max() + MAX_TARGET_GAP
        is_in_range = (self._positions >= min_position) & (self._positions <= max_position)
        is_gap = is_in_range & (self._count_hits(members) == 0)
        fillers = is_concurrent & np.logical_and.reduceat(is_gap, self._starts)
        # Among many unrelated sources, some fill a gap by chance.
        return members | fillers if 2 * fillers.sum() > is_concurrent.sum() else members


@inline
def _compute_score(probe_count: int, distinct_count: int, width: int) -> float:
    """Return the log-likelihood ratio of coordinated to independent probing of `width` positions."""
    effective_width = width / NOISE_FRACTION
    coordinated = (
        math.lgamma(effective_width + 1)
        - math.lgamma(effective_width - distinct_count + 1)
        + probe_count * math.log(NOISE_FRACTION)
    )
    return coordinated - math.lgamma(width + 1.0) + math.lgamma(width - distinct_count + 1.0)


@inline
def _extend_segment(
    positions: Array, offsets: Array, visit_ids: Array, visit_id: int, start: int, step: int
) -> tuple[float, int, int]:
    """Add sources from `start` in the direction `step`, until the score falls below REJECT_SCORE.

    Return the best score, the source at which it occurred, and the source at which the loop stopped.
    `visit_id` marks visited positions in `visit_ids`, and must be unique to the call.
    """
    best_score = REJECT_SCORE
    best_source = start
    source = start
    probe_count = 0
    distinct_count = 0
    min_position = len(visit_ids)
    max_position = 0
    while 0 <= source < len(offsets) - 1:
        for position in positions[offsets[source] : offsets[source + 1]]:
            probe_count += 1
            distinct_count += visit_ids[position] != visit_id
            min_position = min(min_position, position)
            max_position = max(max_position, position)
            visit_ids[position] = visit_id
        score = _compute_score(probe_count, distinct_count, max_position - min_position + 1)
        if score > best_score:
            best_score = score
            best_source = source
        if score < REJECT_SCORE:
            break
        source += step
    return best_score, best_source, source


@kernel
def _find_best_segment(positions: Array, offsets: Array, visit_ids: Array) -> tuple[float, int, int]:
    """Return the score, first source and last source of the best segment of consecutive sources.

    Source `i` probed `positions[offsets[i]:offsets[i + 1]]`. `visit_ids` is zeroed scratch space.
    """
    best_score = REJECT_SCORE
    first = 0
    last = 0
    start = 0
    while start < len(offsets) - 1:
        score, end, stop = _extend_segment(positions, offsets, visit_ids, start + 1, start, 1)
        if score > best_score:
            best_score = score
            first = start
            last = end
        start += 1 + (stop - start) // STARTS_PER_SEGMENT
    # The starts were sampled coarsely. Refine backward from the best end, then forward from the new start.
    first = _extend_segment(positions, offsets, visit_ids, -1, last, -1)[1]
    best_score, last, _ = _extend_segment(positions, offsets, visit_ids, -2, first, 1)
    return best_score, first, last
