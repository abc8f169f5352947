"""The degradation levels, and the controller that selects one from the measured lag."""

from enum import IntEnum

RISE_LAG_SECONDS = 0.2  # the level rises above this lag
FALL_LAG_SECONDS = 0.12  # and may fall below this one
RISE_INTERVAL_SECONDS = 0.1
FALL_INTERVAL_SECONDS = 1.0
MAX_UTILIZATION = 0.85  # at or above this fraction of busy time the level does not fall, whatever the lag


class DegradationLevel(IntEnum):
    FULL = 0
    FEWER_UPDATES = 1  # optional algorithms update less often
    FEWER_FEATURES = 2  # no deep features for confident verdicts; at higher levels, nor for uncertain ones
    SKIP_ESTABLISHED = 3
    SAMPLE_HEAVY = 4
    LOSING_INPUT = 5


# By level, the priority that a source needs for its deep features. Only likely scanners reach 0.8.
MIN_PRIORITIES = (0.0, 0.0, 0.3, 0.8, 0.8, 0.8)


class DegradationController:
    def __init__(self) -> None:
        self.level = DegradationLevel.FULL
        self._last_change_time = 0.0
        self._last_overload_time = 0.0

    def update_level(self, now: float, lag: float, utilization: float, is_losing_input: bool) -> None:
        if is_losing_input or lag >= FALL_LAG_SECONDS or utilization >= MAX_UTILIZATION:
            self._last_overload_time = now
        if is_losing_input:
            self._set_level(DegradationLevel.LOSING_INPUT, now)
        elif self.level == DegradationLevel.LOSING_INPUT:
            if now - self._last_change_time >= FALL_INTERVAL_SECONDS:
                self._set_level(DegradationLevel.SAMPLE_HEAVY, now)
        elif lag > RISE_LAG_SECONDS and now - self._last_change_time >= RISE_INTERVAL_SECONDS:
            self._set_level(min(self.level + 1, DegradationLevel.SAMPLE_HEAVY), now)
        elif (
            self.level
            and now - max(self._last_overload_time, self._last_change_time) >= FALL_INTERVAL_SECONDS
        ):
            self._set_level(self.level - 1, now)

    def _set_level(self, level: int, now: float) -> None:
        self.level = DegradationLevel(level)
        self._last_change_time = now
