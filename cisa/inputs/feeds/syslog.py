"""A syslog server that listens on one port for both UDP and TCP."""

import math
import re
import selectors
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack

from cisa.inputs.feeds.endpoint import parse_endpoint
from cisa.inputs.feeds.sockets import (
    MAX_DATAGRAM_BYTES,
    build_sender_filter,
    create_listener,
    get_connection_limit,
    update_drop_count,
)
from cisa.inputs.feeds.stream import BATCH_BYTES, ReaderFactory
from cisa.inputs.feeds.syslog_sessions import Peer, SyslogSessions
from cisa.inputs.logs.fields import MAX_LINE_BYTES, REJECTION_REASONS, TOO_LONG
from cisa.inputs.reader import InputStats
from cisa.records import Records

IDLE_SECONDS = 300.0  # without a message for this long, a connection may be evicted
_BATCH_INTERVAL_SECONDS = 0.03  # fewer, larger batches cost the whole pipeline less
_MAX_DATAGRAMS_PER_READ = 512
_LENGTH_PREFIX_PATTERN = re.compile(rb"[\r\n]*([1-9][0-9]{0,8}) (?=<)")
_SENDER_NOT_ALLOWED = "sender not allowed"


class Framer:
    """A splitter of one TCP stream into length-prefixed or newline-terminated messages (RFC 6587)."""

    def __init__(self, sender: str, stats: InputStats) -> None:
        self.sender = sender
        self.last_message_time: float | None = None  # monotonic
        self._stats = stats
        self._pending = b""
        self._bytes_to_skip = 0  # remainder of an oversized length-prefixed message
        self._is_skipping_line = False  # inside an oversized newline-terminated message

    def split_messages(self, data: bytes) -> list[bytes]:
        """Return the messages that `data` completes. Empty `data` marks the end of the stream."""
        buffer = self._pending + (data.replace(b"\0", b"\n") or b"\n")
        offset = min(self._bytes_to_skip, len(buffer))
        self._bytes_to_skip -= offset
        messages = []
        while offset < len(buffer):
            if not self._is_skipping_line and (prefix := _LENGTH_PREFIX_PATTERN.match(buffer, offset)):
                message_size = int(prefix[1])
                end = prefix.end() + message_size
                if message_size > MAX_LINE_BYTES:
                    self._stats.add_rejection(REJECTION_REASONS[TOO_LONG], self.sender)
                    self._bytes_to_skip = max(end - len(buffer), 0)
                elif not data and end >= len(buffer):
                    self._stats.add_rejection("connection closed within a message", self.sender)
                elif end <= len(buffer):
                    messages.append(buffer[prefix.end() : end].rstrip(b"\r\n").replace(b"\n", b" "))
                else:
                    break
            elif (newline_offset := buffer.find(b"\n", offset)) >= 0:
                end = newline_offset + 1
                if not self._is_skipping_line and (line := buffer[offset:end].rstrip(b"\r\n")):
                    messages.append(line)
                self._is_skipping_line = False
            elif self._is_skipping_line or len(buffer) - offset > MAX_LINE_BYTES:
                if not self._is_skipping_line:
                    self._stats.add_rejection(REJECTION_REASONS[TOO_LONG], self.sender)
                self._is_skipping_line = True
                end = len(buffer)
            else:
                break
            offset = end
        self._pending = buffer[offset:]
        if messages:
            self.last_message_time = time.monotonic()
        return messages


class SyslogFeed:
    """A `Feed` of syslog messages. At the connection limit, an active sender is never evicted."""

    supports_backpressure = False

    def __init__(self, address: str, allow: Iterable[str], make_reader: ReaderFactory) -> None:
        self.name = f"syslog:{address}"
        self.stats = InputStats()
        self._is_allowed = build_sender_filter(allow)
        self._sessions = SyslogSessions(make_reader, self.stats)
        self._messages: defaultdict[Peer, list[bytes]] = defaultdict(list)  # of the current batch
        self._batch_bytes = 0
        self._peers: dict[socket.socket, Peer] = {}
        self._connections: dict[socket.socket, Framer] = {}  # oldest first
        host, port = parse_endpoint(address)
        with ExitStack() as stack:
            self._tcp_socket = stack.enter_context(create_listener(host, port, socket.SOCK_STREAM))
            self.port: int = self._tcp_socket.getsockname()[1]
            self._udp_socket = stack.enter_context(create_listener(host, self.port, socket.SOCK_DGRAM))
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._selector.register(self._tcp_socket, selectors.EVENT_READ, self._accept_connection)
            self._selector.register(self._udp_socket, selectors.EVENT_READ, self._receive_datagrams)
            self._resources = stack.pop_all()

    def poll_batch(self, timeout: float) -> Records | None:
        events = self._selector.select(timeout)
        if not events:
            return None
        deadline = time.monotonic() + _BATCH_INTERVAL_SECONDS
        self._batch_bytes = 0
        while events:
            for key, _ in events:
                handler = key.data
                handler(key.fileobj)
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0 or self._batch_bytes >= BATCH_BYTES:
                break
            events = self._selector.select(remaining_seconds)
        update_drop_count(self._udp_socket, self.stats)
        messages_by_peer = self._messages
        self._messages = defaultdict(list)
        return self._sessions.parse_messages(messages_by_peer)

    def _receive_datagrams(self, udp_socket: socket.socket) -> None:
        for _ in range(_MAX_DATAGRAMS_PER_READ):
            try:
                datagram, sender = udp_socket.recvfrom(MAX_DATAGRAM_BYTES)
            except BlockingIOError:
                break
            if self._is_allowed(sender[0]):
                self._messages[sender[:2]].append(datagram.rstrip(b"\0\r\n"))
                self._batch_bytes += len(datagram)
            else:
                self.stats.add_rejection(_SENDER_NOT_ALLOWED, sender[0])

    def _accept_connection(self, listener: socket.socket) -> None:
        try:
            connection, sender = listener.accept()
        except OSError as error:
            self.stats.add_warning(f"cannot accept a connection: {error.strerror}")
            time.sleep(_BATCH_INTERVAL_SECONDS)  # The listener stays readable, so avoid a busy loop.
            return
        if not self._is_allowed(sender[0]):
            self.stats.add_rejection(_SENDER_NOT_ALLOWED, sender[0])
            connection.close()
            return
        connection.setblocking(False)
        self._connections[connection] = Framer(sender[0], self.stats)
        self._peers[connection] = sender[:2]
        self._selector.register(connection, selectors.EVENT_READ, self._receive_stream)
        limit = get_connection_limit()
        if len(self._connections) <= limit:
            return
        self.stats.add_warning(f"more than {limit} connections; idle ones are closed, or else new ones")
        self._evict_connection(connection)

    def _evict_connection(self, newest: socket.socket) -> None:
        """Close the oldest connection without a message, or else the longest idle, or else `newest`."""
        idle_time = time.monotonic() - IDLE_SECONDS
        last_times = {
            connection: framer.last_message_time or -math.inf
            for connection, framer in self._connections.items()
            if connection is not newest
        }
        for connection in sorted(last_times, key=last_times.__getitem__):
            if last_times[connection] > idle_time:
                break
            has_new_messages = self._receive_stream(connection)
            if not has_new_messages or connection not in self._connections:
                self._close_connection(connection)
                return
        self.stats.add_rejection("too many connections", self._connections[newest].sender)
        self._receive_stream(newest)
        self._close_connection(newest)

    def _receive_stream(self, connection: socket.socket) -> bool:
        """Add the messages of `connection` to the batch. Return whether it had any and is still open."""
        if connection not in self._connections:
            return False
        try:
            data = connection.recv(MAX_LINE_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._close_connection(connection)
            return False
        return self._add_stream_data(connection, data)

    def _add_stream_data(self, connection: socket.socket, data: bytes) -> bool:
        """Add the messages that `data` completes to the batch, and return whether there are any."""
        self._batch_bytes += len(data)
        if messages := self._connections[connection].split_messages(data):
            self._messages[self._peers[connection]] += messages
        return bool(messages)

    def _close_connection(self, connection: socket.socket) -> None:
        """Close `connection`, and add its unterminated last message, if any, to the batch."""
        if connection not in self._connections:
            return
        self._selector.unregister(connection)
        connection.close()
        self._add_stream_data(connection, b"")
        del self._connections[connection]
        del self._peers[connection]

    def get_position(self) -> None:
        return None

    def close(self) -> None:
        for connection in list(self._connections):
            self._close_connection(connection)
        self._resources.close()
