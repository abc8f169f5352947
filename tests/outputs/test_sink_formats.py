"""Closing and block events, the bodies for each service, syslog transports and the Community ID."""

import json
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from cisa.config import Incidents, Sink
from cisa.errors import CisaError
from cisa.incidents.blocks import Block
from cisa.incidents.database import Database
from cisa.outputs.sinks import create_deliveries
from cisa.outputs.sinks.community_id import compute_community_id
from cisa.outputs.sinks.eve import build_eve_record
from tests.namespaces import require_programs
from tests.outputs.factories import build_alert, build_finding, build_incident
from tests.outputs.test_sinks import serve_webhook, store_alerts
from tests.support import format_log_line, run_analysis


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "incidents.db", Incidents(), ["closed", "blocked"])) as database:
        yield database


def deliver_life_cycle(database, create_entry, reason="Tried 20 services."):
    """Open, escalate, block and close an incident. Return the headers and the body of each request."""
    opened = build_incident("a", reason=reason, features={"attempts": 20})
    escalated = replace(opened, severity="high", revision=2)
    closed = replace(escalated, is_open=False, finding=replace(opened.finding, features={"attempts": 900}))
    with serve_webhook(lambda body: 200) as server:
        [delivery] = create_deliveries([create_entry(server.url)], database)
        database.record_change(opened, "opened")
        database.record_change(escalated, "escalated")
        database.flush()
        delivery.deliver_alerts()
        blocks = database.blocks.replace_blocks({"203.0.113.9": Block(4e9, "a")}, is_dry_run=False)
        database.record_blocks(escalated, blocks)
        database.record_change(closed, "closed")
        database.record_change(replace(closed, id="b", suppressed="never alerted"), "closed")
        database.flush()
        delivery.deliver_alerts()
    assert (delivery.pending_count, delivery.lost_count) == (0, 0)
    return [(headers, json.loads(body)) for headers, body in server.accepted_requests]


def test_webhook_without_events_gets_only_alerts(database):
    requests = deliver_life_cycle(database, lambda url: Sink(webhook=url))
    assert [(headers["Idempotency-Key"], body["event_type"]) for headers, body in requests] == [
        ("a-1", "alert"),
        ("a-2", "alert"),
    ]


def test_closing_event_has_the_final_counts_and_block_event_has_the_block(database):
    requests = deliver_life_cycle(
        database, lambda url: Sink(webhook=url, events=("alert", "closed", "blocked"))
    )
    assert len({headers["Idempotency-Key"] for headers, _ in requests}) == 4
    opened, _, blocked, closed = (body for _, body in requests)
    assert (opened["alert"]["action"], blocked["alert"]["action"]) == ("allowed", "blocked")
    assert (blocked["event_type"], blocked["cisa"]["blocks"][0]["source"]) == ("cisa_blocked", "203.0.113.9")
    assert (closed["event_type"], closed["cisa"]["features"]) == ("cisa_closed", {"attempts": 900})


def test_text_body_has_no_other_key(database):
    requests = deliver_life_cycle(database, lambda url: Sink(webhook=url, format="text"), "<users/all>")
    assert requests[-1][1] == {
        "text": "[closed] port_scan from 203.0.113.9: &lt;users/all&gt; Blocked: 203.0.113.9."
    }


def test_splunk_body_wraps_the_record_in_an_event(database):
    requests = deliver_life_cycle(database, lambda url: Sink(webhook=url, format="splunk_hec"))
    bodies = [body for _, body in requests]
    assert all(body.keys() == {"time", "host", "source", "sourcetype", "event"} for body in bodies)
    assert bodies[0]["time"] == datetime.fromisoformat(bodies[0]["event"]["timestamp"]).timestamp()
    assert [body["event"]["event_type"] for body in bodies] == [
        "alert",
        "alert",
        "cisa_blocked",
        "cisa_closed",
    ]


def test_alertmanager_has_one_firing_alert_until_the_incident_closes(database):
    requests = deliver_life_cycle(database, lambda url: Sink(webhook=url, format="alertmanager"))
    is_firing_by_labels = {}
    firing_severities = []
    for _, entries in requests:
        for entry in entries:
            assert all(
                type(value) is str for value in [*entry["labels"].values(), *entry["annotations"].values()]
            )
            assert entry["startsAt"] <= entry["endsAt"]
            is_firing = datetime.fromisoformat(entry["endsAt"]) > datetime.now(UTC)
            is_firing_by_labels[frozenset(entry["labels"].items())] = is_firing
        firing_severities.append(
            [dict(labels)["severity"] for labels, value in is_firing_by_labels.items() if value]
        )
    assert firing_severities == [["low"], ["high"], []]


def test_apprise_gets_text_without_mentions(database):
    requests = deliver_life_cycle(
        database, lambda url: Sink(apprise=url.replace("http", "json")), "<!channel> @everyone"
    )
    assert [(body["title"].split()[0], body["type"]) for _, body in requests] == [
        ("[low]", "info"),
        ("[high]", "failure"),
        ("[blocked]", "failure"),
        ("[closed]", "success"),
    ]
    assert requests[0][1]["message"] == "\u2039!channel\u203a @\u200beveryone\nIncident a"


def test_apprise_failure_is_retried_and_reveals_no_secret(database, caplog):
    with serve_webhook(lambda body: 503) as server:
        [delivery] = create_deliveries([Sink(apprise=server.url.replace("http", "json"))], database)
        store_alerts(database, build_incident("a"))
        with pytest.raises(OSError, match="did not accept"):
            delivery.deliver_alerts()
    assert delivery.pending_count == 1
    with pytest.raises(CisaError, match=r"^sinks\[0\]\.apprise: ") as raised:
        create_deliveries([Sink(apprise="unknown://hunter2")], database)
    assert "hunter2" not in caplog.text + str(raised.value)


def test_syslog_sends_lines_to_a_local_stream_socket(database, tmp_path):
    with socket.socket(socket.AF_UNIX) as collector:
        collector.bind(str(tmp_path / "log"))
        collector.listen()
        [delivery] = create_deliveries([Sink(syslog=collector.getsockname())], database)
        store_alerts(database, build_incident("a", reason="one\ntwo"), build_incident("b"))
        delivery.deliver_alerts()
        with collector.accept()[0] as stream, stream.makefile("rb") as lines:
            assert [json.loads(line.partition(b": ")[2])["cisa"]["id"] for line in lines] == ["a", "b"]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Return the path of a file with a self-signed certificate for 127.0.0.1 and its key."""
    require_programs("openssl")
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout - "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    path.write_bytes(subprocess.run(command.split(), capture_output=True, check=True).stdout)
    return str(path)


def deliver_over_tls(database, certificate, **files):
    """Deliver two alerts to a collector that requires a client certificate. Return the bytes that it read."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate)
    context.verify_mode = ssl.CERT_REQUIRED

    def read_stream():
        with (
            context.wrap_socket(server.accept()[0], server_side=True) as stream,
            stream.makefile("rb") as file,
        ):
            return file.read()

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as executor:
        server.settimeout(30)
        received = executor.submit(read_stream)
        [delivery] = create_deliveries(
            [Sink(syslog=f"tls://127.0.0.1:{server.getsockname()[1]}", **files)], database
        )
        store_alerts(database, build_incident("a", reason="é"), build_incident("b"))
        delivery.deliver_alerts()
        return received.result()


def test_syslog_over_tls_counts_octets(database, certificate):
    data = deliver_over_tls(database, certificate, ca_file=certificate, cert_file=certificate)
    incident_ids = []
    while data:
        length, _, data = data.partition(b" ")
        incident_ids.append(json.loads(data[: int(length)].partition(b" alert - ")[2])["cisa"]["id"])
        data = data[int(length) :]
    assert incident_ids == ["a", "b"]


@pytest.mark.parametrize("key", ["ca_file", "cert_file"])
def test_syslog_over_tls_fails_unless_each_side_trusts_the_other(database, certificate, key):
    with pytest.raises((ssl.SSLError, ConnectionError)):
        deliver_over_tls(database, certificate, **{key: certificate})


# From baseline/baseline_deflt.json of the Community ID specification.
@pytest.mark.parametrize(
    ("proto", "source", "target", "expected"),
    [
        ("tcp", ("128.232.110.120", 34855), ("66.35.250.204", 80), "1:LQU9qZlK+B5F3KDmev6m5PMibrg="),
        ("tcp", ("66.35.250.204", 80), ("128.232.110.120", 34855), "1:LQU9qZlK+B5F3KDmev6m5PMibrg="),
        ("udp", ("192.168.1.52", 54585), ("8.8.8.8", 53), "1:d/FP5EW3wiY1vCndhwleRRKHowQ="),
        ("sctp", ("192.168.170.56", 7), ("192.168.170.8", 7), "1:MP2EtRCAUIZvTw6MxJHLV7N7JDs="),
        ("icmp", ("192.168.0.89", 8), ("192.168.0.1", None), "1:X0snYXpgwiv9TZtqg64sgzUn6Dk="),
        (
            "tcp",
            ("2001:470:e5bf:dead:4957:2174:e82c:4887", 63943),
            ("2607:f8b0:400c:c03::1a", 25),
            "1:/qFaeAR+gFe1KYjMzVDsMv+wgU4=",
        ),
        (
            "icmpv6",
            ("3ffe:507:0:1:200:86ff:fe05:80da", 128),
            ("3ffe:501:0:1001::2", None),
            "1:+TW+HtLHvV1xnGhV1lv7XoJrqQg=",
        ),
        ("tcp", ("192.0.2.1", None), ("192.0.2.2", 80), None),
    ],
)
def test_community_id_matches_the_published_vectors(proto, source, target, expected):
    finding = build_finding(
        source[0], src_port=source[1], dest_ip=target[0], dest_port=target[1], proto=proto
    )
    assert compute_community_id(finding) == expected


def test_alert_of_a_scan_names_one_of_its_connections():
    lines = [
        format_log_line(port, "203.0.113.9", "192.0.2.10", port, sport=40000 + port) for port in range(1, 30)
    ]
    [incident] = run_analysis(*lines).tracker
    record = build_eve_record(build_alert(incident))
    assert record["src_port"] == 40000 + record["dest_port"]
    assert record["community_id"].startswith("1:")


@pytest.mark.parametrize(
    ("vector", "expected"), [("SYN flood", "T1498.001"), ("DNS reflection", "T1498.002")]
)
def test_flood_technique_follows_its_vector(vector, expected):
    record = build_eve_record(build_alert(build_incident("a", label="flood", features={"vector": vector})))
    assert record["alert"]["metadata"]["mitre_technique_id"] == [expected]
