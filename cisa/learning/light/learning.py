"""Training and clustering of light models, and training of the meta-model that combines them."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace

import msgspec
import numpy as np
from sklearn.cluster import AgglomerativeClustering

from cisa.features.connections.columns import Level
from cisa.learning.light.batch import Batch
from cisa.learning.light.ensemble import create_light_detector
from cisa.learning.model.costs import Costs
from cisa.learning.model.schema import Feature, LightModel, Model
from cisa.learning.training.ripper import Ripper
from cisa.learning.training.settings import Settings
from cisa.learning.training.trainer import build_samples, fit_model
from cisa.learning.training.trees import TreeLearner

# Of the total sample weight: high enough that a rare attack gets a rule, low enough to avoid false positives.
ATTACK_WEIGHT_FRACTION = 0.1
META_SETTINGS = Settings(rounds=4, steps=((1, 512), (2, 512), (3, 2), (3, 512)))
META_MAX_LEAVES = 64


def fit_light_model(
    batch: Batch, attacks: Sequence[str], feature_names: Collection[str], costs: Costs, cost_exponent: float
) -> LightModel | None:
    """Train RIPPER on `attacks` against the normal rows. Return None if no rule predicts an attack."""
    table = batch.build_training_table(attacks, feature_names)
    samples = build_samples(table, costs, {name: batch.features[name] for name in table.columns})
    is_attack = samples.y_true > 0
    scale = np.where(
        is_attack,
        ATTACK_WEIGHT_FRACTION / samples.weights[is_attack].sum(),
        (1 - ATTACK_WEIGHT_FRACTION) / samples.weights[~is_attack].sum(),
    )
    samples = replace(samples, weights=samples.weights * scale * len(samples))
    samples = samples.select_and_merge(list(table.columns))
    learner = Ripper({"default": cost_exponent} | costs.thrift)
    rules = learner(samples, samples.weights, 0).build_rules(samples)
    if not any(rule.predicted_class for rule in rules):
        return None
    return LightModel(tuple(attacks), samples.classes, rules)


def compute_similarity(first: Set[str], second: Set[str], features: Mapping[str, Feature]) -> float:
    """Return the Jaccard index of two sets of feature names, weighted by feature cost."""
    intersection_cost = sum(features[name].cost for name in first & second)
    union_cost = sum(features[name].cost for name in first | second)
    return intersection_cost / (union_cost or 1)


def cluster_feature_sets(
    feature_sets: Sequence[Set[str]], features: Mapping[str, Feature], min_similarity: float
) -> list[list[int]]:
    """Return clusters of indices into `feature_sets`, merged down to an average of `min_similarity`."""
    if len(feature_sets) < 2:
        return [[index] for index in range(len(feature_sets))]
    distances = [
        [1 - compute_similarity(first, second, features) for second in feature_sets] for first in feature_sets
    ]
    clustering = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=1 - min_similarity + 1e-9
    )
    clusters: dict[int, list[int]] = {}
    for index, cluster_id in enumerate(clustering.fit_predict(distances).tolist()):
        clusters.setdefault(cluster_id, []).append(index)
    return list(clusters.values())


def cluster_light_models(
    light_models: list[LightModel], min_similarity: float, batch: Batch, costs: Costs, cost_exponent: float
) -> list[LightModel]:
    """Replace each cluster of models by one model that is trained on the union of their features.

    Clusters are merged while their average similarity is at least `min_similarity`.
    """
    feature_sets = [light_model.get_feature_names() for light_model in light_models]
    result = []
    for indices in cluster_feature_sets(feature_sets, batch.features, min_similarity):
        members = [light_models[index] for index in indices]
        merged_model = None
        if len(members) > 1:
            attacks = [attack for member in members for attack in member.attacks]
            feature_names = set().union(*(member.get_feature_names() for member in members))
            merged_model = fit_light_model(batch, attacks, feature_names, costs, cost_exponent)
        result += [merged_model] if merged_model else members
    return result


def _build_verdict_feature(light_model: LightModel, batch: Batch) -> Feature:
    """Describe the verdict of `light_model` as a feature, with its highest level and mean cost on `batch`."""
    mean_cost = create_light_detector(light_model, batch.features).predict(batch.table).cost.mean()
    level = max(
        (batch.features[name].level for name in light_model.get_feature_names()), default=Level.FIRST_PACKET
    )
    return Feature(level, round(float(mean_cost), 3), categorical=True)


def fit_meta_model(light_models: Mapping[str, LightModel], batch: Batch, costs: Costs) -> Model:
    """Train a cascade over the verdicts of `light_models`, cheapest level first.

    It also has the first-packet features, with which it selects the light models to run.
    """
    first_packet_features = {
        name: feature for name, feature in batch.features.items() if feature.level == Level.FIRST_PACKET
    }
    verdict_features = {
        name: _build_verdict_feature(light_model, batch) for name, light_model in light_models.items()
    }
    meta_features = first_packet_features | verdict_features
    table = batch.build_meta_table(light_models, first_packet_features)
    samples = build_samples(table, costs, meta_features)
    meta_model = fit_model(table, samples, meta_features, costs, META_SETTINGS, TreeLearner(META_MAX_LEAVES))
    features = {**batch.features, **verdict_features}
    return msgspec.structs.replace(
        meta_model, learner="light", features=features, light_models=dict(light_models)
    )
