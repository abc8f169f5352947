"""Containment of a plugin's `explain`, which the scheduler and the API call outside the plugin's thread."""

import time
from collections.abc import Callable

from cisa.actors.plugin_calls import MAX_STALLS, PluginStallError, call_with_timeout
from cisa.bus.validation import normalize_reason

# Live, one plugin's `explain` may take this fraction of the time, after a burst of `MAX_CREDIT_SECONDS`.
MAX_TIME_FRACTION = 0.2
MAX_CREDIT_SECONDS = 2.0


class Explainer:
    """Calls `explain` with a timeout and, if `is_rate_limited`, within a token bucket of run time."""

    def __init__(
        self, timeout: float, *, is_rate_limited: bool, get_time: Callable[[], float] = time.monotonic
    ) -> None:
        self._timeout = timeout
        self._is_rate_limited = is_rate_limited
        self._get_time = get_time
        self._stall_count = 0
        self._credit_seconds = MAX_CREDIT_SECONDS
        self._refill_time = get_time()

    def get_reason(self, explain: Callable[[], object]) -> str | None:
        """Return the validated result of `explain`, or None if it stalled too often or has no credit."""
        if self._stall_count >= MAX_STALLS or (self._is_rate_limited and self._refill_credit() <= 0):
            return None
        try:
            return call_with_timeout(lambda: self._call_metered(explain), self._timeout)
        except PluginStallError:
            self._stall_count += 1
            self._credit_seconds -= self._timeout
            raise

    def _refill_credit(self) -> float:
        now = self._get_time()
        earned_seconds = MAX_TIME_FRACTION * (now - self._refill_time)
        self._credit_seconds = min(self._credit_seconds + earned_seconds, MAX_CREDIT_SECONDS)
        self._refill_time = now
        return self._credit_seconds

    def _call_metered(self, explain: Callable[[], object]) -> str:
        start_time = self._get_time()
        try:
            return normalize_reason(explain())
        finally:
            self._credit_seconds -= min(self._get_time() - start_time, self._timeout)
