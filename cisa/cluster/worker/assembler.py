"""A reorder buffer that reassembles a sensor's batches from the partitions that a worker reads.

A batch of a log can span days, and the window advances as it is classified, so its parts must be processed
together. Each partition has its own consumer, and the consumers advance independently.

The connection's thread adds parts, and the scheduler's thread dequeues batches.
"""

import heapq
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Lock

import msgspec
from msgspec import Struct

from cisa.cluster.nats.layout import get_partitions
from cisa.cluster.nats.packing import count_records
from cisa.cluster.nats.schema import MAX_BATCH_RECORDS, BatchPart, Count
from cisa.cluster.nats.streams import Delivery

MAX_PARTITION_BYTES = 1 << 20
PART_OVERHEAD_BYTES = 512
MAX_SESSIONS = 2048
BATCH_TIMEOUT_SECONDS = 2.0  # for the missing parts of a batch, whose sensor may have crashed
_INITIAL_OFFSET = (0, 0)

# By session: the last batch number, and the count of connections up to the end of that batch.
type SessionOffsets = dict[str, tuple[Count, Count]]


class Cursor(Struct):
    """A partition's resume position. `consumed_offsets` identifies duplicates after `sequence`."""

    sequence: Count = 0
    consumed_offsets: SessionOffsets = msgspec.field(name="taken", default_factory=dict)


@dataclass
class Batch:
    first_part: BatchPart
    timeline_name: str
    sequence: int
    arrival_time: float
    creation_time: float
    parts: dict[int, BatchPart] = field(default_factory=dict)
    deliveries: dict[int, Delivery] = field(default_factory=dict)


@dataclass
class _PartitionState:
    received_offsets: SessionOffsets = field(default_factory=dict)
    consumed_offsets: SessionOffsets = field(default_factory=dict)
    sequence: int = 0
    pending_count: int = 0
    buffered_bytes: int = 0


def _record_offset(offsets: SessionOffsets, part: BatchPart) -> None:
    """Advance the offset of the session of `part`, evicting the least recently used session if necessary."""
    offsets.pop(part.session, None)
    offsets[part.session] = part.batch_number, part.preceding_count + count_records(part)
    if len(offsets) > MAX_SESSIONS:
        del offsets[next(iter(offsets))]


class BatchAssembler:
    def __init__(self, mask: int) -> None:
        self.mask = mask
        self.lost_count = 0  # connections that the stream dropped before they were read
        self.is_connected = False
        self._partitions = {partition: _PartitionState() for partition in get_partitions(mask)}
        # By session: a heap of batch numbers, and the batches by number.
        self._sessions: dict[str, tuple[list[int], dict[int, Batch]]] = {}
        self._lock = Lock()

    @property
    def buffered_bytes(self) -> int:
        return sum(state.buffered_bytes for state in self._partitions.values())

    @property
    def is_caught_up(self) -> bool:
        """Return whether the server has no pending message for any partition."""
        return self.is_connected and not any(state.pending_count for state in self._partitions.values())

    def has_capacity(self, partition: int) -> bool:
        return self._partitions[partition].buffered_bytes < MAX_PARTITION_BYTES

    def get_received_sequence(self, partition: int) -> int:
        return self._partitions[partition].sequence

    def set_pending_count(self, partition: int, pending_count: int) -> None:
        self._partitions[partition].pending_count = pending_count

    def add_delivery(
        self, partition: int, delivery: Delivery, part: BatchPart | None, timeline_name: str
    ) -> bool:
        """Buffer `part`, which is None for a rejected message. Return whether a batch may now be ready."""
        with self._lock:
            state = self._partitions[partition]
            was_behind = state.pending_count > 0
            is_new = delivery.sequence > state.sequence
            state.pending_count = delivery.pending_count
            state.sequence = max(delivery.sequence, state.sequence)
            if part is None or not is_new:
                return was_behind
            last_batch_number, received_count = state.received_offsets.get(part.session, _INITIAL_OFFSET)
            if part.batch_number <= last_batch_number:
                return was_behind
            self.lost_count += max(0, part.preceding_count - received_count)
            _record_offset(state.received_offsets, part)
            batch_numbers, batches = self._sessions.setdefault(part.session, ([], {}))
            if part.batch_number not in batches:
                heapq.heappush(batch_numbers, part.batch_number)
                batches[part.batch_number] = Batch(
                    part, timeline_name, delivery.sequence, delivery.arrival_time, time.monotonic()
                )
            batch = batches[part.batch_number]
            batch.sequence = min(batch.sequence, delivery.sequence)
            batch.parts[partition] = part
            batch.deliveries[partition] = delivery._replace(data=b"")
            state.buffered_bytes += _get_memory_bytes(part)
            return was_behind or len(batch.parts) >= (part.partition_mask & self.mask).bit_count()

    def has_batch(self, supports_backpressure: bool) -> bool:
        with self._lock:
            return any(
                batch.first_part.supports_backpressure == supports_backpressure
                for batch in self._get_ready_batches()
            )

    def dequeue_batches(self, supports_backpressure: bool) -> list[Batch]:
        """Remove and return the oldest ready batch, and further ready batches on the same timeline."""
        with self._lock:
            heap = sorted(
                (batch.sequence, batch.first_part.session, batch)
                for batch in self._get_ready_batches()
                if batch.first_part.supports_backpressure == supports_backpressure
            )
            batches: list[Batch] = []
            record_count = 0
            while heap and record_count < MAX_BATCH_RECORDS:
                _, session, batch = heapq.heappop(heap)
                if batch.first_part.supports_backpressure != supports_backpressure:
                    continue
                if batches and batch.timeline_name != batches[0].timeline_name:
                    continue
                record_count += self._remove_batch(batch)
                batches.append(batch)
                next_batch = self._get_oldest_batch(session)
                if next_batch and not self._get_awaited_partitions(next_batch):
                    heapq.heappush(heap, (next_batch.sequence, session, next_batch))
            return batches

    def get_cursors(self) -> dict[int, Cursor]:
        """Return each partition's cursor, which precedes all of its buffered parts."""
        with self._lock:
            cursors = {
                partition: Cursor(state.sequence, dict(state.consumed_offsets))
                for partition, state in self._partitions.items()
            }
            for batch in self._iter_batches():
                for partition, delivery in batch.deliveries.items():
                    cursors[partition].sequence = min(
                        cursors[partition].sequence, max(delivery.sequence - 1, 0)
                    )
            return cursors

    def restore_cursor(self, partition: int, cursor: Cursor) -> None:
        with self._lock:
            self._partitions[partition] = _PartitionState(
                dict(cursor.consumed_offsets), cursor.consumed_offsets, cursor.sequence
            )

    def reset_sequences(self) -> None:
        """Restart at sequence 0 in a recreated stream. The session offsets still identify duplicates."""
        with self._lock:
            for state in self._partitions.values():
                state.sequence = 0
            for batch in self._iter_batches():
                batch.sequence = 0
                batch.deliveries = {
                    partition: delivery._replace(sequence=0)
                    for partition, delivery in batch.deliveries.items()
                }

    def _iter_batches(self) -> Iterator[Batch]:
        return (batch for _, batches in self._sessions.values() for batch in batches.values())

    def _get_oldest_batch(self, session: str) -> Batch | None:
        batch_numbers, batches = self._sessions.get(session, ([], {}))
        return batches[batch_numbers[0]] if batch_numbers else None

    def _get_ready_batches(self) -> list[Batch]:
        heads = [batches[batch_numbers[0]] for batch_numbers, batches in self._sessions.values()]
        if ready := [batch for batch in heads if not self._get_awaited_partitions(batch)]:
            return ready
        # An awaited part may be blocked by a full buffer, which only dequeuing a batch can free.
        if any(
            not self.has_capacity(partition)
            for batch in heads
            for partition in self._get_awaited_partitions(batch)
        ):
            return [min(heads, key=lambda batch: batch.sequence)]
        return []

    def _get_awaited_partitions(self, batch: Batch) -> list[int]:
        """Return the partitions that may still deliver a part of `batch`, or of an earlier batch."""
        if len(batch.parts) == len(self._partitions):
            return []
        first_part = batch.first_part
        awaited = []
        is_within_timeout = (
            not self.is_connected or time.monotonic() - batch.creation_time < BATCH_TIMEOUT_SECONDS
        )
        for partition, state in self._partitions.items():
            if state.received_offsets.get(first_part.session, _INITIAL_OFFSET)[0] >= first_part.batch_number:
                continue
            if first_part.partition_mask >> partition & 1:
                if state.pending_count or is_within_timeout:
                    awaited.append(partition)
            elif state.pending_count and state.sequence < batch.sequence:
                awaited.append(partition)
        return awaited

    def _remove_batch(self, batch: Batch) -> int:
        """Remove `batch`, which must be the oldest of its session, and return its record count."""
        batch_numbers, batches = self._sessions[batch.first_part.session]
        del batches[heapq.heappop(batch_numbers)]
        if not batch_numbers:
            del self._sessions[batch.first_part.session]
        for partition, part in batch.parts.items():
            self._partitions[partition].buffered_bytes -= _get_memory_bytes(part)
            _record_offset(self._partitions[partition].consumed_offsets, part)
        return sum(map(count_records, batch.parts.values()))


def _get_memory_bytes(part: BatchPart) -> int:
    return len(part.cells) + len(part.positions) + PART_OVERHEAD_BYTES
