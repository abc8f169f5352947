"""The time source of the live scheduler. Tests inject one that does not wait."""

import time
from threading import Event


class Clock:
    def get_time(self) -> float:
        """Return monotonic seconds."""
        return time.monotonic()

    def sleep_for(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait_for(self, event: Event, timeout: float) -> None:
        event.wait(timeout)


SYSTEM_CLOCK = Clock()
