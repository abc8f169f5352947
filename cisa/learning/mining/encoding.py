"""A numeric encoding in which similar patterns are close, and the search for the nearest normal pattern.

A pattern's code has one digit for each attribute of each itemset: 0 if the itemset does not contain the
attribute, otherwise the number of the value. Hosts and source ports are numbered within the pattern, so only
their recurrence matters. The distance between two codes is a decimal fraction with one digit per attribute,
of which the flag's is the most significant.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cisa.learning.mining.audit import BIN_LABELS
from cisa.learning.mining.patterns import ENDPOINT_ATTRIBUTES, Itemset, Pattern
from cisa.records import Array

_BIN_NUMBERS = {label: number for number, label in enumerate(BIN_LABELS, 1)}
_MAX_DIGIT = 9


def normalize_endpoints(pattern: Pattern) -> tuple[Itemset, ...]:
    """Return the itemsets with each host and source port replaced by its order of appearance, as "#1"."""
    if not any(name in ENDPOINT_ATTRIBUTES for name, _ in pattern.itemsets[0] + pattern.itemsets[-1]):
        return pattern.itemsets
    seen_values: dict[str, list[str]] = defaultdict(list)

    def get_placeholder(name: str, value: str) -> str:
        if value not in seen_values[name]:
            seen_values[name].append(value)
        return f"#{seen_values[name].index(value) + 1}"

    return tuple(
        tuple(
            (name, get_placeholder(name, value) if name in ENDPOINT_ATTRIBUTES else value)
            for name, value in itemset
        )
        for itemset in pattern.itemsets
    )


def _encode_patterns(
    patterns: Sequence[Pattern], attribute_names: Sequence[str], itemset_count: int
) -> Array:
    """Return digits indexed by [attribute, pattern, itemset]: positive for bins, otherwise negative."""
    codes = np.zeros((len(attribute_names), len(patterns), itemset_count), np.int32)
    attribute_indices = {name: index for index, name in enumerate(attribute_names)}
    value_numbers = dict(_BIN_NUMBERS)
    for row, pattern in enumerate(patterns):
        for column, itemset in enumerate(normalize_endpoints(pattern)):
            for name, value in itemset:
                codes[attribute_indices[name], row, column] = value_numbers.setdefault(
                    value, -len(value_numbers)
                )
    return codes


def _compute_distance_digits(code: Array, candidate_codes: Array) -> Array:
    """Return one attribute's distance to each candidate: the bin difference, or 1 for unequal categories."""
    differences = np.abs(candidate_codes - code)
    differences = np.where((code > 0) & (candidate_codes > 0), differences, differences > 0)
    return np.asarray(np.minimum(differences.sum(axis=1), _MAX_DIGIT))


def find_nearest_patterns(
    patterns: Sequence[Pattern], normal_patterns: Sequence[Pattern], attribute_names: Sequence[str]
) -> Iterator[tuple[float, Pattern | None]]:
    """Yield for each of `patterns` the distance to the nearest normal pattern, and that pattern.

    All patterns must have the same number of itemsets. If `normal_patterns` is empty, yield the distance
    to the all-zero code, and None.
    """
    itemset_count = len(patterns[0].itemsets)
    normal_names = (
        name for pattern in normal_patterns for itemset in pattern.itemsets for name, _ in itemset
    )
    names = list(dict.fromkeys([*attribute_names, *normal_names]))
    codes = _encode_patterns([*patterns, *normal_patterns], names, itemset_count)
    if normal_patterns:
        normal_codes = codes[:, len(patterns) :]
    else:
        normal_codes = np.zeros((len(names), 1, itemset_count), np.int32)
    # Codes with a common prefix have the same candidates after it, so each prefix is compared once.
    prefix_cache: dict[bytes, tuple[int, Array]] = {}
    all_candidates = np.arange(normal_codes.shape[1])
    for code in codes[:, : len(patterns)].transpose(1, 0, 2).copy():
        distance = 0
        candidates = all_candidates
        for index in range(len(names)):
            prefix = code[: index + 1].tobytes()
            if prefix not in prefix_cache:
                digits = _compute_distance_digits(code[index], normal_codes[index, candidates])
                min_digit = int(digits.min())
                prefix_cache[prefix] = (10 * distance + min_digit, candidates[digits == min_digit])
            distance, candidates = prefix_cache[prefix]
        nearest = normal_patterns[candidates[0]] if normal_patterns else None
        yield distance / 10 ** len(names), nearest
