"""Audit records, the input of the miners: a timestamp and one categorical code per attribute."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cisa.addresses import format_address, split_address
from cisa.features.connections.catalogue import CATALOGUE, FLAGS, BasicFeature
from cisa.features.connections.columns import Column
from cisa.features.connections.services import format_service_key, get_service_keys, parse_service_key
from cisa.records import HAS_TTL, ICMP, ICMPV6, TCP, Array, Records, take_rows

ABSENT = -1
# Numeric attributes are binned with edges at powers of 4, so that similar connections have the same item.
_BIN_EDGES = np.array([0, 1, *4 ** np.arange(1, 13)])
BIN_LABELS = ("0", *(f"{low}-{4 * low - 1}" for low in _BIN_EDGES[1:-1]), f"{_BIN_EDGES[-1]}+")
NUMERIC_ATTRIBUTES = ("src_bytes", "dst_bytes", "duration")
INDICATOR_ATTRIBUTES = ("land", "wrong_fragment", "urgent")  # "yes" if positive, otherwise absent
_FAILED_OUTCOMES = [outcome for outcome, flag in FLAGS.items() if flag in ("S0", "S1", "REJ")]
_TCP_FLAG_LETTERS = "FSRPAU"


@dataclass(frozen=True)
class Attribute:
    """One categorical column, with the conversions between its codes and their text."""

    codes: Array  # per record: in [0, size), or ABSENT
    size: int
    format_code: Callable[[int], str]
    find_code: Callable[
        [str], int | None
    ]  # the inverse of `format_code`; None for a value that no record has


@dataclass(frozen=True)
class Audit:
    """A columnar table of audit records."""

    time: Array | None  # ascending; None for a table of precomputed features
    attributes: dict[str, Attribute]  # the first is the record's outcome, which every episode contains

    def __len__(self) -> int:
        return len(next(iter(self.attributes.values())).codes)

    def take_rows(self, rows: Array | slice) -> Audit:
        attributes = {
            name: replace(attribute, codes=attribute.codes[rows])
            for name, attribute in self.attributes.items()
        }
        return Audit(None if self.time is None else self.time[rows], attributes)


def factorize_keys(keys: Array, key_limit: int) -> tuple[Array, Array]:
    """Return the sorted distinct `keys`, which are in [0, key_limit), and each key's index among them."""
    if key_limit > 4 * len(keys) + 1024:
        return np.unique(keys, return_inverse=True)
    is_present = np.zeros(key_limit, np.bool_)
    is_present[keys] = True
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[keys]


def factorize_rows(columns: Iterable[tuple[Array, int]], row_count: int) -> tuple[Array, int]:
    """Number the distinct rows of `columns`, which are pairs of codes and their cardinality.

    Return the number of each row and the count of distinct rows.
    """
    keys = np.zeros(row_count, np.int64)
    key_limit = 1
    for codes, cardinality in columns:
        if key_limit * cardinality >= 1 << 62:  # renumber before the keys overflow
            distinct_keys, keys = factorize_keys(keys, key_limit)
            key_limit = len(distinct_keys)
        keys = keys * cardinality + codes
        key_limit *= cardinality
    distinct_keys, keys = factorize_keys(keys, key_limit)
    return keys, len(distinct_keys)


def build_attribute(codes: Array, labels: Sequence[str]) -> Attribute:
    """Build an attribute whose `codes` are indices into `labels`."""
    codes_by_label = {label: code for code, label in enumerate(labels)}
    return Attribute(codes.astype(np.int32), len(labels), labels.__getitem__, codes_by_label.get)


def _find_index(sorted_keys: Array, key: int) -> int | None:
    index = int(np.searchsorted(sorted_keys, key))
    return index if index < len(sorted_keys) and sorted_keys[index] == key else None


def _encode_keys(
    keys: Array,
    format_key: Callable[[int], str],
    parse_key: Callable[[str], int],
    is_present: Array | bool = True,
) -> Attribute:
    """Encode integer `keys`. They are formatted on demand, because a flood can have a million sources."""
    distinct_keys, codes = factorize_keys(keys, int(keys.max(initial=0)) + 1)

    def format_code(code: int) -> str:
        return format_key(int(distinct_keys[code]))

    def find_code(value: str) -> int | None:
        try:
            return _find_index(distinct_keys, parse_key(value))
        except ValueError:  # `value` came from a table or a model file, and cannot occur in traffic.
            return None

    codes = np.where(is_present, codes, ABSENT).astype(np.int32)
    return Attribute(codes, len(distinct_keys), format_code, find_code)


def _encode_hosts(records: Records, endpoint: str) -> Attribute:
    """Encode the addresses of `endpoint`, which is "src" or "dst"."""
    high_words, high_indices = np.unique(records[f"{endpoint}_hi"], return_inverse=True)
    low_words, low_indices = np.unique(records[f"{endpoint}_lo"], return_inverse=True)
    low_count = len(low_words)

    def format_key(key: int) -> str:
        return format_address(int(high_words[key // low_count]), int(low_words[key % low_count]))

    def parse_key(address: str) -> int:
        high_word, low_word = split_address(address)
        high_index = _find_index(high_words, high_word)
        low_index = _find_index(low_words, low_word)
        return -1 if high_index is None or low_index is None else high_index * low_count + low_index

    return _encode_keys(high_indices * low_count + low_indices, format_key, parse_key)


def _encode_essential_attributes(records: Records) -> dict[str, Attribute]:
    has_ports = ~np.isin(records["proto"], (ICMP, ICMPV6))
    return {
        "service": _encode_keys(get_service_keys(records), format_service_key, parse_service_key),
        "dst_host": _encode_hosts(records, "dst"),
        "src_host": _encode_hosts(records, "src"),
        "src_port": _encode_keys(records["src_port"], str, int, has_ports),
    }


def _encode_categorical(column: Column) -> Attribute:
    assert column.categories is not None
    return build_attribute(np.nan_to_num(column.values, nan=ABSENT), column.categories)


def _encode_numeric(values: Array, is_ignored: Array | bool = False) -> Attribute:
    codes = np.searchsorted(_BIN_EDGES, values, side="right") - 1
    return build_attribute(np.where(np.isnan(values) | is_ignored, ABSENT, codes), BIN_LABELS)


def _encode_indicator(values: Array) -> Attribute:
    return build_attribute(np.where(values > 0, 0, ABSENT), ["yes"])


def _compute_basic_feature(records: Records, name: str) -> Column:
    feature = CATALOGUE[name]
    assert isinstance(feature, BasicFeature)
    return feature.compute_column(records)


def sort_by_time(records: Records) -> Records:
    return take_rows(records, records["time"].argsort(kind="stable"))


def build_connection_audit(records: Records) -> Audit:
    """Build audit records from connection end events that are sorted by start time."""
    has_failed = np.isin(records["outcome"], _FAILED_OUTCOMES)
    is_tcp = records["proto"] == TCP
    attributes = {"flag": _encode_categorical(_compute_basic_feature(records, "flag"))}
    attributes |= _encode_essential_attributes(records)
    for name in NUMERIC_ATTRIBUTES:
        values = _compute_basic_feature(records, name).values
        is_implied_by_flag = has_failed & ((values == 0) | is_tcp)
        attributes[name] = _encode_numeric(values, is_implied_by_flag)
    for name in INDICATOR_ATTRIBUTES:
        attributes[name] = _encode_indicator(_compute_basic_feature(records, name).values)
    return Audit(records["time"].copy(), attributes)


def _format_tcp_flags(flags: int) -> str:
    return "".join(letter for bit, letter in enumerate(_TCP_FLAG_LETTERS) if flags >> bit & 1) or "none"


def build_packet_audit(records: Records) -> Audit:
    """Build audit records from packets that are sorted by time. The service is the destination port."""
    non_tcp_code = 1 << len(_TCP_FLAG_LETTERS)
    flag_codes = np.where(records["proto"] == TCP, records["flags"] % non_tcp_code, non_tcp_code)
    flag_labels = [*map(_format_tcp_flags, range(non_tcp_code)), "-"]
    attributes = {
        "tcp_flags": build_attribute(flag_codes, flag_labels),
        **_encode_essential_attributes(records),
        "bytes": _encode_numeric(records["src_bytes"].astype(float), records["src_bytes"] == 0),
        "ttl": _encode_numeric(records["ttl"].astype(float), records["marks"] & HAS_TTL == 0),
        "land": _encode_indicator(_compute_basic_feature(records, "land").values),
        "wrong_fragment": _encode_indicator(records["wrong_fragments"]),
    }
    return Audit(records["time"].copy(), attributes)


def build_table_audit(columns: dict[str, Column]) -> Audit:
    """Build audit records from the categorical `columns` and the numeric per-connection ones."""
    attributes = {}
    for name, column in columns.items():
        if column.categories:
            attributes[name] = _encode_categorical(column)
        elif name in NUMERIC_ATTRIBUTES:
            attributes[name] = _encode_numeric(column.values)
        elif name in INDICATOR_ATTRIBUTES:
            attributes[name] = _encode_indicator(column.values)
    return Audit(None, attributes)
