"""Byte-level scanning primitives. An out-of-range read returns 0, so callers cannot read outside `text`."""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.extending import intrinsic
from numba.cpython.unsafe.numbers import trailing_zeros

from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.octets import read_i64_le
from cisa.records import Array

BACKSLASH = ord("\\")
CLOSE_BRACKET = ord("]")
COLON = ord(":")
COMMA = ord(",")
DOT = ord(".")
EQUALS = ord("=")
HYPHEN = ord("-")
OPEN_BRACKET = ord("[")
PLUS = ord("+")
QUOTE = ord('"')
SLASH = ord("/")
SPACE = ord(" ")
UNDERSCORE = ord("_")
ZERO = ord("0")
LOWERCASE_BIT = 0x20
WORD_BYTES = 8
EACH_BYTE = 0x0101010101010101  # multiplied by a byte, it gives a word of eight copies

# Character classes, as bits that can be combined into a mask.
DIGIT = 1 << 0
LETTER = 1 << 1
KEY_CHAR = 1 << 2
WORD_CHAR = 1 << 3
PADDING = 1 << 4

_CHAR_CLASSES = np.zeros(256, np.uint8)
_CHAR_CLASSES[list(string.digits.encode())] = DIGIT | KEY_CHAR | WORD_CHAR
_CHAR_CLASSES[list(string.ascii_letters.encode())] = LETTER | KEY_CHAR | WORD_CHAR
_CHAR_CLASSES[list(b"_-.")] |= KEY_CHAR
_CHAR_CLASSES[list(b"_-<>?")] |= WORD_CHAR
_CHAR_CLASSES[list(" \N{NO-BREAK SPACE}".encode())] = PADDING

_VECTOR_BYTES = 32


def _define_compare_bytes(_typing_context: Any, text_type: Any, _offset_type: Any, _byte_type: Any) -> Any:
    """Return the numba signature and the LLVM code generator of `_compare_bytes`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        text, offset, byte = arguments
        vector_type = ir.VectorType(ir.IntType(8), _VECTOR_BYTES)
        index_type = ir.IntType(32)

        data = context.make_array(text_type)(context, builder, text).data
        pointer = builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())
        chunk = builder.load(pointer, align=1)

        scalar = builder.trunc(byte, vector_type.element)
        first_lane = builder.insert_element(vector_type(None), scalar, index_type(0))
        zero_indices = ir.VectorType(index_type, _VECTOR_BYTES)(None)
        broadcast = builder.shuffle_vector(first_lane, first_lane, zero_indices)

        mask = builder.bitcast(builder.icmp_unsigned("==", chunk, broadcast), ir.IntType(_VECTOR_BYTES))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(text_type, types.int64, types.int64), generate_code


# `_compare_bytes(text, offset, byte)` returns a mask with bit i set if `text[offset + i] == byte`.
# It has no bounds check, so only `find_either_byte` may call it.
_compare_bytes: Callable[[Array, int, int], int] = intrinsic(_define_compare_bytes)


@checked_inline
def peek_byte(text: Array, offset: int) -> int:
    """Return `text[offset]`, or 0 if `offset` is out of range."""
    index = np.uint64(offset)  # A negative offset wraps, so one comparison checks both bounds.
    return np.int64(text[index]) if index < np.uint64(len(text)) else 0  # type: ignore[return-value]


@checked_inline
def is_in_class(class_mask: int, text: Array, offset: int) -> bool:
    """Return whether the byte at `offset` is in any character class of `class_mask`."""
    return bool(_CHAR_CLASSES[peek_byte(text, offset)] & class_mask)


@checked_inline
def skip_class(class_mask: int, text: Array, offset: int) -> int:
    """Return the first offset from `offset` on whose byte is in no character class of `class_mask`."""
    while is_in_class(class_mask, text, offset):
        offset += 1
    return offset


@checked_inline
def skip_spaces(text: Array, offset: int) -> int:
    while peek_byte(text, offset) == SPACE:
        offset += 1
    return offset


@checked_inline
def find_either_byte(text: Array, offset: int, byte_a: int, byte_b: int) -> int:
    """Return the offset of the next `byte_a` or `byte_b` from `offset` on, or `len(text)`."""
    while 0 <= offset < len(text) and len(text) >= _VECTOR_BYTES:
        # The last chunk overlaps the previous one to stay in bounds. The shift discards the overlap.
        chunk_start = min(offset, len(text) - _VECTOR_BYTES)
        match_mask = _compare_bytes(text, chunk_start, byte_a) | _compare_bytes(text, chunk_start, byte_b)
        match_mask >>= offset - chunk_start
        if match_mask:
            return offset + int(trailing_zeros(match_mask))
        offset = chunk_start + _VECTOR_BYTES
    while offset < len(text) and peek_byte(text, offset) != byte_a and peek_byte(text, offset) != byte_b:
        offset += 1
    return min(offset, len(text))


@checked_inline
def find_byte(text: Array, offset: int, byte: int) -> int:
    """Return the offset of the next `byte` from `offset` on, or `len(text)`."""
    return find_either_byte(text, offset, byte, byte)


@checked_inline
def find_closing_quote(text: Array, offset: int) -> int:
    """Return the offset of the quote that ends the string containing `offset`, or `len(text)`."""
    while True:
        offset = find_either_byte(text, offset, QUOTE, BACKSLASH)
        if peek_byte(text, offset) != BACKSLASH and (
            offset == len(text) or peek_byte(text, offset + 1) != QUOTE
        ):
            return offset
        offset += 2  # Skip an escape sequence: JSON uses a backslash, and CSV doubles the quote.


@checked_inline
def mark_non_digits(word: int) -> int:
    """Return a word with 1 in each byte where `word` has no decimal digit, and 0 in the others."""
    distances = word ^ ZERO * EACH_BYTE
    exceeds_nine = (distances & 0x7F * EACH_BYTE) + 0x76 * EACH_BYTE | distances  # in each high bit
    return exceeds_nine >> 7 & EACH_BYTE


@checked_inline
def parse_digits(text: Array, offset: int) -> tuple[int, int]:
    """Parse decimal digits and return (value, end offset).

    Callers must check the digit count, because 19 digits can overflow.
    """
    if 0 <= offset <= len(text) - WORD_BYTES:
        word = read_i64_le(text, offset)
        non_digits = mark_non_digits(word)
        if non_digits:
            # Convert up to seven digits without a branch: into pairs, then fours, then one number.
            digit_count = int(trailing_zeros(non_digits)) >> 3
            digits = (word & 0x0F * EACH_BYTE) << 56 - 8 * digit_count << 8
            pairs = digits * (10 << 8 | 1) >> 8 & 0x00FF00FF00FF00FF
            fours = pairs * (100 << 16 | 1) >> 16 & 0x0000FFFF0000FFFF
            return fours * (10000 << 32 | 1) >> 32, offset + digit_count
    value = 0
    while 0 <= peek_byte(text, offset) - ZERO <= 9:
        value = value * 10 + peek_byte(text, offset) - ZERO
        offset += 1
    return value, offset
