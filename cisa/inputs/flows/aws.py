"""AWS VPC flow logs: the default fields, custom fields with a header, or JSON."""

from cisa.inputs.logs.fields import DENY, IGNORE_LINE, OMITS_ACK, PERMIT, UNIDIRECTIONAL
from cisa.inputs.logs.format import LineFormat, TableFormat, map_fields

# A security group's REJECT drops the packet without a reply.
_KEYWORDS = {"accept": PERMIT, "reject": DENY, "nodata": IGNORE_LINE, "skipdata": IGNORE_LINE}
_FIELDS = map_fields(
    src_ip="srcaddr",
    dst_ip="dstaddr",
    packet_src_ip="pkt-srcaddr pkt_srcaddr",
    packet_dst_ip="pkt-dstaddr pkt_dstaddr",
    src_port="srcport",
    dst_port="dstport",
    proto="protocol",
    src_packets="packets",
    src_bytes="bytes",
    start="start",
    time="end",
    action="action",
    reason="log-status log_status",
    flags="tcp-flags tcp_flags",
)
_DEFAULT_TEMPLATE = (
    " eni-{} {src_ip} {dst_ip} {src_port} {dst_port} {proto} {src_packets} {src_bytes} "
    "{start} {time} {action} {reason} "
)
_LINE_FLAGS = UNIDIRECTIONAL | OMITS_ACK

LINE_FORMATS = [
    LineFormat([" eni-"], [_DEFAULT_TEMPLATE], keywords=_KEYWORDS, line_flags=_LINE_FLAGS),
    LineFormat(['"srcaddr"'], keys=_FIELDS, separator=":", keywords=_KEYWORDS, line_flags=_LINE_FLAGS),
]
TABLE_FORMATS = [
    TableFormat(_FIELDS, [column], keywords=_KEYWORDS, line_flags=_LINE_FLAGS)
    for column in ("interface-id", "log-status", "account-id", "vpc-id", "flow-direction", "pkt-srcaddr")
]
