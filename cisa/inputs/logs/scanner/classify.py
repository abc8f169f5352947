"""Conversion of a parsed line to a record. All text formats get their record type and outcome here."""

from cisa.compiled.kernels import inline
from cisa.inputs.logs.fields import (
    ABSENT,
    ANSWERED,
    BAD_ADDRESS,
    BAD_COLUMNS,
    BAD_OUTCOME,
    BAD_PORT,
    BAD_PROTOCOL,
    CAPTURED,
    CONNECTION,
    DENY,
    ENDED,
    FIELD_INDICES,
    HAS_TCP_FLAGS,
    HIDES_ACK,
    ICMP_IN_PORTS,
    ICMP_IN_SRC_PORT,
    IGNORE_LINE,
    IGNORED,
    INFERS_SYN,
    INSPECTED,
    INVALID,
    IP_BYTE_COUNTERS,
    LINK_MULTICAST,
    MIDSTREAM,
    MISSING_COLUMNS,
    MIXED_EVENTS,
    OMITS_ACK,
    PARSED,
    PERMIT,
    REJECT,
    REPLY_SHIFT,
    REQUIRES_KEYWORD,
    RESET,
    RESET_BY_SOURCE,
    SAMPLED_FLOW,
    UNANSWERED,
    UNESTABLISHED,
    UNIDIRECTIONAL,
    UNKNOWN_DIRECTION,
    VERDICT_MASK,
)
from cisa.inputs.logs.names import NAMED_ICMP_TYPE, NOT_IP, UNKNOWN_ICMP_TYPE
from cisa.inputs.table.ring import swap_endpoints
from cisa.inputs.table.roles import FIRST_EPHEMERAL_PORT, SERVICE_PORTS, is_from_service_to_client
from cisa.records import (
    ACK,
    BROADCAST,
    CLOSING,
    HAS_DURATION,
    HAS_FLAGS,
    HAS_TTL,
    HAS_VOLUME,
    ICMP,
    ICMPV6,
    PAYLOAD,
    PSH,
    RST,
    SAMPLED,
    SCTP,
    SECOND,
    SYN,
    TCP,
    UDP,
    Outcome,
    RecordType,
    Row,
)

_KIND_BIT = 1 << FIELD_INDICES["kind"]
_PROTO_BIT = 1 << FIELD_INDICES["proto"]
_DST_PORT_BIT = 1 << FIELD_INDICES["dst_port"]

_ECHO_REPLY = 0
_ECHO_REQUEST = 8
_ECHO_REQUEST_V6 = 128
_ECHO_REPLY_V6 = 129

_IPV4_HEADER_BYTES = 20
_IPV6_HEADER_BYTES = 40
_UDP_HEADER_BYTES = 8
_MAX_TCP_HEADER_BYTES = 60
_MAX_RESET_BYTES = 60  # a TCP reset as an IPv6 packet, or as a padded Ethernet frame
_MAX_SYN_ATTEMPTS = 3
_MAX_HANDSHAKE_BYTES = 240  # of one direction: three SYNs or resets, with options, in IPv6
# The sizes of an IPv4 SYN with the common option sets. Without payload, other segments have 40 or 52 bytes.
_SYN_SIZES = (44, 48, 60, 64)
_MAX_SYN_BYTES = max(_SYN_SIZES)
_ETHERNET_HEADER_BYTES = 14


@inline
def _merge_alternative_fields(line: Row) -> None:
    """Copy each value that has an alternative field to its main field."""
    if line.packet_src_ip >= 0 or line.src_endpoint >= 0:
        line.src_ip = 0
    if line.packet_dst_ip >= 0 or line.dst_endpoint >= 0:
        line.dst_ip = 0
    if 0 <= line.proto_number <= 0xFF:
        line.proto = line.proto_number
    if line.duration_ms >= 0:
        line.duration = _clamp_to_uint32(line.duration_ms) * 1000


@inline
def validate_line(line: Row, field_mask: int) -> int:
    """Return the parse status of `line`, and default its protocol if the format does not provide one.

    `field_mask` has one bit for each field that the line's format declares.
    """
    _merge_alternative_fields(line)
    if (
        line.line_flags & IGNORE_LINE
        or line.proto == NOT_IP
        or (field_mask & _KIND_BIT and line.kind == ABSENT)
    ):
        return IGNORED
    if line.line_flags & MIXED_EVENTS and ABSENT in (
        line.src_ip,
        line.dst_ip,
        max(line.proto, line.dst_port),
    ):
        return IGNORED
    if line.src_ip < 0 or line.dst_ip < 0:
        return BAD_ADDRESS
    if line.line_flags & MISSING_COLUMNS:
        return BAD_COLUMNS
    if line.line_flags & REQUIRES_KEYWORD and max(line.action, line.state) < 0:
        if line.line_flags & MIXED_EVENTS:
            return IGNORED
        if min(line.action, line.state) == INVALID:
            return BAD_OUTCOME
    if line.proto == ABSENT and (line.line_flags & MIXED_EVENTS or not field_mask & _PROTO_BIT):
        line.proto = TCP if line.dst_port >= 0 else 0
    if not 0 <= line.proto <= 0xFF:
        return BAD_PROTOCOL
    if min(line.src_port, line.dst_port) == INVALID or max(line.src_port, line.dst_port) > 0xFFFF:
        return BAD_PORT
    if field_mask & _DST_PORT_BIT and line.dst_port == ABSENT and line.proto in (TCP, UDP):
        return BAD_PORT
    return PARSED


@inline
def _is_missing_syn(line: Row) -> bool:
    """Return whether the source's TCP flags are logged and do not include SYN."""
    return bool(line.proto == TCP and line.line_flags & HAS_TCP_FLAGS and not line.line_flags & SYN)


@inline
def _is_midstream(line: Row) -> bool:
    return bool(line.line_flags & MIDSTREAM and line.proto in (TCP, UDP, SCTP))


@inline
def _is_reset_only_reply(line: Row) -> bool:
    """Return whether the reply counters are small enough to consist of TCP resets alone."""
    if line.dst_packets < 0:
        return bool(line.dst_bytes <= _MAX_RESET_BYTES and line.total_packets <= 2)
    max_reset_count = min(max(line.src_packets, 1), _MAX_SYN_ATTEMPTS)
    return bool(line.dst_packets <= max_reset_count and line.dst_bytes <= _MAX_RESET_BYTES * line.dst_packets)


@inline
def _has_exchanged_data(line: Row) -> bool:
    """Return whether the counters show a completed TCP handshake, or payload in both directions."""
    if line.proto not in (TCP, UDP):
        return False
    if line.proto == TCP and min(line.src_packets, line.dst_packets) >= 0:
        return bool(line.src_packets > 2 and line.dst_packets > 0 and not _is_reset_only_reply(line))
    if line.proto == UDP and line.line_flags & DENY and min(line.src_packets, line.dst_packets) > 0:
        return True
    return bool(min(line.src_bytes, line.dst_bytes) > _MAX_HANDSHAKE_BYTES or line.payload_bytes > 0)


@inline
def _is_client_port(port: int, peer_port: int) -> bool:
    """Return whether the port numbers alone identify `port` as the initiator's."""
    if min(port, peer_port) < 0 or SERVICE_PORTS[port]:
        return False
    return bool(SERVICE_PORTS[peer_port] or peer_port < FIRST_EPHEMERAL_PORT <= port)


@inline
def _infer_tcp_outcome(line: Row) -> Outcome:
    """Return the outcome that TCP-specific evidence implies, or UNKNOWN."""
    line_flags = line.line_flags
    reply_flags = line_flags >> REPLY_SHIFT
    if reply_flags & SYN:
        return Outcome.ACCEPTED if line_flags & ACK or not line_flags & SYN else Outcome.HALF_OPEN
    if line_flags & ANSWERED or line.payload_bytes > 0:
        return Outcome.ACCEPTED
    if (reply_flags & RST and not reply_flags & PSH) or (line_flags & RESET and _is_reset_only_reply(line)):
        return Outcome.REFUSED
    # A connection that ended before the source sent a third packet carried no data.
    if line_flags & ENDED and 0 < line.dst_packets <= line.src_packets <= 2:
        return Outcome.REFUSED if line.src_packets == 1 else Outcome.HALF_OPEN
    if line_flags & ENDED and line_flags & IP_BYTE_COUNTERS and line.dst_packets < 0:
        is_one_segment_each = 0 < line.dst_bytes <= _MAX_RESET_BYTES and 0 < line.src_bytes <= _MAX_SYN_BYTES
        return Outcome.REFUSED if is_one_segment_each else Outcome.UNKNOWN
    return Outcome.UNKNOWN


@inline
def _infer_outcome(line: Row) -> Outcome:
    line_flags = line.line_flags
    if line_flags & (DENY | REJECT):
        return Outcome.REFUSED if line_flags & REJECT else Outcome.DROPPED
    if _is_midstream(line):
        return Outcome.UNKNOWN
    if line.proto == TCP and line_flags & (SYN | ACK) == SYN | ACK and line.dst_packets == 0:
        # The source continued after its SYN, so the sensor may see only one direction.
        # An ACK without data is not sufficient evidence.
        return Outcome.ACCEPTED if line_flags & PSH else Outcome.UNKNOWN
    if line_flags & UNANSWERED and not line_flags & ANSWERED:
        return Outcome.UNANSWERED
    if line_flags & UNESTABLISHED and line.proto != TCP and line.dst_packets > 0:
        return Outcome.REFUSED
    tcp_outcome = _infer_tcp_outcome(line) if line.proto == TCP else Outcome.UNKNOWN
    if tcp_outcome != Outcome.UNKNOWN:
        return tcp_outcome
    if line_flags & (ANSWERED | RESET) or line.dst_packets > 0 or line.dst_bytes > 0:
        return Outcome.ACCEPTED
    has_no_reply = line.dst_packets == 0 or line.dst_bytes == 0
    if line_flags & ENDED and has_no_reply and max(line.src_packets, line.src_bytes) > 0:
        return Outcome.UNANSWERED
    return Outcome.PERMITTED if line_flags & PERMIT else Outcome.UNKNOWN


@inline
def _infer_record_type(line: Row) -> RecordType:
    if line.line_flags & CAPTURED:
        return RecordType.PACKET
    is_unidirectional = line.line_flags & UNIDIRECTIONAL
    if is_unidirectional and line.proto == ICMP and line.icmp_type < 0:
        return RecordType.UNIDIRECTIONAL_FLOW  # The pairer has rules for the untyped ICMP of cloud logs.
    if line.line_flags & (DENY | REJECT):  # A firewall also denies late replies, so the initiator is unknown.
        return RecordType.LOGGED
    if is_unidirectional:
        has_reply = max(line.dst_packets, line.dst_bytes) > 0
        return RecordType.BIDIRECTIONAL_FLOW if has_reply else RecordType.UNIDIRECTIONAL_FLOW
    if line.line_flags & CONNECTION and not _is_midstream(line) and not _is_missing_syn(line):
        return RecordType.BIDIRECTIONAL_FLOW
    return RecordType.LOGGED


@inline
def _normalize_icmp_type(line: Row) -> None:
    """Set `icmp_type` and `icmp_code` from a name or from the ports. The type is negative if unknown."""
    if line.icmp_type >> 16 == NAMED_ICMP_TYPE >> 16:
        line.icmp_type = (line.icmp_type >> 8 if line.proto == ICMPV6 else line.icmp_type) & 0xFF
    elif line.icmp_type < 0 and line.line_flags & ICMP_IN_SRC_PORT and line.src_port >= 0:
        line.icmp_type = line.src_port & 0xFF
        line.icmp_code = line.src_port >> 8
    elif line.icmp_type < 0 and line.line_flags & ICMP_IN_PORTS:
        if line.src_port <= 0 and line.dst_port > 0xFF:  # NetFlow's TYPE * 256 + CODE
            line.icmp_type = line.dst_port >> 8
            line.icmp_code = line.dst_port & 0xFF
        else:
            line.icmp_type = line.src_port
            line.icmp_code = line.dst_port
    if line.icmp_type > 0xFF:
        line.icmp_type = ABSENT


@inline
def _get_default_icmp_type(line: Row, record: Row) -> int:
    """Return the type for `record` if `line` has none."""
    is_session = record.form == RecordType.BIDIRECTIONAL_FLOW and line.line_flags & PERMIT
    if is_session and line.icmp_id > 0:  # A stateful firewall tracks an echo request by its identifier.
        return _ECHO_REQUEST if line.proto == ICMP else _ECHO_REQUEST_V6
    if line.proto == ICMP and (
        is_session or (line.line_flags & UNIDIRECTIONAL and line.line_flags & VERDICT_MASK)
    ):
        return 0  # In a connection's record, this means a request of some type.
    return UNKNOWN_ICMP_TYPE


@inline
def _write_ports(line: Row, record: Row) -> None:
    """Write the ports to `record`, or for ICMP the type, the code and the echo identifier."""
    src_port = 0
    dst_port = 0
    echo_id = 0
    if line.proto in (TCP, UDP, SCTP):
        src_port = line.src_port
        dst_port = line.dst_port
    elif line.proto in (ICMP, ICMPV6):
        src_port = line.icmp_type if line.icmp_type >= 0 else _get_default_icmp_type(line, record)
        dst_port = min(line.icmp_code, 0xFF) if line.icmp_type >= 0 else 0
        if src_port in (_ECHO_REQUEST, _ECHO_REPLY, _ECHO_REQUEST_V6, _ECHO_REPLY_V6):
            dst_port = 0
            echo_id = line.icmp_id
    record.src_port = max(src_port, 0)
    record.dst_port = max(dst_port, 0)
    record.ident = max(echo_id, 0)


@inline
def _has_payload(line: Row) -> bool:
    transport_bytes = line.length - (_IPV4_HEADER_BYTES if line.src_hi == 0 else _IPV6_HEADER_BYTES)
    if line.proto == TCP:
        return bool(transport_bytes > _MAX_TCP_HEADER_BYTES or line.line_flags & (PSH | ACK) == PSH | ACK)
    return bool(line.proto == UDP and transport_bytes > _UDP_HEADER_BYTES)


@inline
def _clamp_to_uint32(value: int) -> int:
    return min(max(value, 0), 0xFFFFFFFF)


@inline
def _compute_record_flags(line: Row) -> int:
    record_flags = 0
    if line.proto == TCP and line.line_flags & HAS_TCP_FLAGS:
        record_flags |= HAS_FLAGS
    if 0 <= line.ttl <= 0xFF:
        record_flags |= HAS_TTL
    if line.src_bytes >= 0 or line.src_packets >= 0:
        record_flags |= HAS_VOLUME
    if line.duration >= 0:
        record_flags |= HAS_DURATION
    if _has_payload(line):
        record_flags |= PAYLOAD
    if line.line_flags & LINK_MULTICAST:
        record_flags |= BROADCAST
    if line.line_flags & ENDED:
        record_flags |= CLOSING
    if line.line_flags & SAMPLED_FLOW:
        record_flags |= SAMPLED
    return record_flags


@inline
def _infer_syn(line: Row) -> None:
    """Set SYN if `line` is a uniflow of a few segments that all have the size of one."""
    if line.src_packets < 0 < line.src_bytes <= _MAX_SYN_BYTES:
        line.src_packets = 1
    if not 0 < line.src_packets <= _MAX_SYN_ATTEMPTS or _is_client_port(line.dst_port, line.src_port):
        return
    segment_bytes, remainder = divmod(line.src_bytes, line.src_packets)
    if line.src_hi != 0:
        segment_bytes -= _IPV6_HEADER_BYTES - _IPV4_HEADER_BYTES
    if remainder == 0 and segment_bytes in _SYN_SIZES:
        line.line_flags |= SYN | HAS_TCP_FLAGS


@inline
def _normalize_tcp_flags(line: Row) -> None:
    """Add the TCP flags that the format omits, and attribute a reset."""
    line_flags = line.line_flags
    if line_flags & OMITS_ACK and not line_flags & SYN:
        line.line_flags |= ACK
    if line_flags & INFERS_SYN and not line_flags & HAS_TCP_FLAGS:
        _infer_syn(line)
    if line_flags & HIDES_ACK and _is_missing_syn(line):
        # A FIN is a probe only if a client sent it, and at most a reset came back.
        reply_flags = line_flags >> REPLY_SHIFT & 0xFF
        if (
            reply_flags & ~RST
            or (reply_flags and not line_flags & 0xFF)
            or _is_client_port(line.dst_port, line.src_port)
        ):
            line.line_flags |= ACK | MIDSTREAM
    if line_flags & UNKNOWN_DIRECTION:
        # Only the responder's reset is a refusal.
        if line_flags & RESET and _is_client_port(line.dst_port, line.src_port):
            line.line_flags &= ~RESET
        elif line_flags & RESET_BY_SOURCE and not _is_client_port(line.src_port, line.dst_port):
            line.line_flags |= RESET


@inline
def _is_aborted_attempt(line: Row) -> bool:
    """Return whether an Argus flow is a SYN and its sender's own reset, with nothing in return."""
    if line.proto != TCP or line.dst_bytes != 0 or not 0 < line.total_packets <= 2 * _MAX_SYN_ATTEMPTS:
        return False
    if line.line_flags & RESET:
        return not line.line_flags & MIDSTREAM
    # With ACK, the same flags are also backscatter: a server's SYN-ACK and its reset.
    is_backscatter = line.line_flags & ACK and _is_client_port(line.dst_port, line.src_port)
    return bool(line.line_flags & (SYN | RST | PSH) == SYN | RST and not is_backscatter)


@inline
def _normalize_line(line: Row) -> None:
    """Derive the reply counters from totals, and correct vendor-specific conventions."""
    if line.dst_packets < 0 <= line.src_packets <= line.total_packets:
        line.dst_packets = line.total_packets - line.src_packets
    if line.dst_bytes < 0 <= line.src_bytes <= line.total_bytes:
        line.dst_bytes = line.total_bytes - line.src_bytes
    if (
        line.line_flags & IP_BYTE_COUNTERS
        and line.line_flags & ENDED
        and max(line.dst_bytes, line.dst_packets) < 0 < line.src_bytes
    ):
        line.dst_bytes = 0
    if line.line_flags & CAPTURED:
        line.length -= _ETHERNET_HEADER_BYTES
        line.src_bytes = line.length
    if _is_aborted_attempt(line):
        line.line_flags = line.line_flags & ~(ACK | MIDSTREAM | RESET) | UNANSWERED
    if line.proto == TCP:
        _normalize_tcp_flags(line)
    elif line.proto in (ICMP, ICMPV6):
        if line.src_hi != 0:  # Some devices log ICMPv6 as ICMP.
            line.proto = ICMPV6
        _normalize_icmp_type(line)
    if min(line.in_bytes, line.out_bytes) > _MAX_HANDSHAKE_BYTES:
        line.line_flags |= ANSWERED | INSPECTED
    if line.line_flags & INSPECTED or (line.line_flags & (DENY | REJECT) and _has_exchanged_data(line)):
        # If the firewall blocked anything, it was the content and not the connection attempt.
        line.line_flags = line.line_flags & ~(DENY | REJECT) | PERMIT


@inline
def write_record(line: Row, time: int, record: Row) -> None:
    """Fill `record` from the validated `line`, which is modified. `time` is the connection's start time."""
    _normalize_line(line)
    record.time = time
    record.src_hi = line.src_hi
    record.src_lo = line.src_lo
    record.dst_hi = line.dst_hi
    record.dst_lo = line.dst_lo
    record.proto = line.proto
    record.form = _infer_record_type(line).value
    _write_ports(line, record)
    record.marks = _compute_record_flags(line)
    record.flags = line.line_flags & 0xFF if record.marks & HAS_FLAGS else 0
    record.ttl = line.ttl if record.marks & HAS_TTL else 0
    record.outcome = _infer_outcome(line).value
    record.count = max(_clamp_to_uint32(line.count), 1)
    record.duration = max(line.duration, 0) / SECOND
    record.src_bytes = _clamp_to_uint32(line.src_bytes)
    record.dst_bytes = _clamp_to_uint32(line.dst_bytes)
    record.src_packets = _clamp_to_uint32(line.src_packets)
    record.dst_packets = _clamp_to_uint32(line.dst_packets)
    if line.line_flags & UNKNOWN_DIRECTION and is_from_service_to_client(record):
        swap_endpoints(record)
