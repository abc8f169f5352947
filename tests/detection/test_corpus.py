"""Detection on real captures and logs. The expected scanners in the logs are derived from the raw lines."""

import csv
import gzip
import re
from collections import defaultdict

import pytest

from tests.support import parse_json_lines, run_cli

FIREWALL_LINE_PATTERN = re.compile(
    r"^(\w+ +\d+) .*?SRC=(\S+) DST=(\S+) .*?PROTO=(\S+)(?: SPT=\d+ DPT=(\d+))?(.* RES=\S+ SYN URGP)?"
)
MIN_DAILY_TARGETS = 20


def analyze_file(path):
    """Run `cisa analyze` on `path`, and return the class of every single source that has an incident."""
    result = run_cli("analyze", "--json", path)
    assert result.returncode == 0, result.stderr
    return {
        verdict["source"]: verdict["class"]
        for verdict in parse_json_lines(result.stdout)
        if "incident" in verdict and "members" not in verdict
    }


def test_lab_capture_matches_ground_truth(corpus):
    with (corpus / "lab/truth.csv").open() as file:
        labels = {row["source"]: row["expected"] for row in csv.DictReader(file)}
    expected = {source: label for source, label in labels.items() if "scan" in label}
    assert analyze_file(corpus / "lab/scans.pcap") == expected


def test_every_nmap_capture_is_detected(corpus):
    results = [analyze_file(path) for path in (corpus / "scans").iterdir()]
    assert results == [{"192.168.1.10": "port_scan"}] * 8


def test_application_traffic_is_not_flagged(corpus):
    results = [analyze_file(path) for path in (corpus / "captures-benign").iterdir()]
    assert results == [{}] * 3


@pytest.mark.parametrize(
    ("name", "by_port", "scanner_count"), [("ufw-server-week", True, 29), ("honeynet-sotm34", False, 788)]
)
def test_scanners_in_firewall_logs_are_detected(corpus, name, by_port, scanner_count):
    path = corpus / f"firewall/{name}.log.gz"
    daily_syn_targets = defaultdict(set)
    targets_by_source = defaultdict(set)
    with gzip.open(path, "rt") as lines:
        for match in filter(None, map(FIREWALL_LINE_PATTERN.match, lines)):
            day, src, dst, proto, port, is_syn = match.groups()
            targets_by_source[src].add((dst, proto, port))
            if is_syn:
                daily_syn_targets[src, day].add(port if by_port else dst)
    expected = {src for (src, _), targets in daily_syn_targets.items() if len(targets) >= MIN_DAILY_TARGETS}
    detected = analyze_file(path)
    assert len(expected) == scanner_count
    assert len(expected & detected.keys()) >= 0.98 * scanner_count
    assert [src for src in detected if len(targets_by_source[src]) <= 2] == []
