"""Cisco ASA and Firepower Threat Defense. The message ID is the marker."""

from cisa.inputs.logs.fields import (
    ANSWERED,
    CONNECTION,
    DENY,
    ENDED,
    ICMP_IN_PORTS,
    INSPECTED,
    PERMIT,
    RESET,
    RESET_BY_SOURCE,
    UNANSWERED,
    UNKNOWN_DIRECTION,
)
from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat, map_fields, map_keywords

# Template fragments
_SRC = "{src_ip}/{src_port}"
_DST = "{dst_ip}/{dst_port}"
_ENDPOINTS = "{proto} src {}:" + _SRC + "{...} dst {}:" + _DST
_ADDRESSES = "{proto} src {}:{src_ip}{...} dst {}:{dst_ip}"
_ICMP_TYPE_AND_CODE = "{...}type {icmp_type}{...}code {icmp_code}"

_BUILT_FLAGS = CONNECTION | PERMIT
_TEARDOWN_FLAGS = CONNECTION | PERMIT | ENDED

# Reset-O comes from the endpoint that is logged first, and Reset-I from the other.
_TEARDOWN_REASONS = map_keywords(ANSWERED, "tcp+fins fin+timeout") | {
    "syn timeout": UNANSWERED,
    "tcp reset-i": RESET,
    "tcp reset-o": RESET_BY_SOURCE,
}
_KEYWORDS = ACTION_KEYWORDS | map_keywords(PERMIT, "est-allowed monitored") | _TEARDOWN_REASONS


def _build_message_format(message_ids: str, line_flags: int, *templates: str) -> LineFormat:
    """Build one format for the space-separated `message_ids`."""
    markers = [f"-{message_id}" for message_id in message_ids.split()]
    return LineFormat(markers, templates, keywords=_KEYWORDS, line_flags=line_flags)


def _build_icmp_templates(prefix: str, foreign_address: str, local_address: str) -> tuple[str, str]:
    """Build the templates of an ICMP connection message, with and without the type and code."""
    template = prefix + " {proto} connection for faddr " + foreign_address + "{...} laddr " + local_address
    return template + _ICMP_TYPE_AND_CODE, template


# Firepower connection events
_EVENT_KEYS = map_fields(
    action="AccessControlRuleAction",
    reason="AccessControlRuleReason",
    content="URL",
    src_ip="SrcIP",
    dst_ip="DstIP",
    src_port="SrcPort",
    dst_port="DstPort",
    proto="Protocol",
    icmp_type="ICMPType",
    start="FirstPacketSecond",
    duration="ConnectionDuration",
    src_packets="InitiatorPackets",
    dst_packets="ResponderPackets",
    src_bytes="InitiatorBytes",
    dst_bytes="ResponderBytes",
)
_EVENT_KEYWORDS = (
    ACTION_KEYWORDS
    | map_keywords(PERMIT, "trust fastpath monitor")
    | map_keywords(INSPECTED, "file intrusion url dns ssl content user+bypass")
)

LINE_FORMATS = [
    # The endpoint with the lower security level is logged first, regardless of which is the initiator.
    _build_message_format(
        "302013 302015 302035",
        _BUILT_FLAGS,
        "Built inbound {proto} {}:" + _SRC + "{...} to {}:" + _DST,
        "Built outbound {proto} {}:" + _DST + "{...} to {}:" + _SRC,
    ),
    _build_message_format("302303", _BUILT_FLAGS, "Built {proto} {}:" + _SRC + "{...} to {}:" + _DST),
    # A teardown does not identify the initiator. The flow table matches it to a flow in either direction.
    _build_message_format(
        "302014 302016 302036 302304",
        _TEARDOWN_FLAGS | UNKNOWN_DIRECTION,
        "Teardown {proto} {}:"
        + _SRC
        + "{...} to {}:"
        + _DST
        + "{...} duration {duration} bytes {payload_bytes}{reason}",
    ),
    _build_message_format(
        "302020",
        _BUILT_FLAGS,
        *_build_icmp_templates("Built inbound", "{src_ip}/{icmp_id}", "{dst_ip}/"),
        *_build_icmp_templates("Built outbound", "{dst_ip}/", "{src_ip}/{icmp_id}"),
    ),
    # The initiator's address is followed by the echo identifier, and the responder's by 0.
    _build_message_format(
        "302021",
        _TEARDOWN_FLAGS,
        *_build_icmp_templates("Teardown", "{dst_ip}/0", "{src_ip}/{icmp_id}"),
        *_build_icmp_templates("Teardown", "{src_ip}/{icmp_id}", "{dst_ip}/"),
    ),
    _build_message_format(
        "106100 106102 106103",
        CONNECTION | ICMP_IN_PORTS,
        "access-list {} {action} {proto} {}/{src_ip}({src_port}){...}> {}/{dst_ip}({dst_port})",
    ),
    _build_message_format(
        "106023",
        DENY,
        "Deny " + _ENDPOINTS,
        "Deny " + _ADDRESSES + _ICMP_TYPE_AND_CODE,
        "Deny protocol " + _ADDRESSES,
        "Deny " + _ADDRESSES,
    ),
    _build_message_format(
        "106010 106014",
        DENY,
        "Deny inbound " + _ENDPOINTS,
        "Deny inbound " + _ADDRESSES + _ICMP_TYPE_AND_CODE,
        "Deny inbound protocol " + _ADDRESSES,
    ),
    _build_message_format(
        "106001", DENY, "Inbound {proto} connection denied from " + _SRC + " to " + _DST + " flags {flags}"
    ),
    _build_message_format(
        "106015", DENY, "Deny {proto} (no connection) from " + _SRC + " to " + _DST + " flags {flags}"
    ),
    _build_message_format("106006 106007", DENY, "Deny inbound {proto} from " + _SRC + " to " + _DST),
    _build_message_format(
        "106011", DENY, "(No xlate) " + _ENDPOINTS, "(No xlate) " + _ADDRESSES + _ICMP_TYPE_AND_CODE
    ),
    _build_message_format("106012", DENY, "Deny {proto} from {src_ip} to {dst_ip},"),
    _build_message_format("110002", DENY, " for {proto} from {}:" + _SRC + " to " + _DST),
    _build_message_format("110003", DENY, " for {proto} from {}:" + _SRC + " to {}:" + _DST),
    _build_message_format("313005", DENY, "message: " + _ADDRESSES + _ICMP_TYPE_AND_CODE),
    _build_message_format(
        "313009",
        DENY,
        "invalid {proto} code {icmp_code}, for {}:{src_ip}/{...} to {}:{dst_ip}/{...}ICMP type {icmp_type}",
    ),
    _build_message_format(
        "338001 338002 338003 338004 338005 338006 338007 338008 338201 338202 338203 338204",
        CONNECTION,
        "ilter {action} {...}listed {proto} traffic from {}:" + _SRC + "{...} to {}:" + _DST,
    ),
    _build_message_format(
        "313004", DENY, "Denied {proto} type={icmp_type}, from laddr {src_ip} {...} to {dst_ip}"
    ),
    # Traffic to the device itself.
    _build_message_format("710002", _BUILT_FLAGS, "710002: {proto} {...}from " + _SRC + " to {}:" + _DST),
    _build_message_format("710003", DENY, "710003: {proto} {...}from " + _SRC + " to {}:" + _DST),
    _build_message_format("710005", DENY, "710005: {proto} {...}from " + _SRC + " to {}:" + _DST),
    _build_message_format("710006", DENY, "710006: {proto} {...}from {src_ip} to {}:{dst_ip}"),
    LineFormat(["-430002"], keys=_EVENT_KEYS, separator=":", keywords=_EVENT_KEYWORDS, line_flags=CONNECTION),
    LineFormat(
        ["-430003"], keys=_EVENT_KEYS, separator=":", keywords=_EVENT_KEYWORDS, line_flags=CONNECTION | ENDED
    ),
]
