"""`cisa run` continues from a state directory in format 1."""

import json
import shutil
import time
import zipfile

from cisa.bus import wire
from cisa.config import Response
from cisa.outputs.response.responder import Responder
from tests.released.samples import SAMPLE_DIRECTORY, normalize_state, read_checkpoint, read_json
from tests.support import Daemon, append_text, format_port_scan_log, wait_until

RECORDED = read_json("algorithms.json")
SCANNER_ADDRESS = "203.0.113.9"
BLOCKED_SOURCES = ["203.0.113.7", "2001:db8:bad::/64"]
BLOCK_START_TIME = 7_258_118_400.0  # 2200-01-01, so that the blocks have not expired when a test runs


def install_blocks(state_directory):
    """Copy `blocks.json` to `state_directory`, and return its text."""
    text = (SAMPLE_DIRECTORY / "blocks.json").read_text().replace("STATE_DIRECTORY", str(state_directory))
    (state_directory / "blocks.json").write_text(text)
    return text


def install_checkpoint(sample_path, state_directory, log_path):
    """Copy the checkpoint to `state_directory`, with its followed log renamed to `log_path`."""
    inputs = read_checkpoint(sample_path)["inputs"]
    inputs[0]["name"] = f"follow:{log_path}"
    with zipfile.ZipFile(sample_path) as sample, zipfile.ZipFile(state_directory / "checkpoint", "w") as copy:
        for name in sample.namelist():
            copy.writestr(name, wire.encode_state(inputs) if name == "inputs" else sample.read(name))


def format_config():
    lines = ["[response]", "enabled = true"]
    for name, recorded in RECORDED.items():
        lines.append(f"[algorithms.{name}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in recorded["options"].items()]
    return "\n".join(lines)


def test_blocks_are_listed_again_with_their_expiry_times(tmp_path, monkeypatch):
    sample_text = install_blocks(tmp_path)
    blocklist_path = tmp_path / "blocklist.txt"
    # A non-empty `response.file` is accepted only if `blocks.json` says that CISA wrote it.
    blocklist_path.write_text("192.0.2.1\n")
    monkeypatch.setattr(time, "time", lambda: BLOCK_START_TIME + 60)
    Responder(Response(enabled=True, file=str(blocklist_path)), tmp_path)
    assert blocklist_path.read_text().split() == BLOCKED_SOURCES
    added_fields = {"version": 2, "dry_run": False, "exemptions": {}}
    assert json.loads((tmp_path / "blocks.json").read_text()) == json.loads(sample_text) | added_fields


def test_daemon_restores_sources_algorithms_log_position_and_blocks(daemon_samples, tmp_path):
    state_directory = tmp_path / "state"
    state_directory.mkdir()
    log_path = shutil.copyfile(daemon_samples / "ufw.log", tmp_path / "ufw.log")
    install_checkpoint(daemon_samples / "checkpoint", state_directory, log_path)
    install_blocks(state_directory)

    with Daemon(tmp_path, "--follow", log_path, config=format_config(), cwd=daemon_samples) as daemon:
        assert (state_directory / "blocklist.txt").read_text().split() == BLOCKED_SOURCES
        assert daemon.get("/api/monitors/campaigns")["campaigns"][0]["prefix"] == "198.51.100.64/29"
        curiosity_monitor = daemon.get("/api/monitors/curiosity")
        assert curiosity_monitor["connections"] == RECORDED["curiosity"]["monitor"]["connections"]
        assert daemon.get("/api/monitors/river")["learnt"] >= RECORDED["river"]["monitor"]["learnt"]

        # The checkpoint covers the first 6 lines of the log. Only the 6 new ones may be read.
        append_text(log_path, format_port_scan_log(SCANNER_ADDRESS, range(7, 13), start=7400))
        wait_until(lambda: daemon.get_verdict(SCANNER_ADDRESS)["features"].get("attempts") == 12)
        assert daemon.get_metric("cisa_records_received_total") == 6
        assert daemon.get_metric("cisa_algorithm_failures_total") == 0
        assert daemon.get_metric("cisa_damaged_files") == 0

        # The log contains nothing from these sources: the detections were pending in the checkpoint.
        wait_until(lambda: "10.1.0.66" in {incident["source"] for incident in daemon.get("/api/incidents")})
        assert daemon.stop_process() == 0

    sample_states = read_checkpoint(daemon_samples / "checkpoint")["algorithms"]
    saved_states = read_checkpoint(state_directory / "checkpoint")["algorithms"]
    for name in ("model", "pattern_anomalies"):
        sample_history = sample_states[name]["stream"]["history"]
        saved_history = saved_states[name]["stream"]["history"][: len(sample_history)]
        assert normalize_state(saved_history) == normalize_state(sample_history)
    for name in ("service_anomalies", "sequence_anomalies"):
        assert len(saved_states[name]["cases"]) >= len(sample_states[name]["cases"]) > 0
