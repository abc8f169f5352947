"""Decides which kind of flood a record could belong to. Each kind has its own threshold."""

import numpy as np

from cisa.compiled.kernels import inline
from cisa.inputs.table.roles import QUIC_PORT, SERVICE_PORTS, is_group_address, is_icmp, is_multicast
from cisa.records import (
    ACK,
    HAS_VOLUME,
    NO_EVIDENCE,
    REVISION,
    SAMPLED,
    SYN,
    TCP,
    UDP,
    VOLUME_SAMPLE,
    Outcome,
    RecordType,
    Row,
)

# Checkpoints store these values.
ATTEMPTS = 0  # connection attempts that are never completed
REFLECTION = 1  # replies to requests that the target never sent
REQUESTS = 2  # ICMP, and repeated packets to a service that would normally reply
STREAM = 3  # other one-way packets, which may also be audio, video or a tunnel
VECTOR_COUNT = 4
NO_VECTOR = -1

# Collectors of logs, traps, flows and metrics never reply, whatever the rate.
COLLECTOR_PORTS = np.zeros(65536, np.bool_)
COLLECTOR_PORTS[[162, 514, 1514, 2055, 4739, 5140, 5514, 6343, 8125, 9995, 9996, 12201, 25826]] = True


@inline
def is_reply(record: Row) -> bool:
    """Return whether `record` looks like a service's reply: a SYN-ACK, or UDP from a service port."""
    if record.proto == TCP:
        return bool(record.flags & (SYN | ACK) == SYN | ACK and record.form != RecordType.BIDIRECTIONAL_FLOW)
    is_symmetric = record.src_port == record.dst_port  # NTP, IKE and SIP peers use one port at both ends
    return bool(record.proto == UDP and SERVICE_PORTS[record.src_port] and not is_symmetric)


@inline
def _is_unfinished_attempt(record: Row) -> bool:
    if record.outcome in (Outcome.ACCEPTED.value, Outcome.PERMITTED.value) or record.marks & VOLUME_SAMPLE:
        return False
    # UDP to an address that ends in .255 is marked as a presumed broadcast, but it may go to a host.
    if record.marks & NO_EVIDENCE and (not is_multicast(record) or is_group_address(record)):
        return False
    return bool(record.outcome == Outcome.HALF_OPEN or not record.marks & REVISION)


@inline
def _is_one_sided_flow(record: Row) -> bool:
    """Return whether a flow record or a log line shows packets to which nothing came back."""
    if record.form == RecordType.PACKET or record.marks & (REVISION | SAMPLED):
        return False
    if record.outcome == Outcome.DROPPED:
        return True
    has_reply = record.dst_packets > 0 or record.dst_bytes > 0 or record.outcome >= Outcome.HALF_OPEN.value
    is_packet_log = record.form == RecordType.LOGGED and record.duration == 0 and record.src_packets <= 1
    if record.outcome == Outcome.PERMITTED and (is_packet_log or record.form != RecordType.LOGGED):
        return False  # a firewall does not log the other direction of what it permits
    return bool(record.marks & HAS_VOLUME and not has_reply)


@inline
def get_attempt_vector(record: Row) -> int:
    """Return ATTEMPTS for an attempt that was not completed, or else NO_VECTOR."""
    is_counted = _is_unfinished_attempt(record) and not (record.proto == UDP and is_reply(record))
    return ATTEMPTS if is_counted else NO_VECTOR


@inline
def get_volume_vector(record: Row) -> int:
    """Return the vector that the packets and bytes of `record` count toward, or NO_VECTOR."""
    if not (record.marks & VOLUME_SAMPLE or _is_one_sided_flow(record)):
        # A reflected datagram to a service port looks like an attempt.
        is_reflected = record.proto == UDP and is_reply(record) and _is_unfinished_attempt(record)
        return REFLECTION if is_reflected and record.src_port != QUIC_PORT else NO_VECTOR
    if is_group_address(record):
        return NO_VECTOR
    if record.marks & VOLUME_SAMPLE and record.wrong_fragments:
        return STREAM
    if is_icmp(record):
        return REQUESTS
    if is_reply(record):
        # A firewall or a new capture sees many QUIC connections without their first packets.
        return STREAM if record.proto == UDP and record.src_port == QUIC_PORT else REFLECTION
    if record.proto == TCP:
        if record.marks & VOLUME_SAMPLE:
            return REQUESTS
        # A flow with ACKs belongs to a connection whose other direction took another path.
        is_repeated_syn = record.flags & (SYN | ACK) == SYN and record.src_packets > 1
        return REQUESTS if is_repeated_syn else NO_VECTOR
    if record.proto == UDP and COLLECTOR_PORTS[record.dst_port]:
        return NO_VECTOR
    return REQUESTS if record.proto == UDP and SERVICE_PORTS[record.dst_port] else STREAM
