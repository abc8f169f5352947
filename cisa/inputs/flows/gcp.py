"""Google Cloud firewall rule logs and VPC flow logs, as one JSON log entry per line."""

from cisa.inputs.logs.fields import CONNECTION, SAMPLED_FLOW, UNIDIRECTIONAL
from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat, map_fields

_KEYS = map_fields(
    src_ip="src_ip",
    dst_ip="dest_ip",
    src_port="src_port",
    dst_port="dest_port",
    proto="protocol",
    action="disposition",
)
_FIREWALL_KEYS = _KEYS | map_fields(time="timestamp")
_FLOW_KEYS = _KEYS | map_fields(
    start="start_time", time="end_time", src_packets="packets_sent", src_bytes="bytes_sent"
)

LINE_FORMATS = [
    LineFormat(
        ['"disposition"'], keys=_FIREWALL_KEYS, separator=":", keywords=ACTION_KEYWORDS, line_flags=CONNECTION
    ),
    LineFormat(
        ['"reporter"', '"packets_sent"'],
        keys=_FLOW_KEYS,
        separator=":",
        keywords=ACTION_KEYWORDS,
        line_flags=UNIDIRECTIONAL | SAMPLED_FLOW,
    ),
]
