"""The flow state machine: transitions on each record type, and outcomes on timeout."""

import numpy as np

from cisa.compiled.kernels import inline
from cisa.inputs.table.opening import append_packet_symbol
from cisa.inputs.table.progress import COUNTS_RESTARTED, emit_progress_event, is_progress_due, restart_counts
from cisa.inputs.table.related import has_traceroute_ttl, is_search_reply, record_neighbour, relate_attempt
from cisa.inputs.table.ring import (
    ANSWERED,
    CONTINUED,
    ENDED,
    OPENING,
    RESOLVED,
    EndEvents,
    FlowRing,
    close_flow,
    copy_record,
    copy_volume,
    emit_outcome_event,
    swap_endpoints,
)
from cisa.inputs.table.roles import AMBIGUOUS, CONTACT, REPLY, classify_role, get_control_flags, opens_tcp
from cisa.records import (
    ACK,
    ADDRESS_RESOLUTION,
    CLOSING,
    FIN,
    HAS_DURATION,
    HAS_VOLUME,
    HOUR,
    INCIDENTAL_PORT,
    NO_EVIDENCE,
    PAYLOAD,
    RST,
    SAMPLED,
    SECOND,
    SYN,
    TCP,
    URG,
    WEAK,
    Outcome,
    RecordType,
    Row,
)

# Records with the same addresses and ports within this window are one attempt.
RETRY_WINDOW_MICROSECONDS = 45 * SECOND
IDLE_TIMEOUT_MICROSECONDS = 120 * SECOND
OPEN_TCP_IDLE_TIMEOUT_MICROSECONDS = HOUR
MAX_PROBE_PACKETS = 4  # more packets without a handshake are a stream, such as syslog or RTP
MIN_ONE_WAY_FLOWS = 3

_MAX_VOLUME = (1 << 32) - 1
_MAX_ANOMALY_COUNT = 255
_INITIATOR_FINISHED = 1
_RESPONDER_FINISHED = 2
_BOTH_FINISHED = _INITIATOR_FINISHED | _RESPONDER_FINISHED


@inline
def is_feed_one_way(counters: Row) -> bool:
    return bool(counters.one_way >= MIN_ONE_WAY_FLOWS and counters.one_way > 2 * counters.two_way)


@inline
def _has_failed(flow: Row) -> bool:
    return bool(Outcome.REFUSED.value <= flow.outcome <= Outcome.DROPPED.value)


@inline
def _started_with_syn(flow: Row) -> bool:
    return bool(flow.proto == TCP and flow.flags & (SYN | ACK) == SYN)


@inline
def _is_idle(flow: Row, now: int) -> bool:
    is_open_tcp = flow.proto == TCP and flow.state == RESOLVED and not _has_failed(flow)
    last_activity_time = flow.time + np.int64(flow.duration * SECOND)
    return bool(
        now - last_activity_time
        > (OPEN_TCP_IDLE_TIMEOUT_MICROSECONDS if is_open_tcp else IDLE_TIMEOUT_MICROSECONDS)
    )


@inline
def is_new_connection(flow: Row, record: Row, is_forward: bool) -> bool:
    """Return whether `record`, which has the addresses and ports of `flow`, starts another connection."""
    if record.form == RecordType.ICMP_EMBEDDED:
        return False
    if record.marks & CLOSING and flow.state != ENDED and flow.form != RecordType.PACKET:
        return False
    elapsed = abs(record.time - flow.time)
    if record.form == RecordType.BIDIRECTIONAL_FLOW:
        return bool(elapsed > RETRY_WINDOW_MICROSECONDS)
    if opens_tcp(record):
        is_retransmission = is_forward and get_control_flags(record) == get_control_flags(flow)
        is_completed = (
            flow.outcome == Outcome.ACCEPTED and flow.state == ENDED and flow.form == RecordType.PACKET
        )
        return bool(not is_retransmission or is_completed or elapsed > RETRY_WINDOW_MICROSECONDS)
    if elapsed <= RETRY_WINDOW_MICROSECONDS:
        return False
    is_retry = is_forward and _has_failed(flow) and (flow.proto != TCP or not _started_with_syn(flow))
    return bool(is_retry or record.time < flow.time or _is_idle(flow, record.time))


@inline
def init_flow(ring: FlowRing, flow: Row, record: Row) -> None:
    """Initialise `flow` from its first record, and emit its outcome if no response is awaited."""
    copy_record(flow, record)
    flow.reported_as = -1
    flow.finished = 0
    flow.end_reported = False
    if record.marks & ADDRESS_RESOLUTION:
        flow.end_reported = True  # it is not a connection, so it has no end event
        record_neighbour(ring.relation_caches, record)
    role = REPLY if is_search_reply(ring.relation_caches, record) else classify_role(record)
    if role in (CONTACT, AMBIGUOUS):
        relate_attempt(ring.relation_caches, flow)
    if role == AMBIGUOUS:
        flow.marks |= WEAK
    elif role != CONTACT:
        flow.marks |= NO_EVIDENCE
    if record.form == RecordType.PACKET:
        flow.marks |= HAS_VOLUME | HAS_DURATION
        flow.urgent = record.flags & URG != 0
        if role in (CONTACT, AMBIGUOUS):
            if ring.counters[0].needs_end_events & EndEvents.ALL.value:
                append_packet_symbol(flow, record, True)
            flow.state = OPENING
            return
        if role == REPLY:
            swap_endpoints(flow)
    elif record.marks & SAMPLED and record.outcome == Outcome.UNANSWERED:
        flow.outcome = Outcome.UNKNOWN.value
    flow.state = RESOLVED
    emit_outcome_event(ring, flow, flow.outcome)
    if record.form == RecordType.LOGGED or record.marks & CLOSING:
        close_flow(ring, flow)


@inline
def _count_packet(flow: Row, packet: Row, is_forward: bool) -> None:
    flow.duration = max(flow.duration, np.float32((packet.time - flow.time) * (1 / SECOND)))
    flow.urgent = min(flow.urgent + (packet.flags & URG != 0), _MAX_ANOMALY_COUNT)
    flow.wrong_fragments = min(flow.wrong_fragments + packet.wrong_fragments, _MAX_ANOMALY_COUNT)
    if is_forward:
        flow.src_packets = min(flow.src_packets + 1, _MAX_VOLUME)
        flow.src_bytes = min(np.int64(flow.src_bytes) + packet.src_bytes, _MAX_VOLUME)
    else:
        flow.dst_packets = min(flow.dst_packets + 1, _MAX_VOLUME)
        flow.dst_bytes = min(np.int64(flow.dst_bytes) + packet.src_bytes, _MAX_VOLUME)


@inline
def _apply_response(ring: FlowRing, flow: Row, packet: Row) -> None:
    """Resolve `flow` from the responder's first packet."""
    counters = ring.counters[0]
    if flow.proto == TCP:
        counters.two_way += 1
        if flow.state == CONTINUED:
            counters.one_way -= 1
    if packet.flags & RST:
        if flow.state <= CONTINUED:
            flow.state = RESOLVED
            emit_outcome_event(ring, flow, Outcome.REFUSED.value)
        return
    if flow.proto == TCP and not _started_with_syn(flow):
        flow.marks |= NO_EVIDENCE  # it was open before the capture began
    flow.state = ANSWERED if flow.state == OPENING and packet.flags & SYN else RESOLVED
    emit_outcome_event(ring, flow, Outcome.ACCEPTED.value)


@inline
def apply_packet(ring: FlowRing, flow: Row, packet: Row, is_forward: bool) -> None:
    """Update `flow` with a captured packet."""
    reports_progress = flow.end_reported and flow.state == RESOLVED and not flow.marks & ADDRESS_RESOLUTION
    if reports_progress and not flow.finished & COUNTS_RESTARTED:
        restart_counts(flow)
    previous_duration = flow.duration
    _count_packet(flow, packet, is_forward)
    if flow.opening:
        append_packet_symbol(flow, packet, is_forward)
    is_plain_ack = packet.flags & (SYN | ACK | RST) == ACK
    if not is_forward and flow.outcome < Outcome.HALF_OPEN.value:
        if not flow.marks & NO_EVIDENCE:
            _apply_response(ring, flow, packet)
        elif is_plain_ack and flow.flags & SYN and flow.src_packets == 0 and flow.dst_packets == 2:
            ring.counters[0].one_way += 1  # the server continues, but no client packet is seen
    elif is_forward and is_plain_ack and flow.state == ANSWERED:
        flow.state = RESOLVED
    elif is_forward and is_plain_ack and flow.state <= CONTINUED:
        flow.marks |= packet.marks & PAYLOAD
        if flow.state == OPENING and _started_with_syn(flow):
            flow.state = CONTINUED
            ring.counters[0].one_way += 1
    if packet.flags & FIN:
        flow.finished |= _INITIATOR_FINISHED if is_forward else _RESPONDER_FINISHED
    is_closing = packet.flags & RST != 0 or flow.finished & _BOTH_FINISHED == _BOTH_FINISHED
    if reports_progress and (is_closing or is_progress_due(flow, previous_duration)):
        emit_progress_event(ring, flow)
    if flow.state == RESOLVED and is_closing:
        close_flow(ring, flow)


@inline
def apply_icmp_error(ring: FlowRing, flow: Row, embedded: Row) -> None:
    """Apply an ICMP error that embeds a packet of `flow`, if that flow still awaits a response."""
    if flow.state != OPENING:
        return
    if embedded.outcome == Outcome.REFUSED:
        emit_outcome_event(ring, flow, Outcome.REFUSED.value)
        close_flow(ring, flow)
    elif has_traceroute_ttl(flow):
        flow.marks |= WEAK | INCIDENTAL_PORT  # its TTL expired before it reached the target


@inline
def apply_log_record(ring: FlowRing, flow: Row, record: Row, is_forward: bool) -> None:
    """Update `flow` with another log record: a retry, another rule's match, the response or the teardown."""
    outcome = record.outcome
    if record.form == RecordType.LOGGED and not is_forward:
        is_answered = flow.outcome <= Outcome.PERMITTED.value and record.outcome != Outcome.DROPPED
        if not is_answered:
            outcome = Outcome.UNKNOWN.value
        elif record.flags & RST:
            outcome = Outcome.REFUSED.value
        else:
            outcome = Outcome.ACCEPTED.value
    elif record.form == RecordType.LOGGED and get_control_flags(record) != get_control_flags(flow):
        outcome = Outcome.UNKNOWN.value  # the firewall's action on a later packet does not apply to the first
    if record.count > 1 and is_forward and outcome == record.outcome:
        flow.reported_as = -1
        flow.count = record.count
        emit_outcome_event(ring, flow, max(outcome, flow.outcome))
    elif outcome > flow.outcome:
        emit_outcome_event(ring, flow, outcome)
    flow.duration = max(flow.duration, record.duration, np.float32((record.time - flow.time) / SECOND))
    if record.marks & CLOSING and flow.state >= RESOLVED:
        if is_forward:
            is_volume_unreported = flow.end_reported and not flow.marks & HAS_VOLUME
            copy_volume(flow, record)
            flow.marks |= record.marks & (HAS_VOLUME | HAS_DURATION)
            if is_volume_unreported and flow.marks & HAS_VOLUME:
                emit_progress_event(ring, flow)
        close_flow(ring, flow)


@inline
def _get_timeout_outcome(counters: Row, flow: Row) -> int:
    """Return the outcome of an attempt that received no response."""
    if not _started_with_syn(flow):
        if flow.src_packets > MAX_PROBE_PACKETS or (flow.proto == TCP and flow.marks & PAYLOAD):
            flow.marks |= NO_EVIDENCE
            return Outcome.UNKNOWN.value
        if is_feed_one_way(counters):
            return Outcome.UNKNOWN.value
    counters.timeout_credit += counters.timeout_weight
    if counters.timeout_credit < 1:
        flow.marks |= NO_EVIDENCE  # the response may have been lost in capture
        return Outcome.UNKNOWN.value
    counters.timeout_credit -= 1
    return Outcome.UNANSWERED.value


@inline
def resolve_pending_flow(ring: FlowRing, flow: Row, has_timed_out: bool) -> None:
    """Emit the outcome of a pending `flow`. If `has_timed_out` is false, a missing response is no failure."""
    counters = ring.counters[0]
    if flow.state == OPENING:
        outcome = _get_timeout_outcome(counters, flow) if has_timed_out else Outcome.UNKNOWN.value
    elif flow.state == CONTINUED:
        # A bare ACK does not prove acceptance, or a scanner could send one after each SYN.
        is_accepted = flow.marks & PAYLOAD or is_feed_one_way(counters)
        outcome = Outcome.ACCEPTED.value if is_accepted else Outcome.UNKNOWN.value
    elif flow.state == ANSWERED:
        outcome = Outcome.HALF_OPEN.value
    else:
        return
    emit_outcome_event(ring, flow, outcome)
    flow.state = RESOLVED
    if outcome in (Outcome.UNANSWERED.value, Outcome.HALF_OPEN.value):
        close_flow(ring, flow)
