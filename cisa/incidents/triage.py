"""An analyst's actions on incidents. Each is stored in one transaction with its entry in the audit trail."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Lock

from cisa.bus.messages import Message
from cisa.errors import NotFoundError
from cisa.incidents import notes, search
from cisa.incidents.audit import record_action
from cisa.incidents.database import Database
from cisa.incidents.incident import Incident, Resolution
from cisa.incidents.resolutions import IncidentResolved, read_resolutions, store_resolution
from cisa.incidents.verdicts import RenderedNote


class Triage:
    """Any thread may call the methods. They block on disk I/O, and raise `NotFoundError` for an unknown id.

    `actor` describes who acts, for the audit trail. An action that changes nothing is not recorded.
    """

    def __init__(self, database: Database, publish_message: Callable[[Message], object]) -> None:
        self._database = database
        self._publish_message = publish_message
        self._resolution_lock = Lock()  # resolutions are published in the order in which they are stored

    def acknowledge_incident(self, actor: str, incident_id: str, *, undo: bool = False) -> None:
        """Set the acknowledgement time unless it is already set. With `undo`, clear it."""
        incident = self._load_incident(incident_id)
        query = "UPDATE incidents SET acknowledged = ? WHERE id = ? AND (acknowledged IS NOT NULL) = ?"
        with self._database.open_connection() as connection:
            if not connection.execute(query, [None if undo else time.time(), incident_id, undo]).rowcount:
                return
            subject = incident.finding.subject
            record_action(
                connection, actor, "unacknowledge" if undo else "acknowledge", subject, "", incident_id
            )
        if undo:
            self._database.acknowledged_ids.discard(incident_id)
        else:
            self._database.acknowledged_ids.add(incident_id)

    def resolve_incident(self, actor: str, incident_id: str, resolution: Resolution | None) -> None:
        """Store and publish `resolution`, and acknowledge the incident. None removes the resolution."""
        incident = self._load_incident(incident_id)
        if resolution:
            self.acknowledge_incident(actor, incident_id)
        with self._resolution_lock:
            with self._database.open_connection() as connection:
                previous = read_resolutions(connection, [incident_id]).get(incident_id)
                if resolution == previous:
                    return
                message = IncidentResolved(incident, resolution, previous)
                store_resolution(connection, message)
                _record_resolution(connection, actor, message)
            self._publish_message(message)

    def add_note(self, actor: str, incident_id: str, text: str) -> RenderedNote:
        subject = self._load_incident(incident_id).finding.subject
        with self._database.open_connection() as connection:
            note = notes.insert_note(connection, incident_id, actor, text.strip())
            record_action(connection, actor, "add_note", subject, note["text"], incident_id)
        return note

    def remove_note(self, actor: str, incident_id: str, note_id: int) -> None:
        subject = self._load_incident(incident_id).finding.subject
        with self._database.open_connection() as connection:
            text = notes.delete_note(connection, incident_id, note_id)
            if text is None:
                raise NotFoundError(f"incident {incident_id} has no note {note_id}")
            record_action(connection, actor, "remove_note", subject, text, incident_id)

    def _load_incident(self, incident_id: str) -> Incident:
        """Return the current state of an incident, after storing it if it has buffered changes."""
        if any(incident.id == incident_id for incident in self._database.get_unsaved_incidents()):
            with suppress(OSError):  # the action's own write reports the failure
                self._database.flush()
        incident = search.load_incident(self._database, incident_id)
        if incident is None:
            raise NotFoundError(f"no such incident: {incident_id[:100]!r}")
        return incident


def _record_resolution(connection: sqlite3.Connection, actor: str, message: IncidentResolved) -> None:
    incident = message.incident
    detail = message.resolution or message.previous or ""
    subject = incident.finding.subject
    record_action(
        connection, actor, "resolve" if message.resolution else "unresolve", subject, detail, incident.id
    )
