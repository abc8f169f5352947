"""Sweeps by ARP and neighbour discovery, and SCTP scans, as captured frames."""

import struct
from ipaddress import ip_address

import pytest

from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis, iter_events
from cisa.records import ICMPV6, SCTP, SYN, TCP, UDP
from cisa.synthetic.pcap import FILE_HEADER
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.support import decode_records

SCANNER = "10.0.0.200"
GATEWAY = "10.0.0.254"
SUBNET = [f"10.0.0.{index}" for index in range(1, 61)]
MAC = bytes.fromhex("020000000001")


def pack_address(address):
    return ip_address(address).packed


def build_arp(sender, target, operation=1):
    header = struct.pack("!HHBBH", 1, 0x0800, 6, 4, operation)
    return b"\xff" * 6 + MAC + b"\x08\x06" + header + MAC + pack_address(sender) + MAC + pack_address(target)


def build_ipv4(src, dst, proto, payload):
    header = struct.pack("!BxHxxxxBBxx", 0x45, 20 + len(payload), 64, proto)
    return MAC + MAC + b"\x08\x00" + header + pack_address(src) + pack_address(dst) + payload


def build_neighbour_message(icmp_type, src, dst, target):
    header = struct.pack("!IHBB", 6 << 28, 24, ICMPV6, 255)
    return (
        MAC
        + MAC
        + b"\x86\xdd"
        + header
        + pack_address(src)
        + pack_address(dst)
        + bytes([icmp_type])
        + bytes(7)
        + pack_address(target)
    )


def decode_frames(frames):
    """Decode `frames` as a capture with one frame per millisecond."""
    packets = [
        struct.pack("<IIII", BASE_TIME_SECONDS, 1000 * index, len(frame), len(frame)) + frame
        for index, frame in enumerate(frames)
    ]
    return decode_records(FILE_HEADER + b"".join(packets))


def get_reasons(frames):
    analysis = Analysis(Config())
    analysis.run([decode_frames(frames)], InputStats())
    return {
        incident.finding.subject: incident.finding.reason for incident in analysis.report.incidents.values()
    }


def test_arp_sweep_is_detected_and_answered_requests_are_not():
    requests = [build_arp(SCANNER, target) for target in SUBNET]
    replies = [build_arp(target, SCANNER, operation=2) for target in SUBNET]
    assert get_reasons(requests + replies[::4])[SCANNER].startswith("Tried arp on 60 hosts of 10.0.0.0/26")
    assert get_reasons(requests + replies) == {}


def test_gateway_is_not_flagged_when_the_sensor_sees_no_unicast_replies():
    client_requests = [build_arp(client, GATEWAY) for client in SUBNET]
    assert get_reasons(client_requests + [build_arp(GATEWAY, client) for client in reversed(SUBNET)]) == {}
    other_gateway_requests = [build_arp("10.0.0.253", client) for client in SUBNET]
    assert get_reasons(client_requests + other_gateway_requests) == {}


def test_router_is_not_blamed_for_the_sweep_that_it_forwards():
    frames = []
    for target in SUBNET:
        frames.append(build_ipv4("203.0.113.9", target, UDP, struct.pack("!HHHH", 40000, 161, 8, 0)))
        frames.append(build_arp(GATEWAY, target))
    assert list(get_reasons(frames)) == ["203.0.113.9"]


@pytest.mark.parametrize(("network_count", "expected"), [(2, [GATEWAY]), (3, [])])
def test_router_is_recognized_by_the_networks_that_it_sends_from(network_count, expected):
    syn = struct.pack("!HH8xBB6x", 40000, 443, 5 << 4, SYN)
    forwarded = [
        build_ipv4(f"198.18.{index % network_count}.{index}", SUBNET[0], TCP, syn) for index in range(6)
    ]
    assert list(get_reasons(forwarded + [build_arp(GATEWAY, target) for target in SUBNET])) == expected


def test_answered_arp_does_not_hide_a_sweep_of_the_same_hosts():
    frames = []
    for target in SUBNET[:12]:
        frames += [build_arp(SCANNER, target), build_arp(target, SCANNER, operation=2)]
        frames.append(build_ipv4(SCANNER, target, UDP, struct.pack("!HHHH", 40000, 161, 8, 0)))
    assert "161/udp on 12 hosts" in get_reasons(frames)[SCANNER]


def test_neighbour_discovery_sweep_is_detected_and_answered_solicitations_are_not():
    targets = [f"fd00::{index:x}" for index in range(1, 61)]
    solicitations = [
        build_neighbour_message(135, "fd00::ffff", "ff02::1:ff00:1", target) for target in targets
    ]
    advertisements = [build_neighbour_message(136, "fe80::1", "fd00::ffff", target) for target in targets]
    assert get_reasons(solicitations)["fd00::ffff"].startswith("Tried ndp on 60 hosts of fd00::/122")
    assert get_reasons(solicitations + advertisements) == {}


def test_address_resolution_is_not_a_connection():
    records = decode_frames([build_arp(SCANNER, target) for target in SUBNET])
    assert len(records) == len(SUBNET)
    for events, _ in iter_events([records], Config(), InputStats(), needs_end_events=True):
        assert len(events.outcome_events) == len(events.end_events) == 0


@pytest.mark.parametrize(
    "frame", [build_arp("0.0.0.0", SCANNER), build_arp(SCANNER, GATEWAY, 3), build_arp(SCANNER, GATEWAY)[:-1]]
)
def test_address_probes_and_malformed_arp_are_ignored(frame):
    assert len(decode_frames([frame])) == 0


@pytest.mark.parametrize(
    ("reply_chunk_type", "expected"), [(6, [SCANNER]), (2, [])], ids=["ABORT", "INIT ACK"]
)
def test_sctp_abort_is_a_refusal(reply_chunk_type, expected):
    frames = []
    for port in range(1, 13):
        frames.append(build_ipv4(SCANNER, GATEWAY, SCTP, struct.pack("!HH8xBxH", 40000, port, 1, 4)))
        frames.append(
            build_ipv4(GATEWAY, SCANNER, SCTP, struct.pack("!HH8xBxH", port, 40000, reply_chunk_type, 4))
        )
    assert list(get_reasons(frames)) == expected
