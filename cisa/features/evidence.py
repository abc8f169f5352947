"""Which of a source's contacts are evidence of a scan, and which its behaviour as a client explains.

Scanners explore and clients repeat: an unproven contact is explained if it is polled, or if its service works
for the source elsewhere. A sweep that enumerates a block's addresses needs a stronger explanation.
docs/detection.md gives the reason for each threshold.
"""

from cisa.compiled.kernels import inline
from cisa.features.groups import NO_STATE, ScratchBuffers, add_to_group, clear_table, count_member, find_group
from cisa.features.sketches import hash_pair, pack_service
from cisa.features.windows import (
    ACCEPTED,
    DISCOUNTED_FAILURE,
    FAILED,
    INCIDENTAL,
    INTERNAL,
    LOST,
    RESOLUTION,
    UNKNOWN,
)
from cisa.inputs.table.roles import SERVICE_PORTS
from cisa.records import TCP, UDP, Array, Row

UNEXPLAINED, POLLED, EXPECTED = range(3)

MIN_SCANNED_TARGETS = 10  # unproven ports of a host, or hosts of a block, at which it counts as scanned
MIN_FAILURE_RATIO = 1 / 3  # a sweep of a busy subnet gets many replies, but a normal client gets far more
HIGH_FAILURE_RATIO = 0.8

MIN_POLL_ROUNDS = 3
MIN_ENUMERATED_POLL_ROUNDS = 5
MAX_POLLED_HOSTS_IN_BLOCK = 192
MAX_POLLED_FAILURES = 200  # per service, unless most of its targets do not fail
MIN_WORKING_HOSTS = 20  # hosts with a completed connection, for a service to count as working
MIN_LOST_HOSTS = 10  # hosts that stopped answering, for a service to count as interrupted
MAX_PEER_FAILURE_RATIO = 2 / 3

FULL_WEIGHT = 2  # of a failure; a half-open handshake and an unanswered ARP request weigh 1


@inline
def is_completed(contact: Row) -> bool:
    return bool(contact.completions > 0)


@inline
def has_failed(contact: Row) -> bool:
    return bool(
        contact.state == FAILED or (contact.traits & DISCOUNTED_FAILURE and contact.state != ACCEPTED)
    )


@inline
def get_probe_weight(contact: Row) -> int:
    if has_failed(contact):
        return 1 if contact.traits & RESOLUTION else FULL_WEIGHT
    return int(contact.state == ACCEPTED and not is_completed(contact))


@inline
def get_evidence_state(contact: Row) -> int:
    """Return the state of `contact` for the tests that combine services. Half-open counts as unknown."""
    if contact.traits & RESOLUTION:
        return NO_STATE
    if is_completed(contact):
        return ACCEPTED
    if contact.traits & INCIDENTAL:
        return NO_STATE
    return UNKNOWN if contact.state == ACCEPTED else int(contact.state)


@inline
def has_peer_port(contact: Row) -> bool:
    return bool((contact.proto == TCP or contact.proto == UDP) and not SERVICE_PORTS[contact.port])


@inline
def count_incomplete(contacts: Array) -> int:
    count = 0
    for contact in contacts:
        count += not is_completed(contact)
    return count


@inline
def is_peer_to_peer(scratch: ScratchBuffers, contacts: Array) -> bool:
    """Return whether `contacts` has completed connections with many hosts on other than service ports."""
    peers = scratch.groups[: clear_table(scratch.groups, MIN_WORKING_HOSTS)]
    peer_count = 0
    for contact in contacts:
        if is_completed(contact) and has_peer_port(contact):
            peer_count += (
                add_to_group(peers, scratch.secret, contact.dst_hi, contact.dst_lo, ACCEPTED).size == 1
            )
            if peer_count == MIN_WORKING_HOSTS:
                return True
    return False


@inline
def is_enumerated(sweep: Row) -> bool:
    """Return whether `sweep` covers more than half of the addresses between its lowest and highest."""
    return bool(
        sweep.size >= MIN_SCANNED_TARGETS and sweep.max_offset + 1 < 2 * sweep.size + sweep.min_offset
    )


@inline
def is_sweep_failing(sweep: Row) -> bool:
    return bool(sweep.probes >= MIN_FAILURE_RATIO * sweep.size)


@inline
def is_service_failing(service: Row) -> bool:
    return bool(service.probes >= HIGH_FAILURE_RATIO * service.size)


@inline
def _add_to_service_group(group: Row, contact: Row) -> None:
    offset = contact.dst_lo & 0xFF
    if not group.size:
        group.failed = group.completed = group.lost = group.probes = group.weight = group.enumerated = 0
        group.min_offset = group.max_offset = offset
        group.is_service_port = not has_peer_port(contact)
    group.size += 1
    group.failed += has_failed(contact)
    group.completed += is_completed(contact)
    group.lost += contact.traits & LOST != 0
    group.min_offset = min(group.min_offset, offset)
    group.max_offset = max(group.max_offset, offset)


@inline
def _add_probe(group: Row, contact: Row, weight: int) -> None:
    if not group.probes:
        group.first = group.last = contact.last
    group.probes += 1
    group.weight += weight
    group.first = min(group.first, contact.last)
    group.last = max(group.last, contact.last)


@inline
def _get_explanation(contact: Row, service: Row, sweep: Row, is_peer: bool) -> int:
    is_mostly_failing = 2 * service.failed > service.size
    is_mostly_completed = 2 * service.completed >= service.size
    # A worm also repeats its sweep, so an external source polls only if most of its targets answer.
    may_poll = contact.traits & INTERNAL or is_mostly_completed
    if is_enumerated(sweep):
        is_list = may_poll and not is_mostly_failing and sweep.size <= MAX_POLLED_HOSTS_IN_BLOCK
        return POLLED if is_list and contact.rounds >= MIN_ENUMERATED_POLL_ROUNDS else UNEXPLAINED
    is_list = may_poll and (service.failed < MAX_POLLED_FAILURES or not is_mostly_failing)
    if is_list and contact.rounds >= MIN_POLL_ROUNDS:
        return POLLED
    works_elsewhere = service.completed - sweep.completed >= MIN_WORKING_HOSTS
    if works_elsewhere and (is_mostly_completed or service.lost >= MIN_LOST_HOSTS):
        return EXPECTED
    is_swept = service.size >= MIN_SCANNED_TARGETS and service.completed < (
        (1 - MAX_PEER_FAILURE_RATIO) * service.size
    )
    return EXPECTED if is_peer and has_peer_port(contact) and not is_swept else UNEXPLAINED


@inline
def _group_by_service(scratch: ScratchBuffers, contacts: Array) -> None:
    services = scratch.services[: clear_table(scratch.services, len(contacts))]
    sweeps = scratch.sweeps[: clear_table(scratch.sweeps, len(contacts))]
    for index, contact in enumerate(contacts):
        annotation = scratch.annotations[index]
        # TCP and UDP on one port are one service, because clients fall back from one to the other.
        is_tcp_or_udp = contact.proto == TCP or contact.proto == UDP
        annotation.service = find_group(
            services, scratch.secret, 0 if is_tcp_or_udp else contact.proto, contact.port
        )
        sweep_key = hash_pair(contact.dst_hi, pack_service(contact))
        annotation.sweep = find_group(sweeps, scratch.secret, sweep_key, contact.dst_lo >> 8)
        _add_to_service_group(services[annotation.service], contact)
        _add_to_service_group(sweeps[annotation.sweep], contact)


@inline
def _weigh_probes(scratch: ScratchBuffers, contacts: Array) -> None:
    """Add each unexplained probe to its service and its sweep."""
    for index, contact in enumerate(contacts):
        annotation = scratch.annotations[index]
        if is_completed(contact) or annotation.explanation != UNEXPLAINED:
            continue
        host = scratch.hosts[annotation.host]
        is_resolution = contact.traits & RESOLUTION != 0
        if host.accepted and not is_resolution:
            continue  # normal clients try fallback ports
        service = scratch.services[annotation.service]
        sweep = scratch.sweeps[annotation.sweep]
        service.enumerated += is_enumerated(sweep) and not is_resolution
        weight = get_probe_weight(contact)
        if weight and (is_resolution or not host.permitted):
            _add_probe(service, contact, weight)
            if weight == FULL_WEIGHT or is_enumerated(sweep):
                _add_probe(sweep, contact, weight)


@inline
def explain_contacts(scratch: ScratchBuffers, contacts: Array) -> None:
    """Fill the annotations and the host, service and sweep tables of `scratch` for one source.

    Explained contacts count toward the size of their host, and not toward its states.
    """
    is_peer = is_peer_to_peer(scratch, contacts)
    _group_by_service(scratch, contacts)
    hosts = scratch.hosts[: clear_table(scratch.hosts, len(contacts))]
    for index, contact in enumerate(contacts):
        annotation = scratch.annotations[index]
        service = scratch.services[annotation.service]
        annotation.explanation = _get_explanation(contact, service, scratch.sweeps[annotation.sweep], is_peer)
        annotation.host = find_group(hosts, scratch.secret, contact.dst_hi, contact.dst_lo)
        is_counted = annotation.explanation == UNEXPLAINED or is_completed(contact)
        count_member(hosts[annotation.host], get_evidence_state(contact) if is_counted else NO_STATE)
    _weigh_probes(scratch, contacts)
