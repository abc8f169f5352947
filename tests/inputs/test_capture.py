"""Decoding of pcap and pcapng captures."""

import struct
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.contrib.geneve import GENEVE
from scapy.contrib.mpls import MPLS
from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoRequest,
    ICMPv6PacketTooBig,
    ICMPv6ParamProblem,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
)
from scapy.layers.l2 import ARP, GRE, CookedLinux, Dot1AD, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN

from cisa.addresses import format_address
from cisa.inputs.files import InputFile
from cisa.inputs.formats import Formats
from cisa.inputs.packets.capture import CaptureReader, is_capture
from cisa.records import BROADCAST, HAS_FLAGS, PAYLOAD, SECOND, SYN, Outcome, RecordType, concatenate_rows
from tests.inputs.netflow_exports import build_flow_set, build_ipfix_message, build_template_set

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
V4 = IP(src="192.0.2.1", dst="192.0.2.2")
V6 = IPv6(src="2001:db8::1", dst="2001:db8::2")
OUTER = ETHER / IP(src="198.51.100.1", dst="198.51.100.2")
PROBE = V4 / TCP(sport=40000, dport=22)
TIME = 1_700_000_000


def build_pcap(*frames, link=1, snap=None, time=TIME):
    header = struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, link)
    raw_frames = [bytes(frame) for frame in frames]
    return header + b"".join(
        struct.pack("<4I", time, 5, len(raw[:snap]), len(raw)) + raw[:snap] for raw in raw_frames
    )


def build_block(block_type, body):
    body += bytes(-len(body) % 4)
    size = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", block_type) + size + body + size


def build_packet_block(frame, ticks=TIME * SECOND, interface=0):
    raw = bytes(frame)
    return build_block(6, struct.pack("<5I", interface, *divmod(ticks, 1 << 32), len(raw), len(raw)) + raw)


def build_pcapng(*blocks, options=b""):
    section = build_block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))
    return section + build_block(1, struct.pack("<HxxI", 1, 0) + options) + b"".join(blocks)


def parse_capture(data, chunk_size=None):
    """Parse `data` in chunks of `chunk_size` bytes (default: one chunk). Return the records and counters."""
    reader = CaptureReader()
    parts = []
    unconsumed = b""
    for start in range(0, len(data), chunk_size or len(data)):
        unconsumed += data[start : start + (chunk_size or len(data))]
        records, consumed_bytes = reader.parse_records(memoryview(unconsumed), False)
        parts.append(records)
        unconsumed = unconsumed[consumed_bytes:]
        assert len(unconsumed) <= 1 << 20
    parts.append(reader.parse_records(memoryview(unconsumed), True)[0])
    return concatenate_rows(parts), reader.stats


def decode_single_frame(frame, **options):
    (record,), _ = parse_capture(build_pcap(frame, **options))
    return record


def summarize_record(record):
    return format_address(record["src_hi"], record["src_lo"]), record["proto"], record["dst_port"]


def test_tcp_packet_fields():
    record = decode_single_frame(
        ETHER / IP(src="192.0.2.1", dst="192.0.2.2", ttl=7) / TCP(sport=9, dport=22) / b"hi"
    )
    fields = ["time", "src_port", "dst_port", "flags", "ttl", "src_bytes", "src_packets", "count"]
    assert record[fields].tolist() == (TIME * SECOND + 5, 9, 22, SYN, 7, 42, 1, 1)
    assert record["marks"] & PAYLOAD


def test_icmpv6_echo_type_and_identifier():
    assert decode_single_frame(ETHER / V6 / ICMPv6EchoRequest(id=77))[["src_port", "ident"]].tolist() == (
        128,
        77,
    )


def test_padding_is_not_payload():
    assert not decode_single_frame(bytes(ETHER / PROBE) + bytes(6))["marks"] & PAYLOAD


def test_offloaded_segment_uses_the_wire_length():
    record = decode_single_frame(
        ETHER / IP(src="192.0.2.1", dst="192.0.2.2", len=0) / TCP() / bytes(9000), snap=60
    )
    assert (record["src_bytes"], record["marks"] & PAYLOAD) == (9040, PAYLOAD)


def test_link_layer_multicast_sets_the_broadcast_mark():
    assert (
        decode_single_frame(Ether(src=ETHER.src, dst="01:00:5e:00:00:01") / V4 / UDP())["marks"] & BROADCAST
    )
    assert decode_single_frame(CookedLinux(pkttype=1) / V4 / UDP(), link=113)["marks"] & BROADCAST
    assert not decode_single_frame(CookedLinux(pkttype=4) / V4 / UDP(), link=113)["marks"] & BROADCAST


ENCAPSULATED_FRAMES = [
    ETHER / Dot1AD() / Dot1Q() / PROBE,
    ETHER / MPLS(s=0) / MPLS(s=1) / PROBE,
    ETHER / MPLS(s=1) / bytes(4) / ETHER / PROBE,
    OUTER / PROBE,
    ETHER / V6 / PROBE,
    OUTER / GRE(chksum_present=1, key_present=1) / PROBE,
    OUTER / GRE(proto=0x6558) / ETHER / PROBE,
    OUTER / GRE(proto=0x88BE) / ETHER / PROBE,
    OUTER / GRE(proto=0x88BE, seqnum_present=1) / bytes(8) / ETHER / PROBE,
    OUTER / GRE(proto=0x22EB) / (bytes(11) + b"\1" + bytes(8)) / ETHER / PROBE,
    OUTER / UDP(dport=4789) / VXLAN(flags=8) / ETHER / PROBE,
    OUTER / UDP(dport=6081) / GENEVE(proto=0x0800) / PROBE,
    OUTER / UDP(dport=2152) / bytes.fromhex("34ff0030 00000001 00000085 01000000") / PROBE,
]


@pytest.mark.parametrize("frame", ENCAPSULATED_FRAMES, ids=lambda frame: frame.summary()[:60])
def test_the_innermost_packet_is_the_record(frame):
    assert summarize_record(decode_single_frame(frame)) == ("192.0.2.1", 6, 22)


@pytest.mark.parametrize(
    ("link", "header"),
    [
        (108, "00000002"),
        (50, "ff030021"),
        (51, "1100000100000021"),
        (104, "0f000800"),
        (117, "3d" + "00" * 63),
    ],
)
def test_link_layer_header_is_skipped(link, header):
    assert summarize_record(decode_single_frame(bytes.fromhex(header) + bytes(PROBE), link=link)) == (
        "192.0.2.1",
        6,
        22,
    )


@pytest.mark.parametrize("network", [IP(src="192.0.2.1", dst="192.0.2.2"), V6], ids=["v4", "v6"])
def test_every_protocol_gives_a_record_when_empty(network):
    field = "proto" if IP in network else "nh"
    frames = [ETHER / type(network)(src=network.src, dst=network.dst, **{field: n}) for n in range(256)]
    records, _ = parse_capture(build_pcap(*(bytes(frame).ljust(60, b"\0") for frame in frames)))
    assert records[["proto", "dst_port"]].tolist() == [(n, 0) for n in range(256)]


@pytest.mark.parametrize("port", [4789, 6081, 2152, 3544])
def test_a_probe_of_a_tunnel_port_stays_a_probe(port):
    assert summarize_record(decode_single_frame(ETHER / V4 / UDP(dport=port) / (b"\xf1" * 80))) == (
        "192.0.2.1",
        17,
        port,
    )


@pytest.mark.parametrize(
    ("error", "embedded", "outcome"),
    [
        (OUTER / ICMP(type=3, code=3), PROBE, Outcome.REFUSED),
        (OUTER / ICMP(type=3, code=4), PROBE, Outcome.UNKNOWN),
        (OUTER / ICMP(type=11), PROBE, Outcome.UNKNOWN),
        (ETHER / V6 / ICMPv6DestUnreach(), V6 / TCP(dport=22), Outcome.REFUSED),
        (ETHER / V6 / ICMPv6ParamProblem(code=1), V6 / TCP(dport=22), Outcome.REFUSED),
        (ETHER / V6 / ICMPv6PacketTooBig(), V6 / TCP(dport=22), Outcome.UNKNOWN),
    ],
)
def test_icmp_error_yields_the_embedded_packet(error, embedded, outcome):
    record = decode_single_frame(error / bytes(embedded)[:-12])
    assert (*summarize_record(record), record["form"], record["outcome"]) == (
        embedded.src,
        6,
        22,
        RecordType.ICMP_EMBEDDED,
        outcome,
    )
    assert not record["marks"] & HAS_FLAGS


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0), (0, 0, 1)])
def test_fragmented_tcp_header_is_reassembled(order):
    header = bytes(PROBE[TCP])
    ipv6_fragments = [
        V6 / IPv6ExtHdrFragment(nh=6, offset=n, m=n < 2, id=9) / header[8 * n : 8 * n + 8] for n in range(3)
    ]
    for fragments in (fragment(PROBE, 8), ipv6_fragments):
        records, stats = parse_capture(build_pcap(*(ETHER / fragments[n] for n in order)))
        assert records[["src_port", "dst_port", "flags"]].tolist() == [(40000, 22, SYN)]
        assert (stats.read, stats.ignored) == (1, 2)


def test_each_frame_is_accounted_for():
    nested = PROBE
    for _ in range(8):
        nested = V4 / nested
    arp = ETHER / ARP(hwsrc=ETHER.src, psrc="192.0.2.1")
    _, stats = parse_capture(
        build_pcap(
            ETHER / PROBE, arp, ETHER / nested, bytes(ETHER / PROBE)[:40], ETHER / IP(src="192.0.2.1", ihl=2)
        )
    )
    assert (stats.read, stats.ignored) == (1, 1)
    assert stats.rejected == Counter(
        ["headers nested too deeply", "packet ends inside a header", "malformed IP header"]
    )
    assert stats.first_rejected == "packet 3: headers nested too deeply"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (build_pcap(), "the capture holds no packets"),
        (build_pcap(PROBE, link=189), "link type 189 (USB_LINUX)"),
        (build_pcap(ETHER / PROBE, snap=40), "header cut off by the snap length"),
        (build_pcap(ETHER / V6 / TCP(), snap=40), "header cut off by the snap length"),
    ],
    ids=["empty", "link", "snapped", "snapped-ipv6"],
)
def test_capture_without_records_reports_the_reason(tmp_path, data, reason):
    (tmp_path / "bad.pcap").write_bytes(data)
    file = InputFile(str(tmp_path / "bad.pcap"), Formats())
    assert list(file.iter_batches()) == []
    assert reason in file.error


THREE_PACKET_CAPTURES = {
    "pcap": build_pcap(*[ETHER / PROBE] * 3),
    "pcapng": build_pcapng(*[build_packet_block(ETHER / PROBE)] * 3),
}


@pytest.mark.parametrize("container", THREE_PACKET_CAPTURES)
def test_truncated_capture_keeps_earlier_packets(container):
    capture = THREE_PACKET_CAPTURES[container]
    assert is_capture(capture[:12])
    records, stats = parse_capture(capture[:-9])
    assert len(records) == 2
    assert stats.warnings == ["capture cut off mid-packet: nothing after packet 2 could be read"]


@pytest.mark.parametrize("container", THREE_PACKET_CAPTURES)
def test_concatenated_captures_are_read(container):
    capture = THREE_PACKET_CAPTURES[container]
    assert len(parse_capture(capture * 2, 7)[0]) == 6


def test_timestamp_equal_to_a_magic_number_is_not_a_file_header():
    assert decode_single_frame(ETHER / PROBE, time=0x4D3CB2A1)["time"] // SECOND == 0x4D3CB2A1


def test_an_impossible_length_ends_the_reading():
    records, stats = parse_capture(
        build_pcap(ETHER / PROBE) + struct.pack("<4I", 0, 0, 0xFFFFFFF0, 60) + bytes(3 << 20), 1 << 19
    )
    assert (len(records), stats.first_rejected) == (1, "packet 2: impossible packet length")


def test_pcapng_timestamp_options_and_block_types():
    options = struct.pack("<HHB3xHHq", 9, 1, 0x80 | 10, 14, 8, TIME)  # 1/1024 s, and an offset
    frame = ETHER / PROBE
    simple_block = build_block(3, struct.pack("<I", len(frame)) + bytes(frame))
    blocks = (
        build_packet_block(frame, 1536),
        build_block(10, bytes(3 << 20)),
        simple_block,
        build_packet_block(frame, interface=1),
    )
    records, stats = parse_capture(build_pcapng(*blocks, options=options), 1 << 19)
    assert records["time"].tolist() == [(TIME + 1.5) * SECOND] * 2
    assert stats.first_rejected == "packet 3: malformed packet block"


EXPORT = build_ipfix_message(
    build_template_set(256, [(8, 4), (12, 4)]), build_flow_set(256, bytes(range(16)))
)
FRAMES = [
    *ENCAPSULATED_FRAMES,
    OUTER / UDP() / EXPORT,
    ETHER / V6 / IPv6ExtHdrDestOpt() / UDP(),
    OUTER / ICMP(type=3) / PROBE,
]
FRAMES = [bytes(frame) for frame in (*FRAMES, *(ETHER / ip_fragment for ip_fragment in fragment(PROBE, 8)))]
SAMPLES = [build_pcap(*FRAMES), build_pcapng(*map(build_packet_block, FRAMES))]
MUTATIONS = st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), max_size=30)


def mutate_bytes(data, mutations):
    data = bytearray(data)
    for offset, value in mutations:
        data[offset % len(data)] = value
    return bytes(data)


def test_flow_records_follow_their_export_packet():
    records, _ = parse_capture(
        build_pcap(OUTER / UDP() / EXPORT, ETHER / PROBE, OUTER / UDP() / (EXPORT + b"x"))
    )
    assert records["form"].tolist() == [
        RecordType.PACKET,
        RecordType.UNIDIRECTIONAL_FLOW,
        RecordType.UNIDIRECTIONAL_FLOW,
        RecordType.PACKET,
        RecordType.PACKET,
    ]


@given(st.sampled_from(SAMPLES), MUTATIONS, st.integers(1, 300))
def test_result_is_independent_of_chunk_size(sample, mutations, chunk_size):
    data = mutate_bytes(sample, mutations)
    expected, stats = parse_capture(data)
    actual, chunked_stats = parse_capture(data, chunk_size)
    assert actual.tolist() == expected.tolist()
    assert chunked_stats.read == stats.read
    assert chunked_stats.ignored == stats.ignored
    assert chunked_stats.rejected == stats.rejected


@settings(max_examples=300)
@given(
    st.sampled_from(FRAMES), MUTATIONS, st.sampled_from([1, 1, 1, 0, 9, 101, 105, 113, 117, 127, 239, 276])
)
def test_no_read_passes_the_end_of_a_frame(frame, mutations, link):
    """Put the frame at the end of its buffer, so that an out-of-bounds read raises."""
    frame = mutate_bytes(frame, mutations[:4])
    reader = CaptureReader()
    for size in range(len(frame) + 1):
        reader.parse_records(memoryview(build_pcap(frame[:size], link=link)), False)
    assert reader.stats.received > len(frame)
