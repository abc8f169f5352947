"""The mining step of `cisa train --auto`."""

import logging
from collections.abc import Mapping
from pathlib import Path

from cisa.cli.audits import read_events
from cisa.cli.datasets import Dataset
from cisa.cli.printing import print_table
from cisa.config import load_config
from cisa.errors import CisaError
from cisa.features.connections.columns import Column
from cisa.learning.mining.auto import AutoFeatureResult, Traffic, run_auto_focus
from cisa.learning.mining.feature_file import FeatureEntry
from cisa.learning.mining.patterns import SearchSettings
from cisa.learning.model.costs import NORMAL, Costs
from cisa.learning.model.schema import Model
from cisa.records import Records, RecordType
lazy from cisa.web.mining import write_report

log = logging.getLogger(__name__)

DEFAULT_ATTACK_NAME = "attack"
MAX_ATTACK_NAME_LENGTH = 200


def _read_traffic(dataset: Dataset) -> Traffic:
    if dataset.get_feature_file_layouts():
        raise CisaError(f"{dataset.name}: --auto needs traffic, but this is a table of precomputed features")
    return Traffic(dataset.name, list(read_events(dataset)), load_config(dataset.config_file).answer_seconds)


def select_auto_features(
    dataset: Dataset,
    baseline_path: str | None,
    requested_attack_name: str | None,
    entries: Mapping[str, FeatureEntry],
    search: SearchSettings,
    costs: Costs,
) -> AutoFeatureResult:
    """Mine `dataset`, select constructed features, and print a summary."""

    def get_labels(connections: Records) -> Column | None:
        has_log_records = bool((connections["form"] >= RecordType.LOGGED).any())
        labels = dataset.read_labels(connections, use_log_labels=has_log_records)
        if labels and requested_attack_name is not None:
            raise CisaError(
                f"--attack names the class of an unlabelled sample, but {dataset.name} has labels;"
                " omit it, or rename the labels under [categories] in --costs"
            )
        return labels

    attack_name = DEFAULT_ATTACK_NAME if requested_attack_name is None else requested_attack_name
    is_valid_name = 0 < len(attack_name) <= MAX_ATTACK_NAME_LENGTH and attack_name.isprintable()
    if not is_valid_name or costs.get_class(attack_name) == NORMAL:
        raise CisaError(
            f"--attack must be a name of up to {MAX_ATTACK_NAME_LENGTH} characters "
            f"that does not mean normal, got {attack_name!r}"
        )
    sample = _read_traffic(dataset)
    normal = _read_traffic(dataset.with_path(baseline_path)) if baseline_path else None
    result = run_auto_focus(sample, normal, get_labels, attack_name, entries, search, costs)
    log.info("%s", result.baseline.summary)
    _print_summary(result)
    return result


def write_auto_report(path: Path, input_name: str, result: AutoFeatureResult, model: Model) -> None:
    """Write the HTML report of `result` and the trained `model` to `path`."""
    write_report(
        path, input_name, result.mining_results, result.baseline, result.constructed_features, result, model
    )


def _print_summary(result: AutoFeatureResult) -> None:
    selection = result.selection
    pattern_count = sum(len(mining_result.patterns) for mining_result in result.mining_results)
    print(f"Built {len(result.constructed_features)} features from {pattern_count:,} patterns.")
    print(
        f"Validation cost: {selection.initial_cost:.3g} at the start, "
        f"{selection.final_cost:.3g} at the end.\n"
    )
    if result.selected_definitions:
        print_table(
            ("KEPT", "MEANING"),
            ((name, definition.description) for name, definition in result.selected_definitions.items()),
        )
        print()
