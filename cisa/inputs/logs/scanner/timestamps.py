"""Parsers for timestamps, which may be incomplete.

A packed timestamp is `microseconds << MISSING_FLAG_BITS | missing_flags`, where the flags name the
components that the text omits. `time_inference` supplies those components.
"""

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.fields import ABSENT, DAY_FIRST, INVALID, MONTH_FIRST, RELATIVE_TIME, SERIAL_DATES
from cisa.inputs.logs.scanner.cursor import (
    CLOSE_BRACKET,
    COLON,
    COMMA,
    DIGIT,
    DOT,
    HYPHEN,
    LETTER,
    OPEN_BRACKET,
    QUOTE,
    SLASH,
    SPACE,
    ZERO,
    find_byte,
    find_either_byte,
    is_in_class,
    parse_digits,
    peek_byte,
    skip_class,
    skip_spaces,
)
from cisa.inputs.logs.scanner.numbers import is_decimal_mark, parse_fraction
from cisa.inputs.logs.scanner.zones import (
    MINUTE,
    NAMED_ZONE,
    UTC_CODE,
    is_sign,
    pack_three_letters,
    parse_zone_suffix,
)
from cisa.records import DAY, HOUR, SECOND, Array, Row

NO_ZONE = 1
NO_YEAR = 2  # the time is stored as a date in LEAP_YEAR
NO_DATE = 4
SINCE_BOOT = 8
MISSING_FLAG_BITS = 4

ZONE_RESOLUTION = HOUR // 4  # UTC offsets and their transition times are multiples of a quarter hour
# A NO_YEAR timestamp stores its UTC offset separately, in multiples of this value, which is greater than
# any time in LEAP_YEAR.
ZONE_MULTIPLIER = 1 << 47
LEAP_YEAR = 1972
MIN_YEAR = 1970
MAX_YEAR = 2199
# The start of every month since the epoch, in microseconds.
MONTH_STARTS = np.arange("1970-01", "2200-02", dtype="datetime64[M]").astype("datetime64[us]").view(np.int64)

# Short names are compared as big-endian integers.
_MONTH_NAMES = np.array(
    [int.from_bytes(name) for name in b"jan feb mar apr may jun jul aug sep oct nov dec".split()]
)
_AM = int.from_bytes(b"am ")
_PM = int.from_bytes(b"pm ")

_UPPERCASE_T = ord("T")
_AT_SIGN = ord("@")
_PRIORITY_START = ord("<")
_PRIORITY_END = ord(">")
_ANSI_ESCAPE_START = 0x1B
_ANSI_ESCAPE_END = ord("m")
# Cisco's timestamp prefixes: `:` in the EMBLEM format, `*` and `.` if the clock is not synchronised.
_TIMESTAMP_PREFIXES = tuple(b":*.")
_UNIX_EPOCH_SERIAL_DATE = 25569
_MIN_SERIAL_DATE = 32874  # 1990-01-01
_MAX_SERIAL_DATE = 73050  # 2099-12-31
_MAX_RELATIVE_TIME_DIGITS = 8
_MAX_HEADER_TOKENS = 6


@checked_inline
def get_month_start(year: int, month: int) -> int:
    """Return the start of `month` (1 is January) of `year`, in microseconds since the epoch."""
    return int(MONTH_STARTS[(year - MIN_YEAR) * 12 + month - 1])


@checked_inline
def _parse_month_name(text: Array, offset: int) -> int:
    """Return the month (1 to 12) whose three-letter abbreviation is at `offset`, or 0."""
    name = pack_three_letters(text, offset)
    for index in range(12):
        if _MONTH_NAMES[index] == name:
            return index + 1
    return 0


@checked_inline
def _parse_year(text: Array, separator_offset: int) -> tuple[int, int]:
    """Parse a four-digit year after a separator. Return (year, end offset), or (0, `separator_offset`)."""
    year, end = parse_digits(text, separator_offset + 1)
    if end - separator_offset == 5 and MIN_YEAR <= year <= MAX_YEAR:
        return year, end
    return 0, separator_offset


@checked_inline
def _parse_date(text: Array, start: int, line_flags: int) -> tuple[int, int, int, int]:
    """Parse a date and return (year, month, day, end offset).

    The year is 0 if the date omits it. The month is 0 if there is no date, or if it is ambiguous.
    """
    first_number, offset = parse_digits(text, start)
    separator = peek_byte(text, offset)

    # 2024-12-31
    if offset - start == 4 and separator in (HYPHEN, SLASH):
        month, offset = parse_digits(text, offset + 1)
        day, end = parse_digits(text, offset + 1)
        if peek_byte(text, offset) != separator or first_number == 0:
            month = 0
        return first_number, month, day, end

    # `Dec 31`, `December 31, 2024` or `dec/31/2024`
    if offset == start:
        day, end = parse_digits(text, skip_spaces(text, skip_class(LETTER, text, offset + 3) + 1))
        year, year_end = _parse_year(text, end + 1 if peek_byte(text, end) == COMMA else end)
        if year:
            end = year_end
        return year, _parse_month_name(text, offset), day, end

    # 31.12.2024 or 12/31/2024
    if separator in (HYPHEN, SLASH, DOT) and is_in_class(DIGIT, text, offset + 1):
        second_number, offset = parse_digits(text, offset + 1)
        year, end = _parse_year(text, offset)
        if line_flags & MONTH_FIRST or (second_number > 12 and not line_flags & DAY_FIRST):
            month = first_number if year else 0
            return year, month, second_number, end
        is_day_first = (
            line_flags & DAY_FIRST or separator == DOT or first_number > 12 or first_number == second_number
        )
        month = second_number if year and is_day_first else 0
        return year, month, first_number, end

    # 31/Dec/2024, `31 December 2024` or 31Dec2024
    if not is_in_class(LETTER, text, offset):
        offset += 1
    # If the year has no separator, the last letter of the month counts as one.
    name_end = skip_class(LETTER, text, offset)
    year, end = _parse_year(text, name_end - 1 if is_in_class(DIGIT, text, name_end) else name_end)
    month = _parse_month_name(text, offset) if year else 0
    return year, month, first_number, end


@checked_inline
def _parse_time_of_day(text: Array, start: int) -> tuple[int, int]:
    """Parse a time of day. Return (microseconds since midnight, ABSENT or INVALID, end offset)."""
    hour, offset = parse_digits(text, start)
    if not 0 < offset - start <= 2 or peek_byte(text, offset) != COLON:
        return ABSENT, start
    minute, offset = parse_digits(text, offset + 1)
    second = 0
    if peek_byte(text, offset) == COLON and is_in_class(DIGIT, text, offset + 1):
        second, offset = parse_digits(text, offset + 1)
    if hour > 23 or minute > 59 or second > 60 or offset - start > 8:
        return INVALID, offset
    microseconds = 0
    # `dmesg` writes a decimal comma. Only the UTC offset after it distinguishes it from a column delimiter.
    if peek_byte(text, offset) == DOT or (
        peek_byte(text, offset) == COMMA
        and is_sign(text, offset + 7)
        and skip_class(DIGIT, text, offset + 1) == offset + 7
    ):
        microseconds, offset = parse_fraction(text, offset + 1)
    meridiem = pack_three_letters(text, offset + 1) & ~0xFF | SPACE
    if (
        peek_byte(text, offset) == SPACE
        and meridiem in (_AM, _PM)
        and not is_in_class(DIGIT | LETTER, text, offset + 3)
    ):
        hour %= 12
        if meridiem == _PM:
            hour += 12
        offset += 3
    return hour * HOUR + minute * MINUTE + second * SECOND + microseconds, offset


@checked_inline
def _parse_datetime(line: Row, text: Array, start: int, line_flags: int) -> tuple[int, int]:
    """Parse a date, a time of day, or both. Return (packed timestamp or INVALID, end offset).

    A zone whose UTC offset is not known here is stored in `line.zone`.
    """
    if peek_byte(text, start + 3) == COMMA and skip_class(LETTER, text, start) == start + 3:  # `Sun, 15 Mar`
        start = skip_spaces(text, start + 4)
    year, month, day, date_end = _parse_date(text, start, line_flags)
    # "12/31/2024, 23:59:59"
    is_quoted_comma = peek_byte(text, date_end) == COMMA and peek_byte(text, start - 1) == QUOTE
    separator_length = 0
    if peek_byte(text, date_end + 1) == _AT_SIGN:  # Dec 31, 2024 @ 23:59:59
        separator_length = 2
    elif peek_byte(text, date_end) in (SPACE, _UPPERCASE_T, COLON) or is_quoted_comma:
        separator_length = 1
    time_start = start if month == 0 else skip_spaces(text, date_end + separator_length)
    time_of_day, end = _parse_time_of_day(text, time_start)
    if month == 0:
        if time_of_day < 0:
            return INVALID, end
        return time_of_day << MISSING_FLAG_BITS | NO_DATE | NO_ZONE, end

    if time_of_day == ABSENT and year:
        time_of_day = 0
        end = date_end
    elif year == 0 and peek_byte(text, end) == SPACE:  # Dec 31 23:59:59 2024
        year, year_end = _parse_year(text, end)
        if peek_byte(text, year_end) == SPACE or peek_byte(text, year_end) == CLOSE_BRACKET:
            end = year_end
        else:
            year = 0
    missing_flags = 0
    if year == 0:
        missing_flags = NO_YEAR
        year = LEAP_YEAR
    if time_of_day < 0 or not (MIN_YEAR <= year <= MAX_YEAR and 1 <= month <= 12 and 1 <= day <= 31):
        return INVALID, end
    midnight = get_month_start(year, month) + (day - 1) * DAY
    if midnight >= get_month_start(year, month + 1):
        return INVALID, end

    time = midnight + time_of_day
    zone_code, zone_end = parse_zone_suffix(text, end)
    utc_offset = 0
    if zone_code == ABSENT:
        missing_flags |= NO_ZONE
    elif zone_code & NAMED_ZONE:
        missing_flags |= NO_ZONE
        line.zone = zone_code
    else:
        utc_offset = zone_code - UTC_CODE
    if missing_flags & NO_YEAR:
        # The bias of one day keeps the stored offset positive.
        time += (utc_offset + DAY) // ZONE_RESOLUTION * ZONE_MULTIPLIER
    else:
        time -= utc_offset
    return max(time, 0) << MISSING_FLAG_BITS | missing_flags, zone_end


@checked_inline
def _parse_day_fraction(text: Array, offset: int) -> int:
    """Parse the digits at `offset` as a fraction of a day. Return microseconds, rounded to a millisecond."""
    fraction = 0.0
    weight = 0.1
    while is_in_class(DIGIT, text, offset):
        fraction += (peek_byte(text, offset) - ZERO) * weight
        weight /= 10
        offset += 1
    return int(fraction * (DAY // 1000) + 0.5) * 1000


@checked_inline
def _parse_numeric_time(text: Array, start: int, line_flags: int) -> tuple[int, int]:
    """Parse a Unix time or, if `line_flags` allow it, a serial date or a relative time.

    The digit count of a Unix time selects seconds, milliseconds, microseconds or nanoseconds.
    """
    time, integer_end = parse_digits(text, start)
    digit_count = integer_end - start
    offset = integer_end
    microseconds = 0
    if is_decimal_mark(text, start, offset) and is_in_class(DIGIT, text, offset + 1):
        microseconds, offset = parse_fraction(text, offset + 1)
    if line_flags & SERIAL_DATES and digit_count == 5 and _MIN_SERIAL_DATE <= time <= _MAX_SERIAL_DATE:
        time_of_day = _parse_day_fraction(text, integer_end + 1) if offset > integer_end else 0
        return ((time - _UNIX_EPOCH_SERIAL_DATE) * DAY + time_of_day) << MISSING_FLAG_BITS | NO_ZONE, offset
    if line_flags & RELATIVE_TIME and digit_count <= _MAX_RELATIVE_TIME_DIGITS:
        return (time * SECOND + microseconds) << MISSING_FLAG_BITS | SINCE_BOOT, offset
    if digit_count <= 10:
        time = time * SECOND + microseconds
    elif digit_count <= 13:
        time *= 1000
    elif digit_count > 16:
        time //= 1000
    if 0 < digit_count <= 19 and 0 <= time < MONTH_STARTS[-1] and not is_in_class(LETTER, text, offset):
        return time << MISSING_FLAG_BITS, offset
    return INVALID, offset


@checked_inline
def parse_timestamp(line: Row, text: Array, start: int, line_flags: int) -> tuple[int, int]:
    """Parse a timestamp in any supported notation. Return (packed timestamp or INVALID, end offset)."""
    offset = skip_class(DIGIT, text, start)
    separator = peek_byte(text, offset)
    is_dotted_date = separator == DOT and peek_byte(text, skip_class(DIGIT, text, offset + 1)) == DOT
    is_datetime = offset - start <= 4 and (
        separator in (HYPHEN, SLASH, COLON)
        or is_dotted_date
        or is_in_class(LETTER, text, offset)
        or (separator == SPACE and _parse_month_name(text, offset + 1) > 0)
    )
    if offset > start and not is_datetime:
        return _parse_numeric_time(text, start, line_flags)
    return _parse_datetime(line, text, start, line_flags)


@checked_inline
def parse_header_timestamp(line: Row, text: Array) -> int:
    """Return the packed timestamp among the first tokens of a line, INVALID or ABSENT.

    If there is no date, fall back to the Linux kernel's uptime, as in `[12345.678901]`.
    """
    uptime = ABSENT
    offset = 0
    for _ in range(_MAX_HEADER_TOKENS):
        while peek_byte(text, offset) in (_PRIORITY_START, _ANSI_ESCAPE_START):
            terminator = _ANSI_ESCAPE_END if peek_byte(text, offset) == _ANSI_ESCAPE_START else _PRIORITY_END
            offset = find_byte(text, offset, terminator) + 1
        is_bracketed = peek_byte(text, offset) == OPEN_BRACKET
        if is_bracketed or peek_byte(text, offset) in _TIMESTAMP_PREFIXES:
            offset += 1
        offset = skip_spaces(text, offset)
        if offset >= len(text):
            break

        timestamp, end = parse_timestamp(line, text, offset, 0)
        digits_end = skip_class(DIGIT, text, offset)
        digit_count = digits_end - offset
        is_numeric = digit_count > 0 and (digits_end == end or peek_byte(text, digits_end) == DOT)
        # A bare number counts as Unix time only if it has ten digits, and starts the line or has nanoseconds.
        is_plausible = not is_numeric or (digit_count == 10 and (offset == 0 or end - digits_end == 10))
        if timestamp >= 0 and not timestamp & NO_DATE and is_plausible:
            return timestamp
        if timestamp >= 0 and is_numeric and is_bracketed and uptime == ABSENT and digits_end < end:
            uptime = timestamp | SINCE_BOOT
        elif (
            timestamp == INVALID
            and not is_numeric
            and is_in_class(DIGIT, text, end - 1)
            and end - offset >= 15
        ):
            return INVALID  # well formed but out of range, such as `Feb 30 12:00:00`

        # A colon also ends the first token, because `grep` prefixes lines with `FILENAME:`.
        token_end = find_either_byte(text, offset, SPACE, COLON if offset == 0 else SPACE)
        offset = skip_spaces(text, token_end + 1)
    return uptime
