"""The bounded queue between the detection and the thread that writes the history."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock
from typing import NamedTuple

from cisa.bus.local import Bus
from cisa.bus.messages import ConnectionEnds, Connections
from cisa.files import replace_atomically
from cisa.history.open_segment import END_EVENTS, OUTCOME_EVENTS
from cisa.history.store import HistoryStore
from cisa.monitoring.status import HistoryStatus
from cisa.records import Records, concatenate_rows

log = logging.getLogger(__name__)

MAX_QUEUED_EVENTS = 1 << 18
MAX_QUEUED_BATCHES = 1 << 14
BACKLOG_EVENTS = MAX_QUEUED_EVENTS // 4  # above this, input that can wait should wait
MERGE_EVENTS = 1 << 13  # small batches are concatenated up to this size
WRITE_INTERVAL_SECONDS = 1.0
POLL_SECONDS = 0.2
STALL_SECONDS = 2.0

# Reasons for connections that were not stored. They are metric labels.
OVERLOAD = "overload"
STORAGE = "storage"


class _Batch(NamedTuple):
    events: Records
    event_type: int


class Recorder:
    """Queues connection events without blocking, and writes them while the detection keeps up."""

    def __init__(self, store: HistoryStore) -> None:
        self.store = store
        self._shed_counts = Counter({OVERLOAD: 0})
        self._batches: deque[_Batch] = deque()
        self._queued_count = 0
        self._lock = Lock()
        self._wake = Event()
        self._last_progress_time = 0.0
        self._position_path = store.directory / "position"
        self._saved_position = ""
        with suppress(OSError, ValueError):
            self._saved_position = self._position_path.read_text()
        self.position = self._saved_position  # where a cluster's console resumes; set after each enqueue

    @property
    def has_backlog(self) -> bool:
        return self._queued_count > BACKLOG_EVENTS or len(self._batches) > MAX_QUEUED_BATCHES // 2

    def should_delay_files(self) -> bool:
        """Return whether files should wait for the queue. They never wait for a paused or stalled writer."""
        return self.has_backlog and time.monotonic() - self._last_progress_time < STALL_SECONDS

    def subscribe_to(self, bus: Bus) -> None:
        bus.subscribe(Connections, lambda message: self.enqueue_events(message.records, OUTCOME_EVENTS))
        bus.subscribe(ConnectionEnds, lambda message: self.enqueue_events(message.records, END_EVENTS))

    def enqueue_events(self, events: Records, event_type: int) -> None:
        with self._lock:
            if self._queued_count < MAX_QUEUED_EVENTS and len(self._batches) < MAX_QUEUED_BATCHES:
                self._batches.append(_Batch(events, event_type))
                self._queued_count += len(events)
            elif event_type == OUTCOME_EVENTS:
                self._shed_counts[OVERLOAD] += len(events)
        if self._queued_count > BACKLOG_EVENTS // 2 or self.has_backlog:
            self._wake.set()

    def count_shed(self, connection_count: int) -> None:
        with self._lock:
            self._shed_counts[OVERLOAD] += connection_count

    def get_status(self) -> HistoryStatus:
        store = self.store
        return HistoryStatus(
            connections=store.row_count,
            bytes=store.byte_count,
            max_bytes=store.max_bytes,
            oldest_write_time=min((segment.write_time for segment in store.segments), default=0),
            queued=self._queued_count,
            shed={**self._shed_counts, STORAGE: store.lost_count},
        )

    def run(self, is_overloaded: Callable[[], bool], written: Event, stopping: Event) -> None:
        """Write until `stopping` is set. While `is_overloaded`, pause, so that the queue fills and sheds.

        Set `written` after each write that had a backlog.
        """
        self._call_guarded(self.store.restore_journal)
        while not stopping.is_set():
            if is_overloaded():
                stopping.wait(POLL_SECONDS)
                continue
            self._wake.clear()
            had_backlog = self.has_backlog
            self._call_guarded(self.write_queued)
            if had_backlog or self._wake.is_set():
                written.set()
            deadline = time.monotonic() + WRITE_INTERVAL_SECONDS
            while time.monotonic() < deadline and not (stopping.is_set() or self._wake.wait(POLL_SECONDS)):
                pass
        self._call_guarded(self.write_queued)

    def write_queued(self, now: float) -> None:
        """Store the batches that are in the queue now."""
        position = self.position
        remaining_count = len(self._batches)
        while remaining_count:
            batches = self._dequeue_batches(remaining_count)
            remaining_count -= len(batches)
            self._last_progress_time = time.monotonic()
            for event_type in (OUTCOME_EVENTS, END_EVENTS):
                parts = [batch.events for batch in batches if batch.event_type == event_type]
                self.store.add_events(concatenate_rows(parts), event_type, now)
        self.store.save_changes(now)
        self._last_progress_time = time.monotonic()
        if position != self._saved_position:
            # If this fails, so has the journal, and the store has counted that.
            with suppress(OSError), replace_atomically(self._position_path, durable=False) as file:
                file.write(position.encode())
            self._saved_position = position

    def _dequeue_batches(self, max_count: int) -> list[_Batch]:
        with self._lock:
            batches = [self._batches.popleft()]
            event_count = len(batches[0].events)
            while len(batches) < max_count and event_count + len(self._batches[0].events) <= MERGE_EVENTS:
                batches.append(self._batches.popleft())
                event_count += len(batches[-1].events)
            self._queued_count -= event_count
        return batches

    def _call_guarded(self, write: Callable[[float], None]) -> None:
        try:
            write(time.time())
        except Exception:  # if it propagated, it would stop the detection
            self.store.failure_count += 1
            log.exception("cannot write the connection history")
