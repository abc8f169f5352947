import subprocess
from collections import Counter

import msgspec
import pytest
import zeekscript

from cisa.addresses import format_address
from cisa.cli.datasets import Dataset
from cisa.learning.export.scripts import SURICATA, ZEEK, generate_script
from cisa.learning.light.ensemble import create_detector
from cisa.learning.model.schema import Condition, Estimator, Feature, Model, Rule, Stage, load_model
from tests.benchmarks import suricata
from tests.namespaces import require_programs
from tests.support import parse_json_lines

RULE = 'alert ip any any -> any any (msg:"CISA model"; lua:cisa-model.lua; sid:9470100; rev:1;)\n'
INJECTION_TEXT = '"); os.exit(3) --]] \\ %s é'


def count_cisa_detections(model: Model, capture):
    table, connections = Dataset(str(capture)).read_rows(model)
    decisions = create_detector(model).predict(table).decision
    return Counter(
        (
            format_address(int(connection["src_hi"]), int(connection["src_lo"])),
            connection["src_port"],
            connection["dst_port"],
            model.classes[class_index],
        )
        for connection, class_index in zip(connections, decisions, strict=True)
        if class_index > 0
    )


def count_suricata_detections(model, capture, directory):
    require_programs("suricata")
    command = suricata.build_command(directory)
    (directory / "rates.rules").write_text(RULE)
    (directory / "cisa-model.lua").write_text(generate_script(model, SURICATA, 3))
    settings = ["security.lua.allow-rules=true", f"default-rule-path={directory}", "flow.prealloc=100"]
    for setting in settings:
        command += ["--set", setting]
    subprocess.run([*command, "--runmode", "single", "-r", capture], check=True, capture_output=True)
    alerts = parse_json_lines((directory / "cisa-model.json").read_text())
    return Counter(
        (alert["src_ip"], alert["src_port"], alert["dest_port"], alert["class"]) for alert in alerts
    )


def is_valid_zeek(text, directory):
    (directory / "model.zeek").write_text(text)
    parsed = zeekscript.Script(directory / "model.zeek")
    return parsed.parse() and not parsed.has_error()


def replace_with_edge_case_rules(model: Model):
    """Return `model` with names that require escaping and a rule on a KDD-only feature."""
    rules = (
        Rule((Condition("service", "in", (INJECTION_TEXT, "private")),), (0, 1, 0), 0.1),
        Rule((Condition("root_shell", ">", 0),), (0, 0, 1), 0.01),
        Rule((), (1, 0, 0), 0.8),
    )
    return msgspec.structs.replace(
        model,
        classes=("normal", INJECTION_TEXT, "u2r"),
        features=model.features | {"root_shell": Feature(2, 10)},
        stages=(Stage((Estimator(1, rules),)),),
    )


@pytest.mark.parametrize("name", ["model", "light"])
def test_suricata_agrees_on_every_connection(site, tmp_path, name):
    model = load_model(site / name)
    capture = site / "other.pcap"
    expected = count_cisa_detections(model, capture)
    assert expected.total() > 1500
    assert count_suricata_detections(model, capture, tmp_path) == expected
    assert "203.0.113.77" in suricata.get_flagged_sources(tmp_path)


def test_names_are_escaped_in_suricata_script(site, tmp_path):
    alerts = count_suricata_detections(
        replace_with_edge_case_rules(load_model(site / "model")), site / "other.pcap", tmp_path
    )
    assert {label for *_, label in alerts} == {INJECTION_TEXT}


def test_zeek_parses_the_script(site, tmp_path):
    model = load_model(site / "light")
    truncated_stages = [
        msgspec.structs.replace(stage, estimators=stage.estimators[:1]) for stage in model.stages
    ]
    text = generate_script(msgspec.structs.replace(model, stages=tuple(truncated_stages)), ZEEK, 3)
    assert is_valid_zeek(text, tmp_path)
    assert is_valid_zeek(generate_script(replace_with_edge_case_rules(model), ZEEK, 3), tmp_path)
    assert not is_valid_zeek(text.replace("add_estimator(", "add_estimator((", 1), tmp_path)


@pytest.mark.parametrize("language", [SURICATA, ZEEK], ids=["suricata", "zeek"])
def test_unsupported_rule_is_listed_in_the_script(site, language):
    text = generate_script(replace_with_edge_case_rules(load_model(site / "model")), language, 3)
    assert "NOT TRANSLATED: rule 1.1.2 needs root_shell: u2r :- root_shell > 0" in text
