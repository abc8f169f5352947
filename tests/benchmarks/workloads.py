"""Generated inputs for the benchmarks, cached in a temporary directory between runs."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from cisa.records import UDP
from cisa.synthetic import scenarios, traffic
from cisa.synthetic.pcap import iter_pcap_chunks
from cisa.synthetic.traffic import BASE_TIME_SECONDS, merge_by_time

CACHE_DIRECTORY = Path(tempfile.gettempdir(), "cisa-benchmarks")
PACKETS_PER_BATCH = 1_000_000
HEAVY_TAILED_CLIENT_COUNT = 50_000


def get_cached_file(name, chunks):
    """Return the path of the cached file `name`. If it does not exist, write `chunks` to it first."""
    path = CACHE_DIRECTORY / name
    if not path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        with temporary_path.open("wb") as file:
            file.writelines(chunks)
        temporary_path.rename(path)
    return path


def iter_batches(packet_count, seconds_per_batch, generate_batch):
    for index in range(max(1, packet_count // PACKETS_PER_BATCH)):
        batch = generate_batch(min(packet_count, PACKETS_PER_BATCH))
        batch["time"] += int(index * seconds_per_batch * 1e6)
        yield batch


def _generate_mixed_batch(rng, size):
    scans, _ = scenarios.generate_scans(rng, min(400, size // 1000), max(20, size // 16_000), 60)
    return merge_by_time(scenarios.generate_browsing(rng, (size - len(scans)) // 10, 5000, 60), scans)


def generate_mixed_capture(packet_count, seed=1):
    """Generate ten-packet sessions from 5,000 clients, and 400 scanners that send 3% of the packets."""
    rng = np.random.default_rng(seed)
    batches = iter_batches(packet_count, 60, lambda size: _generate_mixed_batch(rng, size))
    return get_cached_file(f"mixed-{packet_count}-{seed}.pcap", iter_pcap_chunks(batches))


def generate_heavy_tailed_capture(packet_count, seed=1):
    """Generate the mixed capture with 50,000 clients, whose session counts follow Zipf's law."""
    rng = np.random.default_rng(seed)
    client_weights = 1 / np.arange(1, HEAVY_TAILED_CLIENT_COUNT + 1)
    client_weights /= client_weights.sum()

    def generate_batch(size):
        scans, _ = scenarios.generate_scans(rng, min(400, size // 1000), max(20, size // 16_000), 60)
        session_count = (size - len(scans)) // 10
        client_offsets = rng.choice(HEAVY_TAILED_CLIENT_COUNT, session_count, p=client_weights)
        clients = traffic.hosts("10.1.0.1", client_offsets)
        servers = traffic.hosts("198.18.0.1", 5 * (20_000 * rng.random(session_count) ** 3).astype(int))
        times = rng.uniform(0, 60, session_count)
        client_ports = rng.integers(32768, 61000, session_count)
        server_ports = rng.choice([443, 443, 443, 80], session_count)
        syns = traffic.packets(times, clients, servers, client_ports, server_ports)
        return merge_by_time(traffic.build_sessions(syns), scans)

    batches = iter_batches(packet_count, 60, generate_batch)
    return get_cached_file(f"heavy-tailed-{packet_count}-{seed}.pcap", iter_pcap_chunks(batches))


def generate_ipv6_capture(packet_count, seed=1):
    """Generate the mixed capture, with each /24 mapped to a /64."""
    rng = np.random.default_rng(seed)

    def generate_batch(size):
        batch = _generate_mixed_batch(rng, size)
        for addresses in (batch["src"], batch["dst"]):
            addresses[:, 0] = 0x20010DB8 << 32 | addresses[:, 1] >> 8 & 0xFFFFFF
            addresses[:, 1] &= 0xFF
        return batch

    return get_cached_file(
        f"ipv6-{packet_count}-{seed}.pcap", iter_pcap_chunks(iter_batches(packet_count, 60, generate_batch))
    )


def generate_udp_capture(packet_count, seed=1):
    """Generate two-packet DNS queries from 5,000 clients: five times the mixed capture's connections."""
    rng = np.random.default_rng(seed)

    def generate_batch(size):
        count = size // 2
        clients = traffic.hosts("10.1.0.1", rng.integers(0, 5000, count))
        servers = traffic.hosts("198.18.0.1", 257 * (500 * rng.random(count) ** 4).astype(int))
        times = rng.uniform(0, 60, count)
        ports = rng.integers(32768, 61000, count)
        queries = traffic.packets(times, clients, servers, ports, 53, proto=UDP, payload=40)
        return merge_by_time(queries, traffic.build_replies(queries, 0, 100))

    return get_cached_file(
        f"udp-{packet_count}-{seed}.pcap", iter_pcap_chunks(iter_batches(packet_count, 60, generate_batch))
    )


def generate_flood_capture(packet_count, seed=1):
    """Generate a million spoofed SYNs per second, and 100 scanners of 60 probes each.

    Return the path and the scanners, by address.
    """
    rng = np.random.default_rng(seed)
    seconds = packet_count / 1e6
    scans, scanners = scenarios.generate_scans(rng, 100, 60, seconds)

    def iter_chunks():
        yield from iter_pcap_chunks(
            [merge_by_time(scenarios.generate_spoofed_syns(rng, packet_count, seconds), scans)]
        )

    return get_cached_file(f"flood-{packet_count}-{seed}.pcap", iter_chunks()), scanners


def _format_ufw_line(time, address_offset, port):
    """Format a blocked SYN whose source is `address_offset` addresses after 240.0.0.0."""
    source = ".".join(map(str, ((240 << 24) + address_offset).to_bytes(4)))
    return (
        f"{datetime.fromtimestamp(time, UTC):%b %e %H:%M:%S} gate kernel: [{time - BASE_TIME_SECONDS:.6f}] "
        "[UFW BLOCK] IN=eth0 OUT= MAC=02:00:00:00:00:02:02:00:00:00:00:01:08:00 "
        f"SRC={source} DST=192.0.2.10 LEN=44 TOS=0x00 PREC=0x00 TTL=243 ID={int(time * 7) % 65536} "
        f"PROTO=TCP SPT={32768 + address_offset % 28000} DPT={port} WINDOW=1024 RES=0x00 SYN URGP=0 \n"
    )


def generate_ufw_log(line_count, days=30, seed=1):
    """Generate a public server's firewall log: many sources try one or two ports, and a few try hundreds."""
    rng = np.random.default_rng(seed)

    def iter_chunks():
        for start in range(0, line_count, 100_000):
            count = min(100_000, line_count - start)
            seconds = BASE_TIME_SECONDS + (start + np.arange(count)) * (days * 86400 / line_count)
            sources = (line_count // 5 * rng.random(count) ** 3).astype(int)
            common_ports = rng.choice([22, 23, 80, 445, 1433, 3389, 8080], count)
            ports = np.where(sources % 50 == 0, rng.integers(1, 65536, count), common_ports)
            address_offsets = sources * 2654435761 % (1 << 27)
            rows = zip(seconds.tolist(), address_offsets.tolist(), ports.tolist(), strict=True)
            yield "".join(_format_ufw_line(*row) for row in rows).encode()

    return get_cached_file(f"ufw-{line_count}-{days}-{seed}.log", iter_chunks())
