"""The search for the occurrences of a given pattern in audit records."""

import numpy as np

from cisa.learning.mining.audit import Audit
from cisa.learning.mining.episodes import Timeline
from cisa.learning.mining.patterns import ENDPOINT_ATTRIBUTES, Focus, Itemset, Pattern
from cisa.records import Array

_MAX_CACHED_INDICES = 1 << 25


class Matcher:
    """A cached index of `audit`. With `ignore_endpoints`, any host and source port matches a pattern."""

    def __init__(self, audit: Audit, *, ignore_endpoints: bool = False) -> None:
        self.audit = audit
        self._ignored_attributes = ENDPOINT_ATTRIBUTES if ignore_endpoints else ()
        self._timelines: dict[tuple[str, ...], Timeline] = {}
        self._cache: dict[tuple[Itemset, tuple[str, ...] | None], Array] = {}
        self._cached_index_count = 0

    def drop_ignored_items(self, itemset: Itemset) -> Itemset:
        return tuple(item for item in itemset if item[0] not in self._ignored_attributes)

    def find_matches(self, itemset: Itemset, focus: Focus | None = None) -> Array:
        """Return the rows that match `itemset` or, with a `focus`, their positions in its timeline."""
        items = self.drop_ignored_items(itemset)
        key = (items, focus.reference if focus else None)
        if key not in self._cache:
            matches = self._compute_matches(items, focus)
            self._cached_index_count += len(matches)
            if self._cached_index_count > _MAX_CACHED_INDICES:
                self._cache = {}
                self._cached_index_count = len(matches)
            self._cache[key] = matches
        return self._cache[key]

    def find_occurrences(self, pattern: Pattern) -> Array:
        """Return a matrix of record indices with one column per occurrence of `pattern`."""
        if not pattern.focus:
            items = sorted(item for itemset in pattern.itemsets for item in itemset)
            return self.find_matches(tuple(items))[None, :]
        matches = [self.find_matches(itemset, pattern.focus) for itemset in pattern.itemsets]
        return self._get_timeline(pattern.focus).find_occurrences(matches, pattern.focus.seconds)

    def get_reference_ids(self, episode: Pattern, occurrences: Array) -> Array:
        """Return an identifier of the reference attribute values of each of the `occurrences`."""
        assert episode.focus
        reference_ids: Array = self._get_timeline(episode.focus).reference_ids.take(occurrences[0])
        return reference_ids

    def _compute_matches(self, items: Itemset, focus: Focus | None) -> Array:
        if focus:
            return np.sort(self._get_timeline(focus).positions[self.find_matches(items)])
        if not items:
            return np.arange(len(self.audit))
        rows = self.find_matches(items[:-1])
        name, value = items[-1]
        attribute = self.audit.attributes.get(name)
        if attribute is None or (code := attribute.find_code(value)) is None:
            return rows[:0]
        return np.asarray(rows[attribute.codes[rows] == code])

    def _get_timeline(self, focus: Focus) -> Timeline:
        if focus.reference not in self._timelines:
            self._timelines[focus.reference] = Timeline(self.audit, focus.reference)
        return self._timelines[focus.reference]
