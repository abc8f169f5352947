"""Measurement of verdict lag: the time from a record's arrival to its source's verdict."""

from collections import deque

import numpy as np

from cisa.records import Array

BUCKET_BOUNDS = (0.05, 0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 5.0, 10.0, 60.0)
RECENT_SECONDS = 5


class LagMeter:
    def __init__(self) -> None:
        self.counts = np.zeros(len(BUCKET_BOUNDS) + 1, np.int64)
        self.total_seconds = 0.0
        self._max_lags: deque[tuple[int, float]] = deque(maxlen=RECENT_SECONDS)  # per second

    def record_lags(self, now: float, lags: Array) -> None:
        if not len(lags):
            return
        self.counts += np.bincount(np.searchsorted(BUCKET_BOUNDS, lags), minlength=len(self.counts))
        self.total_seconds += float(lags.sum())
        second = int(now)
        max_lag = float(lags.max())
        if self._max_lags and self._max_lags[-1][0] == second:
            self._max_lags[-1] = second, max(max_lag, self._max_lags[-1][1])
        else:
            self._max_lags.append((second, max_lag))

    def get_recent_max(self, now: float) -> float:
        """Return the largest lag of the last `RECENT_SECONDS`."""
        return max(
            (lag for second, lag in list(self._max_lags) if second > now - RECENT_SECONDS), default=0.0
        )
