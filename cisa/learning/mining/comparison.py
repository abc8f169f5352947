"""Comparison of mined patterns with the baseline, ranking, and removal of redundant patterns."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cisa.learning.mining.audit import Audit
from cisa.learning.mining.baseline import Baseline
from cisa.learning.mining.encoding import find_nearest_patterns, normalize_endpoints
from cisa.learning.mining.matching import Matcher
from cisa.learning.mining.patterns import Focus, Itemset, Pattern
from cisa.records import Array

MIN_FREQUENCY_RATIO = 5  # of an intrusion-only pattern, relative to normal traffic
_PSEUDOCOUNT = 0.5  # occurrences assumed for a pattern that normal traffic does not contain
REDUNDANCY_RATIO = 0.9  # a pattern is redundant if its count and a simpler pattern's are within this ratio


class ScoredPattern(NamedTuple):
    """A mined pattern and, if there is a baseline, its scores against it."""

    pattern: Pattern
    score: float | None = None  # the distance to `nearest`
    nearest: Pattern | None = None  # the most similar baseline pattern
    frequency_ratio: float | None = None  # its frequency divided by that in normal traffic
    baseline_peak: float = math.inf  # maximum occurrences for one normal reference, in as many records

    @property
    def formatted_metrics(self) -> dict[str, str]:
        """The text of each numeric report column, by column title."""
        metrics = {}
        if self.score is not None:
            metrics["score"] = np.format_float_positional(self.score, trim="-")
            metrics["surge"] = f"{self.frequency_ratio:,.0f}x"
        metrics["confidence"] = f"{self.pattern.confidence:.2f}"
        metrics["support"] = f"{self.pattern.support:.3f}"
        return metrics


def rank_patterns(patterns: list[ScoredPattern]) -> list[ScoredPattern]:
    """Sort episodes by focus and before association rules, then by descending occurrences."""
    foci = dict.fromkeys(scored.pattern.focus for scored in patterns)
    focus_indices = {focus: index for index, focus in enumerate(foci)}

    def get_sort_key(scored: ScoredPattern) -> tuple[object, ...]:
        pattern = scored.pattern
        return not pattern.focus, focus_indices[pattern.focus], -pattern.occurrences, pattern.itemsets

    return sorted(patterns, key=get_sort_key)


def _compute_max_run_length(sorted_values: Array) -> int:
    run_starts = np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1
    return max(int(np.diff(run_starts, prepend=0, append=len(sorted_values)).max()), 1)


def _count_normal_occurrences(pattern: Pattern, normal: Matcher, segment_length: int) -> tuple[int, float]:
    """Return the occurrences of `pattern`, and the most for one reference in `segment_length` records."""
    normal_rows = normal.find_occurrences(pattern)
    if not pattern.repeats:
        return normal_rows.shape[1], math.inf
    segment_indices = normal_rows[-1] // segment_length
    bucket_keys = normal.get_reference_ids(pattern, normal_rows) * len(normal.audit) + segment_indices
    return normal_rows.shape[1], _compute_max_run_length(bucket_keys)


def _compare_frequency(
    pattern: Pattern, sample: Matcher, normal: Matcher, normal_counts: dict[object, tuple[int, float]]
) -> tuple[float, float]:
    """Return the `frequency_ratio` and `baseline_peak` of `pattern`.

    The ratio is taken over all records or, if that is higher, for the reference with the most occurrences.
    `normal_counts` is a cache, since patterns that differ only in endpoints match the same records.
    """
    key = (pattern.focus, pattern.repeats, *map(normal.drop_ignored_items, pattern.itemsets))
    if key not in normal_counts:
        normal_counts[key] = _count_normal_occurrences(pattern, normal, len(sample.audit))
    normal_count, normal_peak = normal_counts[key]
    size_ratio = len(sample.audit) / len(normal.audit)
    overall_ratio = pattern.occurrences / (max(normal_count, _PSEUDOCOUNT) * size_ratio)
    if not pattern.repeats:
        return overall_ratio, math.inf
    baseline_peak = normal_peak * max(size_ratio, 1)
    sample_peak = _compute_max_run_length(sample.get_reference_ids(pattern, sample.find_occurrences(pattern)))
    return max(overall_ratio, sample_peak / baseline_peak), baseline_peak


def find_intrusion_only(patterns: Sequence[Pattern], audit: Audit, baseline: Baseline) -> list[ScoredPattern]:
    """Return the `patterns` that are at least `MIN_FREQUENCY_RATIO` times as frequent as in normal records.

    Comparing with the baseline's patterns is not sufficient. A pattern just below their minimum support
    would appear new, and one that every client matches occasionally would mask a client that always does.
    """
    sample = Matcher(audit)
    normal = Matcher(baseline.audit, ignore_endpoints=True)
    normal_supports = {(pattern.focus, pattern.itemsets): pattern.support for pattern in baseline.patterns}
    # Distances are defined between patterns of equal focus and length, so both sides are grouped by these.
    new_groups: dict[object, list[Pattern]] = defaultdict(list)
    normal_groups: dict[object, list[Pattern]] = defaultdict(list)
    frequencies = {}
    normal_counts: dict[object, tuple[int, float]] = {}
    for pattern in patterns:
        if not pattern.repeats:
            normal_support = normal_supports.get((pattern.focus, normalize_endpoints(pattern)), 0)
            if pattern.support < MIN_FREQUENCY_RATIO * normal_support:
                continue
        ratio, peak = _compare_frequency(pattern, sample, normal, normal_counts)
        if ratio >= MIN_FREQUENCY_RATIO:
            frequencies[pattern] = (float(ratio), float(peak))
            new_groups[pattern.focus, len(pattern.itemsets)].append(pattern)
    for pattern in baseline.patterns:
        normal_groups[pattern.focus, len(pattern.itemsets)].append(pattern)
    results = []
    for key, new_patterns in new_groups.items():
        neighbours = find_nearest_patterns(new_patterns, normal_groups[key], list(audit.attributes))
        for pattern, (distance, nearest) in zip(new_patterns, neighbours, strict=True):
            results.append(ScoredPattern(pattern, distance, nearest, *frequencies[pattern]))
    return results


def _iter_simpler_keys(
    pattern: Pattern, windows: set[float]
) -> Iterator[tuple[Focus | None, tuple[Itemset, ...]]]:
    """Yield (focus, itemsets) for `pattern` with one attribute removed, or with a shorter window."""
    focus = pattern.focus
    itemsets = pattern.itemsets
    for name, _ in itemsets[0]:
        yield focus, tuple(tuple(item for item in itemset if item[0] != name) for itemset in itemsets)
    if focus:
        for seconds in windows:
            if seconds < focus.seconds:
                yield focus._replace(seconds=seconds), itemsets


def drop_redundant_patterns(patterns: Sequence[ScoredPattern]) -> list[ScoredPattern]:
    """Drop the patterns that only add an item or window length to another, or are a prefix of an episode."""
    counts = {
        (scored.pattern.focus, scored.pattern.itemsets): scored.pattern.occurrences for scored in patterns
    }
    windows = {focus.seconds for focus, _ in counts if focus}
    prefixes = {(focus, itemsets[:-1]) for focus, itemsets in counts if len(itemsets) > 2}

    def is_redundant(pattern: Pattern) -> bool:
        if (pattern.focus, pattern.itemsets) in prefixes:
            return True
        count = pattern.occurrences
        simpler_counts = (counts[key] for key in _iter_simpler_keys(pattern, windows) if key in counts)
        return any(min(count, other) >= REDUNDANCY_RATIO * max(count, other) for other in simpler_counts)

    return [scored for scored in patterns if not is_redundant(scored.pattern)]
