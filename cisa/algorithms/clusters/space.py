"""The clustering's feature space. Its scales are fixed, so no source affects another's coordinates."""

import numpy as np

from cisa.algorithms.contract import Sources
from cisa.algorithms.formatting import format_count, format_duration
from cisa.records import Array

RATIO_FEATURES = ("failure_share", "hosts_per_attempt", "services_per_attempt")
# Count features use a logarithmic scale from 1 to these upper bounds.
COUNT_UPPER_BOUNDS = {
    "distinct_hosts": 4096,
    "distinct_services": 4096,
    "max_rate": 10_000,
    "span_seconds": 1_000_000,
    "attempts": 1_000_000,  # the assignment kernels require this to be the last coordinate
}
FEATURES = (*RATIO_FEATURES, *COUNT_UPPER_BOUNDS)
QUANTIZATION_STEPS = 255  # a coordinate is stored in one byte

_LOG_CEILINGS = np.log(np.array(list(COUNT_UPPER_BOUNDS.values()), np.float32))
_MULTI_TARGET_THRESHOLD = 2.5  # hosts or services
_MIN_REPORTED_ATTEMPTS_PER_SECOND = 5
_FAILURE_DESCRIPTIONS = (
    "seldom seen to fail",
    "sometimes failing",
    "often failing",
    "mostly failing",
    "failing",
)


def scale_features(matrix: Array) -> Array:
    """Convert rows of `FEATURES` to coordinates from 0 to 1. A feature that is not computed yet becomes 0."""
    values = np.fmax(matrix, 0)
    counts = values[:, len(RATIO_FEATURES) :]
    counts[:] = np.log(np.maximum(counts, 1)) / _LOG_CEILINGS
    coordinates: Array = np.minimum(values, 1)
    return coordinates


def encode_points(sources: Sources) -> Array:
    """Return a row of quantised coordinates per source."""
    return np.ascontiguousarray(scale_features(sources.matrix(FEATURES)) * QUANTIZATION_STEPS + 0.5, np.uint8)


def build_attempts_table() -> Array:
    """Return the attempt count for each quantised value of the `attempts` coordinate."""
    return np.rint(COUNT_UPPER_BOUNDS["attempts"] ** np.linspace(0, 1, QUANTIZATION_STEPS + 1)).astype(
        np.int64
    )


def format_profile(coordinates: Array) -> str:
    """Describe the behaviour of a source at `coordinates`, which range from 0 to 1."""
    features = dict(zip(FEATURES, coordinates.tolist(), strict=True))
    for name, ceiling in COUNT_UPPER_BOUNDS.items():
        features[name] = ceiling ** features[name]
    host_count = features["distinct_hosts"]
    service_count = features["distinct_services"]
    rate = features["max_rate"]
    scope_text = {
        (False, False): "Keeps to a target or two",
        (True, False): "Moves across hosts",
        (False, True): "Moves across ports",
        (True, True): "Moves across hosts and ports",
    }[host_count >= _MULTI_TARGET_THRESHOLD, service_count >= _MULTI_TARGET_THRESHOLD]
    failure_text = _FAILURE_DESCRIPTIONS[round(features["failure_share"] * (len(_FAILURE_DESCRIPTIONS) - 1))]
    rate_text = f", up to {rate:,.0f} a second" if rate >= _MIN_REPORTED_ATTEMPTS_PER_SECOND else ""
    return (
        f"{scope_text}, {failure_text}: about {format_count(features['attempts'], 'attempt')} on "
        f"{format_count(service_count, 'service')} of {format_count(host_count, 'host')} "
        f"in {format_duration(features['span_seconds'])}{rate_text}"
    )
