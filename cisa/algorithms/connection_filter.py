"""Selection of connections in one compiled pass, so that an observer's numpy code sees few of them."""

from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

import numpy as np

from cisa.addresses import Network, split_address
from cisa.compiled.kernels import inline, kernel
from cisa.records import BROADCAST, IPV4_MAPPED, REVISION, Array, Outcome, Records, Row, take_rows

type Direction = Literal["external", "inbound", "outbound", "internal"]

# The index is 2 if the source is in the home networks, plus 1 if the destination is.
DIRECTIONS: tuple[Direction, ...] = ("external", "inbound", "outbound", "internal")
_ALL_DIRECTIONS_MASK = (1 << len(DIRECTIONS)) - 1


@inline
def _is_inside(networks: Array, hi: int, lo: int) -> bool:
    for index in range(len(networks)):
        if lo & networks[index, 3] == networks[index, 1] and hi & networks[index, 2] == networks[index, 0]:
            return True
    return False


@inline
def _is_remote_unicast(hi: int, lo: int) -> bool:
    """Return false for a multicast, broadcast, loopback or unspecified address."""
    if hi == 0:
        first_byte = lo >> 24 & 0xFF
        return bool(lo >> 32 == IPV4_MAPPED >> 32 and 0 < first_byte < 224 and first_byte != 127)
    return bool(hi >> 56 != -1)


@kernel
def _select_indices(
    records: Records,
    protocols: Array,
    ports: Array,
    outcome_mask: int,
    excluded_marks: int,
    direction_mask: int,
    networks: Array,
    out_indices: Array,
) -> int:
    selected_count = 0
    for index in range(len(records)):
        record: Row = records[index]
        if not (ports[record.dst_port] and protocols[record.proto] and outcome_mask >> record.outcome & 1):
            continue
        if record.marks & excluded_marks:
            continue
        if direction_mask != _ALL_DIRECTIONS_MASK:
            candidate_mask = direction_mask >> 2 * _is_inside(networks, record.src_hi, record.src_lo) & 3
            if (
                not candidate_mask
                or not candidate_mask >> _is_inside(networks, record.dst_hi, record.dst_lo) & 1
            ):
                continue
        if _is_remote_unicast(record.dst_hi, record.dst_lo):
            out_indices[selected_count] = index
            selected_count += 1
    return selected_count


class _HasHomeNetworks(Protocol):
    home_networks: Sequence[Network]


class ConnectionFilter:
    """A callable that returns the unicast connections that meet every given condition."""

    def __init__(
        self,
        context: _HasHomeNetworks,
        *,
        directions: Iterable[Direction] = DIRECTIONS,
        protocols: Iterable[int] | None = None,
        ports: Iterable[int] | None = None,
        excluded_ports: Iterable[int] = (),
        outcomes: Iterable[Outcome] = tuple(Outcome),
        excluded_marks: int = REVISION,
    ) -> None:
        """Select by destination port, among others. By default a connection's revisions are excluded."""
        self._context = context
        self._home_networks: Sequence[Network] = ()
        self._networks = np.zeros((0, 4), np.int64)
        self._direction_mask = sum({1 << DIRECTIONS.index(direction) for direction in directions})
        self._protocols = _build_lookup_table(256, protocols)
        self._ports = _build_lookup_table(1 << 16, ports)
        self._ports[list(excluded_ports)] = False
        self._outcome_mask = sum({1 << outcome for outcome in outcomes})
        self._excluded_marks = excluded_marks | BROADCAST

    def __call__(self, connections: Records) -> Records:
        if self._context.home_networks is not self._home_networks:  # a reload replaces them
            self._home_networks = self._context.home_networks
            self._networks = np.array(list(map(_split_network, self._home_networks)), np.int64).reshape(-1, 4)
        records = np.ascontiguousarray(connections).view()
        records.flags.writeable = False  # a writable array would be a second signature to compile
        indices = np.empty(len(records), np.int64)
        selected_count = _select_indices(
            records,
            self._protocols,
            self._ports,
            self._outcome_mask,
            self._excluded_marks,
            self._direction_mask,
            self._networks,
            indices,
        )
        return records if selected_count == len(records) else take_rows(records, indices[:selected_count])


def _split_network(network: Network) -> tuple[int, int, int, int]:
    """Return the two words of the first address of `network`, then the two words of its mask."""
    first_hi, first_lo = split_address(network.network_address)
    last_hi, last_lo = split_address(network.broadcast_address)
    return first_hi, first_lo, ~(first_hi ^ last_hi), ~(first_lo ^ last_lo)


def _build_lookup_table(size: int, members: Iterable[int] | None) -> Array:
    table = np.full(size, members is None)
    table[list(members or ())] = True
    return table
