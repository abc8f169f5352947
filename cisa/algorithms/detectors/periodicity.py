"""Streaming statistics of the intervals between a key's connections."""

from typing import NamedTuple

import numpy as np

from cisa.algorithms.contract import SECOND, Array, KeyedBatch

FIELDS = (
    "source_port",
    "call_time",
    "interval",
    "timer_interval",
    "weight",
    "log_intervals",
    "steps",
    "lowest_steps",
    "regular_count",
    "regular_seconds",
    "exact_count",
    "resume_time",
)

MIN_INTERVAL_SECONDS = 0.75  # connections that are closer together belong to one call
MIN_PAUSE_SECONDS = 3600
RECENT_DECAY = 0.9  # the expected interval is the geometric mean of about the last 10
LONG_DECAY = 0.99
MAX_DEVIATION = np.log(2)  # admits 50% jitter; 43% of the intervals of a Poisson process are this close
IRREGULAR_PENALTY = 3  # the score rises only while more than 3 intervals in 4 are regular
MERGE_PENALTY_SECONDS = 6  # divided by the period
# A timer repeats its interval to within the larger of these.
EXACT_TOLERANCE_FRACTION = 0.01
EXACT_TOLERANCE_SECONDS = 1


class Periodicity(NamedTuple):
    """The state of a series of calls, at each connection."""

    is_regular: Array  # whether the connection is a call that came when expected
    score: Array  # regular intervals minus the penalties of irregular ones, never below 0 (a CUSUM)
    period: Array  # seconds: the mean of about the last 100 regular intervals
    exact_fraction: Array  # of those intervals, the ones that a timer without jitter would produce
    unbroken_seconds: Array  # since the last pause


def measure_periodicity(series: KeyedBatch) -> Periodicity:
    """Update the `FIELDS` of each key in `series`.

    A record with the same source port as the one before is no call. It is a keep-alive on one socket, or the
    next export of a long flow.
    """
    source_ports = series.connections["src_port"]
    is_call = series.exchange_values("source_port", source_ports) != source_ports
    is_call &= series.gap >= MIN_INTERVAL_SECONDS * SECOND
    age = series.age / SECOND
    interval = np.maximum(age - series.exchange_values("call_time", age, where=is_call), MIN_INTERVAL_SECONDS)
    log_interval = np.log(interval)

    weight = np.maximum(series.add_values("weight", 1, decay=RECENT_DECAY, where=is_call), 1)
    expected = series.add_values("log_intervals", log_interval, decay=RECENT_DECAY, where=is_call) / weight
    is_regular = is_call & (np.abs(log_interval - expected) <= MAX_DEVIATION)
    # Merging connections into calls makes dense random traffic look regular, so each merge has a penalty.
    merge_penalty = np.minimum(MERGE_PENALTY_SECONDS / np.exp(expected), IRREGULAR_PENALTY)
    steps = series.add_values(
        "steps", np.where(is_regular, 1, -np.where(is_call, IRREGULAR_PENALTY, merge_penalty))
    )
    score = steps + series.track_maximum("lowest_steps", -steps)

    def add_regular(field: str, values: Array | int) -> Array:
        return series.add_values(field, values, decay=LONG_DECAY, where=is_regular)

    # Other events can delay a timer, so an interval is also compared with the last one that was repeated.
    is_repeated = is_call & _is_multiple(
        interval, series.exchange_values("interval", interval, where=is_call)
    )
    timer_interval = series.exchange_values("timer_interval", interval, where=is_repeated)
    is_exact = is_repeated | ((timer_interval > 0) & _is_multiple(interval, timer_interval))
    regular_count = np.maximum(add_regular("regular_count", 1), 1)
    period = add_regular("regular_seconds", interval) / regular_count
    exact_fraction = add_regular("exact_count", is_exact) / regular_count
    resume_time = series.track_maximum("resume_time", age, where=series.gap >= MIN_PAUSE_SECONDS * SECOND)
    return Periodicity(is_regular, score, period, exact_fraction, age - resume_time)


def _is_multiple(first: Array, second: Array) -> Array:
    """Return whether one interval is a multiple of the other: with round-robin DNS, a server misses calls."""
    longer = np.maximum(first, second)
    shorter = np.maximum(np.minimum(first, second), MIN_INTERVAL_SECONDS)
    remainder = np.abs(longer - shorter * np.rint(longer / shorter))
    return np.asarray(remainder <= np.maximum(EXACT_TOLERANCE_FRACTION * longer, EXACT_TOLERANCE_SECONDS))
