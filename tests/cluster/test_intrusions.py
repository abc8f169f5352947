"""The connection-level detectors, with their state divided between two workers."""

import pytest

from cisa.algorithms.registry import DETECTORS
from cisa.synthetic.intrusions import WATCHLIST, generate_intrusions
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.scenarios import generate_demo_traffic
from cisa.synthetic.traffic import merge_by_time
from tests.cluster.support import Cluster, Server, fetch_all_pages, wait_until_joined
from tests.detection.test_intrusions import EXPECTED_INCIDENTS
from tests.support import wait_until_equal

pytest.importorskip("nats")


def test_cluster_finds_every_class_of_intrusion(tmp_path):
    capture = write_pcap(
        tmp_path / "demo.pcap", merge_by_time(generate_demo_traffic(), generate_intrusions())
    )
    watchlist = tmp_path / "watchlist.txt"
    watchlist.write_text(WATCHLIST)
    config = f"[algorithms.watchlist]\nfiles = ['{watchlist}']"
    with Server(tmp_path) as server, Cluster(tmp_path, server) as cluster:
        console, *_ = wait_until_joined(
            cluster.launch_role("console", "console"),
            cluster.launch_role("worker", "low", "--partitions", "0-7", config=config),
            cluster.launch_role("worker", "high", "--partitions", "8-15", config=config),
        )
        cluster.start_role("sensor", "sensor", "--replay", capture)

        def fetch_incidents():
            incidents = fetch_all_pages(console, "/api/incidents")
            return {(item["source"], item["class"]) for item in incidents if item["class"] in DETECTORS}

        wait_until_equal(fetch_incidents, EXPECTED_INCIDENTS)
