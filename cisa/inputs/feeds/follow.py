"""A feed that follows a log file across rotations and restarts, reading every line exactly once.

The same scan runs at start-up and whenever the path stops referring to the content being read: it looks for
every saved position in the file and its rotated copies, and reads in full the copies modified since the
last read.
"""

import os
import re
import time
from collections import deque
from pathlib import Path
from typing import Any

from cisa.errors import CisaError
from cisa.inputs.feeds.logfile import COMPRESSED_SUFFIXES, READ_ERRORS, FilePosition, LogFile
from cisa.inputs.feeds.stream import ReaderFactory, TextStream
from cisa.inputs.reader import InputStats
from cisa.records import Records

GRACE_SECONDS = 30.0  # a writer may keep appending to the renamed file until it is signalled to reopen
_POLL_INTERVAL_SECONDS = 0.1
MAX_UNREAD_COPIES = 64  # all of them are open at once
_MAX_READ_COPIES = 8  # searched for a saved position
_ROTATION_SUFFIX_PATTERN = r"[._-](\d[\d._:T-]*|old)"
_COMPRESSION_SUFFIX_PATTERN = "|".join(map(re.escape, COMPRESSED_SUFFIXES))


def _find_rotated_copies(path: Path) -> list[tuple[int, Path]]:
    """Return (mtime_ns, path) of files like `ufw.log.1`, `ufw.log-20240101.gz`, `ufw.1.log`, newest first."""
    mtime_by_path = {}
    for original in {path, path.resolve()}:
        stem = re.escape(original.stem)
        suffix = re.escape(original.suffix)
        pattern = re.compile(
            rf"{stem}({suffix}({_ROTATION_SUFFIX_PATTERN})?|{_ROTATION_SUFFIX_PATTERN}{suffix})"
            rf"({_COMPRESSION_SUFFIX_PATTERN})?"
        )
        for copy in original.parent.glob("*"):
            is_being_compressed = (
                copy.suffix in COMPRESSED_SUFFIXES
                and copy.with_suffix("").exists()
                and copy.stem != original.name
            )
            is_rotated_copy = pattern.fullmatch(copy.name) and copy != original
            if is_rotated_copy and not is_being_compressed and copy.is_file():
                mtime_by_path[copy.resolve()] = copy.stat().st_mtime_ns
    mtime_by_path.pop(path.resolve(), None)
    return sorted(((mtime_ns, copy) for copy, mtime_ns in mtime_by_path.items()), reverse=True)


class FollowFeed:
    """A `Feed` that reads the log at `path`, resuming at `position` if a previous feed saved one."""

    supports_backpressure = True

    def __init__(self, path: str | Path, make_reader: ReaderFactory, position: Any = None) -> None:
        self._path = Path(path).absolute()
        self._make_reader = make_reader
        self.name = f"follow:{self._path}"
        self.stats = InputStats()
        self._open_files: list[LogFile] = []  # oldest first
        self._current_file: LogFile | None = None
        # Positions that have not yet been located in a file.
        self._unmatched_positions: list[FilePosition] = list(position["open"]) if position else []
        self._finished_positions = deque[FilePosition](
            position["finished"] if position else (), _MAX_READ_COPIES
        )
        # A rotated copy last modified at or before this time is skipped, unless it matches a position.
        self._last_read_mtime_ns = 0
        try:
            if position:
                self._last_read_mtime_ns = position["written"]
            elif copies := _find_rotated_copies(self._path):
                self._last_read_mtime_ns, _ = copies[0]
            if self._path.exists() and not self._path.is_file():
                raise CisaError(f"cannot follow {path}: not a regular file")
            self._scan_files()
        except READ_ERRORS as error:
            self.close()
            raise CisaError(f"cannot follow {path}: {getattr(error, 'strerror', None) or error}") from None
        self._missing_warning = f"{path} does not exist; waiting for it"
        self._open_warning = ""
        self.stats.set_condition(self._missing_warning, is_active=not self._current_file)

    def poll_batch(self, timeout: float) -> Records | None:
        deadline = time.monotonic() + timeout
        while (records := self._poll_once()) is None:
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                break
            time.sleep(min(remaining_seconds, _POLL_INTERVAL_SECONDS))
        return records

    def _poll_once(self) -> Records | None:
        """Return the next batch without blocking, and rescan the files if the log was rotated."""
        records = None
        open_warning = ""
        try:
            file = self._current_file
            if file and file.was_modified_before_first_read() and self._is_at_path(file):
                self._close_file(file)
                self._current_file = None
            records = self._read_batch()
            if records is None and self._has_rotated():
                self._scan_files()
                records = self._read_batch()
        except READ_ERRORS as error:
            open_warning = f"cannot open {self._path}: {getattr(error, 'strerror', None) or error}"
        if open_warning != self._open_warning:
            self.stats.set_condition(self._open_warning, is_active=False)
            self.stats.set_condition(open_warning, is_active=bool(open_warning))
            self._open_warning = open_warning
        if self._current_file:
            self.stats.set_condition(self._missing_warning, is_active=False)
        return records

    def _read_batch(self) -> Records | None:
        """Read from the oldest file that has data. Close a rotated file once idle for `GRACE_SECONDS`."""
        for file in self._open_files:
            is_current = file is self._current_file
            try:
                file_stat = file.get_stat()
                if (records := file.read_batch()) is not None:
                    return records
                if is_current and file.was_rewritten():
                    continue
                if file_stat.st_size:
                    self._last_read_mtime_ns = max(self._last_read_mtime_ns, file_stat.st_mtime_ns)
                if is_current or time.monotonic() - file.last_growth_time < GRACE_SECONDS:
                    continue
            except READ_ERRORS as error:
                self.stats.add_warning(f"cannot read {file.path} to its end: {error}")
                if is_current:
                    continue
            records = file.flush_partial_line()
            self._finished_positions.append(file.get_position())
            self._close_file(file)
            return records
        return None

    def _is_at_path(self, file: LogFile) -> bool:
        """Return whether the followed path still refers to the inode of `file`."""
        return self._path.is_file() and os.path.samestat(self._path.stat(), file.get_stat())

    def _has_rotated(self) -> bool:
        if not self._path.is_file():
            return False
        file = self._current_file
        return file is None or not self._is_at_path(file) or file.was_rewritten()

    def _close_file(self, file: LogFile) -> None:
        self._open_files.remove(file)
        file.close()

    def _scan_files(self) -> None:
        """Open the followed path and every rotated copy that has unread lines."""
        if self._current_file and self._current_file.was_rewritten():
            self._unmatched_positions.append(self._current_file.get_position())
            self._close_file(self._current_file)
        elif self._current_file:
            self._current_file.last_growth_time = time.monotonic()
        self._current_file = None
        self._unmatched_positions = [position for position in self._unmatched_positions if position["offset"]]
        insertion_index = len(self._open_files)
        if self._path.is_file():
            self._current_file = self._open_file(self._path, has_new_data=True)
        for mtime_ns, copy in self._select_rotated_copies():
            has_new_data = mtime_ns > self._last_read_mtime_ns
            if not (self._unmatched_positions or has_new_data):
                continue
            try:
                if file := self._open_file(copy, has_new_data):
                    self._open_files.remove(file)
                    self._open_files.insert(insertion_index, file)
            except READ_ERRORS as error:
                self.stats.add_warning(f"cannot read {copy}: {error}")
        if self._unmatched_positions:
            self.stats.add_warning(
                f"{self._path} was truncated or replaced and no copy was found; any unread lines are lost"
            )
            self._unmatched_positions.clear()

    def _select_rotated_copies(self) -> list[tuple[int, Path]]:
        """Return the copies that were modified since the last read and a few older ones, newest first."""
        copies = _find_rotated_copies(self._path)
        unread_count = sum(mtime_ns > self._last_read_mtime_ns for mtime_ns, _ in copies)
        if unread_count > MAX_UNREAD_COPIES:
            self.stats.add_warning(
                f"{self._path} has {unread_count} unread rotated copies; the oldest "
                f"{unread_count - MAX_UNREAD_COPIES} are skipped, so read them with `cisa analyze`"
            )
            return copies[:MAX_UNREAD_COPIES]
        return copies[: unread_count + len(self._unmatched_positions) + _MAX_READ_COPIES]

    def _open_file(self, path: Path, has_new_data: bool) -> LogFile | None:
        """Open `path` and seek to the first saved position that it matches.

        Return None for a rotated copy that is already open or has no unread lines.
        """
        path_stat = path.stat()
        for file in self._open_files:
            if os.path.samestat(path_stat, file.get_stat()):
                return file if path == self._path else None
        file = LogFile(path, TextStream(self._make_reader, self.stats))
        candidate_positions = [
            *self._unmatched_positions,
            *(open_file.get_position() for open_file in self._open_files),
            *self._finished_positions,
        ]
        try:
            matched_position = next(filter(file.seek_to_position, candidate_positions), None)
        except READ_ERRORS:
            file.close()
            raise
        if matched_position in self._unmatched_positions:
            self._unmatched_positions.remove(matched_position)
        elif path != self._path and (matched_position or not has_new_data):
            file.close()
            return None
        self._open_files.append(file)
        return file

    def get_position(self) -> dict[str, Any]:
        return {
            "open": self._unmatched_positions + [file.get_position() for file in self._open_files],
            "finished": list(self._finished_positions),
            "written": self._last_read_mtime_ns,
        }

    def close(self) -> None:
        for file in list(self._open_files):
            self._close_file(file)
