"""The console role: incidents, sinks and pages as in one process, with the workers' findings as input.

It runs no algorithm. Its instances only declare their classes and keys.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from threading import Event

import anyio.abc
from msgspec.structs import replace
from nats.aio.client import Client

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.bus.local import Bus
from cisa.bus.messages import LEVELS
from cisa.cluster.console.history import HistoryConsumer
from cisa.cluster.console.lookup import ClusterLookup
from cisa.cluster.console.reports import ReportAcknowledger, ReportSource, ReportWorkload
from cisa.cluster.console.status import ClusterStatusAggregator
from cisa.cluster.member import Member
from cisa.cluster.nats.layout import (
    CONSOLE,
    FINDINGS_STREAM,
    FINDINGS_SUBJECT,
    get_request_subject,
    get_status_subject,
)
from cisa.cluster.nats.requests import serve_requests
from cisa.cluster.nats.streams import StreamReader, open_stream
from cisa.cluster.nats.warm_up import warm_up_transport
from cisa.cluster.queries import PartitionsQuery
from cisa.compiled.parallel import load_kernels
from cisa.config import Config
from cisa.daemon.backend import Backend
from cisa.daemon.history_service import HistoryService
from cisa.daemon.incident_service import IncidentService
from cisa.daemon.process import Process
from cisa.daemon.reload import prepare_algorithms, warn_of_pending_restart
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.daemon.scheduling.scheduler import LiveScheduler, Signals
from cisa.daemon.service import Service
from cisa.daemon.state.directory import StateDirectory
from cisa.daemon.status import build_process_status
from cisa.history.open_segment import warm_up_history
from cisa.monitoring.status import Status


def create_console(load_config: Callable[[], Config]) -> Service:
    return Service(load_config, ClusterBackend)


class ClusterBackend(Backend):
    def __init__(
        self,
        config: Config,
        _directory: StateDirectory,
        bus: Bus,
        incidents: IncidentService,
        history: HistoryService,
    ) -> None:
        signals = Signals()
        with load_kernels([warm_up_transport, warm_up_history] if history.recorder else []):
            self.algorithms = AlgorithmSet(config)
        self._config = config
        self._member = Member(config, CONSOLE, self._set_up_connection)
        self._statuses = ClusterStatusAggregator()
        self._reports = ReportSource(bus, self._member, signals.wake)
        self._history = HistoryConsumer(history.recorder) if history.recorder else None
        self._stream_identity: str | None = None
        self.scheduler = LiveScheduler([self._reports], ReportWorkload(bus, self._reports), signals)
        self.lookup = ClusterLookup(self._member, self.algorithms)
        self.checkpointer = ReportAcknowledger(
            self._reports, incidents.database, self._member, config.checkpoint_seconds
        )

    def run_connection(self, tasks: anyio.abc.TaskGroup) -> AbstractAsyncContextManager[None]:
        return self._member.run_connection(tasks)

    def get_input_loops(self) -> list[Callable[[Event], None]]:
        return []

    def get_status(self, process: Process) -> Status:
        reports = self._reports
        level = DegradationLevel.FULL
        local_status = replace(
            build_process_status(process, self.checkpointer, level, ()),
            sources_by_level=[0] * (1 + len(LEVELS)),
            sources_by_class=dict.fromkeys(self.algorithms.classifiers.primary.actor.algorithm.classes, 0),
            members=[
                self._member.get_status(
                    int(level), reports.finding_count, reports.received_bytes, reports.queued_bytes
                )
            ],
        )
        status = self._statuses.aggregate_status(local_status)
        if self._history:
            status.warnings += self._history.warnings
        return status

    def apply_config(self, config: Config) -> None:
        for replace_algorithm in prepare_algorithms(self.algorithms, config).values():
            replace_algorithm()
        warn_of_pending_restart(self._config, config)

    async def _set_up_connection(self, client: Client, tasks: anyio.abc.TaskGroup) -> None:
        member = self._member
        reports = self._reports
        stream = await open_stream(client, FINDINGS_STREAM)
        await member.claim_shards(client, [CONSOLE], FINDINGS_STREAM)
        await serve_requests(
            client, get_request_subject(CONSOLE), PartitionsQuery, _get_partition_mask, member.rejected
        )
        identity = stream.config.description or ""
        if self._stream_identity is None:
            reports.reset_position(await _fetch_acknowledged_sequence(client))
        elif identity != self._stream_identity or reports.received_sequence > stream.state.last_seq:
            reports.reset_position(0)
        self._stream_identity = identity
        consumer_name = member.get_consumer_name(CONSOLE)
        reader = await StreamReader.create_consumer(
            client, FINDINGS_STREAM, consumer_name, FINDINGS_SUBJECT, reports.stored_sequence
        )
        await member.complete_takeover(client, [CONSOLE], FINDINGS_STREAM, tasks)
        for role in ("sensor", "worker"):
            handle_status = partial(self._handle_status, role)
            await serve_requests(client, get_status_subject(role), Status, handle_status, member.rejected)
        tasks.start_soon(reader.run, reports.enqueue_report, reports.has_capacity)
        if self._history:
            tasks.start_soon(self._history.run, client)

    async def _handle_status(self, role: str, status: Status) -> None:
        self._statuses.record_status(role, status)


async def _get_partition_mask(_query: PartitionsQuery) -> int:
    return 0


async def _fetch_acknowledged_sequence(client: Client) -> int:
    """Return the last sequence number that an earlier console stored."""
    sequences = [0]
    for consumer in await client.jsm().consumers_info(FINDINGS_STREAM):
        if consumer.name.startswith(f"{CONSOLE}-"):
            sequences.append(consumer.ack_floor.stream_seq if consumer.ack_floor else 0)
            sequences.append((consumer.config.opt_start_seq or 1) - 1)
    return max(sequences)
