"""Discovery, import and configuration of built-in and plugin algorithms."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any
lazy from importlib.metadata import entry_points

from cisa.algorithms.contract import Algorithm, BaseAlgorithm, Context
from cisa.algorithms.declarations import check_declarations
from cisa.config import convert_section
from cisa.errors import CisaError
lazy from cisa.algorithms.river import wrap_river_model

# The values are import paths, so that a disabled algorithm is never imported.
BUILT_IN = {
    "rules": "cisa.algorithms.rules:Rules",
    "flood": "cisa.algorithms.flood.algorithm:Flood",
    "clusters": "cisa.algorithms.clusters.algorithm:Clusters",
    "campaigns": "cisa.algorithms.campaigns.algorithm:Campaigns",
    "model": "cisa.algorithms.model.algorithm:TrainedModel",
    "pattern_anomalies": "cisa.algorithms.anomalies.patterns:PatternAnomalies",
    "service_anomalies": "cisa.algorithms.anomalies.algorithm:ServiceAnomalies",
    "packet_anomalies": "cisa.algorithms.anomalies.patterns:PacketAnomalies",
    "network_anomalies": "cisa.algorithms.anomalies.algorithm:NetworkAnomalies",
    "sequence_anomalies": "cisa.algorithms.anomalies.algorithm:SequenceAnomalies",
    "curiosity": "cisa.algorithms.curiosity.live:Curious",
    "brute_force": "cisa.algorithms.detectors.brute_force:BruteForce",
    "beacon": "cisa.algorithms.detectors.beacon:Beacon",
    "tunnel": "cisa.algorithms.detectors.tunnel:Tunnel",
    "exfiltration": "cisa.algorithms.detectors.exfiltration:Exfiltration",
    "lateral_movement": "cisa.algorithms.detectors.lateral_movement:LateralMovement",
    "watchlist": "cisa.algorithms.detectors.watchlist:Watchlist",
}
ENTRY_POINT_GROUP = "cisa.algorithms"
DETECTORS = ("brute_force", "beacon", "tunnel", "exfiltration", "lateral_movement", "watchlist")
DEFAULT_ALGORITHMS = ("rules", "flood", "clusters", "campaigns", "curiosity", *DETECTORS)
PREALLOCATING_ALGORITHMS = ("clusters", "campaigns")  # the default ones that use `Context.memory`
MODEL_ALGORITHMS = BUILT_IN.keys() - DEFAULT_ALGORITHMS  # these require a trained model file

type AlgorithmFactory = Callable[[Context], Algorithm]


def load_factories(tables: dict[str, dict[str, Any]]) -> dict[str, AlgorithmFactory]:
    """Return a factory for each enabled algorithm, keyed by its name in `tables`. `rules` is first."""
    factories: dict[str, AlgorithmFactory] = {}
    for name in dict.fromkeys([*DEFAULT_ALGORITHMS, *tables]):
        options = dict(tables.get(name, {}))
        with wrap_plugin_errors(name):
            enabled = options.pop("enabled", True)
            if not isinstance(enabled, bool):
                raise CisaError(f"`enabled` must be true or false, got {enabled!r}")
            if not enabled:
                if name == "rules":
                    raise CisaError("`enabled` must be true: the rule classifier cannot be disabled")
                continue
            import_option = options.pop("import", None)
            if isinstance(import_option, type):
                cls = _complete_class(import_option)
            else:
                cls = load_algorithm_class(_resolve_import_path(name, import_option))
        factories[name] = _create_factory(name, cls, options)
    return factories


def discover_algorithms() -> dict[str, str]:
    """Return the import paths of the built-in and installed algorithms, which need no `import` option."""
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    return BUILT_IN | {name: installed[name] for name in sorted(installed.keys() - BUILT_IN.keys())}


def load_algorithm_class(path: str) -> type[Algorithm]:
    """Import the `Algorithm` subclass at `path`. Wrap a river estimator class in an adapter."""
    try:
        cls = resolve_name(path)
    except Exception as error:
        raise CisaError(f"cannot import {path}: {type(error).__name__}: {error}") from None
    if isinstance(cls, type) and any(base.__module__.startswith("river.") for base in cls.__mro__):
        return wrap_river_model(cls)
    if not (isinstance(cls, type) and issubclass(cls, BaseAlgorithm)):
        raise CisaError(f"{path} is not a subclass of cisa.algorithms.contract.Algorithm")
    return _complete_class(cls)


def _complete_class(cls: type[Any]) -> type[Algorithm]:
    """Derive an `Algorithm` from a class with one role, with the defaults of the other role."""
    if issubclass(cls, Algorithm):
        return cls
    attributes = {
        "__doc__": cls.__doc__,
        "__module__": cls.__module__,
        "events": getattr(cls, "events", None),
    }
    return type(cls.__name__, (cls, Algorithm), attributes)


@contextmanager
def wrap_plugin_errors(name: str) -> Iterator[None]:
    """Convert any exception in the block to a one-line `CisaError` prefixed with `algorithms.<name>`."""
    prefix = f"algorithms.{name}"
    try:
        yield
    except CisaError as error:
        message, replacement_count = re.subn(r"^algorithms\.[\w-]+", lambda _: prefix, str(error))
        raise CisaError(message if replacement_count else f"{prefix}: {message}") from error
    except Exception as error:
        raise CisaError(f"{prefix}: {type(error).__name__}: {error}") from error


def _resolve_import_path(name: str, import_option: object) -> str:
    """Return the validated `import_option` or, if it is None, the registered import path of `name`."""
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise CisaError(f"the name must have 1 to 64 letters, digits, `_` or `-`, got {name!r}")
    if import_option is not None:
        if name in BUILT_IN:
            raise CisaError(f"{name!r} is the name of a built-in algorithm; choose another for the plugin")
        if not isinstance(import_option, str) or not re.fullmatch(r"\w[\w.]*[:.]\w+", import_option):
            raise CisaError(f'`import` must look like "module:Class", got {import_option!r}')
        return import_option
    if path := BUILT_IN.get(name) or discover_algorithms().get(name):
        return path
    raise CisaError(
        f"no such algorithm; there are {', '.join(discover_algorithms())}. "
        'Install its package, or set `import = "module:Class"`'
    )


def _create_factory(name: str, cls: type[Algorithm], raw_options: dict[str, Any]) -> AlgorithmFactory:
    with wrap_plugin_errors(name):
        options = convert_section(raw_options, cls.Options, f"algorithms.{name}")
        return partial(_create_algorithm, name, cls, options)


def _create_algorithm(name: str, cls: type[Algorithm], options: Any, context: Context) -> Algorithm:
    with wrap_plugin_errors(name):
        algorithm = cls(options, context)
        check_declarations(algorithm)
        return algorithm
