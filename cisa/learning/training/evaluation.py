"""Evaluation of a model on labelled rows, compared with a cost-insensitive decision tree."""

from dataclasses import dataclass

import msgspec
import numpy as np

from cisa.errors import CisaError
from cisa.learning.data.labels import find_unknown_classes, get_true_classes
from cisa.learning.data.table import Table
from cisa.learning.light.ensemble import create_detector
from cisa.learning.model.costs import CostMatrices, Costs
from cisa.learning.model.detector import Predictions
from cisa.learning.model.schema import Model
from cisa.records import Array

MAX_UNKNOWN_CLASSES = 1000


@dataclass(frozen=True)
class Score:
    """The metrics of one classifier. The lists have an entry per class, None where it is undefined."""

    confusion: list[list[int]]  # a row per true class, a column per prediction
    accuracy: float
    recall: list[float | None]
    precision: list[float | None]
    average_cost: float  # decision cost per record
    feature_cost: float  # per record
    feature_cost_saved: float  # fraction of the cost of all features that were available in training
    cumulative_cost: float  # decision and operation cost of all records


@dataclass(frozen=True)
class Evaluation:
    """The result of `cisa evaluate`. The field names are its JSON keys."""

    records: int
    classes: tuple[str, ...]  # the model's, then those in `unknown_classes`
    unknown_classes: dict[str, int]  # the record count of each class that the model lacks
    model: Score
    plain_tree: Score | None
    cost_without_detection: float
    decided_by_stage: list[int]
    unscheduled_feature_cost: float
    disagreements: int  # records on which scheduled and unscheduled inference differ


def _compute_ratios(counts: Array, totals: Array) -> list[float | None]:
    return [float(count / total) if total else None for count, total in zip(counts, totals, strict=True)]


def _build_cost_matrices(costs: Costs, classes: tuple[str, ...], unknown_classes: list[str]) -> Array:
    """Return the cost matrices with a column per entry of `classes`, and extra rows for `unknown_classes`.

    A class for which `costs` defines nothing costs as much as the costliest attack of the model.
    """
    matrices = CostMatrices(costs, classes).matrices
    extra_rows = [
        matrices[:, 1:].max(axis=1, keepdims=True)
        if costs.find_missing_classes([name])
        else CostMatrices(costs, (*classes, name)).matrices[:, -1:, :-1]
        for name in unknown_classes
    ]
    return np.concatenate([matrices, *extra_rows], axis=1)


def evaluate_model(model: Model, table: Table, costs: Costs) -> Evaluation:
    """Score `model` on `table`, and its baseline tree too if `table` has the features for it."""
    unknown_classes = find_unknown_classes(table, costs, model.classes)
    if len(unknown_classes) > MAX_UNKNOWN_CLASSES:
        raise CisaError(
            f"the data has {len(unknown_classes):,} classes that the model lacks, above the limit of"
            f" {MAX_UNKNOWN_CLASSES:,}; check --label-column, or group them under [categories] in --costs"
        )
    classes = (*model.classes, *unknown_classes)
    y_true = get_true_classes(table, costs, classes)
    row_count = len(table)
    class_count = len(classes)
    detector = create_detector(model, costs)
    matrix_indices = detector.get_matrix_indices(table, np.arange(row_count))
    cost_matrices = _build_cost_matrices(costs, model.classes, unknown_classes)
    decision_costs = cost_matrices[matrix_indices, y_true]  # per row and predicted class
    full_feature_cost = sum(feature.cost for feature in model.get_input_features().values())

    def compute_score(y_pred: Array, predictions: Predictions) -> Score:
        cell_counts = np.bincount(y_true * class_count + y_pred, minlength=class_count * class_count)
        confusion = cell_counts.reshape(class_count, class_count)
        average_cost = decision_costs[np.arange(row_count), y_pred].mean()
        feature_cost = predictions.cost.mean()
        return Score(
            confusion=confusion.tolist(),
            accuracy=float(confusion.trace() / row_count),
            recall=_compute_ratios(confusion.diagonal(), confusion.sum(axis=1)),
            precision=_compute_ratios(confusion.diagonal(), confusion.sum(axis=0)),
            average_cost=float(average_cost),
            feature_cost=float(feature_cost),
            feature_cost_saved=float(1 - feature_cost / full_feature_cost) if full_feature_cost else 0,
            cumulative_cost=float((average_cost + costs.operation * feature_cost) * row_count),
        )

    baseline_score = None
    if model.plain_tree:
        baseline_model = msgspec.structs.replace(model, stages=(model.plain_tree,))
        if baseline_model.get_required_features() <= table.columns.keys():
            baseline = create_detector(baseline_model, costs, scheduled=False).predict(table)
            baseline_score = compute_score(baseline.probabilities.argmax(axis=1), baseline)
    scheduled = detector.predict(table)
    unscheduled = create_detector(model, costs, scheduled=False).predict(table)
    unknown_counts = np.bincount(y_true, minlength=class_count)[len(model.classes) :].tolist()
    return Evaluation(
        records=row_count,
        classes=classes,
        unknown_classes=dict(zip(unknown_classes, unknown_counts, strict=True)),
        model=compute_score(scheduled.decision, scheduled),
        plain_tree=baseline_score,
        cost_without_detection=float(decision_costs[:, 0].mean()),
        decided_by_stage=np.bincount(scheduled.stage, minlength=len(model.stages)).tolist(),
        unscheduled_feature_cost=float(unscheduled.cost.mean()),
        disagreements=int(np.count_nonzero(scheduled.decision != unscheduled.decision)),
    )
