"""Locate and compare the samples that are described in `1/README.md`."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import polars as pl

from cisa.bus import wire
from cisa.records import RECORD

SAMPLE_DIRECTORY = Path(__file__).parent / "1"
ARROW_MAGIC = b"ARROW1"
CLUSTER_SCANNER_ADDRESS = "192.0.2.1"
CLUSTER_SCANNER_PARTITION = 5


def read_json(name):
    return json.loads((SAMPLE_DIRECTORY / name).read_text())


def read_checkpoint(path):
    """Decode every part of a checkpoint file into a dictionary keyed by part name."""
    with zipfile.ZipFile(path) as archive:
        return {
            name: wire.decode_state(archive.read(name)) for name in archive.namelist() if name != "version"
        }


def read_continuation(daemon_samples, name):
    """Decode the input that follows the checkpoint for the algorithm or input called `name`."""
    continuation = wire.decode_state((daemon_samples / "continuations" / name).read_bytes())
    if isinstance(continuation, dict):
        return {key: _convert_records(value) for key, value in continuation.items()}
    return _convert_records(continuation)


def _convert_records(value):
    """Give decoded records the dtype `RECORD` itself. Numba treats a decoded copy of it as another type."""
    if isinstance(value, np.ndarray) and value.dtype == RECORD:
        return np.frombuffer(bytearray(value.tobytes()), RECORD)
    return value


def normalize_state(state):
    """Convert saved state to values that `==` can compare, ignoring struct padding and Arrow metadata."""
    match state:
        case dict():
            return {key: normalize_state(value) for key, value in state.items()}
        case list() | tuple():
            return [normalize_state(item) for item in state]
        case np.ndarray() if state.dtype.names:
            return {name: normalize_state(state[name]) for name in state.dtype.names}
        case np.ndarray():
            return state.dtype.str, state.shape, state.tobytes()
        case bytes() if state.startswith(ARROW_MAGIC):
            return pl.read_ipc(io.BytesIO(state)).to_dict(as_series=False)
    return state


def assert_contains(actual, expected, path="value"):
    """Assert that `actual` equals `expected`, except that its dictionaries may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} has no key {key!r}, only {list(actual)}"
            assert_contains(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} is {actual!r}, expected {expected!r}"
        for index, item in enumerate(expected):
            assert_contains(actual[index], item, f"{path}[{index}]")
    else:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"
