"""DataFrames as input. Each is written as a table, so the reader of CSV files parses and validates it."""

from pathlib import Path

import polars as pl
import polars.selectors as cs

_IDENTITY_COLUMNS = ("time", "src_ip", "src_port", "dest_ip", "dest_port", "proto")
_OWN_COLUMNS = {*_IDENTITY_COLUMNS, "detail", "evidence", "revision"}
_READER_NAMES = {"dest_bytes": "dst_bytes", "dest_packets": "dst_packets"}
# `detail` -> a state keyword of the table reader. For TCP, some are the flags of both endpoints.
_STATES = {"permitted": "permit", "refused": "reject", "dropped": "deny", "accepted": "answered"}
_TCP_STATES = _STATES | {"refused": "S_RA", "half_open": "S_SA"}
_MIDSTREAM_STATE = "oth"


def _convert_own_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert a result of `read_connections` to the reader's columns, with a revision replacing its row."""
    detail = pl.col("detail").cast(pl.String)
    is_tcp = pl.col("proto") == "tcp"
    state = (
        pl.when(~pl.col("evidence"))
        .then(pl.lit(_MIDSTREAM_STATE))
        .when(is_tcp)
        .then(detail.replace(_TCP_STATES))
        .otherwise(detail.replace(_STATES))
    )
    is_current = pl.col("revision") | ~pl.col("revision").any().over(_IDENTITY_COLUMNS)
    return (
        frame.filter(is_current)
        .with_columns(state=state, flags=pl.when(is_tcp & ~pl.col("evidence")).then(pl.lit("A")))
        .drop("outcome", strict=False)
    )


def write_frame(frame: pl.DataFrame, path: Path) -> None:
    """Write the scalar columns of `frame` to `path` as CSV, ordered by the first timestamp column."""
    if _OWN_COLUMNS.issubset(frame.columns):
        frame = _convert_own_columns(frame)
    new_names = {old: new for old, new in _READER_NAMES.items() if new not in frame.columns}
    frame = frame.rename(new_names, strict=False).select(~(cs.nested() | cs.binary() | cs.object()))
    if time_names := frame.select(cs.datetime()).columns:
        frame = frame.sort(time_names[0], maintain_order=True)
    frame = frame.with_columns(
        cs.duration().dt.total_microseconds() / 1e6,
        cs.string().str.replace_all(r"[\r\n]", " "),  # The reader takes one line as one row.
        cs.datetime(time_zone="*").dt.convert_time_zone("UTC").dt.strftime("%Y-%m-%dT%H:%M:%S%.6fZ"),
    )
    # A column of integers with missing values is often stored as floats, but `22.0` is no port.
    integer_names = [
        series.name
        for series in frame.select(cs.float()).fill_nan(None)
        if (series.cast(pl.Int64, strict=False).fill_null(0) == series).all()
    ]
    frame = frame.fill_nan(None).cast(dict.fromkeys(integer_names, pl.Int64))
    frame.write_csv(path, float_scientific=False)
