"""Scanning of one block of text by several threads, with the same result as a sequential scan.

The scanner's state carries over from line to line, so a thread speculates: it starts from the state at the
start of the block, and first scans the lines just before its segment. If the sequential scan reaches the
segment in an equivalent state, it takes the thread's result. Otherwise it scans the segment itself.
"""

from collections import deque
from concurrent.futures import Future, wait
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cisa.compiled.threads import get_thread_count, submit_call
from cisa.inputs.logs.fields import PARSED_LINE
from cisa.inputs.logs.scanner.grammar import Grammar
from cisa.inputs.logs.scanner.lines import scan_lines
from cisa.inputs.logs.scanner.memo import MEMO_ENTRY, MEMO_SIZE
from cisa.records import RECORD, Array, Records

MIN_SEGMENT_BYTES = 1 << 20
WARM_UP_BYTES = 1 << 15  # scanned before a segment, so that the state converges

_TYPICAL_LINE_BYTES = 96
_MAX_BOUNDARY_SEARCH_BYTES = 1 << 14


def get_segment_count() -> int:
    """Return the number of threads that scan a block. Half the cores remain for the later stages."""
    return max(get_thread_count() // 2, 1)


def estimate_line_count(byte_count: int) -> int:
    return byte_count // _TYPICAL_LINE_BYTES + 16


class ScanBuffers(NamedTuple):
    """The output arrays of `scan_lines`."""

    records: Records
    zone_codes: Array
    line_spans: Array
    statuses: Array

    @classmethod
    def allocate_rows(cls, line_count: int) -> ScanBuffers:
        return cls(
            np.empty(line_count, RECORD),
            np.empty(line_count, np.int64),
            np.empty((line_count, 2), np.int64),
            np.empty(line_count, np.uint8),
        )

    def skip_rows(self, line_count: int, record_count: int) -> ScanBuffers:
        """Return views that start after `line_count` lines and `record_count` records."""
        return ScanBuffers(
            self.records[record_count:],
            self.zone_codes[record_count:],
            self.line_spans[record_count:],
            self.statuses[line_count:],
        )

    def copy_rows(self, source: ScanBuffers, line_count: int, record_count: int) -> None:
        """Copy the first `line_count` lines and `record_count` records of `source`."""
        self.records[:record_count].view(np.uint8)[:] = source.records[:record_count].view(np.uint8)
        self.zone_codes[:record_count] = source.zone_codes[:record_count]
        self.line_spans[:record_count] = source.line_spans[:record_count]
        self.statuses[:line_count] = source.statuses[:line_count]


class ScanResult(NamedTuple):
    """The return value of `scan_lines`."""

    end_offset: int
    line_count: int
    record_count: int
    header_start: int


class StreamState(NamedTuple):
    """The state that `scan_lines` carries from line to line."""

    state_array: Array  # one SCANNER_STATE row
    hosts: Array

    def copy_arrays(self) -> StreamState:
        return StreamState(self.state_array.copy(), self.hosts.copy())

    def scan_text(
        self, grammar: Grammar, text: Array, offset: int, is_final: bool, out: ScanBuffers
    ) -> ScanResult:
        line_array = np.zeros(1, PARSED_LINE)
        field_values = line_array.view(np.int64)
        memo = np.zeros(MEMO_SIZE, MEMO_ENTRY)
        return ScanResult(
            *scan_lines(grammar, memo, *self, line_array, field_values, text, offset, is_final, *out)
        )

    def is_equivalent(self, other: StreamState) -> bool:
        """Return whether `scan_lines` gives the same output from this state and from `other`."""
        return all(map(np.array_equal, self._normalize_counters(), other._normalize_counters(), strict=True))

    def apply_transition(self, start: StreamState, end: StreamState) -> None:
        """Apply the scan that led from `start`, which is equivalent to this state, to `end`."""
        start_count = start.state_array["host_lookup_count"][0]
        count_difference = self.state_array["host_lookup_count"][0] - start_count
        is_used = end.hosts["last_used"] > start_count
        last_used = np.where(is_used, end.hosts["last_used"] + count_difference, self.hosts["last_used"])
        line_count = self.state_array["line_count"][0]
        self.state_array[:] = end.state_array
        self.state_array["line_count"] = line_count
        self.state_array["host_lookup_count"] += count_difference
        self.hosts[:] = end.hosts
        self.hosts["last_used"] = last_used

    def _normalize_counters(self) -> StreamState:
        """Return a copy in which each counter is reduced to what `scan_lines` reads of it."""
        state_array, hosts = self.copy_arrays()
        state_array["line_count"] = 0
        state_array["host_lookup_count"] = state_array["host_lookup_count"] > 0
        hosts["last_used"] = np.unique(hosts["last_used"], return_inverse=True)[1]
        return StreamState(state_array, hosts)


class _Speculation(NamedTuple):
    """The scan of one segment from a predicted state."""

    start_state: StreamState
    end_state: StreamState
    buffers: ScanBuffers
    result: ScanResult


def _find_line_start(text: Array, offset: int) -> int | None:
    """Return the offset after the first LF from `offset` on, or None if none is near."""
    index = text[offset : offset + _MAX_BOUNDARY_SEARCH_BYTES].tobytes().find(b"\n")
    return None if index < 0 else offset + index + 1


def _scan_segment(
    grammar: Grammar, state: StreamState, text: Array, start: int, is_final: bool
) -> _Speculation:
    """Scan `text[start:]`, after a warm-up of `state` on the preceding lines."""
    offset = _find_line_start(text, max(start - WARM_UP_BYTES, 0)) or start
    while offset < start:
        scratch = ScanBuffers.allocate_rows(estimate_line_count(start - offset))
        offset = state.scan_text(grammar, text[:start], offset, False, scratch).end_offset
    start_state = state.copy_arrays()
    buffers = ScanBuffers.allocate_rows(estimate_line_count(len(text) - start))
    result = state.scan_text(grammar, text, start, is_final, buffers)
    return _Speculation(start_state, state, buffers, result)


class BlockScanner:
    """A scanner of the block `text`, which updates `state`."""

    def __init__(self, state: StreamState, text: Array, is_final: bool) -> None:
        self.text = text
        self._state = state
        self._is_final = is_final
        self._predicted_grammar: Grammar | None = None
        self._segments: deque[tuple[int, Future[_Speculation]]] = deque()  # with their start offsets
        self._futures: list[Future[_Speculation]] = []

    def start_threads(self, grammar: Grammar) -> None:
        """Divide the block into segments, and submit all but the first."""
        text = self.text
        segment_count = min(get_segment_count(), len(text) // MIN_SEGMENT_BYTES)
        if segment_count < 2:
            return
        self._predicted_grammar = grammar
        starts = (
            _find_line_start(text, len(text) * index // segment_count) for index in range(1, segment_count)
        )
        for start, end in pairwise(sorted({*filter(None, starts), len(text)})):
            is_final = self._is_final and end == len(text)
            future = submit_call(
                partial(_scan_segment, grammar, self._state.copy_arrays(), text[:end], start, is_final)
            )
            self._segments.append((start, future))
            self._futures.append(future)

    def wait_for_threads(self) -> None:
        """Wait until no thread reads the text, which its owner may then overwrite."""
        wait(self._futures)

    def scan_next_lines(self, grammar: Grammar, offset: int, out: ScanBuffers) -> ScanResult:
        """Scan from `offset` like `scan_lines`, but possibly only to the end of a segment."""
        while self._segments and self._segments[0][0] <= offset:
            start, future = self._segments.popleft()
            if start == offset and grammar is self._predicted_grammar:
                start_state, end_state, buffers, result = future.result()
                if result.line_count <= len(out.statuses) and self._state.is_equivalent(start_state):
                    self._state.apply_transition(start_state, end_state)
                    out.copy_rows(buffers, result.line_count, result.record_count)
                    return result
        if self._segments:
            return self._state.scan_text(grammar, self.text[: self._segments[0][0]], offset, False, out)
        return self._state.scan_text(grammar, self.text, offset, self._is_final, out)
