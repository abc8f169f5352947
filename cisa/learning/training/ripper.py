"""RIPPER (Cohen, 1995) on weighted rows, with a gain heuristic that prefers cheap features.

Classes are learnt in ascending order of weight, and the last is the default. A rule is grown on two thirds
of the rows and pruned on the rest. Description length decides when to stop and which rule variant to keep.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cisa.compiled.kernels import kernel
from cisa.learning.training.samples import RuleList, Samples
from cisa.records import Array

GROWING_FRACTION = 2 / 3
MAX_EXCESS_BITS = 64  # The search stops when the description length exceeds its minimum by more.
MAX_RULES_PER_CLASS = 100
MAX_CONDITIONS_PER_RULE = 16


class BinCondition(NamedTuple):
    """A condition on a binned feature. See `FeatureBins.build_condition`."""

    feature: int
    bin_index: int
    is_inside: bool


type Conjunction = tuple[BinCondition, ...]


@kernel
def _add_to_histograms(
    bins: Array, bin_offsets: Array, rows: Array, is_positive: Array, weights: Array, histograms: Array
) -> None:
    """Add the weight of each of `rows` to its bins, in `histograms[1]` if it is positive, else in `[0]`."""
    for row in rows:
        histogram = histograms[is_positive[row]]
        weight = weights[row]
        for feature in range(bins.shape[1]):
            histogram[bin_offsets[feature] + bins[row, feature]] += weight


def _compute_subset_bits(total: float, subset_size: float, probability: float) -> float:
    """Return the bits that encode `subset_size` items out of `total`, each chosen with `probability`."""
    probability = min(max(probability, 1e-12), 1 - 1e-12)
    return float(-subset_size * np.log2(probability) - (total - subset_size) * np.log2(1 - probability))


class _ConditionSpace:
    """The samples and all candidate conditions on them: one per bin, and its negation."""

    def __init__(self, samples: Samples, weights: Array, seed: int) -> None:
        self.samples = samples
        self.rng = np.random.default_rng(seed)
        # Description length counts records, so the weights must sum to the record count.
        self.weights = weights * (samples.record_counts.sum() / weights.sum())
        self.bins_by_feature = np.ascontiguousarray(samples.bins.T)
        bin_counts = [feature.bin_count for feature in samples.features]
        self.bin_offsets = np.cumsum([0, *bin_counts])
        self.feature_by_bin = np.repeat(np.arange(len(bin_counts)), bin_counts)
        self.is_category = np.repeat(
            [feature.categories is not None for feature in samples.features], bin_counts
        )
        # The last bin of a feature has no upper edge or category name, so no condition can refer to it.
        self.is_testable = np.ones(self.bin_offsets[-1], np.bool_)
        self.is_testable[self.bin_offsets[1:] - 1] = False
        self.feature_costs = np.array([feature.cost for feature in samples.features], float)

    def filter_rows(self, rule: Conjunction, rows: Array) -> Array:
        """Return the `rows` that satisfy `rule`."""
        for feature, bin_index, is_inside in rule:
            bins = self.bins_by_feature[feature].take(rows)
            is_numeric = self.samples.features[feature].categories is None
            mask = bins <= bin_index if is_numeric else bins == bin_index
            rows = rows.compress(mask if is_inside else ~mask)
        return rows


class _RuleSearch:
    """The search for the rules of one class, the positive class, among `rows`."""

    def __init__(self, space: _ConditionSpace, rows: Array, class_index: int, cost_exponent: float) -> None:
        self.space = space
        self.rows = rows
        self.cost_exponent = cost_exponent
        self.is_positive = (space.samples.y_true == class_index).astype(np.uint8)
        self.positive_weights = space.weights * self.is_positive
        self.negative_weights = space.weights - self.positive_weights
        self.total_positive, self.total_negative = self.sum_weights(rows)
        self._coverage_cache: dict[Conjunction, Array] = {}

    def sum_weights(self, rows: Array) -> tuple[float, float]:
        """Return the positive and the negative weight of `rows`."""
        return float(self.positive_weights[rows].sum()), float(self.negative_weights[rows].sum())

    def compute_coverage(self, rules: list[Conjunction]) -> Array:
        """Return a mask, over all samples, of the search's rows that any of `rules` matches."""
        is_covered = np.zeros(len(self.is_positive), np.bool_)
        for rule in rules:
            if rule not in self._coverage_cache:
                self._coverage_cache[rule] = self.space.filter_rows(rule, self.rows)
            is_covered[self._coverage_cache[rule]] = True
        return is_covered

    def find_uncovered_rows(self, rules: list[Conjunction]) -> Array:
        return np.asarray(self.rows[~self.compute_coverage(rules)[self.rows]])

    def split_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return a growing set and a pruning set. Both are `rows` if one would have under 2 positives."""
        is_growing = self.space.rng.random(len(rows)) < GROWING_FRACTION
        is_positive = self.is_positive[rows]
        if min(np.count_nonzero(is_positive[is_growing]), np.count_nonzero(is_positive[~is_growing])) < 2:
            return rows, rows
        return rows[is_growing], rows[~is_growing]

    def grow_rule(self, rule: Conjunction, rows: Array) -> Conjunction:
        rows = self.space.filter_rows(rule, rows)
        while len(rule) < MAX_CONDITIONS_PER_RULE and (condition := self.find_best_condition(rule, rows)):
            rule = (*rule, condition)
            rows = self.space.filter_rows((condition,), rows)
        return rule

    def find_best_condition(self, rule: Conjunction, rows: Array) -> BinCondition | None:
        """Return the condition with the best cost-adjusted gain on `rows`, or None if it has no gain."""
        space = self.space
        total_positive, total_negative = self.sum_weights(rows)
        if not total_positive or not total_negative:
            return None
        histograms = np.zeros((2, space.bin_offsets[-1]))
        _add_to_histograms(
            space.samples.bins, space.bin_offsets, rows, self.is_positive, space.weights, histograms
        )
        cumulative = np.cumsum(histograms, axis=1)
        feature_start_sums = (cumulative - histograms)[:, space.bin_offsets[space.feature_by_bin]]
        inside = np.where(space.is_category, histograms, cumulative - feature_start_sums)
        outside = np.array([[total_negative], [total_positive]]) - inside
        negative, positive = np.maximum(np.stack([inside, outside], axis=1), 1e-9)
        # FOIL's gain per positive row. The total gain would be too large for any feature cost to offset.
        prior_precision = total_positive / (total_positive + total_negative)
        gains = positive / total_positive * np.log2(positive / (positive + negative) / prior_precision)
        costs = space.feature_costs.copy()
        costs[[condition.feature for condition in rule]] = 0  # `rule` already computes these features.
        penalties = ((costs + 1) ** self.cost_exponent)[space.feature_by_bin]
        scores = (np.exp2(gains) - 1) * space.is_testable / penalties
        is_negated, best_bin = np.unravel_index(scores.argmax(), scores.shape)
        if gains[is_negated, best_bin] < 1e-7 or not space.is_testable[best_bin]:
            return None
        feature = int(space.feature_by_bin[best_bin])
        if not space.is_category[best_bin]:
            # Move the threshold to the middle of the empty bins that follow.
            following_bins = histograms[:, best_bin + 1 : space.bin_offsets[feature + 1]]
            best_bin += np.argmax(following_bins.any(axis=0)) // 2
        return BinCondition(feature, int(best_bin - space.bin_offsets[feature]), not is_negated)

    def prune_rule(self, rule: Conjunction, rows: Array, *, by_errors: bool) -> Conjunction:
        """Return the prefix of `rule` with the best precision on `rows`.

        With `by_errors`, return the prefix that minimises the errors of the whole rule list.
        """
        if not rule:
            return rule
        scores = []
        for condition in rule:
            rows = self.space.filter_rows((condition,), rows)
            positive, negative = self.sum_weights(rows)
            scores.append(positive - negative if by_errors else (positive + 1) / (positive + negative + 2))
        return rule[: np.argmax(scores) + 1]

    def compute_description_length(self, rules: list[Conjunction]) -> float:
        """Return the bits that encode `rules` and their false positives and false negatives."""
        condition_count = max(2 * int(self.space.is_testable.sum()), MAX_CONDITIONS_PER_RULE + 1)
        theory_bits = sum(
            np.log2(len(rule)) + _compute_subset_bits(condition_count, len(rule), len(rule) / condition_count)
            for rule in rules
        )
        true_positives, false_positives = self.sum_weights(np.flatnonzero(self.compute_coverage(rules)))
        false_negatives = self.total_positive - true_positives
        covered = true_positives + false_positives
        uncovered = self.total_positive + self.total_negative - covered
        error_bits = _compute_subset_bits(covered, false_positives, false_positives / max(covered, 1e-9))
        error_bits += _compute_subset_bits(uncovered, false_negatives, false_negatives / max(uncovered, 1e-9))
        return float(theory_bits / 2 + error_bits)  # Halved, because many conditions are redundant.

    def cover_positives(self, rules: list[Conjunction]) -> list[Conjunction]:
        """Add rules for the uncovered positive rows, then drop those that lengthen the description."""
        rules = list(rules)
        min_bits = self.compute_description_length(rules)
        while len(rules) < MAX_RULES_PER_CLASS:
            rows = self.find_uncovered_rows(rules)
            growing_rows, pruning_rows = self.split_rows(rows)
            rule = self.prune_rule(self.grow_rule((), growing_rows), pruning_rows, by_errors=False)
            positive, negative = self.sum_weights(self.space.filter_rows(rule, rows))
            if not rule or positive <= negative:
                break
            bits = self.compute_description_length([*rules, rule])
            if bits > min_bits + MAX_EXCESS_BITS:
                break
            rules.append(rule)
            min_bits = min(min_bits, bits)
        for index in reversed(range(len(rules))):
            without_rule = rules[:index] + rules[index + 1 :]
            rules = min(rules, without_rule, key=self.compute_description_length)
        return rules

    def optimise_rules(self, rules: list[Conjunction]) -> list[Conjunction]:
        """Keep the best of each rule, its replacement and its revision, then cover the remaining rows."""
        for index, rule in enumerate(list(rules)):
            before = rules[:index]
            after = rules[index + 1 :]
            growing_rows, pruning_rows = self.split_rows(self.find_uncovered_rows(before + after))
            replacement = self.prune_rule(self.grow_rule((), growing_rows), pruning_rows, by_errors=True)
            revision = self.prune_rule(self.grow_rule(rule, growing_rows), pruning_rows, by_errors=True)
            candidates = ([*before, variant, *after] for variant in (rule, replacement, revision) if variant)
            rules = min(candidates, key=self.compute_description_length)
        self._coverage_cache.clear()
        return self.cover_positives(rules)


@dataclass(frozen=True)
class Ripper:
    """RIPPER as a `Learner`."""

    # The exponent of feature cost in the gain, by class or "default". 0 ignores costs.
    cost_exponents: Mapping[str, float] = field(default_factory=dict)
    optimisation_passes: int = 2

    def __call__(self, samples: Samples, weights: Array, seed: int) -> RuleList:
        space = _ConditionSpace(samples, weights, seed)
        rows = np.arange(len(samples))  # those that no rule matches yet
        first_match = np.zeros(len(samples), np.intp)
        rules: list[Conjunction] = []
        default_exponent = self.cost_exponents.get("default", 0)
        classes_by_weight = np.argsort(np.bincount(samples.y_true, weights), kind="stable")
        for class_index in classes_by_weight[:-1]:
            cost_exponent = self.cost_exponents.get(samples.classes[class_index], default_exponent)
            search = _RuleSearch(space, rows, class_index, cost_exponent)
            class_rules = search.cover_positives([])
            for _ in range(self.optimisation_passes):
                class_rules = search.optimise_rules(class_rules)
            for rule in class_rules:
                matched_rows = space.filter_rows(rule, rows)
                if len(matched_rows):
                    first_match[matched_rows] = len(rules)
                    rows = np.setdiff1d(rows, matched_rows, assume_unique=True)
                    rules.append(rule)
        first_match[rows] = len(rules)
        conjunctions = [
            [
                samples.features[feature].build_condition(index, is_inside)
                for feature, index, is_inside in rule
            ]
            for rule in rules
        ]
        conjunctions.append([])  # the default rule
        return RuleList(conjunctions, first_match)
