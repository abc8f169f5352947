import csv

import numpy as np
import pytest

from cisa.bus import wire
from cisa.config import Config
from cisa.records import ACK, DAY, FIN, ICMP, UDP
from cisa.synthetic import scenarios
from cisa.synthetic.traffic import OPEN, RESET, build_probes, build_sessions, hosts, packets
from tests.algorithms.campaign_traffic import (
    PARTITION_SCHEMES,
    build_connections,
    create_detector,
    detect_member_sets,
    generate_adjacent_sources,
    generate_campaign,
    generate_noise,
    generate_scattered_sources,
    run_detector,
)
from tests.support import (
    Daemon,
    append_text,
    format_log_line,
    parse_json_lines,
    run_analysis,
    run_cli,
    wait_until,
)

LOW_MEMORY_CONFIG = Config(memory_mb=640, algorithms={"curiosity": {"enabled": False}})


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def get_group_verdicts(*traffic, **options):
    analysis = run_analysis(*traffic, config=LOW_MEMORY_CONFIG, **options)
    assert [host.last_failure for host in analysis.pipeline.algorithm_actors if host.failure_count] == []
    return [verdict for verdict in analysis.report.iter_verdicts(include_all=False) if "members" in verdict]


def test_group_verdict_has_prefix_members_and_reason():
    traffic = packets(
        np.arange(24), hosts("203.0.113.66", np.arange(24) % 8), hosts("10.2.0.1", range(24)), 1, 22
    )
    (group,) = get_group_verdicts(build_probes(traffic, [OPEN] + [RESET] * 23))
    assert group["source"] == "203.0.113.64/28"
    assert group["class"] == "ip_scan"
    assert group["modifiers"] == ["distributed"]
    assert group["severity"] == "medium"
    assert group["members"] == [f"203.0.113.{octet}" for octet in range(66, 74)]
    assert group["reason"] == (
        "8 neighbouring addresses divided 24 hosts on 22/tcp between them in 23 seconds: "
        "3 targets each, with no overlap."
    )


@pytest.mark.parametrize("session_time", [-3000, 12, 3000])
@pytest.mark.parametrize("batches", [1, 7])
def test_group_covers_a_member_that_was_answered_on_another_service(session_time, batches):
    sweep = packets(
        4000 + np.arange(24), hosts("203.0.113.66", np.arange(24) % 8), hosts("10.2.0.1", range(24)), 1, 23
    )
    # Other clients exhaust the probe log's quota for this service.
    clients = packets(
        session_time + 3900 + np.arange(64), hosts("100.64.0.1", 4099 * np.arange(64)), "10.9.0.1", 9, 22
    )
    session = packets([session_time + 4000], "203.0.113.70", "10.9.0.1", 50000, 22)
    analysis = run_analysis(sweep, build_sessions(clients), build_sessions(session), batches=batches)
    (incident,) = analysis.report.incidents.values()
    assert incident.severity == "medium"
    assert incident.finding.answered == ("10.9.0.1:22/tcp",)


@pytest.mark.parametrize("scan_ports", [False, True])
@pytest.mark.parametrize("scheme", PARTITION_SCHEMES)
@pytest.mark.parametrize(
    ("generate_sources", "source_count", "targets_per_source"),
    [
        (generate_adjacent_sources, 5, 2),
        (generate_scattered_sources, 20, 4),
        (generate_scattered_sources, 90, 1),
    ],
)
def test_campaign_yields_one_finding(
    rng, generate_sources, source_count, targets_per_source, scheme, scan_ports
):
    sources = generate_sources(rng, source_count)
    traffic, expected = generate_campaign(rng, sources, targets_per_source, scheme, scan_ports=scan_ports)
    (finding,) = run_detector(create_detector(), build_connections(traffic))
    assert set(finding.members) == expected
    assert finding.label == ("port_scan" if scan_ports else "ip_scan")


@pytest.mark.parametrize("generate_sources", [generate_adjacent_sources, generate_scattered_sources])
def test_campaign_is_detected_in_noise_on_the_same_port_and_hosts(rng, generate_sources):
    sources = generate_sources(rng, 30)
    traffic, expected = generate_campaign(rng, sources, 5, "shuffled", start=40_000, seconds=600)
    noise = generate_noise(rng, generate_scattered_sources(rng, 4000), 254)
    (actual,) = detect_member_sets(traffic, noise)
    assert len(actual ^ expected) <= 1


def test_multi_day_campaign_remains_one_incident(rng):
    sources = generate_adjacent_sources(rng, 40)
    traffic, expected = generate_campaign(rng, sources, 6, "shuffled", seconds=5 * 86400)
    assert [set(group["members"]) for group in get_group_verdicts(traffic, batches=7)] == [expected]


def test_independent_campaigns_are_not_merged(rng):
    campaigns = [
        generate_campaign(rng, hosts("203.0.113.10", range(8)), 3),
        generate_campaign(rng, hosts("203.0.113.100", range(9)), 3, port=22),
        generate_campaign(rng, generate_scattered_sources(rng, 30), 8, start=20_000),
    ]
    traffic, expected = zip(*campaigns, strict=True)
    assert detect_member_sets(*traffic) == list(expected)


def test_groups_on_several_ports_or_subnets_are_merged(rng):
    sources = generate_scattered_sources(rng, 150)
    smb_traffic, expected = generate_campaign(rng, sources, 6, "shuffled")
    telnet_traffic, _ = generate_campaign(rng, sources, 6, port=23)
    assert detect_member_sets(smb_traffic, telnet_traffic) == [expected]


def test_partial_detections_are_merged_into_one_campaign(rng):
    traffic, expected = generate_campaign(rng, generate_scattered_sources(rng, 200), 10, seconds=3000)
    assert detect_member_sets(traffic, batch_count=60) == [expected]


def test_large_campaign_samples_members_across_its_address_range(rng):
    sources = generate_scattered_sources(rng, 3000)
    traffic, expected = generate_campaign(rng, sources, 4, "shuffled", seconds=3000)
    (finding,) = run_detector(create_detector(), build_connections(traffic))
    assert finding.subject == "240.0.0.0/5"
    assert finding.features["sources"] == 3000
    assert len(expected.intersection(finding.members)) == len(finding.members) == 2048


def test_icmp_and_ipv6_campaigns_are_detected(rng):
    targets = np.arange(60)
    source_indices = targets % 12
    ipv6_sources = hosts("2001:db8:5::1", np.zeros(12))
    ipv6_sources[:, 0] += np.arange(12)
    icmp_sources = generate_scattered_sources(rng, 12)
    groups = get_group_verdicts(
        packets(targets, ipv6_sources[source_indices], hosts("2001:db8::1", targets), 40000, 22),
        packets(targets, icmp_sources[source_indices], hosts("10.2.0.1", targets), 8, 7, proto=ICMP),
    )
    assert {(len(group["members"]), group["features"]["targets"]) for group in groups} == {(12, 60)}
    assert len(groups) == 2
    assert "2001:db8:5::/60" in {group["source"] for group in groups}


def generate_negative_cases(rng):
    """Return traffic that resembles a campaign but is not one, keyed by description."""
    count = 240
    indices = np.arange(count)
    pool = hosts("198.51.100.10", indices % 40)
    clients = hosts("10.1.0.10", indices % 40)

    flood = scenarios.generate_spoofed_syns(rng, 20_000, 2)
    random_port_flood = flood.copy()
    random_port_flood["dst_port"] = rng.integers(1, 65536, len(flood))
    round_robin_flood = flood.copy()
    round_robin_flood["dst"] = hosts("10.2.0.1", np.arange(len(flood)) % 254)
    network_flood = flood.copy()
    network_flood["dst"] = hosts("10.2.0.0", rng.integers(0, 1 << 16, len(flood)))
    sequential_flood = flood.copy()
    sequential_flood["dst_port"] = 1 + np.arange(len(flood))
    sequential_flood["src"] = hosts("240.0.0.0", np.arange(len(flood)))

    external_hosts = hosts("198.18.0.0", rng.integers(0, 1 << 16, count))
    peers = hosts("10.1.0.10", rng.integers(0, 120, count))
    return {
        "mail pool": [packets(indices * 60, pool, hosts("10.2.0.1", indices // 80), 40000 + indices, 25)],
        "answered crawler": [build_sessions(packets(indices, pool, hosts("10.2.0.1", indices), 40000, 80))],
        "late packets of a server pool": [
            packets(indices, pool, "10.2.0.1", 443, 40000 + indices, flags=FIN | ACK)
        ],
        "media servers": [packets(indices, pool, "10.2.0.1", 8801, 50000 + indices, proto=UDP)],
        "clients behind an egress rule": [packets(indices, clients, external_hosts, 40000, 443)],
        "peer discovery": [packets(indices, clients, peers, 40000 + indices, 7680)],
        "passive FTP with blocked data ports": [
            build_sessions(packets(indices[:40], pool[:40], "10.2.0.1", 40000, 21)),
            packets(50 + indices, pool, "10.2.0.1", 41000, 30000 + indices),
        ],
        "one IPv6 /64": [
            packets(indices, hosts("2001:db8:5::1", indices), "2001:db8::5", 40000, 1 + indices)
        ],
        "independent scanners": [scenarios.generate_scans(rng, 100, 25, 600)[0]],
        "background noise": [generate_noise(rng, generate_scattered_sources(rng, 5000), 254)],
        "noise on contiguous targets": [
            generate_noise(rng, generate_scattered_sources(rng, 300), 254, 8, ports=[22], contiguous=True)
        ],
        "noise from a dense network": [
            generate_noise(rng, hosts("240.0.0.0", rng.integers(0, 30_000, 2000)), 9000)
        ],
        "flood": [flood],
        "flood on random ports": [random_port_flood],
        "round-robin flood on a subnet": [round_robin_flood],
        "flood on a whole network": [network_flood],
        "flood with sequential sources and ports": [sequential_flood],
    }


NEGATIVE_CASES = generate_negative_cases(np.random.default_rng(2))


@pytest.mark.parametrize("name", NEGATIVE_CASES)
def test_negative_case_is_not_a_campaign(name):
    assert detect_member_sets(*NEGATIVE_CASES[name]) == []


@pytest.mark.parametrize("name", NEGATIVE_CASES)
def test_negative_case_does_not_mask_a_campaign(rng, name):
    sources = generate_adjacent_sources(rng, 12)
    traffic, expected = generate_campaign(rng, sources, 4, start=1, seconds=200, port=5900)
    assert detect_member_sets(traffic, *NEGATIVE_CASES[name]) == [expected]


def test_growing_campaign_keeps_its_key_across_restarts(rng):
    sources = generate_scattered_sources(rng, 40)
    traffic, expected = generate_campaign(rng, sources, 6, "strided", seconds=3000)
    detector = create_detector()
    findings = []
    for batch_index, batch in enumerate(np.array_split(build_connections(traffic), 24)):
        findings += run_detector(detector, batch)
        state = wire.decode_state(wire.encode_state(detector.save()))
        detector = create_detector(memory_bytes=1 << (20 + batch_index % 3))
        detector.load(state)
    assert len(findings) > 1
    assert len({finding.key for finding in findings}) == 1
    assert set(findings[-1].members) == expected


@pytest.fixture
def campaign_batches(rng):
    """A campaign in two batches, each of which is below the detection threshold."""
    traffic, _ = generate_campaign(rng, generate_adjacent_sources(rng, 6), 2)
    return np.array_split(build_connections(traffic), 2)


def test_probes_expire_after_the_window(campaign_batches):
    first, second = campaign_batches
    second["time"] += 3 * DAY
    detector = create_detector()
    assert [len(run_detector(detector, batch)) for batch in (first, second)] == [0, 0]


def test_probes_do_not_expire_by_the_clock_of_another_input(campaign_batches):
    first, second = campaign_batches
    other_input = build_connections(packets(0, "192.0.2.1", "10.2.0.1", 1, 2))
    other_input["input"] = 1
    other_input["time"] += 400 * DAY
    detector = create_detector()
    assert [len(run_detector(detector, batch)) for batch in (first, other_input, second)] == [0, 0, 1]


def test_full_log_is_searched_before_eviction(rng):
    traffic, expected = generate_campaign(rng, generate_adjacent_sources(rng, 12), 4, port=5900)
    noise = generate_noise(rng, generate_scattered_sources(rng, 5000), 60_000)
    detector = create_detector(memory_bytes=100_000)
    (finding,) = run_detector(detector, build_connections(traffic, noise))
    assert set(finding.members) == expected
    assert detector.monitor()["probes_displaced"] > 0


def test_daemon_raises_one_alert_for_a_campaign_that_spans_a_restart(tmp_path):
    lines = [format_log_line(i, f"203.0.113.{20 + i // 3}", f"192.0.2.{1 + i}", 445) for i in range(36)]
    log = tmp_path / "ufw.log"
    log.write_text("".join(lines[:9]))
    with Daemon(tmp_path, "--follow", log) as daemon:
        wait_until(lambda: daemon.get_verdict("203.0.113.22")["features"].get("attempts") == 3)
        assert daemon.stop_process() == 0
    append_text(log, "".join(lines[9:18]))
    with Daemon(tmp_path, "--follow", log) as daemon:
        assert len(wait_until(daemon.read_alerts)[0]["cisa"]["members"]) == 6
        append_text(log, "".join(lines[18:]))
        wait_until(lambda: '"203.0.113.31"' in daemon.send_request("/api/incidents")[1])
        assert len(daemon.read_alerts()) == 1


def get_group_incidents(path):
    result = run_cli("analyze", "--json", path)
    assert result.returncode == 0, result.stderr
    return [
        verdict
        for verdict in parse_json_lines(result.stdout)
        if "incident" in verdict and "members" in verdict
    ]


def test_distributed_scan_in_lab_capture_is_detected(corpus):
    with (corpus / "lab/truth.csv").open() as file:
        expected = [row["source"] for row in csv.DictReader(file) if row["expected"] == "distributed"]
    (group,) = get_group_incidents(corpus / "lab/scans.pcap")
    assert group["members"] == expected
    assert group["modifiers"] == ["distributed"]


def test_mail_pools_in_a_real_log_are_in_no_group(corpus):
    groups = get_group_incidents(corpus / "firewall/ufw-server-week.log.gz")
    assert groups
    members = [member for group in groups for member in group["members"]]
    assert [member for member in members if member.startswith(("209.85.", "108.177."))] == []
