"""Link-layer metadata in captures: firewall verdicts in pflog and NFLOG, and radiotap's flags."""

import struct

import pytest
from scapy.layers.inet import IP, TCP

from cisa.records import BROADCAST, Outcome, RecordType
from tests.inputs.netflow_exports import read_packets

PFLOG, RADIOTAP, NFLOG = 117, 127, 239
PACKET = bytes(IP(src="198.51.100.66", dst="192.0.2.10") / TCP(dport=22))
STATION = b"\2\0\0\0\0\1"


def build_nflog_frame(attributes, byte_order="<"):
    frame = b"\2\0\0\0"
    for attribute_type, value in (attributes | {9: PACKET}).items():
        frame += (
            struct.pack(f"{byte_order}HH", 4 + len(value), attribute_type) + value + bytes(-len(value) % 4)
        )
    return frame


def test_pflog_action_is_the_outcome():
    frames = [bytes([61, 2, action]) + bytes(61) + PACKET for action in (0, 1, 12)]
    records, _ = read_packets(frames, PFLOG)
    assert set(records["form"].tolist()) == {RecordType.LOGGED}
    assert records["outcome"].tolist() == [Outcome.PERMITTED, Outcome.DROPPED, Outcome.UNKNOWN]


@pytest.mark.parametrize("byte_order", "<>")
def test_nflog_prefix_is_the_outcome(byte_order):
    prefixes = [b"[UFW BLOCK] \0", b"ACCEPT\0", b"trace\n\0", b"[UFW BLOCK] \0"]
    frames = [build_nflog_frame({10: prefix}, byte_order) for prefix in prefixes] + [build_nflog_frame({})]
    records, _ = read_packets(frames, NFLOG)
    assert set(records["form"].tolist()) == {RecordType.LOGGED}
    expected = [Outcome.DROPPED, Outcome.PERMITTED, Outcome.UNKNOWN, Outcome.DROPPED, Outcome.UNKNOWN]
    assert records["outcome"].tolist() == expected


def test_nflog_link_header_marks_broadcasts():
    frames = [build_nflog_frame({16: address + STATION + b"\x08\0"}) for address in (b"\xff" * 6, STATION)]
    records, _ = read_packets(frames, NFLOG)
    assert (records["marks"] & BROADCAST).tolist() == [BROADCAST, 0]


@pytest.mark.parametrize(
    "fields", [struct.pack("<I", 2), struct.pack("<II4xQ", 1 << 31 | 3, 0, 2**64 - 1)], ids=["flags", "timer"]
)
@pytest.mark.parametrize(("flags", "padding", "expected"), [(0, 0, [22]), (0x20, 2, [22]), (0x40, 0, [])])
def test_radiotap_flags_give_padding_and_checksum_errors(fields, flags, padding, expected):
    radiotap = struct.pack("<HH", 0, 5 + len(fields)) + fields + bytes([flags])
    qos_header = b"\x88\1\0\0" + STATION * 3 + bytes(4 + padding)
    records, _ = read_packets([radiotap + qos_header + b"\xaa\xaa\3\0\0\0\x08\0" + PACKET], RADIOTAP)
    assert records["dst_port"].tolist() == expected
