"""Pairing of unidirectional flow records (uniflows) into connections.

Unpaired uniflows are stored in a ring buffer in order of arrival. Their timeout is measured with the records'
timestamps, so the order of the output does not depend on how the input is batched.
"""

from typing import NamedTuple

import numpy as np

from cisa.compiled.index import HashIndex, find_entry, insert_entry, remove_entry
from cisa.compiled.kernels import inline, kernel
from cisa.inputs.flows.pairing_rules import (
    can_pair,
    classify_pair,
    classify_unpaired,
    is_established,
    is_icmp_request,
    is_initiator,
    is_mostly_unpaired,
)
from cisa.inputs.table.flows import copy_ring_range
from cisa.inputs.table.ring import compute_flow_tag, copy_record, matches_forward, matches_reverse
from cisa.records import (
    RECORD,
    RECORD_FIELDS,
    SECOND,
    SYN,
    Array,
    Records,
    RecordType,
    Row,
    create_empty_records,
    select_fields,
)

# Exporters send both directions of a failed attempt within one inactive timeout, usually 15 s.
PAIRING_TIMEOUT_US = 60 * SECOND

# The record's fields come last, or numba would treat this dtype as a subtype of RECORD.
_UNIFLOW = np.dtype([("arrival_time", "i8"), ("tag", "i4"), ("is_pending", "?"), *RECORD_FIELDS], align=True)
_COUNTERS = np.dtype(
    [
        ("created_count", "i8"),
        ("expired_count", "i8"),  # no uniflow with a lower sequence number is pending
        ("pending_count", "i8"),
        ("output_count", "i8"),
        ("clock", "i8"),
        ("last_end_time", "i8"),
        ("stale_count", "i8"),  # consecutive records that are more than the timeout behind the clock
        ("pair_count", "i8"),
        ("established_count", "i8"),
        ("established_paired_count", "i8"),
        ("established_syn_count", "i8"),
        # These two are halved after each `PAIRING_TIMEOUT_US` of the clock.
        ("recent_received_count", "f8"),
        ("recent_lost_count", "f8"),
        ("last_decay_time", "i8"),
        ("timeout_credit", "f8"),  # accumulated weight; each counted failure subtracts 1
    ]
)
_MAX_STALE_RECORDS = 1 << 16
_ESTABLISHED_DECAY_THRESHOLD = 4096  # above this count, the three `established_*` counters are halved
_MAX_VOLUME = (1 << 32) - 1


class _PairingTable(NamedTuple):
    uniflows: Array
    entries: Array
    secret: Array
    counters: Array
    output: Array


@inline
def _append_output(table: _PairingTable, record: Row) -> Row:
    row = table.output[table.counters[0].output_count]
    table.counters[0].output_count += 1
    copy_record(row, record)
    if record.form == RecordType.UNIDIRECTIONAL_FLOW:
        row.opening = 0
    return row


@inline
def _remove_uniflow(table: _PairingTable, index: int) -> None:
    remove_entry(table.entries, table.uniflows[index].tag, index)
    table.uniflows[index].is_pending = False
    table.counters[0].pending_count -= 1


@inline
def _get_end_time(record: Row) -> int:
    return int(record.time + np.int64(record.duration * SECOND))


@inline
def _set_time_span(row: Row, first: Row, second: Row) -> None:
    """Set the time and duration of `row` to cover both `first` and `second`."""
    start = min(first.time, second.time)
    end = max(_get_end_time(first), _get_end_time(second))
    row.time = start
    row.duration = (end - start) / SECOND


@inline
def _merge_same_direction(uniflow: Row, record: Row) -> None:
    """Merge `record` into `uniflow`: a continuation, or a duplicate from another interface or exporter."""
    if abs(record.time - uniflow.time) >= SECOND:
        uniflow.src_bytes = min(uniflow.src_bytes + record.src_bytes, _MAX_VOLUME)
        uniflow.src_packets = min(uniflow.src_packets + record.src_packets, _MAX_VOLUME)
    elif record.src_bytes > uniflow.src_bytes:
        uniflow.src_bytes = record.src_bytes
        uniflow.src_packets = record.src_packets
    uniflow.flags |= record.flags
    uniflow.marks |= record.marks
    _set_time_span(uniflow, uniflow, record)


@inline
def _emit_pair(table: _PairingTable, uniflow: Row, record: Row) -> None:
    if is_initiator(uniflow, record):
        connection = _append_output(table, uniflow)
        classify_pair(connection, record)
    else:
        connection = _append_output(table, record)
        classify_pair(connection, uniflow)
    _set_time_span(connection, uniflow, record)
    table.counters[0].pair_count += 1
    table.counters[0].established_paired_count += is_established(uniflow) + is_established(record)


@inline
def _match_pending(table: _PairingTable, record: Row, tag: int) -> bool:
    """Merge or pair `record` with a pending uniflow with the same endpoints. Return whether one exists."""
    index, bucket = find_entry(table.entries, tag, tag)
    while index >= 0:
        uniflow = table.uniflows[index]
        record_is_request = is_icmp_request(record)
        uniflow_is_request = is_icmp_request(uniflow)
        if matches_forward(uniflow, record) and record_is_request == uniflow_is_request:
            _merge_same_direction(uniflow, record)
            return True
        if matches_reverse(uniflow, record) and not (record_is_request and uniflow_is_request):
            _emit_pair(table, uniflow, record)
            _remove_uniflow(table, index)
            return True
        index, bucket = find_entry(table.entries, tag, bucket + 1)
    return False


@inline
def _expire_uniflows(table: _PairingTable, expire_all: bool, capacity: int) -> None:
    """Emit the uniflows that timed out, and the oldest ones until fewer than `capacity` rows are in use."""
    counters = table.counters[0]
    while counters.expired_count < counters.created_count:
        index = counters.expired_count % len(table.uniflows)
        uniflow = table.uniflows[index]
        if uniflow.is_pending:
            timed_out = expire_all or counters.clock - uniflow.arrival_time > PAIRING_TIMEOUT_US
            if not timed_out and counters.created_count - counters.expired_count < capacity:
                break
            classify_unpaired(_append_output(table, uniflow), counters, timed_out)
            _remove_uniflow(table, index)
        counters.expired_count += 1


@inline
def _advance_clock(table: _PairingTable, record: Row) -> None:
    """Advance the clock to the earlier end time of the last two records, which ignores a single outlier."""
    counters = table.counters[0]
    end_time = _get_end_time(record)
    now = min(counters.last_end_time, end_time)
    counters.last_end_time = end_time
    counters.stale_count = 0 if now >= counters.clock - PAIRING_TIMEOUT_US else counters.stale_count + 1
    if counters.stale_count > _MAX_STALE_RECORDS:  # The exporter's clock was set back.
        _expire_uniflows(table, True, len(table.uniflows))
        counters.clock = now
    counters.clock = max(counters.clock, now)
    # The newest uniflow gets its arrival time only now that a second record has confirmed the clock.
    newest = table.uniflows[(counters.created_count - 1) % len(table.uniflows)]
    if newest.arrival_time < 0:
        newest.arrival_time = counters.clock


@inline
def _count_established(counters: Row, record: Row) -> None:
    if is_established(record):
        counters.established_count += 1
        if record.flags & SYN:
            counters.established_syn_count += 1
    if counters.established_count > _ESTABLISHED_DECAY_THRESHOLD:
        counters.established_count //= 2
        counters.established_paired_count //= 2
        counters.established_syn_count //= 2


@inline
def _count_loss(counters: Row, record: Row) -> None:
    """Update the loss rate. A uniflow's `opening` field has the number of records lost just before it."""
    if abs(counters.clock - counters.last_decay_time) > PAIRING_TIMEOUT_US:
        counters.last_decay_time = counters.clock
        counters.recent_received_count /= 2
        counters.recent_lost_count /= 2
    counters.recent_received_count += 1
    counters.recent_lost_count = max(counters.recent_lost_count + record.opening, 0)


@kernel
def _pair_records(table: _PairingTable, records: Records) -> bool:
    """Pair `records` into `table.output`. Return whether most established sessions miss one direction."""
    counters = table.counters[0]
    for record_index in range(len(records)):
        record: Row = records[record_index]
        if record.form != RecordType.UNIDIRECTIONAL_FLOW:
            _append_output(table, record)
            continue
        _count_loss(counters, record)
        if not can_pair(record):
            classify_unpaired(_append_output(table, record), counters, False)
            continue
        _advance_clock(table, record)
        _count_established(counters, record)
        tag = compute_flow_tag(table.secret, record)
        is_matched = _match_pending(table, record, tag)
        _expire_uniflows(table, False, len(table.uniflows))
        if not is_matched:
            index = counters.created_count % len(table.uniflows)
            uniflow = table.uniflows[index]
            copy_record(uniflow, record)
            uniflow.opening = 0
            uniflow.arrival_time = -1
            uniflow.tag = tag
            uniflow.is_pending = True
            insert_entry(table.entries, tag, index)
            counters.created_count += 1
            counters.pending_count += 1
    return is_mostly_unpaired(counters)


@kernel
def _index_uniflows(table: _PairingTable) -> None:
    for index in range(table.counters[0].created_count):
        uniflow = table.uniflows[index]
        if uniflow.is_pending:
            uniflow.tag = compute_flow_tag(table.secret, uniflow)
            insert_entry(table.entries, uniflow.tag, index)


@kernel
def _run_expiry(table: _PairingTable, expire_all: bool, capacity: int) -> None:
    _expire_uniflows(table, expire_all, capacity)


class FlowPairer:
    """The pairing state of one input, with at most `capacity` pending uniflows."""

    IDLE_TIMEOUT_SECONDS = 10.0  # seconds that a live input must be idle before `flush` is called

    def __init__(self, capacity: int) -> None:
        self.is_one_way = False  # whether most established sessions are exported in one direction only
        self._uniflows = np.zeros(capacity, _UNIFLOW)
        self._index = HashIndex()
        self._counters = np.zeros(1, _COUNTERS)

    @classmethod
    def warm_up(cls) -> None:
        """Compile the kernels, or load them from the cache."""
        table = cls(1)._prepare_table(0)
        _pair_records(table, create_empty_records())
        _run_expiry(table, True, 1)
        _index_uniflows(table)

    @property
    def pending_count(self) -> int:
        return int(self._counters["pending_count"][0])

    def pair_records(self, records: Records) -> Records:
        """Return the rows that are complete after adding `records`.

        A uniflow is emitted as a BIDIRECTIONAL_FLOW or LOGGED row by this call or a later one.
        Other record types pass through.
        """
        table = self._prepare_table(len(records))
        self.is_one_way = _pair_records(table, records)
        return self._get_output(table)

    def flush(self) -> Records:
        """Expire and return all pending uniflows."""
        if not self.pending_count:
            return create_empty_records()
        table = self._prepare_table(0)
        _run_expiry(table, True, len(self._uniflows))
        return self._get_output(table)

    def reduce_capacity(self, capacity: int) -> Records:
        """Keep the newest uniflows that fit in `capacity` rows, and return the others as unpaired rows."""
        counters = self._counters[0]
        if not counters["created_count"]:
            self._uniflows = np.zeros(capacity, _UNIFLOW)
            return create_empty_records()
        table = self._prepare_table(0)
        _run_expiry(table, False, capacity)
        evicted_records = self._get_output(table)
        start = int(counters["expired_count"])
        self._uniflows = copy_ring_range(self._uniflows, start, int(counters["created_count"]), capacity)
        counters["created_count"] -= start
        counters["expired_count"] = 0
        self._index = HashIndex()
        _index_uniflows(self._prepare_table(0))
        return evicted_records

    def save(self) -> Records:
        """Return the pending uniflows. Pass them to `pair_records` to restore them."""
        sequence_numbers = np.arange(self._counters["expired_count"][0], self._counters["created_count"][0])
        uniflows = self._uniflows.take(sequence_numbers % len(self._uniflows))
        return select_fields(uniflows[uniflows["is_pending"]], RECORD)

    def _prepare_table(self, record_count: int) -> _PairingTable:
        """Reserve index and output capacity for `record_count` more records, and reset the output."""
        max_rows = self.pending_count + record_count
        self._index.reserve_rows(min(max_rows, len(self._uniflows)))
        self._counters["output_count"] = 0
        output = np.empty(max_rows, RECORD)
        return _PairingTable(self._uniflows, self._index.entries, self._index.secret, self._counters, output)

    def _get_output(self, table: _PairingTable) -> Records:
        return table.output[: self._counters["output_count"][0]]
