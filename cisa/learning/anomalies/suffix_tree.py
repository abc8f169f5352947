"""A sparse probabilistic suffix tree: the probability of each symbol, given some of the preceding symbols.

Each node tests one earlier symbol, at a greater lag than its parent, and has a child for each frequent value
of that symbol. Skipped symbols are wildcards. A node's counts are interpolated with its parent's
probabilities (Witten-Bell smoothing), so no probability is zero.
"""

from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, field

from cisa.compiled.kernels import inline, kernel
from cisa.learning.model.schema import ModelStruct
from cisa.records import Array

START_SYMBOL = 0  # the padding before every sequence
MAX_DEPTH = 8
MAX_WILDCARDS = 2  # between two consecutive symbols that a path tests
MAX_NODES_PER_LEVEL = 50_000

type Integers = tuple[Annotated[int, Meta(ge=0, lt=1 << 31)], ...]


class TreeArrays(NamedTuple):
    """A `SuffixTree` in compressed sparse row form, for the kernels."""

    lags: Array
    child_offsets: Array  # into `contexts`; one per node, plus the end
    contexts: Array
    transition_offsets: Array  # into `symbols` and `counts`; one per node, plus the end
    symbols: Array
    counts: Array
    totals: Array  # per node: the sum of its `counts`


class SuffixTree(ModelStruct, frozen=True, dict=True):
    """The tree as parallel lists, with nodes ordered by depth, parent and context.

    A transition is a pair of a node and a symbol that followed the node's context in the training data.
    """

    alphabet_size: Annotated[int, Meta(ge=2, le=1 << 20)] = field(name="alphabet")
    # Per node: the distance from the predicted symbol back to the symbol that the node tests.
    lags: Annotated[Integers, Meta(min_length=1)] = field(name="back")
    child_counts: Integers = field(name="children")  # per node
    contexts: Integers  # per node except the root: the symbol that selects it in its parent
    transition_counts: Integers = field(name="branches")  # per node
    symbols: Integers  # per transition
    counts: Integers  # per transition

    def __post_init__(self) -> None:
        node_counts = {
            len(self.lags),
            len(self.child_counts),
            len(self.transition_counts),
            len(self.contexts) + 1,
            sum(self.child_counts) + 1,
        }
        if len(node_counts) > 1:
            raise ValueError(f"the suffix tree's lists imply different node counts: {sorted(node_counts)}")
        transition_totals = {sum(self.transition_counts), len(self.symbols), len(self.counts)}
        if len(transition_totals) > 1:
            raise ValueError(
                f"`branches`, `symbols` and `counts` imply different lengths: {sorted(transition_totals)}"
            )
        if min(self.transition_counts) < 1:
            raise ValueError(f"`branches` must be at least 1, got {min(self.transition_counts)}")

    @cached_property
    def _arrays(self) -> TreeArrays:
        transition_offsets = np.cumsum([0, *self.transition_counts])
        counts = np.array(self.counts, np.int32)
        return TreeArrays(
            lags=np.array(self.lags, np.int32),
            child_offsets=np.cumsum([0, *self.child_counts]),
            contexts=np.array(self.contexts, np.int32),
            transition_offsets=transition_offsets,
            symbols=np.array(self.symbols, np.int32),
            counts=counts,
            totals=np.add.reduceat(counts, transition_offsets[:-1], dtype=np.int64),
        )

    def compute_surprisals(self, symbols: Array, lengths: Array) -> tuple[Array, Array]:
        """Return the surprisal in bits and the transition ID of each symbol of the concatenated sequences.

        A transition ID is `node * alphabet_size + symbol`, for the deepest node that matches the context.
        """
        probabilities = np.empty(len(symbols))
        transition_ids = np.empty(len(symbols), np.int64)
        _predict_sequences(
            self._arrays,
            self.alphabet_size,
            symbols.astype(np.int32),
            lengths.astype(np.int64),
            probabilities,
            transition_ids,
        )
        return -np.log2(probabilities), transition_ids


@inline
def _binary_search(sorted_values: Array, low: int, high: int, target: int) -> int:
    """Return the index of `target` in `sorted_values` between `low` and `high` (exclusive), or -1."""
    while low < high:
        middle = (low + high) >> 1
        if sorted_values[middle] == target:
            return middle
        if sorted_values[middle] < target:
            low = middle + 1
        else:
            high = middle
    return -1


@inline
def _predict_symbol(
    tree: TreeArrays, alphabet_size: int, symbols: Array, sequence_start: int, offset: int
) -> tuple[float, int]:
    """Return the probability of `symbols[offset]` and the deepest node that matches its context."""
    probability = 1 / alphabet_size
    node = 0
    for _ in range(MAX_DEPTH + 1):
        start = tree.transition_offsets[node]
        end = tree.transition_offsets[node + 1]
        transition = _binary_search(tree.symbols, start, end, symbols[offset])
        count = tree.counts[transition] if transition >= 0 else 0
        distinct_count = end - start
        probability = (count + distinct_count * probability) / (tree.totals[node] + distinct_count)
        context_offset = offset - tree.lags[node]
        context = symbols[context_offset] if context_offset >= sequence_start else START_SYMBOL
        child = _binary_search(tree.contexts, tree.child_offsets[node], tree.child_offsets[node + 1], context)
        if child < 0:
            break
        node = child + 1
    return probability, node


@kernel
def _predict_sequences(
    tree: TreeArrays,
    alphabet_size: int,
    symbols: Array,
    lengths: Array,
    out_probabilities: Array,
    out_transition_ids: Array,
) -> None:
    start = 0
    for length in lengths:
        for offset in range(start, start + length):
            out_probabilities[offset], node = _predict_symbol(tree, alphabet_size, symbols, start, offset)
            out_transition_ids[offset] = node * alphabet_size + symbols[offset]
        start += length


class _LevelCounts(NamedTuple):
    """The transitions of all nodes at one depth."""

    transition_ids: Array  # node * alphabet_size + symbol
    counts: Array  # per transition
    probabilities: Array  # per training symbol: its leave-one-out probability


def _count_unique(keys: Array) -> tuple[Array, Array, Array]:
    """Return the sorted unique `keys`, the index of each key among them, and their counts."""
    if keys.max() > 4 * len(keys):  # too sparse for `bincount`
        return np.unique(keys, return_inverse=True, return_counts=True)
    counts = np.bincount(keys)
    unique_keys = np.flatnonzero(counts)
    return unique_keys, (np.cumsum(counts > 0) - 1)[keys], counts[unique_keys]


def _count_transitions(
    nodes: Array, symbols: Array, parent_probabilities: Array, alphabet_size: int
) -> _LevelCounts:
    """Count the transitions of one level. The three arrays have one element per training symbol."""
    transition_ids, transition_indices, counts = _count_unique(nodes * alphabet_size + symbols)
    totals = np.bincount(nodes)[nodes]
    distinct_counts = np.bincount(transition_ids // alphabet_size)[nodes]
    smoothed_counts = counts[transition_indices] - 1 + distinct_counts * parent_probabilities
    return _LevelCounts(transition_ids, counts, smoothed_counts / (totals - 1 + distinct_counts))


def build_suffix_tree(symbols: Array, lengths: Array, alphabet_size: int) -> SuffixTree:
    """Build a tree level by level. Each node gets the lag that maximises its leave-one-out likelihood."""
    # These four arrays have one element per training symbol that reaches the current level.
    offsets = np.arange(len(symbols))
    sequence_starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    nodes = np.zeros_like(offsets)
    probabilities = np.full(len(offsets), 1 / alphabet_size)
    lags = np.zeros(1, np.int64)  # per node of the current level; its parent's lag until its own is chosen

    def compute_child_keys(node_lags: Array) -> Array:
        context_offsets = offsets - node_lags[nodes]
        is_in_sequence = context_offsets >= sequence_starts
        contexts = np.where(is_in_sequence, symbols[np.maximum(context_offsets, 0)], START_SYMBOL)
        return np.asarray(nodes * alphabet_size + contexts)

    def compute_log_likelihoods(node_lags: Array) -> Array:
        child_nodes = _count_unique(compute_child_keys(node_lags))[1]
        child_level = _count_transitions(child_nodes, symbols[offsets], probabilities, alphabet_size)
        return np.bincount(nodes, np.log(child_level.probabilities)).round(6)

    levels = []
    for depth in range(MAX_DEPTH + 1):
        transition_ids, counts, probabilities = _count_transitions(
            nodes, symbols[offsets], probabilities, alphabet_size
        )
        child_keys = np.zeros(0, np.int64)
        if depth < MAX_DEPTH:
            likelihoods = [compute_log_likelihoods(lags + 1 + gap) for gap in range(MAX_WILDCARDS + 1)]
            lags = lags + 1 + np.argmax(likelihoods, axis=0)
            child_keys, child_indices, child_sizes = _count_unique(compute_child_keys(lags))
            # Retain at most MAX_NODES_PER_LEVEL of the largest children, and none that has only one symbol.
            is_retained = child_sizes > np.sort(child_sizes)[:-MAX_NODES_PER_LEVEL].max(initial=1)
            child_keys = child_keys[is_retained]
            reaches_child = is_retained[child_indices]
            offsets = offsets[reaches_child]
            sequence_starts = sequence_starts[reaches_child]
            probabilities = probabilities[reaches_child]
            nodes = (np.cumsum(is_retained) - 1)[child_indices[reaches_child]]
        parents, contexts = np.divmod(child_keys, alphabet_size)
        transition_nodes, transition_symbols = np.divmod(transition_ids, alphabet_size)
        child_counts = np.bincount(parents, minlength=len(lags))
        transition_counts = np.bincount(transition_nodes)
        # In the order of the fields of `SuffixTree`.
        levels.append((lags, child_counts, contexts, transition_counts, transition_symbols, counts))
        if not len(child_keys):
            break
        lags = lags[parents]
    fields = (tuple(np.concatenate(arrays).tolist()) for arrays in zip(*levels, strict=True))
    return SuffixTree(alphabet_size, *fields)
