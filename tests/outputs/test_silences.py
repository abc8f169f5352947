"""Silences, and the scopes that they share with configured suppressions."""

import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

from cisa.addresses import split_address
from cisa.bus.coverage import HOSTS, SERVICES
from cisa.bus.local import Bus
from cisa.config import Config, Incidents, Suppress
from cisa.errors import CisaError, NotFoundError
from cisa.incidents import search, store
from cisa.incidents.audit import list_audit_entries
from cisa.incidents.database import Database
from cisa.incidents.search import Search
from cisa.incidents.silences import Silences
from cisa.incidents.suppression import Suppressions
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.records import HOUR, ICMP, TCP, UDP
from tests.outputs.factories import build_finding


def build_scan(hosts=("10.0.0.1", "10.0.0.2"), services=((TCP, 22),), **fields):
    packed_hosts = HOSTS.pack_set(*np.array(list(map(split_address, hosts))).T)
    return build_finding(hosts=packed_hosts, services=SERVICES.pack_set(*np.array(services).T), **fields)


FLOOD = build_finding("10.0.0.1", "flood", kind="target", dest_ip="10.0.0.1", dest_port=443, proto="tcp")
GUESSING = build_finding(
    label="brute_force", dest_ip="10.0.0.1", dest_port=22, proto="tcp", answered=("10.0.9.9:3389/tcp",)
)


@pytest.mark.parametrize(
    ("scope", "finding", "expected"),
    [
        ({"targets": ("10.0.0.0/24",)}, build_scan(), True),
        ({"targets": ("10.0.0.1", "10.0.0.2")}, build_scan(), True),
        ({"targets": ("10.0.0.1",)}, build_scan(), False),
        ({"targets": ("::/0",)}, build_scan(), False),
        ({"targets": ("2001:db8::/64",)}, build_scan(["2001:db8::ffff:0:0:1"]), True),
        ({"targets": ("0.0.0.0/0",)}, build_finding(), False),
        (
            {"targets": ("0.0.0.0/0",)},
            build_scan([f"10.0.{i // 100}.{i % 100 * 2}" for i in range(1100)]),
            False,
        ),
        ({"ports": (22,)}, build_scan(services=[(TCP, 22), (UDP, 22)]), True),
        ({"ports": ("22/tcp",)}, build_scan(services=[(TCP, 22), (UDP, 22)]), False),
        ({"ports": ("20-23/tcp", "24")}, build_scan(services=[(TCP, 22), (TCP, 23), (TCP, 24)]), True),
        ({"ports": ("0-65535",)}, build_scan(services=[(ICMP, 0)]), False),
        ({"ports": (22,), "sources": ("192.0.2.1",)}, build_scan(), False),
        ({"ports": (443,), "targets": ("10.0.0.1",), "classes": ("flood",)}, FLOOD, True),
        ({"sources": ("10.0.0.1",)}, FLOOD, False),
        ({"ports": (22,)}, GUESSING, False),
        ({"ports": (22, 3389), "targets": ("10.0.0.0/16",)}, GUESSING, True),
    ],
)
def test_rule_matches_only_a_finding_that_it_covers_wholly(scope, finding, expected):
    assert bool(Suppressions([Suppress(**scope)]).find_reason(finding)) == expected


@pytest.mark.parametrize("port", ["ssh", 65536, "30-20", "22/icmp", -1])
def test_invalid_port_is_refused(port):
    with pytest.raises(ValueError, match=r"^ports: "):
        Suppress(ports=(port,))


class SilenceHarness:
    def __init__(self, database):
        self.database = database
        self.bus = Bus()
        self.tracker = IncidentTracker(self.bus, IncidentSettings.from_config(Config()))
        self.tracker.restore_incidents(database.iter_recent_incidents())
        subscribe_to_incidents(self.bus, database.record_change)
        self.silences = Silences(database, self.tracker, self.run_call)

    def run_call(self, call):
        call()
        self.bus.deliver_messages()
        self.database.flush()

    def report_finding(self, finding):
        self.run_call(lambda: self.bus.publish(finding))

    def add_silence(self, **scope):
        return self.silences.add_silence("ana", Suppress(reason="audit", **scope), time.time() + 3600)

    def get_suppressed(self):
        incidents, _ = search.find_incidents(
            self.database, Search(status="suppressed", sort="source"), 0, 100
        )
        return [incident["source"] for incident in incidents]

    def get_alerted(self):
        return [alert.incident.finding.subject for alert in self.database.read_alerts(0, 100)[1]]


@contextmanager
def open_harness(directory):
    with closing(Database(directory / "incidents.db", Incidents())) as database:
        yield SilenceHarness(database)


def report_closed_and_open_scans(harness):
    """Report 192.0.2.1, which closes, and then 192.0.2.2 and 198.51.100.1."""
    closed = build_scan(subject="192.0.2.1")
    harness.report_finding(closed)
    harness.run_call(lambda: harness.tracker.expire_incidents([closed.last_seen + 2 * HOUR]))
    for subject in ("192.0.2.2", "198.51.100.1"):
        harness.report_finding(build_scan(subject=subject, offset_seconds=7200))


@pytest.mark.parametrize("cached_count", [1, 100], ids=["spilled", "cached"])
def test_silence_applies_to_existing_incidents_survives_a_restart_and_is_reversible(
    tmp_path, monkeypatch, cached_count
):
    monkeypatch.setattr(store, "MAX_CACHED_SUBJECTS", cached_count)
    with open_harness(tmp_path) as harness:
        report_closed_and_open_scans(harness)
        silence, incident_count = harness.add_silence(sources=("192.0.2.0/24",), ports=(22,))
        assert (incident_count, harness.get_suppressed()) == (2, ["192.0.2.1", "192.0.2.2"])
        assert harness.tracker.open_counts["low"] == 1
    with open_harness(tmp_path) as harness:
        assert harness.silences.list_silences() == [silence]
        harness.report_finding(build_scan(subject="192.0.2.3", offset_seconds=7200))
        assert harness.get_alerted()[3:] == []
        assert harness.silences.remove_silence("bo", silence.id) == (silence, 3)
        assert (harness.get_suppressed(), harness.get_alerted()[3:]) == ([], ["192.0.2.2", "192.0.2.3"])
        assert harness.tracker.open_counts["low"] == 3
        with pytest.raises(NotFoundError):
            harness.silences.remove_silence("bo", silence.id)
        entries, _ = list_audit_entries(harness.database, 0, 10)
    assert [(entry.actor, entry.action, entry.subject) for entry in entries] == [
        ("bo", "remove_silence", "from 192.0.2.0/24 on 22"),
        ("ana", "add_silence", "from 192.0.2.0/24 on 22"),
    ]


def test_expiry_alerts_only_for_incidents_that_are_still_open(tmp_path):
    with open_harness(tmp_path) as harness:
        report_closed_and_open_scans(harness)
        silence, _ = harness.add_silence(targets=("10.0.0.0/30",))
        harness.add_silence(sources=("198.51.100.1",))
        harness.silences.expire_silences(silence.expires - 1)
        assert len(harness.get_suppressed()) == 3
        harness.silences.expire_silences(silence.expires)
        assert harness.get_suppressed() == ["192.0.2.1", "198.51.100.1"]
        assert harness.get_alerted()[3:] == ["192.0.2.2"]
        assert list_audit_entries(harness.database, 0, 1)[0][0].action == "expire_silence"


def test_incident_that_closed_under_a_removed_silence_alerts_when_it_reopens(tmp_path):
    with open_harness(tmp_path) as harness:
        silence, _ = harness.add_silence(sources=("192.0.2.1",))
        report_closed_and_open_scans(harness)
        harness.silences.remove_silence("ana", silence.id)
        assert harness.get_alerted()[2:] == []
        for seconds in (7300, 7400):
            harness.report_finding(build_scan(subject="192.0.2.1", offset_seconds=seconds))
        assert harness.get_alerted()[2:] == ["192.0.2.1"]


def test_incident_that_outgrows_its_silence_alerts(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.add_silence(ports=("22/tcp",))
        harness.report_finding(build_scan())
        assert harness.get_alerted() == []
        harness.report_finding(build_scan(services=[(TCP, 445)], offset_seconds=1))
        assert harness.get_alerted() == ["203.0.113.9"]


@pytest.mark.parametrize(
    ("reason", "seconds", "key"), [(" ", 60, "reason"), ("x", -1, "expires"), ("x", 367 * 86400, "expires")]
)
def test_silence_needs_a_reason_and_an_expiry(tmp_path, reason, seconds, key):
    with open_harness(tmp_path) as harness, pytest.raises(CisaError, match=rf"^{key}: "):
        harness.silences.add_silence(
            "ana", Suppress(classes=("flood",), reason=reason), time.time() + seconds
        )
