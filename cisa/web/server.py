"""The HTTP server."""

import socket
from contextlib import AbstractContextManager, nullcontext
from threading import Thread

import anyio
import anyio.abc
import anyio.to_thread
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cisa.addresses import is_loopback
from cisa.inputs.feeds.endpoint import parse_endpoint
from cisa.inputs.feeds.sockets import create_listener
from cisa.web.connections import LimitedProtocol

_ACCEPT_BACKLOG = 128
_TASK_GROUP_KEY = "cisa.task_group"


def get_task_group(request: Request) -> anyio.abc.TaskGroup:
    """Return the task group for work that outlives `request`. It is cancelled when the server stops."""
    tasks: anyio.abc.TaskGroup = request.scope[_TASK_GROUP_KEY]
    return tasks


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # the daemon installs the signal handlers


def _create_server(application: ASGIApp) -> _Server:
    config = uvicorn.Config(
        application,
        http=LimitedProtocol,
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        backlog=_ACCEPT_BACKLOG,
        timeout_graceful_shutdown=1,
    )
    return _Server(config)


async def _respond_during_start_up(scope: Scope, receive: Receive, send: Send) -> None:
    """Report the process as alive but not ready, so that a supervisor does not end a compilation."""
    response: Response = JSONResponse({"error": "the daemon is starting"}, 503, {"Retry-After": "5"})
    if scope["path"] == "/healthz":
        response = PlainTextResponse("ok\n")
    await response(scope, receive, send)


class Listener:
    """An HTTP server that binds in its constructor, so that a port conflict fails before anything starts.

    Until `start_application`, a thread of its own answers with 503.
    """

    def __init__(self, address: str) -> None:
        host, port = parse_endpoint(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = create_listener(host, port, socket.SOCK_STREAM, family)
        host, port = self._socket.getsockname()[:2]
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{port}"
        self.is_loopback = is_loopback(host)
        self._server = _create_server(_respond_during_start_up)
        self._start_up_thread = Thread(
            target=anyio.run, args=(self._server.serve, [self._socket.dup()]), daemon=True
        )
        self._start_up_thread.start()

    async def start_application(self, tasks: anyio.abc.TaskGroup, application: ASGIApp) -> None:
        """Serve `application` in `tasks` until `stop_server` is called."""
        request_tasks = anyio.create_task_group()

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            scope[_TASK_GROUP_KEY] = request_tasks
            await application(scope, receive, send)

        async def run_server() -> None:
            async with request_tasks:
                await self._server.serve([self._socket])
                request_tasks.cancel_scope.cancel()
            self._stopped.set()

        self._server.should_exit = True
        await anyio.to_thread.run_sync(self._start_up_thread.join)
        self._server = _create_server(handle_request)
        self._stopped = anyio.Event()
        tasks.start_soon(run_server)

    async def stop_server(self) -> None:
        self._server.should_exit = True
        await self._stopped.wait()
