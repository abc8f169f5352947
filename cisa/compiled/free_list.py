"""An allocator of row indices, from which a caller reserves enough for a kernel call."""

import numpy as np

from cisa.records import Array


class FreeList:
    """The free indices in [`start`, `end`). Released ones are reused first, so few pages are touched."""

    def __init__(self, start: int, end: int) -> None:
        self.next_unused = start  # no index from here on was ever allocated
        self._end = end
        self._stack = np.empty(end - start, np.int32)
        self._stack_size = 0

    def __len__(self) -> int:
        return self._stack_size + self._end - self.next_unused

    def allocate_indices(self, max_count: int) -> Array:
        """Return `max_count` free indices as int32, or all if there are fewer."""
        indices = np.empty(min(max_count, len(self)), np.int32)
        reused_count = min(len(indices), self._stack_size)
        indices[:reused_count] = self._stack[self._stack_size - reused_count : self._stack_size][::-1]
        self._stack_size -= reused_count
        if unused_count := len(indices) - reused_count:
            indices[reused_count:] = np.arange(self.next_unused, self.next_unused + unused_count)
            self.next_unused += unused_count
        return indices

    def release_indices(self, indices: Array) -> None:
        """Free `indices`, of which the first is reused first."""
        self._stack[self._stack_size : self._stack_size + len(indices)] = indices[::-1]
        self._stack_size += len(indices)
