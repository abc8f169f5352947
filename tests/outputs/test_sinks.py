"""Delivery of alerts to webhook and syslog sinks."""

import hmac
import json
import re
import socket
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from cisa.config import Incidents, Sink
from cisa.errors import CisaError
from cisa.incidents.database import Database
from cisa.outputs.sinks import create_deliveries
from tests.outputs.factories import build_incident
from tests.support import Daemon, append_text, format_port_scan_log, wait_until

SECRET = "T0/hunter2"


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "incidents.db", Incidents())) as database:
        yield database


def store_alerts(database, *incidents):
    for incident in incidents:
        database.record_change(incident, "opened")
    database.flush()


@contextmanager
def serve_webhook(get_status=lambda body: 204):
    """Serve HTTP on a loopback port. `get_status` maps a request body to the response status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status = server.get_status(body)
            server.request_count += 1
            if status < 300:
                server.accepted_requests.append((self.headers, body))
            self.send_response(status, self.path)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.get_status = get_status
        server.accepted_requests = []
        server.request_count = 0
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def get_accepted_values(server, field="id"):
    return [json.loads(body)["cisa"][field] for _, body in server.accepted_requests]


def test_webhook_receives_signed_alerts_from_min_severity(database, tmp_path):
    key_file = tmp_path / "key"
    key_file.write_bytes(b"\xef\xbb\xbfsigning key\r\n")
    token_file = tmp_path / "token"
    token_file.write_text("Bearer abc\n")
    with serve_webhook() as server:
        files = {"secret_file": str(key_file), "authorization_file": str(token_file)}
        [delivery] = create_deliveries([Sink(webhook=server.url, min_severity="medium", **files)], database)
        store_alerts(
            database,
            build_incident("a"),
            build_incident("b", "high", reason="<!channel>"),
            build_incident("c"),
        )
        assert delivery.pending_count == 3
        delivery.deliver_alerts()
    [(headers, body)] = server.accepted_requests
    assert headers["X-Cisa-Signature"] == "sha256=" + hmac.new(b"signing key", body, "sha256").hexdigest()
    assert (headers["Authorization"], headers["Idempotency-Key"]) == ("Bearer abc", "b-1")
    assert json.loads(body)["text"] == "[high] port_scan from 203.0.113.9: &lt;!channel&gt;"
    assert (delivery.delivered_count, delivery.pending_count, delivery.lost_count) == (1, 0, 0)


def test_rejected_alert_does_not_block_later_alerts(database):
    with serve_webhook(lambda body: 400 if b'"id":"b"' in body else 200) as server:
        [delivery] = create_deliveries([Sink(webhook=server.url)], database)
        store_alerts(database, *map(build_incident, "abc"))
        for _ in range(3):
            with pytest.raises(OSError, match=r"^HTTP 400$"):
                delivery.deliver_alerts()
        delivery.deliver_alerts()
    assert (get_accepted_values(server), server.request_count, delivery.lost_count) == (["a", "c"], 5, 1)


@pytest.mark.parametrize("status", [302, 307, 401, 429, 503])
def test_alerts_stay_pending_until_max_age_while_the_sink_fails(database, status):
    with serve_webhook(lambda body: status) as server:
        entries = [Sink(webhook=server.url), Sink(webhook=server.url, name="expiring", give_up_hours=1e-12)]
        unlimited, expiring = create_deliveries(entries, database)
        store_alerts(database, *map(build_incident, "abc"))
        for delivery in [expiring] + [unlimited] * 5:
            with pytest.raises(OSError, match=rf"^HTTP {status}$"):
                delivery.deliver_alerts()
    assert (unlimited.pending_count, unlimited.lost_count) == (3, 0)
    assert (expiring.pending_count, expiring.lost_count) == (0, 3)
    assert server.request_count == 6


@pytest.mark.parametrize("scheme", ["udp", "tcp", "unix"])
def test_syslog_sends_one_valid_message_per_alert(database, tmp_path, scheme):
    family = socket.AF_UNIX if scheme == "unix" else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM if scheme == "tcp" else socket.SOCK_DGRAM) as collector:
        collector.settimeout(30)
        collector.bind(str(tmp_path / "log") if scheme == "unix" else ("127.0.0.1", 0))
        bound_address = collector.getsockname()
        address = bound_address if scheme == "unix" else f"{scheme}://127.0.0.1:{bound_address[1]}"
        if scheme == "tcp":
            collector.listen()
        [delivery] = create_deliveries([Sink(syslog=address)], database)
        members = tuple(f"198.18.{index // 256}.{index % 256}" for index in range(5000))
        group = build_incident("b", subject="198.18.0.0/19", kind="group", members=members)
        store_alerts(database, build_incident("a", "high", reason="one\n<82>forged"), group)
        delivery.deliver_alerts()
        if scheme == "tcp":
            with collector.accept()[0] as stream, stream.makefile("rb") as lines:
                messages = lines.read().splitlines()
        else:
            messages = [collector.recv(8192) for _ in range(2)]
    header_pattern = (
        rb"cisa\[\d+\]: "
        if scheme == "unix"
        else rb"1 2025-06-15T15:06:40.000000\+00:00 \S+ cisa \d+ alert - "
    )
    parts = [re.fullmatch(rb"<(\d+)>" + header_pattern + rb"(.*)", message).groups() for message in messages]
    assert [(priority, json.loads(text)["cisa"]["id"]) for priority, text in parts] == [
        (b"82", "a"),
        (b"85", "b"),
    ]


def test_refused_datagrams_stay_pending(database):
    with socket.socket(type=socket.SOCK_DGRAM) as collector:
        collector.bind(("127.0.0.1", 0))
        collector.connect(collector.getsockname())  # the socket now refuses all other senders
        [delivery] = create_deliveries([Sink(syslog=f"127.0.0.1:{collector.getsockname()[1]}")], database)
        store_alerts(database, build_incident("a"))
        with pytest.raises(ConnectionRefusedError):
            delivery.deliver_alerts()
    assert delivery.pending_count == 1


@pytest.mark.parametrize(
    ("entries", "key"),
    [
        ([Sink(webhook=f"ftp://example.invalid/{SECRET}")], "0].webhook"),
        ([Sink(webhook="https://user:hunter2@example.invalid/")], "0].webhook"),
        ([Sink(webhook="https://example.invalid:hunter2/")], "0].webhook"),
        ([Sink(webhook="https://example.invalid/a hunter2")], "0].webhook"),
        ([Sink(webhook="https://example.invalid/", secret_file="hunter2")], "0].secret_file"),
        ([Sink(syslog="dtls://example.invalid")], "0].syslog"),
        ([Sink(syslog="example.invalid")] * 2, "1].name"),
    ],
)
def test_invalid_sink_error_names_the_key_but_not_the_secret(database, entries, key):
    with pytest.raises(CisaError) as raised:
        create_deliveries(entries, database)
    assert str(raised.value).startswith(f"sinks[{key}: ")
    assert "hunter2" not in str(raised.value)


def test_pending_and_unsuppressed_alerts_are_delivered_after_a_crash(tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(
        format_port_scan_log("203.0.113.1", range(1, 20)) + format_port_scan_log("198.51.100.7", range(1, 20))
    )
    with serve_webhook() as server:
        sink = f'[[sinks]]\nwebhook = "{server.url}"\n'
        config = sink + '[[suppress]]\nsources = ["198.51.100.0/24"]\nreason = "our own audit"\n'
        with Daemon(tmp_path, "--follow", log, config=config) as daemon:
            wait_until(lambda: daemon.get_metric("cisa_alerts_delivered_total", sink="webhook"))
            server.get_status = lambda body: 503
            append_text(log, format_port_scan_log("203.0.113.2", range(1, 20), start=5))
            wait_until(
                lambda: "cannot deliver alerts to webhook" in daemon.log and len(daemon.read_alerts()) == 2
            )
            assert daemon.get_metric("cisa_alerts_pending", sink="webhook") == 1
            assert daemon.get_metric("cisa_incidents_suppressed_total") == 1
            assert daemon.get_metric("cisa_incidents_open") == 2
            assert daemon.get_verdict("198.51.100.7")["suppressed"] == "our own audit"
            assert "hunter2" not in daemon.log
            assert "hunter2" not in daemon.send_request("/metrics")[1]
            assert "hunter2" not in daemon.send_request("/api/status")[1]
        server.get_status = lambda body: 200
        with Daemon(tmp_path, "--follow", log, config=config) as daemon:
            wait_until(lambda: get_accepted_values(server, "source") == ["203.0.113.1", "203.0.113.2"])
            daemon.reload_config(sink)
            wait_until(lambda: get_accepted_values(server, "source")[2:] == ["198.51.100.7"])
