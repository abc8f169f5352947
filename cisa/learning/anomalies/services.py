"""An anomaly profile that predicts each connection's service from its features, with a tree per host group.

A score is the surprisal of the actual service, in bits, plus the log2 distance by which the features lie
outside the range of their leaf. The second term is the paper's default rule: a connection that no normal rule
covers is anomalous.
"""

import ipaddress
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta, field

from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE, BasicFeature
from cisa.features.connections.columns import Column
from cisa.learning.anomalies.host_groups import (
    MAX_HOSTS_PER_ROLE,
    NO_GROUP,
    HostGroup,
    HostGroupIndex,
    Role,
    find_host_groups,
)
from cisa.learning.anomalies.profile import Examples, Profile, ScoreResult, get_non_failed_mask
from cisa.learning.anomalies.service_tree import Leaf, ServiceTree, build_service_tree, group_rows_by_key
from cisa.learning.model.costs import format_names
from cisa.learning.model.schema import ModelStruct, Name
from cisa.records import HAS_VOLUME, Array, Records, take_rows

SERVICE_COLUMN = "service"
MAX_CATEGORIES = 32  # per feature
_BASIC_FEATURES = (SERVICE_COLUMN, "protocol_type", "duration", "src_bytes", "dst_bytes")


class EncodedFeature(ModelStruct, frozen=True, array_like=True):
    """A numeric feature or, if `category` is set, the indicator that the feature has that value."""

    name: Name
    category: Name | None = None


class HostGroupModel(ModelStruct, frozen=True):
    """A host group and the tree fitted to its connections."""

    role: Role
    hosts: Annotated[tuple[Name, ...], Meta(max_length=MAX_HOSTS_PER_ROLE)]
    tree: ServiceTree

    def __post_init__(self) -> None:
        for host in self.hosts:
            ipaddress.ip_address(host)  # raises ValueError for an invalid address


def _compute_connection_columns(records: Records) -> dict[str, Column]:
    columns = {
        name: feature.compute_column(records)
        for name in _BASIC_FEATURES
        if isinstance(feature := CATALOGUE[name], BasicFeature)
    }
    for side in ("src", "dst"):
        packet_counts = np.where(records["marks"] & HAS_VOLUME, records[f"{side}_packets"], np.nan)
        columns[f"{side}_packets"] = Column(packet_counts)
        columns[f"{side}_packet_size"] = Column(
            columns[f"{side}_bytes"].values / np.maximum(packet_counts, 1)
        )
    return columns


def _get_columns(examples: Examples) -> Mapping[str, Column]:
    if examples.connections is not None:
        return _compute_connection_columns(examples.connections)
    if (
        examples.table is None
        or not examples.table.columns.get(SERVICE_COLUMN, Column(np.empty(0))).categories
    ):
        raise CisaError("a model of services requires traffic, or a table with a text column `service`")
    return examples.table.columns


def _select_features(columns: Mapping[str, Column]) -> tuple[EncodedFeature, ...]:
    """Select the columns that have a value in most rows, and one-hot encode their frequent categories."""
    features = []
    for name, (values, categories) in columns.items():
        valid_values = values[~np.isnan(values)]
        if name == SERVICE_COLUMN or 2 * len(valid_values) <= len(values):
            continue
        if categories is None:
            features.append(EncodedFeature(name))
        else:
            counts = np.bincount(valid_values.astype(np.intp))
            category_count = min(MAX_CATEGORIES, np.count_nonzero(counts))
            frequent_codes = np.argsort(-counts, kind="stable")[:category_count]
            features += [EncodedFeature(name, categories[code]) for code in frequent_codes]
    return tuple(features)


def _encode_column(feature: EncodedFeature, column: Column) -> Array:
    """Return a numeric `column` on a signed log2 scale, or the indicator of `feature.category`."""
    if (feature.category is None) != (column.categories is None):
        expected, actual = ("text", "numbers") if feature.category else ("numbers", "text")
        raise CisaError(f"{feature.name} held {expected} in training, but the input has {actual}")
    if column.categories is None:
        return np.asarray(np.sign(column.values) * np.log2(1 + np.abs(column.values)))
    code = column.categories.index(feature.category) if feature.category in column.categories else -1
    return np.asarray(column.values == code)


def _format_encoded_value(encoded_value: float) -> str:
    """Invert the signed log2 scale of `_encode_column`, and format the result."""
    value = np.sign(encoded_value) * (2.0 ** abs(float(encoded_value)) - 1)
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"


class _FeatureMatrix(NamedTuple):
    """The encoded features of the examples that can be scored."""

    example_indices: Array
    values: Array  # one column per `EncodedFeature`
    service_codes: Array
    service_names: tuple[str, ...]


def _build_feature_matrix(
    examples: Examples, columns: Mapping[str, Column], features: tuple[EncodedFeature, ...]
) -> _FeatureMatrix:
    if missing_names := {feature.name for feature in features} - columns.keys():
        raise CisaError(f"the model needs features that the data cannot give: {format_names(missing_names)}")
    values = np.array([_encode_column(feature, columns[feature.name]) for feature in features], np.float32).T
    service_codes, service_names = columns[SERVICE_COLUMN]
    is_scorable = np.isfinite(values).all(axis=1) & ~np.isnan(service_codes)
    if examples.connections is not None:
        is_scorable &= get_non_failed_mask(examples.connections)
    return _FeatureMatrix(
        example_indices=np.flatnonzero(is_scorable),
        values=values[is_scorable],
        service_codes=service_codes[is_scorable].astype(np.intp),
        service_names=service_names or (),
    )


def _fit_group_models(
    groups: Sequence[HostGroup], group_indices: Array, matrix: _FeatureMatrix, default_tree: ServiceTree
) -> tuple[HostGroupModel, ...]:
    """Fit a tree to each group's rows of `matrix`. A group without rows gets `default_tree`."""
    trees = {
        group_index: build_service_tree(matrix.values[rows], matrix.service_codes[rows], matrix.service_names)
        for group_index, rows in group_rows_by_key(group_indices)
        if group_index != NO_GROUP
    }
    return tuple(
        HostGroupModel(group.role, group.hosts, trees.get(group_index, default_tree))
        for group_index, group in enumerate(groups)
    )


def _score_rows(tree: ServiceTree, matrix: _FeatureMatrix, rows: Array) -> Array:
    """Return the score that `tree` gives each of `rows` of `matrix`."""
    scores = np.empty(len(rows))
    for leaf, leaf_indices in tree.group_by_leaf(matrix.values[rows]):
        leaf_rows = rows[leaf_indices]
        service_codes = matrix.service_codes[leaf_rows]
        surprisals = np.zeros(len(matrix.service_names))
        for code in np.flatnonzero(np.bincount(service_codes)):
            surprisals[code] = leaf.compute_surprisal(matrix.service_names[code])
        excess = leaf.compute_excess(matrix.values[leaf_rows]).sum(axis=1)
        scores[leaf_indices] = surprisals[service_codes] + excess
    return scores


class TreeScores(NamedTuple):
    """The scores that every tree gives the examples that can be scored."""

    example_indices: Array
    group_indices: Array  # the group of each example, or `NO_GROUP`
    scores: Array  # one column per group, then one for the default tree, which `NO_GROUP` indexes
    explain: Callable[[int, int], str]  # takes a row of `scores` and a group index


class ServiceProfile(Profile, frozen=True, tag="services"):
    features: Annotated[tuple[EncodedFeature, ...], Meta(min_length=1)] = field(name="traits")
    default_tree: ServiceTree = field(name="network")  # for hosts in no group
    groups: Annotated[tuple[HostGroupModel, ...], Meta(max_length=64)] = ()

    def __post_init__(self) -> None:
        self.default_tree.validate_nodes(len(self.features))
        for group in self.groups:
            group.tree.validate_nodes(len(self.features))

    @classmethod
    def fit(cls, normal_examples: Examples, groups: Sequence[HostGroup] | None = None) -> Self:
        """Fit the trees to `normal_examples`. Without `groups`, cluster their hosts first."""
        examples = normal_examples
        if examples.connections is not None:
            examples = examples.take_rows(np.flatnonzero(get_non_failed_mask(examples.connections)))
        columns = _get_columns(examples)
        features = _select_features(columns)
        matrix = _build_feature_matrix(examples, columns, features) if features else None
        if matrix is None or not len(matrix.example_indices):
            raise CisaError(
                f"nothing to learn from: none of the {len(normal_examples):,} records is a connection "
                "that did not fail and has values for the features"
            )
        default_tree = build_service_tree(matrix.values, matrix.service_codes, matrix.service_names)
        if examples.connections is None:
            return cls(features, default_tree)
        connections = take_rows(examples.connections, matrix.example_indices)
        if groups is None:
            groups = find_host_groups(connections)
        group_indices = HostGroupIndex(groups).assign_groups(connections)
        return cls(features, default_tree, _fit_group_models(groups, group_indices, matrix, default_tree))

    def score_examples(self, examples: Examples) -> ScoreResult:
        matrix, group_indices = self._encode_examples(examples)
        scores = np.full(len(examples), np.nan)
        for group_index, rows in group_rows_by_key(group_indices):
            scores[matrix.example_indices[rows]] = _score_rows(self._get_tree(group_index), matrix, rows)

        def explain(example_index: int) -> str:
            row = int(np.searchsorted(matrix.example_indices, example_index))
            return self._explain_row(matrix, row, group_indices[row])

        return ScoreResult(scores, explain)

    def score_with_all_trees(self, examples: Examples) -> TreeScores:
        """Score `examples` with the tree of every group, not only their own, and with the default tree."""
        matrix, group_indices = self._encode_examples(examples)
        rows = np.arange(len(group_indices))
        trees = [*(group.tree for group in self.groups), self.default_tree]
        scores = np.column_stack([_score_rows(tree, matrix, rows) for tree in trees])
        return TreeScores(matrix.example_indices, group_indices, scores, partial(self._explain_row, matrix))

    def get_host_groups(self) -> list[HostGroup]:
        return [HostGroup(group.role, group.hosts) for group in self.groups]

    def format_summary(self) -> str:
        lines = []
        for group_index in (*range(len(self.groups)), NO_GROUP):
            leaves = (node for node in self._get_tree(group_index).nodes if isinstance(node, Leaf))
            services = {service for leaf in leaves for service in leaf.service_counts}
            lines.append(f"A tree for {self._describe_group(group_index)}: {format_names(services, 8)}.")
        return "\n".join(lines)

    @cached_property
    def _host_index(self) -> HostGroupIndex:
        return HostGroupIndex(self.get_host_groups())

    def _encode_examples(self, examples: Examples) -> tuple[_FeatureMatrix, Array]:
        """Return the features of the examples that can be scored, and the group index of each."""
        matrix = _build_feature_matrix(examples, _get_columns(examples), self.features)
        if examples.connections is None or not self.groups:
            return matrix, np.full(len(matrix.example_indices), NO_GROUP)
        return matrix, self._host_index.assign_groups(examples.connections)[matrix.example_indices]

    def _explain_row(self, matrix: _FeatureMatrix, row: int, group_index: int) -> str:
        ((leaf, _),) = self._get_tree(group_index).group_by_leaf(matrix.values[row : row + 1])
        service = matrix.service_names[matrix.service_codes[row]]
        deviation = self._describe_deviation(leaf, matrix.values[row], service)
        return f"is out of character for {self._describe_group(group_index)}: {deviation}"

    def _get_tree(self, group_index: int) -> ServiceTree:
        return self.default_tree if group_index == NO_GROUP else self.groups[group_index].tree

    def _describe_group(self, group_index: int) -> str:
        if group_index == NO_GROUP or not self.groups[group_index].hosts:
            return "the network"
        group = self.groups[group_index]
        return f"{group.role} like {group.hosts[0]}"

    def _describe_deviation(self, leaf: Leaf, values: Array, service: str) -> str:
        """Describe the larger term of the score: the unexpected `service`, or an out-of-range value."""
        excess = leaf.compute_excess(values)
        if leaf.predicted_service != service and leaf.compute_surprisal(service) >= excess.sum():
            return f"it uses {service}, where {leaf.predicted_service} was predicted"
        index = int(excess.argmax())
        if not excess[index]:
            return f"it uses {service}, which is hard to predict there"
        feature = self.features[index]
        if feature.category:
            negation = "" if values[index] else "other than "
            return f"it uses {service} with {feature.name} {negation}{feature.category}"
        value, low, high = map(_format_encoded_value, (values[index], leaf.low[index], leaf.high[index]))
        return f"it uses {service} with {feature.name} {value}, not {low} to {high}"
