"""Heavy-hitter counts of targets, in one fixed-size table per vector for hosts and one for networks.

A target has two candidate buckets. If both are occupied, a new target decrements the smaller count and
replaces that entry at zero.
"""

import numpy as np

from cisa.algorithms.flood.vectors import (
    ATTEMPTS,
    NO_VECTOR,
    REFLECTION,
    VECTOR_COUNT,
    get_attempt_vector,
    get_volume_vector,
)
from cisa.compiled.kernels import inline, kernel
from cisa.features.sketches import hash_pair
from cisa.inputs.table.roles import is_icmp, is_ipv4
from cisa.records import ACK, RST, SECOND, SYN, TCP, VOLUME_SAMPLE, Array, Records, RecordType, Row

TABLE_SIZE = 4096
TABLE_COUNT = 2 * VECTOR_COUNT  # the table of a vector's networks is VECTOR_COUNT after that of its hosts
INTERVAL_MICROSECONDS = 10 * SECOND
IDLE_TIMEOUT_MICROSECONDS = 60 * SECOND  # a flood ends after this long without a packet
SOURCE_BITS = 128
MANY_SOURCES_BITS = 64  # set bits in the source bitmap: about 90 sources
MIN_NETWORK_HOST_BITS = 8  # set bits in the 64-bit host bitmap, from which a network counts as the target
NETWORK_FACTOR = 2  # a network's thresholds are this multiple of a host's, since its background is larger
FULL_PACKET_BYTES = 1500  # a larger packet, such as a reassembled datagram, counts as several
MAX_INSTANT_PACKETS = 100  # counted from a record without a duration, which shows no rate
FRAGMENT_FLAG = 0x80  # in place of TCP flags in a packet type

# The thresholds of one vector, within an interval.
THRESHOLD = np.dtype(
    [
        ("count", "i8"),
        ("rate", "i8"),  # per second
        ("distributed_count", "i8"),  # these two apply if there are many sources
        ("distributed_rate", "i8"),
    ]
)

# The field names are stored in checkpoints. Each `*lead` is the counter of a Boyer-Moore majority vote.
TARGET = np.dtype(
    [
        ("hi", "i8"),
        ("lo", "i8"),
        ("table", "i8"),
        ("input", "i8"),  # the input of the last packet, whose clock the times are on
        ("first", "i8"),  # time of the first packet
        ("last", "i8"),  # time of the last packet
        ("total", "i8"),  # attempts or packets since `first`
        ("bytes", "i8"),  # since `first`
        ("reported", "i8"),  # `total` at the last report; 0 if the target is not flooded
        ("since", "i8"),  # start time of the current interval
        ("recent", "i8"),  # attempts or packets in the current interval
        ("votes", "i8"),  # records in the current interval
        ("hold", "i8"),  # heavy-hitter count; the entry can be replaced at 0
        ("service", "i8"),  # protocol << 16 | port; for reflection, the source port
        ("lead", "i8"),
        ("packet_type", "i8"),  # protocol << 8 | TCP flags or ICMP type
        ("packet_type_lead", "i8"),
        ("source_hi", "i8"),
        ("source_lo", "i8"),
        ("source_lead", "i8"),
        ("host_lo", "i8"),  # of a network
        ("host_lead", "i8"),
        ("hosts", "i8"),  # bitmap of the interval's hosts in a network
        ("host_bits", "i8"),
        ("sources", "i8", SOURCE_BITS // 64),  # bitmap of the interval's source hashes
        ("source_bits", "i8"),  # population count of `sources`
    ]
)


@inline
def _begin_interval(target: Row, now: int) -> None:
    target.since = now
    target.recent = 0
    target.votes = 0
    target.lead = 0
    target.packet_type_lead = 0
    target.source_lead = 0
    target.host_lead = 0
    target.hosts = 0
    target.host_bits = 0
    target.source_bits = 0
    for word in range(len(target.sources)):
        target.sources[word] = 0


@inline
def _get_first_bucket(table: int, hi: int, lo: int) -> int:
    return table * TABLE_SIZE + (hash_pair(hi, lo) & (TABLE_SIZE - 2))


@inline
def _acquire_bucket(targets: Array, input_clocks: Array, table: int, lo: int, record: Row) -> int:
    """Return the bucket of a target, or -1 if other targets occupy both candidates.

    Inputs whose clocks differ count a target separately, and a bucket expires only by its own input's clock.
    """
    hi = record.dst_hi
    first_bucket = _get_first_bucket(table, hi, lo)
    for bucket in (first_bucket, first_bucket + 1):
        target = targets[bucket]
        is_same_target = target.lo == lo and target.hi == hi and target.table == table
        if is_same_target and (
            target.input == record.input or abs(record.time - target.last) <= IDLE_TIMEOUT_MICROSECONDS
        ):
            return bucket
    for bucket in (first_bucket, first_bucket + 1):
        if abs(input_clocks[targets[bucket].input] - targets[bucket].last) > INTERVAL_MICROSECONDS:
            targets[bucket].hold = 0
    is_second_smaller = targets[first_bucket + 1].hold < targets[first_bucket].hold
    bucket = first_bucket + is_second_smaller  # branch-free selection
    if targets[bucket].hold > 0:
        targets[bucket].hold -= 1
        return -1
    targets[bucket].hi = hi
    targets[bucket].lo = lo
    targets[bucket].table = table
    targets[bucket].total = 0
    return int(bucket)


@inline
def _get_packet_type(record: Row) -> int:
    if record.marks & VOLUME_SAMPLE and record.wrong_fragments:
        return int(np.int64(record.proto) << 8 | FRAGMENT_FLAG)
    if is_icmp(record):
        return int(np.int64(record.proto) << 8 | record.src_port & 0x7F)
    flags = record.flags & (SYN | ACK | RST) if record.proto == TCP else 0
    return int(np.int64(record.proto) << 8 | flags)


@inline
def _count_volume(target: Row, record: Row, vector: int) -> None:
    """Add the attempts or packets of `record`, starting a new interval or a new flood if one is due."""
    is_captured = record.form == RecordType.PACKET
    duration = 0 if is_captured or vector == ATTEMPTS else np.int64(record.duration * SECOND)
    interval_expired = abs(record.time - target.since) > INTERVAL_MICROSECONDS
    is_idle = (
        not target.since - IDLE_TIMEOUT_MICROSECONDS <= record.time <= target.last + IDLE_TIMEOUT_MICROSECONDS
    )
    if is_idle or (interval_expired and not target.reported) or target.total == 0:
        target.first = record.time
        target.last = record.time
        target.total = 0
        target.bytes = 0
        target.reported = 0
    if interval_expired or target.total == 0:
        _begin_interval(target, record.time)
    packet_count = max(np.int64(record.src_packets), np.int64(record.count))
    count = np.int64(record.count)
    byte_count = np.int64(record.src_bytes)
    if vector != ATTEMPTS and (record.marks & VOLUME_SAMPLE or not is_captured):
        count = packet_count
    elif count < packet_count:
        byte_count = byte_count * count // packet_count
    target.last = max(target.last, record.time + duration)
    target.total += count
    target.bytes += byte_count
    target.hold += count
    if vector != ATTEMPTS:
        count = max(count, byte_count // FULL_PACKET_BYTES)
    if not is_captured and duration == 0 and count > MAX_INSTANT_PACKETS and vector != ATTEMPTS:
        count = np.int64(MAX_INSTANT_PACKETS)
    if duration > INTERVAL_MICROSECONDS:
        count = count * INTERVAL_MICROSECONDS // duration  # only this share of a long flow is in the interval
    target.recent += count


@inline
def _count_votes(target: Row, record: Row, vector: int, source_bit: int) -> None:
    """Update the majority service, packet type, source and host, and the bitmaps."""
    target.votes += 1
    service = np.int64(record.proto) << 16 | (record.src_port if vector == REFLECTION else record.dst_port)
    if target.lead == 0:
        target.service = service
    target.lead += 1 if target.service == service else -1

    packet_type = _get_packet_type(record)
    if target.packet_type_lead == 0:
        target.packet_type = packet_type
    target.packet_type_lead += 1 if target.packet_type == packet_type else -1

    if target.source_lead == 0:
        target.source_hi = record.src_hi
        target.source_lo = record.src_lo
    target.source_lead += 1 if target.source_lo == record.src_lo and target.source_hi == record.src_hi else -1
    target.source_bits += not target.sources[source_bit >> 6] >> (source_bit & 63) & 1
    target.sources[source_bit >> 6] |= 1 << (source_bit & 63)

    if target.host_lead == 0:
        target.host_lo = record.dst_lo
    target.host_lead += 1 if target.host_lo == record.dst_lo else -1
    host_bit = (record.dst_lo ^ record.dst_lo >> 6) & 63
    target.host_bits += not target.hosts >> host_bit & 1
    target.hosts |= 1 << host_bit


@inline
def _is_flooded(target: Row, record: Row, vector: int, threshold: Row) -> bool:
    is_network = target.table >= VECTOR_COUNT
    is_distributed = target.source_bits >= MANY_SOURCES_BITS
    factor = NETWORK_FACTOR if is_network else 1
    if target.recent < factor * (threshold.distributed_count if is_distributed else threshold.count):
        return False
    if is_network and (target.host_bits < MIN_NETWORK_HOST_BITS or 2 * target.host_lead > target.votes):
        return False
    if vector == ATTEMPTS:
        # A scan also makes thousands of attempts, but from one source, to many ports or many hosts.
        return bool(is_distributed or (not is_network and 2 * target.lead > target.votes))
    elapsed = min(target.last - target.since, INTERVAL_MICROSECONDS)
    if record.form != RecordType.PACKET:
        elapsed = max(elapsed, SECOND)  # the resolution of many logs
    min_rate = factor * (threshold.distributed_rate if is_distributed else threshold.rate)
    return bool(target.recent * SECOND >= min_rate * elapsed)


@kernel
def count_targets(
    targets: Array, input_clocks: Array, records: Records, thresholds: Array, out_reports: Array
) -> int:
    """Count `records` by vector and target. `thresholds` has a THRESHOLD per vector.

    Copy to `out_reports` each target that became flooded or whose total doubled since its last report.
    Return the number of rows written. `input_clocks` has the time of the last record, by input ID.
    """
    report_count = 0
    for index in range(len(records)):
        record: Row = records[index]
        input_clocks[record.input] = record.time
        for vector in (get_attempt_vector(record), get_volume_vector(record)):
            if vector == NO_VECTOR:
                continue
            source_bit = hash_pair(record.src_hi, record.src_lo) & (SOURCE_BITS - 1)
            network_lo = record.dst_lo & ~0xFF if is_ipv4(record) else 0
            # The network comes first, so that its report precedes those of its hosts.
            for table, lo in ((vector + VECTOR_COUNT, network_lo), (vector, record.dst_lo)):
                bucket = _acquire_bucket(targets, input_clocks, table, lo, record)
                if bucket < 0:
                    continue
                target = targets[bucket]
                target.input = record.input
                _count_volume(target, record, vector)
                _count_votes(target, record, vector, source_bit)
                is_due = target.total >= 2 * target.reported and report_count < len(out_reports)
                if is_due and _is_flooded(target, record, vector, thresholds[vector]):
                    target.reported = target.total
                    out_reports[report_count] = target
                    report_count += 1
    return report_count


@kernel
def insert_targets(targets: Array, saved: Array) -> None:
    """Put each of `saved` into a free one of its candidate buckets."""
    for index in range(len(saved)):
        bucket = _get_first_bucket(saved[index].table, saved[index].hi, saved[index].lo)
        targets[bucket + (targets[bucket].total > 0)] = saved[index]
