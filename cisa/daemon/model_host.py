"""Runs the builder's active model in the daemon, in place of the file in `[algorithms.model]`."""

import logging
from collections.abc import Callable
from pathlib import Path
from threading import Lock

from msgspec.structs import replace

from cisa.actors.budget import Budget, compute_activation_memory_mb, get_model_names, reserves_model_memory
from cisa.builder.workspace import Workspace
from cisa.config import Config
from cisa.errors import CisaError
lazy from cisa.learning.model.schema import load_model

log = logging.getLogger(__name__)

CLUSTER_NOTICE = (
    "In a cluster the workers run the model, so it cannot be activated here. Download it, copy it to every "
    "worker and the console, and set `file` under [algorithms.model]. Restart them if they had no model; "
    "otherwise reload them."
)
DISABLED_NOTICE = "algorithms.model: `enabled` must be true to run a built model, got false"


def add_model(config: Config, path: Path | None) -> Config:
    """Return `config` with `path` as its model file. Raise `CisaError` if it cannot run a model."""
    if path is None:
        return config
    if config.cluster.role:
        raise CisaError(CLUSTER_NOTICE)
    options = config.algorithms.get("model", {})
    if options.get("enabled") is False:
        raise CisaError(DISABLED_NOTICE)
    new_config = replace(config, algorithms=config.algorithms | {"model": options | {"file": str(path)}})
    Budget.from_config(new_config, has_history=config.history.enabled)  # the next start must succeed too
    return new_config


def find_active_model(config: Config, workspace: Workspace) -> Path | None:
    """Return the file of the active model. One that cannot run is deactivated, so that detection starts."""
    if workspace.index.active_id is None:
        return None
    path = workspace.get_model_path(workspace.index.active_id)
    try:
        add_model(config, path)
        load_model(path)
    except CisaError as error:
        log.error("the built model %d is off: %s", workspace.index.active_id, error)
        workspace.index = replace(workspace.index, activations=())  # the file is kept for the next start
        return None
    return path


class DaemonModelHost:
    """Serializes activations and reloads, which both replace the model."""

    def __init__(self, config: Config, path: Path | None, apply_model: Callable[[Config], None]) -> None:
        """Record that the daemon started with `config` and the built model at `path`, if any."""
        self.config = config
        self._path = path
        self._apply_model = apply_model
        has_model = "model" in get_model_names(add_model(config, path))
        self._has_model_memory = has_model or reserves_model_memory(config)
        self._lock = Lock()

    def run_model(self, path: Path | None) -> None:
        with self._lock:
            if path and (notice := self.get_activation_notice()):
                raise CisaError(notice)
            self._apply_model(add_model(self.config, path))
            self._path = path
        log.info("the active model is now %s", path or "the configured one, if any")

    def reload_config(self, config: Config, apply_config: Callable[[Config], None]) -> None:
        """Call `apply_config` with `config` and the active model."""
        with self._lock:
            apply_config(add_model(config, self._path))
            self.config = config

    def get_activation_notice(self) -> str | None:
        """Return the reason that an activation would be refused, if there is one."""
        config = self.config
        if config.cluster.role:
            return CLUSTER_NOTICE
        if config.algorithms.get("model", {}).get("enabled") is False:
            return DISABLED_NOTICE
        if self._has_model_memory:
            return None
        settings = [] if config.history.enabled else ["history.enabled = true"]
        min_memory_mb = compute_activation_memory_mb(config)
        if config.memory_mb < min_memory_mb:
            settings.append(f"memory_mb = {min_memory_mb} or more (got {config.memory_mb})")
        remedy = f"Set {' and '.join(settings)}, and restart it" if settings else "Restart it"
        return f"The daemon reserved no memory for a model at its start, so none can be activated. {remedy}."
