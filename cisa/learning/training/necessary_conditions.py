"""Low-cost necessary conditions: conditions on cheap features that all training rows of an attack satisfy."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from cisa.features.connections.columns import Column
from cisa.learning.data.table import Table
from cisa.learning.model.detector import Detector
from cisa.learning.model.schema import Condition, Model, Stage
from cisa.records import Array

MAX_SAMPLE_ROWS = 8192
# A condition can hide a new variant of its attack, so it must save this fraction of the feature cost.
MIN_SAVING_FRACTION = 0.02


def _iter_invariant_conditions(name: str, column: Column, rows: Array) -> Iterator[tuple[Condition, Array]]:
    """Yield conditions that hold on all `rows`, each with a mask of the rows of `column` that fail it."""
    values = column.values[rows]
    if not np.isfinite(values).all():
        return
    if column.categories is not None:
        codes = np.unique(values).astype(np.intp)
        categories = tuple(sorted(column.categories[code] for code in codes))
        yield Condition(name, "in", categories), ~np.isin(column.values, codes)
        return
    is_above = column.values > values.max()
    yield Condition(name, "<=", float(values.max())), is_above
    is_below = column.values < values.min()
    if is_below.any():
        yield Condition(name, ">", float(column.values[is_below].max())), is_below


def _build_single_stage_model(model: Model, stage: Stage) -> Model:
    return msgspec.structs.replace(model, stages=(stage,), plain_tree=None)


def _compute_feature_cost(model: Model, stage: Stage, table: Table) -> float:
    return float(Detector(_build_single_stage_model(model, stage)).predict(table).cost.sum())


def _find_candidate_conditions(
    model: Model, stage: Stage, table: Table, attack_mask: Array, sample_rows: Array
) -> list[Condition]:
    """Return, for each level below the stage's highest, the condition that the most `sample_rows` fail.

    Every condition holds on all rows in `attack_mask`. The result is in ascending order of level.
    """
    max_level = max((model.features[name].level for name in stage.get_feature_names()), default=0)
    best_conditions: dict[int, Condition] = {}
    best_failure_counts: dict[int, int] = {}
    for name in sorted(stage.get_feature_names()):
        level = model.features[name].level
        if level >= max_level:
            continue
        for condition, failure_mask in _iter_invariant_conditions(name, table.columns[name], attack_mask):
            failure_count = int(np.count_nonzero(failure_mask[sample_rows]))
            if failure_count > best_failure_counts.get(level, 0):
                best_conditions[level] = condition
                best_failure_counts[level] = failure_count
    return [best_conditions[level] for level in sorted(best_conditions)]


def add_necessary_conditions(model: Model, table: Table, y_true: Array) -> Model:
    """Add, for each stage and attack, the cheapest necessary condition that reduces the feature cost.

    A condition must also hold on the false positives of the attack's rules. This guarantees that scheduled
    and unscheduled inference agree on every training row.
    """
    exit_stages = Detector(model).predict(table).stage
    stages = list(model.stages)
    for stage_index, stage in enumerate(stages):
        stage_rows = np.flatnonzero(exit_stages >= stage_index)
        levels = {model.features[name].level for name in stage.get_feature_names()}
        if len(levels) < 2 or not len(stage_rows):
            continue
        sample_rows = stage_rows[:: math.ceil(len(stage_rows) / MAX_SAMPLE_ROWS)]
        stage_table = table.take_rows(stage_rows)
        sample_table = table.take_rows(sample_rows)
        # Per class and row: whether it is the true class or the prediction of any estimator.
        class_masks = y_true == np.arange(len(model.classes))[:, None]
        for estimator in stage.estimators:
            detector = Detector(_build_single_stage_model(model, Stage((estimator,))), scheduled=False)
            y_pred = detector.predict(stage_table).probabilities.argmax(axis=1)
            class_masks[y_pred, stage_rows] = True
        cost = _compute_feature_cost(model, stage, sample_table)
        for attack, attack_mask in zip(model.classes[1:], class_masks[1:], strict=True):
            for condition in _find_candidate_conditions(model, stage, table, attack_mask, sample_rows):
                conditions = stage.necessary_conditions | {attack: (condition,)}
                new_stage = msgspec.structs.replace(stage, necessary_conditions=conditions)
                new_cost = _compute_feature_cost(model, new_stage, sample_table)
                if new_cost < cost * (1 - MIN_SAVING_FRACTION):
                    stage = new_stage
                    cost = new_cost
                    break
        stages[stage_index] = stage
    return msgspec.structs.replace(model, stages=tuple(stages))
