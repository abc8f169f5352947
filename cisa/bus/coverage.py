"""Sets of hosts and of services, packed as sorted ranges so that a finding can carry a whole sweep.

A host is (`hi`, `lo`) and a service is (protocol, port). The first of the pair is a range's `major` value.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from cisa.records import Array
lazy from cisa.bus.coverage_kernels import merge_ranges


@dataclass(frozen=True)
class RangeCodec:
    """The format of a packed set. A set with more than `max_ranges` ranges keeps the lowest."""

    dtype: np.dtype[np.void]
    max_ranges: int

    def pack_sets(self, set_count: int, set_indices: Array, major: Array, minor: Array) -> list[bytes]:
        """Pack `set_count` sets. Each element (`major`, `minor`) belongs to the set in `set_indices`."""
        # Unlike `np.lexsort`, this sorts the first key with vector instructions, and narrow keys by radix.
        order = minor.astype(np.uint64).argsort()
        for keys in (major.astype(self.dtype["major"]), set_indices.astype(np.min_scalar_type(set_count))):
            order = order[keys[order].argsort(kind="stable")]
        values = minor[order].astype(np.uint64)
        return self._coalesce_ranges(set_count, set_indices[order], major[order], values, values)

    def pack_set(self, major: Array, minor: Array) -> bytes:
        return self.pack_sets(1, np.zeros(len(major), np.int64), major, minor)[0]

    def merge_sets(self, old: bytes, new: bytes) -> bytes:
        """Return the union of two packed sets."""
        if old == new or not old or not new:
            return old or new
        ranges = np.empty(self.max_ranges, self.dtype)
        range_count = merge_ranges(np.frombuffer(old, self.dtype), np.frombuffer(new, self.dtype), ranges)
        return ranges[:range_count].tobytes()

    def unpack_ranges(self, data: bytes) -> list[tuple[int, int, int]]:
        """Return each range as unsigned (major, first, last)."""
        return cast("list[tuple[int, int, int]]", np.frombuffer(data, self.dtype).tolist())

    def is_valid(self, data: object) -> bool:
        item_size = self.dtype.itemsize
        return type(data) is bytes and not len(data) % item_size and len(data) <= self.max_ranges * item_size

    def is_full(self, data: bytes) -> bool:
        return len(data) >= self.max_ranges * self.dtype.itemsize

    def _coalesce_ranges(
        self, set_count: int, set_indices: Array, major: Array, first: Array, last: Array
    ) -> list[bytes]:
        """Join the sorted ranges that overlap or adjoin, and return the bytes of each set."""
        if not len(major):
            return [b""] * set_count
        is_boundary = np.ones(len(major) + 1, np.bool_)
        is_boundary[1:-1] = (first[1:] > last[:-1]) & (first[1:] - last[:-1] > 1)
        is_boundary[1:-1] |= (major[1:] != major[:-1]) | (set_indices[1:] != set_indices[:-1])
        starts = np.flatnonzero(is_boundary[:-1])
        ranges = np.empty(len(starts), self.dtype)
        ranges["major"] = major[starts]
        ranges["first"] = first[starts]
        ranges["last"] = last[is_boundary[1:]]
        data = ranges.tobytes()
        offsets = set_indices[starts].searchsorted(np.arange(set_count + 1)) * self.dtype.itemsize
        ends = np.minimum(offsets[1:], offsets[:-1] + self.max_ranges * self.dtype.itemsize)
        return [data[start:end] for start, end in zip(offsets[:-1].tolist(), ends.tolist(), strict=True)]


HOSTS = RangeCodec(np.dtype([("major", "<u8"), ("first", "<u8"), ("last", "<u8")]), max_ranges=1024)
SERVICES = RangeCodec(np.dtype([("major", "u1"), ("first", "<u2"), ("last", "<u2")]), max_ranges=2048)
