"""The read interface to the source table and the windows, for the API, reports, status and checkpoints."""

from typing import NamedTuple

import numpy as np

from cisa.actors.classifiers import ClassifierSet
from cisa.actors.data_manager import DataManager
from cisa.actors.query_kernels import SLOT_BITS
from cisa.actors.queue import REQUEST_TYPES
from cisa.actors.source_table import SourceTable
from cisa.actors.verdict_history import CHANGE, VerdictHistory
from cisa.addresses import Network, split_address
from cisa.bus.messages import Verdicts
from cisa.records import Array

type SourceKey = tuple[int, int, bool]  # hi, lo, is_prefix


class SourceCounts(NamedTuple):
    by_level: list[int]
    by_class: dict[str, int]  # of the primary classifier


class SourceQueries:
    """Counting and ranking are safe in any thread. The other methods run in the pipeline's thread."""

    def __init__(
        self,
        table: SourceTable,
        data_manager: DataManager,
        classifiers: ClassifierSet,
        history: VerdictHistory | None,
    ) -> None:
        self._table = table
        self._data_manager = data_manager
        self._classifiers = classifiers
        self._history = history

    @property
    def used_slot_count(self) -> int:
        """One more than the highest slot that was ever occupied."""
        return len(self._table.used_rows)

    def count_sources(self) -> SourceCounts:
        classes = self._classifiers.primary.actor.algorithm.classes
        by_level, by_class = self._table.count_sources(len(classes))
        return SourceCounts(by_level, dict(zip(classes, by_class, strict=True)))

    def count_evictions(self) -> dict[str, int]:
        return {"sources": self._table.eviction_count, "contacts": self._data_manager.eviction_count}

    def count_queued_requests(self) -> int:
        return sum(map(self._data_manager.queue.get_depth, REQUEST_TYPES))

    def count_contacts(self, slots: Array) -> Array:
        return self._data_manager.windows.get_contact_counts(slots)

    def rank_sources(self, label: str | None, limit: int) -> tuple[Array, int]:
        """Return the slots of the `limit` most severe sources of class `label`, and the number that match."""
        return self._table.rank_sources(self._classifiers.build_label_mask(label), limit)

    def get_ranks(self, label: str | None, limit: int) -> tuple[Array, int]:
        """Like `rank_sources`, but return ranks, which compare between workers, instead of slots."""
        keys, total = self._table.get_rank_keys(self._classifiers.build_label_mask(label), limit)
        return keys >> SLOT_BITS, total

    def find_slot(self, key: SourceKey) -> int | None:
        return self._table.find_slot(*key)

    def resolve_subject(self, subject: Network) -> int | None:
        """Return the slot whose verdict applies to `subject`.

        An IPv6 address that is not flagged itself resolves to its /64, if that is flagged.
        """
        hi, lo = split_address(subject.network_address)
        is_address = subject.num_addresses == 1
        slot = self.find_slot((hi, lo, False)) if is_address else None
        if subject.version == 6 and (is_address or subject.prefixlen == 64):
            prefix_slot = self.find_slot((hi, 0, True))
            if self._is_flagged(prefix_slot) and not self._is_flagged(slot):
                return prefix_slot
        return slot

    def get_key(self, slot: int) -> SourceKey:
        key: SourceKey = self._table.rows[slot][["hi", "lo", "is_prefix"]].item()
        return key

    def get_verdicts(self, slots: Array) -> Verdicts:
        """Copy the verdicts in `slots`, skipping slots that were freed since they were ranked."""
        return self._table.get_verdicts(slots[self._table.rows["serial"][slots] > 0])

    def get_contacts(self, slot: int) -> Array:
        return self._data_manager.windows.get_contacts(np.array([slot])).rows

    def get_verdict_changes(self, key: SourceKey) -> Array:
        if self._history is None:
            return np.empty(0, CHANGE)
        return self._history.get_changes(*key)

    def _is_flagged(self, slot: int | None) -> bool:
        return slot is not None and bool(self._table.rows["flagged"][slot])
