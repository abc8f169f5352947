"""The incident tracker: identity, severity, withdrawal, progressions and storms."""

from collections import Counter

import msgspec
import pytest

from cisa.bus.local import Bus
from cisa.bus.messages import Finding, InputClocks
from cisa.config import Config, Suppress
from cisa.incidents import store, tracker
from cisa.incidents.incident import raises_alert
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.incidents.verdicts import render_incident
from cisa.offline.analysis import Analysis
from cisa.outputs.sinks.eve import build_eve_record
from cisa.records import SECOND
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.outputs.factories import build_alert, build_finding

ATTACKER = "203.0.113.9"
HOST = "10.0.0.5"


class TrackerHarness:
    def __init__(self, config=None, overflow_path=None):
        self.bus = Bus()
        self.tracker = IncidentTracker(
            self.bus, IncidentSettings.from_config(config or Config()), overflow_path
        )
        self.changes = []
        self.alerts = []
        self.incidents = {}
        subscribe_to_incidents(self.bus, self._record_change)

    def publish_messages(self, *messages):
        for message in messages:
            self.bus.publish(message)
            self.bus.deliver_messages()
        return self

    def advance_clock(self, seconds):
        self.publish_messages(InputClocks(((BASE_TIME_SECONDS + seconds) * SECOND,)))

    def get_incident(self, label):
        (incident,) = (incident for incident in self.incidents.values() if incident.finding.label == label)
        return incident

    def _record_change(self, incident, change):
        self.changes.append(change)
        self.incidents[incident.id] = incident
        if raises_alert(incident, change):
            self.alerts.append(incident)


def build_withdrawal(label="normal", offset_seconds=10, **overrides):
    return build_finding(
        label=label,
        offset_seconds=offset_seconds,
        withdrawn=True,
        reason="It polls a fixed list.",
        **overrides,
    )


def test_each_class_and_key_is_its_own_incident_and_scans_are_one():
    harness = TrackerHarness().publish_messages(
        build_finding(label="ip_scan"),
        build_finding(label="port_scan", offset_seconds=1),
        build_finding(label="alpha", algorithm="plugin"),
        build_finding(label="beta", algorithm="plugin"),
        build_finding(label="beta", algorithm="plugin", key="443"),
        build_finding("192.0.2.1", label="beta", algorithm="plugin", key="443"),
    )
    assert len(harness.alerts) == len(harness.incidents) == 5
    first, *others, unrelated = harness.incidents.values()
    assert first.related == tuple(incident.id for incident in others)
    assert unrelated.related == ()


def test_stated_severity_replaces_the_default_and_only_escalates():
    harness = TrackerHarness().publish_messages(
        build_finding(HOST, "brute_force", severity="low"),
        build_finding(HOST, "brute_force", offset_seconds=1, severity="high", reason="A login succeeded."),
        build_finding(HOST, "brute_force", offset_seconds=2, severity="low"),
    )
    assert [alert.severity for alert in harness.alerts] == ["low", "high"]
    assert harness.get_incident("brute_force").reason == "A login succeeded."


def test_withdrawal_alerts_once_and_only_new_evidence_reopens():
    withdrawal = msgspec.msgpack.decode(msgspec.msgpack.encode(build_withdrawal()), type=Finding)
    harness = TrackerHarness().publish_messages(
        withdrawal, build_finding(), withdrawal, withdrawal, build_finding()
    )
    assert harness.changes == ["opened", "withdrawn"]
    assert not any(harness.tracker.open_counts.values())
    assert harness.tracker.find_by_subject(ATTACKER, ["rules"]) == []
    alert = build_eve_record(build_alert(harness.alerts[-1]))
    assert alert["alert"]["signature"] == "CISA port_scan withdrawn"
    assert (alert["cisa"]["status"], alert["cisa"]["reason"]) == ("withdrawn", "It polls a fixed list.")
    harness.publish_messages(build_finding(offset_seconds=20), withdrawal)
    assert [(alert.status, alert.revision) for alert in harness.alerts] == [
        ("open", 1),
        ("withdrawn", 2),
        ("open", 3),
    ]


def test_withdrawal_of_one_class_leaves_the_others():
    harness = TrackerHarness().publish_messages(
        build_finding(label="alpha"), build_finding(label="beta"), build_withdrawal("alpha")
    )
    assert [incident.status for incident in harness.incidents.values()] == ["withdrawn", "open"]
    assert harness.get_incident("beta").related == ()


@pytest.mark.parametrize(("first_label", "alert_count"), [("ip_scan", 0), ("port_scan", 2)])
def test_withdrawal_of_a_suppressed_incident_is_sent_only_if_it_alerted(first_label, alert_count):
    harness = TrackerHarness(Config(suppress=(Suppress(classes=("ip_scan",)),))).publish_messages(
        build_finding(label=first_label), build_finding(label="ip_scan", offset_seconds=1), build_withdrawal()
    )
    assert len(harness.alerts) == alert_count


def test_report_lists_every_incident_of_a_subject_except_withdrawn_ones():
    analysis = Analysis(Config())
    for finding in (
        build_finding(label="alpha", algorithm="plugin"),
        build_finding(label="beta", algorithm="plugin", severity="high", answered=("10.0.0.5:22/tcp",)),
        build_finding("192.0.2.1"),
        build_withdrawal(subject="192.0.2.1"),
    ):
        analysis.pipeline.bus.publish(finding)
    analysis.pipeline.bus.deliver_messages()
    (verdict,) = analysis.report.iter_verdicts(include_all=False)
    assert verdict["class"] == "beta"
    actual = [(incident["class"], incident["answered"]) for incident in verdict["incidents"]]
    assert actual == [("beta", ["10.0.0.5:22/tcp"]), ("alpha", [])]


def build_intrusion(beacon_time):
    return (
        build_finding(dest_ip="10.0.0.200", answered=(f"{HOST}:22/tcp",)),
        build_finding(
            label="brute_force", offset_seconds=60, algorithm="brute_force", dest_ip=HOST, severity="low"
        ),
        build_finding(HOST, "beacon", offset_seconds=beacon_time, algorithm="beacon", severity="low"),
    )


def test_progression_raises_severity_and_is_one_sentence():
    harness = TrackerHarness().publish_messages(*build_intrusion(600))
    scan, guess, beacon = harness.incidents.values()
    assert render_incident(beacon)["progression"] == (
        f"{HOST} was scanned by {ATTACKER}, then had its passwords guessed at by {ATTACKER}, "
        "then began beaconing."
    )
    assert (beacon.severity, beacon.related) == ("high", (scan.id, guess.id))
    assert (guess.severity, guess.progression) == ("low", f"{ATTACKER} scanned, then guessed passwords.")


@pytest.mark.parametrize("beacon_time", [30, 30 * 86400])
def test_stages_out_of_order_or_far_apart_are_no_progression(beacon_time):
    beacon = TrackerHarness().publish_messages(*build_intrusion(beacon_time)).get_incident("beacon")
    assert (beacon.severity, beacon.progression) == ("low", None)


def test_earlier_stage_that_is_detected_later_escalates_the_later_one():
    harness = TrackerHarness().publish_messages(
        build_finding(HOST, "exfiltration", offset_seconds=900, severity="medium"),
        build_finding(HOST, "beacon", severity="low"),
    )
    upload = harness.get_incident("exfiltration")
    assert (upload.severity, upload.revision) == ("high", 2)
    assert harness.get_incident("beacon").severity == "low"


def build_storm(offset_seconds):
    return [
        build_finding(f"198.18.{index // 256}.{index % 256}", offset_seconds=offset_seconds)
        for index in range(500)
    ]


def test_storm_beyond_the_cache_keeps_one_incident_per_scan(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "MAX_CACHED_SUBJECTS", 32)
    monkeypatch.setattr(tracker, "MAX_SPILLED_PER_SWEEP", 200)
    harness = TrackerHarness(overflow_path=tmp_path / "overflow.db")
    harness.publish_messages(build_finding(HOST), *build_storm(0), *build_storm(300))
    harness.advance_clock(600)
    assert Counter(harness.changes) == {"opened": 501, "updated": 500}
    assert len(list(harness.tracker)) <= 32
    assert harness.tracker.open_counts == {"low": 500, "medium": 0, "high": 1}
    assert harness.tracker.find_by_subject(HOST, ["rules"]) == [harness.alerts[0]]
    for _ in range(3):
        harness.advance_clock(5000)
    assert harness.changes.count("closed") == 501
    harness.publish_messages(*build_storm(5000))
    assert len(harness.alerts) == 501


@pytest.mark.parametrize("overflow_name", ["overflow.db", "missing/overflow.db"])
def test_exhausted_store_closes_low_incidents_first_and_counts_them(monkeypatch, tmp_path, overflow_name):
    monkeypatch.setattr(store, "MAX_CACHED_SUBJECTS", 32)
    monkeypatch.setattr(store, "MAX_SPILLED_INCIDENTS", 100)
    harness = TrackerHarness(overflow_path=tmp_path / overflow_name)
    harness.publish_messages(build_finding(HOST), *build_storm(0))
    assert harness.tracker.open_counts["high"] == 1
    assert harness.tracker.evicted_count == harness.changes.count("closed") >= 501 - 132
