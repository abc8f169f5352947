"""Inference of a timestamp's missing components from the previous line and the input's reference time."""

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.logs.fields import ABSENT
from cisa.inputs.logs.scanner.timestamps import (
    LEAP_YEAR,
    MAX_YEAR,
    MIN_YEAR,
    MISSING_FLAG_BITS,
    NO_DATE,
    NO_YEAR,
    NO_ZONE,
    SINCE_BOOT,
    ZONE_MULTIPLIER,
    ZONE_RESOLUTION,
    get_month_start,
)
from cisa.records import DAY, Row

TIME_STATE_FIELDS = [
    ("reference_time", "i8"),
    ("max_first_time", "i8"),  # the upper bound for the first timestamp without a year
    ("previous_time", "i8"),  # the last time whose year was inferred; 0 before the first
    ("fallback_timestamp", "i8"),  # the packed timestamp for a line that has none
    ("boot_time", "i8"),  # the origin of kernel uptimes; 0 until a line needs it
    ("has_explicit_year", "?"),  # the operator specified the year of the first line
    ("has_invalid_leap_day", "?"),  # February 29 occurred in a year inferred to be a common year
    ("has_estimated_times", "?"),  # at least one line had no date
]

_YEAR = 365 * DAY
_MAX_BACKWARD_JUMP = 120 * DAY  # a longer jump backward is interpreted as a rollover into the next year
_MAX_CURRENT_DISTANCE = DAY  # from the reference time; it allows for any time zone
_LEAP_DAY = int(np.datetime64(f"{LEAP_YEAR}-02-29", "us").view(np.int64))


@checked_inline
def _find_latest_year(state: Row, previous_time: int, time: int) -> int:
    """Move `time` from LEAP_YEAR to the latest year allowed by `max_first_time` and `previous_time`."""
    max_time = state.max_first_time
    if previous_time:
        max_time = max(max_time, previous_time + _MAX_BACKWARD_JUMP)
        max_time = min(max_time, previous_time + _YEAR - _MAX_BACKWARD_JUMP)
    # Measure from January 1 or March 1, so that the interval does not depend on the length of February.
    base_month = 1 if time < _LEAP_DAY + DAY else 3
    time_since_base = time - get_month_start(LEAP_YEAR, base_month)
    for year in range(min(MIN_YEAR + max_time // _YEAR, MAX_YEAR), MIN_YEAR - 1, -1):
        time = get_month_start(year, base_month) + time_since_base
        if time > max_time:
            continue
        if base_month == 3 or time < get_month_start(year, 3):
            break
        if previous_time:
            # February 29 in a common year: clamp to the end of February to keep the lines in order.
            state.has_invalid_leap_day = True
            time = get_month_start(year, 3) - 1
            break
    return time


@checked_inline
def _infer_year(state: Row, host: Row, time: int) -> int:
    """Move `time` from LEAP_YEAR to the year that continues the previous line of `host`."""
    inferred_time = _find_latest_year(state, host.previous_time, time)
    if abs(inferred_time - host.previous_time) > DAY and not state.has_explicit_year:
        # A clock that steps to the reference date was corrected, so the previous line's year is no evidence.
        latest_time = _find_latest_year(state, 0, time)
        if abs(latest_time - state.reference_time) < _MAX_CURRENT_DISTANCE:
            inferred_time = max(inferred_time, latest_time)
    host.previous_time = inferred_time
    state.previous_time = inferred_time
    return inferred_time


@checked_inline
def resolve_timestamp(state: Row, host: Row, timestamp: int) -> tuple[int, bool]:
    """Infer the missing components of the packed `timestamp`, and update `state` and `host`.

    Return (microseconds since the epoch, whether that is local time and still needs conversion to UTC).
    """
    if timestamp == ABSENT:
        timestamp = state.fallback_timestamp
        state.has_estimated_times = True
    time = timestamp >> MISSING_FLAG_BITS
    if timestamp & NO_YEAR:
        utc_offset = time // ZONE_MULTIPLIER * ZONE_RESOLUTION - DAY
        time = _infer_year(state, host, time % ZONE_MULTIPLIER) - utc_offset
    elif timestamp & NO_DATE:
        # Choose the day that is closest to the previous line.
        day_count = ((state.fallback_timestamp >> MISSING_FLAG_BITS) - time + DAY // 2) // DAY
        time += day_count * DAY
        state.has_estimated_times = True
    elif timestamp & SINCE_BOOT:
        if state.boot_time == 0:
            state.boot_time = state.reference_time - time
        time += state.boot_time
        state.has_estimated_times = True
    state.fallback_timestamp = time << MISSING_FLAG_BITS | timestamp & NO_ZONE
    return time, bool(timestamp & NO_ZONE)


@checked_inline
def has_relative_times(state: Row) -> bool:
    """Return whether the previous line's time is in 1970, so that numbers count seconds from a start."""
    return bool(state.fallback_timestamp >> MISSING_FLAG_BITS < _YEAR)
