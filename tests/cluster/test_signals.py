"""A sensor that runs light models, with the meta-model on a worker."""

import pytest

from tests.cluster.support import Cluster, Server, fetch_all_pages, get_members, wait_until_joined
from tests.learning.conftest import site  # noqa: F401
from tests.support import wait_until

pytest.importorskip("nats")


def test_signals_wait_for_a_worker_and_become_incidents(tmp_path, site):  # noqa: F811
    config = f"[algorithms.model]\nfile = '{site / 'light'}'\non_sensors = true"
    with Server(tmp_path) as server, Cluster(tmp_path, server, config) as cluster:
        console, sensor = wait_until_joined(
            cluster.launch_role("console", "console"),
            cluster.launch_role("sensor", "sensor", "--replay", site / "other.pcap"),
        )
        wait_until(lambda: get_members(console).get("sensor", {}).get("backlog_bytes"))
        cluster.start_role("worker", "worker")

        def has_both_incidents():
            incidents = fetch_all_pages(console, "/api/incidents")
            return {"scan", "syn_flood"} <= {incident["class"] for incident in incidents}

        wait_until(has_both_incidents)
        stream = server.run_client(lambda client: client.jsm().stream_info("cisa-connections"))
        assert stream.state.messages == 0
        sensor.reload_config()
        assert "configuration reloaded" in sensor.log
        assert sensor.stop_process() == 0
        restarted = cluster.start_role("sensor", "sensor", "--replay", site / "other.pcap")
        assert "damaged" not in restarted.log
