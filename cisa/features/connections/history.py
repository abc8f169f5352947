"""Recent connections in start order, each linked to the previous one with its host and with its service.

Adding a connection costs two hash look-ups. A window is counted on demand, by following the links.
A position is a sequence number over all connections ever added; a ring buffer keeps the newest entries.
"""

from typing import NamedTuple

import numpy as np

from cisa.compiled.index import HashIndex, compute_tag, find_entry, insert_entry, remove_entry
from cisa.compiled.kernels import inline, kernel
from cisa.compiled.threads import run_on_row_ranges
from cisa.features.connections.services import SERVICE_KEY_COUNT, get_service_keys
from cisa.records import REVISION, Array, Outcome, Records, Row, take_rows

MAX_LOOKBACK = 1 << 17  # no window looks further back than this many connections
WINDOW_ROW_COST = 4  # of the shortest windows; it decides from which batch size threads take part
_RING_MASK = 2 * MAX_LOOKBACK - 1
_NO_POSITION = -2 * MAX_LOOKBACK

# Checkpoints store these field names.
_ENTRY = np.dtype(
    [
        ("time", "i8"),
        ("latest", "i8"),  # running maximum of `time`, because log records can arrive out of order
        ("dst_hi", "i8"),
        ("dst_lo", "i8"),
        ("source", "i8"),  # `src_hi ^ src_lo`
        ("previous_of_host", "i8"),
        ("previous_of_service", "i8"),
        ("service", "i4"),
        ("src_port", "u2"),
        ("outcome", "u1"),
        ("is_revision", "?"),
    ],
    align=True,
)

# The counts over one window. Exported Zeek and Suricata scripts use the same field names.
WINDOW_COUNTS = np.dtype(
    [(name, "i2") for name in ("all", "serror", "rerror", "alike", "unlike", "same_src_port")]
)


class Window(NamedTuple):
    """The newest connections with the same host, or the same service, as a given one, including itself.

    A connection counts as `alike` if both its host and its service match.
    """

    by_host: bool
    duration: int  # microseconds, or 0 for no age limit
    max_connections: int


class _Ring(NamedTuple):
    entries: Array
    newest_by_service: Array  # position of the newest entry with each service key
    host_index: Array  # hash index of the newest entry of each host
    connection_index: Array  # hash index of every entry
    secret: Array


@inline
def _hash_host(ring: _Ring, entry: Row) -> int:
    return compute_tag(ring.secret, entry.dst_hi, entry.dst_lo, 0)


@inline
def _hash_connection(ring: _Ring, entry: Row) -> int:
    ports = np.int64(entry.service) << 16 | entry.src_port
    partial_hash = compute_tag(ring.secret, entry.time, ports, entry.dst_hi)
    return compute_tag(ring.secret, partial_hash, entry.source, entry.dst_lo)


@inline
def _is_same_host(left: Row, right: Row) -> bool:
    return bool((left.dst_lo == right.dst_lo) & (left.dst_hi == right.dst_hi))


@inline
def _find_slot(ring: _Ring, query: Row) -> int:
    """Return the ring slot of the connection that `query` identifies, or a negative number."""
    tag = _hash_connection(ring, query)
    slot, bucket = find_entry(ring.connection_index, tag, tag)
    while slot >= 0:
        entry = ring.entries[slot]
        is_same_source = entry.source == query.source and entry.src_port == query.src_port
        if (
            is_same_source
            and entry.time == query.time
            and entry.service == query.service
            and _is_same_host(entry, query)
        ):
            break
        slot, bucket = find_entry(ring.connection_index, tag, bucket + 1)
    return slot


@inline
def _get_position(slot: int, total_count: int) -> int:
    """Return the position of the entry in `slot`, given that `total_count` entries have been added."""
    if slot < 0:
        return _NO_POSITION
    return total_count - 1 - ((total_count - 1 - slot) & _RING_MASK)


@inline
def _link_entry(ring: _Ring, position: int) -> None:
    """Make the entry at `position` the head of the lists of its host and of its service."""
    slot = position & _RING_MASK
    entry = ring.entries[slot]
    tag = _hash_host(ring, entry)
    previous_slot, bucket = find_entry(ring.host_index, tag, tag)
    while previous_slot >= 0 and not _is_same_host(ring.entries[previous_slot], entry):
        previous_slot, bucket = find_entry(ring.host_index, tag, bucket + 1)
    if previous_slot >= 0:
        remove_entry(ring.host_index, tag, previous_slot)
    insert_entry(ring.host_index, tag, slot)
    entry.previous_of_host = _get_position(previous_slot, position)
    entry.previous_of_service = ring.newest_by_service[entry.service]
    ring.newest_by_service[entry.service] = position
    entry.latest = max(entry.time, ring.entries[(position - 1) & _RING_MASK].latest)


@kernel
def _append_entries(ring: _Ring, total_count: int, new_entries: Array) -> int:
    """Append `new_entries`, applying revisions in place, and return the new `total_count`."""
    for i in range(len(new_entries)):
        existing_slot = _find_slot(ring, new_entries[i])
        if new_entries[i].is_revision:
            if existing_slot >= 0:
                ring.entries[existing_slot].outcome = new_entries[i].outcome
            continue
        slot = total_count & _RING_MASK
        if total_count > _RING_MASK:
            remove_entry(ring.host_index, _hash_host(ring, ring.entries[slot]), slot)
            remove_entry(ring.connection_index, _hash_connection(ring, ring.entries[slot]), slot)
        ring.entries[slot] = new_entries[i]
        if existing_slot < 0:
            insert_entry(ring.connection_index, _hash_connection(ring, new_entries[i]), slot)
        _link_entry(ring, total_count)
        total_count += 1
    return total_count


@inline
def _count_window(ring: _Ring, position: int, window: Window, counts: Row) -> None:
    """Fill `counts` for the window that ends with the entry at `position`."""
    anchor = ring.entries[position & _RING_MASK]
    stop_position = max(position - MAX_LOOKBACK, -1)
    total = serror = rerror = alike = same_src_port = 0
    for _ in range(window.max_connections):
        entry = ring.entries[position & _RING_MASK]
        if position <= stop_position or (window.duration and entry.latest < anchor.time - window.duration):
            break
        if not window.duration or 0 <= anchor.time - entry.time <= window.duration:
            total += 1
            serror += Outcome.UNANSWERED.value <= entry.outcome <= Outcome.HALF_OPEN.value
            rerror += entry.outcome == Outcome.REFUSED.value
            alike += entry.service == anchor.service if window.by_host else _is_same_host(entry, anchor)
            same_src_port += entry.src_port == anchor.src_port
        position = entry.previous_of_host if window.by_host else entry.previous_of_service
    counts.all = total
    counts.serror = serror
    counts.rerror = rerror
    counts.alike = alike
    counts.unlike = total - alike
    counts.same_src_port = same_src_port


@kernel
def _count_windows(ring: _Ring, total_count: int, queries: Array, window: Window, out: Array) -> None:
    for i in range(len(queries)):
        position = _get_position(_find_slot(ring, queries[i]), total_count)
        if position >= max(total_count - MAX_LOOKBACK, 0):
            _count_window(ring, position, window, out[i])


@kernel
def _find_positions(ring: _Ring, total_count: int, queries: Array, out: Array) -> None:
    for i in range(len(queries)):
        position = _get_position(_find_slot(ring, queries[i]), total_count)
        out[i] = position if position >= max(total_count - MAX_LOOKBACK, 0) else -1


def _build_entries(records: Records) -> Array:
    entries = np.zeros(len(records), _ENTRY)
    for name in ("time", "dst_hi", "dst_lo", "src_port", "outcome"):
        entries[name] = records[name]
    entries["source"] = records["src_hi"] ^ records["src_lo"]
    entries["service"] = get_service_keys(records)
    entries["is_revision"] = records["marks"] & REVISION
    return entries


class ConnectionHistory:
    """The ring buffer of recent connections, with its indexes."""

    def __init__(self) -> None:
        self.entries = np.zeros(2 * MAX_LOOKBACK, _ENTRY)
        self.total_count = 0  # connections ever added
        self._newest_by_service = np.full(SERVICE_KEY_COUNT, _NO_POSITION)
        self._host_index = HashIndex()
        self._connection_index = HashIndex()

    def append_records(self, records: Records) -> None:
        """Add outcome events, which must be in start order. A revision updates its connection's outcome."""
        self.append_entries(_build_entries(records))

    def append_entries(self, entries: Array) -> None:
        """Add ring entries, such as those that `save` returned."""
        for index in (self._host_index, self._connection_index):
            index.reserve_rows(min(self.total_count + len(entries), len(self.entries)))
        self.total_count = _append_entries(self._get_ring(), self.total_count, entries)

    def count_windows(self, records: Records, window: Window) -> Array:
        """Return `WINDOW_COUNTS` for each record: all zero if it is over `MAX_LOOKBACK` connections old."""
        counts = np.zeros(len(records), WINDOW_COUNTS)
        ring = self._get_ring()
        queries = _build_entries(records)

        def count_rows(rows: slice) -> None:
            _count_windows(ring, self.total_count, queries[rows], window, counts[rows])

        run_on_row_ranges(count_rows, len(records), WINDOW_ROW_COST)
        return counts

    def find_positions(self, records: Records) -> Array:
        """Return each record's position, or -1 if it is over `MAX_LOOKBACK` connections old."""
        positions = np.empty(len(records), np.int64)
        _find_positions(self._get_ring(), self.total_count, _build_entries(records), positions)
        return positions

    def save(self) -> Array:
        positions = np.arange(max(self.total_count - MAX_LOOKBACK, 0), self.total_count)
        return take_rows(self.entries, positions & _RING_MASK)

    def _get_ring(self) -> _Ring:
        return _Ring(
            entries=self.entries,
            newest_by_service=self._newest_by_service,
            host_index=self._host_index.entries,
            connection_index=self._connection_index.entries,
            secret=self._host_index.secret,
        )
