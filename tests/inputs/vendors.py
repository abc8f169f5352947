"""Formatters that render a connection attempt in the log format of each supported product."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

from cisa.synthetic.traffic import BASE_TIME_SECONDS


class Attempt(NamedTuple):
    """A TCP or UDP connection attempt that either exchanges data or receives no reply."""

    seconds: float  # since START
    src: str
    src_port: int
    dst: str
    dst_port: int
    answered: bool
    protocol: str = "tcp"

    @property
    def protocol_number(self):
        return self.if_tcp(6, 17)

    @property
    def is_ipv6(self):
        return ":" in self.src

    def if_tcp(self, tcp_value, udp_value):
        return tcp_value if self.protocol == "tcp" else udp_value

    def swap_endpoints(self):
        return self._replace(src=self.dst, src_port=self.dst_port, dst=self.src, dst_port=self.src_port)

    @property
    def unix_time(self):
        return BASE_TIME_SECONDS + self.seconds

    def format_time(self, time_format):
        return datetime.fromtimestamp(self.unix_time, UTC).strftime(time_format)

    def if_answered(self, answered_value, unanswered_value):
        return answered_value if self.answered else unanswered_value


SCANNER = "203.0.113.9"
BROWSER = "10.1.0.7"

BSD_TIME = "%b %e %H:%M:%S"
ISO_TIME = "%Y-%m-%dT%H:%M:%S.%f+00:00"
MAC = "02:00:00:00:00:02:02:00:00:00:00:01:08:00"


def _encode_json(**fields):
    return json.dumps(fields, separators=(",", ":"))


def _format_kernel_message(attempt):
    return (
        f"[UFW {attempt.if_answered('ALLOW', 'BLOCK')}] IN=eth0 OUT= MAC={MAC} SRC={attempt.src} "
        f"DST={attempt.dst} LEN=44 TOS=0x00 PREC=0x00 TTL=243 ID=54321 PROTO={attempt.protocol.upper()} "
        f"SPT={attempt.src_port} DPT={attempt.dst_port} "
        f"{attempt.if_tcp('WINDOW=1024 RES=0x00 SYN URGP=0', 'LEN=24')} "
    )


def format_netfilter(attempt):
    return (
        f"{attempt.format_time(BSD_TIME)} gate kernel: [{attempt.seconds:.6f}] "
        f"{_format_kernel_message(attempt)}"
    )


def format_journal(attempt):
    return _encode_json(
        __CURSOR="s=0f5c;i=41d2;b=77aa;m=9c1e;t=60f1;x=ab12",
        __REALTIME_TIMESTAMP=f"{attempt.unix_time * 1e6:.0f}",
        _TRANSPORT="kernel",
        PRIORITY="4",
        SYSLOG_IDENTIFIER="kernel",
        _HOSTNAME="gate",
        MESSAGE=_format_kernel_message(attempt),
    )


def format_filterlog(attempt):
    network = f"4,0x0,,243,54321,0,none,{attempt.protocol_number},{attempt.protocol}"
    if attempt.is_ipv6:
        network = f"6,0x00,0x00000,243,{attempt.protocol},{attempt.protocol_number}"
    return (
        f"{attempt.format_time(BSD_TIME)} gate filterlog[4711]: 5,,,1000000103,igb0,match,"
        f"{attempt.if_answered('pass', 'block')},in,{network},44,{attempt.src},"
        f"{attempt.dst},{attempt.src_port},{attempt.dst_port},{attempt.if_tcp('0,S,2871543,,1024,,mss', 24)}"
    )


def format_asa(attempt):
    header = f"{attempt.format_time('%b %d %Y %H:%M:%S')} gate : %ASA"
    inside = f"{attempt.src}/{attempt.src_port}"
    outside = f"{attempt.dst}/{attempt.dst_port}"
    if attempt.protocol == "udp" and attempt.answered:
        return (
            f"{header}-6-302015: Built outbound UDP connection 4711 for outside:{outside} to inside:{inside}"
        )
    if attempt.protocol == "udp":
        return f'{header}-4-106023: Deny udp src inside:{inside} dst outside:{outside} by access-group "in"'
    return (
        f"{header}-6-302013: Built outbound TCP connection 4711 for outside:{outside} ({outside}) "
        f"to inside:{inside} (198.51.100.1/{attempt.src_port})\n"
        f"{header}-6-302014: Teardown TCP connection 4711 for outside:{outside} to inside:{inside} "
        f"duration 0:00:00 bytes {attempt.if_answered('5120 TCP FINs from inside', '0 SYN Timeout')}"
    )


def format_ftd(attempt):
    return (
        f"{attempt.format_time(ISO_TIME)} gate %FTD-1-430003: EventPriority: Low, InstanceID: 3, "
        f"FirstPacketSecond: {attempt.format_time('%Y-%m-%dT%H:%M:%SZ')}, ConnectionID: 4711, "
        f"AccessControlRuleAction: {attempt.if_answered('Allow', 'Block')}, SrcIP: {attempt.src}, DstIP: "
        f"{attempt.dst}, SrcPort: {attempt.src_port}, DstPort: {attempt.dst_port}, "
        f"Protocol: {attempt.protocol}, "
        "IngressInterface: inside, EgressInterface: outside, ACPolicy: Default, AccessControlRuleName: Web, "
        f"ConnectionDuration: 0, InitiatorPackets: {attempt.if_answered(9, 1)}, ResponderPackets: "
        f"{attempt.if_answered(8, 0)}, InitiatorBytes: {attempt.if_answered(900, 60)}, ResponderBytes: "
        f"{attempt.if_answered(5120, 0)}, NAPPolicy: Balanced"
    )


def format_paloalto(attempt):
    time = attempt.format_time("%Y/%m/%d %H:%M:%S")
    return (
        f"{attempt.format_time(BSD_TIME)} gate 1,{time},001801000000,TRAFFIC,end,2561,{time},{attempt.src},"
        f'{attempt.dst},0.0.0.0,0.0.0.0,"Web, mail",,,{attempt.if_answered("ssl", "incomplete")},vsys1,trust,'
        f"untrust,ethernet1/2,ethernet1/1,default,{time},4711,1,{attempt.src_port},{attempt.dst_port},0,0,"
        f"0x400064,{attempt.protocol},allow,"
        f"{attempt.if_answered('6020,900,5120,17', '60,60,0,1')},{time},0,any,0,"
        "7000000001,0x0,10.0.0.0-10.255.255.255,France,0,"
        f"{attempt.if_answered('9,8,' + attempt.if_tcp('tcp-fin', 'aged-out'), '1,0,aged-out')},"
        "0,0,0,0,,gate,from-policy,,,0,,0,,N/A,0,0,0,0"
    )


def format_fortigate(attempt):
    return (
        f'date={attempt.format_time("%Y-%m-%d")} time={attempt.format_time("%H:%M:%S")} devname="gate" '
        f'devid="FGT60F0000000000" eventtime={attempt.unix_time * 1e6:.0f}000 tz="+0000" logid="0000000013" '
        f'type="traffic" subtype="forward" level="notice" vd="root" srcip={attempt.src} '
        f'srcport={attempt.src_port} srcintf="lan" srcintfrole="lan" dstip={attempt.dst} '
        f'dstport={attempt.dst_port} dstintf="wan1" dstintfrole="wan" srccountry="Reserved" sessionid=4711 '
        f"proto={attempt.protocol_number} "
        f'action="{attempt.if_answered("close", "deny")}" policyid=1 policytype="policy" '
        f'service="HTTPS" trandisp="noop" duration=0 sentbyte={attempt.if_answered(900, 0)} '
        f"rcvdbyte={attempt.if_answered(5120, 0)} sentpkt={attempt.if_answered(9, 0)} "
        f'rcvdpkt={attempt.if_answered(8, 0)} appcat="unscanned"'
    )


def format_checkpoint(attempt):
    return (
        f"<134>1 {attempt.format_time(ISO_TIME)} gate CheckPoint 4711 - "
        f'[action:"{attempt.if_answered("Accept", "Drop")}"; flags:"411908"; ifdir:"inbound"; ifname:"eth1"; '
        'loguid:"{0x5f0c61a0,0x0,0x1,0xc0000000}"; origin:"198.51.100.1"; sequencenum:"1"; '
        f'time:"{attempt.unix_time:.0f}"; version:"5"; dst:"{attempt.dst}"; inzone:"External"; '
        f'rule_name:"Web"; product:"VPN-1 & FireWall-1"; proto:"{attempt.protocol_number}"; '
        f's_port:"{attempt.src_port}"; '
        f'service:"{attempt.dst_port}"; src:"{attempt.src}"]'
    )


def format_mikrotik(attempt):
    src, dst = (f"[{address}]" if attempt.is_ipv6 else address for address in (attempt.src, attempt.dst))
    return (
        f"{attempt.format_time(ISO_TIME)} gate firewall,info {attempt.if_answered('accept', 'drop')} input: "
        "in:ether1 out:(unknown 0), connection-state:new src-mac 02:00:00:00:00:01, "
        f"proto {attempt.if_tcp('TCP (SYN)', 'UDP')}, "
        f"{src}:{attempt.src_port}->{dst}:{attempt.dst_port}, len 44"
    )


def format_windows(attempt):
    packet = attempt.if_tcp(attempt.if_answered("0 - 0 0 0", "44 S 2871543 0 1024"), "44 - - - -")
    return (
        f"{attempt.format_time('%Y-%m-%d %H:%M:%S')} {attempt.if_answered('ALLOW', 'DROP')} "
        f"{attempt.protocol.upper()} {attempt.src} {attempt.dst} {attempt.src_port} {attempt.dst_port} "
        f"{packet} - - - RECEIVE 4"
    )


def format_cef(attempt):
    return (
        f"{attempt.format_time(BSD_TIME)} gate "
        f"CEF:0|Example|Firewall|1.0|100|Traffic|3|rt={attempt.unix_time * 1e3:.0f} "
        f"act={attempt.if_answered('allow', 'deny')} deviceInboundInterface=eth0 src={attempt.src} "
        f"spt={attempt.src_port} dst={attempt.dst} dpt={attempt.dst_port} proto={attempt.protocol.upper()} "
        "cs1Label=Rule name cs1=Web and mail"
    )


def _build_zeek_fields(attempt):
    endpoints = {
        "id.orig_h": attempt.src,
        "id.orig_p": attempt.src_port,
        "id.resp_h": attempt.dst,
        "id.resp_p": attempt.dst_port,
    }
    return dict(
        {"ts": round(attempt.unix_time, 6), "uid": "CHhAvVGS1DHFjwGM9"} | endpoints,
        proto=attempt.protocol,
        service=attempt.if_answered("ssl", "-"),
        duration=attempt.if_answered(0.251234, "-"),
        orig_bytes=attempt.if_answered(500, "-"),
        resp_bytes=attempt.if_answered(4800, "-"),
        conn_state=attempt.if_answered("SF", "S0"),
        local_orig="T",
        local_resp="F",
        missed_bytes=0,
        history=attempt.if_tcp(attempt.if_answered("ShADadFf", "S"), attempt.if_answered("Dd", "D")),
        orig_pkts=attempt.if_answered(9, 1),
        orig_ip_bytes=attempt.if_answered(900, 44),
        resp_pkts=attempt.if_answered(8, 0),
        resp_ip_bytes=attempt.if_answered(5120, 0),
        tunnel_parents="-",
    )


def format_zeek(attempt):
    return "\t".join(map(str, _build_zeek_fields(attempt).values()))


def format_zeek_json(attempt):
    return _encode_json(**{key: value for key, value in _build_zeek_fields(attempt).items() if value != "-"})


def format_suricata(attempt):
    time = attempt.format_time("%Y-%m-%dT%H:%M:%S.%f+0000")
    volume = {"pkts_toserver": attempt.if_answered(9, 1), "pkts_toclient": attempt.if_answered(8, 0)}
    volume |= {"bytes_toserver": attempt.if_answered(900, 58), "bytes_toclient": attempt.if_answered(5120, 0)}
    flags = {"tcp_flags_ts": attempt.if_answered("1b", "02"), "tcp_flags_tc": attempt.if_answered("1b", "00")}
    tcp = {
        "tcp_flags": attempt.if_answered("1b", "02"),
        **flags,
        "syn": True,
        "state": attempt.if_answered("closed", "syn_sent"),
    }
    return _encode_json(
        timestamp=time,
        flow_id=1234567890123456,
        in_iface="eth0",
        event_type="flow",
        src_ip=attempt.src,
        src_port=attempt.src_port,
        dest_ip=attempt.dst,
        dest_port=attempt.dst_port,
        proto=attempt.protocol.upper(),
        flow=volume | {"start": time, "end": time, "age": 0, "reason": "timeout", "alerted": False},
        **attempt.if_tcp({"tcp": tcp}, {}),
    )


def format_aws(attempt):
    prefix = "2 123456789010 eni-0123456789abcdef0"
    times = f"{attempt.unix_time:.0f} {attempt.unix_time:.0f}"
    forward_flow = f"{prefix} {attempt.src} {attempt.dst} {attempt.src_port} {attempt.dst_port}"
    reverse_flow = f"{prefix} {attempt.dst} {attempt.src} {attempt.dst_port} {attempt.src_port}"
    forward_flow += f" {attempt.protocol_number}"
    reverse_flow += f" {attempt.protocol_number}"
    if attempt.answered:
        return f"{forward_flow} 9 900 {times} ACCEPT OK\n{reverse_flow} 8 5120 {times} ACCEPT OK"
    return f"{forward_flow} 1 44 {times} REJECT OK"


def format_argus(attempt):
    state = attempt.if_tcp(attempt.if_answered("FSPA_FSPA", "S_"), attempt.if_answered("CON", "INT"))
    return (
        f"{attempt.format_time('%Y/%m/%d %H:%M:%S.%f')},{attempt.if_answered(0.251234, 0):.6f},"
        f"{attempt.protocol},{attempt.src},{attempt.src_port},   ->,{attempt.dst},{attempt.dst_port},"
        f"{state},{attempt.if_answered('0,0,17,6020,900', '0,,1,58,58')}"
    )


def format_csv(attempt):
    return (
        f"{attempt.format_time(ISO_TIME)},{attempt.src},{attempt.src_port},{attempt.dst},{attempt.dst_port},"
        f"{attempt.protocol.upper()},{attempt.if_answered('allow', 'deny')}"
    )


def format_docker(attempt):
    time = attempt.format_time("%Y-%m-%dT%H:%M:%S.%f000Z")
    return _encode_json(log=_format_kernel_message(attempt) + "\n", stream="stdout", time=time)


def _format_cef_endpoints(attempt):
    return f"src={attempt.src} spt={attempt.src_port} dst={attempt.dst} dpt={attempt.dst_port}"


def format_fortigate_cef(attempt):
    action = attempt.if_answered("close", "deny")
    return (
        f"CEF:0|Fortinet|Fortigate|v7.4.9|00013|traffic:forward {action}|3|deviceExternalId=FGT60F0000000000 "
        f"FTNTFGTeventtime={attempt.unix_time * 1e6:.0f}000 FTNTFGTtz=+0000 cat=traffic:forward "
        f"{_format_cef_endpoints(attempt)} proto={attempt.protocol_number} act={action} app=HTTPS "
        f"FTNTFGTduration=0 out={attempt.if_answered(900, 0)} in={attempt.if_answered(5120, 0)} "
        f"FTNTFGTsentpkt={attempt.if_answered(9, 0)} FTNTFGTrcvdpkt={attempt.if_answered(8, 0)}"
    )


def format_paloalto_cef(attempt):
    time = attempt.format_time("%b %d %Y %H:%M:%S")
    return (
        f"CEF:0|Palo Alto Networks|LF|2.0|TRAFFIC|end|3|dtz=UTC rt={time} start={time} "
        f"{_format_cef_endpoints(attempt)} cs1=Web and mail cs1Label=Rule proto={attempt.protocol} act=allow "
        f"PanOSBytesSent={attempt.if_answered(900, 60)} PanOSBytesReceived={attempt.if_answered(5120, 0)} "
        f"PanOSPacketsSent={attempt.if_answered(9, 1)} PanOSPacketsReceived={attempt.if_answered(8, 0)} "
        f"reason={attempt.if_answered(attempt.if_tcp('tcp-fin', 'aged-out'), 'aged-out')}"
    )


def format_checkpoint_cef(attempt):
    return (
        "CEF:0|Check Point|VPN-1 & FireWall-1|Check Point|Log|https|Unknown|"
        f"act={attempt.if_answered('Accept', 'Drop')} deviceDirection=0 rt={attempt.unix_time * 1e3:.0f} "
        f"cs2Label=Rule Name cs2=Web ifname=eth1 {_format_cef_endpoints(attempt)} "
        f"product=VPN-1 & FireWall-1 proto={attempt.protocol_number}"
    )


def format_sophos(attempt):
    volume = ' packets_sent=9 packets_received=8 bytes_sent=900 bytes_received=5120 con_event="Stop"'
    return (
        f'device_name="SFW" timestamp="{attempt.format_time("%Y-%m-%dT%H:%M:%S+0000")}" '
        'device_model="XGS136" log_id="010101600001" log_type="Firewall" log_component="Firewall Rule" '
        f'log_subtype="{attempt.if_answered("Allowed", "Denied")}" fw_rule_name="Drop or allow" '
        f'in_interface="Port2" src_ip="{attempt.src}" dst_ip="{attempt.dst}" '
        f'protocol="{attempt.protocol.upper()}" src_port={attempt.src_port} dst_port={attempt.dst_port}'
        + attempt.if_answered(volume, "")
    )


def format_sonicwall(attempt):
    endpoints = f"src={attempt.src}:{attempt.src_port}:X1 dst={attempt.dst}:{attempt.dst_port}:X0"
    if attempt.is_ipv6:
        endpoints = (
            f"srcV6={attempt.src} src=:{attempt.src_port}:X1 dstV6={attempt.dst} dst=:{attempt.dst_port}:X0"
        )
    event = attempt.if_answered('c=1024 m=537 msg="Connection Closed"', 'c=64 m=36 msg="Connection dropped"')
    result = attempt.if_answered('sent=900 rcvd=5120 spkt=9 rpkt=8 fw_action="NA"', 'fw_action="drop"')
    return (
        f'id=firewall sn=0017C5000000 time="{attempt.format_time("%Y-%m-%d %H:%M:%S UTC")}" fw=198.51.100.1 '
        f"pri=6 {event} n=4711 {endpoints} proto={attempt.protocol}/{attempt.dst_port} {result}"
    )


def format_sonicwall_cef(attempt):
    event = attempt.if_answered("537|Connection Closed", "36|Packets Dropped")
    result = attempt.if_answered('out=900 in=5120 fw_action="NA"', 'fw_action="drop"')
    return (
        f"{attempt.format_time(BSD_TIME)} gate CEF:0|SonicWall|NSa 4700|7.0.1|{event}|5|cat=64 gcat=6 "
        f"{_format_cef_endpoints(attempt)} proto={attempt.protocol}/{attempt.dst_port} cnt=4711 {result}"
    )


def format_srx(attempt):
    closed = (
        'packets-from-client="9" bytes-from-client="900" packets-from-server="8" bytes-from-server="5120" '
        'elapsed-time="0" reason="idle Timeout"'
    )
    return (
        f"<14>1 {attempt.format_time(ISO_TIME)} gate RT_FLOW - "
        f"RT_FLOW_SESSION_{attempt.if_answered('CLOSE', 'DENY')} [junos@2636.1.1.1.2.142 "
        f'source-address="{attempt.src}" source-port="{attempt.src_port}" '
        f'destination-address="{attempt.dst}" destination-port="{attempt.dst_port}" service-name="None" '
        f'nat-source-address="198.51.100.1" protocol-id="{attempt.protocol_number}" policy-name="web" '
        + attempt.if_answered(closed, 'icmp-type="0" reason="Denied by policy"')
        + "]"
    )


def format_srx_plain(attempt):
    header = f"{attempt.format_time(BSD_TIME)} gate RT_FLOW: RT_FLOW_SESSION_"
    endpoints = f"{attempt.src}/{attempt.src_port}->{attempt.dst}/{attempt.dst_port} 0x0"
    if attempt.answered:
        return (
            f"{header}CLOSE: session closed idle Timeout: {endpoints} junos-https {endpoints} source rule r1 "
            f"N/A N/A {attempt.protocol_number} 100 trust untrust 4711 9(900) 8(5120) 0 UNKNOWN UNKNOWN"
        )
    return (
        f"{header}DENY: session denied {endpoints} None {attempt.protocol_number}(0) default-deny untrust "
        "trust UNKNOWN UNKNOWN N/A(N/A) ge-0/0/0.0 UNKNOWN policy deny"
    )


def format_ios(attempt):
    message_id = "IPV6_ACL-6-ACCESSLOGP" if attempt.is_ipv6 else "SEC-6-IPACCESSLOGP"
    return (
        f"4711: *{attempt.format_time(BSD_TIME)}.000: %{message_id}: list EDGE "
        f"{attempt.if_answered('permitted', 'denied')} {attempt.protocol} {attempt.src}({attempt.src_port}) "
        f"(GigabitEthernet0/1 0200.0000.0001) -> {attempt.dst}({attempt.dst_port}), 1 packet"
    )


def format_meraki(attempt):
    return (
        f"<134>1 {attempt.unix_time:.9f} gate firewall src={attempt.src} dst={attempt.dst} "
        f"mac=02:00:00:00:00:01 protocol={attempt.protocol} sport={attempt.src_port} "
        f"dport={attempt.dst_port} pattern: {attempt.if_answered('allow', '1')} all"
    )


def format_watchguard(attempt):
    return (
        f"{attempt.format_time(BSD_TIME)} gate LEEF:1.0|WatchGuard|XTM|12.10.3|30000148|"
        "policy=Deny or allow-00\t"
        f"disp={attempt.if_answered('Allow', 'Deny')}\tin_if=WAN1\tout_if=LAN\tsrc={attempt.src}\t"
        f"srcPort={attempt.src_port}\tdst={attempt.dst}\tdstPort={attempt.dst_port}\tproto={attempt.protocol}"
        + attempt.if_tcp("\ttcp_flag=S", "")
    )


def format_azure_nsg(attempt):
    return (
        f'"{attempt.unix_time:.0f},{attempt.src},{attempt.dst},{attempt.src_port},{attempt.dst_port},'
        f'{attempt.if_tcp("T", "U")},I,{attempt.if_answered("A,E,9,900,8,5120", "D,B,,,,")}",'
    )


def format_azure_vnet(attempt):
    return (
        f'"{attempt.unix_time * 1e3:.0f},{attempt.src},{attempt.dst},{attempt.src_port},{attempt.dst_port},'
        f'{attempt.protocol_number},I,{attempt.if_answered("E,NX,9,900,8,5120", "D,NX,0,0,0,0")}",'
    )


def _format_gcp_entry(attempt, **payload):
    connection = {"dest_ip": attempt.dst, "dest_port": attempt.dst_port, "protocol": attempt.protocol_number}
    connection |= {"src_ip": attempt.src, "src_port": attempt.src_port}
    return _encode_json(
        insertId="1f2e3d4c5b6a",
        jsonPayload={"connection": connection, **payload},
        receiveTimestamp=attempt._replace(seconds=attempt.seconds + 7).format_time(ISO_TIME),
        timestamp=attempt.format_time(ISO_TIME),
    )


def format_gcp_firewall(attempt):
    rule = {"direction": "INGRESS", "ip_port_info": [{"ip_protocol": "ALL"}], "priority": 1000}
    return _format_gcp_entry(attempt, disposition=attempt.if_answered("ALLOWED", "DENIED"), rule_details=rule)


def _list_uniflows(attempt):
    """Return (attempt in the uniflow's direction, packet count, byte count) for each direction."""
    return attempt.if_answered([(attempt, 9, 900), (attempt.swap_endpoints(), 8, 5120)], [(attempt, 1, 64)])


def format_gcp_vpc(attempt):
    time = attempt.format_time(ISO_TIME)
    return "\n".join(
        _format_gcp_entry(
            uniflow,
            bytes_sent=str(byte_count),
            end_time=time,
            packets_sent=str(packet_count),
            reporter="DEST",
            start_time=time,
        )
        for uniflow, packet_count, byte_count in _list_uniflows(attempt)
    )


def format_nfdump(attempt):
    separator = "." if attempt.is_ipv6 else ":"
    return "\n".join(
        f"{attempt.format_time('%Y-%m-%d %H:%M:%S.000')}     00:00:00.000 {attempt.protocol.upper():5} "
        f"{uniflow.src:>16}{separator}{uniflow.src_port:<5} -> {uniflow.dst:>16}{separator}"
        f"{uniflow.dst_port:<5} {packet_count:8} {byte_count:8}     1"
        for uniflow, packet_count, byte_count in _list_uniflows(attempt)
    )


def format_wireshark(attempt):
    handshake = [
        (attempt, "[SYN] Seq=0"),
        (attempt.swap_endpoints(), "[SYN, ACK] Seq=0"),
        (attempt, "[ACK] Seq=1"),
    ]
    packets = attempt.if_tcp(handshake, [(attempt, "Len=12"), (attempt.swap_endpoints(), "Len=12")])
    return "\n".join(
        f'"1","{attempt.format_time("%Y-%m-%d %H:%M:%S.%f")}","{packet.src}","{packet.dst}",'
        f'"{attempt.protocol.upper()}","74","{packet.src_port}  >  {packet.dst_port} {summary}"'
        for packet, summary in attempt.if_answered(packets, packets[:1])
    )


FORMATTERS = {
    "netfilter": format_netfilter,
    "journal": format_journal,
    "filterlog": format_filterlog,
    "asa": format_asa,
    "ftd": format_ftd,
    "paloalto": format_paloalto,
    "fortigate": format_fortigate,
    "checkpoint": format_checkpoint,
    "mikrotik": format_mikrotik,
    "windows": format_windows,
    "cef": format_cef,
    "zeek": format_zeek,
    "zeek_json": format_zeek_json,
    "suricata": format_suricata,
    "aws": format_aws,
    "argus": format_argus,
    "csv": format_csv,
    "docker": format_docker,
    "fortigate_cef": format_fortigate_cef,
    "paloalto_cef": format_paloalto_cef,
    "checkpoint_cef": format_checkpoint_cef,
    "sophos": format_sophos,
    "sonicwall": format_sonicwall,
    "sonicwall_cef": format_sonicwall_cef,
    "srx": format_srx,
    "srx_plain": format_srx_plain,
    "ios": format_ios,
    "meraki": format_meraki,
    "watchguard": format_watchguard,
    "azure_nsg": format_azure_nsg,
    "azure_vnet": format_azure_vnet,
    "gcp_firewall": format_gcp_firewall,
    "gcp_vpc": format_gcp_vpc,
    "nfdump": format_nfdump,
    "wireshark": format_wireshark,
}
HEADERS = {
    "windows": "#Version: 1.5\n#Time Format: Local\n#Fields: date time action protocol src-ip dst-ip "
    "src-port dst-port size tcpflags tcpsyn tcpack tcpwin icmptype icmpcode info path pid\n\n",
    "zeek": "#separator \\x09\n#fields\t"
    + "\t".join(_build_zeek_fields(Attempt(0, "", 0, "", 0, True)))
    + "\n",
    "argus": "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,sTos,dTos,TotPkts,TotBytes,"
    "SrcBytes\n",
    "csv": "Time,Source IP,Source Port,Destination IP,Destination Port,Protocol,Action\n",
    "nfdump": "Date first seen             Duration     Proto      Src IP Addr:Port          "
    "Dst IP Addr:Port   Packets    Bytes Flows\n",
    "wireshark": '"No.","Time","Source","Destination","Protocol","Length","Info"\n',
}


def format_log(format_name, attempts):
    """Format `attempts` as a log file, with the header of `format_name` if it has one."""
    format_attempt = FORMATTERS[format_name]
    return HEADERS.get(format_name, "") + "".join(format_attempt(attempt) + "\n" for attempt in attempts)


def generate_attempts(port_count=30):
    """Yield a scan of `port_count` ports, interleaved with a client's visits to as many web servers."""
    for index in range(port_count):
        web_server = f"198.{18 + index % 2}.{7 * index % 256}.80"
        yield Attempt(2 * index, SCANNER, 40000 + index, "192.0.2.10", 1 + 37 * index, answered=False)
        yield Attempt(2 * index + 1, BROWSER, 50000 + index, web_server, 443, answered=True)
