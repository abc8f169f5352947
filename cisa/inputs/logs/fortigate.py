"""FortiGate traffic logs, separated by spaces or commas."""

from cisa.inputs.logs.fields import CONNECTION, DENY, ENDED, INSPECTED, PERMIT, RESET
from cisa.inputs.logs.format import LineFormat, map_fields, map_keywords

# Unless it is a denial, `action` is the reason that a permitted session ended.
SESSION_END_KEYWORDS = map_keywords(PERMIT | CONNECTION | ENDED, "close timeout reset client-rst") | {
    "server-rst": PERMIT | CONNECTION | ENDED | RESET
}
# Inspection (`utm`) applies only to permitted sessions, so a block by it is not a failed connection.
KEYWORDS = (
    SESSION_END_KEYWORDS
    | map_keywords(PERMIT, "start dns ip-conn")
    | {"traffic": 0, "utm": INSPECTED, "accept": PERMIT | ENDED, "deny": DENY}
)

_KEYS = map_fields(
    kind="type",
    time="eventtime",
    date="date",
    clock="time",
    zone="tz",
    src_ip="srcip src",
    dst_ip="dstip dst",
    src_port="srcport src_port",
    dst_port="dstport dst_port",
    icmp_type="icmptype service",
    icmp_code="icmpcode",
    icmp_id="identifier",
    proto="proto",
    action="action",
    duration="duration",
    src_bytes="sentbyte",
    dst_bytes="rcvdbyte",
    src_packets="sentpkt",
    dst_packets="rcvdpkt",
)

LINE_FORMATS = [
    LineFormat(["devname=", "logid=", "log_id="], keys=_KEYS, keywords=KEYWORDS, line_flags=CONNECTION)
]
