"""A generated day of traffic with several types of scanners, and benign sources that resemble them."""

from collections import defaultdict

import numpy as np

from cisa.addresses import format_address
from cisa.records import ACK, FIN, RST, UDP
from cisa.synthetic.traffic import (
    NO_RESPONSE,
    OPEN,
    RESET,
    build_probes,
    build_sessions,
    hosts,
    merge_by_time,
    packets,
)

DURATION_SECONDS = 20 * 3600
SOURCES_PER_CATEGORY = 20


def generate_labelled_traffic(rng):
    """Return the packets, the scanner addresses by category, and the benign addresses by category."""
    parts = []
    scanners = defaultdict(set)
    benign = defaultdict(set)
    unused_offsets = iter(rng.choice(1 << 22, 100 * SOURCES_PER_CATEGORY, replace=False))

    def allocate_source(categories, category):
        address = hosts("100.64.0.0", [next(unused_offsets)])
        categories[category].add(format_address(*address[0].tolist()))
        return address

    def build_packets(source, targets, ports, count, mean_gap_seconds, **fields):
        start_time = rng.uniform(0, max(1, DURATION_SECONDS - count * mean_gap_seconds))
        times = start_time + np.cumsum(rng.exponential(mean_gap_seconds, count))
        return packets(times, source, targets, rng.integers(32768, 61000, count), ports, **fields)

    def add_attempts(source, targets, ports, count, mean_gap_seconds, *, open_rate):
        syns = build_packets(source, targets, ports, count, mean_gap_seconds)
        failure_rate = 1 - open_rate
        outcomes = rng.choice(
            [OPEN, RESET, NO_RESPONSE], len(syns), p=[open_rate, failure_rate / 2, failure_rate / 2]
        )
        is_open = outcomes == OPEN
        parts.append(build_sessions(syns[is_open]))
        parts.append(build_probes(syns[~is_open], outcomes[~is_open]))

    def sample_subnet(count):
        return hosts("10.0.0.1", 256 * rng.integers(1 << 16) + rng.permutation(254)[:count])

    def sample_internet(count):
        return hosts("240.0.0.0", rng.integers(0, 1 << 27, count))

    def sample_ports(count):
        return 1 + rng.permutation(10_000)[:count]

    for _ in range(SOURCES_PER_CATEGORY):
        source = allocate_source(scanners, "Fast port scans")
        add_attempts(source, sample_subnet(1), sample_ports(200), 200, 0.01, open_rate=0.03)
        source = allocate_source(scanners, "Fast sweeps")
        add_attempts(source, sample_subnet(200), 445, 200, 0.01, open_rate=0.1)
        source = allocate_source(scanners, "Sweeps of a half-full subnet")
        add_attempts(source, sample_subnet(200), 22, 200, 0.1, open_rate=0.5)
        source = allocate_source(scanners, "A probe a minute")
        add_attempts(source, sample_subnet(1), sample_ports(60), 60, 60, open_rate=0.03)
        source = allocate_source(scanners, "A probe every half hour")
        add_attempts(source, sample_subnet(30), 3389, 30, 1800, open_rate=0.05)
        source = allocate_source(scanners, "Scattered sweeps")
        add_attempts(source, sample_internet(150), 23, 150, 1, open_rate=0.03)
        source = allocate_source(scanners, "FIN scans")
        parts.append(build_packets(source, sample_subnet(1), sample_ports(50), 50, 0.05, flags=FIN))

        for _ in range(10):
            source = allocate_source(benign, "Browsers")
            add_attempts(source, sample_internet(80), 443, 80, rng.uniform(0.3, 30), open_rate=0.97)
        source = allocate_source(benign, "NAT addresses")
        add_attempts(source, sample_internet(1000), 443, 1000, 0.1, open_rate=0.95)
        source = allocate_source(benign, "Peer-to-peer clients")
        add_attempts(source, sample_internet(300), 6000 + sample_ports(300), 300, 1, open_rate=0.5)
        source = allocate_source(benign, "Blocked devices")
        add_attempts(source, np.tile(sample_internet(30), (10, 1)), 8883, 300, 10, open_rate=0)
        source = allocate_source(benign, "Monitors")
        add_attempts(source, np.tile(sample_subnet(40), (5, 1)), 9100, 200, 0.5, open_rate=0.95)

        source = allocate_source(benign, "Traceroutes")
        indices = np.arange(45)
        ttls = 1 + indices // 3
        parts.append(
            build_packets(source, sample_internet(1), 33434 + indices, 45, 0.05, proto=UDP, ttl=ttls)
        )

        source = allocate_source(benign, "Backscatter")
        backscatter = build_packets(
            source, sample_subnet(200), 40_000 + sample_ports(200), 200, 1, flags=RST | ACK
        )
        backscatter["src_port"] = 443
        parts.append(backscatter)

    for _ in range(3):
        members = np.concatenate(
            [allocate_source(scanners, "Members of distributed sweeps") for _ in range(80)]
        )
        sources = np.tile(members, (3, 1))
        add_attempts(sources, sample_subnet(240), rng.integers(1024, 9999), 240, 2, open_rate=0.05)
    return merge_by_time(*parts), scanners, benign
