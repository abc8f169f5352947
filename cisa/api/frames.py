"""The DataFrames that the API returns. Their column names are the keys of the commands' JSON."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import polars as pl

from cisa.features.connections.columns import Column
from cisa.history.frames import build_connection_frame
from cisa.learning.data.table import Table
from cisa.records import Records

_TEXT_LIST = pl.List(pl.String)
_FEATURE_PREFIX = "feature_"

# These columns always exist. The others, such as `features`, are structs whose fields depend on the data.
_COMMON_COLUMNS: dict[str, pl.DataType] = {
    "source": pl.String(),
    "kind": pl.String(),
    "class": pl.String(),
    "severity": pl.String(),
    "level": pl.Int64(),
    "modifiers": _TEXT_LIST,
    "confidence": pl.Float64(),
    "first_seen": pl.String(),
    "last_seen": pl.String(),
    "reason": pl.String(),
    "members": _TEXT_LIST,
    "suppressed": pl.String(),
}
VERDICT_COLUMNS = _COMMON_COLUMNS | {"incident": pl.String()}
INCIDENT_COLUMNS = {
    "id": pl.String(),
    **_COMMON_COLUMNS,
    "status": pl.String(),
    "revision": pl.Int64(),
    "answered": _TEXT_LIST,
    "progression": pl.String(),
    "related": _TEXT_LIST,
}


def _parse_times(*names: str) -> pl.Expr:
    return pl.col(names).str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%:z", time_unit="us", time_zone="UTC")


def build_report_frame(items: Iterable[object], columns: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Return a row per verdict or incident in `items`, with at least `columns`."""
    frame = pl.DataFrame(schema=columns)
    if json_lines := b"".join(msgspec.json.encode(item) + b"\n" for item in items):
        rows = pl.read_ndjson(json_lines, infer_schema_length=None)
        frame = pl.concat([frame, rows], how="diagonal_relaxed")
    return frame.with_columns(_parse_times("first_seen", "last_seen"), pl.col("kind").fill_null("source"))


def build_typed_connection_frame(connections: Records) -> pl.DataFrame:
    """Return the columns of `cisa connections --json`. Integers are signed, so subtraction cannot wrap."""
    frame = build_connection_frame(connections)
    return frame.with_columns(_parse_times("time"), pl.selectors.integer().cast(pl.Int64))


def _decode_column(column: Column) -> pl.Series:
    values = pl.Series(column.values, dtype=pl.Float64, nan_to_null=True)
    return values if column.categories is None else pl.Series(column.categories).gather(values.cast(pl.Int64))


def append_features(frame: pl.DataFrame, table: Table, names: Sequence[str], rows: pl.Series) -> pl.DataFrame:
    """Append the features `names` at the nullable indices `rows` of `table`. A missing feature is null."""
    columns = {}
    for name in names:
        column_name = _FEATURE_PREFIX + name if name in frame.columns else name
        if name in table.columns:
            columns[column_name] = pl.lit(_decode_column(table.columns[name]).gather(rows))
        else:
            columns[column_name] = pl.lit(None, pl.Float64)
    return frame.with_columns(**columns)
