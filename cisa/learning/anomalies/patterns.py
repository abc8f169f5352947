"""An anomaly profile that measures deviation from the association rules and episodes of normal traffic.

A violated pattern is weighted by its confidence times its support. Thousands of these deviations are combined
into a few features, by the attribute that the patterns predict. Each feature value is converted to its
surprisal in normal traffic, and the largest surprisal dominates the score.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta, field
from msgspec.structs import replace

from cisa.errors import CisaError
from cisa.features.connections.catalogue import ConnectionFeatures
from cisa.features.connections.constructed import FeatureConstructor
from cisa.features.connections.history import MAX_LOOKBACK, ConnectionHistory
from cisa.learning.anomalies.episode_deviation import (
    EPISODE_EXPLANATIONS,
    RUN_LENGTH_DEFINITIONS,
    EpisodeProfile,
    build_episode_profile,
    compute_run_lengths,
)
from cisa.learning.anomalies.profile import Examples, Profile, ScoreResult
from cisa.learning.anomalies.rule_deviation import RULE_EXPLANATIONS, AssociationRule, RuleMatrix, mine_rules
from cisa.learning.mining.audit import Audit, build_connection_audit, build_table_audit, sort_by_time
from cisa.learning.model.schema import ModelStruct
from cisa.records import NO_EVIDENCE, Array, take_rows

EXPLANATIONS = RULE_EXPLANATIONS | EPISODE_EXPLANATIONS
_TAIL_POINT_COUNT = 64
# The weight of every surprisal except the largest. One failure affects several features, so an unweighted
# sum would count it several times.
_SECONDARY_WEIGHT = 0.1


class TailDistribution(ModelStruct, frozen=True):
    """Values of one feature, each with the negative log-probability that normal traffic reaches it."""

    values: Annotated[tuple[float, ...], Meta(min_length=1)]
    surprisals: tuple[float, ...] = field(name="surprises")

    def __post_init__(self) -> None:
        if len(self.values) != len(self.surprisals):
            raise ValueError(f"expected {len(self.values)} `surprises`, got {len(self.surprisals)}")
        if self.values[0] < 0 or (np.diff(self.values) <= 0).any():
            raise ValueError(f"`values` must increase strictly from 0 or more; the first is {self.values[0]}")

    @classmethod
    def from_values(cls, normal_values: Array) -> Self:
        sorted_values = np.sort(normal_values)
        ranks = np.geomspace(1, len(sorted_values), _TAIL_POINT_COUNT).round().astype(int)
        values = np.unique(sorted_values[-ranks])
        tail_counts = len(sorted_values) - np.searchsorted(sorted_values, values)
        # An extra point just above the maximum is rarer than any observed value, even if all were zero.
        extra_value = 1.1 * float(values[-1]) + 0.1
        surprisals = np.log(len(sorted_values) / np.append(tail_counts, 0.5))
        return cls((*values.tolist(), extra_value), tuple(surprisals.round(4).tolist()))

    def compute_surprisals(self, values: Array) -> Array:
        """Interpolate the surprisal of `values`. Above the last stored value it grows logarithmically."""
        excess = np.log1p(np.maximum(values - self.values[-1], 0))
        return np.asarray(np.interp(values, self.values, self.surprisals) + excess)


class Deviations(NamedTuple):
    """The deviation vector of each example."""

    values: dict[str, Array]  # by feature
    explain: Callable[[int, str], str]  # completes "This connection ..." for a row index and a feature


def _build_audit(examples: Examples) -> Audit:
    if examples.connections is not None:
        return build_connection_audit(examples.connections)
    audit = examples.table and build_table_audit(examples.table.columns)
    if not audit or not audit.attributes:
        raise CisaError("a model of patterns requires traffic, or a table with text columns")
    return audit


def _compute_offline_run_lengths(examples: Examples) -> dict[str, Array]:
    """Compute the run lengths that a live stream of `examples.connections` would produce."""
    assert examples.connections is not None
    time_order = examples.connections["time"].argsort(kind="stable")
    history = ConnectionHistory()
    constructor = FeatureConstructor(RUN_LENGTH_DEFINITIONS, history)
    run_lengths: dict[str, Array] = {}
    for rows in np.array_split(time_order, len(time_order) // MAX_LOOKBACK + 1):
        records = take_rows(examples.connections, rows)
        history.append_records(records)
        batch = constructor.extend_batch(ConnectionFeatures(records, history))
        for feature, lengths in compute_run_lengths(batch).items():
            run_lengths.setdefault(feature, np.zeros(len(time_order)))[rows] = lengths
    return run_lengths


class PatternProfile(Profile, frozen=True, tag="patterns"):
    rules: Annotated[tuple[AssociationRule, ...], Meta(max_length=4096)]
    episodes: EpisodeProfile | None = field(name="habits")  # None if it was fitted to a table
    tails: dict[str, TailDistribution]  # by feature

    def __post_init__(self) -> None:
        expected_features = self._get_feature_names()
        if self.tails and self.tails.keys() != set(expected_features):
            raise ValueError(f"`tails` must have exactly the keys {', '.join(expected_features)}")
        _ = self._rule_matrix  # Build it now, so that invalid rules fail at load time.

    @cached_property
    def _rule_matrix(self) -> RuleMatrix:
        return RuleMatrix(self.rules)

    @classmethod
    def fit(cls, normal_examples: Examples) -> Self:
        if normal_examples.connections is not None:
            normal_examples = Examples(sort_by_time(normal_examples.connections))
        audit = _build_audit(normal_examples)
        run_lengths = (
            {} if normal_examples.connections is None else _compute_offline_run_lengths(normal_examples)
        )
        rules = mine_rules(audit)
        episodes = build_episode_profile(audit, run_lengths) if run_lengths else None
        profile = cls._create_without_tails(normal_examples, rules, episodes)
        is_scorable = _get_scorable_mask(normal_examples)
        rows = is_scorable if is_scorable.any() else slice(None)
        deviations = profile._compute_deviations(normal_examples, run_lengths).values
        tails = {
            feature: TailDistribution.from_values(values[rows]) for feature, values in deviations.items()
        }
        return replace(profile, tails=tails)

    def score_examples(self, examples: Examples) -> ScoreResult:
        if (examples.connections is None) != (self.episodes is None):
            input_type = "traffic" if self.episodes else "a table"
            raise CisaError(f"the model was trained on {input_type}, so the input must be {input_type} too")
        run_lengths = _compute_offline_run_lengths(examples) if self.episodes else {}
        return self.score_with_run_lengths(examples, run_lengths)

    def score_with_run_lengths(self, examples: Examples, run_lengths: Mapping[str, Array]) -> ScoreResult:
        """Score `examples` with `run_lengths` that the caller computed from its own connection history."""
        deviations = self._compute_deviations(examples, run_lengths)
        surprisals = np.array(
            [tail.compute_surprisals(deviations.values[feature]) for feature, tail in self.tails.items()]
        )

        def explain(row: int) -> str:
            return deviations.explain(row, list(self.tails)[surprisals[:, row].argmax()])

        scores = (1 - _SECONDARY_WEIGHT) * surprisals.max(axis=0) + _SECONDARY_WEIGHT * surprisals.sum(axis=0)
        return ScoreResult(np.where(_get_scorable_mask(examples), scores, np.nan), explain)

    def format_summary(self) -> str:
        episodes_text = f" and {self.episodes.episode_count:,} episodes" if self.episodes else ""
        return f"{len(self.rules):,} association rules{episodes_text}, as {len(self.tails)} features"

    @classmethod
    def _create_without_tails(
        cls, normal_examples: Examples, rules: tuple[AssociationRule, ...], episodes: EpisodeProfile | None
    ) -> Self:
        """Create a profile that can compute deviations. A subclass mines its own patterns here."""
        return cls(rules, episodes, {})

    def _get_feature_names(self) -> list[str]:
        return list(EXPLANATIONS if self.episodes else RULE_EXPLANATIONS)

    def _compute_deviations(self, examples: Examples, run_lengths: Mapping[str, Array]) -> Deviations:
        audit = _build_audit(examples)
        values = self._rule_matrix.compute_deviations(audit)
        if self.episodes:
            values |= self.episodes.compute_deviations(audit, run_lengths)

        def explain(row: int, feature: str) -> str:
            if feature in run_lengths:
                return EXPLANATIONS[feature].format(run_lengths[feature][row])
            return EXPLANATIONS[feature].format(self._rule_matrix.describe_deviation(audit, row, feature))

        return Deviations(values, explain)


def _get_scorable_mask(examples: Examples) -> Array:
    """Return a mask that excludes replies and late packets, which are not connection attempts."""
    if examples.connections is None:
        return np.ones(len(examples), np.bool_)
    return np.asarray(examples.connections["marks"] & NO_EVIDENCE == 0)
