"""Zeek's conn.log, as tab-separated values or JSON."""

from cisa.inputs.logs.fields import (
    ANSWERED,
    CONNECTION,
    ENDED,
    HIDES_ACK,
    ICMP_IN_PORTS,
    MIDSTREAM,
    REPLY_SHIFT,
    UNANSWERED,
)
from cisa.inputs.logs.format import LineFormat, TableFormat, map_fields, map_keywords
from cisa.records import RST

STATE_KEYWORDS = (
    map_keywords(ANSWERED, "s1 s2 s3 sf rsto rstr")
    | map_keywords(UNANSWERED, "s0 sh rstos0")
    | map_keywords(MIDSTREAM, "oth shr rstrh")
    | {"rej": RST << REPLY_SHIFT}
)

_FIELDS = map_fields(
    start="ts",
    src_ip="id.orig_h id_orig_h",
    dst_ip="id.resp_h id_resp_h",
    src_port="id.orig_p id_orig_p",
    dst_port="id.resp_p id_resp_p",
    proto="proto",
    proto_number="ip_proto",
    duration="duration",
    kind="conn_state",  # absent from Zeek's other logs, which are therefore ignored
    flags="history",
    src_packets="orig_pkts",
    dst_packets="resp_pkts",
    src_bytes="orig_ip_bytes",
    dst_bytes="resp_ip_bytes",
)
_LINE_FLAGS = CONNECTION | ENDED | ICMP_IN_PORTS | HIDES_ACK

# The default columns, for rows without a header, such as from `tail` or syslog.
_ROW_TEMPLATE = (
    "{start} {} {src_ip} {src_port} {dst_ip} {dst_port} {proto} {} {duration} {} {} {kind} {} {} {} {flags} "
    "{src_packets} {src_bytes} {dst_packets} {dst_bytes} "
).replace(" ", "\t")

LINE_FORMATS = [
    LineFormat(
        ['"id.orig_h"', '"id_orig_h"'],
        keys=_FIELDS,
        separator=":",
        keywords=STATE_KEYWORDS,
        line_flags=_LINE_FLAGS,
    ),
    LineFormat(
        ["\ttcp\t", "\tudp\t", "\ticmp\t"], [_ROW_TEMPLATE], keywords=STATE_KEYWORDS, line_flags=_LINE_FLAGS
    ),
    LineFormat(
        ["\tunknown_transport\t"],
        [_ROW_TEMPLATE + "{}\t{proto_number}\t"],
        keywords=STATE_KEYWORDS,
        line_flags=_LINE_FLAGS,
    ),
]
TABLE_FORMATS = [
    TableFormat(
        _FIELDS,
        signature=["conn_state", "id.orig_h"],
        prefix=prefix,
        keywords=STATE_KEYWORDS,
        line_flags=_LINE_FLAGS,
    )
    for prefix in ("#fields", "")
]
