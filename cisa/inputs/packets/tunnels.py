"""Tunnel header parsing.

Each function returns the layer and offset of the encapsulated frame or packet. It returns `NO_TUNNEL` if
the header is implausible, so that a probe of a tunnel's port or protocol is still recorded as a probe.
"""

from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.links import BRIDGED, ETHERNET, GRE_PPP, IPV4, IPV6, MPLS, PPP, RAW, NextLayer
from cisa.inputs.packets.octets import read_u8, read_u16, read_u32
from cisa.records import Array

NO_TUNNEL = -1

_IP_IN_IP = 4
_IPV6_IN_IP = 41
_GRE = 47
_MPLS_IN_IP = 137
_VXLAN_PORTS = (4789, 8472)  # the second is Linux's default
_GENEVE_PORT = 6081
_GTP_PORT = 2152
_TEREDO_PORT = 3544
_ERSPAN = 0x88BE
_ERSPAN_III = 0x22EB
_INNER_LAYERS = (IPV4, IPV6, BRIDGED, *MPLS)

_GRE_CHECKSUM = 0x8000
_GRE_ROUTING = 0x4000
_GRE_KEY = 0x2000
_GRE_SEQUENCE = 0x1000
_GRE_ACK = 0x0080
_MIN_TUNNEL_BYTES = 24  # minimum size of a tunnel header plus the frame or packet that it encapsulates


@checked_inline
def _skip_erspan_iii(data: Array, offset: int, end: int) -> NextLayer:
    if offset + 12 > end:
        return NO_TUNNEL, offset
    details = read_u16(data, offset + 10)
    holds_ip = (details >> 10) & 0x1F == 2
    has_subheader = details & 1
    return (RAW if holds_ip else ETHERNET), offset + 12 + (8 if has_subheader else 0)


@checked_inline
def _skip_gre(data: Array, offset: int, end: int) -> NextLayer:
    flags = read_u16(data, offset)
    inner_layer = read_u16(data, offset + 2)
    if flags & _GRE_ROUTING or flags & 7 > 1:  # obsolete source routing, or an unknown version
        return NO_TUNNEL, offset
    offset += 4
    for field_flag in (_GRE_CHECKSUM, _GRE_KEY, _GRE_SEQUENCE, _GRE_ACK):
        offset += 4 if flags & field_flag else 0
    if inner_layer == _ERSPAN:  # ERSPAN type I has no sequence number and no ERSPAN header.
        return ETHERNET, offset + (8 if flags & _GRE_SEQUENCE else 0)
    if inner_layer == _ERSPAN_III:
        return _skip_erspan_iii(data, offset, end)
    if inner_layer == GRE_PPP:
        return PPP, offset
    return (inner_layer if inner_layer in _INNER_LAYERS else NO_TUNNEL), offset


@checked_inline
def _skip_gtp(data: Array, offset: int, end: int) -> NextLayer:
    flags = read_u8(data, offset)
    if flags >> 4 != 3 or read_u8(data, offset + 1) != 0xFF:  # not user data of version 1
        return NO_TUNNEL, offset
    offset += 12 if flags & 7 else 8
    # The last byte of each header says whether an extension follows.
    while flags & 4 and offset < end and read_u8(data, offset - 1) != 0:
        if read_u8(data, offset) == 0:
            return NO_TUNNEL, offset
        offset += 4 * read_u8(data, offset)
    return RAW, offset


@checked_inline
def _skip_teredo(data: Array, offset: int, end: int) -> NextLayer:
    if read_u16(data, offset) == 1:  # authentication indicator, with two variable-length fields
        offset += 13 + read_u8(data, offset + 2) + read_u8(data, offset + 3)
    if offset + 2 <= end and read_u16(data, offset) == 0:  # origin indicator
        offset += 8
    return IPV6, offset


@checked_inline
def find_udp_tunnel_payload(src_port: int, dst_port: int, data: Array, offset: int, end: int) -> NextLayer:
    if offset + _MIN_TUNNEL_BYTES > end:
        return NO_TUNNEL, offset
    if dst_port in _VXLAN_PORTS:
        has_network_id = read_u8(data, offset) & 0x08 and read_u32(data, offset + 4) & 0xFF == 0
        return (ETHERNET if has_network_id else NO_TUNNEL), offset + 8
    if dst_port == _GENEVE_PORT:
        version = read_u8(data, offset) >> 6
        option_words = read_u8(data, offset) & 0x3F
        inner_layer = read_u16(data, offset + 2)
        return (
            inner_layer if version == 0 and inner_layer in _INNER_LAYERS else NO_TUNNEL
        ), offset + 8 + 4 * option_words
    if dst_port == _GTP_PORT:
        return _skip_gtp(data, offset, end)
    if dst_port == _TEREDO_PORT or src_port == _TEREDO_PORT:
        return _skip_teredo(data, offset, end)
    return NO_TUNNEL, offset


@checked_inline
def find_ip_tunnel_payload(proto: int, data: Array, offset: int, end: int) -> NextLayer:
    if proto == _IP_IN_IP:
        return IPV4, offset
    if proto == _IPV6_IN_IP:
        return IPV6, offset
    if offset + _MIN_TUNNEL_BYTES > end:
        return NO_TUNNEL, offset
    if proto == _GRE:
        return _skip_gre(data, offset, end)
    return (MPLS[0] if proto == _MPLS_IN_IP else NO_TUNNEL), offset
