"""The thread that polls one feed, and the bounded queue between it and the actors."""

import logging
import time
from collections import deque
from threading import Condition, Event
from typing import Any, NamedTuple

from cisa.daemon.scheduling.load_shedder import LoadShedder
from cisa.inputs.reader import BatchingFeed, BufferedFeed, Feed
from cisa.records import Records, concatenate_rows

log = logging.getLogger(__name__)

POLL_TIMEOUT_SECONDS = 0.25
WARNING_EXPIRY_SECONDS = 300.0  # a warning that does not recur lasts one to two such intervals
MAX_QUEUED_RECORDS = 3 << 18
BATCH_SIZE = 1 << 16
FULL_QUEUE_DELAY_SECONDS = 0.7  # a queue whose oldest batch has waited this long counts as full
MAX_BATCH_AGE_SECONDS = 1.2  # an older batch is dropped, so that newer ones get timely verdicts


class Batch(NamedTuple):
    records: Records
    arrival_time: float
    position: Any
    enqueue_time: float
    ready_time: float  # the earliest time at which it could have been dequeued


class FeedReader:
    def __init__(self, feed: Feed, wake: Event) -> None:
        self.feed = feed
        self.load_shedder = LoadShedder()
        self.queued_count = 0
        self.dropped_count = 0
        self.failure_count = 0
        self.drained_seconds = 0.0  # seconds that the feed is known to have been empty
        self.last_arrival = time.monotonic()
        self._batches: deque[Batch] = deque()
        self._condition = Condition()
        self._wake = wake
        self._logged_warnings: set[str] = set()
        self._last_expiry_time = time.monotonic()
        self._rejected_count = 0
        self._read_warning = ""

    def __bool__(self) -> bool:
        return bool(self._batches)

    def run(self, stopping: Event) -> None:
        try:
            while not stopping.is_set():
                try:
                    self._poll_feed(stopping)
                    self._set_read_warning("")
                except Exception as error:
                    self.failure_count += 1
                    self._set_read_warning(f"cannot read, and will try again: {error}")
                    stopping.wait(1)
                self.update_warnings(time.monotonic())
        finally:
            self.feed.close()

    def dequeue_batch(self, now: float) -> Batch | None:
        """Remove the oldest batches, up to about `BATCH_SIZE` records, and return them merged."""
        with self._condition:
            while (
                not self.feed.supports_backpressure
                and self._batches
                and now - self._batches[0].enqueue_time > MAX_BATCH_AGE_SECONDS
            ):
                self._drop_oldest_batch()
            batches: list[Batch] = []
            record_count = 0
            while self._batches and record_count < BATCH_SIZE:
                batches.append(self._batches.popleft())
                record_count += len(batches[-1].records)
            self.queued_count -= record_count
            self._condition.notify()
        if not batches:
            return None
        return batches[0]._replace(
            records=concatenate_rows([batch.records for batch in batches]), position=batches[-1].position
        )

    def _poll_feed(self, stopping: Event) -> None:
        records = self.feed.poll_batch(POLL_TIMEOUT_SECONDS)
        now = time.monotonic()
        if records is None:
            self.drained_seconds += POLL_TIMEOUT_SECONDS
            return
        if len(records):
            self.drained_seconds = 0.0
            self.last_arrival = now
        age = self.feed.get_batch_age() if isinstance(self.feed, BufferedFeed) else 0.0
        if len(records) and not self.feed.supports_backpressure:
            records = self.load_shedder(records, now, self._get_fill_ratio(now))
        batching_delay = self.feed.batching_delay_seconds if isinstance(self.feed, BatchingFeed) else 0.0
        batch = Batch(
            records=records,
            arrival_time=now - age,
            position=self.feed.get_position(),
            enqueue_time=now,
            ready_time=now - max(age - batching_delay, 0.0),
        )
        with self._condition:
            while (
                self.feed.supports_backpressure and self.queued_count >= BATCH_SIZE and not stopping.is_set()
            ):
                self._condition.wait(POLL_TIMEOUT_SECONDS)
            while (
                not self.feed.supports_backpressure
                and self._batches
                and self.queued_count + len(records) > MAX_QUEUED_RECORDS
            ):
                self._drop_oldest_batch()
            if not len(records) and self._batches:
                self._batches[-1] = self._batches[-1]._replace(position=batch.position)
            else:
                self._batches.append(batch)
            self.queued_count += len(records)
        if len(records):
            self._wake.set()

    def _get_fill_ratio(self, now: float) -> float:
        with self._condition:
            delay = now - self._batches[0].enqueue_time if self._batches else 0.0
            return max(self.queued_count / MAX_QUEUED_RECORDS, delay / FULL_QUEUE_DELAY_SECONDS)

    def _drop_oldest_batch(self) -> None:
        record_count = len(self._batches.popleft().records)
        self.queued_count -= record_count
        self.dropped_count += record_count

    def _set_read_warning(self, message: str) -> None:
        """Replace the warning about a failed poll. An empty `message` clears it."""
        if message != self._read_warning:
            self.feed.stats.set_condition(self._read_warning, is_active=False)
            self.feed.stats.set_condition(message, is_active=bool(message))
            self._read_warning = message

    def update_warnings(self, now: float) -> None:
        """Log the feed's new warnings, and periodically remove those whose cause has not recurred."""
        stats = self.feed.stats
        rejected_count = stats.rejected.total()
        if rejected_count > self._rejected_count and stats.first_rejected:
            stats.add_warning(f"rejected {stats.first_rejected}; further ones are only counted")
        self._rejected_count = rejected_count
        warnings = list(stats.warnings)
        for warning in warnings:
            if warning not in self._logged_warnings:
                log.warning("%s: %s", self.feed.name, warning)
        self._logged_warnings = set(warnings)
        if now - self._last_expiry_time >= WARNING_EXPIRY_SECONDS:
            self._last_expiry_time = now
            stats.expire_warnings()
