"""The reader for all text formats. The format is detected per line, so one stream can mix formats."""

import codecs
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from cisa.inputs.logs.catalogue import get_catalogue
from cisa.inputs.logs.fields import (
    BAD_COLUMNS,
    BAD_OUTCOME,
    EMPTY_OUTCOME,
    FIRST_REJECTED_STATUS,
    IGNORED,
    PARSED,
    REJECTION_REASONS,
)
from cisa.inputs.logs.headers import TableLayout
from cisa.inputs.logs.local_times import convert_to_utc
from cisa.inputs.logs.parallel_scan import (
    BlockScanner,
    ScanBuffers,
    StreamState,
    estimate_line_count,
)
from cisa.inputs.logs.scanner.hosts import HOST, MAX_HOSTS
from cisa.inputs.logs.scanner.lines import MAX_HEADER_SEARCH_LINES, NO_HEADER, SCANNER_STATE
from cisa.inputs.logs.scanner.timestamps import MISSING_FLAG_BITS
from cisa.inputs.reader import InputStats, TimestampDefaults
from cisa.inputs.senders import add_sender_name
from cisa.records import DAY, HOUR, SECOND, Array, Records, concatenate_rows

# A timestamp without a year that is further ahead of the reference time is assigned to the previous year.
_MAX_FUTURE_SKEW = 2 * DAY
_SKEW_WARNING_THRESHOLD = HOUR // 4

# Checkpoint key -> field of SCANNER_STATE. The keys are stored, so they must not change.
_CHECKPOINT_FIELDS = {
    "lines": "line_count",
    "overlong": "in_overlong_line",
    "patience": "header_search_lines",
    "previous": "previous_time",
}


class ParsedLines(NamedTuple):
    """Consecutive records under one table header, and the lines that they were parsed from."""

    records: Records
    line_spans: Array  # a row per record: the start and end offset of its line in `text`
    text: Array  # valid only until the observer returns
    table: TableLayout | None


type LineObserver = Callable[[ParsedLines], None]


class TextReader:
    """A `Reader` for line-oriented text. `formats` is the `[formats]` table of the configuration."""

    def __init__(
        self,
        timestamp_defaults: TimestampDefaults,
        formats: dict[str, dict[str, Any]] | None = None,
        line_observer: LineObserver | None = None,
    ) -> None:
        self._line_observer = line_observer
        self.stats = InputStats()
        self._catalogue = get_catalogue(formats or {})
        self._grammar = self._catalogue.grammar
        self._table: TableLayout | None = None
        self._state_array = np.zeros(1, SCANNER_STATE)
        self._state = self._state_array[0]
        self._state["header_search_lines"] = MAX_HEADER_SEARCH_LINES
        self._hosts = np.zeros(MAX_HOSTS, HOST)
        self._peer_address = ""
        self.timestamp_defaults = timestamp_defaults

    @property
    def timestamp_defaults(self) -> TimestampDefaults:
        return self._timestamp_defaults

    @timestamp_defaults.setter
    def timestamp_defaults(self, defaults: TimestampDefaults) -> None:
        self._timestamp_defaults = defaults
        self._state["reference_time"] = defaults.reference
        self._state["boot_time"] = 0
        self._state["fallback_timestamp"] = defaults.reference << MISSING_FLAG_BITS
        self._state["has_explicit_year"] = bool(defaults.year)
        if defaults.year:
            last_day_seconds = int(datetime(defaults.year, 12, 31, tzinfo=UTC).timestamp())
            self._state["max_first_time"] = last_day_seconds * SECOND + DAY - 1
        else:
            self._state["max_first_time"] = defaults.reference + _MAX_FUTURE_SKEW

    def set_peer_address(self, address: str) -> None:
        """Set the address that the stream comes from, which distinguishes hosts that have the same name."""
        self._peer_address = address
        self._state["peer_hash"] = zlib.crc32(address.encode())

    def inherit_table(self, other: TextReader) -> None:
        """Parse rows by the table header that `other` has read, until this stream has its own."""
        self._grammar = other._grammar
        self._table = other._table

    def get_state(self) -> dict[str, Any]:
        """Return the serializable state that lets another reader continue after the consumed bytes."""
        state: dict[str, Any] = {"header": self._table.header if self._table else ""}
        for key, field_name in _CHECKPOINT_FIELDS.items():
            state[key] = self._state[field_name].item()
        return state

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `get_state` returned."""
        self._handle_header_candidate(state["header"])
        self._state["awaits_outcome"] = False
        for key, field_name in _CHECKPOINT_FIELDS.items():
            self._state[field_name] = state[key]

    def parse_records(self, data: memoryview, final: bool) -> tuple[Records, int]:
        """Return the records in `data` and the number of bytes consumed."""
        text = np.frombuffer(data.toreadonly(), np.uint8)
        offset = 0
        if self._state["line_count"] == 0 and bytes(data[:3]) == codecs.BOM_UTF8:
            offset = len(codecs.BOM_UTF8)
        scanner = BlockScanner(StreamState(self._state_array, self._hosts), text, final)
        batches = []
        is_full = True
        scanner.start_threads(self._grammar)
        while is_full:
            records, offset, is_full = self._parse_batch(scanner, offset, estimate_line_count(len(text)))
            batches.append(records)
        scanner.wait_for_threads()
        # A byte order mark is consumed only together with the first line.
        consumed_bytes = offset if self._state["line_count"] else 0
        return concatenate_rows(batches), consumed_bytes

    def _parse_batch(
        self, scanner: BlockScanner, offset: int, max_line_count: int
    ) -> tuple[Records, int, bool]:
        """Parse up to `max_line_count` lines. Return (records, end offset, whether the limit was reached)."""
        text = scanner.text
        buffers = ScanBuffers.allocate_rows(max_line_count)
        records, zone_codes, line_spans, statuses = buffers
        table_ranges: list[tuple[slice, TableLayout | None]] = []
        line_count = 0
        record_count = 0
        while True:
            start_offset = offset
            offset, new_line_count, new_record_count, header_start = scanner.scan_next_lines(
                self._grammar, offset, buffers.skip_rows(line_count, record_count)
            )
            if self._line_observer and new_record_count:
                is_same_table = bool(table_ranges) and table_ranges[-1][1] is self._table
                first_index = table_ranges.pop()[0].start if is_same_table else record_count
                table_ranges.append((slice(first_index, record_count + new_record_count), self._table))
            line_count += new_line_count
            record_count += new_record_count
            if header_start == NO_HEADER:
                if offset in (start_offset, len(text)):
                    break
                continue
            line = text[header_start:offset].tobytes().decode("utf-8-sig", "replace").rstrip("\r\n")
            if self._handle_header_candidate(line):
                statuses[line_count - 1] = IGNORED

        self._update_stats(statuses[:line_count])
        if self._state["has_new_hosts"]:
            self._register_host_names()
        times = records["time"][:record_count]
        convert_to_utc(times, zone_codes[:record_count], self._timestamp_defaults.zone, self.stats)
        self._add_time_warnings(times)
        if self._line_observer:
            for rows, table in table_ranges:
                self._line_observer(ParsedLines(records[rows], line_spans[rows], text, table))
        return records[:record_count], offset, line_count == max_line_count

    def _handle_header_candidate(self, line: str) -> bool:
        """If `line` is a table header, switch to the grammar that also parses its rows.

        Return whether `line` counts as ignored, because it is a header, a footer, a comment or an empty row.
        """
        if self._table and self._table.footer and line.startswith(self._table.footer):
            self._table = None
            self._grammar = self._catalogue.grammar
            return True
        header_match = self._catalogue.match_header(line)
        if header_match is None:
            return line.startswith("#") or not line.strip(' \t,;"')
        grammar, table = header_match
        if table != self._table:
            self._state["awaits_outcome"] = table.requires_outcome
        self._grammar = grammar
        self._table = table
        if self._table.missing_fields:
            self.stats.add_warning(self._table.describe_missing_fields())
        return True

    def _register_host_names(self) -> None:
        for host in self._hosts[self._hosts["is_new"]]:
            name = ascii(host["name"][: host["name_length"]].tobytes().decode("latin-1"))[1:-1]
            full_name = "@".join(filter(None, (name, self._peer_address)))
            add_sender_name(self.stats.sender_names, int(host["key"]), full_name)
        self._hosts["is_new"] = False
        self._state["has_new_hosts"] = False

    def _update_stats(self, statuses: Array) -> None:
        """Count the lines by parse status, and advance the line number."""
        counts = np.bincount(statuses, minlength=FIRST_REJECTED_STATUS).tolist()
        self.stats.read += counts[PARSED]
        self.stats.ignored += counts[IGNORED]
        first_occurrences = [
            (int(np.argmax(statuses == status)), status)
            for status in range(FIRST_REJECTED_STATUS, len(counts))
            if counts[status]
        ]
        # Report in line order, because only the location of the first rejection is retained.
        for line_index, status in sorted(first_occurrences):
            line_number = self._state["line_count"] + line_index + 1
            location = f"line {line_number}"
            if self._table and status in (BAD_COLUMNS, BAD_OUTCOME, EMPTY_OUTCOME):
                location += f", {self._table.describe_columns()}"
            self.stats.add_rejection(REJECTION_REASONS[status], location, counts[status])
        self._state["line_count"] += len(statuses)

    def _add_time_warnings(self, times: Array) -> None:
        if self._state["has_invalid_leap_day"]:
            self.stats.add_warning("February 29 is in a log whose year seems to have none; set the year")
        if self._state["has_estimated_times"]:
            self.stats.add_warning("some lines have no date that can be read, so their times are estimates")
        elif len(times) and times.max() > self._timestamp_defaults.reference + _SKEW_WARNING_THRESHOLD:
            self.stats.add_warning(
                "timestamps are ahead of this host's clock or the file's date; check the time zone"
            )
