"""The state of a source actor, and the kernels that update many actors in one call.

Each request type and each classifier has a bit. It is set in `pending_mask` when the source has a request
to send, and in `in_flight_mask` until the reply arrives. A source never sends a request while the same one
is in flight, so a stale reply cannot overwrite a newer one.
"""

from typing import Any

import numpy as np

from cisa.bus.messages import PURGE
from cisa.compiled.index import PREFETCH_DISTANCE_ROWS
from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.records import Array

# Bits of `pending_mask` and `in_flight_mask`. A request's bit is `1 << request_type`.
LEVEL_1_BIT = 1 << 1
DEEP_LEVEL_BITS = 1 << 2 | 1 << 3 | 1 << 4
PURGE_BIT = 1 << PURGE
FIRST_CLASSIFIER_SHIFT = 8

SMALL_TARGET_COUNT = 64  # below this, any change of a target count is significant
SIGNIFICANT_CHANGE_DIVISOR = 8  # from there on, a change of more than an eighth is
NEW_SOURCE_PRIORITY = 0.75

SOURCE = np.dtype(
    [
        ("hi", "i8"),
        ("lo", "i8"),
        ("first_seen", "i8"),
        ("last_seen", "i8"),
        ("attempts", "i8"),
        ("oldest", "i8"),  # lower bound on the time of the contacts in its window
        ("serial", "i8"),  # 0 in a free slot
        ("pending_since", "f8"),  # arrival time of its oldest unclassified connection
        ("pending_mask", "u4"),
        ("in_flight_mask", "u4"),
        ("priority", "f4"),
        ("reported_attempts", "f4"),  # `attempts` when its incident was last updated
        ("deep_targets", "i2"),  # these three are its target counts when it last requested the deep levels
        ("deep_unproven", "i2"),
        ("deep_failed", "i2"),
        ("input", "u1"),
        ("level", "u1"),
        ("is_prefix", "?"),
        ("was_evicted", "?"),  # it reappeared after an eviction, so it is probably not spoofed
        ("has_stale_features", "?"),  # it changed too little to request the deep levels immediately
        ("has_new_data", "?"),  # it had a connection since the last tick
        ("has_half_open", "?"),  # so level 1 may count an unproven target as accepted
        ("flagged", "?"),
        ("needs_incident_update", "?"),
    ],
    align=True,
)

SAVED_SOURCE = np.dtype(
    [
        (name, SOURCE[name])
        for name in ("hi", "lo", "first_seen", "last_seen", "attempts", "oldest", "input", "is_prefix")
    ]
)


@inline
def _prefetch_row(rows: Array, slots: Array, i: int) -> None:
    prefetch(rows, slots[min(i + PREFETCH_DISTANCE_ROWS, len(slots) - 1)])


@kernel
def mark_requests_in_flight(
    rows: Array, slots: Array, request_bit: int, out_slots: Array, out_serials: Array, out_priorities: Array
) -> int:
    """Move `request_bit` from the pending mask to the in-flight mask of each source in `slots`.

    Skip sources that already have this request in flight. Return the number of rows written to `out_*`.
    """
    count = 0
    for i, slot in enumerate(slots):
        _prefetch_row(rows, slots, i)
        row = rows[slot]
        if row.pending_mask & request_bit and not row.in_flight_mask & request_bit:
            row.pending_mask &= ~request_bit
            row.in_flight_mask |= request_bit
            out_slots[count] = slot
            out_serials[count] = row.serial
            out_priorities[count] = row.priority
            count += 1
    return count


@kernel
def select_updates(
    rows: Array,
    slots: Array,
    classifier_bit: int,
    lowest_level: int,
    min_attempts: int,
    sees_prefixes: bool,
    out_slots: Array,
) -> int:
    """List the `slots` that meet a classifier's declarations, and clear its bit in the others' pending masks.

    Return the number of `out_slots`.
    """
    count = 0
    for i, slot in enumerate(slots):
        _prefetch_row(rows, slots, i)
        row = rows[slot]
        if (
            row.level >= lowest_level
            and row.attempts >= min_attempts
            and (sees_prefixes or not row.is_prefix)
        ):
            out_slots[count] = slot
            count += 1
        else:
            row.pending_mask &= ~classifier_bit
    return count


@kernel
def copy_identities(rows: Array, slots: Array, out_identities: Array) -> None:
    for i, slot in enumerate(slots):
        _prefetch_row(rows, slots, i)
        row = rows[slot]
        identity = out_identities[i]
        identity.hi = row.hi
        identity.lo = row.lo
        identity.first_seen = row.first_seen
        identity.last_seen = row.last_seen
        identity.attempts = row.attempts
        identity.is_prefix = row.is_prefix
        identity.level = row.level


@kernel
def complete_requests(
    rows: Array, slots: Array, serials: Array, request_bit: int, out_is_current: Array
) -> None:
    """Clear the in-flight `request_bit` of the `slots` whose serial still matches `serials`."""
    for i in range(len(slots)):
        _prefetch_row(rows, slots, i)
        row = rows[slots[i]]
        out_is_current[i] = row.serial == serials[i]
        if out_is_current[i]:
            row.in_flight_mask &= ~request_bit


@kernel
def store_features(
    rows: Array,
    matrix: Array,
    slots: Array,
    first_level: int,
    last_level: int,
    columns: Array,
    values: Array,
    classifier_bits: int,
) -> int:
    """Copy `columns` of `values`, which are those of the levels, to `matrix`. Set `classifier_bits` pending.

    Return the union of the sources' pending masks.
    """
    pending_bits = 0
    for i in range(len(slots)):
        upcoming_slot = slots[min(i + PREFETCH_DISTANCE_ROWS, len(slots) - 1)]
        prefetch(matrix, upcoming_slot * matrix.shape[1])
        prefetch(matrix, (upcoming_slot + 1) * matrix.shape[1] - 1)
        row = rows[slots[i]]
        features = matrix[slots[i]]
        if row.level == 0:
            for column in range(len(features)):
                features[column] = np.nan
        if row.level < first_level - 1:
            # The lower levels were purged while this request was in flight, so repeat it after them.
            row.pending_mask |= (2 << last_level) - (1 << first_level)
        else:
            for column in columns:
                features[column] = values[i, column]
            row.level = max(row.level, last_level)
            row.pending_mask |= classifier_bits
        pending_bits |= row.pending_mask
    return pending_bits


@inline
def _is_significant_change(count: Any, previous_count: int) -> bool:
    tolerance = 0 if previous_count < SMALL_TARGET_COUNT else previous_count // SIGNIFICANT_CHANGE_DIVISOR
    return bool(abs(count - previous_count) > tolerance)


@kernel
def schedule_deep_levels(rows: Array, slots: Array, level_1_features: Array, min_unproven: int) -> None:
    """Set the deep levels pending for the `slots` whose target counts changed significantly.

    The deep levels cost a scan of the whole window, so a small change is deferred to the next tick.
    A source that is still at level 1 stays there while it has fewer than `min_unproven` unproven targets.
    """
    for i in range(len(slots)):
        row = rows[slots[i]]
        features = level_1_features[i]
        target_count = np.int16(features.targets)
        failed_count = np.int16(features.failed_targets)
        unproven_count = np.int16(features.targets - features.accepted_targets)
        is_needed = row.level > 1 or row.has_half_open or unproven_count >= min_unproven
        if (
            _is_significant_change(unproven_count, row.deep_unproven)
            or _is_significant_change(failed_count, row.deep_failed)
            or target_count >= 2 * row.deep_targets
        ):
            row.deep_targets = target_count
            row.deep_unproven = unproven_count
            row.deep_failed = failed_count
            row.pending_mask |= DEEP_LEVEL_BITS if is_needed else 0
            row.has_stale_features = False
        else:
            row.has_stale_features = is_needed


@kernel
def scan_sources(
    rows: Array,
    input_id: int,
    cutoff: int,
    purge_slack: int,
    refresh_busy: bool,
    out_expired_slots: Array,
    out_ready_slots: Array,
) -> tuple[int, int]:
    """List the sources of `input_id` that were last seen before `cutoff`, and those with deferred work.

    Unless `refresh_busy`, a source with new data and no pending request stays deferred if it is already
    flagged or has few unproven targets. Return the number of expired slots and of ready slots.
    """
    expired_count = 0
    ready_count = 0
    for slot in range(len(rows)):
        row = rows[slot]
        if row.serial == 0 or row.input != input_id:
            continue
        if row.last_seen < cutoff and not row.in_flight_mask and not row.needs_incident_update:
            out_expired_slots[expired_count] = slot
            expired_count += 1
            continue
        is_busy = row.has_new_data
        row.has_new_data = False
        if (
            is_busy
            and not refresh_busy
            and not row.pending_mask
            and (row.flagged or row.deep_unproven < SMALL_TARGET_COUNT)
        ):
            continue
        if row.oldest < cutoff - purge_slack:
            row.pending_mask |= PURGE_BIT
        if row.has_stale_features:
            row.pending_mask |= DEEP_LEVEL_BITS
            row.has_stale_features = False
        if row.pending_mask or row.needs_incident_update:
            out_ready_slots[ready_count] = slot
            ready_count += 1
    return expired_count, ready_count


@kernel
def compute_eviction_ranks(rows: Array, out_ranks: Array) -> None:
    """Rank each source by tier, then by serial. The lowest ranks are evicted first, and free slots last.

    A spoofed source makes a single attempt, which puts it in the lowest tier.
    """
    for slot in range(len(rows)):
        row = rows[slot]
        tier = min(row.attempts, 3) + row.was_evicted + min(row.deep_unproven, SMALL_TARGET_COUNT)
        tier += 128 * row.flagged  # above the tier of any unflagged source
        out_ranks[slot] = (np.int64(tier) << 52 | row.serial) if row.serial else 1 << 62
