"""The model builder on one daemon, which starts without a model."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from cisa.builder.workspace import Workspace
from cisa.config import Config
from cisa.daemon.model_host import find_active_model
from cisa.synthetic.office import generate_office_traffic, generate_port_scan
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import merge_by_time
from tests.support import Daemon, append_text, format_port_scan_log, run_cli, wait_until, wait_until_equal
from tests.web.browser import CHROMIUM_PATH, DRIVER_PATH, PHONE_VIEWPORT, Browser

SCANNER = "203.0.113.9"
CONCURRENT_SCANNER = "192.0.2.77"
LATER_SCANNER = "198.51.100.7"

pytestmark = [
    pytest.mark.skipif(not (CHROMIUM_PATH and DRIVER_PATH), reason="needs chromium and chromium-driver"),
]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("builder")
    rng = np.random.default_rng(0)
    traffic = merge_by_time(
        generate_office_traffic(rng, 300, 600), generate_port_scan(rng, SCANNER, "10.3.0.80", 200, 300)
    )
    capture = write_pcap(directory / "unlabelled.pcap", traffic)
    log = directory / "firewall.log"
    log.touch()
    # In a session of its own, the idle-priority child does not also yield to parallel tests.
    with Daemon(directory, "--replay", capture, "--follow", log, start_new_session=True) as daemon:
        daemon.followed_log = log
        wait_until(lambda: daemon.get_verdict(SCANNER)["features"].get("attempts") == 300)
        wait_until(lambda: daemon.get("/api/status")["history"]["connections"] > 1100)
        yield daemon


def click_button(browser, selector):
    wait_until(lambda: browser.get_texts(selector))
    browser.execute_script("document.querySelector(arguments[0]).click()", selector)


def get_child_ids(daemon):
    child_ids = []
    for path in Path(f"/proc/{daemon.process.pid}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
            child_ids += map(int, path.read_text().split())
    return child_ids


def get_algorithm_names(daemon):
    return [algorithm["name"] for algorithm in daemon.get("/api/status")["algorithms"]]


def get_opinion_names(daemon, source):
    return [opinion["algorithm"] for opinion in daemon.get_verdict(source).get("opinions", ())]


def build_model_in_browser(daemon, browser):
    browser.sign_in(daemon)
    [incident] = wait_until(lambda: daemon.get(f"/api/incidents?q=source:{SCANNER}&class=port_scan"))
    browser.get(f"http://{daemon.address}/incidents/{incident['id']}")
    click_button(browser, "#true_positive")
    wait_until(lambda: daemon.get("/api/feedback"))
    browser.click_link("Models")
    click_button(browser, "#range button")
    wait_until(lambda: browser.get_texts("#draft, #job-error"), 300)
    assert not browser.get_texts("#job-error")
    assert "Port scan" in browser.get_texts("#draft dt")

    browser.execute_script("document.querySelector('#draft [value=count]').checked = true")
    click_button(browser, "#draft button")
    wait_until(lambda: browser.get_texts("#model-1, #job-error"), 300)
    assert not browser.get_texts("#job-error")
    assert not browser.get_texts("#activation-notice")
    click_button(browser, "#model-1 button")
    wait_until_equal(lambda: browser.get_texts(".running-model"), ["Running: model 1"])


def run_models_command(daemon, *arguments):
    result = run_cli("models", *arguments, "--listen", daemon.address)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_invalid_requests_are_refused(daemon):
    for path, body, expected_status, expected_text in (
        ("mine", {"since": "yesterday"}, 400, "since: must be a time"),
        ("mine", {"until": "2001-01-01T00:00:00Z"}, 400, "stored connections, got 0"),
        ("train", {"feature": []}, 400, "feature: unknown key"),
        ("99/activate", {}, 404, "no such model: 99"),
        ("rollback", {}, 400, "nothing to roll back"),
    ):
        status, text = daemon.send_request(f"/api/models/{path}", "POST", json.dumps(body))
        assert (status, expected_text in text) == (expected_status, True), text


def test_a_job_has_idle_priority_and_no_verdict_waits_for_it(daemon):
    assert daemon.send_request("/api/models/mine", "POST", "{}")[0] == 200
    [child_id] = wait_until(lambda: get_child_ids(daemon))
    assert os.sched_getscheduler(child_id) == os.SCHED_IDLE
    os.kill(child_id, signal.SIGSTOP)
    append_text(daemon.followed_log, format_port_scan_log(CONCURRENT_SCANNER, range(1, 41), start=650))
    wait_until_equal(lambda: daemon.get_verdict(CONCURRENT_SCANNER)["class"], "port_scan")
    assert "in progress" in daemon.send_request("/api/models/mine", "POST", "{}")[1]
    assert json.loads(daemon.send_request("/api/models/cancel", "POST")[1])["step"] is None
    wait_until(lambda: not Path(f"/proc/{child_id}").exists())


def test_an_unlabelled_capture_becomes_an_active_model_in_the_browser(daemon):
    assert "model" not in get_algorithm_names(daemon)
    with Browser() as browser:
        build_model_in_browser(daemon, browser)
        browser.set_viewport(*PHONE_VIEWPORT)
        assert browser.get_horizontal_overflow() <= 0
        assert browser.drain_errors() == []
    state = daemon.get("/api/models")
    assert "count" in [feature["name"] for feature in state["draft"]["features"] if feature["is_selected"]]
    score = state["models"][0]["score"]
    assert score["detected_count"] >= 0.9 * score["attack_count"] > 0
    assert score["false_alarm_count"] <= 0.02 * score["normal_count"]

    append_text(daemon.followed_log, format_port_scan_log(LATER_SCANNER, range(1, 1001), start=700))
    wait_until(lambda: "model" in get_opinion_names(daemon, LATER_SCANNER))
    daemon.reload_config()
    assert daemon.get_metric("cisa_reloads_total", result="applied") == 1

    assert "against model 1" in run_models_command(daemon, "train", "--drop", "count")
    assert "Running: model 2." in run_models_command(daemon, "activate", 2)
    assert daemon.get("/api/monitors/model")["file"].endswith("2.json")
    assert "Running: model 1." in run_models_command(daemon, "rollback")
    assert daemon.get("/api/monitors/model")["file"].endswith("1.json")
    assert find_active_model(Config(), Workspace(daemon.state / "models")) == daemon.state / "models/1.json"
    assert "Running: no model." in run_models_command(daemon, "rollback")
    assert "model" not in get_algorithm_names(daemon)
    assert "Traceback" not in daemon.log
