"""The network-wide meta-model over the service trees of the host groups."""

import json

import numpy as np
import pytest

from cisa.algorithms.anomalies.algorithm import NetworkAnomalies
from cisa.config import Config
from cisa.errors import CisaError
from cisa.learning.anomalies.model import load_anomaly_model, train_anomaly_model
from cisa.learning.anomalies.network import NetworkProfile
from cisa.learning.anomalies.profile import Examples, LabelledExamples
from cisa.learning.model.schema import save_model
from cisa.testing import check
from tests.algorithms.test_anomalies import (
    ATTACKER_ADDRESS,
    WEB_SERVER,
    generate_attack,
    generate_normal_traffic,
    generate_tunnel,
    get_end_events,
)
from tests.learning.scenarios import build_table
from tests.support import run_analysis

FALSE_ALARM_RATE = 0.005


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    examples = Examples(get_end_events(generate_normal_traffic(0)))
    dataset = LabelledExamples(examples, np.full(len(examples), "normal", object))
    path = tmp_path_factory.mktemp("network") / "network.json"
    save_model(train_anomaly_model(NetworkProfile, [dataset], FALSE_ALARM_RATE), path)
    return path


def test_false_alarm_rate_on_new_traffic_is_near_the_calibrated_rate(model_file):
    model = load_anomaly_model(model_file)
    scores = model.profile.score_examples(Examples(get_end_events(generate_normal_traffic(1)))).scores
    assert np.mean(scores > model.calibration.threshold) < 3 * FALSE_ALARM_RATE


@pytest.mark.parametrize("traffic", [generate_tunnel(), generate_attack(22, WEB_SERVER)])
def test_connection_that_is_atypical_for_its_group_is_flagged(model_file, traffic):
    model = load_anomaly_model(model_file)
    result = model.profile.score_examples(Examples(get_end_events(traffic)))
    assert result.scores[0] > model.calibration.threshold
    assert "is out of character for" in result.explain(0)


def test_score_combines_the_trees_of_several_groups(model_file):
    profile = load_anomaly_model(model_file).profile
    assert len(profile.services.groups) == 2
    assert any(np.count_nonzero(combiner.weights) > 1 for combiner in profile.combiners)


def test_algorithm_reports_the_source_and_satisfies_the_plugin_contract(model_file):
    config = Config(algorithms={"network_anomalies": {"file": str(model_file)}})
    verdicts = run_analysis(generate_tunnel(), config=config).report.iter_verdicts(include_all=False)
    assert {verdict["source"]: verdict["class"] for verdict in verdicts} == {ATTACKER_ADDRESS: "anomaly"}
    check(NetworkAnomalies, file=str(model_file))


def test_table_is_rejected():
    table = build_table(["normal"] * 40, service=(1, ["http"] * 40), src_bytes=(2, range(40)))
    with pytest.raises(CisaError, match="requires traffic"):
        NetworkProfile.fit(Examples(table=table))


def test_file_with_a_missing_weight_is_rejected(model_file, tmp_path):
    content = json.loads(model_file.read_text())
    content["profile"]["combiners"][0]["weights"].pop()
    path = tmp_path / "invalid.json"
    path.write_text(json.dumps(content))
    with pytest.raises(CisaError, match="expected 3 `combiners`"):
        load_anomaly_model(path)
