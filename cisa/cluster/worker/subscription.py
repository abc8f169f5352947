"""A worker's consumers. A partition is read once, even if both partition readers need it."""

from collections import deque
from functools import partial
from threading import Event

import anyio.abc
from nats.aio.client import Client

from cisa.bus.partitions import PARTITION_COUNT
from cisa.cluster.member import Member
from cisa.cluster.nats.end_events import format_end_events
from cisa.cluster.nats.layout import CONNECTIONS_STREAM, SHARED, get_connections_subject
from cisa.cluster.nats.packing import validate_part
from cisa.cluster.nats.schema import BatchPart, MessageRejectedError, decode_message
from cisa.cluster.nats.streams import Delivery, StreamReader
from cisa.cluster.worker.assembler import BatchAssembler
from cisa.cluster.worker.clocks import PRESENT, get_timeline_name
from cisa.cluster.worker.partition_reader import LOCAL, PartitionReader
from cisa.cluster.worker.position import StreamPosition

MAX_ACK_SUBJECTS = 8192  # per partition; more than can be buffered at a checkpoint and during its upload


class Subscription:
    def __init__(self, readers: dict[str, PartitionReader], member: Member, window: int, wake: Event) -> None:
        self.received_bytes = 0
        self._partition_readers = readers
        self._member = member
        self._window = window
        self._wake = wake
        self._assemblers: dict[int, list[BatchAssembler]] = {}  # by partition
        for partition in range(PARTITION_COUNT):
            for reader in readers.values():
                if reader.assembler.mask >> partition & 1:
                    self._assemblers.setdefault(partition, []).append(reader.assembler)
        self._stream_readers: list[StreamReader] = []
        self._ack_subjects: dict[int, deque[tuple[int, str]]] = {}  # by partition, with sequence numbers
        self._message_count = 0

    @property
    def backlog_bytes(self) -> int:
        """Return the unprocessed bytes. Those on the server are estimated from the mean message size."""
        pending_count = sum(reader.pending_count for reader in self._stream_readers)
        pending_bytes = pending_count * self.received_bytes // max(self._message_count, 1)
        return pending_bytes + max(
            reader.assembler.buffered_bytes for reader in self._partition_readers.values()
        )

    @property
    def received_sequence(self) -> int:
        return max(
            assembler.get_received_sequence(partition)
            for partition, assemblers in self._assemblers.items()
            for assembler in assemblers
        )

    def mark_disconnected(self) -> None:
        for reader in self._partition_readers.values():
            reader.assembler.is_connected = False

    async def open_consumers(self, client: Client, tasks: anyio.abc.TaskGroup) -> None:
        """Create a consumer for each partition, and read them in `tasks`."""
        description = format_end_events(
            reader.needs_end_events for reader in self._partition_readers.values()
        )
        local_reader = self._partition_readers.get(LOCAL)
        stream_readers = {}
        for partition, assemblers in self._assemblers.items():
            is_local = local_reader is not None and local_reader.assembler in assemblers
            name = self._member.get_consumer_name(str(partition) if is_local else f"{SHARED}-{partition}")
            subject = get_connections_subject(partition)
            sequence = min(assembler.get_received_sequence(partition) for assembler in assemblers)
            stream_reader = await StreamReader.create_consumer(
                client, CONNECTIONS_STREAM, name, subject, sequence, description
            )
            stream_readers[partition] = stream_reader
            self._ack_subjects[partition] = deque(maxlen=MAX_ACK_SUBJECTS)
            for assembler in assemblers:
                assembler.set_pending_count(partition, stream_reader.pending_count)
        self._stream_readers = list(stream_readers.values())
        for reader in self._partition_readers.values():
            reader.assembler.is_connected = True
        for partition, stream_reader in stream_readers.items():
            tasks.start_soon(self._read_partition, partition, stream_reader)

    async def acknowledge_positions(self, client: Client, positions: dict[str, StreamPosition]) -> None:
        """Acknowledge each partition's messages up to its earliest cursor in `positions`."""
        for partition, ack_subjects in self._ack_subjects.items():
            saved_sequence = min(
                position.cursors[partition].sequence
                for position in positions.values()
                if partition in position.cursors
            )
            ack_subject = None
            while ack_subjects and ack_subjects[0][0] <= saved_sequence:
                _, ack_subject = ack_subjects.popleft()
            if ack_subject:
                await client.publish(ack_subject)
        await client.flush()

    async def _read_partition(self, partition: int, stream_reader: StreamReader) -> None:
        def has_capacity() -> bool:
            return all(assembler.has_capacity(partition) for assembler in self._assemblers[partition])

        try:
            await stream_reader.run(partial(self._handle_delivery, partition), has_capacity)
        finally:
            self.mark_disconnected()

    def _handle_delivery(self, partition: int, delivery: Delivery, ack_subject: str) -> None:
        self.received_bytes += len(delivery.data)
        self._message_count += 1
        self._ack_subjects[partition].append((delivery.sequence, ack_subject))
        part: BatchPart | None
        try:
            part = decode_message(delivery.data, BatchPart)
            assert part
            validate_part(part, partition)
            timeline_name = get_timeline_name(part, delivery.timestamp, self._window)
        except MessageRejectedError as error:
            self._member.rejected.record_rejection(get_connections_subject(partition), error)
            part = None
            timeline_name = PRESENT
        for assembler in self._assemblers[partition]:
            if assembler.add_delivery(partition, delivery, part, timeline_name):
                self._wake.set()
