"""Reading of CSV files that contain precomputed features, in KDD format or with user-defined columns."""

import logging
from collections.abc import Collection, Sequence

import polars as pl

from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE
from cisa.features.connections.columns import Column, Level
from cisa.learning.data.delimited import LINE_NUMBER, CsvLayout, is_number, validate_size
from cisa.learning.data.kdd import LABEL, find_label_column, is_kdd, read_kdd
from cisa.learning.data.table import Table
from cisa.learning.model.costs import format_names

log = logging.getLogger(__name__)

# A text column with more distinct values is an identifier and has no predictive value.
MAX_DISTINCT_VALUES = 1000
MAX_NAME_LENGTH = 200  # the model file's limit on feature and category names


def encode_text_column(series: pl.Series) -> Column:
    """Encode `series` as a categorical column whose category names are valid in a model file."""
    raw_values = series.drop_nulls().unique().sort()
    cleaned_values = raw_values.str.replace_all(r"\p{Cc}", " ").str.slice(0, MAX_NAME_LENGTH)
    categories = cleaned_values.unique(maintain_order=True)
    category_codes = cleaned_values.cast(pl.Enum(categories)).to_physical()
    row_codes = series.replace_strict(raw_values, category_codes, default=None, return_dtype=pl.Float64)
    return Column(row_codes.to_numpy(), tuple(categories))


def _read_custom_columns(
    layout: CsvLayout, categorical_names: set[str], label_column: str | None, dropped_names: Collection[str]
) -> pl.DataFrame:
    if len(layout.header) < 2 or any(is_number(name) for name in layout.header):
        raise CisaError(f"{layout.path}: not traffic, KDD records, or a CSV table with a header line")
    label_column = find_label_column(layout, label_column)
    if label_column != LABEL and LABEL in layout.header:
        log.warning("column left out because it is another label: %s", LABEL)
    names = ["" if name == LABEL or name in dropped_names else name for name in layout.header]
    for index, name in enumerate(layout.header):
        if name == label_column:
            names[index] = LABEL
    if invalid_names := [name for name in names if not name.isprintable() or len(name) > MAX_NAME_LENGTH]:
        raise CisaError(
            f"{layout.path}: a column name must be printable and at most {MAX_NAME_LENGTH} characters long,"
            f" got {format_names(invalid_names, 1)}"
        )
    numeric_names = set(layout.find_numeric_columns()) - categorical_names - {label_column, LABEL}
    return layout.read_rows(names, numeric_names, has_header=True).drop(LINE_NUMBER)


def _drop_uninformative_columns(columns: dict[str, Column]) -> dict[str, Column]:
    dropped_names = [
        name
        for name, column in columns.items()
        if column.categories is not None and not 0 < len(column.categories) <= MAX_DISTINCT_VALUES
    ]
    if dropped_names:
        log.warning(
            "ignoring columns that are empty or have more than %d distinct text values: %s",
            MAX_DISTINCT_VALUES,
            format_names(dropped_names),
        )
    return {name: column for name, column in columns.items() if name not in dropped_names}


def _concatenate_frames(frames: list[pl.DataFrame], layouts: Sequence[CsvLayout]) -> pl.DataFrame:
    for frame, layout in zip(frames, layouts, strict=True):
        if frame.is_empty():
            raise CisaError(f"{layout.path}: there are no records under the header")
        if differing_names := set(frame.columns) ^ set(frames[0].columns):
            raise CisaError(
                f"{layout.path}: its columns differ from those of {layouts[0].path}"
                f" in {format_names(differing_names)}"
            )
    # A column without any value has no type of its own, so it takes that of the other files.
    typed_frames = [
        frame.drop(series.name for series in frame if series.null_count() == len(frame)) for frame in frames
    ]
    return pl.concat(typed_frames, how="diagonal_relaxed") if frames[1:] else frames[0]


def read_table(
    *layouts: CsvLayout,
    categorical_names: set[str] | None = None,
    label_column: str | None = None,
    dropped_names: Collection[str] = (),
) -> Table:
    """Read the files that `layouts` describe, which must have the same columns, as one table.

    The columns in `categorical_names` are categorical even if their values look numeric. Pass None when
    training: types are then inferred, and empty or identifier-like text columns are dropped. The columns in
    `dropped_names` are not parsed.
    """
    if len(layouts) > 1:
        validate_size([layout.path for layout in layouts], len(layouts[0].header))
    is_kdd_format = is_kdd(layouts[0])
    frames = [
        read_kdd(layout.path, label_column).drop(dropped_names, strict=False)
        if is_kdd_format
        else _read_custom_columns(layout, categorical_names or set(), label_column, dropped_names)
        for layout in layouts
    ]
    frame = _concatenate_frames(frames, layouts)
    columns = {
        series.name: encode_text_column(series) if series.dtype == pl.String else Column(series.to_numpy())
        for series in frame
    }
    labels = columns.pop(LABEL, None)
    if categorical_names is None:
        columns = _drop_uninformative_columns(columns)
    if not columns:
        raise CisaError(f"{layouts[0].path}: there is no feature column")
    levels = {name: CATALOGUE[name].level if name in CATALOGUE else Level.CONNECTION for name in columns}
    return Table(columns, levels, labels, is_kdd=is_kdd_format)
