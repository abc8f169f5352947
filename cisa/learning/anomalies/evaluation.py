"""Measures of how well an anomaly model's scores separate attacks from normal records.

The field names of the structs are those of `cisa evaluate --json`.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from cisa.errors import CisaError
from cisa.learning.anomalies.model import AnomalyModel
from cisa.learning.anomalies.profile import LabelledExamples
from cisa.learning.model.costs import NORMAL
from cisa.records import Array

REPORTED_FALSE_ALARM_RATES = (0.01, 0.05)


class AttackResult(Struct, frozen=True):
    name: str
    records: int
    detected: int
    named: int  # detected records whose nearest known attack is this one


class Evaluation(Struct, frozen=True):
    """The result of an evaluation. All fields except `not_judged` count scored records only."""

    normal: int
    not_judged: dict[str, int]
    area_under_roc: float | None
    detection_at: dict[float, float | None]  # detection rate by false-alarm rate on the evaluated data
    threshold: float
    false_alarms: float | None
    detection: float | None
    attacks: list[AttackResult]


def compute_roc_auc(normal_scores: Array, attack_scores: Array) -> float | None:
    """Return the area under the ROC curve, or None if either array is empty. A tie counts as one half."""
    if not len(normal_scores) or not len(attack_scores):
        return None
    sorted_scores = np.sort(normal_scores)
    lower_counts = np.searchsorted(sorted_scores, attack_scores, "left")
    lower_or_equal_counts = np.searchsorted(sorted_scores, attack_scores, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / 2 / len(normal_scores))


def compute_detection_rate(
    normal_scores: Array, attack_scores: Array, false_alarm_rate: float
) -> float | None:
    """Return the fraction of `attack_scores` above the threshold that gives `false_alarm_rate`."""
    if not len(normal_scores):
        return None
    threshold = np.quantile(normal_scores, 1 - false_alarm_rate, method="higher")
    return _compute_fraction(attack_scores > threshold)


def _compute_fraction(mask: Array) -> float | None:
    return float(mask.mean()) if len(mask) else None


def evaluate_anomaly_model(model: AnomalyModel, datasets: Sequence[LabelledExamples]) -> Evaluation:
    threshold = model.calibration.threshold
    columns_per_dataset = []
    for examples, labels in datasets:
        result = model.profile.score_examples(examples)
        alarm_rows = np.flatnonzero(result.scores > threshold)
        nearest_attacks = np.array(result.find_nearest_attacks(alarm_rows), object)
        is_identified = np.zeros(len(labels), np.bool_)
        is_identified[alarm_rows] = labels[alarm_rows] == nearest_attacks
        columns_per_dataset.append((result.scores, labels, is_identified))
    scores, labels, is_identified = map(np.concatenate, zip(*columns_per_dataset, strict=True))

    is_scored = ~np.isnan(scores)
    is_normal = labels == NORMAL
    is_attack = ~is_normal & (labels != "")
    normal_scores = scores[is_scored & is_normal]
    attack_scores = scores[is_scored & is_attack]
    if not len(normal_scores) and not len(attack_scores):
        labelled_count = int((is_normal | is_attack).sum())
        raise CisaError(f"the model can score none of the {labelled_count:,} labelled records")

    attack_results = []
    for name in sorted(set(labels[is_scored & is_attack])):
        mask = is_scored & (labels == name)
        attack_results.append(
            AttackResult(
                name=name,
                records=int(mask.sum()),
                detected=int((scores[mask] > threshold).sum()),
                named=int(is_identified[mask].sum()),
            )
        )
    return Evaluation(
        normal=len(normal_scores),
        not_judged={
            NORMAL: int((~is_scored & is_normal).sum()),
            "attacks": int((~is_scored & is_attack).sum()),
        },
        area_under_roc=compute_roc_auc(normal_scores, attack_scores),
        detection_at={
            rate: compute_detection_rate(normal_scores, attack_scores, rate)
            for rate in REPORTED_FALSE_ALARM_RATES
        },
        threshold=threshold,
        false_alarms=_compute_fraction(normal_scores > threshold),
        detection=_compute_fraction(attack_scores > threshold),
        attacks=attack_results,
    )
