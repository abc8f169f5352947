"""Relations between connections, by which one connection explains the failure of another.

Each relation has a small direct-mapped cache. A collision only loses an explanation, and the hash is unkeyed,
so results are the same on every machine. The caches are not checkpointed.
"""

import numpy as np

from cisa.compiled.intrinsics import mix_hash
from cisa.compiled.kernels import inline
from cisa.inputs.table.roles import FIRST_EPHEMERAL_PORT, SERVICE_PORTS, is_icmp, is_ipv4, is_multicast
from cisa.records import (
    ADDRESS_RESOLUTION,
    HAS_TTL,
    HOUR,
    INCIDENTAL_PORT,
    NO_EVIDENCE,
    PAYLOAD,
    SECOND,
    TCP,
    UDP,
    Array,
    Outcome,
    Row,
)

SEARCH_TIMEOUT_MICROSECONDS = 10 * SECOND  # SSDP devices delay a reply by up to 5 seconds

MAX_TRACEROUTE_TTL = 32
MAX_FIRST_TTL = 5
MAX_TTL_STEP = 3  # allows for probes that were lost or not logged
MAX_PROBES_PER_HOP = 6

FIRST_NEGOTIATED_PORT = 10000  # the common RTP ranges start here or at 16384, below the ephemeral range
# A scan at this rate needs more than a day to cover one host's ephemeral ports.
MAX_NEGOTIATED_PORTS = 16
NEGOTIATION_PERIOD_MICROSECONDS = 60 * SECOND
MAX_EMPTY_DATAGRAM_BYTES = 62  # an IPv6 packet with its Ethernet header

FTP_CONTROL_PORTS = (21, 990)
FTP_ACTIVE_PORT = 20
FTP_CREDIT = 256  # per control connection; a data connection without an outcome costs 1
FTP_FAILURE_COST = 64

FALLBACK_TIMEOUT_MICROSECONDS = 300 * SECOND
FALLBACK_CREDIT = 2  # IPv6 failures that one IPv4 success replaces
MAX_FALLBACK_CREDIT = 16

FORWARDING_TIMEOUT_MICROSECONDS = 10 * SECOND
NEIGHBOUR_TIMEOUT_MICROSECONDS = 12 * HOUR

_SEARCH, _TRACEROUTE, _NEGOTIATION, _FTP, _FALLBACK, _DESTINATION, _NEIGHBOUR = range(7)
_RELATION_COUNT = 7
_CACHE_SIZE = 1 << 12
_HASH_CONSTANTS = (0x2545F4914F6CDD1D, 0x1B03738712FAD5C9, 0x5851F42D4C957F2D)
_ENTRY = np.dtype([("key", "i8"), ("time", "i8"), ("value", "i8"), ("count", "i8")])


def allocate_caches() -> Array:
    return np.zeros((_RELATION_COUNT, _CACHE_SIZE), _ENTRY)


@inline
def _hash_endpoint(hi: int, lo: int, discriminator: int) -> int:
    address_hash = mix_hash(hi ^ _HASH_CONSTANTS[0], lo ^ _HASH_CONSTANTS[1])
    return mix_hash(address_hash ^ discriminator, _HASH_CONSTANTS[2])


@inline
def _hash_hosts(flow: Row) -> int:
    return _hash_endpoint(flow.src_hi, flow.src_lo, _hash_endpoint(flow.dst_hi, flow.dst_lo, 0))


@inline
def _hash_reversed_hosts(flow: Row) -> int:
    return _hash_endpoint(flow.dst_hi, flow.dst_lo, _hash_endpoint(flow.src_hi, flow.src_lo, 0))


@inline
def _hash_service_and_distance(flow: Row) -> int:
    """Hash what a dual-stack host's attempts have in common: the service, and the hops to the sensor."""
    hop_count = -np.int64(flow.ttl) % 64
    if is_icmp(flow):
        return _hash_endpoint(0, 0, int(hop_count))
    return _hash_endpoint(np.int64(flow.proto), np.int64(flow.dst_port), hop_count)  # type: ignore[arg-type]


@inline
def _get_entry(caches: Array, relation: int, key: int) -> Row:
    """Return the entry at the index of `key`, which may hold another key."""
    return caches[relation, key & (_CACHE_SIZE - 1)]


@inline
def _claim_entry(caches: Array, relation: int, key: int) -> Row:
    """Return the entry of `key`, replacing any other at its index with an empty one."""
    entry = _get_entry(caches, relation, key)
    if entry.key != key:
        entry.key = key
        entry.time = entry.value = entry.count = 0
    return entry


@inline
def _is_recent(caches: Array, relation: int, key: int, now: int, timeout: int) -> bool:
    entry = _get_entry(caches, relation, key)
    return bool(entry.key == key and abs(now - entry.time) <= timeout)


@inline
def is_search_reply(caches: Array, flow: Row) -> bool:
    """Return whether the new `flow` answers a multicast or broadcast search. If it is a search, record it."""
    if flow.proto != UDP:
        return False
    if is_multicast(flow):
        if not SERVICE_PORTS[flow.src_port]:
            search_key = _hash_endpoint(flow.src_hi, flow.src_lo, flow.src_port)
            _claim_entry(caches, _SEARCH, search_key).time = flow.time
        return False
    search_key = _hash_endpoint(flow.dst_hi, flow.dst_lo, flow.dst_port)
    return _is_recent(caches, _SEARCH, search_key, flow.time, SEARCH_TIMEOUT_MICROSECONDS)


@inline
def has_traceroute_ttl(flow: Row) -> bool:
    return bool(flow.marks & HAS_TTL and flow.ttl <= MAX_TRACEROUTE_TTL)


@inline
def _is_traceroute_probe(caches: Array, flow: Row) -> bool:
    """Return whether `flow` starts or continues a series of rising TTLs between its hosts."""
    if not has_traceroute_ttl(flow) or flow.dst_port < 1024:
        return False
    entry = _claim_entry(caches, _TRACEROUTE, _hash_hosts(flow))
    ttl_step = flow.ttl - entry.value
    if ttl_step == 0:
        entry.count += 1
        # The target of a repeating traceroute receives only the probes whose TTL just reaches it.
        is_last_hop = flow.ttl == 1 and flow.dst_port >= FIRST_EPHEMERAL_PORT
        return bool(entry.count <= MAX_PROBES_PER_HOP or is_last_hop)
    if flow.ttl > MAX_FIRST_TTL and not 0 < ttl_step <= MAX_TTL_STEP:
        return False
    entry.value = flow.ttl
    entry.count = 1
    return True


@inline
def _is_negotiated_datagram(caches: Array, flow: Row) -> bool:
    """Return whether `flow` carries data to one of a few high UDP ports, as ICE and SSDP replies do."""
    if flow.proto != UDP or flow.dst_port < FIRST_NEGOTIATED_PORT or SERVICE_PORTS[flow.dst_port]:
        return False
    if not flow.marks & PAYLOAD and flow.src_bytes <= MAX_EMPTY_DATAGRAM_BYTES * max(flow.src_packets, 1):
        return False
    entry = _claim_entry(caches, _NEGOTIATION, _hash_hosts(flow))
    if abs(flow.time - entry.time) > NEGOTIATION_PERIOD_MICROSECONDS:
        entry.time = flow.time
        entry.value = entry.count = 0
    port_bit = 1 << flow.dst_port % 61  # a prime, so that evenly spaced ports get different bits
    entry.count += not entry.value & port_bit
    entry.value |= port_bit
    return bool(entry.count <= MAX_NEGOTIATED_PORTS)


@inline
def relate_attempt(caches: Array, flow: Row) -> None:
    """Record the new attempt `flow`, and mark it if earlier attempts explain it."""
    destination_key = _hash_endpoint(flow.dst_hi, flow.dst_lo, 0)
    if not flow.marks & ADDRESS_RESOLUTION:
        _claim_entry(caches, _DESTINATION, destination_key).time = flow.time
        if _is_traceroute_probe(caches, flow) or _is_negotiated_datagram(caches, flow):
            flow.marks |= INCIDENTAL_PORT
    elif _is_recent(caches, _DESTINATION, destination_key, flow.time, FORWARDING_TIMEOUT_MICROSECONDS):
        flow.marks |= NO_EVIDENCE  # a router resolves the destination of another host's packet


@inline
def record_neighbour(caches: Array, record: Row) -> None:
    """Record that the sender of the address resolution message `record` exists."""
    _claim_entry(caches, _NEIGHBOUR, _hash_endpoint(record.src_hi, record.src_lo, 0)).time = record.time


@inline
def _is_known_neighbour(caches: Array, flow: Row) -> bool:
    neighbour_key = _hash_endpoint(flow.dst_hi, flow.dst_lo, 0)
    return _is_recent(caches, _NEIGHBOUR, neighbour_key, flow.time, NEIGHBOUR_TIMEOUT_MICROSECONDS)


@inline
def _consume_ftp_credit(caches: Array, flow: Row, cost: int) -> bool:
    """Return whether `flow` may be a data connection of an FTP session between its hosts."""
    if flow.proto != TCP or SERVICE_PORTS[flow.dst_port]:
        return False
    session_key = _hash_reversed_hosts(flow) if flow.src_port == FTP_ACTIVE_PORT else _hash_hosts(flow)
    entry = _get_entry(caches, _FTP, session_key)
    if entry.key != session_key or entry.count < cost:
        return False
    entry.count -= cost
    return True


@inline
def _add_fallback_credit(caches: Array, flow: Row) -> None:
    entry = _claim_entry(caches, _FALLBACK, _hash_service_and_distance(flow))
    if abs(flow.time - entry.time) > FALLBACK_TIMEOUT_MICROSECONDS:
        entry.count = 0
    entry.time = flow.time
    entry.count = min(entry.count + FALLBACK_CREDIT, MAX_FALLBACK_CREDIT)


@inline
def _consume_fallback_credit(caches: Array, flow: Row) -> bool:
    """Return whether an IPv4 success replaces the failed IPv6 attempt `flow`."""
    service_key = _hash_service_and_distance(flow)
    entry = _get_entry(caches, _FALLBACK, service_key)
    is_recent = _is_recent(caches, _FALLBACK, service_key, flow.time, FALLBACK_TIMEOUT_MICROSECONDS)
    if not is_recent or entry.count == 0:
        return False
    entry.count -= 1
    return True


@inline
def relate_outcome(caches: Array, flow: Row, outcome: int) -> None:
    """Record the first `outcome` of `flow`, and mark the flow if another connection explains that outcome."""
    if flow.marks & NO_EVIDENCE:
        return
    has_failed = Outcome.REFUSED.value <= outcome <= Outcome.DROPPED.value
    if flow.marks & ADDRESS_RESOLUTION:
        if has_failed and _is_known_neighbour(caches, flow):
            flow.marks |= NO_EVIDENCE  # a switch does not forward the unicast reply to the sensor
        return
    if not has_failed and flow.proto == TCP and flow.dst_port in FTP_CONTROL_PORTS:
        _claim_entry(caches, _FTP, _hash_hosts(flow)).count = FTP_CREDIT
    if outcome == Outcome.ACCEPTED.value:
        if is_ipv4(flow):
            _add_fallback_credit(caches, flow)
    elif _consume_ftp_credit(caches, flow, FTP_FAILURE_COST if has_failed else 1):
        flow.marks |= INCIDENTAL_PORT
    elif has_failed and not is_ipv4(flow) and _consume_fallback_credit(caches, flow):
        flow.marks |= NO_EVIDENCE
