"""Queries that find and export stored incidents."""

import ipaddress
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from typing import Any

import msgspec

from cisa.incidents.database import Database, create_memory_copy, get_address_range
from cisa.incidents.incident import SEVERITIES, Incident
from cisa.incidents.notes import read_notes
from cisa.incidents.resolutions import read_resolutions
from cisa.incidents.schema import is_migrated
from cisa.incidents.search_keys import ROLES_BY_QUALIFIER, KeyQuery, build_network_query, parse_term
from cisa.incidents.source_details import MAX_CHANGES, VerdictChange
from cisa.incidents.verdicts import RenderedIncident, format_seconds, format_time, render_incident

type _Condition = tuple[str, list[Any]]  # an SQL expression and its parameters

MAX_UNSAVED_RESULTS = 2000
EXPORT_BATCH_SIZE = 200
MAX_OFFSET_WITH_LIMIT = 2000  # at larger offsets, a full sort is faster than a query with LIMIT

_HAS_RESOLUTION = """
+incidents.rowid IN (
    SELECT resolved.rowid FROM resolutions CROSS JOIN incidents resolved ON resolved.id = resolutions.incident
    WHERE resolution = '{}'
)
"""
STATUSES = {
    "new": "acknowledged IS NULL AND NOT suppressed AND NOT withdrawn",
    "open": "is_open AND NOT suppressed",
    "closed": "NOT is_open AND NOT suppressed AND NOT withdrawn",
    "withdrawn": "withdrawn",
    "acknowledged": "acknowledged IS NOT NULL",
    "suppressed": "suppressed",
    "true_positive": _HAS_RESOLUTION.format("true_positive"),
    "false_positive": _HAS_RESOLUTION.format("false_positive"),
}
# The default direction puts the most severe, the latest or the largest first.
SORTS = {
    "severity": ("suppressed ASC", "severity DESC", "is_open DESC", "last_seen DESC"),
    "last_seen": ("last_seen DESC",),
    "first_seen": ("first_seen DESC",),
    "attempts": ("attempts DESC",),
    "source": ("low ASC",),
    "class": ("class ASC", "last_seen DESC"),
}
_OPPOSITE_DIRECTION = {"ASC": "DESC", "DESC": "ASC"}
# The index covers every column that is filtered or sorted on, so a search does not read `body`.
_INDEXED_TABLE = "incidents INDEXED BY incidents_listed"
_HAS_KEY = "+rowid IN (SELECT rowid FROM incident_keys WHERE incident_keys MATCH ?)"


@dataclass(frozen=True)
class Search:
    """The filters and sort order of a query."""

    text: str = ""  # terms that must all match; see `parse_term`
    severity: str | None = None
    label: str | None = None
    status: str | None = None
    sort: str = "severity"
    reverse: bool = False
    since: int | None = None  # with `until`, an inclusive range in microseconds that an incident overlaps
    until: int | None = None
    subject: str | None = None  # an address or a prefix that is the subject; an address can also be a member

    def build_where_clause(self) -> _Condition:
        conditions = [
            condition for term in self.text.casefold().split() for condition in _parse_conditions(term)
        ]
        if self.subject:
            conditions.append(_build_subject_condition(self.subject))
        if self.since is not None:
            conditions.append(("last_seen >= ?", [self.since]))
        if self.until is not None:
            conditions.append(("first_seen <= ?", [self.until]))
        if self.severity:
            conditions.append(("severity = ?", [SEVERITIES.index(self.severity)]))
        if self.label:
            conditions.append(("class = ?", [self.label]))
        if self.status:
            conditions.append((STATUSES[self.status], []))
        clause = " AND ".join(expression for expression, _ in conditions) or "1"
        parameters = [value for _, values in conditions for value in values]
        return clause, parameters

    def build_order_clause(self) -> str:
        keys = []
        for key in SORTS[self.sort]:
            column, direction = key.split()
            if self.reverse:
                direction = _OPPOSITE_DIRECTION[direction]
            keys.append(f"{column} {direction}")
        return ", ".join(keys)


def _build_key_condition(query: KeyQuery) -> _Condition:
    return _HAS_KEY, [query.format_match()]


def _parse_conditions(term: str) -> list[_Condition]:
    """Build the conditions for one search term: an address, a prefix, a service or else a substring."""
    return list(map(_build_key_condition, parse_term(term))) or [("instr(words, ?)", [term])]


def _build_subject_condition(subject: str) -> _Condition:
    network = ipaddress.ip_network(subject, strict=False)
    low, high = get_address_range(network)
    if low != high:
        return "low = ? AND high = ?", [low, high]
    expression, parameters = _build_key_condition(build_network_query(ROLES_BY_QUALIFIER["source"], network))
    return f"(low = ? AND high = ? OR {expression})", [low, high, *parameters]


def _load_incidents(
    database: Database, connection: sqlite3.Connection, row_ids: Sequence[int]
) -> list[RenderedIncident]:
    """Load and render incidents in the order of `row_ids`, skipping rows that are deleted or corrupt."""
    placeholders = ",".join("?" * len(row_ids))
    query = f"SELECT rowid, acknowledged, body FROM incidents WHERE rowid IN ({placeholders})"
    incidents = {}
    for row_id, acknowledged_time, body in connection.execute(query, row_ids).fetchall():
        stored = database.decode_row("incidents", row_id, body)
        if stored is None:
            continue
        incident = render_incident(stored)
        incident["acknowledged"] = format_seconds(acknowledged_time) if acknowledged_time else None
        incidents[row_id] = database.blocks.annotate_verdict(incident)
    if is_migrated(connection):
        _add_triage_fields(connection, {incident["id"]: incident for incident in incidents.values()})
    return [incidents[row_id] for row_id in row_ids if row_id in incidents]


def _add_triage_fields(connection: sqlite3.Connection, incidents_by_id: dict[str, RenderedIncident]) -> None:
    incident_ids = list(incidents_by_id)
    for incident_id, resolution in read_resolutions(connection, incident_ids).items():
        incidents_by_id[incident_id]["resolution"] = resolution
    for incident_id, notes in read_notes(connection, incident_ids).items():
        incidents_by_id[incident_id]["notes"] = notes


def _find_row_ids(connection: sqlite3.Connection, search: Search, limit: int | None = None) -> list[int]:
    """Return the sorted row ids that match `search`."""
    where_clause, parameters = search.build_where_clause()
    order_clause = search.build_order_clause()
    query = f"SELECT rowid AS row FROM {_INDEXED_TABLE} WHERE {where_clause} ORDER BY {order_clause}"
    if limit is not None:
        query += f" LIMIT {limit}"
    # The ids are fetched as one JSON array, because sqlite3 reacquires the GIL for every row.
    [encoded_ids] = connection.execute(f"SELECT json_group_array(row) FROM ({query})", parameters).fetchone()
    return msgspec.json.decode(encoded_ids, type=list[int])


def _load_page(
    database: Database, connection: sqlite3.Connection, search: Search, offset: int, limit: int
) -> tuple[list[RenderedIncident], int]:
    # With LIMIT, the total needs a second query. Matching text twice is slower than sorting all matches.
    row_limit = None if search.text or offset > MAX_OFFSET_WITH_LIMIT else offset + limit
    row_ids = _find_row_ids(connection, search, row_limit)
    total = len(row_ids)
    if total == row_limit:
        where_clause, parameters = search.build_where_clause()
        query = f"SELECT count(*) FROM {_INDEXED_TABLE} WHERE {where_clause}"
        total = connection.execute(query, parameters).fetchone()[0]
    return _load_incidents(database, connection, row_ids[offset : offset + limit]), total


def find_incidents(
    database: Database, search: Search, offset: int, limit: int
) -> tuple[list[RenderedIncident], int]:
    """Return a page of the incidents that match `search`, and the total number of matches."""
    with database.open_connection() as connection:
        stored, total = _load_page(database, connection, search, offset, limit)
    if offset or not database.is_failing:
        return stored, total
    # While writes fail, the first page starts with the unsaved incidents, so that a full disk hides none.
    with closing(create_memory_copy(database.get_unsaved_incidents()[-MAX_UNSAVED_RESULTS:])) as connection:
        unsaved, _ = _load_page(database, connection, search, 0, limit)
    unsaved_ids = {incident["id"] for incident in unsaved}
    merged = unsaved + [incident for incident in stored if incident["id"] not in unsaved_ids]
    return merged[:limit], total + len(merged) - len(stored)


def iter_incident_batches(database: Database, search: Search) -> Iterator[list[RenderedIncident]]:
    """Yield all incidents that match `search`, in batches of `EXPORT_BATCH_SIZE`.

    No connection stays open between batches, so a slow consumer cannot make the write-ahead log grow.
    """
    with database.open_connection() as connection:
        row_ids = _find_row_ids(connection, search)
    for start in range(0, len(row_ids), EXPORT_BATCH_SIZE):
        with database.open_connection() as connection:
            batch = _load_incidents(database, connection, row_ids[start : start + EXPORT_BATCH_SIZE])
        yield batch


def iter_stored_batches(database: Database, searches: Sequence[Search]) -> Iterator[list[Incident]]:
    """Yield the records that match any of `searches`, in batches of `EXPORT_BATCH_SIZE`."""
    query = "SELECT rowid, body FROM incidents WHERE rowid IN (SELECT value FROM json_each(?))"
    with database.open_connection() as connection:
        row_ids = sorted({row_id for search in searches for row_id in _find_row_ids(connection, search)})
    for batch in batched(row_ids, EXPORT_BATCH_SIZE, strict=False):
        with database.open_connection() as connection:
            rows = connection.execute(query, [msgspec.json.encode(batch).decode()]).fetchall()
        yield [incident for row in rows if (incident := database.decode_row("incidents", *row))]


def count_by_severity(database: Database, search: Search) -> dict[str, int]:
    where_clause, parameters = search.build_where_clause()
    sums = ", ".join(f"count(*) FILTER (WHERE severity = {index})" for index in range(len(SEVERITIES)))
    with database.open_connection() as connection:
        cursor = connection.execute(f"SELECT {sums} FROM {_INDEXED_TABLE} WHERE {where_clause}", parameters)
        return dict(zip(SEVERITIES, cursor.fetchone(), strict=True))


def export_search_index(database: Database, incident_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return, by id, everything that a search reads of `incident_ids`, for the HTML report's script."""
    statuses = ", ".join(f"iif({condition}, '{name}', '')" for name, condition in STATUSES.items())
    ranks = ", ".join(
        f"'{sort}', row_number() OVER (ORDER BY {Search(sort=sort).build_order_clause()})" for sort in SORTS
    )
    query = f"""
    SELECT id, json_object(
        'words', words, 'keys', keys, 'first_seen', first_seen, 'last_seen', last_seen,
        'statuses', json_array({statuses}), 'ranks', json_object({ranks})
    )
    FROM incidents CROSS JOIN incident_keys ON incident_keys.rowid = incidents.rowid
    WHERE id IN (SELECT value FROM json_each(?))
    """
    with database.open_connection() as connection:
        rows = connection.execute(query, [msgspec.json.encode(incident_ids).decode()])
        return {incident_id: msgspec.json.decode(entry) for incident_id, entry in rows}


def load_incident(database: Database, incident_id: str) -> Incident | None:
    """Return the stored record of an incident, or the buffered one if it has not been written yet."""
    with database.open_connection() as connection:
        row = connection.execute("SELECT rowid, body FROM incidents WHERE id = ?", [incident_id]).fetchone()
    if row:
        return database.decode_row("incidents", *row)
    return next(
        (incident for incident in database.get_unsaved_incidents() if incident.id == incident_id), None
    )


def get_incident(database: Database, incident_id: str) -> RenderedIncident | None:
    with database.open_connection() as connection:
        rows = connection.execute("SELECT rowid FROM incidents WHERE id = ?", [incident_id])
        incidents = _load_incidents(database, connection, [row_id for (row_id,) in rows])
    return incidents[0] if incidents else None


def get_stored_classes(database: Database) -> list[str]:
    """Return the distinct classes, sorted. One index seek per class is faster than DISTINCT's full scan."""
    query = "SELECT min(class) FROM incidents WHERE class > ?"
    classes = []
    label = ""
    with database.open_connection() as connection:
        while label := connection.execute(query, [label]).fetchone()[0]:
            classes.append(label)
    return classes


def get_alert_history(database: Database, incident_id: str) -> list[VerdictChange]:
    """Return the first `MAX_CHANGES` alerts of an incident, oldest first."""
    alerts = database.read_alerted_states(incident_id, MAX_CHANGES)
    findings = [alert.finding for alert in alerts if alert.withdrawn is None]
    return [
        VerdictChange(
            time=format_time(finding.last_seen),
            algorithm=finding.algorithm,
            label=finding.label,
            level=finding.level,
            attempts=finding.features.get("attempts", 0),
        )
        for finding in findings
    ]
