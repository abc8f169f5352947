"""The features of a connection: KDD's basic and traffic features, under KDD's names."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cisa.features.connections.columns import Column, Level
from cisa.features.connections.history import WINDOW_COUNTS, ConnectionHistory, Window
from cisa.features.connections.services import SERVICES, get_service_codes
from cisa.records import (
    HAS_DURATION,
    HAS_VOLUME,
    ICMP,
    ICMPV6,
    SECOND,
    TCP,
    UDP,
    Array,
    Outcome,
    Records,
    RecordType,
    take_rows,
)

PROTOCOLS = {TCP: "tcp", UDP: "udp", ICMP: "icmp", ICMPV6: "icmp"}
FLAGS = {
    Outcome.UNKNOWN: "OTH",
    Outcome.PERMITTED: "OTH",
    Outcome.REFUSED: "REJ",
    Outcome.UNANSWERED: "S0",
    Outcome.DROPPED: "S0",
    Outcome.HALF_OPEN: "S1",
    Outcome.ACCEPTED: "SF",
}


WINDOWS = {
    "host_time": Window(by_host=True, duration=2 * SECOND, max_connections=511),
    "service_time": Window(by_host=False, duration=2 * SECOND, max_connections=511),
    "host": Window(by_host=True, duration=0, max_connections=255),
    "service": Window(by_host=False, duration=0, max_connections=255),
}


class BasicFeature(NamedTuple):
    """A feature that depends on one connection only."""

    level: Level
    get_values: Callable[[Records], Array]
    categories: tuple[str, ...] | None = None
    required_flags: int = 0  # the value is NaN for a record whose `marks` has none of these

    def compute_column(self, records: Records) -> Column:
        values = self.get_values(records).astype(float)
        if self.required_flags:
            values[records["marks"] & self.required_flags == 0] = np.nan
        return Column(values, self.categories)


class TrafficFeature(NamedTuple):
    """A feature computed over a window of recent connections.

    If `field` is "all", the value is the number of connections. Otherwise it is the fraction of them that
    `field` counts, rounded to two decimals as in the KDD data.
    """

    window: str  # a key of `WINDOWS`
    field: str  # a field of `WINDOW_COUNTS`
    level: Level = Level.WINDOW


def _compute_land(records: Records) -> Array:
    """Return whether each record has the same address and port at both ends, as in the LAND attack."""
    is_equal = [records[f"src_{part}"] == records[f"dst_{part}"] for part in ("hi", "lo", "port")]
    return np.asarray(np.all(is_equal, axis=0))


def _build_field_getter(name: str) -> Callable[[Records], Array]:
    return lambda records: records[name]


def _build_packet_field_getter(name: str) -> Callable[[Records], Array]:
    """Return a getter for a field that only packet captures provide. It gives NaN for other records."""
    return lambda records: np.where(records["form"] == RecordType.PACKET, records[name], np.nan)


def _build_categorical_feature(level: Level, field: str, names: Mapping[Any, str]) -> BasicFeature:
    """Return a feature that maps the one-byte `field` through `names`. Other values map to "other"."""
    categories = tuple(dict.fromkeys(["other", *names.values()]))
    codes = np.array([categories.index(names.get(value, "other")) for value in range(256)])
    return BasicFeature(level, lambda records: codes[records[field]], categories)


CATALOGUE: dict[str, BasicFeature | TrafficFeature] = {
    "protocol_type": _build_categorical_feature(Level.FIRST_PACKET, "proto", PROTOCOLS),
    "service": BasicFeature(Level.FIRST_PACKET, get_service_codes, SERVICES),
    "land": BasicFeature(Level.FIRST_PACKET, _compute_land),
    "flag": _build_categorical_feature(Level.CONNECTION, "outcome", FLAGS),
    "duration": BasicFeature(
        Level.CONNECTION, lambda records: np.floor(records["duration"]), required_flags=HAS_DURATION
    ),
    "src_bytes": BasicFeature(Level.CONNECTION, _build_field_getter("src_bytes"), required_flags=HAS_VOLUME),
    "dst_bytes": BasicFeature(Level.CONNECTION, _build_field_getter("dst_bytes"), required_flags=HAS_VOLUME),
    "wrong_fragment": BasicFeature(Level.CONNECTION, _build_packet_field_getter("wrong_fragments")),
    "urgent": BasicFeature(Level.CONNECTION, _build_packet_field_getter("urgent")),
    "count": TrafficFeature("host_time", "all"),
    "serror_rate": TrafficFeature("host_time", "serror"),
    "rerror_rate": TrafficFeature("host_time", "rerror"),
    "same_srv_rate": TrafficFeature("host_time", "alike"),
    "diff_srv_rate": TrafficFeature("host_time", "unlike"),
    "srv_count": TrafficFeature("service_time", "all"),
    "srv_serror_rate": TrafficFeature("service_time", "serror"),
    "srv_rerror_rate": TrafficFeature("service_time", "rerror"),
    "srv_diff_host_rate": TrafficFeature("service_time", "unlike"),
    "dst_host_count": TrafficFeature("host", "all"),
    "dst_host_serror_rate": TrafficFeature("host", "serror"),
    "dst_host_rerror_rate": TrafficFeature("host", "rerror"),
    "dst_host_same_srv_rate": TrafficFeature("host", "alike"),
    "dst_host_diff_srv_rate": TrafficFeature("host", "unlike"),
    "dst_host_same_src_port_rate": TrafficFeature("host", "same_src_port"),
    "dst_host_srv_count": TrafficFeature("service", "all"),
    "dst_host_srv_serror_rate": TrafficFeature("service", "serror"),
    "dst_host_srv_rerror_rate": TrafficFeature("service", "rerror"),
    "dst_host_srv_diff_host_rate": TrafficFeature("service", "unlike"),
}


class ConnectionFeatures:
    """A `FeatureSource` over connections. It is valid only until the next append to `history`."""

    def __init__(self, records: Records, history: ConnectionHistory) -> None:
        self.records = records
        self.history = history
        self._count_cache: dict[str, tuple[Array, Array]] = {}  # by window: the counts and a validity mask

    def __len__(self) -> int:
        return len(self.records)

    def fetch_column(self, name: str, rows: Array) -> Column:
        feature = CATALOGUE[name]
        if isinstance(feature, BasicFeature):
            return feature.compute_column(take_rows(self.records, rows))
        counts = self._get_window_counts(feature.window, rows)
        total = np.where(counts["all"] > 0, counts["all"], np.nan)
        if feature.field == "all":
            return Column(total)
        return Column(np.floor(100.0 * counts[feature.field] / total + 0.5) / 100)

    def _get_window_counts(self, window: str, rows: Array) -> Array:
        """Return `WINDOW_COUNTS` for `rows`. They are cached, so a window's features share one traversal."""
        if window not in self._count_cache:
            self._count_cache[window] = np.zeros(len(self), WINDOW_COUNTS), np.zeros(len(self), np.bool_)
        counts, is_cached = self._count_cache[window]
        missing_rows = rows[~is_cached[rows]]
        counts[missing_rows] = self.history.count_windows(
            take_rows(self.records, missing_rows), WINDOWS[window]
        )
        is_cached[missing_rows] = True
        return take_rows(counts, rows)
