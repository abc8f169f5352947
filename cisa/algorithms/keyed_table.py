"""Per-key state for connection observers: bounded, expiring, vectorised and checkpointed.

Every operation returns one running value per connection, as if the connections had arrived one at a time.
A condition on those values therefore holds for the same connections however the input is batched.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cisa.addresses import format_address, get_protocol_name
from cisa.algorithms import keyed_table_kernels as kernels
from cisa.algorithms.keyed_table_kernels import COUNT, FIRST_SEEN, HEADER_WORDS, LAST_SEEN, REPORT_TIME
from cisa.algorithms.memory_pool import MemoryPool
from cisa.bus.messages import Finding
from cisa.compiled.index import BYTES_PER_ROW, HashIndex
from cisa.records import RECORD, SCTP, SECOND, TCP, UDP, Array, Records

KEY_FIELDS = {
    "src": ("src_hi", "src_lo"),
    "dst": ("dst_hi", "dst_lo"),
    "src_port": ("src_port",),
    "dst_port": ("dst_port",),
    "proto": ("proto",),
    "input": ("input",),
}
MIN_CAPACITY = 256
MAX_REPORTS_PER_BATCH = 1000
MAX_REPORT_INTERVAL = 600 * SECOND
STATE_VERSION = 1

_RECORD_WORDS = RECORD.itemsize // 8
_INPUT_OFFSET = RECORD.fields["input"][1]  # type: ignore[index]
_NO_LIMIT = 1 << 61
# Linear counting: the expected number of distinct values, by the number of set bits in a 64-bit bitmap.
_DISTINCT_ESTIMATES = np.round(np.log1p(-np.minimum(np.arange(65), 63.5) / 64) / np.log1p(-1 / 64))


class KeyedTable:
    """A row of numbers per key. `BaseAlgorithm.create_table` documents the parameters."""

    def __init__(
        self,
        pool: MemoryPool,
        key: Sequence[str],
        fields: Sequence[str],
        idle_timeout: int,
        max_age: int | None = None,
    ) -> None:
        if not key or not set(key) <= KEY_FIELDS.keys():
            raise ValueError(f"`key` must be a tuple of names from {tuple(KEY_FIELDS)}, got {key!r}")
        if isinstance(fields, str):
            raise ValueError(f"`fields` must be a tuple of names, got {fields!r}")
        if idle_timeout <= 0:
            raise ValueError(f"`idle_timeout` must be positive, got {idle_timeout}")
        self.evicted_count = 0  # unexpired rows that were removed for lack of memory
        self._pool = pool
        self._key = list(key)
        self._columns = {name: HEADER_WORDS + index for index, name in enumerate(fields)}
        self._idle_timeout = int(idle_timeout)
        self._max_age = int(max_age or _NO_LIMIT)
        self._masks = _build_key_masks(key)
        self._input_clocks = np.full(256, -_NO_LIMIT)
        self._rows = np.zeros((0, HEADER_WORDS + len(self._columns)), np.int64)
        self._row_count = 0
        self._index = HashIndex()
        self._bytes_per_row = 8 * self._rows.shape[1] + BYTES_PER_ROW

    def __len__(self) -> int:
        return int(np.count_nonzero(self._rows[: self._row_count, COUNT]))

    def update_rows(self, connections: Records) -> KeyedBatch:
        """Count each connection under its key. The result is valid until the next call."""
        words = _view_as_words(connections)
        results = np.empty((3, len(words)), np.int64)
        if len(words):
            self._input_clocks[connections["input"][0]] = words[:, 0].min()
            if self._row_count + len(words) > len(self._rows):
                self._rebuild_rows(self._get_current_rows(), len(words))
            self._row_count = kernels.update_rows(
                self._rows,
                self._row_count,
                self._index.entries,
                self._index.secret,
                self._masks,
                self._idle_timeout,
                self._max_age,
                words,
                results,
            )
        return KeyedBatch(connections, self._rows, self._columns, *results)

    def match_keys(self, connections: Records) -> Array:
        """Return whether each connection's key has a current row, without changing the table."""
        matches = np.zeros(len(connections), np.bool_)
        if self._row_count:
            kernels.match_rows(
                self._rows,
                self._index.entries,
                self._index.secret,
                self._masks,
                self._idle_timeout,
                self._max_age,
                _view_as_words(connections),
                matches,
            )
        return matches

    def save_state(self) -> dict[str, Any]:
        rows = self._get_current_rows()
        return {"version": STATE_VERSION, "key": self._key, "fields": list(self._columns), "rows": rows}

    def load_state(self, state: dict[str, Any]) -> None:
        """Replace the rows with saved ones. Fields are matched by name, and a new field starts at 0."""
        saved_rows = state["rows"]
        if state["version"] != STATE_VERSION or list(state["key"]) != self._key:
            raise ValueError(f"the saved table has version {state['version']} and key {state['key']}")
        if saved_rows.dtype != np.int64 or saved_rows.shape[1:] != (HEADER_WORDS + len(state["fields"]),):
            raise ValueError(f"the saved rows have dtype {saved_rows.dtype} and shape {saved_rows.shape}")
        saved_rows = self._evict_rows(saved_rows, self._pool.max_grant_bytes // self._bytes_per_row)
        rows = np.zeros((len(saved_rows), self._rows.shape[1]), np.int64)
        rows[:, :HEADER_WORDS] = saved_rows[:, :HEADER_WORDS]
        for saved_column, name in enumerate(state["fields"], HEADER_WORDS):
            if name in self._columns:
                rows[:, self._columns[name]] = saved_rows[:, saved_column]
        # During a reload the pool still counts the table that this one replaces, so the grant is forced.
        self._pool.resize_grant(self, len(rows) * self._bytes_per_row, 0)
        self._replace_rows(rows, len(rows))

    def _get_current_rows(self) -> Array:
        """Copy the rows that have not expired by the clock of the input that last updated them."""
        rows = self._rows[: self._row_count]
        now = self._input_clocks[rows.view(np.uint8)[:, _INPUT_OFFSET]]
        is_expired = now - rows[:, LAST_SEEN] > self._idle_timeout
        is_expired |= now - rows[:, FIRST_SEEN] > self._max_age
        return rows.compress((rows[:, COUNT] > 0) & ~is_expired, axis=0)

    def _rebuild_rows(self, rows: Array, batch_size: int) -> None:
        """Resize the table for `rows` and one batch. If the pool cannot grant that much, evict rows."""
        requested_capacity = max(2 * len(rows) + batch_size, MIN_CAPACITY)
        granted_bytes = self._pool.resize_grant(
            self, (batch_size + MIN_CAPACITY) * self._bytes_per_row, requested_capacity * self._bytes_per_row
        )
        capacity = granted_bytes // self._bytes_per_row
        # A quarter stays free, so that the cost of rebuilding is constant per inserted row.
        self._replace_rows(self._evict_rows(rows, (capacity - batch_size) * 3 // 4), capacity)

    def _evict_rows(self, rows: Array, max_count: int) -> Array:
        """Return the `max_count` most recent rows, where each doubling of a row's count is worth some time.

        A flood of one-time keys thus displaces its own rows, not those of keys that recur.
        """
        if len(rows) <= max_count:
            return rows
        self.evicted_count += len(rows) - max_count
        scores = rows[:, LAST_SEEN] + np.log2(np.maximum(rows[:, COUNT], 1)) * (self._idle_timeout / 4)
        is_retained = np.zeros(len(rows), np.bool_)
        is_retained[np.argpartition(-scores, max_count)[:max_count]] = True
        return rows.compress(is_retained, axis=0)

    def _replace_rows(self, rows: Array, capacity: int) -> None:
        self._rows = np.zeros((capacity, rows.shape[1]), np.int64)
        self._rows[: len(rows)] = rows
        self._row_count = len(rows)
        self._index = HashIndex()
        self._index.entries = np.zeros(1 << (2 * capacity).bit_length(), np.int64)
        if len(rows):
            kernels.index_rows(self._rows[: len(rows)], self._index.entries, self._index.secret, self._masks)


class KeyedBatch:
    """A batch of connections, each with the row of its key. Every array has one item per connection.

    The methods take an array or a scalar as `values`. Where `where` is false, they read the field without
    changing it. A field starts at 0.
    """

    def __init__(
        self,
        connections: Records,
        rows: Array,
        columns: dict[str, int],
        indices: Array,
        count: Array,
        gap: Array,
    ) -> None:
        self.connections = connections
        self.count = count  # connections of the key so far, including this one
        self.gap = gap  # microseconds since the key's previous connection; 0 for its first
        self._rows = rows
        self._columns = columns
        self._indices = indices

    @property
    def age(self) -> Array:
        """Microseconds since the key's first connection."""
        ages: Array = self.connections["time"] - self._rows[self._indices, FIRST_SEEN]
        return ages.clip(min=0)

    def add_values(
        self, field: str, values: ArrayLike, *, decay: float = 1, where: ArrayLike = True
    ) -> Array:
        """Multiply `field` by `decay`, add `values`, and return the running total."""
        return self._fold_values(kernels.ADD, field, values, where, decay)

    def track_maximum(
        self, field: str, values: ArrayLike, *, decay: float = 1, where: ArrayLike = True
    ) -> Array:
        """Multiply `field` by `decay`, raise it to `values`, and return the running maximum."""
        return self._fold_values(kernels.MAXIMIZE, field, values, where, decay)

    def exchange_values(self, field: str, values: ArrayLike, *, where: ArrayLike = True) -> Array:
        """Store `values` in `field`, and return what it held before each connection."""
        return self._fold_values(kernels.EXCHANGE, field, values, where, 1)

    def count_distinct(self, field: str, values: ArrayLike, *, where: ArrayLike = True) -> Array:
        """Return the running number of distinct integers in `values`, or of addresses for "src" or "dst".

        It is an estimate from 64 bits: about 10% off up to 100, and at most 308.
        """
        if isinstance(values, str):
            values = self.connections[f"{values}_hi"] * 31 + self.connections[f"{values}_lo"]
        integers = np.asarray(values, np.int64)
        exact_floats = (integers ^ integers >> 32) & (1 << 52) - 1
        bit_counts = self._fold_values(kernels.COUNT_DISTINCT, field, exact_floats, where, 1)
        return np.asarray(_DISTINCT_ESTIMATES.take(bit_counts.astype(np.intp)))

    def select_reports(self, is_suspicious: Array, *, is_urgent: bool = False) -> list[int]:
        """Return the index of each key's last suspicious connection, unless the key was reported recently.

        A key is due again when its age has grown by a quarter, or after 10 minutes, or if `is_urgent`.
        """
        if not is_suspicious.any():
            return []
        newest_first = np.flatnonzero(is_suspicious)[::-1]
        candidates = np.sort(newest_first[np.unique(self._indices[newest_first], return_index=True)[1]])
        indices = self._indices[candidates]
        times = self.connections["time"][candidates]
        report_times = self._rows[indices, REPORT_TIME]
        intervals = np.clip(
            (report_times - self._rows[indices, FIRST_SEEN]) // 4, SECOND, MAX_REPORT_INTERVAL
        )
        is_due = is_urgent | (report_times == 0) | (times - report_times >= intervals)
        selected = np.flatnonzero(is_due)[:MAX_REPORTS_PER_BATCH]
        self._rows[indices[selected], REPORT_TIME] = times[selected]
        return list(candidates[selected].tolist())

    def build_finding(self, index: int, label: str, reason: str, **fields: Any) -> Finding:
        """Build a finding on the source of connection `index`. `fields` override those of the `Finding`."""
        connection = self.connections[index]
        row = self._rows[self._indices[index]]
        defaults: dict[str, Any] = {
            "subject": format_address(int(connection["src_hi"]), int(connection["src_lo"])),
            "confidence": 0.9,
            "first_seen": int(min(row[FIRST_SEEN], connection["time"])),
            "last_seen": int(connection["time"]),
            "dest_ip": format_address(int(connection["dst_hi"]), int(connection["dst_lo"])),
            "dest_port": int(connection["dst_port"]) if connection["proto"] in (TCP, UDP, SCTP) else None,
            "proto": get_protocol_name(int(connection["proto"])),
        }
        if not fields.keys() & {"subject", "dest_ip", "dest_port", "proto"}:
            defaults["src_port"] = int(connection["src_port"]) or None
        return Finding(label=label, reason=reason, **defaults | fields)

    def _fold_values(
        self, operation: int, field: str, values: ArrayLike, where: ArrayLike, decay: float
    ) -> Array:
        results = np.empty(len(self._indices))
        results[:] = values if where is True else np.where(where, values, np.nan)
        column = self._columns[field]
        if len(results):
            numbers = self._rows.view(np.float64)
            kernels.fold_values(operation, numbers, self._rows, column, self._indices, results, float(decay))
        return results


def _view_as_words(connections: Records) -> Array:
    words = np.ascontiguousarray(connections).view(np.int64).reshape(-1, _RECORD_WORDS)
    words.flags.writeable = False  # a writable array would be a second signature to compile
    return words


def _build_key_masks(key: Sequence[str]) -> Array:
    """Return the words of a record in which exactly the bits of the `key` fields are set."""
    masks = np.zeros(1, RECORD)
    for name in key:
        for field in KEY_FIELDS[name]:
            masks[field] = ~masks[field]
    return masks.view(np.int64)
