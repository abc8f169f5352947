"""The `cisa mine` command."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option
lazy import msgspec

from cisa.cli.mining_options import (
    Axes,
    BaselineData,
    Confidence,
    References,
    ReportFile,
    Support,
    Windows,
    build_search,
    validate_output_paths,
)
from cisa.cli.options import AsJson, ConfigFile, Data, Timezone, Year
from cisa.cli.printing import print_json_lines, print_table
from cisa.errors import CisaError
from cisa.learning.mining.patterns import SearchSettings
lazy from cisa.cli.audits import read_audit
lazy from cisa.cli.datasets import Dataset
lazy from cisa.learning.mining.baseline import Baseline, build_baseline
lazy from cisa.learning.mining.comparison import ScoredPattern
lazy from cisa.learning.mining.construction import ConstructedFeature
lazy from cisa.learning.mining.feature_file import append_features
lazy from cisa.learning.mining.miner import MiningResult, run_mining
lazy from cisa.web.mining import write_report

log = logging.getLogger(__name__)

MAX_PATTERNS_PER_FOCUS = 5  # in the text output, unless --all is given


def mine_patterns(
    data: Data,
    baseline_data: BaselineData = None,
    as_json: AsJson = False,
    include_all: Annotated[
        bool, Option("--all", help="List every pattern, including redundant ones.")
    ] = False,
    use_packets: Annotated[bool, Option("--packets", help="Mine packets instead of connections.")] = False,
    features_file: Annotated[
        Path | None, Option("--features", metavar="FILE", help="Add the constructed features to this file.")
    ] = None,
    report_file: ReportFile = None,
    axes: Axes = None,
    references: References = None,
    windows: Windows = None,
    support: Support = SearchSettings.support,
    confidence: Confidence = SearchSettings.confidence,
    config_file: ConfigFile = None,
    timezone: Timezone = None,
    year: Year = None,
) -> None:
    """Find frequent patterns, or those that normal traffic lacks, and build features from them."""
    search = build_search(axes, references, windows, support, confidence)
    if use_packets and features_file:
        raise BadParameter("features are built from connections", param_hint="--features with --packets")
    validate_output_paths(
        {"--features": features_file, "--html": report_file}, data, baseline_data, config_file
    )
    audit = read_audit(Dataset(data, None, config_file, timezone, year), use_packets=use_packets)
    if audit.time is None:
        log.info("%s is a table without times and hosts, so it has association rules only", data)
    baseline = None
    if baseline_data:
        normal_audit = read_audit(
            Dataset(baseline_data, None, config_file, timezone, year), use_packets=use_packets
        )
        if (normal_audit.time is None) != (audit.time is None):
            raise CisaError(f"{data} and --baseline {baseline_data} must both be traffic, or both be tables")
        baseline = build_baseline(normal_audit, search)
        log.info("%s", baseline.summary)
    result = run_mining(data, audit, search, baseline)
    features = {} if use_packets else result.constructed_features
    if as_json:
        patterns = result.patterns if include_all else result.nonredundant_patterns
        print_json_lines(map(_serialize_pattern, patterns))
        print_json_lines(_serialize_features(features))
    else:
        _print_patterns(result, baseline, include_all)
        if features:
            print()
            rows = ((name, feature.definition.description) for name, feature in features.items())
            print_table(("FEATURE", "MEANING"), rows)
    if report_file:
        write_report(report_file, data, [result], baseline, features)
    if features_file:
        added_count = append_features(features_file, features)
        log.info("%s", f"{added_count} features added to {features_file}")


def _serialize_pattern(scored: ScoredPattern) -> dict[str, Any]:
    pattern = scored.pattern
    focus = pattern.focus
    fields: dict[str, Any] = {
        "kind": "episode" if focus else "association",
        "pattern": str(pattern),
        "left": [dict(itemset) for itemset in pattern.itemsets[:-1]],
        "right": dict(pattern.itemsets[-1]),
        "confidence": round(pattern.confidence, 6),
        "support": round(pattern.support, 8),
        "occurrences": pattern.occurrences,
    }
    if focus:
        fields |= {"axis": focus.axis, "reference": focus.reference, "window": focus.seconds}
    if scored.frequency_ratio is not None:
        nearest = str(scored.nearest) if scored.nearest else None
        fields |= {"score": scored.score, "nearest": nearest, "surge": round(scored.frequency_ratio, 1)}
    return fields


def _serialize_features(features: dict[str, ConstructedFeature]) -> Iterator[dict[str, Any]]:
    for name, (definition, pattern) in features.items():
        fields = msgspec.to_builtins(definition)
        yield {
            "kind": "feature",
            "name": name,
            **fields,
            "meaning": definition.description,
            "from": str(pattern),
        }


def _print_patterns(result: MiningResult, baseline: Baseline | None, include_all: bool) -> None:
    comparison = f"; normal traffic lacks {len(result.patterns):,} of them" if baseline else ""
    print(f"{result.mined_count:,} patterns in {result.record_count:,} records{comparison}.")
    for focus, group in result.group_by_focus(include_redundant=include_all).items():
        displayed = group if include_all else group[:MAX_PATTERNS_PER_FOCUS]
        title = f"Episodes with {focus}" if focus else "Association rules"
        if len(displayed) < len(group):
            title += f" ({len(displayed)} of {len(group):,})"
        print(f"\n{title}")
        header = (*map(str.upper, displayed[0].formatted_metrics), "PATTERN")
        print_table(header, ((*scored.formatted_metrics.values(), scored.pattern) for scored in displayed))
