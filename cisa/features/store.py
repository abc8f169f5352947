"""The windows of all sources within one memory budget, with operations on batches of slots."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from cisa.addresses import Network, pack_networks
from cisa.bus.partitions import NO_PARTITION, PARTITION_COUNT, iter_shards, sort_by_partition
from cisa.compiled.free_list import FreeList
from cisa.compiled.index import BYTES_PER_ROW, ShardedIndex
from cisa.compiled.threads import divide_cost, get_thread_count, run_calls
from cisa.features import contact_copies, levels, windows
from cisa.features.catalogue import BUILT_IN_NAMES, Contacts, view_as_rows
from cisa.features.groups import allocate_scratch_buffers
from cisa.features.scope import SCOPE, compute_scopes
from cisa.features.sketches import SKETCH
from cisa.features.windows import (
    ACCEPTED,
    CONTACT,
    COUNTERS,
    INTERLEAVED_LIST_COUNT,
    MAX_CONTACTS,
    NULL_INDEX,
    SAVED_CONTACT,
    SAVED_WINDOW,
    WINDOW,
    Pool,
    Shard,
)
from cisa.records import Array, Records, select_fields, take_rows

BYTES_PER_CONTACT = CONTACT.itemsize + 4 + BYTES_PER_ROW + SKETCH.itemsize // MAX_CONTACTS
BYTES_PER_WINDOW = WINDOW.itemsize + 1
EVIDENCE_CONTACT_COUNT = 64  # this many unproven contacts suffice to classify a source as a scanner
MAX_ACCEPTED_SAMPLES = 50
_TIME_BITS = 56
_SOURCE_OVERHEAD_CONTACTS = 4  # the fixed cost of a source's deep features, in contacts


class WindowStore:
    """Windows for `slot_count` sources that share a pool of `contact_capacity` contacts."""

    def __init__(self, slot_count: int, contact_capacity: int) -> None:
        sketch_count = 1 + PARTITION_COUNT * (1 + contact_capacity // MAX_CONTACTS // PARTITION_COUNT)
        self.capacity = contact_capacity
        self._thread_count = get_thread_count()
        self._index = ShardedIndex(self._thread_count, contact_capacity)
        self._free_contacts = FreeList(NULL_INDEX + 1, contact_capacity + 1)
        self._pool = Pool(
            windows=np.zeros(slot_count, WINDOW),
            partitions=np.zeros(slot_count, np.uint8),
            contacts=np.zeros(contact_capacity + 1, CONTACT),
            sketches=np.zeros(sketch_count, SKETCH),
            sketch_usage=np.zeros(sketch_count, np.bool_),
        )
        self._scratch_buffers = [allocate_scratch_buffers() for _ in range(self._thread_count)]

    def __len__(self) -> int:
        """Return the number of contacts in use."""
        return self.capacity - len(self._free_contacts)

    def get_contact_counts(self, slots: Array) -> Array:
        return self._pool.windows["targets"][slots]

    def add_records(
        self,
        records: Records,
        record_indices: Array,
        slots: Array,
        partitions: Array,
        home_networks: Iterable[Network] = (),
    ) -> None:
        """Add `records[record_indices[i]]` to the window of `slots[i]`, whose source is in `partitions[i]`.

        `partitions` must be sorted, and `len(self) + len(slots)` must not exceed the capacity.
        """
        self._update_shards(
            windows.add_records,
            partitions,
            (record_indices, slots, partitions),
            (records, pack_networks(home_networks)),
            count_new_contacts=lambda rows: rows.stop - rows.start,
        )

    def evict_contacts(self) -> Array:
        """Evict contacts until a quarter of the pool is free, and return the slots that lost some.

        Windows with the fewest unproven targets go first, and among those the least recently active.
        They are truncated to `EVIDENCE_CONTACT_COUNT`, and emptied only if that does not free enough.
        """
        table = self._pool.windows
        slots = np.flatnonzero(table["targets"])
        unproven_counts = table["targets"][slots] - table["by_state"][slots, ACCEPTED]
        rank = np.minimum(unproven_counts, EVIDENCE_CONTACT_COUNT).astype(np.int64) << _TIME_BITS
        slots = slots[np.argsort(rank | table["last"][slots].clip(0, (1 << _TIME_BITS) - 1))]
        truncated_slots = []
        for max_length in (EVIDENCE_CONTACT_COUNT, 0):
            excess = len(self) - self.capacity * 3 // 4
            candidates = slots[table["targets"][slots] > max_length]
            cumulative_freed = np.cumsum(table["targets"][candidates] - max_length)
            selected_count = np.searchsorted(cumulative_freed, excess) + 1 if excess > 0 else 0
            selected = np.sort(candidates[:selected_count])
            self._truncate_windows(selected, max_length)
            truncated_slots.append(selected)
        return np.concatenate(truncated_slots)

    def clear_windows(self, slots: Array) -> None:
        self._truncate_windows(slots, 0)

    def expire_contacts(self, slots: Array, cutoffs: Array, window_duration: int) -> Array:
        """Remove contacts last tried before `cutoffs`. Return each window's oldest remaining time."""
        order, partitions = sort_by_partition(self._pool.partitions.take(slots))
        sorted_times, oldest_times = np.empty((2, len(slots)), np.int64)
        columns = (slots.take(order), cutoffs.take(order), sorted_times)
        self._update_shards(windows.expire_contacts, partitions, columns, (window_duration,))
        oldest_times[order] = sorted_times
        return oldest_times

    def get_contacts(self, slots: Array) -> Contacts:
        """Return a copy of the contacts of `slots`."""
        starts = np.zeros(len(slots) + 1, np.int64)
        self.get_contact_counts(slots).cumsum(out=starts[1:])
        rows = np.empty(starts[-1], CONTACT)
        contact_copies.gather_contacts(self._pool, slots, starts, self._scratch_buffers[0].lanes, rows)
        return Contacts(rows, starts)

    def compute_scopes(self, slots: Array, contacts: Contacts, actions: Array) -> Array:
        """Return a `SCOPE` per slot, and record that its scan is reported or withdrawn, as `actions` says.

        `contacts` is the result of `get_contacts`, and is marked too.
        """
        scopes = np.zeros(len(slots), SCOPE)
        scopes["action"] = actions
        compute_scopes(self._pool, self._scratch_buffers[0], slots, contacts.starts, contacts.rows, scopes)
        return scopes

    def compute_features(self, first_level: int, last_level: int, slots: Array) -> Array:
        """Return a row of `BUILT_IN_NAMES` per slot: level 1, or a range of deeper levels. Others are 0."""
        values = np.zeros((len(slots), len(BUILT_IN_NAMES)), np.float32)
        rows = view_as_rows(values)
        if first_level == 1:
            levels.compute_level_1(self._pool, slots, rows)
            return values
        # This only reads the windows, so the threads can have equal shares instead of shards.
        cumulative_costs = (self.get_contact_counts(slots) + _SOURCE_OVERHEAD_CONTACTS).cumsum()
        total_cost = int(cumulative_costs[-1])
        boundaries = divide_cost(total_cost, self._thread_count)
        offsets = cumulative_costs.searchsorted(boundaries, "right").tolist()
        calls = [
            partial(
                levels.compute_deep_levels,
                self._pool,
                scratch,
                slots[start:end],
                first_level,
                last_level,
                rows[start:end],
            )
            for scratch, (start, end) in zip(self._scratch_buffers, pairwise(offsets), strict=False)
        ]
        run_calls(calls, total_cost)
        return values

    def save_windows(self, slots: Array) -> dict[str, Any]:
        saved_windows = select_fields(take_rows(self._pool.windows, slots), SAVED_WINDOW)
        sketch_indices = saved_windows["sketch"]
        return {
            "windows": saved_windows,
            "contacts": select_fields(self.get_contacts(slots).rows, SAVED_CONTACT),
            "sketches": take_rows(self._pool.sketches, sketch_indices[sketch_indices != NULL_INDEX]),
        }

    def restore_windows(self, saved: dict[str, Any], slots: Array, partitions: Array) -> None:
        """Fill the windows of `slots` from `saved`. Skip a slot of -1, and those that exceed the capacity."""
        contacts = select_fields(saved["contacts"], SAVED_CONTACT)
        if "completions" not in saved["contacts"].dtype.names:  # the first format had no half-open targets
            contacts["completions"] = contacts["state"] == ACCEPTED
        contact_counts = saved["windows"]["targets"].astype(np.int64)
        contact_starts = contact_counts.cumsum() - contact_counts
        sketch_indices = np.cumsum(saved["windows"]["sketch"] != NULL_INDEX) - 1
        is_restored = (slots >= 0) & (np.cumsum(contact_counts * (slots >= 0)) <= len(self._free_contacts))
        self._pool.partitions[slots[is_restored]] = partitions[is_restored]
        order, partitions = sort_by_partition(np.where(is_restored, partitions, NO_PARTITION))
        self._update_shards(
            windows.restore_windows,
            partitions,
            (slots[order], take_rows(saved["windows"], order), contact_starts[order], sketch_indices[order]),
            (contacts, saved["sketches"]),
            count_new_contacts=lambda rows: int(contact_counts[order[rows]].sum()),
        )

    def _truncate_windows(self, slots: Array, max_length: int) -> None:
        order, partitions = sort_by_partition(self._pool.partitions.take(slots))
        self._update_shards(windows.truncate_windows, partitions, (slots.take(order),), (max_length,))

    def _update_shards(
        self,
        update_shard: Callable[..., None],
        partitions: Array,
        columns: tuple[Array, ...],
        arguments: tuple[Any, ...],
        count_new_contacts: Callable[[slice], int] = lambda _rows: 0,
    ) -> None:
        """Call the kernel `update_shard` with each shard, its rows of `columns`, and `arguments`.

        `partitions` is sorted, and has the partition of each row. `count_new_contacts` returns the most
        contacts that a range of rows can allocate.
        """
        rows_by_shard = dict(iter_shards(partitions, self._thread_count))
        new_counts = {number: count_new_contacts(rows) for number, rows in rows_by_shard.items()}
        # A window's second contact adds an entry for the first too.
        self._index.reserve_rows({number: 2 * count for number, count in new_counts.items()})
        shards = {}
        calls = []
        for number, rows in rows_by_shard.items():
            index = self._index.shards[number]
            shards[number] = Shard(
                index_entries=index.entries,
                secret=index.secret,
                reserved_contacts=self._free_contacts.allocate_indices(new_counts[number]),
                released_contacts=np.empty(len(self), np.int32),
                counters=np.zeros(1, COUNTERS),
                cursors=np.empty(INTERLEAVED_LIST_COUNT, np.int64),
            )
            shard_columns = (column[rows] for column in columns)
            calls.append(partial(update_shard, self._pool, shards[number], *shard_columns, *arguments))
        run_calls(calls, len(partitions))
        for number, shard in reversed(shards.items()):
            allocated_count, released_count, added_entry_count = shard.counters.item()
            self._free_contacts.release_indices(shard.reserved_contacts[allocated_count:])
            self._free_contacts.release_indices(shard.released_contacts[:released_count])
            self._index.row_counts[number] += added_entry_count


def sample_contacts(contacts: Contacts) -> tuple[Array, Array]:
    """Return each source's latest unproven contact, and up to `MAX_ACCEPTED_SAMPLES` accepted ones."""
    source_count = len(contacts.starts) - 1
    latest_unproven = np.zeros(source_count, CONTACT)
    accepted = np.zeros((source_count, MAX_ACCEPTED_SAMPLES), CONTACT)
    contact_copies.sample_contacts(contacts.rows, contacts.starts, latest_unproven, accepted)
    return latest_unproven, accepted
