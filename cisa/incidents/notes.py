"""Analysts' notes on incidents. A note is deleted with its incident."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from cisa.errors import CisaError
from cisa.incidents.verdicts import RenderedNote, format_seconds

MAX_NOTE_LENGTH = 4000
MAX_NOTES_PER_INCIDENT = 100

_SELECT_NOTES = """
SELECT incident, id, created, author, text FROM notes
WHERE incident IN (SELECT value FROM json_each(?)) ORDER BY id
"""


def insert_note(connection: sqlite3.Connection, incident_id: str, author: str, text: str) -> RenderedNote:
    """Store a note. Raise `CisaError` if `text` is blank or too long, or the incident has too many notes."""
    if not 0 < len(text) <= MAX_NOTE_LENGTH:
        raise CisaError(f"text: must have 1 to {MAX_NOTE_LENGTH} characters, got {len(text)}")
    now = time.time()
    row = (incident_id, now, author, text)
    note_id = connection.execute("INSERT INTO notes VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0
    [note_count] = connection.execute(
        "SELECT count(*) FROM notes WHERE incident = ?", [incident_id]
    ).fetchone()
    if note_count > MAX_NOTES_PER_INCIDENT:  # the caller's transaction is rolled back
        raise CisaError(f"text: the incident already has the maximum of {MAX_NOTES_PER_INCIDENT} notes")
    return {"id": note_id, "time": format_seconds(now), "author": author, "text": text}


def delete_note(connection: sqlite3.Connection, incident_id: str, note_id: int) -> str | None:
    """Delete a note and return its text, or None if the incident has no such note."""
    query = "DELETE FROM notes WHERE id = ? AND incident = ? RETURNING text"
    rows = connection.execute(query, [note_id, incident_id]).fetchall()
    return rows[0][0] if rows else None


def read_notes(connection: sqlite3.Connection, incident_ids: Sequence[str]) -> dict[str, list[RenderedNote]]:
    """Return the notes of `incident_ids` by incident id, oldest first."""
    notes: dict[str, list[RenderedNote]] = defaultdict(list)
    rows = connection.execute(_SELECT_NOTES, [msgspec.json.encode(incident_ids).decode()])
    for incident_id, note_id, created_time, author, text in rows:
        notes[incident_id].append(
            {"id": note_id, "time": format_seconds(created_time), "author": author, "text": text}
        )
    return notes
