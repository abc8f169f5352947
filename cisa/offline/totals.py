"""Outcome events joined with the duration and volume that their connections have when they end."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.inputs.table.flows import Events
from cisa.offline.analysis import iter_events
from cisa.records import (
    CLOSED,
    HAS_DURATION,
    HAS_VOLUME,
    Records,
    concatenate_rows,
    create_empty_records,
)

_KEY_FIELDS = ["time", "src_hi", "src_lo", "dst_hi", "dst_lo", "src_port", "dst_port", "ident", "proto"]
_TOTAL_FIELDS = ["duration", "src_bytes", "dst_bytes", "src_packets", "dst_packets"]
_MIN_JOIN_EVENTS = 1 << 18  # a join costs as much as the pending events, so small batches share one
_MAX_PENDING_EVENTS = 1 << 22  # beyond this, the oldest keep the totals that they had at their outcome


def _build_key_frame(events: Records, index_name: str) -> pl.DataFrame:
    return pl.DataFrame({name: events[name].copy() for name in _KEY_FIELDS}).with_row_index(index_name)


def _copy_totals(outcome_events: Records, end_events: Records) -> None:
    """Copy the totals of `end_events` to their `outcome_events`, and mark those as `CLOSED`."""
    end_keys = _build_key_frame(end_events, "end").unique(_KEY_FIELDS, keep="first")
    matches = _build_key_frame(outcome_events, "outcome").join(end_keys, on=_KEY_FIELDS)
    outcome_indices = matches["outcome"].to_numpy()
    end_indices = matches["end"].to_numpy()
    for name in _TOTAL_FIELDS:
        outcome_events[name][outcome_indices] = end_events[name][end_indices]
    total_marks = end_events["marks"][end_indices] & (HAS_VOLUME | HAS_DURATION)
    outcome_events["marks"][outcome_indices] |= total_marks | CLOSED


def _join_batches(pending: Records, batches: list[Events]) -> Records:
    outcome_events = concatenate_rows([pending, *(events.outcome_events for events in batches)])
    _copy_totals(outcome_events, concatenate_rows([events.end_events for events in batches]))
    return outcome_events


def iter_connections_with_totals(
    batches: Iterable[Records], config: Config, stats: InputStats
) -> Iterator[Records]:
    """Yield the outcome events of `batches` in order, each once its connection has ended."""
    pending = create_empty_records()
    unjoined: list[Events] = []
    unjoined_count = 0
    for events, _ in iter_events(batches, config, stats, needs_end_events=True, has_end_deadline=False):
        unjoined.append(events)
        unjoined_count += len(events.outcome_events) + len(events.end_events)
        if unjoined_count < max(_MIN_JOIN_EVENTS, len(pending) // 2):
            continue
        pending = _join_batches(pending, unjoined)
        unjoined = []
        unjoined_count = 0
        open_indices = np.flatnonzero(pending["marks"] & CLOSED == 0)
        ready_count = max(int(open_indices.min(initial=len(pending))), len(pending) - _MAX_PENDING_EVENTS)
        yield pending[:ready_count]
        pending = pending[ready_count:]
    yield _join_batches(pending, unjoined)
