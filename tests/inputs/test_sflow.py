"""The sFlow v5 decoder, in captures and on the collector's port."""

import socket
import struct
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Ether

from cisa.config import Config
from cisa.inputs.feeds.netflow import NetflowFeed
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.records import SAMPLED, SECOND, SYN, Outcome, RecordType
from tests.inputs.netflow_exports import EXPORT_TIME_SECONDS, decode_exports, read_packets
from tests.namespaces import enter_network_namespace

SCANNER = "198.51.100.66"
ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
V5_MESSAGE = struct.pack(">HHIII8x", 5, 1, 0, EXPORT_TIME_SECONDS, 0) + bytes(48)


def build_opaque(data_format, body):
    body += bytes(-len(body) % 4)
    return struct.pack(">II", data_format, len(body)) + body


def build_sample(port, *, is_expanded=False, rate=1000, output=(0, 2), header_protocol=1):
    packet = IP(src=SCANNER, dst="192.0.2.10") / TCP(sport=40000, dport=port)
    header = bytes(ETHER / packet if header_protocol == 1 else packet)
    records = build_opaque(1001, bytes(16))  # extended switch data
    records += build_opaque(1, struct.pack(">4I", header_protocol, len(header) + 4, 4, len(header)) + header)
    if is_expanded:
        return build_opaque(3, struct.pack(">11I", 1, 0, 1, rate, rate, 0, 0, 1, *output, 2) + records)
    return build_opaque(
        1, struct.pack(">8I", 1, 1, rate, rate, 0, 1, output[0] << 30 | output[1], 2) + records
    )


def build_datagram(*samples, address_type=1):
    agent = bytes(4 if address_type == 1 else 16)
    header = struct.pack(">II", 5, address_type) + agent + struct.pack(">4I", 0, 1, 1000, len(samples))
    return header + b"".join(samples)


@pytest.mark.parametrize("is_expanded", [False, True])
@pytest.mark.parametrize(("address_type", "header_protocol"), [(1, 1), (2, 11)])
def test_flow_sample_is_a_sampled_uniflow(is_expanded, address_type, header_protocol):
    sample = build_sample(22, is_expanded=is_expanded, header_protocol=header_protocol)
    counter_sample = build_opaque(2, bytes(12))
    (record,), stats = decode_exports([build_datagram(counter_sample, sample, address_type=address_type)])
    expected = (EXPORT_TIME_SECONDS * SECOND, 22, SYN, RecordType.UNIDIRECTIONAL_FLOW)
    assert record[["time", "dst_port", "flags", "form"]].tolist() == expected
    assert record["marks"] & SAMPLED
    assert (stats.read, stats.ignored, stats.rejected) == (1, 1, {})


@pytest.mark.parametrize("is_expanded", [False, True])
def test_only_a_discard_by_an_access_list_is_a_drop(is_expanded):
    samples = [
        build_sample(22, is_expanded=is_expanded, output=output) for output in ((1, 258), (1, 259), (0, 258))
    ]
    records, _ = decode_exports([build_datagram(*samples)])
    assert records["outcome"].tolist() == [Outcome.DROPPED, Outcome.UNKNOWN, Outcome.UNKNOWN]


def test_sampling_rate_of_one_gives_captured_packets():
    (record,), _ = decode_exports([build_datagram(build_sample(22, rate=1))])
    assert (record["form"], record["marks"] & SAMPLED) == (RecordType.PACKET, 0)


def test_mixed_datagrams_keep_their_order_and_unusable_samples_are_counted():
    unsupported = build_sample(1, header_protocol=4)
    truncated = build_datagram(build_sample(23), build_sample(24))[:-8]
    records, stats = decode_exports([build_datagram(unsupported, build_sample(22)), V5_MESSAGE, truncated])
    assert records["dst_port"].tolist() == [22, 0, 23]
    assert stats.rejected == {
        "malformed sFlow datagram": 1,
        "sFlow sample without a supported packet header": 1,
    }


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 400), st.sampled_from([0, 1, 3, 128, 255]))), st.integers(0, 400))
def test_corrupt_datagram_does_not_raise_or_affect_the_next(mutations, size):
    corrupt = bytearray(build_datagram(build_sample(1), build_sample(2, is_expanded=True)))
    for offset, value in mutations:
        corrupt[offset % len(corrupt)] = value
    records, _ = decode_exports([corrupt[:size], build_datagram(build_sample(22))])
    assert records[-1]["dst_port"] == 22


def test_port_scan_is_detected_in_a_capture_of_sflow():
    headers = IP(src="192.0.2.1", dst="192.0.2.2") / UDP(sport=50000, dport=6343)
    datagrams = [build_datagram(*map(build_sample, range(port, port + 10))) for port in range(1, 300, 10)]
    records, _ = read_packets([headers / datagram for datagram in datagrams])
    analysis = Analysis(Config(), include_all=True)
    analysis.run([records], InputStats())
    verdicts = analysis.report.iter_verdicts(include_all=False)
    assert [(verdict["source"], verdict["class"]) for verdict in verdicts] == [(SCANNER, "port_scan")]


def test_feed_decodes_sflow():
    with enter_network_namespace(), closing(NetflowFeed("2055")) as feed:
        with socket.socket(type=socket.SOCK_DGRAM) as agent:
            agent.sendto(build_datagram(build_sample(22)), ("127.0.0.1", 2055))
        (record,) = feed.poll_batch(5)
    assert record["dst_port"] == 22
    assert record["time"] > EXPORT_TIME_SECONDS * SECOND
