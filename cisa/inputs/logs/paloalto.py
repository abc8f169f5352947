"""Palo Alto Networks traffic logs: the firewall's CSV, and the logging service's JSON."""

from cisa.inputs.logs.fields import ANSWERED, CONNECTION, DENY, ENDED, INSPECTED, REJECT, RESET
from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat, map_fields, map_keywords

KEYWORDS = (
    ACTION_KEYWORDS
    | {"traffic": 0, "end": ENDED, "tcp-fin": ANSWERED | ENDED, "tcp-rst-from-server": RESET | ENDED}
    | map_keywords(ENDED, "aged-out tcp-rst-from-client")
    | map_keywords(REJECT, "drop-icmp drop+icmp reset-both reset-client")
    | map_keywords(DENY, "reset-server")
    | map_keywords(
        INSPECTED, "threat auth-policy-redirect decrypt-cert-validation decrypt-unsupport-param decrypt-error"
    )
)

_CSV_TEMPLATE = (
    ",TRAFFIC,{state},{},{time},{src_ip},{dst_ip},"
    + "{}," * 5
    + "{icmp_type},"  # the application, such as ping
    + "{}," * 9
    + "{src_port},{dst_port},{},{},{},{proto},{action},{},{src_bytes},{dst_bytes},{},{start},{duration},"
    + "{}," * 7
    + "{src_packets},{dst_packets},"
)
_KEYS = map_fields(
    kind="LogType",
    state="Subtype",
    time="TimeGenerated",
    start="SessionStartTime",
    duration="SessionDuration",
    src_ip="SourceAddress",
    dst_ip="DestinationAddress",
    src_port="SourcePort",
    dst_port="DestinationPort",
    proto="Protocol",
    icmp_type="Application",
    action="Action",
    reason="SessionEndReason",
    src_bytes="BytesSent",
    dst_bytes="BytesReceived",
    src_packets="PacketsSent",
    dst_packets="PacketsReceived",
)

LINE_FORMATS = [
    LineFormat(
        [",TRAFFIC,"], [_CSV_TEMPLATE + "{reason},", _CSV_TEMPLATE], keywords=KEYWORDS, line_flags=CONNECTION
    ),
    LineFormat(
        ['"LogType"', '"ActionSource"'], keys=_KEYS, separator=":", keywords=KEYWORDS, line_flags=CONNECTION
    ),
]
