"""One intrusion of each connection-level class, as packets, for the demo."""

import numpy as np

from cisa.records import ACK, ICMP, PSH, UDP, Array, Records
from cisa.synthetic.connections import sample_periodic_times
from cisa.synthetic.scenarios import sample_client_ports
from cisa.synthetic.traffic import Hosts, build_replies, build_sessions, hosts, merge_by_time, packets

WATCHLIST = "192.0.2.224/28  # the demo's known command-and-control servers\n"
COMPROMISED_SERVER = "10.2.0.22"

_SEGMENT_BYTES = 1400


def _generate_sessions(
    rng: np.random.Generator, times: Array, src: Hosts, dst: Hosts, port: int, seconds: float = 0
) -> Records:
    """Generate a session at each of `times`, with 1 kB each way, that closes after `seconds`."""
    syns = packets(times, src, dst, sample_client_ports(rng, len(times)), port)
    sessions = build_sessions(syns, 1000, 1000)
    sessions["time"][7 * len(syns) :] += int(seconds * 1e6)  # the last three packets of each close it
    return sessions


def _generate_transfer(start: float, src: str, dst: str, port: int, byte_count: int) -> Records:
    """Generate one 20-second session in which `src` sends `byte_count` bytes."""
    session = build_sessions(packets(start, src, dst, 50000, port))
    session["time"][7:] += 21_000_000
    times = start + np.linspace(0.1, 20, byte_count // _SEGMENT_BYTES)
    segments = packets(times, src, dst, 50000, port, flags=PSH | ACK, payload=_SEGMENT_BYTES)
    return merge_by_time(session, segments, build_replies(segments[::2], ACK))


def generate_tunnels(rng: np.random.Generator) -> Records:
    """Generate a DNS tunnel through a local resolver, and an ICMP tunnel."""
    times = sample_periodic_times(rng, 40_000, 300, 0.5, 0.5)
    ports = sample_client_ports(rng, len(times))
    queries = packets(times, "10.1.8.31", "10.2.0.53", ports, 53, proto=UDP, payload=200)
    sizes = rng.integers(40, 1000, len(times))
    echoes = packets(times + 2000, "10.1.8.32", "192.0.2.150", 8, 7, proto=ICMP, payload=sizes)
    return merge_by_time(queries, build_replies(queries, 0, 260), echoes, build_replies(echoes, 0, 90))


def generate_intrusions() -> Records:
    """Generate guessing that succeeds and what follows it on that server, and three unrelated attacks."""
    rng = np.random.default_rng(2)
    attacker = "203.0.113.60"
    server = COMPROMISED_SERVER
    return merge_by_time(
        _generate_sessions(rng, sample_periodic_times(rng, 10_000, 80, 6, 0.2), attacker, server, 22, 3),
        _generate_transfer(10_600, attacker, server, 22, 60_000),
        _generate_sessions(rng, sample_periodic_times(rng, 11_000, 150, 60, 0.5), server, "192.0.2.44", 443),
        _generate_sessions(rng, 21_000 + 90 * np.arange(7), server, hosts("10.2.1.10", np.arange(7)), 445),
        _generate_transfer(23_000, server, "192.0.2.45", 4444, 12_000_000),
        generate_tunnels(rng),
        _generate_sessions(rng, np.array([50_000]), "10.1.8.33", "192.0.2.230", 443),
    )
