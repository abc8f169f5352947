"""One case-insensitive hash table for all keys, keywords and symbolic names, partitioned into scopes.

The table uses linear probing. Only format declarations insert entries, so input cannot lengthen a probe
sequence. Entries are compared by a 64-bit hash alone.
"""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.fields import ABSENT, FIELD_TYPES
from cisa.inputs.logs.scanner.cursor import (
    LOWERCASE_BIT,
    SPACE,
    WORD_CHAR,
    is_in_class,
    peek_byte,
)
from cisa.records import Array

KEYWORD_ENTRY = np.dtype([("hash", "i8"), ("value", "i8")])

# The scope of a field's symbolic names is the field's index. The scope of TCP flag names follows, and then
# two scopes per format: its keys and its keywords.
TCP_FLAG_SCOPE = len(FIELD_TYPES)
FIRST_FORMAT_SCOPE = TCP_FLAG_SCOPE + 1

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_BUCKET_SHIFT = 40
_FILTER_BITS = 64
_FILTER_MULTIPLIER = 11
_HAS_LONGER_PHRASE = 1 << 62  # in the value of the leading words of a longer keyword
_NO_KEYWORD = -1 << 63  # in the value of leading words that are not a keyword themselves


@functools.cache
def hash_keyword(scope: int, keyword: str) -> int:
    """Compute the same hash as `hash_text`, including its wraparound to int64."""
    hash_value = scope + 1
    for byte in keyword.encode():
        hash_value = (hash_value << 8) + hash_value + (byte | LOWERCASE_BIT)
    return (hash_value * _HASH_MULTIPLIER + 2**63) % 2**64 - 2**63


def _add_phrase_prefixes(keywords: Mapping[str, int]) -> dict[str, int]:
    """Return `keywords` and the leading words of each that has several."""
    entries = dict(keywords)
    for phrase in keywords:
        while phrase := phrase.rpartition(" ")[0]:
            entries[phrase] = entries.get(phrase, _NO_KEYWORD) | _HAS_LONGER_PHRASE
    return entries


def build_keyword_table(scopes: Mapping[int, Mapping[str, int]]) -> Array:
    """Build the hash table from `scopes`, which maps each scope to its keywords and their values."""
    scopes = {scope: _add_phrase_prefixes(keywords) for scope, keywords in scopes.items()}
    keyword_count = sum(map(len, scopes.values()))
    bucket_count = 1 << (4 * keyword_count).bit_length()
    entries: dict[int, tuple[int, int]] = {}
    for scope, keywords in scopes.items():
        for keyword, value in keywords.items():
            hash_value = hash_keyword(scope, keyword)
            bucket = (hash_value >> _BUCKET_SHIFT) % bucket_count
            while bucket in entries and entries[bucket][0] != hash_value:
                bucket = (bucket + 1) % bucket_count
            entries[bucket] = (hash_value, value)
    keyword_table = np.zeros(bucket_count, KEYWORD_ENTRY)
    keyword_table[list(entries)] = list(entries.values())
    return keyword_table


def build_key_filter(keys: Iterable[str]) -> int:
    """Return an int64 with the bit of each of `keys` set, as `may_be_key` tests it."""
    key_filter = 0
    for key in map(str.encode, keys):
        previous_bytes = key[-2:-1] or range(_FILTER_BITS)  # Any byte can precede a key of one letter.
        for previous_byte in previous_bytes:
            suffix_hash = (previous_byte | LOWERCASE_BIT) * _FILTER_MULTIPLIER + (key[-1] | LOWERCASE_BIT)
            key_filter |= 1 << suffix_hash % _FILTER_BITS
    return (key_filter + 2**63) % 2**64 - 2**63


@checked_inline
def may_be_key(key_filter: int, text: Array, end: int) -> bool:
    """Return False if no key of `key_filter` ends at `end`. This is faster than a look-up."""
    previous_byte = peek_byte(text, end - 2) | LOWERCASE_BIT
    suffix_hash = previous_byte * _FILTER_MULTIPLIER + (peek_byte(text, end - 1) | LOWERCASE_BIT)
    return bool(key_filter >> (suffix_hash & (_FILTER_BITS - 1)) & 1)


@checked_inline
def _extend_hash(partial_hash: int, byte: int) -> int:
    return (partial_hash << 8) + partial_hash + (byte | LOWERCASE_BIT)


@checked_inline
def hash_text(scope: int, text: Array, start: int, end: int) -> int:
    """Return the case-insensitive hash of `text[start:end]` in `scope`."""
    hash_value = scope + 1
    for offset in range(start, end):
        hash_value = _extend_hash(hash_value, peek_byte(text, offset))
    return hash_value * _HASH_MULTIPLIER


@checked_inline
def _look_up_hash(keyword_table: Array, hash_value: int) -> int:
    bucket = hash_value >> _BUCKET_SHIFT
    while True:
        entry = keyword_table[bucket & (len(keyword_table) - 1)]
        if entry.hash == hash_value:
            return int(entry.value)
        if entry.hash == 0:
            return ABSENT
        bucket += 1


@checked_inline
def look_up_keyword(keyword_table: Array, scope: int, text: Array, start: int, end: int) -> int:
    """Return the value of `text[start:end]` in `scope`, or a negative number."""
    return _look_up_hash(keyword_table, hash_text(scope, text, start, end))


@checked_inline
def look_up_phrase(keyword_table: Array, scope: int, text: Array, start: int) -> tuple[int, int]:
    """Look up the longest keyword of `scope` at `start`. Return (its value or ABSENT, end offset).

    Without a match, the end offset is that of the first word.
    """
    partial_hash = scope + 1
    end = start
    match_value = ABSENT
    match_end = ABSENT
    while True:
        while is_in_class(WORD_CHAR, text, end):
            partial_hash = _extend_hash(partial_hash, peek_byte(text, end))
            end += 1
        value = _look_up_hash(keyword_table, partial_hash * _HASH_MULTIPLIER)
        if value >= 0:
            match_value = value & ~_HAS_LONGER_PHRASE
        if value >= 0 or match_end == ABSENT:
            match_end = end
        if value == ABSENT or not value & _HAS_LONGER_PHRASE or peek_byte(text, end) != SPACE:
            return match_value, match_end
        partial_hash = _extend_hash(partial_hash, SPACE)
        end += 1
