"""Two sensors and two workers against one process, on real traffic."""

from collections import Counter

import pytest

from tests.cluster.support import Cluster, Server, fetch_all_pages, get_members, wait_until_joined
from tests.support import TIMEOUT_SECONDS, parse_json_lines, run_cli, wait_until

pytest.importorskip("nats")

RECORD_COUNT = 14_687 + 179_752  # each of 8 neighbour discovery packets gives two records


def is_input_processed(console):
    status = console.get("/api/status")
    counts = Counter()
    for member in status["members"]:
        counts[member["role"]] += member["connections"]
    is_read = sum(input_status["received"] for input_status in status["inputs"]) == RECORD_COUNT
    return is_read and counts["sensor"] == counts["worker"] and not any(status["queues"].values())


def test_cluster_opens_the_same_incidents_as_one_process(corpus, tmp_path):
    capture = corpus / "lab/scans.pcap"
    log = corpus / "firewall/honeynet-sotm34.log.gz"
    verdicts = [
        verdict
        for path in (capture, log)
        for verdict in parse_json_lines(run_cli("analyze", "--json", path).stdout)
    ]
    expected = {(verdict["source"], verdict["class"]) for verdict in verdicts if "incident" in verdict}
    with Server(tmp_path) as server, Cluster(tmp_path, server) as cluster:
        console, *_ = wait_until_joined(
            cluster.launch_role("console", "console"),
            cluster.launch_role("worker", "low", "--partitions", "0-7"),
            cluster.launch_role("worker", "high", "--partitions", "8-15"),
            cluster.launch_role("sensor", "lab", "--replay", capture),
            cluster.launch_role("sensor", "honeynet", "--replay", log),
        )

        def fetch_incidents():
            return {
                (incident["source"], incident["class"])
                for incident in fetch_all_pages(console, "/api/incidents")
            }

        wait_until(lambda: is_input_processed(console), TIMEOUT_SECONDS)
        try:
            wait_until(lambda: fetch_incidents() >= expected, 20)
        finally:
            assert fetch_incidents() == expected
        assert len(expected) > 900
        assert min(get_members(console)[name]["connections"] for name in ("low", "high")) > 40_000
