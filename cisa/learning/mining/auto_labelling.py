"""Labelling of an unlabelled sample: the attack is the set of records in intrusion-only patterns."""

from collections.abc import Sequence

import numpy as np

from cisa.learning.mining.audit import Audit
from cisa.learning.mining.baseline import Baseline
from cisa.learning.mining.comparison import MIN_FREQUENCY_RATIO, ScoredPattern
from cisa.learning.mining.matching import Matcher
from cisa.learning.mining.patterns import ENDPOINT_ATTRIBUTES, Itemset, Pattern
from cisa.records import Array


def _has_source_reference(pattern: Pattern) -> bool:
    return pattern.focus is not None and "src_host" in pattern.focus.reference


def _has_endpoint_item(pattern: Pattern) -> bool:
    return any(name in ENDPOINT_ATTRIBUTES for itemset in pattern.itemsets for name, _ in itemset)


def _get_specificity_key(scored: ScoredPattern) -> tuple[float, ...]:
    """Return a sort key that orders per-source patterns first, then more items, then shorter windows."""
    pattern = scored.pattern
    item_count = sum(map(len, pattern.itemsets))
    window_seconds = pattern.focus.seconds if pattern.focus else 0
    return not _has_source_reference(pattern), -item_count, window_seconds


def _select_labelling_patterns(patterns: Sequence[ScoredPattern]) -> list[ScoredPattern]:
    """Return the repeating episodes, or else all episodes, or else the rules without an endpoint item.

    Repeating episodes are preferred because the others also match unrelated concurrent records.
    """
    return (
        [scored for scored in patterns if scored.pattern.repeats]
        or [scored for scored in patterns if scored.pattern.focus]
        or [scored for scored in patterns if not _has_endpoint_item(scored.pattern)]
    )


def _find_anomalous_rows(scored: ScoredPattern, sample: Matcher, normal: Matcher) -> Array:
    """Return the rows of the pattern's occurrences, except references and itemsets of normal frequency."""
    pattern = scored.pattern
    rows = sample.find_occurrences(pattern)

    def is_overrepresented(itemset: Itemset) -> bool:
        normal_support = len(normal.find_matches(itemset)) / len(normal.audit)
        return len(sample.find_matches(itemset)) >= MIN_FREQUENCY_RATIO * normal_support * len(sample.audit)

    if pattern.repeats:
        reference_ids = sample.get_reference_ids(pattern, rows)
        is_above_peak = (
            np.bincount(reference_ids)[reference_ids] >= MIN_FREQUENCY_RATIO * scored.baseline_peak
        )
        normal_count = normal.find_occurrences(pattern).shape[1]
        is_frequent_overall = pattern.support >= MIN_FREQUENCY_RATIO * normal_count / len(normal.audit)
        if is_frequent_overall and is_above_peak.mean() < 0.5:
            return rows
        return rows[:, is_above_peak]
    if pattern.focus:
        return rows[[is_overrepresented(itemset) for itemset in pattern.itemsets]]
    return rows


def mark_attack_records(patterns: Sequence[ScoredPattern], audit: Audit, baseline: Baseline) -> Array:
    """Return a mask of the records in `audit` that belong to the intrusion-only `patterns`.

    Per-source patterns are applied first. Any other pattern is skipped if more than half of its records
    are already marked, because the remainder is likely to come from the victim's legitimate clients.
    """
    sample = Matcher(audit)
    normal = Matcher(baseline.audit, ignore_endpoints=True)
    is_attack = np.zeros(len(audit), np.bool_)
    for scored in sorted(_select_labelling_patterns(patterns), key=_get_specificity_key):
        rows = _find_anomalous_rows(scored, sample, normal)
        if _has_source_reference(scored.pattern) or 2 * np.count_nonzero(is_attack[rows]) <= rows.size:
            is_attack[rows] = True
    return is_attack
