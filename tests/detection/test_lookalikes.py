"""Benign traffic that other detectors flag, paired with similar attacks that must still be detected."""

import numpy as np
import pytest

from cisa.inputs.reader import InputStats
from cisa.records import ACK, FIN, PSH, RST, SYN, UDP, concatenate_rows
from cisa.synthetic.traffic import (
    NO_RESPONSE,
    OPEN,
    RESET,
    build_probes,
    build_replies,
    build_sessions,
    hosts,
    packets,
)
from tests.support import format_log_line, get_flagged_sources, get_verdicts

REMOTE = "203.0.113.9"
SERVER = "10.0.0.5"
CLIENT = "10.1.0.7"


def make_times(count, interval=0.01):
    return interval * np.arange(count)


def make_high_ports(count):
    return 33000 + 97 * np.arange(count) % 400 * 70


def make_random_hosts(count, seed=0):
    return hosts("240.0.0.0", np.random.default_rng(seed).choice(1 << 27, count, replace=False))


def make_subnet(count):
    return hosts("10.0.0.1", np.arange(count))


def make_sweep(source, count, port, **overrides):
    """Build one packet from `source` to `port` on `count` consecutive hosts."""
    return packets(make_times(count), source, make_subnet(count), make_high_ports(count), port, **overrides)


@pytest.mark.parametrize("flags", [RST, RST | ACK, SYN | ACK])
def test_backscatter_is_not_a_scan(flags):
    backscatter = packets(make_times(200), REMOTE, make_subnet(200), 443, make_high_ports(200), flags=flags)
    assert get_flagged_sources(backscatter) == {}


def test_sweep_from_a_service_port_is_detected():
    assert get_flagged_sources(packets(make_times(200), REMOTE, make_subnet(200), 443, 8081)) == {
        REMOTE: "ip_scan"
    }


@pytest.mark.parametrize("flags", ["ACK PSH", "ACK FIN", "ACK PSH FIN", "ACK"])
def test_late_packets_in_a_log_are_not_a_scan(flags):
    late_lines = [format_log_line(i, REMOTE, SERVER, 20000 + i, sport=443, flags=flags) for i in range(30)]
    assert get_flagged_sources(*late_lines) == {}
    syn_lines = [line.replace(f" {flags} URGP", " SYN URGP") for line in late_lines]
    assert get_flagged_sources(*syn_lines) == {REMOTE: "port_scan"}


def test_ack_scan_in_a_log_is_detected():
    lines = [format_log_line(i, REMOTE, SERVER, 1 + i, flags="ACK") for i in range(30)]
    assert get_flagged_sources(*lines) == {REMOTE: "port_scan"}


def test_dropped_resets_from_a_client_are_not_a_scan():
    lines = [format_log_line(i, REMOTE, SERVER, 993, sport=40000 + i, flags="RST") for i in range(30)]
    assert get_flagged_sources(*lines) == {}


def test_captured_udp_responses_are_not_a_scan():
    queries = packets(
        make_times(100), SERVER, REMOTE, make_high_ports(100), 53, proto=UDP, flags=0, payload=30
    )
    assert get_flagged_sources(queries, build_replies(queries, 0, 80)) == {}


def test_logged_udp_responses_are_not_a_scan():
    lines = [format_log_line(i, REMOTE, SERVER, 40000 + i, sport=443, proto="UDP") for i in range(40)]
    assert get_flagged_sources(*lines) == {}


def test_udp_scan_from_port_53_is_detected():
    scan = packets(make_times(40), REMOTE, SERVER, 53, 100 + np.arange(40), proto=UDP, flags=0)
    assert get_flagged_sources(scan) == {REMOTE: "port_scan"}


def test_nat_address_is_normal_unless_it_also_scans():
    syns = packets(make_times(500), "10.0.0.1", make_random_hosts(500), make_high_ports(500), 443)
    assert get_verdicts(build_sessions(syns[25:]), syns[:25])["10.0.0.1"]["class"] == "normal"
    scan = packets(make_times(30, 0.1), "10.0.0.1", REMOTE, 40000, 1 + np.arange(30))
    assert get_flagged_sources(build_sessions(syns[25:]), syns[:25], scan) == {"10.0.0.1": "port_scan"}


def test_peer_to_peer_clients_are_rarely_flagged_when_classified_incrementally():
    rng = np.random.default_rng(5)
    traffic = []
    for client in make_subnet(1000):
        peers = hosts("240.0.0.0", rng.integers(0, 1 << 27, 300))
        ports = rng.integers(1024, 65536, 300)
        responses = rng.permutation([OPEN, OPEN, RESET, NO_RESPONSE] * 75)
        syns = packets(make_times(300, 0.2), client, peers, make_high_ports(300), ports)
        traffic.append(build_probes(syns, responses))
    assert len(get_flagged_sources(*traffic, batches=60)) <= 10
    assert get_flagged_sources(packets(make_times(300), REMOTE, peers, 40000, ports)) == {
        REMOTE: "ip_and_port_scan"
    }


def test_retries_of_a_blocked_device_are_not_a_scan():
    addresses = [f"{11 + 5 * i}.{i}.7.9" for i in range(36)]
    lines = []
    for retry in range(60):
        for i, address in enumerate(addresses):
            port = 8883 if i % 2 else 443
            lines.append(
                format_log_line(120 * retry + i, "10.0.0.7", address, port, sport=40000 + 36 * retry + i)
            )
    assert get_flagged_sources(*lines, batches=120) == {}


def test_sweep_with_one_retry_is_detected():
    sweeps = [
        packets(make_times(100) + 60 * retry, REMOTE, make_random_hosts(100), 40000 + retry, 23)
        for retry in range(2)
    ]
    assert get_flagged_sources(*sweeps) == {REMOTE: "ip_scan"}


def test_browser_with_blocked_quic_is_not_flagged():
    lines = [
        format_log_line(i, "10.0.0.7", f"198.51.100.{i}", 443, sport=50000 + i, proto="UDP")
        for i in range(15)
    ]
    assert get_flagged_sources(*lines) == {}


def test_client_with_a_fallback_port_is_not_flagged():
    accepted = build_sessions(make_sweep(CLIENT, 30, 445))
    refused = build_probes(
        packets(make_times(30), CLIENT, make_subnet(30), make_high_ports(30) + 1, 139), RESET
    )
    assert get_flagged_sources(accepted, refused) == {}
    assert get_flagged_sources(refused) == {CLIENT: "ip_scan"}


def test_traceroute_is_recognized_by_its_ttl():
    def make_probes(ttl):
        ports = 33434 + np.arange(60)
        return packets(make_times(60), REMOTE, SERVER, 50000, ports, proto=UDP, flags=0, ttl=ttl)

    assert get_flagged_sources(make_probes(1 + np.arange(60) // 3)) == {}
    assert get_flagged_sources(make_probes(52)) == {REMOTE: "port_scan"}


def test_traceroute_without_ttl_is_recognized_by_its_ports():
    def make_lines(first_port):
        lines = [format_log_line(i, REMOTE, SERVER, first_port + i, proto="UDP") for i in range(60)]
        return [line.replace(" TTL=50", "") for line in lines]

    assert get_flagged_sources(*make_lines(33434)) == {}
    assert get_flagged_sources(*make_lines(33535)) == {REMOTE: "port_scan"}


def test_mail_server_pool_retrying_port_25_is_not_flagged():
    lines = [format_log_line(60 * i, f"198.51.100.{i % 40}", SERVER, 25, sport=30000 + i) for i in range(800)]
    assert get_flagged_sources(*lines) == {}


@pytest.mark.parametrize(
    ("actions", "failed_count", "permitted_count"),
    [(["AUDIT"], 0, 0), (["AUDIT", "ALLOW"], 0, 12), (["AUDIT", "ALLOW", "BLOCK"], 12, 0)],
)
def test_only_a_block_action_counts_as_a_failure(actions, failed_count, permitted_count):
    lines = [
        format_log_line(i, REMOTE, SERVER, 1 + i, prefix=f"[UFW {action}]")
        for i in range(12)
        for action in actions
    ]
    features = get_verdicts(*lines)[REMOTE]["features"]
    assert features["attempts"] == 12
    assert features["failed_targets"] == failed_count
    assert features["permitted_targets"] == permitted_count


@pytest.mark.parametrize(("side", "expected"), [("client", {CLIENT: "normal"}), ("server", {})])
def test_one_way_feed_causes_a_warning_and_no_incident(side, expected):
    queries = packets(
        2 + make_times(100), CLIENT, make_random_hosts(100), make_high_ports(100), 53, proto=UDP, flags=0
    )
    traffic = concatenate_rows(
        [build_sessions(make_sweep(CLIENT, 100, 80)), queries, build_replies(queries, 0, 80)]
    )
    is_from_client = traffic["src_port"] > 1024
    stats = InputStats()
    results = get_verdicts(traffic[is_from_client if side == "client" else ~is_from_client], stats=stats)
    assert "only one direction" in stats.warnings[0]
    assert {source: verdict["class"] for source, verdict in results.items()} == expected


def test_an_ack_after_every_syn_does_not_hide_a_scan():
    benign = build_sessions(packets(make_times(200), CLIENT, SERVER, make_high_ports(200), 80))
    syns = packets(make_times(40), REMOTE, SERVER, 40000, 1 + np.arange(40), flags=SYN)
    acks = packets(make_times(40) + 1, REMOTE, SERVER, 40000, 1 + np.arange(40), flags=ACK)
    assert get_flagged_sources(benign, syns, acks) == {REMOTE: "port_scan"}


def test_duplicated_packets_are_counted_once():
    traffic = build_sessions(make_sweep(CLIENT, 100, 80))
    features = get_verdicts(traffic, traffic)[CLIENT]["features"]
    assert features["attempts"] == 100
    assert features["accepted_targets"] == 100


def test_connections_opened_before_the_capture_are_not_a_scan():
    data = make_sweep(CLIENT, 100, 80, flags=PSH | ACK, payload=9)
    keep_alives = make_sweep("10.1.0.8", 100, 80, flags=ACK)
    fins = make_sweep("10.1.0.9", 15, 80, flags=FIN | ACK)
    assert (
        get_flagged_sources(data, keep_alives, build_replies(keep_alives, ACK), build_probes(fins, RESET))
        == {}
    )
    assert get_flagged_sources(build_probes(keep_alives, RESET)) == {"10.1.0.8": "ip_scan"}


@pytest.mark.parametrize("target", ["224.0.0.251", "255.255.255.255", "10.0.0.255", "ff02::1"])
def test_broadcast_and_multicast_are_not_a_scan(target):
    source = "2001:db8::7" if ":" in target else "10.0.0.7"
    datagrams = packets(make_times(50), source, target, 50000, 2000 + np.arange(50), proto=UDP, flags=0)
    assert get_flagged_sources(datagrams) == {}


def test_late_responses_revise_the_outcome():
    syns = make_sweep(CLIENT, 9, 80)
    late_responses = build_replies(syns, SYN | ACK)
    late_responses["time"] += 6_000_000
    # This traffic advances the clock past the response timeout.
    background = build_sessions(packets(make_times(70, 0.1), REMOTE, SERVER, make_high_ports(70), 80))
    unanswered = packets(10 + make_times(5), CLIENT, make_subnet(14)[9:], make_high_ports(5), 80)
    assert get_flagged_sources(syns, late_responses, background, unanswered, batches=50) == {}
    assert get_flagged_sources(syns, background, unanswered, batches=50) == {CLIENT: "ip_scan"}
