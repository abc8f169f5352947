"""Packet-level deviations, merged into the deviation vector of their connection."""

import numpy as np
import pytest

from cisa.algorithms.anomalies.patterns import PacketAnomalies
from cisa.config import Config
from cisa.errors import CisaError
from cisa.learning.anomalies.model import load_anomaly_model, train_anomaly_model
from cisa.learning.anomalies.packet_deviation import PacketPatternProfile
from cisa.learning.anomalies.patterns import PatternProfile
from cisa.learning.anomalies.profile import Examples, LabelledExamples
from cisa.learning.model.schema import save_model
from cisa.records import FIN, RST
from cisa.synthetic.connections import build_connections
from cisa.synthetic.office import generate_office_traffic
from cisa.synthetic.traffic import build_sessions, packets
from cisa.testing import check
from tests.mining.test_deviation import build_examples
from tests.support import run_analysis

FALSE_ALARM_RATE = 0.005
CLIENT_ADDRESS = "10.1.0.200"


def train_on_office_traffic(profile_class):
    examples = build_examples(generate_office_traffic(np.random.default_rng(0), 800, 2000))
    dataset = LabelledExamples(examples, np.full(len(examples), "normal", object))
    return train_anomaly_model(profile_class, [dataset], FALSE_ALARM_RATE)


def generate_reset_session():
    """Generate a web session of typical size whose last FIN is replaced by an RST."""
    session = build_sessions(packets([100], CLIENT_ADDRESS, "10.3.0.80", 40000, 80), 150, 400)
    session = session[session["time"].argsort(kind="stable")]
    session["flags"][np.flatnonzero(session["flags"] & FIN)[-1]] ^= FIN | RST
    return session


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("packets") / "packets.json"
    save_model(train_on_office_traffic(PacketPatternProfile), path)
    return path


def test_packet_deviation_flags_a_connection_that_connection_patterns_accept(model_file):
    examples = build_examples(generate_reset_session())
    baseline = train_on_office_traffic(PatternProfile)
    assert baseline.profile.score_examples(examples).scores[0] <= baseline.calibration.threshold
    model = load_anomaly_model(model_file)
    result = model.profile.score_examples(examples)
    assert result.scores[0] > model.calibration.threshold
    assert "packet" in result.explain(0)


def test_false_alarm_rate_on_new_traffic_is_near_the_calibrated_rate(model_file):
    model = load_anomaly_model(model_file)
    examples = build_examples(generate_office_traffic(np.random.default_rng(1), 800, 2000))
    scores = model.profile.score_examples(examples).scores
    assert np.mean(scores > model.calibration.threshold) < 3 * FALSE_ALARM_RATE


def test_algorithm_reports_the_source_and_satisfies_the_plugin_contract(model_file):
    config = Config(algorithms={"packet_anomalies": {"file": str(model_file)}})
    verdicts = run_analysis(generate_reset_session(), config=config).report.iter_verdicts(include_all=False)
    assert {verdict["source"]: verdict["class"] for verdict in verdicts} == {CLIENT_ADDRESS: "anomaly"}
    check(PacketAnomalies, file=str(model_file))


def test_log_records_can_be_scored_but_not_used_for_training(model_file):
    logged = Examples(build_connections(np.random.default_rng(0), np.arange(30), "10.1.0.1", "10.3.0.80", 80))
    assert np.isfinite(load_anomaly_model(model_file).profile.score_examples(logged).scores).all()
    with pytest.raises(CisaError, match="requires a capture"):
        PacketPatternProfile.fit(logged)
