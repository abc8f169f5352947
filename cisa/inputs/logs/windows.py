"""Windows Firewall's pfirewall.log, with its header or, when forwarded over syslog, without it."""

from cisa.inputs.logs.fields import CONNECTION, DENY, ENDED, PERMIT
from cisa.inputs.logs.format import LineFormat, TableFormat, map_keywords

_KEYWORDS = map_keywords(CONNECTION | PERMIT, "allow open open-inbound") | {
    "close": CONNECTION | PERMIT | ENDED,
    "drop": DENY,
}
_COLUMNS = {
    "date": "date",
    "time": "clock",
    "action": "kind",
    "protocol": "proto",
    "src-ip": "src_ip",
    "dst-ip": "dst_ip",
    "src-port": "src_port",
    "dst-port": "dst_port",
    "size": "length",
    "tcpflags": "flags",
    "icmptype": "icmp_type",
    "icmpcode": "icmp_code",
}
_ROW_TEMPLATE = (
    "{proto} {src_ip} {dst_ip} {src_port} {dst_port} {length} {flags} {} {} {} {icmp_type} {icmp_code} "
)

TABLE_FORMATS = [TableFormat(_COLUMNS, prefix="#Fields:", keywords=_KEYWORDS)]
LINE_FORMATS = [
    LineFormat(
        [f" {action} {proto} " for proto in ("TCP", "UDP", "ICMP")],
        [f" {action} " + _ROW_TEMPLATE],
        line_flags=_KEYWORDS[action.lower()],
    )
    for action in ("DROP", "ALLOW")
]
