"""GeoIP lookup and suppression rules."""

import pytest

from cisa import config
from cisa.bus.local import Bus
from cisa.config import Config, Suppress
from cisa.errors import CisaError
from cisa.incidents.geoip import GeoInfo, GeoIpResolver
from cisa.incidents.suppression import Suppressions
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.offline.analysis import Analysis
from tests.outputs.factories import build_finding, write_mmdb

NETWORK = "203.0.113.0/24"
OWNER = {"autonomous_system_number": 64496, "autonomous_system_organization": "Example"}
INVALID_CONTENTS = [b"", b"\x1f\x8b compressed"]


def create_resolver(tmp_path, *databases, domestic=("de",), **options):
    paths = [
        str(write_mmdb(tmp_path / f"{index}.mmdb", records, **options))
        for index, records in enumerate(databases)
    ]
    return GeoIpResolver(config.Origin(tuple(paths), domestic))


@pytest.mark.parametrize(
    "records",
    [
        [{"country": {"iso_code": "NL"}, "registered_country": {"iso_code": "DE"}}, OWNER],
        [{"registered_country": {"iso_code": "NL"}, "traits": OWNER}],
        [{"country": "Netherlands", "country_code": "NL", "asn": "AS64496", "as_name": "Example"}],
        [{"country": "NL"}, {"asn": "AS64496", "name": "Example"}],
    ],
)
def test_vendor_field_layouts_are_resolved(tmp_path, records):
    resolver = create_resolver(tmp_path, *({NETWORK: record} for record in records))
    assert resolver.resolve_subject("203.0.113.9") == GeoInfo("NL", 64496, "Example", "foreign")
    assert resolver.resolve_subject("192.0.2.1") is None


def test_no_modifier_without_a_country(tmp_path):
    resolver = create_resolver(tmp_path, {NETWORK: OWNER})
    assert resolver.resolve_subject("203.0.113.9").modifier is None


def test_no_modifier_without_domestic_countries(tmp_path):
    resolver = create_resolver(tmp_path, {NETWORK: {"country": "NL"}}, domestic=())
    assert resolver.resolve_subject("203.0.113.9") == GeoInfo("NL")


def test_ipv4_database_has_no_result_for_ipv6(tmp_path):
    resolver = create_resolver(tmp_path, {NETWORK: OWNER}, ip_version=4)
    assert resolver.resolve_subject("2001:db8::/64") is None


def test_group_has_the_fields_that_its_members_share(tmp_path):
    records = {NETWORK: {"country": "DE", **OWNER}, "192.0.2.0/24": {"country": "DE"}}
    group = build_finding("192.0.0.0/4", kind="group", members=("203.0.113.9", "192.0.2.1"))
    assert create_resolver(tmp_path, records).resolve_finding(group) == GeoInfo("DE", modifier="domestic")


def test_target_has_no_geo_info(tmp_path):
    resolver = create_resolver(tmp_path, {NETWORK: {"country": "DE", **OWNER}})
    assert resolver.resolve_finding(build_finding(kind="target")) is None


@pytest.mark.parametrize("content", INVALID_CONTENTS)
def test_overwriting_an_open_database_does_not_affect_lookups(tmp_path, content):
    resolver = create_resolver(tmp_path, {NETWORK: OWNER})
    (tmp_path / "0.mmdb").write_bytes(content)
    assert resolver.resolve_subject("203.0.113.9").owner == "Example"


@pytest.mark.parametrize("content", INVALID_CONTENTS)
def test_invalid_database_error_names_the_file(tmp_path, content):
    path = tmp_path / "0.mmdb"
    path.write_bytes(content)
    with pytest.raises(CisaError, match=r"0\.mmdb: not an MMDB file"):
        GeoIpResolver(config.Origin((str(path),)))


@pytest.mark.parametrize(
    ("rule", "matching", "non_matching"),
    [
        (Suppress(("203.0.113.9",)), build_finding(), build_finding("203.0.113.90")),
        (
            Suppress((NETWORK, "2001:db8::/32")),
            build_finding("2001:db8:1::/64"),
            build_finding("2001:db9::1"),
        ),
        (Suppress(("2001:db8::1",)), build_finding("2001:db8::1"), build_finding("2001:db8::/64")),
        (Suppress(classes=("port_scan",)), build_finding(), build_finding(label="ip_scan")),
        (Suppress((NETWORK,), ("port_scan",)), build_finding(), build_finding("192.0.2.1")),
        (Suppress((NETWORK,)), build_finding(), build_finding(label="flood", kind="target")),
        (
            Suppress((NETWORK,)),
            build_finding(NETWORK, kind="group", members=("203.0.113.1", "203.0.113.200")),
            build_finding("192.0.0.0/4", kind="group", members=("203.0.113.1", "192.0.2.1")),
        ),
    ],
)
def test_rule_suppresses_only_matching_findings(rule, matching, non_matching):
    assert Suppressions([rule]).find_reason(matching)
    assert Suppressions([rule]).find_reason(non_matching) is None


def test_incident_escalates_when_its_suppression_stops_matching():
    bus = Bus()
    changes = []
    rule = Suppress(classes=("ip_scan",), reason="noise")
    IncidentTracker(bus, IncidentSettings.from_config(Config(suppress=(rule,))))
    subscribe_to_incidents(bus, lambda incident, change: changes.append((change, incident.suppressed)))
    bus.publish(build_finding(label="ip_scan"))
    bus.publish(build_finding(label="port_scan", offset_seconds=1))
    bus.deliver_messages()
    assert changes == [("opened", "noise"), ("escalated", None)]


def test_unknown_class_warning_names_the_nearest_class(caplog):
    rule = Suppress(classes=("portscan", "flood", "novelty", "ip_scan", "Flod"))
    Analysis(Config(suppress=(rule,)))
    assert [record.args for record in caplog.records] == [("portscan", "port_scan"), ("Flod", "flood")]
