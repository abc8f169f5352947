"""The pcap container format: a file header, then a record header before each packet."""

import struct

from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import checked_kernel
from cisa.inputs.packets.frames import MAX_BLOCK_BYTES, PREFETCH_DISTANCE_BYTES, CorruptCaptureError
from cisa.inputs.packets.links import LINK
from cisa.inputs.packets.octets import read_u32_ordered
from cisa.records import SECOND, Array

# Magic number -> (whether timestamp fractions are nanoseconds, packet header size in bytes).
_VARIANTS = {0xA1B2C3D4: (False, 16), 0xA1B23C4D: (True, 16), 0xA1B2CD34: (False, 24)}
MAGICS = {
    struct.pack(f"{byte_order}I", magic): (byte_order, magic) for magic in _VARIANTS for byte_order in "<>"
}

_FILE_HEADER_BYTES = 24
_MAGIC_WORDS = tuple(int.from_bytes(magic) for magic in MAGICS)


@checked_kernel
def _index_frames(
    data: Array, offset: int, frames: Array, layer: int, big_endian: bool, nanoseconds: bool, header_size: int
) -> tuple[int, int, bool]:
    """Fill `frames` from `offset`. Return the frame count, the next offset, and whether it is corrupt."""
    for frame_count, frame in enumerate(frames):
        start = offset + header_size
        if start > len(data):
            return frame_count, offset, False
        prefetch(data, offset + PREFETCH_DISTANCE_BYTES)
        seconds = read_u32_ordered(data, offset, big_endian)
        fraction = read_u32_ordered(data, offset + 4, big_endian)
        captured = read_u32_ordered(data, offset + 8, big_endian)
        length = read_u32_ordered(data, offset + 12, big_endian)
        is_corrupt = header_size + captured > MAX_BLOCK_BYTES
        # In files concatenated with `cat`, a file header parses as an empty packet.
        if is_corrupt or start + captured > len(data) or (captured == 0 and seconds in _MAGIC_WORDS):
            return frame_count, offset, is_corrupt
        frame.time = seconds * SECOND + (fraction // 1000 if nanoseconds else fraction)
        frame.start = start
        frame.captured = captured
        frame.length = length
        frame.layer = layer
        offset = start + captured
    return len(frames), offset, False


class PcapParser:
    """Locates the frames in a pcap stream."""

    def __init__(self) -> None:
        self._layout: tuple[int, bool, bool, int] | None = None

    def index_frames(self, data: Array, offset: int, frames: Array) -> tuple[int, int]:
        """Fill `frames` from `data[offset:]`. Return the frame count and the offset at which to resume."""
        header = data[offset : offset + _FILE_HEADER_BYTES].tobytes()
        if self._layout is None or (header[:4] in MAGICS and header[8:12] == bytes(4)):
            if len(header) < _FILE_HEADER_BYTES:
                return 0, offset
            byte_order, magic = MAGICS[header[:4]]
            (link_type,) = struct.unpack(f"{byte_order}20xI", header)
            self._layout = (LINK + (link_type & 0xFFFF), byte_order == ">", *_VARIANTS[magic])
            return 0, offset + _FILE_HEADER_BYTES
        frame_count, offset, is_corrupt = _index_frames(data, offset, frames, *self._layout)
        if is_corrupt and not frame_count:
            raise CorruptCaptureError("impossible packet length")
        return frame_count, offset
