"""Incremental parsing of live text, whose chunks need not end at a line boundary."""

import time
from collections.abc import Callable
from dataclasses import replace

from cisa.inputs.logs.text import TextReader
from cisa.inputs.reader import InputStats
from cisa.records import SECOND, Records

type ReaderFactory = Callable[[], TextReader]

BATCH_BYTES = 2 << 20


class TextStream:
    """A text reader with a buffer for the incomplete last line."""

    def __init__(self, make_reader: ReaderFactory, stats: InputStats) -> None:
        self.reader = make_reader()
        self.reader.stats = stats
        self.pending = b""

    def parse_chunk(self, data: bytes, final: bool = False) -> Records:
        """Parse the pending bytes followed by `data`. `final` marks the end of the stream."""
        self.reader.timestamp_defaults = replace(
            self.reader.timestamp_defaults, reference=int(time.time() * SECOND)
        )
        data = self.pending + data
        records, consumed_bytes = self.reader.parse_records(memoryview(data), final)
        self.pending = data[consumed_bytes:]
        return records
