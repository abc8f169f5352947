"""Load-shedding kernels, which drop records before they reach the flow table."""

from typing import NamedTuple

import numpy as np

from cisa.compiled.index import PREFETCH_DISTANCE_ROWS
from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import inline, kernel
from cisa.inputs.suspects import (
    add_flow,
    allocate_flow_filter,
    allocate_scores,
    contains_flow,
    count_answer,
    count_attempt,
    hash_source,
    prefetch_flow,
    prefetch_score,
)
from cisa.inputs.table.roles import CONTACT, REPLY, SERVICE_PORTS, classify_role, is_icmp, opens_tcp
from cisa.records import ACK, FIN, PAYLOAD, RST, SYN, TCP, WEAK, Array, Outcome, Records, RecordType, Row

SAMPLING_INTERVAL = 8  # one in this many of a heavy source's attempts is retained
FLOW_HASH_RANGE = 1 << 16
BUCKET_COUNT = 1024
ORDINARY, SUSPECT = range(2)
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
SHED_REASONS = ("established", "sampled", "overload")
_ESTABLISHED, _SAMPLED, _OVERLOAD = range(len(SHED_REASONS))


class SamplerState(NamedTuple):
    """The state of the load-shedding sampler."""

    heavy: Array  # sorted addresses of heavy sources, one (hi, lo) row each
    secret: int  # hash key, so that an attacker cannot choose probes that are always dropped
    # These have a row for ORDINARY connections and one for SUSPECT ones, and a column per target bucket.
    attempt_rates: Array  # the fraction of connections to retain
    response_rates: Array  # its recent maximum, so that no retained attempt loses its response
    offered_counts: Array  # the number of records subjected to that sampling
    scores: Array  # see suspects.py
    suspect_flows: Array  # a filter of the suspects' attempts that were retained

    @classmethod
    def from_heavy_sources(cls, heavy: Array, secret: int = 0) -> SamplerState:
        shape = (2, BUCKET_COUNT)
        return cls(
            heavy,
            secret,
            np.ones(shape),
            np.ones(shape),
            np.zeros(shape),
            allocate_scores(),
            allocate_flow_filter(),
        )


@inline
def _contains_address(heavy: Array, hi: int, lo: int) -> bool:
    """Return whether the address (`hi`, `lo`) is in the sorted array `heavy`."""
    low = 0
    high = len(heavy)
    while low < high:
        middle = (low + high) // 2
        if (heavy[middle, 0], heavy[middle, 1]) < (hi, lo):
            low = middle + 1
        else:
            high = middle
    return bool(low < len(heavy) and heavy[low, 0] == hi and heavy[low, 1] == lo)


@inline
def _hash_flow(record: Row, secret: int) -> int:
    """Hash `record` symmetrically, so that a probe and its response are sampled together."""
    ports = 0 if is_icmp(record) else np.int64(record.src_port) + record.dst_port
    return mix_hash((record.src_lo + record.dst_lo) ^ secret ^ int(ports << 48), _HASH_MULTIPLIER)


@inline
def _is_heavy(record: Row, heavy: Array) -> bool:
    """Return whether `record` is an attempt by a heavy source, or a response to one."""
    if record.form == RecordType.BIDIRECTIONAL_FLOW or (
        record.proto == TCP and not record.flags & (ACK | RST)
    ):
        return _contains_address(heavy, record.src_hi, record.src_lo)
    return bool(record.flags & (SYN | RST) and _contains_address(heavy, record.dst_hi, record.dst_lo))


@inline
def _may_be_response(record: Row) -> bool:
    if record.proto == TCP:
        return bool(record.flags & RST or record.flags & (SYN | ACK) == SYN | ACK)
    return bool(record.form == RecordType.ICMP_EMBEDDED or classify_role(record) == REPLY)


@inline
def _get_target_bucket(record: Row, may_be_response: bool, secret: int) -> int:
    """Return the bucket of the connection's target host, inferred from `record` alone."""
    if record.form in (RecordType.BIDIRECTIONAL_FLOW, RecordType.ICMP_EMBEDDED) or opens_tcp(record):
        is_from_target = False
    elif is_icmp(record) or (record.proto == TCP and record.flags & (SYN | RST)):
        is_from_target = may_be_response
    else:
        is_from_target = (record.src_port, record.src_lo) < (record.dst_port, record.dst_lo)
    return int(
        mix_hash((record.src_lo if is_from_target else record.dst_lo) ^ secret, _HASH_MULTIPLIER)
        & BUCKET_COUNT - 1
    )


@inline
def _is_attempt(record: Row) -> bool:
    """Return whether `record` is certain to come from an initiator, and to precede its answer."""
    if record.form == RecordType.BIDIRECTIONAL_FLOW:
        return True
    if record.form in (RecordType.UNIDIRECTIONAL_FLOW, RecordType.ICMP_EMBEDDED):
        return False
    if record.proto == TCP:
        return opens_tcp(record)
    is_to_service = SERVICE_PORTS[record.dst_port] and not SERVICE_PORTS[record.src_port]
    return bool((is_icmp(record) or is_to_service) and classify_role(record) == CONTACT)


@inline
def _select_group(
    record: Row, flow_hash: int, is_attempt: bool, may_be_response: bool, sampler: SamplerState
) -> int:
    """Update the scores with `record`, and return whether its connection is ORDINARY or a SUSPECT's."""
    if is_attempt:
        source_hash = hash_source(record.src_hi, record.src_lo, sampler.secret)
        is_suspect = count_attempt(sampler.scores, source_hash, flow_hash)
        if record.outcome == Outcome.ACCEPTED:
            count_answer(sampler.scores, source_hash)
        return SUSPECT if is_suspect else ORDINARY
    if may_be_response and not (record.flags & RST or record.form == RecordType.ICMP_EMBEDDED):
        count_answer(sampler.scores, hash_source(record.dst_hi, record.dst_lo, sampler.secret))
    return SUSPECT if contains_flow(sampler.suspect_flows, flow_hash) else ORDINARY


@inline
def _prefetch_state(record: Row, sampler: SamplerState) -> None:
    prefetch_score(sampler.scores, hash_source(record.src_hi, record.src_lo, sampler.secret))
    prefetch_flow(sampler.suspect_flows, _hash_flow(record, sampler.secret))


@kernel
def shed_records(records: Records, sampler: SamplerState, shed_counts: Array) -> int:
    """Move the retained records to the front of `records` and return their count.

    `shed_counts` counts the dropped records, indexed like `SHED_REASONS`.
    """
    retained_count = 0
    for index in range(len(records)):
        _prefetch_state(records[min(index + PREFETCH_DISTANCE_ROWS, len(records) - 1)], sampler)
        record: Row = records[index]
        flow_hash = _hash_flow(record, sampler.secret)
        if record.form == RecordType.PACKET and record.flags & (ACK | SYN | FIN | RST) == ACK:
            if record.marks & PAYLOAD:
                shed_counts[_ESTABLISHED] += 1
                continue
            record.marks |= WEAK  # if this looks like a probe, its response may be a data packet that is shed
        elif (
            flow_hash % SAMPLING_INTERVAL
            and record.form != RecordType.ICMP_EMBEDDED
            and _is_heavy(record, sampler.heavy)
        ):
            shed_counts[_SAMPLED] += 1
            continue
        may_be_response = _may_be_response(record)
        bucket = _get_target_bucket(record, may_be_response, sampler.secret)
        is_attempt = _is_attempt(record)
        group = _select_group(record, flow_hash, is_attempt, may_be_response, sampler)
        sampler.offered_counts[group, bucket] += 1
        if group == ORDINARY or is_attempt:
            retention_rates = sampler.response_rates if may_be_response else sampler.attempt_rates
            if flow_hash & FLOW_HASH_RANGE - 1 >= FLOW_HASH_RANGE * retention_rates[group, bucket]:
                shed_counts[_OVERLOAD] += 1
                continue
            if group == SUSPECT:
                add_flow(sampler.suspect_flows, flow_hash)
        records[retained_count] = record
        retained_count += 1
    return retained_count


@kernel
def sample_connections(connections: Records, heavy: Array) -> int:
    """Sample the connections of `heavy` sources in place, and return the retained count.

    This is for cluster workers, whose input is connections that already include their outcome.
    """
    retained_count = 0
    for index in range(len(connections)):
        record: Row = connections[index]
        if _hash_flow(record, 0) % SAMPLING_INTERVAL == 0 or not _contains_address(
            heavy, record.src_hi, record.src_lo
        ):
            connections[retained_count] = record
            retained_count += 1
    return retained_count
