"""Applies a changed configuration to the running actors: everything that can change, or nothing."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cisa.actors.algorithm_actor import create_algorithm
from cisa.actors.algorithm_set import AlgorithmSet, import_factories
from cisa.algorithms.contract import Algorithm
from cisa.config import Config, parse_networks
from cisa.daemon.scheduling.actor_workload import ActorWorkload
from cisa.daemon.scheduling.plugin_features import PluginFeatureRunner
from cisa.daemon.scheduling.scheduler import LiveScheduler
from cisa.errors import CisaError

log = logging.getLogger(__name__)

INPUT_RESTART_KEYS = ("answer_seconds", "memory_mb", "state_dir", "listen", "inputs", "formats", "cluster")
RESTART_KEYS = ("window_hours", *INPUT_RESTART_KEYS, "sinks", "history")


def warn_of_pending_restart(old: Config, new: Config, keys: Iterable[str] = RESTART_KEYS) -> None:
    """Log those of `keys` that differ, since they are read only at start-up."""
    changed_keys = [key for key in keys if getattr(new, key) != getattr(old, key)]
    if changed_keys:
        log.warning("a change of %s takes effect at the next restart", ", ".join(changed_keys))


def prepare_algorithms(algorithms: AlgorithmSet, config: Config) -> dict[str, Callable[[], None]]:
    """Create new instances from `config`. Return, by name, the calls that install them."""
    policy = replace(algorithms.policy, stall_seconds=config.stall_seconds)
    disabled_names = {actor.name for actor in algorithms.actors if actor.is_disabled}
    tables = {name: table for name, table in config.algorithms.items() if name not in disabled_names}
    factories = import_factories(tables, policy)  # a newly configured plugin is imported here
    replacements: dict[str, Callable[[], None]] = {}
    for actor in algorithms.actors:
        if actor.is_disabled:
            log.warning("algorithm %s did not start, and is off until the next restart", actor.name)
        elif factory := factories.get(actor.name):
            algorithm = create_algorithm(actor.name, factory, actor.context, policy)
            if _get_subscriptions(algorithm) != _get_subscriptions(actor.algorithm):
                raise CisaError(f"algorithms.{actor.name}: its features changed, which needs a restart")
            replacements[actor.name] = partial(actor.replace_algorithm, algorithm, factory, policy)
    if factories.keys() | disabled_names != {actor.name for actor in algorithms.actors}:
        log.warning("a change of the set of algorithms takes effect at the next restart")
    return replacements


def replace_algorithms(workload: ActorWorkload, feature_runner: PluginFeatureRunner, config: Config) -> None:
    """Replace each algorithm in its own thread. The caller must then classify every source again."""
    pipeline = workload.pipeline
    replacements = prepare_algorithms(pipeline.algorithms, config)
    workload.stall_seconds = config.stall_seconds
    feature_runner.stalled.clear()
    for thread in workload.threads:
        if replace_algorithm := replacements.get(thread.actor.name):
            thread.actor.context.home_networks = parse_networks(config.home_networks)
            thread.reset_stall_count()
            with suppress(TimeoutError):
                thread.submit_call(replace_algorithm).result(config.stall_seconds)
    warn_of_pending_restart(pipeline.config, config)


def replace_model(scheduler: LiveScheduler, workload: ActorWorkload, config: Config) -> None:
    """Start, replace or stop the algorithm `model`. The new instance is created in the calling thread."""
    algorithms = workload.pipeline.algorithms
    tables = {name: options for name, options in config.algorithms.items() if name == "model"}
    factory = import_factories(tables, algorithms.policy).get("model")
    thread = next((thread for thread in workload.threads if thread.actor.name == "model"), None)
    if thread is not None and factory:
        actor = thread.actor
        replace_algorithm = partial(actor.replace_algorithm, factory(actor.context), factory, actor.policy)
        thread.reset_stall_count()
        with suppress(TimeoutError):
            thread.submit_call(replace_algorithm).result(config.stall_seconds)
    elif factory:
        actor = algorithms.create_observer("model", factory)
        scheduler.submit_call(partial(workload.add_observer, actor)).result()
    elif thread is not None:
        scheduler.submit_call(partial(workload.remove_observer, thread)).result()


def reload_actors(
    scheduler: LiveScheduler, workload: ActorWorkload, feature_runner: PluginFeatureRunner, config: Config
) -> None:
    """Replace the algorithms, then classify every source again."""
    replace_algorithms(workload, feature_runner, config)
    # The new instances have no per-source state yet, and new thresholds may change verdicts.
    scheduler.submit_call(workload.pipeline.sources.reclassify_sources).result()


def _get_subscriptions(algorithm: Algorithm) -> tuple[object, ...]:
    """Return the declarations that decide which messages an algorithm receives."""
    features = [getattr(feature, "name", feature) for feature in algorithm.features]
    return features, bool(algorithm.classes), algorithm.events
