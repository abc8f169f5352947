"""Sampling of orphan fragments: those whose datagram has no first fragment. Only a flood has many."""

import numpy as np

from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.frames import IGNORED, READ
from cisa.inputs.packets.transport import FRAGMENT_TIMEOUT_MICROSECONDS, HASH_MULTIPLIER, TCP_FRAGMENT_SLOTS
from cisa.records import SECOND, VOLUME_SAMPLE, VOLUME_SAMPLING_INTERVAL, Array, Row

FIRST_FRAGMENT_SLOTS = 1 << 12
# The array of TCP fragments continues with these slots, and then with one whose `word` counts orphans.
FRAGMENT_TABLE_SIZE = TCP_FRAGMENT_SLOTS + FIRST_FRAGMENT_SLOTS + 1

_ORPHAN_INTERVAL_MICROSECONDS = 10 * SECOND
_MIN_ORPHANS = 256  # per interval, before sampling starts


@checked_inline
def _hash_datagram(fragment: int, row: Row) -> int:
    addresses = mix_hash(row.src_lo ^ row.src_hi, HASH_MULTIPLIER) ^ row.dst_lo ^ row.dst_hi
    return int(mix_hash(addresses ^ np.int64(fragment >> 16) << 32, HASH_MULTIPLIER))


@checked_inline
def record_first_fragment(fragment: int, fragments: Array, row: Row) -> None:
    packet_hash = _hash_datagram(fragment, row)
    entry = fragments[TCP_FRAGMENT_SLOTS + (packet_hash & (FIRST_FRAGMENT_SLOTS - 1))]
    entry.packet_hash = packet_hash
    entry.time = row.time


@checked_inline
def sample_later_fragment(fragment: int, fragments: Array, row: Row) -> int:
    """Return READ if `row` has become a volume sample of orphan fragments, or else IGNORED."""
    packet_hash = _hash_datagram(fragment, row)
    entry = fragments[TCP_FRAGMENT_SLOTS + (packet_hash & (FIRST_FRAGMENT_SLOTS - 1))]
    if entry.packet_hash == packet_hash and abs(row.time - entry.time) <= FRAGMENT_TIMEOUT_MICROSECONDS:
        return IGNORED
    counter = fragments[FRAGMENT_TABLE_SIZE - 1]
    if abs(row.time - counter.time) > _ORPHAN_INTERVAL_MICROSECONDS:
        counter.word = 0  # isolated orphans, as after reordering or loss, never become a record
        counter.time = row.time
    counter.word += 1
    if counter.word <= _MIN_ORPHANS or counter.word % VOLUME_SAMPLING_INTERVAL:
        return IGNORED
    row.marks |= VOLUME_SAMPLE
    row.wrong_fragments = 1
    return READ
