"""The features of a source, in nested levels: each level costs more than the one before.

A target is "unproven" if it accepted no attempt: it failed, was only permitted, or has no outcome. From
level 3 on, so is one whose handshake was never completed, and targets that evidence.py explains are left out.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from cisa.errors import CisaError
from cisa.records import Array

BUILT_IN_FEATURES = {
    1: (
        "attempts",
        "targets",
        "failed_targets",
        "accepted_targets",
        "permitted_targets",
        "failure_share",
        "max_rate",
        "span_seconds",
    ),
    # Estimated from the newest targets. Levels 3 and 4 replace them with exact values.
    2: ("hosts_per_attempt", "services_per_attempt"),
    3: (
        "distinct_services",
        "failed_services",
        "failed_ports_on_host",
        "unproven_ports_on_host",
        "port_scanned_hosts",
        "services_per_attempt",
    ),
    4: (
        "distinct_hosts",
        "failed_hosts",
        "failed_hosts_in_block",
        "unproven_hosts_in_blocks",
        "failed_targets_in_network",
        "failed_hosts_on_services",
        "enumerated_hosts_on_service",
        "unexplained_failures",
        "explained_share",
        "hosts_per_attempt",
    ),
}
# The leading columns of every feature matrix.
BUILT_IN_NAMES = tuple(dict.fromkeys(name for names in BUILT_IN_FEATURES.values() for name in names))
FEATURE_ROW = np.dtype([(name, "f4") for name in BUILT_IN_NAMES])


def view_as_rows(matrix: Array) -> Array:
    """Return the built-in columns of a feature matrix as `FEATURE_ROW` rows. Without others, it is a view."""
    return np.ascontiguousarray(matrix[:, : len(BUILT_IN_NAMES)], np.float32).view(FEATURE_ROW).reshape(-1)


class Contacts(NamedTuple):
    """The targets of several sources, newest first: source `i` has `rows[starts[i]:starts[i + 1]]`."""

    rows: Array
    starts: Array

    def total(self, values: Array) -> Array:
        """Sum one value per contact into one per source."""
        return np.diff(np.concatenate(([0], np.cumsum(values)))[self.starts])


@dataclass(frozen=True)
class Feature:
    """A feature that a plugin adds. `compute` returns one number per source."""

    name: str
    compute: Callable[[Contacts], Array]
    level: int = 4


class Catalogue:
    """The columns of the feature matrix: the built-in features, then those that plugins add."""

    def __init__(self, plugin_features: Iterable[Feature] = ()) -> None:
        self.plugin_features = list(plugin_features)
        self.level_by_name: dict[str, int] = {}  # the lowest level that computes each feature
        for level, level_names in BUILT_IN_FEATURES.items():
            for name in level_names:
                self.level_by_name.setdefault(name, level)
        for feature in self.plugin_features:
            if feature.name in self.level_by_name:
                raise CisaError(f"feature {feature.name}: another feature has the same name")
            if feature.level not in (2, 3, 4):
                raise CisaError(f"feature {feature.name}: level must be 2, 3 or 4, got {feature.level!r}")
            self.level_by_name[feature.name] = feature.level
        self.names = list(self.level_by_name)
        self.column_by_name = {name: index for index, name in enumerate(self.names)}
        self.columns_by_levels: dict[tuple[int, int], Array] = {}  # by the first and the last level
        for first_level, last_level in combinations_with_replacement(BUILT_IN_FEATURES, 2):
            names = {
                name for level in range(first_level, last_level + 1) for name in BUILT_IN_FEATURES[level]
            }
            names |= {feature.name for feature in self.get_plugin_features(first_level, last_level)}
            columns = sorted(self.column_by_name[name] for name in names)
            self.columns_by_levels[first_level, last_level] = np.array(columns)

    def get_plugin_features(self, first_level: int, last_level: int) -> list[Feature]:
        return [feature for feature in self.plugin_features if first_level <= feature.level <= last_level]
