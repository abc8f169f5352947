"""The `cisa train` command."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from cisa.cli import mining_options as mining
from cisa.cli.adapt import print_light_models
from cisa.cli.anomaly_options import AnomalyOption, FalseAlarmsOption, KnownAttacksOption
from cisa.cli.options import ConfigFile, CostsFile, LabelColumn, LabelledData, LabelsFile, Timezone, Year
from cisa.cli.printing import print_table
from cisa.errors import CisaError
from cisa.learning.mining.patterns import SearchSettings
from cisa.learning.training.settings import Base, Method, Policy, Settings
lazy from cisa.cli.anomalies import train_anomalies
lazy from cisa.cli.auto import select_auto_features, write_auto_report
lazy from cisa.cli.datasets import Dataset
lazy from cisa.features.connections.catalogue import CATALOGUE
lazy from cisa.learning.data.table import Table
lazy from cisa.learning.light.adaptation import train_light_models
lazy from cisa.learning.mining.feature_file import get_active_definitions, read_features
lazy from cisa.learning.model.costs import load_default_costs, read_costs
lazy from cisa.learning.model.schema import Model, save_model
lazy from cisa.learning.training import trainer
lazy from cisa.learning.training.retraining import attach_history


def _validate_fraction(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1:
        raise BadParameter(f"must be between 0 and 1, got {value}")
    return value


def run_training(
    data: LabelledData,
    output_file: Annotated[Path, Option("--out", metavar="MODEL", help="The model file to write.")],
    costs_file: CostsFile = None,
    labels_file: LabelsFile = None,
    label_column: LabelColumn = None,
    dropped_columns: Annotated[
        list[str] | None,
        Option("--drop", metavar="NAMES", help="Columns or features to leave out, separated by commas."),
    ] = None,
    learner: Annotated[
        Method, Option(help="RIPPER gives the shortest rules; light models can switch off.")
    ] = Settings.method,
    base: Annotated[Base, Option(help="The base learner of AdaCost.")] = Settings.base,
    rounds: Annotated[int, Option(min=1, max=100, help="Boosting rounds.")] = Settings.rounds,
    leaves: Annotated[int, Option(min=2, max=1024, help="Maximum leaves per tree.")] = Settings.leaves,
    precision: Annotated[
        float, Option(callback=_validate_fraction, help="The precision at which a cascade stage decides.")
    ] = Settings.precision,
    cost_exponent: Annotated[
        float,
        Option("--thrift", callback=_validate_fraction, help="RIPPER's feature cost exponent, 0 to 1."),
    ] = Settings.cost_exponent,
    similarity: Annotated[
        float | None,
        Option(callback=_validate_fraction, help="Cluster light models at this feature overlap, 0 to 1."),
    ] = None,
    normal_profiles: Annotated[
        bool, Option("--normal-profiles", help="Add light models of normal traffic, for unknown attacks.")
    ] = False,
    live: Annotated[bool, Option("--live", help="Use only features computable from traffic.")] = False,
    as_table: Annotated[
        bool, Option("--table", help="Use the columns of a CSV file as features, even if it is traffic.")
    ] = False,
    features_file: mining.FeaturesFile = None,
    auto: mining.Auto = False,
    baseline: mining.BaselineData = None,
    attack: mining.AttackName = None,
    report_file: mining.ReportFile = None,
    use_taxonomy: mining.UseTaxonomy = False,
    axes: mining.Axes = None,
    references: mining.References = None,
    windows: mining.Windows = None,
    support: mining.Support = SearchSettings.support,
    confidence: mining.Confidence = SearchSettings.confidence,
    anomaly: AnomalyOption = None,
    false_alarms: FalseAlarmsOption = None,
    known_attacks: KnownAttacksOption = None,
    config_file: ConfigFile = None,
    timezone: Timezone = None,
    year: Year = None,
) -> None:
    """Train a cost-sensitive detector on labelled data or, with --anomaly, a model of normal data."""
    search = mining.build_search(axes, references, windows, support, confidence, use_taxonomy=use_taxonomy)
    if not auto and (baseline or report_file or attack is not None or search != SearchSettings()):
        raise BadParameter("the mining options require --auto")
    if dropped_columns and (auto or anomaly):
        raise BadParameter("--drop cannot be combined with --auto or --anomaly")
    if similarity is not None and learner is not Method.LIGHT:
        raise BadParameter(f"--similarity requires --learner light, got --learner {learner}")
    if normal_profiles and learner is not Method.LIGHT:
        raise BadParameter(f"--normal-profiles requires --learner light, got --learner {learner}")
    inputs = (*data, costs_file, labels_file, config_file, baseline, features_file, *(known_attacks or ()))
    mining.validate_output_paths({"--out": output_file, "--html": report_file}, *inputs)
    feature_entries = read_features(features_file) if features_file else {}
    constructed = get_active_definitions(feature_entries)
    dataset = Dataset(
        data[0],
        labels_file,
        config_file,
        timezone,
        year,
        as_table,
        constructed,
        more_paths=tuple(data[1:]),
        label_column=label_column,
        dropped_columns=tuple(name for names in dropped_columns or () for name in names.split(",")),
    )
    if anomaly:
        if auto or features_file or costs_file or live:
            raise BadParameter("--anomaly cannot be combined with --auto, --features, --costs or --live")
        return train_anomalies(anomaly, dataset, known_attacks or [], false_alarms, output_file)
    if false_alarms or known_attacks:
        raise BadParameter("--false-alarms and --known-attacks require --anomaly")

    if auto:
        selection_costs = read_costs(costs_file, load_default_costs())
        selection = select_auto_features(dataset, baseline, attack, feature_entries, search, selection_costs)
        table = selection.table
        constructed = selection.selected_definitions
    else:
        table = dataset.read_labelled_rows()
    if live:
        live_names = [name for name in table.columns if name in CATALOGUE or name in constructed]
        if not live_names:
            raise CisaError(
                f"--live: no column of {dataset.name} is a feature that can be computed from traffic"
            )
        table = table.select_columns(live_names)

    costs = read_costs(costs_file, load_default_costs(kdd=table.is_kdd))
    if learner is Method.LIGHT:
        model, changes = train_light_models(
            table, costs, Policy(similarity, cost_exponent), with_normal_profiles=normal_profiles
        )
    else:
        settings = Settings(
            method=learner,
            base=base,
            rounds=rounds,
            leaves=leaves,
            precision=precision,
            cost_exponent=cost_exponent,
            # In validation with --auto, stages with only cheap features raised false alarms.
            max_false_alarm_rate=0 if auto and constructed else Settings.max_false_alarm_rate,
        )
        model = attach_history(trainer.train_model(table, costs, settings), table, settings)
    model = model.with_definitions(constructed)
    save_model(model, output_file)

    if report_file:
        write_auto_report(report_file, dataset.name, selection, model)
    _print_stages(model, table)
    if table.delays:
        _print_feature_delays(model, table)
    if model.light_models:
        print()
        print_light_models(model, [change for change in changes if change.name not in model.light_models])
    print(f"\nWrote {output_file}; `cisa export {output_file} --to text` lists its rules.")


def _print_stages(model: Model, table: Table) -> None:
    print(f"Learnt {', '.join(model.classes)} from {len(table):,} records.\n")
    rows = []
    earlier_features: set[str] = set()
    for stage_number, stage in enumerate(model.stages, 1):
        new_features = stage.get_feature_names() - earlier_features
        rule_count = len(list(stage.iter_rules()))
        rows.append((stage_number, rule_count, ", ".join(sorted(new_features)) or "-"))
        earlier_features |= new_features
    print_table(("STAGE", "RULES", "NEW FEATURES"), rows)


def _print_feature_delays(model: Model, table: Table) -> None:
    required_names = model.get_required_features()
    rows = [
        (name, int(model.features[name].level), f"{wait_ms:,.1f} ms", f"{1000 * compute_ms:.2f} us")
        for name, (wait_ms, compute_ms) in table.delays.items()
        if name in required_names
    ]
    print()
    print_table(("FEATURE", "LEVEL", "WAITING", "COMPUTING"), rows)
