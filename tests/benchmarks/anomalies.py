"""Accuracy of the suffix tree and of n-gram lookup on ADFA-LD, and each model's cost in `cisa analyze`."""

import os
from pathlib import Path

import numpy as np

from cisa.learning.anomalies.evaluation import (
    REPORTED_FALSE_ALARM_RATES,
    compute_detection_rate,
    compute_roc_auc,
)
from cisa.learning.anomalies.profile import Examples, LabelledExamples
from cisa.learning.anomalies.sequences import SequenceProfile
from cisa.learning.anomalies.traces import infer_trace_label
from tests.benchmarks import workloads
from tests.benchmarks.timing import print_table, time_command
from tests.learning.adfa import compute_unseen_ngram_fractions, read_adfa
from tests.support import CISA, run_cli


def measure_adfa_accuracy(corpus):
    (training, _), (normal, _), (attacks, attack_files) = read_adfa(corpus)
    # The tree's parameters were tuned on the first three runs of each attack and every third normal trace.
    run_numbers = np.array([int(name.split("/")[1].rpartition("_")[2]) for name in attack_files])
    is_held_out_attack = run_numbers > 3
    is_held_out_normal = np.arange(len(normal)) % 3 > 0
    profile = SequenceProfile.fit(Examples(traces=training))
    scores_by_model = {
        "Suffix tree": [
            profile.score_examples(Examples(traces=traces)).scores for traces in (normal, attacks)
        ]
    }
    for length in range(2, 13):
        scores_by_model[f"{length}-grams"] = [
            compute_unseen_ngram_fractions(training, traces, length) for traces in (normal, attacks)
        ]
    rows = []
    for name, (normal_scores, attack_scores) in scores_by_model.items():
        auc = compute_roc_auc(normal_scores, attack_scores)
        held_out_auc = compute_roc_auc(normal_scores[is_held_out_normal], attack_scores[is_held_out_attack])
        detection_rates = [
            f"{compute_detection_rate(normal_scores, attack_scores, rate):.1%}"
            for rate in REPORTED_FALSE_ALARM_RATES
        ]
        rows.append((name, f"{auc:.3f}", *detection_rates, f"{held_out_auc:.3f}"))
    print_table(("Model", "Area", "At 1%", "At 5%", "Area, held out"), rows)

    labels = np.array(list(map(infer_trace_label, attack_files)), object)
    tuning_rows = np.flatnonzero(~is_held_out_attack)
    known_attacks = LabelledExamples(Examples(traces=attacks.take_rows(tuning_rows)), labels[tuning_rows])
    result = profile.with_known_attacks([known_attacks]).score_examples(Examples(traces=attacks))
    y_pred = result.find_nearest_attacks(np.flatnonzero(is_held_out_attack))
    y_true = labels[is_held_out_attack]
    accuracy = (y_true == y_pred).mean()
    baseline = np.unique(y_true, return_counts=True)[1].max() / len(y_pred)
    print(f"Later runs named from the first three: {accuracy:.1%}; by the commonest name: {baseline:.1%}")


def format_resource_usage(measurement):
    """Format the CPU seconds and the memory in MiB of `measurement`."""
    return [f"{value:.1f}" for value in measurement[1:3]]


def measure_analysis_cost():
    training_capture = workloads.generate_mixed_capture(1_000_000, seed=2)
    capture = workloads.generate_mixed_capture(5_000_000)
    rows = [("none", "-", *format_resource_usage(time_command([*CISA, "analyze", capture])))]
    for model_name in ("service", "sequence"):
        model_path = workloads.CACHE_DIRECTORY / f"{model_name}.json"
        config_path = workloads.CACHE_DIRECTORY / f"{model_name}.toml"
        config_path.write_text(f"[algorithms.{model_name}_anomalies]\nfile = '{model_path}'\n")
        options = ("--anomaly", f"{model_name}s", "--out", model_path)
        run_cli(
            "train", workloads.generate_mixed_capture(10_000), *options, check=True
        )  # compiles the kernels before timing
        training = time_command([*CISA, "train", training_capture, *options], repeats=1)
        analysis = time_command([*CISA, "analyze", capture, "--config", config_path])
        rows.append((f"{model_name}s", f"{training.cpu_seconds:.1f}", *format_resource_usage(analysis)))
    print_table(("Model", "Training, CPU s", "Analysis, CPU s", "MiB"), rows)


if __name__ == "__main__":
    measure_adfa_accuracy(Path(os.environ["CISA_CORPUS"]))
    measure_analysis_cost()
