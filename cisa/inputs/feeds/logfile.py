"""An open log file, with a read position that stays valid after a rename, copy or compression."""

import hashlib
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cisa.files import open_decompressed
from cisa.inputs.feeds.stream import BATCH_BYTES, TextStream
from cisa.records import Records

type FilePosition = dict[str, Any]

READ_ERRORS = (OSError, EOFError)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_TAIL_BYTES = 1024  # a position is identified by the bytes before it, because inode numbers are reused


def _hash_tail(tail: bytes) -> str:
    return hashlib.sha256(tail).hexdigest()


class LogFile:
    """A plain or compressed file that is parsed incrementally through `stream`."""

    def __init__(self, path: Path, stream: TextStream) -> None:
        self.path = path
        self._stream = stream
        self._is_compressed = path.suffix in COMPRESSED_SUFFIXES
        self._file: Any = path.open("rb", buffering=-1 if self._is_compressed else 0)
        self._content: Any = None if self._is_compressed else self._file  # opened by `_seek_content`
        self._content_stack = ExitStack()
        self._offset = 0  # of the first byte that has not been parsed
        self._tail = b""  # up to `_TAIL_BYTES` bytes before `_offset`
        self._initial_mtime_ns = self.get_stat().st_mtime_ns
        self.last_growth_time = time.monotonic()

    def get_stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def _seek_content(self, offset: int) -> None:
        """Seek to `offset` in the decompressed content."""
        if not self._is_compressed:
            self._file.seek(offset)
            return
        self._content_stack.close()
        self._file.seek(0)
        self._content = self._content_stack.enter_context(open_decompressed(self._file))
        while offset and (skipped_data := self._content.read(min(offset, BATCH_BYTES))):
            offset -= len(skipped_data)

    def get_position(self) -> FilePosition:
        return {
            "offset": self._offset,
            "tail": _hash_tail(self._tail),
            "reader": self._stream.reader.get_state(),
        }

    def seek_to_position(self, position: FilePosition) -> bool:
        """Resume at `position` if the file's content matches it, and return whether it does.

        Offset 0 is never a match, because it exists in every file.
        """
        offset = position["offset"]
        self._seek_content(max(offset - _TAIL_BYTES, 0))
        tail = self._content.read(min(offset, _TAIL_BYTES))
        if not offset or _hash_tail(tail) != position["tail"]:
            self._seek_content(0)
            return False
        self._offset = offset
        self._tail = tail
        self._stream.reader.restore_state(position["reader"])
        return True

    def was_rewritten(self) -> bool:
        """Return whether the bytes last read have changed, even if the file has since grown past them."""
        if self._is_compressed:
            return False
        expected = self._tail + self._stream.pending
        actual = os.pread(self._file.fileno(), len(expected), self._offset - len(self._tail))
        return actual != expected

    def was_modified_before_first_read(self) -> bool:
        """Return whether the file changed with nothing read, when `was_rewritten` misses a truncation."""
        if self._offset or self._stream.pending:
            return False
        return self.get_stat().st_mtime_ns != self._initial_mtime_ns

    def read_batch(self) -> Records | None:
        """Return the next batch, or None at the end of the file or if the file was rewritten."""
        if self._content is None:
            self._seek_content(0)
        data = self._content.read(BATCH_BYTES)
        if not data or self.was_rewritten():
            return None
        self.last_growth_time = time.monotonic()
        return self._parse_chunk(data, final=False)

    def flush_partial_line(self) -> Records:
        """Parse a final line that has no trailing newline."""
        return self._parse_chunk(b"", final=True)

    def _parse_chunk(self, data: bytes, final: bool) -> Records:
        """Parse `data` and advance the position past the bytes that the reader consumed."""
        buffer = self._stream.pending + data
        records = self._stream.parse_chunk(data, final)
        consumed_bytes = len(buffer) - len(self._stream.pending)
        self._offset += consumed_bytes
        consumed_tail = buffer[max(consumed_bytes - _TAIL_BYTES, 0) : consumed_bytes]
        self._tail = (self._tail + consumed_tail)[-_TAIL_BYTES:]
        return records

    def close(self) -> None:
        self._content_stack.close()
        self._file.close()
