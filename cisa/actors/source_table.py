"""The table that stores the state, features and opinions of every source actor."""

from functools import partial

import numpy as np

from cisa.actors import query_kernels, source_index, source_rows
from cisa.actors.source_index import Assignment, TableArrays
from cisa.actors.source_rows import SAVED_SOURCE, SOURCE
from cisa.bus.messages import IDENTITY, LEVELS, OPINION, Store, Verdicts
from cisa.bus.partitions import PARTITION_COUNT, compute_partitions, iter_shards, sort_by_partition
from cisa.compiled.free_list import FreeList
from cisa.compiled.index import BYTES_PER_ROW, ShardedIndex
from cisa.compiled.threads import get_thread_count, run_calls
from cisa.inputs.timelines import INPUT_ID_COUNT
from cisa.records import Array, Records, select_fields, take_rows

EVICTION_FILTER_BITS_PER_SLOT = 64
EVICTION_DIVISOR = 4  # a full table evicts 1 / EVICTION_DIVISOR of its sources
EVICTION_FILTER_RESET_ROUNDS = 32  # after this many rounds, an eighth of the filter's bits are set
MIN_FREE_DIVISOR = 256  # a table with less than 1 / this free is full, so that batches stay large


def compute_bytes_per_source(feature_count: int, classifier_count: int) -> int:
    free_list_bytes = 4
    partition_bytes = 1
    rank_bytes = 16  # temporary arrays for ranking and eviction
    overhead_bytes = BYTES_PER_ROW + EVICTION_FILTER_BITS_PER_SLOT // 8 + rank_bytes
    overhead_bytes += free_list_bytes + partition_bytes
    return SOURCE.itemsize + 4 * feature_count + OPINION.itemsize * classifier_count + overhead_bytes


def _join_assignments(
    records: Records, batches: list[Assignment], results: list[tuple[int, int, int]]
) -> tuple[Store, Array]:
    """Concatenate the shards' pairs, and their ready slots."""
    outputs = [
        (
            batch.pair_indices[:pair_count],
            batch.pair_slots[:pair_count],
            batch.pair_partitions[:pair_count],
            batch.ready_slots[:ready_count],
        )
        for batch, (pair_count, ready_count, _) in zip(batches, results, strict=True)
    ]
    record_indices, slots, partitions, ready_slots = map(np.concatenate, zip(*outputs, strict=True))
    return Store(records, record_indices, slots, partitions), ready_slots


class SourceTable:
    """Fixed-capacity arrays indexed by slot, with a hash index from address to slot for each shard."""

    def __init__(self, capacity: int, feature_count: int, classifier_count: int, window: int) -> None:
        self.rows = np.zeros(capacity, SOURCE)
        # A row of these two is valid only at a level above 0, so a spoofed flood never touches their pages.
        self.features = np.empty((capacity, feature_count), np.float32)
        self.opinions = np.zeros((capacity, classifier_count), OPINION)
        self.eviction_count = 0
        self.input_clocks = np.zeros(INPUT_ID_COUNT, np.int64)
        self._window = window
        self._shard_count = get_thread_count()
        self._index = ShardedIndex(self._shard_count, capacity)
        self._partitions = np.zeros(capacity, np.uint8)
        self._free_slots = FreeList(0, capacity)
        self._next_serial = 1
        max_filter_bytes = max(capacity * EVICTION_FILTER_BITS_PER_SLOT // 8, PARTITION_COUNT)
        filter_bytes = 1 << (max_filter_bytes.bit_length() - 1)  # rounded down to a power of two
        self._eviction_filter = np.zeros(filter_bytes, np.uint8)
        self._eviction_round_count = 0

    def __len__(self) -> int:
        return sum(self._index.row_counts)

    @property
    def used_rows(self) -> Array:
        """The rows up to the highest slot that was ever reserved."""
        return self.rows[: self._free_slots.next_unused]

    def get_record_limit(self) -> int:
        """Return the most records that `assign_records` accepts now, or 0 if the table is full."""
        free_count = len(self._free_slots)
        return free_count // 2 if free_count >= len(self.rows) // MIN_FREE_DIVISOR else 0

    def assign_records(self, records: Records, arrival_time: float, min_attempts: int) -> tuple[Store, Array]:
        """Count `records` for their sources. Return the command to store them, and the ready sources.

        A source is ready if it has `min_attempts`, and its level 1 request has just become pending.
        """
        partitions = np.empty(len(records), np.uint8)
        has_ipv6 = source_index.partition_records(records, self.input_clocks, partitions)
        order, partitions = sort_by_partition(partitions)
        if not len(order):
            return Store(records, order, order, partitions), order
        slots_per_record = 2 if has_ipv6 else 1  # an address and its /64
        reserved_slots = self._free_slots.allocate_indices(slots_per_record * len(order))
        batches = {}
        for shard, rows in iter_shards(partitions, self._shard_count):
            shard_slots = reserved_slots[slots_per_record * rows.start : slots_per_record * rows.stop]
            pair_indices, pair_slots, ready_slots = np.empty((3, len(shard_slots)), np.int64)
            batches[shard] = Assignment(
                record_indices=order[rows],
                partitions=partitions[rows],
                reserved_slots=shard_slots,
                first_serial=self._next_serial,
                pair_indices=pair_indices,
                pair_slots=pair_slots,
                pair_partitions=np.empty(len(shard_slots), np.uint8),
                ready_slots=ready_slots,
            )
        self._index.reserve_rows({shard: len(batch.reserved_slots) for shard, batch in batches.items()})
        calls = [
            partial(
                source_index.assign_records,
                self._get_arrays(shard),
                records,
                batch,
                arrival_time,
                min_attempts,
            )
            for shard, batch in batches.items()
        ]
        results = run_calls(calls, len(order))
        self._next_serial += 2 * len(records)
        self._free_slots.release_indices(reserved_slots[reserved_slots >= 0])
        for shard, (_, _, new_count) in zip(batches, results, strict=True):
            self._index.row_counts[shard] += new_count
        return _join_assignments(records, list(batches.values()), results)

    def find_slot(self, hi: int, lo: int, is_prefix: bool) -> int | None:
        ((shard, _),) = iter_shards(compute_partitions([hi], [lo]), self._shard_count)
        slot = source_index.find_slot(self._get_arrays(shard), hi, lo, is_prefix)
        return slot if slot >= 0 else None

    def find_source_slots(self, records: Records) -> Array:
        """Return the distinct slots of the sources of `records`, omitting those not in the table."""
        order, partitions = sort_by_partition(compute_partitions(records["src_hi"], records["src_lo"]))
        slots = np.empty(len(records), np.int64)
        for shard, rows in iter_shards(partitions, self._shard_count):
            source_index.find_source_slots(self._get_arrays(shard), records, order[rows], slots[rows])
        return np.unique(slots[slots >= 0])

    def count_sources(self, class_count: int) -> tuple[list[int], list[int]]:
        """Return the number of sources at each level, and in each class of the primary classifier."""
        level_counts = np.zeros(1 + len(LEVELS), np.int64)
        class_counts = np.zeros(class_count, np.int64)
        query_kernels.count_sources(self.used_rows, self.opinions, level_counts, class_counts)
        return level_counts.tolist(), class_counts.tolist()

    def rank_sources(self, label_mask: Array, limit: int) -> tuple[Array, int]:
        """Return the slots of the `limit` most severe sources in `label_mask`, and the number that match."""
        keys, match_count = self.get_rank_keys(label_mask, limit)
        slot_mask = (1 << query_kernels.SLOT_BITS) - 1
        return keys & slot_mask, match_count

    def get_rank_keys(self, label_mask: Array, limit: int) -> tuple[Array, int]:
        """Return the `limit` highest rank keys in descending order, and the number of matching sources.

        The bits above `SLOT_BITS` are comparable between tables.
        """
        rows = self.used_rows  # read once, because another thread may grow the table
        keys = np.empty(len(rows), np.int64)
        match_count = query_kernels.compute_rank_keys(rows, self.opinions, label_mask, keys)
        negated_keys = -keys[:match_count]
        if limit < match_count:
            negated_keys = np.partition(negated_keys, limit)[:limit]
        return -np.sort(negated_keys), match_count

    def get_heavy_sources(self, min_attempts: int, limit: int) -> Array:
        """Return the `limit` flagged addresses with the most attempts, as sorted (hi, lo) rows."""
        rows = take_rows(self.used_rows, np.flatnonzero(self.used_rows["flagged"]))
        rows = rows[(rows["attempts"] >= min_attempts) & ~rows["is_prefix"]]
        rows = rows[np.argsort(-rows["attempts"])[:limit]]
        order = np.lexsort((rows["lo"], rows["hi"]))
        return np.column_stack((rows["hi"], rows["lo"]))[order]

    def select_eviction_slots(self) -> Array:
        """Return the slots of the fraction of sources with the lowest eviction rank."""
        ranks = np.empty(len(self.used_rows), np.int64)
        source_rows.compute_eviction_ranks(self.used_rows, ranks)
        threshold_index = len(self) // EVICTION_DIVISOR
        threshold = np.partition(ranks, threshold_index)[threshold_index]
        return np.flatnonzero(ranks <= threshold)

    def release_slots(self, slots: Array, *, is_eviction: bool) -> None:
        """Free `slots`. With `is_eviction`, also add their addresses to the eviction filter."""
        if is_eviction:
            self.eviction_count += len(slots)
            self._eviction_round_count += 1
            if self._eviction_round_count % EVICTION_FILTER_RESET_ROUNDS == 0:
                self._eviction_filter[:] = 0
        classified_slots = slots[self.rows["level"][slots] > 0]
        self.opinions[classified_slots] = 0
        order, partitions = sort_by_partition(self._partitions.take(slots))
        sorted_slots = slots.take(order)
        calls = []
        for shard, rows in iter_shards(partitions, self._shard_count):
            calls.append(
                partial(source_index.release_slots, self._get_arrays(shard), sorted_slots[rows], is_eviction)
            )
            self._index.row_counts[shard] -= rows.stop - rows.start
        run_calls(calls, len(slots))
        self._free_slots.release_indices(slots)

    def get_identities(self, slots: Array) -> Array:
        identities = np.zeros(len(slots), IDENTITY)
        source_rows.copy_identities(self.rows, np.ascontiguousarray(slots, np.int64), identities)
        return identities

    def get_verdicts(self, slots: Array) -> Verdicts:
        identities = self.get_identities(slots)
        features = self.features.take(slots, axis=0)
        features[identities["level"] == 0] = np.nan
        return Verdicts(identities, features, self.opinions.take(slots, axis=0))

    def save_rows(self, slots: Array) -> Array:
        return select_fields(take_rows(self.rows, slots), SAVED_SOURCE)

    def restore_rows(self, saved_rows: Array) -> Array:
        """Insert `saved_rows` and return their slots: -1 if the source exists or the table is full."""
        reserved_slots = self._free_slots.allocate_indices(len(saved_rows))
        slots = np.full(len(saved_rows), -1)
        slots[: len(reserved_slots)] = reserved_slots
        fitting_rows = saved_rows[: len(reserved_slots)]
        order, partitions = sort_by_partition(compute_partitions(fitting_rows["hi"], fitting_rows["lo"]))
        for shard, rows in iter_shards(partitions, self._shard_count):
            self._index.reserve_rows({shard: rows.stop - rows.start})
            self._index.row_counts[shard] += source_index.restore_rows(
                self._get_arrays(shard), saved_rows, order[rows], slots, self._next_serial
            )
        self._next_serial += len(saved_rows)
        self._free_slots.release_indices(reserved_slots[slots[: len(reserved_slots)] < 0])
        self.eviction_count += int((slots < 0).sum())
        return slots

    def _get_arrays(self, shard: int) -> TableArrays:
        index = self._index.shards[shard]
        return TableArrays(
            self.rows,
            self._partitions,
            index.entries,
            index.secret,
            self._eviction_filter,
            self._eviction_round_count > 0,
            self.input_clocks,
            self._window,
        )
