"""The pcapng container format.

A kernel parses packet blocks. Section and interface blocks are rare, so Python parses them.
"""

import struct

import numpy as np

from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import checked_inline, checked_kernel
from cisa.inputs.packets.frames import (
    BAD_BLOCK,
    MAX_BLOCK_BYTES,
    PREFETCH_DISTANCE_BYTES,
    CorruptCaptureError,
)
from cisa.inputs.packets.links import LINK
from cisa.inputs.packets.octets import read_u16_ordered, read_u32_ordered
from cisa.records import SECOND, Array, Row

MAGIC = b"\n\r\r\n"
BYTE_ORDERS = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}
MAX_INTERFACES = 4096  # in one section

_SECTION = int.from_bytes(MAGIC)
_INTERFACE = 1
_OLD_PACKET = 2
_SIMPLE_PACKET = 3
_PACKET = 6
_RESOLUTION_OPTION = 9
_OFFSET_OPTION = 14
_MIN_BLOCK_BYTES = 12  # the block type, and the block length at both ends
_PACKET_DATA_OFFSET = 28
_SIMPLE_DATA_OFFSET = 12
_INTERFACE_OPTIONS_OFFSET = 16

_INTERFACE_ROW = np.dtype(
    [("layer", "i8"), ("snap_length", "i8"), ("ticks_per_second", "i8"), ("offset", "i8")]
)


@checked_inline
def _convert_to_microseconds(ticks: int, interface: Row) -> int:
    """Convert `ticks` from the timestamp resolution of `interface` to microseconds."""
    ticks_per_second = interface.ticks_per_second
    if ticks_per_second == SECOND:
        return ticks
    if ticks_per_second == 1000 * SECOND:
        return ticks // 1000
    return int(
        ticks // ticks_per_second * SECOND + int(ticks % ticks_per_second / ticks_per_second * SECOND + 0.5)
    )


@checked_inline
def _read_packet_block(
    data: Array, offset: int, block_type: int, size: int, big_endian: bool, interfaces: Array, frame: Row
) -> None:
    """Fill `frame` from a packet block. If the block is malformed, `frame.layer` is `-BAD_BLOCK`."""
    start = offset + (_SIMPLE_DATA_OFFSET if block_type == _SIMPLE_PACKET else _PACKET_DATA_OFFSET)
    max_captured = offset + size - 4 - start
    frame.time = -1
    frame.start = offset
    frame.captured = 0
    frame.length = 0
    frame.layer = -BAD_BLOCK
    if max_captured < 0:
        return
    interface_id = read_u32_ordered(data, offset + 8, big_endian) if block_type == _PACKET else 0
    if block_type == _OLD_PACKET:
        interface_id = read_u16_ordered(data, offset + 8, big_endian)
    if interface_id >= len(interfaces):
        return
    interface = interfaces[interface_id]
    length = read_u32_ordered(data, start - 4, big_endian)
    if block_type == _SIMPLE_PACKET:
        captured = min(length, interface.snap_length or length)
    else:
        captured = read_u32_ordered(data, offset + 20, big_endian)
        ticks = read_u32_ordered(data, offset + 12, big_endian) << 32 | read_u32_ordered(
            data, offset + 16, big_endian
        )
        frame.time = _convert_to_microseconds(ticks, interface) + interface.offset * SECOND
    if captured <= max_captured:
        frame.start = start
        frame.captured = captured
        frame.length = length
        frame.layer = interface.layer


@checked_kernel
def _index_frames(
    data: Array, offset: int, frames: Array, big_endian: bool, interfaces: Array
) -> tuple[int, int]:
    """Fill `frames` from `offset`. Return the frame count and the next offset.

    Stop at a section or interface block, or at a block that is incomplete, malformed or too large.
    """
    frame_count = 0
    while frame_count < len(frames) and offset + _MIN_BLOCK_BYTES <= len(data):
        prefetch(data, offset + PREFETCH_DISTANCE_BYTES)
        block_type = read_u32_ordered(data, offset, big_endian)
        size = read_u32_ordered(data, offset + 4, big_endian)
        if block_type in (_SECTION, _INTERFACE) or not _MIN_BLOCK_BYTES <= size <= min(
            MAX_BLOCK_BYTES, len(data) - offset
        ):
            break
        if read_u32_ordered(data, offset + size - 4, big_endian) != size:
            break
        if block_type in (_PACKET, _SIMPLE_PACKET, _OLD_PACKET):
            _read_packet_block(data, offset, block_type, size, big_endian, interfaces, frames[frame_count])
            frame_count += 1
        offset += size
    return frame_count, offset


class PcapngParser:
    """Locates the frames in a pcapng stream."""

    def __init__(self) -> None:
        self._byte_order = "<"
        self._interfaces = np.zeros(MAX_INTERFACES, _INTERFACE_ROW)
        self._interface_count = 0

    def index_frames(self, data: Array, offset: int, frames: Array) -> tuple[int, int]:
        """Fill `frames` from `data[offset:]`.

        Return the frame count and the offset at which to resume, which may exceed `len(data)`.
        """
        interfaces = self._interfaces[: self._interface_count]
        frame_count, next_offset = _index_frames(data, offset, frames, self._byte_order == ">", interfaces)
        return frame_count, next_offset if next_offset > offset else offset + self._read_block(
            data[offset:].data
        )

    def _read_block(self, data: memoryview) -> int:
        """Parse the block at which the kernel stopped. Return its size, or 0 if it is incomplete."""
        if len(data) < _MIN_BLOCK_BYTES:
            return 0
        if data[:4] == MAGIC:
            if bytes(data[8:12]) not in BYTE_ORDERS:
                raise CorruptCaptureError("malformed section header")
            self._byte_order = BYTE_ORDERS[bytes(data[8:12])]
            self._interface_count = 0
        block_type, size = struct.unpack_from(f"{self._byte_order}II", data)
        if size > MAX_BLOCK_BYTES and block_type not in (_INTERFACE, _PACKET, _SIMPLE_PACKET, _OLD_PACKET):
            return int(size)  # skipped: for example a large name resolution or decryption secrets block
        if not _MIN_BLOCK_BYTES <= size <= MAX_BLOCK_BYTES:
            raise CorruptCaptureError("impossible block length")
        if size > len(data):
            return 0
        if data[4:8] != data[size - 4 : size]:
            raise CorruptCaptureError("impossible block length")
        if block_type == _INTERFACE:
            self._add_interface(data[: size - 4])
        return int(size)

    def _add_interface(self, block: memoryview) -> None:
        if self._interface_count == MAX_INTERFACES:
            raise CorruptCaptureError("too many interfaces")
        ticks_per_second = SECOND
        time_offset = 0
        offset = _INTERFACE_OPTIONS_OFFSET
        try:
            link_type, snap_length = struct.unpack_from(f"{self._byte_order}8xH2xI", block)
            while offset < len(block):
                option, size = struct.unpack_from(f"{self._byte_order}HH", block, offset)
                if option == _RESOLUTION_OPTION:
                    (exponent,) = struct.unpack_from("B", block, offset + 4)
                    ticks_per_second = 2 ** (exponent & 0x7F) if exponent & 0x80 else 10**exponent
                elif option == _OFFSET_OPTION:
                    (time_offset,) = struct.unpack_from(f"{self._byte_order}q", block, offset + 4)
                offset += 4 + (size + 3 & ~3)
            self._interfaces[self._interface_count] = (
                LINK + link_type,
                snap_length,
                ticks_per_second,
                time_offset,
            )
        except struct.error, OverflowError:
            raise CorruptCaptureError("malformed interface block") from None
        self._interface_count += 1
