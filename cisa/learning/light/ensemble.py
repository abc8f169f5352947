"""Inference with light models. Each model's verdict is a feature of the meta-model, with a level and a cost.

The meta-model's feature schedule therefore controls them: a light model runs only on the rows for which an
undecided rule tests its verdict, and not at all while its level is disabled under load.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from cisa.features.connections.columns import Column, FeatureSource, Level
from cisa.learning.model.costs import Costs
from cisa.learning.model.detector import Detector, Predictions
from cisa.learning.model.schema import Estimator, Feature, LightModel, Model, Stage
from cisa.records import Array

# One light model's output for one row. The rule index is -1 if no rule matched.
VERDICT = np.dtype([("class_index", "u1"), ("rule_index", "<i2")])


def create_light_detector(
    light_model: LightModel, features: Mapping[str, Feature], *, scheduled: bool = True
) -> Detector:
    """Create a detector that predicts the most probable class. Only the meta-model applies damage costs."""
    standalone_model = Model(
        learner="light",
        classes=light_model.classes,
        features={name: features[name] for name in light_model.get_feature_names()},
        costs=Costs(damage={"default": 0}),
        stages=(Stage((Estimator(1, light_model.rules),)),),
    )
    return Detector(standalone_model, scheduled=scheduled)


@dataclass(frozen=True)
class _RowSubset:
    """A `FeatureSource` over `rows` of another source, renumbered from 0."""

    fetch_from_parent: Callable[[str, Array], Column]
    rows: Array

    def __len__(self) -> int:
        return len(self.rows)

    def fetch_column(self, name: str, rows: Array) -> Column:
        return self.fetch_from_parent(name, self.rows[rows])


class _Alarms(NamedTuple):
    """The rows that one light model classified as attacks."""

    model_name: str
    rows: Array
    class_indices: Array  # into the meta-model's classes, or -1
    rule_indices: Array  # into the light model's rules


class _VerdictSource:
    """A `FeatureSource` that adds the light models' verdicts to `source`.

    It records the rows for which each feature was fetched, so that its cost counts once for all models.
    With `verdicts`, a `VERDICT` per row and detector, it runs no light model.
    """

    def __init__(
        self,
        source: FeatureSource,
        detectors: Mapping[str, Detector],
        classes: tuple[str, ...],
        verdicts: Array | None = None,
    ) -> None:
        self._verdicts = verdicts
        self._source = source
        self._detectors = detectors
        self._classes = classes
        self.computed_masks: dict[str, Array] = {}
        self.alarms: list[_Alarms] = []

    def __len__(self) -> int:
        return len(self._source)

    def fetch_column(self, name: str, rows: Array) -> Column:
        if name in self._detectors:
            return self._run_light_model(name, rows)
        if name not in self.computed_masks:
            self.computed_masks[name] = np.zeros(len(self), np.bool_)
        self.computed_masks[name][rows] = True
        return self._source.fetch_column(name, rows)

    def _run_light_model(self, name: str, rows: Array) -> Column:
        detector = self._detectors[name]
        if self._verdicts is None:
            predictions = detector.predict(_RowSubset(self.fetch_column, rows))
            decisions = predictions.decision
            rule_indices = predictions.rule
        else:
            verdicts = self._verdicts[rows, list(self._detectors).index(name)]
            decisions = verdicts["class_index"]
            rule_indices = verdicts["rule_index"].astype(np.intp)
        classes = detector.model.classes
        meta_indices = np.array(
            [self._classes.index(label) if label in self._classes else -1 for label in classes]
        )
        is_alarm = decisions > 0
        self.alarms.append(
            _Alarms(name, rows[is_alarm], meta_indices[decisions[is_alarm]], rule_indices[is_alarm])
        )
        return Column(decisions.astype(float), classes)


class Ensemble(Detector):
    """A meta-model with its light models.

    An attack is attributed to the rule of a light model that predicted the same class, if there is one.
    The light models' rules are numbered after the meta-model's.
    """

    def __init__(self, model: Model, costs: Costs | None = None, *, scheduled: bool = True) -> None:
        super().__init__(msgspec.structs.replace(model, light_models={}), costs, scheduled=scheduled)
        tested_features = model.get_tested_features()
        self._light_detectors = {
            name: create_light_detector(light_model, model.features, scheduled=scheduled)
            for name, light_model in model.light_models.items()
            if name in tested_features
        }
        self._light_rules: list[tuple[str, int]] = []  # (model name, rule index within that model)
        self._rule_offsets = {}
        for name, detector in self._light_detectors.items():
            self._rule_offsets[name] = len(self.rules) + len(self._light_rules)
            self._light_rules += [(name, index) for index in range(len(detector.rules))]

    def format_rule(self, rule_index: int) -> str:
        if rule_index < len(self.rules):
            return super().format_rule(rule_index)
        name, local_index = self._light_rules[rule_index - len(self.rules)]
        return f"{name}: {self._light_detectors[name].format_rule(local_index)}"

    def validate_source(self, source: FeatureSource) -> None:
        for detector in self._light_detectors.values():
            detector.validate_source(source)
        super().validate_source(_VerdictSource(source, self._light_detectors, self.model.classes))

    def predict(self, source: FeatureSource, max_level: int = Level.WINDOW) -> Predictions:
        return self._run_meta_model(
            _VerdictSource(source, self._light_detectors, self.model.classes), max_level
        )

    @property
    def light_model_count(self) -> int:
        """The number of light models that the meta-model tests."""
        return len(self._light_detectors)

    def run_light_models(self, source: FeatureSource) -> Array:
        """Return a `VERDICT` for each row of `source` and each light model, without the meta-model."""
        verdicts = np.zeros((len(source), self.light_model_count), VERDICT)
        for index, detector in enumerate(self._light_detectors.values()):
            predictions = detector.predict(source)
            verdicts["class_index"][:, index] = predictions.decision
            verdicts["rule_index"][:, index] = predictions.rule
        return verdicts

    def validate_verdicts(self, verdicts: Array) -> None:
        """Raise `ValueError` if one of `verdicts` names a class or a rule that its light model lacks."""
        for column, (name, detector) in zip(verdicts.T, self._light_detectors.items(), strict=True):
            class_index = column["class_index"].max(initial=0)
            rule_index = column["rule_index"].max(initial=0)
            if class_index >= len(detector.model.classes) or rule_index >= len(detector.rules):
                raise ValueError(f"the light model {name!r} lacks class {class_index} or rule {rule_index}")

    def combine_verdicts(self, source: FeatureSource, verdicts: Array) -> Predictions:
        """Run only the meta-model, on the first-packet features of `source` and precomputed `verdicts`."""
        verdict_source = _VerdictSource(source, self._light_detectors, self.model.classes, verdicts)
        return self._run_meta_model(verdict_source, Level.WINDOW)

    def _run_meta_model(self, verdict_source: _VerdictSource, max_level: int) -> Predictions:
        predictions = super().predict(verdict_source, max_level)
        # In reverse, so that the first light model that ran takes precedence.
        for name, rows, class_indices, rule_indices in reversed(verdict_source.alarms):
            agrees = (predictions.decision[rows] == class_indices) & (rule_indices >= 0)
            predictions.rule[rows[agrees]] = self._rule_offsets[name] + rule_indices[agrees]
        cost = np.zeros(len(verdict_source))
        for name, computed_mask in verdict_source.computed_masks.items():
            if name in self.model.features:
                cost += computed_mask * self.model.features[name].cost
        return replace(predictions, cost=cost)


def create_detector(model: Model, costs: Costs | None = None, *, scheduled: bool = True) -> Detector:
    """Create an `Ensemble` if `model` has light models, otherwise a `Detector`."""
    detector_class = Ensemble if model.light_models else Detector
    return detector_class(model, costs, scheduled=scheduled)
