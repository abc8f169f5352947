"""The worker role: the actors of one process, for some partitions, with the bus as their input."""

from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio.abc
import anyio.to_thread
import numpy as np
from msgspec.structs import replace
from nats.aio.client import Client

from cisa.bus.messages import Attention
from cisa.cluster.member import Member, Node
from cisa.cluster.nats.layout import (
    CONNECTIONS_STREAM,
    FINDINGS_STREAM,
    PRIORITY_BOOST_SUBJECT,
    SIGNALS_SUBJECT,
    UPDATES_SUBJECT,
    PartitionAssignment,
    get_request_subject,
)
from cisa.cluster.nats.requests import serve_requests
from cisa.cluster.nats.schema import (
    MALFORMED,
    ClassificationReply,
    MessageRejectedError,
    SignalBatch,
    SourceChanges,
)
from cisa.cluster.nats.streams import MIB, open_stream
from cisa.cluster.nats.warm_up import warm_up_transport
from cisa.cluster.queries import Query, handle_query
from cisa.cluster.worker.actors import WorkerActors
from cisa.cluster.worker.checkpointer import WorkerCheckpointer
from cisa.cluster.worker.shared import validate_changes
from cisa.cluster.worker.signal_receiver import SignalReceiver
from cisa.cluster.worker.subscription import Subscription
from cisa.compiled.parallel import load_kernels
from cisa.config import Config
from cisa.daemon.futures import await_future
from cisa.daemon.lookup import LocalLookup
from cisa.daemon.process import ThreadGroup
from cisa.daemon.reload import reload_actors
from cisa.daemon.status import build_actor_status
from cisa.daemon.warm_up import warm_up_actors
from cisa.monitoring.status import Status
from cisa.records import RECORD

ADDRESS_BYTES = 16


class Worker(Node):
    def __init__(self, load_config: Callable[[], Config]) -> None:
        config = load_config()
        super().__init__(load_config, config)
        assignment = PartitionAssignment.from_options(config.cluster.partitions, config.cluster.shared)
        self._assignment = assignment
        self._max_stream_bytes = config.cluster.stream_mb and config.cluster.stream_mb * MIB
        self.member = Member(config, str(assignment), self._set_up_connection)
        with load_kernels([warm_up_actors, warm_up_transport]):
            actors = WorkerActors(config, assignment, self.member)
        self._actors = actors
        self._lookup = LocalLookup(actors.scheduler, actors.workload)
        self._subscription = Subscription(
            actors.readers, self.member, actors.pipeline.window, actors.signals.wake
        )
        self._checkpointer = WorkerCheckpointer(
            actors, config.checkpoint_seconds, self._subscription.acknowledge_positions
        )
        self._signal_receiver = SignalReceiver(actors)
        self._restore_future: Future[None] | None = None

    @asynccontextmanager
    async def run_components(self, tasks: anyio.abc.TaskGroup) -> AsyncIterator[str]:
        scheduler_thread = ThreadGroup(tasks, self._actors.scheduler.run)
        async with self.join_cluster(tasks) as ready_message:
            checkpoint_thread = ThreadGroup(tasks, self._checkpointer.run)
            yield ready_message
            self._actors.is_stopping = True  # the rest stays in the stream
            await checkpoint_thread.stop_threads()
            await anyio.to_thread.run_sync(self._checkpointer.save_final_checkpoint)
        await scheduler_thread.stop_threads()

    def is_healthy(self) -> bool:
        return self._actors.scheduler.is_healthy()

    def get_status(self) -> Status:
        actors = self._actors
        level = actors.scheduler.degradation.level
        status = build_actor_status(self, self._checkpointer, level, (), actors.workload)
        reader = next(iter(actors.readers.values()))  # the local one, unless the worker has no partitions
        member_status = self.member.get_status(
            status.degradation,
            sum(source.processed_count for source in reader.batch_sources),
            self._subscription.received_bytes,
            self._subscription.backlog_bytes,
            str(self._assignment),
        )
        member_status.lost.update(reader.lost)
        member_status.rejected[MALFORMED] += reader.rejected[MALFORMED]
        return replace(
            status,
            members=[member_status],
            source_capacity=status.source_capacity if self._assignment.mask else 0,
            damaged_files=self._checkpointer.corrupt_count,
        )

    def apply_config(self, config: Config) -> None:
        reload_actors(self._actors.scheduler, self._actors.workload, self._actors.feature_runner, config)
        self._checkpointer.interval = config.checkpoint_seconds

    async def _set_up_connection(self, client: Client, tasks: anyio.abc.TaskGroup) -> None:
        member = self.member
        actors = self._actors
        checkpointer = self._checkpointer
        self._subscription.mark_disconnected()
        await open_stream(client, FINDINGS_STREAM)
        stream = await open_stream(client, CONNECTIONS_STREAM, self._max_stream_bytes)
        await member.claim_shards(client, self._assignment.shards, CONNECTIONS_STREAM)
        query_handler = partial(
            handle_query,
            partition_mask=self._assignment.mask,
            lookup=self._lookup,
            queries=actors.pipeline.queries,
        )
        for shard in self._assignment.shards:
            await serve_requests(client, get_request_subject(shard), Query, query_handler, member.rejected)
        identity = stream.config.description or ""
        await self._restore_once(client, identity)
        stream = await open_stream(client, CONNECTIONS_STREAM)
        if (
            identity != checkpointer.stream_identity
            or self._subscription.received_sequence > stream.state.last_seq
        ):
            checkpointer.stream_identity = identity
            for reader in actors.readers.values():
                reader.assembler.reset_sequences()
        await self._subscription.open_consumers(client, tasks)
        await member.complete_takeover(client, self._assignment.shards, CONNECTIONS_STREAM, tasks)
        if self._assignment.shared:
            await serve_requests(
                client, UPDATES_SUBJECT, SourceChanges, self._handle_changes, member.rejected
            )
            if "model" in actors.servers:
                handle_signals = self._signal_receiver.handle_batch
                await serve_requests(client, SIGNALS_SUBJECT, SignalBatch, handle_signals, member.rejected)
        else:
            await serve_requests(
                client, PRIORITY_BOOST_SUBJECT, bytes, self._handle_priority_boost, member.rejected
            )
        tasks.start_soon(actors.outbox.run, client)
        tasks.start_soon(self.publish_status, client)

    async def _restore_once(self, client: Client, stream_identity: str) -> None:
        """Restore the checkpoints. This outlasts a disconnection, and the next connection waits for it."""
        if self._restore_future is None:
            directory = TemporaryDirectory(prefix="cisa-")
            try:
                await self._checkpointer.download_checkpoints(client, Path(directory.name))
            except BaseException:
                directory.cleanup()
                raise
            self._restore_future = self._actors.scheduler.submit_call(
                partial(self._checkpointer.restore_checkpoints, Path(directory.name), stream_identity)
            )
            self._restore_future.add_done_callback(lambda _: directory.cleanup())
        # Unlike `await_future`, this does not cancel the future when the wait is cancelled.
        await anyio.to_thread.run_sync(self._restore_future.result, abandon_on_cancel=True)

    async def _handle_changes(self, changes: SourceChanges) -> ClassificationReply:
        server = self._actors.servers.get(changes.algorithm)
        if server is None or not server.actor.algorithm.classes:
            raise MessageRejectedError(
                MALFORMED, f"algorithm {changes.algorithm!r} is not a shared classifier on this worker"
            )
        if not changes.partition_mask or changes.partition_mask & self._assignment.mask:
            raise MessageRejectedError(
                MALFORMED, f"partition_mask {changes.partition_mask:#x} is empty or overlaps this worker's"
            )
        removed_slots, update = validate_changes(
            changes, server.actor, self._actors.pipeline.classifiers.catalogue
        )
        return await await_future(
            server.submit_call(partial(server.handle_changes, changes, removed_slots, update))
        )

    async def _handle_priority_boost(self, addresses: bytes) -> None:
        if len(addresses) % ADDRESS_BYTES:
            raise MessageRejectedError(
                MALFORMED, f"addresses must be a multiple of {ADDRESS_BYTES} bytes, got {len(addresses)}"
            )
        records = np.zeros(len(addresses) // ADDRESS_BYTES, RECORD)
        records["src_hi"], records["src_lo"] = np.frombuffer(addresses, np.int64).reshape(-1, 2).T
        await await_future(
            self._actors.scheduler.submit_call(partial(self._actors.pipeline.bus.publish, Attention(records)))
        )
