"""The implementation of `cisa train`, `predict` and `evaluate` for anomaly models."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from typer import BadParameter

from cisa.cli.datasets import Dataset
from cisa.cli.printing import print_json_lines, print_table
from cisa.learning.anomalies.evaluation import evaluate_anomaly_model
from cisa.learning.anomalies.model import PROFILE_CLASSES, load_anomaly_model, train_anomaly_model
from cisa.learning.anomalies.profile import Examples, LabelledExamples
from cisa.learning.anomalies.traces import contains_traces, infer_trace_label, read_traces
from cisa.learning.model.costs import NORMAL, load_default_costs
from cisa.learning.model.schema import save_model
from cisa.offline.connections import get_connection_columns

UNSCORED_CLASS = "unknown"
# The default rate is lower for connection records, because they are far more numerous than traces.
DEFAULT_FALSE_ALARM_RATES = {"traces": 0.01, "records": 0.001}


def _sanitize_label(label: str) -> str:
    return "".join(character if character.isprintable() else " " for character in label[:200]) or "attack"


def _read_examples(
    dataset: Dataset, *, labelled: bool = True, is_attack: bool = False
) -> tuple[LabelledExamples, list[str]]:
    """Read `dataset`, and return its examples and, if they are traces, their file names.

    Unlabelled data is labelled normal or, with `is_attack`, by the name of its file or directory.
    """
    path = Path(dataset.name)
    if dataset.name != "-" and contains_traces(path):
        if dataset.more_paths:
            raise BadParameter(f"traces must be in one file or directory, got {len(dataset.paths)} paths")
        traces, file_names = read_traces(path)
        labels = [_sanitize_label(infer_trace_label(name, is_attack=is_attack)) for name in file_names]
        return LabelledExamples(Examples(traces=traces), np.array(labels, object)), file_names
    table, connections = dataset.read_rows(labelled=labelled)
    examples = Examples(table=table) if connections is None else Examples(connections)
    if table.labels is None:
        label = _sanitize_label(path.name.partition(".")[0]) if is_attack else NORMAL
        return LabelledExamples(examples, np.full(len(table), label, object)), []
    costs = load_default_costs(kdd=table.is_kdd)
    label_codes, raw_labels = table.labels
    label_names = [NORMAL if costs.get_class(name) == NORMAL else name for name in raw_labels or ()]
    # A missing label gets index -1, which selects the empty string.
    label_indices = np.nan_to_num(label_codes, nan=-1).astype(int)
    return LabelledExamples(examples, np.array([*label_names, ""], object)[label_indices]), []


def _read_datasets(dataset: Dataset, attack_paths: list[str]) -> list[LabelledExamples]:
    """Read `dataset`, then each of `attack_paths` with the same reader options."""
    datasets = [_read_examples(dataset)[0]]
    for attack_path in attack_paths:
        attack_dataset = dataset.with_path(attack_path)
        datasets.append(_read_examples(attack_dataset, is_attack=True)[0])
    return datasets


def train_anomalies(
    profile_tag: str,
    dataset: Dataset,
    attack_paths: list[str],
    false_alarm_rate: float | None,
    output_path: Path,
) -> None:
    if profile_tag not in PROFILE_CLASSES:
        raise BadParameter(
            f"must be one of {', '.join(PROFILE_CLASSES)}; got {profile_tag!r}", param_hint="--anomaly"
        )
    datasets = _read_datasets(dataset, attack_paths)
    unit = "records" if datasets[0].examples.traces is None else "traces"
    model = train_anomaly_model(
        PROFILE_CLASSES[profile_tag], datasets, false_alarm_rate or DEFAULT_FALSE_ALARM_RATES[unit]
    )
    save_model(model, output_path)
    calibration = model.calibration
    print(f"Learnt from {calibration.record_count:,} normal {unit} of {len(datasets[0].labels):,}.")
    print(model.profile.format_summary())
    print(f"Threshold {calibration.threshold:.2f}, for {100 * calibration.false_alarm_rate:g}% false alarms.")
    print(f"\nWrote {output_path}.")


def _get_identifiers(examples: Examples, file_names: list[str]) -> Iterable[dict[str, Any]]:
    """Return the JSON fields that identify each example. The rows of a table have none."""
    if examples.connections is not None:
        return get_connection_columns(examples.connections).iter_rows(named=True)
    if file_names:
        return [{"file": file_name} for file_name in file_names]
    return [{}] * len(examples)


def predict_anomalies(model_file: Path, dataset: Dataset, as_json: bool) -> None:
    model = load_anomaly_model(model_file)
    data, file_names = _read_examples(dataset, labelled=False)
    result = model.profile.score_examples(data.examples)
    threshold = model.calibration.threshold
    classes = np.where(np.isnan(result.scores), UNSCORED_CLASS, NORMAL).astype(object)
    alarm_rows = np.flatnonzero(result.scores > threshold)
    classes[alarm_rows] = result.find_nearest_attacks(alarm_rows)
    if not as_json:
        print("\n".join(classes))
        return

    def iter_predictions() -> Iterator[dict[str, Any]]:
        rows = zip(_get_identifiers(data.examples, file_names), classes, result.scores.tolist(), strict=True)
        for row, (identifier, class_name, score) in enumerate(rows):
            fields = {"class": class_name, "score": round(score, 4), "threshold": round(threshold, 4)}
            if score > threshold:
                fields["reason"] = f"It {result.explain(row)}."
            yield identifier | fields

    print_json_lines(iter_predictions())


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def evaluate_anomalies(model_file: Path, dataset: Dataset, attack_paths: list[str], as_json: bool) -> None:
    result = evaluate_anomaly_model(load_anomaly_model(model_file), _read_datasets(dataset, attack_paths))
    if as_json:
        print_json_lines([result])
        return
    rows = [
        ("normal records", f"{result.normal:,}"),
        ("attacks", f"{sum(attack.records for attack in result.attacks):,}"),
        ("not judged", "{normal:,} normal, {attacks:,} attacks".format_map(result.not_judged)),
        (
            "area under the ROC curve",
            "-" if result.area_under_roc is None else f"{result.area_under_roc:.3f}",
        ),
    ]
    for false_alarm_rate, detection_rate in result.detection_at.items():
        rows.append((f"detection at {false_alarm_rate:.0%} false alarms", _format_percentage(detection_rate)))
    threshold_text = f"at the threshold of {result.threshold:.2f}"
    rows.append((f"false alarms {threshold_text}", _format_percentage(result.false_alarms)))
    rows.append((f"detection {threshold_text}", _format_percentage(result.detection)))
    print_table(("MEASURE", "VALUE"), rows)
    if result.attacks:
        print()
        counts = ((attack.name, attack.records, attack.detected, attack.named) for attack in result.attacks)
        print_table(("ATTACK", "RECORDS", "DETECTED", "NAMED"), counts)
