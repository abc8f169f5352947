"""MikroTik RouterOS. As with netfilter, the action appears only in the rule's log prefix."""

from cisa.inputs.logs.fields import END_OF_HEADER
from cisa.inputs.logs.format import PREFIX_KEYWORDS, LineFormat

_TEMPLATE_PREFIX = "{words} in:{...}proto {proto}"
_ENDPOINTS = "{src_ip}:{src_port}->{dst_ip}:{dst_port},{...}len {length}"
_TEMPLATE_SUFFIXES = (
    " ({flags}), " + _ENDPOINTS,
    ", " + _ENDPOINTS,
    " (type {icmp_type}, code {icmp_code}), {src_ip}->{dst_ip},",
    ", {src_ip}->{dst_ip},",
)

LINE_FORMATS = [
    LineFormat(
        [" in:"],
        [_TEMPLATE_PREFIX + suffix for suffix in _TEMPLATE_SUFFIXES],
        keywords=PREFIX_KEYWORDS | {"firewall": END_OF_HEADER},
    )
]
