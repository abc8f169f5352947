"""Acknowledgements, resolutions, notes and their audit trail."""

from contextlib import closing

import pytest

from cisa.config import Incidents
from cisa.errors import CisaError, NotFoundError
from cisa.incidents import audit, notes, search
from cisa.incidents.database import Database
from cisa.incidents.resolutions import IncidentResolved, iter_resolutions
from cisa.incidents.search import Search
from cisa.incidents.triage import Triage
from tests.outputs.factories import build_incident


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "incidents.db", Incidents())) as database:
        for incident_id in "ab":
            database.record_change(build_incident(incident_id), "opened")
        yield database


def get_actions(database, incident_id=None):
    entries, _ = audit.list_audit_entries(database, 0, 100, incident_id)
    return [(entry.action, entry.detail) for entry in reversed(entries)]


def find_ids(database, status):
    return [incident["id"] for incident in search.find_incidents(database, Search(status=status), 0, 10)[0]]


def test_resolution_is_stored_published_audited_and_reversible(database):
    messages = []
    triage = Triage(database, messages.append)
    for resolution in ("true_positive", "false_positive", "false_positive"):
        triage.resolve_incident("ana", "a", resolution)
    incident = build_incident("a")
    assert search.get_incident(database, "a")["resolution"] == "false_positive"
    assert list(iter_resolutions(database)) == [IncidentResolved(incident, "false_positive")]
    statuses = ("new", "true_positive", "false_positive")
    assert [find_ids(database, status) for status in statuses] == [["b"], [], ["a"]]
    triage.resolve_incident("ana", "a", None)
    assert "resolution" not in search.get_incident(database, "a")
    assert list(iter_resolutions(database)) == []
    assert messages == [
        IncidentResolved(incident, "true_positive", None),
        IncidentResolved(incident, "false_positive", "true_positive"),
        IncidentResolved(incident, None, "false_positive"),
    ]
    assert get_actions(database) == [
        ("acknowledge", ""),
        ("resolve", "true_positive"),
        ("resolve", "false_positive"),
        ("unresolve", "false_positive"),
    ]


def test_only_acknowledgements_that_change_something_are_audited(database):
    triage = Triage(database, print)
    for undo in (True, False, False, True):
        triage.acknowledge_incident("ana", "a", undo=undo)
    triage.acknowledge_incident("ana", "b")
    assert get_actions(database, "a") == [("acknowledge", ""), ("unacknowledge", "")]
    assert database.acknowledged_ids == {"b"}
    with pytest.raises(NotFoundError):
        triage.acknowledge_incident("ana", "c")


def test_notes_are_bounded_and_a_deleted_note_stays_in_the_audit_trail(database, monkeypatch):
    monkeypatch.setattr(notes, "MAX_NOTES_PER_INCIDENT", 2)
    triage = Triage(database, print)
    first = triage.add_note("ana", "a", " first\nline ")
    second = triage.add_note("bo", "a", "second")
    for incident_id, text in (("a", "third"), ("b", " "), ("b", "x" * 4001)):
        with pytest.raises(CisaError, match=r"^text: "):
            triage.add_note("ana", incident_id, text)
    with pytest.raises(NotFoundError):
        triage.remove_note("ana", "b", first["id"])
    triage.remove_note("ana", "a", first["id"])
    assert search.get_incident(database, "a")["notes"] == [second]
    assert get_actions(database) == [
        ("add_note", "first\nline"),
        ("add_note", "second"),
        ("remove_note", "first\nline"),
    ]


def test_audit_trail_keeps_its_newest_entries(database, monkeypatch):
    monkeypatch.setattr(audit, "MAX_AUDIT_ENTRIES", 2)
    for text in "123":
        Triage(database, print).add_note("ana", "a", text)
    assert get_actions(database) == [("add_note", "2"), ("add_note", "3")]
