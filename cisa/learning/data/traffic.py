"""Conversion of traffic to a table, using the same feature code as live detection."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE, ConnectionFeatures
from cisa.features.connections.columns import Column, Level
from cisa.features.connections.constructed import FeatureConstructor
from cisa.features.connections.definitions import Definitions
from cisa.features.connections.stream import ConnectionStream
from cisa.inputs.table.flows import Events
from cisa.learning.data.table import Table
from cisa.records import (
    ICMP,
    ICMPV6,
    SECOND,
    Array,
    Outcome,
    Records,
    concatenate_rows,
    take_rows,
)

MAX_CONNECTIONS = 10_000_000
_MAX_TIMED_ROWS = 2048


def _iter_feature_batches(stream: ConnectionStream, events: Iterable[Events]) -> Iterator[ConnectionFeatures]:
    for batch in events:
        stream.add_outcome_events(batch.outcome_events)
        stream.add_end_events(batch.end_events)
        yield from stream.iter_ready_batches()
    yield from stream.iter_ready_batches(final=True)


def _measure_compute_seconds(batch: ConnectionFeatures, constructor: FeatureConstructor, name: str) -> float:
    """Return the CPU time per connection of the feature `name`, without results cached by other features."""
    rows = np.arange(0, len(batch), math.ceil(len(batch) / _MAX_TIMED_ROWS))
    uncached_batch = constructor.extend_batch(ConnectionFeatures(batch.records, batch.history))
    start_time = time.thread_time()
    uncached_batch.fetch_column(name, rows)
    return (time.thread_time() - start_time) / len(rows)


def _compute_wait_seconds(
    connections: Records, stream: ConnectionStream, answer_seconds: float
) -> dict[Level, float]:
    """Return, per level, the mean time from the first packet until its features can be computed."""
    timed_out = np.isin(connections["outcome"], (Outcome.UNANSWERED, Outcome.HALF_OPEN))
    until_end = np.maximum(connections["duration"], np.where(timed_out, answer_seconds, 0))
    until_window = np.maximum(until_end, stream.reorder_delay / SECOND)
    return {Level.FIRST_PACKET: 0, Level.CONNECTION: until_end.mean(), Level.WINDOW: until_window.mean()}


def build_traffic_table(
    events: Iterable[Events],
    answer_seconds: float,
    names: Sequence[str] = tuple(CATALOGUE),
    constructed: Definitions | None = None,
    row_filter: Callable[[Records], Array] | None = None,
) -> tuple[Table, Records]:
    """Compute the features in `names` and `constructed`, omitting those that the input cannot provide.

    `row_filter` returns a mask of the connections to include. Return the table and the connection of each
    row, ordered by start time.
    """
    stream = ConnectionStream(answer_seconds)
    constructor = FeatureConstructor(constructed or {}, stream.history)
    names = [*names, *constructor.definitions]
    chunks_by_name: dict[str, list[Column]] = {name: [] for name in names}
    record_chunks: list[Records] = []
    compute_seconds: dict[str, float] = {}
    connection_count = 0
    timed_batch_size = 0
    for batch in map(constructor.extend_batch, _iter_feature_batches(stream, events)):
        connection_count += len(batch)
        if connection_count > MAX_CONNECTIONS:
            raise CisaError(f"more than {MAX_CONNECTIONS:,} connections; use a part of the traffic")
        rows = np.flatnonzero(row_filter(batch.records)) if row_filter else np.arange(len(batch))
        record_chunks.append(take_rows(batch.records, rows))
        for name in names:
            chunks_by_name[name].append(batch.fetch_column(name, rows))
        if len(batch) > 2 * timed_batch_size:
            compute_seconds = {name: _measure_compute_seconds(batch, constructor, name) for name in names}
            timed_batch_size = len(batch)
    if not connection_count:
        raise CisaError("the traffic contains no connections")
    connections = concatenate_rows(record_chunks)
    order = connections["time"].argsort(kind="stable")
    columns = {}
    for name in names:
        chunks = chunks_by_name.pop(name)
        values = np.concatenate([chunk.values for chunk in chunks])[order]
        if not np.isnan(values).all():
            columns[name] = Column(values, chunks[0].categories)
    levels = {name: CATALOGUE[name].level if name in CATALOGUE else Level.WINDOW for name in columns}
    wait_seconds = _compute_wait_seconds(connections, stream, answer_seconds)
    delays = {
        name: (1000 * float(wait_seconds[levels[name]]), 1000 * compute_seconds[name]) for name in columns
    }
    return Table(columns, levels, delays=delays), take_rows(connections, order)


def _hash_endpoint(records: Records, endpoint: str) -> pl.Series:
    """Hash the address and port of `endpoint` ("src" or "dst"). ICMP ports count as 0."""
    has_ports = ~np.isin(records["proto"], (ICMP, ICMPV6))
    ports = np.where(has_ports, records[f"{endpoint}_port"], 0)
    return pl.DataFrame([records[f"{endpoint}_hi"], records[f"{endpoint}_lo"], ports]).hash_rows()


def _build_connection_keys(records: Records) -> pl.DataFrame:
    """Return join keys, sorted by time, that do not depend on which endpoint is the initiator."""
    frame = pl.DataFrame(
        {
            "time": records["time"],
            "proto": records["proto"],
            "src": _hash_endpoint(records, "src"),
            "dst": _hash_endpoint(records, "dst"),
        }
    )
    keys = frame.select(
        "time", "proto", low=pl.min_horizontal("src", "dst"), high=pl.max_horizontal("src", "dst")
    )
    return keys.with_row_index().sort("time", maintain_order=True)


def find_nearest_records(records: Records, candidates: Records) -> Array:
    """Return, for each record, the index of the candidate nearest in time with the same endpoints, or -1."""
    pairs = _build_connection_keys(records).join_asof(
        _build_connection_keys(candidates),
        on="time",
        by=["proto", "low", "high"],
        strategy="nearest",
        check_sortedness=False,
    )
    return pairs.sort("index")["index_right"].cast(pl.Int64).fill_null(-1).to_numpy(writable=True)
