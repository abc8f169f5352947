"""Reading of delimited text files, optionally compressed, into typed columns."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import polars as pl

from cisa.errors import CisaError
from cisa.files import open_decompressed

MAX_BYTES = 1 << 30
MAX_ROWS = 10_000_000
MAX_CELLS = 250_000_000
MAX_COLUMNS = 512
SAMPLE_BYTES = 1 << 18
MAX_SAMPLE_LINES = 1000
NULL_VALUES = ["", "-", "?", "NA", "N/A", "n/a", "null"]
# These names cannot collide with a file's columns, because `normalize_column_name` replaces spaces.
LINE_NUMBER = "line number"
_PARSE_ERROR = "parse error"
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


@contextmanager
def _open_table(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file, open_decompressed(file) as stream:
            yield stream
    except (OSError, EOFError) as error:
        raise CisaError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def validate_size(paths: Sequence[Path], column_count: int) -> None:
    """Raise `CisaError` if the tables in `paths` together exceed a limit. This takes constant memory."""
    max_row_count = min(MAX_ROWS, MAX_CELLS // max(column_count, 1))
    byte_count = 0
    row_count = -len(paths)  # excludes the headers
    for path in paths:
        with _open_table(path) as stream:
            while chunk := stream.read(SAMPLE_BYTES):
                byte_count += len(chunk)
                row_count += chunk.count(b"\n") or chunk.count(b"\r")
                if byte_count > MAX_BYTES:
                    raise CisaError(f"{path}: the data is larger than 1 GiB; use a part of it")
                if row_count > max_row_count:
                    raise CisaError(
                        f"{path}: more than {max_row_count:,} rows, the limit for {column_count} columns;"
                        " use a part of the data"
                    )


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    """Return up to `max_bytes` of decompressed text, without a BOM and with CR-only line ends converted."""
    with _open_table(path) as stream:
        data = stream.read(max_bytes).removeprefix(codecs.BOM_UTF8)
    return data if b"\n" in data else data.replace(b"\r", b"\n")


def normalize_column_name(text: str) -> str:
    return "_".join(text.lower().split())


def is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class CsvLayout:
    """The layout of a delimited file, detected from its first lines."""

    path: Path
    separator: str
    preamble_line_count: int  # titles, comments and blank lines above the table
    sample_rows: list[list[str]]  # the first rows of the table
    is_binary: bool = False

    @property
    def header(self) -> list[str]:
        """The first row as normalised column names."""
        return [normalize_column_name(cell) for cell in self.sample_rows[0]] if self.sample_rows else []

    def find_numeric_columns(self) -> list[str]:
        """Return the columns in which most non-null sample values are numbers."""
        votes: Counter[str] = Counter()
        for row in self.sample_rows[1:]:
            for name, cell in zip(self.header, row, strict=False):
                if cell not in NULL_VALUES:
                    votes[name] += 1 if is_number("".join(cell.split())) else -1
        return [name for name in votes if votes[name] > 0]

    def read_rows(
        self, names: Sequence[str], numeric_names: Collection[str], *, has_header: bool
    ) -> pl.DataFrame:
        """Read the non-empty rows and add a `LINE_NUMBER` column.

        `names` has one entry per column of the file, "" to skip that column. Missing values become null.
        """
        selected_names = [name for name in names if name]
        if duplicates := [name for name, count in Counter(selected_names).items() if count > 1]:
            raise CisaError(f"{self.path}: more than one column is named {duplicates[0]!r}")
        if len(selected_names) > MAX_COLUMNS:
            raise CisaError(f"{self.path}: {len(selected_names)} columns exceed the limit of {MAX_COLUMNS}")
        validate_size([self.path], len(names))
        skipped_line_count = self.preamble_line_count + (1 if has_header else 0)
        cells = pl.scan_csv(
            read_bytes(self.path),
            has_header=False,
            separator=self.separator,
            skip_lines=skipped_line_count,
            schema={name or f"unnamed {index}": pl.String for index, name in enumerate(names)},
            missing_columns="insert",
            encoding="utf8-lossy",
            raise_if_empty=False,
        )
        text = pl.col(selected_names).str.strip_chars()
        rows = (
            cells.with_row_index(LINE_NUMBER, offset=skipped_line_count + 1)
            .select(LINE_NUMBER, pl.when(~text.is_in(NULL_VALUES)).then(text))
            .filter(pl.any_horizontal(pl.col(selected_names).is_not_null()))
        )
        return self._parse_numbers(rows, [name for name in selected_names if name in numeric_names])

    def _parse_numbers(self, rows: pl.LazyFrame, numeric_names: list[str]) -> pl.DataFrame:
        """Collect `rows` with `numeric_names` cast to floats. Raise `CisaError` for the first bad value."""
        parsed_columns = []
        error_messages = [pl.lit(None, pl.String)]
        sample_cells = (cell for row in self.sample_rows for cell in row)
        has_decimal_commas = self.separator == ";" and any(map(_DECIMAL_COMMA.fullmatch, sample_cells))
        for name in numeric_names:
            raw_text = pl.col(name)
            text = raw_text.str.replace(",", ".", literal=True) if self.separator == ";" else raw_text
            parsed = text.cast(pl.Float64, strict=False)
            parsed_columns.append(parsed)
            prefix = pl.lit(f"{name} is not a number: ")
            error_messages.append(pl.when(parsed.is_null()).then(prefix + raw_text))
            if has_decimal_commas:
                prefix = pl.lit(f"{name} has a point among decimal commas; remove thousands marks: ")
                has_point = raw_text.str.contains(".", literal=True)
                error_messages.append(pl.when(has_point).then(prefix + raw_text))
        first_error = pl.coalesce(error_messages).alias(_PARSE_ERROR)
        try:
            frame = rows.with_columns(*parsed_columns, first_error).collect(engine="streaming")
        except pl.exceptions.PolarsError as error:
            raise CisaError(f"{self.path}: {str(error).splitlines()[0]}") from None
        errors = frame.select(LINE_NUMBER, _PARSE_ERROR).drop_nulls()
        if not errors.is_empty():
            line_number, message = errors.row(0)
            raise CisaError(f"{self.path}: line {line_number}: {message[:100]}")
        return frame.drop(_PARSE_ERROR)


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that occurs in the most lines. A comma loses ties: it may be a decimal mark."""
    return max(",;\t|", key=lambda separator: (sum(separator in line for line in lines), separator in ";\t"))


def detect_csv_layout(path: Path) -> CsvLayout:
    """Detect the separator and the first table row from the first `SAMPLE_BYTES` of `path`."""
    data = read_bytes(path, SAMPLE_BYTES)
    if b"\0" in data:
        return CsvLayout(path, ",", 0, [], is_binary=True)
    lines = data.decode(errors="replace").split("\n")
    if len(data) == SAMPLE_BYTES:
        lines.pop()  # The last line may be truncated.
    lines = lines[:MAX_SAMPLE_LINES]
    separator = _detect_separator(lines)
    try:
        rows = [next(csv.reader([line.strip("\r")], delimiter=separator), []) for line in lines]
    except csv.Error:
        return CsvLayout(path, separator, 0, [])
    rows = [[cell.strip() for cell in row] for row in rows]
    cell_counts = [sum(map(bool, row)) for row in rows]
    if not any(cell_counts):
        raise CisaError(f"{path}: the file is empty")
    # The table starts at the first row with more than half the modal number of non-empty cells.
    modal_count, _ = Counter(filter(None, cell_counts)).most_common(1)[0]
    first_row = next(index for index, count in enumerate(cell_counts) if 2 * count > modal_count)
    return CsvLayout(path, separator, first_row, [row for row in rows[first_row:] if any(row)])
