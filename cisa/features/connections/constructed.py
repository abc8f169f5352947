"""Computation of constructed features in addition to the catalogue's, both in training and live."""

from collections.abc import Iterable, Mapping
from typing import get_args

import numpy as np

from cisa.compiled.threads import run_on_row_ranges
from cisa.features.connections.catalogue import FLAGS, ConnectionFeatures
from cisa.features.connections.columns import Column
from cisa.features.connections.definitions import AveragedField, Definition
from cisa.features.connections.history import WINDOW_ROW_COST, ConnectionHistory
from cisa.features.connections.neighbours import (
    END_ENTRY,
    KEY_BITS,
    STILL_OPEN,
    HashChain,
    NeighbourQuery,
    aggregate_neighbours,
    create_hash_chain,
    extend_chain,
)
from cisa.features.connections.services import SERVICE_KEY_COUNT, parse_service_key
from cisa.records import CLOSED, SECOND, Array, take_rows

_AVERAGED_FIELDS = get_args(AveragedField)
_ALL_SERVICES_MASK = np.ones(SERVICE_KEY_COUNT, np.bool_)
_POSITION_NOT_CACHED = -2


def _build_key_mask(keys: Iterable[str]) -> int:
    return sum(KEY_BITS[key] for key in set(keys))


def _build_query(definition: Definition) -> NeighbourQuery:
    service_mask = _ALL_SERVICES_MASK
    if definition.service:
        service_mask = np.zeros(SERVICE_KEY_COUNT, np.bool_)
        service_mask[[parse_service_key(name) for name in definition.service]] = True
    flags = definition.flag or FLAGS.values()
    return NeighbourQuery(
        duration=round(definition.seconds * SECOND),
        key_mask=_build_key_mask(definition.share),
        outcome_mask=sum(1 << outcome for outcome, flag in FLAGS.items() if flag in flags),
        service_mask=service_mask,
        value_index=_AVERAGED_FIELDS.index(definition.of) if definition.of else -1,
    )


class FeatureConstructor:
    """Computes the features in `definitions` over `history`. Every batch must pass through `extend_batch`."""

    def __init__(self, definitions: Mapping[str, Definition], history: ConnectionHistory) -> None:
        self.definitions = definitions
        self._history = history
        self._queries = {name: _build_query(definition) for name, definition in definitions.items()}
        self._chains: dict[int, tuple[HashChain, int]] = {}  # by key mask, with the first unlinked position
        self._end_entries = np.zeros(len(history.entries), END_ENTRY)
        self._has_averages = any(definition.of for definition in definitions.values())
        if self._has_averages:
            self._end_entries["position"] = -1

    def extend_batch(self, batch: ConnectionFeatures) -> ConnectionFeatures:
        """Return a view of `batch` that also provides the constructed features."""
        if not self.definitions:
            return batch
        extended_batch = _ExtendedFeatures(batch, self)
        if self._has_averages:
            self._record_end_events(extended_batch)
        return extended_batch

    def _record_end_events(self, batch: _ExtendedFeatures) -> None:
        records = batch.records
        rows = np.arange(len(batch))
        positions = batch.get_positions(rows)
        end_times = records["time"] + (records["duration"].astype(float) * SECOND).astype(np.int64)
        end_entries = np.zeros(len(batch), END_ENTRY)
        end_entries["position"] = positions
        end_entries["close_time"] = np.where(records["marks"] & CLOSED, end_times, STILL_OPEN)
        for index, name in enumerate(_AVERAGED_FIELDS):
            end_entries["values"][:, index] = batch.fetch_column(name, rows).values
        is_in_history = positions >= 0
        self._end_entries[positions[is_in_history] % len(self._end_entries)] = end_entries[is_in_history]

    def compute_values(self, name: str, positions: Array) -> Array:
        """Compute feature `name` at `positions`. It is NaN for a connection that has left the history."""
        definition = self.definitions[name]
        chain = self._update_chain(_build_key_mask(definition.same))
        results = np.empty((len(positions), 3))
        entries = self._history.entries
        query = self._queries[name]

        def aggregate_rows(rows: slice) -> None:
            aggregate_neighbours(entries, self._end_entries, chain, query, positions[rows], results[rows])

        run_on_row_ranges(aggregate_rows, len(positions), WINDOW_ROW_COST)
        neighbour_counts, match_counts, value_sums = results.T
        with np.errstate(invalid="ignore"):
            if definition.operator == "average":
                return np.asarray(value_sums / match_counts)
            if definition.operator == "percent":
                return np.asarray(np.floor(100 * match_counts / neighbour_counts + 0.5))
        return np.where(neighbour_counts > 0, match_counts, np.nan)

    def _update_chain(self, key_mask: int) -> HashChain:
        """Return the chain for `key_mask`, extended to the newest entry of the history."""
        entries = self._history.entries
        total_count = self._history.total_count
        chain, linked_count = self._chains.get(key_mask) or (create_hash_chain(key_mask, len(entries)), 0)
        extend_chain(entries, chain, max(linked_count, total_count - len(entries)), total_count)
        self._chains[key_mask] = chain, total_count
        return chain


class _ExtendedFeatures(ConnectionFeatures):
    """A batch that provides the constructed features as well as the catalogue's."""

    def __init__(self, batch: ConnectionFeatures, constructor: FeatureConstructor) -> None:
        super().__init__(batch.records, batch.history)
        self._constructor = constructor
        self._positions = np.full(len(batch), _POSITION_NOT_CACHED)

    def get_positions(self, rows: Array) -> Array:
        missing_rows = rows[self._positions[rows] == _POSITION_NOT_CACHED]
        self._positions[missing_rows] = self.history.find_positions(take_rows(self.records, missing_rows))
        return np.asarray(self._positions[rows])

    def fetch_column(self, name: str, rows: Array) -> Column:
        if name in self._constructor.definitions:
            return Column(self._constructor.compute_values(name, self.get_positions(rows)))
        return super().fetch_column(name, rows)
