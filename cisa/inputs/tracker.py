"""Conversion of one input's records to connection events."""

from typing import Any

from cisa.inputs.flows.pairing import FlowPairer
from cisa.inputs.reader import InputStats
from cisa.inputs.table.flows import Events, FlowTable
from cisa.records import (
    RECORD,
    Array,
    Records,
    RecordType,
    concatenate_rows,
    create_empty_records,
    select_fields,
)

ONE_WAY_WARNING = (
    "the input carries only one direction of its traffic, so silence is not counted as failure, "
    "except after a SYN; mirror both directions"
)
UNPAIRED_FLOWS_WARNING = (
    "most flow records lack their other direction, so silence is not counted as failure; "
    "export both directions, without sampling"
)


def _join_events(first: Events, second: Events) -> Events:
    """Concatenate the events of each type. If one array is empty, the other is not copied."""
    return Events(
        concatenate_rows([part for part in (first.outcome_events, second.outcome_events) if len(part)]),
        concatenate_rows([part for part in (first.end_events, second.end_events) if len(part)]),
    )


class ConnectionTracker:
    """Pairs unidirectional flow records, then passes all records through a flow table."""

    def __init__(
        self,
        capacity: int,
        answer_seconds: float,
        stats: InputStats,
        *,
        needs_end_events: int,
        event_buffers: Array | None = None,
    ) -> None:
        self.table = FlowTable(
            capacity, answer_seconds, needs_end_events=needs_end_events, event_buffers=event_buffers
        )
        self._pairer = FlowPairer(max(capacity // 2, 1))
        self._restored_unpaired = create_empty_records()  # unpaired flow records restored from a checkpoint
        self._stats = stats

    def track_records(self, records: Records) -> Events:
        if len(self._restored_unpaired):
            records = concatenate_rows([self._restored_unpaired, records])
            self._restored_unpaired = create_empty_records()
        if (records["form"] == RecordType.UNIDIRECTIONAL_FLOW.value).any():
            records = self._pairer.pair_records(records)
            if self._pairer.is_one_way:
                self._stats.add_warning(UNPAIRED_FLOWS_WARNING)
        events = self.table.track_records(records)
        if self.table.is_one_way:
            self._stats.add_warning(ONE_WAY_WARNING)
        return events

    def advance_idle_time(self, seconds: float) -> Events:
        """Advance the clock after the input has been idle for `seconds`, and return the resulting events."""
        if seconds >= self._pairer.IDLE_TIMEOUT_SECONDS and (
            self._pairer.pending_count or len(self._restored_unpaired)
        ):
            return _join_events(self._flush_unpaired(), self.table.advance_idle_time(seconds))
        return self.table.advance_idle_time(seconds)

    def reduce_capacity(self, capacity: int) -> Events:
        """Shrink the flow table and the pairer. Return the events of the records that no longer fit."""
        evicted_events = self.table.reduce_capacity(capacity)
        unpaired_records = self._pairer.reduce_capacity(max(capacity // 2, 1))
        return _join_events(evicted_events, self.table.track_records(unpaired_records))

    def flush(self) -> Events:
        return _join_events(self._flush_unpaired(), self.table.flush())

    def _flush_unpaired(self) -> Events:
        return _join_events(
            self.track_records(create_empty_records()), self.table.track_records(self._pairer.flush())
        )

    def save_state(self, max_count: int) -> dict[str, Any]:
        """Return checkpoint state with at most `max_count` flows and `max_count` unpaired records."""
        return {
            "table": self.table.save_state(max_count),
            "halves": concatenate_rows([self._restored_unpaired, self._pairer.save()])[-max_count:],
        }

    def restore_state(self, saved: dict[str, Any]) -> None:
        self.table.restore_state(saved["table"])
        self._restored_unpaired = select_fields(saved["halves"], RECORD)
