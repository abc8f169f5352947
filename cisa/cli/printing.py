"""Tables and JSON Lines on standard output."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from tempfile import SpooledTemporaryFile
from typing import Any

import msgspec
import typer

lazy from cisa.incidents.verdicts import Classification

_LINES_PER_WRITE = 1000
_MAX_SPOOL_MEMORY_BYTES = 1 << 20
_COLUMN_GAP = 2
_MIN_WRAP_WIDTH = 30  # a narrower last column moves to lines of its own
_CONTINUATION_INDENT = "    "
_COLOR_BY_SEVERITY = {"high": "red", "medium": "yellow"}


class RowSpool:
    """Rows of text that are written once and then read, in a temporary file if there are many."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES)  # noqa: SIM115
        self.row_count = 0

    def append_row(self, row: Iterable[object]) -> list[str]:
        """Store and return the cells of `row` as strings."""
        cells = [str(cell) for cell in row]
        self._file.write(json.dumps(cells).encode() + b"\n")  # unlike msgspec, it accepts surrogates
        self.row_count += 1
        return cells

    def drain_rows(self) -> Iterator[list[str]]:
        with self._file as file:
            file.seek(0)
            yield from map(json.loads, file)


def print_json_lines(items: Iterable[Any]) -> None:
    encoder = msgspec.json.Encoder()
    for batch in batched(items, _LINES_PER_WRITE, strict=False):
        sys.stdout.buffer.write(encoder.encode_lines(batch))


def format_class(classification: Classification) -> str:
    """Format the class of a verdict or an opinion with its modifiers, as in `ip_scan (slow)`."""
    label = classification["class"]
    modifiers = ", ".join(classification["modifiers"])
    return f"{label} ({modifiers})" if modifiers else label


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. On a terminal the last column wraps; in a pipe each row stays on one line."""
    spool = RowSpool()
    widths = [0] * (len(header) - 1)
    for row in chain([header], rows):
        cells = spool.append_row(row)
        widths = [max(width, len(cell) + _COLUMN_GAP) for width, cell in zip(widths, cells, strict=False)]
    indent = sum(widths)
    is_terminal = sys.stdout.isatty()
    terminal_width = shutil.get_terminal_size().columns
    for *leading_cells, last_cell in spool.drain_rows():
        padded_cells = [cell.ljust(width) for cell, width in zip(leading_cells, widths, strict=True)]
        if is_terminal:
            padded_cells = [
                typer.style(cell, fg=_COLOR_BY_SEVERITY.get(cell.strip())) for cell in padded_cells
            ]
            last_cell = _wrap_cell(last_cell, indent, terminal_width)
        print(*padded_cells, last_cell, sep="")


def _wrap_cell(text: str, indent: int, terminal_width: int) -> str:
    """Wrap `text`, which starts at column `indent`, to `terminal_width`."""
    available_width = terminal_width - indent
    if available_width >= _MIN_WRAP_WIDTH:
        return ("\n" + " " * indent).join(textwrap.wrap(text, available_width))
    if len(text) > available_width:
        paragraph = textwrap.fill(text, terminal_width - len(_CONTINUATION_INDENT))
        return "\n" + textwrap.indent(paragraph, _CONTINUATION_INDENT)
    return text
