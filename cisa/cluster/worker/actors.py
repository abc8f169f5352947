"""A worker's actors: the pipeline of one process, with partitions as input and reports as output."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from cisa.actors.algorithm_actor import AlgorithmActor, combine_end_events
from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.pipeline import Mailbox, Pipeline
from cisa.actors.publisher import Publisher
from cisa.actors.verdict_history import VerdictHistory
from cisa.bus.local import Bus
from cisa.bus.messages import Finding, Message, SourcesRemoved, Tick, Update
from cisa.cluster.member import Member
from cisa.cluster.nats.layout import ALL_PARTITIONS, PRIORITY_BOOST_SUBJECT, SHARED, PartitionAssignment
from cisa.cluster.nats.outbox import Outbox
from cisa.cluster.nats.schema import encode_message
from cisa.cluster.nats.streams import MIB
from cisa.cluster.reports import Reporter
from cisa.cluster.worker.partition_reader import LOCAL, PartitionReader
from cisa.cluster.worker.shared import SharedAlgorithmProxy, SharedAlgorithmServer
from cisa.config import Config
from cisa.daemon.scheduling.actor_workload import ActorWorkload
from cisa.daemon.scheduling.algorithm_thread import AlgorithmThread
from cisa.daemon.scheduling.live_input import BatchSource
from cisa.daemon.scheduling.plugin_features import PluginFeatureRunner
from cisa.daemon.scheduling.scheduler import LiveScheduler, Signals
from cisa.records import Records

FINDINGS_BUFFER_BYTES = 16 * MIB  # while it is full, no input is taken
PROXY_UPDATE_INTERVAL_SECONDS = 1.0
MAX_BOOSTED_SOURCES = 1 << 14


def is_shared(actor: AlgorithmActor) -> bool:
    """Return whether one instance must see the traffic of every partition."""
    return actor.algorithm.key != "source"


class _ReportingWorkload(ActorWorkload):
    def __init__(
        self,
        pipeline: Pipeline,
        threads: Sequence[AlgorithmThread],
        sources: Sequence[BatchSource],
        signals: Signals,
        reporter: Reporter,
        update_interval: float,
    ) -> None:
        super().__init__(pipeline, threads, sources, signals, update_interval=update_interval)
        self._reporter = reporter

    def run_periodic_tasks(self, now: float) -> None:
        super().run_periodic_tasks(now)
        self._reporter.send_if_due(now)


class WorkerActors:
    def __init__(self, config: Config, assignment: PartitionAssignment, member: Member) -> None:
        self.assignment = assignment
        self.member = member
        self.is_stopping = False
        self.signals = Signals()
        self.feature_runner = PluginFeatureRunner()
        self.outbox = Outbox(member.connection, FINDINGS_BUFFER_BYTES)
        self.reporter = Reporter(member, assignment.mask, self.outbox, self._get_clocks, self._get_backlogs)
        self.servers: dict[str, SharedAlgorithmServer] = {}
        self._threads: list[AlgorithmThread] = []
        self._bus = Bus()
        self._algorithms = AlgorithmSet(config)
        self.pipeline = Pipeline(
            config,
            self._algorithms,
            bus=self._bus,
            mailboxes={actor.name: self._create_mailbox(actor) for actor in self._algorithms.actors},
            compute_feature=self.feature_runner,
            history=VerdictHistory(),
        )
        self._bus.subscribe(Finding, self.reporter.add_finding)
        self.readers = self._create_readers()
        sources = [source for reader in self.readers.values() for source in reader.batch_sources]
        self.workload = _ReportingWorkload(
            self.pipeline, self._threads, sources, self.signals, self.reporter, self._get_update_interval()
        )
        self.scheduler = LiveScheduler(sources, self.workload, self.signals)

    def _create_mailbox(self, actor: AlgorithmActor) -> Mailbox:
        """Start the actor's thread, if it needs one here, and return its mailbox for the pipeline."""
        wake = self.signals.wake
        mask = self.assignment.mask
        if not is_shared(actor):
            thread = AlgorithmThread(actor, self._bus, wake)
            self._threads.append(thread)
            return thread
        if self.assignment.shared:
            server = SharedAlgorithmServer(
                actor, self._bus, wake, self.member.session, mask, self._publish_boost
            )
            self.servers[actor.name] = server
            self._threads.append(server)
            self._bus.subscribe(Tick, server, to=SHARED)
            for topic in actor.event_topics:
                self._bus.subscribe(topic, server, to=SHARED)
            return partial(_forward_topics, server, (Update, SourcesRemoved))
        if actor.algorithm.classes:
            proxy = SharedAlgorithmProxy(
                actor, self._bus, wake, self.member, mask, self._algorithms.catalogue
            )
            self._threads.append(proxy)
            return partial(_forward_topics, proxy, (Update, SourcesRemoved, Tick))
        return lambda _message: None

    def _create_readers(self) -> dict[str, PartitionReader]:
        """Return the source actors' reader under `LOCAL`, and the shared algorithms' under `SHARED`."""
        readers = {}
        if self.assignment.mask:
            needs_end_events = self._needs_end_events(shared=False)
            readers[LOCAL] = PartitionReader(
                self.assignment.mask, self.pipeline, self._is_paused, needs_end_events
            )
        if self.assignment.shared:
            publisher = Publisher(self._bus, self.pipeline.window, SHARED)
            needs_end_events = self._needs_end_events(shared=True)
            readers[SHARED] = PartitionReader(ALL_PARTITIONS, publisher, self._is_paused, needs_end_events)
        return readers

    def _get_update_interval(self) -> float:
        # Batched updates cost less on the bus, but an algorithm that alerts must not miss a transient source.
        classifiers = [entry.actor.algorithm for entry in self._algorithms.classifiers.entries]
        if self.assignment.shared or any(
            algorithm.optional and algorithm.alerts for algorithm in classifiers
        ):
            return 0.0
        return PROXY_UPDATE_INTERVAL_SECONDS

    def _needs_end_events(self, *, shared: bool) -> int:
        actors = (actor for actor in self._algorithms.actors if is_shared(actor) == shared)
        return combine_end_events(actors)

    def _is_paused(self) -> bool:
        return self.signals.pause_files.is_set() or self.is_stopping or self.outbox.is_full

    def _get_clocks(self) -> list[int]:
        return [
            max(clock, 0) for reader in self.readers.values() for clock in reader.publisher.clocks.values()
        ]

    def _get_backlogs(self) -> list[tuple[int, int]]:
        return [
            (max(start, 0), max(end, 0))
            for reader in self.readers.values()
            for start, end in reader.publisher.get_backlogs()
        ]

    def _publish_boost(self, records: Records) -> None:
        """Ask the other workers to raise the priority of the sources of `records`."""
        if self.assignment.mask != ALL_PARTITIONS:
            addresses = np.column_stack((records["src_hi"], records["src_lo"]))[:MAX_BOOSTED_SOURCES]
            payload = encode_message(addresses.tobytes())
            self.member.connection.submit_request(
                lambda client: client.publish(PRIORITY_BOOST_SUBJECT, payload)
            )


def _forward_topics(mailbox: Mailbox, topics: tuple[type[Message], ...], message: Message) -> None:
    if isinstance(message, topics):
        mailbox(message)
