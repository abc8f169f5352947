"""Scans that are judged per service or by incomplete handshakes, and the reasons of scan incidents."""

import numpy as np
import pytest

from cisa.records import RST
from cisa.synthetic.traffic import OPEN, build_probes, build_replies, build_sessions, hosts, packets
from tests.detection.test_explanations import make_random_hosts, make_syns
from tests.support import format_log_line, get_flagged_sources, run_analysis

CLIENT = "10.1.0.7"
SERVER = "10.0.0.5"


def get_scan_finding(*traffic, **options):
    incidents = run_analysis(*traffic, **options).report.incidents.values()
    (finding,) = [incident.finding for incident in incidents if incident.finding.algorithm == "rules"]
    return finding


def make_browsing():
    return build_sessions(make_syns(0, CLIENT, make_random_hosts(400, 9), 443, interval=0.5))


def test_sweep_of_one_service_is_not_diluted_by_healthy_traffic():
    finding = get_scan_finding(make_browsing(), make_syns(5, CLIENT, make_random_hosts(60), 22))
    assert finding.label == "ip_scan"
    assert finding.reason.startswith("Tried 22/tcp on 60 hosts from 240.")
    assert finding.dest_port == 22


def test_sweeps_of_several_service_ports_add_up():
    sweeps = [make_syns(5, CLIENT, make_random_hosts(30, port), port) for port in (23, 81)]
    assert get_flagged_sources(make_browsing(), sweeps[0]) == {}
    assert get_flagged_sources(make_browsing(), *sweeps) == {CLIENT: "ip_scan"}


def test_slow_failures_on_a_blocked_server_pool_are_not_a_scan():
    blocked = make_syns(5, CLIENT, make_random_hosts(60), 853, interval=600)
    assert get_flagged_sources(make_browsing(), blocked) == {}


def test_permitted_sweep_is_not_diluted_by_permitted_browsing():
    browsing = [format_log_line(i, CLIENT, f"240.{i}.0.1", 443, prefix="[UFW ALLOW]") for i in range(200)]
    sweep = [
        format_log_line(200 + i, CLIENT, f"10.2.0.{i + 1}", 445, prefix="[UFW ALLOW]") for i in range(60)
    ]
    assert "445/tcp on 60 hosts of 10.2.0.0/26" in get_scan_finding(*browsing, *sweep).reason


@pytest.mark.parametrize("batches", [1, 30])
@pytest.mark.parametrize(
    ("targets", "ports", "label"),
    [(hosts("10.2.0.1", np.arange(40)), 445, "ip_scan"), (SERVER, 1 + np.arange(40), "port_scan")],
)
def test_handshakes_that_are_never_completed_are_probes(targets, ports, label, batches):
    syns = packets(np.arange(40) / 10, CLIENT, targets, 40000, ports)
    resets = build_replies(build_replies(syns, 0), RST)
    finding = get_scan_finding(build_probes(syns, OPEN), resets, batches=batches)
    assert finding.label == label
    assert finding.reason.endswith("40 targets answered, but it never completed the handshake.")
    assert len(finding.answered) == 40
    assert get_flagged_sources(build_sessions(syns), batches=batches) == {}


def test_half_open_attempts_on_targets_with_real_sessions_are_not_probes():
    targets = hosts("10.2.0.1", np.arange(40))
    sessions = build_sessions(make_syns(0, CLIENT, targets, 445))
    abandoned = build_probes(make_syns(100, CLIENT, targets, 445, interval=0.1), OPEN)
    assert get_flagged_sources(sessions, abandoned, batches=30) == {}


@pytest.mark.parametrize(
    ("source", "targets", "ports", "expected"),
    [
        (CLIENT, SERVER, 20 + np.arange(30), "30 services (20/tcp, 21/tcp, 22/tcp, 23/tcp, ...) on 10.0.0.5"),
        (CLIENT, hosts("10.2.0.1", 8 * np.arange(30)), 445, "445/tcp on 30 hosts of 10.2.0.0/24"),
        ("fd00::7", hosts("fd00:1::1", np.arange(30)), 22, "22/tcp on 30 hosts of fd00:1::/123"),
    ],
)
def test_reason_names_the_targets_and_ports(source, targets, ports, expected):
    finding = get_scan_finding(packets(np.arange(30), source, targets, 40000, ports))
    assert finding.reason.startswith(f"Tried {expected} in 29 seconds; 100% ")


@pytest.mark.parametrize(
    ("direction", "state", "src_port", "dst_port", "is_scan"),
    [
        ("->", "SR_", 40000, 23, True),
        ("?>", "SR_", 40000, 23, True),
        ("->", "SRA_", 40000, 23, True),
        ("->", "RST", 40000, 23, True),
        ("?>", "SRA_", 443, 40000, False),
        ("<?>", "RST", 40000, 23, False),
    ],
)
def test_argus_syn_with_reset_and_no_reply_is_a_probe(direction, state, src_port, dst_port, is_scan):
    lines = ["StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes\n"]
    for index in range(1, 13):
        endpoints = f"{CLIENT},{src_port},{direction},10.2.0.{index},{dst_port}"
        lines.append(f"2025/06/15 12:00:{index:02}.000000,1.0,tcp,{endpoints},{state},4,240,240\n")
    assert get_flagged_sources(*lines) == ({CLIENT: "ip_scan"} if is_scan else {})
