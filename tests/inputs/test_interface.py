"""Live capture on veth pairs in an isolated network namespace."""

import socket
import subprocess
import sys

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Dot1Q, Ether

from cisa.errors import CisaError
from cisa.inputs.feeds.interface import InterfaceFeed
from cisa.inputs.packets import ring
from cisa.records import BROADCAST, PAYLOAD, SYN, concatenate_rows
from tests.namespaces import enter_network_namespace, require_programs, run_ip

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
IP_HEADER = IP(src="192.0.2.1", dst="192.0.2.2")


def create_sensor_link():
    run_ip("link add sensor type veth peer name far")
    run_ip("link set sensor up")
    run_ip("link set far up")


@pytest.fixture
def open_feed():
    feeds = []

    def create_feed(names, expression=None):
        feeds.append(InterfaceFeed(dict.fromkeys(names.split(), expression)))
        return feeds[-1]

    with enter_network_namespace():
        create_sensor_link()
        yield create_feed
        for feed in feeds:
            feed.close()


def send_frames(*frames, repeat_count=1):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as peer_socket:
        peer_socket.bind(("far", 0))
        for frame in [bytes(frame) for frame in frames] * repeat_count:
            peer_socket.send(frame)


def drain_feed(feed):
    parts = []
    while (batch := feed.poll_batch(0.3)) is not None:
        parts.append(batch)
    return concatenate_rows(parts)


def test_frames_become_records(open_feed):
    feed = open_feed("sensor")
    send_frames(
        ETHER / IP_HEADER / TCP(dport=22),
        ETHER / Dot1Q(vlan=7) / Dot1Q(vlan=8) / IP_HEADER / TCP(dport=23, flags="PA") / bytes(1400),
        Ether(src=ETHER.src, dst="ff:ff:ff:ff:ff:ff") / IP_HEADER / UDP(dport=137),
    )
    records = drain_feed(feed)
    assert records["dst_port"].tolist() == [22, 23, 137]
    assert records["src_bytes"].tolist() == [40, 1440, 28]
    assert (records["marks"] & (PAYLOAD | BROADCAST)).tolist() == [0, PAYLOAD, BROADCAST]
    assert records[0]["flags"] == SYN
    assert 0.3 <= feed.get_batch_age() < 60


def test_filter_selects_matching_packets(open_feed):
    feed = open_feed("sensor", "tcp and host 192.0.2.1 and not port 22")
    send_frames(
        ETHER / IP_HEADER / TCP(dport=22),
        ETHER / IP_HEADER / UDP(),
        ETHER / Dot1Q() / IP_HEADER / TCP(dport=80),
    )
    assert drain_feed(feed)["dst_port"].tolist() == [80]


def test_invalid_filter_is_rejected(open_feed):
    with pytest.raises(CisaError, match=r"bad capture filter.*syntax"):
        open_feed("sensor", "tcp and and")


def test_loopback_gives_each_packet_once(open_feed):
    feed = open_feed("lo")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"x", ("127.0.0.1", 9))
    assert drain_feed(feed)[["form", "dst_port"]].tolist() == [(0, 9), (1, 9)]


def test_any_captures_on_all_interfaces(open_feed):
    feed = open_feed("any", "tcp")
    send_frames(ETHER / IP_HEADER / TCP(dport=22), ETHER / IP_HEADER / UDP())
    assert drain_feed(feed)["dst_port"].tolist() == [22, 22]  # outgoing on one end, incoming on the other


def test_any_marks_received_broadcasts(open_feed):
    feed = open_feed("any", "tcp")
    send_frames(Ether(src=ETHER.src, dst="ff:ff:ff:ff:ff:ff") / IP_HEADER / TCP(), ETHER / IP_HEADER / TCP())
    assert (drain_feed(feed)["marks"] & BROADCAST).tolist() == [0, BROADCAST, 0, 0]


def test_the_two_ports_of_a_tap_are_merged_by_time(open_feed):
    run_ip("link add second type veth peer name back")
    run_ip("link set second up")
    run_ip("link set back up")
    feed = open_feed("sensor second")
    parts = []
    frames = [bytes(ETHER / IP_HEADER / TCP(dport=port) / bytes(200)) for port in (1, 2)]
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
        for _ in range(5):
            # The busy port delivers full blocks while the idle port's only packet is still buffered.
            sender.sendto(frames[0], ("back", 0))
            for _ in range(1000):
                sender.sendto(frames[1], ("far", 0))
            parts.append(feed.poll_batch(1))
    assert concatenate_rows([*parts, drain_feed(feed)])["dst_port"].tolist() == ([1] + [2] * 1000) * 5


def test_capture_resumes_after_link_down_and_recreation(open_feed):
    feed = open_feed("sensor")
    run_ip("link set sensor down")
    assert feed.poll_batch(0.05) is None
    assert feed.stats.warnings == ["sensor is down; capture resumes when it is up"]
    run_ip("link set sensor up")
    feed.poll_batch(0.1)
    send_frames(ETHER / IP_HEADER / TCP(dport=1))
    assert drain_feed(feed)["dst_port"].tolist() == [1]
    assert feed.stats.warnings == []
    run_ip("link del sensor")
    assert feed.poll_batch(0.05) is None
    create_sensor_link()
    feed.poll_batch(0.3)
    send_frames(ETHER / IP_HEADER / TCP(dport=2))
    assert drain_feed(feed)["dst_port"].tolist() == [2]


def test_a_full_ring_is_counted_and_recovers(open_feed):
    feed = open_feed("sensor")
    frame = ETHER / IP_HEADER / UDP() / bytes(300)
    sent_count = ring.BLOCK_COUNT * ring.BLOCK_BYTES // 300
    send_frames(frame, repeat_count=sent_count)
    read_count = len(drain_feed(feed))
    assert 0 < feed.stats.lost["capture ring full"] == sent_count - read_count
    send_frames(frame, repeat_count=1000)
    assert len(drain_feed(feed)) == 1000


def test_a_missing_interface_is_named(open_feed):
    with pytest.raises(CisaError, match=r"eth9: no such interface \(this machine has lo, .*sensor"):
        open_feed("eth9")


@pytest.mark.parametrize(("capabilities", "message"), [("-all,+net_raw", ""), ("-all", "needs CAP_NET_RAW")])
def test_capture_requires_only_cap_net_raw(open_feed, capabilities, message):
    require_programs("setpriv")
    code = "from cisa.inputs.feeds.interface import InterfaceFeed; InterfaceFeed({'sensor': ''}).close()"
    command = ["setpriv", f"--bounding-set={capabilities}", sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode != 0) == bool(message)
    assert message in result.stderr
