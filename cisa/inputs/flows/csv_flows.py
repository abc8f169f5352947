"""Generic tables with a header, matched by common column names regardless of case and punctuation."""

from cisa.inputs.flows.zeek import STATE_KEYWORDS
from cisa.inputs.logs import fortigate, paloalto
from cisa.inputs.logs.fields import ANSWERED, ICMP_IN_PORTS, SERIAL_DATES, UNANSWERED
from cisa.inputs.logs.format import TableFormat, map_fields, map_keywords


def _combine_names(prefixes: str, suffixes: str) -> str:
    """Concatenate each space-separated prefix with each comma-separated suffix, which may be empty."""
    return " ".join(prefix + suffix for suffix in suffixes.split(",") for prefix in prefixes.split())


_SRC_PREFIXES = "src source client orig"
_DST_PREFIXES = "dst dest destination server resp target"
_ADDRESS_SUFFIXES = "ip,addr,address,ipaddress,ipv4address,ipv6address,host,"
_IPFIX_TIME_UNITS = "seconds,milliseconds,microseconds,nanoseconds"

COLUMNS = map_fields(
    src_ip=_combine_names(_SRC_PREFIXES, _ADDRESS_SUFFIXES) + " sa sip saddr ip.src ipv4_src_addr id.orig_h",
    dst_ip=_combine_names(_DST_PREFIXES, _ADDRESS_SUFFIXES) + " da dip daddr ip.dst ipv4_dst_addr id.resp_h",
    src_port=_combine_names(_SRC_PREFIXES, "port,transportport")
    + " sport sp spt l4_src_port id.orig_p tcp.srcport",
    dst_port=_combine_names(_DST_PREFIXES, "port,transportport")
    + " dport dsport dp dpt l4_dst_port id.resp_p tcp.dstport port",
    proto="proto ip_protocol ip.proto network.transport protocol transport pr protocol_identifier",
    start="start start_time stime flow_start first_seen ts timestamp time datetime generate_time event_time "
    "frame.time_epoch time_generated time_generated_utc time_utc timestamp_utc "
    + _combine_names("flow_start", _IPFIX_TIME_UNITS),
    time="end end_time etime flow_end last_seen te " + _combine_names("flow_end", _IPFIX_TIME_UNITS),
    date="date",
    duration="duration dur td",
    action="action verdict disposition act device_action fw_action",
    state="state conn_state outcome status",
    flags="tcp_flags flags flg tcp_control_bits",
    ttl="ttl",
    icmp_type="icmp_type",
    icmp_code="icmp_code",
    src_packets="src_packets src_pkts spkts orig_pkts packets_sent total_fwd_packets tot_fwd_pkts "
    "ipkt packets packet_delta_count",
    dst_packets="dst_packets dst_pkts dpkts resp_pkts packets_received total_backward_packets tot_bwd_pkts "
    "opkt",
    src_bytes="src_bytes sbytes orig_bytes bytes_sent ibyt bytes octet_delta_count sent_bytes",
    dst_bytes="dst_bytes dbytes resp_bytes bytes_received obyt received_bytes",
    reason="session_end_reason",
)
KEYWORDS = (
    paloalto.KEYWORDS
    | fortigate.SESSION_END_KEYWORDS
    | STATE_KEYWORDS
    | map_keywords(ANSWERED, "established answered")
    | map_keywords(UNANSWERED, "unanswered failed")
    | map_keywords(0, "alert log monitor start unknown")
)

TABLE_FORMATS = [TableFormat(COLUMNS, keywords=KEYWORDS, line_flags=ICMP_IN_PORTS | SERIAL_DATES)]
