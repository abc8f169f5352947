"""The kernels of `KeyedTable`.

They see records and rows as matrices of 64-bit words, so one compiled copy serves every table. A row starts
with the same words as a record: the time, then the addresses, the ports and the protocol.
"""

import numpy as np

from cisa.compiled.index import (
    PREFETCH_DISTANCE_ROWS,
    compute_tag,
    find_entry,
    predict_row,
    prefetch_entry,
    write_entry,
)
from cisa.compiled.intrinsics import count_set_bits, mix_hash, prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.records import DAY, RECORD, Array

LAST_SEEN = 0
KEY_END = 7  # words 1 to 6 hold the key fields
FIRST_SEEN = 7
COUNT = 8  # 0 in a row that a newer one has replaced
REPORT_TIME = 9
HEADER_WORDS = 10

ADD, MAXIMIZE, EXCHANGE, COUNT_DISTINCT = range(4)

_INPUT_WORD, _INPUT_BYTE = divmod(RECORD.fields["input"][1], 8)  # type: ignore[index]
_INPUT_MASK = 0xFF << 8 * _INPUT_BYTE
_HASH_CONSTANTS = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9)


@inline
def _hash_key(secret: Array, masks: Array, words: Array) -> int:
    src_hash = mix_hash(words[1] & masks[1] ^ secret[0], words[2] & masks[2] ^ secret[1])
    dst_hash = mix_hash(words[3] & masks[3] ^ secret[2], words[4] & masks[4] ^ secret[3])
    return compute_tag(secret, src_hash, dst_hash, words[5] & masks[5] | (words[6] & masks[6]) << 32)


@inline
def _has_same_key(masks: Array, left: Array, right: Array) -> bool:
    difference = 0
    for word in range(1, KEY_END):
        difference |= (left[word] ^ right[word]) & masks[word]
    return difference == 0


@inline
def _has_other_clock(row: Array, words: Array, idle_timeout: int) -> bool:
    is_other_input = (row[_INPUT_WORD] ^ words[_INPUT_WORD]) & _INPUT_MASK
    return bool(is_other_input and abs(words[0] - row[LAST_SEEN]) > idle_timeout)


@inline
def _find_row(
    rows: Array, entries: Array, masks: Array, words: Array, tag: int, idle_timeout: int
) -> tuple[int, int]:
    """Return the index of the row with the key of `words` (or -1), and the position of its index entry.

    Inputs whose clocks differ by more than `idle_timeout` have separate rows for one key.
    """
    index, position = find_entry(entries, tag, tag)
    while index >= 0 and (
        not _has_same_key(masks, rows[index], words) or _has_other_clock(rows[index], words, idle_timeout)
    ):
        index, position = find_entry(entries, tag, position + 1)
    return index, position


@inline
def _is_current(row: Array, now: int, idle_timeout: int, max_age: int) -> bool:
    # Records arrive somewhat out of order, but a row far in the future came from a wrong timestamp.
    return bool(
        -idle_timeout - DAY <= now - row[LAST_SEEN] <= idle_timeout and now - row[FIRST_SEEN] <= max_age
    )


@kernel
def update_rows(
    rows: Array,
    row_count: int,
    entries: Array,
    secret: Array,
    masks: Array,
    idle_timeout: int,
    max_age: int,
    records: Array,
    out: Array,
) -> int:
    """Count each of `records` in the row of its key, and return the new `row_count`.

    Fill the three rows of `out` with each record's row index, its running count, and the microseconds
    since the key's previous record. An expired row is replaced by a new one instead of being cleared,
    because earlier records of the batch still refer to it. `rows` must have capacity for every record.
    """
    for i in range(len(records)):
        out[0, i] = _hash_key(secret, masks, records[i])
    for i in range(len(records)):
        if i + 2 * PREFETCH_DISTANCE_ROWS < len(records):
            prefetch_entry(entries, out[0, i + 2 * PREFETCH_DISTANCE_ROWS])
            first_word = predict_row(entries, out[0, i + PREFETCH_DISTANCE_ROWS]) * rows.shape[1]
            prefetch(rows, first_word)
            prefetch(rows, first_word + HEADER_WORDS // 2)
            prefetch(rows, first_word + HEADER_WORDS)
        words = records[i]
        now = words[0]
        index, position = _find_row(rows, entries, masks, words, out[0, i], idle_timeout)
        if index >= 0 and not _is_current(rows[index], now, idle_timeout, max_age):
            rows[index, COUNT] = 0
            index = -1
        if index < 0:
            index = row_count
            row_count += 1
            write_entry(entries, position, out[0, i], index)
            rows[index, LAST_SEEN] = now
            rows[index, FIRST_SEEN] = now
        row = rows[index]
        for word in range(1, KEY_END):
            row[word] = words[word]
        row[COUNT] += 1
        out[0, i] = index
        out[1, i] = row[COUNT]
        out[2, i] = max(now - row[LAST_SEEN], 0)
        row[LAST_SEEN] = max(now, row[LAST_SEEN])
    return row_count


@kernel
def index_rows(rows: Array, entries: Array, secret: Array, masks: Array) -> None:
    """Add `rows` to the empty index `entries`. Rows with one key and different inputs stay separate."""
    for index in range(len(rows)):
        tag = _hash_key(secret, masks, rows[index])
        write_entry(entries, _find_row(rows, entries, masks, rows[index], tag, -1)[1], tag, index)


@kernel
def fold_values(
    operation: int, numbers: Array, bitmaps: Array, column: int, indices: Array, values: Array, decay: float
) -> None:
    """Apply `operation` to `column` of each row in `indices`, in order. Write the results to `values`.

    `numbers` and `bitmaps` are the float64 and int64 views of the rows. A NaN value leaves its row unchanged.
    """
    for i in range(len(indices)):
        index = indices[i]
        value = values[i]
        if operation == COUNT_DISTINCT:
            if not np.isnan(value):
                scrambled = mix_hash(int(value) ^ _HASH_CONSTANTS[0], _HASH_CONSTANTS[1])
                bitmaps[index, column] |= 1 << (mix_hash(scrambled, _HASH_CONSTANTS[0]) & 63)
            values[i] = count_set_bits(bitmaps[index, column])
            continue
        previous = numbers[index, column]
        if not np.isnan(value):
            if operation == ADD:
                numbers[index, column] = previous * decay + value
            elif operation == MAXIMIZE:
                numbers[index, column] = max(previous * decay, value)
            else:
                numbers[index, column] = value
        values[i] = previous if operation == EXCHANGE else numbers[index, column]


@kernel
def match_rows(
    rows: Array,
    entries: Array,
    secret: Array,
    masks: Array,
    idle_timeout: int,
    max_age: int,
    records: Array,
    out_matches: Array,
) -> None:
    for i in range(len(records)):
        words = records[i]
        index = _find_row(rows, entries, masks, words, _hash_key(secret, masks, words), idle_timeout)[0]
        out_matches[i] = index >= 0 and _is_current(rows[index], words[0], idle_timeout, max_age)
