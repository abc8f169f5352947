"""ArcSight's Common Event Format, from any vendor."""

from collections.abc import Mapping, Sequence

from cisa.inputs.logs import checkpoint, fortigate, paloalto, sonicwall
from cisa.inputs.logs.fields import (
    CONNECTION,
    IGNORE_LINE,
    INSPECTED,
    MIXED_EVENTS,
)
from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat, map_fields, map_keywords


def _prefix_fortinet_key(key: str) -> str:
    """Return `key` with each of Fortinet's vendor prefixes, separated by spaces."""
    return " ".join(prefix + key for prefix in ("FTNTFGT", "FortinetFortiGate", "ad."))


# Vendors disagree on the direction of `in` and `out`.
_KEYS = map_fields(
    src_ip="src c6a2",
    dst_ip="dst c6a3",
    src_port="spt",
    dst_port="dpt",
    dst_mac="dmac",
    proto="proto",
    icmp_type="icmpType app",
    icmp_code="icmpCode",
    action="act fw_action " + _prefix_fortinet_key("action"),
    reason="reason cat",
    content="request requestMethod fname fileHash",
    time="rt end " + _prefix_fortinet_key("eventtime"),
    start="PanOSSessionStartTime",
    zone="dtz tz " + _prefix_fortinet_key("tz"),
    duration=_prefix_fortinet_key("duration"),
    src_packets="PanOSPacketsSent " + _prefix_fortinet_key("sentpkt"),
    dst_packets="PanOSPacketsReceived " + _prefix_fortinet_key("rcvdpkt"),
    in_bytes="in",
    out_bytes="out",
)
_SENT_AS_OUT_KEYS = _KEYS | map_fields(src_bytes="out", dst_bytes="in")
_FORTINET_KEYS = _SENT_AS_OUT_KEYS | map_fields(icmp_id=_prefix_fortinet_key("identifier"))
_PALO_ALTO_KEYS = _KEYS | map_fields(
    start="start", src_bytes="PanOSBytesSent", dst_bytes="PanOSBytesReceived"
)
_CHECK_POINT_KEYS = _KEYS | map_fields(icmp_type="cn2", icmp_code="cn3")
_SONICWALL_KEYS = {key: name for key, name in _SENT_AS_OUT_KEYS.items() if key not in ("app", "cat")}

_INSPECTION_KEYWORDS = map_keywords(
    INSPECTED,
    "threat url utm ips waf dlp malware virus antivirus spyware vulnerability wildfire webfilter web+filter "
    "web+filtering content+filter content+filtering auth authentication login logon",
)
_KEYWORDS = checkpoint.KEYWORDS | fortigate.SESSION_END_KEYWORDS | paloalto.KEYWORDS | _INSPECTION_KEYWORDS

# The product, the event class and the event name can each identify an inspection event.
_TEMPLATE = "{marker}{...}|{}|{reason}|{}|{reason}|{reason}|{}|{pairs}"
_CHECK_POINT_OUT_OF_STATE_TEMPLATE = "|act={action} cs4Label=TCP Flags cs4={flags} {pairs}"


def _build_vendor_format(
    vendor: str,
    keys: Mapping[str, str],
    keywords: Mapping[str, int],
    templates: Sequence[str] = (_TEMPLATE,),
    line_flags: int = CONNECTION | MIXED_EVENTS,
) -> LineFormat:
    """Build the format of `vendor`. A relay can take `CEF:` for a syslog tag, and pad or remove it."""
    markers = [f"{prefix}|{vendor}|" for prefix in ("CEF:0", "CEF: 0", "")]
    return LineFormat(markers, templates, keys, keywords=keywords, line_flags=line_flags)


LINE_FORMATS = [
    _build_vendor_format("Fortinet", _FORTINET_KEYS, fortigate.KEYWORDS | {"event": IGNORE_LINE}),
    _build_vendor_format("Palo Alto Networks", _PALO_ALTO_KEYS, paloalto.KEYWORDS | _INSPECTION_KEYWORDS),
    _build_vendor_format(
        "Check Point",
        _CHECK_POINT_KEYS,
        checkpoint.KEYWORDS,
        [_CHECK_POINT_OUT_OF_STATE_TEMPLATE, _TEMPLATE],
    ),
    _build_vendor_format(
        "SonicWall",
        _SONICWALL_KEYS | sonicwall.COMMON_KEYS,
        ACTION_KEYWORDS | sonicwall.KEYWORDS,
        ["{marker}{...}|{}|{}|{}|{state}|{pairs}"],
        sonicwall.LINE_FLAGS,
    ),
    LineFormat(["CEF:"], [_TEMPLATE, "{pairs}"], _KEYS, keywords=_KEYWORDS, line_flags=MIXED_EVENTS),
]
