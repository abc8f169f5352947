"""The cost model: damage, challenge and feature costs, and the decision of least expected cost."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, field

from cisa.config import Section, convert_section, read_toml
from cisa.errors import CisaError
from cisa.features.connections.columns import Column, Level
from cisa.records import Array

NORMAL = "normal"
MAX_CLASSES = 64
_DEFAULTS_DIRECTORY = Path(__file__).parent / "defaults"

type Amount = Annotated[float, Meta(ge=0, le=1e12)]
type Exponent = Annotated[float, Meta(ge=0, le=1)]


class Costs(Section, frozen=True, omit_defaults=True):
    """The contents of a costs file. Tables keyed by class may have a `default` key."""

    challenge: Amount = 0
    damage: dict[str, Amount] = field(default_factory=dict)
    services: dict[str, dict[str, Amount]] = field(default_factory=dict)  # damage by service, then class
    matrix: dict[str, dict[str, Amount]] = field(default_factory=dict)  # replaces the cumulative-cost table
    levels: tuple[Amount, Amount, Amount] | Literal["measured"] = (1, 10, 100)  # feature cost by level
    features: dict[str, Level] = field(default_factory=dict)  # levels of user-defined columns
    operation: Amount = 0  # the cost of one unit of feature cost
    thrift: dict[str, Exponent] = field(default_factory=dict)  # exponent of feature cost in RIPPER's gain
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)  # label patterns by class

    def __post_init__(self) -> None:
        for true_class, row in self.matrix.items():
            if mismatched := row.keys() ^ self.matrix.keys():
                raise ValueError(
                    f"matrix.{true_class} must have one cost for each class of the matrix;"
                    f" missing or extra: {format_names(mismatched)}"
                )

    def get_class(self, label: str) -> str:
        """Return the first category with a pattern that matches `label`, or else `label` in lower case."""
        label = label.lower()
        for class_name, patterns in self.categories.items():
            if any(fnmatchcase(label, pattern.lower()) for pattern in patterns):
                return class_name
        return label

    def get_damage(self, attack: str, service: str = "") -> float:
        """Return the damage cost DCost(service, attack) from the most specific entry that applies."""
        if attack == NORMAL:
            return 0
        service_damage = self.services.get(service, {})
        for damage in (service_damage.get(attack), self.damage.get(attack), service_damage.get("default")):
            if damage is not None:
                return damage
        return self.damage.get("default", 0)

    def find_missing_classes(self, classes: Iterable[str]) -> list[str]:
        """Return the `classes` for which no cost is defined."""
        if self.matrix:
            return [name for name in classes if name not in self.matrix]
        return [name for name in classes if name != NORMAL and not {name, "default"} & self.damage.keys()]

    def build_matrix(self, classes: Sequence[str], service: str = "") -> Array:
        """Return the cost matrix on `service`, with a row per true class and a column per prediction."""
        if self.matrix:
            rows = [[self.matrix[actual][predicted] for predicted in classes] for actual in classes]
            return np.array(rows, float)
        damage = np.array([self.get_damage(name, service) for name in classes], float)
        # A prediction is challenged if its damage exceeds the challenge cost. The challenge then stops the
        # connection whatever its true class. Otherwise the damage of the true class is incurred.
        return np.where(damage > self.challenge, self.challenge, damage[:, None])


class CostMatrices:
    """The cost matrices for the classes of one model: the default, then one per entry of `services`."""

    def __init__(self, costs: Costs, classes: Sequence[str]) -> None:
        if missing_classes := costs.find_missing_classes(classes):
            raise CisaError(f"no cost is defined for the classes {format_names(missing_classes)}")
        self.services = [] if costs.matrix else list(costs.services)
        self.matrices = np.array([costs.build_matrix(classes, service) for service in ("", *self.services)])

    def get_matrix_indices(self, service: Column | None, row_count: int) -> Array:
        """Return, for each row, the index into `matrices` that applies to its `service`."""
        if not self.services or service is None or service.categories is None:
            return np.zeros(row_count, np.intp)
        index_by_code = [
            self.services.index(name) + 1 if name in self.services else 0 for name in service.categories
        ]
        index_by_code.append(0)  # Code -1, an unknown service, selects the default matrix.
        codes = np.nan_to_num(service.values, nan=-1).astype(np.intp)
        return np.array(index_by_code)[codes]

    def choose_classes(self, probabilities: Array, matrix_indices: Array) -> Array:
        """Return each row's class of least expected cost. Ties go to the more probable class."""
        expected_costs = probabilities @ self.matrices[0]
        for matrix_index in range(1, len(self.matrices)):
            mask = matrix_indices == matrix_index
            expected_costs[mask] = probabilities[mask] @ self.matrices[matrix_index]
        tie_break = 1e-9 * (self.matrices.max() or 1)
        return np.asarray((expected_costs - tie_break * probabilities).argmin(axis=1))


def format_names(names: Iterable[str], max_count: int = 20) -> str:
    """Join the first `max_count` of the sorted `names`, quoting those that are unprintable or long."""
    sorted_names = sorted(names)
    text = ", ".join(
        name if name.isprintable() and len(name) < 60 else repr(name[:60])
        for name in sorted_names[:max_count]
    )
    if len(sorted_names) > max_count:
        text += f" and {len(sorted_names) - max_count} more"
    return text


def read_costs(path: Path | None, base: Costs) -> Costs:
    """Return `base` overridden by the file at `path`.

    The file's categories are placed before those of `base`. Each of its other keys replaces the old value.
    """
    if path is None:
        return base
    overrides = read_toml(path, dict[str, Any])
    base_values = msgspec.to_builtins(base)
    if overrides.keys() & {"challenge", "damage", "services"}:
        base_values.pop("matrix", None)  # An inherited matrix would take precedence over these keys.
    try:
        costs = convert_section(base_values | overrides, Costs)
    except CisaError as error:
        raise CisaError(f"{path}: {error}") from None
    categories = {name: costs.categories.get(name, ()) for name in costs.categories | base.categories}
    for name, patterns in base.categories.items():
        categories[name] = tuple(dict.fromkeys(categories[name] + patterns))
    return msgspec.structs.replace(costs, categories=categories)


def load_default_costs(*, kdd: bool = False) -> Costs:
    """Load the built-in costs, with the KDD Cup 1999 matrix and categories if `kdd` is set."""
    site_costs = read_costs(_DEFAULTS_DIRECTORY / "site.toml", Costs())
    return read_costs(_DEFAULTS_DIRECTORY / "kdd.toml", site_costs) if kdd else site_costs
