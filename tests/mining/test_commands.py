"""End-to-end tests of `cisa mine` and `cisa train --auto`."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from cisa.cli.app import app
from cisa.cli.audits import read_events
from cisa.cli.datasets import Dataset
from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE
from cisa.features.connections.columns import Column
from cisa.learning.data.traffic import build_traffic_table
from cisa.learning.mining.feature_file import read_features
from cisa.learning.model.schema import load_model
from cisa.learning.training.evaluation import evaluate_model
from cisa.learning.training.settings import Settings
from cisa.learning.training.trainer import train_model
from cisa.synthetic.office import generate_office_traffic, generate_password_guessing
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.scenarios import generate_spoofed_syns
from cisa.synthetic.traffic import hosts, merge_by_time, packets
from tests.support import ENVIRONMENT, ROOT, TIMEOUT_SECONDS, Daemon, parse_json_lines, wait_until

MANUAL = (ROOT / "docs" / "mining.md").read_text()


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Run the tutorial in the manual. Return its directory and the stdout of each shell block."""
    directory = tmp_path_factory.mktemp("tutorial")
    outputs = []
    shell_functions = f'python() {{ "{sys.executable}" "$@"; }}; cisa() {{ python -m cisa "$@"; }}\n'
    for block in re.findall(r"```sh\n(.*?)```", MANUAL.partition("## Patterns")[0], re.S):
        options = {"cwd": directory, "env": ENVIRONMENT, "timeout": TIMEOUT_SECONDS, "text": True}
        process = subprocess.run(["sh", "-ec", shell_functions + block], capture_output=True, **options)
        assert process.returncode == 0, process.stderr
        outputs.append(process.stdout)
    return directory, outputs


@pytest.fixture(scope="module")
def capture_directory(tmp_path_factory):
    """Write three small captures, and return their directory."""
    directory = tmp_path_factory.mktemp("captures")
    rng = np.random.default_rng(0)
    write_pcap(directory / "normal.pcap", merge_by_time(generate_office_traffic(rng, 400, 1000)))
    write_pcap(
        directory / "flood.pcap",
        merge_by_time(generate_office_traffic(rng, 100, 250), generate_spoofed_syns(rng, 300, 3)),
    )
    attack = generate_password_guessing(rng, "10.1.0.66", "10.3.0.80", 100, 200, 0.1)
    write_pcap(directory / "guessing.pcap", merge_by_time(generate_office_traffic(rng, 300, 600), attack))
    return directory


def test_tutorial_model_detects_the_attack_that_the_rules_miss(tutorial):
    rules_output, mine_output, train_output, model_output = tutorial[1]
    assert "10.1.0.99" not in rules_output
    assert "src_host=10.1.0.66" in mine_output
    assert "src_host_dst_host_60s_count" in train_output
    assert re.search(r"10\.1\.0\.99 .*guessing", model_output)


def test_tutorial_report_lists_every_feature_and_is_self_contained(tutorial):
    directory = tutorial[0]
    page = (directory / "mining.html").read_text()
    assert all(name in page for name in read_features(directory / "features.toml"))
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_constructed_features_beat_the_basic_ones_on_a_separate_capture(tutorial):
    directory = tutorial[0]
    model = load_model(directory / "guessing.json")
    events = read_events(Dataset(str(directory / "attack.pcap")))
    table, connections = build_traffic_table(
        events, 3, [name for name in model.features if name in CATALOGUE]
    )
    is_attack = connections["src_lo"] == hosts("10.1.0.66", 0)[1]
    labels = Column(is_attack.astype(float), ("normal", "guessing"))
    basic_model = train_model(replace(table, labels=labels), model.costs, Settings())
    test_table = Dataset(str(directory / "later.pcap"), directory / "later.csv").read_labelled_rows(model)
    constructed_score = evaluate_model(model, test_table, model.costs).model
    basic_score = evaluate_model(basic_model, test_table, model.costs).model
    assert min(constructed_score.recall) > 0.9 > min(basic_score.recall)
    assert constructed_score.average_cost < basic_score.average_cost / 2


def test_the_daemon_runs_the_model(tutorial, tmp_path):
    directory = tutorial[0]
    config = f'[algorithms.model]\nfile = "{directory / "guessing.json"}"\n'
    with Daemon(tmp_path, "--replay", directory / "later.pcap", config=config) as daemon:
        wait_until(lambda: any(alert["src_ip"] == "10.1.0.99" for alert in daemon.read_alerts()))


def test_json_has_patterns_and_features(capture_directory):
    lines = parse_json_lines(
        run_cli(
            "mine",
            capture_directory / "flood.pcap",
            "--baseline",
            capture_directory / "normal.pcap",
            "--json",
        )
    )
    flood = {"service": "http", "flag": "S0"}
    assert (lines[0]["left"], lines[0]["right"]) == ([flood, flood], flood)
    assert (lines[0]["axis"], lines[0]["reference"], lines[0]["window"]) == (["service"], ["dst_host"], 2)
    assert {line["kind"] for line in lines} == {"episode", "association", "feature"}


def test_flood_model_classifies_isolated_unanswered_connections_as_normal(
    capture_directory, tutorial, tmp_path
):
    rng = np.random.default_rng(1)
    model = tmp_path / "model.json"
    run_cli(
        "train",
        capture_directory / "flood.pcap",
        "--baseline",
        tutorial[0] / "normal.pcap",
        "--auto",
        "--out",
        model,
    )
    isolated = packets(100 * np.arange(5), "10.1.0.5", "10.3.0.80", 40000 + np.arange(5), 80)
    assert set(run_cli("predict", model, write_pcap(tmp_path / "isolated.pcap", isolated)).split()) == {
        "normal"
    }
    flood = write_pcap(tmp_path / "flood.pcap", generate_spoofed_syns(rng, 400, 8, "10.3.0.82"))
    assert run_cli("predict", model, flood).split().count("attack") > 380


def test_packets_can_be_mined(capture_directory):
    text = run_cli(
        "mine", capture_directory / "flood.pcap", "--baseline", capture_directory / "normal.pcap", "--packets"
    )
    assert "(service=http, tcp_flags=S), (service=http, tcp_flags=S) ==> (service=http, tcp_flags=S)" in text


def test_table_yields_association_rules_that_the_report_escapes(tmp_path):
    (tmp_path / "rows.csv").write_text("user,shell\n" + "<script>,sh\nroot,bash\n" * 10)
    assert "(user=<script>) ==> (shell=sh)" in run_cli(
        "mine", tmp_path / "rows.csv", "--html", tmp_path / "r.html"
    )
    page = (tmp_path / "r.html").read_text()
    assert "user=&lt;script&gt;" in page
    assert "<script>" not in page


def test_feature_status_overrides_selection_with_labels_as_baseline(capture_directory, tmp_path):
    (tmp_path / "labels.csv").write_text("source,label\n10.1.0.66,guessing\n")
    rejected = '[features.no]\noperator = "count"\nsame = "src_host"\nseconds = 2\nstatus = "rejected"\n'
    (tmp_path / "f.toml").write_text(re.search(r"```toml\n(version.*?)```", MANUAL, re.S)[1] + rejected)
    arguments = (
        "--labels",
        tmp_path / "labels.csv",
        "--features",
        tmp_path / "f.toml",
        "--out",
        tmp_path / "m",
    )
    run_cli(
        "train",
        capture_directory / "guessing.pcap",
        *arguments,
        "--auto",
        "--reference",
        "src_host",
        "--window",
        2,
    )
    selected = json.loads((tmp_path / "m").read_text())["constructed"]
    assert "failed_logins_from_source" in selected
    assert not selected.keys() & {"no", "src_host_2s_count"}
    run_cli("train", capture_directory / "guessing.pcap", *arguments)
    assert list(load_model(tmp_path / "m").constructed) == ["failed_logins_from_source"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train normal.pcap --baseline normal.pcap --auto --out m", "no pattern that the baseline lacks"),
        ("train flood.pcap --auto --out m", "give --baseline NORMAL"),
        ("train flood.pcap --baseline normal.pcap --auto --out normal.pcap", "would overwrite an input"),
        ("mine flood.pcap --html flood.pcap", "would overwrite an input"),
        ("mine flood.pcap --features normal.pcap", "normal.pcap: not UTF-8"),
    ],
)
def test_invalid_arguments_raise_a_specific_error(capture_directory, monkeypatch, arguments, message):
    monkeypatch.chdir(capture_directory)
    with pytest.raises(CisaError, match=message):
        run_cli(*arguments.split())
