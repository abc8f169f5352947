"""A worker's checkpoints: one per partition and one for the shared algorithms, which any worker can restore.

Each holds its own position in the stream. The order of writes is: the findings, then the checkpoint, then the
acknowledgement of the messages that it covers.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
from nats.aio.client import Client

from cisa.actors.algorithm_actor import AlgorithmActor
from cisa.bus.partitions import compute_partitions
from cisa.cluster.member import describe_shard
from cisa.cluster.nats import object_store
from cisa.cluster.nats.connection import UnavailableError
from cisa.cluster.nats.layout import CONNECTIONS_STREAM, SHARED
from cisa.cluster.worker.actors import WorkerActors, is_shared
from cisa.cluster.worker.assembler import Cursor
from cisa.cluster.worker.partition_reader import LOCAL, PartitionReader
from cisa.cluster.worker.position import StreamPosition
from cisa.daemon.state import checkpoint_file
from cisa.daemon.state.checkpoints import MAX_INPUTS, ActorCheckpointer
from cisa.errors import CisaError
from cisa.features.windows import NULL_INDEX
from cisa.records import take_rows

log = logging.getLogger(__name__)

REPORT_TIMEOUT_SECONDS = 10.0


def split_by_partition(saved: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each partition that has sources in `saved`, with its rows of every table."""
    source_partitions = compute_partitions(saved["sources"]["hi"], saved["sources"]["lo"])
    windows = saved["windows"]
    row_partitions = {
        "sources": source_partitions,
        "windows": source_partitions,
        "contacts": source_partitions.repeat(windows["targets"]),
        "sketches": source_partitions[windows["sketch"] != NULL_INDEX],
    }
    for partition in np.flatnonzero(np.bincount(source_partitions)).tolist():
        tables = {
            key: take_rows(saved[key], np.flatnonzero(row_partitions[key] == partition)) for key in saved
        }
        yield partition, tables


def _belongs_to(actor: AlgorithmActor, shard: str) -> bool:
    """Return whether the checkpoint of `shard` holds the state of `actor`."""
    return is_shared(actor) == (shard == SHARED)


class WorkerCheckpointer(ActorCheckpointer):
    def __init__(
        self, actors: WorkerActors, interval: float, acknowledge: Callable[[Client, Any], Any]
    ) -> None:
        super().__init__(actors.scheduler, actors.workload, self._flush_reports, interval)
        self.stream_identity = ""  # the description of the stream that the cursors refer to
        self.is_restored = False
        self.corrupt_count = 0
        self._actors = actors
        self._acknowledge = acknowledge

    def save_final_checkpoint(self) -> None:
        if self.is_restored:
            super().save_final_checkpoint()

    async def download_checkpoints(self, client: Client, directory: Path) -> None:
        for shard in self._actors.assignment.shards:
            await object_store.download_checkpoint(client, shard, directory / shard)

    def restore_checkpoints(self, directory: Path, stream_identity: str) -> None:
        """Restore the files in `directory`. Call it in the scheduler's thread, before any input."""
        self.stream_identity = stream_identity
        is_first = True
        for shard, reader in self._get_shard_readers().items():
            path = directory / shard
            if not path.exists():
                continue
            try:
                checkpoint_file.validate_checkpoint(path, f"the checkpoint of {describe_shard(shard)}")
                position = msgspec.convert(next(checkpoint_file.iter_parts(path, "place")), StreamPosition)
                states = dict(next(checkpoint_file.iter_parts(path, "algorithms")))
            except CisaError:
                raise
            except Exception as error:
                self.corrupt_count += 1
                log.warning(
                    "the checkpoint of %s is damaged (%s); reading the whole stream",
                    describe_shard(shard),
                    error,
                )
                continue
            if is_first or shard == SHARED:
                self._load_algorithm_states(shard, states)
            is_first = False
            self._restore_shard(shard, reader, position, path)
        self.is_restored = True

    def _load_algorithm_states(self, shard: str, states: dict[str, Any]) -> None:
        for thread in self._workload.threads:
            actor = thread.actor
            if actor.name in states and _belongs_to(actor, shard):
                thread.submit_call(partial(actor.load_state, states[actor.name]))

    def _restore_shard(
        self, shard: str, reader: PartitionReader, position: StreamPosition, path: Path
    ) -> None:
        is_same_stream = position.stream == self.stream_identity
        for partition, cursor in position.cursors.items():
            if shard in (SHARED, str(partition)):
                sequence = cursor.sequence if is_same_stream else 0
                reader.assembler.restore_cursor(partition, Cursor(sequence, cursor.consumed_offsets))
        new_input_ids = np.zeros(MAX_INPUTS, np.uint8)
        for name, input_id, clock in position.timelines:
            new_input_ids[input_id] = reader.timelines.restore_clock(name, clock)
        for saved in checkpoint_file.iter_parts(path, "sources"):
            saved["sources"]["input"] = new_input_ids[saved["sources"]["input"]]
            self._actors.pipeline.restore_sources(saved)

    def _get_shard_readers(self) -> dict[str, PartitionReader]:
        actors = self._actors
        return {
            shard: actors.readers[SHARED if shard == SHARED else LOCAL] for shard in actors.assignment.shards
        }

    def _get_input_state(self) -> dict[str, StreamPosition]:
        positions = {}
        for name, reader in self._actors.readers.items():
            cursors = reader.assembler.get_cursors()
            timelines = reader.timelines.save_clocks()
            if name == SHARED:
                positions[SHARED] = StreamPosition(self.stream_identity, cursors, timelines)
            else:
                for partition, cursor in cursors.items():
                    positions[str(partition)] = StreamPosition(
                        self.stream_identity, {partition: cursor}, timelines
                    )
        return positions

    def _flush_reports(self) -> None:
        actors = self._actors
        actors.scheduler.submit_call(actors.reporter.send_reports).result()
        if not actors.outbox.flush(REPORT_TIMEOUT_SECONDS):
            raise UnavailableError(
                f"the server has not stored the findings within {REPORT_TIMEOUT_SECONDS} s"
            )

    def _store_checkpoint(self) -> None:
        actors = self._actors
        member = actors.member
        if not member.connection.is_connected:
            raise UnavailableError(f"not connected to {member.connection.address}")
        positions: dict[str, StreamPosition] = {}

        def add_part(name: str, value: Any) -> None:
            if name == "inputs":
                positions.update(value)
                for shard, position in value.items():
                    writers[shard]("place", position)
            elif name == "algorithms":
                for shard, write_part in writers.items():
                    names = [
                        actor.name for actor in actors.pipeline.algorithm_actors if _belongs_to(actor, shard)
                    ]
                    write_part(name, {algorithm: value[algorithm] for algorithm in names})
            else:
                for partition, saved in split_by_partition(value):
                    writers[str(partition)](name, saved)

        async def upload_checkpoints(client: Client) -> None:
            await member.check_claim(client, list(writers), CONNECTIONS_STREAM)
            for shard in writers:
                await object_store.upload_checkpoint(client, shard, Path(directory, shard))
            await self._acknowledge(client, positions)

        with TemporaryDirectory(prefix="cisa-") as directory:
            with ExitStack() as stack:
                writers = {
                    shard: stack.enter_context(
                        checkpoint_file.write_checkpoint(Path(directory, shard), durable=False)
                    )
                    for shard in actors.assignment.shards
                }
                self._copy_state(add_part)
            member.connection.submit_request(upload_checkpoints).result()
