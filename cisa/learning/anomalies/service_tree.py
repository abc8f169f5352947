"""A decision tree that predicts a connection's service. Each leaf stores the range of its training rows."""

import warnings
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, field
lazy from sklearn.tree import DecisionTreeClassifier

from cisa.learning.model.schema import ModelStruct, Name
from cisa.records import Array

MAX_LEAVES = 128
MIN_LEAF_ROWS = 20
MAX_SPLIT_SAMPLE_ROWS = 100_000  # the sample that selects the splits; leaf statistics use all rows
UNSEEN_PSEUDOCOUNT = 0.01  # the row count assumed for a service that does not occur in a leaf

type Index = Annotated[int, Meta(ge=0, lt=1 << 16)]


class Split(ModelStruct, frozen=True, tag="split"):
    feature: Index
    threshold: float = field(name="cut")
    left: Index = field(name="below")  # the child for values <= `threshold`
    right: Index = field(name="above")


class Leaf(ModelStruct, frozen=True, tag="leaf"):
    service_counts: Annotated[dict[Name, Annotated[int, Meta(ge=1, lt=1 << 53)]], Meta(min_length=1)] = field(
        name="services"
    )
    low: tuple[float, ...]  # the minimum of each feature
    high: tuple[float, ...]  # the maximum of each feature

    @property
    def predicted_service(self) -> str:
        return max(self.service_counts, key=self.service_counts.__getitem__)

    def compute_surprisal(self, service: str) -> float:
        """Return the surprisal of `service` in this leaf, in bits."""
        count = self.service_counts.get(service, UNSEEN_PSEUDOCOUNT)
        return float(np.log2((sum(self.service_counts.values()) + 1) / count))

    def compute_excess(self, values: Array) -> Array:
        """Return the distance by which each of `values` lies outside the range from `low` to `high`."""
        return np.asarray(np.abs(values - values.clip(self.low, self.high)))


class _NodeArrays(NamedTuple):
    """The fields of `Split` for every node. A leaf is its own left and right child."""

    feature: Array
    threshold: Array
    left: Array
    right: Array


class ServiceTree(ModelStruct, frozen=True, dict=True):
    nodes: Annotated[tuple[Split | Leaf, ...], Meta(min_length=1, max_length=2 * MAX_LEAVES)]

    def validate_nodes(self, feature_count: int) -> None:
        """Raise `ValueError` unless all nodes match `feature_count` and children follow their parents."""
        for index, node in enumerate(self.nodes):
            if isinstance(node, Leaf):
                is_valid = len(node.low) == len(node.high) == feature_count
            else:
                is_valid = node.feature < feature_count and index < node.left < node.right < len(self.nodes)
            if not is_valid:
                raise ValueError(
                    f"node {index} is invalid for {len(self.nodes)} nodes and {feature_count} features"
                )

    @cached_property
    def _node_arrays(self) -> _NodeArrays:
        splits = (
            Split(0, 0, index, index) if isinstance(node, Leaf) else node
            for index, node in enumerate(self.nodes)
        )
        rows = ((split.feature, split.threshold, split.left, split.right) for split in splits)
        return _NodeArrays(*map(np.array, zip(*rows, strict=True)))

    def group_by_leaf(self, values: Array) -> list[tuple[Leaf, Array]]:
        """Return each leaf that some rows of `values` reach, with the indices of those rows."""
        arrays = self._node_arrays
        node_indices = np.zeros(len(values), np.int64)
        active_rows = np.arange(len(values))
        while True:
            is_at_split = arrays.left[node_indices[active_rows]] != node_indices[active_rows]
            active_rows = active_rows[is_at_split]
            if not len(active_rows):
                break
            splits = node_indices[active_rows]
            goes_left = values[active_rows, arrays.feature[splits]] <= arrays.threshold[splits]
            node_indices[active_rows] = np.where(goes_left, arrays.left[splits], arrays.right[splits])
        return [
            (leaf, rows)
            for node_index, rows in group_rows_by_key(node_indices)
            if isinstance(leaf := self.nodes[node_index], Leaf)
        ]


def group_rows_by_key(keys: Array) -> list[tuple[int, Array]]:
    """Return each distinct value of `keys` with its row indices. The values must fit in int16."""
    order = keys.astype(np.int16).argsort(kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return [(int(keys[rows[0]]), rows) for rows in groups if len(rows)]


def build_service_tree(values: Array, service_codes: Array, service_names: tuple[str, ...]) -> ServiceTree:
    """Fit a tree that predicts `service_codes`, which index `service_names`, from the rows of `values`."""
    sample_rows = np.random.default_rng(0).permutation(len(values))[:MAX_SPLIT_SAMPLE_ROWS]
    classifier = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=MAX_LEAVES, min_samples_leaf=MIN_LEAF_ROWS, random_state=0
    )
    # scikit-learn warns if there are many classes in few rows.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        tree = classifier.fit(values[sample_rows], service_codes[sample_rows]).tree_
    columns = (tree.feature, tree.threshold, tree.children_left, tree.children_right)
    nodes: list[Split | Leaf] = [
        Split(*fields) for fields in zip(*(column.tolist() for column in columns), strict=True)
    ]
    for node_index, rows in group_rows_by_key(classifier.apply(values)):
        counts = np.bincount(service_codes[rows])
        nodes[node_index] = Leaf(
            service_counts={service_names[code]: int(count) for code, count in enumerate(counts) if count},
            low=tuple(values[rows].min(axis=0).tolist()),
            high=tuple(values[rows].max(axis=0).tolist()),
        )
    return ServiceTree(tuple(nodes))
