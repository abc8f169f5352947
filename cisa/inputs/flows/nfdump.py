"""nfdump's output: CSV, and the text formats `line`, `long`, `extended` and `nsel`."""

from cisa.inputs.flows import csv_flows
from cisa.inputs.logs.fields import (
    ICMP_IN_PORTS,
    INFERS_SYN,
    SERIAL_DATES,
    UNIDIRECTIONAL,
)
from cisa.inputs.logs.format import ACTION_KEYWORDS, TableFormat

_LINE_FLAGS = UNIDIRECTIONAL | ICMP_IN_PORTS | INFERS_SYN
_FOOTER = "Summary"
_IPV4_ENDPOINTS = "{src_ip}:{src_port}->{dst_ip}:{dst_port} "
_IPV6_ENDPOINTS = "{src_ip}.{src_port}->{dst_ip}.{dst_port} "
_FLOW_HEADS = ["{start} {duration} {proto} "]
# For a flow that is not a firewall event, nfdump prints time 0, in local time, as the event time.
_EVENT_HEADS = [time + " {action} {} {proto} " for time in ("1970-01-01 {}", "1969-12-31 {}", "{start}")]
_EVENT_TAIL = "{...}->{} {src_bytes} {dst_bytes}"
# The columns that identify a text format -> its templates before and after the endpoints.
_TEXT_LAYOUTS = {
    "Date XEvent": (_EVENT_HEADS[-1:], _EVENT_TAIL),
    "Event XEvent": (_EVENT_HEADS, _EVENT_TAIL),
    "Date Duration Flags Tos Packets": (_FLOW_HEADS, "{flags} {} {src_packets} {src_bytes}"),
    "Date Duration Packets": (_FLOW_HEADS, "{src_packets} {src_bytes}"),
}


def _build_text_format(column_names: list[str], heads: list[str], tail: str) -> TableFormat:
    templates = [
        head + endpoints + tail for head in heads for endpoints in (_IPV4_ENDPOINTS, _IPV6_ENDPOINTS)
    ]
    return TableFormat(
        columns={},
        signature=[*column_names, "Addr:Port"],
        keywords=ACTION_KEYWORDS,
        line_flags=_LINE_FLAGS,
        # Column names contain spaces, so the template of the first one spans the row.
        cell_templates={column_names[0]: templates},
        footer=_FOOTER,
    )


TABLE_FORMATS = [
    *(_build_text_format(columns.split(), *layout) for columns, layout in _TEXT_LAYOUTS.items()),
    *(
        TableFormat(
            csv_flows.COLUMNS,
            [column],
            keywords=csv_flows.KEYWORDS,
            line_flags=_LINE_FLAGS | SERIAL_DATES,
            footer=_FOOTER,
        )
        for column in ("ipkt", "flows")
    ),
]
