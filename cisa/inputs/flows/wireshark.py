"""Wireshark's packet list, exported as CSV. The Info column has the ports and the TCP flags."""

from cisa.inputs.logs.fields import CAPTURED, RELATIVE_TIME
from cisa.inputs.logs.format import TableFormat, map_fields

_COLUMNS = map_fields(start="Time", src_ip="Source", dst_ip="Destination", length="Length", summary="Info")

TABLE_FORMATS = [TableFormat(_COLUMNS, ["Protocol", "Info", "No."], line_flags=CAPTURED | RELATIVE_TIME)]
