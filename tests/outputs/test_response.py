"""Automatic response: the blocking policy, the blocklist and nftables."""

import errno
import json
import socket
import subprocess
import time
from ipaddress import ip_network

import pytest

from cisa.bus.messages import Finding
from cisa.config import Response, load_config
from cisa.errors import CisaError
from cisa.incidents.incident import Incident
from cisa.outputs.response import protected, responder
from cisa.outputs.response.responder import Responder
from cisa.records import SECOND
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.namespaces import create_veth_pairs, enter_network_namespace, require_programs, run_ip
from tests.support import Daemon, append_text, format_port_scan_log, wait_until

PORT_SCAN_COSTS = "[damage]\nport_scan = 100\n"


class ResponderHarness:
    """A responder with a manually advanced clock. Its actions return the blocklist file's entries."""

    def __init__(self, directory, costs=PORT_SCAN_COSTS, **settings):
        self.directory = directory
        self.now = time.time()
        self.start_time = int(self.now * SECOND)
        self.costs_path = directory / "costs.toml"
        self.costs_path.write_text(costs)
        self.responder = Responder(self.build_settings(**settings), directory)

    def build_settings(self, **settings):
        return Response(**{"enabled": True, "costs": str(self.costs_path)} | settings)

    def reload_settings(self, **settings):
        self.responder.plan = self.responder.prepare_plan(self.build_settings(**settings))
        return self.advance_clock(0)

    def report_sources(self, *subjects, last_seen=1, incident_fields=None, **fields):
        """Report an incident per subject. `last_seen` is in microseconds since the harness was created."""
        fields["last_seen"] = self.start_time + last_seen
        for subject in subjects:
            defaults = {"label": "port_scan", "reason": "", "confidence": 1, "first_seen": 0}
            finding = Finding(subject=subject, **defaults | fields)
            incident = Incident(subject, "low", finding, **incident_fields or {})
            self.responder.record_change(incident, "opened")
        return self.advance_clock(0)

    def advance_clock(self, seconds):
        self.now += seconds
        self.responder.run_cycle(self.now)
        return (self.directory / "blocklist.txt").read_text().split()


@pytest.fixture
def no_protected_networks(monkeypatch):
    monkeypatch.setattr(responder, "discover_protected_networks", list)


@pytest.fixture
def network_namespace():
    require_programs("nft")
    with enter_network_namespace():
        yield


def read_nftables_addresses():
    listing = json.loads(subprocess.run(["nft", "-j", "list", "ruleset"], capture_output=True).stdout)
    sets = [item["set"] for item in listing["nftables"] if "set" in item]
    return {element["elem"]["val"] for address_set in sets for element in address_set.get("elem", ())}


def test_response_is_disabled_by_default(tmp_path):
    disabled_responder = Responder(Response(), tmp_path)
    finding = Finding(subject="192.0.2.1", label="u2r", reason="", confidence=1, first_seen=0, last_seen=1)
    disabled_responder.record_change(Incident("1", "high", finding), "opened")
    disabled_responder.run_cycle(time.time())
    assert not disabled_responder.blocklist.blocks
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("costs", "fields", "is_blocked"),
    [
        ("", {}, False),
        ("", {"label": "u2r"}, True),
        ("", {"label": "u2r", "confidence": 0.1}, False),
        ("", {"label": "u2r", "kind": "target"}, False),
        ("", {"label": "novelty"}, False),
        ("", {"label": "brute_force"}, True),
        ("", {"label": "beacon"}, False),
        ("", {"label": "beacon", "incident_fields": {"progression": "It was guessed at."}}, True),
        ("[damage]\nbeacon = 40", {"label": "beacon"}, True),
        ("challenge = 1", {}, True),
        ("[services.ssh]\nport_scan = 40", {"answered": ("10.0.0.5:80/tcp", "10.0.0.5/icmp")}, False),
        ("[services.ssh]\nport_scan = 40", {"answered": ("10.0.0.5:80/tcp", "[fd00::5]:22/tcp")}, True),
        ("[services.ssh]\nport_scan = 40", {"proto": "tcp", "dest_port": 22}, True),
    ],
)
def test_source_is_blocked_only_if_damage_exceeds_the_challenge_cost(
    tmp_path, no_protected_networks, costs, fields, is_blocked
):
    expected = ["192.0.2.1"] if is_blocked else []
    assert ResponderHarness(tmp_path, costs).report_sources("192.0.2.1", **fields) == expected


def test_block_expires_unless_new_evidence_extends_it(tmp_path, no_protected_networks):
    harness = ResponderHarness(tmp_path, minutes=10)
    harness.report_sources("192.0.2.1", "192.0.2.2")
    harness.advance_clock(500)
    harness.report_sources("192.0.2.1", last_seen=500 * SECOND)
    assert harness.advance_clock(101) == ["192.0.2.1"]
    assert harness.report_sources("192.0.2.2") == ["192.0.2.1"]
    assert harness.report_sources("192.0.2.2", last_seen=600 * SECOND) == ["192.0.2.1", "192.0.2.2"]


def test_evidence_older_than_the_block_duration_causes_no_block(tmp_path, no_protected_networks):
    harness = ResponderHarness(tmp_path, minutes=10)
    assert harness.report_sources("192.0.2.1", last_seen=-601 * SECOND) == []
    assert harness.responder.blocklist.results["too_old"] == 1
    assert harness.report_sources("192.0.2.1", last_seen=-599 * SECOND) == ["192.0.2.1"]


def test_withdrawal_lifts_the_block_even_if_the_queue_is_full(tmp_path, no_protected_networks, monkeypatch):
    harness = ResponderHarness(tmp_path)
    harness.report_sources("192.0.2.1", "192.0.2.2")
    monkeypatch.setattr(responder, "MAX_QUEUED_INCIDENTS", 0)
    assert harness.report_sources("192.0.2.1", incident_fields={"withdrawn": "A poller."}) == ["192.0.2.2"]


def test_start_survives_a_full_disk(tmp_path, no_protected_networks, monkeypatch):
    def raise_disk_full(_path, _data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(responder, "_write_atomically", raise_disk_full)
    assert ResponderHarness(tmp_path).responder.failure_count == 1


def test_size_and_rate_are_capped(tmp_path, no_protected_networks):
    harness = ResponderHarness(tmp_path, per_minute=5, max_entries=8)
    spoofed = [f"192.0.2.{host}" for host in range(100)]
    assert harness.report_sources(*spoofed) == spoofed[:5]
    harness.advance_clock(61)
    assert harness.report_sources(*spoofed) == spoofed[:8]
    results = harness.responder.blocklist.results
    assert (results["blocked"], results["over_rate"], results["list_full"]) == (8, 95, 92)


def test_only_single_addresses_and_ipv6_64_prefixes_are_blocked(tmp_path, no_protected_networks):
    harness = ResponderHarness(tmp_path)
    harness.report_sources("192.0.2.0/24", kind="group", members=("192.0.2.7", "192.0.2.200"))
    blocked = harness.report_sources(
        "2001:db8:1::/64", "2001:db8::/32", "0.0.0.0/0", "2001:db8::1%x;flush ruleset"
    )
    assert blocked == ["192.0.2.7", "192.0.2.200", "2001:db8:1::/64"]


def test_allowing_suppressing_or_disabling_removes_blocks(tmp_path, no_protected_networks):
    harness = ResponderHarness(tmp_path)
    sources = ["192.0.2.1", "198.51.100.9", "2001:db8:1::/64", "2001:db8:2::7", "203.0.113.1"]
    assert harness.report_sources(*sources) == sources
    not_allowed = ["198.51.100.9", "203.0.113.1"]
    assert harness.reload_settings(allow=("192.0.2.0/24", "2001:db8:1::53", "2001:db8:2::/48")) == not_allowed
    assert harness.report_sources(*sources, last_seen=2) == not_allowed
    assert harness.report_sources("203.0.113.1", incident_fields={"suppressed": "our own scanner"}) == [
        "198.51.100.9"
    ]
    assert harness.reload_settings(enabled=False) == []


def test_blocks_persist_across_a_restart(tmp_path, no_protected_networks):
    ResponderHarness(tmp_path).report_sources("192.0.2.1")
    assert ResponderHarness(tmp_path).advance_clock(0) == ["192.0.2.1"]


def test_corrupt_state_file_resets_the_blocklist(tmp_path, no_protected_networks):
    ResponderHarness(tmp_path).report_sources("192.0.2.1")
    (tmp_path / "blocks.json").write_text('{"blocks": {"192.0')
    assert ResponderHarness(tmp_path).advance_clock(0) == []


def test_state_file_version_1_is_restored(tmp_path, no_protected_networks):
    blocks = {"192.0.2.1": {"until": time.time() + 600, "incident": "a"}}
    saved = {"version": 1, "blocks": blocks, "nftables": False, "file": None}
    (tmp_path / "blocks.json").write_text(json.dumps(saved))
    assert ResponderHarness(tmp_path).advance_clock(0) == ["192.0.2.1"]


def test_invalid_allow_entry_is_rejected(tmp_path):
    (tmp_path / "cisa.toml").write_text('[response]\nallow = ["192.0.2.1", "gateway"]')
    with pytest.raises(CisaError, match="allow: 'gateway'"):
        load_config(tmp_path / "cisa.toml")


def test_non_empty_blocklist_file_is_rejected(tmp_path, no_protected_networks):
    path = tmp_path / "notes.txt"
    path.write_text("unrelated content")
    with pytest.raises(CisaError, match="would be overwritten"):
        ResponderHarness(tmp_path, file=str(path))


def test_missing_blocklist_directory_is_rejected(tmp_path, no_protected_networks):
    with pytest.raises(CisaError, match="absent does not exist"):
        ResponderHarness(tmp_path, file=str(tmp_path / "absent/list"))


def test_nothing_is_blocked_while_gateway_discovery_fails(tmp_path, no_protected_networks, monkeypatch):
    def fail_discovery():
        raise OSError("no routes")

    harness = ResponderHarness(tmp_path)
    monkeypatch.setattr(responder, "discover_protected_networks", fail_discovery)
    harness.now += 10
    with pytest.raises(OSError, match="no routes"):
        harness.report_sources("192.0.2.1")
    assert not harness.responder.blocklist.blocks
    monkeypatch.setattr(responder, "discover_protected_networks", list)
    assert harness.advance_clock(1) == ["192.0.2.1"]


def test_the_host_its_gateways_and_its_resolvers_are_never_blocked(tmp_path, network_namespace, monkeypatch):
    resolvers = tmp_path / "resolv.conf"
    resolvers.write_text(
        "# nameserver 203.0.113.9\nnameserver 203.0.113.53\nnameserver 2001:db8:53::1%eth0\n"
    )
    monkeypatch.setattr(protected, "RESOLVER_FILES", (resolvers, tmp_path / "absent"))
    with create_veth_pairs("sensor"):
        run_ip("address add 192.0.2.10/24 dev sensor")
        run_ip("route add default via 192.0.2.1")
        run_ip("route add 198.51.100.0/24 table 7 nexthop via 192.0.2.2 nexthop via 192.0.2.3")
        harness = ResponderHarness(tmp_path, nftables=True)
        infrastructure = [
            "192.0.2.10",
            "192.0.2.1",
            "192.0.2.2",
            "192.0.2.3",
            "203.0.113.53",
            "2001:db8:53::/64",
        ]
        special = ["127.0.0.1", "0.0.0.0", "::", "::1", "::/64", "fe80::1", "255.255.255.255"]
        unprotected = ["192.0.2.4", "203.0.113.9", "2001:db8::9", "2001:db8:bad::/64"]
        assert harness.report_sources(*infrastructure, *special, *unprotected) == unprotected
        assert read_nftables_addresses() == {str(ip_network(text).network_address) for text in unprotected}
        run_ip("route replace default via 192.0.2.4")
        assert harness.advance_clock(6) == unprotected[1:]
        subprocess.run(["nft", "flush", "ruleset"], check=True)
        harness.advance_clock(61)
        assert len(read_nftables_addresses()) == 3
        harness.reload_settings(nftables=False)
        assert not read_nftables_addresses()


def test_daemon_blocks_a_scanner_until_it_is_allowed(tmp_path, network_namespace):
    log = tmp_path / "firewall.log"
    costs = tmp_path / "costs.toml"
    log.touch()
    costs.write_text(PORT_SCAN_COSTS)
    config = f'[response]\nenabled = true\nnftables = true\ncosts = "{costs}"\n'
    with create_veth_pairs("sensor") as peer_command, socket.socket(type=socket.SOCK_DGRAM) as service:
        run_ip("address add 192.0.2.10/24 dev sensor")
        run_ip("route add default via 192.0.2.1")
        run_ip("address add 192.0.2.66/24 dev far0", peer_command)
        service.bind(("192.0.2.10", 7000))
        service.settimeout(0.5)

        def is_reachable():
            subprocess.run([*peer_command, "bash", "-c", "echo hello >/dev/udp/192.0.2.10/7000"], check=True)
            try:
                return bool(service.recv(100))
            except TimeoutError:
                return False

        with Daemon(tmp_path, "--follow", log, config=config) as daemon:
            wait_until(is_reachable)
            append_text(
                log,
                format_port_scan_log("192.0.2.1", range(1, 40), time.time() - BASE_TIME_SECONDS)
                + format_port_scan_log("192.0.2.66", range(1, 40), time.time() - BASE_TIME_SECONDS),
            )
            wait_until(lambda: daemon.get_metric("cisa_challenges_total", result="protected"))
            wait_until(lambda: (daemon.state / "blocklist.txt").read_text() == "192.0.2.66\n")
            assert read_nftables_addresses() == {"192.0.2.66"}
            assert not is_reachable()
            daemon.reload_config(config + 'allow = ["192.0.2.66", "2001:db8::/32"]')
            wait_until(is_reachable)
            assert daemon.get_metric("cisa_blocked_sources") == 0
