"""The journal of the open segment: a JSON header line, then each row as raw bytes whenever it changes."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from cisa.files import replace_atomically
from cisa.records import RECORD, Records, select_fields

MAX_HEADER_BYTES = 1 << 16
READ_BATCH_ROWS = 1 << 14


class _Header(msgspec.Struct):
    start_time: float  # by the wall clock
    fields: list[tuple[str, str]]  # names and numpy types, laid out with alignment


def _read_header(file: BinaryIO) -> tuple[float, np.dtype[np.void]]:
    try:
        header = msgspec.json.decode(file.readline(MAX_HEADER_BYTES), type=_Header)
        dtype = np.dtype(header.fields, align=True)
    except (msgspec.DecodeError, TypeError) as error:
        raise ValueError(f"invalid journal header: {error}") from None
    if not dtype.itemsize or dtype.hasobject:
        raise ValueError(f"invalid journal header: unsupported fields {header.fields}")
    return header.start_time, dtype


def read_start_time(path: Path) -> float:
    """Return the start time of the journal at `path`. Raise `ValueError` if its header is corrupt."""
    with path.open("rb") as file:
        return _read_header(file)[0]


def iter_saved_rows(path: Path) -> Iterator[Records]:
    """Yield the rows of the journal at `path`, without a tail that a crash truncated or left as zeros."""
    with path.open("rb") as file:
        _, dtype = _read_header(file)
        while data := file.read(READ_BATCH_ROWS * dtype.itemsize):
            rows = select_fields(np.frombuffer(data, dtype, len(data) // dtype.itemsize), RECORD)
            yield rows[rows["count"] > 0]


class Journal:
    def __init__(self, path: Path, start_time: float, rows: Records) -> None:
        """Create or replace the file at `path`, with `rows` as its content."""
        self.path = path
        header = _Header(start_time, [(name, RECORD[name].str) for name in RECORD.names or ()])
        with replace_atomically(path) as file:
            file.write(msgspec.json.encode(header) + b"\n")
            file.write(rows.view(np.uint8).data)
            self.byte_count = file.tell()

    def append_rows(self, rows: Records) -> None:
        """Append `rows`. After an `OSError`, the next call overwrites whatever was partly written."""
        with self.path.open("r+b") as file:
            file.seek(self.byte_count)
            file.write(rows.view(np.uint8).data)
        self.byte_count += rows.nbytes
