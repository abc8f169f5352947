"""Conversions between address strings and the (hi, lo) pairs of int64 that records hold."""

import ipaddress
import socket
import struct
from collections.abc import Iterable

import numpy as np

from cisa.records import ARP_PORT, IPV4_MAPPED, PROTOCOL_NAMES, RESOLUTION_PROTOCOL, SCTP, TCP, UDP, Array

type Address = ipaddress.IPv4Address | ipaddress.IPv6Address
type Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_INT64_PAIR = struct.Struct(">qq")
_IPV4_PREFIX_BITS = 96  # the length of ::ffff:0:0/96


def split_address(address: str | Address) -> tuple[int, int]:
    """Return `address` as (hi, lo)."""
    parsed = ipaddress.ip_address(address) if isinstance(address, str) else address
    if parsed.version == 4:
        return 0, IPV4_MAPPED | int(parsed)
    hi, lo = _INT64_PAIR.unpack(parsed.packed)
    return hi, lo


def format_address(hi: int, lo: int) -> str:
    octets = _INT64_PAIR.pack(hi, lo)
    if hi == 0 and lo >> 32 == IPV4_MAPPED >> 32:
        return socket.inet_ntoa(octets[-4:])
    return socket.inet_ntop(socket.AF_INET6, octets)


def pack_address(address: str) -> bytes:
    """Return `address` in network byte order. This is much faster than `ipaddress`."""
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)


def get_protocol_name(proto: int) -> str:
    return PROTOCOL_NAMES.get(proto) or str(proto)


def format_service(proto: int, port: int) -> str:
    """Format a service as `22/tcp`, `icmp` or `arp`."""
    if proto in (TCP, UDP, SCTP):
        return f"{port}/{get_protocol_name(proto)}"
    if proto == RESOLUTION_PROTOCOL and port:
        return "arp" if port == ARP_PORT else "ndp"
    return get_protocol_name(proto)


def format_target(hi: int, lo: int, proto: int, port: int) -> str:
    """Format a target as `10.0.0.5:22/tcp`, `[2001:db8::1]:22/tcp` or `10.0.0.5/icmp`."""
    host = format_address(hi, lo)
    if proto not in (TCP, UDP, SCTP):
        return f"{host}/{format_service(proto, port)}"
    if ":" in host:
        host = f"[{host}]"
    return f"{host}:{port}/{get_protocol_name(proto)}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def pack_networks(networks: Iterable[Network]) -> Array:
    """Return a row per network: the high and low halves of its address, then those of its netmask."""
    rows = []
    for network in networks:
        prefix_length = network.prefixlen
        if network.version == 4:
            prefix_length += _IPV4_PREFIX_BITS
        netmask = (1 << 128) - (1 << (128 - prefix_length))
        rows.append((*split_address(network.network_address), *_INT64_PAIR.unpack(netmask.to_bytes(16))))
    return np.array(rows, np.int64).reshape(-1, 4)


def is_in_networks(networks: Iterable[Network], hi: Array, lo: Array) -> Array:
    """Return a mask of the addresses (`hi`, `lo`) that are in any of `networks`."""
    is_member = np.zeros(len(hi), np.bool_)
    for base_hi, base_lo, mask_hi, mask_lo in pack_networks(networks).tolist():
        is_member |= (hi & mask_hi == base_hi) & (lo & mask_lo == base_lo)
    return is_member
