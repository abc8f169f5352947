"""Argus flows, as `ra -c ,` prints them, with or without the TCP flags of each endpoint (`-Z b`)."""

from cisa.inputs.flows import csv_flows
from cisa.inputs.logs.fields import (
    ANSWERED,
    CONNECTION,
    ENDED,
    ICMP_IN_SRC_PORT,
    MIDSTREAM,
    RESET,
    SERIAL_DATES,
    UNANSWERED,
)
from cisa.inputs.logs.format import TableFormat, map_fields, map_keywords

_COLUMNS = csv_flows.COLUMNS | map_fields(reason="Dir", total_packets="TotPkts", total_bytes="TotBytes")
_KEYWORDS = (
    csv_flows.KEYWORDS
    | map_keywords(ANSWERED, "con est fin clo acc <->")
    | map_keywords(UNANSWERED, "req int eco")
    | map_keywords(MIDSTREAM, "<?> ?> <? rsp")
    | {"rst": RESET}
)

TABLE_FORMATS = [
    TableFormat(
        _COLUMNS,
        ["SrcAddr", "Sport", column],
        keywords=_KEYWORDS,
        line_flags=CONNECTION | ENDED | ICMP_IN_SRC_PORT | SERIAL_DATES,
    )
    for column in ("Dir", "TotPkts")
]
