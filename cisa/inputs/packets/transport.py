"""TCP, UDP, SCTP and ICMP header parsing, and reassembly of TCP headers fragmented to evade filters."""

import numpy as np

from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.frames import IGNORED, READ, TRUNCATED
from cisa.inputs.packets.ip import FRAGMENT_OFFSET
from cisa.inputs.packets.octets import read_u8, read_u16, read_u32
from cisa.records import HAS_FLAGS, ICMP, ICMPV6, PAYLOAD, RST, SCTP, SECOND, TCP, UDP, Array, Outcome, Row

HEADER_BYTES = 8  # of UDP and ICMP; also the fragment offset unit, and the minimum that an ICMP error embeds
NO_ERROR = -1

# The first to arrive of the two fragments that hold a TCP header's ports and flags.
TCP_FRAGMENT = np.dtype([("packet_hash", "i8"), ("time", "i8"), ("offset", "i4"), ("word", "u4")])
TCP_FRAGMENT_SLOTS = 1 << 14
FRAGMENT_TIMEOUT_MICROSECONDS = 60 * SECOND
HASH_MULTIPLIER = 0x2545F4914F6CDD1D

_TCP_CONTROL_OFFSET = 12  # offset of the header length and flags
_SCTP_HEADER_BYTES = 12
_SCTP_ABORT = 6  # the chunk type that refuses an association, as RST does in TCP
_UNREACHABLE = 3
_NEEDS_FRAGMENTING = 4
_OTHER_ERRORS = (4, 5, 11, 12)  # source quench, redirect, time exceeded, parameter problem
_V6_UNREACHABLE = 1
_V6_PARAMETER_PROBLEM = 4
_V6_UNKNOWN_HEADER = 1
_ICMP_TYPES_WITH_IDENTIFIER = (0, 8, 13, 14, 15, 16, 17, 18, 128, 129)


@checked_inline
def _set_tcp_control(row: Row, control: int, size: int) -> None:
    row.flags = control & 0xFF
    row.marks |= HAS_FLAGS | (PAYLOAD if size > 4 * (control >> 12) else 0)


@checked_inline
def read_transport(data: Array, offset: int, end: int, packet_end: int, is_embedded: bool, row: Row) -> int:
    """Fill the ports, flags and PAYLOAD mark of `row`, and return the parse status.

    `packet_end` is the packet's declared end offset, and `end` is the end of its captured bytes.
    """
    proto = row.proto
    size = packet_end - offset
    if size == 0 or proto not in (TCP, UDP, ICMP, ICMPV6, SCTP):
        row.marks |= PAYLOAD if size else 0
        return READ
    if offset + HEADER_BYTES > end:
        return TRUNCATED
    if proto in (ICMP, ICMPV6):
        row.src_port = read_u8(data, offset)
        row.dst_port = read_u8(data, offset + 1)
        row.ident = read_u16(data, offset + 4) if row.src_port in _ICMP_TYPES_WITH_IDENTIFIER else 0
    else:
        row.src_port = read_u16(data, offset)
        row.dst_port = read_u16(data, offset + 2)
    if proto != TCP:
        row.marks |= PAYLOAD if size > (_SCTP_HEADER_BYTES if proto == SCTP else HEADER_BYTES) else 0
        has_sctp_chunk = proto == SCTP and offset + _SCTP_HEADER_BYTES < end
        if has_sctp_chunk and read_u8(data, offset + _SCTP_HEADER_BYTES) == _SCTP_ABORT:
            row.flags = RST
    elif offset + _TCP_CONTROL_OFFSET + 2 <= end:
        _set_tcp_control(row, read_u16(data, offset + _TCP_CONTROL_OFFSET), size)
    elif not is_embedded:
        return TRUNCATED
    return READ


@checked_inline
def read_tcp_fragment(
    data: Array, offset: int, end: int, fragment: int, tcp_fragments: Array, row: Row
) -> int:
    """Process a TCP fragment at offset 0 or 8. The second of the two to arrive completes `row`."""
    fragment_offset = fragment & FRAGMENT_OFFSET
    if offset + HEADER_BYTES > end:
        return TRUNCATED
    word = (
        read_u16(data, offset + _TCP_CONTROL_OFFSET - fragment_offset)
        if fragment_offset
        else read_u32(data, offset)
    )
    # The hash is unkeyed, so results are deterministic. A collision only evicts the older fragment.
    packet_hash = fragment >> 16
    for address_word in (row.src_hi, row.src_lo, row.dst_hi, row.dst_lo):
        packet_hash = mix_hash(packet_hash ^ address_word, HASH_MULTIPLIER)
    stored = tcp_fragments[packet_hash & (TCP_FRAGMENT_SLOTS - 1)]
    if (
        stored.packet_hash != packet_hash
        or stored.offset == fragment_offset
        or abs(row.time - stored.time) > FRAGMENT_TIMEOUT_MICROSECONDS
    ):
        stored.packet_hash = packet_hash
        stored.time = row.time
        stored.offset = fragment_offset
        stored.word = word
        return IGNORED
    ports, control = (int(stored.word), word) if fragment_offset else (word, int(stored.word))
    stored.packet_hash = 0
    row.src_port = ports >> 16
    row.dst_port = ports & 0xFFFF
    _set_tcp_control(row, control, 0)
    return READ


@checked_inline
def get_icmp_error_outcome(row: Row) -> int:
    """Return the outcome that an ICMP error implies for its embedded packet, or NO_ERROR if not one."""
    icmp_type = row.src_port
    icmp_code = row.dst_port
    if row.proto == ICMP and (icmp_type == _UNREACHABLE or icmp_type in _OTHER_ERRORS):
        is_refused = icmp_type == _UNREACHABLE and icmp_code != _NEEDS_FRAGMENTING
    elif row.proto == ICMPV6 and _V6_UNREACHABLE <= icmp_type <= _V6_PARAMETER_PROBLEM:
        is_refused = icmp_type == _V6_UNREACHABLE or (
            icmp_type == _V6_PARAMETER_PROBLEM and icmp_code == _V6_UNKNOWN_HEADER
        )
    else:
        return NO_ERROR
    return Outcome.REFUSED.value if is_refused else Outcome.UNKNOWN.value
