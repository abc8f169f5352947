"""The source of a service's findings: local actors, or the workers of a cluster."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from threading import Event
from typing import Protocol

import anyio.abc

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.pipeline import Pipeline
from cisa.actors.verdict_history import VerdictHistory
from cisa.bus.local import Bus
from cisa.compiled.parallel import load_kernels
from cisa.config import Config
from cisa.daemon.feeds import create_live_inputs, resume_feeds
from cisa.daemon.history_service import HistoryService
from cisa.daemon.incident_service import IncidentService
from cisa.daemon.lookup import LocalLookup, Lookup
from cisa.daemon.model_host import CLUSTER_NOTICE
from cisa.daemon.process import Process
from cisa.daemon.reload import replace_algorithms, replace_model
from cisa.daemon.scheduling.actor_workload import ActorWorkload
from cisa.daemon.scheduling.algorithm_thread import AlgorithmThread
from cisa.daemon.scheduling.plugin_features import PluginFeatureRunner
from cisa.daemon.scheduling.scheduler import LiveScheduler, Signals
from cisa.daemon.state.checkpoints import Checkpointer, FileCheckpointer, restore_checkpoint
from cisa.daemon.state.directory import StateDirectory
from cisa.daemon.status import build_actor_status
from cisa.daemon.warm_up import select_input_steps, warm_up_actors
from cisa.errors import CisaError
from cisa.history.open_segment import warm_up_history
from cisa.monitoring.status import Status


class Backend(Protocol):
    """Publishes `Finding` and `InputClocks` on the service's bus, which its scheduler delivers."""

    algorithms: AlgorithmSet
    scheduler: LiveScheduler
    checkpointer: Checkpointer
    lookup: Lookup

    def run_connection(self, tasks: anyio.abc.TaskGroup) -> AbstractAsyncContextManager[None]:
        """Maintain the connection that must outlive the service's other threads, if there is one."""

    def get_input_loops(self) -> list[Callable[[Event], None]]: ...

    def get_status(self, process: Process) -> Status: ...

    def apply_config(self, config: Config) -> None:
        """Adopt `config`, or raise and change nothing."""

    def apply_model(self, config: Config) -> None:
        """Start, replace or stop the algorithm `model` to match `config`, or raise and change nothing."""
        raise CisaError(CLUSTER_NOTICE)

    def reclassify_sources(self) -> None:
        """Classify every local source again, once the whole service has adopted a configuration."""
        return


type BackendFactory = Callable[[Config, StateDirectory, Bus, IncidentService, HistoryService], Backend]


class LocalBackend(Backend):
    """Inputs and actors in this process."""

    def __init__(
        self,
        config: Config,
        directory: StateDirectory,
        bus: Bus,
        incidents: IncidentService,
        history: HistoryService,
    ) -> None:
        signals = Signals()
        steps = [*select_input_steps(config), warm_up_actors]
        if history.recorder:
            history.recorder.subscribe_to(bus)
            steps.append(warm_up_history)
        checkpoint_path = directory.checkpoint_path if directory.has_checkpoint else None
        # The feeds are opened first, so their sockets buffer what arrives during a compilation.
        with load_kernels(steps):
            feeds = resume_feeds(config, checkpoint_path)
            self.algorithms = AlgorithmSet(config, history.budget)
        self._feature_runner = PluginFeatureRunner()
        threads = [AlgorithmThread(actor, bus, signals.wake) for actor in self.algorithms.actors]
        pipeline = Pipeline(
            config,
            self.algorithms,
            bus=bus,
            mailboxes={thread.actor.name: thread for thread in threads},
            compute_feature=self._feature_runner,
            history=VerdictHistory(),
        )
        self.inputs = create_live_inputs(config, feeds, pipeline, signals.wake, history.budget)
        if checkpoint_path:
            restore_checkpoint(checkpoint_path, pipeline, self.inputs)
        self.workload = ActorWorkload(pipeline, threads, self.inputs, signals, recorder=history.recorder)
        self.scheduler = LiveScheduler(self.inputs, self.workload, signals)
        self.lookup = LocalLookup(self.scheduler, self.workload)
        self.checkpointer = FileCheckpointer(
            directory.checkpoint_path,
            self.inputs,
            self.scheduler,
            self.workload,
            incidents.database.flush,
            config.checkpoint_seconds,
        )

    def run_connection(self, tasks: anyio.abc.TaskGroup) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def get_input_loops(self) -> list[Callable[[Event], None]]:
        return [live_input.reader.run for live_input in self.inputs]

    def get_status(self, process: Process) -> Status:
        level = self.scheduler.degradation.level
        return build_actor_status(process, self.checkpointer, level, self.inputs, self.workload)

    def apply_config(self, config: Config) -> None:
        replace_algorithms(self.workload, self._feature_runner, config)

    def apply_model(self, config: Config) -> None:
        replace_model(self.scheduler, self.workload, config)
        self.scheduler.submit_call(self._select_end_events).result()

    def _select_end_events(self) -> None:
        for live_input in self.inputs:
            live_input.timelines.select_end_events(self.workload.pipeline.needs_end_events)

    def reclassify_sources(self) -> None:
        self.scheduler.submit_call(self.workload.pipeline.sources.reclassify_sources).result()
