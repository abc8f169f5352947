"""The input and output of base learners: binned, deduplicated and weighted rows, and rule lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from cisa.features.connections.columns import Column
from cisa.learning.model.schema import Condition, Feature, Rule, simplify_conditions
from cisa.records import Array

MAX_BINS = 512
MAX_CATEGORIES = 128  # The less frequent categories share one bin that no condition refers to.


@dataclass(frozen=True)
class FeatureBins:
    """The bins of one feature: intervals between `bin_edges`, or one per category and one for the rest."""

    name: str
    cost: float
    bin_edges: Array
    categories: tuple[str, ...] | None

    @property
    def bin_count(self) -> int:
        return len(self.bin_edges if self.categories is None else self.categories) + 1

    def build_condition(self, bin_index: int, is_inside: bool) -> Condition:
        """Return the condition that a value is in bin `bin_index` (or below it, if numeric).

        Return its negation if `is_inside` is false.
        """
        if self.categories is None:
            return Condition(self.name, "<=" if is_inside else ">", float(self.bin_edges[bin_index]))
        return Condition(self.name, "in" if is_inside else "not in", (self.categories[bin_index],))


def _choose_bin_edge(low: float, high: float) -> float:
    """Return a number in [low, high) with few significant digits."""
    digits = int(np.ceil(-np.log10((high - low) / 2)))
    middle = round(low / 2 + high / 2, digits)
    return middle if low <= middle < high else low


def discretize_column(name: str, feature: Feature, column: Column) -> tuple[FeatureBins, Array]:
    """Return the bins of `column` and each row's bin index.

    A missing number is imputed as the median. A missing category goes to the bin of rare categories.
    """
    is_valid = np.isfinite(column.values)
    if column.categories is not None:
        counts = np.bincount(column.values[is_valid].astype(np.intp), minlength=len(column.categories))
        category_count = min(MAX_CATEGORIES, int(np.count_nonzero(counts)))
        frequent_codes = np.argsort(-counts, kind="stable")[:category_count]
        bin_by_code = np.full(len(counts) + 1, category_count, np.uint16)
        bin_by_code[frequent_codes] = np.arange(category_count)
        categories = tuple(column.categories[code] for code in frequent_codes)
        codes = np.where(is_valid, column.values, -1).astype(np.intp)
        return FeatureBins(name, feature.cost, np.empty(0), categories), bin_by_code[codes]
    distinct, counts = np.unique(column.values[is_valid], return_counts=True)
    edge_indices = np.arange(len(distinct) - 1)  # the distinct values that are followed by an edge
    if len(distinct) > MAX_BINS:
        # Half the edges are quantiles of the rows and half of the distinct values, so that rare extreme
        # values get separate bins.
        fractional_bins = np.cumsum(counts / counts.sum() + 1 / len(distinct)) * (MAX_BINS - 1) / 2
        edge_indices = np.flatnonzero(np.diff(fractional_bins.astype(np.intp)))
    edges = np.array([_choose_bin_edge(*distinct[index : index + 2].tolist()) for index in edge_indices])
    median = distinct[np.searchsorted(np.cumsum(counts), counts.sum() / 2)] if len(distinct) else 0
    values = np.where(np.isnan(column.values), median, column.values)
    return FeatureBins(name, feature.cost, edges, None), np.searchsorted(edges, values).astype(np.uint16)


@dataclass(frozen=True)
class Samples:
    """Binned and weighted training rows. Each array has one entry per row."""

    features: list[FeatureBins]
    classes: tuple[str, ...]
    bins: Array  # bin index of each feature
    y_true: Array  # index of the true class
    misclassification_costs: Array  # in the worst case
    weights: Array
    record_counts: Array  # how many records the row represents
    # Upweights rare attacks during rule induction. It does not affect the rules' probabilities.
    attack_weight_factor: float = 1

    def __len__(self) -> int:
        return len(self.y_true)

    @property
    def balanced_weights(self) -> Array:
        return self.weights * np.where(self.y_true > 0, self.attack_weight_factor, 1)

    def select_and_merge(self, names: Sequence[str], rows: Array | slice = slice(None)) -> Samples:
        """Select `rows` and the features in `names`, and merge the rows that are then equal."""
        indices = [index for index, feature in enumerate(self.features) if feature.name in names]
        keys = {str(index): self.bins[rows, index] for index in indices}
        keys["class"] = self.y_true[rows]
        keys["cost"] = self.misclassification_costs[rows]
        frame = pl.DataFrame(keys | {"weight": self.weights[rows], "count": self.record_counts[rows]})
        frame = frame.group_by(list(keys), maintain_order=True).sum()
        return Samples(
            features=[self.features[index] for index in indices],
            classes=self.classes,
            bins=np.column_stack([frame[str(index)].to_numpy() for index in indices]),
            y_true=frame["class"].to_numpy().copy(),
            misclassification_costs=frame["cost"].to_numpy(),
            weights=frame["weight"].to_numpy().round(6),  # The summation order must not change the model.
            record_counts=frame["count"].to_numpy(),
            attack_weight_factor=self.attack_weight_factor,
        )


class RuleList(NamedTuple):
    """A learner's result: ordered conjunctions, and the index of the first that each row satisfies."""

    conjunctions: list[list[Condition]]
    first_match: Array

    def sum_class_weights(self, samples: Samples, weights: Array) -> Array:
        """Return the sum of `weights` per conjunction and true class."""
        rule_count = len(self.conjunctions)
        class_count = len(samples.classes)
        cells = self.first_match * class_count + samples.y_true
        return np.bincount(cells, weights, rule_count * class_count).reshape(rule_count, class_count)

    def build_rules(self, samples: Samples) -> tuple[Rule, ...]:
        """Build the rules, with class probabilities estimated from `samples`.

        The sample weights include no costs, so costs can change without retraining. Each rule is smoothed
        with one pseudo-record, divided among the classes, so that few records do not give high confidence.
        """
        weights = self.sum_class_weights(samples, samples.weights)
        totals = weights.sum(axis=1, keepdims=True)
        record_counts = np.bincount(self.first_match, samples.record_counts, len(weights))[:, None]
        counts = weights / np.maximum(totals, 1e-300) * record_counts + 1 / len(samples.classes)
        probabilities = (counts / counts.sum(axis=1, keepdims=True)).round(5)
        rule_weights = np.maximum(totals[:, 0] / totals.sum(), 1e-9)
        return tuple(
            Rule(
                conditions=simplify_conditions(conditions),
                probabilities=tuple(probabilities[index].tolist()),
                weight=float(f"{rule_weights[index]:.3g}"),
            )
            for index, conditions in enumerate(self.conjunctions)
        )


class Learner(Protocol):
    """A base learner. Boosting calls it once per round, with new weights and a new seed."""

    def __call__(self, samples: Samples, weights: Array, seed: int) -> RuleList: ...
