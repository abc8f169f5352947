"""Replay of a file into the daemon: with backpressure, or at a fixed rate like a network link."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from cisa.errors import CisaError
from cisa.inputs.files import STDIN, InputFile
from cisa.inputs.formats import Formats
from cisa.inputs.reader import InputStats
from cisa.records import Records, create_empty_records

_BLOCK_BYTES = 2 << 20
_BATCH_INTERVAL_SECONDS = 0.02  # between rate-limited batches


class ReplayFeed:
    """A `Feed` that replays `path` at `rate` records per second, or unthrottled if `rate` is None."""

    def __init__(self, path: str, formats: Formats, rate: float | None, position: Any) -> None:
        self.name = f"replay:{path}"
        self.supports_backpressure = rate is None
        self._file = InputFile(path, formats)
        self._batches = self._file.iter_batches(_BLOCK_BYTES)
        self._unsent = next(self._batches, create_empty_records())
        if self._file.error:
            raise CisaError(self._file.error)
        self._file_identity = None if path == STDIN else [self._file.size, Path(path).stat().st_mtime_ns]
        can_resume = position and self._file_identity and position["file"] == self._file_identity
        self._skip_count = position["sent"] if can_resume else 0
        self._rate = rate
        self._consumed_count = 0
        self._start_time: float | None = None
        self._next_record_time = 0.0

    @property
    def stats(self) -> InputStats:
        """The file's counters, excluding records that are decoded but not yet delivered."""
        file_stats = self._file.stats
        sent_count = max(0, self._consumed_count - self._skip_count)
        return replace(file_stats, read=sent_count)

    def poll_batch(self, timeout: float) -> Records | None:
        if not len(self._unsent):
            self._unsent = next(self._batches, self._unsent)
        if not len(self._unsent):
            time.sleep(timeout)
            return None
        is_skipping = self._consumed_count < self._skip_count
        if is_skipping:
            record_count = self._skip_count - self._consumed_count
        elif self._rate:
            record_count = self._wait_for_due_records()
        else:
            record_count = len(self._unsent)
        batch = self._unsent[:record_count]
        self._unsent = self._unsent[record_count:]
        self._consumed_count += len(batch)
        return create_empty_records() if is_skipping else batch

    def get_batch_age(self) -> float:
        return max(0.0, time.monotonic() - self._next_record_time) if self._start_time else 0.0

    def get_position(self) -> Any:
        return {"file": self._file_identity, "sent": max(self._consumed_count, self._skip_count)}

    def close(self) -> None:
        self._batches.close()

    def _wait_for_due_records(self) -> int:
        """Sleep for one batch interval unless behind schedule. Return the number of records now due."""
        assert self._rate
        self._start_time = self._start_time or time.monotonic()
        sent_count = self._consumed_count - self._skip_count
        self._next_record_time = self._start_time + (sent_count + 1) / self._rate
        if time.monotonic() < self._next_record_time + _BATCH_INTERVAL_SECONDS:
            time.sleep(_BATCH_INTERVAL_SECONDS)
        return max(0, int((time.monotonic() - self._start_time) * self._rate) - sent_count)
