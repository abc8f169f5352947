"""Suppression rules for known scanners. A suppressed incident is stored and shown, but raises no alert."""

import difflib
import logging
from collections.abc import Sequence

from cisa.algorithms.contract import Algorithm
from cisa.bus.messages import Finding
from cisa.config import Suppress
from cisa.incidents.scopes import FindingScope, RangeSet, parse_address_range, parse_service_ranges

log = logging.getLogger(__name__)

_MAX_DEFAULT_REASON_LENGTH = 200


def warn_about_unknown_classes(entries: Sequence[Suppress], algorithms: Sequence[Algorithm]) -> None:
    """Log each class in `entries` that none of `algorithms` declares.

    This is not an error, because a plugin may report a class that it does not declare.
    """
    declared = [name for algorithm in algorithms for name in (*algorithm.alerts, *algorithm.reports)]
    for name in dict.fromkeys(name for entry in entries for name in entry.classes):
        if name not in declared:
            nearest = difflib.get_close_matches(name.lower(), declared, n=1, cutoff=0)[0]
            log.warning(
                "suppress.classes: %r is not a known incident class; the nearest is %r", name, nearest
            )


def format_scope(entry: Suppress) -> str:
    """Describe what `entry` matches, as in `ip_scan from 10.0.0.5 on 22/tcp`."""
    parts = (("", entry.classes), ("from ", entry.sources), ("to ", entry.targets), ("on ", entry.ports))
    return " ".join(preposition + ", ".join(map(str, values)) for preposition, values in parts if values)


class _Rule:
    """One parsed `[[suppress]]` table or silence."""

    def __init__(self, entry: Suppress) -> None:
        values = map(str, (*entry.sources, *entry.targets, *entry.ports, *entry.classes))
        self.reason = entry.reason or f"matches {', '.join(values)}"[:_MAX_DEFAULT_REASON_LENGTH]
        self._classes = entry.classes
        self._sources = RangeSet(map(parse_address_range, entry.sources))
        self._targets = RangeSet(map(parse_address_range, entry.targets))
        self._services = RangeSet(part for port in entry.ports for part in parse_service_ranges(port))

    def matches_scope(self, scope: FindingScope) -> bool:
        """Return whether the rule covers all of a finding, so that it never hides a wider attack."""
        return (
            (not self._classes or scope.finding.label in self._classes)
            and (not self._sources or self._sources.contains_all(scope.sources))
            and (not self._targets or self._targets.contains_all(scope.targets))
            and (not self._services or self._services.contains_all(scope.services))
        )


class Suppressions:
    """A list of suppression rules, in order."""

    def __init__(self, entries: Sequence[Suppress] = ()) -> None:
        self._rules = [_Rule(entry) for entry in entries]

    def find_reason(self, finding: Finding) -> str | None:
        """Return the reason of the first rule that matches `finding`, or None."""
        scope = FindingScope(finding)
        return next((rule.reason for rule in self._rules if rule.matches_scope(scope)), None)
