"""Classification of a flow's first record: whether it is a connection attempt, and which side sent it."""

import numpy as np

from cisa.compiled.kernels import inline
from cisa.records import (
    ACK,
    ADDRESS_RESOLUTION,
    BROADCAST,
    FIN,
    HAS_FLAGS,
    HAS_TTL,
    ICMP,
    ICMPV6,
    IPV4_MAPPED,
    PAYLOAD,
    PSH,
    RST,
    SCTP,
    SYN,
    TCP,
    UDP,
    URG,
    Outcome,
    RecordType,
    Row,
)

CONTACT = 0  # an attempt, whose failure is evidence
AMBIGUOUS = 1  # an attempt, or benign traffic that is indistinguishable from one
REPLY = 2  # sent by the responder: a response, backscatter or a late packet
MIDSTREAM = 3  # from the middle of a connection, or unrelated to any
EXEMPT = 4  # an attempt that expects no response

FIRST_EPHEMERAL_PORT = 32768
TRACEROUTE_FIRST_PORT = 33434
TRACEROUTE_PORTS = 101  # 30 hops of 3 probes, plus a margin
TRACEROUTE_PORTS_AT_LOW_TTL = 1000
TRACEROUTE_MAX_TTL = 30
QUIC_PORT = 443

SERVICE_PORTS = np.zeros(65536, np.bool_)
SERVICE_PORTS[1:1024] = True
SERVICE_PORTS[[1080, 1194, 1433, 1434, 1521, 1701, 1723, 1812, 1813, 1883, 1900, 2049, 3128, 3306]] = True
SERVICE_PORTS[[3389, 3478, 3702, 4500, 5060, 5061, 5222, 5223, 5228, 5353, 5355, 5432, 5683, 5900]] = True
SERVICE_PORTS[[6379, 8000, 8080, 8443, 8883, 9200, 11211, 19302, 27017]] = True

_IPV4_LOOPBACK_PREFIX = IPV4_MAPPED >> 24 | 127

_ECHO = 8
_TIMESTAMP = 13
_INFORMATION = 15
_ADDRESS_MASK = 17
_ECHO_V6 = 128
_ECHO_REPLY_V6 = 129


@inline
def is_icmp(record: Row) -> bool:
    return bool(record.proto == ICMP or record.proto == ICMPV6)


@inline
def get_control_flags(record: Row) -> int:
    return int(record.flags & (FIN | SYN | RST | PSH | ACK | URG))


@inline
def opens_tcp(record: Row) -> bool:
    """Return whether `record` is a SYN or a NULL, FIN or Xmas probe. No open connection sends these."""
    return bool(record.proto == TCP and record.marks & HAS_FLAGS and not record.flags & (ACK | RST))


@inline
def is_from_service_to_client(record: Row) -> bool:
    return bool(SERVICE_PORTS[record.src_port] and not SERVICE_PORTS[record.dst_port])


@inline
def is_ipv4(record: Row) -> bool:
    return bool(record.dst_hi == 0 and record.dst_lo >> 32 == IPV4_MAPPED >> 32)


@inline
def _is_permitted_local_connection(record: Row) -> bool:
    """Return whether a firewall logged, and did not block, a connection of a host to itself."""
    if record.form == RecordType.PACKET or record.outcome > Outcome.PERMITTED.value:
        return False
    if record.src_hi != record.dst_hi:
        return False
    is_loopback = is_ipv4(record) and record.src_lo >> 24 == record.dst_lo >> 24 == _IPV4_LOOPBACK_PREFIX
    return bool(is_loopback or record.src_lo == record.dst_lo)


@inline
def is_group_address(record: Row) -> bool:
    """Return whether the destination of `record` is known to be a multicast or broadcast address."""
    if record.marks & BROADCAST:
        return True
    if not is_ipv4(record):
        return bool((record.dst_hi >> 56) & 0xFF == 0xFF)
    return bool(224 <= (record.dst_lo >> 24) & 0xFF < 240 or record.dst_lo & 0xFFFFFFFF == 0xFFFFFFFF)


@inline
def is_multicast(record: Row) -> bool:
    """Like `is_group_address`, but UDP to an address that ends in .255 is presumed to be a broadcast."""
    may_be_broadcast = record.proto == UDP and record.dst_lo & 0xFF == 255 and is_ipv4(record)
    return bool(may_be_broadcast or is_group_address(record))


@inline
def _is_traceroute(record: Row) -> bool:
    port_offset = np.int64(record.dst_port) - TRACEROUTE_FIRST_PORT
    if record.marks & HAS_TTL:
        return bool(0 <= port_offset < TRACEROUTE_PORTS_AT_LOW_TTL and record.ttl <= TRACEROUTE_MAX_TTL)
    return bool(0 <= port_offset < TRACEROUTE_PORTS)


@inline
def _classify_tcp_role(record: Row) -> int:
    flags = get_control_flags(record)
    if opens_tcp(record) or (record.form == RecordType.BIDIRECTIONAL_FLOW and flags & SYN):
        return CONTACT
    if flags & SYN or is_from_service_to_client(record):
        return REPLY
    if flags & (RST | PSH) or record.marks & PAYLOAD or record.dst_port >= FIRST_EPHEMERAL_PORT:
        return MIDSTREAM
    # A firewall also logs late ACKs of connections whose state it has expired.
    return CONTACT if flags == ACK and record.form == RecordType.PACKET else AMBIGUOUS


@inline
def _classify_icmp_role(record: Row) -> int:
    icmp_type = record.src_port
    if record.proto == ICMPV6:
        if icmp_type == _ECHO_V6:
            return CONTACT
        return REPLY if icmp_type == _ECHO_REPLY_V6 else MIDSTREAM
    if icmp_type in (_ECHO, _TIMESTAMP, _INFORMATION, _ADDRESS_MASK):
        return CONTACT
    if icmp_type != 0:
        return MIDSTREAM
    # Type 0 is an echo reply, but in a connection's record it means that the type was not logged.
    return CONTACT if record.form == RecordType.BIDIRECTIONAL_FLOW else REPLY


@inline
def classify_role(record: Row) -> int:
    """Return the role of a flow's first record: CONTACT, AMBIGUOUS, REPLY, MIDSTREAM or EXEMPT."""
    if record.marks & ADDRESS_RESOLUTION:
        return REPLY if record.flags & ACK else CONTACT
    if is_multicast(record) or _is_permitted_local_connection(record):
        return EXEMPT
    if record.proto == SCTP and record.flags & RST:
        return REPLY
    if record.proto == TCP and record.marks & HAS_FLAGS:
        return _classify_tcp_role(record)
    if is_icmp(record):
        return _classify_icmp_role(record)
    if is_from_service_to_client(record):
        return REPLY
    if record.proto == UDP and _is_traceroute(record):
        return EXEMPT
    # Browsers try QUIC on every site, and many networks block it.
    return AMBIGUOUS if record.proto == UDP and record.dst_port == QUIC_PORT else CONTACT
