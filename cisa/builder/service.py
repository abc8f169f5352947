"""The builder's operations. The console and the API, and so the command line, all call these."""

import logging
from collections.abc import Sequence
from pathlib import Path
from threading import RLock, Thread
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from cisa.builder.jobs import Job, JobProcess, JobResult, MiningJob, TrainingJob
from cisa.builder.workspace import MAX_ACTIVATIONS, Draft, ModelRecord, Workspace
from cisa.config import Config
from cisa.errors import CisaError, NotFoundError
from cisa.history.filters import ConnectionFilter
from cisa.history.queries import HistoryQueries

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1_000_000

type Step = Literal["mining", "training"]


class ModelHost(Protocol):
    """The daemon that runs the models."""

    config: Config  # as the operator wrote it, without a built model

    def run_model(self, path: Path | None) -> None:
        """Run the model at `path`, or the configured one for None. Raise `CisaError` and change nothing."""

    def get_activation_notice(self) -> str | None:
        """Return what an operator must know before activating a model."""


class BuilderState(Struct, frozen=True):
    """The result of `GET /api/models`."""

    step: Step | None  # the job in progress
    error: str | None  # of the last job
    draft: Draft | None
    models: tuple[ModelRecord, ...]  # newest first
    active_id: int | None
    running: str | None  # the name of the running model
    notice: str | None


class ModelBuilder:
    """Runs one job at a time. Its methods block briefly, and raise `CisaError` if they cannot be done."""

    def __init__(self, workspace: Workspace, history: HistoryQueries | None, host: ModelHost) -> None:
        self._workspace = workspace
        self._history = history
        self._host = host
        self._lock = RLock()
        self._job_process: JobProcess | None = None
        self._step: Step | None = None
        self._error: str | None = None

    def get_state(self) -> BuilderState:
        step = self._step  # read first: a job stores its result before it clears this
        index = self._workspace.index
        return BuilderState(
            step=step,
            error=self._error,
            draft=index.draft,
            models=index.models[::-1],
            active_id=index.active_id,
            running=self._get_running_model()[0],
            notice=self._host.get_activation_notice(),
        )

    def get_model_path(self, model_id: int) -> Path:
        path = self._workspace.get_model_path(model_id)
        if all(model.id != model_id for model in self._workspace.index.models) or not path.is_file():
            raise NotFoundError(f"no such model: {model_id}")
        return path

    def start_mining(self, since: int | None, until: int | None) -> None:
        """Start to mine the connections from `since` to `until`, in microseconds. None is an open end."""
        self._validate_range(since, until)
        job = MiningJob(
            state_directory=str(self._workspace.directory.parent),
            answer_seconds=self._host.config.answer_seconds,
            costs_file=self._get_model_option("costs"),
            since=since,
            until=until,
        )
        self._start_job("mining", job)

    def start_training(self, feature_names: Sequence[str] | None) -> None:
        """Start to train on the draft, with `feature_names` or, for None, its selected features."""
        with self._lock:
            self._require_idle()
            index = self._workspace.index
            if index.draft is None:
                raise CisaError("there are no features to train on; mine a time range first")
            draft = index.draft if feature_names is None else index.draft.with_selection(feature_names)
            self._validate_range(draft.since, draft.until)
            self._workspace.save_index(replace(index, draft=draft))
            model_id = 1 + max((model.id for model in index.models), default=0)
            running_name, running_file = self._get_running_model()
            job = TrainingJob(
                state_directory=str(self._workspace.directory.parent),
                answer_seconds=self._host.config.answer_seconds,
                costs_file=self._get_model_option("costs"),
                draft=draft,
                model_id=model_id,
                output_file=str(self._workspace.get_model_path(model_id)),
                running_file=running_file,
                running_name=running_name,
            )
            self._start_job("training", job)

    def cancel_job(self) -> None:
        with self._lock:
            if self._job_process:
                self._job_process.process.kill()
                self._job_process = None
                self._step = None

    def activate_model(self, model_id: int) -> None:
        with self._lock:
            self.get_model_path(model_id)
            index = self._workspace.index
            if model_id != index.active_id:
                self._apply_activations((*index.activations, model_id)[-MAX_ACTIVATIONS:])

    def roll_back_model(self) -> None:
        """Undo the last activation."""
        with self._lock:
            if not self._workspace.index.activations:
                raise CisaError("no built model is active, so there is nothing to roll back")
            self._apply_activations(self._workspace.index.activations[:-1])

    def _apply_activations(self, activations: tuple[int, ...]) -> None:
        workspace = self._workspace
        previous_index = workspace.index
        workspace.save_index(replace(previous_index, activations=activations))
        try:
            self._host.run_model(workspace.get_model_path(activations[-1]) if activations else None)
        except CisaError:
            workspace.save_index(previous_index)
            raise

    def _get_model_option(self, key: str) -> str | None:
        options = self._host.config.algorithms.get("model", {})
        return options.get(key) if options.get("enabled") is not False else None

    def _get_running_model(self) -> tuple[str | None, str | None]:
        """Return the name and the file of the running model."""
        active_id = self._workspace.index.active_id
        if active_id is None:
            return self._get_model_option("file"), self._get_model_option("file")
        return f"model {active_id}", str(self._workspace.get_model_path(active_id))

    def _validate_range(self, since: int | None, until: int | None) -> None:
        if self._history is None:
            raise CisaError("the builder needs stored connections, but the history is off")
        connection_count = self._history.count_connections(ConnectionFilter(since=since, until=until))
        if not 0 < connection_count <= MAX_CONNECTIONS:
            raise CisaError(
                f"the range must have 1 to {MAX_CONNECTIONS:,} stored connections, got {connection_count:,}"
            )

    def _require_idle(self) -> None:
        if self._step:
            raise CisaError(f"{self._step} is in progress; wait for it, or cancel it")

    def _start_job(self, step: Step, job: Job) -> None:
        with self._lock:
            self._require_idle()
            self._job_process = JobProcess()
            self._step = step
            self._error = None
            Thread(target=self._run_job, args=(self._job_process, job), name="builder", daemon=True).start()

    def _run_job(self, job_process: JobProcess, job: Job) -> None:
        result = job_process.run_job(job)
        with self._lock:
            if job_process is not self._job_process:
                return  # it was cancelled
            try:
                self._store_result(result)
            except (CisaError, OSError) as error:
                self._error = f"{self._step} failed: {error}"
                log.warning("%s", self._error)
            self._job_process = None
            self._step = None

    def _store_result(self, result: JobResult) -> None:
        if result.draft:
            self._workspace.save_index(replace(self._workspace.index, draft=result.draft))
        elif result.model:
            self._workspace.add_model(result.model)
        else:
            raise CisaError(result.error)
