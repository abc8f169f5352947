"""Failures that another connection or the source's behaviour explains, each with a scan that resembles it."""

import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields

from cisa.actors.pipeline import Pipeline
from cisa.bus.messages import Finding
from cisa.config import Config
from cisa.daemon.state.validation import validate_sources
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import iter_events
from cisa.records import ICMP, RST, UDP
from cisa.synthetic.traffic import (
    OPEN,
    build_probes,
    build_replies,
    build_sessions,
    hosts,
    packets,
)
from tests.support import build_records, format_log_line, get_flagged_sources, get_verdicts

CLIENT = "10.1.0.7"
SERVER = "10.0.0.5"
REMOTE = "203.0.113.9"
CLIENT_V6 = "2001:db8:1::53"


def make_random_hosts(count, seed=0):
    return hosts("240.0.0.0", np.random.default_rng(seed).choice(1 << 27, count, replace=False))


def make_sparse_hosts(count, first="10.2.0.1"):
    return hosts(first, np.random.default_rng(1).choice(254, count, replace=False))


def make_ephemeral_ports(count, seed=0):
    return 35000 + np.random.default_rng(seed).choice(25000, count, replace=False)


def make_syns(start, source, targets, port, interval=0.01):
    indices = np.arange(len(targets))
    return packets(start + interval * indices, source, targets, 20000 + (int(start) + indices) % 9999, port)


def make_datagrams(times, source, target, src_port, dst_port, **overrides):
    return packets(times, source, target, src_port, dst_port, proto=UDP, flags=0, **overrides)


def make_rounds(round_count, source, targets, port=22, start=0):
    return [make_syns(start + 60 * index, source, targets, port) for index in range(round_count)]


def run_pipeline(pipeline, *traffic, batch_count=1):
    """Publish `traffic` with a tick after each batch, as the daemon does."""
    batches = np.array_split(build_records(*traffic), batch_count)
    for events, clock in iter_events(batches, pipeline.config, InputStats()):
        for _ in pipeline.publish_batch(events, 0, clock):
            pipeline.run_until_idle()
        pipeline.run_until_idle()
        pipeline.publish_tick(0, clock)
        pipeline.run_until_idle()


def stream_findings(*traffic, batch_count=40, config=None):
    """Return the findings of `rules` on `traffic`, in order."""
    pipeline = Pipeline(config or Config())
    findings = []
    pipeline.bus.subscribe(Finding, findings.append)
    run_pipeline(pipeline, *traffic, batch_count=batch_count)
    return [finding for finding in findings if finding.algorithm == "rules"]


def test_replies_to_a_multicast_search_are_not_a_scan():
    times = 2.0 * np.arange(30)
    ports = 2000 + np.arange(30)
    searches = make_datagrams(times, CLIENT, "239.255.255.250", ports, 1900, payload=100)
    replies = make_datagrams(times + 0.5, SERVER, CLIENT, make_ephemeral_ports(30), ports, payload=400)
    assert get_flagged_sources(searches, replies) == {}
    assert get_flagged_sources(replies) == {SERVER: "port_scan"}


@pytest.mark.parametrize(
    ("interval", "payload", "expected"),
    [(30, 400, {}), (30, 0, {SERVER: "port_scan"}), (0.1, 400, {SERVER: "port_scan"})],
)
def test_data_to_ephemeral_udp_ports_is_a_scan_only_if_fast(interval, payload, expected):
    times = interval * np.arange(60)
    datagrams = make_datagrams(times, SERVER, CLIENT, 40000, make_ephemeral_ports(60), payload=payload)
    assert get_flagged_sources(datagrams, batches=10) == expected


def test_sweep_of_one_ephemeral_udp_port_is_detected():
    indices = np.arange(12)
    sweep = make_datagrams(indices, REMOTE, hosts("10.0.0.1", indices), 40000, 47808, payload=20)
    assert get_flagged_sources(sweep) == {REMOTE: "ip_scan"}


@pytest.mark.parametrize("is_active", [False, True])
def test_blocked_ftp_data_connections_are_not_a_scan(is_active):
    times = 20.0 * np.arange(15)
    logins = build_sessions(packets(times, CLIENT, SERVER, 30000 + np.arange(15), 21))
    source, target, src_port = (SERVER, CLIENT, 20) if is_active else (CLIENT, SERVER, 31000)
    transfers = packets(times + 1, source, target, src_port, make_ephemeral_ports(15))
    assert get_flagged_sources(logins, transfers) == {}
    assert get_flagged_sources(logins[logins["time"] < transfers["time"][0]], transfers) == {
        source: "port_scan"
    }


def test_permitted_scan_that_includes_the_ftp_port_is_detected():
    ports = [21, 22, 23, 25, 80, 443, *make_ephemeral_ports(20)]
    lines = [format_log_line(i, REMOTE, SERVER, port, prefix="[UFW ALLOW]") for i, port in enumerate(ports)]
    assert get_flagged_sources(*lines) == {REMOTE: "port_scan"}


@pytest.mark.parametrize("overrides", [{}, {"proto": UDP, "flags": 0}])
def test_traceroute_on_any_ports_is_recognized_by_its_rising_ttl(overrides):
    indices = np.arange(90)

    def make_probes(ttl):
        return packets(indices / 10, CLIENT, REMOTE, 50000, 7000 + indices, ttl=ttl, **overrides)

    assert get_flagged_sources(make_probes(1 + indices % 9)) == {}
    assert get_flagged_sources(make_probes(1 + indices // 3)) == {}
    for ttl in (1, 4, 20, np.random.default_rng(0).integers(12, 35, 90)):
        assert get_flagged_sources(make_probes(ttl)) == {CLIENT: "port_scan"}


@pytest.mark.parametrize(
    ("prefix", "expected"), [("[UFW ALLOW]", {}), ("[UFW BLOCK]", {"127.0.0.1": "port_scan"})]
)
def test_permitted_loopback_connections_are_not_a_scan(prefix, expected):
    lines = [
        format_log_line(i, "127.0.0.1", "127.0.0.1", 50000 + 2 * i, sport=50001 + 2 * i, prefix=prefix)
        for i in range(30)
    ]
    assert get_flagged_sources(*lines) == expected


@pytest.mark.parametrize(
    ("port", "ttl", "expected"),
    [(443, 64, {}), (80, 64, {CLIENT_V6: "ip_scan"}), (443, 50, {CLIENT_V6: "ip_scan"})],
)
def test_ipv6_failures_that_ipv4_replaces_are_not_a_scan(port, ttl, expected):
    indices = np.arange(80)
    failures = packets(5 * indices, CLIENT_V6, hosts("2001:db8:2::1", indices << 20), 40000, 443)
    fallbacks = packets(5 * indices + 0.3, CLIENT, make_random_hosts(80), 40000, port, ttl=ttl)
    assert get_flagged_sources(failures, build_sessions(fallbacks), batches=10) == expected


def test_poller_of_a_fixed_list_is_reported_and_then_withdrawn():
    findings = stream_findings(*make_rounds(8, CLIENT, make_sparse_hosts(30)))
    assert findings[0].label == "ip_scan"
    assert [finding.withdrawn for finding in findings] == [False] * (len(findings) - 1) + [True]
    assert findings[-1].reason.startswith("Not a scan: it polls 22/tcp on ")
    assert "hosts of 10.2.0.0/24" in findings[-1].reason


def test_poller_that_later_sweeps_is_reported_again():
    sweep = make_syns(600, CLIENT, hosts("10.3.0.1", np.arange(40)), 22)
    polls = make_rounds(20, CLIENT, make_sparse_hosts(30))
    findings = stream_findings(*polls, sweep)
    assert sum(finding.withdrawn for finding in findings) == 1
    assert not findings[-1].withdrawn
    assert "22/tcp on 40 hosts of 10.3.0.0/26" in findings[-1].reason


def test_scan_by_a_poller_is_not_withdrawn_when_its_evidence_expires():
    sweep = make_syns(0, CLIENT, hosts("10.3.0.1", np.arange(12)), 445)
    polls = make_rounds(90, CLIENT, make_sparse_hosts(30))
    findings = stream_findings(*polls, sweep, config=Config(window_hours=1))
    assert findings
    assert not any(finding.withdrawn for finding in findings)


def test_half_open_health_checks_of_consecutive_hosts_are_withdrawn():
    traffic = []
    for syns in make_rounds(8, CLIENT, hosts("10.2.0.1", np.arange(40))):
        traffic += [build_probes(syns, OPEN), build_replies(build_replies(syns, 0), RST)]
    findings = stream_findings(*traffic)
    assert "never completed the handshake" in findings[0].reason
    assert findings[-1].withdrawn


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (CLIENT, hosts("10.2.0.1", np.arange(60))),
        (CLIENT, make_random_hosts(250)),
        (REMOTE, make_sparse_hosts(30)),
    ],
    ids=["enumerated", "too long", "external"],
)
def test_repeating_a_sweep_does_not_withdraw_it(source, targets):
    findings = stream_findings(*make_rounds(8, source, targets), batch_count=16)
    assert findings
    assert not any(finding.withdrawn for finding in findings)


def test_home_networks_decide_who_may_poll():
    config = Config(home_networks=("203.0.113.0/24",))
    verdict = get_verdicts(*make_rounds(8, REMOTE, make_sparse_hosts(30)), config=config)[REMOTE]
    assert verdict["class"] == "normal"
    assert "incident" not in verdict


def test_monitor_of_many_ports_on_a_dead_host_is_not_flagged():
    traffic = []
    for index in range(4):
        traffic.append(build_sessions(make_syns(60 * index, CLIENT, make_sparse_hosts(15), 443)))
        traffic.append(packets(60 * index + 1, CLIENT, SERVER, 30000 + index, 1 + np.arange(12)))
    assert get_flagged_sources(*traffic) == {}
    assert get_flagged_sources(*traffic[:2]) == {CLIENT: "port_scan"}


def test_resolver_in_an_outage_is_not_flagged_unless_it_sweeps():
    def make_queries(start, servers):
        return make_datagrams(start + np.arange(len(servers)), CLIENT, servers, 30000 + start, 53, payload=40)

    known_servers = make_random_hosts(40)
    answered = make_queries(0, known_servers)
    history = (answered, build_replies(answered, 0, 90))
    outage = make_queries(
        200, np.concatenate([known_servers, make_random_hosts(200, 1), make_sparse_hosts(25)])
    )
    assert get_flagged_sources(*history, outage, batches=20) == {}
    sweep = make_queries(200, hosts("10.2.0.1", np.arange(25)))
    assert get_flagged_sources(*history, sweep, batches=20) == {CLIENT: "ip_scan"}


def test_peer_to_peer_client_is_not_flagged_unless_it_scans():
    peers = build_sessions(make_syns(0, CLIENT, make_random_hosts(60), 4001))
    private_peers = make_syns(10, CLIENT, make_sparse_hosts(16), 4001)
    dead_server = packets(20, CLIENT, REMOTE, 40000, 27015 + np.arange(14))
    assert get_flagged_sources(peers, private_peers, dead_server, batches=10) == {}
    for ports in (1 + np.arange(14), 27015 + np.arange(60)):
        assert get_flagged_sources(peers, packets(20, CLIENT, REMOTE, 40000, ports)) == {CLIENT: "port_scan"}
    worm = make_syns(30, CLIENT, make_random_hosts(60, 2), 7547)
    assert get_flagged_sources(peers, worm) == {CLIENT: "ip_scan"}


def test_pings_of_a_site_that_is_down_are_not_a_scan():
    def make_pings(targets):
        return packets(np.arange(len(targets)) / 40, CLIENT, targets, 8, 7, proto=ICMP, flags=0)

    answered = make_pings(make_sparse_hosts(40, "10.4.0.1"))
    assert get_flagged_sources(answered, build_replies(answered, 0), make_pings(make_sparse_hosts(30))) == {}


def restart_pipeline(saved):
    """Return a pipeline with the `saved` sources, and the list that collects its findings."""
    validate_sources(saved)
    pipeline = Pipeline(Config())
    findings = []
    pipeline.bus.subscribe(Finding, findings.append)
    pipeline.restore_sources(saved)
    pipeline.run_until_idle()
    return pipeline, findings


def test_poller_is_withdrawn_after_a_restart():
    rounds = make_rounds(3, CLIENT, make_sparse_hosts(30))
    pipeline = Pipeline(Config())
    run_pipeline(pipeline, *rounds[:2])
    pipeline, findings = restart_pipeline(pipeline.save_sources(0, 10))
    run_pipeline(pipeline, rounds[2])
    assert findings[-1].withdrawn


def test_accepted_contacts_of_the_first_checkpoint_format_are_not_half_open():
    pipeline = Pipeline(Config())
    run_pipeline(pipeline, build_sessions(make_syns(0, CLIENT, hosts("10.2.0.1", np.arange(40)), 443)))
    saved = pipeline.save_sources(0, 10)
    first_format_fields = ["dst_hi", "dst_lo", "last", "tries", "port", "proto", "state"]
    saved["contacts"] = repack_fields(saved["contacts"][first_format_fields])
    pipeline, findings = restart_pipeline(saved)
    assert pipeline.save_sources(0, 10)["contacts"]["completions"].tolist() == [1] * 40
    assert findings == []
