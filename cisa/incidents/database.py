"""SQLite storage of incidents and alerts. Both are written in one transaction, and sinks read from it."""

import ipaddress
import logging
import sqlite3
import sys
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from threading import Condition, Event, Lock
from typing import Literal, NamedTuple

import msgspec

from cisa.addresses import Network, pack_address
from cisa.bus.coverage import HOSTS, SERVICES
from cisa.config import Incidents, SinkEvent
from cisa.errors import CisaError
from cisa.incidents import schema
from cisa.incidents.blocks import ActiveBlocks
from cisa.incidents.geoip import GeoInfo
from cisa.incidents.incident import SEVERITIES, Change, Incident, raises_alert
from cisa.incidents.search_keys import build_search_keys
from cisa.incidents.verdicts import RenderedBlock

log = logging.getLogger(__name__)

type Table = Literal["incidents", "alerts", "pruned_open", "resolutions"]

MAX_BUFFERED = 2000  # above this, `record_change` waits for a healthy disk
MAX_UNSAVED_CHANGES = 20_000  # above this, the oldest changes are dropped while writes fail
MAX_RESTORED_CLOSED = 50_000
MAX_QUARANTINED = 1000
FLUSH_INTERVAL_SECONDS = 1.0
MIN_COMMIT_INTERVAL_SECONDS = 0.1  # lets a burst of alerts share one commit
RETRY_DELAY_SECONDS = 1.0
PRUNE_INTERVAL_SECONDS = 60
_SECONDS_PER_DAY = 86400

_UPDATED_COLUMNS = f"subject, updated, suppressed, withdrawn, {schema.SEARCH_COLUMNS}, body".split(", ")
_UPSERT_INCIDENT = f"""
INSERT INTO incidents (id, {", ".join(_UPDATED_COLUMNS)}) VALUES (?{", ?" * len(_UPDATED_COLUMNS)})
ON CONFLICT (id) DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in _UPDATED_COLUMNS)}
"""
# One statement in rowid order, because FTS5 writes an index segment whenever a rowid decreases.
_UPDATE_KEYS = """
INSERT OR REPLACE INTO incident_keys (rowid, keys)
SELECT incidents.rowid, entry.value FROM json_each(?) entry CROSS JOIN incidents ON incidents.id = entry.key
WHERE entry.value IS NOT (SELECT keys FROM incident_keys stored WHERE stored.rowid = incidents.rowid)
ORDER BY incidents.rowid
"""
_INSERT_ALERT = """
INSERT OR REPLACE INTO alerts (number, incident, raised, body, event, blocks) VALUES (?, ?, ?, ?, ?, ?)
"""
_UNMIGRATED_ALERTS = "(SELECT *, 'alert' AS event, '[]' AS blocks FROM alerts)"
_SELECT_ALERTS = """
SELECT number, raised, body, event, blocks FROM {} WHERE number > ? AND number <= ? ORDER BY number LIMIT ?
"""
_SELECT_ALERTED_STATES = """
SELECT number, body FROM {} WHERE incident = ? AND number < ? AND event = 'alert' ORDER BY number LIMIT ?
"""
_UPSERT_CURSOR = """
INSERT INTO sinks VALUES (?, ?)
ON CONFLICT (name) DO UPDATE SET delivered = max(delivered, excluded.delivered)
"""
_SELECT_RESTORED = """
SELECT rowid, body FROM incidents INDEXED BY incidents_by_update
WHERE is_open
    OR updated >= coalesce((SELECT updated FROM incidents ORDER BY updated DESC LIMIT 1 OFFSET ?), 0)
ORDER BY updated
"""
# A sink's cursor is ahead of the table if it received alerts that a full disk kept from being stored.
_SELECT_LAST_ALERT_NUMBER = """
SELECT max(
    (SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'alerts'),
    (SELECT coalesce(max(delivered), 0) FROM sinks)
)
"""
# First the incidents that have ended and need no attention, then the others from low to high severity.
_SELECT_EXCESS_ROWS = """
SELECT json_group_array(row) FROM (
    SELECT rowid AS row FROM incidents INDEXED BY incidents_listed
    ORDER BY is_open OR (acknowledged IS NULL AND NOT suppressed AND NOT withdrawn),
        iif(suppressed, -1, severity), is_open, acknowledged IS NULL, last_seen, rowid
    LIMIT ?
)
"""
_COPY_OPEN_ROWS = """
INSERT OR REPLACE INTO pruned_open SELECT id, json_remove(body, '$.finding.features') FROM incidents
WHERE rowid IN (SELECT value FROM json_each(?)) AND is_open AND json_valid(body)
"""
_DELETE_EXPIRED_ALERTS = """
DELETE FROM alerts
WHERE number < coalesce((SELECT number FROM alerts WHERE raised >= ? ORDER BY number LIMIT 1), 1e18)
"""
_DELETE_EXCESS_ALERTS = "DELETE FROM alerts WHERE number <= (SELECT max(number) FROM alerts) - ?"
_DELETE_EXCESS_QUARANTINED = "DELETE FROM quarantine WHERE rowid <= (SELECT max(rowid) FROM quarantine) - ?"


class Alert(NamedTuple):
    """One message for the sinks: an alert proper, the closing of an incident, or a block."""

    sequence_number: int
    raised_time: float  # seconds since the epoch
    incident: Incident
    event: SinkEvent = "alert"
    blocks: Sequence[RenderedBlock] = ()  # the new ones for `blocked`; otherwise those in force at delivery

    @property
    def enforced_blocks(self) -> list[RenderedBlock]:
        return [block for block in self.blocks if not block["dry_run"]]

    @property
    def needs_acknowledgement(self) -> bool:
        return self.event == "alert" and self.incident.withdrawn is None


def _get_alerts_table(connection: sqlite3.Connection) -> str:
    return "alerts" if schema.is_migrated(connection) else _UNMIGRATED_ALERTS


def _decode_blocks(text: str) -> list[RenderedBlock]:
    """Decode the column `blocks`. A corrupt value does not keep its alert from being delivered."""
    try:
        return msgspec.json.decode(text, type=list[RenderedBlock])
    except msgspec.DecodeError, TypeError:
        return []


def decode_incident(body: str) -> Incident:
    """Decode a stored incident. Raise `ValueError` if the tracker or a sink could not process it."""
    try:
        incident = msgspec.json.decode(body, type=Incident)
        for subject in (incident.finding.subject, *incident.finding.members):
            if "/" in subject:
                ipaddress.ip_network(subject, strict=False)
            else:
                pack_address(subject)
        if not (HOSTS.is_valid(incident.finding.hosts) and SERVICES.is_valid(incident.finding.services)):
            raise ValueError("`hosts` or `services` is not a set of packed ranges")
    except (msgspec.DecodeError, OSError, TypeError) as error:
        raise ValueError(error) from None
    return incident


def _encode_incident(incident: Incident) -> str:
    return msgspec.json.encode(incident).decode()


def get_address_range(network: Network) -> tuple[bytes, bytes]:
    """Return the first and last address of `network`, as keys that sort IPv4 before IPv6."""
    version = bytes([network.version])
    return version + network.network_address.packed, version + network.broadcast_address.packed


def _build_search_text(incident: Incident) -> str:
    """Build the value of the `words` column, which text searches match."""
    finding = incident.finding
    geo_info = incident.origin or GeoInfo()
    terms = (
        incident.id,
        finding.subject,
        finding.label,
        *finding.modifiers,
        finding.reason,
        geo_info.country,
        f"AS{geo_info.asn}" if geo_info.asn else None,
        geo_info.owner,
        geo_info.modifier,
        f"{finding.dest_port}/{finding.proto}" if finding.dest_port else finding.proto,
        incident.suppressed,
        incident.withdrawn,
        incident.progression,
    )
    return " ".join(str(term) for term in terms if term).casefold()


def _build_row(incident: Incident, update_time: float) -> tuple[object, ...]:
    """Build the parameters of `_UPSERT_INCIDENT`."""
    finding = incident.finding
    low, high = get_address_range(ipaddress.ip_network(finding.subject, strict=False))
    return (
        incident.id,
        finding.subject,
        update_time,
        bool(incident.suppressed),
        incident.withdrawn is not None,
        SEVERITIES.index(incident.severity),
        incident.is_open,
        finding.last_seen,
        finding.first_seen,
        finding.label,
        finding.features.get("attempts", 0),
        finding.kind == "group",
        low,
        high,
        _build_search_text(incident),
        _encode_incident(incident),
    )


def _store_incidents(connection: sqlite3.Connection, incidents: Sequence[Incident], now: float) -> None:
    connection.executemany(_UPSERT_INCIDENT, (_build_row(incident, now) for incident in incidents))
    keys_by_id = {incident.id: build_search_keys(incident.finding) for incident in incidents}
    connection.execute(_UPDATE_KEYS, [msgspec.json.encode(keys_by_id).decode()])


def _read_acknowledged_ids(connection: sqlite3.Connection) -> set[str]:
    query = "SELECT id FROM incidents INDEXED BY incidents_listed WHERE acknowledged IS NOT NULL"
    return {incident_id for (incident_id,) in connection.execute(query)}


def create_memory_copy(incidents: Sequence[Incident]) -> sqlite3.Connection:
    """Create an in-memory database with the same schema that contains `incidents`."""
    connection = schema.create_empty_database()
    _store_incidents(connection, incidents, 0)
    return connection


class Database:
    """A write-behind store. The thread that calls `run` writes the buffer that `record_change` fills.

    While writes fail, changes stay buffered and sinks read their alerts from the buffer.
    """

    def __init__(self, path: Path, limits: Incidents, sink_events: Collection[SinkEvent] = ()) -> None:
        """Open `path`. Events other than alerts are stored only if a sink or the EVE file takes them."""
        self.limits = limits
        self.blocks = ActiveBlocks()  # not stored here; readers add them to incidents and alerts
        self._sink_events = sink_events
        self.failure_count = 0
        self.is_failing = False
        self.lost_count = 0  # changes dropped because a buffer exceeded MAX_UNSAVED_CHANGES
        self.quarantined_count = 0
        self.alert_condition = Condition()  # notified when alerts become readable
        self._path = path
        self._unsaved_incidents: dict[str, Incident] = {}
        self._unsaved_alerts: deque[Alert] = deque()  # with consecutive numbers
        self._unsaved_cursors: dict[str, int] = {}  # by sink name
        self._buffer_lock = Lock()
        self._writer_lock = Lock()
        self._flush_requested = Event()
        self._last_prune_time = 0.0
        # Stays open, so that SQLite does not checkpoint and delete the write-ahead log after every use.
        self._writer: sqlite3.Connection | None = None
        try:
            self._writer = schema.open_writer(path)
        except sqlite3.Error as error:
            if not schema.is_disk_error(error):
                raise CisaError(f"{path}: cannot be opened for writing: {error}") from None
            self.is_failing = True  # each flush tries again
        with self.open_connection() as connection:
            self._stored_alert_number: int = connection.execute(_SELECT_LAST_ALERT_NUMBER).fetchone()[0]
            self.acknowledged_ids = _read_acknowledged_ids(connection)  # lets the tracker avoid disk I/O
        self._raised_alert_number = self._stored_alert_number

    @property
    def last_alert_number(self) -> int:
        """The number of the last alert that sinks may read."""
        return self._raised_alert_number if self.is_failing else self._stored_alert_number

    @contextmanager
    def open_connection(self) -> Iterator[sqlite3.Connection]:
        """Open a connection for the calling thread, and commit on exit."""
        connection = schema.connect_database(self._path) if self._writer else self._open_fallback_reader()
        with closing(connection), connection:
            yield connection

    def decode_row(self, table: Table, row_id: int, body: str) -> Incident | None:
        """Decode the `body` of a row. If it is corrupt, move it to the table `quarantine` and return None."""
        try:
            return decode_incident(body)
        except ValueError as error:
            self._quarantine_row(table, row_id, str(error))
            return None

    def iter_recent_incidents(self) -> Iterator[Incident]:
        """Yield the open incidents and the `MAX_RESTORED_CLOSED` most recently updated, oldest first."""
        with self.open_connection() as connection:
            if schema.is_migrated(connection):
                for row_id, body in connection.execute("SELECT rowid, body FROM pruned_open"):
                    if incident := self.decode_row("pruned_open", row_id, body):
                        yield incident
            for row_id, body in connection.execute(_SELECT_RESTORED, [MAX_RESTORED_CLOSED]):
                if incident := self.decode_row("incidents", row_id, body):
                    yield incident

    def read_last_change_time(self) -> float:
        """Return the wall time at which an incident was last stored, or 0 if there is none."""
        with self.open_connection() as connection:
            [last_change_time] = connection.execute("SELECT max(updated) FROM incidents").fetchone()
        return last_change_time if isinstance(last_change_time, float) else 0.0

    def is_acknowledged(self, incident_id: str) -> bool:
        return incident_id in self.acknowledged_ids

    def get_unsaved_incidents(self) -> list[Incident]:
        with self._buffer_lock:
            return list(self._unsaved_incidents.values())

    def read_alerts(self, cursor: int, limit: int) -> tuple[int, list[Alert]]:
        """Return how many alerts after `cursor` no longer exist, and the consecutive alerts that follow.

        An alert ceases to exist if it is pruned, quarantined, or dropped from the buffer.
        """
        with self._buffer_lock:
            last_number = self.last_alert_number
            stored_number = self._stored_alert_number
            pending = (
                alert for alert in self._unsaved_alerts if cursor < alert.sequence_number <= last_number
            )
            candidates = list(islice(pending, limit))
        if cursor < stored_number:
            with self.open_connection() as connection:
                query = _SELECT_ALERTS.format(_get_alerts_table(connection))
                rows = connection.execute(query, [cursor, stored_number, limit]).fetchall()
            last_number = rows[-1][0] if rows else stored_number
            candidates = [
                Alert(number, raised_time, incident, event, _decode_blocks(blocks))
                for number, raised_time, body, event, blocks in rows
                if (incident := self.decode_row("alerts", number, body))
            ]
        if not candidates:
            return max(0, last_number - cursor), []
        first_number = candidates[0].sequence_number
        alerts = [
            alert for number, alert in enumerate(candidates, first_number) if alert.sequence_number == number
        ]
        return first_number - 1 - cursor, alerts

    def read_alerted_states(self, incident_id: str, limit: int, before: int = sys.maxsize) -> list[Incident]:
        """Return an incident as it was in each of its first `limit` alerts numbered below `before`."""
        with self.open_connection() as connection:
            query = _SELECT_ALERTED_STATES.format(_get_alerts_table(connection))
            rows = connection.execute(query, [incident_id, before, limit]).fetchall()
        return [incident for row in rows if (incident := self.decode_row("alerts", *row))]

    def load_cursor(self, sink_name: str) -> int:
        """Return the number of the last alert that the sink received. A new sink starts with the next."""
        with self.open_connection() as connection:
            row = connection.execute("SELECT delivered FROM sinks WHERE name = ?", [sink_name]).fetchone()
        if row:
            return int(row[0])
        cursor = self.last_alert_number
        self.save_cursor(sink_name, cursor)
        return cursor

    def save_cursor(self, sink_name: str, cursor: int) -> None:
        """Store `cursor` now or, if that fails, with the next flush."""
        if not self.is_failing:
            with suppress(sqlite3.Error), self.open_connection() as connection:
                connection.execute("PRAGMA synchronous = NORMAL")  # a power failure only duplicates alerts
                connection.execute(_UPSERT_CURSOR, [sink_name, cursor])
                connection.commit()
                return
        with self._buffer_lock:
            self._unsaved_cursors[sink_name] = cursor

    def record_change(self, incident: Incident, change: Change) -> None:
        """Buffer `incident` and its alert, if any.

        If the writer thread falls behind, the caller flushes. That slows the inputs and loses nothing.
        """
        with self._buffer_lock:
            self._unsaved_incidents[incident.id] = incident
            if raises_alert(incident, change):
                if incident.withdrawn is None:
                    self.acknowledged_ids.discard(incident.id)
                self._append_alert(incident, "alert")
            elif change == "closed" and incident.has_alerted:
                self._append_alert(incident, "closed")
            if len(self._unsaved_incidents) > MAX_UNSAVED_CHANGES:
                oldest_id = next(iter(self._unsaved_incidents))
                del self._unsaved_incidents[oldest_id]
                self.lost_count += 1
            is_backlogged = max(len(self._unsaved_incidents), len(self._unsaved_alerts)) > MAX_BUFFERED
        if is_backlogged and not self.is_failing:
            with suppress(OSError):  # `run` logs the failure and retries
                self.flush()

    def record_blocks(self, incident: Incident, blocks: Sequence[RenderedBlock]) -> None:
        """Buffer the event that `blocks` came into force because of `incident`."""
        with self._buffer_lock:
            self._append_alert(incident, "blocked", blocks)

    def _append_alert(
        self, incident: Incident, event: SinkEvent, blocks: Sequence[RenderedBlock] = ()
    ) -> None:
        if event not in ("alert", *self._sink_events, *self.limits.eve_events):
            return
        self._raised_alert_number += 1
        self._unsaved_alerts.append(Alert(self._raised_alert_number, time.time(), incident, event, blocks))
        self._flush_requested.set()  # other changes wait for FLUSH_INTERVAL_SECONDS
        if len(self._unsaved_alerts) > MAX_UNSAVED_CHANGES:
            self._unsaved_alerts.popleft()
            self.lost_count += 1

    def run(self, stop_event: Event) -> None:
        """Flush periodically and after each alert, until `stop_event` is set."""
        while not stop_event.is_set():
            self._flush_requested.wait(FLUSH_INTERVAL_SECONDS)
            self._flush_requested.clear()
            try:
                self.flush()
                stop_event.wait(MIN_COMMIT_INTERVAL_SECONDS)
            except OSError as error:
                if self.failure_count.bit_count() == 1:  # log only at powers of two
                    log.warning("%s; detection continues, and the write will be retried", error)
                stop_event.wait(RETRY_DELAY_SECONDS)

    def flush(self) -> None:
        """Commit the buffered changes. On failure, keep them buffered and raise `OSError`."""
        with self._writer_lock:
            with self._buffer_lock:
                incidents = list(self._unsaved_incidents.values())
                alerts = list(self._unsaved_alerts)
                cursors = self._unsaved_cursors.copy()
            try:
                self._writer = self._writer or schema.open_writer(self._path)
                with self._writer as connection:
                    self._write_changes(connection, incidents, alerts)
                    if cursors:
                        connection.executemany(_UPSERT_CURSOR, cursors.items())
            except sqlite3.Error as error:
                self.failure_count += 1
                self.is_failing = True
                raise OSError(f"cannot write {self._path}: {error}") from None
            else:
                self._remove_saved_changes(incidents, alerts, cursors)
            finally:
                if alerts:
                    with self.alert_condition:
                        self.alert_condition.notify_all()

    def close(self) -> None:
        with suppress(OSError):
            if self._unsaved_cursors:
                self.flush()
        with self._writer_lock:
            if self._writer:
                self._writer.close()

    def _open_fallback_reader(self) -> sqlite3.Connection:
        """Open the file read-only, or an empty database if a full disk has prevented its creation."""
        if self._path.exists() and self._path.stat().st_size:
            connection = schema.open_reader(self._path)
            if schema.get_version(connection):
                return connection
            connection.close()
        return schema.create_empty_database()

    def _quarantine_row(self, table: Table, row_id: int, error: str) -> None:
        log.warning("%s: quarantining corrupt row %d of the table %s: %s", self._path, row_id, table, error)
        copy_row = f"INSERT INTO quarantine SELECT ?, ?, ?, CAST(body AS BLOB) FROM {table} WHERE rowid = ?"
        try:
            with self.open_connection() as connection:
                row_count = connection.execute(copy_row, [table, time.time(), error, row_id]).rowcount
                connection.execute(f"DELETE FROM {table} WHERE rowid = ?", [row_id])
                connection.execute(_DELETE_EXCESS_QUARANTINED, [MAX_QUARANTINED])
        except sqlite3.Error:
            self.failure_count += 1  # the row is skipped, and its next reader tries again
        else:
            self.quarantined_count += row_count

    def _remove_saved_changes(
        self, incidents: list[Incident], alerts: list[Alert], cursors: dict[str, int]
    ) -> None:
        """Remove committed changes from the buffers. What changed during the write stays buffered."""
        with self._buffer_lock:
            self.is_failing = False
            if alerts:
                self._stored_alert_number = alerts[-1].sequence_number
            while (
                self._unsaved_alerts and self._unsaved_alerts[0].sequence_number <= self._stored_alert_number
            ):
                self._unsaved_alerts.popleft()
            for incident in incidents:
                if self._unsaved_incidents.get(incident.id) is incident:
                    del self._unsaved_incidents[incident.id]
            self._unsaved_cursors = dict(self._unsaved_cursors.items() - cursors.items())

    def _write_changes(
        self, connection: sqlite3.Connection, incidents: list[Incident], alerts: list[Alert]
    ) -> None:
        now = time.time()
        if incidents or alerts:
            _store_incidents(connection, incidents, now)
            rows = (
                (
                    number,
                    incident.id,
                    raised_time,
                    _encode_incident(incident),
                    event,
                    msgspec.json.encode(blocks).decode(),
                )
                for number, raised_time, incident, event, blocks in alerts
            )
            connection.executemany(_INSERT_ALERT, rows)
            # An escalated incident must be acknowledged again.
            incident_ids = ((alert.incident.id,) for alert in alerts if alert.needs_acknowledgement)
            connection.executemany("UPDATE incidents SET acknowledged = NULL WHERE id = ?", incident_ids)
        if now - self._last_prune_time >= PRUNE_INTERVAL_SECONDS:
            self._last_prune_time = now
            self._prune_rows(connection, now - self.limits.retention_days * _SECONDS_PER_DAY)

    def _delete_incidents(self, connection: sqlite3.Connection, condition: str, parameter: object) -> None:
        rows = connection.execute(f"DELETE FROM incidents WHERE {condition} RETURNING id", [parameter])
        self.acknowledged_ids.difference_update([incident_id for (incident_id,) in rows])

    def _prune_rows(self, connection: sqlite3.Connection, cutoff_time: float) -> None:
        """Delete rows older than `cutoff_time`. Retain `max_stored` incidents and twice as many alerts."""
        max_stored = self.limits.max_stored
        self._delete_incidents(connection, "updated < ?", cutoff_time)
        excess_count = connection.execute("SELECT count(*) FROM incidents").fetchone()[0] - max_stored
        if excess_count > 0:
            [encoded_row_ids] = connection.execute(_SELECT_EXCESS_ROWS, [excess_count]).fetchone()
            connection.execute(_COPY_OPEN_ROWS, [encoded_row_ids])
            self._delete_incidents(connection, "rowid IN (SELECT value FROM json_each(?))", encoded_row_ids)
        connection.execute(_DELETE_EXPIRED_ALERTS, [cutoff_time])
        # Alerts that this transaction adds have not been offered to any sink yet.
        unread_count = self._raised_alert_number - self._stored_alert_number
        connection.execute(_DELETE_EXCESS_ALERTS, [2 * max_stored + unread_count])
