"""IPv4 and IPv6 header parsing.

Each parser fills a row's addresses, protocol, TTL and size. It returns a parse status, the payload offset,
the packet's declared end offset (which may exceed the captured bytes), and a fragment word.
"""

from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.frames import BAD_IP, READ, TOO_DEEP, TRUNCATED
from cisa.inputs.packets.links import MAX_HEADERS
from cisa.inputs.packets.octets import read_i64, read_u8, read_u16, read_u32
from cisa.records import IPV4_MAPPED, Array, Row

# A fragment word is 0 for an unfragmented packet, otherwise identifier << 16 | offset | MORE_FRAGMENTS.
FRAGMENT_OFFSET = 0xFFF8
MORE_FRAGMENTS = 1

_IPV4_HEADER_BYTES = 20
_IPV6_HEADER_BYTES = 40
_IPV6_MIN_MTU = 1280
_HOP_BY_HOP = 0
_ROUTING = 43
_FRAGMENT = 44
_AUTHENTICATION = 51
_OPTIONS = 60

type ParsedHeader = tuple[int, int, int, int]


@checked_inline
def read_ipv4(data: Array, offset: int, end: int, wire_end: int, row: Row) -> ParsedHeader:
    if offset + _IPV4_HEADER_BYTES > end:
        return TRUNCATED, offset, end, 0
    version = read_u8(data, offset) >> 4
    header_size = 4 * (read_u8(data, offset) & 0xF)
    length = read_u16(data, offset + 2) or wire_end - offset  # Segmentation offload leaves it 0.
    if version != 4 or header_size < _IPV4_HEADER_BYTES or length < header_size:
        return BAD_IP, offset, offset, 0
    row.src_bytes = length
    row.ttl = read_u8(data, offset + 8)
    row.proto = read_u8(data, offset + 9)
    row.src_lo = IPV4_MAPPED | read_u32(data, offset + 12)
    row.dst_lo = IPV4_MAPPED | read_u32(data, offset + 16)
    fragment_field = read_u16(data, offset + 6) & 0x3FFF
    fragment = 0
    if fragment_field:
        fragment = (
            read_u16(data, offset + 4) << 16 | (fragment_field << 3) & FRAGMENT_OFFSET | fragment_field >> 13
        )
    return READ, offset + header_size, offset + length, fragment


@checked_inline
def read_ipv6(data: Array, offset: int, end: int, wire_end: int, row: Row) -> ParsedHeader:
    if offset + _IPV6_HEADER_BYTES > end:
        return TRUNCATED, offset, end, 0
    if read_u8(data, offset) >> 4 != 6:
        return BAD_IP, offset, offset, 0
    length = _IPV6_HEADER_BYTES + read_u16(data, offset + 4)
    if (
        length == _IPV6_HEADER_BYTES and wire_end - offset > _IPV6_MIN_MTU
    ):  # segmentation offload, or a jumbogram
        length = wire_end - offset
    row.src_bytes = length
    row.ttl = read_u8(data, offset + 7)
    row.src_hi = read_i64(data, offset + 8)
    row.src_lo = read_i64(data, offset + 16)
    row.dst_hi = read_i64(data, offset + 24)
    row.dst_lo = read_i64(data, offset + 32)
    row.proto = read_u8(data, offset + 6)
    return _skip_extensions(
        data, offset + _IPV6_HEADER_BYTES, min(end, offset + length), offset + length, row
    )


@checked_inline
def _skip_extensions(data: Array, offset: int, end: int, packet_end: int, row: Row) -> ParsedHeader:
    """Skip IPv6 extension headers, leaving the upper-layer protocol in `row.proto`."""
    fragment = 0
    for _ in range(MAX_HEADERS):
        header_type = row.proto
        is_extension = header_type in (_HOP_BY_HOP, _ROUTING, _FRAGMENT, _AUTHENTICATION, _OPTIONS)
        if not is_extension or offset == packet_end or fragment & FRAGMENT_OFFSET:
            return (READ if offset <= packet_end else BAD_IP), offset, packet_end, fragment
        if offset + 8 > end:
            return TRUNCATED, offset, packet_end, 0
        row.proto = read_u8(data, offset)
        if header_type == _FRAGMENT:
            fragment_field = read_u16(data, offset + 2) & (FRAGMENT_OFFSET | MORE_FRAGMENTS)
            fragment = read_u32(data, offset + 4) << 16 | fragment_field if fragment_field else 0
            offset += 8
        else:
            offset += 8 + read_u8(data, offset + 1) * (4 if header_type == _AUTHENTICATION else 8)
    return TOO_DEEP, offset, packet_end, 0
