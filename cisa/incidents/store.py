"""The tracker's incidents by subject key: the most recently used in memory, the others in a scratch file."""

import logging
import sqlite3
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from itertools import chain, islice
from pathlib import Path
from threading import RLock
from typing import Any

import msgspec

from cisa.incidents.incident import Incident

log = logging.getLogger(__name__)

MAX_CACHED_SUBJECTS = 8000
MAX_SPILLED_INCIDENTS = 1_000_000
SPILL_BATCH_DIVISOR = 16  # one transaction spills this fraction of the cache

# The file is rebuilt from the incident database at each start, so it needs no durability.
_SCHEMA = """
PRAGMA journal_mode = MEMORY;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
BEGIN;
CREATE TABLE incidents (subject_key TEXT, is_open, severity, last_seen, body BLOB);
CREATE INDEX incidents_by_subject ON incidents (subject_key);
CREATE INDEX incidents_by_state ON incidents (is_open, last_seen);
COMMIT;
"""
_DELETE_LEAST_IMPORTANT = """
DELETE FROM incidents WHERE rowid IN (SELECT rowid FROM incidents ORDER BY is_open, severity, rowid LIMIT ?)
RETURNING body
"""


class IncidentStore:
    """A bounded map from subject keys to incidents. A subject is either cached or spilled, never both.

    One thread writes. Other threads may call `get_incidents`.
    """

    def __init__(self, path: Path | None, on_discard: Callable[[Incident], None]) -> None:
        """Spill to `path`, or to a temporary file if it is None.

        `on_discard` receives each incident that is dropped because the file or the disk is full.
        """
        self.failure_count = 0
        self._path = path
        self._on_discard = on_discard
        self._cache: OrderedDict[str, list[Incident]] = OrderedDict()  # least recently written first
        self._lock = RLock()
        self._connection: sqlite3.Connection | None = None  # opened by the first spill
        self._dictionary: zstd.ZstdDict | None = None
        self._spilled_count = 0

    def iter_cached(self) -> Iterator[Incident]:
        return chain.from_iterable(self._cache.values())

    def get_incidents(self, subject_key: str) -> list[Incident]:
        """Return a copy of the subject's incidents, in the order in which they were stored."""
        with self._lock:
            if subject_key in self._cache:
                return self._cache[subject_key].copy()
            query = "SELECT body FROM incidents WHERE subject_key = ? ORDER BY rowid"
            return [self._decode_incident(body) for body in self._read_column(query, [subject_key])]

    def set_incidents(self, subject_key: str, incidents: list[Incident]) -> None:
        with self._lock:
            if subject_key not in self._cache:
                self._delete_spilled(subject_key)
            self._cache[subject_key] = incidents
            self._cache.move_to_end(subject_key)
            if len(self._cache) > MAX_CACHED_SUBJECTS:
                self._spill_subjects()

    def find_spilled_open(self, start: int, end: int, limit: int) -> list[str]:
        """Return up to `limit` spilled subject keys with an open incident last seen in (`start`, `end`)."""
        query = (
            "SELECT subject_key FROM incidents WHERE is_open = 1 AND last_seen > ? AND last_seen < ? LIMIT ?"
        )
        with self._lock:
            return self._read_column(query, [start, end, limit])

    def _read_column(self, query: str, parameters: Sequence[object]) -> list[Any]:
        if self._connection is None:
            return []
        try:
            return [value for (value,) in self._connection.execute(query, parameters)]
        except sqlite3.Error as error:
            self._record_failure(error)
            return []

    def _delete_spilled(self, subject_key: str) -> None:
        if self._connection is None:
            return
        try:
            with self._connection as connection:
                cursor = connection.execute("DELETE FROM incidents WHERE subject_key = ?", [subject_key])
            self._spilled_count -= cursor.rowcount
        except sqlite3.Error as error:
            self._record_failure(error)

    def _spill_subjects(self) -> None:
        """Move the least recently written subjects to the file, or discard the least severe on failure."""
        count = 1 + MAX_CACHED_SUBJECTS // SPILL_BATCH_DIVISOR
        subject_keys = list(islice(self._cache, count))
        try:
            self._write_subjects(subject_keys)
        except (OSError, sqlite3.Error) as error:
            self._record_failure(error)
            for subject_key in sorted(self._cache, key=self._get_importance)[:count]:
                for incident in self._cache.pop(subject_key):
                    self._on_discard(incident)
        else:
            for subject_key in subject_keys:
                del self._cache[subject_key]

    def _get_importance(self, subject_key: str) -> tuple[bool, int]:
        return max((incident.is_open, incident.rank[0]) for incident in self._cache[subject_key])

    def _write_subjects(self, subject_keys: list[str]) -> None:
        rows = [
            (
                key,
                incident.is_open,
                incident.rank[0],
                incident.finding.last_seen,
                self._encode_incident(incident),
            )
            for key in subject_keys
            for incident in self._cache[key]
        ]
        discarded = []
        with self._connection or self._open_file() as connection:
            if self._spilled_count + len(rows) > MAX_SPILLED_INCIDENTS:
                # Choosing the rows sorts the table, so one call frees capacity for many spills.
                discard_count = len(rows) + MAX_SPILLED_INCIDENTS // 100
                discarded = connection.execute(_DELETE_LEAST_IMPORTANT, [discard_count]).fetchall()
            connection.executemany("INSERT INTO incidents VALUES (?, ?, ?, ?, ?)", rows)
        self._spilled_count += len(rows) - len(discarded)
        for (body,) in discarded:
            self._on_discard(self._decode_incident(body))

    def _open_file(self) -> sqlite3.Connection:
        if self._path:
            self._path.unlink(missing_ok=True)
        connection = sqlite3.connect(self._path or "", check_same_thread=False)
        try:
            connection.executescript(_SCHEMA)
        except sqlite3.Error:
            connection.close()
            raise
        finally:
            if self._path:
                self._path.unlink(
                    missing_ok=True
                )  # its space is freed when the process ends, even by a crash
        weakref.finalize(self, connection.close)
        self._connection = connection
        return connection

    def _encode_incident(self, incident: Incident) -> bytes:
        """Compress `incident` with the first incident as the dictionary, since most of the text repeats."""
        data = msgspec.json.encode(incident)
        if self._dictionary is None:
            self._dictionary = zstd.ZstdDict(data, is_raw=True)
        return zstd.compress(data, level=1, zstd_dict=self._dictionary.as_digested_dict)

    def _decode_incident(self, body: bytes) -> Incident:
        return msgspec.json.decode(zstd.decompress(body, self._dictionary), type=Incident)

    def _record_failure(self, error: Exception) -> None:
        self.failure_count += 1
        if self.failure_count.bit_count() == 1:  # log only at powers of two
            log.warning(
                "cannot use the incident overflow file, so the least severe incidents close: %s", error
            )
