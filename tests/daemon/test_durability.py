import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from cisa.bus.messages import Finding
from cisa.config import Incidents
from cisa.daemon.state import checkpoint_file, validation
from cisa.incidents.database import Database
from cisa.incidents.incident import Incident
from cisa.incidents.search import Search, find_incidents
from tests.support import (
    ENVIRONMENT,
    ROOT,
    TIMEOUT_SECONDS,
    Daemon,
    append_text,
    format_port_scan_log,
    run_cli,
    wait_until,
)

SCANNER_ADDRESS = "203.0.113.9"
RELEASED = Path(__file__).parent / "released"


def test_every_validated_range_names_a_stored_field():
    dtypes = (*validation._SOURCE_DTYPES.values(), validation.SENDER, validation.FLOW, validation.RECORD)
    stored_fields = {name for dtype in dtypes for name in dtype.names}
    assert validation._RANGES.keys() - stored_fields == set()


def test_a_slow_scan_that_spans_a_restart_is_found(tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log(SCANNER_ADDRESS, range(1, 7), gap=1800))
    with Daemon(tmp_path, "--follow", log) as daemon:
        wait_until(lambda: daemon.get_verdict(SCANNER_ADDRESS)["class"] == "unknown")
        assert daemon.stop_process() == 0
    append_text(log, format_port_scan_log(SCANNER_ADDRESS, range(7, 13), start=6 * 1800, gap=1800))
    with Daemon(tmp_path, "--follow", log) as daemon:
        assert wait_until(daemon.read_alerts)[0]["cisa"]["modifiers"] == ["slow"]
        wait_until(lambda: daemon.get_verdict(SCANNER_ADDRESS)["features"]["attempts"] == 12)
        assert daemon.get_metric("cisa_records_received_total") == 6


def survive_kills(directory, kills, seed):
    """Kill the daemon `kills` times at random moments. Return the counts of lines, incidents and alerts.

    Each round adds a scanner, and more probes by all earlier scanners.
    """
    rng = random.Random(seed)
    line_counts = {}
    log = directory / "ufw.log"
    log.touch()
    for round_index in range(kills):
        line_counts[f"203.0.{round_index}.9"] = 0
        with Daemon(directory, "--follow", log, config="checkpoint_seconds = 0.05") as daemon:
            for part in range(3):
                for source, count in line_counts.items():
                    append_text(
                        log,
                        format_port_scan_log(
                            source, range(1 + count, 5 + count), start=180 * round_index + 60 * part
                        ),
                    )
                    line_counts[source] += 4
                time.sleep(rng.uniform(0, 0.25))
    with Daemon(directory, "--follow", log) as daemon:
        wait_until(
            lambda: (
                {name: daemon.get_verdict(name)["features"].get("attempts") for name in line_counts}
                == line_counts
            )
        )
        wait_until(lambda: {alert["src_ip"] for alert in daemon.read_alerts()} >= line_counts.keys())
        incidents = [incident for incident in daemon.get("/api/incidents") if incident["kind"] == "source"]
        assert sorted(incident["source"] for incident in incidents) == sorted(line_counts)
        assert {
            alert["cisa"]["id"] for alert in daemon.read_alerts() if alert["cisa"]["kind"] == "source"
        } == {incident["id"] for incident in incidents}
        return sum(line_counts.values()), len(incidents), len(daemon.read_alerts())


def test_kills_neither_lose_nor_duplicate_incidents(tmp_path):
    assert survive_kills(tmp_path, 6, seed=1)[1] == 6


def test_rereading_a_log_after_a_kill_duplicates_no_incident(tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(
        "".join(format_port_scan_log(SCANNER_ADDRESS, range(1, 20), start=86400 * day) for day in (0, 5, 10))
    )
    for _ in range(2):
        with Daemon(tmp_path, "--follow", log) as daemon:
            wait_until(
                lambda: daemon.get_verdict(SCANNER_ADDRESS).get("first_seen", "").startswith("2025-06-25")
            )
            wait_until(lambda: len(daemon.read_alerts()) >= 3)
            time.sleep(0.3)
            assert (
                len(daemon.get("/api/incidents"))
                == len({alert["cisa"]["id"] for alert in daemon.read_alerts()})
                == 3
            )


@pytest.fixture
def released_state_log(tmp_path):
    """Copy a format 1 state directory, and return a log that continues it.

    In that state, 203.0.113.9 has 6 failed targets and 203.0.113.7 has an incident.
    """
    shutil.copytree(RELEASED / "1", tmp_path / "state")
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log(SCANNER_ADDRESS, range(7, 13), start=600))
    return log


def test_released_state_is_fully_restored(tmp_path, released_state_log):
    with Daemon(
        tmp_path, "--follow", released_state_log, config="[incidents]\nretention_days = 1e5"
    ) as daemon:
        wait_until(lambda: daemon.get_verdict(SCANNER_ADDRESS)["features"].get("failed_targets") == 12)
        assert daemon.get_verdict("203.0.113.7")["features"]["distinct_services"] == pytest.approx(
            4200, rel=0.05
        )
        wait_until(
            lambda: (
                sorted(incident["source"] for incident in daemon.get("/api/incidents"))
                == ["203.0.113.7", SCANNER_ADDRESS]
            )
        )
        assert (
            daemon.get_metric("cisa_algorithm_failures_total") == daemon.get_metric("cisa_damaged_files") == 0
        )


def test_corrupt_files_are_quarantined_and_reported(tmp_path, released_state_log):
    for name in ("checkpoint", "incidents.db"):
        path = tmp_path / "state" / name
        data = path.read_bytes()
        path.write_bytes(data[:4096] + b"\xa5" * 4096 + data[8192:])
    with Daemon(tmp_path, "--follow", released_state_log) as daemon:
        wait_until(lambda: daemon.get_verdict(SCANNER_ADDRESS)["features"].get("failed_targets") == 6)
        assert daemon.get_metric("cisa_damaged_files") == 2
        assert "checkpoint is damaged" in daemon.log
        assert len(list(daemon.state.glob("checkpoint.damaged-*"))) == 1


def test_checkpoint_with_valid_checksums_and_wrong_row_counts_is_quarantined(tmp_path, released_state_log):
    path = tmp_path / "state/checkpoint"
    parts = {
        part_type: next(checkpoint_file.iter_parts(path, part_type))
        for part_type in ("inputs", "sources", "algorithms")
    }
    parts["sources"]["contacts"] = parts["sources"]["contacts"][:1]
    with checkpoint_file.write_checkpoint(path) as add_part:
        for name, part in parts.items():
            add_part(name, part)
    with Daemon(tmp_path, "--follow", released_state_log) as daemon:
        wait_until(lambda: daemon.get_verdict(SCANNER_ADDRESS)["features"].get("failed_targets") == 6)
        assert "checkpoint is damaged (row counts do not match" in daemon.log


def test_corrupt_checkpoints_cause_no_crash_and_stay_within_resource_limits():
    command = [sys.executable, "-m", "tests.daemon.fuzz", "100"]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=ENVIRONMENT, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert outcomes["quarantined"] > 25
    assert outcomes["restored"] > 15


@pytest.mark.parametrize("name", ["checkpoint", "incidents.db"])
def test_a_newer_format_is_refused_untouched(tmp_path, released_state_log, name):
    path = tmp_path / "state" / name
    if name == "checkpoint":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("version", "99")
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA user_version = 99")
    original_bytes = path.read_bytes()
    result = run_cli(
        "run", "--follow", released_state_log, "--state-dir", path.parent, "--listen", "127.0.0.1:0"
    )
    assert (result.returncode, "newer release" in result.stderr, path.read_bytes()) == (
        1,
        True,
        original_bytes,
    )


def test_a_stalled_sink_does_not_stop_detection(tmp_path, released_state_log):
    os.mkfifo(tmp_path / "state/eve.json")
    with Daemon(tmp_path, "--follow", released_state_log) as daemon:
        wait_until(
            lambda: SCANNER_ADDRESS in {incident["source"] for incident in daemon.get("/api/incidents")}
        )
        assert daemon.get_metric("cisa_alerts_delivered_total") == 0
        assert daemon.stop_process() == 0
    (tmp_path / "state/eve.json").unlink()
    with Daemon(tmp_path, "--follow", released_state_log) as daemon:
        assert wait_until(daemon.read_alerts)[-1]["src_ip"] == SCANNER_ADDRESS


def test_a_full_disk_does_not_stop_detection(tmp_path):
    state, log = tmp_path / "state", tmp_path / "ufw.log"
    state.mkdir()
    log.touch()
    # A small file system that only the daemon's own mount namespace has.
    mount_prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m none "$0" && exec "$@"',
        state,
    ]
    if subprocess.run([*mount_prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    with Daemon(tmp_path, "--follow", log, config="checkpoint_seconds = 0.1", prefix=mount_prefix) as daemon:
        daemon.state = Path(f"/proc/{daemon.process.pid}/root{state}")
        with pytest.raises(OSError, match="No space"):
            (daemon.state / "filler").write_bytes(bytes(4 << 20))
        append_text(log, format_port_scan_log(SCANNER_ADDRESS, range(1, 20)))
        wait_until(
            lambda: all(
                daemon.get_metric("cisa_storage_failures_total", store=name)
                for name in ("incidents", "checkpoint")
            )
        )
        wait_until(
            lambda: [incident["source"] for incident in daemon.get("/api/incidents")] == [SCANNER_ADDRESS]
        )
        last_save_time = daemon.get_metric("cisa_checkpoint_timestamp_seconds")
        (daemon.state / "filler").unlink()
        assert [alert["src_ip"] for alert in wait_until(daemon.read_alerts)] == [SCANNER_ADDRESS]
        wait_until(lambda: daemon.get_metric("cisa_checkpoint_timestamp_seconds") > last_save_time)


def test_database_enforces_max_stored_and_retention_days(tmp_path):
    database = Database(tmp_path / "incidents.db", Incidents(max_stored=100))
    finding = Finding(
        subject=SCANNER_ADDRESS, label="port_scan", reason="", confidence=1, first_seen=0, last_seen=0
    )
    for index in range(250):
        database.record_change(Incident(str(index), "low", finding), "opened")
    database.flush()
    assert find_incidents(database, Search(), 0, 1)[1] == 100
    database.close()
    database = Database(tmp_path / "incidents.db", Incidents(retention_days=1e-12))
    database.flush()
    assert find_incidents(database, Search(), 0, 1)[1] == 0
    database.close()
