"""The HTTP listener during start-up, and its limits on connections."""

import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import anyio
import anyio.to_thread
import pytest
from starlette.responses import PlainTextResponse

from cisa.inputs.feeds import sockets
from cisa.web import connections
from cisa.web.server import Listener


def get_response_status(listener, path):
    with closing(HTTPConnection(listener.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


def connect_client(listener):
    return socket.create_connection(("127.0.0.1", int(listener.url.rpartition(":")[2])), 60)


def run_client(listener, client):
    """Serve a constant response on `listener` while `client` runs in a thread."""

    async def serve_client():
        async with anyio.create_task_group() as tasks:
            await listener.start_application(tasks, PlainTextResponse("ok"))
            result = await anyio.to_thread.run_sync(client)
            await listener.stop_server()
        return result

    return anyio.run(serve_client)


def test_a_starting_listener_is_healthy_but_not_ready():
    listener = Listener("0")
    paths = ("/healthz", "/readyz", "/api/status")
    assert [get_response_status(listener, path) for path in paths] == [200, 503, 503]
    assert run_client(listener, lambda: get_response_status(listener, "/readyz")) == 200


def test_silent_connections_are_evicted_for_new_requests(monkeypatch):
    monkeypatch.setattr(sockets, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(connections, "REQUEST_TIMEOUT_SECONDS", 3600)
    listener = Listener("0")

    def request_among_silent_clients():
        with ExitStack() as stack:
            clients = [stack.enter_context(connect_client(listener)) for _ in range(20)]
            return get_response_status(listener, "/metrics"), clients[0].recv(1)

    assert run_client(listener, request_among_silent_clients) == (200, b"")


@pytest.mark.parametrize("request_bytes", [b"", b"GET / HTTP/1.1\r\nHost: "])
def test_an_incomplete_request_times_out(monkeypatch, request_bytes):
    monkeypatch.setattr(connections, "REQUEST_TIMEOUT_SECONDS", 0.1)
    listener = Listener("0")

    def wait_for_close():
        with connect_client(listener) as client:
            client.sendall(request_bytes)
            return client.recv(1)

    assert run_client(listener, wait_for_close) == b""
