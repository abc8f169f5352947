"""scikit-learn's decision tree as a base learner."""

from dataclasses import dataclass

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from cisa.learning.model.schema import Condition
from cisa.learning.training.samples import RuleList, Samples
from cisa.records import Array


@dataclass(frozen=True)
class TreeLearner:
    """A `Learner` that fits one decision tree and returns a rule per leaf."""

    max_leaves: int = 128
    feature_fraction: float = 1.0  # the fraction of the columns that each split samples

    def _fit_tree(
        self, samples: Samples, weights: Array, seed: int
    ) -> tuple[DecisionTreeClassifier, Array, Array]:
        """Return the tree, each row's leaf, and each column's (feature, category), with -1 if numeric."""
        columns = [
            (feature, category)
            for feature, feature_bins in enumerate(samples.features)
            for category in (range(feature_bins.bin_count - 1) if feature_bins.categories else [-1])
        ]
        matrix = np.empty((len(samples), len(columns)), np.float32, order="F")
        for index, (feature, category) in enumerate(columns):
            bins = samples.bins[:, feature]
            # A matching category is encoded as 0, so that the left child is always the inside of a split.
            matrix[:, index] = bins if category < 0 else bins != category
        classifier = DecisionTreeClassifier(
            criterion="entropy",
            max_leaf_nodes=self.max_leaves,
            max_features=self.feature_fraction,
            min_impurity_decrease=1e-9,
            random_state=seed,
        ).fit(matrix, samples.y_true, sample_weight=weights)
        return classifier, classifier.apply(matrix), np.array(columns)

    def __call__(self, samples: Samples, weights: Array, seed: int) -> RuleList:
        classifier, leaf_by_row, columns = self._fit_tree(samples, weights, seed)
        tree = classifier.tree_
        rule_by_leaf = np.zeros(tree.node_count, np.intp)
        conjunctions: list[list[Condition]] = []
        stack: list[tuple[int, list[Condition]]] = [(0, [])]
        while stack:
            node, path = stack.pop()
            if tree.children_left[node] < 0:
                rule_by_leaf[node] = len(conjunctions)
                conjunctions.append(path)
                continue
            feature, category = columns[tree.feature[node]]
            bin_index = int(tree.threshold[node]) if category < 0 else category
            for child, is_inside in ((tree.children_right[node], False), (tree.children_left[node], True)):
                condition = samples.features[feature].build_condition(bin_index, is_inside)
                stack.append((child, [*path, condition]))
        return RuleList(conjunctions, rule_by_leaf[leaf_by_row])

    def compute_importances(self, samples: Samples) -> dict[str, float]:
        """Return each feature's fraction of the impurity decrease in one tree."""
        classifier, _, columns = self._fit_tree(samples, samples.balanced_weights, seed=0)
        totals = np.bincount(columns[:, 0], classifier.feature_importances_)
        return {feature.name: float(total) for feature, total in zip(samples.features, totals, strict=True)}
