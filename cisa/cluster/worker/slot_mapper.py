"""The mapping from each worker's local slots, which start at 0, to a shared algorithm's global slots."""

from dataclasses import dataclass

import numpy as np

from cisa.compiled.free_list import FreeList
from cisa.records import Array

MAX_SLOT_FACTOR = 4  # times the capacity; it bounds the allocation that a slot number in a message causes


@dataclass
class _WorkerSlots:
    partition_mask: int
    epoch: int
    global_slots: Array  # by local slot: 1 + the global slot, or 0 if there is none


class SlotMapper:
    def __init__(self, capacity: int) -> None:
        self._workers: dict[str, _WorkerSlots] = {}  # by session
        self._max_local_slots = MAX_SLOT_FACTOR * capacity
        self._free_list = FreeList(0, capacity)
        self._last_epoch = 0

    def register_worker(self, session: str, partition_mask: int) -> Array:
        """Register `session` if it is new, replacing the workers that had any of its partitions, or none.

        Return the global slots that they release.
        """
        released = [np.empty(0, np.int64)]
        if session not in self._workers:
            for other_session, worker in list(self._workers.items()):
                if worker.partition_mask & partition_mask or not worker.partition_mask:
                    released.append(self.release_slots(other_session, np.flatnonzero(worker.global_slots)))
                    del self._workers[other_session]
            self._last_epoch += 1
            self._workers[session] = _WorkerSlots(partition_mask, self._last_epoch, np.zeros(0, np.int32))
        return np.concatenate(released)

    def get_epoch(self, session: str) -> int:
        """Return a number that changes when `session` registers again after losing its slots."""
        return self._workers[session].epoch

    def assign_slots(self, session: str, local_slots: Array) -> Array:
        """Return the global slot for each of the distinct `local_slots`, or -1 if none is available."""
        worker = self._workers[session]
        is_in_range = local_slots < self._max_local_slots
        if not is_in_range.all():
            global_slots = np.full(len(local_slots), -1)
            global_slots[is_in_range] = self.assign_slots(session, local_slots[is_in_range])
            return global_slots
        required_length = int(local_slots.max(initial=-1)) + 1
        if required_length > len(worker.global_slots):
            added_length = min(2 * required_length, self._max_local_slots) - len(worker.global_slots)
            worker.global_slots = np.concatenate((worker.global_slots, np.zeros(added_length, np.int32)))
        unmapped = local_slots[worker.global_slots[local_slots] == 0]
        allocated = self._free_list.allocate_indices(len(unmapped))
        worker.global_slots[unmapped[: len(allocated)]] = 1 + allocated
        return worker.global_slots[local_slots].astype(np.int64) - 1

    def release_slots(self, session: str, local_slots: Array) -> Array:
        """Free and return the global slots of `local_slots`, ignoring those that have none."""
        global_slots = self._workers[session].global_slots
        local_slots = local_slots[local_slots < len(global_slots)]
        local_slots = local_slots[global_slots[local_slots] > 0]
        released = global_slots[local_slots].astype(np.int64) - 1
        global_slots[local_slots] = 0
        self._free_list.release_indices(released)
        return released
