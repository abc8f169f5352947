"""Benchmarks of trained models on the KDD Cup 1999 data in `$CISA_CORPUS/kdd`.

`validate` cross-validates on the training set alone and is used to choose the default settings. `speed`
compares with scikit-learn and wittgenstein.
"""

import os
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
lazy import pandas as pd
lazy import wittgenstein
lazy from sklearn.ensemble import RandomForestClassifier

from cisa.features.connections.columns import Column
from cisa.learning.data.columnar import read_table
from cisa.learning.data.delimited import detect_csv_layout
from cisa.learning.data.labels import get_classes, get_true_classes
from cisa.learning.data.table import Table
from cisa.learning.model.costs import load_default_costs
from cisa.learning.model.detector import Detector
from cisa.learning.training.settings import Method, Settings
from cisa.learning.training.trainer import train_model

COSTS = load_default_costs(kdd=True)
FOLD_COUNT = 3
SPEED_TRAINING_ROWS = 100_000


def load_training_set() -> Table:
    return read_table(detect_csv_layout(Path(os.environ["CISA_CORPUS"]) / "kdd/kddcup.data_10_percent.gz"))


def get_label_names(table):
    return np.array(table.labels.categories)[table.labels.values.astype(int)]


def time_call(function, *arguments, **options):
    """Return the result of the call and its CPU time in seconds."""
    start_time = time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - start_time


def measure_best_seconds(function, *arguments):
    return min(time_call(function, *arguments)[1] for _ in range(3))


def compute_macro_average(costs_by_label):
    return np.mean([np.mean(costs) for costs in costs_by_label.values()])


def cross_validate(table: Table, settings):
    """Hold out, in each fold, a third of every class's attack types and a third of the other records."""
    labels = get_label_names(table)
    classes = get_classes(table, COSTS)
    y_true = get_true_classes(table, COSTS, classes)
    cost_matrix = COSTS.build_matrix(classes)
    attack_types = sorted(set(labels) - {"normal"}, key=lambda label: (COSTS.get_class(label), label))
    fold_by_row = np.random.default_rng(0).integers(0, FOLD_COUNT, len(table))
    seen_costs = defaultdict(list)
    unseen_costs = defaultdict(list)
    feature_costs = []
    for fold in range(FOLD_COUNT):
        held_out_types = attack_types[fold::FOLD_COUNT]
        is_test = np.isin(labels, held_out_types) | (fold_by_row == fold)
        model = train_model(table.take_rows(np.flatnonzero(~is_test)), COSTS, settings)
        predictions = Detector(model).predict(table.take_rows(np.flatnonzero(is_test)))
        feature_costs.append(predictions.cost[fold_by_row[is_test] == fold].mean())
        for label in set(labels[is_test]):
            label_mask = labels[is_test] == label
            average_cost = cost_matrix[y_true[is_test][label_mask], predictions.decision[label_mask]].mean()
            costs_by_label = unseen_costs if label in held_out_types else seen_costs
            costs_by_label[label].append(average_cost)
    normal = np.mean(seen_costs.pop("normal"))
    seen = compute_macro_average(seen_costs)
    unseen = compute_macro_average(unseen_costs)
    print(f"average cost: normal {normal:.4f}, known attack type {seen:.3f}, hidden attack type {unseen:.3f}")
    # 20% of the training set is normal, and each fold holds out a third of the attack types.
    overall = 0.2 * normal + 0.8 * (2 * seen + unseen) / 3
    print(f"overall {overall:.4f}, feature cost per record {np.mean(feature_costs):.1f}", flush=True)


def _to_matrix(table):
    return np.column_stack([column.values for column in table.columns.values()]).astype(np.float32)


def _to_data_frame(table):
    columns = {}
    for name, (values, categories) in table.columns.items():
        if categories:
            columns[name] = pd.Series(np.array(categories)[values.astype(int)], dtype=object)
        else:
            columns[name] = values
    return pd.DataFrame(columns)


def _compare_with_wittgenstein(train_table: Table, test_table: Table):
    """Compare RIPPER training on normal against attack, as wittgenstein is binary and has no costs."""
    costs = load_default_costs()
    is_train_attack = get_label_names(train_table) != "normal"
    is_test_attack = get_label_names(test_table) != "normal"
    binary_table = replace(train_table, labels=Column(is_train_attack.astype(float), ("normal", "attack")))
    settings = Settings(Method.RIPPER, cost_exponent=0)

    train_model(binary_table.take_rows(np.arange(1000)), costs, settings)  # Warm up the kernels.
    model, seconds = time_call(train_model, binary_table, costs, settings)
    is_correct = Detector(model).predict(test_table).probabilities.argmax(axis=1) == is_test_attack
    print(f"RIPPER        trains in {seconds:6.2f} s, accuracy {is_correct.mean():.4%}", flush=True)

    peer = wittgenstein.RIPPER(random_state=0)
    _, peer_seconds = time_call(peer.fit, _to_data_frame(binary_table), ~is_train_attack, pos_class=True)
    is_correct = np.array(peer.predict(_to_data_frame(test_table))) != is_test_attack
    print(f"wittgenstein  trains in {peer_seconds:6.2f} s, accuracy {is_correct.mean():.4%}")
    print(f"{peer_seconds / seconds:.0f} times as fast")


def _compare_with_random_forest(train_table, test_table):
    y_true = get_true_classes(train_table, COSTS, get_classes(train_table, COSTS))
    forest = RandomForestClassifier(random_state=0).fit(_to_matrix(train_table), y_true)
    peer_seconds = measure_best_seconds(forest.predict, _to_matrix(test_table))
    print(f"random forest predicts {len(test_table) / peer_seconds:11,.0f} records/s")
    for method in Method.CASCADE, Method.RIPPER:
        detector = Detector(train_model(train_table, COSTS, Settings(method)))
        seconds = measure_best_seconds(detector.predict, test_table)
        rate = len(test_table) / seconds
        print(f"{method:13} predicts {rate:11,.0f} records/s, {peer_seconds / seconds:.1f}x")


def compare_speed(table: Table):
    order = np.random.default_rng(0).permutation(len(table))
    train_table = table.take_rows(order[:SPEED_TRAINING_ROWS])
    test_table = table.take_rows(order[SPEED_TRAINING_ROWS : 3 * SPEED_TRAINING_ROWS])
    _compare_with_random_forest(train_table, test_table)
    _compare_with_wittgenstein(train_table, test_table)


if __name__ == "__main__":
    if sys.argv[1:] == ["validate"]:
        cross_validate(load_training_set(), Settings())
    elif sys.argv[1:] == ["speed"]:
        compare_speed(load_training_set())
    else:
        sys.exit("usage: python -m tests.benchmarks.kdd validate|speed")
