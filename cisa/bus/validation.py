"""Validation of values from untrusted producers: algorithm plugins and remote workers.

Each `normalize_*` function returns a copy that consists of built-in types only, so the producer cannot change
it later. It raises `ValueError`, naming the field and its value, if there is no such copy.
"""

import ipaddress
import math
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from cisa.addresses import pack_address
from cisa.bus.coverage import HOSTS, SERVICES, RangeCodec
from cisa.bus.messages import LEVELS, Attention, Finding
from cisa.bus.wire import decode_state, encode_state
from cisa.records import DAY, RECORD

# The valid range of a timestamp, in microseconds since the epoch.
MIN_TIME = -DAY
MAX_TIME = 1 << 58

MAX_NAME_LENGTH = 256
MAX_REASON_LENGTH = 8192
MAX_LIST_LENGTH = 1024  # of `modifiers` and `answered`
MAX_MEMBERS = 1 << 20
MAX_ATTENTION_RECORDS = 1 << 20
MAX_FEATURE_DEPTH = 8  # nested containers, including the outermost dictionary

# The size of a JSON value is the number of its values and keys plus the length of its strings.
MAX_FEATURES_SIZE = 1 << 16
MAX_MONITOR_SIZE = 1 << 22

_NUMBER_TYPES = (int, float)
_MAX_PORT = 65535
_MAX_INT64 = (1 << 63) - 1
_STATE_NESTING_MARGIN = 64


class _RequirementError(Exception):
    """A value does not meet a requirement. The arguments are the requirement and the value."""


def _normalize_field[T](name: str, normalize: Callable[[Any], T], value: object) -> T:
    try:
        return normalize(value)
    except _RequirementError as error:
        raise _build_error(name, error) from None


def _build_error(name: str, error: _RequirementError) -> ValueError:
    requirement, value = error.args
    # `reprlib` bounds the length of the message, because the value is untrusted.
    return ValueError(f"{name} must be {requirement}, got {reprlib.repr(value)}")


def _unwrap_numpy_scalar(value: Any) -> Any:
    if not isinstance(value, np.generic):
        return value
    return float(value) if isinstance(value, np.floating) else value.item()


def _normalize_integer(minimum: int, maximum: int, value: Any) -> int:
    number = _unwrap_numpy_scalar(value)
    if isinstance(number, _NUMBER_TYPES) and minimum <= number <= maximum and int(number) == number:
        return int(number)
    raise _RequirementError(f"a whole number in [{minimum}, {maximum}]", value)


def _normalize_confidence(value: Any) -> float:
    number = _unwrap_numpy_scalar(value)
    if isinstance(number, _NUMBER_TYPES) and -math.inf < number < math.inf:
        return float(min(max(number, 0), 1))
    raise _RequirementError("a finite number", value)


def _normalize_boolean(value: Any) -> bool:
    number = _unwrap_numpy_scalar(value)
    if isinstance(number, int) and number in (0, 1):
        return bool(number)
    raise _RequirementError("True or False", value)


def _normalize_text(max_length: int, value: Any) -> str:
    if not isinstance(value, str) or len(value) > max_length:
        raise _RequirementError(f"a string of at most {max_length} characters", value)
    if type(value) is str and value.isascii():
        return value
    try:
        return str.encode(value).decode()
    except UnicodeError:
        raise _RequirementError("a string without surrogates", value) from None


_normalize_name = partial(_normalize_text, MAX_NAME_LENGTH)
_normalize_reason = partial(_normalize_text, MAX_REASON_LENGTH)
_normalize_time = partial(_normalize_integer, MIN_TIME, MAX_TIME)


def _normalize_choice(choices: tuple[str, ...], value: Any) -> str:
    if isinstance(value, str) and value in choices:
        return choices[choices.index(value)]
    raise _RequirementError(f"one of {', '.join(choices)}", value)


def _normalize_optional(normalize: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else normalize(value)


def _normalize_sequence(normalize: Callable[[Any], str], max_length: int, value: Any) -> tuple[str, ...]:
    is_sequence = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if not is_sequence or len(value) > max_length:
        raise _RequirementError(f"a tuple of at most {max_length} strings", value)
    return tuple(map(normalize, value))


def _normalize_subject(value: Any) -> str:
    """Accept an IP address or prefix without an IPv6 zone identifier."""
    text = value if type(value) is str else _normalize_name(value)
    try:
        # A group can have thousands of members, so only prefixes go through the slower `ipaddress`.
        address, separator, _ = text.partition("/")
        pack_address(address)
        if separator:
            ipaddress.ip_network(text, strict=False)
    except OSError, ValueError:
        raise _RequirementError("an IP address or prefix", value) from None
    return text


def _normalize_address(value: Any) -> str:
    text = _normalize_subject(value)
    if "/" in text:
        raise _RequirementError("an IP address", value)
    return text


class _JsonCopier:
    """Copies nested containers as JSON values, up to a total of `max_size`."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._size = 0

    def copy_dictionary(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise _RequirementError("a dict", value)
        copy: dict[str, Any] = self._copy_value(value, MAX_FEATURE_DEPTH)
        return copy

    def _add_size(self, size: int, value: object) -> None:
        self._size += size
        if self._size > self._max_size:
            raise _RequirementError(f"at most {self._max_size} values and characters in total", value)

    def _copy_value(self, value: Any, max_depth: int) -> Any:
        if type(value) not in _NUMBER_TYPES:
            value = _unwrap_numpy_scalar(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else None
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            if not -_MAX_INT64 <= value <= _MAX_INT64:
                raise _RequirementError("limited to 64-bit integers", f"{value.bit_length()} bits")
            return int(value)
        if isinstance(value, str):
            self._add_size(len(value), value)
            return _normalize_text(self._max_size, value)
        return self._copy_container(value, max_depth)

    def _copy_container(self, value: Any, max_depth: int) -> Any:
        if isinstance(value, np.ndarray) and not value.ndim:
            if value.dtype.hasobject:
                raise _RequirementError("made of JSON values", value)
            return self._copy_value(value[()], max_depth)
        if not isinstance(value, dict | list | tuple | set | frozenset | np.ndarray):
            raise _RequirementError("made of JSON values", value)
        if not max_depth:
            raise _RequirementError(f"nested at most {MAX_FEATURE_DEPTH} levels", value)
        self._add_size(len(value), value)
        if isinstance(value, dict):
            return {self._copy_key(key): self._copy_value(item, max_depth - 1) for key, item in value.items()}
        return [self._copy_value(item, max_depth - 1) for item in value]

    def _copy_key(self, key: Any) -> str:
        if type(key) is str and key.isascii():  # the common case
            self._add_size(len(key), key)
            return key
        if not isinstance(key, str | int | np.integer):
            raise _RequirementError("keyed by strings or integers", key)
        return str(self._copy_value(key, 0))


def _normalize_features(value: Any) -> dict[str, Any]:
    features = _JsonCopier(MAX_FEATURES_SIZE).copy_dictionary(value)
    attempts = features.get("attempts", 0)  # the incident tracker compares it
    if not (isinstance(attempts, int | float) and abs(attempts) <= _MAX_INT64):
        raise _RequirementError("a dict whose 'attempts' is a number", value["attempts"])
    return features


def _normalize_ranges(codec: RangeCodec, value: Any) -> bytes:
    if not codec.is_valid(value):
        raise _RequirementError(f"the bytes of at most {codec.max_ranges} packed ranges", value)
    return bytes(value)


_FINDING_NORMALIZERS: dict[str, Callable[[Any], Any]] = {
    "subject": _normalize_subject,
    "label": _normalize_name,
    "reason": _normalize_reason,
    "confidence": _normalize_confidence,
    "first_seen": _normalize_time,
    "last_seen": _normalize_time,
    "kind": partial(_normalize_choice, ("source", "group", "target")),
    "key": _normalize_name,
    "algorithm": _normalize_name,
    "level": partial(_normalize_integer, 0, LEVELS[-1]),
    "modifiers": partial(_normalize_sequence, _normalize_name, MAX_LIST_LENGTH),
    "members": partial(_normalize_sequence, _normalize_subject, MAX_MEMBERS),
    "features": _normalize_features,
    "answered": partial(_normalize_sequence, _normalize_name, MAX_LIST_LENGTH),
    "reached": _normalize_boolean,
    "dest_ip": partial(_normalize_optional, _normalize_address),
    "src_port": partial(_normalize_optional, partial(_normalize_integer, 0, _MAX_PORT)),
    "dest_port": partial(_normalize_optional, partial(_normalize_integer, 0, _MAX_PORT)),
    "proto": partial(_normalize_optional, _normalize_name),
    "severity": partial(_normalize_optional, partial(_normalize_choice, ("low", "medium", "high"))),
    "withdrawn": _normalize_boolean,
    "hosts": partial(_normalize_ranges, HOSTS),
    "services": partial(_normalize_ranges, SERVICES),
}
_FINDING_DEFAULTS = {
    field.name: object() if field.default is msgspec.NODEFAULT else field.default
    for field in msgspec.structs.fields(Finding)
}


def normalize_finding(finding: object) -> Finding:
    """Return a copy of `finding` that the incident tracker, the database and the sinks can rely on."""
    if not isinstance(finding, Finding):
        raise ValueError(f"a result must be a Finding or an Attention, got {reprlib.repr(finding)}")
    fields = {}
    for name in Finding.__struct_fields__:
        value = getattr(finding, name)
        if value is _FINDING_DEFAULTS[name]:
            continue
        try:
            fields[name] = _FINDING_NORMALIZERS[name](value)
        except _RequirementError as error:
            raise _build_error(f"finding.{name}", error) from None
    return Finding(**fields)


def normalize_attention(attention: Attention) -> Attention:
    records = attention.records
    is_record_array = isinstance(records, np.ndarray | np.void) and records.dtype == RECORD
    if not is_record_array or records.size > MAX_ATTENTION_RECORDS:
        requirement = f"an array of at most {MAX_ATTENTION_RECORDS} connections"
        raise _build_error("attention.records", _RequirementError(requirement, records))
    return Attention(np.array(records, RECORD).reshape(-1))


def normalize_reason(reason: object) -> str:
    return _normalize_field("the result of `explain`", _normalize_reason, reason)


def normalize_monitor(monitor: object) -> dict[str, Any]:
    return _normalize_field("the result of `monitor`", _JsonCopier(MAX_MONITOR_SIZE).copy_dictionary, monitor)


def encode_algorithm_state(state: object, *, verify: bool) -> msgspec.Raw:
    """Encode `state` for a checkpoint. With `verify`, also check that it can be decoded from there."""
    try:
        data = encode_state(state)
        if verify:
            # 0x91 starts an array of one item. A checkpoint nests the state, and is read on another stack.
            decode_state(b"\x91" * _STATE_NESTING_MARGIN + data)
    except (OverflowError, RecursionError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise ValueError(f"the result of `save` cannot be stored: {error}") from None
    return msgspec.Raw(data)
