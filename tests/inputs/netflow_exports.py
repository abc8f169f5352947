"""Test helpers that build flow exports, generate them with softflowd, and decode them."""

import socket
import struct
import subprocess

import numpy as np
from scapy.utils import RawPcapWriter

from cisa.addresses import split_address
from cisa.inputs.flows.exports import ExportDecoder
from cisa.inputs.packets.capture import CaptureReader
from cisa.inputs.packets.exports import DATAGRAM
from cisa.inputs.packets.octets import as_byte_array
from cisa.inputs.reader import InputStats
from cisa.records import SECOND, UDP, concatenate_rows
from tests.namespaces import enter_network_namespace, require_programs

EXPORT_TIME_SECONDS = 1_700_000_000
V9_TEMPLATE_SET = 0
IPFIX_TEMPLATE_SET = 2
IPFIX_OPTIONS_SET = 3
_ENTERPRISE_BIT = 0x8000
_SO_RCVBUFFORCE = 33
_EXPORTER_ADDRESS = socket.inet_aton("10.255.0.1")
_COLLECTOR_ADDRESS = socket.inet_aton("10.255.0.2")


def decode_exports(payloads, senders=None, ports=None):
    """Decode `payloads`, sent from `senders` and `ports`. Return the records and the statistics."""
    datagrams = np.zeros(len(payloads), DATAGRAM)
    offset = 0
    for index, payload in enumerate(payloads):
        hi, lo = split_address(senders[index] if senders else "192.0.2.1")
        port = ports[index] if ports else 40000
        columns = ["time", "src_hi", "src_lo", "src_port", "start", "end"]
        datagrams[columns][index] = (
            EXPORT_TIME_SECONDS * SECOND,
            hi,
            lo,
            port,
            offset,
            offset + len(payload),
        )
        offset += len(payload)
    stats = InputStats()
    records, _ = ExportDecoder(stats).decode_datagrams(as_byte_array(b"".join(payloads)), datagrams)
    return records, stats


def read_packets(packets, link_type=101, chunk_bytes=1 << 20):
    """Decode a pcap of `packets` in chunks of `chunk_bytes`. Return the records and the statistics."""
    capture = struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, link_type)
    for packet in map(bytes, packets):
        capture += struct.pack("<4I", EXPORT_TIME_SECONDS, 0, len(packet), len(packet)) + packet
    reader = CaptureReader()
    parts = []
    offset = 0
    for end in range(chunk_bytes, len(capture) + chunk_bytes, chunk_bytes):
        records, consumed_bytes = reader.parse_records(memoryview(capture[offset:end]), end >= len(capture))
        parts.append(records)
        offset += consumed_bytes
    return concatenate_rows(parts), reader.stats


def build_flow_set(set_id, body):
    return struct.pack(">HH", set_id, 4 + len(body)) + body


def build_template_set(template_id, fields, set_id=IPFIX_TEMPLATE_SET):
    """Build a set with one template. `fields` has tuples (element, size) or (element, size, enterprise)."""
    body = struct.pack(">HH", template_id, len(fields))
    if set_id == IPFIX_OPTIONS_SET:
        body += struct.pack(">H", 1)  # scope field count
    for element, size, *enterprise in fields:
        if enterprise:
            body += struct.pack(">HHI", element | _ENTERPRISE_BIT, size, *enterprise)
        else:
            body += struct.pack(">HH", element, size)
    return build_flow_set(set_id, body)


def build_ipfix_message(*sets, domain=0, sequence=0):
    body = b"".join(sets)
    return struct.pack(">HHIII", 10, 16 + len(body), EXPORT_TIME_SECONDS, sequence, domain) + body


def build_v9_message(*sets, uptime_ms=0, sequence=0):
    return struct.pack(">HHIIII", 9, len(sets), uptime_ms, EXPORT_TIME_SECONDS, sequence, 0) + b"".join(sets)


def run_softflowd(capture, collector, *options):
    """Run softflowd on the file `capture`, exporting to the address `collector`."""
    require_programs("softflowd")
    command = ["softflowd", "-d", "-6", "-m", "1000000", "-c", "none", "-r", capture, "-n", collector]
    subprocess.run([*command, *options], check=True, capture_output=True, timeout=300)


def capture_softflowd_exports(capture, *options):
    """Return the datagrams that softflowd exports for the file `capture`."""
    with enter_network_namespace(), socket.socket(type=socket.SOCK_DGRAM) as collector:
        collector.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 28)
        collector.bind(("127.0.0.1", 2055))
        run_softflowd(capture, "127.0.0.1:2055", *options)
        collector.sendto(b"", collector.getsockname())  # An empty datagram marks the end.
        return list(iter(lambda: collector.recv(1 << 16), b""))


def write_exports(path, payloads):
    """Write a pcap in which `payloads` are UDP datagrams sent to a collector."""
    with RawPcapWriter(str(path), linktype=101) as capture:
        capture.write_header(None)
        for payload in payloads:
            ip_header = struct.pack(
                ">BxH4xBB2x4s4s", 0x45, 28 + len(payload), 64, UDP, _EXPORTER_ADDRESS, _COLLECTOR_ADDRESS
            )
            udp_header = struct.pack(">3H2x", 40000, 2055, 8 + len(payload))
            capture.write_packet(ip_header + udp_header + payload, sec=EXPORT_TIME_SECONDS, usec=0)
    return path
