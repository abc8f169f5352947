"""Validation of a checkpoint before any of it is restored, since kernels do no bounds checking.

A checksum shows only that a part is as it was written. Each function raises if a part could not have been
saved. An algorithm validates its own state, and restarts empty if that fails.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np
from msgspec import Meta, Struct

from cisa.actors.source_rows import SAVED_SOURCE
from cisa.features.sketches import SKETCH
from cisa.features.windows import ACCEPTED, MAX_CONTACTS, NULL_INDEX, SAVED_CONTACT, SAVED_WINDOW
from cisa.inputs.sender_clocks import MAX_TIMELINES, SENDER
from cisa.inputs.senders import MAX_SENDERS
from cisa.inputs.table.ring import CLOCK_WINDOW_SIZE, ENDED, FLOW, OPENING
from cisa.records import RECORD, Array, Outcome, RecordType

_INPUT_ID_COUNT = 1 << 8 * RECORD["input"].itemsize
_MAX_MAGNITUDE = 1 << 59  # beyond any time or count, and still safe to add up
_TIMES = (-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
_COUNTS = (0, _MAX_MAGNITUDE)
# Inclusive bounds by stored field name. A key that matches no field checks nothing.
_RANGES = {
    **dict.fromkeys(("time", "first", "last", "first_seen", "last_seen", "oldest"), _TIMES),
    **dict.fromkeys(("peak_time", "since"), _TIMES),
    **dict.fromkeys(("attempts", "rate", "peak_rate"), _COUNTS),
    **dict.fromkeys(("is_prefix", "end_reported"), (0, 1)),
    **dict.fromkeys(("hosts", "services"), (0, 62)),  # a sketch's registers are shifts
    **dict.fromkeys(("clock", "skew"), (-2 * _MAX_MAGNITUDE, 2 * _MAX_MAGNITUDE)),
    **dict.fromkeys(("key", "last_used"), _COUNTS),
    "timeline": (-1, MAX_TIMELINES - 1),
    "targets": (0, MAX_CONTACTS),
    "reported_as": (-1, _MAX_MAGNITUDE),
    "outcome": (0, max(Outcome)),
    "form": (0, max(RecordType)),
}
_STATE_RANGES = {SAVED_CONTACT: (0, ACCEPTED), FLOW: (OPENING, ENDED)}
_SOURCE_DTYPES = {
    "sources": SAVED_SOURCE,
    "windows": SAVED_WINDOW,
    "contacts": SAVED_CONTACT,
    "sketches": SKETCH,
}
_OPTIONAL_FIELDS = {"opening", "traits", "rounds", "completions"}  # format 1 began without these

_Time = Annotated[int, Meta(ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE)]
_Count = Annotated[int, Meta(ge=0, le=_MAX_MAGNITUDE)]


class _ReaderState(TypedDict):
    header: str
    lines: _Count
    overlong: bool
    patience: _Count  # the stored key for the lines left in which to search for a header
    previous: _Time


class _FilePosition(TypedDict):
    offset: Annotated[int, Meta(ge=0, le=1 << 43)]  # ext4 refuses to seek much further
    tail: str
    reader: _ReaderState


class _FollowPosition(TypedDict):
    open: list[_FilePosition]
    finished: list[_FilePosition]
    written: int


class _ReplayPosition(TypedDict):
    file: list[int] | None
    sent: _Count


class _Table(Struct):
    flows: Any
    recent: Annotated[list[_Time], Meta(max_length=CLOCK_WINDOW_SIZE)]


class _Tracker(Struct):
    table: _Table
    unpaired_flows: Any = msgspec.field(name="halves")


class _SenderClocks(Struct):
    senders: Any
    clocks: Annotated[list[_Time], Meta(max_length=MAX_TIMELINES)]


class _Input(Struct):
    name: str
    position: Any
    tracker: _Tracker
    other_trackers: Annotated[list[_Tracker], Meta(max_length=MAX_TIMELINES - 1)] = []
    sender_clocks: _SenderClocks | None = None


_POSITION_TYPES = {"follow": _FollowPosition, "replay": _ReplayPosition}


def _get_field_types(dtype: np.dtype[Any]) -> dict[str, np.dtype[Any]]:
    return {name: dtype[name] for name in dtype.names or ()}


def _check_rows(name: str, rows: Array, dtype: np.dtype[np.void]) -> None:
    if not isinstance(rows, np.ndarray) or rows.ndim != 1:
        raise ValueError(f"{name} must be a one-dimensional array, got {type(rows).__name__}")
    actual = _get_field_types(rows.dtype)
    expected = _get_field_types(dtype)
    if dtype in (FLOW, RECORD, SAVED_CONTACT):
        # These rows are copied by field name, so their layout may differ.
        missing_fields = expected.keys() - actual.keys()
        is_compatible = actual.items() <= expected.items() and missing_fields <= _OPTIONAL_FIELDS
    else:
        is_compatible = rows.dtype == dtype
    if not is_compatible:
        raise ValueError(f"{name} has an incompatible dtype: {rows.dtype}")
    if not len(rows):
        return
    ranges = _RANGES | {"state": _STATE_RANGES.get(dtype, _COUNTS)}
    for field in actual.keys() & ranges.keys():
        low, high = ranges[field]
        column = rows[field]
        if column.dtype == np.bool_:
            column = column.view(np.uint8)
        if not low <= int(column.min()) <= int(column.max()) <= high:
            raise ValueError(
                f"{name}.{field} must be in [{low}, {high}], got [{column.min()}, {column.max()}]"
            )


def validate_sources(saved: Any) -> None:
    if saved.keys() != _SOURCE_DTYPES.keys():
        raise ValueError(f"expected the tables {list(_SOURCE_DTYPES)}, got {list(saved)}")
    for name, dtype in _SOURCE_DTYPES.items():
        _check_rows(name, saved[name], dtype)
    windows = saved["windows"]
    contact_count = int(windows["targets"].sum(dtype=np.int64))
    sketch_count = int((windows["sketch"] != NULL_INDEX).sum())
    expected_counts = [len(windows), len(windows), contact_count, sketch_count]
    row_counts = [len(saved[name]) for name in _SOURCE_DTYPES]
    if row_counts != expected_counts:
        raise ValueError(f"row counts do not match: expected {expected_counts}, got {row_counts}")
    if saved["sources"]["lo"][saved["sources"]["is_prefix"]].any():
        raise ValueError("sources.lo must be 0 where is_prefix is set")


def _check_inputs(saved: Any) -> None:
    for saved_input in msgspec.convert(saved, Annotated[list[_Input], Meta(max_length=_INPUT_ID_COUNT)]):
        if position := _POSITION_TYPES.get(saved_input.name.partition(":")[0]):
            msgspec.convert(saved_input.position, position)
        for tracker in (saved_input.tracker, *saved_input.other_trackers):
            _check_rows("flows", tracker.table.flows, FLOW)
            _check_rows("halves", tracker.unpaired_flows, RECORD)
        if saved_input.sender_clocks:
            senders = saved_input.sender_clocks.senders
            _check_rows("senders", senders, SENDER)
            if len(senders) != MAX_SENDERS:
                raise ValueError(f"senders must have {MAX_SENDERS} rows, got {len(senders)}")


def _check_pending_events(saved: Any) -> None:
    for records in msgspec.convert(saved, tuple[Any, Any]):
        _check_rows("pending_events", records, RECORD)


CHECKS: dict[str, Callable[[Any], object]] = {
    "inputs": _check_inputs,
    "sources": validate_sources,
    "algorithms": lambda saved: msgspec.convert(saved, dict[str, Any]),
    "unsent": lambda saved: msgspec.convert(saved, tuple[dict[str, bytes], _Count], builtin_types=[bytes]),
    "pending_events": _check_pending_events,
    "place": lambda _saved: None,  # validated by the cluster worker that reads it
}
