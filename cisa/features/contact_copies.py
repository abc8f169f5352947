"""Copies of the contacts in windows, as arrays, and samples of those copies."""

import numpy as np

from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.features.windows import ACCEPTED, REPORTED, Pool
from cisa.records import Array, Row

LANE = np.dtype([("index", "i8"), ("position", "i8"), ("end", "i8")])  # the progress of copying one list


@inline
def copy_lists(pool: Pool, slots: Array, starts: Array, lanes: Array, out: Array) -> None:
    """Copy the newest contacts of `slots[i]` to `out[starts[i]:starts[i + 1]]`.

    `lanes` is scratch space with a `LANE` per slot. Interleaving the lists makes the cache misses overlap.
    """
    active_count = 0
    for i in range(len(slots)):
        lane = lanes[active_count]
        lane.index = pool.windows[slots[i]].head
        lane.position = starts[i]
        lane.end = starts[i + 1]
        prefetch(pool.contacts, lane.index)
        active_count += lane.position < lane.end
    while active_count:
        lane_count = active_count
        active_count = 0
        for lane in lanes[:lane_count]:
            contact = pool.contacts[lane.index]
            out[lane.position] = contact
            prefetch(pool.contacts, contact.next)
            next_lane = lanes[active_count]
            next_lane.index = contact.next
            next_lane.position = lane.position + 1
            next_lane.end = lane.end
            active_count += next_lane.position < next_lane.end


@kernel
def gather_contacts(pool: Pool, slots: Array, starts: Array, lanes: Array, out: Array) -> None:
    """Run `copy_lists` on any number of `slots`."""
    for start in range(0, len(slots), len(lanes)):
        copy_lists(pool, slots[start : start + len(lanes)], starts[start:], lanes, out)


@inline
def _rank_example(contact: Row) -> tuple[int, int]:
    """Prefer the contacts of a reported scan to the source's other unproven ones, and then the latest."""
    return contact.traits & REPORTED, contact.last


@kernel
def sample_contacts(contacts: Array, starts: Array, latest_unproven: Array, accepted: Array) -> None:
    """Copy each source's latest unproven contact, and as many accepted ones as fit in a row of `accepted`."""
    for i in range(len(latest_unproven)):
        accepted_count = 0
        for contact in contacts[starts[i] : starts[i + 1]]:
            if not contact.completions and _rank_example(contact) > _rank_example(latest_unproven[i]):
                latest_unproven[i] = contact
            if contact.state == ACCEPTED and accepted_count < accepted.shape[1]:
                accepted[i, accepted_count] = contact
                accepted_count += 1
