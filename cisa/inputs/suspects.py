"""The load shedder's first look at a record: whether its source has failed before.

A score per source counts its attempts against their answers, without waiting for a timeout. Whether an
attempt is preferred depends only on earlier records, never on its own outcome, so the sample shows true
failure rates.
"""

import numpy as np

from cisa.compiled.intrinsics import mix_hash, prefetch
from cisa.compiled.kernels import inline
from cisa.records import Array

SUSPECT_SCORE = 2  # the third unanswered attempt in a row is preferred
ANSWER_CREDIT = 3  # so the score of a source rises if less than a third of its attempts are answered
MAX_SCORE = 16  # so that a client is no suspect soon after an outage

_SCORE_COUNT = 1 << 18
_FILTER_WORDS = 1 << 18
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_SCORE = np.dtype([("tag", "u2"), ("last_flow", "u1"), ("score", "u1")])


def allocate_scores() -> Array:
    return np.zeros(_SCORE_COUNT, _SCORE)


def allocate_flow_filter() -> Array:
    """Allocate a Bloom filter of flows. Column 0 is the current generation, and column 1 the previous one."""
    return np.zeros((_FILTER_WORDS, 2), np.int64)


def rotate_flow_filter(flow_filter: Array) -> None:
    flow_filter[:, 1] = flow_filter[:, 0]
    flow_filter[:, 0] = 0


@inline
def hash_source(hi: int, lo: int, secret: int) -> int:
    """Hash an IPv4 address, or the /64 of an IPv6 address."""
    return mix_hash((hi if hi else lo) ^ secret, _HASH_MULTIPLIER)


@inline
def prefetch_score(scores: Array, source_hash: int) -> None:
    prefetch(scores, source_hash & _SCORE_COUNT - 1)


@inline
def count_attempt(scores: Array, source_hash: int, flow_hash: int) -> bool:
    """Add an attempt to the score of its source. Return whether that source was a suspect before it.

    A source that finds its entry taken decrements it, so one-time sources do not displace a suspect at once.
    """
    entry = scores[source_hash & _SCORE_COUNT - 1]
    tag = source_hash >> 32 & 0xFFFF
    if entry.tag != tag:
        if entry.score > 1:
            entry.score -= 1
            return False
        entry.tag = tag
        entry.score = 0
    is_suspect = entry.score >= SUSPECT_SCORE
    # The packets of one stream are one attempt.
    if entry.last_flow != flow_hash & 0xFF or not entry.score:
        entry.last_flow = flow_hash & 0xFF
        entry.score = min(entry.score + 1, MAX_SCORE)
    return bool(is_suspect)


@inline
def count_answer(scores: Array, source_hash: int) -> None:
    entry = scores[source_hash & _SCORE_COUNT - 1]
    if entry.tag == source_hash >> 32 & 0xFFFF:
        entry.score = max(np.int64(entry.score) - ANSWER_CREDIT, 0)


@inline
def _get_filter_bits(flow_hash: int) -> int:
    return 1 << (flow_hash >> 40 & 63) | 1 << (flow_hash >> 46 & 63) | 1 << (flow_hash >> 52 & 63)


@inline
def prefetch_flow(flow_filter: Array, flow_hash: int) -> None:
    prefetch(flow_filter, 2 * (flow_hash >> 16 & _FILTER_WORDS - 1))


@inline
def add_flow(flow_filter: Array, flow_hash: int) -> None:
    flow_filter[flow_hash >> 16 & _FILTER_WORDS - 1, 0] |= _get_filter_bits(flow_hash)


@inline
def contains_flow(flow_filter: Array, flow_hash: int) -> bool:
    index = flow_hash >> 16 & _FILTER_WORDS - 1
    bits = _get_filter_bits(flow_hash)
    return bool((flow_filter[index, 0] & bits == bits) | (flow_filter[index, 1] & bits == bits))
