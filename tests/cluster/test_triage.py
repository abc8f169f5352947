"""An analyst's actions in a cluster console."""

import json
import time

import pytest

from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.cluster.support import Cluster, Server, wait_until_joined
from tests.namespaces import require_programs
from tests.support import format_port_scan_log, wait_until

pytest.importorskip("nats")

SCANNER = "203.0.113.7"


def test_console_blocks_resolves_and_silences(tmp_path):
    require_programs("ip")
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log(SCANNER, range(1, 30), time.time() - BASE_TIME_SECONDS))
    (tmp_path / "costs.toml").write_text("[damage]\nport_scan = 100\n")
    config = f"[response]\nenabled = true\ncosts = '{tmp_path / 'costs.toml'}'"
    with Server(tmp_path) as server, Cluster(tmp_path, server) as cluster:
        console, *_ = wait_until_joined(
            cluster.launch_role("console", "console", config=config),
            cluster.launch_role("worker", "worker"),
        )
        cluster.start_role("sensor", "sensor", "--follow", log)
        alert = wait_until(console.read_alerts)[0]
        assert "community_id" in alert
        wait_until(lambda: "blocks" in console.get_verdict(SCANNER))
        path = f"/api/incidents/{alert['cisa']['id']}"
        console.send_request(f"{path}/notes", "POST", '{"text": "Our own audit."}')
        console.send_request(f"{path}/resolution", "POST", '{"resolution": "false_positive"}')
        console.send_request(
            "/api/silences", "POST", json.dumps({"sources": [SCANNER], "reason": "audit", "minutes": 5})
        )
        wait_until(lambda: console.get("/api/blocks") == [])
        incident = console.get(path)
        assert (incident["suppressed"], incident["resolution"]) == ("audit (silence:1)", "false_positive")
        actions = [entry["action"] for entry in console.get("/api/audit")]
        assert actions == ["add_silence", "resolve", "acknowledge", "add_note"]
