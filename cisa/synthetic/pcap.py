"""Encoder of generated packets as an Ethernet pcap. Only the IPv4 header has a checksum."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from cisa.records import SECOND, TCP, UDP, Array, Records

FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)

_PACKETS_PER_CHUNK = 50_000
_ETHERNET_HEADER_BYTES = 14
_SHORT_HEADER_BYTES = 8  # size of a UDP or ICMP header, which is stored in the start of a `_TCP_HEADER`

# A pcap record header followed by an Ethernet header.
_FRAME_HEADER = np.dtype(
    [
        ("seconds", "<u4"),
        ("microseconds", "<u4"),
        ("captured_length", "<u4"),
        ("original_length", "<u4"),
        ("mac_addresses", "S12"),
        ("ether_type", ">u2"),
    ]
)
_IPV4_HEADER = np.dtype(
    [
        ("version", ">u2"),
        ("length", ">u2"),
        ("fragment", ">u4"),
        ("ttl", "u1"),
        ("proto", "u1"),
        ("checksum", ">u2"),
        ("src", ">u4"),
        ("dst", ">u4"),
    ]
)
_IPV6_HEADER = np.dtype(
    [
        ("version", ">u4"),
        ("length", ">u2"),
        ("proto", "u1"),
        ("ttl", "u1"),
        ("src", ">i8", 2),
        ("dst", ">i8", 2),
    ]
)
_TCP_HEADER = np.dtype(
    [
        ("src_port", ">u2"),
        ("dst_port", ">u2"),
        ("seq", ">u4"),
        ("ack", ">u4"),
        ("offset", "u1"),
        ("flags", "u1"),
        ("window", ">u2"),
        ("checksum_and_urgent", ">u4"),
    ]
)


def _build_transport_headers(packets: Records) -> Array:
    headers = np.zeros(len(packets), _TCP_HEADER)
    for name in ("src_port", "dst_port", "seq", "ack", "flags"):
        headers[name] = packets[name]
    headers["offset"] = _TCP_HEADER.itemsize << 2
    headers["window"] = 64240
    # The upper 16 bits of `seq` overlay the UDP length and the ICMP identifier.
    is_udp = packets["proto"] == UDP
    headers["seq"][is_udp] = (_SHORT_HEADER_BYTES + packets["payload"][is_udp].astype(np.uint32)) << 16
    is_icmp = ~np.isin(packets["proto"], (TCP, UDP))
    headers["src_port"][is_icmp] = packets["src_port"][is_icmp] << 8
    headers["dst_port"][is_icmp] = 0
    headers["seq"][is_icmp] = packets["dst_port"][is_icmp].astype(np.uint32) << 16
    return headers


def _build_ip_headers(packets: Records, ip_payload_sizes: Array) -> tuple[Array, Array]:
    """Return both an IPv4 and an IPv6 header for every packet."""
    ipv4 = np.zeros(len(packets), _IPV4_HEADER)
    ipv6 = np.zeros(len(packets), _IPV6_HEADER)
    for name in ("ttl", "proto"):
        ipv4[name] = ipv6[name] = packets[name]
    for name in ("src", "dst"):
        ipv4[name] = packets[name][:, 1] & 0xFFFFFFFF
        ipv6[name] = packets[name]
    ipv4["version"] = 0x4500
    ipv4["length"] = _IPV4_HEADER.itemsize + ip_payload_sizes
    ipv6["version"] = 6 << 28
    ipv6["length"] = ip_payload_sizes
    word_sums = ipv4.view(">u2").reshape(len(ipv4), -1).sum(axis=1)
    ipv4["checksum"] = 0xFFFF - ((word_sums - 1) % 0xFFFF + 1)
    return ipv4, ipv6


def _encode_frames(packets: Records) -> bytes:
    packet_count = len(packets)
    is_ipv6 = packets["src"][:, 0] != 0
    ipv4_sizes = np.where(is_ipv6, 0, _IPV4_HEADER.itemsize)
    ipv6_sizes = np.where(is_ipv6, _IPV6_HEADER.itemsize, 0)
    transport_sizes = np.where(packets["proto"] == TCP, _TCP_HEADER.itemsize, _SHORT_HEADER_BYTES)
    payload_sizes = packets["payload"].astype(np.int64)
    ip_payload_sizes = transport_sizes + payload_sizes

    frames = np.zeros(packet_count, _FRAME_HEADER)
    frames["seconds"], frames["microseconds"] = np.divmod(packets["time"], SECOND)
    frames["original_length"] = _ETHERNET_HEADER_BYTES + ipv4_sizes + ipv6_sizes + ip_payload_sizes
    frames["captured_length"] = frames["original_length"]
    frames["mac_addresses"] = b"\2\0\0\0\0\2\2\0\0\0\0\1"
    frames["ether_type"] = np.where(is_ipv6, 0x86DD, 0x0800)
    ipv4, ipv6 = _build_ip_headers(packets, ip_payload_sizes)
    payloads = np.full((packet_count, payload_sizes.max()), ord("x"), np.uint8)

    # Concatenate all possible headers in one row per packet, then mask out the bytes that it does not use.
    blocks = []
    masks = []
    for layer, sizes in (
        (frames, np.full(packet_count, _FRAME_HEADER.itemsize)),
        (ipv4, ipv4_sizes),
        (ipv6, ipv6_sizes),
        (_build_transport_headers(packets), transport_sizes),
        (payloads, payload_sizes),
    ):
        width = layer.nbytes // packet_count
        blocks.append(layer.view(np.uint8).reshape(packet_count, width))
        masks.append(np.arange(width) < sizes[:, None])
    return np.hstack(blocks)[np.hstack(masks)].tobytes()


def iter_pcap_chunks(batches: Iterable[Records]) -> Iterator[bytes]:
    """Yield the file header, then the encoded packets of `batches` in chunks."""
    yield FILE_HEADER
    for packets in batches:
        for start in range(0, len(packets), _PACKETS_PER_CHUNK):
            yield _encode_frames(packets[start : start + _PACKETS_PER_CHUNK])


def write_pcap(path: Path, *batches: Records) -> Path:
    with path.open("wb") as file:
        file.writelines(iter_pcap_chunks(batches))
    return path
