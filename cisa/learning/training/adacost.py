"""AdaCost (Fan, Stolfo, Zhang and Chan, 1999): boosting in which costly rows gain weight faster."""

import numpy as np

from cisa.learning.model.schema import Estimator
from cisa.learning.training.samples import Learner, Samples


def fit_adacost(samples: Samples, learner: Learner, rounds: int) -> tuple[Estimator, ...]:
    """Boost `learner` for up to `rounds` rounds, stopping at the first later round with no positive edge."""
    costs = samples.misclassification_costs
    # At a cost factor of 1 a correct prediction would have a margin of 0, so the maximum factor is 0.5.
    cost_factors = np.maximum(costs / (costs.max() or 1), 1e-3) / 2
    weights = samples.balanced_weights * cost_factors
    estimators: list[Estimator] = []
    for seed in range(rounds):
        weights = weights / weights.sum()
        rule_list = learner(samples, weights, seed)
        y_pred = rule_list.sum_class_weights(samples, weights).argmax(axis=1)[rule_list.first_match]
        margins = np.where(y_pred == samples.y_true, (1 - cost_factors) / 2, -(1 + cost_factors) / 2)
        edge = float(weights @ margins)
        if edge <= 0 and estimators:
            break
        alpha = max(float(np.arctanh(edge)), 1e-3)
        estimators.append(Estimator(round(alpha, 5), rule_list.build_rules(samples)))
        weights = weights * np.exp(-alpha * margins)
    return tuple(estimators)
