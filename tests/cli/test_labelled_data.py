"""Labels in the layouts of public data sets, target leakage, size limits, and a model's incidents."""

import gzip
import json
import lzma
import re

import numpy as np
import pytest

import cisa
from cisa.cli.datasets import Dataset
from cisa.errors import CisaError
from cisa.learning.data import delimited, log_labels
from tests.cli.test_models import ZEEK_FIELDS, format_argus_log, format_zeek_log, invoke_command
from tests.learning.scenarios import LABELS, generate_attack_traffic, write_capture

CLASS_INDICES = np.random.default_rng(0).integers(0, 2, 120).tolist()
ZEEK_LOG = format_zeek_log(CLASS_INDICES)
ZEEK_ROWS = [line.split("\t") for line in ZEEK_LOG.splitlines()[3:]]
ZEEK_TABLE = [ZEEK_FIELDS.split(), *ZEEK_ROWS]


def format_table(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def read_attack_flags(*paths, **options):
    dataset = Dataset(str(paths[0]), more_paths=tuple(map(str, paths[1:])), **options)
    codes, names = dataset.read_labelled_rows().labels
    return [{"Malicious": 1, "Benign": 0, "flow=From-Normal-V42": 0}[names[int(code)]] for code in codes]


LOG_LAYOUTS = {
    "argus_tabs": format_argus_log(CLASS_INDICES).replace(", ->", ",   ->").replace(",", "\t"),
    "label_first": format_table([row[-1], *row[:-1]] for row in ZEEK_TABLE),
    "pipes": format_table(ZEEK_TABLE, "|").replace("Malicious", "Malicious   C&C"),
    "spaces": format_table(ZEEK_TABLE, " "),
    "quoted": format_table([f'"a,{row[1]}"', *(f'"{cell}"' for cell in row)] for row in ZEEK_TABLE),
    "crlf": ZEEK_LOG.replace("\n", "\r\n"),
    "iot23": ZEEK_LOG.replace("\tlabel", "\ttunnel_parents   label   detailed-label")
    .replace("\tBenign", "\t-   Benign   -")
    .replace("\tMalicious", "\t(empty)   Malicious   C&C"),
    "json": "".join(json.dumps(dict(zip(ZEEK_TABLE[0], row, strict=True))) + "\n" for row in ZEEK_ROWS),
    "two_headers": format_table(ZEEK_TABLE[:61])
    + format_table([row[-1], *row[:-1]] for row in [ZEEK_TABLE[0], *ZEEK_ROWS[60:]]),
}


@pytest.mark.parametrize("layout", LOG_LAYOUTS)
def test_each_record_gets_the_label_of_its_line(tmp_path, layout):
    (tmp_path / "log").write_bytes(LOG_LAYOUTS[layout].encode())
    assert read_attack_flags(tmp_path / "log") == CLASS_INDICES


def test_labels_are_read_from_compressed_files_and_directories(tmp_path):
    (tmp_path / "a.xz").write_bytes(lzma.compress(format_table(ZEEK_TABLE[:61]).encode()))
    (tmp_path / "b.gz").write_bytes(gzip.compress(format_table([ZEEK_TABLE[0], *ZEEK_ROWS[60:]]).encode()))
    assert read_attack_flags(tmp_path) == CLASS_INDICES
    assert read_attack_flags(tmp_path / "b.gz", tmp_path / "a.xz") == CLASS_INDICES


def test_label_column_of_a_log_can_be_named(tmp_path):
    (tmp_path / "log").write_text(ZEEK_LOG.replace("label", "truth"))
    assert read_attack_flags(tmp_path / "log", label_column="Truth") == CLASS_INDICES
    with pytest.raises(CisaError, match="no record has a value in --label-column 'verdict'"):
        read_attack_flags(tmp_path / "log", label_column="verdict")


def test_line_labelled_unknown_is_left_out(tmp_path):
    (tmp_path / "log").write_text(ZEEK_LOG.replace("Malicious", "Unknown"))
    assert read_attack_flags(tmp_path / "log") == [0] * CLASS_INDICES.count(0)


def test_victim_is_not_reported_for_its_replies(tmp_path):
    def write_log(flows):
        header = "ts id.orig_h id.orig_p id.resp_h id.resp_p proto conn_state orig_pkts resp_pkts label"
        rows = [[str(1750000000 + index), *flow.split()] for index, flow in enumerate(flows)]
        (tmp_path / "log").write_text(format_table([header.split(), *rows]))

    flows = []
    for index in range(1, 41):
        flows += [
            f"10.0.0.1 {40000 + index} 10.0.1.1 80 tcp SF 9 9 Benign",
            f"203.0.113.9 {40000 + index} 10.0.0.2 {index} udp S0 1 0 Malicious",
            f"10.0.0.2 3 198.51.100.{index} 3 icmp OTH 1 0 Malicious",
            f"10.0.0.2 53 198.51.100.{index} {50000 + index} udp S0 1 0 Malicious",
        ]
    write_log(flows)
    invoke_command("train", tmp_path / "log", "--out", tmp_path / "model")
    assert invoke_command("predict", tmp_path / "model", tmp_path / "log").split().count("malicious") == 120
    result = cisa.analyze(tmp_path / "log", config={"algorithms": {"model": {"file": f"{tmp_path}/model"}}})
    assert result.incidents.filter(**{"class": "malicious"})["source"].to_list() == ["203.0.113.9"]


def test_address_column_named_target_is_no_label(tmp_path):
    rows = (f"{1750000000 + port},10.0.0.1,10.0.0.2,{port},deny\n" for port in range(1, 9))
    (tmp_path / "log").write_text("time,source,target,port,action\n" + "".join(rows))
    with pytest.raises(CisaError, match="no labels"):
        read_attack_flags(tmp_path / "log")


@pytest.fixture
def unsw_file(tmp_path):
    rng = np.random.default_rng(0)
    rows = [["id", "sttl", "rate", "attack_cat", "label"]]
    for index, category in enumerate(["Normal"] * 100 + ["DoS", "Exploits"] * 50):
        is_attack = int(category != "Normal")
        cells = (index, rng.integers(20) + 15 * is_attack, rng.integers(9), category, is_attack)
        rows.append(list(map(str, cells)))
    (tmp_path / "unsw.csv").write_text(format_table(rows))
    return tmp_path / "unsw.csv"


@pytest.mark.parametrize(
    ("options", "classes", "features", "left_out"),
    [
        ([], ["normal", "attack"], ["sttl", "rate"], "reveal the label: attack_cat, id"),
        (
            ["--label-column", "attack_cat", "--drop", "id,Rate"],
            ["normal", "dos", "exploits"],
            ["sttl"],
            "another label: label",
        ),
    ],
)
def test_column_that_reveals_the_label_is_left_out(unsw_file, caplog, options, classes, features, left_out):
    model_file = unsw_file.with_name("model")
    invoke_command("train", unsw_file, "--out", model_file, *options)
    model = json.loads(model_file.read_text())
    assert model["classes"] == classes
    assert list(model["features"]) == features
    assert left_out in caplog.text
    result = json.loads(invoke_command("evaluate", model_file, unsw_file, "--json", *options[:2]))
    assert result["unknown_classes"] == {}


@pytest.mark.parametrize("option", ["--label-column", "--drop"])
def test_unknown_column_error_lists_the_columns(unsw_file, option):
    with pytest.raises(CisaError, match="not among attack_cat, id, label, rate, sttl"):
        invoke_command("train", unsw_file, "--out", unsw_file.with_name("model"), option, "ttl")


def test_tables_of_features_are_concatenated(tmp_path):
    (tmp_path / "a.csv").write_text("size,rate,label\n1,,Benign\n")
    (tmp_path / "b.csv").write_text("label|rate|size\nMalicious|2|3\n")
    table = Dataset(str(tmp_path)).read_labelled_rows()
    assert table.columns["size"].values.tolist() == [1, 3]
    assert table.columns["rate"].categories is None
    (tmp_path / "c.csv").write_text("size,label\n1,Benign\n")
    with pytest.raises(CisaError, match=r"columns differ .* in rate"):
        Dataset(str(tmp_path)).read_labelled_rows()


def test_attack_name_is_refused_for_a_labelled_log(tmp_path):
    (tmp_path / "log").write_text(ZEEK_LOG)
    with pytest.raises(CisaError, match="--attack names the class of an unlabelled sample"):
        invoke_command("train", tmp_path / "log", "--out", tmp_path / "model", "--auto", "--attack", "rat")


@pytest.mark.parametrize("text", [ZEEK_LOG, "size,label\n" + "1,normal\n" * 120], ids=["log", "table"])
def test_data_above_the_row_limit_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.setattr(delimited, "MAX_ROWS", 100)
    monkeypatch.setattr(log_labels, "MAX_CONNECTIONS", 100)
    (tmp_path / "data.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(CisaError, match="more than 100 r"):
        Dataset(str(tmp_path / "data.gz")).read_rows()


def test_evaluate_reports_incidents_and_flagged_hosts(tmp_path):
    capture = write_capture(tmp_path / "day.pcap", generate_attack_traffic(1))
    labels = tmp_path / "labels.csv"
    model = tmp_path / "model"
    labels.write_text(LABELS)
    invoke_command("train", capture, "--labels", labels, "--out", model, "--learner", "ripper")
    impact = json.loads(invoke_command("evaluate", model, capture, "--labels", labels, "--json"))["impact"]
    assert impact["model"]["benign_hosts_flagged"] == 0
    assert impact["model"]["attackers_found"] >= 1
    assert impact["model"]["incidents_per_day"] == impact["model"]["incidents"] / impact["days"]
    labels.write_text(LABELS.replace(",scan", ",normal"))
    report = invoke_command("evaluate", model, capture, "--labels", labels)
    assert "incidents a day" in report
    assert "accuses include 203.0.113.10." in report
    config = tmp_path / "cisa.toml"
    config.write_text(f"[algorithms.model]\nfile = '{model}'\n")
    report = invoke_command("analyze", capture, "--config", config)
    assert re.search(r"(?m)^many -> 10\.3\.0\.80 +syn_flood", report)
    assert not re.search(r"(?m)^10\.3\.0\.80 ", report)
