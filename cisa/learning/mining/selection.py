"""Greedy feature selection by the misclassification cost on held-out rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from cisa.errors import CisaError
from cisa.learning.data.labels import get_classes, get_true_classes
from cisa.learning.data.table import Table
from cisa.learning.model.costs import Costs
from cisa.learning.model.detector import Detector
from cisa.learning.training.settings import Method, Settings
from cisa.learning.training.trainer import train_model
from cisa.learning.training.trees import TreeLearner
from cisa.records import Array

MAX_ROWS_PER_CLASS = 6000
BLOCKS_PER_CLASS = 7  # contiguous in time, because adjacent rows are too correlated to validate each other
MIN_RELATIVE_GAIN = 0.05  # the fraction by which a feature must lower the cost
MIN_REGRET_FRACTION = 0.1  # of the highest cost, so that an error that the cost matrix ignores still counts
_MAX_LEAVES = 16


class Trial(NamedTuple):
    """One evaluated change to the feature set."""

    action: str  # "start", "add" or "drop"
    subject: str  # the name of a feature or of a group
    cost: float
    is_accepted: bool


@dataclass(frozen=True)
class Selection:
    feature_names: list[str]
    trials: list[Trial]

    @property
    def initial_cost(self) -> float:
        return self.trials[0].cost

    @property
    def final_cost(self) -> float:
        return next(trial.cost for trial in reversed(self.trials) if trial.is_accepted)


class CrossValidator:
    """Two-fold cross-validation of a small tree, with folds made of alternating blocks.

    The first block of each class is in both training sets and in neither test set. The windows are still
    filling there, so a tree that was not trained on the start of an attack would miss it, and every window
    feature would appear to raise the cost.
    """

    def __init__(self, table: Table, costs: Costs) -> None:
        self._costs = msgspec.structs.replace(costs, features={})
        classes = get_classes(table, costs)
        y_true = get_true_classes(table, costs, classes)
        first_block_rows: list[int] = []
        fold_rows: tuple[list[int], list[int]] = ([], [])
        for class_index, class_name in enumerate(classes):
            rows = np.flatnonzero(y_true == class_index)
            if len(rows) < BLOCKS_PER_CLASS:
                raise CisaError(
                    f"{class_name} has {len(rows)} connections; --auto needs {BLOCKS_PER_CLASS} of each class"
                )
            if len(rows) > MAX_ROWS_PER_CLASS:
                rows = np.sort(np.random.default_rng(0).choice(rows, MAX_ROWS_PER_CLASS, replace=False))
            first_block, *other_blocks = np.array_split(rows, BLOCKS_PER_CLASS)
            first_block_rows.extend(first_block.tolist())
            for block_index, block in enumerate(other_blocks, 1):
                fold_rows[block_index % 2].extend(block.tolist())
        self._folds: list[tuple[Table, Table, Array]] = []
        for train_rows, test_rows in (fold_rows, fold_rows[::-1]):
            train_table = table.take_rows(np.array(first_block_rows + train_rows))
            test_table = table.take_rows(np.array(test_rows))
            self._folds.append((train_table, test_table, y_true[test_rows]))

    def compute_cost(self, feature_names: Sequence[str]) -> float:
        """Return the misclassification cost per connection, with all classes weighted equally."""
        total = 0.0
        for train_table, test_table, y_true in self._folds:
            model = train_model(
                train_table.select_columns(feature_names),
                self._costs,
                Settings(Method.RIPPER),
                TreeLearner(_MAX_LEAVES),
            )
            detector = Detector(model, scheduled=False)
            y_pred = detector.predict(test_table).decision
            rows = np.arange(len(y_true))
            decision_costs = detector.cost_matrices.matrices[
                detector.get_matrix_indices(test_table, rows), y_true
            ]
            min_regret = MIN_REGRET_FRACTION * (decision_costs.max() or 1)
            regret = np.maximum(decision_costs[rows, y_pred] - decision_costs[rows, y_true], min_regret)
            class_regrets = np.bincount(y_true, np.where(y_pred != y_true, regret, 0)) / np.bincount(y_true)
            total += float(np.mean(class_regrets))
        return total / len(self._folds)


def _merge_names(names: Sequence[str], new_names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*names, *new_names]))


def select_features(
    table: Table,
    costs: Costs,
    required: Sequence[str],
    groups: Mapping[str, Sequence[str]],
    denominators: Mapping[str, str],
) -> Selection:
    """Add the best of `groups` to `required` while that lowers the cost, then drop redundant additions.

    `denominators` maps a feature to another that is retained for as long as the first is selected.
    """
    required = [name for name in required if name in table.columns]
    available = table.columns.keys() - required
    candidates = {}
    for title, group in groups.items():
        if new_names := [name for name in group if name in available]:
            candidates[title] = new_names
    validator = CrossValidator(table, costs)
    selected = list(required)
    cost = validator.compute_cost(selected)
    trials = [Trial("start", "basic features", cost, True)]

    while candidates and cost:
        group_costs = {
            title: validator.compute_cost(_merge_names(selected, names))
            for title, names in candidates.items()
        }
        best_title = min(group_costs, key=group_costs.__getitem__)
        is_improvement = group_costs[best_title] < (1 - MIN_RELATIVE_GAIN) * cost
        for title, group_cost in group_costs.items():
            trials.append(Trial("add", title, group_cost, is_improvement and title == best_title))
        if not is_improvement:
            break
        selected = _merge_names(selected, candidates.pop(best_title))
        cost = group_costs[best_title]

    for name in reversed(selected[len(required) :]):
        if any(denominators.get(other) == name for other in selected):
            continue
        remaining = [other for other in selected if other != name]
        remaining_cost = validator.compute_cost(remaining)
        is_redundant = (1 - MIN_RELATIVE_GAIN) * remaining_cost <= cost
        trials.append(Trial("drop", name, remaining_cost, is_redundant))
        if is_redundant:
            selected = remaining
            cost = min(cost, remaining_cost)
    return Selection(selected, trials)
