"""Identification of a record's sender: a syslog peer, a host name in a log, or a flow exporter.

A reader stores a sender tag in a record's `opening` field, and sets `input` to `HAS_SENDER_TAG`. Neither
field is otherwise used before the flow table. `SenderClocks` removes the tags.
"""

import numpy as np

from cisa.compiled.kernels import inline, kernel
from cisa.records import SECOND, Array, Records, Row

MAX_SENDERS = 4096  # per input
UNNAMED_SENDER = 1  # the key of all records without a tag; 0 marks an unused table row
HAS_SENDER_TAG = 255

# From its high bits on, a tag has the sender's key, the seconds from the record's end until it was sent, and
# the previous value of `opening`, which in a flow record counts lost records.
KEY_SHIFT = 32
KEY_MASK = (1 << 31) - 1
DELAY_SHIFT = 16
MAX_DELAY_SECONDS = (1 << 16) - 1
OPENING_MASK = (1 << DELAY_SHIFT) - 1
OPENING_BIAS = 1 << DELAY_SHIFT - 1

_ROWS_PER_SET = 8
_MAX_DURATION_SECONDS = 1e9


@inline
def get_end_time(record: Row) -> int:
    has_duration = 0 < record.duration < _MAX_DURATION_SECONDS
    return int(record.time + (np.int64(record.duration * SECOND) if has_duration else 0))


@kernel
def tag_records(records: Records, record_counts: Array, keys: Array, send_times: Array) -> None:
    """Tag `records` in place. Message i has `record_counts[i]` of them, and was sent at `send_times[i]`."""
    start = 0
    for index in range(len(record_counts)):
        for record_index in range(start, start + record_counts[index]):
            record: Row = records[record_index]
            delay_seconds = min(
                max((send_times[index] - get_end_time(record)) // SECOND, 0), MAX_DELAY_SECONDS
            )
            opening = min(max(record.opening + OPENING_BIAS, 0), OPENING_MASK)
            record.opening = keys[index] << KEY_SHIFT | delay_seconds << DELAY_SHIFT | opening
            record.input = HAS_SENDER_TAG
        start += record_counts[index]


def convert_to_keys(hashes: Array) -> Array:
    """Reduce 64-bit `hashes` to sender keys, which are never 0 or `UNNAMED_SENDER`."""
    return (hashes >> KEY_SHIFT & KEY_MASK).clip(min=UNNAMED_SENDER + 1)


def add_sender_name(names: dict[int, str], key: int, name: str) -> None:
    """Set the display name of `key`. Above `MAX_SENDERS` names, the oldest is removed."""
    names.pop(key, None)
    names[key] = name
    if len(names) > MAX_SENDERS:
        del names[next(iter(names))]


@inline
def find_sender_row(rows: Array, key: int) -> int:
    """Return the index of the row with `key` in a set-associative table, or else of the row to replace.

    `rows` has the fields `key` and `last_used`, and its length is a power of two.
    """
    start = key * _ROWS_PER_SET & len(rows) - 1
    oldest_index = start
    for index in range(start, start + _ROWS_PER_SET):
        if rows[index].key == key:
            return index
        if rows[index].last_used < rows[oldest_index].last_used:
            oldest_index = index
    return oldest_index
