import json

import numpy as np
import pytest
from typer.testing import CliRunner

from cisa.cli.app import app
from cisa.errors import CisaError
from tests.learning.scenarios import LABELS, generate_attack_traffic, write_capture
from tests.support import parse_json_lines, run_cli

ZEEK_FIELDS = "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto duration conn_state label"
ARGUS_HEADER = (
    "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,sTos,dTos,TotPkts,TotBytes,SrcBytes,Label"
)


def invoke_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def format_kdd_lines(labels):
    fields_by_label = {
        "normal": "tcp,http,SF,200",
        "smurf": "icmp,ecr_i,SF,1032",
        "satan": "tcp,private,REJ,0",
    }
    return "".join(
        f"0,{fields_by_label.get(label, fields_by_label['satan'])}{',0' * 36},{label}.\n" for label in labels
    )


@pytest.fixture
def kdd_files(tmp_path):
    (tmp_path / "kdd").write_text(format_kdd_lines(["normal", "smurf", "satan"] * 100))
    invoke_command("train", tmp_path / "kdd", "--out", tmp_path / "model")
    return tmp_path / "model", tmp_path / "kdd"


def test_evaluate_prints_confusion_matrix_and_baseline(kdd_files):
    report = invoke_command("evaluate", *kdd_files)
    assert "Confusion matrix" in report
    assert "plain decision tree" in report


def test_evaluate_prints_json_scores(kdd_files):
    model, data = kdd_files
    score = json.loads(invoke_command("evaluate", model, data, "--json"))
    assert score["model"]["confusion"] == (100 * np.eye(3)).tolist()
    assert score["cost_without_detection"] == 1  # the mean of the KDD Cup costs 0, 2 and 1


def test_predict_classifies_unlabelled_kdd_records(kdd_files):
    model, data = kdd_files
    data.write_text("".join(line.rpartition(",")[0] + "\n" for line in data.read_text().splitlines()[:3]))
    assert run_cli("predict", model, data).stdout == "normal\ndos\nprobe\n"
    predictions = parse_json_lines(invoke_command("predict", model, data, "--json"))
    assert [prediction["class"] for prediction in predictions] == ["normal", "dos", "probe"]


def test_export_lists_rules_as_text(kdd_files):
    model, _ = kdd_files
    assert "dos :- " in invoke_command("export", model, "--to", "text")


def test_csv_with_custom_columns(tmp_path):
    data = tmp_path / "logins.csv"
    model = tmp_path / "model"
    data.write_text("Failures,Shell,Label\n" + "0,bash,benign\n9,sh,guessing\n" * 50)
    invoke_command("train", data, "--out", model)
    data.write_text("shell,failures\nbash,0\nsh,12\n")
    assert invoke_command("predict", model, data).split() == ["normal", "guessing"]


def test_capture_with_labels_file(tmp_path):
    capture = write_capture(tmp_path / "day.pcap", generate_attack_traffic(1))
    labels = tmp_path / "labels.csv"
    labels.write_text(LABELS)
    report = invoke_command(
        "train", capture, "--labels", labels, "--out", tmp_path / "model", "--learner", "ripper"
    )
    assert "Learnt normal, scan, syn_flood" in report
    assert "WAITING" in report
    predictions = parse_json_lines(invoke_command("predict", tmp_path / "model", capture, "--json"))
    assert {prediction["class"] for prediction in predictions if prediction["src_ip"] == "203.0.113.10"} == {
        "scan"
    }


def test_labels_file_that_matches_no_connection_is_rejected(tmp_path):
    capture = write_capture(tmp_path / "day.pcap", generate_attack_traffic(1))
    labels = tmp_path / "labels.csv"
    labels.write_text("source,start,end,label\n203.0.113.10,2025-06-15T15:00:00Z,2025-06-15T15:01:00Z,scan\n")
    with pytest.raises(CisaError, match="single class"):
        invoke_command("train", capture, "--labels", labels, "--out", tmp_path / "model")


def format_zeek_log(class_indices):
    suffixes = ["80\ttcp\t1.5\tSF\tBenign", "23\ttcp\t0.1\tS0\tMalicious"]
    lines = (
        f"{1750000000 + n}.0\tC{n}\t10.0.0.{n % 9 + 1}\t{40000 + n}\t10.0.1.1\t{suffixes[class_index]}"
        for n, class_index in enumerate(class_indices)
    )
    return "\n".join(
        ["#separator \\x09", "#path\tconn", "\t".join(["#fields", *ZEEK_FIELDS.split()]), *lines, ""]
    )


def format_argus_log(class_indices):
    suffixes = ["80,FSPA_FSPA,0,0,20,9400,400,flow=From-Normal-V42", "23,S_,0,0,1,60,60,Malicious"]
    lines = (
        f"2025/06/15 15:{n // 60:02}:{n % 60:02}.0,0.5,tcp,10.0.0.1,{40000 + n}, ->,"
        f"10.0.1.1,{suffixes[class_index]}"
        for n, class_index in enumerate(class_indices)
    )
    return "\n".join([ARGUS_HEADER, *lines, ""])


@pytest.mark.parametrize("format_log", [format_zeek_log, format_argus_log])
def test_labels_are_read_from_the_log(tmp_path, format_log):
    class_indices = np.random.default_rng(0).integers(0, 2, 200)
    log = tmp_path / "flows.log"
    log.write_text(format_log(class_indices))
    invoke_command("train", log, "--out", tmp_path / "model")
    assert invoke_command("predict", tmp_path / "model", log).split() == [
        ["normal", "malicious"][class_index] for class_index in class_indices
    ]


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        ("train", format_kdd_lines(["normal", "smurf", "smruf"]), "unknown labels: smruf"),
        ("train", format_kdd_lines(["normal"] * 9), "a single class, normal"),
        ("train", format_kdd_lines(["smurf", "satan"]), "means normal"),
        ("train", "size;label\n1 200;normal\n3 400;dos\n", "line 2: size is not a number: 1 200"),
        ("train", "size,rate\n1,2\n", "no labels"),
        ("predict", "duration,hot\n1,2\n", "cannot give: .*(service|flag|src_bytes)"),
    ],
)
def test_invalid_data_error_names_the_cause(kdd_files, command, content, message):
    model, data = kdd_files
    data.write_text(content)
    with pytest.raises(CisaError, match=message):
        invoke_command(command, *([data, "--out", model] if command == "train" else [model, data]))


def test_evaluate_scores_labels_that_the_model_lacks(kdd_files):
    model, data = kdd_files
    data.write_text(format_kdd_lines(["normal"] * 6 + ["rootkit"] * 3 + ["smruf"]))
    result = json.loads(invoke_command("evaluate", model, data, "--json"))
    assert result["unknown_classes"] == {"smruf": 1, "u2r": 3}
    assert result["model"]["accuracy"] == 0.6
    assert result["model"]["average_cost"] == pytest.approx((3 * 2 + 1 * 1) / 10)
    assert "4 records have a class that the model lacks" in invoke_command("evaluate", model, data)


def test_default_model_adapts_and_retains_its_classes(tmp_path):
    model = tmp_path / "model"
    data = tmp_path / "kdd"
    data.write_text(format_kdd_lines(["normal", "smurf"] * 100))
    invoke_command("train", data, "--out", model)
    data.write_text(format_kdd_lines(["normal", "satan"] * 100))
    assert "Batch 2" in invoke_command("adapt", model, data)
    data.write_text(format_kdd_lines(["normal"] * 100))
    assert "Batch 3" in invoke_command("adapt", model, data, "--period", "1")
    data.write_text(format_kdd_lines(["normal", "smurf", "satan"]))
    assert invoke_command("predict", model, data).split() == ["normal", "dos", "probe"]


def test_model_without_examples_adapts_only_to_a_batch_with_all_its_classes(kdd_files):
    model, data = kdd_files
    original_text = json.dumps(json.loads(model.read_text()) | {"history": None})
    model.write_text(original_text)
    assert "Learnt normal, dos, probe" in invoke_command("adapt", model, data)
    model.write_text(original_text)
    data.write_text(format_kdd_lines(["normal", "satan"] * 100))
    with pytest.raises(CisaError, match="would forget dos"):
        invoke_command("adapt", model, data)


def test_light_models_adapt_and_a_failed_update_changes_nothing(tmp_path):
    model = tmp_path / "model"
    data = tmp_path / "kdd"
    data.write_text(format_kdd_lines(["normal", "smurf"] * 100))
    assert "smurf@1" in invoke_command(
        "train", data, "--out", model, "--learner", "light", "--similarity", "0.5"
    )
    model.chmod(0o640)
    data.write_text(format_kdd_lines(["normal", "satan"] * 100))
    assert "satan@2  added" in invoke_command("adapt", model, data, "--patience", "2")
    assert invoke_command("predict", model, data).split()[:2] == ["normal", "probe"]
    original_bytes = model.read_bytes()
    data.write_text(format_kdd_lines(["normal", "smruf"] * 100))
    with pytest.raises(CisaError, match="unknown labels: smruf"):
        invoke_command("adapt", model, data)
    assert model.read_bytes() == original_bytes
    assert model.stat().st_mode & 0o777 == 0o640
    data.write_text(format_kdd_lines(["normal"] * 100))
    assert "smurf@1  retired" in invoke_command("adapt", model, data)
