"""Kernels that scan the whole source table for the API and the metrics."""

import numpy as np

from cisa.bus.messages import PRIMARY_INDEX
from cisa.compiled.kernels import kernel
from cisa.records import Array

# A rank key holds, from the most significant bits down: severity, attempt count, slot.
_ATTEMPT_BITS = 29
SLOT_BITS = 29

_FLAGGED_SEVERITY = 8  # added to the primary label, so that flagged sources rank first


@kernel
def count_sources(rows: Array, opinions: Array, level_counts: Array, class_counts: Array) -> None:
    """Add each source to `level_counts` and to `class_counts`, the latter by its primary label.

    A /64 counts only while it is flagged. An unclassified source counts as the first class, `too_early`.
    """
    for slot in range(len(rows)):
        row = rows[slot]
        if row.serial and (row.flagged or not row.is_prefix):
            label = np.int64(opinions[slot, PRIMARY_INDEX].label) if row.level else 0
            level_counts[row.level] += 1
            class_counts[max(label - 1, 0)] += 1


@kernel
def compute_rank_keys(rows: Array, opinions: Array, label_mask: Array, out_keys: Array) -> int:
    """Write the rank key of each source that has a label in `label_mask`. Return the number of keys."""
    key_count = 0
    for slot in range(len(rows)):
        row = rows[slot]
        if not row.serial or (row.is_prefix and not row.flagged):
            continue
        label = max(opinions[slot, PRIMARY_INDEX].label, 1) if row.level else 1
        is_selected = label_mask[PRIMARY_INDEX, label]
        if row.level:
            for classifier_index in range(PRIMARY_INDEX + 1, opinions.shape[1]):
                is_selected |= label_mask[classifier_index, opinions[slot, classifier_index].label]
        if is_selected:
            severity = _FLAGGED_SEVERITY * row.flagged + label
            attempts = min(row.attempts, (1 << _ATTEMPT_BITS) - 1)
            out_keys[key_count] = (severity << _ATTEMPT_BITS | attempts) << SLOT_BITS | slot
            key_count += 1
    return key_count
