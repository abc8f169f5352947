"""Builders of packets, probes and sessions. An argument is a scalar or an array with one value per item."""

import numpy as np
from numpy.typing import ArrayLike

from cisa.addresses import split_address
from cisa.records import (
    ACK,
    FIN,
    ICMP,
    ICMPV6,
    PSH,
    RST,
    SECOND,
    SYN,
    TCP,
    Array,
    Records,
    concatenate_rows,
    take_rows,
)

type Hosts = str | Array  # one address as text, or rows with the high and low 64 bits of an address

BASE_TIME_SECONDS = 1_750_000_000  # Unix time; `time` arguments are seconds after it
ROUND_TRIP_SECONDS = 0.002
NO_RESPONSE, RESET, OPEN = range(3)  # responses to a probe: none, RST-ACK, SYN-ACK
ECHO_REPLY_TYPES = {ICMP: 0, ICMPV6: 129}

PACKET = np.dtype(
    [
        ("time", "i8"),
        ("src", "i8", 2),
        ("dst", "i8", 2),
        ("seq", "u4"),
        ("ack", "u4"),
        ("src_port", "u2"),  # for ICMP, the type
        ("dst_port", "u2"),  # for ICMP, the identifier
        ("payload", "u2"),
        ("proto", "u1"),
        ("flags", "u1"),
        ("ttl", "u1"),
    ],
    align=True,
)


def hosts(first: str, offsets: ArrayLike) -> Array:
    """Return the addresses at `offsets` from the address `first`."""
    hi, lo = split_address(first)
    return np.stack(np.broadcast_arrays(hi, lo + np.asarray(offsets, np.int64)), axis=-1)


def _to_address_array(addresses: Hosts) -> Array:
    return hosts(addresses, 0) if isinstance(addresses, str) else addresses


def packets(
    time: ArrayLike, src: Hosts, dst: Hosts, src_port: ArrayLike, dst_port: ArrayLike, **overrides: ArrayLike
) -> Records:
    """Build TCP SYN packets. `overrides` sets other values for fields of `PACKET`."""
    addresses = {"src": _to_address_array(src), "dst": _to_address_array(dst)}
    columns = {"src_port": src_port, "dst_port": dst_port, "proto": TCP, "flags": SYN, "ttl": 64} | overrides
    columns["time"] = np.rint(np.asarray(time) * SECOND).astype(np.int64) + BASE_TIME_SECONDS * SECOND
    shapes = [np.shape(value) for value in columns.values()]
    shapes += [address.shape[:-1] for address in addresses.values()]
    rows = np.zeros(np.broadcast_shapes((1,), *shapes), PACKET)
    for name, value in (columns | addresses).items():
        rows[name] = value
    return rows


def build_replies(requests: Records, flags: int, payload: int = 0) -> Records:
    """Build a reply to every packet in `requests`, with TCP `flags` and `payload` bytes of data."""
    rows = requests.copy()
    rows["time"] += int(ROUND_TRIP_SECONDS * SECOND)
    rows["src"] = requests["dst"]
    rows["dst"] = requests["src"]
    rows["src_port"] = requests["dst_port"]
    rows["dst_port"] = requests["src_port"]
    rows["flags"] = flags
    rows["payload"] = payload
    rows["seq"] = requests["ack"]
    has_syn_or_fin = requests["flags"] & (SYN | FIN) > 0  # either flag consumes one sequence number
    rows["ack"] = requests["seq"] + requests["payload"] + has_syn_or_fin
    for proto, reply_type in ECHO_REPLY_TYPES.items():
        is_echo = requests["proto"] == proto
        rows["src_port"][is_echo] = reply_type
        rows["dst_port"][is_echo] = requests["dst_port"][is_echo]
    return rows


def build_probes(requests: Records, responses: ArrayLike = NO_RESPONSE) -> Records:
    """Return `requests` and the replies that `responses` selects: `NO_RESPONSE`, `RESET` or `OPEN`."""
    response_types = np.broadcast_to(responses, len(requests))
    resets = build_replies(requests[response_types == RESET], RST | ACK)
    syn_acks = build_replies(requests[response_types == OPEN], SYN | ACK)
    return concatenate_rows([requests, resets, syn_acks])


def build_sessions(syns: Records, request: int = 80, response: int = 300) -> Records:
    """Build ten packets per SYN: handshake, `request` bytes, `response` bytes and close."""
    syn_acks = build_replies(syns, SYN | ACK)
    requests = build_replies(syn_acks, PSH | ACK, request)
    responses = build_replies(requests, PSH | ACK, response)
    client_fins = build_replies(responses, FIN | ACK)
    server_fins = build_replies(client_fins, FIN | ACK)
    return concatenate_rows(
        [
            syns,
            syn_acks,
            build_replies(syn_acks, ACK),
            requests,
            build_replies(requests, ACK),
            responses,
            build_replies(responses, ACK),
            client_fins,
            server_fins,
            build_replies(server_fins, ACK),
        ]
    )


def merge_by_time(*batches: Records) -> Records:
    """Concatenate `batches` and sort the packets by time, with a stable sort."""
    merged = concatenate_rows(list(batches))
    return take_rows(merged, merged["time"].argsort(kind="stable"))
