"""Auto-focus: mining with each axis and reference, feature construction, and feature selection by cost."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE, BasicFeature
from cisa.features.connections.columns import Column
from cisa.features.connections.definitions import MAX_FEATURES, Definition, Definitions
from cisa.inputs.table.flows import Events
from cisa.learning.data.table import Table
from cisa.learning.data.traffic import build_traffic_table
from cisa.learning.mining.audit import build_connection_audit
from cisa.learning.mining.auto_labelling import mark_attack_records
from cisa.learning.mining.baseline import Baseline, build_baseline
from cisa.learning.mining.construction import ConstructedFeature, construct_features
from cisa.learning.mining.feature_file import FeatureEntry, filter_new_features, get_active_definitions
from cisa.learning.mining.miner import MiningResult, run_mining
from cisa.learning.mining.patterns import Pattern, SearchSettings
from cisa.learning.mining.selection import Selection, select_features
from cisa.learning.mining.taxonomy import merge_searches, plan_searches
from cisa.learning.model.costs import NORMAL, Costs
from cisa.records import Array, Records, take_rows

log = logging.getLogger(__name__)

MAX_ROWS_PER_ATTACK_CLASS = 100_000


@dataclass(frozen=True)
class Traffic:
    """The connection events of one input."""

    name: str
    events: Sequence[Events]  # retained, because the features to compute are known only after mining
    handshake_timeout: float  # seconds

    def build_connections(self) -> Records:
        return build_traffic_table(self.events, self.handshake_timeout, ())[1]

    def build_table(
        self, constructed: Definitions, row_filter: Callable[[Records], Array] | None = None
    ) -> Table:
        """Compute the catalogue's and the `constructed` features for the rows that `row_filter` selects."""
        return build_traffic_table(
            self.events, self.handshake_timeout, tuple(CATALOGUE), constructed, row_filter
        )[0]


@dataclass(frozen=True)
class AutoFeatureResult:
    """The outcome of `run_auto_focus`."""

    table: Table  # the training data, with the selected features only
    baseline: Baseline
    mining_results: list[MiningResult]
    constructed_features: dict[str, ConstructedFeature]
    definitions: Definitions  # of every constructed feature that was a candidate
    selection: Selection

    @property
    def selected_definitions(self) -> Definitions:
        """The definitions of the constructed features that were selected."""
        names = self.selection.feature_names
        return {name: self.definitions[name] for name in names if name in self.definitions}


def _build_labelled_table(
    sample: Traffic, connections: Records, labels: Column, costs: Costs, constructed: Definitions
) -> Table:
    """Compute the features of the labelled connections.

    A large attack class, such as a flood, is sampled. The window features still count all its connections.
    """
    rng = np.random.default_rng(0)
    sampled_rows = [
        rows if class_name == NORMAL else rng.permutation(rows)[:MAX_ROWS_PER_ATTACK_CLASS]
        for class_name, rows in _group_rows_by_class(labels, costs).items()
    ]
    times = np.unique(connections["time"][np.concatenate(sampled_rows)])

    def is_sampled(records: Records) -> Array:
        return np.asarray(times[np.searchsorted(times[:-1], records["time"])] == records["time"])

    labels = labels._replace(values=labels.values[is_sampled(connections)])
    table = replace(sample.build_table(constructed, is_sampled), labels=labels)
    return table.take_rows(np.flatnonzero(~np.isnan(labels.values)))


def prepend_normal_rows(table: Table, normal_table: Table) -> Table:
    """Return the rows of `normal_table`, labelled normal, followed by those of `table`.

    A feature that only one table has is dropped, because it would separate the classes by input format.
    """
    assert table.labels is not None and table.labels.categories is not None
    columns = {
        name: column._replace(values=np.concatenate([normal_table.columns[name].values, column.values]))
        for name, column in table.columns.items()
        if name in normal_table.columns
    }
    categories = tuple(dict.fromkeys([*table.labels.categories, NORMAL]))
    codes = np.concatenate([np.full(len(normal_table), categories.index(NORMAL)), table.labels.values])
    return replace(table, columns=columns, labels=Column(codes, categories))


def _label_by_patterns(
    sample: Traffic, connections: Records, attack_name: str, search: SearchSettings, baseline: Baseline
) -> tuple[Column, list[MiningResult]]:
    """Label the connections in intrusion-only patterns as `attack_name`.

    Other connections of the same sources stay unlabelled, and those of other sources are labelled normal.
    """
    audit = build_connection_audit(connections)
    result = run_mining(sample.name, audit, search, baseline)
    is_attack = mark_attack_records(result.patterns, audit, baseline)
    if not is_attack.any():
        raise CisaError(
            f"{sample.name} has no pattern that the baseline lacks; lower --support, or give --labels"
        )
    sources = audit.attributes["src_host"].codes
    is_from_attacker = np.isin(sources, sources[is_attack])
    codes = np.where(is_attack, 1, np.where(is_from_attacker, np.nan, 0))
    log.info(
        "%s",
        f"{sample.name}: {np.count_nonzero(is_attack):,} of {len(audit):,} connections take part in "
        f"intrusion-only patterns, and are learnt as {attack_name}",
    )
    return Column(codes, (NORMAL, attack_name)), [result]


def _group_rows_by_class(labels: Column, costs: Costs) -> dict[str, Array]:
    assert labels.categories is not None
    labelled_rows = np.flatnonzero(~np.isnan(labels.values))
    label_classes = np.array([costs.get_class(label) for label in labels.categories])
    row_classes = label_classes[labels.values[labelled_rows].astype(int)]
    return {str(name): labelled_rows[row_classes == name] for name in np.unique(row_classes)}


def _mine_class(
    class_name: str, connections: Records, search: SearchSettings, baseline: Baseline
) -> MiningResult:
    """Mine one attack class, without the baseline if its intrusion-only patterns yield no feature.

    Such an attack may still differ from normal traffic in degree, which validation will show.
    """
    audit = build_connection_audit(connections)
    result = run_mining(class_name, audit, search, baseline)
    return result if result.constructed_features else run_mining(class_name, audit, search, None)


def _group_candidates(
    episodes: Sequence[Pattern], definitions: Definitions, entries: Mapping[str, FeatureEntry]
) -> dict[str, list[str]]:
    """Group the feature names that are evaluated together: by focus, the feature file, and the catalogue.

    A constructed feature that is also in the feature file has the name that it has there.
    """
    names = {definition: name for name, definition in definitions.items()}
    groups = {}
    for focus in dict.fromkeys(episode.focus for episode in episodes):
        features = construct_features(episode for episode in episodes if episode.focus == focus).values()
        groups[str(focus)] = [
            names[feature.definition] for feature in features if feature.definition in names
        ]
    return groups | {"the feature file": list(entries), "the catalogue's traffic features": list(CATALOGUE)}


def _find_denominators(definitions: Definitions) -> dict[str, str]:
    """Map each percentage feature to its count feature, without which 1 of 1 equals 500 of 500."""
    names = {definition: name for name, definition in definitions.items()}
    denominators = {}
    for name, definition in definitions.items():
        if definition.operator == "percent":
            count_definition = Definition("count", definition.same, definition.seconds)
            if count_definition in names:
                denominators[name] = names[count_definition]
    return denominators


def run_auto_focus(
    sample: Traffic,
    normal: Traffic | None,
    get_labels: Callable[[Records], Column | None],
    attack_name: str,
    entries: Mapping[str, FeatureEntry],
    search: SearchSettings,
    costs: Costs,
) -> AutoFeatureResult:
    """Mine `sample`, construct features, and select those that lower the validation cost.

    If `normal` is None, the baseline is the part of `sample` that is labelled normal. If `get_labels`
    returns None, the connections in intrusion-only patterns are labelled `attack_name`.
    """
    connections = sample.build_connections()
    labels = get_labels(connections)
    rows_by_class = _group_rows_by_class(labels, costs) if labels else {}
    if not normal and NORMAL not in rows_by_class:
        raise CisaError(
            f"{sample.name}: nothing is labelled normal; give --baseline NORMAL, or --labels FILE"
        )
    normal_connections = (
        normal.build_connections() if normal else take_rows(connections, rows_by_class[NORMAL])
    )
    attack_classes = [name for name in rows_by_class if name != NORMAL] if labels else [attack_name]
    searches = plan_searches(attack_classes, search)
    baseline_search = merge_searches(searches.values(), search)
    baseline = build_baseline(build_connection_audit(normal_connections), baseline_search)
    if labels:
        results = [
            _mine_class(class_name, take_rows(connections, rows_by_class[class_name]), class_search, baseline)
            for class_name, class_search in searches.items()
        ]
    else:
        labels, results = _label_by_patterns(
            sample, connections, attack_name, searches[attack_name], baseline
        )

    episodes = [scored.pattern for result in results for scored in result.patterns if scored.pattern.focus]
    constructed = construct_features(episodes)
    definitions = get_active_definitions(entries)
    for name, feature in filter_new_features(constructed, entries).items():
        definitions[name] = feature.definition
    if len(definitions) > MAX_FEATURES:
        raise CisaError(
            f"{len(definitions)} candidate features exceed the limit of {MAX_FEATURES}; "
            "raise --support, or reject some"
        )
    table = _build_labelled_table(sample, connections, labels, costs, definitions)
    if normal:
        table = prepend_normal_rows(table, normal.build_table(definitions))

    required = [name for name, feature in CATALOGUE.items() if isinstance(feature, BasicFeature)]
    required += [name for name, entry in entries.items() if entry.status == "accepted"]
    groups = _group_candidates(episodes, definitions, entries)
    selection = select_features(table, costs, required, groups, _find_denominators(definitions))
    table = table.select_columns(selection.feature_names)
    return AutoFeatureResult(table, baseline, results, constructed, definitions, selection)
