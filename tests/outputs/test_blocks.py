"""Manual blocks, dry runs, new prices, and blocks in incidents and alerts."""

import json
import time
from contextlib import closing
from ipaddress import ip_network
from threading import Timer

import pytest

from cisa.config import Incidents, Response
from cisa.errors import CisaError, NotFoundError
from cisa.incidents import search
from cisa.incidents.audit import list_audit_entries
from cisa.incidents.database import Database
from cisa.outputs.delivery import Delivery
from cisa.outputs.response import responder
from cisa.outputs.response.events import record_block_events
from cisa.outputs.response.manual import ManualBlocks
from cisa.outputs.response.responder import Responder
from cisa.outputs.sinks.eve import EveFile
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.outputs.factories import build_incident

SCANNER = "203.0.113.9"


class BlockHarness:
    def __init__(self, directory, database):
        self.directory = directory
        self.database = database
        self.incidents = []
        self.start_responder()

    def build_settings(self, price=100, **settings):
        costs_path = self.directory / "costs.toml"
        costs_path.write_text(f"[damage]\nport_scan = {price}\n")
        return Response(**{"enabled": True, "costs": str(costs_path), "allow": ("192.0.2.1",)} | settings)

    def start_responder(self):
        database = self.database
        self.responder = Responder(
            self.build_settings(),
            self.directory,
            database.blocks,
            lambda blocks: record_block_events(database, blocks),
        )
        self.manual = ManualBlocks(self.responder, database)

    def reload_settings(self, **settings):
        self.responder.apply_plan(
            self.responder.prepare_plan(self.build_settings(**settings)), self.incidents
        )
        return self.run_cycle()

    def report_scan(self, subject=SCANNER):
        incident = build_incident(
            "a",
            subject=subject,
            offset_seconds=int(time.time()) - BASE_TIME_SECONDS + self.database.last_alert_number,
        )
        self.incidents = [incident]
        self.database.record_change(incident, "opened")
        self.responder.record_change(incident, "opened")
        return self.run_cycle()

    def run_cycle(self, seconds_ahead=0):
        self.responder.run_cycle(time.time() + seconds_ahead)
        self.database.flush()
        return (self.directory / "blocklist.txt").read_text().split()

    def get_block_events(self):
        alerts = [alert for alert in self.database.read_alerts(0, 100)[1] if alert.event == "blocked"]
        return [(alert.incident.finding.label, alert.blocks[0]["source"]) for alert in alerts]


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setattr(responder, "discover_protected_networks", list)
    with closing(Database(tmp_path / "incidents.db", Incidents(), ["blocked"])) as database:
        yield BlockHarness(tmp_path, database)


def test_manual_block_has_its_own_duration_and_survives_a_restart(harness):
    harness.manual.add_block("ana", ip_network("2001:db8::/64"), "phishing\nhost", minutes=600)
    harness.start_responder()
    assert harness.run_cycle(599 * 60) == ["2001:db8::/64"]
    [block] = harness.database.blocks.find_blocks("2001:db8::7")
    assert (block["manual"], block["reason"]) == (True, "phishing host")
    assert harness.get_block_events() == [("manual_block", "2001:db8::/64")]
    assert harness.run_cycle(601 * 60) == []


@pytest.mark.parametrize(
    ("source", "message"), [("192.0.2.1", "protected"), ("198.51.100.0/24", "one address")]
)
def test_manual_block_of_a_protected_source_or_a_prefix_is_refused(harness, source, message):
    with pytest.raises(CisaError, match=message):
        harness.manual.add_block("ana", ip_network(source), "test")
    assert harness.run_cycle() == []


def test_lifted_block_stays_lifted_despite_new_evidence_and_a_restart(harness):
    assert harness.report_scan() == [SCANNER]
    assert search.get_incident(harness.database, "a")["blocks"][0]["incident"] == "a"
    harness.manual.remove_block("ana", ip_network(SCANNER), is_dry_run=True)
    assert harness.run_cycle() == [SCANNER]
    harness.manual.remove_block("ana", ip_network(SCANNER))
    harness.start_responder()
    assert harness.report_scan() == []
    assert "blocks" not in search.get_incident(harness.database, "a")
    with pytest.raises(NotFoundError):
        harness.manual.remove_block("ana", ip_network(SCANNER))
    [entry], _ = list_audit_entries(harness.database, 0, 10)
    assert (entry.action, entry.subject, entry.incident) == ("remove_block", SCANNER, "a")
    harness.run_cycle(3601)
    assert harness.report_scan() == [SCANNER]


def test_dry_run_lists_blocks_and_enforces_none(harness, monkeypatch):
    installed_tables = []
    monkeypatch.setattr(responder.nftables, "install_table", installed_tables.append)
    harness.reload_settings(dry_run=True, nftables=True)
    assert harness.report_scan() == []
    assert search.get_incident(harness.database, "a")["blocks"][0]["dry_run"]
    assert (installed_tables, harness.get_block_events()) == ([], [])
    assert harness.reload_settings() == [SCANNER]
    assert harness.get_block_events() == [("port_scan", SCANNER)]


def test_reload_applies_new_prices_to_open_incidents(harness):
    harness.reload_settings(price=2)
    assert harness.report_scan() == []
    assert harness.reload_settings(price=100) == [SCANNER]
    assert harness.reload_settings(price=2) == []
    assert harness.reload_settings(price=100) == [SCANNER]
    harness.manual.add_block("ana", ip_network(SCANNER), "confirmed", incident_id="a")
    assert harness.reload_settings(price=2) == [SCANNER]


def test_plan_warns_if_nothing_is_priced(harness, tmp_path):
    def get_warning(**settings):
        return harness.responder.prepare_plan(Response(**settings)).format_warning()

    costs_path = tmp_path / "other.toml"
    costs_path.write_text("challenge = 1000\n")
    assert "nothing is priced above" in get_warning(enabled=True, costs=str(costs_path))
    assert "except brute_force, so scans are not blocked" in get_warning(enabled=True)
    assert get_warning() is None
    costs_path.write_text("challenge = 1000\n[services.ssh]\ndefault = 2000\n")
    assert get_warning(enabled=True, costs=str(costs_path)) is None


def test_first_alert_waits_for_its_block(harness, monkeypatch):
    monkeypatch.setattr(responder, "DECISION_TIMEOUT_SECONDS", 60)
    eve_path = harness.directory / "eve.json"
    delivery = Delivery(
        EveFile(eve_path), harness.database, wait_for_blocks=harness.responder.wait_for_blocks
    )
    incident = build_incident("a", offset_seconds=int(time.time()) - BASE_TIME_SECONDS)
    harness.database.record_change(incident, "opened")
    harness.responder.record_change(incident, "opened")
    harness.database.flush()
    cycle = Timer(0.1, harness.run_cycle, [1])
    cycle.start()
    delivery.deliver_alerts()
    cycle.join()
    assert json.loads(eve_path.read_text())["alert"]["action"] == "blocked"
