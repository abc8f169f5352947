"""Training of a model from a labelled table."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np

from cisa.errors import CisaError
from cisa.learning.data.labels import get_classes, get_true_classes
from cisa.learning.data.table import Table
from cisa.learning.model.costs import CostMatrices, Costs, format_names
from cisa.learning.model.schema import Estimator, Feature, Model, Stage
from cisa.learning.training.adacost import fit_adacost
from cisa.learning.training.cascade import fit_cascade
from cisa.learning.training.necessary_conditions import add_necessary_conditions
from cisa.learning.training.ripper import Ripper
from cisa.learning.training.samples import Learner, Samples, discretize_column
from cisa.learning.training.settings import Base, Method, Settings
from cisa.learning.training.trees import TreeLearner
from cisa.records import Array

MIN_NORMAL_FRACTION = 0.2  # A flood can dominate a capture without having that prior probability.
BASELINE_TREE_LEAVES = 1024
SPLIT_FEATURE_FRACTION = 0.5  # Each split samples this fraction of the columns, so that boosted trees differ.


def describe_features(table: Table, costs: Costs) -> dict[str, Feature]:
    """Return the level, cost and type of each column of `table`."""
    if costs.levels == "measured" and not table.delays:
        raise CisaError('levels = "measured" requires traffic, but the data contains precomputed features')
    if unknown_names := costs.features.keys() - table.columns.keys():
        raise CisaError(
            f"[features] in the costs names columns not in the data: {format_names(unknown_names)}"
        )
    features = {}
    for name, column in table.columns.items():
        level = costs.features.get(name, table.levels[name])
        cost = sum(table.delays[name]) if costs.levels == "measured" else costs.levels[level - 1]
        features[name] = Feature(level, cost, categorical=column.categories is not None)
    return features


def _compute_row_weights(label_codes: Array, is_attack: Array) -> tuple[Array, float]:
    """Return a weight for each row, and the factor (at least 1) that gives attacks half the total weight.

    Every attack label gets the same total weight. Otherwise only the most frequent attack would be learnt.
    """
    normal_fraction = max(1 - float(is_attack.mean()), MIN_NORMAL_FRACTION)
    weights = 1 / np.bincount(label_codes)[label_codes]
    weights[is_attack] *= (1 - normal_fraction) / weights[is_attack].sum()
    weights[~is_attack] = normal_fraction / np.count_nonzero(~is_attack)
    return weights * len(label_codes), max(1, normal_fraction / (1 - normal_fraction))


def build_samples(table: Table, costs: Costs, features: Mapping[str, Feature]) -> Samples:
    """Bin and weight `table`, giving one sample per row."""
    classes = get_classes(table, costs)
    y_true = get_true_classes(table, costs, classes)
    assert table.labels is not None
    weights, attack_weight_factor = _compute_row_weights(table.labels.values.astype(np.intp), y_true > 0)
    cost_matrices = CostMatrices(costs, classes)
    cost_ranges = np.ptp(cost_matrices.matrices, axis=2)  # per matrix and true class
    matrix_indices = cost_matrices.get_matrix_indices(table.columns.get("service"), len(table))
    discretized = [discretize_column(name, features[name], table.columns[name]) for name in features]
    feature_bins, bin_indices = zip(*discretized, strict=True)
    return Samples(
        features=list(feature_bins),
        classes=classes,
        bins=np.array(bin_indices).T,
        y_true=y_true,
        misclassification_costs=cost_ranges[matrix_indices, y_true],
        weights=weights,
        attack_weight_factor=attack_weight_factor,
        record_counts=np.ones(len(table), np.int64),
    )


def _fit_unboosted_stage(samples: Samples, learner: Learner) -> Stage:
    rules = learner(samples, samples.weights, 0).build_rules(samples)
    return Stage((Estimator(1, rules),))


def _create_base_learner(costs: Costs, settings: Settings) -> Learner:
    if settings.method is Method.RIPPER or settings.base is Base.RIPPER:
        return Ripper({"default": settings.cost_exponent} | costs.thrift)
    return TreeLearner(settings.leaves, SPLIT_FEATURE_FRACTION)


def fit_model(
    table: Table,
    samples: Samples,
    features: Mapping[str, Feature],
    costs: Costs,
    settings: Settings,
    learner: Learner,
) -> Model:
    """Train the stages by `settings.method` and add necessary conditions. The model has no baseline tree."""

    def build_model(*stages: Stage) -> Model:
        try:
            return Model(
                learner=settings.method.value,
                classes=samples.classes,
                features=dict(features),
                costs=costs,
                stages=stages,
            )
        except ValueError as error:
            raise CisaError(f"{error}; use fewer rounds or leaves") from None

    if settings.method is Method.RIPPER:
        stages = [_fit_unboosted_stage(samples.select_and_merge(list(features)), learner)]
    elif settings.method is Method.ADACOST:
        stages = [Stage(fit_adacost(samples.select_and_merge(list(features)), learner, settings.rounds))]
    else:
        levels = {name: feature.level for name, feature in features.items()}
        stages = fit_cascade(replace(table, levels=levels), samples, learner, settings, build_model)
    return add_necessary_conditions(build_model(*stages), table, samples.y_true)


def add_baseline_tree(model: Model, samples: Samples) -> Model:
    """Return `model` with a baseline decision tree that ignores costs and weights all records equally."""
    distinct = samples.select_and_merge([feature.name for feature in samples.features])
    unweighted = replace(distinct, weights=distinct.record_counts.astype(float))
    baseline_tree = _fit_unboosted_stage(unweighted, TreeLearner(BASELINE_TREE_LEAVES))
    return msgspec.structs.replace(model, plain_tree=baseline_tree)


def train_model(table: Table, costs: Costs, settings: Settings, learner: Learner | None = None) -> Model:
    """Train a model and its baseline tree. `learner` overrides the base learner in `settings`."""
    features = describe_features(table, costs)
    samples = build_samples(table, costs, features)
    model = fit_model(
        table, samples, features, costs, settings, learner or _create_base_learner(costs, settings)
    )
    return add_baseline_tree(model, samples)
