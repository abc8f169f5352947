"""Flow control for a sensor's files, which must neither overflow the stream nor delay live input."""

import time
from collections.abc import Sequence

from nats.js import api

from cisa.bus.partitions import PARTITION_COUNT
from cisa.cluster.nats.layout import HISTORY

MAX_BACKLOG_BYTES = 32 << 20  # about a second of a worker's time
STALL_TIMEOUT_SECONDS = 10  # after this long without progress, a consumer no longer limits files to that
UNLIMITED_BYTES = 1 << 62


class FilePacer:
    def __init__(self) -> None:
        # By consumer name: the last delivered sequence number, and when it was first seen.
        self._progress: dict[str, tuple[int, float]] = {}

    def compute_byte_allowance(self, stream: api.StreamInfo, consumers: Sequence[api.ConsumerInfo]) -> int:
        """Return the bytes to publish before the next poll: half the capacity, to allow for other sensors."""
        state = stream.state
        now = time.monotonic()
        max_bytes = stream.config.max_bytes or 0
        stream_limit = max_bytes // 2 if max_bytes > 0 else UNLIMITED_BYTES
        capacity = min(MAX_BACKLOG_BYTES, stream_limit)
        if sum(consumer.name[0].isdigit() for consumer in consumers) < PARTITION_COUNT:
            # A partition has no consumer, so any stored message may be unread.
            capacity = min(capacity, stream_limit - state.bytes)
        progress = {}
        for consumer in consumers:
            # The history must not delay the workers' input.
            if consumer.name == HISTORY or not (consumer.num_pending and consumer.delivered):
                continue
            sequence = consumer.delivered.stream_seq
            previous_sequence, progress_time = self._progress.get(consumer.name, (-1, now))
            if sequence != previous_sequence:
                progress_time = now
            progress[consumer.name] = (sequence, progress_time)
            is_stalled = now - progress_time > STALL_TIMEOUT_SECONDS
            limit = stream_limit if is_stalled else min(stream_limit, MAX_BACKLOG_BYTES)
            unread_count = min(state.last_seq - sequence, state.messages)
            unread_bytes = unread_count * state.bytes // max(state.messages, 1)
            capacity = min(capacity, limit - unread_bytes)
        self._progress = progress
        return capacity // 2
