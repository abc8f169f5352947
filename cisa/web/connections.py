"""Limits on HTTP connections, so that silent or slow clients cannot exhaust the file descriptors."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from cisa.inputs.feeds.sockets import get_connection_limit

REQUEST_TIMEOUT_SECONDS = 10.0  # from the connection, or the previous response, to the end of the request


class LimitedProtocol(H11Protocol):
    """An HTTP connection with a request timeout. Above the limit, it evicts the longest-waiting one."""

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        connections = [other for other in self.connections if isinstance(other, LimitedProtocol)]
        if len(connections) > get_connection_limit():
            evicted = min(connections, key=LimitedProtocol._get_eviction_order)
            self.connections.discard(evicted)
            evicted.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def _start_timer(self) -> None:
        self._wait_start_time = self.loop.time()
        self._timer = self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self._handle_timeout)

    def _is_responding(self) -> bool:
        """Return whether a whole request has arrived, and its response is incomplete."""
        return self.cycle is not None and not self.cycle.more_body and not self.cycle.response_complete

    def _get_eviction_order(self) -> tuple[bool, float]:
        return self._is_responding() and not self.flow.write_paused, self._wait_start_time

    def _handle_timeout(self) -> None:
        if not self._is_responding():
            self.transport.close()  # unlike `abort`, this sends the rest of a buffered response
