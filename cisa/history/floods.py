"""Selection of the connections that belong to a flood. They are stored apart, and are deleted first."""

import secrets

import numpy as np

from cisa.records import IPV4_MAPPED, SECOND, Array, Outcome

PERIOD_BITS = (60 * SECOND).bit_length()  # a period has 2**26 microseconds, or 67 seconds
MAX_ROWS_PER_HOST = 1000  # per period; 1.3 million a day, or about 40 MB
MAX_UNACCEPTED_ROWS = 8000  # per period, of all other hosts together

_BUCKET_BITS = 18
# Random, so that traffic cannot be crafted to collide.
_MULTIPLIERS = [np.int64(secrets.randbits(62) | 1) for _ in range(2)]


def _count_by_key(keys: Array, multiplier: np.int64) -> Array:
    """Return for each key the number of keys in its hash bucket."""
    keys = keys * multiplier
    keys ^= keys >> 32
    keys *= multiplier
    keys >>= 64 - _BUCKET_BITS
    keys &= (1 << _BUCKET_BITS) - 1
    return np.bincount(keys).take(keys)


def _find_frequent_keys(keys: Array, max_count: int) -> Array:
    """Return the indices of the `keys` that occur over `max_count` times. A second hash verifies them."""
    indices = np.flatnonzero(_count_by_key(keys, _MULTIPLIERS[0]) > max_count)
    frequent_indices: Array = indices[_count_by_key(keys[indices], _MULTIPLIERS[1]) > max_count]
    return frequent_indices


def get_host_keys(hi: Array, lo: Array) -> Array:
    """Return an integer per address that sorts like it. The IPv6 addresses of one /64 share theirs."""
    hi = hi.copy()
    return np.where(hi == 0, lo - IPV4_MAPPED, hi)


def compute_flood_mask(outcomes: Array, times: Array, src_keys: Array, dst_keys: Array) -> Array:
    """Return a mask of the rows of a source or a target that exceeds its limit in their period.

    Rows are counted separately by outcome, so a flood includes neither the clients that its target still
    serves nor the few ports that a fast scan finds open.
    """
    periods = times >> PERIOD_BITS
    groups = (periods << 3 | outcomes) * _MULTIPLIERS[0]
    is_flood = np.zeros(len(times), np.bool_)
    for keys in (src_keys, dst_keys):
        is_flood[_find_frequent_keys(keys ^ groups, MAX_ROWS_PER_HOST)] = True
    # Forged sources that are spread over a whole network exceed no host's limit.
    remaining_indices = np.flatnonzero(~is_flood & (outcomes != Outcome.ACCEPTED.value))
    is_flood[remaining_indices[_find_frequent_keys(periods[remaining_indices], MAX_UNACCEPTED_ROWS)]] = True
    return is_flood
