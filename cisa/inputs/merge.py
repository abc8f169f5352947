"""Merging of many files, given in any order, into one stream ordered by time."""

import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cisa.errors import CisaError
from cisa.files import UnpackLimitError, list_archive_members
from cisa.inputs.files import BLOCK_BYTES, NO_TRAFFIC, STDIN, InputFile
from cisa.inputs.formats import Formats
from cisa.records import Array, Records, concatenate_rows, take_rows

_MIN_BLOCK_BYTES = 1 << 18
_MIN_BATCH_RECORDS = 1 << 14
_MIN_TIMESTAMP = -(1 << 62)
_MAX_LISTED_NAMES = 20
_ROTATION_SUFFIX = re.compile(r"[._-][0-9].*")


@dataclass
class _FileCursor:
    """The unconsumed part of an open file's current batch, and the iterator over its later batches."""

    batches: Iterator[Records]
    records: Records
    sort_keys: Array  # running maximum of the timestamps: as the sort key, it preserves the file's order

    @classmethod
    def read_next(cls, batches: Iterator[Records]) -> _FileCursor | None:
        records = next(batches, None)
        return None if records is None else cls(batches, records, np.maximum.accumulate(records["time"]))


def _read_start_time(file: InputFile) -> int:
    """Return the timestamp of the first record in `file`, or `_MIN_TIMESTAMP` if it is unknown."""
    if file.size is None:
        return _MIN_TIMESTAMP  # a pipe can be read only once
    with closing(file.iter_batches(_MIN_BLOCK_BYTES)) as batches:
        first_batch = next(batches, None)
    file.bytes_read = 0
    return _MIN_TIMESTAMP if first_batch is None else int(first_batch["time"][0])


def _coalesce_batches(batches: Iterator[Records]) -> Iterator[Records]:
    """Concatenate small batches, because each batch has a fixed cost downstream."""
    parts = []
    record_count = 0
    for records in batches:
        parts.append(records)
        record_count += len(records)
        if record_count >= _MIN_BATCH_RECORDS:
            yield concatenate_rows(parts)
            parts = []
            record_count = 0
    if parts:
        yield concatenate_rows(parts)


class FileSet:
    """The distinct files in `names`, with directories and archives expanded recursively."""

    def __init__(self, names: Sequence[str], formats: Formats, block_bytes: int = BLOCK_BYTES) -> None:
        """List the files. They are read at most `block_bytes` at a time, which bounds the size of a batch."""
        self._block_bytes = min(block_bytes, BLOCK_BYTES)
        self.files: list[InputFile] = []
        self.paths_from_directories: set[str] = set()
        self._member_names: set[str] = set()
        self._archive_stack = ExitStack()
        weakref.finalize(self, self._archive_stack.close)
        resolved_paths = set()
        for name in names:
            paths = [name]
            if name != STDIN and Path(name).is_dir():
                paths = sorted(str(path) for path in Path(name).rglob("*") if path.is_file())
                self.paths_from_directories.update(paths)
            if not paths:
                raise CisaError(f"{name}: the directory contains no files")
            for file_path in paths:
                if Path(file_path).resolve() not in resolved_paths:
                    resolved_paths.add(Path(file_path).resolve())
                    self.files += self._expand_archive(file_path, formats)

    def _expand_archive(self, name: str, formats: Formats) -> list[InputFile]:
        """Return a file for each member if `name` is an archive, otherwise the file itself."""
        file = InputFile(name, formats)
        members = None
        try:
            if file.size:
                members = list_archive_members(Path(name), self._archive_stack)
        except UnpackLimitError as error:
            file.set_error(error)
        except OSError, EOFError:  # The error recurs, and is reported, when the file is read.
            pass
        if not members:
            return [file]
        files = [InputFile(name, formats, member) for member in members]
        self._member_names.update(file.name for file in files)
        return files

    def _is_skipped(self, file: InputFile) -> bool:
        """Return whether `file` has no traffic, and the user named only its directory or archive."""
        is_implicit = file.name in self.paths_from_directories or file.name in self._member_names
        return is_implicit and file.is_unrecognised

    @property
    def has_failed(self) -> bool:
        """Whether a file that the user named had an error, or a member of it was unreadable."""
        return any(
            file.error and file.name not in self.paths_from_directories and not self._is_skipped(file)
            for file in self.files
        )

    def iter_warnings(self) -> Iterator[str]:
        """Yield the files' errors and warnings after reading, with one line for all skipped files."""
        skipped_files = [file for file in self.files if self._is_skipped(file)]
        is_summarised = len(skipped_files) > 1
        for file in self.files:
            if not file.error:
                yield from (f"{file.name}: {warning}" for warning in file.stats.warnings)
            elif not (is_summarised and self._is_skipped(file)):
                yield file.error
        if is_summarised:
            basenames = (Path(file.name).name for file in skipped_files)
            names = sorted({_ROTATION_SUFFIX.sub("", basename) or basename for basename in basenames})
            if len(names) > _MAX_LISTED_NAMES:
                names[_MAX_LISTED_NAMES:] = ["..."]
            yield f"skipped {len(skipped_files):,} files named {', '.join(names)}: {NO_TRAFFIC}"

    def iter_batches(self) -> Iterator[Records]:
        """Yield the merged records. As a generator, this keeps `self`, and so its archives, alive."""
        if len(self.files) == 1:
            yield from self.files[0].iter_batches(self._block_bytes)
        else:
            yield from _coalesce_batches(self._merge_files())

    def _merge_files(self) -> Iterator[Records]:
        # A file is opened only when the merge reaches its first record, so rotated logs share one buffer.
        unopened = [(_read_start_time(file), file) for file in self.files]
        unopened.sort(key=lambda entry: (entry[0], entry[1].name))
        unopened.reverse()
        active: list[_FileCursor] = []
        while unopened or active:
            watermark = min((int(cursor.sort_keys[-1]) for cursor in active), default=None)
            if unopened and (watermark is None or unopened[-1][0] <= watermark):
                block_bytes = max(self._block_bytes >> len(active), _MIN_BLOCK_BYTES)
                _, file = unopened.pop()
                if first_cursor := _FileCursor.read_next(file.iter_batches(block_bytes)):
                    active.append(first_cursor)
                continue
            assert watermark is not None
            parts = []
            keys = []
            for cursor in active:
                record_count = np.searchsorted(cursor.sort_keys, watermark, side="right")
                parts.append(cursor.records[:record_count])
                keys.append(cursor.sort_keys[:record_count])
                cursor.records = cursor.records[record_count:]
                cursor.sort_keys = cursor.sort_keys[record_count:]
            if len(parts) > 1:
                yield take_rows(concatenate_rows(parts), np.concatenate(keys).argsort(kind="stable"))
            else:
                yield parts[0]
            refilled = (
                cursor if len(cursor.records) else _FileCursor.read_next(cursor.batches) for cursor in active
            )
            active = [cursor for cursor in refilled if cursor is not None]
