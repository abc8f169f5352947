"""The latest state of every incident of an analysis, in a scratch database."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from cisa.incidents.incident import Incident, get_subject_key
from cisa.incidents.verdicts import get_precedence
from cisa.offline.scratch import ScratchDatabase

MAX_PENDING_INCIDENTS = 1000

# `subject` is the key by which a report groups incidents. `listed` holds those that it has already yielded.
_SCHEMA = """
CREATE TABLE incidents (id TEXT UNIQUE, kind, subject, is_withdrawn, has_members, precedence, body);
CREATE INDEX incidents_by_subject ON incidents (kind, is_withdrawn, subject, precedence);
CREATE TABLE listed (subject TEXT PRIMARY KEY) WITHOUT ROWID;
"""
_UPSERT = """
INSERT INTO incidents VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (id) DO UPDATE
SET kind = ?2, subject = ?3, is_withdrawn = ?4, has_members = ?5, precedence = ?6, body = ?7
"""
_SELECT_BY_SUBJECT = """
SELECT subject, body FROM incidents
WHERE kind = 'source' AND is_withdrawn IN (0, 1) AND subject IN (SELECT value FROM json_each(?))
ORDER BY precedence DESC, rowid
"""
_SELECT_UNLISTED = """
SELECT subject, body FROM incidents
WHERE kind = ?1 AND is_withdrawn = 0 AND (?1 != 'source' OR subject NOT IN listed)
WINDOW by_subject AS (PARTITION BY subject ORDER BY precedence DESC, rowid)
ORDER BY first_value(precedence) OVER by_subject DESC, first_value(rowid) OVER by_subject,
    precedence DESC, rowid
"""

_decode_incident = msgspec.msgpack.Decoder(Incident).decode


def _build_row(incident: Incident) -> tuple[object, ...]:
    finding = incident.finding
    # Different groups can share a prefix.
    subject = f"{finding.subject} {get_subject_key(finding)}" if finding.kind == "group" else finding.subject
    is_alerting, (severity, is_combined) = get_precedence(incident)
    return (
        incident.id,
        finding.kind,
        subject,
        incident.withdrawn is not None,
        bool(finding.members),
        is_alerting << 8 | severity << 1 | is_combined,
        msgspec.msgpack.encode(incident),
    )


class IncidentArchive:
    """Incidents by id. The length and `values` omit the withdrawn ones."""

    def __init__(self) -> None:
        self._database = ScratchDatabase(_SCHEMA)
        self._pending: dict[str, Incident] = {}

    def __len__(self) -> int:
        ((count,),) = self._read_rows("SELECT count(*) FROM incidents WHERE is_withdrawn = 0")
        return int(count)

    def values(self) -> Iterator[Incident]:
        """Yield the incidents in the order in which they were opened."""
        return (incident for incident in self.iter_all() if incident.withdrawn is None)

    def iter_all(self) -> Iterator[Incident]:
        """Yield the incidents, withdrawn ones included, in the order in which they were opened."""
        query = "SELECT body FROM incidents NOT INDEXED ORDER BY rowid"
        return (_decode_incident(body) for (body,) in self._read_rows(query))

    def store_incident(self, incident: Incident) -> None:
        self._pending[incident.id] = incident
        if len(self._pending) >= MAX_PENDING_INCIDENTS:
            self._write_pending()

    def iter_sources(self) -> Iterator[str]:
        query = "SELECT DISTINCT subject FROM incidents WHERE kind = 'source' AND is_withdrawn = 0"
        return map(itemgetter(0), self._read_rows(query))

    def iter_members(self) -> Iterator[str]:
        for (body,) in self._read_rows("SELECT body FROM incidents WHERE has_members AND is_withdrawn = 0"):
            yield from _decode_incident(body).finding.members

    def reset_listed(self) -> None:
        self._database.write_rows("DELETE FROM listed")

    def list_sources(self, sources: list[str]) -> dict[str, list[Incident]]:
        """Mark `sources` as listed. Return their incidents, withdrawn ones included, most severe first."""
        incidents_by_source: dict[str, list[Incident]] = {}
        for source, body in self._read_rows(_SELECT_BY_SUBJECT, msgspec.json.encode(sources).decode()):
            incidents_by_source.setdefault(source, []).append(_decode_incident(body))
        self._database.write_rows("INSERT OR IGNORE INTO listed VALUES (?)", zip(incidents_by_source))
        return incidents_by_source

    def iter_unlisted(self, kind: str) -> Iterator[list[Incident]]:
        """Yield the incidents of each unlisted subject of `kind`. Both levels are most severe first."""
        for _, rows in groupby(self._read_rows(_SELECT_UNLISTED, kind), itemgetter(0)):
            yield [_decode_incident(body) for _, body in rows]

    def _read_rows(self, query: str, *parameters: object) -> Iterable[tuple[Any, ...]]:
        self._write_pending()
        return self._database.read_rows(query, parameters)

    def _write_pending(self) -> None:
        self._database.write_rows(_UPSERT, map(_build_row, self._pending.values()))
        self._pending.clear()
