"""The scanner's entry point: it splits bytes into lines, detects each line's format, and writes records."""

import numpy as np

from cisa.compiled.kernels import checked_inline, checked_kernel, inline
from cisa.inputs.logs.fields import (
    ABSENT,
    BAD_LAYOUT,
    BAD_TIME,
    EMBEDDED,
    EMPTY_OUTCOME,
    FIELD_TYPES,
    IGNORED,
    INVALID,
    MAX_LINE_BYTES,
    PARSED,
    REQUIRES_KEYWORD,
    SERIAL_DATES,
    TOO_LONG,
    UTC_TIMES,
)
from cisa.inputs.logs.scanner.classify import validate_line, write_record
from cisa.inputs.logs.scanner.cursor import BACKSLASH, QUOTE, SPACE, find_either_byte, peek_byte
from cisa.inputs.logs.scanner.grammar import (
    MIN_MARKER_BYTES,
    NO_RULE,
    TRIGRAM_MASK,
    TRIGRAM_SHIFT,
    Grammar,
)
from cisa.inputs.logs.scanner.hosts import HOST_STATE_FIELDS, look_up_host
from cisa.inputs.logs.scanner.templates import has_literal, match_template
from cisa.inputs.logs.scanner.time_inference import TIME_STATE_FIELDS, has_relative_times, resolve_timestamp
from cisa.inputs.logs.scanner.timestamps import (
    MISSING_FLAG_BITS,
    NO_DATE,
    NO_YEAR,
    NO_ZONE,
    ZONE_RESOLUTION,
    parse_header_timestamp,
)
from cisa.inputs.logs.scanner.zones import INPUT_ZONE, NAMED_ZONE, UTC_CODE
from cisa.inputs.senders import HAS_SENDER_TAG, KEY_SHIFT, OPENING_BIAS, UNNAMED_SENDER
from cisa.records import DAY, HOUR, RECORD, SECOND, Array, Records, Row

# The state of one stream, which persists between calls of `scan_lines`.
SCANNER_STATE = np.dtype(
    [
        *TIME_STATE_FIELDS,
        *HOST_STATE_FIELDS,
        ("line_count", "i8"),
        ("in_overlong_line", "?"),  # the data continues a line that was already rejected as TOO_LONG
        ("header_search_lines", "i8"),  # how many more unparsed lines are tested as a table header
        ("awaits_outcome", "?"),  # the table's action or state column has been empty in every row so far
    ],
    align=True,
)
MAX_HEADER_SEARCH_LINES = 64
NO_HEADER = -1

_EMPTY_RECORD = np.zeros(1, RECORD)
_CR = ord("\r")
_LF = ord("\n")
_COMMENT_PREFIX = ord("#")
_FIELD_COUNT = len(FIELD_TYPES)
_JSON_PUNCTUATION = tuple(b'",]} ')
_MISSING_FLAG_MASK = (1 << MISSING_FLAG_BITS) - 1
_MAX_HEADER_SKEW = 10 * SECOND  # between a line's timestamp and its syslog header's, for the same event
_MAX_UTC_OFFSET = 14 * HOUR
_NO_UTC_OFFSET = -1
_MAX_RULES_PER_LINE = 24  # bounds the cost of a line that contains many markers
_MAX_NESTING_DEPTH = 2
_MAX_CONNECTION_DURATION = 3650 * DAY  # an earlier start time is a placeholder, such as 1970


@inline
def _find_trigram(first_rules: Array, text: Array, offset: int) -> tuple[int, int]:
    """Return (the first rule for the next trigram that may start a marker or NO_RULE, its offset).

    The loop's condition and the mask keep every index in bounds, and `offset` is never negative.
    """
    trigram_hash = (peek_byte(text, offset) << TRIGRAM_SHIFT) ^ peek_byte(text, offset + 1)
    end = offset + MIN_MARKER_BYTES - 1
    while end < len(text):
        trigram_hash = (trigram_hash << TRIGRAM_SHIFT) ^ text[np.uint64(end)]
        rule_index = first_rules[trigram_hash & TRIGRAM_MASK]
        end += 1
        if rule_index != NO_RULE:
            return int(np.int64(rule_index)), end - MIN_MARKER_BYTES
    return NO_RULE, end


@checked_inline
def _find_next_rule(grammar: Grammar, text: Array, offset: int, rule_index: int) -> tuple[int, int]:
    """Find the next rule whose marker occurs in `text`, resuming at rule `rule_index` and `offset`.

    Return (rule index or NO_RULE, offset of the marker).
    """
    while True:
        while rule_index != NO_RULE:
            rule = grammar.rules[rule_index]
            if has_literal(grammar.literals, rule.marker_start, rule.marker_length, text, offset):
                return rule_index, offset
            rule_index = rule.next_rule
        rule_index, offset = _find_trigram(grammar.first_rules, text, offset + 1)
        if rule_index == NO_RULE:
            return NO_RULE, offset


@checked_inline
def _find_embedded_record(text: Array, marker_offset: int) -> tuple[int, int]:
    """Return the start and end offsets of the JSON string or the token that contains `marker_offset`."""
    start = 0
    delimiter_offset = find_either_byte(text, 0, QUOTE, SPACE)
    while delimiter_offset < marker_offset:
        start = delimiter_offset + 1
        delimiter_offset = find_either_byte(text, start, QUOTE, SPACE)
    return start, find_either_byte(text, marker_offset, QUOTE, BACKSLASH)


@checked_inline
def _match_rules(
    grammar: Grammar, memo: Array, state: Row, line: Row, field_values: Array, text: Array
) -> tuple[int, bool]:
    """Try rules until one parses `text` into `line`. Return (parse status, whether `text` is a table row).

    If `text` contains a nested line, the status is IGNORED and `line.message` is that line's offset.
    If the record is EMBEDDED, `line.record_end` is its end offset.
    """
    parse_status = IGNORED
    rule_index = grammar.table_rule
    offset = -1
    disabled_flags = SERIAL_DATES if has_relative_times(state) else 0
    line.record_end = ABSENT
    for _ in range(_MAX_RULES_PER_LINE):
        rule_index, offset = _find_next_rule(grammar, text, offset, rule_index)
        if rule_index == NO_RULE or 0 <= line.record_end <= offset:
            break
        rule = grammar.rules[rule_index]
        is_table_row = rule.marker_length == 0
        for field_index in range(_FIELD_COUNT):
            field_values[field_index] = ABSENT
        line.line_flags = rule.line_flags & ~disabled_flags
        start = 0
        end = len(text)
        if rule.line_flags & EMBEDDED:
            start, end = _find_embedded_record(text, offset)
        rule_status = BAD_LAYOUT
        if match_template(grammar, memo, rule, line, field_values, text[start:end], offset - start):
            rule_status = validate_line(line, rule.field_mask)
        if line.message >= 0:
            return IGNORED, False
        # A marker can occur in unrelated text, so reject the line only if it matched the format in part.
        is_partial_match = is_table_row or max(line.proto, line.src_ip, line.dst_ip, line.dst_mac) >= 0
        if rule.line_flags & EMBEDDED and max(line.src_ip, line.dst_ip) >= 0:
            line.record_end = end
        if rule_status in (PARSED, IGNORED):
            return rule_status, is_table_row
        if is_partial_match and parse_status in (IGNORED, BAD_LAYOUT):
            parse_status = rule_status
        rule_index = rule.next_rule
    line.message = ABSENT
    return parse_status, False


@checked_inline
def _get_field_timestamp(line: Row) -> int:
    """Combine the fields `time`, `date` and `clock` into a packed timestamp, ABSENT or INVALID."""
    timestamp = line.clock if line.time == ABSENT else line.time
    if (
        line.date >= 0
        and line.time == ABSENT
        and 0 <= timestamp < SECOND << MISSING_FLAG_BITS
        and not timestamp & NO_DATE
    ):
        return int(line.date + timestamp * (DAY // SECOND))  # a spreadsheet's fraction of a day
    if timestamp >= 0 and not timestamp & NO_DATE:
        return int(timestamp)
    if timestamp >= 0 and line.date >= 0 and not line.date & NO_DATE:
        return int(line.date + (timestamp & ~_MISSING_FLAG_MASK))
    return ABSENT if line.date == timestamp == line.start == ABSENT else INVALID


@checked_inline
def _infer_utc_offset(timestamp: int, header_timestamp: int) -> int:
    """Infer the UTC offset of `timestamp`, which has no zone, from a syslog header that has one.

    Return _NO_UTC_OFFSET unless both packed timestamps can denote the same instant.
    """
    if (
        min(timestamp, header_timestamp) < 0
        or timestamp & _MISSING_FLAG_MASK != NO_ZONE
        or header_timestamp & _MISSING_FLAG_MASK
    ):
        return _NO_UTC_OFFSET
    difference = (timestamp - header_timestamp) >> MISSING_FLAG_BITS
    utc_offset = (difference + ZONE_RESOLUTION // 2) // ZONE_RESOLUTION * ZONE_RESOLUTION
    if abs(difference - utc_offset) <= _MAX_HEADER_SKEW and abs(utc_offset) <= _MAX_UTC_OFFSET:
        return utc_offset
    return _NO_UTC_OFFSET


@checked_inline
def _compute_start_time(state: Row, host: Row, line: Row, text: Array, is_table_row: bool) -> tuple[int, int]:
    """Return (the connection's start time or INVALID, its zone code: UTC_CODE, INPUT_ZONE or a name's).

    If `line` has a start and an end but no duration, also set its duration.
    """
    timestamp = _get_field_timestamp(line)
    has_start = line.start >= 0 and not line.start & NO_DATE
    time_since_start = max(line.duration, 0)
    has_zone = timestamp >= 0 and not timestamp & NO_ZONE
    field_zone = line.zone
    header_timestamp = ABSENT if is_table_row or has_zone else parse_header_timestamp(line, text)
    zone_code = field_zone if field_zone >= 0 else line.zone
    utc_offset = _infer_utc_offset(timestamp, header_timestamp)
    differing_flags = (timestamp ^ line.start) & _MISSING_FLAG_MASK
    # A timestamp without a year is not comparable to one with a year, so that case has no duration limit.
    if has_start and (
        differing_flags & NO_YEAR or timestamp - line.start < _MAX_CONNECTION_DURATION << MISSING_FLAG_BITS
    ):
        if line.duration < 0 and timestamp >= line.start and not differing_flags:
            line.duration = (timestamp - line.start) >> MISSING_FLAG_BITS
        timestamp = line.start
        time_since_start = 0
    elif timestamp < 0 and header_timestamp != ABSENT:
        timestamp = header_timestamp
    elif timestamp < 0 and line.date == ABSENT and max(line.start, line.clock) >= 0:  # only a time of day
        timestamp = max(line.start, line.clock)
        if line.start >= 0:
            time_since_start = 0
    if timestamp == INVALID:
        return INVALID, UTC_CODE
    time, is_local_time = resolve_timestamp(state, host, timestamp)
    if not is_local_time or (zone_code < 0 and line.line_flags & UTC_TIMES):
        zone_code = UTC_CODE
    elif utc_offset != _NO_UTC_OFFSET:
        zone_code = UTC_CODE + utc_offset
    elif zone_code < 0:
        zone_code = INPUT_ZONE
    if zone_code != INPUT_ZONE and not zone_code & NAMED_ZONE:
        time -= zone_code - UTC_CODE
        zone_code = UTC_CODE
    return max(time - time_since_start, 0), zone_code


@checked_inline
def _parse_line(
    grammar: Grammar,
    memo: Array,
    state: Row,
    hosts: Array,
    line: Row,
    field_values: Array,
    text: Array,
    is_too_long: bool,
    record: Row,
) -> tuple[int, int]:
    """Parse the line `text` into `record`. Return (parse status, the zone code of `record.time`).

    If `is_too_long`, `text` is only the start of the line, and only an EMBEDDED record is accepted.
    """
    wrapper_time = ABSENT
    wrapper_count = ABSENT
    message_start = 0
    message = text
    for _ in range(_MAX_NESTING_DEPTH + 1):
        parse_status, is_table_row = _match_rules(grammar, memo, state, line, field_values, message)
        if line.message < 0:
            break
        wrapper_time = wrapper_time if line.time == ABSENT else line.time
        wrapper_count = wrapper_count if line.count == ABSENT else line.count
        message_start += line.message
        message = message[line.message : line.message_end]
    if line.record_end >= 0:
        line.record_end += message_start
    elif is_too_long:
        return TOO_LONG, UTC_CODE
    if parse_status != PARSED:
        return parse_status, UTC_CODE
    if is_table_row and state.awaits_outcome:
        if line.line_flags & REQUIRES_KEYWORD and max(line.action, line.state) < 0:
            return EMPTY_OUTCOME, UTC_CODE
        state.awaits_outcome = False
    if wrapper_time != ABSENT and (line.time < 0 or line.time & _MISSING_FLAG_MASK):
        line.time = wrapper_time
    if line.count == ABSENT:
        line.count = wrapper_count
    host = look_up_host(state, hosts, text, is_table_row)
    time, zone_code = _compute_start_time(state, host, line, text, is_table_row)
    if time == INVALID:
        return BAD_TIME, UTC_CODE
    if is_table_row:
        state.header_search_lines = MAX_HEADER_SEARCH_LINES
    write_record(line, time, record)
    if host.key != UNNAMED_SENDER:
        record.opening = host.key << KEY_SHIFT | OPENING_BIAS
        record.input = HAS_SENDER_TAG
    return PARSED, zone_code


@checked_kernel
def scan_lines(
    grammar: Grammar,
    memo: Array,
    state_array: Array,
    hosts: Array,
    line_array: Array,
    field_values: Array,
    data: Array,
    offset: int,
    is_final: bool,
    out_records: Records,
    out_zone_codes: Array,
    out_line_spans: Array,
    out_statuses: Array,
) -> tuple[int, int, int, int]:
    """Parse lines from `offset` until `data` ends, `out_statuses` is full, or a line may be a table header.

    `memo` has MEMO_SIZE rows, which are zero or were written with this `grammar`.
    `state_array` has one SCANNER_STATE row. `line_array` has one PARSED_LINE row of scratch space, and
    `field_values` is its int64 view. `out_statuses` gets one element per line, the other outputs one per
    record. An unterminated last line is parsed only if `is_final`. The rest of a line after an EMBEDDED
    record counts as another line. `hosts` is a table of HOST rows. A row of `out_line_spans` is the start and
    end offset of a record's line.

    Return (end offset, line count, record count, start offset of the possible header or NO_HEADER).
    """
    state = state_array[0]
    line = line_array[0]
    line_count = 0
    record_count = 0
    end = -1
    while offset < len(data) and line_count < len(out_statuses):
        start = offset
        if end < start:
            end = find_either_byte(data, offset, _LF, _CR)
        next_start = end + 1
        if peek_byte(data, end) == _CR and peek_byte(data, end + 1) == _LF:
            next_start += 1
        # A CR at the end of `data` does not complete a line, because an LF may follow in the next call.
        is_complete = is_final or next_start < len(data) or peek_byte(data, next_start - 1) == _LF
        is_too_long = end - start > MAX_LINE_BYTES
        if not (is_complete or is_too_long or state.in_overlong_line):
            break
        offset = min(next_start, len(data)) if is_complete else end
        is_already_rejected = state.in_overlong_line
        state.in_overlong_line = not is_complete
        if is_already_rejected:
            if not is_complete:
                break
            continue

        text = data[start : min(end, start + MAX_LINE_BYTES)]
        is_comment = peek_byte(text, 0) == _COMMENT_PREFIX
        parse_status = TOO_LONG if is_too_long else IGNORED
        if not (is_comment or start == end):
            out_records[record_count] = _EMPTY_RECORD[0]
            parse_status, out_zone_codes[record_count] = _parse_line(
                grammar, memo, state, hosts, line, field_values, text, is_too_long, out_records[record_count]
            )
            if line.record_end >= 0:
                rest_start = line.record_end
                while peek_byte(text, rest_start) in _JSON_PUNCTUATION:
                    rest_start += 1
                if start + rest_start < end:
                    offset = start + rest_start
                    state.in_overlong_line = False
        out_statuses[line_count] = parse_status
        line_count += 1
        if parse_status == PARSED:
            out_line_spans[record_count, 0] = start
            out_line_spans[record_count, 1] = min(end, offset)
            record_count += 1
        elif not is_too_long and start < end and (is_comment or state.header_search_lines > 0):
            state.header_search_lines -= 1
            return offset, line_count, record_count, start
    return offset, line_count, record_count, NO_HEADER
