"""Heuristics that infer the initiator and the outcome of a connection from its uniflows."""

from cisa.compiled.kernels import inline
from cisa.inputs.table.roles import FIRST_EPHEMERAL_PORT, SERVICE_PORTS, is_from_service_to_client, is_icmp
from cisa.records import (
    ACK,
    FIN,
    HAS_FLAGS,
    HAS_VOLUME,
    ICMP,
    IPV4_MAPPED,
    NO_EVIDENCE,
    PSH,
    RST,
    SAMPLED,
    SYN,
    TCP,
    Outcome,
    RecordType,
    Row,
)

_MAX_PROBE_PACKETS = 4
_MAX_HALF_OPEN_PACKETS = 2
_TCP_HEADER_BYTES = 20
_TCP_OPTIONS_AND_FRAME_BYTES = 40
_MIN_ESTABLISHED_SAMPLES = 3

_ICMP_REQUEST_TYPES = (8, 13, 15, 17)
_ICMP_REPLY_TYPES = (0, 14, 16, 18)
_ICMPV6_ECHO_REQUEST = 128
_ICMPV6_ECHO_REPLY = 129


@inline
def is_icmp_request(uniflow: Row) -> bool:
    if not is_icmp(uniflow):
        return False
    if uniflow.proto == ICMP:
        return bool(uniflow.src_port in _ICMP_REQUEST_TYPES)
    return bool(uniflow.src_port == _ICMPV6_ECHO_REQUEST)


@inline
def can_pair(uniflow: Row) -> bool:
    """Return whether `uniflow` can have a reverse direction. Dropped flows and ICMP errors cannot."""
    if uniflow.outcome == Outcome.DROPPED:
        return False
    if not is_icmp(uniflow) or is_icmp_request(uniflow):
        return True
    if uniflow.proto == ICMP:
        return bool(uniflow.src_port in _ICMP_REPLY_TYPES)
    return bool(uniflow.src_port == _ICMPV6_ECHO_REPLY)


@inline
def _is_mean_size_within(uniflow: Row, max_bytes: int) -> bool:
    """Return whether the mean packet size, excluding the IP header, is at most `max_bytes`."""
    is_ipv4 = uniflow.src_hi == 0 and uniflow.src_lo >> 32 == IPV4_MAPPED >> 32
    ip_header_bytes = 20 if is_ipv4 else 40
    return bool(uniflow.src_bytes <= uniflow.src_packets * (ip_header_bytes + max_bytes))


@inline
def _has_payload(uniflow: Row) -> bool:
    max_header_bytes = _TCP_HEADER_BYTES + _TCP_OPTIONS_AND_FRAME_BYTES
    return uniflow.src_packets > 0 and not _is_mean_size_within(uniflow, max_header_bytes)


@inline
def _is_syn_without_ack(uniflow: Row) -> bool:
    return bool(uniflow.flags & (SYN | ACK) == SYN)


@inline
def _is_reset_only(uniflow: Row) -> bool:
    if uniflow.marks & HAS_FLAGS:
        return bool(uniflow.flags & ~ACK == RST and uniflow.src_packets <= _MAX_PROBE_PACKETS)
    # Without flags, use the packet size: a SYN-ACK has TCP options and a reset has none.
    is_short = 0 < uniflow.src_packets <= _MAX_PROBE_PACKETS
    return bool(uniflow.proto == TCP and is_short and _is_mean_size_within(uniflow, _TCP_HEADER_BYTES))


@inline
def is_established(uniflow: Row) -> bool:
    """Return whether `uniflow` is part of an established TCP session, which must have a reverse direction."""
    is_past_handshake = uniflow.flags & ACK or uniflow.src_packets > _MAX_PROBE_PACKETS
    return bool(uniflow.proto == TCP and is_past_handshake and _has_payload(uniflow))


@inline
def _compute_initiator_score(uniflow: Row) -> int:
    """Pack the initiator indicators into bits, so that the first one that differs decides a comparison."""
    score = 0
    for indicator in (
        _is_syn_without_ack(uniflow) or is_icmp_request(uniflow),
        not _is_reset_only(uniflow),
        not is_from_service_to_client(uniflow),
        uniflow.src_port >= FIRST_EPHEMERAL_PORT,
    ):
        score = 2 * score + indicator
    return score


@inline
def is_initiator(uniflow: Row, reverse: Row) -> bool:
    """Return whether `uniflow` is the initiator's direction. It is if scores and start times are equal."""
    score = _compute_initiator_score(uniflow)
    reverse_score = _compute_initiator_score(reverse)
    if score != reverse_score:
        return score > reverse_score
    return bool(uniflow.time <= reverse.time)


@inline
def _infer_tcp_outcome(request: Row, response: Row) -> int:
    is_sampled = (request.marks | response.marks) & SAMPLED
    if _is_reset_only(response):
        is_probe = not _has_payload(request) and (_is_syn_without_ack(request) or not is_sampled)
        return Outcome.REFUSED.value if is_probe else Outcome.UNKNOWN.value
    is_short = 0 < request.src_packets <= _MAX_HALF_OPEN_PACKETS and not _has_payload(request)
    if _is_syn_without_ack(request) and is_short and not is_sampled and not request.flags & FIN:
        return Outcome.HALF_OPEN.value
    if not response.marks & HAS_FLAGS and response.src_packets == 1 and not _has_payload(response):
        return Outcome.UNKNOWN.value  # either a SYN-ACK, or a reset whose size includes padding
    return Outcome.ACCEPTED.value


@inline
def classify_pair(connection: Row, response: Row) -> None:
    """Convert `connection`, a copy of the initiator's uniflow, into the row for both directions."""
    outcome = _infer_tcp_outcome(connection, response) if connection.proto == TCP else Outcome.ACCEPTED.value
    if response.marks & HAS_VOLUME and response.src_packets == 0 and response.src_bytes == 0:
        outcome = Outcome.UNKNOWN.value  # Some firewalls export both directions of every session.
    is_backscatter = connection.flags & (SYN | ACK) == SYN | ACK and _is_reset_only(response)
    if is_backscatter:
        connection.form = RecordType.LOGGED.value
    else:
        connection.form = RecordType.BIDIRECTIONAL_FLOW.value
        connection.outcome = outcome or connection.outcome
    connection.marks |= response.marks & SAMPLED
    connection.dst_bytes = response.src_bytes
    connection.dst_packets = response.src_packets


@inline
def is_mostly_unpaired(counters: Row) -> bool:
    """Return whether most established sessions miss one direction, as with one-way export or sampling."""
    return bool(
        counters.established_count >= _MIN_ESTABLISHED_SAMPLES
        and 2 * counters.established_paired_count < counters.established_count
    )


@inline
def _is_unanswered(uniflow: Row, counters: Row, timed_out: bool) -> bool:
    """Return whether the missing reverse direction is reliable evidence that there was no response."""
    if uniflow.marks & SAMPLED:
        return False
    if _is_syn_without_ack(uniflow):
        # An answered SYN is followed by an ACK. Sampling can drop that ACK, but then also drops most SYNs.
        are_syns_exported = bool(2 * counters.established_syn_count >= counters.established_count)
        return not is_mostly_unpaired(counters) or are_syns_exported
    return bool(timed_out and counters.pair_count > 0 and not is_mostly_unpaired(counters))


@inline
def _is_explained_by_loss(uniflow: Row, counters: Row) -> bool:
    """Return true for a share of unanswered uniflows that grows with the loss rate, as the flow table does.

    A lone SYN has failed whatever the response was, so loss never explains it.
    """
    if _is_syn_without_ack(uniflow) or counters.recent_lost_count < 1:
        return False
    received_share = counters.recent_received_count / (
        counters.recent_received_count + counters.recent_lost_count
    )
    counters.timeout_credit += received_share**2
    if counters.timeout_credit < 1:
        return True
    counters.timeout_credit -= 1
    return False


@inline
def _is_accepted_client_flow(uniflow: Row) -> bool:
    is_past_handshake = (
        uniflow.flags & ACK
        and uniflow.flags & (PSH | FIN)
        and (uniflow.flags & SYN or uniflow.marks & SAMPLED)
    )
    return bool(is_past_handshake and SERVICE_PORTS[uniflow.dst_port] and not SERVICE_PORTS[uniflow.src_port])


@inline
def classify_unpaired(uniflow: Row, counters: Row, timed_out: bool) -> None:
    """Convert an unpaired uniflow into a connection, or into a LOGGED row if it may be a reply."""
    uniflow.form = RecordType.LOGGED.value
    is_short = uniflow.src_packets <= _MAX_PROBE_PACKETS
    # Cloud logs report every ICMP type as 0. Their filters are stateful, so an unpaired flow is not a reply.
    is_untyped_icmp = uniflow.proto == ICMP and uniflow.src_port == 0 and uniflow.outcome != Outcome.UNKNOWN
    if uniflow.outcome == Outcome.DROPPED:
        if is_untyped_icmp:
            uniflow.form = RecordType.BIDIRECTIONAL_FLOW.value
        return
    if is_icmp(uniflow):
        is_probe = is_icmp_request(uniflow) or is_untyped_icmp
    elif uniflow.marks & HAS_FLAGS:
        is_probe = (
            not uniflow.flags & (ACK | RST)
            and not _has_payload(uniflow)
            and (is_short or _is_syn_without_ack(uniflow))
        )
    else:
        is_probe = (
            is_short
            and not is_from_service_to_client(uniflow)
            and not (uniflow.proto == TCP and _has_payload(uniflow))
        )
    if is_probe:
        uniflow.form = RecordType.BIDIRECTIONAL_FLOW.value
        if not _is_unanswered(uniflow, counters, timed_out):
            return
        if _is_explained_by_loss(uniflow, counters):
            uniflow.marks |= NO_EVIDENCE
        else:
            uniflow.outcome = Outcome.UNANSWERED.value
    elif _is_accepted_client_flow(uniflow):
        uniflow.form = RecordType.BIDIRECTIONAL_FLOW.value
        uniflow.outcome = Outcome.ACCEPTED.value
        # Sampling may have dropped the SYN, and this success must count against unanswered SYNs.
        uniflow.flags |= SYN
    elif uniflow.marks & SAMPLED and uniflow.flags & ACK:
        uniflow.marks |= NO_EVIDENCE
    elif is_mostly_unpaired(counters):
        uniflow.marks |= SAMPLED  # the missing direction is no evidence of a flood
