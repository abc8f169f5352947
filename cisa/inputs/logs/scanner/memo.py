"""Memoisation of the scanner's searches, since the lines of a log repeat most of their text.

An entry holds the bytes that a search read, and its result. Bytes are compared eight at a time. A hit returns
exactly what the search would, so no record depends on what is cached.
"""

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.scanner.cursor import EACH_BYTE, WORD_BYTES, mark_non_digits
from cisa.inputs.packets.octets import read_i64_le
from cisa.records import Array, Row

MEMO_SIZE = 256  # a power of two
_MAX_WORDS = 16
MEMO_ENTRY = np.dtype(
    [("tag", "i8"), ("length", "i8"), ("result", "i8"), ("is_number", "i8"), ("words", "i8", _MAX_WORDS)]
)


@checked_inline
def get_entry(memo: Array, key: int) -> Row:
    return memo[key & MEMO_SIZE - 1]


@checked_inline
def _read_word(text: Array, offset: int, end: int, ignores_digits: bool) -> int:
    """Return the up to eight bytes of `text[offset:end]`. With `ignores_digits`, each digit is read as 0."""
    word = read_i64_le(text, offset) << 8 * max(offset + WORD_BYTES - end, 0)
    if ignores_digits:
        word &= ~((mark_non_digits(word) ^ EACH_BYTE) * 0x0F)
    return word


@checked_inline
def matches_entry(entry: Row, tag: int, text: Array, start: int, ignores_digits: bool) -> bool:
    """Return whether `entry` has `tag`, which must not be 0, and its bytes occur in `text` at `start`."""
    end = start + entry.length
    if entry.tag != tag or end + WORD_BYTES > len(text):
        return False
    word_index = 0
    while start < end:
        if _read_word(text, start, end, ignores_digits) != entry.words[word_index & _MAX_WORDS - 1]:
            return False
        start += WORD_BYTES
        word_index += 1
    return True


@checked_inline
def store_entry(
    entry: Row, tag: int, text: Array, start: int, end: int, ignores_digits: bool, result: int
) -> None:
    """Store the `result` for `text[start:end]`, unless that is too long or too near the end of `text`."""
    if end - start <= _MAX_WORDS * WORD_BYTES and end + WORD_BYTES <= len(text):
        entry.tag = tag
        entry.length = end - start
        entry.result = result
        for word_index in range((end - start + WORD_BYTES - 1) // WORD_BYTES):
            entry.words[word_index] = _read_word(text, start + WORD_BYTES * word_index, end, ignores_digits)
