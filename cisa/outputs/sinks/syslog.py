"""The syslog sink. The text of each message is the alert's EVE record."""

import errno
import os
import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec

from cisa import config
from cisa.errors import CisaError
from cisa.incidents.database import Alert
from cisa.incidents.verdicts import format_time
from cisa.outputs.sinks.eve import build_eve_record, get_event_time
from cisa.outputs.sinks.tls import create_tls_context

DEFAULT_PORT = 514
DEFAULT_TLS_PORT = 6514
TIMEOUT_SECONDS = 10
TLS_CLOSE_TIMEOUT_SECONDS = 2  # how long to wait for the collector to close the session
ICMP_TIMEOUT_SECONDS = 0.05  # how long to wait for an ICMP port-unreachable error
MAX_MESSAGE_BYTES = 8000  # rsyslog truncates at 8 KiB
_MAX_HEADER_BYTES = 300
_AUTHPRIV_FACILITY = 10 << 3
_INFO_PRIORITY = _AUTHPRIV_FACILITY | 6
_PRIORITIES = {
    "high": _AUTHPRIV_FACILITY | 2,
    "medium": _AUTHPRIV_FACILITY | 4,
    "low": _AUTHPRIV_FACILITY | 5,
}


def _encode_record(alert: Alert) -> bytes:
    """Encode the EVE record, dropping detail fields until it fits. Truncation would produce invalid JSON."""
    record = build_eve_record(alert)
    for field in ("opinions", "members", "answered", "blocks", "features", "reason"):
        encoded = msgspec.json.encode(record)
        if len(encoded) <= MAX_MESSAGE_BYTES - _MAX_HEADER_BYTES:
            return encoded
        record["cisa"].pop(field, None)
    return msgspec.json.encode(record)


class Syslog:
    """A sink that connects for each batch, so it detects a collector that has stopped or changed address."""

    batch_size = 20  # few enough datagrams to fit a receiver's socket buffer

    def __init__(self, name: str, options: config.Sink) -> None:
        self.name = name
        address = options.syslog or ""
        self._socket_path = address if address.startswith("/") else None
        try:
            url = urlsplit(address if "://" in address else f"udp://{address}")
            self._scheme = url.scheme
            self._host = url.hostname or ""
            self._port = url.port or (DEFAULT_TLS_PORT if url.scheme == "tls" else DEFAULT_PORT)
            self._host.encode("idna")  # raises ValueError for an invalid host name
            is_valid = self._socket_path or (url.scheme in ("udp", "tcp", "tls") and self._host)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise CisaError(
                f"syslog: expected udp://, tcp:// or tls:// and HOST:PORT, or a socket path, got {address!r}"
            )
        self._tls_context = create_tls_context(options) if self._scheme == "tls" else None

    def send_alerts(self, alerts: Sequence[Alert]) -> None:
        messages = [self._format_header(alert).encode() + _encode_record(alert) for alert in alerts]
        if self._socket_path:
            self._send_locally(self._socket_path, messages)
        elif self._tls_context:
            self._send_tls(self._tls_context, messages)
        elif self._scheme == "tcp":
            with socket.create_connection((self._host, self._port), TIMEOUT_SECONDS) as stream:
                stream.sendall(b"\n".join(messages) + b"\n")
        else:
            self._send_udp(messages)

    def _format_header(self, alert: Alert) -> str:
        priority = _PRIORITIES[alert.incident.severity] if alert.event == "alert" else _INFO_PRIORITY
        if self._socket_path:  # local daemons add the time and host, and journald parses only this format
            return f"<{priority}>cisa[{os.getpid()}]: "
        timestamp = format_time(get_event_time(alert))
        return f"<{priority}>1 {timestamp} {socket.gethostname()} cisa {os.getpid()} {alert.event} - "

    def _send_locally(self, path: str, messages: list[bytes]) -> None:
        """Send datagrams to the socket at `path` or, if it is a stream socket, lines."""
        try:
            self._send_datagrams(socket.AF_UNIX, path, messages)
        except OSError as error:
            if error.errno != errno.EPROTOTYPE:
                raise
            with socket.socket(socket.AF_UNIX) as stream:
                stream.settimeout(TIMEOUT_SECONDS)
                stream.connect(path)
                stream.sendall(b"\n".join(messages) + b"\n")

    def _send_tls(self, context: ssl.SSLContext, messages: list[bytes]) -> None:
        """Send `messages` with the octet-counting framing of RFC 5425."""
        with (
            socket.create_connection((self._host, self._port), TIMEOUT_SECONDS) as connection,
            context.wrap_socket(connection, server_hostname=self._host) as stream,
        ):
            stream.sendall(b"".join(b"%d %b" % (len(message), message) for message in messages))
            # TLS 1.3 reports a rejected client certificate only after the handshake, so `unwrap` raises it.
            stream.settimeout(TLS_CLOSE_TIMEOUT_SECONDS)
            with suppress(ssl.SSLEOFError, ssl.SSLZeroReturnError, TimeoutError):  # many send no close_notify
                stream.unwrap()

    def _send_udp(self, messages: list[bytes]) -> None:
        """Try each address of the host in order. Raise the error of the last one if all fail."""
        *candidates, last_candidate = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_DGRAM)
        for family, *_, address in candidates:
            with suppress(OSError):
                return self._send_datagrams(family, address, messages)
        family, *_, address = last_candidate
        self._send_datagrams(family, address, messages)

    def _send_datagrams(self, family: int, address: str | tuple[object, ...], messages: list[bytes]) -> None:
        with socket.socket(family, socket.SOCK_DGRAM) as sender:
            sender.settimeout(TIMEOUT_SECONDS)
            sender.connect(address)
            for message in messages:
                sender.send(message)
            sender.settimeout(ICMP_TIMEOUT_SECONDS)
            with suppress(TimeoutError):
                sender.recv(1)  # raises ConnectionRefusedError if the port is closed
