"""The scope of a scan: the contacts that are its evidence, summarised for the reason of its incident.

Those contacts are marked `REPORTED`. If the source's later behaviour explains them, the scan is withdrawn.
"""

from typing import NamedTuple

import numpy as np

from cisa.compiled.kernels import inline, kernel
from cisa.features.evidence import (
    EXPECTED,
    HIGH_FAILURE_RATIO,
    MIN_FAILURE_RATIO,
    MIN_SCANNED_TARGETS,
    POLLED,
    UNEXPLAINED,
    explain_contacts,
    get_probe_weight,
    has_failed,
    is_completed,
    is_enumerated,
    is_service_failing,
    is_sweep_failing,
)
from cisa.features.groups import (
    NO_STATE,
    ScratchBuffers,
    add_to_group,
    clear_table,
    count_member,
    count_unproven,
    find_group,
)
from cisa.features.sketches import pack_service
from cisa.features.windows import ACCEPTED, NULL_INDEX, REPORTED, Pool
from cisa.records import Array, Row

NO_ACTION, REPORT, WITHDRAW = range(3)
LISTED_SERVICE_COUNT = 4


class Scope(NamedTuple):
    """A `SCOPE` row as Python values."""

    min_hi: int  # the range of its addresses
    min_lo: int
    max_hi: int
    max_lo: int
    first: int  # the range of the times of the latest attempts on its targets
    last: int
    targets: int
    hosts: int
    services: int
    failed: int
    half_open: int
    completed: int
    polled: int
    action: int
    is_dominant: int  # it has most of the source's contacts
    is_truncated: int  # the source's older contacts are in a sketch
    top_services: Array  # protocol << 16 | port, by descending host count


SCOPE = np.dtype(
    [*((name, "i8") for name in Scope._fields[:-1]), ("top_services", "i8", LISTED_SERVICE_COUNT)]
)

_SERVICE_MASK = (1 << 24) - 1
_SIGN_BIT = -(1 << 63)


@inline
def _is_in_dense_group(scratch: ScratchBuffers, annotation: Row) -> bool:
    """Return whether the contact with `annotation` is on a scanned host, block or service."""
    host = scratch.hosts[annotation.host]
    sweep = scratch.sweeps[annotation.sweep]
    service = scratch.services[annotation.service]
    if host.size - host.accepted >= max(MIN_SCANNED_TARGETS, MIN_FAILURE_RATIO * host.size):
        return bool(annotation.explanation != EXPECTED or count_unproven(host) >= MIN_SCANNED_TARGETS)
    if annotation.explanation != UNEXPLAINED:
        return False
    if sweep.probes >= MIN_SCANNED_TARGETS and is_sweep_failing(sweep):
        return True
    if is_enumerated(sweep) and service.enumerated >= MIN_FAILURE_RATIO * service.size:
        return True
    return bool(service.probes >= MIN_SCANNED_TARGETS and is_service_failing(service))


@inline
def _select_scan(scratch: ScratchBuffers, contacts: Array) -> None:
    """Set `is_in_scope` for the contacts of the scan, and not for the source's other traffic."""
    dense_count = probe_count = 0
    for index, contact in enumerate(contacts):
        annotation = scratch.annotations[index]
        annotation.is_in_scope = _is_in_dense_group(scratch, annotation)
        dense_count += annotation.is_in_scope
        probe_count += get_probe_weight(contact) > 0 and annotation.explanation == UNEXPLAINED
    is_mostly_probing = probe_count >= HIGH_FAILURE_RATIO * len(contacts)
    if dense_count >= (HIGH_FAILURE_RATIO * len(contacts) if is_mostly_probing else MIN_SCANNED_TARGETS):
        return
    for index, contact in enumerate(contacts):
        scratch.annotations[index].is_in_scope = is_mostly_probing or not is_completed(contact)


@inline
def _is_lower(hi: int, lo: int, other_hi: int, other_lo: int) -> bool:
    """Compare two addresses as unsigned numbers."""
    return (hi ^ _SIGN_BIT, lo ^ _SIGN_BIT) < (other_hi ^ _SIGN_BIT, other_lo ^ _SIGN_BIT)


@inline
def _add_to_scope(scope: Row, contact: Row) -> None:
    is_first = scope.targets == 0
    if is_first or _is_lower(contact.dst_hi, contact.dst_lo, scope.min_hi, scope.min_lo):
        scope.min_hi = contact.dst_hi
        scope.min_lo = contact.dst_lo
    if is_first or _is_lower(scope.max_hi, scope.max_lo, contact.dst_hi, contact.dst_lo):
        scope.max_hi = contact.dst_hi
        scope.max_lo = contact.dst_lo
    scope.first = contact.last if is_first else min(scope.first, contact.last)
    scope.last = max(scope.last, contact.last)
    scope.targets += 1
    scope.failed += has_failed(contact)
    scope.half_open += contact.state == ACCEPTED and not is_completed(contact)
    scope.completed += is_completed(contact)


@inline
def _list_top_services(scratch: ScratchBuffers, services: Array, contacts: Array, scope: Row) -> None:
    """Write the services with the most hosts to `scope`, breaking ties by the lowest protocol and port."""
    max_rank = 1 << 62
    for position in range(min(scope.services, LISTED_SERVICE_COUNT)):
        best_rank = 0
        for index, contact in enumerate(contacts):
            annotation = scratch.annotations[index]
            if annotation.is_in_scope:
                rank = (
                    np.int64(services[annotation.service].size) << 24 | pack_service(contact) ^ _SERVICE_MASK
                )
                if best_rank < rank < max_rank:
                    best_rank = int(rank)
        scope.top_services[position] = ~best_rank & _SERVICE_MASK
        max_rank = best_rank


@inline
def _summarise_scope(scratch: ScratchBuffers, contacts: Array, scope: Row) -> None:
    hosts = scratch.hosts[: clear_table(scratch.hosts, len(contacts))]
    services = scratch.groups[: clear_table(scratch.groups, len(contacts))]
    for index, contact in enumerate(contacts):
        annotation = scratch.annotations[index]
        if annotation.is_in_scope:
            _add_to_scope(scope, contact)
            scope.polled += annotation.explanation == POLLED
            scope.hosts += (
                add_to_group(hosts, scratch.secret, contact.dst_hi, contact.dst_lo, NO_STATE).size == 1
            )
            annotation.service = find_group(services, scratch.secret, 0, pack_service(contact))
            count_member(services[annotation.service], NO_STATE)
            scope.services += services[annotation.service].size == 1
    scope.is_dominant = scope.targets >= HIGH_FAILURE_RATIO * len(contacts)
    _list_top_services(scratch, services, contacts, scope)


@inline
def _update_reported_marks(
    pool: Pool, scratch: ScratchBuffers, window: Row, copies: Array, action: int
) -> None:
    """Mark the incomplete contacts in scope as reported, or for a withdrawal remove every mark.

    The window's contacts in `copies` get the same marks.
    """
    previous_count = added_count = position = 0
    index = window.head
    while index != NULL_INDEX:
        contact = pool.contacts[index]
        if action == WITHDRAW:
            contact.traits &= ~REPORTED
        elif contact.traits & REPORTED:
            previous_count += 1
        elif scratch.annotations[position].is_in_scope and not is_completed(contact):
            contact.traits |= REPORTED
            added_count += 1
        copies[position].traits = contact.traits
        index = contact.next
        position += 1
    # The count includes expired contacts until none of the reported ones is left.
    window.reported = added_count + (window.reported if previous_count else 0)


@kernel
def compute_scopes(
    pool: Pool, scratch: ScratchBuffers, slots: Array, starts: Array, contacts: Array, scopes: Array
) -> None:
    """Fill each of `scopes`, which are zero except for `action`, and update the `REPORTED` marks."""
    for i in range(len(slots)):
        scope = scopes[i]
        source_contacts = contacts[starts[i] : starts[i + 1]]
        if scope.action == NO_ACTION:
            continue
        explain_contacts(scratch, source_contacts)
        if scope.action == REPORT:
            _select_scan(scratch, source_contacts)
        else:
            for index, contact in enumerate(source_contacts):
                scratch.annotations[index].is_in_scope = contact.traits & REPORTED != 0
        _summarise_scope(scratch, source_contacts, scope)
        scope.is_truncated = pool.windows[slots[i]].sketch != NULL_INDEX
        _update_reported_marks(pool, scratch, pool.windows[slots[i]], source_contacts, scope.action)
