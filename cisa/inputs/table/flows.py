"""The flow table of one input, which converts records to connection events.

- Each connection has one outcome event, emitted when its outcome is known. A late response adds a
  revision.
- Its end event is emitted when it closes or fails, or two minutes after it started, whichever is first.
  With `EndEvents.SESSIONS`, its later volume follows in progress events.
- The order of events does not depend on how the records are batched.
- Timeouts use the input's clock, never the wall clock, so processing lag cannot cause a false failure.
- That clock is the minimum of the last few timestamps, so one outlier does not advance it.
"""

from typing import Any, NamedTuple

import numpy as np

from cisa.compiled.index import (
    BYTES_PER_ROW,
    PREFETCH_DISTANCE_ROWS,
    HashIndex,
    find_entry,
    insert_entry,
    predict_row,
    prefetch_entry,
    remove_entry,
)
from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.inputs.table.related import allocate_caches
from cisa.inputs.table.ring import (
    ANSWERED,
    CLOCK_WINDOW_SIZE,
    COUNTERS,
    FLOW,
    FREE,
    OPENING,
    FlowRing,
    compute_flow_tag,
    emit_end_event,
    matches_forward,
    matches_reverse,
)
from cisa.inputs.table.samples import emit_sample, is_one_sided, sample_packet, starts_without_attempt
from cisa.inputs.table.transitions import (
    RETRY_WINDOW_MICROSECONDS,
    apply_icmp_error,
    apply_log_record,
    apply_packet,
    init_flow,
    is_feed_one_way,
    is_new_connection,
    resolve_pending_flow,
)
from cisa.records import (
    RECORD,
    SECOND,
    VOLUME_SAMPLE,
    Array,
    Records,
    RecordType,
    Row,
    concatenate_rows,
    create_empty_records,
    select_fields,
)

BYTES_PER_FLOW = FLOW.itemsize + BYTES_PER_ROW
# An unanswered flow that is evicted at a lower age has an unknown outcome.
MIN_WAIT_MICROSECONDS = SECOND // 4
MAX_TIMESTAMP = 1 << 62

MAX_END_EVENT_DELAY_MICROSECONDS = 120 * SECOND

_CHUNK_SIZE = 1 << 15  # maximum records per kernel call, and the event count at which a kernel returns
_EVENTS_PER_RECORD = 4
_DIRECTION_WINDOW_FLOWS = 1000  # number of recent flows that determine whether the feed is one-way


class Events(NamedTuple):
    """A batch of outcome events and end events."""

    outcome_events: Records
    end_events: Records


@inline
def _find_flow(ring: FlowRing, record: Row, tag: int) -> tuple[int, bool]:
    """Return the row of `record`'s flow (or -1), and whether `record` is in the forward direction."""
    row, position = find_entry(ring.entries, tag, tag)
    while row >= 0:
        is_forward = matches_forward(ring.flows[row], record)
        if is_forward or matches_reverse(ring.flows[row], record):
            return row, is_forward
        row, position = find_entry(ring.entries, tag, position + 1)
    return -1, False


@inline
def _evict_flow(ring: FlowRing, row: int, now: int) -> None:
    """Remove the flow in `row`, emitting any events that are still outstanding."""
    flow = ring.flows[row]
    if flow.state == FREE:
        return
    if flow.state <= ANSWERED:
        if now - flow.time < ring.counters[0].response_timeout:
            ring.counters[0].early_eviction_count += 1
        resolve_pending_flow(ring, flow, now - flow.time >= MIN_WAIT_MICROSECONDS)
    emit_end_event(ring, flow)
    remove_entry(ring.entries, flow.tag, row)
    flow.state = FREE


@inline
def _process_record(ring: FlowRing, record: Row, tag: int) -> None:
    """Apply `record` to its flow, or create a flow in the row of the oldest one."""
    if record.marks & VOLUME_SAMPLE:
        emit_sample(ring, record)
        return
    row, is_forward = _find_flow(ring, record, tag)
    if row >= 0 and not is_new_connection(ring.flows[row], record, is_forward):
        if record.form == RecordType.PACKET:
            apply_packet(ring, ring.flows[row], record, is_forward)
            if is_one_sided(ring.flows[row], record, is_forward):
                sample_packet(ring, record)
        elif record.form != RecordType.ICMP_EMBEDDED:
            apply_log_record(ring, ring.flows[row], record, is_forward)
        elif is_forward:
            apply_icmp_error(ring, ring.flows[row], record)
    elif record.form == RecordType.ICMP_EMBEDDED:
        sample_packet(ring, record)  # an error about a packet that was never sent
    else:
        counters = ring.counters[0]
        new_row = counters.created % len(ring.flows)
        for evicted_row in (row, new_row):
            if evicted_row >= 0:
                _evict_flow(ring, evicted_row, record.time)
        prefetch(ring.flows, new_row + 2 * PREFETCH_DISTANCE_ROWS)
        if counters.created >= len(ring.flows) > new_row + PREFETCH_DISTANCE_ROWS:
            prefetch_entry(ring.entries, ring.flows[new_row + PREFETCH_DISTANCE_ROWS].tag)
        init_flow(ring, ring.flows[new_row], record)
        ring.flows[new_row].tag = tag
        insert_entry(ring.entries, tag, new_row)
        counters.created += 1
        if record.form == RecordType.PACKET and starts_without_attempt(ring.flows[new_row]):
            sample_packet(ring, record)


@inline
def _is_unexpired(flow: Row, max_age: int, now: int, latest_time: int) -> bool:
    """Return whether `flow` started less than `max_age` before `now`."""
    # A flow with a future timestamp counts as expired, or it would block the expiry of later flows.
    return bool(now - max_age < flow.time <= latest_time + RETRY_WINDOW_MICROSECONDS)


@inline
def _expire_flows(ring: FlowRing, now: int, latest_time: int) -> int:
    """Resolve timed-out flows and emit overdue end events.

    Return the next deadline, or 0 if the event buffers must be drained first.
    """
    counters = ring.counters[0]
    capacity = len(ring.flows)
    counters.expired = max(counters.expired, counters.created - capacity)
    counters.ended = max(counters.ended, counters.created - capacity)
    deadline = now + counters.response_timeout
    while counters.expired < counters.created:
        if counters.outcome_event_count >= _CHUNK_SIZE or counters.end_event_count >= _CHUNK_SIZE:
            return 0
        flow = ring.flows[counters.expired % capacity]
        if OPENING <= flow.state <= ANSWERED:
            if _is_unexpired(flow, counters.response_timeout, now, latest_time):
                deadline = flow.time + counters.response_timeout
                break
            resolve_pending_flow(ring, flow, True)
        counters.expired += 1
    while counters.needs_end_events and counters.ended < counters.expired:
        if counters.end_event_count >= _CHUNK_SIZE:
            return 0
        flow = ring.flows[counters.ended % capacity]
        if not flow.end_reported and _is_unexpired(flow, counters.end_event_delay, now, latest_time):
            return max(1, min(deadline, flow.time + counters.end_event_delay))
        emit_end_event(ring, flow)
        counters.ended += 1
    return max(1, deadline)


@kernel
def _run_expiry(ring: FlowRing, now: int, latest_time: int) -> int:
    return _expire_flows(ring, now, latest_time)


@kernel
def _track_records(ring: FlowRing, records: Records, tags: Array) -> int:
    """Process `records` until an event buffer is full. Return the number of records consumed."""
    counters = ring.counters[0]
    for index in range(len(records)):
        tags[index] = compute_flow_tag(ring.secret, records[index])
    deadline = 0
    for index in range(len(records)):
        if index + 2 * PREFETCH_DISTANCE_ROWS < len(records):
            prefetch_entry(ring.entries, tags[index + 2 * PREFETCH_DISTANCE_ROWS])
            prefetch(ring.flows, predict_row(ring.entries, tags[index + PREFETCH_DISTANCE_ROWS]))
        record: Row = records[index]
        _process_record(ring, record, tags[index])
        now = record.time
        latest_time = now
        counters.recent_times[counters.record_count & (CLOCK_WINDOW_SIZE - 1)] = now
        counters.record_count += 1
        if not deadline - MAX_END_EVENT_DELAY_MICROSECONDS <= now < deadline:
            for window_index in range(min(counters.record_count, CLOCK_WINDOW_SIZE)):
                now = min(now, counters.recent_times[window_index])
                latest_time = max(latest_time, counters.recent_times[window_index])
            if not deadline - MAX_END_EVENT_DELAY_MICROSECONDS <= now < deadline:
                deadline = _expire_flows(ring, now, latest_time)
        if counters.outcome_event_count >= _CHUNK_SIZE or counters.end_event_count >= _CHUNK_SIZE:
            return index + 1
    return len(records)


@kernel
def _is_one_way(counters: Array) -> bool:
    return is_feed_one_way(counters[0])


@kernel
def _index_flows(ring: FlowRing) -> None:
    for row in range(ring.counters[0].created):
        if ring.flows[row].state != FREE:
            ring.flows[row].tag = compute_flow_tag(ring.secret, ring.flows[row])
            insert_entry(ring.entries, ring.flows[row].tag, row)


@kernel
def _evict_flows(ring: FlowRing, start: int, end: int, now: int) -> None:
    """Evict the flows with sequence numbers in [`start`, `end`). Their events must fit in the buffers."""
    for sequence_number in range(start, end):
        _evict_flow(ring, sequence_number % len(ring.flows), now)


def allocate_event_buffers() -> Array:
    """Allocate the kernels' two event buffers. They are empty between calls, so one thread can share them."""
    return np.empty((2, _CHUNK_SIZE + _EVENTS_PER_RECORD), RECORD)


class FlowTable:
    """Tracks up to `capacity` flows. An attempt without a response times out after `answer_seconds`."""

    def __init__(
        self,
        capacity: int,
        answer_seconds: float,
        *,
        needs_end_events: int = 0,
        event_buffers: Array | None = None,
    ) -> None:
        self._flows = np.zeros(capacity, FLOW)
        self._index = HashIndex()
        self._counter_array = np.zeros(1, COUNTERS)
        self._counter_row = self._counter_array[0]
        self._counter_row["response_timeout"] = answer_seconds * SECOND
        self._counter_row["needs_end_events"] = needs_end_events
        self._counter_row["end_event_delay"] = MAX_END_EVENT_DELAY_MICROSECONDS
        self._counter_row["timeout_weight"] = 1
        self._outcome_buffer, self._end_buffer = (
            allocate_event_buffers() if event_buffers is None else event_buffers
        )
        self._relation_caches = allocate_caches()
        self._tags = np.empty(_CHUNK_SIZE, np.int64)
        self._pending_events: list[Events] = []

    @property
    def clock(self) -> int:
        return min(self._recent_times, default=0)

    @property
    def _recent_times(self) -> list[int]:
        return list(self._counter_row["recent_times"][: self._counter_row["record_count"]].tolist())

    @property
    def early_eviction_count(self) -> int:
        """The number of flows evicted before their response timeout."""
        return int(self._counter_row["early_eviction_count"])

    @property
    def is_one_way(self) -> bool:
        return _is_one_way(self._counter_array)

    def select_end_events(self, flags: int) -> None:
        self._counter_row["needs_end_events"] = flags

    def disable_end_deadline(self) -> None:
        """Emit an end event only when its flow closes or is evicted, so that its totals are final."""
        self._counter_row["end_event_delay"] = MAX_TIMESTAMP // 2

    def set_loss_rate(self, loss_rate: float) -> None:
        """Count only a fraction of timeouts as failures while `loss_rate` of the input is being lost.

        The weight is squared because loss also reduces the number of observed successes.
        """
        self._counter_row["timeout_weight"] = (1 - loss_rate) ** 2

    def track_records(self, records: Records) -> Events:
        while len(records):
            chunk = records[:_CHUNK_SIZE]
            self._index.reserve_rows(min(int(self._counter_row["created"]) + len(chunk), len(self._flows)))
            consumed_count = _track_records(self._build_ring(), chunk, self._tags)
            records = records[consumed_count:]
            self._drain_event_buffers()
        if self._counter_row["two_way"] + self._counter_row["one_way"] > _DIRECTION_WINDOW_FLOWS:
            self._counter_row["two_way"] //= 2
            self._counter_row["one_way"] //= 2
        return self._advance_clock(self.clock)

    def advance_idle_time(self, seconds: float) -> Events:
        """Advance the clock to `seconds` after the last record, and return the resulting events."""
        last_index = (self._counter_row["record_count"] - 1) % CLOCK_WINDOW_SIZE
        last_time = int(self._counter_row["recent_times"][last_index])
        return self._advance_clock(last_time + int(seconds * SECOND))

    def flush(self) -> Events:
        return self._advance_clock(MAX_TIMESTAMP)

    def reduce_capacity(self, capacity: int) -> Events:
        """Keep the newest `capacity` flows. Return the outstanding events of the evicted ones."""
        created_count = int(self._counter_row["created"])
        first_retained = max(created_count - capacity, 0)
        step = _CHUNK_SIZE // _EVENTS_PER_RECORD
        for start in range(max(created_count - len(self._flows), 0), first_retained, step):
            _evict_flows(self._build_ring(), start, min(start + step, first_retained), self.clock)
            self._drain_event_buffers()
        self._flows = copy_ring_range(self._flows, first_retained, created_count, capacity)
        for name in ("created", "expired", "ended"):
            self._counter_row[name] = max(self._counter_row[name] - first_retained, 0)
        self._index = HashIndex()
        self._index.reserve_rows(created_count - first_retained)
        _index_flows(self._build_ring())
        return self._pop_pending_events()

    def save_state(self, max_count: int) -> dict[str, Any]:
        """Return the newest `max_count` flows, so that retries and pending timeouts survive a restart."""
        created_count = int(self._counter_row["created"])
        saved_count = min(max_count, len(self._flows), created_count)
        rows = np.arange(created_count - saved_count, created_count) % len(self._flows)
        flows = self._flows.take(rows)
        return {"flows": flows[flows["state"] != FREE], "recent": self._recent_times}

    def restore_state(self, saved: dict[str, Any]) -> None:
        flows = select_fields(saved["flows"][-len(self._flows) :], FLOW)
        self._flows[: len(flows)] = flows
        self._counter_row["created"] = len(flows)
        self._counter_row["published"] = flows["reported_as"].max(initial=0) + 1
        self._counter_row["record_count"] = len(saved["recent"])
        self._counter_row["recent_times"][: len(saved["recent"])] = saved["recent"]
        self._index.reserve_rows(len(flows))
        _index_flows(self._build_ring())

    def _build_ring(self) -> FlowRing:
        index = self._index
        return FlowRing(
            self._flows,
            index.entries,
            index.secret,
            self._counter_array,
            self._outcome_buffer,
            self._end_buffer,
            self._relation_caches,
        )

    def _advance_clock(self, now: int) -> Events:
        while not _run_expiry(self._build_ring(), now, max(self._recent_times, default=0)):
            self._drain_event_buffers()
        self._drain_event_buffers()
        return self._pop_pending_events()

    def _pop_pending_events(self) -> Events:
        batches = self._pending_events
        self._pending_events = []
        return Events(
            concatenate_rows([events.outcome_events for events in batches]),
            concatenate_rows([events.end_events for events in batches]),
        )

    def _drain_event_buffers(self) -> None:
        """Drain the kernels' event buffers into `_pending_events`."""
        outcome_count = int(self._counter_row["outcome_event_count"])
        end_count = int(self._counter_row["end_event_count"])
        if outcome_count or end_count:
            outcome_events = _copy_records(self._outcome_buffer[:outcome_count])
            end_events = _copy_records(self._end_buffer[:end_count])
            self._pending_events.append(Events(outcome_events, end_events))
            self._counter_row["published"] += outcome_count
            self._counter_row["outcome_event_count"] = 0
            self._counter_row["end_event_count"] = 0


def copy_ring_range(ring: Array, start: int, end: int, capacity: int) -> Array:
    """Return a ring of `capacity` rows that begins with the sequence numbers [`start`, `end`) of `ring`."""
    new_ring = np.zeros(capacity, ring.dtype)
    ring.take(np.arange(start, end) % len(ring), out=new_ring[: end - start], mode="clip")  # "raise" copies
    return new_ring


def _copy_records(records: Records) -> Records:
    """Copy `records` as raw bytes, which is faster than numpy's field-by-field copy."""
    return records.view(np.uint8).copy().view(RECORD) if len(records) else create_empty_records()
