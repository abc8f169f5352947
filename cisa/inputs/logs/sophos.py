"""Sophos Firewall (SFOS), in its legacy and standard formats, and the packet filter of Sophos UTM."""

from cisa.inputs.logs.fields import (
    CONNECTION,
    ENDED,
    HAS_TCP_FLAGS,
    IP_BYTE_COUNTERS,
)
from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat, map_fields
from cisa.records import ACK

_SFOS_KEYS = map_fields(
    kind="log_type",  # The other types are web, mail, threat and authentication events.
    action="log_subtype",
    reason="log_component connevent con_event",
    time="timestamp",
    date="date",
    clock="time",
    zone="timezone",
    src_ip="src_ip",
    dst_ip="dst_ip",
    src_port="src_port",
    dst_port="dst_port",
    dst_mac="dst_mac",
    proto="protocol",
    icmp_type="icmp_type",
    icmp_code="icmp_code",
    duration="duration",
    src_packets="sent_pkts packets_sent",
    dst_packets="recv_pkts packets_received",
    src_bytes="sent_bytes bytes_sent",
    dst_bytes="recv_bytes bytes_received",
)
# Invalid traffic consists of segments that match no connection, which mostly arrive after it has closed.
_SFOS_KEYWORDS = ACTION_KEYWORDS | {"firewall": 0, "stop": ENDED, "invalid traffic": HAS_TCP_FLAGS | ACK}
_UTM_KEYS = map_fields(
    action="action",
    src_ip="srcip",
    dst_ip="dstip",
    src_port="srcport",
    dst_port="dstport",
    dst_mac="dstmac",
    proto="proto",
    length="length",
    ttl="ttl",
    flags="tcpflags",
    icmp_type="type",
    icmp_code="code",
)

LINE_FORMATS = [
    LineFormat(
        ['device="SFW"', 'device_name="SFW"', 'device_model="', 'log_type="Firewall"'],
        keys=_SFOS_KEYS,
        keywords=_SFOS_KEYWORDS,
        line_flags=CONNECTION | IP_BYTE_COUNTERS,
    ),
    LineFormat(['sub="packetfilter"'], keys=_UTM_KEYS, keywords=ACTION_KEYWORDS),
]
