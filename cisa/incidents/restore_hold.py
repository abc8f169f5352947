"""Keeps restored incidents open until the clock of their own sender is known again.

After a start with a lost or old checkpoint, the only known clock may be that of a sender which is far ahead.
"""

import time

from cisa.records import SECOND

MAX_PERIODS = 4096
_CONFIRMING_PERIODS = 3  # open incidents span one idle timeout, and the downtime follows it


class RestoreHold:
    """Holds an incident until a finding on the same or a slightly later time shows that its clock runs.

    Without such a finding, the hold ends one idle timeout of wall time after the last stored change.
    """

    def __init__(self, idle_timeout: int, last_change_time: float = 0.0) -> None:
        """`idle_timeout` is in microseconds, and `last_change_time` in seconds since the epoch."""
        elapsed_seconds = max(0.0, time.time() - last_change_time)
        self._deadline = time.monotonic() + idle_timeout / SECOND - elapsed_seconds
        self._period = max(idle_timeout, 1)
        self._last_seen_by_period: dict[int, int] = {}

    def record_evidence(self, last_seen: int) -> None:
        if time.monotonic() < self._deadline:
            latest = self._last_seen_by_period
            index = last_seen // self._period
            latest[index] = max(last_seen, latest.get(index, last_seen))
            if len(latest) > MAX_PERIODS:
                del latest[next(iter(latest))]

    def is_held(self, last_seen: int) -> bool:
        """Return whether an incident whose evidence ends at `last_seen` must stay open."""
        if time.monotonic() >= self._deadline:
            return False
        first_index = last_seen // self._period
        return all(
            self._last_seen_by_period.get(index, last_seen - 1) < last_seen
            for index in range(first_index, first_index + _CONFIRMING_PERIODS)
        )
