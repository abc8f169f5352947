"""A network-wide anomaly profile: a meta-model over the scores of the service trees of all host groups.

The meta-model is learnt by stacking. Trees that were fitted without a fold score its connections, and
artificial anomalies derived from them. A regression with non-negative weights then learns, for the
connections of each group, how far each tree separates the two. Its output estimates how much more
probable an anomaly is than for the group's median connection, so it is comparable between groups.
"""

from typing import Annotated, Self

import numpy as np
from msgspec import Meta
lazy from sklearn.linear_model import LinearRegression

from cisa.errors import CisaError
from cisa.learning.anomalies.calibration import require_enough_records
from cisa.learning.anomalies.host_groups import NO_GROUP
from cisa.learning.anomalies.profile import Examples, Profile, ScoreResult
from cisa.learning.anomalies.services import ServiceProfile, TreeScores
from cisa.learning.mining.audit import sort_by_time
from cisa.learning.model.schema import ModelStruct
from cisa.records import Array, Records, take_rows

STACKING_FOLD_COUNT = 3
MAX_ROWS_PER_FOLD = 20_000  # a sample of this size is scored; the trees are fitted to all rows
MIN_ROWS_PER_COMBINER = 40  # a group with fewer held-out rows gets the weights of all rows
MAX_SCALE_EXPONENT = 8  # an artificial anomaly's volume is scaled by up to 2 to this power, up or down
_VOLUME_FIELDS = ("duration", "src_bytes", "dst_bytes", "src_packets", "dst_packets")
_MAX_VOLUME = 2**32 - 1


class Combiner(ModelStruct, frozen=True):
    """A linear function of log(1 + score) of each tree."""

    intercept: Annotated[float, Meta(ge=-1e6, le=1e6)]
    weights: tuple[Annotated[float, Meta(ge=0, le=1e6)], ...]  # per group, then for the default tree


def _generate_artificial_anomalies(connections: Records, rng: np.random.Generator) -> Records:
    """Return a copy of `connections` in which each has another service, or another or a scaled volume."""
    anomalies = connections.copy()
    service_rows, volume_rows, scaled_rows = np.array_split(rng.permutation(len(connections)), 3)
    # Donors are drawn by distinct port, so that a dominant service is not replaced by itself.
    _, port_rows = np.unique(connections["dst_port"], return_index=True)
    service_donors = rng.choice(port_rows, len(service_rows))
    volume_donors = rng.choice(port_rows, len(volume_rows))
    for name in ("proto", "dst_port"):
        anomalies[name][service_rows] = connections[name][service_donors]
    for name in _VOLUME_FIELDS:
        anomalies[name][volume_rows] = connections[name][volume_donors]
        factors = np.exp2(rng.uniform(-MAX_SCALE_EXPONENT, MAX_SCALE_EXPONENT, len(scaled_rows)))
        anomalies[name][scaled_rows] = np.minimum(connections[name][scaled_rows] * factors, _MAX_VOLUME)
    return anomalies


def _build_meta_rows(services: ServiceProfile, connections: Records) -> tuple[Array, Array, Array]:
    """Return the inputs, the group index and the target (1 for an anomaly) of each meta-level row.

    Folds are contiguous in time, so that a burst of similar connections is not in its own training set.
    """
    rng = np.random.default_rng(0)
    rows = np.arange(len(connections))
    parts = []
    for fold_rows in np.array_split(rows, STACKING_FOLD_COUNT):
        training_examples = Examples(take_rows(connections, np.delete(rows, fold_rows)))
        fold_profile = ServiceProfile.fit(training_examples, services.get_host_groups())
        held_out = take_rows(connections, rng.permutation(fold_rows)[:MAX_ROWS_PER_FOLD])
        for target, records in enumerate((held_out, _generate_artificial_anomalies(held_out, rng))):
            result = fold_profile.score_with_all_trees(Examples(records))
            parts.append((np.log1p(result.scores), result.group_indices, np.full(len(result.scores), target)))
    inputs, group_indices, targets = map(np.concatenate, zip(*parts, strict=True))
    return inputs, group_indices, targets


def _fit_weights(inputs: Array, targets: Array) -> Array:
    # Non-negative weights ensure that a higher score of any tree never lowers the result.
    return np.asarray(LinearRegression(positive=True).fit(inputs, targets).coef_.round(6))


def _build_combiner(weights: Array, normal_scores: Array) -> Combiner:
    """Build a combiner whose median output is 0 on `normal_scores`, which has one column per tree.

    The regression's own intercept varies with its sample by more than normal scores vary among themselves,
    so a threshold that was calibrated on other folds would not apply to it.
    """
    median = float(np.median(np.log1p(normal_scores) @ weights))
    return Combiner(-median, tuple(weights.tolist()))


def _require_connections(examples: Examples) -> Records:
    if examples.connections is None:
        raise CisaError("a model of the network requires traffic, because it groups hosts")
    return examples.connections


class NetworkProfile(Profile, frozen=True, tag="network"):
    services: ServiceProfile
    combiners: tuple[Combiner, ...]  # per group, then for the connections of no group

    def __post_init__(self) -> None:
        tree_count = len(self.services.groups) + 1
        lengths = {len(self.combiners), *(len(combiner.weights) for combiner in self.combiners)}
        if lengths != {tree_count}:
            raise ValueError(f"expected {tree_count} `combiners` with as many `weights`, got {lengths}")

    @classmethod
    def fit(cls, normal_examples: Examples) -> Self:
        connections = sort_by_time(_require_connections(normal_examples))
        services = ServiceProfile.fit(Examples(connections))
        normal = services.score_with_all_trees(Examples(connections))
        require_enough_records(len(normal.example_indices))
        scored_connections = take_rows(connections, normal.example_indices)
        inputs, group_indices, targets = _build_meta_rows(services, scored_connections)
        default_weights = _fit_weights(inputs, targets)
        combiners = []
        for group_index in (*range(len(services.groups)), NO_GROUP):
            mask = group_indices == group_index
            if np.count_nonzero(mask) < MIN_ROWS_PER_COMBINER:
                combiners.append(_build_combiner(default_weights, normal.scores))
                continue
            weights = _fit_weights(inputs[mask], targets[mask])
            group_scores = normal.scores[normal.group_indices == group_index]
            combiners.append(_build_combiner(weights if weights.any() else default_weights, group_scores))
        return cls(services, tuple(combiners))

    def score_examples(self, examples: Examples) -> ScoreResult:
        _require_connections(examples)
        tree_scores = self.services.score_with_all_trees(examples)
        contributions = self._compute_contributions(tree_scores)
        intercepts = np.array([combiner.intercept for combiner in self.combiners])
        scores = np.full(len(examples), np.nan)
        meta_scores = intercepts[tree_scores.group_indices] + contributions.sum(axis=1)
        scores[tree_scores.example_indices] = meta_scores.round(9)  # independent of the order of summation

        def explain(example_index: int) -> str:
            row = int(np.searchsorted(tree_scores.example_indices, example_index))
            # The tree of another group rejects most normal connections too, so it is a poor explanation.
            candidates = (int(tree_scores.group_indices[row]), NO_GROUP)
            return tree_scores.explain(row, max(candidates, key=contributions[row].__getitem__))

        return ScoreResult(scores, explain)

    def format_summary(self) -> str:
        return f"{self.services.format_summary()}\nA meta-model combines the {len(self.combiners)} trees."

    def _compute_contributions(self, tree_scores: TreeScores) -> Array:
        """Return the weighted input of each tree to the combiner of each row."""
        weights = np.array([combiner.weights for combiner in self.combiners])
        return np.asarray(weights[tree_scores.group_indices] * np.log1p(tree_scores.scores))
