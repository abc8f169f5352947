"""The feedback classifier, on the findings of generated traffic and on constructed ones."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from msgspec.structs import replace

from cisa.bus.local import Bus
from cisa.bus.messages import Finding
from cisa.config import Config
from cisa.daemon.incident_service import IncidentService
from cisa.daemon.state.directory import StateDirectory
from cisa.errors import CisaError
from cisa.incidents.feedback import classifier
from cisa.incidents.feedback.classifier import FeedbackClassifier
from cisa.incidents.feedback.service import FeedbackService
from cisa.incidents.feedback.signature import MAX_NEW_FRACTION, RangeSet
from cisa.incidents.incident import raises_alert
from cisa.incidents.tracker import subscribe_to_incidents
from cisa.incidents.triage import Triage
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.records import DAY, SECOND
from cisa.synthetic.office import generate_port_scan
from cisa.synthetic.traffic import BASE_TIME_SECONDS, NO_RESPONSE, OPEN, RESET, build_probes, hosts, packets
from tests.outputs.factories import build_finding
from tests.support import ENVIRONMENT, build_records

MONITOR = "10.1.0.5"
PERIOD_SECONDS = 3 * DAY // SECOND  # longer than the window, so that each run is a new incident


class FeedbackHarness:
    """The daemon's incident service, driven by findings."""

    def __init__(self, directory, cleanup):
        self._cleanup = cleanup
        self.directory = directory
        self.bus = Bus()
        self.service = IncidentService(Config(), directory, self.bus)
        cleanup.callback(self.service.close)
        self.triage = Triage(self.service.database, self.deliver_message)
        self.incidents = {}
        self.alerts = []
        self.run_count = 0
        subscribe_to_incidents(self.bus, self._record_change)

    def deliver_message(self, message):
        self.bus.publish(message)
        self.bus.deliver_messages()

    def report_incident(self, resolution=None, **overrides):
        """Open a new incident, resolve it as `resolution`, and return it."""
        self.run_count += 1
        fields = {"subject": MONITOR, "label": "brute_force", "severity": "medium", "proto": "tcp"}
        fields |= {"dest_ip": "10.2.0.9", "dest_port": 22, "features": {"attempts": 50}}
        self.deliver_message(
            build_finding(offset_seconds=self.run_count * PERIOD_SECONDS, **fields | overrides)
        )
        incident = self.alerts[-1]
        if resolution:
            self.triage.resolve_incident("test", incident.id, resolution)
        return incident

    def restart_service(self):
        self.service.database.flush()
        restarted = FeedbackHarness(self.directory, self._cleanup)
        restarted.run_count = self.run_count
        return restarted

    def _record_change(self, incident, change):
        self.incidents[incident.id] = incident
        if raises_alert(incident, change):
            self.alerts.append(incident)


@pytest.fixture
def harness(tmp_path):
    with ExitStack() as cleanup:
        yield FeedbackHarness(StateDirectory(tmp_path), cleanup)


@pytest.fixture
def trained(harness):
    for _ in range(3):
        harness.report_incident("false_positive")
    return harness


def generate_sweep(rng, run_index, source=MONITOR, network="10.2.0.0", ports=(9100,)):
    """Generate probes of 120 to 250 random hosts of `network`, at a random rate."""
    offsets = 1 + rng.permutation(254)[: rng.integers(120, 250)].repeat(len(ports))
    times = run_index * PERIOD_SECONDS + np.arange(len(offsets)) * rng.uniform(0.05, 0.1)
    syns = packets(times, source, hosts(network, offsets), 40000, np.resize(ports, len(offsets)))
    return build_probes(syns, rng.choice([NO_RESPONSE, RESET, OPEN], len(syns), p=[0.6, 0.35, 0.05]))


def get_run_index(finding):
    return round((finding.first_seen / SECOND - BASE_TIME_SECONDS) / PERIOD_SECONDS)


def test_five_resolutions_lower_a_recurring_pattern_but_no_attack_by_its_host(harness):
    rng = np.random.default_rng(0)
    attacks = {
        8: generate_sweep(rng, 8, ports=(445,)),
        12: generate_sweep(rng, 12, network="10.9.0.0"),
        16: generate_sweep(rng, 16, ports=(9100, 3389)),
        20: generate_port_scan(rng, MONITOR, "10.2.0.7", 20 * PERIOD_SECONDS, 300),
        24: generate_sweep(rng, 24, source="10.1.0.6"),
        28: generate_sweep(rng, 28, source="203.0.113.9"),
    }
    traffic = [attacks[index] if index in attacks else generate_sweep(rng, index) for index in range(31)]
    findings = []
    analysis = Analysis(Config(), include_all=False)
    analysis.pipeline.bus.subscribe(Finding, findings.append)
    analysis.run(np.array_split(build_records(*traffic), 120), InputStats())

    for finding in findings:
        if get_run_index(finding) < 5:
            harness.deliver_message(finding)
    assert len(harness.incidents) == 5
    for incident_id in list(harness.incidents):
        harness.triage.resolve_incident("test", incident_id, "false_positive")
    for finding in findings:
        if get_run_index(finding) >= 5:
            harness.deliver_message(finding)

    later = [incident for incident in harness.incidents.values() if get_run_index(incident.finding) >= 5]
    assert {get_run_index(incident.finding) for incident in later} >= attacks.keys()
    assert {incident.id for incident in later} <= {alert.id for alert in harness.alerts}
    benign = [incident for incident in later if get_run_index(incident.finding) not in attacks]
    escalated_ids = {alert.id for alert in harness.alerts if alert.severity == "high"}
    lowered = [
        incident for incident in benign if incident.severity == "medium" and incident.id not in escalated_ids
    ]
    assert len(benign) == 20
    assert len(lowered) >= 0.9 * len(benign)
    assert lowered[0].reason.endswith("Lowered from high: like 5 incidents marked false.")
    attack_alerts = [alert for alert in harness.alerts if get_run_index(alert.finding) in attacks]
    assert not any(incident.feedback for incident in attack_alerts)
    assert not any(incident.feedback for incident in later if incident not in benign)


def test_two_resolutions_change_nothing(harness):
    for _ in range(2):
        harness.report_incident("false_positive")
    assert harness.report_incident().severity == "medium"


@pytest.mark.parametrize(
    "overrides",
    [
        {"label": "beacon"},
        {"algorithm": "plugin"},
        {"subject": "10.1.0.6"},
        {"dest_ip": "10.2.0.10"},
        {"dest_port": 3389},
        {"reached": True},
        {"modifiers": ("likely_success",)},
        {"features": {"attempts": 500}},
    ],
    ids=str,
)
def test_an_incident_that_differs_is_not_lowered(trained, overrides):
    assert trained.report_incident().severity == "low"
    assert trained.report_incident(**overrides).severity == "medium"


def test_a_pattern_of_three_hosts_is_lowered_for_a_fourth(harness):
    for index in range(3):
        harness.report_incident("false_positive", subject=f"198.51.100.{index}")
    assert harness.report_incident(subject="198.51.100.77").severity == "low"
    assert harness.report_incident(subject="203.0.113.77").severity == "medium"


def test_a_lowered_incident_escalates_when_it_grows(trained):
    incident = trained.report_incident()
    trained.deliver_message(replace(incident.finding, features={"attempts": 5000}))
    alert = trained.alerts[-1]
    assert (alert.id, alert.severity, alert.revision, alert.feedback) == (incident.id, "medium", 2, None)


def test_one_true_positive_prevents_lowering_until_it_is_undone(trained):
    incident = trained.report_incident("true_positive")
    assert trained.report_incident().severity == "medium"
    trained.triage.resolve_incident("test", incident.id, None)
    assert trained.report_incident().severity == "low"


def test_true_positives_raise_the_same_attack_from_another_source(harness):
    for _ in range(3):
        harness.report_incident("true_positive", subject="203.0.113.9")
    incident = harness.report_incident(subject="198.51.100.1")
    assert (incident.severity, incident.feedback) == (
        "high",
        "Raised from medium: like 3 incidents marked true.",
    )


def test_the_examples_and_a_reset_survive_a_restart(trained):
    restarted = trained.restart_service()
    assert restarted.report_incident().severity == "low"
    restarted.service.feedback.save_reset()
    assert restarted.restart_service().report_incident().severity == "medium"


def test_a_newer_feedback_file_is_refused(harness):
    path = harness.directory.feedback_path
    path.write_text('{"version": 2}')
    with pytest.raises(CisaError, match="has version 2"):
        FeedbackService(FeedbackClassifier(), harness.service.database, path, lambda _subject: True)


def test_the_oldest_examples_are_evicted(harness, monkeypatch):
    monkeypatch.setattr(classifier, "MAX_EXAMPLES_PER_CLASS", 3)
    ids = [harness.report_incident("false_positive").id for _ in range(5)]
    assert list(harness.service.feedback.classifier.examples) == ids[2:]
    assert list(harness.restart_service().service.feedback.classifier.examples) == ids[2:]


def test_the_excess_of_a_range_set_matches_that_of_a_set():
    rng = np.random.default_rng(0)
    for _ in range(200):
        new, cover = (set(np.flatnonzero(rng.random(60) < rate).tolist()) for rate in (0.6, 0.9))
        expected = len(new - cover) / (MAX_NEW_FRACTION * len(new))
        actual = RangeSet(zip(new, new, strict=True)).compute_excess(RangeSet(zip(cover, cover, strict=True)))
        assert actual == pytest.approx(expected) or min(actual, expected) > 1


def test_river_is_not_imported_without_an_example():
    code = "import sys, cisa.incidents.feedback.service; sys.exit('river' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT).returncode == 0
