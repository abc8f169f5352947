"""The scheduling loop of every live process: the daemon, and a cluster's sensors, workers and console.

One thread runs the loop and owns the state of its batch sources and its workload. Each cycle takes input,
lets the workload process it, runs submitted calls, and updates the degradation level from the lag.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np

from cisa.daemon.scheduling.clock import SYSTEM_CLOCK, Clock
from cisa.daemon.scheduling.degradation import DegradationController, DegradationLevel
from cisa.daemon.scheduling.live_input import BatchSource
from cisa.records import Array

IDLE_TIMEOUT_SECONDS = 0.25
MIN_CYCLE_SECONDS = 0.02  # lets small batches accumulate, which costs far less per record
HEARTBEAT_TIMEOUT_SECONDS = 30.0  # without a cycle for this long, the process counts as hung


@dataclass(frozen=True)
class Signals:
    """The events by which other threads control a scheduler."""

    wake: Event = field(default_factory=Event)  # there is new work
    pause_files: Event = field(default_factory=Event)  # a checkpoint needs constant file offsets


class Workload:
    """What a scheduler does with its input. A "file" is any source that supports backpressure."""

    heavy_sources: Array = np.empty((0, 2), np.int64)  # addresses whose traffic is sampled first under load

    def start_cycle(self, now: float) -> None:
        """Prepare for the input of a cycle."""

    def may_read_files(self) -> bool:
        """Return whether a file may advance by one step now."""
        return True

    def is_ready_for_files(self) -> bool:
        """Return whether a file with a backlog should start the next cycle without a wait."""
        return self.may_read_files()

    def process_input(self, input_seconds: float) -> bool:
        """Process what was published in the last `input_seconds`. Return whether work remains."""
        return False

    def run_periodic_tasks(self, now: float) -> None:
        """Run the tasks that are due. The scheduler calls this once per cycle."""

    def get_idle_timeout(self) -> float:
        return IDLE_TIMEOUT_SECONDS

    def apply_level(self, level: DegradationLevel, now: float) -> None:
        """Adopt the degradation level for the next cycle."""

    def is_idle(self) -> bool:
        """Return whether all input that was taken is fully processed."""
        return True


def has_live_input(sources: Sequence[BatchSource]) -> bool:
    """Return whether a source that cannot be paused has records waiting."""
    return any(
        source.has_batch or source.remaining_steps for source in sources if not source.supports_backpressure
    )


class LiveScheduler:
    def __init__(
        self,
        sources: Sequence[BatchSource],
        workload: Workload,
        signals: Signals,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.sources = sources
        self.signals = signals
        self.degradation = DegradationController()
        self._workload = workload
        self._clock = clock
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._utilization = 0.0
        self._last_heartbeat = clock.get_time()

    def submit_call[T](self, call: Callable[[], T]) -> Future[T]:
        """Run `call` in the scheduler's thread, between cycles. Any thread may submit."""
        future: Future[T] = Future()
        self._calls.append((call, future))
        self.signals.wake.set()
        return future

    def is_healthy(self) -> bool:
        return self._clock.get_time() - self._last_heartbeat < HEARTBEAT_TIMEOUT_SECONDS

    def is_drained(self) -> bool:
        """Return whether all input that cannot be read again is processed. Scheduler thread only."""
        return self._workload.is_idle() and not has_live_input(self.sources)

    def wait_until_drained(self, timeout: float) -> None:
        """Block another thread until `is_drained`, or for `timeout` seconds."""
        deadline = self._clock.get_time() + timeout
        while self._clock.get_time() < deadline and not self.submit_call(self.is_drained).result():
            self._clock.sleep_for(MIN_CYCLE_SECONDS)

    def run(self, stopping: Event) -> None:
        self._last_heartbeat = self._clock.get_time()
        while not stopping.is_set():
            self.run_cycle()

    def run_cycle(self) -> None:
        self.signals.wake.clear()
        start_time = self._clock.get_time()
        self._workload.start_cycle(start_time)
        lag = self._read_sources(start_time)
        has_more_work = self._workload.process_input(self._clock.get_time() - start_time)
        self._workload.run_periodic_tasks(start_time)
        self._run_submitted_calls()
        busy_seconds = self._clock.get_time() - start_time
        if not has_more_work and not self._has_readable_input():
            if lag is not None and self.degradation.level == DegradationLevel.FULL:
                self._clock.sleep_for(max(0.0, MIN_CYCLE_SECONDS - busy_seconds))
            self._clock.wait_for(self.signals.wake, self._workload.get_idle_timeout())
        self._update_degradation(start_time, busy_seconds, lag or 0.0)

    def _may_advance(self, file: BatchSource) -> bool:
        # A batch that was started must be finished, even while a checkpoint pauses files.
        return bool(file.remaining_steps) or not self.signals.pause_files.is_set()

    def _has_readable_input(self) -> bool:
        if has_live_input(self.sources):
            return True
        files = (source for source in self.sources if source.has_batch or source.remaining_steps)
        return any(map(self._may_advance, files)) and self._workload.is_ready_for_files()

    def _read_sources(self, now: float) -> float | None:
        """Take a batch from each live source and a step from each file.

        Return the largest lag of a live batch, or None if there was none.
        """
        max_lag = None
        for source in self.sources:
            is_live = not source.supports_backpressure
            if not is_live and not self._may_advance(source):
                continue
            if not is_live and not self._workload.may_read_files():
                if not source.remaining_steps:
                    source.advance_idle_time(now)
                    source.run_step()
                continue
            if not source.remaining_steps:
                ready_time = source.start_batch(now, self.degradation.level, self._workload.heavy_sources)
                if is_live and ready_time is not None:
                    max_lag = max(max_lag or 0.0, now - ready_time)
            source.run_step()
            while is_live and source.remaining_steps:
                self._workload.process_input(0)
                source.run_step()
        return max_lag

    def _run_submitted_calls(self) -> None:
        for _ in range(len(self._calls)):
            call, future = self._calls.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)

    def _update_degradation(self, start_time: float, busy_seconds: float, lag: float) -> None:
        now = self._clock.get_time()
        self._last_heartbeat = now
        elapsed = max(now - start_time, 1e-6)
        smoothing = min(1.0, 2 * elapsed)
        self._utilization += (busy_seconds / elapsed - self._utilization) * smoothing
        losses = [source.measure_loss(elapsed) for source in self.sources]  # every source must measure
        self.degradation.update_level(now, lag, self._utilization if lag else 0.0, any(losses))
        self._workload.apply_level(self.degradation.level, now)
