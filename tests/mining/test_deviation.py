"""The anomaly model that scores deviation from normal patterns."""

import numpy as np
import pytest

from cisa.algorithms.anomalies.patterns import PatternAnomalies
from cisa.config import Config
from cisa.learning.anomalies.model import load_anomaly_model, train_anomaly_model
from cisa.learning.anomalies.patterns import PatternProfile
from cisa.learning.anomalies.profile import Examples, LabelledExamples
from cisa.learning.model.schema import save_model
from cisa.records import concatenate_rows
from cisa.synthetic.office import (
    generate_office_traffic,
    generate_password_guessing,
    generate_port_scan,
    generate_web_sessions,
)
from cisa.synthetic.scenarios import generate_spoofed_syns
from cisa.synthetic.traffic import hosts
from cisa.testing import check
from tests.mining.scenarios import build_events
from tests.support import run_analysis

FALSE_POSITIVE_RATE = 0.005
ATTACKER_ADDRESS = "203.0.113.9"


def build_examples(*traffic):
    return Examples(concatenate_rows([events.end_events for events in build_events(*traffic)]))


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    normal = build_examples(generate_office_traffic(np.random.default_rng(0), 3000, 7200))
    path = tmp_path_factory.mktemp("deviation") / "patterns.json"
    save_model(
        train_anomaly_model(
            PatternProfile,
            [LabelledExamples(normal, np.full(len(normal), "normal", object))],
            FALSE_POSITIVE_RATE,
        ),
        path,
    )
    return path


def test_false_positive_rate_on_new_traffic_is_near_the_calibrated_rate(model_file):
    model = load_anomaly_model(model_file)
    scores = model.profile.score_examples(
        build_examples(generate_office_traffic(np.random.default_rng(1), 3000, 7200))
    ).scores
    assert FALSE_POSITIVE_RATE / 3 < np.mean(scores > model.calibration.threshold) < 2 * FALSE_POSITIVE_RATE


@pytest.mark.parametrize(
    ("generate_attack", "expected_reason"),
    [
        (
            lambda rng: generate_password_guessing(rng, ATTACKER_ADDRESS, "10.3.0.80", 100, 200, 1),
            "to that host and service",
        ),
        (lambda rng: generate_port_scan(rng, ATTACKER_ADDRESS, "10.3.0.81", 100, 200), "no normal episode"),
        (lambda rng: generate_spoofed_syns(rng, 200, 1), "to one target in 2 s"),
        (
            lambda rng: generate_web_sessions(rng, np.array([100]), ATTACKER_ADDRESS, "192.0.2.7", 4444),
            "service=4444/tcp",
        ),
        (
            lambda rng: generate_web_sessions(rng, np.array([100]), ATTACKER_ADDRESS, "10.3.0.53", 443),
            "==> (service=domain_u)",
        ),
    ],
)
def test_deviation_is_flagged_and_explained_without_flagging_clients(
    model_file, generate_attack, expected_reason
):
    model = load_anomaly_model(model_file)
    rng = np.random.default_rng(2)
    examples = build_examples(generate_office_traffic(rng, 200, 500), generate_attack(rng))
    scores, explain, _ = model.profile.score_examples(examples)
    is_client = examples.connections["src_lo"] >> 16 == hosts("10.1.0.0", 0)[1] >> 16
    alarms = scores > model.calibration.threshold
    assert alarms[~is_client].mean() > 0.9
    assert alarms[is_client].mean() < 3 * FALSE_POSITIVE_RATE
    assert expected_reason in explain(int(np.argmax(np.where(is_client, 0, scores))))


def test_algorithm_matches_offline_scoring_for_any_batch_count(model_file):
    model = load_anomaly_model(model_file)
    rng = np.random.default_rng(3)
    traffic = (
        generate_office_traffic(rng, 300, 600),
        generate_password_guessing(rng, ATTACKER_ADDRESS, "10.3.0.80", 100, 100, 1),
    )
    expected = np.count_nonzero(
        model.profile.score_examples(build_examples(*traffic)).scores > model.calibration.threshold
    )
    config = Config(algorithms={"pattern_anomalies": {"file": str(model_file)}})
    for batch_count in (1, 40):
        analysis = run_analysis(*traffic, config=config, batches=batch_count)
        monitor = analysis.summaries["pattern_anomalies"]
        assert monitor["alarms"] == expected
        assert monitor["near_misses"]
        verdicts = analysis.report.iter_verdicts(include_all=False)
        classes = {verdict["source"]: verdict["class"] for verdict in verdicts}
        assert classes[ATTACKER_ADDRESS] == "anomaly"


def test_algorithm_satisfies_the_plugin_contract(model_file):
    check(PatternAnomalies, file=str(model_file))
