"""Volume samples, which show floods of packets that open no connection or share a single flow.

Some of the packets that nothing asked for or answered become outcome events with the mark VOLUME_SAMPLE.
The `src` of such an event is the sender, and its counts stand for VOLUME_SAMPLING_INTERVAL packets.
"""

from cisa.compiled.kernels import inline
from cisa.inputs.table.ring import FlowRing, copy_record, swap_endpoints
from cisa.inputs.table.roles import is_icmp
from cisa.inputs.table.transitions import is_feed_one_way
from cisa.records import (
    ADDRESS_RESOLUTION,
    ICMP,
    NO_EVIDENCE,
    RST,
    SYN,
    TCP,
    VOLUME_SAMPLE,
    VOLUME_SAMPLING_INTERVAL,
    Outcome,
    RecordType,
    Row,
)

# Multiples of the golden ratio are evenly spread, so no periodic pattern in the traffic escapes sampling.
_GOLDEN_RATIO_32 = 0x9E3779B9
_ECHO_TYPES = (8, 128)
_UNREACHABLE = 3
_ICMP_ERROR_BYTES = 56


@inline
def is_one_sided(flow: Row, packet: Row, is_forward: bool) -> bool:
    """Return whether nothing has come back against `packet`. An echo request counts even if answered."""
    if (flow.dst_packets if is_forward else flow.src_packets) == 0:
        return True
    return bool(is_icmp(packet) and packet.src_port in _ECHO_TYPES)


@inline
def starts_without_attempt(flow: Row) -> bool:
    """Return whether the first packet of `flow` is a candidate. An attempt has its own event."""
    return bool(flow.marks & NO_EVIDENCE or is_icmp(flow))


@inline
def sample_packet(ring: FlowRing, packet: Row) -> None:
    """Count a one-sided `packet`, and emit it if it is sampled."""
    is_error = packet.form == RecordType.ICMP_EMBEDDED
    if packet.marks & ADDRESS_RESOLUTION:
        return
    if packet.proto == TCP and not is_error and not packet.flags & (SYN | RST):
        return  # it may belong to a connection that began before its flow was created
    counters = ring.counters[0]
    counters.one_sided_count += 1
    position = (counters.one_sided_count & 0x7FFFFFFF) * _GOLDEN_RATIO_32 & 0xFFFFFFFF
    if position < (1 << 32) // VOLUME_SAMPLING_INTERVAL and not is_feed_one_way(counters):
        emit_sample(ring, packet)


@inline
def emit_sample(ring: FlowRing, packet: Row) -> None:
    counters = ring.counters[0]
    sample = ring.outcome_buffer[counters.outcome_event_count]
    counters.outcome_event_count += 1
    copy_record(sample, packet)
    if not packet.marks & VOLUME_SAMPLE:
        sample.wrong_fragments = 0  # on a sample it denotes an orphan fragment, which the decoder samples
    if packet.form == RecordType.ICMP_EMBEDDED:
        # The error went to the source of the embedded packet.
        swap_endpoints(sample)
        sample.form = RecordType.PACKET.value
        sample.proto = ICMP
        sample.src_port = _UNREACHABLE
        sample.dst_port = 0
        sample.src_bytes = _ICMP_ERROR_BYTES
    sample.marks |= VOLUME_SAMPLE | NO_EVIDENCE
    sample.outcome = Outcome.UNKNOWN.value
    sample.src_packets = VOLUME_SAMPLING_INTERVAL
    sample.src_bytes *= VOLUME_SAMPLING_INTERVAL
    sample.dst_packets = 0
    sample.dst_bytes = 0
