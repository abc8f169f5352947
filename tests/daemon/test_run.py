import json
import os
import re
import socket
import subprocess
import time

import numpy as np
import pytest

from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import BASE_TIME_SECONDS, merge_by_time, packets
from tests.support import (
    ENVIRONMENT,
    Daemon,
    append_text,
    format_log_line,
    format_port_scan_log,
    parse_json_lines,
    run_cli,
    wait_until,
    wait_until_equal,
)

SCANNER_ADDRESS = "203.0.113.9"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    capture = write_pcap(directory / "demo.pcap", scenarios.generate_demo_traffic())
    offline = [v for v in parse_json_lines(run_cli("analyze", "--json", capture).stdout) if "incident" in v]
    with Daemon(directory, "--replay", capture) as daemon:
        wait_until(lambda: len({a["cisa"]["source"] for a in daemon.read_alerts()}) >= len(offline))
        yield daemon, offline


def test_a_replay_gives_the_incidents_of_analyze(demo):
    daemon, offline = demo
    expected = {(v["source"], v["class"], v["severity"]) for v in offline}
    wait_until(
        lambda: (
            {(item["source"], item["class"], item["severity"]) for item in daemon.get("/api/incidents")}
            == expected
        )
    )
    assert len(expected) >= 7


def test_alerts_follow_the_suricata_eve_format(demo):
    alerts = {alert["cisa"]["source"]: alert for alert in demo[0].read_alerts()}
    alert = alerts["10.1.7.23"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+0000", alert["timestamp"])
    assert alert["event_type"] == "alert"
    assert (alert["src_ip"], alert["dest_port"], alert["proto"]) == ("10.1.7.23", 445, "TCP")
    assert alert["alert"]["severity"] == 1
    assert alert["alert"]["metadata"]["mitre_technique_id"] == ["T1595.001"]
    assert alert["alert"]["signature_id"] == alerts["203.0.113.20"]["alert"]["signature_id"]
    assert alerts["2001:db8:bad::/64"]["src_ip"] == "2001:db8:bad::"
    assert all(
        isinstance(v, str)
        for a in alerts.values()
        for values in a["alert"]["metadata"].values()
        for v in values
    )


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_api_reports_health(demo, path):
    daemon, _ = demo
    assert daemon.send_request(path)[0] == 200


def test_api_returns_verdicts(demo):
    daemon, _ = demo
    assert daemon.send_request("/api/sources/192.0.2.222")[0] == 404
    assert daemon.get_verdict("10.1.9.9")["class"] == "normal"
    assert (
        daemon.get_verdict("2001:db8:bad::1")["source"] == daemon.get_verdict("2001:db8:bad::/64")["source"]
    )
    assert daemon.get("/api/sources?limit=1")[0]["class"] == "ip_and_port_scan"
    assert {v["source"] for v in daemon.get("/api/sources?class=ip_scan")} >= {"10.1.7.23", "203.0.113.50"}
    assert daemon.get("/api/monitors/rules")["classes"][0]["class"] == "too_early"


def test_api_rejects_invalid_requests(demo):
    daemon, _ = demo
    for path, name in (("sources?limit=-1", "limit"), ("sources?class=x", "class"), ("sources/x", "address")):
        status, body = daemon.send_request(f"/api/{path}")
        assert (status, json.loads(body)["error"].partition(":")[0]) == (400, name)
    assert daemon.send_request("/api/sources", Host="evil.example")[0] == 400


def test_metrics_account_for_every_record_and_name_no_address(demo):
    daemon, _ = demo
    wait_until(
        lambda: daemon.get_metric("cisa_records_processed_total") == len(scenarios.generate_demo_traffic())
    )
    assert daemon.get_metric("cisa_records_received_total") == len(scenarios.generate_demo_traffic())
    assert daemon.get_metric("cisa_sources", level="4") > 40
    assert not re.search(r"\d+\.\d+\.\d+\.\d+", daemon.send_request("/metrics")[1])


def test_status_and_explain(demo):
    daemon, _ = demo
    assert "Precision:       full" in run_cli("status", "--listen", daemon.address).stdout
    assert (
        "203.0.113.50: ip_scan (slow)"
        in run_cli("explain", "203.0.113.50", "--listen", daemon.address).stdout
    )
    unknown = run_cli("explain", "192.0.2.222", "--listen", daemon.address)
    assert (unknown.returncode, "no attempt" in unknown.stderr) == (1, True)


def test_two_daemons_cannot_share_a_state_directory_or_a_port(demo, tmp_path):
    daemon, _ = demo
    for state, listen, message in (
        (daemon.state, "127.0.0.1:0", "another daemon"),
        (tmp_path, daemon.address, "in use"),
    ):
        result = run_cli("run", "--follow", "x", "--state-dir", state, "--listen", listen)
        assert (result.returncode, message in result.stderr) == (1, True)


def test_unanswered_syns_are_reported_when_the_link_goes_silent(tmp_path):
    capture = write_pcap(
        tmp_path / "syns.pcap",
        packets(np.arange(30) / 100, SCANNER_ADDRESS, "10.0.0.5", 40000, 1 + np.arange(30)),
    )
    with Daemon(tmp_path, "--replay", capture, "--rate", "1000") as daemon:
        assert wait_until(daemon.read_alerts)[0]["cisa"]["class"] == "port_scan"
        assert daemon.stop_process() == 0


def test_a_stall_between_a_syn_and_its_answer_invents_no_failure(tmp_path):
    syns = packets(np.zeros(12), SCANNER_ADDRESS, "10.0.0.5", 40000, 1 + np.arange(12))
    capture = write_pcap(tmp_path / "slow.pcap", merge_by_time(scenarios.build_sessions(syns))[:24])
    with Daemon(tmp_path, "--replay", capture, "--rate", "8", config="answer_seconds = 0.5") as daemon:
        wait_until(lambda: daemon.get_verdict(SCANNER_ADDRESS)["features"].get("accepted_targets") == 12)
        assert daemon.read_alerts() == []


def test_standard_input_and_a_skewed_clock(tmp_path):
    with Daemon(tmp_path, "--follow", "-", stdin=subprocess.PIPE) as daemon, daemon.process.stdin as pipe:
        pipe.write(
            format_port_scan_log(
                SCANNER_ADDRESS, range(1, 20), start=time.time() - BASE_TIME_SECONDS + 7200
            ).encode()
        )
        pipe.flush()
        wait_until(daemon.read_alerts)
        wait_until(lambda: "2.0 hours ahead" in daemon.log)


def test_sighup_applies_a_valid_configuration_and_rejects_an_invalid_one(tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log(SCANNER_ADDRESS, range(1, 8)))
    with Daemon(tmp_path, "--follow", log, config="") as daemon:
        wait_until(lambda: daemon.get_verdict(SCANNER_ADDRESS)["class"] == "unknown")
        daemon.reload_config("[algorithms.rules]\nfailed_target = 5")
        assert "keeping the old configuration: " in daemon.log
        (daemon.state / "eve.json").rename(tmp_path / "eve.json.1")
        daemon.reload_config("memory_mb = 500\n[algorithms.rules]\nfailed_targets = 5")
        assert wait_until(daemon.read_alerts)[0]["src_ip"] == SCANNER_ADDRESS
        assert "memory_mb takes effect at the next restart" in daemon.log
        assert [
            daemon.get_metric("cisa_reloads_total", result=result) for result in ("applied", "refused")
        ] == [1, 1]


def test_reload_applies_new_suppressions_before_new_thresholds_raise_alerts(tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log(SCANNER_ADDRESS, range(1, 8)))
    with Daemon(tmp_path, "--follow", log, config="") as daemon:
        wait_until_equal(lambda: daemon.get_verdict(SCANNER_ADDRESS)["class"], "unknown")
        daemon.reload_config(
            f"[algorithms.rules]\nfailed_targets = 5\n[[suppress]]\nsources = ['{SCANNER_ADDRESS}']"
        )
        wait_until_equal(lambda: daemon.get_metric("cisa_incidents_suppressed_total"), 1)
        assert daemon.read_alerts() == []


def test_idle_incident_closes_and_new_evidence_reopens_it(tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log(SCANNER_ADDRESS, range(1, 20)))

    def get_incident_states():
        return [(incident["status"], incident["revision"]) for incident in daemon.get("/api/incidents")]

    with Daemon(tmp_path, "--follow", log) as daemon:
        wait_until_equal(get_incident_states, [("open", 1)])
        append_text(
            log,
            "".join(
                format_log_line(7200 + item, f"198.51.100.{item}", "192.0.2.10", 25) for item in range(5)
            ),
        )
        wait_until_equal(get_incident_states, [("closed", 1)])
        append_text(log, format_port_scan_log(SCANNER_ADDRESS, [99], start=7300))
        wait_until_equal(get_incident_states, [("open", 1)])
        assert len(daemon.read_alerts()) == 1


def test_the_api_needs_the_generated_token_on_loopback(tmp_path):
    config = f'state_dir = "{tmp_path / "state"}"'
    with Daemon(tmp_path, "--follow", tmp_path / "none.log", config=config, env={"CISA_TOKEN": ""}) as daemon:
        token_path = daemon.state / "token"
        token = token_path.read_text().strip()
        paths = ("/metrics", "/healthz", "/readyz", "/api/sources", "/api/incidents")
        assert [daemon.send_request(path, token=None)[0] for path in paths] == [200, 200, 200, 401, 401]
        assert daemon.send_request("/api/sources", token="wrong")[0] == 401
        assert daemon.send_request("/api/sources", token=token)[0] == 200
        assert token_path.stat().st_mode & 0o777 == 0o600
        assert token not in daemon.log
        arguments = ("status", "--listen", daemon.address, "--config", daemon.config)
        result = run_cli(*arguments, env=ENVIRONMENT | {"CISA_TOKEN": ""})
        assert result.returncode == 0, result.stderr


def test_systemd_is_notified_of_readiness_and_health(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0cisa-test-{os.getpid()}")
        manager.settimeout(30)
        environment = {"NOTIFY_SOCKET": f"@cisa-test-{os.getpid()}", "WATCHDOG_USEC": "300000"}
        with Daemon(tmp_path, "--follow", tmp_path / "none.log", env=environment):
            assert {manager.recv(99) for _ in range(3)} == {b"READY=1", b"WATCHDOG=1"}


def test_failing_or_stalled_algorithms_do_not_block_detection(tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log(SCANNER_ADDRESS, range(1, 18)))
    class_names = {"raises": "Raises", "spins": "Spins", "sleeps": "SleepsInFeature"}
    config = "stall_seconds = 1\n" + "".join(
        f"[algorithms.{name}]\nimport = 'tests.daemon.plugins:{class_name}'\n"
        for name, class_name in class_names.items()
    )
    with Daemon(tmp_path, "--follow", log, config=config) as daemon:
        assert wait_until(daemon.read_alerts)[0]["src_ip"] == SCANNER_ADDRESS
        wait_until(lambda: daemon.get_metric("cisa_algorithm_stalls_total", algorithm="spins"))
        wait_until(
            lambda: all(
                daemon.get_metric("cisa_algorithm_failures_total", algorithm=a) for a in ("raises", "sleeps")
            )
        )
        assert "algorithm raises failed and was restarted: RuntimeError: out of order" in daemon.log
        append_text(log, format_port_scan_log(SCANNER_ADDRESS, [99], start=1))
        wait_until(
            lambda: (
                {"raises", "spins"}
                <= {o["algorithm"] for o in daemon.get_verdict(SCANNER_ADDRESS)["opinions"]}
            )
        )
        for stall in range(2, 5):
            append_text(log, format_port_scan_log(f"203.0.113.{stall}", range(1, 18), start=stall))
            wait_until(lambda n=stall: daemon.get_verdict(f"203.0.113.{n}")["class"] == "port_scan")
            wait_until(lambda n=stall: daemon.get_metric("cisa_algorithm_stalls_total") >= min(n, 3))
        assert daemon.get_metric("cisa_algorithm_up", algorithm="spins") == 0
        assert daemon.stop_process() == 0
