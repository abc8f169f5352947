"""The timelines of one input. Each has its own connection tracker, clock and input ID."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cisa.inputs.reader import InputStats
from cisa.inputs.sender_clocks import MAX_TIMELINES, NO_WALL_TIME, SenderClocks
from cisa.inputs.table.flows import Events, allocate_event_buffers
from cisa.inputs.tracker import ConnectionTracker
from cisa.records import RECORD, SECOND, Records, take_rows

INPUT_ID_COUNT = 1 << 8 * RECORD["input"].itemsize
TOO_MANY_CLOCKS_WARNING = "its senders have too many different clocks, so some share one; synchronise them"

_MIN_IDLE_STEP_SECONDS = 0.2
# Each timeline's fraction of the input's flow capacity, once there are two. The fractions add up to 1.
_CAPACITY_DIVISORS = (2, 4, 16, 16) + (8 * (MAX_TIMELINES - 4),) * (MAX_TIMELINES - 4)


def get_timeline_ids(input_index: int, input_count: int) -> range:
    """Return the input IDs for the timelines of an input. The first is `input_index`."""
    return range(input_index, INPUT_ID_COUNT, input_count)[:MAX_TIMELINES]


def split_input_id(input_id: int, input_count: int) -> tuple[int, int]:
    """Return the timeline index and the input index of an ID from `get_timeline_ids`."""
    return divmod(input_id, input_count)


@dataclass
class Timeline:
    input_id: int
    tracker: ConnectionTracker
    arrival_time: int = 0  # `now` of its last record
    idle_seconds: float = 0.0  # for how long it is known to have had no record


class InputTimelines:
    """Splits an input's records by timeline, so that one sender's clock cannot affect another's flows."""

    def __init__(
        self,
        input_ids: range,
        capacity: int,
        answer_seconds: float,
        stats: InputStats,
        *,
        needs_end_events: int,
        has_end_deadline: bool = True,
    ) -> None:
        self.input_ids = input_ids
        self.sender_clocks = SenderClocks(len(input_ids))
        self._timelines: list[Timeline] = []
        self._capacity = capacity
        self._answer_seconds = answer_seconds
        self._stats = stats
        self._needs_end_events = needs_end_events
        self._has_end_deadline = has_end_deadline
        self._event_buffers = allocate_event_buffers()
        self._add_timeline(capacity)

    def __iter__(self) -> Iterator[Timeline]:
        return iter(self._timelines)

    def select_end_events(self, flags: int) -> None:
        self._needs_end_events = flags
        for timeline in self._timelines:
            timeline.tracker.table.select_end_events(flags)

    def track_records(
        self, records: Records, now: int = 0, wall_time: int = NO_WALL_TIME
    ) -> list[tuple[Timeline, Events]]:
        """Track `records`, which are modified. Return batches of events, each with its timeline.

        `now` and `wall_time` are as in `SenderClocks.assign_timelines`.
        """
        indices = self.sender_clocks.assign_timelines(records, now, wall_time)
        if indices is None:
            return [self._track_on_timeline(self._timelines[0], records, now)]
        results = self._add_timelines(self.sender_clocks.timeline_count)
        if len(self._timelines) == len(self.input_ids):
            self._stats.add_warning(TOO_MANY_CLOCKS_WARNING)
        for index in np.flatnonzero(np.bincount(indices)):
            timeline_records = take_rows(records, np.flatnonzero(indices == index))
            results.append(self._track_on_timeline(self._timelines[index], timeline_records, now))
        return results

    def advance_idle_time(self, now: int) -> list[tuple[Timeline, Events]]:
        """Advance each timeline by the time from its last record to `now`. No earlier record may follow."""
        results = []
        for timeline in self._timelines:
            idle_seconds = (now - timeline.arrival_time) / SECOND
            if idle_seconds >= timeline.idle_seconds + _MIN_IDLE_STEP_SECONDS:
                timeline.idle_seconds = idle_seconds
                results.append((timeline, timeline.tracker.advance_idle_time(idle_seconds)))
        return results

    def save_state(self, max_count: int) -> dict[str, Any]:
        """Return the checkpoint entries of the input. `max_count` limits the flows of the first timeline."""
        first_state, *other_states = (
            timeline.tracker.save_state(_scale_capacity(max_count, index) if index else max_count)
            for index, timeline in enumerate(self._timelines)
        )
        return {
            "tracker": first_state,
            "other_trackers": other_states,
            "sender_clocks": self.sender_clocks.save_state(),
        }

    def restore_state(self, saved: dict[str, Any]) -> None:
        """Restore the result of `save_state`. A checkpoint of version 1 has only the key "tracker"."""
        states = [saved["tracker"], *saved.get("other_trackers", ())][: len(self.input_ids)]
        self._add_timelines(len(states))
        for timeline, state in zip(self._timelines, states, strict=True):
            state["table"]["flows"]["input"] = timeline.input_id
            state["halves"]["input"] = timeline.input_id
            timeline.tracker.restore_state(state)
        if "sender_clocks" in saved:
            self.sender_clocks.restore_state(saved["sender_clocks"])

    def _track_on_timeline(self, timeline: Timeline, records: Records, now: int) -> tuple[Timeline, Events]:
        records["input"] = timeline.input_id
        timeline.arrival_time = now
        timeline.idle_seconds = 0.0
        return timeline, timeline.tracker.track_records(records)

    def _add_timelines(self, timeline_count: int) -> list[tuple[Timeline, Events]]:
        """Extend the list to `timeline_count`. Return the events of the flows evicted to make room."""
        results = []
        if len(self._timelines) == 1 < timeline_count:
            first_timeline = self._timelines[0]
            events = first_timeline.tracker.reduce_capacity(_scale_capacity(self._capacity, 0))
            if any(map(len, events)):
                results.append((first_timeline, events))
        for index in range(len(self._timelines), timeline_count):
            self._add_timeline(_scale_capacity(self._capacity, index))
        return results

    def _add_timeline(self, capacity: int) -> None:
        tracker = ConnectionTracker(
            capacity,
            self._answer_seconds,
            self._stats,
            needs_end_events=self._needs_end_events,
            event_buffers=self._event_buffers,
        )
        if not self._has_end_deadline:
            tracker.table.disable_end_deadline()
        self._timelines.append(Timeline(self.input_ids[len(self._timelines)], tracker))


def _scale_capacity(capacity: int, timeline_index: int) -> int:
    return max(capacity // _CAPACITY_DIVISORS[timeline_index], 1)
