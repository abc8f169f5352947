"""Access list logs of Cisco IOS, IOS XE and IOS XR."""

from cisa.inputs.logs.format import ACTION_KEYWORDS, LineFormat

_PREFIXES = ("{marker}{...} list {} {action} {proto} ", "{marker}{...}access-list {} ({}) {action} {proto} ")
# With `log-input`, the interface and the MAC address follow the source.
_ENDPOINTS = (
    "{src_ip}({src_port}){...}> {dst_ip}({dst_port})",
    "{src_ip} {...}> {dst_ip} ({icmp_type}/{icmp_code})",
    "{src_ip} {...}> {dst_ip},",
)

LINE_FORMATS = [
    LineFormat(
        ["-IPACCESSLOG", "-IPV6ACCESSLOG", "-ACCESSLOG"],
        [prefix + endpoints for prefix in _PREFIXES for endpoints in _ENDPOINTS],
        keywords=ACTION_KEYWORDS,
    )
]
