"""A collector of NetFlow, IPFIX and sFlow over UDP."""

import ctypes
import ipaddress
import mmap
import select
import socket
import sys
import time

import numpy as np

from cisa.addresses import format_address, is_in_networks
from cisa.errors import CisaError
from cisa.inputs.feeds.endpoint import parse_endpoint
from cisa.inputs.feeds.sockets import create_listener, update_drop_count
from cisa.inputs.flows.exports import ExportDecoder
from cisa.inputs.packets.exports import DATAGRAM, MAX_DATAGRAM_BYTES
from cisa.inputs.packets.octets import as_byte_array
from cisa.inputs.reader import InputStats
from cisa.records import IPV4_MAPPED, Array, Records, concatenate_rows

_DATAGRAMS_PER_CALL = 256
_BUFFER_STRIDE_BYTES = (
    MAX_DATAGRAM_BYTES + 1536
)  # a power of two would map all buffers to the same cache sets
_MAX_BATCH_SECONDS = 0.25
_MAX_BATCH_RECORDS = 1 << 16
_MAX_SLEEP_SECONDS = 0.05
_BURST_BYTES_PER_SECOND = 200e6  # rate that the socket buffer must absorb while the feed sleeps

# The union of struct sockaddr_in and struct sockaddr_in6.
_SOCKADDR = np.dtype(
    {
        "names": ["port", "ipv4", "hi", "lo"],
        "formats": [">u2", ">u4", ">i8", ">i8"],
        "offsets": [2, 4, 8, 16],
        "itemsize": 32,
    }
)
_MSGHDR = np.dtype(
    [
        ("msg_name", np.uintp),
        ("msg_namelen", "u4"),
        ("msg_iov", np.uintp),
        ("msg_iovlen", np.uintp),
        ("msg_control", np.uintp),
        ("msg_controllen", np.uintp),
        ("msg_flags", "i4"),
    ],
    align=True,
)
_MMSGHDR = np.dtype([("msg_hdr", _MSGHDR), ("msg_len", "u4")], align=True)


def _get_row_pointers(rows: Array) -> Array:
    return rows.ctypes.data + rows.strides[0] * np.arange(len(rows))


class _BatchReceiver:
    """A wrapper of recvmmsg(2). One system call per datagram would wait for the GIL after every call."""

    def __init__(self, listener: socket.socket) -> None:
        self._socket = listener
        self._recvmmsg = ctypes.CDLL(None).recvmmsg
        # An anonymous mapping uses memory only for the pages that are written.
        buffers = np.frombuffer(mmap.mmap(-1, _DATAGRAMS_PER_CALL * _BUFFER_STRIDE_BYTES), np.uint8)
        self.data = as_byte_array(buffers)
        self._senders = np.zeros(_DATAGRAMS_PER_CALL, _SOCKADDR)
        self._iovecs = np.full((_DATAGRAMS_PER_CALL, 2), MAX_DATAGRAM_BYTES, np.uintp)
        self._iovecs[:, 0] = _get_row_pointers(buffers.reshape(_DATAGRAMS_PER_CALL, -1))
        self._messages = np.zeros(_DATAGRAMS_PER_CALL, _MMSGHDR)
        headers = self._messages["msg_hdr"]
        headers["msg_name"] = _get_row_pointers(self._senders)
        headers["msg_namelen"] = _SOCKADDR.itemsize
        headers["msg_iov"] = _get_row_pointers(self._iovecs)
        headers["msg_iovlen"] = 1

    def receive_datagrams(self) -> Array:
        """Return a `DATAGRAM` row per queued datagram. The payloads stay in `data` until the next call."""
        pointer = ctypes.c_void_p(self._messages.ctypes.data)
        result = self._recvmmsg(
            self._socket.fileno(), pointer, _DATAGRAMS_PER_CALL, socket.MSG_DONTWAIT, None
        )
        count = max(result, 0)
        senders = self._senders[:count]
        datagrams = np.zeros(count, DATAGRAM)
        datagrams["time"] = time.time_ns() // 1000
        datagrams["src_port"] = senders["port"]
        datagrams["start"] = _BUFFER_STRIDE_BYTES * np.arange(count)
        datagrams["end"] = datagrams["start"] + self._messages["msg_len"][:count]
        if self._socket.family == socket.AF_INET:
            datagrams["src_lo"] = senders["ipv4"].astype(np.int64) | IPV4_MAPPED
        else:
            datagrams["src_hi"] = senders["hi"]
            datagrams["src_lo"] = senders["lo"]
        return datagrams


class NetflowFeed:
    """A `Feed` of flow exports. If `allow` lists networks, exporters outside them are rejected."""

    supports_backpressure = False

    def __init__(self, address: str, allow: tuple[str, ...] = ()) -> None:
        self.name = f"netflow:{address}"
        self.stats = InputStats()
        try:
            self._allowed_networks = [ipaddress.ip_network(network, strict=False) for network in allow]
        except ValueError as error:
            raise CisaError(f"allowed exporters: {error}") from None
        if sys.platform != "linux":
            raise CisaError(f"cannot collect NetFlow on {address}: it needs Linux, not {sys.platform}")
        self._socket = create_listener(*parse_endpoint(address), socket.SOCK_DGRAM)
        self._receiver = _BatchReceiver(self._socket)
        self._decoder = ExportDecoder(self.stats)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self.batching_delay_seconds = 0.0
        self._batch_start_time = 0.0
        buffer_bytes = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        self._sleep_seconds = min(buffer_bytes / _BURST_BYTES_PER_SECOND, _MAX_SLEEP_SECONDS)

    def poll_batch(self, timeout: float) -> Records | None:
        if not self._poller.poll(1000 * timeout):
            return None
        chunks: list[Records] = []
        self._batch_start_time = time.monotonic()
        while self.get_batch_age() < _MAX_BATCH_SECONDS and sum(map(len, chunks)) < _MAX_BATCH_RECORDS:
            datagrams = self._receiver.receive_datagrams()
            if len(datagrams):
                records, _ = self._decoder.decode_datagrams(
                    self._receiver.data, self._filter_by_sender(datagrams)
                )
                chunks.append(records)
            if len(datagrams) < _DATAGRAMS_PER_CALL:
                time.sleep(self._sleep_seconds)
                self._poller.poll(1000 * max(_MAX_BATCH_SECONDS - self.get_batch_age(), 0))
        self.batching_delay_seconds = self.get_batch_age()
        update_drop_count(self._socket, self.stats)
        return concatenate_rows(chunks)

    def get_batch_age(self) -> float:
        return time.monotonic() - self._batch_start_time

    def _filter_by_sender(self, datagrams: Array) -> Array:
        """Return the datagrams from allowed networks, and count the others as rejected."""
        if not self._allowed_networks:
            return datagrams
        is_allowed = is_in_networks(self._allowed_networks, datagrams["src_hi"], datagrams["src_lo"])
        rejected = datagrams[~is_allowed]
        if len(rejected):
            sender = format_address(rejected[0]["src_hi"], rejected[0]["src_lo"])
            self.stats.add_rejection("sender not allowed", f"datagram from {sender}", len(rejected))
        return datagrams[is_allowed]

    def get_position(self) -> None:
        return None

    def close(self) -> None:
        self._socket.close()
