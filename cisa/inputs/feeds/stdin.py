"""A feed of lines piped to the daemon, for example from `journalctl -f`."""

import os
import select
import sys
import time

from cisa.errors import CisaError
from cisa.inputs.feeds.stream import BATCH_BYTES, ReaderFactory, TextStream
from cisa.inputs.reader import InputStats
from cisa.records import Records


class StdinFeed:
    """A `Feed` on standard input. After end of file, every poll returns None."""

    name = "stdin"
    supports_backpressure = True

    def __init__(self, make_reader: ReaderFactory) -> None:
        if sys.stdin is None:
            raise CisaError("standard input is closed")
        self.stats = InputStats()
        self.has_ended = False
        self._descriptor = sys.stdin.fileno()
        self._stream = TextStream(make_reader, self.stats)

    def poll_batch(self, timeout: float) -> Records | None:
        if self.has_ended:
            time.sleep(timeout)
            return None
        chunks: list[bytes] = []
        remaining_bytes = BATCH_BYTES
        while remaining_bytes and not self.has_ended:
            readable, _, _ = select.select([self._descriptor], [], [], 0 if chunks else timeout)
            if not readable:
                break
            chunks.append(os.read(self._descriptor, remaining_bytes))
            remaining_bytes -= len(chunks[-1])
            self.has_ended = not chunks[-1]
        if self.has_ended:
            self.stats.set_condition("standard input has ended", is_active=True)
        return self._stream.parse_chunk(b"".join(chunks), self.has_ended) if chunks else None

    def get_position(self) -> None:
        return None

    def close(self) -> None:
        """Do nothing: the process owns the descriptor."""
