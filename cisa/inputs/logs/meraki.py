"""Cisco Meraki flow logs of MX appliances and MR access points."""

from cisa.inputs.logs.fields import CONNECTION, DENY, ENDED, INSPECTED, PERMIT
from cisa.inputs.logs.format import LineFormat, map_fields, map_keywords

_KEYS = map_fields(
    src_ip="src", dst_ip="dst", src_port="sport", dst_port="dport", proto="protocol", icmp_type="type"
)
# The pattern of an inbound rule starts with 0 to allow or 1 to deny.
_KEYWORDS = map_keywords(PERMIT, "0 allow group+policy+allow") | map_keywords(
    DENY, "1 deny group+policy+deny"
)
_LINE_FLAGS_BY_MARKER = {
    " flows allow src=": PERMIT,
    " flows deny src=": DENY,
    " ip_flow_start src=": PERMIT,
    " ip_flow_end src=": PERMIT | ENDED,
    " l7_firewall src=": INSPECTED,
}

LINE_FORMATS = [
    LineFormat(
        [" flows src=", "firewall src="],
        ["{marker}{...} pattern: {action}{marker}{pairs}"],
        _KEYS,
        keywords=_KEYWORDS,
        line_flags=CONNECTION,
    ),
    *(
        LineFormat([marker], ["{marker}{pairs}"], _KEYS, line_flags=CONNECTION | line_flags)
        for marker, line_flags in _LINE_FLAGS_BY_MARKER.items()
    ),
]
