"""SonicWall's syslog format. `cef` declares its CEF format."""

from cisa.inputs.logs.fields import (
    CONNECTION,
    DENY,
    ENDED,
    IGNORE_LINE,
    INSPECTED,
    IP_BYTE_COUNTERS,
    MIXED_EVENTS,
    PERMIT,
    REQUIRES_KEYWORD,
)
from cisa.inputs.logs.format import LineFormat, map_fields, map_keywords

# The numbers are message IDs. Older firmware has no `fw_action`.
KEYWORDS = (
    map_keywords(PERMIT, "forward mgmt allow 98")
    | map_keywords(PERMIT | ENDED, "537")
    | map_keywords(DENY, "drop 36 37 38 41 173 174 175")
    | map_keywords(
        INSPECTED, "14 97 608 609 794 795 809 1154 1155"
    )  # web filter, IPS, antivirus, applications
    | map_keywords(IGNORE_LINE, "29 30 31 32 33")  # logins
)
LINE_FLAGS = CONNECTION | MIXED_EVENTS | REQUIRES_KEYWORD | IP_BYTE_COUNTERS
COMMON_KEYS = map_fields(
    action="fw_action",
    src_ip="srcV6",
    dst_ip="dstV6",
    icmp_type="type icmpType",
    icmp_code="icmpCode",
    content="arg ipscat spycat",
)
_KEYS = COMMON_KEYS | map_fields(
    state="m",
    time="time",
    src_endpoint="src",
    dst_endpoint="dst",
    dst_mac="dstMac",
    proto="proto",
    duration_ms="cdur",
    src_bytes="sent",
    dst_bytes="rcvd",
    src_packets="spkt",
    dst_packets="rpkt",
)

# The value of `id` can be configured, so the serial number that follows it is the marker.
LINE_FORMATS = [
    LineFormat([" sn="], ["id={} {...}sn={pairs}"], _KEYS, keywords=KEYWORDS, line_flags=LINE_FLAGS)
]
