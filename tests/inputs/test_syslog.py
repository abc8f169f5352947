"""The syslog and standard input feeds, and endpoint parsing."""

import os
import socket
import sys
from contextlib import ExitStack, closing

import pytest

from cisa.errors import CisaError
from cisa.inputs.feeds import sockets, syslog
from cisa.inputs.feeds.endpoint import parse_endpoint
from cisa.inputs.feeds.stdin import StdinFeed
from cisa.inputs.feeds.syslog import Framer, SyslogFeed
from cisa.inputs.reader import InputStats
from tests.inputs.text_lines import format_ufw_line, make_reader


def make_message(port):
    return b"<4>" + format_ufw_line(port).rstrip().encode()


def add_length_prefix(message):
    return b"%d %b" % (len(message), message)


def read_ports(feed):
    """Drain `feed` and return the destination ports of its records."""
    ports = []
    while (records := feed.poll_batch(0.05)) is not None:
        ports += records["dst_port"].tolist()
    return ports


def send_datagrams(feed, datagrams):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for datagram in datagrams:
            sender.sendto(datagram, ("127.0.0.1", feed.port))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("514", ("127.0.0.1", 514)), ("0.0.0.0:5514", ("0.0.0.0", 5514)), ("[::1]:9", ("::1", 9))],
)
def test_valid_endpoint_is_parsed(text, expected):
    assert parse_endpoint(text) == expected


@pytest.mark.parametrize("text", ["", "host", "70000", "::1:514", "1.2.3.4:"])
def test_invalid_endpoint_is_rejected(text):
    with pytest.raises(CisaError, match="not an address"):
        parse_endpoint(text)


def test_every_datagram_of_a_burst_is_counted(monkeypatch):
    monkeypatch.setattr(sockets, "_RECEIVE_BUFFER_BYTES", 1 << 16)
    valid_messages = [make_message(port) + b"\0" for port in range(998)]
    with closing(SyslogFeed("0", (), make_reader)) as feed:
        send_datagrams(feed, [make_message(99999), b"<4>hello\n", *valid_messages])
        ports = read_ports(feed)
        assert ports == list(range(len(ports)))
        assert feed.stats.read == len(ports)
        assert feed.stats.ignored == 1
        assert feed.stats.rejected.total() == 1
        assert feed.stats.lost.total() > 0
        assert feed.stats.received == 1000


def test_lines_from_different_connections_are_not_interleaved():
    with closing(SyslogFeed("0", ["127.0.0.0/8", "::1"], make_reader)) as feed:
        address = ("127.0.0.1", feed.port)
        with socket.create_connection(address) as first, socket.create_connection(address) as second:
            first.sendall(make_message(1)[:100])
            second.sendall(add_length_prefix(make_message(2)) + add_length_prefix(make_message(3) + b"\n"))
            assert read_ports(feed) == [2, 3]
            first.sendall(make_message(1)[100:] + b"\r\n" + make_message(4))
        assert read_ports(feed) == [1, 4]
        assert feed.stats.received == 4


@pytest.mark.parametrize("chunk_size", [1, 7, 4096, 1 << 20])
def test_framing_does_not_depend_on_chunk_size(chunk_size):
    long_message = b"<9>" + b"x" * (70_000 if chunk_size > 1 else 0)
    stream = b"".join(
        [
            add_length_prefix(b"<1>a\nb"),
            add_length_prefix(long_message),
            b"<2>c\r\n",
            long_message * 2 + b"\n",
            b"0 3 d\n",
            add_length_prefix(b"<3>cut")[:-1],
        ]
    )
    stats = InputStats()
    framer = Framer("sender", stats)
    messages = []
    for offset in range(0, len(stream), chunk_size):
        messages += framer.split_messages(stream[offset : offset + chunk_size])
    messages += framer.split_messages(b"")
    short_messages = [message for message in messages if not message.startswith(long_message)]
    assert short_messages == [b"<1>a b", b"<2>c", b"0 3 d"]
    assert stats.rejected["connection closed within a message"] == 1


def test_senders_outside_the_allowlist_are_rejected():
    with closing(SyslogFeed("0", ["192.0.2.0/24"], make_reader)) as feed:
        send_datagrams(feed, [make_message(1)])
        socket.create_connection(("127.0.0.1", feed.port)).close()
        assert read_ports(feed) == []
        assert feed.stats.rejected == {"sender not allowed": 2}


def connect_sender(stack, feed, port=None):
    """Open a TCP connection to `feed`, and send a message about `port` if it is given."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", feed.port), 5))
    if port:
        connection.sendall(make_message(port) + b"\n")
    return connection


def test_silent_connections_do_not_evict_an_active_sender(monkeypatch):
    monkeypatch.setattr(sockets, "MAX_CONNECTIONS", 3)
    with closing(SyslogFeed("0", (), make_reader)) as feed, ExitStack() as stack:
        sender = connect_sender(stack, feed, 1)
        silent_connections = [connect_sender(stack, feed) for _ in range(10)]
        assert read_ports(feed) == [1]
        sender.sendall(make_message(2) + b"\n")
        connect_sender(stack, feed, 3)
        assert sorted(read_ports(feed)) == [2, 3]
        assert silent_connections[0].recv(1) == b""


@pytest.mark.parametrize(("idle_seconds", "closed_index", "rejected_count"), [(300, 2, 1), (0, 0, 0)])
def test_a_new_connection_replaces_only_an_idle_sender(
    monkeypatch, idle_seconds, closed_index, rejected_count
):
    monkeypatch.setattr(sockets, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(syslog, "IDLE_SECONDS", idle_seconds)
    with closing(SyslogFeed("0", (), make_reader)) as feed, ExitStack() as stack:
        connections = []
        for port in (1, 2, 3):
            connections.append(connect_sender(stack, feed, port))
            assert read_ports(feed) == [port]
        assert connections[closed_index].recv(1) == b""
        assert feed.stats.rejected["too many connections"] == rejected_count


def test_port_in_use_is_reported():
    with closing(SyslogFeed("0", (), make_reader)) as feed, pytest.raises(CisaError, match="in use"):
        SyslogFeed(str(feed.port), (), make_reader)


def test_stdin_feed_reads_an_unterminated_line_at_end_of_file(monkeypatch):
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        feed = StdinFeed(make_reader)
        os.write(write_fd, make_message(1) + b"\n" + make_message(2))
        assert read_ports(feed) == [1]
        os.close(write_fd)
        assert read_ports(feed) == [2]
        assert feed.has_ended
