"""The audit trail: who did what to which incident, silence or block, and when."""

import sqlite3
import time
from typing import Literal

from msgspec import Struct

from cisa.errors import CisaError
from cisa.incidents.database import Database
from cisa.incidents.verdicts import format_seconds

type Action = Literal[
    "acknowledge",
    "unacknowledge",
    "resolve",
    "unresolve",
    "add_note",
    "remove_note",
    "add_silence",
    "remove_silence",
    "expire_silence",
    "add_block",
    "remove_block",
    "activate_model",
    "roll_back_model",
    "reset_feedback",
]

MAX_AUDIT_ENTRIES = 200_000
MAX_REASON_LENGTH = 500


class AuditEntry(Struct, frozen=True):
    number: int
    time: str
    actor: str
    action: Action
    incident: str | None  # its id
    subject: str  # the address of the incident or the block, or the scope of the silence
    detail: str


def validate_reason(text: str) -> str:
    """Return `text` as one printable line. Raise `CisaError` if that is empty or too long."""
    reason = "".join(filter(str.isprintable, " ".join(text.split())))
    if not 0 < len(reason) <= MAX_REASON_LENGTH:
        raise CisaError(f"reason: must have 1 to {MAX_REASON_LENGTH} characters, got {len(reason)}")
    return reason


def record_action(
    connection: sqlite3.Connection,
    actor: str,
    action: Action,
    subject: str,
    detail: str = "",
    incident_id: str | None = None,
) -> None:
    """Append an entry in the caller's transaction, and delete those beyond `MAX_AUDIT_ENTRIES`."""
    row = (time.time(), actor, action, incident_id, subject, detail)
    number = connection.execute("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0
    connection.execute("DELETE FROM audit WHERE number <= ?", [number - MAX_AUDIT_ENTRIES])


def list_audit_entries(
    database: Database, offset: int, limit: int, incident_id: str | None = None
) -> tuple[list[AuditEntry], int]:
    """Return a page of entries, newest first, and their total number. `incident_id` filters them."""
    source = "audit WHERE incident = ?" if incident_id else "audit"
    parameters = [incident_id] if incident_id else []
    with database.open_connection() as connection:
        query = f"SELECT * FROM {source} ORDER BY number DESC LIMIT ? OFFSET ?"
        rows = connection.execute(query, [*parameters, limit, offset]).fetchall()
        [total_count] = connection.execute(f"SELECT count(*) FROM {source}", parameters).fetchone()
    entries = [AuditEntry(number, format_seconds(seconds), *fields) for number, seconds, *fields in rows]
    return entries, total_count
