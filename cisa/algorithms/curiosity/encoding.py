"""Encoding of a connection as the live agent's observation vector."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cisa.addresses import Network, split_address
from cisa.compiled.kernels import inline
from cisa.features.sketches import hash_pair
from cisa.inputs.table.roles import FIRST_EPHEMERAL_PORT, is_icmp
from cisa.records import NO_EVIDENCE, REVISION, TCP, Array, Outcome, Row

MIN_DISTINCT_BYTES = 8192  # all smaller byte counts fall into size bucket 0

# Columns of an observation. A behaviour is new at a squared distance above 1. The scales put a different
# service, a different direction or a hundredfold size beyond that distance.
SERVICE_BITS = 32
SRC_INSIDE_COLUMN, DST_INSIDE_COLUMN, SENT_COLUMN, RECEIVED_COLUMN = range(SERVICE_BITS, SERVICE_BITS + 4)
OBSERVATION_WIDTH = RECEIVED_COLUMN + 1
FEATURE_COLUMNS = {
    "service": slice(SERVICE_BITS),
    "direction": slice(SRC_INSIDE_COLUMN, DST_INSIDE_COLUMN + 1),
    "bytes_sent": slice(SENT_COLUMN, SENT_COLUMN + 1),
    "bytes_received": slice(RECEIVED_COLUMN, RECEIVED_COLUMN + 1),
}
_SERVICE_BIT_SCALE = 0.5
_DIRECTION_SCALE = 1.5
_SIZE_BUCKET_SCALE = 0.15

NETWORK = np.dtype([("hi", "i8"), ("lo", "i8"), ("mask_hi", "i8"), ("mask_lo", "i8")])


class ConnectionType(NamedTuple):
    """The attributes of a connection that determine its observation vector."""

    service: int
    is_src_inside: bool
    is_dst_inside: bool
    sent_bucket: int  # logarithmic, base 2
    received_bucket: int


def encode_networks(networks: Sequence[Network]) -> Array:
    """Return one `NETWORK` row, a base address and a mask, for each of `networks`."""
    rows = []
    for network in networks:
        first_hi, first_lo = split_address(network[0])
        last_hi, last_lo = split_address(network[-1])
        rows.append((first_hi, first_lo, ~(first_hi ^ last_hi), ~(first_lo ^ last_lo)))
    return np.array(rows, NETWORK)


@inline
def _is_inside(home_networks: Array, hi: int, lo: int) -> bool:
    is_inside = False
    for i in range(len(home_networks)):
        network = home_networks[i]
        is_inside |= (hi & network.mask_hi == network.hi) & (lo & network.mask_lo == network.lo)
    return is_inside


@inline
def could_carry_data(home_networks: Array, record: Row) -> bool:
    """Return whether the agent should observe `record`.

    Failed attempts are left to the rules: they can be spoofed, and they would outnumber other traffic.
    """
    if record.marks & (NO_EVIDENCE | REVISION):
        return False
    if record.outcome == Outcome.ACCEPTED or record.outcome == Outcome.PERMITTED:
        return True
    needs_no_reply = record.outcome == Outcome.UNANSWERED and record.proto != TCP
    if needs_no_reply or record.outcome == Outcome.UNKNOWN:
        return _is_inside(home_networks, record.src_hi, record.src_lo)
    return False


@inline
def encode_service(record: Row) -> int:
    """Pack the protocol and port. Ephemeral ports are arbitrary, so they all map to one service."""
    port = record.src_port if is_icmp(record) else min(record.dst_port, FIRST_EPHEMERAL_PORT)
    return int(np.int64(record.proto) << 16 | port)


@inline
def _get_size_bucket(byte_count: int) -> int:
    if byte_count < MIN_DISTINCT_BYTES:
        return 0
    return 1 + int(math.log2(byte_count / MIN_DISTINCT_BYTES))


@inline
def get_connection_type(home_networks: Array, record: Row) -> ConnectionType:
    return ConnectionType(
        encode_service(record),
        _is_inside(home_networks, record.src_hi, record.src_lo),
        _is_inside(home_networks, record.dst_hi, record.dst_lo),
        _get_size_bucket(record.src_bytes),
        _get_size_bucket(record.dst_bytes),
    )


@inline
def compute_fingerprint(connection_type: ConnectionType) -> int:
    direction_bits = 2 * connection_type.is_src_inside + connection_type.is_dst_inside
    size_bits = connection_type.sent_bucket << 8 | connection_type.received_bucket
    return hash_pair(connection_type.service << 2 | direction_bits, size_bits)


@inline
def fill_observation(connection_type: ConnectionType, observation: Array) -> None:
    service_hash = hash_pair(connection_type.service, 0)
    for bit in range(SERVICE_BITS):
        observation[bit] = ((service_hash >> bit & 1) - 0.5) * _SERVICE_BIT_SCALE
    observation[SRC_INSIDE_COLUMN] = (connection_type.is_src_inside - 0.5) * _DIRECTION_SCALE
    observation[DST_INSIDE_COLUMN] = (connection_type.is_dst_inside - 0.5) * _DIRECTION_SCALE
    observation[SENT_COLUMN] = connection_type.sent_bucket * _SIZE_BUCKET_SCALE
    observation[RECEIVED_COLUMN] = connection_type.received_bucket * _SIZE_BUCKET_SCALE
