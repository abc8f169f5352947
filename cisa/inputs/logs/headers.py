"""Detection of table headers, and construction of the line format for the rows that follow one."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from cisa.columns import find_column_indices, split_header, strip_punctuation
from cisa.inputs.logs.fields import (
    CONNECTION,
    ENDED,
    MISSING_COLUMNS,
    REQUIRES_KEYWORD,
    UNIDIRECTIONAL,
    UTC_TIMES,
)
from cisa.inputs.logs.format import LineFormat, TableFormat
from cisa.inputs.logs.scanner.grammar import PLACEHOLDER_PATTERN

_DELIMITERS = "\t,;| "
_TIME_FIELDS = {"start", "time", "clock"}
_KEYWORD_FIELDS = {"action", "state"}
_OUTCOME_FIELDS = _KEYWORD_FIELDS | {"kind", "flags", "summary", "dst_packets", "dst_bytes", "total_packets"}
# Each field that detection requires -> the fields that can supply its value.
_REQUIRED_FIELDS = {"dst_port": {"dst_port", "summary"}, "action": _OUTCOME_FIELDS, "start": _TIME_FIELDS}
_MAX_HEADER_LENGTH = 1 << 14
_MAX_DESCRIPTION_LENGTH = 300
_TIME_OR_ADDRESS_PATTERN = re.compile(r"\d:\d\d|\d\.\d+\.\d")


@dataclass(frozen=True)
class TableLayout:
    """A table's header line, and the format of the rows under it."""

    header: str
    column_names: list[str]
    row_format: LineFormat
    missing_fields: list[str]  # those that detection requires and that have no column
    footer: str
    delimiter: str
    field_indices: frozenset[int]  # of the columns that supply a field
    requires_outcome: bool  # whether an action or state column that is empty in every row is an error

    def describe_columns(self) -> str:
        """Return a phrase that lists the columns, and the required fields that have none."""
        names = ", ".join(map(repr, self.column_names))
        if len(names) > _MAX_DESCRIPTION_LENGTH:
            names = names[:_MAX_DESCRIPTION_LENGTH] + "..."
        if not self.missing_fields:
            return f"under the columns {names}"
        return f"no column is recognised as {' or '.join(self.missing_fields)} among {names}"

    def describe_missing_fields(self) -> str:
        return f"{self.describe_columns()}; if one is, name it under [formats]"


def _infer_line_flags(line_flags: int, field_names: set[str]) -> int:
    """Add to `line_flags` whether rows with `field_names` are connections, uniflows or packets."""
    if line_flags & (CONNECTION | UNIDIRECTIONAL):
        return line_flags
    if field_names & {"dst_packets", "dst_bytes"}:
        return line_flags | CONNECTION | ENDED
    if {"src_packets", "flags"} <= field_names and "action" not in field_names:
        return line_flags | UNIDIRECTIONAL
    if field_names & _OUTCOME_FIELDS <= _KEYWORD_FIELDS:
        return line_flags | REQUIRES_KEYWORD
    return line_flags


def _find_field_columns(table_format: TableFormat, column_names: list[str]) -> dict[str, int]:
    """Map the fields of `table_format` to indices in `column_names`."""
    column_indices = find_column_indices(column_names, table_format.columns)
    # Next to a date column, the start column is a time of day. Alone, the date column is the whole timestamp.
    if "date" in column_indices and "start" in column_indices:
        column_indices["clock"] = column_indices.pop("start")
    elif "date" in column_indices and "clock" not in column_indices:
        column_indices["start"] = column_indices.pop("date")
    for field_name in ("src_ip", "dst_ip"):
        if field_name not in column_indices and f"packet_{field_name}" in column_indices:
            column_indices[field_name] = column_indices.pop(f"packet_{field_name}")
    return column_indices


def _build_templates(
    table_format: TableFormat, column_names: list[str], column_indices: dict[str, int], delimiter: str
) -> list[str]:
    """Build one row template for each combination of cell templates."""
    cells: dict[int, Sequence[str]] = {index: ["{" + name + "}"] for name, index in column_indices.items()}
    template_columns = {name: name for name in table_format.cell_templates}
    for name, index in find_column_indices(column_names, template_columns).items():
        cells[index] = table_format.cell_templates[name]
    alternatives = [cells.get(index, ["{}"]) for index in range(max(cells, default=0) + 1)]
    return [delimiter.join(row) + delimiter for row in itertools.product(*alternatives)]


def _build_layout(
    table_format: TableFormat, header: str, column_names: list[str], delimiter: str
) -> TableLayout | None:
    """Build the layout of the table under `header`, or return None if `table_format` does not match."""
    stripped_names = list(map(strip_punctuation, column_names))
    if not all(strip_punctuation(name) in stripped_names for name in table_format.signature):
        return None
    column_indices = _find_field_columns(table_format, column_names)
    templates = _build_templates(table_format, column_names, column_indices, delimiter)
    field_names = set(PLACEHOLDER_PATTERN.findall("".join(templates)))
    if not {"src_ip", "dst_ip"} <= field_names:
        return None
    if delimiter == " " and table_format.is_generic and 2 * len(column_indices) < len(column_names):
        return None  # The line is prose that mentions a source and a destination.

    line_flags = _infer_line_flags(table_format.line_flags, field_names)
    if any(stripped_names[column_indices[name]].endswith("utc") for name in _TIME_FIELDS & {*column_indices}):
        line_flags |= UTC_TIMES
    missing_fields = [name for name, sources in _REQUIRED_FIELDS.items() if not field_names & sources]
    if "action" in missing_fields and line_flags & UNIDIRECTIONAL:
        missing_fields.remove("action")  # The reverse direction gives the outcome.
    if {"dst_port", "action"} & {*missing_fields} and not table_format.allows_missing_columns:
        line_flags |= MISSING_COLUMNS
    row_format = LineFormat((), templates, keywords=table_format.keywords, line_flags=line_flags)
    return TableLayout(
        header,
        column_names,
        row_format,
        missing_fields,
        table_format.footer,
        delimiter,
        field_indices=frozenset(column_indices.values()),
        requires_outcome=not table_format.allows_missing_columns,
    )


def _find_prefix(header: str, table_formats: Sequence[TableFormat]) -> str:
    """Return the first prefix in `table_formats` that `header` starts with, or an empty string."""
    for table_format in table_formats:
        if table_format.prefix and header.startswith(table_format.prefix):
            return table_format.prefix
    return ""


def detect_table_layout(header: str, table_formats: Sequence[TableFormat]) -> TableLayout | None:
    """Return the layout for the first of `table_formats` that matches `header`, or None."""
    if len(header) > _MAX_HEADER_LENGTH or _TIME_OR_ADDRESS_PATTERN.search(header):
        return None
    prefix = _find_prefix(header, table_formats)
    column_text = header.removeprefix(prefix).strip() if prefix else header.strip(" ")
    for delimiter in _DELIMITERS:
        if delimiter not in column_text:
            continue
        column_names = split_header(column_text, delimiter)
        for table_format in table_formats:
            if table_format.prefix != prefix:
                continue
            if layout := _build_layout(table_format, header, column_names, delimiter):
                return layout
    return None
