"""Reading of one file, pipe or archive member as batches of records."""

import io
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cisa.errors import CisaError
from cisa.files import Member, UnpackLimitError, open_decompressed
from cisa.inputs.formats import Formats, get_conversion_advice
from cisa.inputs.reader import InputStats
from cisa.records import Records

STDIN = "-"
BLOCK_BYTES = 8 << 20
_MAX_UNCONSUMED_BYTES = 1 << 20  # see `Reader.parse`
_MAGIC_BYTES = 64
NO_TRAFFIC = "no traffic in a recognised format"


class InputFile:
    """A file, an archive's `member`, or standard input if `name` is `STDIN`. A pipe's `size` is None."""

    def __init__(self, name: str, formats: Formats, member: Member | None = None) -> None:
        self.name = "standard input" if name == STDIN else name
        self.stats = InputStats()
        self.bytes_read = 0  # bytes read from the file, before decompression
        self._path = None if name == STDIN else Path(name)
        self._formats = formats
        self._member = member
        self._read_error: str | None = None
        self._is_refused = False
        self._is_empty = True
        try:
            self.size = self._path.stat().st_size if self._path and not self._path.is_fifo() else None
        except OSError as error:
            raise CisaError(f"{name}: {error.strerror}") from None
        if member:
            self.name = f"{name}/{member.name if member.name.isprintable() else ascii(member.name)}"
            self.size = member.size

    @property
    def is_unrecognised(self) -> bool:
        """Whether the file was read without an error, and has no traffic."""
        return not self.stats.read and not self._read_error

    def set_error(self, error: OSError | EOFError) -> None:
        """Record why the file cannot be read to its end."""
        self._is_refused = isinstance(error, UnpackLimitError)
        if isinstance(error, EOFError):
            self._read_error = "the compressed data is cut off"
        else:
            self._read_error = error.strerror or str(error)

    @property
    def error(self) -> str | None:
        """The reason why the file was refused or had no record, or None. Valid after an attempt to read."""
        if self._is_refused:
            return f"{self.name}: {self._read_error}"
        if self.stats.read:
            return None
        if self._is_empty:
            return f"{self.name}: {self._read_error or 'the file is empty'}"
        reasons = (self.stats.first_rejected, *self.stats.warnings)
        reason = next(filter(None, reasons), f"its {self.stats.ignored:,} packets or lines describe none")
        return f"{self.name}: {NO_TRAFFIC} ({reason})"

    def iter_batches(self, block_bytes: int = BLOCK_BYTES) -> Generator[Records]:
        """Yield the records in each `block_bytes` of decompressed data.

        Blocks are always filled, so a pipe or a compressed copy yields the same batches as the plain file.
        """
        if self._is_refused:
            return
        buffer = memoryview(np.empty(block_bytes + _MAX_UNCONSUMED_BYTES, np.uint8))
        with ExitStack() as stack:
            try:
                source: Any = self._member or (
                    stack.enter_context(self._path.open("rb")) if self._path else sys.stdin.buffer
                )
                stream = stack.enter_context(open_decompressed(source))
                modified_time = self._get_modified_time()
            except (OSError, EOFError) as error:
                self.set_error(error)
                return
            filled_bytes = self._fill_buffer(stream, buffer[:block_bytes])
            head = bytes(buffer[: min(filled_bytes, _MAGIC_BYTES)])
            if advice := get_conversion_advice(head):
                self._read_error = advice
                return
            self._is_empty = not filled_bytes
            reader = self._formats.create_reader(head, modified_time)
            self.stats = reader.stats
            final = filled_bytes < block_bytes
            while True:
                try:
                    records, consumed_bytes = reader.parse_records(buffer[:filled_bytes], final)
                except CisaError as error:
                    raise CisaError(f"{self.name}: {error}") from None
                if self._member:
                    self.bytes_read = min(self.bytes_read + consumed_bytes, self._member.size)
                else:
                    self.bytes_read = self.bytes_read + consumed_bytes if self.size is None else source.tell()
                if final:
                    # Release the descriptor before yielding: a merge may hold thousands of files.
                    stack.close()
                if len(records):
                    yield records
                if final:
                    break
                unconsumed_bytes = filled_bytes - consumed_bytes
                buffer[:unconsumed_bytes] = buffer[consumed_bytes:filled_bytes]
                new_bytes = self._fill_buffer(
                    stream, buffer[unconsumed_bytes : unconsumed_bytes + block_bytes]
                )
                filled_bytes = unconsumed_bytes + new_bytes
                final = new_bytes < block_bytes
        if self._read_error:
            self.stats.add_warning(f"{self._read_error}; what came before is used")

    def _get_modified_time(self) -> float:
        if self._member and self._member.modified_time:
            return self._member.modified_time
        return self._path.stat().st_mtime if self._path and self.size is not None else time.time()

    def _fill_buffer(self, stream: io.BufferedIOBase, buffer: memoryview) -> int:
        """Read into `buffer` until it is full, the stream ends or an error occurs. Return the byte count."""
        filled_bytes = 0
        try:
            while filled_bytes < len(buffer) and (byte_count := stream.readinto1(buffer[filled_bytes:])):
                filled_bytes += byte_count
        except (OSError, EOFError) as error:
            self.set_error(error)
        return filled_bytes
