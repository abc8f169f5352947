"""Parsers for time zones.

A zone code is either a UTC offset in microseconds plus `UTC_CODE`, or the hash of a name with the bit
`NAMED_ZONE`. `cisa.inputs.logs.local_times` resolves names, which requires the time zone database.
"""

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.fields import ABSENT
from cisa.inputs.logs.names import AMBIGUOUS_UTC_OFFSET_MINUTES, UTC_OFFSET_MINUTES
from cisa.inputs.logs.scanner.cursor import (
    COLON,
    DIGIT,
    HYPHEN,
    LETTER,
    LOWERCASE_BIT,
    PLUS,
    QUOTE,
    SLASH,
    SPACE,
    WORD_CHAR,
    is_in_class,
    parse_digits,
    peek_byte,
    skip_class,
)
from cisa.inputs.logs.scanner.keywords import hash_keyword, hash_text
from cisa.records import DAY, HOUR, SECOND, Array

MINUTE = 60 * SECOND
INPUT_ZONE = 0  # the zone code of a local time whose line names no zone
UTC_CODE = DAY
NAMED_ZONE = 1 << 62

_GMT = int.from_bytes(b"gmt")
_UTC = int.from_bytes(b"utc")
_UPPERCASE_T = ord("T")
_UPPERCASE_Z = ord("Z")
_MIN_ABBREVIATION_BYTES = 3
_MAX_ABBREVIATION_BYTES = 5


def compute_zone_code(name: str) -> int:
    """Return the zone code that the scanner gives to the zone `name`."""
    return hash_keyword(0, name) & (NAMED_ZONE - 1) | NAMED_ZONE


# Rows of (the abbreviation as a big-endian integer, its zone code).
_ABBREVIATIONS = np.array(
    [
        (int.from_bytes(name.encode()), UTC_CODE + minutes * MINUTE)
        for name, minutes in UTC_OFFSET_MINUTES.items()
    ]
    + [(int.from_bytes(name.encode()), compute_zone_code(name)) for name in AMBIGUOUS_UTC_OFFSET_MINUTES]
)


@checked_inline
def pack_three_letters(text: Array, offset: int) -> int:
    """Return the three bytes at `offset`, lowercased, as a big-endian integer."""
    packed = peek_byte(text, offset) << 16 | peek_byte(text, offset + 1) << 8 | peek_byte(text, offset + 2)
    return packed | LOWERCASE_BIT * 0x010101


@checked_inline
def is_sign(text: Array, offset: int) -> bool:
    return peek_byte(text, offset) == PLUS or peek_byte(text, offset) == HYPHEN


@checked_inline
def _hash_zone_name(text: Array, start: int, end: int) -> int:
    return hash_text(0, text, start, end) & (NAMED_ZONE - 1) | NAMED_ZONE


@checked_inline
def _parse_abbreviation(text: Array, start: int) -> tuple[int, int]:
    """Parse an uppercase abbreviation. Return (zone code or ABSENT, end offset)."""
    name = 0
    end = start
    while is_in_class(WORD_CHAR, text, end):
        is_uppercase = is_in_class(LETTER, text, end) and not peek_byte(text, end) & LOWERCASE_BIT
        if not is_uppercase or end - start == _MAX_ABBREVIATION_BYTES:
            return ABSENT, start
        name = name << 8 | peek_byte(text, end)
        end += 1
    if end - start < _MIN_ABBREVIATION_BYTES:
        return ABSENT, start
    for index in range(len(_ABBREVIATIONS)):
        if _ABBREVIATIONS[index, 0] == name:
            return _ABBREVIATIONS[index, 1], end
    # Any other word could be a host name, unless it has the form of a zone and ends the timestamp.
    if peek_byte(text, end - 1) == _UPPERCASE_T and peek_byte(text, end) in (COLON, QUOTE):
        return _hash_zone_name(text, start, end), end
    return ABSENT, start


@checked_inline
def parse_zone_suffix(text: Array, start: int) -> tuple[int, int]:
    """Parse the zone after a time of day. Return (zone code, end offset), or (ABSENT, `start`)."""
    if peek_byte(text, start) == _UPPERCASE_Z and not is_in_class(LETTER, text, start + 1):
        return UTC_CODE, start + 1
    offset = start
    if peek_byte(text, offset) == SPACE:
        offset += 1
    has_prefix = (
        is_sign(text, offset + 3)
        and is_in_class(DIGIT, text, offset + 4)
        and pack_three_letters(text, offset) in (_GMT, _UTC)
    )
    if has_prefix:
        offset += 3

    # +02, +0200, +02:00 or GMT+2
    if is_sign(text, offset):
        hours, end = parse_digits(text, offset + 1)
        digit_count = end - offset - 1
        minutes = 0
        if digit_count == 4:
            hours, minutes = divmod(hours, 100)
        elif peek_byte(text, end) == COLON and is_in_class(DIGIT, text, end + 1):
            minutes, end = parse_digits(text, end + 1)
        is_well_formed = digit_count == 2 or digit_count == 4 or (digit_count == 1 and has_prefix)
        if is_well_formed and hours < 24 and 0 <= minutes < 60:
            utc_offset = hours * HOUR + minutes * MINUTE
            return UTC_CODE + (utc_offset if peek_byte(text, offset) == PLUS else -utc_offset), end

    zone_code, end = _parse_abbreviation(text, offset)
    return zone_code, start if zone_code == ABSENT else end


@checked_inline
def parse_zone(text: Array, start: int) -> tuple[int, int]:
    """Parse a value that is only a zone, such as `Europe/Paris`. Return (zone code or ABSENT, end offset)."""
    if peek_byte(text, start) == SPACE:
        return ABSENT, start
    zone_code, end = parse_zone_suffix(text, start)
    if zone_code != ABSENT or not is_in_class(LETTER, text, start):
        return zone_code, end
    end = skip_class(WORD_CHAR, text, start)
    while peek_byte(text, end) in (SLASH, PLUS):
        end = skip_class(WORD_CHAR, text, end + 1)
    return _hash_zone_name(text, start, end), end
