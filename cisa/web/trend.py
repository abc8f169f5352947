"""Periodic samples of the daemon's counters, and the rates and warnings that the overview page shows."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import anyio

from cisa.algorithms.formatting import format_count, format_duration
from cisa.monitoring.status import Status
from cisa.records import SECOND
from cisa.web import charts

SAMPLE_INTERVAL_SECONDS = 3
SAMPLES_PER_MINUTE = 60 // SAMPLE_INTERVAL_SECONDS
MAX_SAMPLES = 30 * SAMPLES_PER_MINUTE
IDLE_WARNING_SECONDS = 900
LOSSLESS_SHED_REASONS = ("established", "sampled")  # deliberate load shedding, which loses no evidence

# The effect of each degradation level, from level 1.
_DEGRADATION_EFFECTS = (
    "optional algorithms update less often",
    "some sources go without their deeper features",
    "packets of established connections are skipped",
    "heavy scanners are sampled",
    "input is being lost",
)


class _Sample(NamedTuple):
    time: float
    received_count: int
    lost_count: int
    failure_counts: dict[str, int]  # by sink or store
    algorithm_failure_counts: dict[str, int]


def _build_sample(status: Status) -> _Sample:
    received_count = 0
    lost_count = 0
    for input_status in status.inputs:
        received_count += input_status.received
        for shed_counts in input_status.shed.values():
            lost_count += sum(
                count for reason, count in shed_counts.items() if reason not in LOSSLESS_SHED_REASONS
            )
    failure_counts = status.storage_failures | {sink.name: sink.failures for sink in status.sinks}
    algorithm_failure_counts = {algorithm.name: algorithm.failures for algorithm in status.algorithms}
    return _Sample(time.time(), received_count, lost_count, failure_counts, algorithm_failure_counts)


class Trend:
    """The samples of the last 30 minutes."""

    def __init__(self, get_status: Callable[[], Status]) -> None:
        self._get_status = get_status
        self._samples: deque[_Sample] = deque(maxlen=MAX_SAMPLES)

    async def run(self) -> None:
        while True:
            self._samples.append(_build_sample(self._get_status()))
            await anyio.sleep(SAMPLE_INTERVAL_SECONDS)

    def build_traffic_chart(self) -> charts.LineChart | None:
        """Plot the records received per second, and the records lost per second if there are any."""
        times = []
        received_rates = []
        lost_rates = []
        for previous, current in pairwise(self._samples):
            elapsed_seconds = current.time - previous.time
            if elapsed_seconds > 0:
                times.append(int(current.time * SECOND))
                received_rates.append(
                    max(0, current.received_count - previous.received_count) / elapsed_seconds
                )
                lost_rates.append(max(0, current.lost_count - previous.lost_count) / elapsed_seconds)
        series = {"received": received_rates}
        if any(lost_rates):
            series["lost"] = lost_rates
        return charts.build_line_chart(times, series)

    def compute_loss_rate(self, status: Status) -> float:
        """Return the fraction of the records of the last minute that were lost."""
        previous = self._get_sample_from_minute_ago()
        current = _build_sample(status)
        lost_count = max(0, current.lost_count - previous.lost_count)
        return lost_count / max(current.received_count - previous.received_count, 1)

    def count_algorithm_failures(self, status: Status) -> dict[str, int]:
        """Return the number of failures in the last minute, by algorithm."""
        previous_counts = self._get_sample_from_minute_ago().algorithm_failure_counts
        return {
            algorithm.name: max(0, algorithm.failures - previous_counts.get(algorithm.name, 0))
            for algorithm in status.algorithms
        }

    def iter_warnings(self, status: Status) -> Iterator[str]:
        """Yield a message for each condition in `status` that needs an operator's attention."""
        yield from status.warnings
        if status.degradation:
            yield f"The daemon is under load, so {_DEGRADATION_EFFECTS[status.degradation - 1]}."
        for input_status in status.inputs:
            for warning in input_status.warnings[-3:]:
                yield f"{input_status.name}: {warning}"
            if input_status.silent_seconds > IDLE_WARNING_SECONDS:
                idle_time = format_duration(input_status.silent_seconds)
                yield f"{input_status.name} has had no record for {idle_time}."
        recent_failure_counts = self.count_algorithm_failures(status)
        for algorithm in status.algorithms:
            if not algorithm.running:
                yield f"The {algorithm.name} algorithm is disabled until the next reload."
            elif failure_count := recent_failure_counts[algorithm.name]:
                failures = format_count(failure_count, "failure")
                yield f"The {algorithm.name} algorithm had {failures} in the last minute."
        previous_counts = self._get_sample_from_minute_ago().failure_counts
        for name, failure_count in _build_sample(status).failure_counts.items():
            recent_count = failure_count - previous_counts.get(name, 0)
            if recent_count > 0:
                writes = format_count(recent_count, "write")
                yield f"{writes} to {name} failed in the last minute; the log says why."
        if status.damaged_files:
            yield "A corrupt state file was quarantined at start-up."

    def _get_sample_from_minute_ago(self) -> _Sample:
        """Return the sample from one minute ago, or zero counts during the daemon's first minute."""
        if len(self._samples) < SAMPLES_PER_MINUTE:
            return _Sample(0, 0, 0, {}, {})
        return self._samples[-SAMPLES_PER_MINUTE]
