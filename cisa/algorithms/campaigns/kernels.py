"""Kernels that log the probes of low-volume sources and flag those near other sources or targets.

Hashes are unkeyed, so results are reproducible. A collision loses information but never adds work.
"""

from typing import NamedTuple

import numpy as np

from cisa.compiled.index import PREFETCH_DISTANCE_ROWS
from cisa.compiled.intrinsics import count_set_bits, prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.features.sketches import hash_pair
from cisa.records import (
    HOUR,
    ICMP,
    ICMPV6,
    NO_EVIDENCE,
    SECOND,
    UDP,
    WEAK,
    Array,
    Outcome,
    Records,
    Row,
)

HIGH_VOLUME_BITS = 24  # set bits in a source's 64-bit bitmap of failed targets: about 30 targets
MAX_EXCESS_ANSWERS = 3  # a source whose answered targets exceed its failed targets by more is a client
MAX_REPEATS = 16  # probes logged per source and window whose target bit is already set
WAYS = 4  # associativity of the source table
FIRST_EPHEMERAL_PORT = 32768

# Quotas prevent a flood from filling the log. The host and network quotas count only new sources.
TARGET_QUOTA_PER_HOUR = 32
HOST_QUOTA_PER_MINUTE = 1024
NETWORK_QUOTA_PER_MINUTE = 8192
TARGET_QUOTA, HOST_QUOTA, NETWORK_QUOTA = range(3)  # rows of `ProbeTables.quotas`
QUOTA_BUCKETS = 4096  # counters per row

# Bits of the `leads` field: the dimensions in which a probe is near enough others to be a candidate.
NEAR_SOURCES = 1
NEAR_HOSTS = 2
NEAR_PORTS = 4

QUOTA = np.dtype([("tag", "i4"), ("used", "i4")])
# The field names of SOURCE and PROBE are stored in checkpoints.
# `failed` and `answered` are 64-bit bitmaps of target hashes, for the current and the previous window.
SOURCE = np.dtype(
    [("tag", "i8"), ("last", "i8"), ("repeats", "i8"), ("failed", "i8", 2), ("answered", "i8", 2)]
)
PROBE = np.dtype(
    [
        ("time", "i8"),
        ("src_hi", "i8"),
        ("src_lo", "i8"),
        ("dst_hi", "i8"),
        ("dst_lo", "i8"),
        ("port", "u2"),
        ("proto", "u1"),
        ("outcome", "u1"),
        ("input", "u1"),
        # `filter_probes` sets the remaining fields.
        ("failed", "u1"),  # population count of the source's `failed` bitmaps
        ("answered", "u1"),  # population count of the source's `answered` bitmaps
        ("leads", "u1"),  # NEAR_* bits
    ]
)


class ProbeTables(NamedTuple):
    probes: Array
    sources: Array
    quotas: Array
    last_probe_times: Array  # indexed by input
    window: int  # microseconds


@inline
def get_source_key(row: Row) -> int:
    """Return the IPv4 source address or the IPv6 /64. The rules detect rotation within a /64."""
    return int(row.src_hi if row.src_hi else row.src_lo)


@inline
def _get_target_network(row: Row) -> int:
    """Return the target's IPv4 /16 or IPv6 /48."""
    return int((row.dst_hi if row.dst_hi else row.dst_lo) >> 16)


@inline
def _is_answered(outcome: int) -> bool:
    return outcome in (Outcome.ACCEPTED.value, Outcome.PERMITTED.value)


@inline
def _consume_quota(quotas: Array, quota_type: int, key: int, limit: int) -> bool:
    """Increment the counter of `key`, or return False if it has reached `limit`."""
    quota = quotas[quota_type, key & (QUOTA_BUCKETS - 1)]
    tag = key >> 32
    if quota.tag != tag:
        quota.tag = tag
        quota.used = 0
    if quota.used >= limit:
        return False
    quota.used += 1
    return True


@inline
def _find_source_bucket(sources: Array, tag: int) -> int:
    """Return the bucket that holds `tag` or, if there is none, the least recently used one of its set."""
    first_bucket = tag & (len(sources) - WAYS)
    oldest_bucket = first_bucket
    for bucket in range(first_bucket, first_bucket + WAYS):
        if sources[bucket].tag == tag:
            return bucket
        if sources[bucket].last < sources[oldest_bucket].last:
            oldest_bucket = bucket
    return oldest_bucket


@inline
def _prefetch_source(sources: Array, row: Row) -> None:
    first_bucket = hash_pair(0, get_source_key(row)) & (len(sources) - WAYS)
    for bucket in range(first_bucket, first_bucket + WAYS):
        prefetch(sources, bucket)


@inline
def _rotate_windows(source: Row, now: int, window: int) -> None:
    """Shift the bitmaps of `source` once for each window boundary between its last record and `now`."""
    elapsed_windows = min(now // window - source.last // window, 2) if now > source.last else 0
    for _ in range(elapsed_windows):
        source.failed[1] = source.failed[0]
        source.answered[1] = source.answered[0]
        source.failed[0] = 0
        source.answered[0] = 0
        source.repeats = 0
    if now > source.last or now < source.last - 2 * window:
        source.last = now


@inline
def _is_low_volume_prober(source: Row) -> bool:
    """Return whether `source` is neither a high-volume scanner nor a client."""
    failed_count = count_set_bits(source.failed[0] | source.failed[1])
    return (
        failed_count < HIGH_VOLUME_BITS
        and count_set_bits(source.answered[0] | source.answered[1]) <= failed_count + MAX_EXCESS_ANSWERS
    )


@inline
def _may_be_reply(record: Row) -> bool:
    """Test for a service port sending to an ephemeral port, so that a server pool is not a campaign."""
    is_from_service = record.src_port < (FIRST_EPHEMERAL_PORT if record.proto == UDP else 1024)
    return bool(is_from_service and record.dst_port >= FIRST_EPHEMERAL_PORT)


@inline
def _admit_new_source(quotas: Array, record: Row) -> bool:
    """Consume the per-minute quotas of the target host and network. Return False if one is exhausted."""
    minute = record.time // (60 * SECOND)
    host_key = hash_pair(record.dst_hi ^ minute, record.dst_lo)
    if not _consume_quota(quotas, HOST_QUOTA, host_key, HOST_QUOTA_PER_MINUTE):
        return False
    network_key = hash_pair(minute, _get_target_network(record))
    return _consume_quota(quotas, NETWORK_QUOTA, network_key, NETWORK_QUOTA_PER_MINUTE)


@kernel
def append_probes(tables: ProbeTables, probe_count: int, records: Records) -> tuple[int, int]:
    """Append probes from `records` after the first `probe_count`, until `tables.probes` is full.

    Return the number of records consumed and the new probe count.
    """
    for i in range(len(records)):
        if probe_count == len(tables.probes):
            return i, probe_count
        record: Row = records[i]
        if record.marks & (NO_EVIDENCE | WEAK) or _may_be_reply(record):
            continue
        port = 0 if record.proto == ICMP or record.proto == ICMPV6 else np.int64(record.dst_port)
        target_hash = hash_pair(record.dst_hi ^ (port << 8 | record.proto), record.dst_lo)
        quota_key = target_hash + record.time // HOUR
        is_within_quota = _consume_quota(tables.quotas, TARGET_QUOTA, quota_key, TARGET_QUOTA_PER_HOUR)
        is_answered = _is_answered(record.outcome)
        if not is_within_quota and not is_answered:
            continue

        _prefetch_source(tables.sources, records[min(i + PREFETCH_DISTANCE_ROWS, len(records) - 1)])
        tag = hash_pair(0, get_source_key(record))
        source = tables.sources[_find_source_bucket(tables.sources, tag)]
        if source.tag != tag:
            if not is_answered and not _admit_new_source(tables.quotas, record):
                continue
            source.tag = tag
            source.last = record.time
            source.repeats = 0
            source.failed[0] = source.failed[1] = 0
            source.answered[0] = source.answered[1] = 0
        _rotate_windows(source, record.time, tables.window)
        target_bit = 1 << (target_hash >> 20 & 63)
        bitmaps = source.answered if is_answered else source.failed
        is_repeat = bitmaps[0] & target_bit != 0
        bitmaps[0] |= target_bit
        if not is_within_quota or not _is_low_volume_prober(source):
            continue
        if is_repeat and source.repeats >= MAX_REPEATS:
            continue
        source.repeats += is_repeat

        probe = tables.probes[probe_count]
        probe.src_hi = record.src_hi
        probe.src_lo = record.src_lo
        probe.dst_hi = record.dst_hi
        probe.dst_lo = record.dst_lo
        probe.port = port
        probe.proto = record.proto
        probe.outcome = record.outcome
        probe.input = record.input
        probe.time = record.time
        tables.last_probe_times[record.input] = record.time
        probe_count += 1
    return len(records), probe_count


@inline
def _locate_bit(probe: Row, dimension: int, bitmap: Array) -> tuple[int, int]:
    """Return the word index and bit mask of `probe` in `bitmap`, for a NEAR_* `dimension`.

    Adjacent blocks of 64 positions map to adjacent words.
    """
    if dimension == NEAR_SOURCES:
        base = hash_pair(-1, _get_target_network(probe))
        position = get_source_key(probe)
    elif dimension == NEAR_HOSTS:
        base = hash_pair(probe.dst_hi, int(np.int64(probe.port) << 8 | probe.proto))
        position = probe.dst_lo
    else:
        base = hash_pair(probe.dst_hi ^ probe.proto, probe.dst_lo)
        position = int(np.int64(probe.port))
    word = 1 + ((base + (position >> 6)) & (len(bitmap) - 3))
    return word, 1 << (position & 63)


@kernel
def filter_probes(
    tables: ProbeTables, probe_count: int, now: int, bitmap: Array, min_sources: int, min_targets: int
) -> int:
    """Remove expired probes and those of clients and high-volume sources. Return the remaining count.

    Set a NEAR_* bit in `leads` if `min_sources` sources are near the probe's source, or `min_targets` hosts
    or ports are near its target. `bitmap` is scratch space of 2**n + 2 zeroed words.
    """
    retained_count = 0
    for i in range(probe_count):
        _prefetch_source(tables.sources, tables.probes[min(i + PREFETCH_DISTANCE_ROWS, probe_count - 1)])
        probe = tables.probes[i]
        # Input clocks may differ, so a probe expires only by the clock of its input.
        if probe.time < min(now, tables.last_probe_times[probe.input]) - tables.window:
            continue
        tag = hash_pair(0, get_source_key(probe))
        source = tables.sources[_find_source_bucket(tables.sources, tag)]
        if source.tag != tag or not _is_low_volume_prober(source):
            continue
        probe.failed = count_set_bits(source.failed[0] | source.failed[1])
        probe.answered = count_set_bits(source.answered[0] | source.answered[1])
        if not _is_answered(probe.outcome):
            for dimension in (NEAR_SOURCES, NEAR_HOSTS, NEAR_PORTS):
                word, bit = _locate_bit(probe, dimension, bitmap)
                bitmap[word] |= bit
        tables.probes[retained_count] = probe
        retained_count += 1
    for probe in tables.probes[:retained_count]:
        probe.leads = 0
        for dimension in (NEAR_SOURCES, NEAR_HOSTS, NEAR_PORTS):
            word = _locate_bit(probe, dimension, bitmap)[0]
            nearby_count = (
                count_set_bits(bitmap[word - 1])
                + count_set_bits(bitmap[word])
                + count_set_bits(bitmap[word + 1])
            )
            threshold = min_sources if dimension == NEAR_SOURCES else min_targets
            probe.leads |= dimension if nearby_count >= threshold else 0
    return retained_count
