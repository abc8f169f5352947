"""Parsing of the link-layer headers between the start of a frame and its IP header.

A layer is an EtherType, or `LINK` plus a link type from the tcpdump.org registry. Each function skips one
header and returns the next layer and its offset. A negative layer is a negated parse status and ends
parsing.
"""

from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.frames import IGNORED, TOO_DEEP, TRUNCATED, UNSUPPORTED
from cisa.inputs.packets.octets import read_u8, read_u16, read_u16_le, read_u32_le
from cisa.records import Array

IPV4 = 0x0800
IPV6 = 0x86DD
ARP = 0x0806
VLAN_TAGS = (0x8100, 0x88A8, 0x9100, 0x9200)
MPLS = (0x8847, 0x8848)
BRIDGED = 0x6558
GRE_PPP = 0x880B
PPPOE = 0x8864
BACKBONE_BRIDGE = 0x88E7
FABRIC_PATH = 0x8903
CISCO_METADATA = 0x8909
VN_TAG = 0x8926
MAX_8023_LENGTH = 1500  # An EtherType up to this is a length, and LLC follows.

LINK = 1 << 16
NULL = LINK + 0
ETHERNET = LINK + 1
PPP = LINK + 9
PPP_SERIAL = LINK + 50
PPP_ETHERNET = LINK + 51
RAW = LINK + 101
CISCO_HDLC = LINK + 104
WIFI = LINK + 105
LOOP = LINK + 108
COOKED = LINK + 113
PFLOG = LINK + 117
RADIOTAP = LINK + 127
NFLOG = LINK + 239
COOKED2 = LINK + 276
PADDED_WIFI = 2 * LINK  # not in the registry: 802.11 whose header is padded to a multiple of 4 bytes
RAW_ALIASES = (RAW, LINK + 12, LINK + 14, LINK + 228, LINK + 229)

MAX_HEADERS = 16  # before each IP header

_ETHERNET_HEADER_BYTES = 14
_NFLOG_PAYLOAD = 9
MULTICAST_PACKET_TYPES = (1, 2)  # values of Linux's sll_pkttype: broadcast, multicast

# Bits of radiotap's presence word, and of its flags field.
_RADIOTAP_TIMER = 1
_RADIOTAP_FLAGS = 2
_RADIOTAP_EXTENSION = 1 << 31
_RADIOTAP_PADDED = 0x20
_RADIOTAP_BAD_CHECKSUM = 0x40

type NextLayer = tuple[int, int]


@checked_inline
def _skip_fixed_header(data: Array, offset: int, end: int, size: int, type_offset: int) -> NextLayer:
    """Skip a header of `size` bytes that has an EtherType at `type_offset`."""
    return (read_u16(data, offset + type_offset) if offset + size <= end else -TRUNCATED), offset + size


@checked_inline
def _detect_ip_version(data: Array, offset: int, end: int) -> NextLayer:
    """Identify a raw IP packet by its version field."""
    if offset >= end:
        return -TRUNCATED, offset
    version = read_u8(data, offset) >> 4
    if version == 4:
        return IPV4, offset
    return (IPV6 if version == 6 else -IGNORED), offset


@checked_inline
def _skip_mpls(layer: int, data: Array, offset: int, end: int) -> NextLayer:
    if offset + 5 > end:
        return -TRUNCATED, offset
    if not read_u8(data, offset + 2) & 1:  # more labels follow
        return layer, offset + 4
    if read_u8(data, offset + 4) >> 4 == 0:  # the control word of an Ethernet pseudowire
        return ETHERNET, offset + 8
    return RAW, offset + 4


@checked_inline
def _skip_ppp(data: Array, offset: int, end: int) -> NextLayer:
    if offset + 4 > end:
        return -IGNORED, offset
    if read_u16(data, offset) == 0xFF03:  # address and control fields, which peers may negotiate to omit
        offset += 2
    is_compressed = read_u8(data, offset) & 1
    protocol = read_u8(data, offset) if is_compressed else read_u16(data, offset)
    offset += 1 if is_compressed else 2
    if protocol == 0x21:
        return IPV4, offset
    return (IPV6 if protocol == 0x57 else -IGNORED), offset


@checked_inline
def _skip_llc(data: Array, offset: int, end: int) -> NextLayer:
    is_snap = offset + 8 <= end and read_u16(data, offset) == 0xAAAA
    return (read_u16(data, offset + 6) if is_snap else -IGNORED), offset + 8


@checked_inline
def _skip_radiotap(data: Array, offset: int, end: int) -> NextLayer:
    if offset + 8 > end or offset + read_u16_le(data, offset + 2) > end:
        return -TRUNCATED, offset
    header_size = read_u16_le(data, offset + 2)
    present_fields = read_u32_le(data, offset + 4)
    field_offset = 8
    while (
        field_offset + 4 <= header_size and read_u32_le(data, offset + field_offset - 4) & _RADIOTAP_EXTENSION
    ):
        field_offset += 4
    if present_fields & _RADIOTAP_TIMER:  # 8 bytes, aligned to 8
        field_offset = ((field_offset + 7) & ~7) + 8
    has_flags = present_fields & _RADIOTAP_FLAGS and field_offset < header_size
    flags = read_u8(data, offset + field_offset) if has_flags else 0
    if flags & _RADIOTAP_BAD_CHECKSUM:
        return -IGNORED, offset
    return (PADDED_WIFI if flags & _RADIOTAP_PADDED else WIFI), offset + header_size


@checked_inline
def _skip_wifi(data: Array, offset: int, end: int, is_padded: bool) -> NextLayer:
    if offset + 2 > end:
        return -TRUNCATED, offset
    frame_type = read_u8(data, offset)
    flags = read_u8(data, offset + 1)
    is_data = frame_type & 0x4C == 0x08
    has_qos = frame_type & 0x80
    is_encrypted = flags & 0x40
    body_offset = offset + (30 if flags & 3 == 3 else 24)  # a fourth address between access points
    if not is_data or is_encrypted or body_offset + 2 > end:
        return -IGNORED, offset
    is_aggregated = has_qos and read_u8(data, body_offset) & 0x80
    if has_qos:
        has_ht_control = flags & 0x80
        body_offset += 6 if has_ht_control else 2
    if is_padded:
        body_offset += (offset - body_offset) & 3
    return _skip_llc(data, body_offset + (_ETHERNET_HEADER_BYTES if is_aggregated else 0), end)


@checked_inline
def find_nflog_attribute(data: Array, offset: int, end: int, expected_type: int) -> tuple[int, int]:
    """Return the offset and captured size of an attribute's value in the NFLOG frame at `offset`.

    If there is no attribute of `expected_type`, the size is a negated parse status.
    """
    offset += 4
    while offset + 4 <= end:
        # Attributes use the writer's byte order. Types are below 256, so a zero low byte means big-endian.
        size = read_u16_le(data, offset)
        attribute_type = read_u16_le(data, offset + 2)
        if attribute_type & 0xFF == 0:
            size = read_u16(data, offset)
            attribute_type = read_u16(data, offset + 2)
        if size < 4:
            return offset, -TRUNCATED
        if attribute_type == expected_type:
            return offset + 4, min(size, end - offset) - 4
        offset += (size + 3) & ~3
    return offset, -IGNORED


@checked_inline
def _is_link_multicast(layer: int, data: Array, offset: int, end: int) -> bool:
    """Return whether the cooked or 802.11 header at `offset` has a multicast or broadcast destination."""
    if offset + 20 > end:
        return False
    if layer in (COOKED, COOKED2):
        return read_u8(data, offset + (1 if layer == COOKED else 10)) in MULTICAST_PACKET_TYPES
    is_to_access_point = read_u8(data, offset + 1) & 1
    return read_u8(data, offset + (16 if is_to_access_point else 4)) & 1 == 1


@checked_inline
def _skip_link_header(layer: int, data: Array, offset: int, end: int) -> NextLayer:
    if layer in RAW_ALIASES:
        return _detect_ip_version(data, offset, end)
    if layer == COOKED:
        return _skip_fixed_header(data, offset, end, 16, 14)
    if layer == COOKED2:
        return _skip_fixed_header(data, offset, end, 20, 0)
    if layer in (NULL, LOOP):
        return RAW, offset + 4
    if layer in (PPP, PPP_SERIAL):
        return _skip_ppp(data, offset, end)
    if layer == PPP_ETHERNET:
        return PPPOE, offset
    if layer == CISCO_HDLC:
        return _skip_fixed_header(data, offset, end, 4, 2)
    if layer == NFLOG:
        offset, size = find_nflog_attribute(data, offset, end, _NFLOG_PAYLOAD)
        return (RAW if size >= 0 else size), offset
    if layer in (WIFI, PADDED_WIFI):
        return _skip_wifi(data, offset, end, layer == PADDED_WIFI)
    if layer == RADIOTAP:
        return _skip_radiotap(data, offset, end)
    if layer != PFLOG:
        return -UNSUPPORTED, offset
    if offset + 4 > end:
        return -TRUNCATED, offset
    return RAW, offset + ((read_u8(data, offset) + 3) & ~3)


@checked_inline
def _skip_ethertype_header(layer: int, data: Array, offset: int, end: int) -> NextLayer:
    if layer in VLAN_TAGS:
        return _skip_fixed_header(data, offset, end, 4, 2)
    if layer in MPLS:
        return _skip_mpls(layer, data, offset, end)
    if layer == PPPOE:
        return PPP, offset + 6
    if layer == VN_TAG:
        return _skip_fixed_header(data, offset, end, 6, 4)
    if layer == CISCO_METADATA:
        return _skip_fixed_header(data, offset, end, 8, 6)
    if layer == BRIDGED:
        return ETHERNET, offset
    if layer == FABRIC_PATH:
        return ETHERNET, offset + 2
    if layer == BACKBONE_BRIDGE:
        return ETHERNET, offset + 4
    if layer <= MAX_8023_LENGTH:
        return _skip_llc(data, offset, end)
    return -IGNORED, offset


@checked_inline
def find_ip(layer: int, data: Array, offset: int, end: int) -> tuple[int, int, bool]:
    """Skip link-layer headers up to the IP header.

    Return IPV4, IPV6 or ARP (or a negated parse status), the header's offset, and whether the frame's
    destination is a multicast or broadcast address.
    """
    is_multicast = False
    for _ in range(MAX_HEADERS):
        if layer == ETHERNET:
            is_multicast = offset < end and read_u8(data, offset) & 1 == 1
            layer, offset = _skip_fixed_header(data, offset, end, _ETHERNET_HEADER_BYTES, 12)
        elif layer >= LINK:
            if layer in (COOKED, COOKED2, WIFI, PADDED_WIFI):
                is_multicast = _is_link_multicast(layer, data, offset, end)
            layer, offset = _skip_link_header(layer, data, offset, end)
        elif layer >= 0 and layer not in (IPV4, IPV6, ARP):
            layer, offset = _skip_ethertype_header(layer, data, offset, end)
        if layer in (IPV4, IPV6, ARP) or layer < 0:
            return layer, offset, is_multicast
    return -TOO_DEEP, offset, is_multicast
