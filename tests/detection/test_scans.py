"""Detection of generated scans and floods."""

import numpy as np
import pytest

from cisa.config import Config
from cisa.records import ICMP, ICMPV6
from cisa.synthetic import scenarios
from cisa.synthetic.traffic import OPEN, RESET, build_probes, build_sessions, hosts, packets
from tests.support import (
    format_log_line,
    format_port_scan_log,
    get_flagged_sources,
    get_verdicts,
    run_analysis,
)

SCANNER = "203.0.113.9"
SERVER = "10.0.0.5"
DAY_SECONDS = 86400


def test_tcp_sweep_is_detected():
    indices = np.arange(100)
    assert get_flagged_sources(packets(indices, SCANNER, hosts("10.0.0.1", indices), 40000, 22)) == {
        SCANNER: "ip_scan"
    }


@pytest.mark.parametrize(
    ("source", "first_target", "proto", "icmp_type"),
    [(SCANNER, "10.0.0.1", ICMP, 8), ("2001:db8:1::9", "2001:db8::1", ICMPV6, 128)],
)
def test_ping_sweep_is_detected(source, first_target, proto, icmp_type):
    indices = np.arange(50)
    pings = packets(indices, source, hosts(first_target, indices), icmp_type, 7, proto=proto, flags=0)
    assert get_flagged_sources(pings) == {source: "ip_scan"}


def test_sweep_of_one_host_per_subnet_is_detected():
    indices = np.arange(20)
    sweep = packets(indices, SCANNER, hosts("10.0.0.1", 256 * indices), 40000, 22)
    assert get_flagged_sources(sweep) == {SCANNER: "ip_scan"}


@pytest.mark.parametrize(
    ("source", "responses", "severity", "open_services"),
    [
        ("10.9.9.9", RESET, "high", ()),
        (SCANNER, RESET, "low", ()),
        (SCANNER, [OPEN] + 999 * [RESET], "medium", ("10.0.0.5:22/tcp",)),
    ],
)
def test_severity_depends_on_source_and_open_ports(source, responses, severity, open_services):
    indices = np.arange(1000)
    analysis = run_analysis(
        build_probes(packets(indices / 1000, source, SERVER, 40000, 22 + indices), responses)
    )
    (incident,) = analysis.report.incidents.values()
    assert incident.severity == severity
    assert incident.finding.label == "port_scan"
    assert incident.finding.modifiers == ("fast",)
    assert incident.finding.answered == open_services


@pytest.mark.parametrize("probes_per_address", [1, 5, 40])
def test_ipv6_prefix_that_rotates_addresses_is_one_incident(probes_per_address):
    indices = np.arange(200)
    sources = hosts("2001:db8:7::1", indices // probes_per_address * 77777)
    scan = packets(indices, sources, "2001:db8::5", 40000, 1 + indices)
    assert get_flagged_sources(scan) == {"2001:db8:7::/64": "port_scan"}


def test_ipv6_scanner_with_one_address_is_flagged_without_its_neighbours():
    scan = packets(np.arange(200), "2001:db8:7::1", "2001:db8::5", 40000, 1 + np.arange(200))
    neighbours = hosts("2001:db8:7::10", np.arange(20))
    refused = build_probes(packets(np.arange(20), neighbours, "2001:db8::5", 40000, 25), RESET)
    assert get_flagged_sources(scan, refused) == {"2001:db8:7::1": "port_scan"}


@pytest.mark.parametrize(
    ("count", "interval", "stride"), [(40, 1800, 1), (36, 1200, 1), (36, 1200, 1 << 20), (10, 9000, 1)]
)
def test_slow_sweep_is_detected(count, interval, stride):
    indices = np.arange(count)
    sweep = packets(interval * indices, SCANNER, hosts("10.0.0.1", stride * indices), 40000, 22)
    verdict = get_verdicts(sweep)[SCANNER]
    assert verdict["class"] == "ip_scan"
    assert verdict["modifiers"] == ["slow"]


def test_probes_outside_the_window_expire():
    assert get_flagged_sources(format_port_scan_log(SCANNER, range(1, 60), gap=6 * 3600)) == {}


def test_ten_lines_are_a_scan_and_nine_are_not():
    assert get_flagged_sources(format_port_scan_log(SCANNER, range(1, 11))) == {SCANNER: "port_scan"}
    assert get_verdicts(format_port_scan_log(SCANNER, range(1, 10)))[SCANNER]["class"] == "unknown"


@pytest.mark.parametrize("prefix", ["[UFW ALLOW]", "inbound:"])
def test_sweep_without_failures_has_a_higher_threshold(prefix):
    lines = [format_log_line(i, SCANNER, f"10.0.0.{i + 1}", 445, prefix=prefix) for i in range(20)]
    assert get_flagged_sources(*lines[:19]) == {}
    assert get_flagged_sources(*lines) == {SCANNER: "ip_scan"}


def test_full_port_scan_is_one_incident_with_an_estimated_service_count():
    indices = np.arange(65535)
    scan = build_probes(packets(indices / 1e4, SCANNER, SERVER, 40000, 1 + indices), RESET)
    (incident,) = run_analysis(scan, batches=20).report.incidents.values()
    assert incident.revision == 1
    assert incident.finding.features["attempts"] == 65535
    assert incident.finding.features["distinct_services"] == pytest.approx(65535, rel=0.05)
    assert incident.finding.features["distinct_hosts"] == 1


def test_repeated_scan_is_one_incident_with_cumulative_counts():
    indices = np.arange(100)
    scans = [
        packets(60 * minute + indices / 100, SCANNER, SERVER, 40000, 1 + indices) for minute in range(30)
    ]
    (incident,) = run_analysis(*scans, batches=30).report.incidents.values()
    assert incident.finding.features["attempts"] == 3000
    assert incident.finding.features["targets"] == 100


def test_incident_escalates_and_a_scan_days_later_opens_a_new_one():
    first_scan = format_port_scan_log(SCANNER, range(1, 30))
    sweep = "".join(format_log_line(100 + i, SCANNER, f"10.0.0.{i}", 22) for i in range(1, 40))
    later_scan = format_port_scan_log(SCANNER, range(1, 30), 5 * DAY_SECONDS)
    incidents = run_analysis(first_scan, sweep, later_scan, batches=4).report.incidents
    actual = [(incident.finding.label, incident.revision) for incident in incidents.values()]
    assert actual == [("ip_and_port_scan", 2), ("port_scan", 1)]


def test_report_retains_the_most_severe_verdict():
    benign_lines = [
        format_log_line(3 * DAY_SECONDS + i, SCANNER, SERVER, 443, sport=2000 + i, prefix="[UFW ALLOW]")
        for i in range(20)
    ]
    verdict = get_verdicts(format_port_scan_log(SCANNER, range(1, 30)), *benign_lines)[SCANNER]
    assert verdict["class"] == "port_scan"
    assert verdict["features"]["distinct_services"] == 29


def test_outlier_timestamp_in_the_future_expires_no_source():
    before = format_port_scan_log(SCANNER, range(1, 7))
    outlier = format_log_line(400 * DAY_SECONDS, "198.51.100.1", SERVER, 80)
    after = format_port_scan_log(SCANNER, range(7, 13), 60)
    assert get_flagged_sources(before, outlier, after, batches=13) == {SCANNER: "port_scan"}


def test_repeated_message_counts_as_many_attempts_on_one_target():
    header, body = format_log_line(0, SCANNER, SERVER, 22).split("kernel: ")
    line = f"{header}kernel: message repeated 50 times: [ {body.strip()}]\n"
    features = get_verdicts(line)[SCANNER]["features"]
    assert features["attempts"] == 50
    assert features["targets"] == 1


def test_flood_hides_no_scanner_and_flags_no_spoofed_source():
    rng = np.random.default_rng(3)
    scans, scanner_labels = scenarios.generate_scans(rng, 20, 60, 4)
    flood = scenarios.generate_spoofed_syns(rng, 1_000_000, 4)
    analysis = run_analysis(scans, flood, config=Config(memory_mb=384), batches=20)
    incidents = analysis.report.incidents.values()
    actual = {incident.finding.subject: incident.finding.label for incident in incidents}
    assert actual == scanner_labels | {"10.3.0.80": "flood"}
    table = analysis.pipeline.sources.table
    assert table.eviction_count >= 1_000_000 - len(table.rows) > 0


def test_flood_on_an_open_port_is_detected_and_a_busy_server_is_not():
    syns = scenarios.generate_spoofed_syns(np.random.default_rng(3), 20_000, 8)
    assert get_flagged_sources(build_probes(syns, OPEN), batches=10) == {"10.3.0.80": "flood"}
    assert get_flagged_sources(build_sessions(syns), batches=10) == {}


def test_results_do_not_depend_on_batching():
    assert get_flagged_sources(scenarios.generate_demo_traffic()) == get_flagged_sources(
        scenarios.generate_demo_traffic(), batches=37
    )
