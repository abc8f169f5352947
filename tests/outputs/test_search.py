"""Searching, acknowledging and exporting stored incidents."""

import csv
import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from cisa.config import Incidents
from cisa.incidents import export, search
from cisa.incidents.database import Database
from cisa.incidents.geoip import GeoInfo
from cisa.incidents.search import Search
from cisa.incidents.triage import Triage
from cisa.web.contents import build_source_context
from tests.outputs.factories import build_incident

MEMBERS = ("198.51.100.1", "198.51.100.200")
STORED_INCIDENTS = (
    build_incident(
        "a", "high", subject="10.0.0.9", label="ip_scan", offset_seconds=1, dest_port=445, proto="tcp"
    ),
    replace(
        build_incident("b", "medium", subject="10.0.0.90", offset_seconds=5, features={"attempts": 7}),
        is_open=False,
    ),
    replace(
        build_incident("c", subject="2001:db8::/64", offset_seconds=3),
        origin=GeoInfo("DE", 64499, "Müller 100%", "foreign"),
    ),
    build_incident("d", subject="198.51.100.0/24", kind="group", members=MEMBERS, offset_seconds=4),
    replace(build_incident("e", "high", subject="9.0.0.1", offset_seconds=2), suppressed="audit"),
)


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "incidents.db", Incidents())) as database:
        for incident in STORED_INCIDENTS:
            database.record_change(incident, "opened")
        database.flush()
        yield database


def find_ids(database, query, offset=0, limit=10):
    """Return the concatenated one-letter IDs of a page, and the total number of matches."""
    incidents, total = search.find_incidents(database, query, offset, limit)
    return "".join(incident["id"] for incident in incidents), total


@pytest.mark.parametrize(
    ("query", "expected_ids"),
    [
        (Search(), "abdce"),
        (Search(sort="source"), "eabdc"),
        (Search(sort="last_seen", reverse=True), "aecdb"),
        (Search("10.0.0.9"), "a"),
        (Search("10.0.0.0/8", sort="attempts"), "ba"),
        (Search("10.0."), "ab"),
        (Search("2001:DB8:0::5"), "c"),
        (Search("198.51.100.200"), "d"),
        (Search("198.51.100.20"), ""),
        (Search("MÜLLER foreign %"), "c"),
        (Search("445/tcp"), "a"),
        (Search("ip_scan foreign"), ""),
        (Search(severity="high", status="open"), "a"),
        (Search(label="port_scan", status="closed"), "b"),
        (Search(status="suppressed"), "e"),
    ],
)
def test_search_filters_and_sorts(database, query, expected_ids):
    assert find_ids(database, query) == (expected_ids, len(expected_ids))


def test_every_page_reports_the_total(database):
    pages = [find_ids(database, Search(), offset, 2) for offset in (0, 4, 9)]
    assert pages == [("ab", 5), ("e", 5), ("", 5)]


def test_acknowledgement_is_cleared_by_escalation_but_not_by_update(database):
    Triage(database, print).acknowledge_incident("test", "a")
    for change, expected_ids in (("updated", "bdc"), ("escalated", "abdc")):
        database.record_change(STORED_INCIDENTS[0], change)
        database.flush()
        assert find_ids(database, Search(status="new"))[0] == expected_ids


def test_source_page_is_available_after_the_source_leaves_the_window(database):
    page = build_source_context(database, "10.0.0.9", None)
    assert page["is_untracked"]
    assert [change.label for change in page["history"]] == ["ip_scan"]
    assert build_source_context(database, "10.0.0.10", None) is None


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(1)", " =1", "\t1", "\r=1", "\uff1d1"])
def test_csv_export_escapes_formulas(database, text):
    reason = text + '",\n=2'
    database.record_change(build_incident("f", reason=reason), "opened")
    database.flush()
    batches = list(search.iter_incident_batches(database, Search("=2")))
    csv_text = b"".join(export.export_csv(batches)).decode("utf-8-sig")
    [csv_row] = csv.DictReader(csv_text.splitlines(keepends=True))
    [json_row] = json.loads(b"".join(export.export_json(batches)))
    assert csv_row["reason"] == f"'{reason}"
    assert json_row["reason"] == reason
