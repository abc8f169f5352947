"""The incident database under storms, corruption and a full or read-only disk, and the EVE file's limit."""

import json
import os
import sqlite3
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from cisa.config import Incidents
from cisa.errors import CisaError
from cisa.incidents import database as database_module
from cisa.incidents import schema, search
from cisa.incidents.database import Database
from cisa.incidents.search import Search
from cisa.incidents.triage import Triage
from cisa.outputs.delivery import Delivery
from cisa.outputs.sinks.eve import EveFile, build_eve_record
from tests.outputs.factories import build_alert, build_incident


class RecordingSink:
    name = "recording"

    def __init__(self):
        self.incident_ids = []

    def send_alerts(self, alerts):
        self.incident_ids += [alert.incident.id for alert in alerts]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "incidents.db"


def open_database(path, **limits):
    return closing(Database(path, Incidents(**limits)))


def record_incidents(database, incident_ids):
    for incident_id in incident_ids:
        database.record_change(build_incident(str(incident_id)), "opened")


def drain_alerts(delivery):
    while delivery.deliver_alerts():
        pass
    return delivery.sink.incident_ids


def get_stored_ids(database, **criteria):
    return {incident["id"] for incident in search.find_incidents(database, Search(**criteria), 0, 1000)[0]}


def raise_disk_full(*_arguments):
    error = sqlite3.OperationalError("database or disk is full")
    error.sqlite_errorcode = sqlite3.SQLITE_FULL
    raise error


def test_storm_on_a_healthy_disk_loses_nothing(path, monkeypatch):
    monkeypatch.setattr(database_module, "MAX_BUFFERED", 20)
    monkeypatch.setattr(database_module, "MAX_UNSAVED_CHANGES", 50)
    with open_database(path) as database:
        delivery = Delivery(RecordingSink(), database)
        record_incidents(database, range(300))
        database.flush()
        assert database.lost_count == 0
        assert drain_alerts(delivery) == list(map(str, range(300)))


def test_retention_deletes_the_least_important_incidents_first(path, monkeypatch):
    monkeypatch.setattr(database_module, "PRUNE_INTERVAL_SECONDS", 0)
    expected_order = [
        replace(build_incident("acknowledged", "high"), is_open=False),
        replace(build_incident("closed low"), is_open=False),
        build_incident("open low"),
        replace(build_incident("closed high", "high"), is_open=False),
        build_incident("open high", "high"),
    ]
    with open_database(path) as database:
        for incident in reversed(expected_order):
            database.record_change(incident, "opened")
        database.flush()
        Triage(database, print).acknowledge_incident("test", "acknowledged")
        for count in range(4, 0, -1):
            database.limits = Incidents(max_stored=count)
            database.flush()
            assert get_stored_ids(database) == {incident.id for incident in expected_order[-count:]}


def test_open_incidents_beyond_max_stored_are_restored_until_they_close(path):
    with open_database(path, max_stored=2) as database:
        record_incidents(database, "abcd")
        database.flush()
        assert get_stored_ids(database) == {"c", "d"}
        database.record_change(replace(build_incident("a"), is_open=False), "closed")
        database.flush()
        restored = sorted((incident.id, incident.is_open) for incident in database.iter_recent_incidents())
        assert restored == [("a", False), ("b", True), ("c", True), ("d", True)]


@pytest.mark.parametrize(
    ("original", "corrupt"),
    [(b'"severity":"low"', b'"severity":"lnw"'), (b"203.0.113.9", b"203.0.11s.9"), (b'{"id"', b'\xfb"id"')],
)
def test_corrupt_row_is_quarantined_and_counted(path, original, corrupt):
    with open_database(path) as database:
        Delivery(RecordingSink(), database)
        record_incidents(database, "abc")
        database.flush()
    body = msgspec.json.encode(build_incident("b"))
    path.write_bytes(path.read_bytes().replace(body, body.replace(original, corrupt)))
    with open_database(path) as database:
        assert [incident.id for incident in database.iter_recent_incidents()] == ["a", "c"]
        delivery = Delivery(RecordingSink(), database)
        assert drain_alerts(delivery) == ["a", "c"]
        assert (delivery.lost_count, database.quarantined_count) == (1, 2)
        assert get_stored_ids(database) == {"a", "c"}


def test_sinks_receive_alerts_once_while_writes_fail(path, monkeypatch):
    with open_database(path) as database:
        delivery = Delivery(RecordingSink(), database)
        record_incidents(database, "a")
        database.flush()
        with monkeypatch.context() as patch:
            patch.setattr(database, "_write_changes", raise_disk_full)
            record_incidents(database, "bc")
            with pytest.raises(OSError, match="disk is full"):
                database.flush()
            assert delivery.pending_count == 3
            assert drain_alerts(delivery) == ["a", "b", "c"]
        record_incidents(database, "d")
        database.flush()
        assert drain_alerts(delivery) == ["a", "b", "c", "d"]
        assert get_stored_ids(database) == set("abcd")
        assert (delivery.lost_count, Delivery(RecordingSink(), database).pending_count) == (0, 0)


@pytest.mark.parametrize("stored_ids", ["", "a"])
def test_database_opens_on_a_full_disk_and_recovers(path, monkeypatch, stored_ids):
    if stored_ids:
        with open_database(path) as database:
            record_incidents(database, stored_ids)
            database.flush()
    monkeypatch.setattr(schema, "open_writer", raise_disk_full)
    with open_database(path) as database:
        assert [incident.id for incident in database.iter_recent_incidents()] == list(stored_ids)
        delivery = Delivery(RecordingSink(), database)
        record_incidents(database, "b")
        assert drain_alerts(delivery) == ["b"]
        monkeypatch.undo()
        database.flush()
        assert get_stored_ids(database) == {*stored_ids, "b"}


def test_read_only_database_is_refused_before_any_file_is_created(path, monkeypatch):
    Database(path, Incidents()).close()
    monkeypatch.setattr(os, "access", lambda *_: False)  # a file mode does not restrict root
    with pytest.raises(CisaError, match=r"incidents\.db: is read-only"):
        schema.read_schema_version(path)
    assert list(path.parent.iterdir()) == [path]


def test_migration_of_version_1_preserves_every_row(path):
    incident = build_incident("a")
    body = msgspec.json.encode({"id": "a", "severity": "low", "finding": incident.finding}).decode()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(f"{schema.MIGRATIONS[0]} PRAGMA user_version = 1;")
        columns = "id, updated, acknowledged, suppressed, is_open, body"
        connection.execute(f"INSERT INTO incidents ({columns}) VALUES ('a', 1e12, 5, 0, 1, ?)", [body])
        connection.execute("INSERT INTO alerts VALUES (7, 'a', 1e12, ?)", [body])
        connection.execute("INSERT INTO sinks VALUES ('recording', 6)")
    with open_database(path) as database:
        assert schema.read_schema_version(path) == schema.VERSION
        assert list(database.iter_recent_incidents()) == [incident]
        assert get_stored_ids(database, status="acknowledged") == {"a"}
        assert drain_alerts(Delivery(RecordingSink(), database)) == ["a"]
        database.record_change(replace(incident, is_open=False, withdrawn="A poller."), "withdrawn")
        database.flush()
        assert get_stored_ids(database, status="withdrawn") == {"a"}
        assert get_stored_ids(database, status="closed") == set()
        triage = Triage(database, print)
        note = triage.add_note("test", "a", "After the migration.")
        triage.resolve_incident("test", "a", "false_positive")
        stored = search.get_incident(database, "a")
        assert (stored["notes"], stored["resolution"]) == ([note], "false_positive")
        assert stored["acknowledged"].startswith("1970-01-01T00:00:05")


def test_eve_file_rotates_at_its_limit(tmp_path):
    sink = EveFile(tmp_path / "eve.json", max_size_mb=1)
    for index in range(40):
        sink.send_alerts([build_alert(build_incident(str(index), reason="x" * 50_000))])
    current, previous = sorted(tmp_path.iterdir())
    assert max(current.stat().st_size, previous.stat().st_size) <= 1 << 20
    lines = (previous.read_text() + current.read_text()).splitlines()
    assert [int(json.loads(line)["cisa"]["id"]) for line in lines] == list(range(40 - len(lines), 40))


def test_behavioural_classes_have_fixed_signature_ids_and_techniques():
    labels = ("brute_force", "beacon", "tunnel", "exfiltration", "lateral_movement", "watchlist")
    alerts = [build_eve_record(build_alert(build_incident("a", label=label)))["alert"] for label in labels]
    assert [alert["signature_id"] for alert in alerts] == list(range(9_470_006, 9_470_012))
    assert all(alert["metadata"]["mitre_technique_id"] for alert in alerts)
