"""A reader for the ADFA-LD traces, and the n-gram lookup that is the baseline for the suffix tree."""

import numpy as np

from cisa.learning.anomalies.traces import read_traces


def read_adfa(corpus):
    """Return (traces, file names) for the training, validation and attack sets."""
    root = corpus / "ADFA-LD.zip/ADFA-LD"
    return [read_traces(root / f"{subset}_Data_Master") for subset in ("Training", "Validation", "Attack")]


def hash_ngrams(traces, length):
    """Return the hash and the trace index of each n-gram of `length` that lies within one trace."""
    call_numbers = np.array(traces.vocabulary, np.int64)[traces.symbols]
    trace_indices = traces.trace_indices
    ngram_count = len(call_numbers) - length + 1
    hashes = np.zeros(ngram_count, np.int64)
    for offset in range(length):
        hashes = hashes * 1_000_003 + call_numbers[offset : offset + ngram_count]
    is_within_trace = trace_indices[:ngram_count] == trace_indices[length - 1 :]
    return hashes[is_within_trace], trace_indices[:ngram_count][is_within_trace]


def compute_unseen_ngram_fractions(training_traces, traces, length):
    """Return, for each of `traces`, the fraction of its n-grams that do not occur in `training_traces`."""
    training_hashes = np.unique(hash_ngrams(training_traces, length)[0])
    hashes, trace_indices = hash_ngrams(traces, length)
    is_unseen = training_hashes[np.searchsorted(training_hashes, hashes) % len(training_hashes)] != hashes
    return np.bincount(trace_indices, is_unseen) / np.bincount(trace_indices)
