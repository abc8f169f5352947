"""Creating the two streams, and reading them in order through durable consumers."""

import json
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import anyio
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError, ServiceUnavailableError

from cisa.cluster.nats.connection import UnavailableError
from cisa.cluster.nats.layout import (
    CONNECTIONS_STREAM,
    FINDINGS_STREAM,
    FINDINGS_SUBJECT,
    get_connections_subject,
)
from cisa.cluster.nats.schema import MAX_MESSAGE_BYTES

MIB = 1 << 20
# The subject and the default size limit of each stream.
STREAM_DEFAULTS = {
    CONNECTIONS_STREAM: (get_connections_subject("*"), 1024 * MIB),
    FINDINGS_STREAM: (FINDINGS_SUBJECT, 256 * MIB),
}


BYTES_PER_PULL = 2 * MAX_MESSAGE_BYTES
PULL_EXPIRY_SECONDS = 5
CAPACITY_POLL_SECONDS = 0.05
OFFSET_PERIOD_SECONDS = 5  # after twice this, a step of either clock no longer looks like lag
ACK_WAIT_SECONDS = 365 * 86400  # redelivery would reorder messages, so a reader is reopened instead

_EXPIRY = {"expires": PULL_EXPIRY_SECONDS * 10**9}
_BATCH_PULL_REQUEST = json.dumps({"batch": BYTES_PER_PULL, "max_bytes": BYTES_PER_PULL, **_EXPIRY}).encode()
_SINGLE_PULL_REQUEST = json.dumps({"batch": 1, **_EXPIRY}).encode()


async def open_stream(
    client: Client, name: str, max_bytes: int | None = None, *, may_create: bool = True
) -> api.StreamInfo:
    """Return the stream `name`, after creating it or applying `max_bytes` if necessary.

    Its description is a random identity, which distinguishes it from a lost stream of the same name.
    """
    manager = client.jsm()
    subject, default_max_bytes = STREAM_DEFAULTS[name]
    try:
        info = await manager.stream_info(name)
    except NotFoundError:
        if not may_create:
            raise UnavailableError(f"no worker has created the stream {name} yet") from None
        return await manager.add_stream(
            name=name,
            subjects=[subject],
            description=secrets.token_hex(8),
            max_bytes=max_bytes or default_max_bytes,
            storage=api.StorageType.FILE,
            discard=api.DiscardPolicy.OLD,
        )
    except ServiceUnavailableError:
        raise UnavailableError("JetStream is not enabled on the server, or not ready") from None
    if max_bytes and max_bytes != info.config.max_bytes:
        return await manager.update_stream(info.config, max_bytes=max_bytes)
    return info


async def delete_consumer(client: Client, stream: str, name: str) -> None:
    with suppress(NotFoundError):
        await client.jsm().delete_consumer(stream, name)


class Delivery(NamedTuple):
    data: bytes
    sequence: int
    timestamp: float  # when the server stored it, by the server's clock
    arrival_time: float  # the same time on this host's monotonic clock
    pending_count: int  # messages after it in the consumer
    subject: str = ""


def _is_byte_limit_reached(status: Msg) -> bool:
    """Return whether a pull ended at its byte limit. Raise for any other status except expiry."""
    headers = status.headers or {}
    description = headers.get(api.Header.DESCRIPTION, "")
    if "MaxBytes" in description:
        return True
    if headers.get(api.Header.STATUS) != api.StatusCode.REQUEST_TIMEOUT:
        raise UnavailableError(description.lower() or "the consumer does not exist")
    return False


class StreamReader:
    """A durable consumer for one connection. To bound memory, it pulls only while there is capacity."""

    def __init__(self, client: Client, info: api.ConsumerInfo) -> None:
        self.pending_count = info.num_pending or 0
        self._client = client
        self._consumer_name = info.name
        self._pull_subject = f"{api.DEFAULT_PREFIX}.CONSUMER.MSG.NEXT.{info.stream_name}.{info.name}"
        # The minimum of this host's clock minus the server's, in the current and the previous period.
        self._clock_offset = time.monotonic() - info.created.timestamp()
        self._previous_clock_offset = self._clock_offset
        self._period_start_time = time.monotonic()
        self._is_caught_up = not self.pending_count  # then a message arrives as soon as it is stored
        self._delivered_count = 0

    @classmethod
    async def create_consumer(
        cls, client: Client, stream: str, name: str, subject: str, after_sequence: int, description: str = ""
    ) -> StreamReader:
        """Create the consumer `name`, replacing an existing one, to read `subject` after `after_sequence`."""
        await delete_consumer(client, stream, name)
        info = await client.jsm().add_consumer(
            stream,
            durable_name=name,
            description=description,
            filter_subject=subject,
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=after_sequence + 1,
            ack_policy=api.AckPolicy.ALL,
            ack_wait=ACK_WAIT_SECONDS,
            max_ack_pending=-1,
            # A worker's checkpoint has its position. A second copy on disk would triple the cost per message.
            mem_storage=stream == CONNECTIONS_STREAM,
        )
        return cls(client, info)

    async def run(
        self, on_delivery: Callable[[Delivery, str], None], has_capacity: Callable[[], bool]
    ) -> None:
        """Pass each message to `on_delivery`, with the subject that acknowledges it and all earlier ones."""
        inbox = self._client.new_inbox()
        pull_ended = anyio.Event()
        errors: list[Exception] = []
        is_single_pull = False
        last_message_time = time.monotonic()

        async def handle_message(message: Msg) -> None:
            nonlocal last_message_time
            last_message_time = time.monotonic()
            try:
                if message.reply:
                    if not errors:
                        on_delivery(self._record_delivery(message), message.reply)
                    if is_single_pull:
                        pull_ended.set()
                elif _is_byte_limit_reached(message):
                    pull_ended.set()
            except Exception as error:
                errors.append(error)
                pull_ended.set()

        await self._client.subscribe(inbox, cb=handle_message)
        while not errors:
            while not has_capacity():
                self._is_caught_up = False
                await anyio.sleep(CAPACITY_POLL_SECONDS)
                last_message_time = time.monotonic()
            pull_ended = anyio.Event()
            previous_count = self._delivered_count
            request = _SINGLE_PULL_REQUEST if is_single_pull else _BATCH_PULL_REQUEST
            await self._client.publish(self._pull_subject, request, reply=inbox)
            # The next pull overlaps this one, since a 2.9 server does not always report an expiry.
            with anyio.move_on_after(0.9 * PULL_EXPIRY_SECONDS):
                await pull_ended.wait()
            # A message larger than `BYTES_PER_PULL` is fetched alone, to be counted and skipped.
            is_single_pull = pull_ended.is_set() and self._delivered_count == previous_count
            idle_seconds = time.monotonic() - last_message_time
            if idle_seconds > 6 * PULL_EXPIRY_SECONDS:
                raise UnavailableError(
                    f"consumer {self._consumer_name} sent nothing for {idle_seconds:.0f} s"
                )
        raise errors[0]

    def _record_delivery(self, message: Msg) -> Delivery:
        """Check the sequence number of `message`, update the clock offset, and return the delivery."""
        metadata = message.metadata
        expected = self._delivered_count + 1
        if metadata.sequence.consumer != expected:
            raise UnavailableError(
                f"a message was lost: expected consumer sequence {expected}, got {metadata.sequence.consumer}"
            )
        self._delivered_count += 1
        now = time.monotonic()
        timestamp = metadata.timestamp.timestamp()
        if self._is_caught_up and now - self._period_start_time > OFFSET_PERIOD_SECONDS:
            self._previous_clock_offset = self._clock_offset
            self._clock_offset = now - timestamp
            self._period_start_time = now
        self._clock_offset = min(self._clock_offset, now - timestamp)
        self.pending_count = metadata.num_pending
        self._is_caught_up = not metadata.num_pending
        arrival_time = timestamp + min(self._clock_offset, self._previous_clock_offset)
        return Delivery(
            message.data,
            metadata.sequence.stream,
            timestamp,
            arrival_time,
            metadata.num_pending,
            message.subject,
        )
