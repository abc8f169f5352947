"""The webhook's total deadline, and its handling of Retry-After."""

import socket
import time
from contextlib import closing, contextmanager, suppress
from threading import Event, Thread

import pytest

from cisa.config import Incidents, Sink
from cisa.incidents.database import Database
from cisa.outputs.sinks import create_deliveries, webhook
from tests.outputs.factories import build_alert, build_incident
from tests.outputs.test_sinks import store_alerts


@contextmanager
def serve_response(head, *, is_endless=False):
    """Yield the URL of a server that sends `head`, and with `is_endless` further bytes until it is closed."""

    def send_response():
        with suppress(OSError), server.accept()[0] as connection:
            connection.sendall(head)
            while is_endless:
                connection.sendall(b"a")
                time.sleep(0.02)
            while connection.recv(65536):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        Thread(target=send_response, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}/"


def test_a_response_that_never_ends_times_out(monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.3)
    with (
        serve_response(b"HTTP/1.1 200 OK\r\nX: ", is_endless=True) as url,
        pytest.raises(OSError, match="TimeoutError"),
    ):
        webhook.Webhook("webhook", Sink(webhook=url)).send_alerts([build_alert(build_incident("a"))])


class RecordingStopEvent(Event):
    """Records the timeout of the first wait, and then requests a stop."""

    def wait(self, timeout=None):
        self.timeout = timeout
        return True


@pytest.mark.parametrize(
    ("header", "expected_seconds"),
    [
        (b"120", 120),
        (b"9" * 400, 3600),
        (b"Fri, 31 Dec 2100 23:59:59 GMT", 3600),
        (b"Fri, 31 Dec 1999 23:59:59 GMT", 0.5),
        (b"nan", 0.5),
    ],
    ids=["seconds", "huge", "future", "past", "invalid"],
)
def test_retry_after_delays_the_next_attempt(tmp_path, header, expected_seconds):
    response = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: %b\r\n\r\n" % header
    with serve_response(response) as url, closing(Database(tmp_path / "db", Incidents())) as database:
        [delivery] = create_deliveries([Sink(webhook=url)], database)
        store_alerts(database, build_incident("a"))
        stop_event = RecordingStopEvent()
        delivery.run(stop_event)
        assert (stop_event.timeout, delivery.pending_count) == (expected_seconds, 1)
