"""Floods of each vector, and traffic of similar volume that is no flood."""

import json
import struct

import numpy as np
import pytest

from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.records import ACK, ICMP, SYN, UDP
from cisa.synthetic.traffic import BASE_TIME_SECONDS, build_replies, build_sessions, hosts, packets
from tests.support import decode_records, run_analysis

TARGET = "10.3.0.80"
SENDER = "203.0.113.3"


def get_floods(*traffic, **options):
    incidents = run_analysis(*traffic, **options).report.incidents.values()
    return {
        incident.finding.subject: incident.finding
        for incident in incidents
        if incident.finding.label == "flood"
    }


def generate_times(count, rate):
    return np.arange(count) / rate


def generate_spoofed(count, rate, dst=TARGET, src_port=None, dst_port=None, **fields):
    rng = np.random.default_rng(0)
    sources = hosts("100.64.0.0", rng.integers(1 << 22, size=count))
    src_ports = src_port or rng.integers(32768, 65536, count)
    dst_ports = dst_port or rng.integers(32768, 65536, count)
    return packets(generate_times(count, rate), sources, dst, src_ports, dst_ports, **fields)


def generate_stream(count, rate, dst_port=5004, src=SENDER, dst=TARGET):
    return packets(generate_times(count, rate), src, dst, 40000, dst_port, proto=UDP, payload=972)


@pytest.mark.parametrize(
    ("fields", "expected_prefix"),
    [
        ({"src_port": 443, "flags": SYN | ACK}, "SYN-ACK reflection from 443/tcp: "),
        ({"src_port": 53, "proto": UDP, "payload": 1200}, "DNS reflection from 53/udp: "),
        ({"src_port": 123, "dst_port": 80, "proto": UDP, "payload": 440}, "NTP reflection from 123/udp: "),
    ],
)
def test_reflection_names_its_vector(fields, expected_prefix):
    assert get_floods(generate_spoofed(3000, 1500, **fields))[TARGET].reason.startswith(expected_prefix)


def test_answers_that_a_resolver_requested_are_no_flood():
    servers = hosts("100.64.0.0", np.arange(9000) % 700)
    queries = packets(
        generate_times(9000, 3000), TARGET, servers, 20000 + np.arange(9000), 53, proto=UDP, payload=40
    )
    assert get_floods(queries, build_replies(queries, 0, 400)) == {}


def test_single_flow_reports_its_port_rates_and_sender():
    finding = get_floods(generate_stream(50_000, 25_000), batches=9)[TARGET]
    assert finding.reason.startswith("UDP flood to 5004/udp: ")
    assert f"from {SENDER}" in finding.reason
    assert finding.features["packets_per_second"] == pytest.approx(25_000, rel=0.01)
    assert finding.features["bits_per_second"] == pytest.approx(200e6, rel=0.01)


def test_outbound_flood_is_reported_on_its_target():
    stream = generate_stream(12_000, 4000, 80, src="10.1.0.7", dst="198.51.100.9")
    assert list(get_floods(stream)) == ["198.51.100.9"]


@pytest.mark.parametrize(("rate", "dst_port"), [(4000, 5004), (25_000, 514)], ids=["video", "syslog"])
def test_one_way_stream_is_no_flood(rate, dst_port):
    assert get_floods(generate_stream(50_000, rate, dst_port)) == {}


def test_fast_udp_transfer_with_acknowledgements_is_no_flood():
    stream = generate_stream(50_000, 25_000)
    assert get_floods(stream, build_replies(stream[::100], 0, 30)) == {}


@pytest.mark.parametrize("is_answered", [False, True])
def test_echo_requests_are_a_flood_even_if_answered(is_answered):
    requests = packets(generate_times(9000, 5000), SENDER, TARGET, 8, 1, proto=ICMP, payload=56)
    traffic = [requests, build_replies(requests, 0, 56)] if is_answered else [requests]
    floods = get_floods(*traffic)
    assert list(floods) == [TARGET]
    assert floods[TARGET].reason.startswith("ICMP flood: ")


def test_target_that_ends_in_255_is_reported():
    assert list(get_floods(generate_spoofed(6000, 3000, "10.3.0.255", proto=UDP))) == ["10.3.0.255"]


def test_multicast_stream_is_no_flood():
    assert get_floods(generate_stream(50_000, 25_000, dst="239.1.1.1")) == {}


def test_flood_spread_over_a_network_is_one_incident():
    targets = hosts("10.3.0.1", np.arange(30_000) % 254)
    assert list(get_floods(generate_spoofed(30_000, 10_000, targets, dst_port=80))) == ["10.3.0.0/24"]


@pytest.mark.parametrize("batches", [1, 20])
def test_floods_on_one_host_after_another_are_one_incident(batches):
    targets = hosts("10.3.0.1", np.arange(36_000) // 6000)
    floods = get_floods(generate_spoofed(36_000, 10_000, targets, dst_port=80), batches=batches)
    assert list(floods) == ["10.3.0.0/24"]


def test_floods_on_two_hosts_of_a_network_stay_apart():
    targets = hosts("10.3.0.1", np.arange(24_000) % 2)
    assert sorted(get_floods(generate_spoofed(24_000, 10_000, targets, dst_port=80))) == [
        "10.3.0.1",
        "10.3.0.2",
    ]


def test_busy_network_is_no_flood():
    targets = hosts("10.3.0.1", np.arange(12_000) % 254)
    assert get_floods(build_sessions(generate_spoofed(12_000, 4000, targets, dst_port=443))) == {}


def test_fast_scan_of_a_network_is_no_flood():
    indices = np.arange(30_000)
    scan = packets(
        generate_times(30_000, 30_000), SENDER, hosts("10.3.0.1", indices % 254), 40000, 1 + indices // 254
    )
    assert get_floods(scan) == {}


def build_fragment_capture(offsets):
    """Return a raw-IP capture of 30,000 UDP datagrams in one second, each with fragments at `offsets`."""
    frames = [struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101)]
    addresses = bytes([203, 0, 113, 3, 10, 3, 0, 80])
    for index in range(30_000):
        for offset in offsets:
            header = struct.pack(">BBHHHBBH", 0x45, 0, 28, index, 0x2000 | offset, 64, UDP, 0) + addresses
            frames.append(struct.pack("<IIII", BASE_TIME_SECONDS, 33 * index, 28, 28))
            frames.append(header + struct.pack(">HHHH", 40000, 514, 3000, 0))
    return b"".join(frames)


@pytest.mark.parametrize(("offsets", "expected"), [([185], ["Fragment flood"]), ([0, 185], [])])
def test_fragments_without_their_first_are_a_flood(offsets, expected):
    analysis = Analysis(Config())
    analysis.run([decode_records(build_fragment_capture(offsets))], InputStats())
    assert [
        incident.finding.features["vector"] for incident in analysis.report.incidents.values()
    ] == expected


@pytest.mark.parametrize(
    ("duration", "reply_packets", "expected"),
    [(100, 0, ["198.51.100.9"]), (100, 9000, []), (3600, 0, []), (0, 0, [])],
)
def test_flow_record_is_judged_by_its_rate_and_its_replies(duration, reply_packets, expected):
    record = {
        "ts": BASE_TIME_SECONDS,
        "id.orig_h": "10.1.0.7",
        "id.orig_p": 40000,
        "id.resp_h": "198.51.100.9",
        "id.resp_p": 80,
        "proto": "udp",
        "duration": duration,
        "conn_state": "SF" if reply_packets else "S0",
        "orig_pkts": 900_000,
        "orig_ip_bytes": 900_000_000,
        "resp_pkts": reply_packets,
        "resp_ip_bytes": 60 * reply_packets,
    }
    assert list(get_floods(json.dumps(record) + "\n")) == expected
