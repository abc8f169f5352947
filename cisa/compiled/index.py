"""An open-addressing hash index from keys to the row indices of a table.

An entry holds a 31-bit tag (the key's hash) in its upper 32 bits and the row index plus one in its lower
32; 0 is a free entry. The keys stay in the caller's rows, so a lookup is a loop:

    row, position = find_entry(entries, tag, tag)
    while row >= 0 and rows[row].key != key:
        row, position = find_entry(entries, tag, position + 1)
    if row < 0:
        write_entry(entries, position, tag, new_row)

Tags depend on a random secret, so traffic cannot be crafted to collide. No result depends on the secret,
because nothing iterates over an index.
"""

import os
from collections.abc import Mapping

import numpy as np

from cisa.compiled.intrinsics import mix_hash, prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.records import Array

PREFETCH_DISTANCE_ROWS = 12  # rows between a prefetch and its use: about one memory access latency
BYTES_PER_ROW = 32  # worst case: 8-byte entries at a load factor of 1/4, just after growth

_MIN_ENTRY_COUNT = 1024
_ROW_MASK = (1 << 32) - 1
_TAG_MASK = (1 << 31) - 1


@inline
def compute_tag(secret: Array, word0: int, word1: int, word2: int) -> int:
    """Hash a key of three 64-bit words to a 31-bit tag."""
    return mix_hash(mix_hash(word0 ^ secret[0], word1 ^ secret[1]) ^ secret[2], word2 ^ secret[3]) & _TAG_MASK


@inline
def prefetch_entry(entries: Array, tag: int) -> None:
    prefetch(entries, tag & (len(entries) - 1))


@inline
def predict_row(entries: Array, tag: int) -> int:
    """Return the row in the first bucket for `tag`. Branch-free and approximate: use it only to prefetch."""
    return int(entries[tag & (len(entries) - 1)] & _ROW_MASK) - 1


@inline
def find_entry(entries: Array, tag: int, start: int) -> tuple[int, int]:
    """Probe from `start` for the next entry with `tag`, and return its row and position.

    If there is none, return -1 and the position of the free entry that ended the search.
    """
    mask = len(entries) - 1
    position = start & mask
    while entries[position] != 0 and entries[position] >> 32 != tag:
        position = (position + 1) & mask
    return (entries[position] & _ROW_MASK) - 1, position


@inline
def write_entry(entries: Array, position: int, tag: int, row: int) -> None:
    entries[position] = (np.int64(tag) << 32) | (np.int64(row) + 1)


@inline
def insert_entry(entries: Array, tag: int, row: int) -> None:
    """Insert an entry for `row`, whose key must not be in the index."""
    write_entry(entries, find_entry(entries, -1, tag)[1], tag, row)


@inline
def remove_entry(entries: Array, tag: int, row: int) -> None:
    """Delete the entry for `row`, if there is one."""
    candidate_row, hole = find_entry(entries, tag, tag)
    while candidate_row >= 0 and candidate_row != row:
        candidate_row, hole = find_entry(entries, tag, hole + 1)
    if candidate_row < 0:
        return
    # Backward-shift deletion: move later entries into the hole so that no probe sequence ends early.
    mask = len(entries) - 1
    position = (hole + 1) & mask
    while entries[position] != 0:
        if (position - (entries[position] >> 32)) & mask >= (position - hole) & mask:
            entries[hole] = entries[position]
            hole = position
        position = (position + 1) & mask
    entries[hole] = 0


@kernel
def _move_entries(old_entries: Array, new_entries: Array) -> None:
    for entry in old_entries:
        if entry != 0:
            insert_entry(new_entries, entry >> 32, (entry & _ROW_MASK) - 1)


def _compute_entry_count(row_count: int) -> int:
    return max(1 << (2 * row_count - 1).bit_length(), _MIN_ENTRY_COUNT)


class HashIndex:
    """The entries and secret of an index. It grows with its table, so a small one fits in the CPU cache."""

    def __init__(self) -> None:
        self.secret = np.frombuffer(os.urandom(32), np.int64).copy()
        self.entries: Array = np.zeros(_MIN_ENTRY_COUNT, np.int64)

    def reserve_rows(self, row_count: int) -> None:
        """Grow the index for `row_count` rows. Call it before a kernel that may reach that count."""
        if 2 * row_count > len(self.entries):
            self.resize_entries(row_count)

    def resize_entries(self, row_count: int) -> None:
        new_entries = np.zeros(_compute_entry_count(row_count), np.int64)
        _move_entries(self.entries, new_entries)
        self.entries = new_entries


class ShardedIndex:
    """A `HashIndex` per shard, for a table of `capacity` rows. Its user maintains `row_counts`."""

    def __init__(self, shard_count: int, capacity: int) -> None:
        self.shards = [HashIndex() for _ in range(shard_count)]
        self.row_counts = [0] * shard_count
        self._max_entry_count = BYTES_PER_ROW // 8 * capacity + shard_count * _MIN_ENTRY_COUNT

    def reserve_rows(self, added_counts: Mapping[int, int]) -> None:
        """Grow each shard in `added_counts` for that many more rows."""
        row_counts = [count + added_counts.get(shard, 0) for shard, count in enumerate(self.row_counts)]
        for index, row_count in zip(self.shards, row_counts, strict=True):
            index.reserve_rows(row_count)
        # Traffic can fill one shard after another, and each would keep the size of the whole table.
        if sum(len(index.entries) for index in self.shards) > self._max_entry_count:
            for index, row_count in zip(self.shards, row_counts, strict=True):
                if _compute_entry_count(row_count) < len(index.entries):
                    index.resize_entries(row_count)
