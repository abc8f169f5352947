"""The connection history of a service: its share of the memory, its thread and its status."""

import logging
import os
from threading import Event

from msgspec.structs import replace

from cisa.actors.budget import Budget
from cisa.config import Config, parse_networks
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.daemon.scheduling.scheduler import LiveScheduler
from cisa.daemon.state.directory import StateDirectory
from cisa.errors import CisaError
from cisa.history.queries import HistoryQueries
from cisa.history.recorder import Recorder
from cisa.history.store import HistoryStore
from cisa.monitoring.status import Status

log = logging.getLogger(__name__)

MAX_POLARS_THREADS = 4  # each has buffers of its own


class HistoryService:
    """`recorder` and `queries` are None if the history is off. `budget` is what remains for the tables."""

    def __init__(self, config: Config, directory: StateDirectory) -> None:
        self.home_networks = parse_networks(config.home_networks)
        self.budget = Budget.from_config(config)
        self.recorder: Recorder | None = None
        self.queries: HistoryQueries | None = None
        if not config.history.enabled:
            return
        try:
            self.budget = Budget.from_config(config, has_history=True)
        except CisaError as error:
            log.warning("the connection history is off, since it does not fit: %s", error)
            return
        thread_count = min(MAX_POLARS_THREADS, os.process_cpu_count() or 1)
        os.environ.setdefault("POLARS_MAX_THREADS", str(thread_count))
        store = HistoryStore(directory.history_path, config.history)
        self.recorder = Recorder(store)
        self.queries = HistoryQueries(store)

    def run(self, scheduler: LiveScheduler, stopping: Event) -> None:
        """Write the history, but only while `scheduler` is not degraded."""
        if self.recorder:
            self.recorder.run(
                lambda: scheduler.degradation.level != DegradationLevel.FULL, scheduler.signals.wake, stopping
            )

    def extend_status(self, status: Status) -> Status:
        if not self.recorder:
            return status
        failures = {**status.storage_failures, "history": self.recorder.store.failure_count}
        return replace(status, history=self.recorder.get_status(), storage_failures=failures)
