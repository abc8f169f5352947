"""Detection of NetFlow, IPFIX and sFlow exports in UDP payloads, on any port."""

import numpy as np

from cisa.compiled.kernels import checked_inline
from cisa.inputs.packets.octets import read_u16, read_u32
from cisa.records import Array

V5 = 5
V9 = 9
IPFIX = 10
HEADER_SIZES = np.zeros(IPFIX + 1, np.int64)
HEADER_SIZES[[V5, V9, IPFIX]] = 24, 20, 16
V5_RECORD_BYTES = 48
MIN_DATA_SET_ID = 256
MAX_DATAGRAM_BYTES = 1 << 16

_SFLOW_VERSION = 5  # a 32-bit field, so its first 16 bits differ from every NetFlow version
_SFLOW_ADDRESS_SIZES = (0, 4, 16)  # by address type
_SFLOW_HEADER_BYTES = 24  # without the agent's address

# A UDP payload and its transport session. For an IP fragment, the span is the fragment's payload.
DATAGRAM = np.dtype(
    [
        ("time", "i8"),  # of arrival
        ("src_hi", "i8"),
        ("src_lo", "i8"),
        ("dst_hi", "i8"),
        ("dst_lo", "i8"),
        ("src_port", "i4"),
        ("dst_port", "i4"),
        ("start", "i8"),
        ("end", "i8"),
        ("fragment", "i8"),  # a fragment word: see ip.py
        ("row", "i8"),  # in a capture, the index of the packet record that the flow records follow
    ]
)


@checked_inline
def find_sflow_samples(data: Array, start: int, end: int) -> int:
    """Return the offset of the first sample if `data[start:end]` has an sFlow v5 header, otherwise -1."""
    if start + _SFLOW_HEADER_BYTES > end or read_u32(data, start) != _SFLOW_VERSION:
        return -1
    address_type = read_u32(data, start + 4)
    if address_type >= len(_SFLOW_ADDRESS_SIZES):
        return -1
    offset = start + _SFLOW_HEADER_BYTES + _SFLOW_ADDRESS_SIZES[address_type]
    return offset if offset <= end else -1


@checked_inline
def _is_sflow(data: Array, start: int, end: int) -> bool:
    offset = find_sflow_samples(data, start, end)
    if offset < 0:
        return False
    sample_count = read_u32(data, offset - 4)
    for _ in range(sample_count):
        if offset + 8 > end:
            return False
        offset += 8 + read_u32(data, offset + 4)
    return sample_count > 0 and offset == end


@checked_inline
def has_export_version(data: Array, start: int, end: int) -> bool:
    """Return whether `data[start:end]` begins with the version number of an export format."""
    if start + 4 > end:
        return False
    return read_u16(data, start) in (V5, V9, IPFIX) or read_u32(data, start) == _SFLOW_VERSION


@checked_inline
def is_export(data: Array, start: int, end: int) -> bool:
    """Return whether `data[start:end]` has an export's version and length fields that match its size."""
    version = read_u16(data, start) if HEADER_SIZES[V5] < end - start < MAX_DATAGRAM_BYTES else 0
    if version not in (V5, V9, IPFIX):
        return version == 0 and _is_sflow(data, start, end)
    # The record count in version 5, the message length in IPFIX.
    declared_size = read_u16(data, start + 2)
    offset = start + HEADER_SIZES[version]
    if version == V5:
        return bool(offset + declared_size * V5_RECORD_BYTES == end)
    if (version == IPFIX and start + declared_size != end) or read_u32(data, offset) == 0:
        return False
    while offset + 4 <= end and read_u32(data, offset) != 0:
        set_id = read_u16(data, offset)
        set_size = read_u16(data, offset + 2)
        if set_size < 4 or 3 < set_id < MIN_DATA_SET_ID:
            return False
        offset += set_size
    return bool(offset == end or (offset < end and read_u32(data, end - 4) & 0xFF == 0))
