"""Reading of files in the KDD Cup 1999 format: 41 features and an optional label."""

from pathlib import Path

import polars as pl

from cisa.errors import CisaError
from cisa.learning.data.delimited import (
    LINE_NUMBER,
    CsvLayout,
    detect_csv_layout,
    is_number,
    normalize_column_name,
)
from cisa.learning.model.costs import format_names

LABEL = "label"
FEATURES = (
    "duration", "protocol_type", "service", "flag", "src_bytes", "dst_bytes", "land", "wrong_fragment",
    "urgent", "hot", "num_failed_logins", "logged_in", "num_compromised", "root_shell", "su_attempted",
    "num_root", "num_file_creations", "num_shells", "num_access_files", "num_outbound_cmds",
    "is_host_login", "is_guest_login", "count", "srv_count", "serror_rate", "srv_serror_rate",
    "rerror_rate", "srv_rerror_rate", "same_srv_rate", "diff_srv_rate", "srv_diff_host_rate",
    "dst_host_count", "dst_host_srv_count", "dst_host_same_srv_rate", "dst_host_diff_srv_rate",
    "dst_host_same_src_port_rate", "dst_host_srv_diff_host_rate", "dst_host_serror_rate",
    "dst_host_srv_serror_rate", "dst_host_rerror_rate", "dst_host_srv_rerror_rate",
)  # fmt: skip
CATEGORICAL_FEATURES = ("protocol_type", "service", "flag")
LABEL_NAMES = (LABEL, "labels", "class", "attack", "attack_type", "category", "target")


def _starts_with_kdd_record(layout: CsvLayout) -> bool:
    cells = layout.header
    return (
        len(cells) > len(CATEGORICAL_FEATURES) and is_number(cells[0]) and cells[1] in ("tcp", "udp", "icmp")
    )


def is_kdd(layout: CsvLayout) -> bool:
    return _starts_with_kdd_record(layout) or set(FEATURES) <= set(layout.header)


def find_label_column(layout: CsvLayout, label_column: str | None = None) -> str | None:
    """Return `label_column`, which must be in the header, or by default the first of `LABEL_NAMES` there."""
    if label_column is None:
        return next((name for name in LABEL_NAMES if name in layout.header), None)
    if (name := normalize_column_name(label_column)) not in layout.header:
        raise CisaError(
            f"{layout.path}: --label-column {label_column!r} is not among {format_names(layout.header, 60)}"
        )
    return name


def _get_names_by_position(layout: CsvLayout) -> list[str]:
    """Return the column names of a file without a header, with "" for the columns to skip."""
    column_count = len(layout.header)
    if column_count < len(FEATURES):
        missing = ", ".join(FEATURES[column_count:])
        raise CisaError(
            f"{layout.path}: a KDD record has {len(FEATURES)} columns, not {column_count}; missing: {missing}"
        )
    names = list(FEATURES)
    if any(layout.header[len(FEATURES) :]):
        names.append(LABEL)
    return names + [""] * (column_count - len(names))  # NSL-KDD adds a difficulty column.


def _get_names_from_header(layout: CsvLayout, label_column: str | None) -> list[str]:
    """Return the column names of a file with a header, with "" for the columns to skip."""
    names = [name if name in FEATURES else "" for name in layout.header]
    for index, name in enumerate(layout.header):
        if name == label_column:
            names[index] = LABEL
    return names


def read_kdd(path: Path, label_column: str | None = None) -> pl.DataFrame:
    """Return one row per record with `FEATURES`, and `LABEL` if present.

    `CATEGORICAL_FEATURES` are strings, and the others are floats.
    """
    layout = detect_csv_layout(path)
    if not is_kdd(layout):
        raise CisaError(f"{path}: not in the KDD format, which has {len(FEATURES)} features in each line")
    has_header = not _starts_with_kdd_record(layout)
    label_column = find_label_column(layout, label_column)
    names = _get_names_from_header(layout, label_column) if has_header else _get_names_by_position(layout)
    frame = layout.read_rows(names, set(FEATURES) - set(CATEGORICAL_FEATURES), has_header=has_header)
    incomplete_rows = frame.filter(pl.any_horizontal(pl.col(FEATURES).is_null()))
    if not incomplete_rows.is_empty():
        row = incomplete_rows.row(0, named=True)
        missing_name = next(name for name in FEATURES if row[name] is None)
        raise CisaError(f"{path}: line {row[LINE_NUMBER]}: no value for {missing_name}")
    if LABEL not in names:
        return frame.select(FEATURES)
    return frame.select(*FEATURES, pl.col(LABEL).str.strip_chars_end("."))
