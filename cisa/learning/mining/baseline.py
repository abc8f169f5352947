"""The patterns of normal traffic, merged day by day until the set is stable."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cisa.errors import CisaError
from cisa.learning.mining.associations import mine_association_rules
from cisa.learning.mining.audit import Audit
from cisa.learning.mining.encoding import normalize_endpoints
from cisa.learning.mining.episodes import mine_episode_rules
from cisa.learning.mining.patterns import MAX_PATTERNS, Pattern, SearchSettings, build_limit_error
from cisa.records import DAY

MAX_NEW_PATTERN_FRACTION = 0.05  # of the patterns of a day that counts as stable
MIN_STABLE_DAYS = 2  # consecutive, because one day with little traffic does not show stability
MIN_RECORDS_PER_DAY = 500  # a day with fewer records is mined together with the next


class DayStats(NamedTuple):
    start_time: int | None
    record_count: int
    pattern_count: int
    new_pattern_count: int


@dataclass(frozen=True)
class Baseline:
    audit: Audit  # all normal records, including the days that were not mined
    patterns: list[Pattern]
    days: list[DayStats]

    @property
    def is_stable(self) -> bool:
        return _is_stable(self.days)

    @property
    def summary(self) -> str:
        duration = f"{len(self.days)} days" if len(self.days) > 1 else f"{len(self.days)} day"
        state = f"stable after {duration}" if self.is_stable else f"not yet stable after {duration}"
        return f"the baseline has {len(self.patterns):,} patterns from {len(self.audit):,} records, {state}"


def mine_patterns(audit: Audit, search: SearchSettings) -> list[Pattern]:
    """Return the episodes, if `audit` has timestamps, and the association rules."""
    episodes = [] if audit.time is None else mine_episode_rules(audit, search)
    return episodes + mine_association_rules(audit, search)


def _is_stable(days: list[DayStats]) -> bool:
    recent_days = days[1:][-MIN_STABLE_DAYS:]  # every pattern of the first day is new
    return len(recent_days) == MIN_STABLE_DAYS and all(
        day.new_pattern_count <= MAX_NEW_PATTERN_FRACTION * day.pattern_count for day in recent_days
    )


def _split_by_day(audit: Audit) -> Iterator[Audit]:
    start_rows = [0]
    if audit.time is not None:
        day_indices = (audit.time - audit.time[0]) // DAY
        for row in np.flatnonzero(np.diff(day_indices, prepend=0)).tolist():
            if min(row - start_rows[-1], len(audit) - row) >= MIN_RECORDS_PER_DAY:
                start_rows.append(row)
    return (audit.take_rows(slice(start, stop)) for start, stop in pairwise([*start_rows, len(audit)]))


def _merge_patterns(old: Pattern, new: Pattern) -> Pattern:
    """Add the occurrences, and average support and confidence weighted by occurrences."""
    occurrences = old.occurrences + new.occurrences
    weight = new.occurrences / occurrences
    return old._replace(
        occurrences=occurrences,
        support=old.support + weight * (new.support - old.support),
        confidence=old.confidence + weight * (new.confidence - old.confidence),
    )


def build_baseline(audit: Audit, search: SearchSettings) -> Baseline:
    """Mine `audit` day by day until stable, merging patterns that differ only in hosts or source ports."""
    merged: dict[object, Pattern] = {}
    days: list[DayStats] = []
    for day in _split_by_day(audit):
        try:
            patterns = mine_patterns(day, search)
        except CisaError as error:
            raise CisaError(f"in the baseline, {error}") from None
        previous_count = len(merged)
        day_keys = set()
        for pattern in patterns:
            itemsets = normalize_endpoints(pattern)
            key = (pattern.focus, itemsets)
            day_keys.add(key)
            if key in merged:
                merged[key] = _merge_patterns(merged[key], pattern)
            else:
                merged[key] = pattern._replace(itemsets=itemsets)
        if len(merged) > MAX_PATTERNS:
            raise build_limit_error("normal patterns", MAX_PATTERNS)
        start_time = None if day.time is None else int(day.time[0])
        days.append(DayStats(start_time, len(day), len(day_keys), len(merged) - previous_count))
        if _is_stable(days):
            break
    return Baseline(audit, list(merged.values()), days)
