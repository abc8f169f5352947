"""Tests of what each vendor means by its verdicts, ICMP types, addresses and times."""

import json
from zoneinfo import ZoneInfo

import pytest

from cisa.records import BROADCAST, SECOND, Outcome
from tests.inputs.test_text import parse_in_chunks
from tests.inputs.text_lines import format_records, format_ufw_line, parse_iso_time, parse_log, parse_records
from tests.inputs.vendors import FORMATTERS, HEADERS, SCANNER, format_log, generate_attempts
from tests.support import get_flagged_sources, get_verdicts

NOON = "2025-06-10T12:00:00"
TOKYO = ZoneInfo("Asia/Tokyo")

CEF_ENDPOINTS = "src=192.0.2.1 spt=50000 dst=10.0.0.1 dpt=443 proto=6"
CEF = "CEF:0|Example|Firewall|1|100|Traffic|3|" + CEF_ENDPOINTS
FORTIGATE = "devname=gate srcip=192.0.2.1 srcport=50000 dstip=10.0.0.1 dstport=443 proto=6"
CHECK_POINT = "time=1750000000|action=Block|dst=10.0.0.1|proto=6|s_port=50000|service=443|src=192.0.2.1"
FTD = (
    "%FTD-6-430002: AccessControlRuleAction: Block, SrcIP: 192.0.2.1, DstIP: 10.0.0.1, SrcPort: 50000, "
    "DstPort: 443, Protocol: tcp"
)
TEARDOWN = "%ASA-6-302014: Teardown TCP connection 8 for a:{} to b:{} duration 0:00:01 bytes {}"
CLIENT = "192.0.2.1/50000"
SERVER = "10.0.0.1/443"
SONICWALL = "id=gate sn=1 src=192.0.2.1:50000:X0 dst=10.0.0.1:443:X1:web proto=tcp/https"
WATCHGUARD = "LEEF:1.0|WatchGuard|XTM|12|1AFF0021|src=192.0.2.1\tsrcPort=50000\tdst=10.0.0.1\tdstPort=443\t"
MERAKI = "1750000000.000000000 gate {} src=192.0.2.1 dst=10.0.0.1 protocol=tcp sport=50000 dport=443"
SRX_CLOSE = (
    "RT_FLOW_SESSION_CLOSE: session closed {}: 192.0.2.1/50000->10.0.0.1/443 None "
    "192.0.2.1/50000->10.0.0.1/443 None None 6 web trust untrust 5 {} 1"
)
ZEEK = "1750000000.5\tC1\t192.0.2.1\t{}\t10.0.0.1\t{}\t{}\t-\t-\t-\t-\t{}\t-\t-\t0\t{}\t1\t40\t0\t0\t-"
NFDUMP_ROW = "2025-06-10 12:00:00.000     0.000 {}   192.0.2.1:{}     ->   10.0.0.1:{}   {}"


def get_outcome_name(text):
    [record] = parse_records(text)
    return Outcome(record["outcome"]).name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"CEF:0|Fortinet|Fortigate|v7|13056|utm:webfilter blocked|4|{CEF_ENDPOINTS} act=deny", "PERMITTED"),
        (f"CEF:0|Palo Alto Networks|PAN-OS|10|url|THREAT|4|{CEF_ENDPOINTS} act=reset-both", "PERMITTED"),
        (f"CEF: 0|Check Point|URL Filtering|Check Point|Log|Log|0|act=Block {CEF_ENDPOINTS}", "PERMITTED"),
        (f"CEF:0|Example|Gateway|1|7|Authentication failed|3|{CEF_ENDPOINTS} act=deny", "PERMITTED"),
        (f"{CEF} act=block request=https://example.com/", "PERMITTED"),
        (f"{CEF} act=block request=", "DROPPED"),
        (f"{CEF} act=block in=517 out=4200", "ACCEPTED"),
        (f"{CEF} act=block in=180 out=0", "DROPPED"),
        (f"{FORTIGATE} type=utm action=deny", "PERMITTED"),
        (f"{FORTIGATE} type=traffic action=deny sentbyte=517 rcvdbyte=4200", "ACCEPTED"),
        (f"{CHECK_POINT}|product=Anti Malware|", "PERMITTED"),
        (f"{CHECK_POINT}|product=VPN-1 & FireWall-1|", "DROPPED"),
        (f"{FTD}, AccessControlRuleReason: Intrusion Block", "PERMITTED"),
        (f"{FTD}, AccessControlRuleReason: IP Block", "DROPPED"),
        (f"{FTD}, URL: https://example.com", "PERMITTED"),
        (TEARDOWN.format(SERVER, CLIENT, "4200 Unauth Deny"), "ACCEPTED"),
        (f'{SONICWALL} m=14 fw_action="drop"', "PERMITTED"),
        (f"{WATCHGUARD}disp=Deny\tproxy_act=HTTPS-Client", "PERMITTED"),
        (MERAKI.format("l7_firewall") + " decision=blocked", "PERMITTED"),
    ],
)
def test_blocked_content_is_no_failed_contact(text, expected):
    assert get_outcome_name(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_ufw_line(header="Jun 10 12:00:00 drop-gw ulogd[812]: ", prefix=""), "UNKNOWN"),
        (format_ufw_line(header="Jun 10 12:00:00 BLOCK-1 ", prefix="accept "), "PERMITTED"),
        (format_ufw_line(header=f"<4>1 {NOON}Z gate-deny ulogd 812 - - ", prefix=""), "UNKNOWN"),
        (format_ufw_line(header=f"{NOON},000000+00:00 ", prefix="DROP_INPUT "), "DROPPED"),
        (format_ufw_line(prefix='[LAN_IN-RET-2001] DESCR="Block guests" '), "UNKNOWN"),
        (format_ufw_line(prefix="[BLOCK_IN-A-2001] "), "PERMITTED"),
        (format_ufw_line(prefix="[NAM-WAN-D-10-A]"), "PERMITTED"),
        (format_ufw_line(prefix="[WAN-A-DROP] "), "DROPPED"),
        (format_ufw_line(prefix="filter_IN_drop_ACCEPT: "), "PERMITTED"),
        (format_ufw_line(prefix="accept block-list: "), "PERMITTED"),
        (format_ufw_line(prefix="not allowed, dropped: "), "DROPPED"),
        (format_ufw_line(prefix="DROP by kernel: rule 4 "), "DROPPED"),
        (TEARDOWN.format(SERVER, CLIENT, r"0 Connection timeout (LOCAL\h.block)"), "PERMITTED"),
        (f"CEF:0|Example|Firewall|1|drop|Drop list|3|{CEF_ENDPOINTS} act=allow reason=blocked", "PERMITTED"),
        (f'{CEF} msg="unfinished fw_action="drop"', "DROPPED"),
        (f'{SONICWALL} msg="Allowed list miss" rule="allow" fw_action="drop"', "DROPPED"),
        (f"{SONICWALL} m=36", "DROPPED"),
        (MERAKI.format("flows") + " pattern: Group Policy Deny", "DROPPED"),
        (MERAKI.format("vpn_firewall") + " pattern: 0 dst 1.2.3.4", "PERMITTED"),
        (MERAKI.format("flows deny"), "DROPPED"),
        (
            "%ACL-IPV4_ACL-6-IPACCESSLOGP : access-list permit (10) deny tcp 192.0.2.1(1) -> 10.0.0.1(2)",
            "DROPPED",
        ),
        (
            'sub="packetfilter" name="Packet accepted" action="drop" '
            'srcip="192.0.2.1" dstip="10.0.0.1" proto="47"',
            "DROPPED",
        ),
    ],
)
def test_verdict_comes_only_from_its_own_field_or_prefix(text, expected):
    assert get_outcome_name(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TEARDOWN.format(SERVER, CLIENT, "0 TCP Reset-O from a"), "REFUSED"),
        (TEARDOWN.format(SERVER, CLIENT, "0 TCP Reset-I from b"), "PERMITTED"),
        (TEARDOWN.format(CLIENT, SERVER, "0 TCP Reset-O from a"), "PERMITTED"),
        (TEARDOWN.format(CLIENT, "10.0.0.1/50001", "0 TCP Reset-I from b"), "REFUSED"),
        (f"{SONICWALL} m=537 sent=52", "UNANSWERED"),
        (f"{SONICWALL} m=537 sent=52 rcvd=46", "REFUSED"),
        (SRX_CLOSE.format("TCP SERVER RST", "1(60) 1(40)"), "REFUSED"),
        (SRX_CLOSE.format("idle Timeout", "2(120) 0(0)"), "UNANSWERED"),
        (SRX_CLOSE.format("TCP FIN", "9(900) 8(5120)"), "ACCEPTED"),
        ("1750000000,192.0.2.1,10.0.0.1,50000,443,T,O,A,E,1,66,0,0", "UNANSWERED"),
        ("1750000000,192.0.2.1,10.0.0.1,50000,443,T,O,A", "PERMITTED"),
    ],
)
def test_end_of_a_session_gives_its_outcome(text, expected):
    assert get_outcome_name(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        f'{SONICWALL} m=83 msg="Probable port scan detected" fw_action="NA"',
        f'{SONICWALL} m=30 msg="Administrator login denied" fw_action="drop"',
        'device="SFW" log_type="Content Filtering" log_subtype="Denied" src_ip=192.0.2.1 dst_ip=10.0.0.1',
        f"CEF:0|Fortinet|Fortigate|v7|43009|event:user logon failed|4|{CEF_ENDPOINTS} act=deny",
        "%SEC-6-IPACCESSLOGS: list 10 denied 192.0.2.1 1 packet",
        HEADERS["wireshark"]
        + '"1","0.1","192.0.2.1","10.0.0.1","DNS","74","Standard query 0x1 A example.com"',
        HEADERS["wireshark"]
        + '"1","0.1","Cisco_00:00:01","Broadcast","ARP","42","Who has 10.0.0.1? Tell 10.0.0.2"',
        HEADERS["nfdump"]
        + "Summary: total flows: 0, total bytes: 0\nTotal flows processed: 0, Blocks skipped: 0",
    ],
)
def test_events_without_a_contact_are_ignored(text):
    _, stats = parse_log(text)
    assert stats.ignored == len(text.splitlines())


ICMP_PAIRS = "srcip=192.0.2.1 dstip=10.0.0.1 proto=1 action=deny"
ICMP_CEF = "CEF:0|{}|A|1|2|B|3|src=192.0.2.1 dst=10.0.0.1 proto=1 act=deny "
ICMP_FTD = "%FTD-6-430002: AccessControlRuleAction: Block, SrcIP: 2001:db8::1, DstIP: 2001:db8::2, ICMPType: "


@pytest.mark.parametrize(
    ("text", "icmp_type", "icmp_code"),
    [
        (f'devname=gate type=traffic {ICMP_PAIRS} service="icmp/3/1"', 3, 1),
        (f'devname=gate type=traffic {ICMP_PAIRS} service="PING"', 8, 0),
        (f'devname=gate type=traffic {ICMP_PAIRS} service="ALL_ICMP"', 255, 0),
        (ICMP_CEF.format("Fortinet") + "app=icmp/11/0", 11, 0),
        (ICMP_CEF.format("Check Point") + "cn2Label=ICMP Type cn2=3 cn3Label=ICMP Code cn3=4", 3, 4),
        (ICMP_CEF.format("Example"), 255, 0),
        (ICMP_FTD + "Echo Request, Protocol: ipv6-icmp", 128, 0),
        (ICMP_FTD + "Time Exceeded, Protocol: ipv6-icmp", 3, 0),
        ("%ASA-4-106023: Deny icmp src a:192.0.2.1 dst b:10.0.0.1 by access-group", 255, 0),
        ("%SEC-6-IPACCESSLOGDP: list 101 denied icmp 192.0.2.1 -> 10.0.0.1 (3/13), 1 packet", 3, 13),
        ("RT_FLOW_SESSION_DENY: session denied 192.0.2.1/7->10.0.0.1/9 icmp 1(8) last a b", 8, 0),
        (
            "f: 5,,,0,em0,match,block,in,4,0x0,,250,1,0,none,1,icmp,56,192.0.2.1,10.0.0.1,datalength=36",
            255,
            0,
        ),
        ("sa,da,sp,dp,pr,ipkt\n192.0.2.1,10.0.0.1,0,2048,ICMP,1", 8, 0),
        ("src,dst,sport,dport,proto,action\n192.0.2.1,10.0.0.1,0,771,ICMP,deny", 3, 3),
        (HEADERS["nfdump"] + NFDUMP_ROW.format("ICMP", 0, "8.0", "1 84 1"), 8, 0),
        (HEADERS["nfdump"] + NFDUMP_ROW.format("ICMP", 0, "3.3", "1 84 1"), 3, 3),
        (
            HEADERS["wireshark"]
            + '1,0.1,2001:db8::1,2001:db8::2,ICMPv6,98,"Echo (ping) reply id=0x0001, seq=1"',
            129,
            0,
        ),
    ],
)
def test_icmp_type_and_code_are_parsed_or_unknown(text, icmp_type, icmp_code):
    assert parse_records(text)[["src_port", "dst_port"]].tolist() == [(icmp_type, icmp_code)]


@pytest.mark.parametrize(
    ("action", "is_answered", "expected"), [("REJECT", False, {SCANNER: "ip_scan"}), ("ACCEPT", True, {})]
)
def test_untyped_icmp_in_a_cloud_log_is_a_request_unless_it_answers_one(action, is_answered, expected):
    lines = []
    for host in range(1, 16):
        suffix = f"0 0 1 1 84 {1750000000 + host} {1750000000 + host} {action} OK\n"
        lines.append(f"2 1 eni-1 {SCANNER} 10.0.0.{host} {suffix}")
        if is_answered:
            lines.append(f"2 1 eni-1 10.0.0.{host} {SCANNER} {suffix}")
    assert get_flagged_sources("".join(lines)) == expected


@pytest.mark.parametrize(
    "text",
    [
        format_ufw_line().replace("MAC=", "MACDST=ff:ff:ff:ff:ff:ff MACSRC="),
        f"{CEF} act=drop dmac=ff:ff:ff:ff:ff:ff",
        f"{SONICWALL} m=37 dstMac=ff:ff:ff:ff:ff:ff",
    ],
)
def test_broadcast_mac_sets_the_broadcast_flag(text):
    assert parse_records(text)["marks"][0] & BROADCAST


def test_aws_packet_addresses_override_those_of_the_interface():
    header = "pkt-srcaddr srcaddr dstaddr pkt-dstaddr srcport dstport protocol action log-status\n"
    rows = (
        "192.0.2.1 10.0.0.5 10.0.0.6 10.0.0.1 4000 22 6 REJECT OK\n- 10.0.0.5 10.0.0.6 - 4000 22 6 REJECT OK"
    )
    assert format_records(parse_records(header + rows)) == [
        "6 192.0.2.1 4000 > 10.0.0.1 22 LOGGED DROPPED",
        "6 10.0.0.5 4000 > 10.0.0.6 22 LOGGED DROPPED",
    ]


def test_zeek_ip_proto_overrides_proto():
    records = parse_records(ZEEK.format(0, 0, "unknown_transport", "OTH", "-") + "\t47")
    assert format_records(records) == ["47 192.0.2.1 0 > 10.0.0.1 0 BIDIRECTIONAL_FLOW UNANSWERED"]


@pytest.mark.parametrize(
    ("src_port", "state", "history", "expected"),
    [
        (443, "SH", "F", 0),
        (8081, "S0", "H", 0),
        (8081, "RSTO", "HaR", 0),
        (8081, "SF", "Ff", 0),
        (8081, "REJ", "^r", 0),
        (8081, "SH", "F", 20),  # a FIN scan
    ],
)
def test_zeek_rows_without_a_syn_are_failures_only_if_they_are_probes(src_port, state, history, expected):
    text = "".join(ZEEK.format(src_port, port, "tcp", state, history) + "\n" for port in range(20000, 20020))
    failure_counts = [verdict["features"]["failed_targets"] for verdict in get_verdicts(text).values()]
    assert sum(failure_counts) == expected


def format_table(time_column, time):
    return f"{time_column};src;dst;port;action\n{time};192.0.2.1;10.0.0.1;80;drop"


@pytest.mark.parametrize(
    "text",
    [
        f"{CEF} rt=Jun 10 2025 12:00:00 dtz=UTC",
        f"{CEF} dtz=America/New_York rt=Jun 10 2025 08:00:00",
        f"{CEF} dtz=GMT+2 rt=Jun 10 2025 14:00:00",
        f'date=2025-06-10 time=14:00:00 {FORTIGATE} type=traffic tz="+0200"',
        'device="SFW" date=2025-06-10 time=20:00:00 timezone="+08" log_type="Firewall" src_ip=192.0.2.1 '
        "dst_ip=10.0.0.1 protocol=47",
        format_ufw_line(header="<164>:Jun 10 12:00:00 UTC: "),
        format_ufw_line(header="Jun 10 2025 15:00:00 MSK gate : "),
        format_ufw_line(header="10 Jun 2025 21:00:00 gate kernel: "),
        json.dumps({"log": format_ufw_line(header=""), "stream": "stdout", "time": f"{NOON}.000000000Z"}),
        json.dumps({"log": f'{FORTIGATE} type="traffic" action="deny"\n', "time": f"{NOON}Z"}),
        format_table("time", "10 June 2025 21:00:00"),
        format_table("time", "Tue, 10 Jun 2025 14:00:00 +0200"),
        format_table("TimeGenerated", f"{NOON}Z"),
        format_table("TimeGenerated [UTC]", '"2025-06-10, 12:00:00.000 PM"'),
        format_table("flowStartMilliseconds", "1749556800000"),
        format_table("time", "45818.875"),
        format_table("time", "45818,875"),
        format_table("date;time", "45818;0.875"),
    ],
)
def test_time_is_parsed_in_the_zone_that_the_line_names_or_else_the_inputs(text):
    records, stats = parse_log(text, zone=TOKYO)
    assert records["time"].tolist() == [parse_iso_time(NOON)]
    assert stats.warnings == []


@pytest.mark.parametrize(
    ("abbreviation", "zone_name", "expected", "warning"),
    [
        ("CST", "Asia/Shanghai", "04:00", None),
        ("CST", "America/Chicago", "18:00", None),
        ("AST", "Asia/Riyadh", "09:00", None),
        ("PST", "UTC", "20:00", "PST is ambiguous"),
        ("XYZT", "Asia/Tokyo", "03:00", "unknown time zone"),
    ],
)
def test_ambiguous_zone_is_resolved_by_the_inputs_or_produces_a_warning(
    abbreviation, zone_name, expected, warning
):
    line = format_ufw_line(header=f"Jan 10 2025 12:00:00 {abbreviation}: ")
    records, stats = parse_log(line, zone=ZoneInfo(zone_name))
    assert records["time"][0] == parse_iso_time(f"2025-01-10T{expected}")
    assert [warning in message for message in stats.warnings] == ([True] if warning else [])


def test_seconds_from_the_start_of_a_capture_are_not_serial_dates():
    text = format_table("time", "1.5") + "\n46096.5;192.0.2.1;10.0.0.1;81;drop"
    assert (parse_records(text)["time"] / SECOND).tolist() == [1.5, 46096.5]


@pytest.mark.parametrize("indent", [None, 2])
def test_every_tuple_of_a_large_azure_document_is_parsed(indent):
    attempts = list(generate_attempts(1200))
    flow_tuples = [FORMATTERS["azure_nsg"](attempt).strip('",') for attempt in attempts]
    groups = [
        {"mac": "020000000001", "flowTuples": flow_tuples[start : start + 7]} for start in range(0, 2400, 7)
    ]
    data = json.dumps({"records": [{"properties": {"flows": groups}}]}, indent=indent).encode()
    records, stats = parse_in_chunks(data, range(9999, len(data), 9999))
    assert records.tolist() == parse_records(format_log("azure_nsg", attempts)).tolist()
    assert len(records) == 2400
    assert not stats.rejected


def test_invalid_azure_tuple_is_rejected_and_its_neighbours_are_parsed():
    flow_tuples = [f"1750000000,192.0.2.1,10.0.0.1,50000,{port},T,I,D,B,,,," for port in (1, 99999, 3)]
    records, stats = parse_log(json.dumps({"flowTuples": flow_tuples}))
    assert records["dst_port"].tolist() == [1, 3]
    assert stats.rejected.total() == 1


@pytest.mark.parametrize(
    ("time_column", "time", "expected_time"),
    [
        ("Date first seen", "2025-06-10 12:00:00.000", NOON),
        ("Event time", "2025-06-10 12:00:00.000", NOON),
        ("Event time", "1970-01-01 01:00:00.000", "2025-06-15"),  # no time, so the file's date is used
    ],
)
def test_nfdump_event_format_is_parsed(time_column, time, expected_time):
    [record] = records = parse_records(
        f"{time_column}  Event  XEvent Proto  Src IP Addr:Port  Dst IP Addr:Port  X-Src IP Addr:Port  "
        f"X-Dst IP Addr:Port  In Byte Out Byte\n{time} INVALID  Ignore TCP  192.0.2.1:50000 ->  10.0.0.1:80  "
        "  0.0.0.0:0     ->    0.0.0.0:0    44    0"
    )
    assert format_records(records) == ["6 192.0.2.1 50000 > 10.0.0.1 80 UNIDIRECTIONAL_FLOW UNKNOWN"]
    assert record["src_bytes"] == 44
    assert record["time"] == parse_iso_time(expected_time)


def test_nfdump_scaled_counters_are_parsed():
    records = parse_records(HEADERS["nfdump"] + NFDUMP_ROW.format("TCP", 50000, 443, "14290   20.6 M     1"))
    assert records[["src_packets", "src_bytes"]].tolist() == [(14290, 20_600_000)]


@pytest.mark.parametrize(
    "summary",
    ["50000 \u2192 80 [SYN] Seq=0", "[TCP Retransmission] 50000  >  http(80) [SYN]", "50000 > http [SYN]"],
)
def test_wireshark_summary_variants_are_parsed(summary):
    records = parse_records(HEADERS["wireshark"] + f'"1","0.1","192.0.2.1","10.0.0.1","TCP","58","{summary}"')
    assert format_records(records) == ["6 192.0.2.1 50000 > 10.0.0.1 80 PACKET UNKNOWN"]
