"""A `ConnectionStream` for each clock, so that a skewed sender does not change the features of the others.

Inputs whose clocks agree share a stream, so their connections count in each other's windows.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cisa.features.connections.catalogue import ConnectionFeatures
from cisa.features.connections.constructed import FeatureConstructor
from cisa.features.connections.definitions import Definition
from cisa.features.connections.stream import ConnectionStream
from cisa.inputs.sender_clocks import MAX_CLOCK_DIFFERENCE
from cisa.records import SECOND, Records, concatenate_rows, take_rows

MAX_STREAMS = 4  # further clocks share the last
MAX_CLOCK_DRIFT = (
    600 * SECOND
)  # an input leaves a shared stream beyond this; flow records arrive minutes late


@dataclass
class _ClockGroup:
    stream: ConnectionStream
    constructor: FeatureConstructor
    input_ids: set[int] = field(default_factory=set)
    clock: int = 0  # 0 until the first event or tick
    needs_flush: bool = False  # its last input left, so no tick will release its events


def _split_by_input(records: Records) -> Iterator[tuple[int, Records]]:
    input_ids = np.flatnonzero(np.bincount(records["input"])).tolist()
    for input_id in input_ids:
        is_only_input = len(input_ids) == 1
        yield (
            input_id,
            records if is_only_input else take_rows(records, np.flatnonzero(records["input"] == input_id)),
        )


def _get_batch_clock(records: Records) -> int:
    """Return the earlier of the last two timestamps, which ignores a single outlier."""
    return int(records["time"][-2:].min())


class TimelineStreams:
    """Routes events to the stream of their timeline. Its batches have the features in `definitions`."""

    def __init__(self, definitions: Mapping[str, Definition], answer_seconds: float) -> None:
        self._definitions = definitions
        self._answer_seconds = answer_seconds
        self._groups: list[_ClockGroup] = []
        self.reorder_delay = self._add_group().stream.reorder_delay

    @property
    def is_full(self) -> bool:
        return any(group.stream.is_full for group in self._groups)

    def replace_definitions(self, definitions: Mapping[str, Definition]) -> None:
        self._definitions = definitions
        for group in self._groups:
            group.constructor = FeatureConstructor(definitions, group.stream.history)

    def add_outcome_events(self, records: Records) -> None:
        for input_id, events in _split_by_input(records):
            self._assign_group(input_id, _get_batch_clock(events)).stream.add_outcome_events(events)

    def add_end_events(self, records: Records) -> None:
        for input_id, events in _split_by_input(records):
            group = self._find_group(input_id) or self._assign_group(input_id, _get_batch_clock(events))
            group.stream.add_end_events(events)

    def get_pending_events(self) -> tuple[Records, Records]:
        """Return the buffered outcome events and end events of all streams."""
        pending_events = [group.stream.get_pending_events() for group in self._groups]
        return (
            concatenate_rows([outcome_events for outcome_events, _ in pending_events]),
            concatenate_rows([end_events for _, end_events in pending_events]),
        )

    def iter_ready_batches(
        self, now: int | None = None, input_id: int = 0, *, final: bool = False
    ) -> Iterator[ConnectionFeatures]:
        """Yield the ready batches of every stream. The tick `now` applies only to that of `input_id`."""
        ticked_group = None if now is None else self._apply_tick(input_id, now)
        for group in self._groups:
            is_final = final or group.needs_flush
            group.needs_flush = False
            batches = group.stream.iter_ready_batches(now if group is ticked_group else None, final=is_final)
            yield from map(group.constructor.extend_batch, batches)

    def save_state(self) -> dict[str, Any]:
        first_state, *other_states = (group.stream.save() for group in self._groups)
        return {
            "stream": first_state,
            "other_streams": other_states,
            "stream_inputs": [sorted(group.input_ids) for group in self._groups],
        }

    def restore_state(self, saved: dict[str, Any]) -> None:
        """Restore the result of `save_state`. A checkpoint of version 1 has only the key "stream"."""
        self._groups[0].stream.restore_state(saved["stream"])
        for state in saved.get("other_streams", [])[: MAX_STREAMS - 1]:
            self._add_group().stream.restore_state(state)
        for group, input_ids in zip(self._groups, saved.get("stream_inputs", ()), strict=False):
            group.input_ids = set(input_ids)

    def _add_group(self) -> _ClockGroup:
        stream = ConnectionStream(self._answer_seconds)
        self._groups.append(_ClockGroup(stream, FeatureConstructor(self._definitions, stream.history)))
        return self._groups[-1]

    def _find_group(self, input_id: int) -> _ClockGroup | None:
        return next((group for group in self._groups if input_id in group.input_ids), None)

    def _apply_tick(self, input_id: int, now: int) -> _ClockGroup | None:
        """Return the group that a tick advances. An input that has had no events advances none."""
        if group := self._find_group(input_id):
            return self._assign_group(input_id, now) if now > group.clock else group
        has_inputs = any(group.input_ids for group in self._groups)
        return None if has_inputs else self._groups[0]  # it may have events from a checkpoint of version 1

    def _assign_group(self, input_id: int, clock: int) -> _ClockGroup:
        """Return the group of `input_id`, after moving the input if `clock` disagrees with its group."""
        group = self._find_group(input_id)
        if group is None or (group.clock and abs(clock - group.clock) > MAX_CLOCK_DRIFT):
            previous_group = group
            if previous_group:
                previous_group.input_ids.remove(input_id)
            group = self._select_group(clock, previous_group)
            group.input_ids.add(input_id)
            if previous_group and not previous_group.input_ids:
                previous_group.needs_flush = True
        group.clock = clock
        return group

    def _select_group(self, clock: int, previous_group: _ClockGroup | None) -> _ClockGroup:
        """Prefer a group that agrees with `clock`, then one without inputs, then a new one."""
        for group in self._groups:
            if group.input_ids and abs(clock - group.clock) <= MAX_CLOCK_DIFFERENCE:
                return group
        for group in filter(None, (previous_group, *self._groups)):
            if not group.input_ids:
                return group
        return self._add_group() if len(self._groups) < MAX_STREAMS else self._groups[-1]
