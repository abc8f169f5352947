"""A live input as the scheduler sees it: its timelines, loss rate and resume position."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import Any, Protocol

from cisa.actors.publisher import get_tick_time
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.daemon.scheduling.feed_reader import Batch, FeedReader
from cisa.inputs.reader import SEQUENCE_GAP
from cisa.inputs.senders import UNNAMED_SENDER
from cisa.inputs.table.flows import Events
from cisa.inputs.timelines import InputTimelines, Timeline
from cisa.records import DAY, HOUR, SECOND, Array

MAX_SAVED_FLOWS = 1 << 15
CLOCK_SKEW_THRESHOLD = 300 * SECOND
LOSS_HALF_LIFE_SECONDS = 3.0  # approximately the response timeout of a flow


class EventPublisher(Protocol):
    """The destination of an input's connections: the pipeline, or a sensor's publisher to the workers."""

    clocks: dict[int, int]

    @property
    def needs_end_events(self) -> int: ...

    def publish_batch(
        self, events: Events, input_id: int, clock: int, arrival_time: float
    ) -> Iterator[None]: ...

    def publish_tick(self, input_id: int, now: int) -> None: ...


class BatchSource:
    """The scheduler's interface to an input."""

    def __init__(self, *, supports_backpressure: bool) -> None:
        self.supports_backpressure = supports_backpressure
        self.processed_count = 0
        self.remaining_steps: Iterator[None] | None = None  # the rest of a batch that spans several ticks

    @property
    def has_batch(self) -> bool:
        raise NotImplementedError

    def start_batch(self, now: float, level: DegradationLevel, heavy_sources: Array) -> float | None:
        """Start the next batch. Return the time at which it was ready, or None if it has no records."""
        raise NotImplementedError

    def advance_idle_time(self, now: float) -> None:
        """Advance the input's clock if it has no batch. This takes no input, so it needs no allowance."""

    def run_step(self) -> None:
        if self.remaining_steps and next(self.remaining_steps, True):
            self.remaining_steps = None

    def publish_tick(self) -> None:
        """Publish the input's clock to the actors."""

    def measure_loss(self, elapsed: float) -> bool:
        """Return whether input was lost since the last call."""
        return False


class LiveInput(BatchSource):
    def __init__(
        self,
        input_ids: range,
        reader: FeedReader,
        publisher: EventPublisher,
        flow_capacity: int,
        answer_seconds: float,
    ) -> None:
        """Track the records of `reader`. `input_ids` has an ID for each possible timeline."""
        super().__init__(supports_backpressure=reader.feed.supports_backpressure)
        self.reader = reader
        self.feed = reader.feed
        self.timelines = InputTimelines(
            input_ids,
            flow_capacity,
            answer_seconds,
            self.feed.stats,
            needs_end_events=publisher.needs_end_events,
        )
        self.loss_rate = 0.0
        self.skew_seconds = 0.0  # how far its last timestamp was ahead of this host's clock
        self._publisher = publisher
        self._position = self.feed.get_position()
        self._open_time = time.monotonic()
        self._last_arrival_time = 0  # of the last records, in microseconds since `_open_time`
        self._overload_shed_count = 0
        self._lost_count = 0
        self._recent_lost_count = 0.0
        self._recent_processed_count = 0.0

    def get_clock(self, timeline: Timeline) -> int:
        """Return the time of `timeline`, or 0 if it is unknown.

        Timestamps over a day ahead of this host do not advance the first timeline, which also has the sources
        of inputs that are no longer configured.
        """
        clock = timeline.tracker.table.clock
        if timeline.input_id == self.timelines.input_ids[0] and clock > time.time() * SECOND + DAY:
            return self._publisher.clocks.get(timeline.input_id, 0)
        return clock + int(timeline.idle_seconds * SECOND) if clock else 0

    @property
    def has_batch(self) -> bool:
        return bool(self.reader)

    def start_batch(self, now: float, level: DegradationLevel, heavy_sources: Array) -> float | None:
        self.reader.load_shedder.level = level
        self.reader.load_shedder.heavy_sources = heavy_sources
        batch = self.reader.dequeue_batch(now)
        if batch is None:
            self.advance_idle_time(now)
            return None
        self._process_batch(batch)
        return batch.ready_time if len(batch.records) else None

    def _process_batch(self, batch: Batch) -> None:
        records = batch.records
        self._position = batch.position
        if not len(records):
            return
        self.skew_seconds = int(records["time"][-1]) / SECOND - time.time()
        self._recent_processed_count += len(records)
        self._last_arrival_time = int((batch.arrival_time - self._open_time) * SECOND)
        wall_time = int((time.time() - time.monotonic() + batch.arrival_time) * SECOND)
        self._register_clocks()
        results = self.timelines.track_records(records, self._last_arrival_time, wall_time)
        results += self.timelines.advance_idle_time(self._last_arrival_time)
        self.processed_count += len(records)
        self._warn_of_skew()
        self._publish_events(results, batch.arrival_time)

    def advance_idle_time(self, now: float) -> None:
        """Advance the clocks by wall time, but only for as long as the feed is known to be drained."""
        drained_until = self._last_arrival_time + int(self.reader.drained_seconds * SECOND)
        if not self.reader:
            self._publish_events(self.timelines.advance_idle_time(drained_until), now)

    def _register_clocks(self) -> None:
        """Give the publisher the clocks of restored timelines, which get no tick during a backlog."""
        for timeline in self.timelines:
            if clock := self.get_clock(timeline):
                self._publisher.clocks.setdefault(timeline.input_id, clock)

    def _publish_events(self, results: list[tuple[Timeline, Events]], arrival_time: float) -> None:
        steps = [
            self._publisher.publish_batch(events, timeline.input_id, self.get_clock(timeline), arrival_time)
            for timeline, events in results
        ]
        if steps:
            self.remaining_steps = chain(*steps)

    def publish_tick(self) -> None:
        if self.supports_backpressure and (self.remaining_steps or self.reader):
            return  # A file with a backlog is ticked by its own data.
        for timeline in self.timelines:
            if clock := self.get_clock(timeline):
                last_tick = self._publisher.clocks.get(timeline.input_id, clock)
                is_reading = self.supports_backpressure and timeline.idle_seconds < 1
                tick_time = get_tick_time(clock, last_tick, is_reading=is_reading)
                self._publisher.publish_tick(timeline.input_id, tick_time)

    def measure_loss(self, elapsed: float) -> bool:
        lost_counts = self.feed.stats.lost.copy()  # the reader thread updates the original
        # A sequence gap is loss upstream, which the flow pairer accounts for. It does not indicate overload.
        lost_count = self.reader.dropped_count + lost_counts.total() - lost_counts[SEQUENCE_GAP]
        newly_lost_count = lost_count - self._lost_count
        self._lost_count = lost_count
        decay = 0.5 ** (elapsed / LOSS_HALF_LIFE_SECONDS)
        self._recent_lost_count = self._recent_lost_count * decay + newly_lost_count
        self._recent_processed_count *= decay
        self.loss_rate = self._recent_lost_count / (
            self._recent_lost_count + self._recent_processed_count + 1
        )
        for timeline in self.timelines:
            timeline.tracker.table.set_loss_rate(round(self.loss_rate, 3))
        previous_shed_count = self._overload_shed_count
        self._overload_shed_count = self.reader.load_shedder.shed_counts["overload"]
        return newly_lost_count > 0 or self._overload_shed_count > previous_shed_count

    def save_state(self) -> dict[str, Any]:
        return {
            "name": self.feed.name,
            "position": self._position,
            **self.timelines.save_state(MAX_SAVED_FLOWS),
        }

    def get_sender_name(self, key: int) -> str:
        return "unnamed" if key == UNNAMED_SENDER else self.feed.stats.sender_names.get(key, f"{key:08x}")

    def _warn_of_skew(self) -> None:
        """Warn if a sender of the last batch is notably ahead of this host."""
        key, skew = self.timelines.sender_clocks.get_max_batch_skew()
        if skew > CLOCK_SKEW_THRESHOLD:
            subject = (
                "its timestamps" if key == UNNAMED_SENDER else f"timestamps of {self.get_sender_name(key)}"
            )
            self.feed.stats.add_warning(
                f"{subject} are {skew / HOUR:.1f} hours ahead of this host; check its clock and timezone"
            )
