"""Reordering of the flow table's events into batches of connections whose features can be computed.

The order of events depends on how the input was batched, because an unanswered attempt is reported only after
a timeout. Events are therefore buffered until every earlier connection must have an outcome, and then enter
the history in start order. As a result, a capture gives the same feature values offline and live.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cisa.features.connections.catalogue import ConnectionFeatures
from cisa.features.connections.history import MAX_LOOKBACK, ConnectionHistory
from cisa.records import SECOND, Records, concatenate_rows, take_rows

MAX_BUFFERED_EVENTS = 1 << 17  # of each type; above this, the older half is released early
RELEASE_INTERVAL = SECOND // 4  # the clock must move this far before the buffers are checked again
_CLOCK_WINDOW_SIZE = 4  # the clock is the minimum of this many timestamps, so one outlier cannot advance it
_APPEND_BATCH_SIZE = MAX_LOOKBACK // 4
_MAX_TIME = 1 << 62


def sort_by_start_time(records: Records) -> Records:
    """Sort `records` by start time, and then by ports."""
    ports = records["src_port"].astype(np.int64) << 16 | records["dst_port"]
    return take_rows(records, np.lexsort((ports, records["time"])))


class _ReorderBuffer:
    def __init__(self) -> None:
        self.batches: list[Records] = []
        self.event_count = 0

    def add_events(self, records: Records) -> None:
        self.batches.append(records)
        self.event_count += len(records)

    def pop_before(self, cutoff: int) -> Records:
        """Remove the events that start before `cutoff`, and return them in start order."""
        records = concatenate_rows(self.batches)
        is_ready = records["time"] < cutoff
        self.batches = []
        self.event_count = 0
        self.add_events(take_rows(records, np.flatnonzero(~is_ready)))
        return sort_by_start_time(take_rows(records, np.flatnonzero(is_ready)))

    def get_overflow_cutoff(self) -> int:
        """Return the cutoff that releases half of an overfull buffer, and nothing from any other."""
        if self.event_count <= MAX_BUFFERED_EVENTS:
            return -_MAX_TIME
        return int(np.median(np.concatenate([batch["time"] for batch in self.batches]))) + 1


class ConnectionStream:
    """Reorder buffers for outcome events and end events, and the history that they feed."""

    def __init__(self, answer_seconds: float) -> None:
        self.history = ConnectionHistory()
        self.reorder_delay = int(answer_seconds * SECOND) + RELEASE_INTERVAL
        self._outcome_events = _ReorderBuffer()
        self._end_events = _ReorderBuffer()
        self._clock = 0
        self._last_check_time = 0

    def add_outcome_events(self, records: Records) -> None:
        if len(records):
            self._outcome_events.add_events(records)
            self._clock = int(records["time"][-_CLOCK_WINDOW_SIZE:].min())

    def add_end_events(self, records: Records) -> None:
        self._end_events.add_events(records)

    def get_pending_events(self) -> tuple[Records, Records]:
        """Return the buffered outcome events and end events."""
        return concatenate_rows(self._outcome_events.batches), concatenate_rows(self._end_events.batches)

    def save(self) -> dict[str, Any]:
        outcome_events, end_events = self.get_pending_events()
        return {"history": self.history.save(), "early": outcome_events, "ends": end_events}

    def restore_state(self, saved: dict[str, Any]) -> None:
        self.history.append_entries(saved["history"])
        self._outcome_events.add_events(saved["early"])
        self._end_events.add_events(saved["ends"])

    @property
    def is_full(self) -> bool:
        return max(self._outcome_events.event_count, self._end_events.event_count) > MAX_BUFFERED_EVENTS

    def iter_ready_batches(
        self, now: int | None = None, *, final: bool = False
    ) -> Iterator[ConnectionFeatures]:
        """Yield batches of ended connections whose windows are complete, or all of them if `final`.

        `now` overrides the clock derived from the events. A batch is valid until the next one is requested.
        """
        clock = self._clock if now is None else now
        if (
            now is None
            and not (final or self.is_full)
            and abs(clock - self._last_check_time) < RELEASE_INTERVAL
        ):
            return
        self._last_check_time = clock
        cutoff = _MAX_TIME if final else self._get_cutoff(clock)
        outcome_events = self._outcome_events.pop_before(cutoff)
        end_events = self._end_events.pop_before(cutoff)
        while len(outcome_events) or len(end_events):
            self.history.append_records(outcome_events[:_APPEND_BATCH_SIZE])
            outcome_events = outcome_events[_APPEND_BATCH_SIZE:]
            ready_count = len(end_events)
            if len(outcome_events):
                ready_count = int(np.searchsorted(end_events["time"], outcome_events["time"][0]))
            if ready_count:
                yield ConnectionFeatures(end_events[:ready_count], self.history)
            end_events = end_events[ready_count:]

    def _get_cutoff(self, clock: int) -> int:
        return max(
            clock - self.reorder_delay,
            self._outcome_events.get_overflow_cutoff(),
            self._end_events.get_overflow_cutoff(),
        )
