"""Suricata's EVE flow events. Other event types duplicate them, and may list the responder as the source."""

from cisa.inputs.logs.fields import CONNECTION, ENDED, UNESTABLISHED
from cisa.inputs.logs.format import LineFormat, map_fields

_KEYS = map_fields(
    kind="event_type",
    src_ip="src_ip",
    dst_ip="dest_ip",
    src_port="src_port",
    dst_port="dest_port",
    proto="proto",
    icmp_type="icmp_type",
    icmp_code="icmp_code",
    reason="state",
    start="start",
    time="end",
    src_packets="pkts_toserver",
    dst_packets="pkts_toclient",
    src_bytes="bytes_toserver",
    dst_bytes="bytes_toclient",
    hex_flags="tcp_flags_ts",
    hex_reply_flags="tcp_flags_tc",
)

_KEYWORDS = {"flow": CONNECTION | ENDED, "new": UNESTABLISHED}

LINE_FORMATS = [LineFormat(['"event_type"'], keys=_KEYS, separator=":", keywords=_KEYWORDS)]
