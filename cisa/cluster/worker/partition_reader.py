"""The input of a worker's actors. One reader feeds the source actors, and another the shared algorithms."""

import time
from collections import Counter
from collections.abc import Callable

from cisa.actors.publisher import Publisher, get_tick_time
from cisa.cluster.nats.packing import count_records, unpack_records
from cisa.cluster.nats.schema import MALFORMED, MessageRejectedError, Rejections
from cisa.cluster.worker.assembler import Batch, BatchAssembler
from cisa.cluster.worker.clocks import PRESENT, Timelines
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.daemon.scheduling.live_input import BatchSource
from cisa.inputs.shedding import sample_connections
from cisa.inputs.table.flows import Events
from cisa.records import SECOND, Array, Records, concatenate_rows

LOCAL = ""  # the key of the reader for the worker's own partitions; the other key is `SHARED`

IDLE_TIMELINE_SECONDS = 30.0  # a timeline without a batch for this long is ticked only once in this long
END_OF_FILE_SECONDS = 10.0  # after this idle time, a sensor is assumed to have reached the end of a file

# Reasons for lost connections. They are metric labels.
STREAM_FULL = "stream full"
SAMPLED = "sampled"


class PartitionReader:
    def __init__(
        self, mask: int, publisher: Publisher, is_paused: Callable[[], bool], needs_end_events: int
    ) -> None:
        self.assembler = BatchAssembler(mask)
        self.timelines = Timelines()
        self.publisher = publisher
        self.is_paused = is_paused
        self.needs_end_events = needs_end_events
        self.rejected = Rejections()
        self.lost = Counter({STREAM_FULL: 0, SAMPLED: 0})
        # As in a single process, a file waits for the actors, and only live input causes degradation.
        self._file_source = _PartitionSource(self, supports_backpressure=True)
        self.batch_sources = [_PartitionSource(self, supports_backpressure=False), self._file_source]

    def publish_ticks(self) -> None:
        """Advance each timeline by its idle time, and delete those whose sources have all expired."""
        now = time.monotonic()
        assembler = self.assembler
        publisher = self.publisher
        files = self._file_source
        is_drained = assembler.is_caught_up and not assembler.buffered_bytes and not files.remaining_steps
        max_idle_duration = 3 * publisher.window + 4 * IDLE_TIMELINE_SECONDS * SECOND
        for name, timeline in list(self.timelines.items()):
            idle_seconds = now - timeline.last_batch_time
            is_throttled = (
                name != PRESENT and idle_seconds > IDLE_TIMELINE_SECONDS > now - timeline.last_tick_time
            )
            has_unfinished_batch = files.remaining_steps and files.timeline_name == name
            if not timeline.clock or is_throttled or has_unfinished_batch:
                continue
            if is_drained:
                timeline.idle_duration = int(idle_seconds * SECOND)
            timeline.last_tick_time = now
            last_clock = publisher.clocks.get(timeline.input_id, 0)
            is_reading = (
                timeline.supports_backpressure and timeline.idle_duration < END_OF_FILE_SECONDS * SECOND
            )
            tick_time = get_tick_time(
                timeline.clock + timeline.idle_duration, last_clock, is_reading=is_reading
            )
            if tick_time:
                publisher.publish_tick(timeline.input_id, tick_time)
            if last_clock and timeline.idle_duration > max_idle_duration:
                del self.timelines[name]
                del publisher.clocks[timeline.input_id]

    def unpack_batch(self, batch: Batch, input_id: int) -> Records:
        records = unpack_records(batch.parts, input_id)
        if invalid_count := sum(map(count_records, batch.parts.values())) - len(records):
            error = MessageRejectedError(MALFORMED, f"{invalid_count} invalid connections were dropped")
            self.rejected.record_rejection(batch.first_part.input_name, error)
        return records


class _PartitionSource(BatchSource):
    """The batches of a reader that come from files, or those that come from live input."""

    def __init__(self, reader: PartitionReader, *, supports_backpressure: bool) -> None:
        super().__init__(supports_backpressure=supports_backpressure)
        self.timeline_name = PRESENT  # of the current batch
        self._reader = reader

    @property
    def has_batch(self) -> bool:
        return not self._reader.is_paused() and self._reader.assembler.has_batch(self.supports_backpressure)

    def start_batch(self, now: float, level: DegradationLevel, heavy_sources: Array) -> float | None:
        reader = self._reader
        batches = [] if reader.is_paused() else reader.assembler.dequeue_batches(self.supports_backpressure)
        if not batches:
            return None
        self.timeline_name = batches[0].timeline_name
        outcome_arrays = []
        end_arrays = []
        for batch in batches:
            timeline = reader.timelines.advance_clock(self.timeline_name, batch.first_part.clock, now)
            if not batch.first_part.has_end_events:
                outcome_arrays.append(reader.unpack_batch(batch, timeline.input_id))
            elif reader.needs_end_events:
                end_arrays.append(reader.unpack_batch(batch, timeline.input_id))
            self.processed_count += sum(map(count_records, batch.parts.values()))
        timeline.supports_backpressure = self.supports_backpressure
        outcome_events = concatenate_rows(outcome_arrays)
        if level >= DegradationLevel.SAMPLE_HEAVY and not self.supports_backpressure:
            retained_count = sample_connections(outcome_events, heavy_sources)
            reader.lost[SAMPLED] += len(outcome_events) - retained_count
            outcome_events = outcome_events[:retained_count]
        events = Events(outcome_events, concatenate_rows(end_arrays))
        arrival_time = min(batch.arrival_time for batch in batches)
        self.remaining_steps = reader.publisher.publish_batch(
            events, timeline.input_id, timeline.clock, arrival_time
        )
        return arrival_time

    def publish_tick(self) -> None:
        if not self.supports_backpressure:  # the two sources share their timelines
            self._reader.publish_ticks()

    def measure_loss(self, elapsed: float) -> bool:
        reader = self._reader
        previous_count = reader.lost[STREAM_FULL]
        reader.lost[STREAM_FULL] = reader.assembler.lost_count
        return reader.lost[STREAM_FULL] > previous_count
