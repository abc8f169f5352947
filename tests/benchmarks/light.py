"""Light models on KDD's training set in `$CISA_CORPUS/kdd`: unseen attacks, and a changing stream."""

import sys
from collections import Counter

import numpy as np
import polars as pl

from cisa.learning.light.adaptation import adapt_model, train_light_models
from cisa.learning.light.batch import TYPE_COLUMN, Batch, build_frame, downsample_frame
from cisa.learning.light.ensemble import create_detector
from cisa.learning.light.learning import cluster_light_models, fit_light_model, fit_meta_model
from cisa.learning.training.settings import Policy, Settings
from cisa.learning.training.trainer import describe_features, train_model
from tests.benchmarks.kdd import COSTS, get_label_names, load_training_set

MIN_SIMILARITY = 0.5
BATCH_COUNT = 20
# The batches in which each attack is present.
SCHEDULE = {
    "smurf": range(20),
    "satan": [*range(4), *range(12, 16)],
    "teardrop": [*range(3), *range(15, 20)],
    "neptune": [*range(2, 6), *range(14, 18)],
    "back": [*range(5, 9), *range(16, 20)],
    "warezclient": [*range(7, 11), *range(17, 20)],
    "ipsweep": range(9, 15),
}
NORMAL_ROWS_PER_BATCH = 2000
ATTACK_ROWS_PER_BATCH = 100


def combine_models(light_models, batch):
    return fit_meta_model({f"{model.attacks[0]}@1": model for model in light_models}, batch, COSTS)


def score_unseen_attack(model, unseen_attack, test_batch, cost_table):
    """Return one row of the summary table. The feature cost is measured on `cost_table`."""
    detector = create_detector(model)
    is_alarm = detector.predict(test_batch.table).decision > 0
    alarm_rates = {type_name: is_alarm[rows].mean() for type_name, rows in test_batch.rows_by_type.items()}
    unseen_recall = alarm_rates.pop(unseen_attack)
    false_positive_rate = alarm_rates.pop("normal")
    seen_recall = np.mean(list(alarm_rates.values()))
    feature_cost = detector.predict(cost_table).cost.mean()
    unshared_cost = sum(model.features[name].cost for name in model.light_models)
    return (
        unseen_recall,
        seen_recall,
        false_positive_rate,
        feature_cost,
        unshared_cost,
        len(model.light_models),
    )


def run_leave_one_out(table):
    """Omit each attack type in turn. Train on a sample of half of the records, and test on the other half."""
    features = describe_features(table, COSTS)
    frame = build_frame(table, COSTS, 1).sample(fraction=1, shuffle=True, seed=0)
    is_training = pl.int_range(pl.len()).over(TYPE_COLUMN) % 2 == 0
    train_batch = Batch(downsample_frame(frame.filter(is_training), 10_000, 500), features)
    test_batch = Batch(downsample_frame(frame.filter(~is_training), 20_000, 1000), features)
    # This sample has the class distribution of the data set.
    cost_table = Batch(frame.filter(~is_training).sample(20_000, seed=0), features).table
    # A light model is trained on one attack type only, so it does not depend on which type is omitted.
    models_by_attack = {
        attack: fit_light_model(train_batch, [attack], features, COSTS, Settings.cost_exponent)
        for attack in train_batch.attacks
    }
    results = {"single": [], "light": [], "clustered": []}
    print(f"{'left out':16}", *(f"{name:>10}" for name in results))
    for unseen_attack in train_batch.attacks:
        batch = Batch(train_batch.frame.filter(pl.col(TYPE_COLUMN) != unseen_attack), features)
        light_models = [
            model for attack, model in models_by_attack.items() if model and attack != unseen_attack
        ]
        clustered_models = cluster_light_models(
            light_models, MIN_SIMILARITY, batch, COSTS, Settings.cost_exponent
        )
        models = {
            "single": train_model(batch.table, COSTS, Settings()),
            "light": combine_models(light_models, batch),
            "clustered": combine_models(clustered_models, batch),
        }
        for name, model in models.items():
            results[name].append(score_unseen_attack(model, unseen_attack, test_batch, cost_table))
        print(f"{unseen_attack:16}", *(f"{scores[-1][0]:10.0%}" for scores in results.values()), flush=True)
    print("\n            unseen   known  false alarms  feature cost  all on, unshared  light models")
    for name, scores in results.items():
        means = np.mean(scores, axis=0)
        print("{:10} {:7.1%} {:7.1%} {:13.2%} {:13.0f} {:17.0f} {:13.1f}".format(name, *means))


def iter_batches(table):
    """Yield disjoint batches that follow `SCHEDULE`."""
    labels = get_label_names(table)
    rng = np.random.default_rng(0)
    unused_rows = {label: rng.permutation(np.flatnonzero(labels == label)) for label in ("normal", *SCHEDULE)}
    for batch_index in range(BATCH_COUNT):
        sizes = {"normal": NORMAL_ROWS_PER_BATCH}
        for attack, batch_indices in SCHEDULE.items():
            if batch_index in batch_indices:
                sizes[attack] = ATTACK_ROWS_PER_BATCH
        yield table.take_rows(np.concatenate([unused_rows[label][:size] for label, size in sizes.items()]))
        for label, size in sizes.items():
            unused_rows[label] = unused_rows[label][size:]


def compute_mean_costs(model, batch):
    """Return the mean misclassification cost and the mean feature cost of `model` on `batch`."""
    predictions = create_detector(model).predict(batch)
    y_true = map(COSTS.get_class, get_label_names(batch))
    y_pred = np.array(model.classes)[predictions.decision]
    costs = [COSTS.matrix[actual][predicted] for actual, predicted in zip(y_true, y_pred, strict=True)]
    return np.mean(costs), predictions.cost.mean()


def run_stream(table):
    """Compare frozen and adapting models. Each batch is scored before any model is trained on it."""
    first_batch, *later_batches = iter_batches(table)
    frozen_models = {
        "frozen cascade": train_model(first_batch, COSTS, Settings()),
        "frozen light": train_light_models(first_batch, COSTS, Policy())[0],
    }
    print(f"{'':24} average cost  feature cost")
    for name, model in frozen_models.items():
        costs = [compute_mean_costs(model, batch) for batch in later_batches]
        print("{:24} {:12.4f} {:13.0f}".format(name, *np.mean(costs, axis=0)))
    for name, policy in {"adapting": Policy(), "adapting, patience 3": Policy(patience=3)}.items():
        model, _ = train_light_models(first_batch, COSTS, policy)
        costs = []
        action_counts = Counter()
        for batch in later_batches:
            costs.append(compute_mean_costs(model, batch))
            model, changes = adapt_model(model, batch, COSTS)
            action_counts.update(change.action for change in changes)
        print(
            "{:24} {:12.4f} {:13.0f} ".format(name, *np.mean(costs, axis=0)), dict(action_counts), flush=True
        )


if __name__ == "__main__":
    experiments = {"unseen": run_leave_one_out, "stream": run_stream}
    if len(sys.argv) != 2 or sys.argv[1] not in experiments:
        sys.exit("usage: python -m tests.benchmarks.light unseen|stream")
    experiments[sys.argv[1]](load_training_set())
