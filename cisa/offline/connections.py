"""Formats connections as JSON Lines or as a text table."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import polars as pl

from cisa.history.frames import build_connection_frame
from cisa.records import (
    REVISION,
    VOLUME_SAMPLE,
    Outcome,
    Records,
    take_rows,
)

_COLUMN_WIDTHS = {
    "time": 32,
    "src_ip": 15,
    "src_port": 8,
    "dest_ip": 15,
    "dest_port": 9,
    "proto": 6,
    "outcome": 8,
}
_COLUMN_SEPARATOR = "  "
_MAX_FORMATTED_ROWS = 1 << 15  # a row takes about 1 kB while it is formatted


def get_connection_columns(records: Records) -> pl.DataFrame:
    """Return the columns that identify the connection of each record."""
    return build_connection_frame(records).select(
        "time", "src_ip", "src_port", "dest_ip", "dest_port", "proto"
    )


def _format_table_header() -> str:
    titles = [name.upper().ljust(width) for name, width in _COLUMN_WIDTHS.items()]
    return _COLUMN_SEPARATOR.join([*titles, "DETAIL\n"])


def _format_table_rows(frame: pl.DataFrame) -> str:
    cells = [
        pl.col(name).cast(pl.String).fill_null("-").str.pad_end(width)
        for name, width in _COLUMN_WIDTHS.items()
    ]
    detail = pl.concat_str(
        "detail",
        pl.when(~pl.col("evidence")).then(pl.lit("no evidence")),
        pl.when("revision").then(pl.lit("corrects an earlier line")),
        separator=", ",
        ignore_nulls=True,
    )
    lines = frame.select(pl.concat_str(*cells, detail, separator=_COLUMN_SEPARATOR))
    return lines.write_csv(include_header=False, quote_style="never")


def select_listed_connections(records: Records) -> Records:
    """Return the outcome events that users see."""
    # A revision to `HALF_OPEN` does not change the outcome that was already listed.
    is_redundant = (records["marks"] & REVISION > 0) & (records["outcome"] == Outcome.HALF_OPEN)
    return take_rows(records, np.flatnonzero(~is_redundant & (records["marks"] & VOLUME_SAMPLE == 0)))


def _iter_slices(batches: Iterable[Records]) -> Iterator[Records]:
    for records in batches:
        for start in range(0, len(records), _MAX_FORMATTED_ROWS):
            yield records[start : start + _MAX_FORMATTED_ROWS]


def write_connections(batches: Iterable[Records], output: BinaryIO, *, as_json: bool) -> None:
    """Write one line per connection to `output`. The table's header is omitted if there are none."""
    pending_header = _format_table_header()
    for records in _iter_slices(batches):
        printed_records = select_listed_connections(records)
        if not len(printed_records):
            continue
        frame = build_connection_frame(printed_records)
        if as_json:
            text = frame.write_ndjson()
        else:
            text = pending_header + _format_table_rows(frame)
            pending_header = ""
        output.write(text.encode())
