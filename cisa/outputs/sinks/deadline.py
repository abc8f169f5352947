"""A total deadline for a urllib request. Its own timeout applies to each socket operation separately."""

import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from threading import Timer
from typing import Any
from urllib.request import HTTPHandler, HTTPSHandler, Request


class DeadlineHandler(HTTPHandler, HTTPSHandler):
    """A handler that shuts a connection down once the request's `timeout` has passed in total."""

    def __init__(self, context: ssl.SSLContext) -> None:
        HTTPSHandler.__init__(self, context=context)

    def do_open(self, http_class: Any, req: Request, **connection_options: Any) -> Any:
        with _enforce_deadline(req.timeout or 0) as create_socket:

            def create_connection(*arguments: Any, **options: Any) -> HTTPConnection:
                connection = http_class(*arguments, **options)
                connection._create_connection = create_socket
                return connection  # type: ignore[no-any-return]

            return super().do_open(create_connection, req, **connection_options)


@contextmanager
def _enforce_deadline(seconds: float) -> Iterator[Any]:
    """Yield a replacement for `socket.create_connection`. Raise `TimeoutError` if `seconds` pass."""
    deadline = time.monotonic() + seconds
    duplicates: list[socket.socket] = []  # TLS detaches the original socket

    def shut_down_sockets() -> None:
        for duplicate in duplicates:
            with suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)

    def create_socket(*arguments: Any) -> socket.socket:
        connection = socket.create_connection(*arguments)
        duplicates.append(connection.dup())
        if time.monotonic() >= deadline:
            shut_down_sockets()
        return connection

    timer = Timer(seconds, shut_down_sockets)
    timer.daemon = True
    timer.start()
    try:
        yield create_socket
    finally:
        timer.cancel()
        for duplicate in duplicates:
            duplicate.close()
        # The shutdown looks like the end of the headers, so even a parsed response is invalid.
        if time.monotonic() >= deadline:
            raise TimeoutError(f"no complete response within {seconds:g} s")
