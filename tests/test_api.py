"""The Python API gives the results of the commands."""

import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import cisa
from cisa.cli.datasets import Dataset
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.cli.test_models import invoke_command
from tests.learning.scenarios import generate_attack_traffic, write_capture
from tests.support import ENVIRONMENT, ROOT, format_port_scan_log, parse_json_lines

START_TIME = datetime.fromtimestamp(BASE_TIME_SECONDS, UTC)


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_capture(tmp_path_factory.mktemp("api") / "monday.pcap", generate_attack_traffic(1))


@pytest.fixture
def scan_frame():
    return pl.DataFrame(
        {
            "Time": [START_TIME + timedelta(seconds=60 - index) for index in range(60)],
            "Source IP": "203.0.113.9",
            "Destination IP": "192.0.2.10",
            "Destination Port": [float(port) for port in range(1, 61)],
            "Action": "deny",
            "Note": "two\nlines",
            "Tags": [["a"]] * 60,
        }
    )


def assert_rows_equal(frame, json_rows, names):
    formatted = frame.with_columns(pl.selectors.datetime().dt.strftime("%Y-%m-%dT%H:%M:%S%.6f%:z"))
    assert formatted.select(names).to_dicts() == [
        {name: row.get(name) for name in names} for row in json_rows
    ]
    assert set().union(*json_rows) <= set(frame.columns)


def test_import_loads_no_dependency():
    code = "import sys, cisa; print({'numpy', 'numba', 'polars', 'msgspec'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True) == "set()\n"


def test_analyze_equals_the_command(capture, tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log("203.0.113.8", range(1, 61)))
    result = cisa.analyze(capture, log, include_all=True)
    verdicts = parse_json_lines(invoke_command("analyze", capture, log, "--json", "--all"))
    names = ["source", "class", "severity", "confidence", "first_seen", "reason"]
    assert_rows_equal(result.verdicts, verdicts, names)
    incidents = [incident for verdict in verdicts for incident in verdict["incidents"]]
    assert len(incidents) >= 2
    incidents.sort(key=lambda incident: incident["id"])
    assert_rows_equal(result.incidents.sort("id"), incidents, [*names, "id", "kind", "answered"])


def test_read_connections_equals_the_command(capture):
    frame = cisa.read_connections(capture)
    assert_rows_equal(
        frame, parse_json_lines(invoke_command("connections", capture, "--json")), frame.columns
    )


def test_features_are_those_of_training(capture):
    frame = cisa.read_connections(capture, features=True).filter(~pl.col("revision"))
    table, _ = Dataset(str(capture)).read_rows()
    assert sorted(frame["feature_count"]) == sorted(table.columns["count"].values)
    assert (frame["protocol_type"] == frame["proto"]).all()
    assert cisa.read_connections(capture, features=["service"]).columns[-2:] == ["revision", "service"]


def test_connections_can_be_read_back_and_analysed(capture):
    frame = cisa.read_connections(capture)
    names = ["time", "src_ip", "src_port", "dest_ip", "dest_port", "proto", "detail"]
    current = frame.sort("revision", maintain_order=True).unique(names[:-1], keep="last")
    assert cisa.read_connections(frame).select(names).sort(names).equals(current.select(names).sort(names))
    expected = cisa.analyze(capture).incidents.select("source", "class").sort("source")
    assert cisa.analyze(frame).incidents.select("source", "class").sort("source").equals(expected)


def test_frame_with_common_column_names_is_merged_with_a_file(scan_frame, tmp_path):
    (tmp_path / "ufw.log").write_text(format_port_scan_log("203.0.113.8", range(1, 61)))
    incidents = cisa.analyze(scan_frame.lazy(), tmp_path / "ufw.log").incidents.sort("source")
    assert incidents.select("source", "class").rows() == [
        ("203.0.113.8", "port_scan"),
        ("203.0.113.9", "port_scan"),
    ]
    assert incidents["first_seen"][1] == START_TIME + timedelta(seconds=1)


def test_result_without_incidents_has_typed_columns(scan_frame):
    incidents = cisa.analyze(scan_frame.head(1)).incidents
    assert incidents.filter(pl.col("severity") == "high", pl.col("last_seen") > START_TIME).is_empty()


def test_configuration_can_be_a_mapping(scan_frame):
    frame = scan_frame.rename({"Destination Port": "Zielport"})
    with pytest.raises(cisa.CisaError, match=r"the DataFrame in argument 1: .*dst_port among .*'Zielport'"):
        cisa.analyze(frame)
    config = {"formats": {"export": {"columns": {"dst_port": "Zielport"}}}}
    assert cisa.analyze(frame, config=config).verdicts["class"].to_list() == ["port_scan"]


def test_invalid_arguments_raise(scan_frame, tmp_path):
    (tmp_path / "notes").write_text("no traffic\n")
    with pytest.raises(cisa.CisaError, match="notes: no traffic"):
        cisa.read_connections(scan_frame, tmp_path / "notes")
    with pytest.raises(cisa.CisaError, match="features: size not among"):
        cisa.read_connections(scan_frame, features=["size"])
    with pytest.raises(cisa.CisaError, match="got 'Mars'"):
        cisa.analyze(scan_frame, timezone="Mars")
    with pytest.raises(TypeError, match="got list"):
        cisa.analyze(["a.pcap"])


def test_documented_examples_print_the_documented_output(capture, monkeypatch, capsys):
    page = (ROOT / "docs/python.md").read_text()
    monkeypatch.chdir(capture.parent)
    exec("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page)), {})
    assert capsys.readouterr().out == "".join(re.findall(r"(?ms)^```text\n(.*?)^```", page))
