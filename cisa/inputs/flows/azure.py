"""Azure NSG and virtual network flow logs. Each flow tuple is a string in one JSON document."""

from cisa.inputs.logs.fields import CONNECTION, DENY, EMBEDDED, ENDED, PERMIT
from cisa.inputs.logs.format import LineFormat, map_keywords

# An NSG tuple has the decision (A, D) and then the state (B, C, E). A virtual network tuple has the state
# (B, C, E, D) and then the encryption. Version 1 of the NSG format ends after the decision.
_FLOW_TEMPLATE = "{time},{src_ip},{dst_ip},{src_port},{dst_port},{proto},{},{action},"
_COUNTER_TEMPLATE = "{state},{src_packets},{src_bytes},{dst_packets},{dst_bytes},"
_KEYWORDS = map_keywords(PERMIT, "a b c") | {"e": PERMIT | ENDED, "d": DENY}

LINE_FORMATS = [
    LineFormat(
        [f",{direction},{code}" for direction in "IO" for code in "ABCDE"],
        [_FLOW_TEMPLATE + _COUNTER_TEMPLATE, _FLOW_TEMPLATE],
        keywords=_KEYWORDS,
        line_flags=CONNECTION | EMBEDDED,
    )
]
