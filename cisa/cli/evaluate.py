"""The `cisa evaluate` command."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from typer import BadParameter
lazy import msgspec

from cisa.cli.anomaly_options import KnownAttacksOption
from cisa.cli.options import (
    AsJson,
    ConfigFile,
    CostsFile,
    LabelColumn,
    LabelledData,
    LabelsFile,
    ModelFile,
    Timezone,
    Year,
)
from cisa.cli.printing import print_json_lines, print_table
lazy from cisa.cli.anomalies import evaluate_anomalies
lazy from cisa.cli.datasets import Dataset
lazy from cisa.cli.reading import FileReader
lazy from cisa.config import load_config
lazy from cisa.incidents.incident import Incident
lazy from cisa.inputs.files import STDIN
lazy from cisa.learning.data.labels import get_label_masks
lazy from cisa.learning.model.costs import format_names, read_costs
lazy from cisa.learning.model.schema import detects_anomalies, load_model
lazy from cisa.learning.training import evaluation
lazy from cisa.offline.analysis import Analysis
lazy from cisa.offline.impact import AlertLoad, Impact, measure_impact

_MODEL_ALGORITHM = "model"


def run_evaluation(
    model_file: ModelFile,
    data: LabelledData,
    costs_file: CostsFile = None,
    labels_file: LabelsFile = None,
    label_column: LabelColumn = None,
    known_attacks: KnownAttacksOption = None,
    as_json: AsJson = False,
    config_file: ConfigFile = None,
    timezone: Timezone = None,
    year: Year = None,
) -> None:
    """Score a model on labelled data and compare it with a plain decision tree."""
    dataset = Dataset(
        data[0],
        labels_file,
        config_file,
        timezone,
        year,
        more_paths=tuple(data[1:]),
        label_column=label_column,
    )
    if detects_anomalies(model_file):
        return evaluate_anomalies(model_file, dataset, known_attacks or [], as_json)
    if known_attacks:
        raise BadParameter(f"--known-attacks requires an anomaly model, but {model_file} is an attack model")
    model = load_model(model_file)
    costs = read_costs(costs_file, model.costs)
    table, connections = dataset.read_rows(model, labelled=True)
    result = evaluation.evaluate_model(model, dataset.select_labelled_rows(table), costs)
    impact = None
    if connections is not None and table.labels and STDIN not in dataset.paths:
        incidents = _collect_incidents(dataset, model_file, costs_file)
        impact = measure_impact(
            incidents, _MODEL_ALGORITHM, connections, *get_label_masks(table.labels, costs)
        )
    if as_json:
        print_json_lines([asdict(result) | {"impact": impact}])
        return
    _print_confusion_matrix(result)
    _print_comparison(result)
    _print_cost_summary(result)
    if impact:
        _print_impact(impact)


def _collect_incidents(dataset: Dataset, model_file: Path, costs_file: Path | None) -> list[Incident]:
    """Analyse `dataset` with the configured algorithms and `model_file`, as the daemon would."""
    config = load_config(dataset.config_file)
    model_options = {"file": str(model_file), "costs": costs_file and str(costs_file)}
    config = msgspec.structs.replace(config, algorithms=config.algorithms | {_MODEL_ALGORITHM: model_options})
    reader = FileReader(dataset.paths, config, dataset.timezone, dataset.year)
    analysis = Analysis(config)
    analysis.run(reader.iter_batches(), reader.stats)
    return list(analysis.report.incidents.values())


def _print_impact(impact: Impact) -> None:
    loads = {
        "this model": impact.model,
        "other algorithms": impact.other_algorithms,
        "together": impact.combined,
    }
    formatters: dict[str, Callable[[AlertLoad], str]] = {
        "incidents": lambda load: f"{load.incidents:,}",
        "incidents a day": lambda load: f"{load.incidents_per_day:,.1f}",
        "sources flagged": lambda load: f"{load.sources_flagged:,}",
        f"attackers found, of {impact.attackers:,}": lambda load: f"{load.attackers_found:,}",
        f"benign hosts accused, of {impact.benign_hosts:,}": lambda load: f"{load.benign_hosts_flagged:,}",
    }
    print(f"\nIncidents on this traffic, which spans {24 * impact.days:,.2f} hours.\n")
    print_table(
        ("", *loads), [(name, *map(formatter, loads.values())) for name, formatter in formatters.items()]
    )
    if impact.model.benign_examples:
        print(f"\nBenign hosts that the model accuses include {', '.join(impact.model.benign_examples)}.")


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _print_confusion_matrix(result: evaluation.Evaluation) -> None:
    score = result.model
    print(f"Confusion matrix of {result.records:,} records: a row per true class, a column per prediction.\n")
    predicted = slice(len(result.classes) - len(result.unknown_classes))
    rows = []
    for class_name, counts, recall in zip(result.classes, score.confusion, score.recall, strict=True):
        rows.append((class_name, *(f"{count:,}" for count in counts[predicted]), _format_percent(recall)))
    rows.append(("precision", *map(_format_percent, score.precision[predicted]), ""))
    print_table(("", *result.classes[predicted], "recall"), rows)
    if result.unknown_classes:
        print(
            f"\n{sum(result.unknown_classes.values()):,} records have a class that the model lacks,"
            f" and count as errors: {format_names(result.unknown_classes)}."
        )


def _print_comparison(result: evaluation.Evaluation) -> None:
    scores = {"this model": result.model}
    if result.plain_tree:
        scores["plain decision tree"] = result.plain_tree
    formatters: dict[str, Callable[[evaluation.Score], str]] = {
        "average cost": lambda score: f"{score.average_cost:.4f}",
        "cumulative cost": lambda score: f"{score.cumulative_cost:,.0f}",
        "feature cost per record": lambda score: f"{score.feature_cost:,.1f}",
        "feature cost saved": lambda score: _format_percent(score.feature_cost_saved),
        "accuracy": lambda score: _format_percent(score.accuracy),
    }
    rows = [(metric, *map(formatter, scores.values())) for metric, formatter in formatters.items()]
    for class_index, class_name in enumerate(result.classes):
        recalls = [_format_percent(score.recall[class_index]) for score in scores.values()]
        rows.append((f"recall of {class_name}", *recalls))
    print()
    print_table(("", *scores), rows)


def _print_cost_summary(result: evaluation.Evaluation) -> None:
    stage_percentages = ", ".join(
        _format_percent(count / result.records) for count in result.decided_by_stage
    )
    unscheduled_cost = result.unscheduled_feature_cost
    saved_fraction = 1 - result.model.feature_cost / unscheduled_cost if unscheduled_cost else 0
    print(f"\nWithout detection, the average cost is {result.cost_without_detection:.4f}.")
    print(f"Share decided by each stage: {stage_percentages}.")
    print(
        f"Scheduling saves {saved_fraction:.1%} of the feature cost of plain evaluation"
        f" ({unscheduled_cost:,.1f} per record)."
    )
    print(f"Records on which the two disagree: {result.disagreements:,}.")
