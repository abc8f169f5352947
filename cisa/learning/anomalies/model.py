"""The file format and the training of anomaly models."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from cisa.learning.anomalies.calibration import Calibration, require_enough_records
from cisa.learning.anomalies.network import NetworkProfile
from cisa.learning.anomalies.packet_deviation import PacketPatternProfile
from cisa.learning.anomalies.patterns import PatternProfile
from cisa.learning.anomalies.profile import Examples, LabelledExamples
from cisa.learning.anomalies.sequences import SequenceProfile
from cisa.learning.anomalies.services import ServiceProfile
from cisa.learning.model.costs import NORMAL
from cisa.learning.model.schema import FORMAT, VERSION, ModelStruct, read_model
from cisa.records import Array

log = logging.getLogger(__name__)

FOLD_COUNT = 4

type AnyProfile = ServiceProfile | SequenceProfile | PatternProfile | PacketPatternProfile | NetworkProfile

# The keys are the tags in model files, and the values of `--anomaly`.
PROFILE_CLASSES: dict[str, type[AnyProfile]] = {
    cls.__struct_config__.tag: cls for cls in get_args(AnyProfile.__value__)
}


class AnomalyModel(ModelStruct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    detects: Literal["anomalies"] = "anomalies"
    calibration: Calibration
    profile: AnyProfile


def load_anomaly_model(path: Path) -> AnomalyModel:
    return read_model(path, AnomalyModel, "anomalies")


def compute_held_out_scores(profile_class: type[AnyProfile], normal_examples: Examples) -> Array:
    """Score each fold of `normal_examples` with a profile fitted to the other folds.

    Folds are contiguous: shuffling would leak a burst of similar records into its own training set.
    """
    rows = np.arange(len(normal_examples))
    scores = np.full(len(normal_examples), np.nan)
    for fold_rows in np.array_split(rows, FOLD_COUNT):
        profile = profile_class.fit(normal_examples.take_rows(np.delete(rows, fold_rows)))
        scores[fold_rows] = profile.score_examples(normal_examples.take_rows(fold_rows)).scores
    return scores


def train_anomaly_model(
    profile_class: type[AnyProfile], datasets: Sequence[LabelledExamples], false_alarm_rate: float
) -> AnomalyModel:
    """Fit a profile to the normal examples of `datasets[0]`, and calibrate it to `false_alarm_rate`.

    The attacks in all `datasets` are used only to label alarms. They do not affect any score.
    """
    normal_examples = datasets[0].examples.take_rows(np.flatnonzero(datasets[0].labels == NORMAL))
    require_enough_records(len(normal_examples))
    profile = profile_class.fit(normal_examples)
    held_out_scores = compute_held_out_scores(profile_class, normal_examples)
    calibration = Calibration.from_scores(held_out_scores, false_alarm_rate)
    if false_alarm_rate < calibration.min_false_alarm_rate:
        log.warning(
            "%s records cannot guarantee a false-alarm rate below %.2g%%; %g%% was requested",
            f"{calibration.record_count:,}",
            100 * calibration.min_false_alarm_rate,
            100 * false_alarm_rate,
        )
    attacks = []
    for examples, labels in datasets:
        attack_rows = np.flatnonzero((labels != NORMAL) & (labels != ""))
        if len(attack_rows):
            attacks.append(LabelledExamples(examples.take_rows(attack_rows), labels[attack_rows]))
    return AnomalyModel(calibration=calibration, profile=profile.with_known_attacks(attacks))
