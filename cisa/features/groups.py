"""Scratch hash tables that group one source's contacts by host, service, block or network."""

from typing import NamedTuple

import numpy as np

from cisa.compiled.index import HashIndex
from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import inline
from cisa.features.contact_copies import LANE
from cisa.features.sketches import REGISTER_COUNT
from cisa.features.windows import (
    ACCEPTED,
    CONTACT,
    FAILED,
    INTERLEAVED_LIST_COUNT,
    MAX_CONTACTS,
    PERMITTED,
    UNKNOWN,
)
from cisa.records import Array, Row

NO_STATE = -1  # of a contact that counts only toward the size of its group
MAX_LINEAR_ITEMS = 8  # a power of two

# The counts of a group's contacts. A `size` of 0 marks a free entry.
GROUP = np.dtype(
    [
        ("key", "i8"),
        ("size", "i2"),
        ("unknown", "i2"),
        ("permitted", "i2"),
        ("failed", "i2"),
        ("accepted", "i2"),
        ("explained", "i2"),
        ("incidental", "i2"),
    ],
    align=True,
)

# The contacts with one service, either overall or in one block.
SERVICE_GROUP = np.dtype(
    [
        ("key", "i8"),
        ("first", "i8"),  # time range of its probes
        ("last", "i8"),
        ("size", "i2"),
        ("failed", "i2"),
        ("completed", "i2"),
        ("lost", "i2"),
        ("probes", "i2"),  # unexplained contacts with a weight
        ("weight", "i2"),  # the sum of their weights
        ("enumerated", "i2"),  # unexplained, unproven contacts in enumerated blocks
        ("min_offset", "u1"),  # address range in the block
        ("max_offset", "u1"),
        ("is_service_port", "?"),
    ],
    align=True,
)

# Per contact: the indices of its groups, and the result of `explain_contacts`.
ANNOTATION = np.dtype(
    [("host", "i2"), ("service", "i2"), ("sweep", "i2"), ("explanation", "u1"), ("is_in_scope", "?")]
)


class ScratchBuffers(NamedTuple):
    """Working memory for the kernels, which cannot allocate."""

    hosts: Array
    groups: Array
    services: Array
    sweeps: Array  # a sweep is one service in one block
    annotations: Array
    registers: Array
    secret: Array  # the key of the tables' hash function
    contacts: Array  # copied from the windows of several sources
    starts: Array  # each of those sources' offset in `contacts`, then the end
    lanes: Array


def allocate_scratch_buffers() -> ScratchBuffers:
    return ScratchBuffers(
        hosts=np.zeros(2 * MAX_CONTACTS, GROUP),
        groups=np.zeros(2 * MAX_CONTACTS, GROUP),
        services=np.zeros(2 * MAX_CONTACTS, SERVICE_GROUP),
        sweeps=np.zeros(2 * MAX_CONTACTS, SERVICE_GROUP),
        annotations=np.zeros(MAX_CONTACTS, ANNOTATION),
        registers=np.zeros(REGISTER_COUNT, np.uint8),
        secret=HashIndex().secret,
        contacts=np.zeros(MAX_CONTACTS, CONTACT),
        starts=np.zeros(INTERLEAVED_LIST_COUNT + 1, np.int64),
        lanes=np.zeros(INTERLEAVED_LIST_COUNT, LANE),
    )


@inline
def get_table_size(item_count: int) -> int:
    """Return the smallest table size for `item_count` items, so that small windows stay in the L1 cache."""
    if item_count <= MAX_LINEAR_ITEMS:
        return item_count
    size = 2 * MAX_LINEAR_ITEMS
    while size < 2 * item_count:
        size *= 2
    return size


@inline
def clear_table(groups: Array, item_count: int) -> int:
    """Clear a prefix of `groups` as a hash table for `item_count` items, and return its length."""
    size = get_table_size(item_count)
    for index in range(size):
        groups[index].size = 0
    return size


@inline
def find_group(groups: Array, secret: Array, key_hi: int, key_lo: int) -> int:
    """Return the index of the group with key (`key_hi`, `key_lo`). A new group has only its key set."""
    key = mix_hash(mix_hash(key_hi ^ secret[0], key_lo ^ secret[1]) ^ secret[2], secret[3])
    # A small table is searched from its start, which makes the branches predictable.
    index = key & (len(groups) - 1) if len(groups) > MAX_LINEAR_ITEMS else 0
    while groups[index].size and groups[index].key != key:
        index = index + 1 if index + 1 < len(groups) else 0
    groups[index].key = key
    return index


@inline
def count_member(group: Row, state: int) -> None:
    if not group.size:
        group.unknown = group.permitted = group.failed = group.accepted = 0
        group.explained = group.incidental = 0
    group.size += 1
    group.unknown += state == UNKNOWN
    group.permitted += state == PERMITTED
    group.failed += state == FAILED
    group.accepted += state == ACCEPTED


@inline
def add_to_group(groups: Array, secret: Array, key_hi: int, key_lo: int, state: int) -> Row:
    """Add one member in `state` to the group with key (`key_hi`, `key_lo`), and return that group."""
    group = groups[find_group(groups, secret, key_hi, key_lo)]
    count_member(group, state)
    return group


@inline
def count_unproven(group: Row) -> int:
    return int(group.unknown + group.permitted + group.failed)
