"""Tests of each built-in text format, read from a file and from live feeds."""

import socket
from contextlib import closing

import pytest

from cisa.config import Config
from cisa.inputs.feeds.follow import FollowFeed
from cisa.inputs.feeds.syslog import SyslogFeed
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import iter_events
from cisa.records import SECOND, concatenate_rows
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.inputs.text_lines import (
    format_record,
    format_records,
    make_reader,
    parse_iso_time,
    parse_log,
    parse_records,
)
from tests.inputs.vendors import BROWSER, FORMATTERS, HEADERS, SCANNER, format_log, generate_attempts
from tests.support import append_text, get_flagged_sources, get_verdicts

POLL_TIMEOUT_SECONDS = 10
# The formats whose lines can be parsed without a table header.
HEADERLESS_FORMATS = [
    format_name for format_name in FORMATTERS if format_name not in ("argus", "csv", "nfdump", "wireshark")
]
# A sample of the packets does not show that an attempt failed.
SAMPLED_FORMATS = ["gcp_vpc"]


def poll_records(feed, min_record_count):
    """Poll `feed` until it has returned at least `min_record_count` records."""
    batches = []
    while sum(map(len, batches)) < min_record_count:
        batch = feed.poll_batch(POLL_TIMEOUT_SECONDS)
        assert batch is not None
        batches.append(batch)
    return concatenate_rows(batches)


@pytest.mark.parametrize("format_name", [name for name in FORMATTERS if name not in SAMPLED_FORMATS])
def test_port_scan_is_detected_and_each_attempt_counts_once(format_name):
    verdicts_by_source = get_verdicts(format_log(format_name, generate_attempts()))
    classes = {source: verdict["class"] for source, verdict in verdicts_by_source.items()}
    assert classes == {SCANNER: "port_scan", BROWSER: "normal"}
    assert verdicts_by_source[SCANNER]["features"]["attempts"] == 30
    assert verdicts_by_source[SCANNER]["features"]["failed_targets"] == 30
    assert verdicts_by_source[BROWSER]["features"]["attempts"] == 30


@pytest.mark.parametrize("format_name", FORMATTERS)
def test_endpoints_and_time_are_parsed(format_name):
    attempt = next(generate_attempts())._replace(seconds=5, src="2001:db8::9", dst="2001:db8::1:2")
    records, stats = parse_log(format_log(format_name, [attempt]))
    assert format_record(records[-1]).startswith(f"6 {attempt.src} 40000 > {attempt.dst} 1 ")
    assert records["time"].tolist() == [(BASE_TIME_SECONDS + 5) * SECOND] * len(records)
    assert not stats.rejected


@pytest.mark.parametrize("format_name", FORMATTERS)
def test_followed_file_resumes_after_a_restart(format_name, tmp_path):
    text = format_log(format_name, generate_attempts(4))
    path = tmp_path / "log"
    path.write_text(text[:-20])
    with closing(FollowFeed(path, make_reader)) as feed:
        records_before = poll_records(feed, 1)
        position = feed.get_position()
    append_text(path, text[-20:])
    with closing(FollowFeed(path, make_reader, position)) as feed:
        records_after = poll_records(feed, 1)
    assert format_records(concatenate_rows([records_before, records_after])) == format_records(
        parse_records(text)
    )


@pytest.mark.parametrize(
    "header", ["<134>Jun 15 15:07:00 relay tag: ", "<134>1 2025-06-15T15:07:00Z r - - - "]
)
def test_one_syslog_stream_can_mix_all_vendors(header):
    lines = []
    expected = []
    for format_name in HEADERLESS_FORMATS:
        for attempt in generate_attempts(1):
            lines += FORMATTERS[format_name](attempt).splitlines()
        expected += format_records(parse_records(format_log(format_name, generate_attempts(1))))
    with closing(SyslogFeed("127.0.0.1:0", (), make_reader)) as feed:
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for line in lines:
                sender.sendto((header + line).encode(), ("127.0.0.1", feed.port))
        records = poll_records(feed, len(lines))
    assert format_records(records) == expected


@pytest.mark.parametrize("format_name", HEADERS)
def test_table_is_parsed_from_the_syslog_port(format_name):
    text = format_log(format_name, generate_attempts(2))
    with closing(SyslogFeed("127.0.0.1:0", (), make_reader)) as feed:
        with socket.create_connection(("127.0.0.1", feed.port)) as sender:
            sender.sendall(text.encode())
        records = poll_records(feed, 4)
    assert format_records(records) == format_records(parse_records(text))


def test_probes_logged_by_different_vendors_count_as_one_scan():
    format_names = [name for name in HEADERLESS_FORMATS if name not in SAMPLED_FORMATS]
    probes = [attempt for attempt in generate_attempts(len(format_names)) if attempt.src == SCANNER]
    text = "".join(
        FORMATTERS[format_name](probe) + "\n" for format_name, probe in zip(format_names, probes, strict=True)
    )
    assert get_verdicts(text)[SCANNER]["features"]["failed_targets"] == len(probes)


def test_asa_teardown_without_its_built_line_is_attributed_to_the_client():
    probes = [
        attempt._replace(src="10.1.0.9", dst=f"192.0.2.{attempt.src_port % 100}", dst_port=445)
        for attempt in generate_attempts()
        if not attempt.answered
    ]
    teardown_lines = format_log("asa", probes).splitlines(keepends=True)[1::2]
    assert get_flagged_sources("".join(teardown_lines)) == {"10.1.0.9": "ip_scan"}


def test_start_updates_and_end_of_a_long_session_are_one_attempt():
    text = "".join(
        f"devname=gate eventtime={BASE_TIME_SECONDS + age} type=traffic srcip=10.1.0.7 srcport=50000 "
        f"dstip=192.0.2.1 dstport=22 proto=6 action={action} duration={age} "
        f"sentpkt={age} rcvdpkt={age}\n"
        for age, action in [(0, "start"), (120, "accept"), (240, "accept"), (5000, "close")]
    )
    attempts = concatenate_rows(
        [events.outcome_events for events, _ in iter_events([parse_records(text)], Config(), InputStats())]
    )
    assert format_records(attempts) == ["6 10.1.0.7 50000 > 192.0.2.1 22 BIDIRECTIONAL_FLOW ACCEPTED"]


def test_timestamp_without_a_zone_uses_the_zone_of_the_syslog_header():
    row = format_log("paloalto", generate_attempts(1)).partition(" gate ")[2].splitlines()[0]
    records = parse_records(f"<14>1 2025-06-15T15:06:41+05:30 gate - - - - {row}")
    assert records["time"][0] == parse_iso_time("2025-06-15T15:06:40+05:30")


def test_start_time_with_a_year_is_used_when_the_end_time_has_none():
    records = parse_records(
        "CEF:0|A|B|1|2|End|3|src=192.0.2.1 dst=10.0.0.1 dpt=80 rt=Jun 10 12:00:00 "
        "PanOSSessionStartTime=Jun 10 2025 11:00:00 act=allow"
    )
    assert records["time"][0] == parse_iso_time("2025-06-10T11:00")


# Fragments of log lines
_PF = "filterlog[1]: 5,,,1,igb0,match,block,in,"
_PF_IPV4 = _PF + "4,0x0,,64,1,0,none,"
_ASA = "%ASA-4-"
_ASA_ENDPOINTS = "from outside:192.0.2.1/4000 (192.0.2.1/4000) to inside:10.0.0.1/80"
_FTD = (
    "%FTD-6-430003: AccessControlRuleAction: Block, SrcIP: 192.0.2.1, DstIP: 10.0.0.1, SrcPort: 4000, "
    "DstPort: 80, Protocol: tcp, InitiatorPackets: {}, ResponderPackets: {}, ResponderBytes: {}"
)
_MIKROTIK = "firewall,info drop input: in:ether1 out:(unknown 0), proto "
_ZEEK = "1750000000.5\tC1\t192.0.2.1\t{}\t10.0.0.1\t{}\t{}\t-\t-\t-\t-\t{}\t-\t-\t0\t{}\t1\t40\t{}\t0\t-"
_EVE = '{"event_type":"flow","src_ip":"192.0.2.1","src_port":4000,"dest_ip":"10.0.0.1","dest_port":80,'
_ARGUS = "StartTime,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State\n1750000000,{},192.0.2.1,{},{},10.0.0.1,{},{}"

# Fragments of the expected output of `format_record`
TCP = "6 192.0.2.1 4000 > 10.0.0.1 80 "
UDP = "17 192.0.2.1 4000 > 10.0.0.1 80 "
ECHO = "1 192.0.2.1 8 > 10.0.0.1 0 "
IPV6 = "6 2001:db8::1 4000 > 2001:db8::2 80 "
DROP = "LOGGED DROPPED"

SAMPLE_LINES = [
    (_PF_IPV4 + "6,tcp,64,192.0.2.1,10.0.0.1,4000,80,24,FPA,100:124,1,512,,nop;nop;TS", TCP + DROP),
    (_PF_IPV4 + "17,udp,64,192.0.2.1,10.0.0.1,4000,80,44", UDP + DROP),
    (_PF_IPV4 + "1,icmp,84,192.0.2.1,10.0.0.1,request,7,164", ECHO + DROP),
    (
        _PF_IPV4 + "1,icmp,84,192.0.2.1,10.0.0.1,unreachport,10.0.0.1,UDP,53",
        "1 192.0.2.1 3 > 10.0.0.1 0 " + DROP,
    ),
    (_PF_IPV4 + "2,igmp,32,192.0.2.1,10.0.0.1,datalength=8", "2 192.0.2.1 0 > 10.0.0.1 0 " + DROP),
    (_PF + "6,0x00,0x00000,64,TCP,6,40,2001:db8::1,2001:db8::2,4000,80,0,S,1,,64800,,mss", IPV6 + DROP),
    (
        _ASA + '106023: Deny udp src outside:192.0.2.1/4000 dst inside:10.0.0.1/80 by access-group "x"',
        UDP + DROP,
    ),
    (_ASA + "106023: Deny icmp src outside:192.0.2.1 dst inside:10.0.0.1 (type 8, code 0) by", ECHO + DROP),
    (
        _ASA + "106023: Deny protocol 47 src a:192.0.2.1 dst b:10.0.0.1 by",
        "47 192.0.2.1 0 > 10.0.0.1 0 " + DROP,
    ),
    (_ASA + "106011: Deny inbound (No xlate) tcp src a:192.0.2.1/4000 dst a:10.0.0.1/80", TCP + DROP),
    (_ASA + "106100: access-list x denied tcp a/192.0.2.1(4000) -> b/10.0.0.1(80) hit-cnt 1", TCP + DROP),
    (_ASA + "106100: access-list x denied icmp a/192.0.2.1(8) -> b/10.0.0.1(0) hit-cnt 1", ECHO + DROP),
    (_ASA + "710003: TCP access denied by ACL from 192.0.2.1/4000 to outside:10.0.0.1/80", TCP + DROP),
    (_ASA + "710005: TCP request discarded from 192.0.2.1/4000 to outside:10.0.0.1/www", TCP + DROP),
    (
        _ASA + "110002: Failed to locate egress interface for TCP from a:192.0.2.1/4000 to 10.0.0.1/80",
        TCP + DROP,
    ),
    (_ASA + "338008: Dynamic Filter dropped blacklisted TCP traffic " + _ASA_ENDPOINTS, TCP + DROP),
    (
        _ASA + "302013: Built inbound TCP connection 8 for a:192.0.2.1/4000 (192.0.2.1/4000) to NP Identity "
        "Ifc:10.0.0.1/80 (10.0.0.1/80)",
        TCP + "BIDIRECTIONAL_FLOW PERMITTED",
    ),
    (
        _ASA + "302014: Teardown TCP connection 8 for a:192.0.2.1/4000 to b:10.0.0.1/80 duration 0:00:00 "
        "bytes 0 TCP Reset-I",
        TCP + "BIDIRECTIONAL_FLOW REFUSED",
    ),
    (
        _ASA
        + "302020: Built outbound ICMP connection for faddr 10.0.0.1/0 gaddr 192.0.2.9/7 laddr 192.0.2.1/7",
        ECHO + "BIDIRECTIONAL_FLOW PERMITTED",
    ),
    (
        _MIKROTIK
        + "TCP (SYN), 192.0.2.1:4000->10.0.0.1:80, NAT 192.0.2.1:4000->(192.0.2.9:80->10.0.0.1:80), len 60",
        TCP + DROP,
    ),
    (_MIKROTIK + "TCP (SYN), [2001:db8::1]:4000->[2001:db8::2]:80, len 24", IPV6 + DROP),
    (_MIKROTIK + "ICMP (type 8, code 0), 192.0.2.1->10.0.0.1, len 84", ECHO + DROP),
    (
        _MIKROTIK + "ICMP (type 128, code 0), 2001:db8::1->2001:db8::2, len 64",
        "58 2001:db8::1 128 > 2001:db8::2 0 " + DROP,
    ),
    (_FTD.format(3, 0, 0), TCP + DROP),
    (_FTD.format(3, 3, 180), TCP + DROP),
    (_FTD.format(3, 1, 74), TCP + "BIDIRECTIONAL_FLOW ACCEPTED"),
    (_FTD.format(6, 7, 2000), TCP + "BIDIRECTIONAL_FLOW ACCEPTED"),
    ('src,sport,dst,dport,action\n" 192.0.2.1 ",4000,10.0.0.1," 80 "," drop "', TCP + DROP),
    ("src,sport,dst,dport,action\n192.0.2.1\u00a0,4000,10.0.0.1,80,\u00a0drop", TCP + DROP),
    ("2025-06-15 12:00:00 DROP ICMP 192.0.2.1 10.0.0.1 - - 60 - - - - 8 0 - RECEIVE", ECHO + DROP),
    (
        "time=1750000000|action=Reject|dst=10.0.0.1|proto=6|s_port=4000|service=80|src=192.0.2.1",
        TCP + "LOGGED REFUSED",
    ),
    (
        '{"action":"Drop","loguid":"{0x0}","dst":"10.0.0.1","proto":"17","s_port":"4000","service":"80",'
        '"src":"192.0.2.1"}',
        UDP + DROP,
    ),
    (
        r"CEF:0|A|B|1|2|Deny|3|msg=not src\=10.9.9.9 src=192.0.2.1 spt=4000 dst=10.0.0.1 dpt=80 act=drop",
        TCP + DROP,
    ),
    (_ZEEK.format(4000, 80, "tcp", "REJ", "Sr", 1), TCP + "BIDIRECTIONAL_FLOW REFUSED"),
    (_ZEEK.format(4000, 80, "tcp", "RSTO", "ShR", 1), TCP + "BIDIRECTIONAL_FLOW HALF_OPEN"),
    (_ZEEK.format(4000, 80, "tcp", "OTH", "A", 0), TCP + "LOGGED UNKNOWN"),
    (_ZEEK.format(4000, 80, "tcp", "SHR", "^hf", 2), TCP + "LOGGED UNKNOWN"),
    (_ZEEK.format(4000, 80, "tcp", "S0", "SAD", 0), TCP + "BIDIRECTIONAL_FLOW ACCEPTED"),
    (_ZEEK.format(4000, 80, "tcp", "S0", "SA", 0), TCP + "BIDIRECTIONAL_FLOW UNKNOWN"),
    (_ZEEK.format(4000, 80, "udp", "SF", "Dd", 1), UDP + "BIDIRECTIONAL_FLOW ACCEPTED"),
    (_ZEEK.format(8, 0, "icmp", "OTH", "-", 0), ECHO + "BIDIRECTIONAL_FLOW UNANSWERED"),
    (
        _EVE + '"proto":"TCP","tcp":{"tcp_flags_ts":"02","tcp_flags_tc":"14"}}',
        TCP + "BIDIRECTIONAL_FLOW REFUSED",
    ),
    (
        _EVE + '"proto":"TCP","tcp":{"tcp_flags_ts":"06","tcp_flags_tc":"12"}}',
        TCP + "BIDIRECTIONAL_FLOW HALF_OPEN",
    ),
    (_ARGUS.format("tcp", 4000, " ->", "http", "S_RA"), TCP + "BIDIRECTIONAL_FLOW REFUSED"),
    (_ARGUS.format("tcp", 4000, "<?>", 80, "PA_PA"), TCP + "LOGGED UNKNOWN"),
    (_ARGUS.format("tcp", 4000, " ->", 80, "SA_R"), TCP + "LOGGED UNKNOWN"),
    (_ARGUS.format("udp", 4000, "<->", 80, "CON"), UDP + "BIDIRECTIONAL_FLOW ACCEPTED"),
    (_ARGUS.format("icmp", "0x0008", " ->", "0x0100", "ECO"), ECHO + "BIDIRECTIONAL_FLOW UNANSWERED"),
    (
        "action dstport dstaddr protocol srcaddr log-status srcport\nREJECT 80 10.0.0.1 6 192.0.2.1 OK 4000",
        TCP + DROP,
    ),
]


@pytest.mark.parametrize(("text", "expected"), SAMPLE_LINES)
def test_sample_line_produces_the_expected_record(text, expected):
    assert format_records(parse_records(text)) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "2 123456789010 eni-1235b8ca - - - - - - - 1431280876 1431280934 - NODATA",
        '{"event_type":"alert","src_ip":"192.0.2.1","src_port":80,"dest_ip":"10.0.0.1","proto":"TCP"}',
        '{"ts":1.5,"id.orig_h":"192.0.2.1","id.resp_h":"10.0.0.1","id.resp_p":53,"proto":"udp","query":"x"}',
        "%ASA-6-305011: Built dynamic TCP translation from a:10.0.0.1/4000 to b:192.0.2.9/4000",
        'devname="gate" type="event" srcip=192.0.2.1 dstip=10.0.0.1 action="login"',
        "Jun 15 12:00:00 gate sshd[1]: error in: LOGIN=x, cannot copy from src to dst",
    ],
)
def test_events_other_than_traffic_are_ignored(text):
    _, stats = parse_log(f"{text}\nJun 15 12:00:01 gate cron[1]: done\n")
    assert stats.read == 0
    assert stats.ignored == 2
