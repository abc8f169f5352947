"""Detection of near-sequential sources with near-identical profiles, as in the stream-analysis paper."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cisa.addresses import Network, is_in_networks
from cisa.algorithms.campaigns.kernels import NEAR_SOURCES
from cisa.algorithms.campaigns.pairs import Group, PairTable, compute_mode, count_distinct, iter_runs
from cisa.records import Array

MAX_ADDRESS_GAP = 8  # between consecutive members
MAX_RUNS_PER_SEARCH = 256
MAX_MEMBERS = 1024
BACKGROUND_RADIUS = 1024  # addresses on each side of a run, used to estimate the background density
MIN_SURPRISAL = math.log(10_000)
ANY_SERVICE = -1
MAJORITY_FRACTION = 0.7
SUPERMAJORITY_FRACTION = 0.9


def find_neighbour_groups(
    pairs: PairTable, home_networks: Sequence[Network], min_sources: int, min_targets: int
) -> Iterator[Group]:
    """Yield groups of sources with adjacent addresses that partition a set of targets."""
    rows = pairs.get_candidate_rows(NEAR_SOURCES)
    probes = pairs.probes
    # Skip outbound probes: internal clients have adjacent addresses, and an egress rule fails them all.
    is_source_internal = is_in_networks(home_networks, probes["src_hi"][rows], probes["src_lo"][rows])
    is_target_internal = is_in_networks(home_networks, probes["dst_hi"][rows], probes["dst_lo"][rows])
    rows = rows[~is_source_internal | is_target_internal]
    target_networks = np.where(probes["dst_hi"] != 0, probes["dst_hi"], probes["dst_lo"])[rows] >> 16
    runs = iter_runs(
        rows, target_networks, pairs.source_key[rows], MAX_ADDRESS_GAP, min_sources, MAX_RUNS_PER_SEARCH
    )
    for run in runs:
        if len(run) < min_targets:
            continue
        group_rows = _remove_unrelated_sources(pairs, run)
        if not pairs.could_be_scan(group_rows, min_sources, min_targets):
            continue
        service = _find_dominant_service(pairs, group_rows)
        if _exceeds_background_density(pairs, group_rows, service) and _partitions_targets(pairs, group_rows):
            blocks = (pairs.source_key[group_rows] >> 8).tolist()
            yield Group(group_rows, "neighbours", {(NEAR_SOURCES, block, service) for block in blocks})


def _find_dominant_service(pairs: PairTable, rows: Array) -> int:
    """Return the service of at least MAJORITY_FRACTION of `rows`, or ANY_SERVICE."""
    service = compute_mode(pairs.service[rows])
    return service if (pairs.service[rows] == service).mean() >= MAJORITY_FRACTION else ANY_SERVICE


def _exceeds_background_density(pairs: PairTable, rows: Array, service: int) -> bool:
    """Test whether the sources of `rows` are significantly denser than nearby sources that probe `service`.

    In an address range with many probing sources, some are adjacent by chance.
    """
    first_key = int(pairs.source_key[rows[0]])
    last_key = int(pairs.source_key[rows[-1]])
    member_count = pairs.count_sources(rows)
    key_range = pairs.source_key[rows[[0, -1]]] + [-BACKGROUND_RADIUS, BACKGROUND_RADIUS]
    nearby_rows = slice(*pairs.source_key.searchsorted(key_range))
    matches_service = (pairs.service[nearby_rows] == service) | (service == ANY_SERVICE)
    nearby_count = count_distinct(pairs.source[nearby_rows][matches_service])
    background_count = 1 + max(0, nearby_count - member_count)
    observed = member_count - 1  # the first member only marks the start of the run
    expected = background_count * (last_key - first_key + 1) / (2 * BACKGROUND_RADIUS)
    surprisal = observed * math.log(observed / expected) - observed + expected  # Poisson tail bound
    return expected < observed < MAX_MEMBERS and surprisal >= MIN_SURPRISAL + 2 * math.log(background_count)


def _remove_unrelated_sources(pairs: PairTable, rows: Array) -> Array:
    """If MAJORITY_FRACTION of the sources probe one service or one host, return only their rows."""
    starts, counts = pairs.split_by_source(rows)
    for column in (pairs.service[rows], pairs.host[rows]):
        matches_mode = np.logical_or.reduceat(column == compute_mode(column), starts)
        if matches_mode.mean() >= MAJORITY_FRACTION:
            return rows[matches_mode.repeat(counts)]
    return rows


def _partitions_targets(pairs: PairTable, rows: Array) -> bool:
    """Test whether the sources of `rows` divide their targets between them with little overlap."""
    starts, counts = pairs.split_by_source(rows)
    # The rows must account for the majority of the members' failures. `failed` covers up to two windows.
    if len(rows) < MAJORITY_FRACTION / 2 * pairs.probes["failed"][rows[starts]].sum():
        return False
    # Peers that mainly probe the group's address range are not a campaign.
    source_keys = pairs.source_key[rows]
    destinations = pairs.probes["dst_lo"][rows]
    if ((destinations >= source_keys[0]) & (destinations <= source_keys[-1])).mean() > 1 / 2:
        return False
    target_count, host_count, service_count = pairs.count_targets(rows)
    if min(host_count, service_count) == 1:
        return 2 * target_count >= len(rows)
    base_count = max(2, int(np.quantile(counts, 1 - SUPERMAJORITY_FRACTION, method="higher")))
    is_balanced = ((counts == base_count) | (counts == base_count + 1)).mean() >= SUPERMAJORITY_FRACTION
    covers_grid = target_count >= MAJORITY_FRACTION * host_count * service_count
    return target_count >= SUPERMAJORITY_FRACTION * len(rows) and bool(is_balanced or covers_grid)
