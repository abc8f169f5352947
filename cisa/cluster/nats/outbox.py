"""A bounded, ordered queue of messages that a stream has not stored yet."""

import json
from collections import deque
from collections.abc import Callable
from threading import Condition
from typing import NamedTuple

import anyio
from nats.aio.client import Client
from nats.aio.msg import Msg

from cisa.cluster.nats.connection import NatsConnection, UnavailableError
from cisa.cluster.nats.layout import SIGNALS_SUBJECT

STORE_TIMEOUT_SECONDS = 15  # per batch
SIGNAL_RETRY_SECONDS = 1
MESSAGE_OVERHEAD_BYTES = 128  # of the Python objects


class PublishBatch(NamedTuple):
    """Messages by subject. All are retried until all are stored, so each subject stays in order."""

    messages: dict[str, bytes]
    item_count: int  # connections or findings

    @property
    def payload_bytes(self) -> int:
        return sum(map(len, self.messages.values()))

    @property
    def memory_bytes(self) -> int:
        return self.payload_bytes + MESSAGE_OVERHEAD_BYTES * (2 + len(self.messages))


class Outbox:
    def __init__(
        self, connection: NatsConnection, max_bytes: int, on_batch_stored: Callable[[], None] = lambda: None
    ) -> None:
        self.max_bytes = max_bytes
        self.memory_bytes = 0
        self.sent_count = 0
        self.sent_bytes = 0
        self._connection = connection
        self._on_batch_stored = on_batch_stored
        self._batches: deque[PublishBatch] = deque()
        self._stored_batch_count = 0
        self._changed = Condition()
        self._batch_enqueued = anyio.Event()  # used only on the connection's loop

    @property
    def is_full(self) -> bool:
        return self.memory_bytes >= self.max_bytes

    def enqueue_batch(self, batch: PublishBatch) -> None:
        """Append `batch`. The caller must check `is_full` first, and count what it drops."""
        with self._changed:
            self._batches.append(batch)
            self.memory_bytes += batch.memory_bytes
        self._connection.call_soon(self._wake_publisher)

    def get_unsent_batches(self) -> list[PublishBatch]:
        with self._changed:
            return list(self._batches)

    def flush(self, timeout: float) -> bool:
        """Wait until the batches queued so far are stored. Return False after `timeout` seconds."""
        with self._changed:
            target_count = self._stored_batch_count + len(self._batches)
            return self._changed.wait_for(lambda: self._stored_batch_count >= target_count, timeout)

    async def run(self, client: Client) -> None:
        """Publish the batches in order, each after the stream has acknowledged the previous one."""
        inbox = client.new_inbox()
        replies: list[bytes] = []

        async def handle_reply(reply: Msg) -> None:
            replies.append(reply.data)
            if len(replies) == len(batch.messages):
                all_replied.set()

        await client.subscribe(inbox, cb=handle_reply)
        while True:
            if not self._batches:
                self._batch_enqueued = anyio.Event()
                await self._batch_enqueued.wait()
                continue
            batch = self._batches[0]
            all_replied = anyio.Event()
            replies.clear()
            with anyio.fail_after(STORE_TIMEOUT_SECONDS):
                for subject, data in batch.messages.items():
                    await client.publish(subject, data, reply=inbox)
                await all_replied.wait()
            if SIGNALS_SUBJECT in batch.messages and not all(replies):
                # No stream stores signals, so they stay queued until a worker replies.
                await anyio.sleep(SIGNAL_RETRY_SECONDS)
                continue
            for reply in replies:
                if not reply:
                    raise UnavailableError("the stream does not exist")
                if b'"error"' in reply:
                    raise UnavailableError(json.loads(reply)["error"]["description"])
            self._remove_stored_batch(batch)

    def _wake_publisher(self) -> None:
        self._batch_enqueued.set()

    def _remove_stored_batch(self, batch: PublishBatch) -> None:
        with self._changed:
            self._batches.popleft()
            self._stored_batch_count += 1
            self.memory_bytes -= batch.memory_bytes
            self.sent_count += batch.item_count
            self.sent_bytes += batch.payload_bytes
            self._changed.notify_all()
        self._on_batch_stored()
