"""Analysts' resolutions of incidents as true or false positives.

A resolution is stored with a copy of its incident, so it outlives the incident's retention.
"""

import sqlite3
import time
from collections.abc import Iterator, Sequence

import msgspec

from cisa.bus.messages import Message
from cisa.incidents.database import Database
from cisa.incidents.incident import Incident, Resolution

MAX_RESOLUTIONS = 100_000


class IncidentResolved(Message, frozen=True):
    """Published when an incident's resolution is set, replaced or removed."""

    incident: Incident  # as it was when it was resolved; for a removal, as it is now
    resolution: Resolution | None  # None if the resolution was removed
    previous: Resolution | None = None


def store_resolution(connection: sqlite3.Connection, message: IncidentResolved) -> None:
    """Apply `message`, and delete the oldest resolutions beyond `MAX_RESOLUTIONS`."""
    incident = message.incident
    connection.execute("DELETE FROM resolutions WHERE incident = ?", [incident.id])
    if message.resolution:
        row = (incident.id, message.resolution, time.time(), msgspec.json.encode(incident).decode())
        row_id = connection.execute("INSERT INTO resolutions VALUES (?, ?, ?, ?)", row).lastrowid or 0
        connection.execute("DELETE FROM resolutions WHERE rowid <= ?", [row_id - MAX_RESOLUTIONS])


def read_resolutions(connection: sqlite3.Connection, incident_ids: Sequence[str]) -> dict[str, Resolution]:
    """Return the resolutions of those of `incident_ids` that have one."""
    query = "SELECT incident, resolution FROM resolutions WHERE incident IN (SELECT value FROM json_each(?))"
    return dict(connection.execute(query, [msgspec.json.encode(incident_ids).decode()]))


def iter_resolutions(database: Database, since: float = 0) -> Iterator[IncidentResolved]:
    """Yield the current resolutions made after `since`, in seconds since the epoch, oldest first."""
    query = "SELECT rowid, resolution, body FROM resolutions WHERE resolved > ? ORDER BY rowid"
    with database.open_connection() as connection:
        for row_id, resolution, body in connection.execute(query, [since]):
            if incident := database.decode_row("resolutions", row_id, body):
                yield IncidentResolved(incident, resolution)
