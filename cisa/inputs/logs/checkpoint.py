"""Check Point: Log Exporter's syslog, JSON and Splunk formats, and SmartView Tracker's export."""

from cisa.inputs.logs.fields import CONNECTION, INSPECTED, MIXED_EVENTS, PERMIT
from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat, map_fields, map_keywords

KEYWORDS = (
    ACTION_KEYWORDS
    | map_keywords(PERMIT, "encrypt decrypt redirect detect bypass")
    | map_keywords(
        INSPECTED,  # the values of `product` other than the firewall
        "url+filtering application+control smartdefense ips anti-virus anti+virus new+anti+virus anti-bot "
        "anti+malware anti-spam threat+emulation threat+extraction https+inspection content+awareness dlp "
        "identity+awareness mobile+access connectra",
    )
)

_KEYS = map_fields(
    action="action",
    reason="product",
    time="time",
    src_ip="src",
    dst_ip="dst",
    src_port="s_port",
    dst_port="service",
    proto="proto",
    icmp_type="icmp_type icmp",
    icmp_code="icmp_code",
    flags="tcp_flags",  # logged for a packet that was dropped as out of state
)
_SMARTVIEW_TEMPLATE = "{} {date} {clock} {} {} {} {action} {dst_port} {src_port} {src_ip} {dst_ip} {proto} "
_LINE_FLAGS = CONNECTION | MIXED_EVENTS

LINE_FORMATS = [
    LineFormat(
        ['action:"', 'loguid:"', '"loguid"'],
        keys=_KEYS,
        separator=":",
        keywords=KEYWORDS,
        line_flags=_LINE_FLAGS,
    ),
    LineFormat(["|action="], keys=_KEYS, keywords=KEYWORDS, line_flags=_LINE_FLAGS),
    LineFormat(
        ['" "Log" "'],
        [_SMARTVIEW_TEMPLATE + "{...}ICMP Type: {icmp_type};", _SMARTVIEW_TEMPLATE],
        keywords=KEYWORDS,
        line_flags=_LINE_FLAGS,
    ),
]
