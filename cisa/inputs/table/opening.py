"""Encoding of a captured connection's first packets as symbols in its record's `opening` field.

A symbol is a packet's type and direction. Bare ACKs are omitted, because they depend on timing.
"""

import numpy as np

from cisa.compiled.kernels import inline
from cisa.records import ACK, FIN, PAYLOAD, RST, SYN, TCP, URG, Array, Row

SYMBOL_BITS = 5  # per symbol; the newest symbol is in the lowest bits
MAX_SYMBOLS = 12
_SIZE_THRESHOLDS = (64, 128, 256, 512, 1024)  # IP packet sizes in bytes
PACKET_TYPE_NAMES = (
    "",
    "SYN",
    "FIN",
    "RST",
    "odd packet",
    *(f"under {size} bytes" for size in _SIZE_THRESHOLDS),
    f"{_SIZE_THRESHOLDS[-1]} bytes or more",
)
_SYN, _FIN, _RST, _ANOMALOUS, _FIRST_SIZE_CLASS = range(1, 6)
_REVERSE_BIT = 1 << (SYMBOL_BITS - 1)
SYMBOL_NAMES = {
    packet_type | direction_bit: f"{arrow} {name}"
    for direction_bit, arrow in ((0, ">"), (_REVERSE_BIT, "<"))
    for packet_type, name in enumerate(PACKET_TYPE_NAMES)
    if name
}


@inline
def _classify_packet(packet: Row) -> int:
    """Return the index of `packet`'s type in `PACKET_TYPE_NAMES`, or 0 for a bare ACK."""
    if packet.wrong_fragments or packet.flags & URG or packet.flags & (SYN | FIN) == SYN | FIN:
        return _ANOMALOUS
    if packet.flags & (SYN | RST):
        return _RST if packet.flags & RST else _SYN
    if packet.proto == TCP and not packet.flags & ACK:
        return _ANOMALOUS
    if packet.proto != TCP or packet.marks & PAYLOAD:
        packet_type = _FIRST_SIZE_CLASS
        for size in _SIZE_THRESHOLDS:
            packet_type += int(packet.src_bytes >= size)
        return packet_type
    return _FIN if packet.flags & FIN else 0


@inline
def append_packet_symbol(flow: Row, packet: Row, is_forward: bool) -> None:
    """Append the symbol of `packet` to `flow.opening`, unless that already holds `MAX_SYMBOLS`."""
    packet_type = _classify_packet(packet)
    if packet_type and flow.opening >> SYMBOL_BITS * (MAX_SYMBOLS - 1) == 0:
        flow.opening = flow.opening << SYMBOL_BITS | packet_type | (0 if is_forward else _REVERSE_BIT)


def unpack_symbols(openings: Array) -> Array:
    """Return a row of `MAX_SYMBOLS` symbols for each of `openings`, left-padded with zeros."""
    shifts = SYMBOL_BITS * np.arange(MAX_SYMBOLS)[::-1]
    symbol_mask = (1 << SYMBOL_BITS) - 1
    return np.asarray((openings[:, None] >> shifts) & symbol_mask)
