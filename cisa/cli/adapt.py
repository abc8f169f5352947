"""The `cisa adapt` command."""

from typing import Annotated

from typer import BadParameter, Option

from cisa.cli.options import (
    ConfigFile,
    CostsFile,
    LabelColumn,
    LabelledData,
    LabelsFile,
    ModelFile,
    Timezone,
    Year,
)
from cisa.cli.printing import print_table
from cisa.learning.training.settings import MAX_BATCHES, MAX_RETIRED_MODELS, Eviction
lazy from cisa.cli.datasets import Dataset
lazy from cisa.learning.light.adaptation import Change, adapt_model
lazy from cisa.learning.light.history import decode_history
lazy from cisa.learning.model.costs import read_costs
lazy from cisa.learning.model.schema import Model, load_model, save_model
lazy from cisa.learning.training.retraining import decode_training_history, retrain_model


def run_adaptation(
    model_file: ModelFile,
    data: LabelledData,
    costs_file: CostsFile = None,
    labels_file: LabelsFile = None,
    label_column: LabelColumn = None,
    period: Annotated[
        int | None, Option(min=1, max=MAX_BATCHES, help="Batches in a period. Initially 7.")
    ] = None,
    max_idle_batches: Annotated[
        int | None,
        Option("--patience", min=1, max=MAX_BATCHES, help="Batches that a model may be idle. Initially 30."),
    ] = None,
    bin_size: Annotated[
        int | None,
        Option(min=0, max=MAX_RETIRED_MODELS, help="Maximum number of retired models. Initially 32."),
    ] = None,
    eviction: Annotated[
        Eviction | None, Option(help="Eviction policy for retired models. Initially score.")
    ] = None,
    config_file: ConfigFile = None,
    timezone: Timezone = None,
    year: Year = None,
) -> None:
    """Update a model from a new batch of labelled data. The file stores the options."""
    model = load_model(model_file)
    options = {"period": period, "patience": max_idle_batches, "bin_size": bin_size, "eviction": eviction}
    policy_overrides = {name: value for name, value in options.items() if value is not None}
    if not model.light_models and policy_overrides.keys() - {"period"}:
        raise BadParameter(
            f"--patience, --bin-size and --eviction require light models, but the learner is {model.learner}"
        )
    history = decode_history(model) if model.light_models else decode_training_history(model)
    costs = read_costs(costs_file, model.costs)
    dataset = Dataset(
        data[0],
        labels_file,
        config_file,
        timezone,
        year,
        more_paths=tuple(data[1:]),
        label_column=label_column,
    )
    table = dataset.read_labelled_rows(model)
    if model.light_models:
        model, changes = adapt_model(model, table, costs, **policy_overrides)
    else:
        model = retrain_model(model, table, costs, period)
    save_model(model, model_file)
    print(f"Batch {history.batch_count + 1}: {len(table):,} records.\n")
    if model.light_models:
        print_light_models(model, changes)
    else:
        print(f"Learnt {', '.join(model.classes)} from the batch and the stored examples.")
    print(f"\nUpdated {model_file}; a daemon runs it from its next reload.")


def print_light_models(model: Model, changes: list[Change]) -> None:
    """Print a table of `changes`, if there are any, and a table of the active light models."""
    if changes:
        print_table(("MODEL", "CHANGE", "REASON"), changes)
        print()
    tested_features = model.get_tested_features()
    rows = (
        (
            name,
            ", ".join(light_model.attacks),
            int(model.features[name].level),
            f"{model.features[name].cost:,.1f}",
            "on" if name in tested_features else "off",
            ", ".join(sorted(light_model.get_feature_names())),
        )
        for name, light_model in model.light_models.items()
    )
    print_table(("MODEL", "ATTACKS", "LEVEL", "COST", "SWITCH", "FEATURES"), rows)
