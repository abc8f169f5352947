"""Assignment of an input's senders to timelines. Senders whose clocks agree share a timeline.

Timestamps are never changed. When a sender's timestamp disagrees with its timeline, either time has passed or
that sender's clock is different. The timeline follows the sender only if that cannot harm its other senders;
otherwise the sender moves to another timeline.
"""

from typing import Any, NamedTuple

import numpy as np

from cisa.compiled.kernels import inline, kernel
from cisa.inputs.senders import (
    DELAY_SHIFT,
    HAS_SENDER_TAG,
    KEY_SHIFT,
    MAX_DELAY_SECONDS,
    MAX_SENDERS,
    OPENING_BIAS,
    OPENING_MASK,
    UNNAMED_SENDER,
    find_sender_row,
    get_end_time,
)
from cisa.records import DAY, HOUR, SECOND, Array, Records, Row

MAX_TIMELINES = 16  # per input
MAX_CLOCK_DIFFERENCE = 30 * SECOND  # on one timeline; half the timeout for pairing flow records
MAX_MERGE_DIFFERENCE = 10 * SECOND  # smaller, so that a sender does not alternate between two timelines
MAX_RECORD_DELAY = HOUR  # a record this far behind its sender's clock is late, and not a step of that clock
MAX_UNCONFIRMED_GAP = HOUR  # one sender can advance a shared timeline this far if no other contradicts it
TIMELINE_TIMEOUT = DAY  # after this idle time, a timeline can be given to other senders
NO_WALL_TIME = 1 << 60

_NO_TIMELINE = -1
_NO_TIME = -(1 << 60)

# The field names are stored in checkpoints.
SENDER = np.dtype(
    [
        ("key", "i8"),
        ("last_used", "i8"),  # sequence number of its last record
        ("timeline", "i8"),
        ("clock", "i8"),  # its latest timestamp on that timeline
        ("skew", "i8"),  # its last timestamp minus the wall time at arrival
        ("next_time", "i8"),  # the timestamp of its next record in the batch, or `_NO_TIME`
    ]
)
_TIMELINE = np.dtype(
    [
        ("clock", "i8"),
        ("arrival_time", "i8"),  # when `clock` was set
        ("sender_count", "i8"),
    ]
)
_COUNTERS = np.dtype([("record_count", "i8"), ("timeline_count", "i8"), ("now", "i8"), ("wall_time", "i8")])


class _State(NamedTuple):
    senders: Array
    timelines: Array
    counters: Array


class _Batch(NamedTuple):
    """Scratch arrays with one element per record."""

    keys: Array
    times: Array  # the sender's clock when it wrote the record
    rows: Array  # the sender's index in `_State.senders`
    next_times: Array  # `times` of the same sender's next record, or `_NO_TIME`
    distinct_rows: Array


@kernel
def _remove_tags(records: Records, out_keys: Array, out_times: Array) -> None:
    """Move the tags of `records` to the output arrays."""
    for index in range(len(records)):
        record: Row = records[index]
        out_keys[index] = UNNAMED_SENDER
        out_times[index] = get_end_time(record)
        if record.input == HAS_SENDER_TAG:
            out_keys[index] = record.opening >> KEY_SHIFT
            out_times[index] += (record.opening >> DELAY_SHIFT & MAX_DELAY_SECONDS) * SECOND
            record.opening = (record.opening & OPENING_MASK) - OPENING_BIAS


@inline
def _get_expected_time(state: _State, timeline: Row) -> int:
    return int(timeline.clock + state.counters[0].now - timeline.arrival_time)


@inline
def _is_in_range(state: _State, timeline: Row, time: int) -> bool:
    """Return whether `time` continues `timeline`. After an idle period, a backlog starts at its clock."""
    latest_time = _get_expected_time(state, timeline) + MAX_CLOCK_DIFFERENCE
    return bool(timeline.clock - MAX_CLOCK_DIFFERENCE <= time <= latest_time)


@inline
def _find_timeline(state: _State, time: int, end_index: int, max_difference: int) -> int:
    """Return the first timeline before `end_index` that has senders and agrees with `time`."""
    for index in range(end_index):
        timeline = state.timelines[index]
        if timeline.sender_count and abs(time - _get_expected_time(state, timeline)) <= max_difference:
            return index
    return _NO_TIMELINE


@inline
def _allocate_timeline(state: _State, time: int) -> int:
    """Start a timeline at `time`. If none is free, return the last, which all further clocks share."""
    counters = state.counters[0]
    index = len(state.timelines) - 1
    if counters.timeline_count < len(state.timelines):
        index = counters.timeline_count
        counters.timeline_count += 1
    else:
        for candidate in range(len(state.timelines) - 1, -1, -1):
            timeline = state.timelines[candidate]
            if not timeline.sender_count or counters.now - timeline.arrival_time > TIMELINE_TIMEOUT:
                index = candidate
                break
    state.timelines[index].clock = time
    state.timelines[index].arrival_time = counters.now
    return index


@inline
def _has_time_passed(state: _State, distinct_rows: Array, sender: Row, index: int, time: int) -> bool:
    """Return whether the other senders of timeline `index` will also have reached the later `time`."""
    timeline = state.timelines[index]
    is_confirmed = False
    for row in distinct_rows:
        other = state.senders[row]
        is_peer = other.timeline == index and other.key != sender.key
        if is_peer and other.next_time >= timeline.clock - MAX_CLOCK_DIFFERENCE:
            if other.next_time < time - MAX_CLOCK_DIFFERENCE:
                return False
            is_confirmed = True
    is_plausible = time <= state.counters[0].wall_time + MAX_CLOCK_DIFFERENCE
    return bool(is_plausible and (is_confirmed or time - timeline.clock <= MAX_UNCONFIRMED_GAP))


@inline
def _choose_new_timeline(state: _State, distinct_rows: Array, sender: Row, time: int) -> int:
    """Return the timeline for a sender that has none, or that cannot stay on its own."""
    timeline_count = state.counters[0].timeline_count
    index = _find_timeline(state, time, timeline_count, MAX_CLOCK_DIFFERENCE)
    if index != _NO_TIMELINE:
        return index
    for index in range(timeline_count):
        timeline = state.timelines[index]
        is_later = timeline.sender_count > 0 and time > _get_expected_time(state, timeline)
        if is_later and _has_time_passed(state, distinct_rows, sender, index, time):
            return index
    return _allocate_timeline(state, time)


@inline
def _assign_record(state: _State, distinct_rows: Array, sender: Row, time: int) -> None:
    """Update the timeline of `sender`, and both clocks, for a record that it wrote at `time`."""
    counters = state.counters[0]
    index = sender.timeline
    if index == _NO_TIMELINE:
        index = _choose_new_timeline(state, distinct_rows, sender, time)
    elif _is_in_range(state, state.timelines[index], time):
        earlier_index = _find_timeline(state, time, index, MAX_MERGE_DIFFERENCE)
        index = index if earlier_index == _NO_TIMELINE else earlier_index
    else:
        timeline = state.timelines[index]
        if _is_in_range(state, timeline, sender.next_time):
            return  # An outlier moves no clock.
        if timeline.sender_count == 1:
            other_index = _find_timeline(state, time, counters.timeline_count, MAX_MERGE_DIFFERENCE)
            if other_index == _NO_TIMELINE:
                timeline.clock = time
            else:
                index = other_index
        elif sender.clock - MAX_RECORD_DELAY <= time < timeline.clock <= sender.clock + MAX_CLOCK_DIFFERENCE:
            return  # A late record of a sender whose clock agrees.
        elif time < timeline.clock or not _has_time_passed(state, distinct_rows, sender, index, time):
            index = _choose_new_timeline(state, distinct_rows, sender, time)

    timeline = state.timelines[index]
    if index != sender.timeline:
        if sender.timeline != _NO_TIMELINE:
            state.timelines[sender.timeline].sender_count -= 1
        timeline.sender_count += 1
        sender.timeline = index
    if time >= timeline.clock:
        timeline.clock = time
        timeline.arrival_time = counters.now
    sender.clock = time
    sender.skew = time - counters.wall_time


@inline
def _register_senders(state: _State, batch: _Batch) -> int:
    """Fill in the rows and next times of `batch`. Return the number of its `distinct_rows`."""
    counters = state.counters[0]
    for index in range(len(batch.keys)):
        batch.rows[index] = find_sender_row(state.senders, batch.keys[index])
        sender = state.senders[batch.rows[index]]
        if sender.key != batch.keys[index]:
            if sender.key and sender.timeline != _NO_TIMELINE:
                state.timelines[sender.timeline].sender_count -= 1
            sender.key = batch.keys[index]
            sender.timeline = _NO_TIMELINE
        sender.next_time = _NO_TIME
        counters.record_count += 1
        sender.last_used = counters.record_count
    distinct_count = 0
    for index in range(len(batch.keys) - 1, -1, -1):
        sender = state.senders[batch.rows[index]]
        if sender.next_time == _NO_TIME:
            batch.distinct_rows[distinct_count] = batch.rows[index]
            distinct_count += 1
        batch.next_times[index] = sender.next_time
        sender.next_time = batch.times[index]
    return distinct_count


@kernel
def _assign_timelines(state: _State, batch: _Batch, out_timelines: Array) -> int:
    """Write the timeline of each record. Return the number of `batch.distinct_rows`."""
    distinct_rows = batch.distinct_rows[: _register_senders(state, batch)]
    for index in range(len(batch.keys)):
        sender = state.senders[batch.rows[index]]
        sender.next_time = batch.next_times[index]
        _assign_record(state, distinct_rows, sender, batch.times[index])
        out_timelines[index] = sender.timeline
    return len(distinct_rows)


class SenderClocks:
    """The clocks of up to `MAX_SENDERS` senders, on up to `max_timelines` timelines."""

    def __init__(self, max_timelines: int = MAX_TIMELINES) -> None:
        self._state = _State(
            np.zeros(MAX_SENDERS, SENDER), np.zeros(max_timelines, _TIMELINE), np.zeros(1, _COUNTERS)
        )
        self._counters = self._state.counters[0]
        self._distinct_rows = np.empty(MAX_SENDERS, np.int64)
        self._distinct_count = 0  # of senders in the last batch
        self._only_key = UNNAMED_SENDER  # 0 once a second sender has appeared

    @property
    def timeline_count(self) -> int:
        return int(self._counters["timeline_count"])

    def assign_timelines(self, records: Records, now: int, wall_time: int) -> Array | None:
        """Remove the tags of `records`. Return the timeline of each, or None if there is only one timeline.

        `now` is the time for which the input has been open. Offline, it is 0 and `wall_time` is
        `NO_WALL_TIME`.
        """
        self._counters["now"] = now
        self._counters["wall_time"] = wall_time
        if self._only_key == UNNAMED_SENDER and not (records["input"] == HAS_SENDER_TAG).any():
            records = records[-1:]  # There is no tag to remove.
        keys, times = np.empty((2, len(records)), np.int64)
        _remove_tags(records, keys, times)
        if len(keys) and not self._counters["record_count"]:
            self._only_key = int(keys[0])
        if self._only_key and (keys == self._only_key).all():
            # The timeline follows its only sender, so the last record is enough to set the clock.
            keys = keys[-1:]
            times = times[-1:]
        else:
            self._only_key = 0
        rows, next_times = np.empty((2, len(keys)), np.int64)
        timelines = np.empty(len(keys), np.uint8)
        batch = _Batch(keys, times, rows, next_times, self._distinct_rows)
        self._distinct_count = _assign_timelines(self._state, batch, timelines)
        return timelines if self.timeline_count > 1 else None

    def get_max_batch_skew(self) -> tuple[int, int]:
        """Return the key and skew of the sender that is furthest ahead in the last, non-empty batch."""
        senders = self._state.senders.take(self._distinct_rows[: self._distinct_count])
        sender = senders[senders["skew"].argmax()]
        return int(sender["key"]), int(sender["skew"])

    def get_senders(self) -> Array:
        """Return a copy of the `SENDER` rows that are in use. Any thread may call this."""
        senders = self._state.senders
        return senders.compress((senders["key"] != 0) & (senders["timeline"] != _NO_TIMELINE))

    def save_state(self) -> dict[str, Any]:
        clocks = self._state.timelines["clock"][: self.timeline_count]
        return {"senders": self._state.senders.copy(), "clocks": clocks.tolist()}

    def restore_state(self, saved: dict[str, Any]) -> None:
        """Restore the result of `save_state`, without the senders of timelines above `max_timelines`."""
        senders, timelines, _ = self._state
        clocks = saved["clocks"][: len(timelines)]
        senders[:] = saved["senders"]
        senders["timeline"][senders["timeline"] >= len(clocks)] = _NO_TIMELINE
        timelines["clock"][: len(clocks)] = clocks
        timelines["sender_count"] = np.bincount(self.get_senders()["timeline"], minlength=len(timelines))
        self._counters["timeline_count"] = len(clocks)
        self._counters["record_count"] = senders["last_used"].max()
        keys = self.get_senders()["key"]
        if len(keys) > 1 or len(clocks) > 1:
            self._only_key = 0
        elif len(keys):
            self._only_key = int(keys[0])
