"""A trained model as a live algorithm."""

import shutil

import msgspec
import numpy as np
import pytest

from cisa.algorithms.contract import Context
from cisa.algorithms.model.algorithm import ModelOptions, TrainedModel
from cisa.cli.datasets import Dataset
from cisa.config import Config
from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE
from cisa.inputs.reader import InputStats
from cisa.learning.model.detector import Detector
from cisa.learning.model.schema import Condition, Estimator, Feature, Rule, Stage, load_model, save_model
from cisa.offline.analysis import iter_events
from cisa.records import DAY, SECOND
from cisa.synthetic import scenarios
from cisa.synthetic.traffic import RESET, build_probes, build_sessions, packets
from cisa.testing import check
from tests.support import Daemon, build_records, decode_records, run_analysis, wait_until

KEY_FIELDS = ["time", "src_lo", "src_port"]  # identify a connection


def create_algorithm(model_path, pressure=0):
    return TrainedModel(ModelOptions(str(model_path)), Context([], DAY, 1000, 1 << 20, pressure))


def run_in_batches(algorithm, records, batch_count):
    """Pass `records` to `algorithm` as the daemon does, with `review` after each batch. Return findings."""
    findings = []
    batches = np.array_split(records, batch_count)
    for events, clock in iter_events(batches, Config(), InputStats(), needs_end_events=True):
        algorithm.observe(events.outcome_events)
        algorithm.observe_ends(events.end_events)
        findings += algorithm.review(clock, False)
    return findings + algorithm.review(clock, True)


def write_single_rule_model(site, path, condition, **extra_features):
    """Write a model to `path` that predicts `syn_flood` if `condition` holds, and normal otherwise."""
    model = load_model(site / "model")
    attack_rule = Rule((condition,), (0, 0, 1), 0.5)
    default_rule = Rule((), (1, 0, 0), 0.5)
    stage = Stage((Estimator(1, (attack_rule, default_rule)),))
    features = model.features | extra_features
    save_model(msgspec.structs.replace(model, stages=(stage,), features=features, plain_tree=None), path)
    return path


@pytest.mark.parametrize("batch_count", [7, 100])
def test_live_features_equal_offline_features(site, monkeypatch, batch_count):
    table, connections = Dataset(str(site / "other.pcap")).read_rows()
    algorithm = create_algorithm(site / "model")
    original_predict = Detector.predict
    live_features = {}

    def record_and_predict(detector, batch, max_level):
        values = np.column_stack(
            [batch.fetch_column(name, np.arange(len(batch))).values for name in CATALOGUE]
        )
        live_features.update(zip(batch.records[KEY_FIELDS].tolist(), values.tolist(), strict=True))
        return original_predict(detector, batch, max_level)

    monkeypatch.setattr(Detector, "predict", record_and_predict)
    run_in_batches(algorithm, decode_records((site / "other.pcap").read_bytes()), batch_count)
    offline_features = np.column_stack([table.columns[name].values for name in CATALOGUE])
    assert [live_features[key] for key in connections[KEY_FIELDS].tolist()] == offline_features.tolist()


def test_window_features_match_a_reference_implementation(site):
    table, connections = Dataset(str(site / "other.pcap")).read_rows()
    flags = np.array(table.columns["flag"].categories)[table.columns["flag"].values.astype(int)]
    for row in range(0, len(connections), 37):
        connection = connections[row]
        history = connections[: row + 1]
        host_rows = np.flatnonzero(history["dst_lo"] == connection["dst_lo"])
        recent_rows = host_rows[history["time"][host_rows] >= connection["time"] - 2 * SECOND][-511:]
        expected = {
            "count": len(recent_rows),
            "serror_rate": np.isin(flags[recent_rows], ("S0", "S1")).mean(),
            "same_srv_rate": np.mean(history["dst_port"][recent_rows] == connection["dst_port"]),
            "dst_host_count": len(host_rows[-255:]),
            "dst_host_rerror_rate": np.mean(flags[host_rows[-255:]] == "REJ"),
        }
        actual = {name: table.columns[name].values[row] for name in expected}
        assert actual == pytest.approx(expected, abs=0.0051)


@pytest.mark.parametrize("model_name", ["model", "light"])
def test_daemon_detects_a_flood_and_a_scan_in_an_unseen_capture(site, tmp_path, model_name):
    config = f'[algorithms.model]\nfile = "{site / model_name}"\n'
    with Daemon(tmp_path, "--replay", site / "other.pcap", config=config) as daemon:

        def get_model_alerts():
            alerts = (alert["cisa"] for alert in daemon.read_alerts())
            return {
                alert["source"]: alert for alert in alerts if alert["opinions"][0]["algorithm"] == "model"
            }

        wait_until(lambda: len(get_model_alerts()) >= 2)
        alerts = get_model_alerts()
        assert {subject: (alert["kind"], alert["class"]) for subject, alert in alerts.items()} == {
            "10.3.0.99": ("target", "syn_flood"),
            "203.0.113.77": ("source", "scan"),
        }
        assert "scan :- " in alerts["203.0.113.77"]["reason"]


def test_reload_replaces_the_model_unless_the_new_file_is_corrupt(site, tmp_path):
    model_path = tmp_path / "model"
    log_path = tmp_path / "conn.csv"
    shutil.copy(site / "model", model_path)
    log_path.write_text("time,src_ip,src_port,dest_ip,dest_port,proto,outcome\n")

    def append_connections(offset_seconds, source):
        """Log one telnet connection, then four later HTTP connections that advance the clock."""
        start_time = 1_750_000_000 + offset_seconds
        with log_path.open("a") as file:
            file.write(f"{start_time},{source},50000,10.0.0.1,23,tcp,accepted\n")
            for source_port in range(50001, 50005):
                file.write(f"{start_time + 10},{source},{source_port},10.0.0.1,80,tcp,accepted\n")

    config = f'answer_seconds = 0.1\n[algorithms.model]\nfile = "{model_path}"\n'
    with Daemon(tmp_path, "--follow", log_path, config=config) as daemon:
        write_single_rule_model(site, model_path, Condition("service", "in", ("telnet",)))
        daemon.reload_config()
        model_path.write_text(model_path.read_text()[:-100])
        daemon.reload_config()
        assert "the model is damaged" in daemon.log
        append_connections(0, "192.0.2.1")
        append_connections(200, "192.0.2.2")
        assert "`syn_flood :- service = telnet`" in wait_until(daemon.read_alerts)[0]["cisa"]["reason"]


@pytest.mark.parametrize(
    ("feature", "expected_message"),
    [("root_shell", "traffic cannot give: root_shell"), ("flag", "trained with numbers in flag")],
)
def test_model_with_a_feature_that_traffic_cannot_provide_is_rejected(
    site, tmp_path, feature, expected_message
):
    condition = Condition(feature, ">", 0)
    model_path = write_single_rule_model(site, tmp_path / "model", condition, **{feature: Feature(2, 10)})
    with pytest.raises(CisaError, match=expected_message):
        create_algorithm(model_path)


def test_overload_skips_window_features_and_suppresses_uncertain_predictions(site, tmp_path):
    model_path = write_single_rule_model(site, tmp_path / "model", Condition("count", ">", 50))
    records = decode_records((site / "other.pcap").read_bytes())
    baseline = create_algorithm(model_path)
    overloaded = create_algorithm(model_path, pressure=2)
    assert run_in_batches(baseline, records, 5)
    assert not run_in_batches(overloaded, records, 5)
    baseline_monitor = baseline.monitor()
    overloaded_monitor = overloaded.monitor()
    assert (
        overloaded_monitor["connections"] == overloaded_monitor["partial"] == baseline_monitor["connections"]
    )
    assert overloaded_monitor["feature_cost"] == 0
    assert baseline_monitor["feature_cost"] == 100


def test_spoofed_flood_is_reported_by_target_and_a_verified_source_by_address(site, tmp_path):
    model_path = write_single_rule_model(site, tmp_path / "model", Condition("service", "in", ("http",)))
    flood = scenarios.generate_spoofed_syns(np.random.default_rng(0), 3000, 30)
    session = build_sessions(packets(5, "192.0.2.1", "10.3.0.80", 40000, 80))
    isolated_probe = build_probes(packets(5, "192.0.2.2", "10.3.0.81", 40000, 80), RESET)
    findings = run_in_batches(
        create_algorithm(model_path), build_records(flood, session, isolated_probe), 100
    )
    attempt_counts = {(finding.kind, finding.subject): finding.features["attempts"] for finding in findings}
    assert attempt_counts == {("target", "10.3.0.80"): 3000, ("source", "192.0.2.1"): 1}

    config = Config(algorithms={"model": {"file": str(model_path)}})
    incidents = run_analysis(flood, session, isolated_probe, config=config).report.incidents.values()
    incident_subjects = {
        (incident.finding.kind, incident.finding.subject)
        for incident in incidents
        if incident.finding.algorithm == "model"
    }
    assert incident_subjects == attempt_counts.keys()


def test_algorithm_satisfies_the_plugin_contract(site):
    check(TrainedModel, file=str(site / "model"))
