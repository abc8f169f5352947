"""The data manager's request queue, ordered by request type, then by source priority, with aging.

A source has at most one request of each type, so the queue stores one byte per type and slot: the request's
rank, or 0 for none. Dequeuing scans those bytes, which yields slots in memory order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cisa.bus.messages import DEEP_LEVELS, LEVELS, PURGE, PriorityUpdate, Request
from cisa.compiled.kernels import inline, kernel
from cisa.records import Array

REQUEST_TYPES = (*LEVELS, PURGE)
STARVATION_LIMIT = 64  # batches for which a request type can be skipped before it is served
AGING_INTERVAL = 64  # calls of `dequeue_batch` after which every queued request gains one rank
MAX_RANK = 255
SLOTS_PER_WORD = 8  # ranks are scanned as 64-bit words
BYTES_PER_SLOT = len(REQUEST_TYPES) + 16  # a rank per type, a serial and a cutoff

type BatchLimit = Callable[[Array], int]


class RequestBatch(NamedTuple):
    """Dequeued requests from `request_type` to `last_type`. `cutoffs` is empty unless that is `PURGE`."""

    request_type: int
    last_type: int
    slots: Array
    serials: Array
    cutoffs: Array


@inline
def _set_rank(ranks: Array, rank_counts: Array, slot: int, rank: int) -> None:
    rank_counts[ranks[slot]] -= 1
    rank_counts[rank] += 1
    ranks[slot] = rank


@kernel
def _assign_ranks(
    ranks: Array, rank_counts: Array, slots: Array, priorities: Array, only_queued: bool
) -> None:
    for i in range(len(slots)):
        if ranks[slots[i]] or not only_queued:
            _set_rank(ranks, rank_counts, slots[i], 1 + int(priorities[i] * (MAX_RANK - 1)))


@kernel
def _clear_ranks(ranks: Array, rank_counts: Array, slots: Array) -> None:
    for slot in slots:
        if ranks[slot]:
            _set_rank(ranks, rank_counts, slot, 0)


@kernel
def _select_top_slots(
    ranks: Array, words: Array, rank_counts: Array, min_rank: int, start_word: int, out_slots: Array
) -> int:
    """Fill `out_slots` with the highest-ranked slots of at least `min_rank`. Return their number.

    `words` is `ranks` viewed as 64-bit words. The scan begins at `start_word` and wraps around.
    """
    threshold = MAX_RANK
    count_above_threshold = 0
    while threshold > min_rank and count_above_threshold + rank_counts[threshold] < len(out_slots):
        count_above_threshold += rank_counts[threshold]
        threshold -= 1
    remaining_ties = min(rank_counts[threshold], len(out_slots) - count_above_threshold)
    target_count = count_above_threshold + remaining_ties

    selected_count = 0
    word_index = start_word
    while selected_count < target_count:
        if word_index >= len(words):
            word_index = 0
        if words[word_index]:
            first_slot = SLOTS_PER_WORD * word_index
            for slot in range(first_slot, first_slot + SLOTS_PER_WORD):
                if ranks[slot] > threshold or (ranks[slot] == threshold and remaining_ties > 0):
                    if ranks[slot] == threshold:
                        remaining_ties -= 1
                    out_slots[selected_count] = slot
                    selected_count += 1
        word_index += 1
    return selected_count


class _TypeQueue:
    """The queued requests of one type."""

    def __init__(self, capacity: int) -> None:
        self.ranks = np.zeros(capacity + SLOTS_PER_WORD - capacity % SLOTS_PER_WORD, np.uint8)
        self.rank_counts = np.zeros(MAX_RANK + 1, np.int64)  # index 0 holds the negated total
        self.skip_count = 0
        self.start_word = 0  # where the next scan begins, so that equal ranks are served round-robin

    def __len__(self) -> int:
        return -int(self.rank_counts[0])

    def age_requests(self, slot_limit: int) -> None:
        """Increment the rank of every queued request, saturating at `MAX_RANK`."""
        ranks = self.ranks[:slot_limit]
        ranks += (ranks > 0) & (ranks < MAX_RANK)
        self.rank_counts[MAX_RANK] += self.rank_counts[MAX_RANK - 1]
        self.rank_counts[1:MAX_RANK] = np.append(0, self.rank_counts[1 : MAX_RANK - 1])


class RequestQueue:
    """The pending feature and purge requests of `capacity` source slots."""

    def __init__(self, capacity: int) -> None:
        # Requests for levels above 1 with a lower priority are deferred until aging lifts them to this.
        self.min_priority = 0.0
        # If nothing must wait, one pass over a window can serve all of its deep levels.
        self.combines_deep_levels = False
        self._serials = np.zeros(capacity, np.int64)
        self._cutoffs = np.zeros(capacity, np.int64)
        self._queues = {request_type: _TypeQueue(capacity) for request_type in REQUEST_TYPES}
        self._slot_limit = 0  # word-aligned, and above every slot that was ever enqueued
        self._dequeue_count = 0

    def get_depth(self, request_type: int) -> int:
        return len(self._queues[request_type])

    def enqueue_request(self, request: Request) -> None:
        queue = self._queues[request.request_type]
        slots = request.slots
        self._serials[slots] = request.serials
        word_count = int(slots.max()) // SLOTS_PER_WORD + 1
        self._slot_limit = max(self._slot_limit, word_count * SLOTS_PER_WORD)
        if request.request_type == PURGE:
            self._cutoffs[slots] = request.cutoff
        _assign_ranks(queue.ranks, queue.rank_counts, slots, request.priorities, False)

    def update_priorities(self, message: PriorityUpdate) -> None:
        for queue in self._queues.values():
            if queue:
                _assign_ranks(queue.ranks, queue.rank_counts, message.slots, message.priorities, True)

    def cancel_requests(self, slots: Array) -> None:
        for queue in self._queues.values():
            if queue:
                _clear_ranks(queue.ranks, queue.rank_counts, slots)

    def dequeue_batch(self, max_count: int, get_batch_limit: BatchLimit) -> RequestBatch | None:
        """Remove up to `max_count` of the highest-ranked requests of the most urgent type.

        `get_batch_limit(slots)` returns how many leading `slots` fit in one batch. It does not apply to
        level 1, whose cost is the same for every source. Return None if no request is eligible.
        """
        pending = [(request_type, queue) for request_type, queue in self._queues.items() if queue]
        self._dequeue_count += 1
        if self._dequeue_count % AGING_INTERVAL == 0:
            for _, queue in pending:
                queue.age_requests(self._slot_limit)
        starved = [
            (request_type, queue) for request_type, queue in pending if queue.skip_count >= STARVATION_LIMIT
        ]
        for request_type, queue in starved + pending:
            min_priority = self.min_priority if 1 < request_type < PURGE else 0
            get_limit = len if request_type == 1 else get_batch_limit
            slots = self._dequeue_slots(queue, min_priority, max_count, get_limit)
            queue.skip_count = 0
            if not len(slots):
                continue
            for other_type, other_queue in pending:
                if other_type > request_type:
                    other_queue.skip_count += 1
            cutoffs = self._cutoffs[slots] if request_type == PURGE else np.empty(0, np.int64)
            last_type = self._dequeue_deeper_levels(request_type, slots)
            return RequestBatch(request_type, last_type, slots, self._serials.take(slots), cutoffs)
        return None

    def _dequeue_deeper_levels(self, request_type: int, slots: Array) -> int:
        """Remove the deeper requests of `slots` too, if all of them can be combined. Return the last type."""
        deeper_queues = [self._queues[level] for level in DEEP_LEVELS[1:]]
        if not (
            self.combines_deep_levels
            and request_type == DEEP_LEVELS[0]
            and all(queue.ranks.take(slots).all() for queue in deeper_queues)
        ):
            return request_type
        for queue in deeper_queues:
            _clear_ranks(queue.ranks, queue.rank_counts, slots)
            queue.skip_count = 0
        return DEEP_LEVELS[-1]

    def _dequeue_slots(
        self, queue: _TypeQueue, min_priority: float, max_count: int, get_batch_limit: BatchLimit
    ) -> Array:
        slots = np.empty(min(max_count, len(queue)), np.int64)
        words = queue.ranks[: self._slot_limit].view(np.uint64)
        min_rank = 1 + int(min_priority * (MAX_RANK - 1))
        count = _select_top_slots(queue.ranks, words, queue.rank_counts, min_rank, queue.start_word, slots)
        slots = slots[:count]
        if get_batch_limit(slots) < len(slots):
            slots = slots[np.argsort(~queue.ranks[slots], kind="stable")]  # by descending rank
            slots = slots[: get_batch_limit(slots)]
        _clear_ranks(queue.ranks, queue.rank_counts, slots)
        if len(slots) and queue:
            queue.start_word = int(slots[-1]) // SLOTS_PER_WORD + 1
        else:
            queue.start_word = 0
        return slots
