"""Response times with a million sources and 100,000 incidents, and verdict lag with and without viewers."""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cisa.bus.coverage import HOSTS, SERVICES
from cisa.config import Incidents
from cisa.features.catalogue import Catalogue
from cisa.incidents.database import Database
from cisa.incidents.geoip import GeoInfo
from cisa.incidents.incident import SCANS, SEVERITIES
from cisa.monitoring.lag import BUCKET_BOUNDS
from cisa.records import IPV4_MAPPED, TCP
from cisa.synthetic.pcap import iter_pcap_chunks
from cisa.synthetic.traffic import hosts, packets
from tests.benchmarks import workloads
from tests.outputs.factories import build_incident
from tests.support import Daemon, wait_until

SOURCE_COUNT = 1_000_000
INCIDENT_COUNT = 100_000
OPEN_INCIDENT_COUNT = 1000
PACKETS_PER_SECOND = 10_000
REPEATS = 10
ROUND_COUNT = 4
ROUND_SECONDS = 10
REFRESH_SECONDS = 2
PAGE_PATHS = ("/", "/incidents", "/sources", "/sources/100.64.0.1", "/clusters", "/algorithms")
REQUEST_PATHS = (
    *PAGE_PATHS,
    "/incidents?q=owner+77",
    "/incidents?q=241.1.0.0/16&status=closed",
    "/incidents?q=22/tcp",
    "/incidents?q=target:10.0.0.0/8&since=2025-05-01",
    "/incidents/0",
    "/incidents?sort=source&offset=99000",
    "/incidents?sort=-first_seen&offset=50000",
    "/sources?offset=900000",
    "/api/incidents",
    "/api/sources",
    "/api/sources/100.64.0.1",
    "/api/clusters",
    "/metrics",
)


def generate_sources_capture():
    """Generate SOURCE_COUNT sources. One in ten makes enough attempts to be classified and clustered."""
    rng = np.random.default_rng(1)
    source_indices = np.concatenate((np.arange(SOURCE_COUNT), np.arange(0, SOURCE_COUNT, 10).repeat(3)))
    packet_count = len(source_indices)
    sources = hosts("240.0.0.0", source_indices * 13)
    targets = hosts("10.4.0.0", rng.integers(0, 1 << 16, packet_count))
    ports = rng.integers(1, 1024, packet_count)
    traffic = packets(np.linspace(0, 3600, packet_count), sources, targets, 40000, ports)
    return workloads.get_cached_file("sources.pcap", iter_pcap_chunks([traffic]))


def store_incidents(path):
    """Store INCIDENT_COUNT incidents that span 90 days. The last OPEN_INCIDENT_COUNT are open."""
    rng = np.random.default_rng(1)
    features = dict.fromkeys(Catalogue().names, 123)
    first_open_index = INCIDENT_COUNT - OPEN_INCIDENT_COUNT
    with closing(Database(path, Incidents())) as database:
        for index in range(INCIDENT_COUNT):
            incident = build_incident(
                "0" if index == INCIDENT_COUNT - 1 else rng.bytes(8).hex(),  # retention keeps the newest
                SEVERITIES[rng.choice(3, p=[0.9, 0.08, 0.02])],
                subject="241." + ".".join(map(str, rng.integers(0, 256, 3))),
                label=SCANS[index % 3],
                offset_seconds=78 * min(0, index - first_open_index),
                reason=f"Tried {index % 999} services on 1 host in 5 seconds; 96% of the targets refused it.",
                hosts=HOSTS.pack_set(
                    np.zeros(5, np.int64), IPV4_MAPPED | 10 << 24 | rng.integers(0, 1 << 16, 5)
                ),
                services=SERVICES.pack_set(np.full(30, TCP), rng.zipf(1.1, 30) % 65536),
                features=features | {"attempts": int(rng.integers(10_000))},
            )
            origin = GeoInfo("NL", 64496, f"Owner {index % 500} Hosting", "foreign")
            incident = replace(incident, origin=origin, is_open=index >= first_open_index)
            database.record_change(incident, "opened")
            if index % 10_000 == 9_999:
                database.flush()


def measure_response_ms(daemon, path):
    start_time = time.perf_counter()
    assert daemon.send_request(path)[0] == 200, path
    return 1000 * (time.perf_counter() - start_time)


def read_lag_counters(daemon):
    """Return the sum of the verdict lags, followed by the verdict count of each histogram bucket."""
    status = daemon.get("/api/status")
    return np.array([status["lag_total_seconds"], *status["lag_counts"]])


def measure_lag(daemon, polled_paths):
    """Poll `polled_paths` for ROUND_SECONDS, and return the increase of the lag counters."""
    initial_counters = read_lag_counters(daemon)
    deadline = time.monotonic() + ROUND_SECONDS
    while time.monotonic() < deadline:
        for path in polled_paths:
            daemon.send_request(path)
        time.sleep(REFRESH_SECONDS)
    return read_lag_counters(daemon) - initial_counters


def wait_until_loaded(daemon):
    def has_classified_sources():
        time.sleep(1)  # limits the load from polling
        return daemon.get_metric("cisa_sources", level="4") >= SOURCE_COUNT // 10

    wait_until(has_classified_sources, 300)
    wait_until(lambda: daemon.get("/api/incidents?q=100.64.0.1"), 120)


def print_response_times(daemon):
    times_by_path = {path: [] for path in REQUEST_PATHS}
    for _ in range(REPEATS):
        for path, times in times_by_path.items():
            times.append(measure_response_ms(daemon, path))
    for path, times in times_by_path.items():
        print(f"{path:44} median {statistics.median(times):4.0f} ms, worst {max(times):4.0f} ms")


def print_verdict_lags(daemon):
    scenarios = {"closed": (), "overview open": PAGE_PATHS[:1], "every page open": PAGE_PATHS}
    rounds = [[measure_lag(daemon, paths) for paths in scenarios.values()] for _ in range(ROUND_COUNT)]
    for name, (total_seconds, *counts) in zip(scenarios, np.sum(rounds, axis=0), strict=True):
        p99_seconds = (*BUCKET_BOUNDS, np.inf)[np.searchsorted(np.cumsum(counts), 0.99 * sum(counts))]
        print(f"lag, {name:16} mean {1000 * total_seconds / sum(counts):4.0f} ms, 99% under {p99_seconds} s")


def main():
    config = f"""
        memory_mb = 1536
        inputs = [
            {{ replay = '{generate_sources_capture()}' }},
            {{ replay = '{workloads.generate_mixed_capture(5_000_000)}', rate = {PACKETS_PER_SECOND} }},
        ]
    """
    with tempfile.TemporaryDirectory() as directory:
        state_directory = Path(directory, "state")
        state_directory.mkdir()
        store_incidents(state_directory / "incidents.db")
        with Daemon(Path(directory), config=config) as daemon:
            wait_until_loaded(daemon)
            source_count = daemon.get_metric("cisa_sources")
            print(
                f"{source_count:,.0f} sources, {INCIDENT_COUNT:,} incidents, {PACKETS_PER_SECOND:,} packets/s"
            )
            print_response_times(daemon)
            print_verdict_lags(daemon)
            print(f"CSV export of all: {measure_response_ms(daemon, '/api/incidents.csv') / 1000:.1f} s")


if __name__ == "__main__":
    main()
