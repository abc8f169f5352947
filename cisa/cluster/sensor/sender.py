"""A sensor's publisher: it buffers connections into batches, and packs each batch for the outbox."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cisa.bus.partitions import PARTITION_COUNT
from cisa.cluster.member import Member
from cisa.cluster.nats.layout import get_connections_subject
from cisa.cluster.nats.outbox import Outbox, PublishBatch
from cisa.cluster.nats.packing import count_records, pack_records
from cisa.cluster.nats.schema import (
    MAX_BATCH_RECORDS,
    MAX_MESSAGE_BYTES,
    MAX_TIME,
    MIN_TIME,
    BatchPart,
    encode_message,
)
from cisa.inputs.table.flows import Events
from cisa.inputs.table.ring import EndEvents
from cisa.inputs.timelines import split_input_id
from cisa.records import Records, concatenate_rows

# A batch costs a message per partition, whatever its size.
BATCH_INTERVAL_SECONDS = 0.2
MAX_HEADER_BYTES = 8192
LOSS_REASON = "sensor buffer full"
END_EVENT_LOSS_REASON = "end events, sensor buffer full"  # their connections are counted separately


@dataclass
class InputBuffer:
    name: str
    supports_backpressure: bool
    session: str = field(default_factory=lambda: secrets.token_hex(8))
    batch_count: int = 0
    sent_counts: list[int] = field(default_factory=lambda: [0] * PARTITION_COUNT)  # by partition
    events: list[Events] = field(default_factory=list)
    record_count: int = 0
    send_deadline: float = 0


class Sender:
    def __init__(self, member: Member, outbox: Outbox) -> None:
        self.clocks: dict[int, int] = {}
        self.needs_end_events = sum(EndEvents)  # until the workers say otherwise
        self.packed_bytes = 0
        self._member = member
        self._outbox = outbox
        self._inputs: list[tuple[str, bool]] = []  # the name, and whether it supports backpressure
        self._buffers: dict[int, InputBuffer] = {}  # by input ID, so each timeline has its own
        member.lost[LOSS_REASON] = 0
        member.lost[END_EVENT_LOSS_REASON] = 0

    def add_input(self, name: str, supports_backpressure: bool) -> None:
        self._inputs.append((f"{self._member.name}/{name[-200:]}", supports_backpressure))

    def select_end_events(self, flags: int) -> None:
        """Send the end events that `flags`, a union of `EndEvents`, selects."""
        self.needs_end_events = flags

    def get_pending_events(self) -> Events | None:
        """Return the events that `send_all` cannot send yet, for a checkpoint."""
        return None

    def restore_pending_events(self, saved: Any) -> None:
        """Restore a saved result of `get_pending_events`. Only a sender of signals has any use for it."""

    def _get_buffer(self, input_id: int) -> InputBuffer:
        """Return the buffer of a timeline. Workers see each further timeline of an input as another input."""
        if input_id not in self._buffers:
            timeline_index, input_index = split_input_id(input_id, len(self._inputs))
            name, supports_backpressure = self._inputs[input_index]
            suffix = f"#{timeline_index}" if timeline_index else ""
            self._buffers[input_id] = InputBuffer(name + suffix, supports_backpressure)
        return self._buffers[input_id]

    def publish_batch(self, events: Events, input_id: int, clock: int, arrival_time: float) -> Iterator[None]:
        """Buffer `events`. Return an empty iterator, since no steps remain."""
        buffer = self._get_buffer(input_id)
        self.clocks[input_id] = clock
        if record_count := len(events.outcome_events) + len(events.end_events):
            if buffer.record_count + record_count > MAX_BATCH_RECORDS:
                # The clock that is sent must not pass the records that are still unsent.
                records = events.outcome_events if len(events.outcome_events) else events.end_events
                self._flush_buffer(buffer, min(clock, int(records["time"][0])))
            buffer.events.append(events)
            buffer.record_count += record_count
        return iter(())

    def publish_tick(self, input_id: int, now: int) -> None:
        """Do nothing: workers advance the clock of an idle input themselves."""

    def send_if_due(self, now: float) -> float | None:
        """Send the buffers whose deadline has passed, and return the seconds until the next deadline.

        The first connections after an idle period are sent immediately.
        """
        for input_id, buffer in self._buffers.items():
            if buffer.record_count and now >= buffer.send_deadline:
                self._flush_buffer(buffer, self.clocks[input_id])
                buffer.send_deadline = now + BATCH_INTERVAL_SECONDS
        return min(
            (buffer.send_deadline - now for buffer in self._buffers.values() if buffer.record_count),
            default=None,
        )

    def send_all(self) -> None:
        for input_id, buffer in self._buffers.items():
            self._flush_buffer(buffer, self.clocks.get(input_id, 0))

    def _flush_buffer(self, buffer: InputBuffer, clock: int) -> None:
        outcome_events = concatenate_rows([events.outcome_events for events in buffer.events])
        end_events = concatenate_rows([events.end_events for events in buffer.events])
        buffer.events = []
        buffer.record_count = 0
        self._enqueue_records(buffer, outcome_events, clock, has_end_events=False)
        self._enqueue_records(buffer, end_events, clock, has_end_events=True)

    def _enqueue_records(
        self, buffer: InputBuffer, records: Records, clock: int, *, has_end_events: bool
    ) -> None:
        """Pack `records` for the outbox, splitting them until every part fits in a message."""
        loss_reason = END_EVENT_LOSS_REASON if has_end_events else LOSS_REASON
        if not len(records) or self._drop_if_full(buffer, len(records), loss_reason):
            return
        parts = pack_records(records) if len(records) <= MAX_BATCH_RECORDS else {}
        max_part_bytes = MAX_MESSAGE_BYTES - MAX_HEADER_BYTES
        if not parts or any(sum(map(len, packed)) > max_part_bytes for packed in parts.values()):
            middle = len(records) // 2
            middle_clock = min(clock, int(records["time"][middle]))
            self._enqueue_records(buffer, records[:middle], middle_clock, has_end_events=has_end_events)
            self._enqueue_records(buffer, records[middle:], clock, has_end_events=has_end_events)
            return
        buffer.batch_count += 1
        partition_mask = sum(1 << partition for partition in parts)
        clock = min(max(clock, MIN_TIME), MAX_TIME)
        messages = {}
        for partition, packed in parts.items():
            part = BatchPart(
                buffer.name,
                buffer.session,
                buffer.batch_count,
                partition_mask,
                buffer.sent_counts[partition],
                clock,
                buffer.supports_backpressure,
                has_end_events,
                *packed,
            )
            messages[get_connections_subject(partition)] = encode_message(part)
            buffer.sent_counts[partition] += count_records(packed)
        self._enqueue_batch(PublishBatch(messages, len(records)))

    def _drop_if_full(self, buffer: InputBuffer, record_count: int, reason: str = LOSS_REASON) -> bool:
        """Count `record_count` records as lost and return True if the outbox has no capacity for them."""
        is_dropped = self._outbox.is_full and not buffer.supports_backpressure  # a file is paused instead
        if is_dropped:
            self._member.lost[reason] += record_count
        return is_dropped

    def _enqueue_batch(self, batch: PublishBatch) -> None:
        self.packed_bytes += batch.payload_bytes
        self._outbox.enqueue_batch(batch)
