"""Generators of office traffic and of attacks on the office's servers.

`python -m cisa.synthetic.office` writes the files of the mining tutorial to the current directory.
"""

from pathlib import Path
from typing import Any

import numpy as np

from cisa.records import UDP, Array, Records, concatenate_rows
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.scenarios import sample_client_ports
from cisa.synthetic.traffic import (
    NO_RESPONSE,
    OPEN,
    RESET,
    Hosts,
    build_probes,
    build_replies,
    build_sessions,
    hosts,
    merge_by_time,
    packets,
)

FIRST_CLIENT_ADDRESS = "10.1.0.1"
RESOLVER_ADDRESS = "10.3.0.53"
FIRST_WEB_SERVER_ADDRESS = "10.3.0.80"
_DAY_SECONDS = 86_400


def _sample_payload_sizes(rng: np.random.Generator, count: int, median_bytes: int) -> Any:
    return np.clip(rng.lognormal(np.log(median_bytes), 0.7, count), 20, 1400).astype(int)


def generate_web_sessions(
    rng: np.random.Generator, times: Array, src: Hosts, dst: Hosts, port: Any
) -> Records:
    """Generate complete sessions with typical payload sizes, so that no single session is an outlier."""
    count = len(times)
    syns = packets(times, src, dst, sample_client_ports(rng, count), port)
    return build_sessions(
        syns, _sample_payload_sizes(rng, count, 150), _sample_payload_sizes(rng, count, 400)
    )


def generate_office_traffic(
    rng: np.random.Generator, page_count: int, seconds: float, start: float = 0
) -> Records:
    """Generate `page_count` page loads from internal and external servers.

    A page load opens one to four connections, of which 3% fail. Half of the page loads make a DNS query.
    """
    load_times = start + rng.uniform(0, seconds, page_count)
    clients = hosts(FIRST_CLIENT_ADDRESS, rng.integers(0, 40, page_count))
    is_internal = rng.random(page_count) < 0.3
    external_servers = hosts("198.18.0.0", (2000 * rng.random(page_count) ** 3).astype(int))
    internal_servers = hosts(FIRST_WEB_SERVER_ADDRESS, rng.integers(0, 3, page_count))
    servers = np.where(is_internal[:, None], internal_servers, external_servers)
    ports = np.where(is_internal | (rng.random(page_count) < 0.2), 80, 443)

    query_ports = sample_client_ports(rng, page_count)
    query_sizes = _sample_payload_sizes(rng, page_count, 40)
    queries = packets(load_times, clients, RESOLVER_ADDRESS, query_ports, 53, proto=UDP, payload=query_sizes)
    queries = queries[rng.random(page_count) < 0.5]

    page_indices = np.repeat(np.arange(page_count), rng.integers(1, 5, page_count))  # one per connection
    times = load_times[page_indices] + rng.uniform(0.01, 1, len(page_indices))
    is_failed = rng.random(len(page_indices)) < 0.03
    accepted = page_indices[~is_failed]
    failed = page_indices[is_failed]
    failed_syns = packets(
        times[is_failed],
        clients[failed],
        servers[failed],
        sample_client_ports(rng, len(failed)),
        ports[failed],
    )
    return concatenate_rows(
        [
            queries,
            build_replies(queries, 0, _sample_payload_sizes(rng, len(queries), 120)),
            generate_web_sessions(
                rng, times[~is_failed], clients[accepted], servers[accepted], ports[accepted]
            ),
            build_probes(failed_syns, rng.choice([NO_RESPONSE, RESET], len(failed))),
        ]
    )


def generate_password_guessing(
    rng: np.random.Generator, source: str, target: str, start: float, count: int, mean_interval: float
) -> Records:
    """Generate password guessing on a web form. All connections succeed, so no scan or flood rule matches."""
    times = start + np.cumsum(rng.uniform(0.5, 1.5, count)) * mean_interval
    return generate_web_sessions(rng, times, source, target, 80)


def generate_port_scan(
    rng: np.random.Generator, source: str, target: str, start: float, count: int
) -> Records:
    """Generate a SYN scan of ports 1 to `count` in random order. About 2% of the ports are open."""
    syns = packets(start + 0.01 * np.arange(count), source, target, 40000, 1 + rng.permutation(count))
    return build_probes(syns, rng.choice([RESET, OPEN], count, p=[0.98, 0.02]))


def write_tutorial(output_directory: Path) -> None:
    """Write `normal.pcap`, `attack.pcap`, `later.pcap` and the labels `later.csv` to `output_directory`."""
    rng = np.random.default_rng(1)
    normal_days = [generate_office_traffic(rng, 1500, 3600, day * _DAY_SECONDS) for day in range(4)]
    write_pcap(output_directory / "normal.pcap", merge_by_time(*normal_days))
    for day, name, source, target, mean_interval in (
        (5, "attack", "10.1.0.66", "10.3.0.80", 1.0),
        (6, "later", "10.1.0.99", "10.3.0.82", 1.5),
    ):
        start = day * _DAY_SECONDS
        attack = generate_password_guessing(rng, source, target, start + 300, 600, mean_interval)
        background = generate_office_traffic(rng, 750, 1800, start)
        write_pcap(output_directory / f"{name}.pcap", merge_by_time(background, attack))
    (output_directory / "later.csv").write_text("source,label\n10.1.0.99,guessing\n")


if __name__ == "__main__":
    write_tutorial(Path())
