"""A capture gives the same verdicts as packets, as Suricata flow events and as softflowd exports."""

import subprocess

import numpy as np
import pytest

from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.synthetic import scenarios
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import build_sessions, hosts, merge_by_time, packets
from tests.inputs.netflow_exports import capture_softflowd_exports, write_exports
from tests.namespaces import require_programs
from tests.support import decode_records

SURICATA_CONFIG = """%YAML 1.1
---
outputs:
  - eve-log: {enabled: yes, filename: eve.json, types: [flow]}
stats: {enabled: no}
unix-command: {enabled: no}
"""

# Scanners in the lab capture that some export formats cannot represent.
FRAGMENT_SCANNERS = {"198.51.100.47"}  # softflowd cannot parse a fragmented TCP header
IPV6_SCANNERS = {"2001:db8:ff01:1::10", "2001:db8:ff01:77::/64"}  # NetFlow v5 has no IPv6 address fields
ECHO_SCANNERS = {"192.0.2.119"}  # softflowd's biflows report every ICMP type as "echo reply"


def analyze_file(path):
    """Return the class of every single source in `path` that has an incident."""
    analysis = Analysis(Config())
    analysis.run([decode_records(path.read_bytes())], InputStats())
    return {
        verdict["source"]: verdict["class"]
        for verdict in analysis.report.iter_verdicts(include_all=False)
        if "incident" in verdict and "members" not in verdict
    }


def analyze_as_netflow(capture, directory, options):
    payloads = capture_softflowd_exports(capture, *options.split())
    return analyze_file(write_exports(directory / "exports.pcap", payloads))


def analyze_as_suricata_flows(capture, directory):
    require_programs("suricata")
    (directory / "suricata.yaml").write_text(SURICATA_CONFIG)
    (directory / "eve.json").write_text("")
    command = ["suricata", "-c", "suricata.yaml", "--disable-detection", "-k", "none", "--runmode", "single"]
    subprocess.run([*command, "-l", ".", "-r", capture], cwd=directory, check=True, capture_output=True)
    return analyze_file(directory / "eve.json")


@pytest.mark.parametrize(
    ("options", "missing_sources"),
    [
        ("-v 5", FRAGMENT_SCANNERS | IPV6_SCANNERS),
        ("-v 9", FRAGMENT_SCANNERS),
        ("-v 10", FRAGMENT_SCANNERS),
        ("-v 10 -b", FRAGMENT_SCANNERS | ECHO_SCANNERS),
    ],
)
def test_lab_capture_as_netflow(corpus, tmp_path, options, missing_sources):
    capture = corpus / "lab/scans.pcap"
    labels = analyze_file(capture)
    expected = {source: label for source, label in labels.items() if source not in missing_sources}
    assert analyze_as_netflow(capture, tmp_path, options) == expected


def test_lab_capture_as_suricata_flows(corpus, tmp_path):
    capture = corpus / "lab/scans.pcap"
    assert analyze_as_suricata_flows(capture, tmp_path) == analyze_file(capture)


def test_real_captures_as_netflow_and_suricata_flows(corpus, tmp_path):
    for capture in [*(corpus / "scans").iterdir(), *(corpus / "captures-benign").iterdir()]:
        expected = analyze_file(capture)
        assert analyze_as_netflow(capture, tmp_path, "-v 9") == expected, capture.name
        if capture.name != "ip_protocol_scan.pcap":  # Suricata tracks no flows for most IP protocols.
            assert analyze_as_suricata_flows(capture, tmp_path) == expected, capture.name


@pytest.mark.parametrize("options", ["-v 5 -s 7", "-v 9 -s 7", "-v 10 -s 7", "-v 9 -s 31"])
def test_sampling_causes_no_false_failures(tmp_path, options):
    """Check a monitor whose consecutive targets all respond, but are mostly sampled with a single packet."""
    rng = np.random.default_rng(3)
    polls = packets(rng.uniform(0, 60, 1000), "10.1.9.9", hosts("10.2.0.1", np.arange(1000)), 40000, 443)
    sweep = packets(rng.uniform(0, 60, 2000), "192.0.2.66", hosts("10.2.0.1", np.arange(2000)), 40000, 22)
    traffic = merge_by_time(scenarios.generate_browsing(rng, 3000, 5, 60), build_sessions(polls), sweep)
    capture = write_pcap(tmp_path / "all.pcap", traffic)
    assert analyze_as_netflow(capture, tmp_path, options) == {"192.0.2.66": "ip_scan"}
