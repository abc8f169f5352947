"""Each source's window: the distinct targets that it tried, and the outcome for each.

A target is an address, protocol and port, and a contact is one source's entry for one target. A window is a
linked list of contacts, newest first, in a shared pool. Its totals are updated incrementally.

Threads can update different shards at once: each has its own hash index, and allocates and releases contacts
in arrays of its own. Most sources try only one target, so a contact is indexed only once it has a sibling.
"""

from typing import NamedTuple

import numpy as np

from cisa.bus.partitions import PARTITION_COUNT
from cisa.compiled.index import (
    PREFETCH_DISTANCE_ROWS,
    compute_tag,
    find_entry,
    insert_entry,
    predict_row,
    prefetch_entry,
    remove_entry,
)
from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.features.sketches import add_to_sketch, rotate_generations
from cisa.records import (
    ADDRESS_RESOLUTION,
    ICMP,
    ICMPV6,
    INCIDENTAL_PORT,
    REVISION,
    SECOND,
    WEAK,
    Array,
    Outcome,
    Records,
    RecordType,
    Row,
)

# A contact keeps the highest state that any of its attempts reached.
UNKNOWN, PERMITTED, FAILED, ACCEPTED = range(4)
STATE_NAMES = ("unknown", "permitted", "failed", "accepted")

# Bits of a contact's `traits`.
RESOLUTION = 1 << 0  # ARP or neighbour discovery
INCIDENTAL = 1 << 1  # every attempt was marked `INCIDENTAL_PORT`
DISCOUNTED_FAILURE = 1 << 2  # an attempt of either kind failed; it counts only toward sweeps of its service
LOST = 1 << 3  # it accepted an attempt, but the latest one failed
REPORTED = 1 << 4  # it is evidence in an incident: see scope.py
INTERNAL = 1 << 5  # it is repeated, by a source in the home networks or in its IPv6 /48
INDEXED = 1 << 7  # it has an entry in the hash index

ROUND_MICROSECONDS = 30 * SECOND
_MAX_UINT8 = 255
_PREFETCH_STAGE_ROWS = 6

MAX_CONTACTS = 4096  # per source; at this limit the older half moves into a sketch
INTERLEAVED_LIST_COUNT = 32  # lists that are traversed together, so that their cache misses overlap
MAX_PREFETCHED_CONTACTS = 128  # per list
NULL_INDEX = 0  # contact 0 and sketch 0 are never allocated, so zeroed memory is an empty window

CONTACT = np.dtype(
    [
        ("dst_hi", "i8"),
        ("dst_lo", "i8"),
        ("last", "i8"),  # time of the latest attempt
        ("tries", "u4"),  # number of attempts
        ("next", "i4"),  # index of the next older contact of the same window
        ("slot", "i4"),
        ("port", "u2"),
        ("proto", "u1"),
        ("state", "u1"),
        ("traits", "u1"),
        ("rounds", "u1"),  # intervals of `ROUND_MICROSECONDS` with an attempt; saturates, like the next
        ("completions", "u1"),  # accepted attempts that did not stay half-open
        ("src_port", "u2"),  # of the latest attempt that was not accepted; 0 if unknown
    ]
)

WINDOW = np.dtype(
    [
        ("first", "i8"),
        ("last", "i8"),
        ("attempts", "i8"),
        ("peak_time", "i8"),
        ("peak_rate", "i4"),
        ("rate", "i4"),  # attempts in the second of `last`
        ("targets", "i4"),
        ("by_state", "i2", 4),  # number of contacts in each state
        ("head", "i4"),  # index of the newest contact
        ("sketch", "i4"),
        ("reported", "i4"),  # number of contacts marked `REPORTED`, including those released since
    ],
    align=True,
)

SAVED_CONTACT = np.dtype(
    [(name, CONTACT[name]) for name in CONTACT.names or () if name not in ("next", "slot", "src_port")]
)
SAVED_WINDOW = np.dtype(
    [
        (name, WINDOW[name])
        for name in ("first", "last", "attempts", "peak_time", "peak_rate", "rate", "targets", "sketch")
    ]
)

# The effect of one kernel call.
COUNTERS = np.dtype([("allocated_count", "i8"), ("released_count", "i8"), ("added_entry_count", "i8")])


class Pool(NamedTuple):
    """The arrays that hold all windows."""

    windows: Array  # indexed by source slot
    partitions: Array  # indexed by source slot
    contacts: Array
    sketches: Array  # consecutive ones belong to consecutive partitions
    sketch_usage: Array  # by sketch: whether a window has it


class Shard(NamedTuple):
    """The arrays that one thread needs in order to add and release contacts."""

    index_entries: Array  # hash index from slot and target to contact
    secret: Array
    reserved_contacts: Array  # the free indices into `Pool.contacts` that the call may allocate, in order
    released_contacts: Array  # receives the indices that it frees
    counters: Array  # one `COUNTERS` row
    cursors: Array  # scratch: the current contact of each interleaved list


@inline
def _hash_target(secret: Array, slot: int, dst_hi: int, dst_lo: int, proto: int, port: int) -> int:
    return compute_tag(secret, dst_hi, dst_lo, int(np.int64(slot) << 24 | np.int64(proto) << 16 | port))


@inline
def _hash_contact(shard: Shard, contact: Row) -> int:
    return _hash_target(
        shard.secret, contact.slot, contact.dst_hi, contact.dst_lo, contact.proto, contact.port
    )


@inline
def _get_target_port(record: Row) -> int:
    return 0 if record.proto == ICMP or record.proto == ICMPV6 else int(record.dst_port)


@inline
def _is_internal(record: Row, home_networks: Array) -> bool:
    for network in home_networks:
        if record.src_hi & network[2] == network[0] and record.src_lo & network[3] == network[1]:
            return True
    return bool(record.src_hi != 0 and record.src_hi >> 16 == record.dst_hi >> 16)


@inline
def _index_contact(shard: Shard, contact: Row, index: int) -> None:
    insert_entry(shard.index_entries, _hash_contact(shard, contact), index)
    contact.traits |= INDEXED
    shard.counters[0].added_entry_count += 1


@inline
def _add_contact(pool: Pool, shard: Shard, slot: int, target: Row, port: int) -> Row:
    """Prepend a contact with the host and protocol of `target` to the window of `slot`, and return it."""
    counters = shard.counters[0]
    window = pool.windows[slot]
    index = int(np.int64(shard.reserved_contacts[counters.allocated_count]))
    counters.allocated_count += 1
    if counters.allocated_count + PREFETCH_DISTANCE_ROWS < len(shard.reserved_contacts):
        prefetch(pool.contacts, shard.reserved_contacts[counters.allocated_count + PREFETCH_DISTANCE_ROWS])
    contact = pool.contacts[index]
    contact.dst_hi = target.dst_hi
    contact.dst_lo = target.dst_lo
    contact.proto = target.proto
    contact.port = port
    contact.slot = slot
    contact.next = window.head
    contact.tries = contact.traits = contact.rounds = contact.completions = contact.src_port = 0
    contact.state = UNKNOWN
    if window.targets == 1 and not pool.contacts[window.head].traits & INDEXED:
        _index_contact(shard, pool.contacts[window.head], int(np.int64(window.head)))
    if window.targets:
        _index_contact(shard, contact, index)
    window.head = index
    window.targets += 1
    window.by_state[UNKNOWN] += 1
    return contact


@inline
def _release_contact(pool: Pool, shard: Shard, window: Row, index: int) -> None:
    """Free the contact at `index`. Its `next` field stays valid, and the caller must unlink it."""
    contact = pool.contacts[index]
    counters = shard.counters[0]
    if contact.traits & INDEXED:
        remove_entry(shard.index_entries, _hash_contact(shard, contact), index)
        counters.added_entry_count -= 1
    window.targets -= 1
    window.by_state[contact.state] -= 1
    window.attempts -= contact.tries
    shard.released_contacts[counters.released_count] = index
    counters.released_count += 1


@inline
def _release_sketch(pool: Pool, window: Row) -> None:
    if window.sketch != NULL_INDEX:
        pool.sketch_usage[window.sketch] = False
        window.sketch = NULL_INDEX


@inline
def _allocate_sketch(pool: Pool, slot: int) -> None:
    """Give the window of `slot` an empty sketch, unless it has one or its partition has none free."""
    window = pool.windows[slot]
    for index in range(1 + pool.partitions[slot], len(pool.sketches), PARTITION_COUNT):
        if window.sketch == NULL_INDEX and not pool.sketch_usage[index]:
            pool.sketch_usage[index] = True
            window.sketch = index
            for _generation in range(2):
                rotate_generations(pool.sketches[index], window.last)


@inline
def _truncate_window(pool: Pool, shard: Shard, window: Row, max_length: int) -> None:
    """Release all but the newest `max_length` contacts, adding them to the window's sketch if it has one."""
    index = np.int64(window.head)
    last_retained = NULL_INDEX
    for _ in range(min(max_length, window.targets)):
        last_retained = int(index)
        index = np.int64(pool.contacts[index].next)
    if last_retained == NULL_INDEX:
        window.head = NULL_INDEX
    else:
        pool.contacts[last_retained].next = NULL_INDEX
    while index != NULL_INDEX:
        if window.sketch != NULL_INDEX:
            add_to_sketch(pool.sketches[window.sketch], pool.contacts[index])
        _release_contact(pool, shard, window, int(index))
        index = np.int64(pool.contacts[index].next)


@inline
def _promote_state(window: Row, contact: Row, state: int) -> None:
    if state > contact.state:
        window.by_state[contact.state] -= 1
        window.by_state[state] += 1
        contact.state = state


@inline
def _apply_outcome(window: Row, contact: Row, record: Row) -> None:
    """Update the state, traits and completion count of `contact` with the outcome of `record`."""
    if not record.marks & INCIDENTAL_PORT:
        contact.traits &= ~INCIDENTAL
    if record.outcome != Outcome.ACCEPTED and record.dst_port == contact.port:
        contact.src_port = record.src_port
    if record.outcome >= Outcome.HALF_OPEN.value:
        _promote_state(window, contact, ACCEPTED)
        contact.traits &= ~LOST
        if record.outcome == Outcome.ACCEPTED:
            contact.completions = min(contact.completions + 1, _MAX_UINT8)
        elif record.marks & REVISION and record.form == RecordType.PACKET and contact.completions:
            contact.completions -= 1  # the attempt was reported as accepted at its SYN-ACK
    elif record.outcome == Outcome.PERMITTED:
        _promote_state(window, contact, PERMITTED)
    elif record.outcome >= Outcome.REFUSED.value and not record.marks & WEAK:
        if contact.completions:
            contact.traits |= LOST
        elif record.marks & (INCIDENTAL_PORT | ADDRESS_RESOLUTION):
            contact.traits |= DISCOUNTED_FAILURE
        else:
            _promote_state(window, contact, FAILED)


@inline
def _count_attempts(window: Row, contact: Row, record: Row) -> None:
    if not contact.rounds or record.time // ROUND_MICROSECONDS > contact.last // ROUND_MICROSECONDS:
        contact.rounds = min(contact.rounds + 1, _MAX_UINT8)
    contact.last = max(contact.last, record.time)
    attempt_count = min(np.int64(record.count), (1 << 32) - 1 - np.int64(contact.tries))  # saturates
    if window.attempts == 0 and window.sketch == NULL_INDEX:
        window.first = window.last = record.time
        window.rate = window.peak_rate = 0
    contact.tries += attempt_count
    window.attempts += attempt_count
    window.first = min(window.first, record.time)
    # Unanswered attempts are reported after a timeout, and thus out of order. A record from an earlier
    # second is excluded from the rate and does not reset it.
    if record.time // SECOND > window.last // SECOND:
        window.rate = 0
    window.rate += record.time // SECOND >= window.last // SECOND
    window.last = max(window.last, record.time)
    if window.rate >= window.peak_rate:
        window.peak_rate = window.rate
        window.peak_time = window.last


@inline
def _hash_record(shard: Shard, slot: int, record: Row) -> int:
    port = _get_target_port(record)
    return _hash_target(shard.secret, slot, record.dst_hi, record.dst_lo, record.proto, port)


@inline
def _is_same_target(contact: Row, record: Row) -> bool:
    is_same_host = contact.dst_lo == record.dst_lo and contact.dst_hi == record.dst_hi
    return bool(is_same_host and contact.proto == record.proto and contact.port == _get_target_port(record))


@inline
def _find_contact(pool: Pool, shard: Shard, slot: int, record: Row) -> int:
    """Return the index of the contact of `slot` with the target of `record`, or `NULL_INDEX`."""
    window = pool.windows[slot]
    if window.targets <= 1:
        index = int(np.int64(window.head))
        return index if window.targets and _is_same_target(pool.contacts[index], record) else NULL_INDEX
    tag = _hash_record(shard, slot, record)
    index, bucket = find_entry(shard.index_entries, tag, tag)
    while index >= 0:
        if pool.contacts[index].slot == slot and _is_same_target(pool.contacts[index], record):
            return index
        index, bucket = find_entry(shard.index_entries, tag, bucket + 1)
    return NULL_INDEX


@inline
def _prefetch_records(
    pool: Pool, shard: Shard, records: Records, indices: Array, slots: Array, i: int
) -> None:
    """Prefetch in three stages, each nearer to `i`: a record and its window, its entry, then its contact."""
    far = i + 3 * _PREFETCH_STAGE_ROWS
    middle = i + 2 * _PREFETCH_STAGE_ROWS
    near = i + _PREFETCH_STAGE_ROWS
    if far >= len(slots):
        return
    prefetch(records, indices[far])
    prefetch(pool.windows, slots[far])
    window = pool.windows[slots[middle]]
    if window.targets:
        prefetch(pool.contacts, window.head)
        prefetch_entry(shard.index_entries, _hash_record(shard, slots[middle], records[indices[middle]]))
    if pool.windows[slots[near]].targets > 1:
        tag = _hash_record(shard, slots[near], records[indices[near]])
        prefetch(pool.contacts, predict_row(shard.index_entries, tag))


@kernel
def add_records(
    pool: Pool,
    shard: Shard,
    record_indices: Array,
    slots: Array,
    partitions: Array,
    records: Records,
    home_networks: Array,
) -> None:
    """Add `records[record_indices[i]]` to the window of `slots[i]`, whose source is in `partitions[i]`.

    `shard` must have a reserved contact per record. `home_networks` is a result of `pack_networks`.
    """
    for i in range(len(slots)):
        _prefetch_records(pool, shard, records, record_indices, slots, i)
        record: Row = records[record_indices[i]]
        slot = slots[i]
        window = pool.windows[slot]
        index = _find_contact(pool, shard, slot, record)
        contact = pool.contacts[index]
        if index == NULL_INDEX:
            if record.marks & REVISION:
                continue
            if not window.targets:
                pool.partitions[slot] = partitions[i]
            elif window.targets >= MAX_CONTACTS:
                _allocate_sketch(pool, slot)
                _truncate_window(pool, shard, window, MAX_CONTACTS // 2)
            contact = _add_contact(pool, shard, slot, record, _get_target_port(record))
            contact.last = record.time
            contact.traits |= RESOLUTION if record.marks & ADDRESS_RESOLUTION else INCIDENTAL
        _apply_outcome(window, contact, record)
        if not record.marks & REVISION:
            _count_attempts(window, contact, record)
            if contact.rounds > 1 and not contact.traits & INTERNAL and _is_internal(record, home_networks):
                contact.traits |= INTERNAL


@inline
def _prefetch_lists(pool: Pool, shard: Shard, slots: Array, start: int) -> None:
    """Prefetch the next contact lists from `slots[start]` on. Interleaving makes the cache misses overlap."""
    cursors = shard.cursors
    active_count = min(INTERLEAVED_LIST_COUNT, len(slots) - start)
    for lane in range(active_count):
        prefetch(pool.windows, slots[min(start + INTERLEAVED_LIST_COUNT + lane, len(slots) - 1)])
        cursors[lane] = pool.windows[slots[start + lane]].head
        prefetch(pool.contacts, cursors[lane])
    for _ in range(MAX_PREFETCHED_CONTACTS):
        lane_count = active_count
        active_count = 0
        for lane in range(lane_count):
            contact = pool.contacts[cursors[lane]]
            if contact.traits & INDEXED:
                prefetch_entry(shard.index_entries, _hash_contact(shard, contact))
            prefetch(pool.contacts, contact.next)
            cursors[active_count] = contact.next
            active_count += contact.next != NULL_INDEX
        if not active_count:
            break


@kernel
def truncate_windows(pool: Pool, shard: Shard, slots: Array, max_length: int) -> None:
    """Keep the newest `max_length` contacts of each window. A `max_length` of 0 also frees its sketch."""
    for i in range(len(slots)):
        if i % INTERLEAVED_LIST_COUNT == 0:
            _prefetch_lists(pool, shard, slots, i)
        window = pool.windows[slots[i]]
        if max_length == 0:
            _release_sketch(pool, window)
            window.reported = 0
        _truncate_window(pool, shard, window, max_length)


@kernel
def expire_contacts(
    pool: Pool, shard: Shard, slots: Array, cutoffs: Array, oldest_times: Array, window_duration: int
) -> None:
    """Release contacts last tried before `cutoffs[i]`, and set `oldest_times[i]` to the oldest time left."""
    for i in range(len(slots)):
        if i % INTERLEAVED_LIST_COUNT == 0:
            _prefetch_lists(pool, shard, slots, i)
        window = pool.windows[slots[i]]
        cutoff = cutoffs[i]
        index = np.int64(window.head)
        last_retained = NULL_INDEX
        oldest_times[i] = window.last
        while index != NULL_INDEX:
            contact = pool.contacts[index]
            if contact.last >= cutoff:
                last_retained = int(index)
                oldest_times[i] = min(oldest_times[i], contact.last)
            else:
                _release_contact(pool, shard, window, int(index))
                if last_retained == NULL_INDEX:
                    window.head = contact.next
                else:
                    pool.contacts[last_retained].next = contact.next
            index = np.int64(contact.next)
        if window.sketch != NULL_INDEX:
            sketch = pool.sketches[window.sketch]
            if sketch.since < cutoff + window_duration // 2:
                rotate_generations(sketch, cutoff + window_duration)
            if sketch.attempts[1] == 0 and sketch.attempts[0] == 0:
                _release_sketch(pool, window)
            else:
                oldest_times[i] = min(oldest_times[i], sketch.since - window_duration // 2)
        window.first = max(window.first, oldest_times[i] if window.first < cutoff else 0)
        if window.peak_time < cutoff:
            window.peak_rate = window.rate
            window.peak_time = window.last


@inline
def _restore_contact(pool: Pool, shard: Shard, slot: int, saved: Row) -> None:
    contact = _add_contact(pool, shard, slot, saved, saved.port)
    contact.last = saved.last
    contact.tries = saved.tries
    contact.traits |= saved.traits & ~INDEXED
    contact.rounds = saved.rounds
    contact.completions = saved.completions
    pool.windows[slot].reported += saved.traits & REPORTED != 0
    _promote_state(pool.windows[slot], contact, saved.state)


@kernel
def restore_windows(
    pool: Pool,
    shard: Shard,
    slots: Array,
    saved_windows: Array,
    contact_starts: Array,
    sketch_indices: Array,
    saved_contacts: Array,
    saved_sketches: Array,
) -> None:
    """Fill the empty windows of `slots`. Each saved one has an index into the saved contacts and sketches."""
    for i in range(len(slots)):
        saved = saved_windows[i]
        window = pool.windows[slots[i]]
        window.first = saved.first
        window.last = saved.last
        window.attempts = saved.attempts
        window.peak_time = saved.peak_time
        window.peak_rate = saved.peak_rate
        window.rate = saved.rate
        for offset in range(saved.targets - 1, -1, -1):  # oldest first, because contacts are prepended
            _restore_contact(pool, shard, slots[i], saved_contacts[contact_starts[i] + offset])
        if saved.sketch != NULL_INDEX:
            _allocate_sketch(pool, slots[i])
        if window.sketch != NULL_INDEX:
            pool.sketches[window.sketch] = saved_sketches[sketch_indices[i]]
