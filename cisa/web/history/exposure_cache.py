"""The latest list of exposed services. Computing it can take seconds, so it is refreshed in a thread."""

import logging
import time
from collections.abc import Callable
from threading import Lock, Thread

from cisa.history.exposure import Exposure

log = logging.getLogger(__name__)

MIN_TTL_SECONDS = 1.0
TTL_RATIO = 20  # to the duration of a refresh, which thus takes at most 5% of the time
REFRESH_TIMEOUT_SECONDS = 0.15


class ExposureCache:
    def __init__(self, compute_exposure: Callable[[], Exposure]) -> None:
        self._compute_exposure = compute_exposure
        self._exposure: Exposure | None = None
        self._expiry_time = 0.0
        self._thread: Thread | None = None
        self._lock = Lock()

    def get_exposure(self, timeout: float = REFRESH_TIMEOUT_SECONDS) -> Exposure | None:
        """Return the latest result, if there is one, after waiting up to `timeout` seconds for a refresh."""
        with self._lock:
            if not self._thread or (not self._thread.is_alive() and time.monotonic() >= self._expiry_time):
                self._thread = Thread(target=self._refresh_exposure, name="exposure", daemon=True)
                self._thread.start()
            thread = self._thread
        thread.join(timeout)
        return self._exposure

    def _refresh_exposure(self) -> None:
        start_time = time.monotonic()
        try:
            self._exposure = self._compute_exposure()
        except Exception:
            log.exception("cannot compute the exposed services")
        now = time.monotonic()
        self._expiry_time = now + max(MIN_TTL_SECONDS, TTL_RATIO * (now - start_time))
