"""WatchGuard Firebox traffic logs in IBM's Log Event Extended Format (LEEF)."""

from cisa.inputs.logs.fields import CONNECTION, ENDED, IP_BYTE_COUNTERS, MIXED_EVENTS, REQUIRES_KEYWORD
from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat, map_fields

_KEYS = map_fields(
    action="disp",
    src_ip="src",
    dst_ip="dst",
    src_port="srcPort",
    dst_port="dstPort",
    proto="proto",
    flags="tcp_flag",
    icmp_type="icmpType",
    duration="duration",
    src_bytes="sent_bytes",
    dst_bytes="rcvd_bytes",
    content="proxy_act signature_id app_name",
)
_KEYWORDS = ACTION_KEYWORDS | {"30000151": ENDED}  # the event ID of a closed connection

LINE_FORMATS = [
    LineFormat(
        ["|WatchGuard|"],
        ["{marker}|{}|{}|{}|{reason}|{pairs}"],
        _KEYS,
        keywords=_KEYWORDS,
        line_flags=CONNECTION | MIXED_EVENTS | REQUIRES_KEYWORD | IP_BYTE_COUNTERS,
    )
]
