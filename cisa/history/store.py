"""The history's directory: sealed segments, and the open one with its journal.

One thread writes, and any thread reads. Sealing journal N first writes journal N + 1, then the segments
numbered N, and then deletes journal N. So after a crash, the lowest journal is the valid one.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Lock

import numpy as np

from cisa.config import History
from cisa.history import journal
from cisa.history.floods import compute_flood_mask, get_host_keys
from cisa.history.journal import Journal
from cisa.history.open_segment import END_EVENTS, SAVED_ROWS, OpenSegment
from cisa.history.segments import (
    VERSION,
    Segment,
    list_segments,
    read_segment,
    select_expired,
    validate_version,
    write_segment,
)
from cisa.records import CLOSED, RECORD, SECOND, Array, Records, create_empty_records, take_rows

log = logging.getLogger(__name__)

MAX_SEGMENT_ROWS = 1 << 19
MAX_SEGMENT_SECONDS = 6 * 3600
MIN_SEGMENT_COUNT = 8  # over the retention period; also the ratio of the size limit to a full open segment
MAX_JOURNAL_RATIO = 3  # to a full open segment; a row is appended again at each update
RETRY_SECONDS = 10  # between attempts to rewrite the journal after a failure
UPDATE_WINDOW = 130 * SECOND  # a connection's end event follows its start within two minutes
CARRY_FRACTION = 0.25  # of the capacity, each for unfinished rows and for the rest of a flooded segment
MIN_FLOOD_FRACTION = 0.125  # of the capacity; a smaller flood gets no segment of its own
CACHE_BLOCK_ROWS = 1 << 12  # a block stays in the CPU cache while several of its fields are read


def list_journals(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.journal") if path.stem.isdecimal())


def _select_rows(rows: Records, indices: Array) -> Records:
    """Return the `rows` at the ascending `indices`, which are not empty. A contiguous range is not copied."""
    span = rows[indices[0] : indices[-1] + 1]
    return span if len(span) == len(indices) else take_rows(rows, indices)


def _extract_columns(rows: Records) -> Array:
    """Return the times, outcomes, source keys and target keys of `rows`, as the rows of a matrix."""
    columns = np.empty((4, len(rows)), np.int64)
    for start in range(0, len(rows), CACHE_BLOCK_ROWS):
        block = rows[start : start + CACHE_BLOCK_ROWS]
        times, outcomes, src_keys, dst_keys = columns[:, start : start + CACHE_BLOCK_ROWS]
        times[:] = block["time"]
        outcomes[:] = block["outcome"]
        src_keys[:] = get_host_keys(block["src_hi"], block["src_lo"])
        dst_keys[:] = get_host_keys(block["dst_hi"], block["dst_lo"])
    return columns


class HistoryStore:
    def __init__(self, directory: Path, settings: History) -> None:
        """List the segments in `directory`. The writing thread must then call `restore_journal`."""
        validate_version(directory)
        self.directory = directory
        self.max_bytes = settings.max_mb << 20
        self.segments = list_segments(directory)  # replaced, never mutated
        self.failure_count = 0
        self.lost_count = 0  # connections whose segment could not be written
        self.last_error = ""
        self._retention_seconds = settings.retention_days * 86400
        self._capacity = min(MAX_SEGMENT_ROWS, self.max_bytes // (MIN_SEGMENT_COUNT * RECORD.itemsize))
        self._open_segment = OpenSegment(self._capacity)
        self._journal: Journal | None = None
        self._sequence_number = 1 + max((segment.sequence_number for segment in self.segments), default=0)
        self._start_time = 0.0
        self._last_retry_time = -math.inf
        self._lock = Lock()

    @property
    def row_count(self) -> int:
        sealed_count = sum(segment.row_count for segment in self.segments if not segment.is_corrupt)
        return sealed_count + len(self._open_segment.rows)

    @property
    def byte_count(self) -> int:
        return sum(segment.byte_count for segment in self.segments) + self._journal_bytes

    @property
    def _journal_bytes(self) -> int:
        current_journal = self._journal
        return current_journal.byte_count if current_journal else 0

    def take_snapshot[T](self, read_open_rows: Callable[[Records], T]) -> tuple[list[Segment], T]:
        """Return the readable segments and the result of `read_open_rows`, which must copy what it keeps."""
        with self._lock:
            segments = [segment for segment in self.segments if not segment.is_corrupt]
            return segments, read_open_rows(self._open_segment.rows)

    def quarantine_segment(self, segment: Segment, error: BaseException) -> None:
        """Exclude `segment` from queries. Its file, if it still exists, expires like any other."""
        with self._lock:
            if segment not in self.segments:
                return
            log.warning("%s: cannot be read, and is skipped from now on: %s", segment.path, error)
            self.failure_count += 1
            renamed = None
            with suppress(OSError):
                renamed = read_segment(segment.path.rename(f"{segment.path}.damaged"))
            replaced = (renamed if entry == segment else entry for entry in self.segments)
            self.segments = [entry for entry in replaced if entry]

    def restore_journal(self, now: float) -> None:
        """Load the rows that an earlier process had not sealed."""
        self._start_time = now
        try:
            self.directory.mkdir(exist_ok=True)
            for path in self.directory.glob(".*.partial"):
                path.unlink()
            paths = list_journals(self.directory)
            if len(paths) > 1 and int(paths[0].stem) < self._sequence_number:
                paths.pop(0).unlink()  # it was sealed
            for path in paths[1:]:
                path.unlink()
            if paths:
                self._load_journal(paths[0], now)
        except OSError as error:
            self._record_failure(error)
        self._open_segment.pop_changed_indices()

    def add_events(self, events: Records, event_type: int, now: float) -> None:
        """Merge `events` into the open segment, and seal it whenever it is full."""
        while len(events):
            if not len(self._open_segment.rows):
                self._start_time = now
            if event_type != END_EVENTS and not self._open_segment.free_capacity:
                self.seal_segment(now)
            event_count = len(events) if event_type == END_EVENTS else self._open_segment.free_capacity
            with self._lock:
                self._open_segment.merge_events(events[:event_count], event_type)
            events = events[event_count:]

    def save_changes(self, now: float) -> None:
        """Append the changed rows to the journal, and enforce the limits on size and age."""
        rows = self._open_segment.rows
        changed_indices = self._open_segment.pop_changed_indices()
        try:
            if len(changed_indices) and self._journal:
                self._journal.append_rows(_select_rows(rows, changed_indices))
        except OSError as error:
            self._record_failure(error)
            self._journal = None
        max_age = min(MAX_SEGMENT_SECONDS, self._retention_seconds / MIN_SEGMENT_COUNT)
        is_retry_due = not self._journal and abs(now - self._last_retry_time) >= RETRY_SECONDS
        if len(rows) and abs(now - self._start_time) > max_age:
            self.seal_segment(now, is_due=True)
        elif is_retry_due or self._journal_bytes > MAX_JOURNAL_RATIO * self._capacity * RECORD.itemsize:
            self._last_retry_time = now
            self._start_journal(rows)
        self._delete_expired(now)

    def seal_segment(self, now: float, *, is_due: bool = False) -> None:
        """Write the open segment as Parquet, except for the rows that may still be updated.

        Unless it `is_due` by age, the few rows beside a flood also stay, so that they make no tiny file.
        """
        rows = self._open_segment.rows
        times, outcomes, src_keys, dst_keys = _extract_columns(rows)
        is_flood = compute_flood_mask(outcomes, times, src_keys, dst_keys)
        if np.count_nonzero(is_flood) < MIN_FLOOD_FRACTION * self._capacity:
            is_flood[:] = False
        is_carried = self._select_unfinished(rows, times, now if is_due else None)
        if not is_due and np.count_nonzero(~is_flood) < CARRY_FRACTION * self._capacity:
            is_carried |= ~is_flood
        else:
            self._start_time = now
        carried_rows = take_rows(rows, np.flatnonzero(is_carried))
        path_prefix = self.directory / f"{self._sequence_number:010}_{int(now)}"
        old_journal_path = self._get_journal_path()
        self._sequence_number += 1
        self._start_journal(carried_rows)
        new_segments = []
        # The flood is last: a crash between the two files loses the second.
        for flood_flag in (False, True):
            indices = np.flatnonzero(~is_carried & (is_flood == flood_flag))
            try:
                if len(indices):
                    new_segments.append(
                        write_segment(path_prefix, rows, indices, src_keys, dst_keys, is_flood=flood_flag)
                    )
            except OSError as error:
                self._record_failure(error)
                self.lost_count += len(indices)
        with self._lock:
            self.segments = [*self.segments, *new_segments]
            self._open_segment.replace_rows(carried_rows)
        self._delete_file(old_journal_path)
        self._delete_expired(now)

    def _select_unfinished(self, rows: Records, times: Array, now: float | None) -> Array:
        """Return a mask of the newest rows that are not closed, by the time `now` or else by the last row."""
        clock = times[-1] if now is None else int(now * SECOND)
        is_unfinished = (rows["marks"] & CLOSED == 0) & (abs(times - clock) < UPDATE_WINDOW)
        is_unfinished[np.flatnonzero(is_unfinished)[: -int(CARRY_FRACTION * self._capacity)]] = False
        return np.asarray(is_unfinished)

    def _load_journal(self, path: Path, now: float) -> None:
        # With a lower `max_mb` than before, loading seals segments, which must not overwrite `path`.
        self._sequence_number = max(self._sequence_number, int(path.stem) + 1)
        try:
            start_time = journal.read_start_time(path)
            for rows in journal.iter_saved_rows(path):
                self.add_events(rows, SAVED_ROWS, now)
            self._start_time = start_time
            if now - path.stat().st_mtime > self._retention_seconds:
                with self._lock:
                    self._open_segment.replace_rows(create_empty_records())
        except ValueError as error:
            self._record_failure(ValueError(f"{path.name}: {error}"))
        self._start_journal(self._open_segment.rows)
        if self._journal:
            path.unlink()

    def _get_journal_path(self) -> Path:
        return self.directory / f"{self._sequence_number:010}.journal"

    def _start_journal(self, rows: Records) -> None:
        try:
            self.directory.mkdir(exist_ok=True)
            (self.directory / "version").write_text(f"{VERSION}\n")
            self._journal = Journal(self._get_journal_path(), self._start_time, rows)
            self.last_error = ""
        except OSError as error:
            self._record_failure(error)
            self._journal = None

    def _delete_expired(self, now: float) -> None:
        with self._lock:
            max_bytes = self.max_bytes - self._journal_bytes
            expired = select_expired(self.segments, max_bytes, now - self._retention_seconds)
            self.segments = [segment for segment in self.segments if segment not in expired]
        for segment in expired:
            self._delete_file(segment.path)

    def _delete_file(self, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            self._record_failure(error)

    def _record_failure(self, error: Exception) -> None:
        self.failure_count += 1
        reason = getattr(error, "strerror", None) or str(error)
        if reason != self.last_error:
            log.warning("%s: %s", self.directory, reason)
        self.last_error = reason
