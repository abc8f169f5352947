"""Recent verdict changes for the source page, in fixed-size ring buffers that overwrite the oldest."""

import numpy as np

from cisa.actors.classifiers import ClassifierEntry
from cisa.bus.messages import PRIMARY_INDEX
from cisa.records import Array, concatenate_rows, take_rows

HISTORY_CAPACITY = 1 << 16  # changes per ring

# Unreported changes have a separate ring, so that many normal clients cannot overwrite a scanner's history.
_REPORTABLE_RING = 0
_UNREPORTED_RING = 1

CHANGE = np.dtype(
    [
        ("hi", "i8"),
        ("lo", "i8"),
        ("last_seen", "i8"),
        ("attempts", "i8"),
        ("sequence_number", "i8"),  # starts at 1, so 0 marks an unused row
        ("is_prefix", "?"),
        ("classifier_index", "u1"),
        ("label", "u1"),
        ("level", "u1"),
    ]
)


class VerdictHistory:
    """The most recent `CHANGE` rows of all sources."""

    def __init__(self) -> None:
        self._rings = np.zeros((2, HISTORY_CAPACITY), CHANGE)
        self._write_counts = [0, 0]

    def record_changes(
        self,
        classifier_index: int,
        entry: ClassifierEntry,
        rows: Array,
        slots: Array,
        old_opinions: Array,
        new_opinions: Array,
    ) -> None:
        """Record where one classifier's opinions on `slots` changed. `rows` is the source table.

        A reportable opinion also counts as changed if its level rose. Changes between unreported labels
        are recorded for the primary classifier only.
        """
        is_reportable = (
            entry.is_reportable[new_opinions["label"]] | entry.is_reportable[old_opinions["label"]]
        )
        has_new_label = new_opinions["label"] != old_opinions["label"]
        has_higher_level = new_opinions["level"] > old_opinions["level"]
        mask_by_ring = {_REPORTABLE_RING: is_reportable & (has_new_label | has_higher_level)}
        if classifier_index == PRIMARY_INDEX:
            mask_by_ring[_UNREPORTED_RING] = has_new_label & ~is_reportable
        for ring_index, mask in mask_by_ring.items():
            indices = np.flatnonzero(mask)[-HISTORY_CAPACITY:]
            if not len(indices):
                continue
            changes = np.empty(len(indices), CHANGE)
            for field in ("hi", "lo", "last_seen", "attempts", "is_prefix"):
                changes[field] = rows[field][slots[indices]]
            changes["classifier_index"] = classifier_index
            changes["label"] = new_opinions["label"][indices]
            changes["level"] = new_opinions["level"][indices]
            self._append_changes(ring_index, changes)

    def get_changes(self, hi: int, lo: int, is_prefix: bool) -> Array:
        """Return the changes of one source, oldest first."""
        changes = concatenate_rows([ring[np.flatnonzero(ring["lo"] == lo)] for ring in self._rings])
        is_match = (changes["hi"] == hi) & (changes["is_prefix"] == is_prefix)
        changes = changes[is_match & (changes["sequence_number"] > 0)]
        return take_rows(changes, changes["sequence_number"].argsort())

    def _append_changes(self, ring_index: int, changes: Array) -> None:
        changes["sequence_number"] = 1 + sum(self._write_counts)
        indices = (self._write_counts[ring_index] + np.arange(len(changes))) % HISTORY_CAPACITY
        self._rings[ring_index, indices] = changes
        self._write_counts[ring_index] += len(changes)
