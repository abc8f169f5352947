"""The kernels that find, create and remove the rows of sources, one shard at a time.

An address has more than one row if timelines report it at times that are more than a window apart. A row that
timelines share ages by the one that is furthest behind, so no clock expires the evidence of another.
"""

from typing import NamedTuple

import numpy as np

from cisa.actors.source_rows import LEVEL_1_BIT, NEW_SOURCE_PRIORITY
from cisa.bus.partitions import NO_PARTITION, PARTITION_COUNT, compute_partition, is_ipv4_address
from cisa.compiled.index import (
    PREFETCH_DISTANCE_ROWS,
    compute_tag,
    find_entry,
    insert_entry,
    prefetch_entry,
    remove_entry,
)
from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.features.sketches import hash_pair
from cisa.records import NO_EVIDENCE, REVISION, Array, Outcome, Records, Row

PREFIX_ATTEMPTS_PER_ADDRESS = 4  # the first attempts of each IPv6 address also count for its /64
MAX_TIMELINE_LAG_WINDOWS = 2  # running clocks that differ by more never share a row
_PREFETCH_STAGE_ROWS = 8


class TableArrays(NamedTuple):
    """The arrays of a `SourceTable` for the sources of one shard, in a form that kernels accept."""

    rows: Array
    partitions: Array  # by slot
    entries: Array  # of the shard's hash index
    secret: Array  # the key of its hash function
    eviction_filter: Array  # a bitmap per partition, indexed by the hash of an evicted address
    has_evicted: bool
    input_clocks: Array  # by input ID: the time of its last record or tick, or 0
    window: int  # microseconds


class Assignment(NamedTuple):
    """The input and output of `assign_records`. Each output array is as long as `reserved_slots`."""

    record_indices: Array  # input, sorted by partition
    partitions: Array  # input
    reserved_slots: Array  # input: the free slots, the same number for each record. A taken one becomes -1.
    first_serial: int  # a new source's serial is this plus twice the index of its record, plus 1 for a /64
    pair_indices: Array  # these three have an element per record and source that it counts for
    pair_slots: Array
    pair_partitions: Array
    ready_slots: Array  # the sources whose level 1 request became pending


@inline
def _compute_source_tag(secret: Array, hi: int, lo: int, is_prefix: bool) -> int:
    return compute_tag(secret, hi, lo, np.int64(is_prefix))  # type: ignore[arg-type]


@inline
def _is_same_source(row: Row, hi: int, lo: int, is_prefix: bool) -> bool:
    return bool(row.lo == lo and row.hi == hi and row.is_prefix == is_prefix)


@inline
def _find_tagged_slot(
    table: TableArrays, hi: int, lo: int, is_prefix: bool, tag: int, input_id: int, time: int
) -> int:
    """Return the slot of the source's row for `time` on the timeline `input_id`, or -1.

    Prefer a row that was last seen within a window of `time`, and then a row of that timeline.
    """
    best_slot = -1
    best_rank = 0
    slot, bucket = find_entry(table.entries, tag, tag)
    while slot >= 0:
        row = table.rows[slot]
        if _is_same_source(row, hi, lo, is_prefix):
            is_in_window = abs(time - row.last_seen) <= table.window
            if is_in_window and row.input == input_id:
                return slot
            rank = 2 * is_in_window + (row.input == input_id)
            if rank > best_rank or (rank == best_rank > 0 and row.serial < table.rows[best_slot].serial):
                best_slot = slot
                best_rank = rank
        slot, bucket = find_entry(table.entries, tag, bucket + 1)
    return best_slot


@inline
def _select_timeline(table: TableArrays, row: Row, record: Row) -> None:
    """Move `row` to the timeline of `record` if that is behind the row's, or if the row's has stopped."""
    clock = table.input_clocks[row.input] or row.last_seen
    if not clock < record.time <= clock + MAX_TIMELINE_LAG_WINDOWS * table.window:
        row.input = record.input


@inline
def _compute_filter_bit(table: TableArrays, partition: int, hi: int, lo: int) -> int:
    bit_count = 8 * len(table.eviction_filter) // PARTITION_COUNT
    return partition * bit_count + (hash_pair(hi, lo) & (bit_count - 1))


@inline
def _create_source(
    table: TableArrays, slot: int, partition: int, hi: int, lo: int, is_prefix: bool, time: int, tag: int
) -> Row:
    """Initialize and return the row of the free `slot`, except for its serial and input."""
    table.partitions[slot] = partition
    row = table.rows[slot]
    row.hi = hi
    row.lo = lo
    row.is_prefix = is_prefix
    row.first_seen = row.last_seen = row.oldest = time
    row.attempts = row.reported_attempts = 0
    row.pending_mask = row.in_flight_mask = 0
    row.pending_since = 0
    row.level = 0
    row.deep_targets = row.deep_unproven = row.deep_failed = 0
    row.priority = NEW_SOURCE_PRIORITY
    row.has_stale_features = row.has_new_data = row.has_half_open = False
    row.flagged = row.needs_incident_update = False
    row.was_evicted = False
    if table.has_evicted:
        bit = _compute_filter_bit(table, partition, hi, lo)
        row.was_evicted = table.eviction_filter[bit >> 3] >> (bit & 7) & 1
    insert_entry(table.entries, tag, slot)
    return row


@inline
def _apply_record(table: TableArrays, row: Row, record: Row, arrival_time: float) -> None:
    if not record.marks & REVISION:
        if row.input != record.input:
            _select_timeline(table, row, record)
        row.attempts += record.count
        row.first_seen = min(row.first_seen, record.time)
        row.last_seen = max(row.last_seen, record.time)
        row.oldest = min(row.oldest, record.time)
    row.has_new_data = True
    row.has_half_open |= record.outcome == Outcome.HALF_OPEN
    if row.pending_since == 0 or not row.level:
        row.pending_since = arrival_time


@kernel
def partition_records(records: Records, input_clocks: Array, out_partitions: Array) -> bool:
    """Write the partition of each record that is evidence. Return whether any has an IPv6 source."""
    has_ipv6 = False
    for i in range(len(records)):
        record: Row = records[i]
        out_partitions[i] = NO_PARTITION
        if not record.marks & NO_EVIDENCE:
            out_partitions[i] = compute_partition(record.src_hi, record.src_lo)
            has_ipv6 |= not is_ipv4_address(record.src_hi, record.src_lo)
            if not record.marks & REVISION:
                input_clocks[record.input] = record.time
    return has_ipv6


@inline
def _prefetch_sources(table: TableArrays, records: Records, batch: Assignment, i: int) -> None:
    """Prefetch in three stages, each nearer to `i`: a record, its index entry, then the row of that."""
    if i + 3 * _PREFETCH_STAGE_ROWS >= len(batch.record_indices):
        return
    prefetch(records, batch.record_indices[i + 3 * _PREFETCH_STAGE_ROWS])
    far: Row = records[batch.record_indices[i + 2 * _PREFETCH_STAGE_ROWS]]
    near: Row = records[batch.record_indices[i + _PREFETCH_STAGE_ROWS]]
    prefetch_entry(table.entries, _compute_source_tag(table.secret, far.src_hi, far.src_lo, False))
    if table.has_evicted:
        partition = batch.partitions[i + 2 * _PREFETCH_STAGE_ROWS]
        prefetch(table.eviction_filter, _compute_filter_bit(table, partition, far.src_hi, far.src_lo) >> 3)
    tag = _compute_source_tag(table.secret, near.src_hi, near.src_lo, False)
    prefetch(table.rows, find_entry(table.entries, tag, tag)[0])


@kernel
def assign_records(
    table: TableArrays, records: Records, batch: Assignment, arrival_time: float, min_attempts: int
) -> tuple[int, int, int]:
    """Count each record of `batch` for its source and its /64, creating their rows if necessary.

    Each partition takes slots from its own part of `reserved_slots`, so they do not depend on the shards.
    Return the numbers of pairs, of ready slots and of new sources.
    """
    slots_per_record = len(batch.reserved_slots) // len(batch.record_indices)
    pair_count = ready_count = new_count = reserved_index = 0
    for i in range(len(batch.record_indices)):
        _prefetch_sources(table, records, batch, i)
        record_index = batch.record_indices[i]
        record: Row = records[record_index]
        partition = batch.partitions[i]
        if i and partition != batch.partitions[i - 1]:
            reserved_index = slots_per_record * i
        for prefix_number in range(2):
            is_prefix = prefix_number == 1
            lo = 0 if is_prefix else record.src_lo
            tag = _compute_source_tag(table.secret, record.src_hi, lo, is_prefix)
            slot = _find_tagged_slot(table, record.src_hi, lo, is_prefix, tag, record.input, record.time)
            if slot < 0:
                if record.marks & REVISION:
                    break
                slot = int(np.int64(batch.reserved_slots[reserved_index]))
                batch.reserved_slots[reserved_index] = -1
                reserved_index += 1
                upcoming_index = min(reserved_index + _PREFETCH_STAGE_ROWS, len(batch.reserved_slots) - 1)
                prefetch(table.rows, batch.reserved_slots[upcoming_index])
                row = _create_source(table, slot, partition, record.src_hi, lo, is_prefix, record.time, tag)
                row.serial = batch.first_serial + 2 * record_index + prefix_number
                row.input = record.input
                new_count += 1
            row = table.rows[slot]
            _apply_record(table, row, record, arrival_time)
            batch.pair_indices[pair_count] = record_index
            batch.pair_slots[pair_count] = slot
            batch.pair_partitions[pair_count] = partition
            pair_count += 1
            if row.attempts >= min_attempts and not row.pending_mask & LEVEL_1_BIT:
                row.pending_mask |= LEVEL_1_BIT
                batch.ready_slots[ready_count] = slot
                ready_count += 1
            is_established = row.attempts > PREFIX_ATTEMPTS_PER_ADDRESS and not record.marks & REVISION
            if is_established or is_ipv4_address(record.src_hi, record.src_lo):
                break
    return pair_count, ready_count, new_count


@kernel
def release_slots(table: TableArrays, slots: Array, is_eviction: bool) -> None:
    """Remove `slots` from the index, and mark their rows as free."""
    for i in range(len(slots)):
        if i + 2 * PREFETCH_DISTANCE_ROWS < len(slots):
            prefetch(table.rows, slots[i + 2 * PREFETCH_DISTANCE_ROWS])
            upcoming_slot = slots[i + PREFETCH_DISTANCE_ROWS]
            upcoming = table.rows[upcoming_slot]
            upcoming_tag = _compute_source_tag(table.secret, upcoming.hi, upcoming.lo, upcoming.is_prefix)
            prefetch_entry(table.entries, upcoming_tag)
            if is_eviction:
                bit = _compute_filter_bit(table, table.partitions[upcoming_slot], upcoming.hi, upcoming.lo)
                prefetch(table.eviction_filter, bit >> 3)
        row = table.rows[slots[i]]
        tag = _compute_source_tag(table.secret, row.hi, row.lo, row.is_prefix)
        remove_entry(table.entries, tag, slots[i])
        row.serial = 0
        row.pending_mask = row.in_flight_mask = 0
        row.level = 0
        row.flagged = False
        if is_eviction:
            bit = _compute_filter_bit(table, table.partitions[slots[i]], row.hi, row.lo)
            table.eviction_filter[bit >> 3] |= 1 << (bit & 7)


@inline
def _rank_row(row: Row) -> tuple[bool, int, int]:
    return row.flagged, row.attempts, -row.serial


@kernel
def find_slot(table: TableArrays, hi: int, lo: int, is_prefix: bool) -> int:
    """Return the slot of a source, or -1. Of several rows, prefer a flagged one, then the most attempts."""
    tag = _compute_source_tag(table.secret, hi, lo, is_prefix)
    best_slot = -1
    slot, bucket = find_entry(table.entries, tag, tag)
    while slot >= 0:
        row = table.rows[slot]
        if _is_same_source(row, hi, lo, is_prefix) and (
            best_slot < 0 or _rank_row(row) > _rank_row(table.rows[best_slot])
        ):
            best_slot = slot
        slot, bucket = find_entry(table.entries, tag, bucket + 1)
    return best_slot


@kernel
def find_source_slots(table: TableArrays, records: Records, record_indices: Array, out_slots: Array) -> None:
    """Write the slot of the source address of each indexed record, or -1 if it is not in the table."""
    for i in range(len(record_indices)):
        record: Row = records[record_indices[i]]
        tag = _compute_source_tag(table.secret, record.src_hi, record.src_lo, False)
        out_slots[i] = _find_tagged_slot(
            table, record.src_hi, record.src_lo, False, tag, record.input, record.time
        )


@kernel
def restore_rows(
    table: TableArrays, saved_rows: Array, indices: Array, slots: Array, first_serial: int
) -> int:
    """Insert `saved_rows[i]` at `slots[i]` for each i in `indices`. Return the number of new sources.

    If the source exists, set its element of `slots` to -1 instead.
    """
    new_count = 0
    for i in indices:
        saved = saved_rows[i]
        hi = saved.hi
        lo = saved.lo
        tag = _compute_source_tag(table.secret, hi, lo, saved.is_prefix)
        if _find_tagged_slot(table, hi, lo, saved.is_prefix, tag, saved.input, saved.last_seen) >= 0:
            slots[i] = -1
            continue
        partition = compute_partition(hi, lo)
        row = _create_source(table, slots[i], partition, hi, lo, saved.is_prefix, saved.first_seen, tag)
        row.serial = first_serial + i
        row.last_seen = saved.last_seen
        row.attempts = saved.attempts
        row.oldest = saved.oldest
        row.input = saved.input
        new_count += 1
    return new_count
