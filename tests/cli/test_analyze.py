"""The commands that read files: `analyze`, `connections` and `demo`."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.main import get_command

from cisa.cli.app import app
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import RESET, build_probes, merge_by_time, packets
from tests.support import ENVIRONMENT, format_port_scan_log, parse_json_lines, run_cli

SCANNER_ADDRESS = "203.0.113.9"
SCAN_PACKETS = merge_by_time(
    build_probes(packets(np.arange(30) / 10, SCANNER_ADDRESS, "10.0.0.5", 40000, 1 + np.arange(30)), RESET)
)


def test_demo_flags_scanners_but_not_clients():
    result = run_cli("demo")
    assert "demo --console" in result.stderr
    rows = {line.split()[0]: line.split()[1] for line in result.stdout.splitlines() if "_scan" in line}
    assert rows.items() >= {"10.1.7.23": "ip_scan", "203.0.113.10": "port_scan"}.items()
    assert "ip_scan (slow)" in result.stdout
    assert not rows.keys() & {"10.1.9.9", "192.0.2.80", "192.0.2.33", "10.1.9.7"}


def test_json_verdict_describes_a_port_scan(tmp_path):
    result = run_cli("analyze", "--json", write_pcap(tmp_path / "scan.pcap", SCAN_PACKETS))
    (verdict,) = parse_json_lines(result.stdout)
    assert (verdict["source"], verdict["class"], verdict["level"]) == (SCANNER_ADDRESS, "port_scan", 4)
    assert verdict["first_seen"] == "2025-06-15T15:06:40.000000+00:00"
    assert (
        verdict["features"].items() >= {"failure_share": 1, "max_rate": 10, "distinct_services": 30}.items()
    )
    assert verdict["opinions"][0]["algorithm"] == "rules"
    assert result.stderr.endswith("60 records read, 0 ignored, 0 rejected\n")


def test_compressed_and_piped_copies_give_the_same_output(tmp_path):
    path = write_pcap(tmp_path / "demo.pcap", scenarios.generate_demo_traffic())
    expected = run_cli("analyze", "--json", "--all", path).stdout
    assert len(expected.splitlines()) > 100
    for compress in (bytes, gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)):
        result = run_cli("analyze", "--json", "--all", "-", input=compress(path.read_bytes()))
        assert result.stdout.decode() == expected


def test_a_rotated_set_is_merged_by_time(tmp_path):
    for index in range(4):
        text = format_port_scan_log(SCANNER_ADDRESS, range(1 + 3 * index, 4 + 3 * index), start=3600 * index)
        (tmp_path / f"ufw.log.{(index + 2) % 4}.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "ufw.log").touch()
    connections = parse_json_lines(run_cli("connections", "--json", tmp_path).stdout)
    assert [connection["dest_port"] for connection in connections] == list(range(1, 13))
    result = run_cli("analyze", "--json", tmp_path)
    assert (result.returncode, parse_json_lines(result.stdout)[0]["class"]) == (0, "port_scan")
    assert "ufw.log: the file is empty" in result.stderr
    assert run_cli("analyze", *tmp_path.iterdir()).returncode == 1


def test_directions_in_separate_captures_are_paired(tmp_path):
    traffic = scenarios.generate_browsing(np.random.default_rng(1), 30_000, 1, 600)
    traffic = merge_by_time(traffic)
    capture_paths = [
        write_pcap(
            tmp_path / f"{is_from_client}.pcap", traffic[(traffic["src_port"] > 1024) == is_from_client]
        )
        for is_from_client in (False, True)
    ]
    (verdict,) = parse_json_lines(run_cli("analyze", "--json", "--all", *capture_paths).stdout)
    assert (verdict["class"], verdict["features"]["failed_targets"]) == ("normal", 0)
    assert verdict["features"]["attempts"] == pytest.approx(30_000, abs=100)


def test_connections_lists_paired_and_raw_records(tmp_path):
    path = write_pcap(tmp_path / "scan.pcap", SCAN_PACKETS)
    first = parse_json_lines(run_cli("connections", "--json", path).stdout)[0]
    expected = {
        "src_ip": SCANNER_ADDRESS,
        "src_port": 40000,
        "dest_ip": "10.0.0.5",
        "dest_port": 1,
        "proto": "tcp",
    }
    assert first.items() >= (expected | {"outcome": "failed", "detail": "refused"}).items()
    assert len(run_cli("connections", path).stdout.splitlines()) == 31
    assert len(run_cli("connections", "--json", "--raw", path).stdout.splitlines()) == 60


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (gzip.compress(b""), "empty"),
        (b"Dear diary,\n", "no traffic in a recognised format"),
        (bytes(range(256)) * 99, "no traffic in a recognised format"),
        (b"\x1f\x8b" + bytes(50), "cannot be read"),
    ],
    ids=["missing", "empty", "empty-gzip", "prose", "binary", "bad-gzip"],
)
def test_unreadable_file_gives_a_one_line_error(tmp_path, content, expected_message):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    result = run_cli("analyze", path)
    (line,) = [line for line in result.stderr.splitlines() if "compiling" not in line]
    assert (result.returncode, result.stdout) == (1, "")
    assert str(path) in line
    assert expected_message in line


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 0)])
def test_truncated_capture_gives_results_and_a_warning(tmp_path, compress):
    path = write_pcap(tmp_path / "scan.pcap", SCAN_PACKETS)
    path.write_bytes(compress(path.read_bytes())[:-100])
    result = run_cli("analyze", path)
    assert result.returncode == 0
    assert "port_scan" in result.stdout
    assert "cut off" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("window_hour = 2", "window_hour: unknown key; the nearest valid one is `window_hours`"),
        ("[incidents]\nquiet = 2", "incidents.quiet: unknown key; the nearest valid one is `quiet_minutes`"),
        ("[[inputs]]\nfolow = 'x'", "inputs[0].folow: unknown key; the nearest valid one is `follow`"),
        ("[algorithms.rules]\nfailed_target = 5", "algorithms.rules.failed_target: unknown key"),
        ("memory_mb = 'a lot'", "memory_mb: Expected `int`"),
        ("home_networks = ['10.0.0.0/33']", "home_networks: '10.0.0.0/33'"),
        ("listen = ", "line 1"),
    ],
)
def test_invalid_configuration_error_names_the_key(tmp_path, text, message):
    (tmp_path / "cisa.toml").write_text(text + "\n")
    result = run_cli(
        "analyze", "--config", tmp_path / "cisa.toml", write_pcap(tmp_path / "scan.pcap", SCAN_PACKETS)
    )
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.parametrize("arguments", [["analyze"], ["run"], ["run", "--rate", "5"]])
def test_usage_error_exits_with_status_2(arguments):
    assert run_cli(*arguments).returncode == 2


def test_commands_have_their_documented_names():
    expected = (
        "analyze connections run status incidents feedback explain novelty algorithms demo compile "
        "mine train predict evaluate adapt export blocks models"
    )
    assert " ".join(get_command(app).commands) == expected


def test_kernels_are_cached_outside_the_package(tmp_path):
    command = [
        sys.executable,
        "-c",
        "from cisa.compiled.index import HashIndex; HashIndex().reserve_rows(5000)",
    ]
    environment = ENVIRONMENT | {"XDG_CACHE_HOME": os.devnull, "TMPDIR": str(tmp_path)}
    cold_run = subprocess.run(command, env=environment, capture_output=True, text=True)
    warm_run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "compiling" in cold_run.stderr
    assert warm_run.stderr == ""
    assert list(tmp_path.glob("cisa-*/*/*.nbc"))
