"""The connection to the NATS server, with its own thread and event loop.

Nothing is resumed after a disconnection. The role sets everything up again from its own state, so a server
restart, a network failure and a first start all take the same code path.
"""

import asyncio
import logging
import os
import ssl
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
import anyio.abc
import nats.errors
import uvloop
from nats.aio.client import Client

from cisa.addresses import is_loopback
from cisa.cluster.nats.schema import MAX_MESSAGE_BYTES
from cisa.config import Cluster
from cisa.errors import CisaError
from cisa.files import read_secret

log = logging.getLogger(__name__)

# nats-py causes this warning whenever a TLS connection closes.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received" not in str(record.msg))

RETRY_DELAY_SECONDS = 0.5
PING_INTERVAL_SECONDS = 5
STOP_POLL_SECONDS = 0.1
CLOSE_TIMEOUT_SECONDS = 1
MAX_LOGGED_ERRORS = 16  # distinct messages between two successful connections
DEFAULT_PORT = 4222
CONNECTION_ERRORS = (OSError, nats.errors.Error)  # `TimeoutError` is an `OSError`

type SetUpCallback = Callable[[Client, anyio.abc.TaskGroup], Awaitable[None]]


class UnavailableError(OSError):
    """The server, or the process that should reply, cannot be reached."""


class _Client(Client):
    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        # A stored message with a malformed header would otherwise end the read loop, at every reconnection.
        with suppress(IndexError, ValueError):
            return await super()._process_headers(headers)
        return None


def _build_connect_options(settings: Cluster) -> tuple[str, dict[str, Any]]:
    """Return the server's URL without credentials, and the TLS and login options for `Client.connect`."""
    assert settings.bus
    url = urlsplit(settings.bus)
    host = url.hostname or ""
    url_host = f"[{host}]" if ":" in host else host
    address = f"{url.scheme}://{url_host}:{url.port or DEFAULT_PORT}"
    user = settings.user or unquote(url.username or "")
    password = os.environ.get("CISA_BUS_PASSWORD", unquote(url.password or ""))
    options: dict[str, Any] = {}
    current_file = settings.password_file  # named in the error message
    try:
        if current_file:
            password = read_secret(current_file, ascii_only=False)
        has_remote_password = password and not is_loopback(host)  # it must not be sent in plaintext
        if url.scheme == "tls" or settings.ca_file or settings.cert_file or has_remote_password:
            current_file = settings.ca_file
            context = ssl.create_default_context(cafile=current_file)
            if settings.cert_file:
                current_file = " or ".join(filter(None, (settings.cert_file, settings.key_file)))
                context.load_cert_chain(settings.cert_file, settings.key_file, password="")
            options["tls"] = context
    except OSError as error:
        is_tls_error = isinstance(error, ssl.SSLError)
        reason = "not in PEM format, or the key does not match" if is_tls_error else error.strerror
        raise CisaError(f"{current_file}: {reason}") from None
    if user and not password:
        raise CisaError(f"cluster.user {user!r} requires a password")
    if password and not user:
        raise CisaError("a bus password requires cluster.user")
    if user:
        options |= {"user": user, "password": password}
    return address, options


def _describe_fatal_error(error: BaseException) -> str | None:
    """Return a description of `error` if a retry cannot succeed, else None."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, nats.errors.SecureConnWantedError):
        return "it does not offer TLS, which a password or a certificate needs"
    return "it refused the credentials" if "authorization violation" in str(error).lower() else None


class NatsConnection:
    def __init__(self, settings: Cluster, name: str, set_up: SetUpCallback) -> None:
        """Prepare a connection that calls `set_up` after each connect.

        If a task in the group that `set_up` receives raises a connection error, the client reconnects.
        """
        self.address, self._options = _build_connect_options(settings)
        self._options |= {"name": name, "inbox_prefix": f"_INBOX_{settings.role}"}
        self.has_user = "user" in self._options
        self.is_connected = False
        self._set_up = set_up
        # Other threads submit work before the loop runs, which anyio's blocking portal does not support.
        self._loop = uvloop.new_event_loop()
        self._client = _Client()
        self._request_tasks: set[asyncio.Task[Any]] = set()
        self._has_ever_connected = False
        self._logged_errors: set[str] = set()

    def run(self, stopping: Event) -> None:
        self._loop.run_until_complete(self._run_until_stopped(stopping))

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Schedule `callback` on the connection's loop from any thread."""
        self._loop.call_soon_threadsafe(callback)

    def submit_request[T](self, request: Callable[[Client], Awaitable[T]]) -> Future[T]:
        """Run `request` on the connection's loop from another thread.

        The future raises `UnavailableError` if the connection is down or fails meanwhile.
        """
        return asyncio.run_coroutine_threadsafe(self._run_request(request), self._loop)

    async def _run_request[T](self, request: Callable[[Client], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        if not self.is_connected or task is None:
            raise UnavailableError(f"not connected to {self.address}")
        self._request_tasks.add(task)
        try:
            return await request(self._client)
        except (*CONNECTION_ERRORS, asyncio.CancelledError) as error:
            raise UnavailableError(str(error) or "no reply") from None
        finally:
            self._request_tasks.discard(task)

    async def _run_until_stopped(self, stopping: Event) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._run_reconnect_loop)
            while not stopping.is_set():
                await anyio.sleep(STOP_POLL_SECONDS)
            tasks.cancel_scope.cancel()

    async def _run_reconnect_loop(self) -> None:
        while True:
            try:
                await self._run_session()
            except* CONNECTION_ERRORS as errors:
                error = errors.exceptions[0]
                reason = _describe_fatal_error(error)
                if reason and not self._has_ever_connected:
                    raise CisaError(f"{self.address}: {reason}") from None
                self._log_error_once(error)
            await anyio.sleep(RETRY_DELAY_SECONDS)

    async def _run_session(self) -> None:
        """Connect, set up the role, and run its tasks until one fails or the connection closes."""
        client = _Client()
        closed = anyio.Event()

        async def handle_close() -> None:
            closed.set()

        async def raise_when_closed() -> None:
            await closed.wait()
            raise UnavailableError(str(client.last_error or "the connection was closed"))

        try:
            await client.connect(
                self.address,
                allow_reconnect=False,
                ping_interval=PING_INTERVAL_SECONDS,
                error_cb=self._handle_client_error,
                closed_cb=handle_close,
                **self._options,
            )
            self._client = client
            self._has_ever_connected = True
            if client.max_payload < MAX_MESSAGE_BYTES:
                raise CisaError(
                    f"{self.address}: max_payload must be at least {MAX_MESSAGE_BYTES >> 10} KiB, "
                    f"got {client.max_payload} bytes"
                )
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(raise_when_closed)
                await self._set_up(client, tasks)
                self.is_connected = True
                self._logged_errors.clear()
                log.info("connected to %s", self.address)
        finally:
            self.is_connected = False
            for task in self._request_tasks:
                task.cancel()
            with suppress(*CONNECTION_ERRORS), anyio.move_on_after(CLOSE_TIMEOUT_SECONDS, shield=True):
                await client.close()

    async def _handle_client_error(self, error: Exception) -> None:
        if "permissions violation" in str(error):
            self._log_error_once(error)
        elif not isinstance(error, CONNECTION_ERRORS):  # those end the session, and are logged then
            self._log_error_once(RuntimeError(f"a message was not handled: {error!r}"))

    def _log_error_once(self, error: BaseException) -> None:
        reason = _describe_fatal_error(error) or getattr(error, "strerror", None) or str(error) or "no reply"
        if reason not in self._logged_errors and len(self._logged_errors) < MAX_LOGGED_ERRORS:
            self._logged_errors.add(reason)
            log.warning("%s: %s; trying again", self.address, reason.removeprefix("nats: "))
