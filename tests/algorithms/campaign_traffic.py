"""Generators of campaigns and background noise, for the campaign tests and benchmark."""

import numpy as np

from cisa.addresses import format_address
from cisa.algorithms.campaigns.algorithm import CampaignOptions, Campaigns
from cisa.algorithms.contract import Context
from cisa.config import PRIVATE_NETWORKS, Config, parse_networks
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import iter_events
from cisa.records import DAY, SECOND, concatenate_rows
from cisa.synthetic.traffic import hosts, packets
from tests.support import build_records

COMMON_PORTS = [445, 23, 22, 3389, 80, 1433, 8080]
PARTITION_SCHEMES = ("contiguous", "strided", "shuffled")


def build_connections(*traffic):
    """Return the early connection events of the packets in `traffic`."""
    batches = iter_events([build_records(*traffic)], Config(memory_mb=384), InputStats())
    return concatenate_rows([batch.outcome_events.copy() for batch, _ in batches])


def create_detector(memory_bytes=1 << 24):
    return Campaigns(CampaignOptions(), Context(parse_networks(PRIVATE_NETWORKS), DAY, 1, memory_bytes))


def run_detector(detector, records):
    """Pass `records` to `detector`, run one review, and return the findings."""
    findings = list(detector.observe(records))
    findings.extend(detector.review(int(records["time"].max()) + SECOND, False))
    return findings


def detect_member_sets(*traffic, batch_count=1):
    """Run the algorithm without a pipeline. Return the members of each campaign, smallest set first."""
    detector = create_detector()
    latest_findings = {}
    for batch in np.array_split(build_connections(*traffic), batch_count):
        if len(batch):
            for finding in run_detector(detector, batch):
                latest_findings[finding.key] = finding
    return sorted((set(finding.members) for finding in latest_findings.values()), key=len)


def generate_scattered_sources(rng, count):
    return hosts("240.0.0.0", rng.choice(1 << 27, count, replace=False))


def generate_adjacent_sources(rng, count, max_gap=1):
    return hosts("100.64.0.0", rng.integers(1 << 21) + rng.integers(1, max_gap + 1, count).cumsum())


def generate_campaign(
    rng, sources, targets_per_source, scheme="contiguous", *, scan_ports=False, start=0, seconds=60, port=445
):
    """Return the packets and addresses of `sources` that partition a range of hosts, or one host's ports."""
    count = len(sources) * targets_per_source
    if scheme == "strided":
        source_indices = np.arange(count) % len(sources)
    else:
        source_indices = np.arange(count) // targets_per_source
    if scheme == "shuffled":
        source_indices = rng.permutation(source_indices)
    positions = rng.integers(1, max(2, 255 - count)) + np.arange(count)
    target_hosts = "10.2.0.5" if scan_ports else hosts("10.2.0.0", positions)
    target_ports = positions if scan_ports else port
    times = start + rng.uniform(0, seconds, count)
    source_ports = rng.integers(32768, 61000, count)
    traffic = packets(times, sources[source_indices], target_hosts, source_ports, target_ports)
    return traffic, {format_address(*member) for member in sources.tolist()}


def generate_noise(
    rng, sources, host_count, max_targets=3, seconds=80_000, ports=COMMON_PORTS, contiguous=False
):
    """Return packets of independent `sources` that each probe one service on up to `max_targets` hosts.

    The probes of a source are one second apart.
    """
    counts = rng.integers(1, max_targets + 1, len(sources))
    source_indices = np.arange(len(sources)).repeat(counts)
    probe_indices = np.arange(len(source_indices)) - (counts.cumsum() - counts)[source_indices]
    positions = rng.integers(0, host_count, len(source_indices))
    if contiguous:
        positions = (rng.integers(0, host_count, len(sources))[source_indices] + probe_indices) % host_count
    times = rng.uniform(0, seconds, len(sources))[source_indices] + probe_indices
    target_ports = rng.choice(ports, len(sources))[source_indices]
    target_hosts = hosts("10.2.0.1", positions)
    return packets(times, sources[source_indices], target_hosts, 40000 + probe_indices, target_ports)
