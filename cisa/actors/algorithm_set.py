"""Creates the actors of the configured algorithms."""

import logging
from copy import copy
from functools import partial
from typing import Any

from cisa.actors.algorithm_actor import AlgorithmActor, FaultPolicy, collect_plugin_features, create_algorithm
from cisa.actors.budget import Budget
from cisa.actors.classifiers import ClassifierSet
from cisa.actors.plugin_calls import PluginAbortError, call_with_timeout
from cisa.actors.smoke_test import run_smoke_test
from cisa.algorithms.contract import Algorithm, Context
from cisa.algorithms.memory_pool import MemoryPool
from cisa.algorithms.registry import (
    BUILT_IN,
    DEFAULT_ALGORITHMS,
    PREALLOCATING_ALGORITHMS,
    AlgorithmFactory,
    load_factories,
)
from cisa.config import Config, parse_networks
from cisa.features.catalogue import Catalogue
from cisa.records import HOUR

log = logging.getLogger(__name__)

# Keyed tables share this fraction of the algorithms' memory by need. The rest is divided equally among the
# algorithms that may allocate arrays of their own.
POOLED_MEMORY_FRACTION = 0.6
MIN_IMPORT_TIMEOUT_SECONDS = 60.0  # a plugin may import large libraries from a cold disk


def import_factories(tables: dict[str, dict[str, Any]], policy: FaultPolicy) -> dict[str, AlgorithmFactory]:
    """Call `load_factories`. Raise `PluginAbortError` if an import or an `Options` class stalls or exits."""
    timeout = max(policy.long_call_timeout, MIN_IMPORT_TIMEOUT_SECONDS)
    return call_with_timeout(partial(load_factories, tables), timeout)


class AlgorithmSet:
    """An actor for each enabled algorithm, in configuration order. None is connected to a bus yet."""

    def __init__(
        self, config: Config, budget: Budget | None = None, policy: FaultPolicy | None = None
    ) -> None:
        """Create the algorithms and smoke-test the plugins.

        A plugin that is misconfigured or raises an `Exception` fails the start. One that stalls or exits does
        not, since the cause is usually its environment, and the other algorithms must run regardless.
        """
        self.policy = policy or FaultPolicy(config.stall_seconds)
        self.budget = budget or Budget.from_config(config)
        startup_errors: dict[str, str] = {}
        factories = self._load_factories(config.algorithms, startup_errors)
        self.memory_pool = MemoryPool(int(self.budget.algorithm_bytes * POOLED_MEMORY_FRACTION))
        allocator_count = len(PREALLOCATING_ALGORITHMS) + len(factories.keys() - DEFAULT_ALGORITHMS)
        contexts = {name: self._build_context(config, allocator_count) for name in factories}
        algorithms = {}
        for name, factory in factories.items():
            try:
                algorithms[name] = create_algorithm(name, factory, contexts[name], self.policy)
            except PluginAbortError as error:
                self._report_abort(error, "it is off until the next restart")
                algorithms[name] = Algorithm(None, contexts[name])
                startup_errors[name] = str(error)
        self.catalogue = Catalogue(collect_plugin_features(algorithms.values()))
        classifier_names = [name for name, algorithm in algorithms.items() if algorithm.classes]
        self.actors = [
            AlgorithmActor(
                name,
                algorithm,
                factories[name],
                contexts[name],
                self.catalogue,
                self.policy,
                classifier_index=classifier_names.index(name) if algorithm.classes else None,
                startup_error=startup_errors.get(name, ""),
            )
            for name, algorithm in algorithms.items()
        ]
        self.classifiers = ClassifierSet(self.actors, self.catalogue)
        for name, factory in factories.items():
            if name not in BUILT_IN and name not in startup_errors:
                try:
                    run_smoke_test(name, factory, contexts[name], self.catalogue, self.policy)
                except PluginAbortError as error:
                    self._report_abort(error, "it runs, and its faults are contained")

    def find_actor(self, name: str) -> AlgorithmActor | None:
        return next((actor for actor in self.actors if actor.name == name), None)

    def _load_factories(
        self, tables: dict[str, dict[str, Any]], out_errors: dict[str, str]
    ) -> dict[str, AlgorithmFactory]:
        """Import each plugin separately. One that stalls or exits gets a placeholder and an error."""
        factories = load_factories({name: table for name, table in tables.items() if name in BUILT_IN})
        for name in (name for name in tables if name not in BUILT_IN):
            try:
                if factory := import_factories({name: tables[name]}, self.policy).get(name):
                    factories[name] = factory
            except PluginAbortError as cause:
                error = PluginAbortError(f"algorithms.{name}: the import failed: {cause}")
                self._report_abort(error, "it is off until the next restart")
                factories[name] = partial(Algorithm, None)
                out_errors[name] = str(error)
        ordered_names = dict.fromkeys([*DEFAULT_ALGORITHMS, *tables])
        return {name: factories[name] for name in ordered_names if name in factories}

    def create_observer(self, name: str, factory: AlgorithmFactory) -> AlgorithmActor:
        """Create an actor to append to `actors` after the start. Its algorithm must classify no sources."""
        context = copy(self.actors[0].context)
        algorithm = create_algorithm(name, factory, context, self.policy)
        return AlgorithmActor(
            name, algorithm, factory, context, self.catalogue, self.policy, classifier_index=None
        )

    def _report_abort(self, error: PluginAbortError, consequence: str) -> None:
        if not self.policy.contains_faults:
            raise error
        log.error("%s; %s", error, consequence)

    def _build_context(self, config: Config, allocator_count: int) -> Context:
        return Context(
            home_networks=parse_networks(config.home_networks),
            window=int(config.window_hours * HOUR),
            slots=self.budget.source_capacity,
            memory=(self.budget.algorithm_bytes - self.memory_pool.total_bytes) // allocator_count,
            answer_seconds=config.answer_seconds,
            memory_pool=self.memory_pool,
        )
