"""Juniper SRX session logs, structured or as plain syslog."""

from cisa.inputs.logs.fields import ANSWERED, CONNECTION, DENY, ENDED, INSPECTED, PERMIT, RESET
from cisa.inputs.logs.format import LineFormat, map_fields

_KEYS = map_fields(
    src_ip="source-address",
    dst_ip="destination-address",
    src_port="source-port",
    dst_port="destination-port",
    proto="protocol-id",
    icmp_type="icmp-type service-name",
    reason="reason",
    duration="elapsed-time",
    src_packets="packets-from-client",
    dst_packets="packets-from-server",
    src_bytes="bytes-from-client",
    dst_bytes="bytes-from-server",
)
_KEYWORDS = {"tcp fin": ANSWERED, "tcp server rst": RESET, "appfw": INSPECTED}

# The number of service and NAT rule names before the protocol depends on the Junos release.
_ENDPOINTS = "{src_ip}/{src_port}->{dst_ip}/{dst_port} "
_SESSION = _ENDPOINTS + "{...}->{names}{proto} "
_COUNTERS = "{} {} {} {} {src_packets}({src_bytes}) {dst_packets}({dst_bytes}) {duration} "
_EVENTS = {  # event -> (line flags, template of the plain form)
    "DENY": (DENY, "session denied " + _ENDPOINTS + "{names}{proto}({icmp_type})"),
    "CREATE": (PERMIT, "session created " + _SESSION),
    "CLOSE": (PERMIT | ENDED, "session closed {reason}: " + _SESSION + _COUNTERS),
}


def _build_event_formats(tag: str, line_flags: int, template: str) -> list[LineFormat]:
    """Build the structured and the plain format of the event `tag`. Logical systems add `_LS` to it."""
    line_flags |= CONNECTION
    return [
        LineFormat([f"{tag} [", f"{tag}_LS ["], ["{marker}{pairs}"], _KEYS, "=", _KEYWORDS, line_flags),
        LineFormat([tag], ["{marker}{...}" + template], keywords=_KEYWORDS, line_flags=line_flags),
    ]


LINE_FORMATS = [
    line_format
    for event, (line_flags, template) in _EVENTS.items()
    for line_format in _build_event_formats(f"RT_FLOW_SESSION_{event}", line_flags, template)
]
