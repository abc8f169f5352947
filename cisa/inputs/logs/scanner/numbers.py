"""Parsers for integers, durations and IP addresses.

Unless documented otherwise, a parser returns (value, end offset), with the value INVALID for malformed text.
"""

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.fields import INVALID
from cisa.inputs.logs.scanner.cursor import (
    COLON,
    COMMA,
    DIGIT,
    DOT,
    HYPHEN,
    LETTER,
    LOWERCASE_BIT,
    QUOTE,
    SPACE,
    WORD_CHAR,
    ZERO,
    is_in_class,
    parse_digits,
    peek_byte,
    skip_class,
)
from cisa.records import IPV4_MAPPED, SECOND, Array

_HEX_VALUES = np.full(256, -1, np.int8)
_HEX_VALUES[list(b"0123456789abcdef")] = np.arange(16)
_HEX_VALUES[list(b"0123456789ABCDEF")] = np.arange(16)
_LOWERCASE_E = ord("e")
_LOWERCASE_X = ord("x")
_IPV6_GROUP_COUNT = 8
_THOUSANDS_GROUP_BYTES = len(",000")
# After one of these bytes, a comma in a number cannot be the column delimiter.
_DECIMAL_COMMA_DELIMITERS = tuple(b';\t"')
_SCALE_FACTORS = np.zeros(256, np.int64)
_SCALE_FACTORS[list(b"MGT")] = (10**6, 10**9, 10**12)


@checked_inline
def is_decimal_mark(text: Array, number_start: int, offset: int) -> bool:
    """Return whether a decimal point or comma is at `offset`, in the number at `number_start`."""
    if peek_byte(text, offset) != COMMA:
        return peek_byte(text, offset) == DOT
    # The first column has a delimiter only after it.
    delimiter_offset = number_start - 1 if number_start else skip_class(DIGIT, text, offset + 1)
    return peek_byte(text, delimiter_offset) in _DECIMAL_COMMA_DELIMITERS


@checked_inline
def _has_scale_suffix(text: Array, dot_offset: int) -> bool:
    """Return whether a tenth and a scale suffix follow `dot_offset`, as in nfdump's `20.6 M`."""
    return bool(
        is_in_class(DIGIT, text, dot_offset + 1)
        and peek_byte(text, dot_offset + 2) == SPACE
        and _SCALE_FACTORS[peek_byte(text, dot_offset + 3)]
        and not is_in_class(WORD_CHAR, text, dot_offset + 4)
    )


@checked_inline
def parse_hex(text: Array, start: int) -> tuple[int, int]:
    """Parse 1 to 15 hexadecimal digits."""
    value = 0
    offset = start
    while _HEX_VALUES[peek_byte(text, offset)] >= 0:
        value = value << 4 | _HEX_VALUES[peek_byte(text, offset)]
        offset += 1
    return (value if 0 < offset - start < 16 else INVALID), offset


@checked_inline
def parse_integer(text: Array, start: int) -> tuple[int, int]:
    """Parse a non-negative integer such as `443`, `0x1bb`, `443.0`, `1.5 M` or, inside quotes, `40,000`."""
    value, offset = parse_digits(text, start)
    if offset - start > 18:
        value = INVALID
    elif peek_byte(text, offset) < COMMA:  # the most common case: a space, a quote or the end
        return value, offset
    elif value == 0 and peek_byte(text, offset) | LOWERCASE_BIT == _LOWERCASE_X:
        value, offset = parse_hex(text, offset + 1)
    elif peek_byte(text, offset) == DOT and offset - start <= 5 and _has_scale_suffix(text, offset):
        tenths = value * 10 + peek_byte(text, offset + 1) - ZERO
        value = tenths * _SCALE_FACTORS[peek_byte(text, offset + 3)] // 10
        offset += len(".0 M")
    elif peek_byte(text, offset) == DOT and peek_byte(text, offset + 1) == ZERO:
        # An integer formatted as a float. `40.000` is ambiguous: the dot may be a thousands separator.
        dot_offset = offset
        fraction, offset = parse_digits(text, dot_offset + 1)
        if fraction or offset - dot_offset == _THOUSANDS_GROUP_BYTES:
            value = INVALID
    elif peek_byte(text, offset) == COMMA and peek_byte(text, start - 1) == QUOTE:
        while (
            peek_byte(text, offset) == COMMA
            and skip_class(DIGIT, text, offset + 1) == offset + _THOUSANDS_GROUP_BYTES
            and offset - start < 16
        ):
            group, offset = parse_digits(text, offset + 1)
            value = value * 1000 + group
    elif peek_byte(text, offset) == DOT and is_in_class(DIGIT, text, offset + 1):
        value = INVALID
    return (INVALID if is_in_class(LETTER, text, offset) else value), offset


@checked_inline
def parse_fraction(text: Array, offset: int) -> tuple[int, int]:
    """Parse the digits after a decimal point as microseconds. Skip any digits after the sixth."""
    microseconds = 0
    for _ in range(6):
        microseconds *= 10
        if is_in_class(DIGIT, text, offset):
            microseconds += peek_byte(text, offset) - ZERO
            offset += 1
    return microseconds, skip_class(DIGIT, text, offset)


@checked_inline
def parse_duration(text: Array, start: int) -> tuple[int, int]:
    """Parse a duration such as `1.5`, `1,5`, `0:02:04` or `2.5e-05` into microseconds."""
    seconds, offset = parse_digits(text, start)
    while peek_byte(text, offset) == COLON:
        component, offset = parse_digits(text, offset + 1)
        seconds = seconds * 60 + component
    if not 0 < offset - start <= 10:
        return INVALID, offset
    microseconds = 0
    if is_decimal_mark(text, start, offset):
        microseconds, offset = parse_fraction(text, offset + 1)
    microseconds += seconds * SECOND
    if peek_byte(text, offset) | LOWERCASE_BIT == _LOWERCASE_E and peek_byte(text, offset + 1) == HYPHEN:
        exponent, offset = parse_digits(text, offset + 2)
        for _ in range(min(exponent, 7)):
            microseconds //= 10
    return (INVALID if is_in_class(LETTER, text, offset) else microseconds), offset


@checked_inline
def _parse_ipv4(text: Array, offset: int) -> tuple[int, int]:
    value = 0
    for octet_index in range(4):
        octet, end = parse_digits(text, offset)
        if not 0 < end - offset <= 3 or octet > 255 or (octet_index < 3 and peek_byte(text, end) != DOT):
            return INVALID, offset
        value = value << 8 | octet
        offset = end + 1
    has_fifth_octet = peek_byte(text, offset - 1) == DOT and is_in_class(DIGIT, text, offset)
    return (INVALID if has_fifth_octet else value), offset - 1


@checked_inline
def _parse_ipv6_groups(text: Array, offset: int) -> tuple[int, int, int, int]:
    """Parse IPv6 groups up to `::` or the end of the address.

    Return (high 64 bits, low 64 bits, group count, end offset). If a group is malformed, the count
    exceeds `_IPV6_GROUP_COUNT`.
    """
    hi = 0
    lo = 0
    group_count = 0
    while _HEX_VALUES[peek_byte(text, offset)] >= 0:
        group, end = parse_hex(text, offset)
        bit_count = 16
        # A single dot precedes a port, as in nfdump's `2001:db8::1.443`.
        if peek_byte(text, end) == DOT and peek_byte(text, skip_class(DIGIT, text, end + 1)) == DOT:
            group, end = _parse_ipv4(text, offset)
            bit_count = 32
        if group >> bit_count:
            return 0, 0, _IPV6_GROUP_COUNT + 1, end
        hi = hi << bit_count | (lo >> (64 - bit_count)) & ((1 << bit_count) - 1)
        lo = lo << bit_count | group
        group_count += bit_count // 16
        offset = end
        if peek_byte(text, end) == COLON and _HEX_VALUES[peek_byte(text, end + 1)] >= 0:
            offset += 1
    return hi, lo, group_count, offset


@checked_inline
def _is_double_colon(text: Array, offset: int) -> bool:
    return peek_byte(text, offset) == COLON and peek_byte(text, offset + 1) == COLON


@checked_inline
def parse_address(text: Array, start: int) -> tuple[bool, int, int, int]:
    """Parse an IPv4 or IPv6 address. Return (is valid, high 64 bits, low 64 bits, end offset)."""
    ipv4, offset = _parse_ipv4(text, start)
    if ipv4 >= 0:
        return not is_in_class(LETTER, text, offset), 0, IPV4_MAPPED | ipv4, offset
    hi, lo, group_count, offset = _parse_ipv6_groups(text, start)
    is_valid = group_count == _IPV6_GROUP_COUNT
    if _is_double_colon(text, offset):
        for _ in range(_IPV6_GROUP_COUNT - group_count):
            hi = hi << 16 | (lo >> 48) & 0xFFFF
            lo <<= 16
        tail_hi, tail_lo, tail_group_count, offset = _parse_ipv6_groups(text, offset + 2)
        hi |= tail_hi
        lo |= tail_lo
        is_valid = group_count + tail_group_count < _IPV6_GROUP_COUNT and not _is_double_colon(text, offset)
    return is_valid and not is_in_class(LETTER, text, offset), hi, lo, offset
