"""A process with incidents, sinks and the console: the whole daemon, or a cluster's console role."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlencode

import anyio.abc
import anyio.to_thread

from cisa.builder.service import ModelBuilder
from cisa.builder.workspace import Workspace
from cisa.bus.local import Bus
from cisa.config import Config, parse_networks
from cisa.daemon.backend import BackendFactory, LocalBackend
from cisa.daemon.history_service import HistoryService
from cisa.daemon.incident_service import IncidentService
from cisa.daemon.model_host import DaemonModelHost, add_model, find_active_model
from cisa.daemon.process import Process, ThreadGroup
from cisa.daemon.state.directory import StateDirectory, get_state_path
from cisa.daemon.view import LiveView
from cisa.incidents.silences import Silences
from cisa.incidents.suppression import warn_about_unknown_classes
from cisa.incidents.triage import Triage
from cisa.monitoring.status import Status
from cisa.web.access import AccessMiddleware, AccessPolicy, read_token
from cisa.web.app import create_application
from cisa.web.server import Listener
from cisa.web.trend import Trend

SCHEDULER_TIMEOUT_SECONDS = 30  # a request that arrives during shutdown must not wait forever


class Service(Process):
    def __init__(
        self,
        load_config: Callable[[], Config],
        create_backend: BackendFactory = LocalBackend,
        *,
        logs_sign_in_url: bool = False,
    ) -> None:
        """Open the state and the inputs. `logs_sign_in_url` puts the token in the log, as the demo needs."""
        super().__init__(load_config)
        config = load_config()
        self._logs_sign_in_url = logs_sign_in_url
        self._directory = StateDirectory(get_state_path(config.state_dir))
        self._listener = Listener(config.listen)
        self._access = AccessPolicy(self._listener.is_loopback, self._read_token(config))
        workspace = Workspace(self._directory.models_path)
        model_path = find_active_model(config, workspace)
        written_config = config
        config = add_model(config, model_path)
        bus = Bus()
        self._incidents = IncidentService(config, self._directory, bus)
        self._history = HistoryService(config, self._directory)
        self._backend = create_backend(config, self._directory, bus, self._incidents, self._history)
        self._bus = bus
        database = self._incidents.database
        self._triage = Triage(database, lambda message: self._run_in_scheduler(partial(bus.publish, message)))
        self._silences = Silences(database, self._incidents.tracker, self._run_in_scheduler)
        self._model_host = DaemonModelHost(written_config, model_path, self._backend.apply_model)
        self._builder = ModelBuilder(workspace, self._history.queries, self._model_host)
        self._check_suppressions(config)

    @asynccontextmanager
    async def run_components(self, tasks: anyio.abc.TaskGroup) -> AsyncIterator[str]:
        backend = self._backend
        database = self._incidents.database
        async with backend.run_connection(tasks):
            history_loop = partial(self._history.run, backend.scheduler)
            output_threads = ThreadGroup(tasks, history_loop, *self._incidents.get_output_loops())
            actor_threads = ThreadGroup(tasks, backend.scheduler.run, database.run)
            await anyio.to_thread.run_sync(backend.checkpointer.save_initial_checkpoint)
            input_threads = ThreadGroup(
                tasks, backend.checkpointer.run, self._silences.run, *backend.get_input_loops()
            )
            trend = Trend(self.get_status)
            tasks.start_soon(trend.run)
            application = create_application(
                LiveView(
                    self, backend, self._incidents, self._history, self._triage, self._silences, self._builder
                ),
                self._access,
                trend,
            )
            await self._listener.start_application(tasks, AccessMiddleware(application, self._access))
            yield self._format_ready_message()
            await input_threads.stop_threads()
            await anyio.to_thread.run_sync(backend.checkpointer.save_final_checkpoint)
            await actor_threads.stop_threads()
            await output_threads.stop_threads()
            await self._listener.stop_server()
            self._incidents.close()

    def _run_in_scheduler(self, call: Callable[[], None]) -> None:
        """Run `call` in the scheduler's thread, and wait until its messages are delivered."""

        def run_and_deliver() -> None:
            call()
            self._bus.deliver_messages()

        self._backend.scheduler.submit_call(run_and_deliver).result(SCHEDULER_TIMEOUT_SECONDS)

    def _format_ready_message(self) -> str:
        url = self._listener.url
        message = f"ready at {url}; alerts go to {self._directory.eve_path}"
        if self._logs_sign_in_url:
            query = urlencode({"token": self._access.token})
            message += f"\nOpen {url}/login?{query} in a browser. Ctrl-C stops it."
        return message

    def is_healthy(self) -> bool:
        return self._backend.scheduler.is_healthy()

    def get_status(self) -> Status:
        return self._history.extend_status(self._incidents.extend_status(self._backend.get_status(self)))

    def apply_config(self, config: Config) -> None:
        self._model_host.reload_config(config, self._apply_effective_config)

    def _apply_effective_config(self, config: Config) -> None:
        token = self._read_token(config)
        apply_incident_settings = self._incidents.prepare_reload(config)
        self._backend.apply_config(config)
        self._backend.scheduler.submit_call(apply_incident_settings).result()
        # The new suppressions must already apply to the findings that a new threshold causes.
        self._backend.reclassify_sources()
        self._backend.checkpointer.interval = config.checkpoint_seconds
        self._access.set_token(token)
        self._history.home_networks = parse_networks(config.home_networks)
        self._check_suppressions(config)

    def _reload_config(self) -> None:
        self._incidents.reopen_eve_file()
        super()._reload_config()

    def _check_suppressions(self, config: Config) -> None:
        warn_about_unknown_classes(
            config.suppress, [actor.algorithm for actor in self._backend.algorithms.actors]
        )

    def _read_token(self, config: Config) -> str:
        return read_token(config.token_file) or self._directory.ensure_token()
