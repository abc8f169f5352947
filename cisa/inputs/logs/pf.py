"""The filterlog of pfSense and OPNsense."""

from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat

_RULE_COLUMNS = "{marker},{action},{},"
_IP_LAYOUTS = (
    "4,{},{},{ttl},{},{},{},{proto},{},{length},{src_ip},{dst_ip}",
    "6,{},{},{ttl},{},{proto},{length},{src_ip},{dst_ip}",
)
_TRANSPORT_LAYOUTS = (
    ",{src_port},{dst_port},{},{flags},",
    ",{src_port},{dst_port},",
    ",{icmp_type},{icmp_id},",
    ",",
)

LINE_FORMATS = [
    LineFormat(
        markers=[
            f",{action},{direction}," for action in ("block", "pass", "reject") for direction in ("in", "out")
        ],
        templates=[
            _RULE_COLUMNS + network + transport for network in _IP_LAYOUTS for transport in _TRANSPORT_LAYOUTS
        ],
        keywords=ACTION_KEYWORDS,
    )
]
