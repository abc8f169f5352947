"""Encoding and scoring of KDD-format records. Scales are fixed, so records are encoded independently."""

import zlib
from collections.abc import Iterator

import numpy as np
import polars as pl

from cisa.algorithms.curiosity.layers import AgentParameters, create_agent_state, present_batch
from cisa.learning.data.kdd import CATEGORICAL_FEATURES, FEATURES
from cisa.records import Array

NUMERIC_FEATURES = tuple(name for name in FEATURES if name not in CATEGORICAL_FEATURES)
BITS_PER_SYMBOL = 32
OBSERVATION_WIDTH = len(NUMERIC_FEATURES) + BITS_PER_SYMBOL * len(CATEGORICAL_FEATURES)

_MAX_VALUE = 1e18
_BATCH_SIZE = 1 << 14


def _scale_numeric_column(column: pl.Series) -> Array:
    values = np.fmax(column.to_numpy(), 0)
    if column.name.endswith("_rate"):
        return np.asarray(2 * np.minimum(values, 1))
    # Counts and sizes vary widely in normal traffic, whereas one failed login or root shell is significant.
    if column.name.endswith("count"):
        weight = 0.25
    elif column.name.endswith(("bytes", "duration")):
        weight = 0.5
    else:
        weight = 2
    return np.asarray(weight * np.log1p(np.minimum(values, _MAX_VALUE)))


def _encode_symbolic_column(column: pl.Series) -> Array:
    """Encode each symbol as the bits of its CRC-32, which needs no vocabulary.

    The Euclidean distance between any two symbols is about 2.
    """
    symbols = column.unique()
    checksums = np.array([zlib.crc32(symbol.encode()) for symbol in symbols])
    codes = ((checksums[:, None] >> np.arange(BITS_PER_SYMBOL) & 1) - 0.5) / 2
    symbol_indices = column.cast(pl.Enum(symbols)).to_physical().to_numpy()
    return np.take(codes.astype(np.float32), symbol_indices, axis=0)


def iter_observations(records: pl.DataFrame) -> Iterator[Array]:
    """Yield batches with one row of `OBSERVATION_WIDTH` floats per record."""
    for batch in records.iter_slices(_BATCH_SIZE):
        numeric = np.array([_scale_numeric_column(batch[name]) for name in NUMERIC_FEATURES], np.float32).T
        symbolic = [_encode_symbolic_column(batch[name]) for name in CATEGORICAL_FEATURES]
        observations = np.empty((len(batch), OBSERVATION_WIDTH), np.float32)
        yield np.concatenate([numeric, *symbolic], axis=1, out=observations)


def score_records(records: pl.DataFrame, parameters: AgentParameters) -> Array:
    """Present `records` in order to a new agent, and return the curiosity score of each."""
    agent = create_agent_state(parameters, OBSERVATION_WIDTH)
    scores = np.empty(len(records))
    offset = 0
    for batch in iter_observations(records):
        present_batch(parameters, agent, batch, scores[offset:])
        offset += len(batch)
    return scores


def compute_distance_to_previous(records: pl.DataFrame) -> Array:
    """Return each record's distance to its predecessor: a baseline score that involves no learning."""
    previous = np.zeros((1, OBSERVATION_WIDTH), np.float32)
    distances = [np.empty(0)]
    for batch in iter_observations(records):
        distances.append(np.linalg.norm(np.diff(batch, axis=0, prepend=previous), axis=1))
        previous = batch[-1:]
    return np.concatenate(distances)
