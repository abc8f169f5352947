"""The record type that all inputs produce and all algorithms read.

An input fills a row per packet, log line or flow record. The flow table turns those into rows of the
same type, one per connection, with the initiator as `src` and an `outcome`.

- Times are microseconds since the epoch, in UTC.
- An address is its IPv6 form as two signed 64-bit integers, `hi` and `lo`; IPv4 is in ::ffff:0:0/96.
- ICMP has its type in `src_port` and its code in `dst_port`. Other protocols without ports have zeros.
- A field that an input cannot provide is zero, and its `HAS_` bit in `marks` is clear.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Records = NDArray[np.void]
type Row = Any  # one element of a structured array, inside a kernel

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

RECORD_FIELDS = [
    ("time", "i8"),  # when the packet was seen, or the connection began
    ("src_hi", "i8"),
    ("src_lo", "i8"),
    ("dst_hi", "i8"),
    ("dst_lo", "i8"),
    ("src_port", "u2"),
    ("dst_port", "u2"),
    ("ident", "u2"),  # ICMP echo identifier
    ("marks", "u2"),  # bit flags, defined below
    ("proto", "u1"),
    ("flags", "u1"),  # TCP flags: of the packet, or the union of those from `src` in a flow record
    ("ttl", "u1"),
    ("outcome", "u1"),  # an `Outcome`
    ("form", "u1"),  # a `RecordType`
    ("input", "u1"),  # id of the input that produced it
    ("urgent", "u1"),  # captured packets with URG set; this and the next field saturate
    ("wrong_fragments", "u1"),  # captured first fragments whose length is not a multiple of 8
    ("count", "u4"),  # number of occurrences: 1, except for "message repeated N times"
    ("duration", "f4"),  # seconds
    ("src_bytes", "u4"),  # these four saturate
    ("dst_bytes", "u4"),
    ("src_packets", "u4"),
    ("dst_packets", "u4"),
    ("opening", "i8"),  # in the end event of a captured connection: see inputs/table/opening.py
]
RECORD = np.dtype(RECORD_FIELDS, align=True)


class RecordType(IntEnum):
    """What a row describes, which decides how the flow table pairs it."""

    PACKET = 0  # a captured packet; the flow table determines the outcome
    ICMP_EMBEDDED = 1  # the packet inside an ICMP error, in its original direction and with its outcome
    LOGGED = 2  # one packet in a firewall's log, possibly a reply; `outcome` is the firewall's verdict
    BIDIRECTIONAL_FLOW = 3  # a connection whose initiator (`src`) and outcome the device reported
    UNIDIRECTIONAL_FLOW = 4  # one direction of a connection, as NetFlow exports it


class Outcome(IntEnum):
    """The result of a connection attempt."""

    UNKNOWN = 0
    PERMITTED = 1  # a firewall allowed it, which does not prove that it was answered
    REFUSED = 2
    UNANSWERED = 3
    DROPPED = 4
    HALF_OPEN = 5  # answered, but the initiator never finished the handshake
    ACCEPTED = 6


# Bits of `marks` that inputs set.
HAS_FLAGS = 1 << 0
HAS_TTL = 1 << 1
HAS_VOLUME = 1 << 2  # bytes and packets
HAS_DURATION = 1 << 3
PAYLOAD = 1 << 4  # the packet carried data
BROADCAST = 1 << 5  # sent to a link-layer broadcast or multicast address
SAMPLED = 1 << 6  # the exporter samples packets, so a missing reply is no evidence
CLOSING = 1 << 7  # logged when the connection ended; its start may have been logged too
ADDRESS_RESOLUTION = 1 << 13  # ARP or neighbour discovery; a reply has ACK in `flags`

# Bits of `marks` that the flow table sets.
NO_EVIDENCE = 1 << 8  # a reply, late packet, multicast or traceroute: not a first contact
REVISION = 1 << 9  # a new outcome for a connection that was already reported
WEAK = 1 << 10  # benign traffic also fails this way, so it counts as a target but not as a failure
CLOSED = 1 << 11  # on an end event: the connection closed or failed, rather than timing out
INCIDENTAL_PORT = 1 << 12  # a negotiation or a traceroute chose the port, so it is no part of a port scan
VOLUME_SAMPLE = 1 << 14  # not a connection, but a sample of unsolicited packets: see inputs/table/samples.py
VOLUME_SAMPLING_INTERVAL = 8  # the packets that one such sample stands for

# TCP flags.
FIN = 1
SYN = 2
RST = 4
PSH = 8
ACK = 16
URG = 32

# IP protocol numbers.
ICMP = 1
TCP = 6
UDP = 17
ICMPV6 = 58
SCTP = 132

# Address resolution has a reserved protocol number, and one of these values in both port fields.
RESOLUTION_PROTOCOL = 255
ARP_PORT = 0x0806
NEIGHBOUR_DISCOVERY_PORT = 135

IPV4_MAPPED = 0xFFFF << 32  # `lo` of 0.0.0.0; `hi` is 0

PROTOCOL_NAMES = {ICMP: "icmp", TCP: "tcp", UDP: "udp", ICMPV6: "icmpv6", SCTP: "sctp"}


def create_empty_records() -> Records:
    return np.empty(0, RECORD)


def take_rows(rows: Records, indices: Array) -> Records:
    """Return `rows[indices]`, copying raw bytes rather than one field at a time."""
    return rows.view(f"V{rows.itemsize}")[indices].view(rows.dtype)


def drop_marked(records: Records, marks: int = ADDRESS_RESOLUTION | VOLUME_SAMPLE) -> Records:
    """Return the `records` that have none of `marks`. By default that leaves only connections."""
    matched_marks = records["marks"] & marks
    return take_rows(records, np.flatnonzero(matched_marks == 0)) if matched_marks.any() else records


def drop_address_resolution(records: Records) -> Records:
    return drop_marked(records, ADDRESS_RESOLUTION)


def select_fields(rows: Records, fields: np.dtype[np.void]) -> Records:
    """Copy `rows` to the dtype `fields`, matching fields by name.

    A field that `rows` lacks, for example because an earlier version stored them, is zero.
    """
    selected = np.zeros(len(rows), fields)
    for name in set(fields.names or ()).intersection(rows.dtype.names or ()):
        selected[name] = rows[name]
    return selected


def concatenate_rows(parts: list[Records]) -> Records:
    """Concatenate `parts` as raw bytes, because numpy copies structured rows one field at a time."""
    if not parts:
        return create_empty_records()
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].dtype
    raw_parts = [part.view(f"V{dtype.itemsize}") for part in parts]
    return np.concatenate(raw_parts).view(dtype)
