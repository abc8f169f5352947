"""Labels in a log's own column or JSON key, taken from the lines and the header that its reader parsed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from cisa.columns import find_column_indices, split_header
from cisa.errors import CisaError
from cisa.features.connections.columns import Column
from cisa.inputs.formats import Formats
from cisa.inputs.logs.headers import TableLayout
from cisa.inputs.logs.text import ParsedLines
from cisa.inputs.merge import FileSet
from cisa.learning.data.columnar import encode_text_column
from cisa.learning.data.delimited import NULL_VALUES
from cisa.learning.data.kdd import LABEL, LABEL_NAMES
from cisa.learning.data.traffic import MAX_CONNECTIONS, find_nearest_records
from cisa.records import Records, RecordType, concatenate_rows, take_rows

MAX_LOG_LABELS = 1000
_NULL_LABELS = [*NULL_VALUES, "(empty)", "Unknown", "unknown"]
# IoT-23 appends its label columns to Zeek's last cell with this separator.
_SUBCELL_SEPARATOR = "   "


def _find_label_position(table: TableLayout, label_names: Sequence[str]) -> tuple[int, int] | None:
    """Return the column index of the label and its index within that cell, or None if `table` has none."""
    positions = []
    names = []
    for column_index, column_name in enumerate(table.column_names):
        if column_index not in table.field_indices:
            for subcell_index, name in enumerate(column_name.strip().split(_SUBCELL_SEPARATOR)):
                positions.append((column_index, subcell_index))
                names.append(name)
    index = find_column_indices(names, dict.fromkeys(label_names, LABEL)).get(LABEL)
    return None if index is None else positions[index]


def _extract_cells(lines: pl.Series, delimiter: str, column_index: int) -> pl.Series:
    """Return one cell of each line. Only lines with quotes or padded delimiters need the CSV parser."""
    cells = lines.str.split(delimiter).list.get(column_index, null_on_oob=True)
    needs_parser = lines.str.contains('"', literal=True) | (delimiter == " ")
    rows = (split_header(line.strip(" "), delimiter) for line in lines.filter(needs_parser))
    parsed_cells = [row[column_index] if column_index < len(row) else None for row in rows]
    return cells.scatter(needs_parser.arg_true(), pl.Series(parsed_cells, dtype=pl.String))


def _extract_json_labels(lines: pl.Series, label_names: Sequence[str]) -> pl.Series:
    labels = pl.repeat(None, len(lines), dtype=pl.String, eager=True)
    for name in label_names:
        for key in dict.fromkeys((name, name.capitalize(), name.upper())):
            if "'" not in key and lines.str.contains(f'"{key}"', literal=True).any():
                labels = labels.fill_null(lines.str.json_path_match(f"$['{key}']"))
    return labels


class _LabelCollector:
    """A `LineObserver` that retains each labelled record and its label."""

    def __init__(self, label_names: Sequence[str]) -> None:
        self.record_chunks: list[Records] = []
        self.label_chunks: list[pl.Series] = []
        self._label_names = label_names

    def add_lines(self, parsed: ParsedLines) -> None:
        text = parsed.text.data
        line_texts = [str(text[start:end], "utf-8", "replace") for start, end in parsed.line_spans.tolist()]
        lines = pl.Series(line_texts, dtype=pl.String)
        if parsed.table is None:
            labels = _extract_json_labels(lines, self._label_names)
        elif position := _find_label_position(parsed.table, self._label_names):
            column_index, subcell_index = position
            cells = _extract_cells(lines, parsed.table.delimiter, column_index).str.strip_chars()
            labels = cells.str.split(_SUBCELL_SEPARATOR).list.get(subcell_index, null_on_oob=True)
        else:
            return
        labels = labels.str.strip_chars()
        indices = (~labels.is_in(_NULL_LABELS)).arg_true()
        if len(indices):
            self.record_chunks.append(take_rows(parsed.records, indices.to_numpy()))
            self.label_chunks.append(labels.gather(indices))


def read_log_files(paths: Sequence[str], formats: Formats) -> None:
    """Parse each log in `paths` without retaining its records. Raise `CisaError` above `MAX_CONNECTIONS`."""
    file_set = FileSet(paths, formats)
    record_count = 0
    for file in file_set.files:
        for records in file.iter_batches():
            if records["form"][0] < RecordType.LOGGED:
                break  # The packets of a capture have no label and are not retained, so no limit applies.
            record_count += len(records)
            if record_count > MAX_CONNECTIONS:
                raise CisaError(f"{file.name}: more than {MAX_CONNECTIONS:,} records; use a part of the logs")


def read_labels_from_logs(
    paths: Sequence[str], formats: Formats, connections: Records, label_column: str | None = None
) -> Column | None:
    """Label `connections` from the logs in `paths`. Return None if they have no labels.

    `label_column` names the column or JSON key. By default it is the first of `LABEL_NAMES`.
    """
    collector = _LabelCollector([label_column] if label_column else LABEL_NAMES)
    read_log_files(paths, replace(formats, line_observer=collector.add_lines))
    if not collector.label_chunks:
        return None
    labels = pl.concat(collector.label_chunks)
    if (label_count := labels.n_unique()) > MAX_LOG_LABELS:
        raise CisaError(f"{paths[0]}: {label_count:,} distinct labels exceed the limit of {MAX_LOG_LABELS:,}")
    label_codes, categories = encode_text_column(labels)
    labelled_records = concatenate_rows(collector.record_chunks)
    indices = find_nearest_records(connections, labelled_records)
    # Require equal times, so that an unlabelled line does not get the label of an adjacent line.
    has_label = (indices >= 0) & (labelled_records["time"][indices] == connections["time"])
    return Column(np.where(has_label, label_codes[indices], np.nan), categories)
