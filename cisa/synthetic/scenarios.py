"""Traffic scenarios with known scanners. External addresses are from documentation and test ranges."""

import numpy as np
from numpy.typing import ArrayLike

from cisa.addresses import format_address
from cisa.records import ACK, FIN, ICMP, PSH, RST, UDP, URG, Array, Records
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

type ScannerLabels = dict[str, str]  # expected class by scanner address


def sample_client_ports(rng: np.random.Generator, count: int) -> Array:
    return rng.integers(32768, 61000, count)


def generate_browsing(rng: np.random.Generator, count: int, client_count: int, seconds: float) -> Records:
    """Generate `count` web sessions from internal clients to random servers with skewed popularity."""
    server_pool = rng.integers(0, 1 << 17, 20_000)
    server_offsets = server_pool[(len(server_pool) * rng.random(count) ** 3).astype(int)]
    src = hosts("10.1.0.1", rng.integers(0, client_count, count))
    dst = hosts("198.18.0.0", server_offsets)
    ports = rng.choice([443, 443, 443, 80], count)
    times = rng.uniform(0, seconds, count)
    return build_sessions(packets(times, src, dst, sample_client_ports(rng, count), ports))


def generate_scans(
    rng: np.random.Generator, count: int, probes_per_scan: int, seconds: float
) -> tuple[Records, ScannerLabels]:
    """Generate `count` scans, alternately port scans and sweeps, over random intervals within `seconds`."""
    scans = []
    labels = {}
    for index, source in enumerate(hosts("100.64.0.1", 257 * np.arange(count))):
        start, end = np.sort(rng.uniform(0, seconds, 2))
        times = np.linspace(start, end, probes_per_scan)
        subnet_offset = 256 * rng.integers(0, 200)
        ports: ArrayLike
        if index % 2:
            label = "ip_scan"
            host_offsets = rng.permutation(max(probes_per_scan, 254))[:probes_per_scan]
            targets = hosts("10.2.0.1", subnet_offset + host_offsets)
            ports = rng.choice([22, 445, 3389])
        else:
            label = "port_scan"
            targets = hosts("10.2.0.1", subnet_offset)
            ports = 1 + rng.permutation(10_000)[:probes_per_scan]
        responses = rng.choice([NO_RESPONSE, RESET, OPEN], probes_per_scan, p=[0.5, 0.45, 0.05])
        scans.append(
            build_probes(packets(times, source, targets, sample_client_ports(rng, 1), ports), responses)
        )
        labels[format_address(*source.tolist())] = label
    return merge_by_time(*scans), labels


def generate_spoofed_syns(
    rng: np.random.Generator, count: int, seconds: float, target: str = "10.3.0.80"
) -> Records:
    """Generate `count` SYNs to `target` from distinct spoofed addresses in the reserved range 240.0.0.0/4."""
    sources = hosts("240.0.0.0", (np.arange(count) * 0x9E3779B1 + rng.integers(1 << 27)) % (1 << 27))
    return packets(np.linspace(0, seconds, count), sources, target, sample_client_ports(rng, count), 80)


def generate_distributed_sweep(
    start: float, members: Array, port: int, probes_per_member: int = 4
) -> Records:
    """Generate a distributed sweep in which `members` probe consecutive hosts round-robin, one per second."""
    indices = np.arange(probes_per_member * len(members))
    return packets(start + indices, members[indices % len(members)], hosts("10.2.0.1", indices), 40000, port)


def _make_times(start: float, count: int, interval: float = 0.005) -> Array:
    return start + interval * np.arange(count)


def _sample_responses(rng: np.random.Generator, default_response: int, count: int) -> Array:
    return rng.choice([default_response, OPEN], count, p=[0.96, 0.04])


def _generate_benign_lookalikes(rng: np.random.Generator, subnet: Array) -> list[Records]:
    """Generate benign traffic that resembles scans."""
    monitoring = build_sessions(
        packets(_make_times(100, 60), "10.1.9.9", subnet[:60], sample_client_ports(rng, 60), 443)
    )
    backscatter = packets(
        _make_times(200, 200), "192.0.2.80", subnet[:200], 443, sample_client_ports(rng, 200), flags=RST | ACK
    )
    traceroute = packets(
        _make_times(300, 30), "192.0.2.33", "10.2.0.5", 50000, 33434 + np.arange(30), proto=UDP, ttl=3
    )
    mail_retries = packets(_make_times(400, 50, 60), "10.1.9.7", "10.2.0.9", sample_client_ports(rng, 50), 25)
    return [monitoring, backscatter, traceroute, build_probes(mail_retries, RESET)]


def _generate_demo_scans(
    rng: np.random.Generator, subnet: Array, ports: Array, seconds: int
) -> list[Records]:
    port_scan = packets(_make_times(1000, 1000), "203.0.113.10", "10.2.0.5", 40000, ports[:1000])
    internal_sweep = packets(_make_times(2000, 254), "10.1.7.23", subnet, 40000, 445)
    ping_sweep = packets(_make_times(3000, 120), "203.0.113.20", subnet[:120], 8, 77, proto=ICMP)
    xmas_scan = packets(
        _make_times(4000, 100), "203.0.113.30", "10.2.0.6", 40000, ports[:100], flags=FIN | PSH | URG
    )
    block_scan = packets(
        _make_times(5000, 600), "203.0.113.40", subnet[:30].repeat(20, 0), 40000, np.tile(ports[:20], 30)
    )
    slow_sweep = packets(_make_times(0, 40, seconds / 40), "203.0.113.50", subnet[:40], 40000, 3389)
    rotating_sources = hosts("2001:db8:bad::1", 999 * np.arange(80))
    ipv6_scan = packets(_make_times(6000, 80), rotating_sources, "2001:db8::5", 40000, ports[:80])
    return [
        build_probes(port_scan, _sample_responses(rng, RESET, 1000)),
        build_probes(internal_sweep, _sample_responses(rng, NO_RESPONSE, 254)),
        ping_sweep,
        xmas_scan,
        block_scan,
        slow_sweep,
        ipv6_scan,
        generate_distributed_sweep(7000, hosts("198.51.100.64", np.arange(24)), 5900),
        generate_distributed_sweep(30_000, hosts("100.64.0.0", rng.integers(0, 1 << 22, 50)), 23),
    ]


def generate_demo_traffic() -> Records:
    """Generate 20 hours of a small network: web clients, benign traffic that resembles scans, and scans."""
    rng = np.random.default_rng(1)
    seconds = 20 * 3600
    ports = 1 + rng.permutation(1024)
    subnet = hosts("10.2.0.1", np.arange(254))
    lookalikes = _generate_benign_lookalikes(rng, subnet)
    scans = _generate_demo_scans(rng, subnet, ports, seconds)
    return merge_by_time(generate_browsing(rng, 5000, 40, seconds), *lookalikes, *scans)
