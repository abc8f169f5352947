"""A thread and a bounded mailbox for one algorithm, so that a slow or stalled one delays no other actor."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from threading import Condition, Event, Thread, current_thread
from typing import Any

import numpy as np
from msgspec.structs import replace

from cisa.actors.algorithm_actor import AlgorithmActor
from cisa.actors.plugin_calls import MAX_STALLS, ThreadInterrupt, interrupt_thread
from cisa.bus.local import Bus
from cisa.bus.messages import ConnectionEnds, Connections, Message, SourcesRemoved, Tick, Update
from cisa.compiled.cache import compilation_listener
from cisa.daemon.scheduling.clock import SYSTEM_CLOCK, Clock
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.records import Records, take_rows

log = logging.getLogger(__name__)

MAX_QUEUED_CONNECTIONS = 1 << 18
MAX_QUEUED_MESSAGES = 4096
KEY_SAMPLING_INTERVAL = (
    4  # under load, an optional algorithm receives the connections of one key in this many
)
_SAMPLING_FIELDS = {"source": ("src_lo",), "target": ("dst_lo",), "global": ("src_lo", "dst_lo")}
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D

type Job = Message | tuple[Callable[[], Any], Future[Any]]


def sample_by_key(records: Records, key: str) -> Records:
    """Return the records of a fixed subset of the sources, targets or (for "global") address pairs.

    A sampled key loses no connection and no event, so its periodic series and its counts stay intact.
    """
    hashes = np.zeros(len(records), np.int64)
    for field in _SAMPLING_FIELDS[key]:
        hashes = (hashes ^ records[field]) * _HASH_MULTIPLIER
        hashes ^= hashes >> 32
    return take_rows(records, np.flatnonzero((hashes * _HASH_MULTIPLIER >> 48) % KEY_SAMPLING_INTERVAL == 0))


def _raise_interrupt() -> None:
    raise ThreadInterrupt


class AlgorithmThread:
    """The mailbox of one algorithm actor. Calling it enqueues a message; its length is the backlog."""

    def __init__(self, actor: AlgorithmActor, bus: Bus, wake: Event, clock: Clock = SYSTEM_CLOCK) -> None:
        """Start the thread. It publishes replies on `bus` and sets `wake` after each job."""
        self.actor = actor
        self.stall_count = 0
        self.skipped_count = 0  # connections that the algorithm did not receive
        self.is_disabled = False
        self._bus = bus
        self._wake = wake
        self._job_clock = clock
        self._jobs: deque[Job] = deque()
        self._condition = Condition()
        self._queued_connection_count = 0
        self._stall_count_at_reset = 0
        self._current_job: Job | None = None
        self._job_start_time = 0.0
        self._start_thread()

    def __len__(self) -> int:
        return len(self._jobs) + (self._current_job is not None)

    def __call__(self, message: Message) -> None:
        if isinstance(message, Connections | ConnectionEnds) and self._is_throttled():
            sample = sample_by_key(message.records, self.actor.algorithm.key)
            with self._condition:
                self.skipped_count += len(message.records) - len(sample)
            if not len(sample):
                return
            message = replace(message, records=sample)
        with self._condition:
            if self.is_disabled:
                self._reject_job(message)
            elif self._admit_message(message):
                self._jobs.append(message)
                self._condition.notify()

    def submit_call[T](self, call: Callable[[], T]) -> Future[T]:
        """Run `call`, which must not raise, in the algorithm's thread after the queued jobs.

        The future fails with `TimeoutError` if the algorithm is disabled, stalls, or has a full mailbox.
        """
        future: Future[T] = Future()
        with self._condition:
            if self.is_disabled or len(self._jobs) >= MAX_QUEUED_MESSAGES:
                self._reject_job((call, future))
            else:
                self._jobs.append((call, future))
                self._condition.notify()
        return future

    def check_stall(self, now: float, timeout: float) -> None:
        """Replace the thread and reject all jobs if the current job has run for over `timeout` seconds.

        The algorithm is restarted, or disabled after `MAX_STALLS` stalls. Compilation time does not count.
        """
        with self._condition:
            if compilation_listener:
                self._job_start_time = now
            if self._current_job is None or now - self._job_start_time <= timeout:
                return
            self.stall_count += 1
            self.is_disabled = self.stall_count - self._stall_count_at_reset >= MAX_STALLS
            consequence = "is off until the next reload" if self.is_disabled else "was restarted"
            log.warning("algorithm %s stalled for %g s and %s", self.actor.name, timeout, consequence)
            self.actor.last_failure = f"stalled for {timeout:g} s"
            interrupt_thread(self._thread)
            for job in (self._current_job, *self._jobs):
                self._reject_job(job)
            self._jobs.clear()
            self._current_job = None
            self._queued_connection_count = 0
            self._start_thread()
            if not self.is_disabled:
                self.submit_call(self.actor.restart_algorithm)

    def stop_thread(self) -> None:
        """End the thread after the queued jobs. Later jobs are rejected."""
        with self._condition:
            self.is_disabled = True
            self._jobs.append((_raise_interrupt, Future()))
            self._condition.notify()

    def reset_stall_count(self) -> None:
        """Enable the algorithm and allow `MAX_STALLS` more stalls. `stall_count` remains a running total."""
        self.is_disabled = False
        self._stall_count_at_reset = self.stall_count

    def _is_throttled(self) -> bool:
        return self.actor.algorithm.optional and self.actor.context.pressure >= DegradationLevel.FEWER_UPDATES

    def _admit_message(self, message: Message) -> bool:
        """Return whether to enqueue `message`, and count its connections as queued or skipped."""
        if isinstance(message, Connections | ConnectionEnds):
            is_full = (
                self._queued_connection_count >= MAX_QUEUED_CONNECTIONS
                or len(self._jobs) >= MAX_QUEUED_MESSAGES
            )
            if is_full:
                self._reject_job(message)
                return False
            self._queued_connection_count += len(message.records)
        elif len(self._jobs) >= 2 * MAX_QUEUED_MESSAGES and isinstance(message, SourcesRemoved):
            # `SourcesRemoved` cannot be dropped, so make `check_stall` see a timeout and restart.
            self._job_start_time = -math.inf
        return not isinstance(message, Tick) or len(self._jobs) < MAX_QUEUED_MESSAGES

    def _reject_job(self, job: Job) -> None:
        if isinstance(job, Update):
            self._bus.publish(self.actor.build_unchanged_result(job))
        elif isinstance(job, Connections | ConnectionEnds):
            self.skipped_count += len(job.records)
        elif isinstance(job, tuple) and not job[1].done():
            job[1].set_exception(TimeoutError(f"algorithm {self.actor.name} is not answering"))

    def _handle_message(self, message: Message) -> Sequence[Message]:
        return self.actor.handle_message(message)

    def _start_thread(self) -> None:
        self._thread = Thread(
            target=self._run_until_interrupted, name=f"algorithm {self.actor.name}", daemon=True
        )
        self._thread.start()

    def _run_until_interrupted(self) -> None:
        with suppress(ThreadInterrupt):
            self._run_jobs()

    def _run_jobs(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._jobs)
                job = self._current_job = self._jobs.popleft()
                self._job_start_time = self._job_clock.get_time()
                if isinstance(job, Connections | ConnectionEnds):
                    self._queued_connection_count -= len(job.records)
            result: Any = job[0]() if isinstance(job, tuple) else self._handle_message(job)
            with self._condition:
                if self._thread is not current_thread():
                    return  # `check_stall` replaced this thread and rejected its job
                if not isinstance(job, tuple):
                    for reply in result:
                        self._bus.publish(reply)
                elif not job[1].done():
                    job[1].set_result(result)
                self._current_job = None
            self._wake.set()
