"""Cascaded AdaCost: stages of increasing feature cost, each run on the rows that are still undecided."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cisa.features.connections.columns import Level
from cisa.learning.data.table import Table
from cisa.learning.model.detector import Detector
from cisa.learning.model.schema import Model, Stage
from cisa.learning.training.adacost import fit_adacost
from cisa.learning.training.samples import Learner, Samples
from cisa.learning.training.settings import Settings
from cisa.learning.training.trees import TreeLearner
from cisa.records import Array

DISABLED_THRESHOLD = 2.0  # No probability reaches it.
# Rows that an earlier stage decided keep this fraction of their weight, which helps with unseen attacks.
DECIDED_ROW_WEIGHT = 0.1


def _compute_exit_thresholds(
    probabilities: Array, samples: Samples, rows: Array, settings: Settings
) -> tuple[float, ...]:
    """Return each class's exit threshold, or `DISABLED_THRESHOLD` if it is not that precise on `rows`.

    A threshold starts at `settings.precision`. If attacks are rare, nearly any prediction of normal is
    precise, so its threshold is raised by the attack weight factor. If a flood dominates the data, so is
    nearly any prediction of flood, so an attack's threshold is raised until few normal rows reach it.
    """
    y_true = samples.y_true[rows]
    weights = samples.weights[rows]
    precision = settings.precision
    weighted_precision = precision * samples.attack_weight_factor
    normal_threshold = weighted_precision / (weighted_precision + 1 - precision)

    max_false_alarms = int(settings.max_false_alarm_rate * np.count_nonzero(samples.y_true == 0))
    # The attack probabilities of the normal rows, in descending order per class.
    false_alarm_scores = np.sort(probabilities[y_true == 0, 1:], axis=0)[::-1]
    if max_false_alarms < len(false_alarm_scores):
        lower_bounds = false_alarm_scores[max_false_alarms]
    else:
        lower_bounds = np.zeros(false_alarm_scores.shape[1])
    attack_thresholds = np.maximum(precision, lower_bounds + 1e-6).round(7).tolist()

    exit_thresholds = []
    for class_index, threshold in enumerate([normal_threshold, *attack_thresholds]):
        is_confident = probabilities[:, class_index] >= threshold
        correct_weight = weights[is_confident & (y_true == class_index)].sum()
        is_precise = correct_weight >= threshold * weights[is_confident].sum()
        exit_thresholds.append(threshold if is_confident.any() and is_precise else DISABLED_THRESHOLD)
    return tuple(exit_thresholds)


def _select_top_features(samples: Samples, names: list[str], count: int) -> list[str]:
    importances = TreeLearner().compute_importances(samples)
    return sorted(names, key=lambda name: -importances[name])[:count]


def fit_cascade(
    table: Table,
    samples: Samples,
    learner: Learner,
    settings: Settings,
    build_model: Callable[[Stage], Model],
) -> list[Stage]:
    """Train one stage for each of `settings.steps` that lowers the loss.

    `samples` must have one row for each row of `table`.
    """
    stages: list[Stage] = []
    selected_names: list[str] = []
    rows = np.arange(len(samples))  # the undecided rows
    previous_loss = np.inf
    for level, max_new_features in settings.steps:
        new_names = [
            name for name in table.columns if table.levels[name] == level and name not in selected_names
        ]
        if not new_names or not len(rows):
            continue
        if len(new_names) > max_new_features:
            undecided_samples = samples.select_and_merge(selected_names + new_names, rows)
            new_names = _select_top_features(undecided_samples, new_names, max_new_features)
        selected_names += new_names

        weights = samples.weights * DECIDED_ROW_WEIGHT
        weights[rows] = samples.weights[rows]
        stage_samples = replace(samples, weights=weights).select_and_merge(selected_names)
        estimators = fit_adacost(stage_samples, learner, settings.rounds)

        detector = Detector(build_model(Stage(estimators)), scheduled=False)
        probabilities = detector.predict(table.take_rows(rows)).probabilities
        errors = 1 - probabilities[np.arange(len(rows)), samples.y_true[rows]]
        losses = samples.balanced_weights[rows] * samples.misclassification_costs[rows] * errors
        if losses.sum() < previous_loss:
            thresholds = _compute_exit_thresholds(probabilities, samples, rows, settings)
            # A service that no normal training row used is not evidence of an attack. A first-packet stage
            # therefore exits only on normal, and the next stage is always added.
            is_first_packet = level == Level.FIRST_PACKET
            if is_first_packet:
                thresholds = thresholds[:1] + (DISABLED_THRESHOLD,) * (len(thresholds) - 1)
            stages.append(Stage(estimators, thresholds))
            is_undecided = (probabilities < thresholds).all(axis=1)
            rows = rows[is_undecided]
            previous_loss = np.inf if is_first_packet else losses[is_undecided].sum()
    # The last stage has no thresholds, so it decides all remaining rows.
    return [*stages[:-1], Stage(stages[-1].estimators)]
