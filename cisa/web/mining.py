"""The self-contained HTML report of the mined patterns and of the constructed and selected features."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cisa.errors import CisaError
from cisa.learning.mining.baseline import Baseline
from cisa.learning.mining.construction import ConstructedFeature
from cisa.learning.mining.miner import MiningResult
from cisa.learning.mining.patterns import Pattern
from cisa.learning.model.schema import Model
from cisa.web.rendering import render_template
lazy from cisa.learning.mining.auto import AutoFeatureResult

MAX_PATTERNS_PER_FOCUS = 8


class FeatureRow(NamedTuple):
    name: str
    description: str
    pattern: Pattern | None  # None if the feature came from the feature file
    state: str  # "proposed", "kept" or "not needed"


class StageRow(NamedTuple):
    rule_count: int
    feature_names: list[str]


def _build_feature_rows(
    features: Mapping[str, ConstructedFeature], auto_result: AutoFeatureResult | None
) -> list[FeatureRow]:
    if not auto_result:
        return [
            FeatureRow(name, feature.definition.description, feature.pattern, "proposed")
            for name, feature in features.items()
        ]
    source_patterns = {feature.definition: feature.pattern for feature in features.values()}
    rows = []
    for name, definition in auto_result.definitions.items():
        state = "kept" if name in auto_result.selected_definitions else "not needed"
        rows.append(FeatureRow(name, definition.description, source_patterns.get(definition), state))
    return sorted(rows, key=lambda row: row.state)


def _build_stage_rows(model: Model) -> list[StageRow]:
    return [
        StageRow(len(list(stage.iter_rules())), sorted(stage.get_feature_names(), key=str.lower))
        for stage in model.stages
    ]


def write_report(
    path: Path,
    input_name: str,
    mining_results: Sequence[MiningResult],
    baseline: Baseline | None,
    features: Mapping[str, ConstructedFeature],
    auto_result: AutoFeatureResult | None = None,
    model: Model | None = None,
) -> None:
    """Write the report to `path`. `auto_result` and `model` add the sections of `cisa train --auto`."""
    page = render_template(
        "mining.html",
        title=f"Mining {Path(input_name).name}",
        standalone=True,
        mining_results=mining_results,
        baseline=baseline,
        features=_build_feature_rows(features, auto_result),
        selection=auto_result.selection if auto_result else None,
        model=model,
        stages=_build_stage_rows(model) if model else [],
        max_patterns=MAX_PATTERNS_PER_FOCUS,
    )
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror}") from None
