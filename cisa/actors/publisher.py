"""Publishes connections in timestamp order, interleaved with the ticks of their input's clock."""

import time
from collections.abc import Iterator

import numpy as np

from cisa.bus.local import Bus
from cisa.bus.messages import ConnectionEnds, Connections, Message, Tick
from cisa.inputs.table.flows import Events
from cisa.records import DAY, SECOND, Records, take_rows

MIN_TICKS_PER_WINDOW = 4  # measured in record time, not wall-clock time


class InputBacklogs(Message, frozen=True):
    """The time ranges that inputs have read but not ticked. It precedes each `InputClocks`."""

    ranges: tuple[tuple[int, int], ...]  # each excludes its start and includes its end


class Publisher:
    """The entry point of connection events to a bus. Its messages are addressed to the recipient `to`."""

    def __init__(self, bus: Bus, window: int, to: str = "") -> None:
        self.bus = bus
        self.window = window
        self.clocks: dict[int, int] = {}  # the time of the last tick, by input id
        self._read_clocks: dict[int, int] = {}  # the clock of the last batch with connections, by input id
        self._read_times: dict[int, int] = {}  # the time of that batch's newest record, by input id
        self._recipient = to

    def publish_batch(
        self, events: Events, input_id: int, clock: int, arrival_time: float = 0.0
    ) -> Iterator[None]:
        """Publish `events`, yielding at each tick so that the caller can run the actors.

        One batch of a log can span weeks, and each part must be classified before the window moves past
        it. Ticks are aligned to fixed times, so verdicts do not depend on batch boundaries or partitioning.
        """
        interval = self.window // MIN_TICKS_PER_WINDOW
        records = _sort_by_time(events.outcome_events)
        while len(records):
            first_time = int(records["time"][0])
            now = min(first_time, clock)
            tick_time = now - now % interval
            last_tick = self.clocks.setdefault(input_id, tick_time)
            self._read_clocks[input_id] = clock
            # The newest records are ahead of `clock`. An outlier extends the backlog by one interval at most.
            self._read_times[input_id] = max(clock, min(int(records["time"][-1]), clock + interval))
            has_clock_stepped_back = now <= last_tick - interval
            if tick_time > last_tick or has_clock_stepped_back:
                self.publish_tick(input_id, tick_time)
                yield
            interval_end = (max(first_time, self.clocks[input_id]) // interval + 1) * interval
            if records["time"][-1] < interval_end:
                record_count = len(records)
            else:
                record_count = int(np.searchsorted(records["time"], interval_end))
            self.bus.publish(Connections(records[:record_count], arrival_time), self._recipient)
            records = records[record_count:]
            if len(records):
                yield
        if len(events.end_events):
            self.bus.publish(ConnectionEnds(events.end_events), self._recipient)

    def publish_tick(self, input_id: int, now: int, *, final: bool = False) -> None:
        self.clocks[input_id] = now
        self.bus.publish(Tick(input_id, now, final), self._recipient)

    def get_read_clocks(self) -> list[int]:
        """Return how far each input has been read, which can be hours past its last tick."""
        return [max(tick, self._read_clocks.get(input_id, tick)) for input_id, tick in self.clocks.items()]

    def get_backlogs(self) -> tuple[tuple[int, int], ...]:
        """Return the last tick and the read time of each input that has read past that tick."""
        return tuple(
            (last_tick, self._read_times[input_id])
            for input_id, last_tick in self.clocks.items()
            if self._read_times.get(input_id, last_tick) > last_tick
        )


def get_tick_time(clock: int, last_tick: int, *, is_reading: bool) -> int:
    """Return the time for a tick between batches.

    While an input reads records more than a day old, only the ticks of `publish_batch` advance the window.
    """
    is_reading_backlog = is_reading and clock < time.time() * SECOND - DAY
    return last_tick if is_reading_backlog else clock


def _sort_by_time(records: Records) -> Records:
    times = np.ascontiguousarray(records["time"])
    if (times[1:] >= times[:-1]).all():
        return records
    return take_rows(records, times.argsort(kind="stable"))
