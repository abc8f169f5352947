"""A suffix-tree anomaly profile of system-call traces, or of the first packets of connections."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from msgspec import Meta, field
from msgspec.structs import replace

from cisa.errors import CisaError
from cisa.features.connections.services import SERVICES, get_service_codes
from cisa.inputs.table.opening import SYMBOL_BITS, SYMBOL_NAMES, unpack_symbols
from cisa.learning.anomalies.profile import (
    ANOMALY,
    Examples,
    LabelledExamples,
    Profile,
    ScoreResult,
    get_non_failed_mask,
)
from cisa.learning.anomalies.suffix_tree import START_SYMBOL, SuffixTree, build_suffix_tree
from cisa.learning.anomalies.traces import Traces
from cisa.learning.model.schema import ModelStruct, Name, UnitInterval
from cisa.records import Array

MAX_TRAINING_SYMBOLS = 1_000_000  # with more, training uses a random sample of the sequences
MAX_ATTACKS = 64
MAX_SIGNATURE_SIZE = 10_000  # non-zero components per attack
_EXPLAINED_CONTEXT_LENGTH = 3  # symbols shown before the one with the highest surprisal

# Each symbol includes the service, so that every context is specific to a service.
_PACKET_VOCABULARY = tuple(
    f"{service} {SYMBOL_NAMES.get(code)}" for service in SERVICES for code in range(1 << SYMBOL_BITS)
)

type Unit = Literal["system calls", "packets"]


class AttackSignature(ModelStruct, frozen=True):
    """A sparse unit vector over the tree's transition IDs that represents the traces of a known attack."""

    # In ascending order.
    transition_ids: Annotated[tuple[Annotated[int, Meta(ge=0, lt=1 << 62)], ...], Meta(min_length=1)] = field(
        name="places"
    )
    weights: tuple[UnitInterval, ...]

    def __post_init__(self) -> None:
        if len(self.transition_ids) != len(self.weights):
            raise ValueError(f"expected {len(self.transition_ids)} `weights`, got {len(self.weights)}")


def _extract_traces(examples: Examples) -> tuple[Unit, Traces]:
    if examples.traces is not None:
        return "system calls", examples.traces
    if examples.connections is None:
        raise CisaError("a table of features contains no sequences; use captures or trace files")
    connections = examples.connections
    packet_codes = unpack_symbols(np.where(get_non_failed_mask(connections), connections["opening"], 0))
    symbols = packet_codes + (get_service_codes(connections).astype(np.int64) << SYMBOL_BITS)[:, None]
    lengths = np.count_nonzero(packet_codes, axis=1)
    return "packets", Traces(_PACKET_VOCABULARY, symbols[packet_codes > 0], lengths)


def _vectorize_traces(
    trace_indices: Array, transition_ids: Array, surprisals: Array
) -> tuple[Array, Array, Array]:
    """Convert per-symbol arrays to one sparse unit vector per trace.

    A component is the square root of the fraction of the trace's surprisal that occurs at one transition.
    Return the trace index, transition ID and value of each component.
    """
    unique_ids, id_indices = np.unique(transition_ids, return_inverse=True)
    pairs, pair_indices = np.unique(trace_indices * len(unique_ids) + id_indices, return_inverse=True)
    trace_totals = np.maximum(np.bincount(trace_indices, surprisals), 1e-9)
    fractions = np.bincount(pair_indices, surprisals / trace_totals[trace_indices])
    return pairs // len(unique_ids), unique_ids[pairs % len(unique_ids)], np.sqrt(fractions)


def _build_signature(vectors: list[tuple[Array, Array]]) -> AttackSignature:
    """Sum `vectors` of (transition IDs, weights), retain the largest components, and normalise them."""
    transition_ids, weights = map(np.concatenate, zip(*vectors, strict=True))
    transition_ids, id_indices = np.unique(transition_ids, return_inverse=True)
    weights = np.bincount(id_indices, weights)
    retained = np.sort(np.argsort(-weights, kind="stable")[:MAX_SIGNATURE_SIZE])
    weights = weights[retained] / max(float(np.linalg.norm(weights[retained])), 1e-9)
    return AttackSignature(tuple(transition_ids[retained].tolist()), tuple(weights.round(6).tolist()))


class SequenceProfile(Profile, frozen=True, tag="sequences"):
    unit: Unit
    # The tokens of symbol 1 and up. The symbol after the last represents every token not listed here.
    vocabulary: tuple[Name, ...] = field(name="words")
    tree: SuffixTree
    attacks: Annotated[dict[Name, AttackSignature], Meta(max_length=MAX_ATTACKS)] = field(
        default_factory=dict
    )

    @classmethod
    def fit(cls, normal_examples: Examples) -> Self:
        unit, traces = _extract_traces(normal_examples)
        if not len(traces.symbols):
            raise CisaError(
                "no sequences: training requires a capture of answered connections, or trace files"
            )
        if len(traces.symbols) > MAX_TRAINING_SYMBOLS:
            order = np.random.default_rng(0).permutation(len(traces))
            sample_size = np.searchsorted(np.cumsum(traces.lengths[order]), MAX_TRAINING_SYMBOLS) + 1
            traces = traces.take_rows(order[:sample_size])
        # The last sampled trace can be arbitrarily long, so truncate it.
        used_codes, symbols = np.unique(traces.symbols[: 2 * MAX_TRAINING_SYMBOLS], return_inverse=True)
        lengths = np.diff(np.minimum(np.cumsum(traces.lengths), len(symbols)), prepend=0)
        vocabulary = tuple(traces.vocabulary[code] for code in used_codes)
        tree = build_suffix_tree(symbols + START_SYMBOL + 1, lengths, len(vocabulary) + 2)
        return cls(unit, vocabulary, tree)

    def score_examples(self, examples: Examples) -> ScoreResult:
        """Score in bits: the total surprisal of a connection's few packets, or the mean per system call."""
        traces, surprisals, transition_ids = self._compute_surprisals(examples)
        totals = np.bincount(traces.trace_indices, surprisals, len(traces))
        scores = totals / np.maximum(traces.lengths, 1) if self.unit == "system calls" else totals
        starts = traces.start_offsets
        ends = starts + traces.lengths

        def find_nearest_attacks(rows: Array) -> list[str]:
            if not self.attacks or not len(rows):
                return [ANOMALY] * len(rows)
            offsets = np.concatenate([np.arange(starts[row], ends[row]) for row in rows])
            trace_indices = np.repeat(np.arange(len(rows)), traces.lengths[rows])
            vectors = _vectorize_traces(trace_indices, transition_ids[offsets], surprisals[offsets])
            return self._match_signatures(len(rows), *vectors)

        def explain(row: int) -> str:
            start = starts[row]
            peak_offset = start + surprisals[start : ends[row]].argmax()
            context_start = max(start, peak_offset - _EXPLAINED_CONTEXT_LENGTH)
            context = [traces.vocabulary[code] for code in traces.symbols[context_start:peak_offset]]
            token = traces.vocabulary[traces.symbols[peak_offset]]
            context_text = f"after [{', '.join(context)}]" if context else "at its start"
            (attack,) = find_nearest_attacks(np.array([row]))
            attack_text = "" if attack == ANOMALY else f", and the nearest known attack is {attack}"
            return f"has an unlikely sequence of {self.unit}, above all [{token}] {context_text}{attack_text}"

        return ScoreResult(np.where(traces.lengths > 0, scores, np.nan), explain, find_nearest_attacks)

    def with_known_attacks(self, attacks: Sequence[LabelledExamples]) -> Self:
        vectors_by_attack = defaultdict(list)
        trace_counts = Counter[str]()
        for examples, labels in attacks:
            traces, surprisals, transition_ids = self._compute_surprisals(examples)
            trace_indices, transition_ids, weights = _vectorize_traces(
                traces.trace_indices, transition_ids, surprisals
            )
            trace_counts.update(labels[traces.lengths > 0])
            for name, _ in trace_counts.most_common(MAX_ATTACKS):
                mask = (labels == name)[trace_indices]
                vectors_by_attack[name].append((transition_ids[mask], weights[mask]))
        names = sorted(name for name, _ in trace_counts.most_common(MAX_ATTACKS))
        return replace(self, attacks={name: _build_signature(vectors_by_attack[name]) for name in names})

    def format_summary(self) -> str:
        node_count = len(self.tree.lags)
        attacks_text = f"; it can name {', '.join(self.attacks)}" if self.attacks else ""
        token_count = len(self.vocabulary)
        return f"A tree of {node_count:,} nodes over {token_count:,} kinds of {self.unit}{attacks_text}."

    @cached_property
    def _signature_arrays(self) -> list[tuple[Array, Array]]:
        return [
            (np.array(signature.transition_ids), np.array(signature.weights))
            for signature in self.attacks.values()
        ]

    def _compute_surprisals(self, examples: Examples) -> tuple[Traces, Array, Array]:
        """Return the traces of `examples`, and the surprisal and transition ID of each of their symbols."""
        unit, traces = _extract_traces(examples)
        if unit != self.unit:
            raise CisaError(f"the model was trained on sequences of {self.unit}, but the input has {unit}")
        symbol_by_token = {token: symbol for symbol, token in enumerate(self.vocabulary, START_SYMBOL + 1)}
        unknown_symbol = len(symbol_by_token) + 1
        symbols = np.array(
            [symbol_by_token.get(token, unknown_symbol) for token in traces.vocabulary], np.int32
        )
        surprisals, transition_ids = self.tree.compute_surprisals(symbols[traces.symbols], traces.lengths)
        return traces, surprisals, transition_ids

    def _match_signatures(
        self, trace_count: int, trace_indices: Array, transition_ids: Array, weights: Array
    ) -> list[str]:
        """Return the attack with the highest cosine similarity to each vector from `_vectorize_traces`."""
        # The first entry selects `ANOMALY` for a trace that overlaps no signature.
        similarities: list[Array] = [np.zeros(trace_count)]
        for signature_ids, signature_weights in self._signature_arrays:
            indices = np.searchsorted(signature_ids, transition_ids).clip(max=len(signature_ids) - 1)
            is_match = signature_ids[indices] == transition_ids
            products = np.where(is_match, weights * signature_weights[indices], 0)
            similarities.append(np.bincount(trace_indices, products, trace_count))
        names = [ANOMALY, *self.attacks]
        return [names[index] for index in np.argmax(similarities, axis=0)]
