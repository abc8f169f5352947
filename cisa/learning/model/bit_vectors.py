"""Rule lists as bit vectors, one bit per rule, and the kernels that evaluate them.

A feature's values fall into bins. Each bin has an *invalidating* vector, with zeros for the rules that
such a value excludes, and each feature has a *computing* vector, with ones for the rules that test it.
ANDing the invalidating vectors of the known values gives the *remaining* vector. A feature has to be
computed only if its computing vector intersects the remaining vector.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from cisa.compiled.kernels import inline, kernel
from cisa.records import Array

WORD_BITS = 64
ROW_CACHE_SIZE = 1024


class StageVectors(NamedTuple):
    """The bit vectors and weights of one stage. The rules of each estimator start at a word boundary."""

    feature_columns: Array  # per feature: its column in the matrix of values
    bin_offsets: Array  # per feature: its first bin; the last entry is the bin count
    bin_upper_bounds: Array  # per bin, inclusive
    invalidating: Array  # per bin and word
    computing: Array  # per feature and word
    all_rules: Array  # per word: the bits that are rules and not padding
    word_offsets: Array  # per estimator: its first word; the last entry is the word count
    estimator_weights: Array
    rule_weights: Array  # per bit
    probabilities: Array  # per bit and class


@inline
def _find_bin(vectors: StageVectors, feature: int, value: float) -> int:
    low = vectors.bin_offsets[feature]
    high = vectors.bin_offsets[feature + 1] - 1
    while low < high:
        middle = (low + high) >> 1
        if value <= vectors.bin_upper_bounds[middle]:
            high = middle
        else:
            low = middle + 1
    return low  # type: ignore[no-any-return]


@inline
def _compute_remaining_rules(vectors: StageVectors, values: Array, remaining: Array, untested: Array) -> None:
    """Set `remaining` to the rules that may still be the first match in their list.

    `values` is one row, with NaN for unknown values. `untested` receives the rules that test such a value.
    """
    word_count = len(remaining)
    for word in range(word_count):
        remaining[word] = vectors.all_rules[word]
        untested[word] = 0
    for feature in range(len(vectors.feature_columns)):
        value = values[vectors.feature_columns[feature]]
        if np.isnan(value):
            for word in range(word_count):
                untested[word] |= vectors.computing[feature, word]
        else:
            bin_index = _find_bin(vectors, feature, value)
            for word in range(word_count):
                remaining[word] &= vectors.invalidating[bin_index, word]
    for estimator in range(len(vectors.estimator_weights)):
        reachable = -1
        for word in range(vectors.word_offsets[estimator], vectors.word_offsets[estimator + 1]):
            remaining[word] &= reachable
            matched = remaining[word] & ~untested[word]
            if matched:
                remaining[word] &= matched ^ (matched - 1)  # up to and including the first match
                reachable = 0


@inline
def _find_duplicate_row(
    vectors: StageVectors, value_bits: Array, rows: Array, index: int, row_cache: Array
) -> int:
    """Return an earlier index into `rows` whose values are bitwise equal to those at `index`, or -1.

    Most rows of a flood have a duplicate. `row_cache` starts filled with -1 and stores the last index of
    each hash bucket.
    """
    row_hash = 0
    for column in vectors.feature_columns:
        row_hash = (row_hash ^ value_bits[rows[index], column] ^ (row_hash >> 29)) * 0x2545F4914F6CDD1D
    bucket = (row_hash >> 52) & (ROW_CACHE_SIZE - 1)
    candidate = row_cache[bucket]
    row_cache[bucket] = index
    differing_bits = 0
    for column in vectors.feature_columns:
        differing_bits |= value_bits[rows[index], column] ^ value_bits[rows[max(candidate, 0)], column]
    return -1 if differing_bits else candidate


@kernel
def mark_required_features(
    vectors: StageVectors,
    values: Array,
    rows: Array,
    features: Array,
    scratch: Array,
    row_cache: Array,
    out_required: Array,
) -> None:
    """Set `out_required[i, j]` to whether a remaining rule of `rows[j]` tests `features[i]`."""
    remaining = scratch[0]
    untested = scratch[1]
    value_bits = values.view(np.int64)
    for index in range(len(rows)):
        duplicate = _find_duplicate_row(vectors, value_bits, rows, index, row_cache)
        if duplicate >= 0:
            for feature_index in range(len(features)):
                out_required[feature_index, index] = out_required[feature_index, duplicate]
            continue
        _compute_remaining_rules(vectors, values[rows[index]], remaining, untested)
        for feature_index in range(len(features)):
            overlap = 0
            for word in range(len(remaining)):
                overlap |= remaining[word] & vectors.computing[features[feature_index], word]
            out_required[feature_index, index] = overlap != 0


@inline
def _sum_remaining_weights(vectors: StageVectors, estimator: int, remaining: Array) -> float:
    total = 0.0
    for word in range(vectors.word_offsets[estimator], vectors.word_offsets[estimator + 1]):
        bits = remaining[word]
        while bits:
            total += vectors.rule_weights[word * WORD_BITS + trailing_zeros(bits)]
            bits &= bits - 1
    return total


@kernel
def accumulate_votes(
    vectors: StageVectors,
    values: Array,
    rows: Array,
    scratch: Array,
    row_cache: Array,
    out_votes: Array,
    out_top_rules: Array,
) -> None:
    """Sum the weighted class probabilities of each row, and record the top contributing rule per class.

    If unknown values leave an estimator several rules, its weight is divided in proportion to their
    training weights. `out_votes` must be zeroed: plane 0 receives the sums, and plane 1 the largest
    single contributions.
    """
    remaining = scratch[0]
    untested = scratch[1]
    value_bits = values.view(np.int64)
    for index in range(len(rows)):
        duplicate = _find_duplicate_row(vectors, value_bits, rows, index, row_cache)
        if duplicate >= 0:
            for class_index in range(vectors.probabilities.shape[1]):
                out_votes[0, index, class_index] = out_votes[0, duplicate, class_index]
                out_top_rules[index, class_index] = out_top_rules[duplicate, class_index]
            continue
        _compute_remaining_rules(vectors, values[rows[index]], remaining, untested)
        for estimator in range(len(vectors.estimator_weights)):
            remaining_weight = _sum_remaining_weights(vectors, estimator, remaining)
            scale = vectors.estimator_weights[estimator] / remaining_weight
            for word in range(vectors.word_offsets[estimator], vectors.word_offsets[estimator + 1]):
                bits = remaining[word]
                while bits:
                    rule = word * WORD_BITS + trailing_zeros(bits)
                    bits &= bits - 1
                    for class_index in range(vectors.probabilities.shape[1]):
                        vote = scale * vectors.rule_weights[rule] * vectors.probabilities[rule, class_index]
                        out_votes[0, index, class_index] += vote
                        if vote > out_votes[1, index, class_index]:
                            out_votes[1, index, class_index] = vote
                            out_top_rules[index, class_index] = rule
