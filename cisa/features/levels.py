"""The kernels that compute each level of the feature catalogue from a source's window."""

import numpy as np

from cisa.compiled.index import PREFETCH_DISTANCE_ROWS
from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import inline, kernel
from cisa.features.contact_copies import copy_lists
from cisa.features.evidence import (
    FULL_WEIGHT,
    MIN_FAILURE_RATIO,
    MIN_POLL_ROUNDS,
    MIN_SCANNED_TARGETS,
    UNEXPLAINED,
    count_incomplete,
    explain_contacts,
    get_evidence_state,
    has_peer_port,
    is_peer_to_peer,
    is_service_failing,
    is_sweep_failing,
)
from cisa.features.groups import (
    NO_STATE,
    ScratchBuffers,
    add_to_group,
    clear_table,
    count_unproven,
    get_table_size,
)
from cisa.features.sketches import add_hash, estimate_cardinality, hash_pair, pack_service
from cisa.features.windows import (
    ACCEPTED,
    FAILED,
    INTERNAL,
    MAX_CONTACTS,
    NULL_INDEX,
    PERMITTED,
    REPORTED,
    RESOLUTION,
    UNKNOWN,
    Pool,
)
from cisa.records import SECOND, Array, Row

RATIO_SAMPLE_SIZE = 64  # number of newest contacts from which level 2 estimates its ratios
MAX_EXPLAINED_PORTS = 50  # per host; no list of peers or of polled services is this long
MIN_PROBED_PORTS = 5  # other unproven ports of a host, at which its incidental ones count too
SLOW_SECONDS_PER_TARGET = 60
SLOW_SWEEP_WEIGHT = 1 / 4  # a blocked client of a server pool also fails on new hosts at a low rate


@inline
def _get_total_attempts(pool: Pool, window: Row) -> int:
    sketch = pool.sketches[window.sketch]
    return int(window.attempts + sketch.attempts[0] + sketch.attempts[1])


@kernel
def compute_level_1(pool: Pool, slots: Array, out: Array) -> None:
    """Copy each window's running totals to `out`."""
    for i in range(len(slots)):
        prefetch(pool.windows, slots[min(i + PREFETCH_DISTANCE_ROWS, len(slots) - 1)])
        window = pool.windows[slots[i]]
        row = out[i]
        row.attempts = _get_total_attempts(pool, window)
        row.targets = window.targets
        row.failed_targets = window.by_state[FAILED]
        row.accepted_targets = window.by_state[ACCEPTED]
        row.permitted_targets = window.by_state[PERMITTED]
        row.failure_share = window.by_state[FAILED] / max(window.targets, 1)
        row.max_rate = window.peak_rate
        row.span_seconds = (window.last - window.first) / SECOND


@inline
def _compute_level_2(scratch: ScratchBuffers, sample: Array, row: Row) -> None:
    """Estimate hosts and services per attempt from a `sample` of a source's contacts."""
    hosts = scratch.hosts[: clear_table(scratch.hosts, len(sample))]
    services = scratch.groups[: clear_table(scratch.groups, len(sample))]
    host_count = service_count = attempt_count = 0
    for contact in sample:
        host = add_to_group(hosts, scratch.secret, contact.dst_hi, contact.dst_lo, contact.state)
        host_count += host.size == 1
        service = add_to_group(services, scratch.secret, 0, pack_service(contact), contact.state)
        service_count += service.size == 1
        attempt_count += np.int64(contact.tries)  # type: ignore[assignment]
    row.hosts_per_attempt = host_count / max(attempt_count, 1)
    row.services_per_attempt = service_count / max(attempt_count, 1)


@inline
def _compute_port_features(scratch: ScratchBuffers, window: Row, contacts: Array, row: Row) -> None:
    """Write the counts of failed and unproven ports per host to `row`."""
    is_peer = is_peer_to_peer(scratch, contacts)
    is_mostly_failing = 2 * window.by_state[FAILED] > window.targets
    hosts = scratch.hosts[: clear_table(scratch.hosts, len(contacts))]
    for contact in contacts:
        state = get_evidence_state(contact)
        is_polled = contact.traits & INTERNAL and contact.rounds >= MIN_POLL_ROUNDS and not is_mostly_failing
        is_explained = NO_STATE < state < ACCEPTED and bool(is_polled or (is_peer and has_peer_port(contact)))
        host = add_to_group(
            hosts, scratch.secret, contact.dst_hi, contact.dst_lo, NO_STATE if is_explained else state
        )
        host.explained += is_explained
        host.incidental += state == NO_STATE and not contact.traits & RESOLUTION
    for host in hosts:
        if not host.size:
            continue
        unproven_count = count_unproven(host) + (
            host.explained if host.explained >= MAX_EXPLAINED_PORTS else 0
        )
        failed_count = host.failed + (host.incidental if host.failed >= MIN_PROBED_PORTS else 0)
        if unproven_count >= MIN_PROBED_PORTS:
            unproven_count += host.incidental
        min_count = MIN_FAILURE_RATIO * (unproven_count + host.accepted)
        if unproven_count >= min_count:
            row.unproven_ports_on_host = max(row.unproven_ports_on_host, unproven_count)
            row.port_scanned_hosts += unproven_count >= MIN_SCANNED_TARGETS
            if failed_count >= min_count:
                row.failed_ports_on_host = max(row.failed_ports_on_host, failed_count)


@inline
def _compute_level_3(pool: Pool, scratch: ScratchBuffers, window: Row, contacts: Array, row: Row) -> None:
    """Compute the port scan features: counts of services, overall and per host."""
    services = scratch.groups[: clear_table(scratch.groups, len(contacts))]
    service_count = failed_service_count = 0
    for contact in contacts:
        service = add_to_group(services, scratch.secret, 0, pack_service(contact), contact.state)
        service_count += service.size == 1
        failed_service_count += contact.state == FAILED and service.failed == 1
    row.distinct_services = service_count
    row.failed_services = failed_service_count
    if count_incomplete(contacts):
        _compute_port_features(scratch, window, contacts, row)
    if window.sketch != NULL_INDEX:
        for contact in contacts:
            add_hash(scratch.registers, hash_pair(0, pack_service(contact)))
        row.distinct_services = estimate_cardinality(pool.sketches[window.sketch].services, scratch.registers)
    row.services_per_attempt = min(1, row.distinct_services / max(_get_total_attempts(pool, window), 1))


@inline
def _get_host_state(host: Row) -> int:
    """Return the best state among the contacts in `host`, because normal clients try fallback ports."""
    if host.accepted:
        return ACCEPTED
    if host.permitted:
        return PERMITTED
    if host.failed:
        return FAILED
    return UNKNOWN if host.unknown else NO_STATE


@inline
def _compute_block_features(scratch: ScratchBuffers, source_contacts: Array, row: Row) -> None:
    """Write the counts of hosts, overall and per block of 256 addresses, to `row`."""
    blocks = scratch.groups[: clear_table(scratch.groups, len(source_contacts))]
    for index, contact in enumerate(source_contacts):
        host = scratch.hosts[scratch.annotations[index].host]
        if host.size:
            host.size = 0  # marks the host as counted
            state = _get_host_state(host)
            row.distinct_hosts += 1
            row.failed_hosts += state == FAILED
            add_to_group(blocks, scratch.secret, contact.dst_hi, contact.dst_lo >> 8, state)
    for block in blocks:
        if not block.size:
            continue
        unproven_count = count_unproven(block)
        min_count = MIN_FAILURE_RATIO * (unproven_count + block.accepted)
        if unproven_count >= max(min_count, MIN_SCANNED_TARGETS):
            row.unproven_hosts_in_blocks += unproven_count
        if block.failed >= min_count:
            row.failed_hosts_in_block = max(row.failed_hosts_in_block, block.failed)


@inline
def _compute_network_features(scratch: ScratchBuffers, source_contacts: Array, row: Row) -> None:
    """Write the counts of unexplained failures, overall and per IPv4 /16 or IPv6 /48, to `row`."""
    networks = scratch.groups[: clear_table(scratch.groups, len(source_contacts))]
    for index, contact in enumerate(source_contacts):
        if contact.state == FAILED and scratch.annotations[index].explanation == UNEXPLAINED:
            ipv4_network = contact.dst_lo >> 16 if contact.dst_hi == 0 else 0
            network = add_to_group(networks, scratch.secret, contact.dst_hi >> 16, ipv4_network, FAILED)
            row.failed_targets_in_network = max(row.failed_targets_in_network, network.size)
            row.unexplained_failures += 1


@inline
def _compute_service_features(scratch: ScratchBuffers, contact_count: int, row: Row) -> None:
    """Write the features that judge each service apart from the source's other traffic to `row`."""
    table_size = get_table_size(contact_count)
    for sweep in scratch.sweeps[:table_size]:
        if sweep.size and is_sweep_failing(sweep):
            row.failed_hosts_in_block = max(row.failed_hosts_in_block, sweep.weight // FULL_WEIGHT)
    service_port_total = 0.0  # a worm tries several service ports; a blocked peer tries many others
    for service in scratch.services[:table_size]:
        if not service.size:
            continue
        if 2 * service.enumerated >= service.size:
            row.enumerated_hosts_on_service = max(row.enumerated_hosts_on_service, service.enumerated)
        if is_service_failing(service):
            is_slow = service.last - service.first >= SLOW_SECONDS_PER_TARGET * SECOND * service.probes
            host_count = service.weight / FULL_WEIGHT * (SLOW_SWEEP_WEIGHT if is_slow else 1)
            if service.is_service_port and host_count >= MIN_SCANNED_TARGETS:
                service_port_total += host_count
            row.failed_hosts_on_services = max(row.failed_hosts_on_services, host_count, service_port_total)


@inline
def _compute_explained_share(scratch: ScratchBuffers, source_contacts: Array, reported_count: int) -> float:
    """Return the share of the reported contacts that is now explained, or 0 if any of them was released."""
    present_count = explained_count = 0
    for index, contact in enumerate(source_contacts):
        if contact.traits & REPORTED:
            present_count += 1
            explained_count += scratch.annotations[index].explanation != UNEXPLAINED
    return explained_count / reported_count if 0 < reported_count == present_count else 0


@inline
def _compute_level_4(pool: Pool, scratch: ScratchBuffers, window: Row, contacts: Array, row: Row) -> None:
    """Compute the address scan features: hosts per block and per service."""
    if window.reported or count_incomplete(contacts):
        explain_contacts(scratch, contacts)
        _compute_block_features(scratch, contacts, row)
        _compute_network_features(scratch, contacts, row)
        _compute_service_features(scratch, len(contacts), row)
        row.explained_share = _compute_explained_share(scratch, contacts, window.reported)
    else:
        hosts = scratch.hosts[: clear_table(scratch.hosts, len(contacts))]
        host_count = 0
        for contact in contacts:
            host_count += (
                add_to_group(hosts, scratch.secret, contact.dst_hi, contact.dst_lo, ACCEPTED).size == 1
            )
        row.distinct_hosts = host_count
    if window.sketch != NULL_INDEX:
        for contact in contacts:
            add_hash(scratch.registers, hash_pair(contact.dst_hi, contact.dst_lo))
        row.distinct_hosts = estimate_cardinality(pool.sketches[window.sketch].hosts, scratch.registers)
    row.hosts_per_attempt = min(1, row.distinct_hosts / max(_get_total_attempts(pool, window), 1))


@inline
def _copy_windows(pool: Pool, scratch: ScratchBuffers, slots: Array, max_length: int) -> int:
    """Copy the newest `max_length` contacts of the leading `slots` that fit. Return their count."""
    count = 0
    while count < min(len(slots), len(scratch.lanes)):
        prefetch(pool.windows, slots[min(count + len(scratch.lanes), len(slots) - 1)])
        end = scratch.starts[count] + min(pool.windows[slots[count]].targets, max_length)
        if end > len(scratch.contacts):
            break
        count += 1
        scratch.starts[count] = end
    copy_lists(pool, slots[:count], scratch.starts, scratch.lanes, scratch.contacts)
    return count


@kernel
def compute_deep_levels(
    pool: Pool, scratch: ScratchBuffers, slots: Array, first_level: int, last_level: int, out: Array
) -> None:
    """Write the features from `first_level` to `last_level` to the zeroed `FEATURE_ROW` rows of `out`."""
    max_length = RATIO_SAMPLE_SIZE if last_level == 2 else MAX_CONTACTS
    start = 0
    while start < len(slots):
        count = _copy_windows(pool, scratch, slots[start:], max_length)
        for i in range(count):
            window = pool.windows[slots[start + i]]
            contacts = scratch.contacts[scratch.starts[i] : scratch.starts[i + 1]]
            row = out[start + i]
            if first_level == 2 and last_level < 4:  # levels 3 and 4 replace both of its estimates
                _compute_level_2(scratch, contacts[:RATIO_SAMPLE_SIZE], row)
            if first_level <= 3 <= last_level:
                _compute_level_3(pool, scratch, window, contacts, row)
            if last_level == 4:
                _compute_level_4(pool, scratch, window, contacts, row)
        start += count
