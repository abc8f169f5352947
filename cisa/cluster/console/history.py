"""The console's consumer of the stream of connections, which feeds the history."""

from contextlib import suppress

import anyio
from nats.aio.client import Client

from cisa.bus.partitions import PARTITION_COUNT
from cisa.cluster.nats.connection import CONNECTION_ERRORS, UnavailableError
from cisa.cluster.nats.end_events import format_end_events
from cisa.cluster.nats.layout import CONNECTIONS_STREAM, HISTORY, get_connections_subject
from cisa.cluster.nats.packing import count_records, unpack_records, validate_part
from cisa.cluster.nats.schema import BatchPart, MessageRejectedError, decode_message
from cisa.cluster.nats.streams import Delivery, StreamReader, open_stream
from cisa.history.open_segment import END_EVENTS, OUTCOME_EVENTS
from cisa.history.recorder import Recorder
from cisa.inputs.table.ring import EndEvents

RETRY_SECONDS = 1.0
ACK_INTERVAL_SECONDS = 5.0
MAX_OFFSETS = 1 << 14
NO_ACCESS_WARNING = (
    f"the history gets no connections: the console's user needs access to the stream {CONNECTIONS_STREAM}"
)


class HistoryConsumer:
    """Reads every partition, from the position that is stored with the history."""

    def __init__(self, recorder: Recorder) -> None:
        self.warnings: list[str] = []
        self._recorder = recorder
        self._stream_identity = ""
        self._ack_subject = ""
        self._event_counts: dict[tuple[str, int], int] = {}  # by a sensor's session and partition

    async def run(self, client: Client) -> None:
        # Until the consumer exists, a failure must not end the session, which also carries the findings.
        while not (reader := await self._create_reader(client)):
            await anyio.sleep(RETRY_SECONDS)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reader.run, self._handle_delivery, lambda: not self._recorder.has_backlog)
            while True:
                await anyio.sleep(ACK_INTERVAL_SECONDS)
                if ack_subject := self._ack_subject:  # the server tracks each message until then
                    self._ack_subject = ""
                    await client.publish(ack_subject)

    async def _create_reader(self, client: Client) -> StreamReader | None:
        self._ack_subject = ""
        try:
            stream = await open_stream(client, CONNECTIONS_STREAM, may_create=False)
            self._stream_identity = stream.config.description or ""
            identity, _, sequence_text = self._recorder.position.rpartition(" ")
            is_same_stream = identity == self._stream_identity and sequence_text.isdecimal()
            sequence = int(sequence_text) if is_same_stream else 0
            reader = await StreamReader.create_consumer(
                client,
                CONNECTIONS_STREAM,
                HISTORY,
                get_connections_subject("*"),
                sequence if sequence <= stream.state.last_seq else 0,
                format_end_events([EndEvents.SESSIONS]),
            )
        except UnavailableError:
            self.warnings = []  # no worker has created the stream yet
            return None
        except CONNECTION_ERRORS:
            self.warnings = [NO_ACCESS_WARNING]
            return None
        self.warnings = []
        return reader

    def _handle_delivery(self, delivery: Delivery, ack_subject: str) -> None:
        self._ack_subject = ack_subject
        with suppress(MessageRejectedError):  # the partition's worker counts it
            self._store_part(delivery)
        self._recorder.position = f"{self._stream_identity} {delivery.sequence}"

    def _store_part(self, delivery: Delivery) -> None:
        partition_text = delivery.subject.rpartition(".")[2]
        if not partition_text.isdecimal() or int(partition_text) >= PARTITION_COUNT:
            return
        partition = int(partition_text)
        part: BatchPart = decode_message(delivery.data, BatchPart)
        validate_part(part, partition)
        key = part.session, partition
        expected_count = self._event_counts.pop(key, part.preceding_count)
        self._event_counts[key] = max(expected_count, part.preceding_count + count_records(part))
        if len(self._event_counts) > MAX_OFFSETS:
            del self._event_counts[next(iter(self._event_counts))]
        if part.preceding_count >= expected_count:  # otherwise the sensor has sent it again
            self._recorder.count_shed(part.preceding_count - expected_count)
            event_type = END_EVENTS if part.has_end_events else OUTCOME_EVENTS
            self._recorder.enqueue_events(unpack_records({partition: part}, 0), event_type)
