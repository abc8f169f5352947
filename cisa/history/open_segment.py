"""The newest connections, in memory. Revisions and end events update their rows in place."""

import numpy as np

from cisa.compiled.index import (
    PREFETCH_DISTANCE_ROWS,
    HashIndex,
    compute_tag,
    find_entry,
    prefetch_entry,
    write_entry,
)
from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import inline, kernel
from cisa.records import (
    ADDRESS_RESOLUTION,
    RECORD,
    REVISION,
    VOLUME_SAMPLE,
    Array,
    Records,
    Row,
)

# How `merge_events` treats an event.
OUTCOME_EVENTS = 0  # adds a row, unless it is a revision
END_EVENTS = 1  # only updates a row
SAVED_ROWS = 2  # adds or replaces a row

_MAX_COUNT = (1 << 32) - 1


@inline
def _pack_ports(record: Row) -> int:
    ports = np.int64(record.src_port) << 16 | np.int64(record.dst_port)
    return int(ports << 32 | np.int64(record.ident) << 16 | np.int64(record.proto) << 8 | record.flags)


@inline
def _compute_connection_tag(secret: Array, record: Row) -> int:
    src_hash = mix_hash(record.src_hi ^ secret[1], record.src_lo ^ secret[2])
    dst_hash = mix_hash(record.dst_hi ^ secret[3], record.dst_lo ^ secret[0])
    return compute_tag(secret, src_hash + record.time, dst_hash, _pack_ports(record))


@inline
def _is_same_connection(row: Row, event: Row) -> bool:
    return bool(
        row.time == event.time
        and row.src_lo == event.src_lo
        and row.dst_lo == event.dst_lo
        and row.src_hi == event.src_hi
        and row.dst_hi == event.dst_hi
        and _pack_ports(row) == _pack_ports(event)
    )


@kernel
def _merge_events(
    rows: Records,
    row_count: int,
    entries: Array,
    secret: Array,
    events: Records,
    event_type: int,
    tags: Array,
    is_changed: Array,
) -> int:
    """Merge `events` into `rows`, flag the changed rows in `is_changed`, and return the new row count."""
    for index in range(len(events)):
        tags[index] = _compute_connection_tag(secret, events[index])
    for index in range(len(events)):
        if index + PREFETCH_DISTANCE_ROWS < len(events):
            prefetch_entry(entries, tags[index + PREFETCH_DISTANCE_ROWS])
        event: Row = events[index]
        if event.marks & (ADDRESS_RESOLUTION | VOLUME_SAMPLE):
            continue
        if event_type == END_EVENTS and event.marks & REVISION:
            continue  # a progress event, whose time and counts are not those of the whole connection
        tag = tags[index]
        row_index, position = find_entry(entries, tag, tag)
        while row_index >= 0 and not _is_same_connection(rows[row_index], event):
            row_index, position = find_entry(entries, tag, position + 1)
        is_update = event_type == END_EVENTS or event.marks & REVISION != 0
        count = int(np.int64(event.count))
        if row_index < 0:
            if is_update:
                continue
            row_index = row_count
            row_count += 1
            write_entry(entries, position, tag, row_index)
        elif is_update:
            count = int(np.int64(rows[row_index].count))
        elif event_type == OUTCOME_EVENTS:
            if count == 1:
                continue  # a log line that is read again after a crash
            count = min(count + rows[row_index].count, _MAX_COUNT)  # "message repeated N times"
        # A log's connection ends at its first line, so a reply's line can revise it before its end is merged.
        outcome = rows[row_index].outcome if event_type == END_EVENTS else event.outcome
        rows[row_index] = event
        rows[row_index].outcome = outcome
        rows[row_index].count = count
        rows[row_index].marks &= ~REVISION
        is_changed[row_index] = True
    return row_count


class OpenSegment:
    """Up to `capacity` connections, one row each."""

    def __init__(self, capacity: int) -> None:
        self._rows = np.empty(capacity, RECORD)
        self._is_changed = np.zeros(capacity, np.bool_)
        self._row_count = 0
        self._index = HashIndex()

    @property
    def rows(self) -> Records:
        return self._rows[: self._row_count]

    @property
    def free_capacity(self) -> int:
        return len(self._rows) - self._row_count

    def merge_events(self, events: Records, event_type: int) -> None:
        """Merge `events`. Except for END_EVENTS, there must be at most `free_capacity` of them."""
        if event_type != END_EVENTS:
            assert len(events) <= self.free_capacity
            self._index.reserve_rows(self._row_count + len(events))
        self._row_count = _merge_events(
            self._rows,
            self._row_count,
            self._index.entries,
            self._index.secret,
            np.ascontiguousarray(events),
            event_type,
            np.empty(len(events), np.int64),
            self._is_changed,
        )

    def pop_changed_indices(self) -> Array:
        """Return the indices of the rows that were added or updated since the previous call."""
        indices = np.flatnonzero(self._is_changed[: self._row_count])
        self._is_changed[indices] = False
        return indices

    def replace_rows(self, rows: Records) -> None:
        """Replace all rows by `rows`, which do not count as changed."""
        self._row_count = 0
        self._index.entries[:] = 0
        self.merge_events(rows, SAVED_ROWS)
        self._is_changed[:] = False


def warm_up_history() -> None:
    OpenSegment(1024).merge_events(np.zeros(1024, RECORD), OUTCOME_EVENTS)
