"""Linux's TPACKET_V3 receive ring: blocks of packets in memory shared with the kernel (see packet(7))."""

import ctypes
import fcntl
import mmap
import socket
import struct

import numpy as np

from cisa.compiled.intrinsics import prefetch
from cisa.compiled.kernels import checked_kernel
from cisa.inputs.packets.bpf import compile_program
from cisa.inputs.packets.frames import FRAME, PREFETCH_DISTANCE_BYTES
from cisa.inputs.packets.links import ETHERNET, LINK, MULTICAST_PACKET_TYPES, RADIOTAP, RAW
from cisa.inputs.packets.octets import as_byte_array, read_u8, read_u16
from cisa.records import BROADCAST, SECOND, Array

ANY_INTERFACE = "any"
BLOCK_COUNT = 256
BLOCK_BYTES = 128 << 10
_BLOCK_TIMEOUT_MS = 20  # after which the kernel passes a partly filled block to user space

_SOL_PACKET = 263
_SO_ATTACH_FILTER = 26
_ETH_P_ALL = 3
_SIOCGIFFLAGS = 0x8913
_IFF_UP = 1
_IFREQ_FLAGS = struct.Struct("16sH22x")
_ADD_MEMBERSHIP = 1
_RX_RING = 5
_STATISTICS = 6
_VERSION = 10
_IGNORE_OUTGOING = 23
_TPACKET_V3 = 2
_PROMISCUOUS = 1
_LOOPBACK = 772
_LAYERS = {
    1: ETHERNET,
    _LOOPBACK: ETHERNET,
    803: RADIOTAP,
}  # by hardware type; other types are captured from the IP header

# Indices of 32-bit words in tpacket_block_desc and tpacket3_hdr.
_STATUS = 2
_PACKET_COUNT = 3
_FIRST_PACKET_OFFSET = 4
_OPEN_TIME = 8
_NEXT_OFFSET, _SECONDS, _NANOSECONDS, _CAPTURED, _LENGTH = range(5)
# Indices of 16-bit words from the start of tpacket3_hdr.
_MAC_HALF_WORD = 12
_PROTOCOL_HALF_WORD = 25  # in the sockaddr_ll that follows the header
_PACKET_TYPE_OFFSET = 58  # of sll_pkttype, in bytes
_OWNED_BY_KERNEL = 0
_OWNED_BY_USER = 1


@checked_kernel
def _index_frames(
    data: Array, words: Array, half_words: Array, blocks: Array, layer: int, frames: Array
) -> None:
    """Fill `frames` with a descriptor for each packet in `blocks`."""
    frame_count = 0
    for block in blocks:
        base = block * BLOCK_BYTES // 4
        word_index = base + words[base + _FIRST_PACKET_OFFSET] // 4
        for _ in range(words[base + _PACKET_COUNT]):
            prefetch(words, word_index + PREFETCH_DISTANCE_BYTES // 4)
            frame = frames[frame_count]
            frame.time = words[word_index + _SECONDS] * SECOND + words[word_index + _NANOSECONDS] // 1000
            frame.start = 4 * word_index + half_words[2 * word_index + _MAC_HALF_WORD]
            frame.captured = words[word_index + _CAPTURED]
            frame.length = words[word_index + _LENGTH]
            frame.layer = layer
            if layer == RAW:
                frame.layer = read_u16(data, 4 * word_index + 2 * _PROTOCOL_HALF_WORD)
                if read_u8(data, 4 * word_index + _PACKET_TYPE_OFFSET) in MULTICAST_PACKET_TYPES:
                    frame.marks = BROADCAST
            word_index += words[word_index + _NEXT_OFFSET] // 4
            frame_count += 1


def warm_up_ring() -> None:
    """Compile the kernel, or load it from the cache. This needs no socket, and so no privilege."""
    data = as_byte_array(bytearray(4))
    blocks = np.arange(0)
    _index_frames(data, data.view(np.uint32), data.view(np.uint16), blocks, RAW, np.zeros(0, FRAME))


def _get_hardware_type(interface: str) -> int:
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as probe:
        probe.bind((interface, 0))
        return int(probe.getsockname()[3])


class CaptureRing:
    """A capture on one interface. The constructor raises OSError, or CisaError for an invalid filter."""

    def __init__(self, interface: str, expression: str | None) -> None:
        if interface == ANY_INTERFACE:
            interface = ""
        self._device = interface
        hardware_type = _get_hardware_type(interface) if interface else 0
        self._layer = _LAYERS.get(hardware_type, RAW)
        program = compile_program(expression, self._layer - LINK)
        # With protocol 0 no packet arrives before `bind`, by which time the filter is attached.
        socket_type = socket.SOCK_RAW if hardware_type in _LAYERS else socket.SOCK_DGRAM
        self._socket = socket.socket(
            socket.AF_PACKET, socket_type, 0 if interface else socket.htons(_ETH_P_ALL)
        )
        try:
            self._configure_socket(interface, hardware_type, program)
            memory = mmap.mmap(self._socket.fileno(), BLOCK_COUNT * BLOCK_BYTES)
            self.data = as_byte_array(memory)
            if interface:
                self._socket.bind((interface, _ETH_P_ALL))
        except OSError:
            self._socket.close()
            raise
        self._blocks = np.frombuffer(memory, np.uint32).reshape(BLOCK_COUNT, -1)
        self._next_block = 0

    def _configure_socket(self, interface: str, hardware_type: int, program: bytes) -> None:
        set_option = self._socket.setsockopt
        program_buffer = ctypes.create_string_buffer(program)
        set_option(
            socket.SOL_SOCKET,
            _SO_ATTACH_FILTER,
            struct.pack("HP", len(program) // 8, ctypes.addressof(program_buffer)),
        )
        if hardware_type == _LOOPBACK:  # Loopback reports each packet twice: outgoing and incoming.
            set_option(_SOL_PACKET, _IGNORE_OUTGOING, 1)
        if interface:
            membership = struct.pack("iH10x", socket.if_nametoindex(interface), _PROMISCUOUS)
            set_option(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
        set_option(_SOL_PACKET, _VERSION, _TPACKET_V3)
        request = struct.pack("5I8x", BLOCK_BYTES, BLOCK_COUNT, BLOCK_BYTES, BLOCK_COUNT, _BLOCK_TIMEOUT_MS)
        set_option(_SOL_PACKET, _RX_RING, request)

    def has_ready_blocks(self, block_count: int) -> bool:
        """Return whether at least `block_count` blocks are ready."""
        return bool(
            self._blocks[(self._next_block + block_count - 1) % BLOCK_COUNT, _STATUS] & _OWNED_BY_USER
        )

    def fileno(self) -> int:
        """Return a descriptor that is readable when a block is ready or the link has gone down."""
        return self._socket.fileno()

    def check_link_down(self) -> bool:
        """Return whether the link has gone down since the last call."""
        return self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0

    def is_link_up(self) -> bool:
        try:
            request = fcntl.ioctl(self._socket, _SIOCGIFFLAGS, _IFREQ_FLAGS.pack(self._device.encode(), 0))
        except OSError:  # the interface was removed
            return False
        return bool(_IFREQ_FLAGS.unpack(request)[1] & _IFF_UP)

    def get_ready_frames(self, max_blocks: int) -> tuple[Array, Array]:
        """Return the indices of the oldest ready blocks, at most `max_blocks`, and their frames.

        The frames point into `data` and are valid until `release_blocks` is called.
        """
        blocks = (self._next_block + np.arange(max_blocks)) % BLOCK_COUNT
        blocks = blocks[np.logical_and.accumulate(self._blocks[blocks, _STATUS] & _OWNED_BY_USER)]
        frames = np.zeros(self._blocks[blocks, _PACKET_COUNT].sum(), FRAME)
        _index_frames(
            self.data, self.data.view(np.uint32), self.data.view(np.uint16), blocks, self._layer, frames
        )
        return blocks, frames

    def release_blocks(self, blocks: Array) -> None:
        self._blocks[blocks, _PACKET_COUNT] = 0
        self._blocks[blocks, _STATUS] = _OWNED_BY_KERNEL
        self._next_block = (self._next_block + len(blocks)) % BLOCK_COUNT

    def get_watermark(self, now: int) -> int:
        """Return a time, at most `now`, before which every packet has been consumed."""
        block = self._blocks[self._next_block]
        if not block[_PACKET_COUNT]:
            return now
        return min(now, int(block[_OPEN_TIME]) * SECOND + int(block[_OPEN_TIME + 1]) // 1000)

    def read_drop_count(self) -> int:
        """Return the number of packets dropped because the ring was full, since the last call."""
        _packets, drop_count, _freezes = struct.unpack(
            "3I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12)
        )
        return int(drop_count)

    def is_interface_removed(self) -> bool:
        """Return whether the interface was removed. The kernel reattaches one that only went down."""
        return bool(self._device) and not self._socket.getsockname()[0]

    def close(self) -> None:
        self._socket.close()
        del self.data, self._blocks  # The memory is unmapped when its last view is released.
