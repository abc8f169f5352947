"""ARP and IPv6 neighbour discovery, as `ADDRESS_RESOLUTION` records.

A request goes from the host that asks to the address that it asks for, and a reply goes the other way.
"""

import numpy as np

from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.frames import IGNORED, READ
from cisa.inputs.packets.links import COOKED, COOKED2, ETHERNET
from cisa.inputs.packets.octets import read_i64, read_u16, read_u32
from cisa.records import (
    ACK,
    ADDRESS_RESOLUTION,
    ARP_PORT,
    ICMPV6,
    IPV4_MAPPED,
    NEIGHBOUR_DISCOVERY_PORT,
    NO_EVIDENCE,
    RESOLUTION_PROTOCOL,
    SYN,
    Array,
    Row,
)

# ARP (RFC 826), for IPv4 over a link with 6-byte hardware addresses.
_ARP_BYTES = 28
_ARP_ADDRESS_FORMAT = 0x0800_06_04  # protocol type, hardware address length, protocol address length
_ARP_REQUEST = 1
_ARP_REPLY = 2

# Neighbour discovery (RFC 4861).
_SOLICITATION = 135
_ADVERTISEMENT = 136
_TARGET_OFFSET = 8
_MESSAGE_BYTES = 24

# A direct-mapped cache of the source networks that each MAC address sent from, per IP version.
# A host may have addresses in two networks, so a third one identifies a router.
SENDER = np.dtype([("key", "i8"), ("first_network", "i8"), ("second_network", "i8"), ("is_router", "i8")])
SENDER_TABLE_SIZE = 1 << 12
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


@checked_inline
def _mark_resolution(row: Row, port: int, is_reply: bool) -> None:
    row.marks = ADDRESS_RESOLUTION
    row.proto = RESOLUTION_PROTOCOL
    row.src_port = row.dst_port = port
    row.flags = ACK if is_reply else 0


@checked_inline
def read_arp(data: Array, offset: int, end: int, row: Row) -> int:
    """Fill `row` from an ARP packet and return the parse status. An announcement counts as a reply."""
    if offset + _ARP_BYTES > end or read_u32(data, offset + 2) != _ARP_ADDRESS_FORMAT:
        return IGNORED
    operation = read_u16(data, offset + 6)
    sender = read_u32(data, offset + 14)
    target = read_u32(data, offset + 24)
    if operation not in (_ARP_REQUEST, _ARP_REPLY) or sender == 0 or target == 0:
        return IGNORED
    row.src_lo = IPV4_MAPPED | sender
    row.dst_lo = IPV4_MAPPED | target
    _mark_resolution(row, ARP_PORT, operation == _ARP_REPLY or sender == target)
    return READ


@checked_inline
def is_neighbour_discovery(row: Row, offset: int, end: int) -> bool:
    """Return whether `row` is a whole solicitation or advertisement, other than a duplicate address check."""
    if row.proto != ICMPV6 or row.src_port not in (_SOLICITATION, _ADVERTISEMENT):
        return False
    return bool(offset + _MESSAGE_BYTES <= end and row.src_hi | row.src_lo)


@checked_inline
def convert_neighbour_discovery(data: Array, offset: int, row: Row) -> None:
    """Convert `row`, the ICMPv6 record of the message at `offset`, to an address resolution record."""
    target_hi = read_i64(data, offset + _TARGET_OFFSET)
    target_lo = read_i64(data, offset + _TARGET_OFFSET + 8)
    is_reply = row.src_port == _ADVERTISEMENT
    if is_reply:
        row.src_hi = target_hi
        row.src_lo = target_lo
    else:
        row.dst_hi = target_hi
        row.dst_lo = target_lo
    _mark_resolution(row, NEIGHBOUR_DISCOVERY_PORT, is_reply)


@checked_inline
def _get_sender_key(data: Array, frame: Row, row: Row) -> int:
    """Combine the source MAC address of `frame` with the IP version. Return 0 if there is no address."""
    if frame.layer != ETHERNET and frame.layer != COOKED and frame.layer != COOKED2:
        return 0
    offset = frame.start + (12 if frame.layer == COOKED2 else 6)
    mac_address = read_u32(data, offset) << 16 | read_u16(data, offset + 4)
    return 2 * mac_address + (1 if row.src_hi else 0) if mac_address else 0


@checked_inline
def _get_sender_index(key: int) -> int:
    return mix_hash(key, _HASH_MULTIPLIER) & (SENDER_TABLE_SIZE - 1)


@checked_inline
def record_sender(data: Array, frame: Row, row: Row, senders: Array) -> None:
    """Record the source network, a /24 or /64, of a SYN or SYN-ACK for the MAC address that sent it."""
    if not row.flags & SYN:
        return
    key = _get_sender_key(data, frame, row)
    sender = senders[_get_sender_index(key)]
    network = row.src_hi if row.src_hi else row.src_lo >> 8
    if sender.key != key:
        sender.key = key
        sender.first_network = network
        sender.second_network = network
        sender.is_router = 0
    elif sender.first_network == sender.second_network:
        sender.second_network = network
    elif network != sender.first_network and network != sender.second_network:
        sender.is_router = 1


@checked_inline
def exempt_router(data: Array, frame: Row, row: Row, senders: Array) -> None:
    """Mark the address resolution `row` as no evidence if a router sent it, which asks for other hosts."""
    key = _get_sender_key(data, frame, row)
    sender = senders[_get_sender_index(key)]
    if key != 0 and sender.key == key and sender.is_router:
        row.marks |= NO_EVIDENCE
