"""Small captures and packed logs with model-labelled results."""

from collections import Counter

import pytest

from cisa.config import Config
from cisa.inputs.formats import Formats
from cisa.inputs.merge import FileSet
from cisa.inputs.reader import SEQUENCE_GAP, InputStats
from cisa.offline.analysis import Analysis, iter_events
from cisa.records import DAY, HOUR, SECOND, Outcome, concatenate_rows

SCANNER = "198.51.100.66"


def open_files(path):
    return FileSet([str(path)], Formats(timezone="UTC"))


def read_connections(path):
    batches = iter_events(open_files(path).iter_batches(), Config(), InputStats())
    return concatenate_rows([events.outcome_events for events, _ in batches])


def get_classes(path):
    analysis = Analysis(Config(), include_all=True)
    analysis.run(open_files(path).iter_batches(), InputStats())
    verdicts = analysis.report.iter_verdicts(include_all=True)
    return {verdict["source"]: verdict["class"] for verdict in verdicts if "incident" in verdict}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nf_two_processes", {SCANNER: "ip_scan"}),
        ("nf_two_processes_control", {SCANNER: "ip_scan"}),
        ("nf_fragmented", {SCANNER: "ip_scan"}),
        ("nf_v9_out_counters_alone", {SCANNER: "ip_scan"}),
        ("nf_v9_out_counters", {}),
        ("nf_post_nat", {}),
        ("nf_post_nat_udp", {}),
        ("nf_nat_events", {}),
        ("nf_sequence_gap", {}),
        ("nf_sampling_probability", {}),
        ("answered_pings", {}),
        ("pflog_pass", {}),
    ],
)
def test_capture_has_the_expected_scanners(corpus, name, expected):
    assert get_classes(corpus / "input-cases" / f"{name}.pcap") == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nf_post_nat", {Outcome.ACCEPTED: 15}),
        ("nf_v9_out_counters_alone", {Outcome.ACCEPTED: 15, Outcome.UNANSWERED: 15}),
        ("pflog_pass", {Outcome.PERMITTED: 15}),
        ("radiotap_padded", {Outcome.UNANSWERED: 3}),
        ("ok_withdrawal", {Outcome.ACCEPTED: 1}),
    ],
)
def test_capture_has_the_expected_outcomes(corpus, name, expected):
    connections = read_connections(corpus / "input-cases" / f"{name}.pcap")
    assert Counter(connections["outcome"][connections["dst_port"] != 2055].tolist()) == expected


def test_start_time_is_before_the_uptime_wraparound(corpus):
    connections = read_connections(corpus / "input-cases" / "ok_uptime_wrap.pcap")
    assert connections["time"].min() % DAY == 12 * HOUR - 10 * SECOND


def test_sequence_gap_is_a_counted_loss(corpus):
    files = open_files(corpus / "input-cases" / "nf_sequence_gap.pcap")
    list(files.iter_batches())
    assert files.files[0].stats.lost == {SEQUENCE_GAP: 15}


@pytest.mark.parametrize("name", ["ufw.log.zst", "ufw.zip", "windows-utf16.log"])
def test_packed_log_has_a_port_scan(corpus, name):
    assert get_classes(corpus / "detection-cases" / f"format-{name}") == {"203.0.113.242": "port_scan"}
