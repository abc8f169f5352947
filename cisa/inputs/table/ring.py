"""Flow storage: a ring buffer in arrival order, with a direction-independent hash index.

A new flow evicts the oldest, so a flood cannot exhaust the table, and flows that await a response expire
in one pass over adjacent rows.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cisa.compiled.index import compute_tag
from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import inline
from cisa.inputs.table.related import relate_outcome
from cisa.inputs.table.roles import is_icmp
from cisa.records import CLOSED, RECORD_FIELDS, REVISION, TCP, Array, Outcome, Row

# Flow states. Checkpoints store these values.
FREE = 0
OPENING = 1  # awaiting a response
CONTINUED = 2  # the initiator continued as if answered, but no response was seen
ANSWERED = 3  # a SYN-ACK was seen; waiting for the handshake's last ACK
RESOLVED = 4  # the outcome was reported
ENDED = 5  # closed, but retained so that its late packets are recognised

CLOCK_WINDOW_SIZE = 4  # the clock is the minimum of this many timestamps; must be a power of two

FLOW = np.dtype(
    [
        ("reported_as", "i8"),  # sequence number of its outcome event, or -1
        ("tag", "i4"),
        ("state", "u1"),
        ("finished", "u1"),  # FIN seen: 1 from the initiator, 2 from the responder
        ("end_reported", "?"),
        *RECORD_FIELDS,  # last, or numba would treat a flow as a subtype of a record
    ],
    align=True,
)

COUNTERS = np.dtype(
    [
        ("created", "i8"),
        ("expired", "i8"),  # every flow created before this one has an outcome
        ("ended", "i8"),  # every flow created before this one has an end event
        ("recent_times", "i8", CLOCK_WINDOW_SIZE),  # timestamps of the last records
        ("record_count", "i8"),
        ("early_eviction_count", "i8"),  # flows evicted before their response timeout
        ("published", "i8"),  # outcome events in earlier batches
        ("outcome_event_count", "i8"),
        ("end_event_count", "i8"),
        ("needs_end_events", "i8"),  # `EndEvents` flags
        ("end_event_delay", "i8"),  # microseconds from a flow's start to its end event, at most
        ("response_timeout", "i8"),  # microseconds
        ("two_way", "i8"),  # recent TCP flows seen in both directions
        ("one_way", "i8"),  # recent TCP flows that continued with one direction missing
        ("one_sided_count", "i8"),  # packets that were candidates for a volume sample
        ("timeout_weight", "f8"),  # the fraction of timeouts that count as failures
        ("timeout_credit", "f8"),  # accumulated weight; each counted failure subtracts 1
    ]
)


class EndEvents(IntEnum):
    """Bit flags that select end events. As a flag, True stands for ALL."""

    NONE = 0
    ALL = 1  # one for every connection
    SESSIONS = 2  # none for failed TCP attempts, which dominate scans and floods; plus progress events


class FlowRing(NamedTuple):
    """The arrays of a flow table, grouped as one kernel argument."""

    flows: Array
    entries: Array
    secret: Array
    counters: Array
    outcome_buffer: Array
    end_buffer: Array
    relation_caches: Array  # see related.py


@inline
def _get_key_ports(record: Row) -> tuple[int, int]:
    """Return the ports of the flow key. For ICMP, both are the echo identifier."""
    if is_icmp(record):
        return record.ident, record.ident
    return record.src_port, record.dst_port


@inline
def compute_flow_tag(secret: Array, record: Row) -> int:
    """Hash the flow key of `record`. Both directions have the same tag."""
    src_port, dst_port = _get_key_ports(record)
    src_hash = mix_hash(record.src_hi ^ secret[0], record.src_lo ^ secret[1]) + src_port
    dst_hash = mix_hash(record.dst_hi ^ secret[0], record.dst_lo ^ secret[1]) + dst_port
    return compute_tag(secret, min(src_hash, dst_hash), max(src_hash, dst_hash), record.proto)


@inline
def matches_forward(flow: Row, record: Row) -> bool:
    return bool(
        flow.src_lo == record.src_lo
        and flow.dst_lo == record.dst_lo
        and flow.src_hi == record.src_hi
        and flow.dst_hi == record.dst_hi
        and flow.proto == record.proto
        and _get_key_ports(flow) == _get_key_ports(record)
    )


@inline
def matches_reverse(flow: Row, record: Row) -> bool:
    src_port, dst_port = _get_key_ports(record)
    return bool(
        flow.src_lo == record.dst_lo
        and flow.dst_lo == record.src_lo
        and flow.src_hi == record.dst_hi
        and flow.dst_hi == record.src_hi
        and flow.proto == record.proto
        and _get_key_ports(flow) == (dst_port, src_port)
    )


@inline
def copy_record(destination: Row, record: Row) -> None:
    destination.time = record.time
    destination.duration = record.duration
    destination.count = record.count
    destination.src_hi = record.src_hi
    destination.src_lo = record.src_lo
    destination.src_port = record.src_port
    destination.dst_hi = record.dst_hi
    destination.dst_lo = record.dst_lo
    destination.dst_port = record.dst_port
    destination.proto = record.proto
    destination.ident = record.ident
    destination.flags = record.flags
    destination.ttl = record.ttl
    destination.marks = record.marks
    destination.outcome = record.outcome
    destination.form = record.form
    destination.input = record.input
    copy_volume(destination, record)


@inline
def copy_volume(destination: Row, record: Row) -> None:
    destination.src_bytes = record.src_bytes
    destination.dst_bytes = record.dst_bytes
    destination.src_packets = record.src_packets
    destination.dst_packets = record.dst_packets
    destination.urgent = record.urgent
    destination.wrong_fragments = record.wrong_fragments
    destination.opening = record.opening


@inline
def swap_endpoints(flow: Row) -> None:
    flow.src_hi, flow.dst_hi = flow.dst_hi, flow.src_hi
    flow.src_lo, flow.dst_lo = flow.dst_lo, flow.src_lo
    flow.src_bytes, flow.dst_bytes = flow.dst_bytes, flow.src_bytes
    flow.src_packets, flow.dst_packets = flow.dst_packets, flow.src_packets
    if not is_icmp(flow):
        flow.src_port, flow.dst_port = flow.dst_port, flow.src_port


@inline
def emit_outcome_event(ring: FlowRing, flow: Row, outcome: int) -> None:
    """Emit the outcome event of `flow`, or revise it. An unpublished event is revised in place."""
    counters = ring.counters[0]
    flow.outcome = outcome
    if flow.reported_as < 0:
        relate_outcome(ring.relation_caches, flow, outcome)
    elif flow.reported_as >= counters.published:
        ring.outcome_buffer[flow.reported_as - counters.published].outcome = outcome
        return
    event = ring.outcome_buffer[counters.outcome_event_count]
    copy_record(event, flow)
    if flow.reported_as >= 0:
        event.marks |= REVISION
    flow.reported_as = counters.published + counters.outcome_event_count
    counters.outcome_event_count += 1


@inline
def emit_end_event(ring: FlowRing, flow: Row) -> None:
    counters = ring.counters[0]
    if counters.needs_end_events and not flow.end_reported:
        is_failed_tcp = flow.proto == TCP and Outcome.REFUSED.value <= flow.outcome <= Outcome.HALF_OPEN.value
        if counters.needs_end_events & EndEvents.ALL.value or not is_failed_tcp:
            copy_record(ring.end_buffer[counters.end_event_count], flow)
            counters.end_event_count += 1
        flow.end_reported = True


@inline
def close_flow(ring: FlowRing, flow: Row) -> None:
    flow.marks |= CLOSED
    emit_end_event(ring, flow)
    flow.state = ENDED
