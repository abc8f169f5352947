"""Model inference by stage and feature level, fetching only the features that a remaining rule tests."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from cisa.errors import CisaError
from cisa.features.connections.columns import Column, FeatureSource, Level
from cisa.learning.model.bit_vectors import (
    ROW_CACHE_SIZE,
    WORD_BITS,
    StageVectors,
    accumulate_votes,
    mark_required_features,
)
from cisa.learning.model.costs import CostMatrices, Costs
from cisa.learning.model.schema import Condition, Model, Rule, Stage
from cisa.records import Array

CHUNK_ROWS = 8192  # small enough for a chunk's values to stay in the CPU cache


@dataclass(frozen=True)
class Predictions:
    """The results of inference. Each array has one entry per row."""

    decision: Array  # index into the model's classes
    probabilities: Array  # probability of each class
    stage: Array  # index of the stage at which the cascade stopped
    rule: Array  # index into `Detector.rules` of the rule that contributed most to the decision
    level: Array  # highest feature level required; above the allowed level, the prediction is partial
    cost: Array  # total cost of the fetched features

    @property
    def confidence(self) -> Array:
        return np.take_along_axis(self.probabilities, self.decision[:, None], axis=1)[:, 0]


class FeatureEncoder:
    """The column order and numeric encoding of a model's features.

    Categories that a condition names get codes from 1. Code 0 is any other category.
    """

    def __init__(self, model: Model) -> None:
        self.features = model.features
        self.names = sorted(
            model.get_required_features(), key=lambda name: (model.features[name].level, name)
        )
        self.costs = np.array([model.features[name].cost for name in self.names])
        self.category_codes: dict[str, dict[str, int]] = defaultdict(dict)
        for condition in set().union(*(stage.get_conditions() for stage in model.stages)):
            if isinstance(condition.value, tuple):
                codes = self.category_codes[condition.feature]
                for category in condition.value:
                    codes.setdefault(category, len(codes) + 1)

    def encode_column(self, name: str, column: Column) -> Array:
        """Return the values of `column` in the model's encoding, with NaN for unknown values."""
        is_categorical = self.features[name].categorical
        if is_categorical != (column.categories is not None):
            expected, actual = ("text", "numbers") if is_categorical else ("numbers", "text")
            raise CisaError(f"the model was trained with {expected} in {name}, but the data has {actual}")
        if column.categories is None:
            return column.values
        model_codes = [self.category_codes[name].get(category, 0) for category in column.categories]
        column_codes = np.where(np.isnan(column.values), -1, column.values).astype(np.intp)
        return np.asarray(np.array([*model_codes, np.nan])[column_codes])

    def compute_bin_bounds(self, name: str, conditions: Sequence[Condition]) -> Array:
        """Return the inclusive upper bound of each bin that `conditions` distinguish."""
        if self.features[name].categorical:
            return np.arange(len(self.category_codes[name]) + 1, dtype=float)
        return np.array(sorted({np.inf, *(condition.value for condition in conditions)}), float)

    def match_bins(self, condition: Condition, bin_bounds: Array) -> Array:
        """Return a mask of the bins whose values satisfy `condition`."""
        if isinstance(condition.value, tuple):
            codes = self.category_codes[condition.feature]
            is_member = np.zeros(len(bin_bounds), np.bool_)
            is_member[[codes[category] for category in condition.value]] = True
            return is_member if condition.operator == "in" else ~is_member
        return np.asarray((bin_bounds <= condition.value) == (condition.operator == "<="))


def _pack_bits(bits: Array) -> Array:
    return np.packbits(bits, axis=-1, bitorder="little").view("<i8")


class CompiledStage:
    """A stage compiled to bit vectors. `rules` has one entry per bit, None for padding."""

    def __init__(
        self, stage: Stage, encoder: FeatureEncoder, classes: Sequence[str], *, scheduled: bool
    ) -> None:
        word_counts = [math.ceil(len(estimator.rules) / WORD_BITS) for estimator in stage.estimators]
        word_offsets = np.cumsum([0, *word_counts])
        word_count = word_offsets[-1]
        self.rules: list[Rule | None] = [None] * (word_count * WORD_BITS)
        for estimator, word_offset in zip(stage.estimators, word_offsets, strict=False):
            first_bit = word_offset * WORD_BITS
            self.rules[first_bit : first_bit + len(estimator.rules)] = estimator.rules

        # By feature name and condition: the bits of the rules that contain the condition.
        rule_bits: dict[str, dict[Condition, list[int]]] = defaultdict(lambda: defaultdict(list))
        for bit, rule in enumerate(self.rules):
            if rule:
                conditions = rule.conditions
                if scheduled:
                    conditions += stage.necessary_conditions.get(classes[rule.predicted_class], ())
                for condition in conditions:
                    rule_bits[condition.feature][condition].append(bit)

        names = [name for name in encoder.names if name in rule_bits]
        bin_bounds = [encoder.compute_bin_bounds(name, list(rule_bits[name])) for name in names]
        bin_offsets = np.cumsum([0, *map(len, bin_bounds)])
        invalidating = np.full((bin_offsets[-1], word_count), -1, np.int64)
        computing = np.zeros((len(names), word_count), np.int64)
        for feature, name in enumerate(names):
            feature_vectors = invalidating[bin_offsets[feature] : bin_offsets[feature + 1]]
            for condition, bits in rule_bits[name].items():
                rule_mask = _pack_bits(np.bincount(bits, minlength=len(self.rules)) > 0)
                computing[feature] |= rule_mask
                feature_vectors[~encoder.match_bins(condition, bin_bounds[feature])] &= ~rule_mask

        zeros = [0] * len(classes)
        self.vectors = StageVectors(
            feature_columns=np.array([encoder.names.index(name) for name in names], np.int64),
            bin_offsets=bin_offsets,
            bin_upper_bounds=np.concatenate([[], *bin_bounds]),
            invalidating=invalidating,
            computing=computing,
            all_rules=_pack_bits(np.array([rule is not None for rule in self.rules])),
            word_offsets=word_offsets,
            estimator_weights=np.array([estimator.weight for estimator in stage.estimators], float),
            rule_weights=np.array([rule.weight if rule else 0 for rule in self.rules], float),
            probabilities=np.array([rule.probabilities if rule else zeros for rule in self.rules], float),
        )
        self.exit_thresholds = np.array(stage.exit_thresholds or zeros)
        groups = groupby(range(len(names)), key=lambda feature: encoder.features[names[feature]].level)
        self.features_by_level = {level: np.array(list(features)) for level, features in groups}
        self.max_level = max(self.features_by_level, default=Level.FIRST_PACKET)
        self._scratch = np.zeros((2, word_count), np.int64)

    def find_required_features(self, values: Array, rows: Array, features: Array) -> Array:
        """Return a mask, per feature and row, of the values that a remaining rule tests."""
        required = np.empty((len(features), len(rows)), np.bool_)
        row_cache = np.full(ROW_CACHE_SIZE, -1)
        mark_required_features(self.vectors, values, rows, features, self._scratch, row_cache, required)
        return required

    def compute_probabilities(self, values: Array, rows: Array) -> tuple[Array, Array]:
        """Return, per row and class, the probability and the top contributing rule (-1 for none)."""
        class_count = len(self.exit_thresholds)
        votes = np.zeros((2, len(rows), class_count))
        top_rules = np.full((len(rows), class_count), -1)
        row_cache = np.full(ROW_CACHE_SIZE, -1)
        accumulate_votes(self.vectors, values, rows, self._scratch, row_cache, votes, top_rules)
        class_votes = votes[0]
        totals = class_votes @ np.ones(class_count)
        # A row has no votes if necessary conditions excluded every matching rule. It is then normal.
        has_no_votes = totals == 0
        class_votes[has_no_votes, 0] = 1
        totals[has_no_votes] = 1
        return class_votes / totals[:, None], top_rules


class Detector:
    """A model compiled for inference. Not thread-safe.

    With `scheduled=False`, it fetches every feature of each stage that a row enters.
    """

    def __init__(self, model: Model, costs: Costs | None = None, *, scheduled: bool = True) -> None:
        self.model = model
        self.cost_matrices = CostMatrices(costs or model.costs, model.classes)
        self._scheduled = scheduled
        self._encoder = FeatureEncoder(model)
        self._stages = [
            CompiledStage(stage, self._encoder, model.classes, scheduled=scheduled) for stage in model.stages
        ]
        self.rules = [rule for stage in self._stages for rule in stage.rules]
        self._stage_offsets = np.cumsum([0, *(len(stage.rules) for stage in self._stages)])

    def format_rule(self, rule_index: int) -> str:
        """Format the rule at `rule_index`, a value from `Predictions.rule`."""
        rule = self.rules[rule_index] if rule_index >= 0 else None
        return rule.format_text(self.model.classes) if rule else "no rule matched"

    def validate_source(self, source: FeatureSource) -> None:
        """Raise `CisaError` if a feature of `source` has the wrong type, even if it is rarely tested."""
        for name in self._encoder.names:
            self._encoder.encode_column(name, source.fetch_column(name, np.arange(1)))
        self.predict(source)

    def get_matrix_indices(self, source: FeatureSource, rows: Array) -> Array:
        """Return the index of the cost matrix that applies to each of `rows`."""
        depends_on_service = self.cost_matrices.services and "service" in self.model.features
        service = source.fetch_column("service", rows) if depends_on_service else None
        return self.cost_matrices.get_matrix_indices(service, len(rows))

    def predict(self, source: FeatureSource, max_level: int = Level.WINDOW) -> Predictions:
        """Classify every row of `source`. Features above the level `max_level` are treated as unknown."""
        row_count = len(source)
        result = Predictions(
            decision=np.zeros(row_count, np.intp),
            probabilities=np.zeros((row_count, len(self.model.classes))),
            stage=np.zeros(row_count, np.intp),
            rule=np.zeros(row_count, np.intp),
            level=np.ones(row_count, np.int8),
            cost=np.zeros(row_count),
        )
        for start in range(0, row_count, CHUNK_ROWS):
            self._predict_chunk(source, slice(start, min(start + CHUNK_ROWS, row_count)), max_level, result)
        return result

    def _predict_chunk(
        self, source: FeatureSource, chunk: slice, max_level: int, result: Predictions
    ) -> None:
        start = chunk.start
        row_count = chunk.stop - start
        feature_count = len(self._encoder.names)
        class_count = len(self.model.classes)
        values = np.full((row_count, feature_count), np.nan)
        fetched = np.zeros((feature_count, row_count), np.bool_)
        top_rules = np.zeros((row_count, class_count), np.intp)
        rows = np.arange(row_count)  # the undecided rows, relative to `start`
        for stage_index, stage in enumerate(self._stages):
            # The first stage always runs, with partial features if necessary.
            if stage_index > 0:
                result.level[start + rows] = stage.max_level
                if stage.max_level > max_level or not len(rows):
                    break
            for level, features in stage.features_by_level.items():
                columns = stage.vectors.feature_columns[features]
                required = ~fetched[columns].take(rows, axis=1)
                if self._scheduled and required.any():
                    required &= stage.find_required_features(values, rows, features)
                if stage_index == 0:
                    result.level[start + rows[required.any(axis=0)]] = level
                if level <= max_level:
                    self._fetch_features(source, start, rows, columns, required, values, fetched)
            probabilities, stage_rules = stage.compute_probabilities(values, rows)
            result.probabilities[start + rows] = probabilities
            result.stage[start + rows] = stage_index
            top_rules[rows] = np.where(stage_rules < 0, -1, stage_rules + self._stage_offsets[stage_index])
            confident_class_counts = (probabilities >= stage.exit_thresholds) @ np.ones(class_count)
            rows = rows[confident_class_counts == 0]
        matrix_indices = self.get_matrix_indices(source, np.arange(start, chunk.stop))
        decisions = self.cost_matrices.choose_classes(result.probabilities[chunk], matrix_indices)
        result.decision[chunk] = decisions
        result.rule[chunk] = top_rules[np.arange(row_count), decisions]
        result.cost[chunk] = self._encoder.costs @ fetched

    def _fetch_features(
        self,
        source: FeatureSource,
        start: int,
        rows: Array,
        columns: Array,
        required: Array,
        values: Array,
        fetched: Array,
    ) -> None:
        """Copy the `required` values from `source` into `values`, and mark them in `fetched`."""
        for column, row_mask in zip(columns, required, strict=True):
            if row_mask.any():
                name = self._encoder.names[column]
                selected_rows = rows[row_mask]
                raw_column = source.fetch_column(name, start + selected_rows)
                values[selected_rows, column] = self._encoder.encode_column(name, raw_column)
                fetched[column, selected_rows] = True
