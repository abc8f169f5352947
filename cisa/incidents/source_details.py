"""The evidence behind a source's verdict: its targets and its verdict history."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct, field

from cisa.actors.classifiers import ClassifierSet
from cisa.addresses import format_address, format_service
from cisa.features.windows import STATE_NAMES
from cisa.incidents.verdicts import Verdict, format_time
from cisa.records import Array

MAX_TARGETS = 10
MAX_CHANGES = 30


class TargetSummary(Struct):
    """A source's attempts on one host or one service."""

    name: str
    attempts: int
    outcomes: dict[str, int]  # the number of contacts in each state


class Targets(Struct):
    """The top `MAX_TARGETS` hosts and services of a source, and their total counts in the window."""

    hosts: list[TargetSummary] = []
    services: list[TargetSummary] = []
    host_count: int = 0
    service_count: int = 0


class VerdictChange(Struct, rename={"label": "class"}):
    time: str
    algorithm: str
    label: str
    level: int
    attempts: int


class SourceDetails(Struct):
    verdict: Verdict
    targets: Targets = field(default_factory=Targets)
    history: list[VerdictChange] = []  # oldest first


def summarize_targets(contacts: Array) -> Targets:
    hosts, host_count = _rank_targets(contacts, contacts["dst_hi"], contacts["dst_lo"], format_address)
    services, service_count = _rank_targets(contacts, contacts["proto"], contacts["port"], format_service)
    return Targets(hosts, services, host_count, service_count)


def build_verdict_changes(classifiers: ClassifierSet, changes: Array) -> list[VerdictChange]:
    """Decode the last `MAX_CHANGES` rows of `changes`, skipping rows whose label is not a class."""
    rows = changes[["last_seen", "classifier_index", "label", "level", "attempts"]][-MAX_CHANGES:]
    history = []
    for timestamp, classifier_index, label, level, attempts in rows.tolist():
        actor = classifiers.entries[classifier_index].actor
        classes = actor.algorithm.classes
        if 0 < label <= len(classes):
            history.append(
                VerdictChange(format_time(timestamp), actor.name, classes[label - 1], level, attempts)
            )
    return history


def _rank_targets(
    contacts: Array, major_keys: Array, minor_keys: Array, format_name: Callable[[int, int], str]
) -> tuple[list[TargetSummary], int]:
    """Group `contacts` by the two key columns. Return the top `MAX_TARGETS` groups and the group count.

    Groups that accepted a connection rank first, since an analyst must check those. Attempts break ties.
    """
    if not len(contacts):
        return [], 0
    order = np.lexsort((minor_keys, major_keys))
    major_keys = major_keys[order]
    minor_keys = minor_keys[order]
    key_changes = (major_keys[1:] != major_keys[:-1]) | (minor_keys[1:] != minor_keys[:-1])
    group_starts = np.flatnonzero(np.append(True, key_changes))
    attempt_counts = np.add.reduceat(contacts["tries"][order].astype(np.int64), group_starts)
    one_hot_states = np.eye(len(STATE_NAMES), dtype=np.int64)[contacts["state"][order]]
    state_counts = np.add.reduceat(one_hot_states, group_starts)
    never_accepted = state_counts[:, STATE_NAMES.index("accepted")] == 0
    summaries = []
    for group in np.lexsort((-attempt_counts, never_accepted))[:MAX_TARGETS]:
        start = group_starts[group]
        name = format_name(int(major_keys[start]), int(minor_keys[start]))
        counts = zip(STATE_NAMES, state_counts[group].tolist(), strict=True)
        outcomes = {state: count for state, count in counts if count}
        summaries.append(TargetSummary(name, int(attempt_counts[group]), outcomes))
    return summaries, len(group_starts)
