"""One memory budget that keyed tables share by need."""

from threading import Lock
from weakref import WeakKeyDictionary

# A table may take this fraction of what the others leave, so a flooded table never starves the rest.
MAX_FRACTION_OF_REMAINDER = 2 / 3


class MemoryPool:
    """Grants up to `total_bytes` to tables on any thread. A grant ends when its table is garbage."""

    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self._grants: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._lock = Lock()

    @property
    def max_grant_bytes(self) -> int:
        return int(self.total_bytes * MAX_FRACTION_OF_REMAINDER)

    @property
    def granted_bytes(self) -> int:
        with self._lock:
            return sum(self._grants.values())

    def resize_grant(self, owner: object, min_bytes: int, requested_bytes: int) -> int:
        """Set the grant of `owner` as close to `requested_bytes` as is free, and at least to `min_bytes`."""
        with self._lock:
            self._grants.pop(owner, None)
            available_bytes = int((self.total_bytes - sum(self._grants.values())) * MAX_FRACTION_OF_REMAINDER)
            self._grants[owner] = max(min_bytes, min(requested_bytes, available_bytes))
            return self._grants[owner]
