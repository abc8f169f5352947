"""The nested rule classifier: its options, summary and reasons. The rules are in rule_kernels.py."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import asdict, astuple

from cisa.algorithms.contract import Algorithm, Context, Opinion, Opinions, Section, Sources
from cisa.algorithms.formatting import format_count, format_duration
from cisa.algorithms.rule_kernels import (
    IP_SCAN,
    MIN_SUSPICIOUS_FAILURES,
    RULING,
    WITHDRAWN,
    Thresholds,
    classify_sources,
)
from cisa.features.catalogue import BUILT_IN_FEATURES, view_as_rows
from cisa.features.scope import NO_ACTION, REPORT, WITHDRAW
from cisa.records import Array

Threshold = Annotated[int, Meta(ge=3, le=2048)]


class RuleOptions(Section, frozen=True):
    failed_targets: Threshold = 10
    unproven_targets: Threshold = 20
    scattered_targets: Threshold = 50


class Rules(Algorithm):
    """Finds address and port scans from the share and the spread of failed first contacts."""

    name = "rules"
    key = "source"
    classes = ("too_early", "normal", "suspicious", "unknown", "ip_scan", "port_scan", "ip_and_port_scan")
    alerts = classes[IP_SCAN:]
    modifiers = ("slow", "fast", "withdrawn")
    features = tuple(name for names in BUILT_IN_FEATURES.values() for name in names)
    nested = True
    sees_prefixes = True
    optional = False
    Options = RuleOptions
    options: RuleOptions

    def __init__(self, options: RuleOptions, context: Context) -> None:
        super().__init__(options, context)
        # For `monitor`. A label is 1 + the class index, or 0 for an unclassified slot.
        self._labels = np.zeros(context.slots, np.uint8)
        self._label_counts = np.zeros(1 + len(self.classes), np.int64)

    @property
    def min_reportable_targets(self) -> int:
        """The fewest unproven targets with which a source can be other than `too_early` or `normal`."""
        return min(MIN_SUSPICIOUS_FAILURES, *astuple(self.options))

    def judge(self, sources: Sources) -> Opinions:
        feature_rows = view_as_rows(sources.values)
        feature_rows.flags.writeable = False  # a writable array would be a second signature to compile
        rulings = np.empty(len(sources), RULING)
        classify_sources(
            feature_rows,
            np.array(sources.level),
            np.array(sources.previous["detail"]),
            Thresholds(**asdict(self.options)),
            rulings,
        )
        self._update_label_counts(sources.slots, rulings["label"] + 1)
        return Opinions(**{name: rulings[name] for name in RULING.names or ()})

    def _update_label_counts(self, slots: Array, labels: Array) -> None:
        self._label_counts -= np.bincount(self._labels[slots], minlength=len(self._label_counts))
        self._label_counts += np.bincount(labels, minlength=len(self._label_counts))
        self._labels[slots] = labels

    def forget(self, slots: Array) -> None:
        self._update_label_counts(slots, np.zeros(len(slots), np.uint8))

    def monitor(self) -> dict[str, Any]:
        counts = zip(self.classes, self._label_counts[1:].tolist(), strict=True)
        return {"classes": [{"class": name, "sources": count} for name, count in counts]}

    def explain(self, features: Mapping[str, float], opinion: Opinion) -> str:
        if opinion.label in self.alerts:
            return _explain_scan(features, opinion)
        attempts_text = format_count(features["attempts"], "attempt")
        targets_text = format_count(features["targets"], "target")
        summary = f"{attempts_text} on {targets_text}, of which {features['failed_targets']:,.0f} failed"
        if opinion.label == "normal":
            explained_count = features["failed_targets"] - features.get("unexplained_failures", math.inf)
            if explained_count > 0:
                return f"{summary}; polling or services that work elsewhere explain {explained_count:,.0f}."
            return f"{summary}."
        if opinion.label == "too_early":
            return f"{summary}: not enough to tell."
        return f"{summary}, but no scan is established."


def get_incident_actions(opinions: Array) -> Array:
    """Return REPORT, WITHDRAW or NO_ACTION for each of this classifier's stored `OPINION` rows."""
    is_scan = opinions["label"] > IP_SCAN  # a stored label is 1 + the class index
    return np.where(is_scan, REPORT, np.where(opinions["modifiers"] & WITHDRAWN, WITHDRAW, NO_ACTION))


def _explain_scan(features: Mapping[str, float], opinion: Opinion) -> str:
    targets = features["targets"]
    failed_targets = features["failed_targets"]
    if opinion.level == 4:
        services_text = format_count(features["distinct_services"], "service")
        scope = f"{services_text} on {format_count(features['distinct_hosts'], 'host')}"
    else:
        scope = f"at least {format_count(targets, 'target')}"
    if 2 * features["accepted_targets"] > targets and opinion.level == 4:
        port_count = features["unproven_ports_on_host"]
        host_count = max(features["unproven_hosts_in_blocks"], features["failed_hosts_in_block"])
        if port_count > host_count:
            outcome = f"{port_count:,.0f} ports of one host did not answer"
        else:
            outcome = f"{host_count:,.0f} neighbouring hosts did not answer"
    elif 2 * failed_targets >= targets - features["accepted_targets"]:
        outcome = f"{failed_targets / targets:.0%} of the targets refused, dropped or ignored it"
    else:
        outcome = "the input shows no answer from most of them"
    return f"Tried {scope} in {format_duration(features['span_seconds'])}; {outcome}."
