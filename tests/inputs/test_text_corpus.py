"""Corpus tests: vendor samples compared with other parsers' output, and verdicts on real flow logs."""

import csv
import gzip
import ipaddress
import re
from collections import Counter, defaultdict
from zoneinfo import ZoneInfo

import pytest

from cisa.config import Config
from cisa.inputs.formats import Formats
from cisa.inputs.logs.names import PROTOCOLS
from cisa.inputs.merge import FileSet
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.records import SECOND, Outcome
from tests.inputs.text_lines import format_record, make_reader, parse_iso_time, parse_log

# Reason -> pattern, for the lines that have two addresses but produce no record.
EXCLUDED_LINE_PATTERNS = {
    "an address translation": r"-(305011|305012|302012):",
    "a spoofed source": r"-(106016|106017|106021):",
    "an event within a connection that has its own line": (
        r"-(30202[2-7]|303002|30400[12]|419002|430005|43400[24]|507003|60500[45]|80500[12]|852001):"
        r'|"event_type": ?"(?!flow)'
    ),
    "a VPN or login event": r'-(113005|60230[34]|75000[236])\b|type="event"|action:"Key Install"',
    "a port above 65535": r"DstPort: 77777|SrcPort: 77777|,130000,|/123412",
    "a table without ports or outcomes": r"^\S+ eni-\w+( [\d.]+){4}$",
    "an IPv6 packet in pf's IPv4 layout": r",in,6,,123,",
}
INCOMPARABLE_TIME_PATTERN = (
    r"^<\d+>date=.* eventtime="  # edited dates that contradict the line's own `eventtime`
    r"|,9/16/19 "  # an unsupported date format, so the header's date, which has no year, is used
    r"|^1,2024/01/03 "  # the zone is only in an optional column
)
INSPECTION_PATTERN = r'type="?utm|utmaction|product=(HTTPS Inspection|SmartDefense)'
DENIAL_PATTERN = re.compile(r"den(y|ied)|drop|block|reject|discard|failed to|no matching", re.IGNORECASE)
MAX_LOGGING_DELAY = 600 * SECOND  # between a session's last packet and its log line


def iter_samples(corpus):
    """Yield (line, expected row, parsed records) for each sample whose expected row has two addresses."""
    for expected_path in sorted((corpus / "vendor-logs").rglob("*.expected.csv")):
        with expected_path.open() as file:
            expected_rows = {int(row["line"]): row for row in csv.DictReader(file)}
        log_path = expected_path.with_name(expected_path.name.replace(".expected.csv", ".log"))
        reader = make_reader()
        for line_number, line in enumerate(log_path.read_text().splitlines(), 1):
            records, _ = reader.parse_records(memoryview(f"{line}\n".encode()), False)
            expected_row = expected_rows.get(line_number)
            if expected_row and expected_row["src_ip"] and expected_row["dst_ip"]:
                yield line, expected_row, records


def find_exclusion_reason(line):
    for reason, pattern in EXCLUDED_LINE_PATTERNS.items():
        if re.search(pattern, line):
            return reason
    return None


def assert_endpoints_match(line, expected_row, record):
    protocol, src_ip, src_port, _, dst_ip, dst_port, *_ = format_record(record).split()
    actual = [(src_ip, int(src_port)), (dst_ip, int(dst_port))]
    expected_src_ip = str(ipaddress.ip_address(expected_row["src_ip"]))
    expected_dst_ip = str(ipaddress.ip_address(expected_row["dst_ip"]))
    expected = [(expected_src_ip, expected_row["src_port"]), (expected_dst_ip, expected_row["dst_port"])]
    if re.search(r"-3020(1[3-6]|2[01]):", line) and src_ip != expected_src_ip:
        # The upstream parser reports the first address as the source, even if it is not the initiator.
        assert re.search("Built outbound (TCP|UDP)|Built inbound ICMP|Teardown", line)
        expected.reverse()
    for (address, port), (expected_address, expected_port) in zip(actual, expected, strict=True):
        assert address == expected_address
        if protocol in ("6", "17") and expected_port:
            assert port == float(expected_port)
    if expected_protocol := expected_row["protocol"].lower():
        assert int(protocol) == float(PROTOCOLS.get(expected_protocol, expected_protocol))


def assert_outcome_matches(line, expected_row, record):
    if re.search("File Block|app=fileguri", line):  # blocked after data was sent in both directions
        assert record["outcome"] == Outcome.ACCEPTED
        return
    if re.search(INSPECTION_PATTERN, line):  # Inspection blocks content in an established connection.
        assert record["outcome"] != Outcome.DROPPED or "utmaction" in line
        return
    upstream_action = " ".join(expected_row.get(name, "") for name in ("action", "ecs_outcome", "ecs_type"))
    if DENIAL_PATTERN.search(upstream_action):
        assert record["outcome"] in (Outcome.DROPPED, Outcome.REFUSED), line
    elif record["outcome"] == Outcome.DROPPED:  # Some upstream parsers report no action.
        assert DENIAL_PATTERN.search(line)
        assert not re.search("allow|accept|pass", upstream_action)


def assert_time_matches(line, expected_row, record):
    timestamp = expected_row["timestamp"]
    if not timestamp[:4].isdigit() or re.search(INCOMPARABLE_TIME_PATTERN, line):
        return
    if not re.match(r"\S+Z ", line):
        timestamp = timestamp.removesuffix("-02:00")
    time_since_start = parse_iso_time(timestamp) - record["time"]
    assert -2 * SECOND <= time_since_start <= record["duration"] * SECOND + MAX_LOGGING_DELAY


def test_vendor_samples_match_upstream_parsers(corpus):
    sample_count = 0
    record_count = 0
    for line, expected_row, records in iter_samples(corpus):
        expected_count = 0 if find_exclusion_reason(line) else 1
        assert len(records) == expected_count, line
        for record in records:
            assert_endpoints_match(line, expected_row, record)
            assert_outcome_matches(line, expected_row, record)
            assert_time_matches(line, expected_row, record)
        sample_count += 1
        record_count += len(records)
    assert sample_count == 749
    assert record_count == 662


def detect_scanners(path):
    """Analyze the file at `path`, and return the class of each individual source that has an incident."""
    analysis = Analysis(Config())
    analysis.run(FileSet([str(path)], Formats(timezone="UTC")).iter_batches(), InputStats())
    return {
        verdict["source"]: verdict["class"]
        for verdict in analysis.report.iter_verdicts(include_all=False)
        if "incident" in verdict and "members" not in verdict
    }


@pytest.mark.parametrize(
    ("relative_path", "expected"),
    [
        ("firewall/asa-course.log.gz", {"172.30.1.77": "port_scan", "10.30.30.20": "ip_and_port_scan"}),
        ("flows/ctu-nmap.conn.json.log.gz", {"172.16.1.11": "ip_and_port_scan"}),
        ("flows/normal-2013-10-21_capture-1.binetflow", {}),
    ],
)
def test_known_scanners_are_detected(corpus, relative_path, expected):
    assert detect_scanners(corpus / relative_path) == expected


@pytest.mark.parametrize("capture_name", ["008", "011"])
def test_scanners_of_a_monitored_host_are_flagged_and_the_host_is_not(corpus, capture_name):
    path = corpus / f"flows/{capture_name}.conn.log.labeled.gz"
    with gzip.open(path, "rt") as lines:
        rows = [line.split("\t") for line in lines if not line.startswith("#")]
    address_counts = Counter()
    failed_ports = defaultdict(set)
    for row in rows:
        src_ip, _, dst_ip, dst_port = row[2:6]
        conn_state = row[11]
        address_counts.update((src_ip, dst_ip))
        if conn_state in ("S0", "REJ"):
            failed_ports[src_ip].add(dst_port)
    [(monitored_host, _)] = address_counts.most_common(1)
    expected_scanners = {source for source, ports in failed_ports.items() if len(ports) >= 15}
    expected_scanners.discard(monitored_host)
    assert expected_scanners

    detected_scanners = detect_scanners(path)
    assert expected_scanners <= detected_scanners.keys()
    assert monitored_host not in detected_scanners


@pytest.mark.parametrize(
    "name",
    [
        "sophos.log",
        "sonicwall.log",
        "sonicwall-cef.log",
        "srx.log",
        "ios-acl.log",
        "meraki.log",
        "watchguard.log",
        "gcp.json",
        "azure-nsg.json",
        "nfdump.txt",
        "wireshark.csv",
    ],
)
def test_port_scan_is_detected_in_each_vendor_format(corpus, name):
    assert detect_scanners(corpus / f"detection-cases/format-{name}") == {"203.0.113.242": "port_scan"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nfdump_171_pings.csv", {}),
        ("forti_utm_cef.log", {}),
        ("forti_utm_plain.log", {}),
        ("forti_icmp_errors.log", {}),
        ("checkpoint_url_block.log", {}),
        ("asa_url_filter.log", {}),
        ("ulogd_host_name.log", {}),
        ("netfilter_macdst.log", {}),
        ("opnsense_icmp.log", {}),
        ("ftd_ping6_sweep.log", {"2001:db8:1::66": "ip_scan"}),
        ("aws_pkt_addr.log", {"198.51.100.66": "ip_scan", "192.0.2.66": "ip_scan"}),
    ],
)
def test_input_case_is_parsed_whole_and_gives_the_expected_scanners(corpus, name, expected):
    path = corpus / "input-cases" / name
    _, stats = parse_log(path.read_bytes())
    assert stats.read >= 15
    assert not stats.rejected
    assert detect_scanners(path) == expected


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("asa_reasons.log", slice(1, None, 2), "ACCEPTED " * 4 + "PERMITTED REFUSED PERMITTED"),
        (
            "netfilter_prefixes.log",
            slice(None),
            "PERMITTED " * 3 + "DROPPED PERMITTED REFUSED DROPPED DROPPED",
        ),
        ("mikrotik_prefixes.log", slice(None), "DROPPED DROPPED PERMITTED PERMITTED"),
        ("cef_stray_quote.log", slice(None), "DROPPED"),
        ("filterlog_structured_comma.log", slice(None), "DROPPED DROPPED"),
    ],
)
def test_input_case_gives_the_expected_outcomes(corpus, name, rows, expected):
    records, _ = parse_log((corpus / "input-cases" / name).read_bytes())
    assert [Outcome(outcome).name for outcome in records["outcome"][rows]] == expected.split()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("asa_emblem.log", ["2025-06-10T12:00:10"]),
        ("cef_dtz.log", ["2025-06-10T12:00"]),
        ("zone_names.log", [f"2025-01-10T{hour:02}:00" for hour in (17, 19, 20, 1, 4, 9)]),
    ],
)
def test_input_case_gives_the_expected_times(corpus, name, expected):
    records, _ = parse_log((corpus / "input-cases" / name).read_bytes(), zone=ZoneInfo("Asia/Tokyo"))
    assert records["time"].tolist() == list(map(parse_iso_time, expected))


def test_zeek_input_case_gives_fifteen_protocols(corpus):
    records, _ = parse_log((corpus / "input-cases/zeek_ip_proto.json").read_bytes())
    assert len(set(records["proto"].tolist())) == 15
