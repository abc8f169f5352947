"""Listening sockets: binding, drop counters and sender allowlists."""

import ipaddress
import resource
import socket
import struct
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from cisa.config import parse_networks
from cisa.errors import CisaError
from cisa.inputs.reader import InputStats

MAX_DATAGRAM_BYTES = 1 << 16
MAX_CONNECTIONS = 256
_RECEIVE_BUFFER_BYTES = 32 << 20  # without CAP_NET_ADMIN, the kernel grants at most net.core.rmem_max
_SO_RCVBUFFORCE = 33
_SO_MEMINFO = 55
_MEMINFO_DROPS = struct.Struct("32xI")
_BUFFER_FULL = "socket buffer full"
_SENDER_CACHE_SIZE = 4096


def get_connection_limit() -> int:
    """Return how many connections one listener may hold: at most an eighth of the descriptor limit."""
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, descriptor_limit // 8)


def _enlarge_receive_buffer(listener: socket.socket) -> None:
    with suppress(OSError):  # BSD kernels reject a size above their limit.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
    if sys.platform == "linux":
        with suppress(PermissionError):
            listener.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _RECEIVE_BUFFER_BYTES)


def create_listener(
    host: str, port: int, socket_type: socket.SocketKind, family: int = socket.AF_UNSPEC
) -> socket.socket:
    """Return a non-blocking socket bound to `host` and `port`. A given `family` excludes the other one."""
    listener = None
    try:
        address_family, _, _, _, address = socket.getaddrinfo(host, port, family, socket_type)[0]
        listener = socket.socket(address_family, socket_type)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.setblocking(False)
        if socket_type == socket.SOCK_STREAM:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
        else:
            _enlarge_receive_buffer(listener)
            listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        reason = getattr(error, "strerror", None) or error
        message = f"cannot listen on {host} port {port}: {reason}"
        if isinstance(error, PermissionError):
            message += "; a port below 1024 needs CAP_NET_BIND_SERVICE"
        raise CisaError(message) from None
    return listener


def update_drop_count(udp_socket: socket.socket, stats: InputStats) -> None:
    """Record in `stats` how many datagrams the kernel has dropped. Only Linux reports this."""
    if sys.platform == "linux":
        meminfo = udp_socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO_DROPS.size)
        (drop_count,) = _MEMINFO_DROPS.unpack(meminfo)
        # The kernel's counter wraps at 2**32.
        if new_drop_count := (drop_count - stats.lost[_BUFFER_FULL]) % (1 << 32):
            stats.lost[_BUFFER_FULL] += new_drop_count
            stats.add_warning("datagrams were lost; a larger net.core.rmem_max absorbs bursts")


def build_sender_filter(allow: Iterable[str]) -> Callable[[str], bool]:
    """Return a predicate for addresses in the networks of `allow`. An empty `allow` accepts every sender."""
    allowed_networks = parse_networks(tuple(allow))

    @lru_cache(_SENDER_CACHE_SIZE)
    def is_allowed(sender: str) -> bool:
        address = ipaddress.ip_address(sender)
        address = getattr(address, "ipv4_mapped", None) or address
        return not allowed_networks or any(address in network for network in allowed_networks)

    return is_allowed
