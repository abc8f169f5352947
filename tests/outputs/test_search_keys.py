"""Packed sets of hosts and services, and the index over them, against plain Python sets."""

import ipaddress
import sqlite3
from contextlib import closing
from pathlib import Path
from shutil import copyfile

import numpy as np
import pytest

from cisa.addresses import split_address
from cisa.bus.coverage import HOSTS, SERVICES
from cisa.config import Incidents
from cisa.incidents import schema, search
from cisa.incidents.database import Database
from cisa.incidents.search import Search
from cisa.records import TCP, UDP
from tests.outputs.factories import build_incident


def pack_hosts(addresses):
    return HOSTS.pack_set(*np.array([split_address(address) for address in addresses], np.int64).T)


def find_ids(database, text):
    return {incident["id"] for incident in search.find_incidents(database, Search(text), 0, 1000)[0]}


def test_merging_packed_sets_gives_their_union():
    rng = np.random.default_rng(1)
    for _ in range(100):
        protocols = rng.choice([TCP, UDP], 60)
        ports = rng.integers(65500, 65536, 60)
        parts = SERVICES.pack_sets(4, rng.integers(0, 3, 60), protocols, ports)
        merged = SERVICES.merge_sets(SERVICES.merge_sets(*parts[:2]), SERVICES.merge_sets(*parts[2:]))
        assert merged == SERVICES.pack_set(protocols, ports)
        ranges = SERVICES.unpack_ranges(merged)
        services = [(proto, port) for proto, first, last in ranges for port in range(first, last + 1)]
        assert services == sorted(set(zip(protocols.tolist(), ports.tolist(), strict=True)))


def test_a_packed_set_is_bounded():
    data = SERVICES.pack_set(np.full(30_000, TCP), np.arange(0, 60_000, 2))
    assert SERVICES.is_valid(data)
    assert SERVICES.is_full(data)


@pytest.mark.parametrize("base", ["10.0.0.0", "255.255.252.0", "ffff:db8::ffff:ffff:ffff:fc00"])
def test_searches_match_exactly_the_recorded_hosts_and_ports(tmp_path, base):
    rng = np.random.default_rng(2)
    first_address = ipaddress.ip_address(base)
    offsets_by_id = {
        str(index): [*range(start, start + int(rng.integers(1, 300))), int(rng.integers(1024))]
        for index, start in enumerate(rng.integers(0, 724, 12).tolist())
    }
    with closing(Database(tmp_path / "incidents.db", Incidents())) as database:
        for incident_id, offsets in offsets_by_id.items():
            hosts = pack_hosts(first_address + offset for offset in offsets)
            services = SERVICES.pack_set(np.full(len(offsets), TCP), np.array(offsets))
            database.record_change(build_incident(incident_id), "opened")
            database.flush()
            database.record_change(build_incident(incident_id, hosts=hosts, services=services), "updated")
        database.flush()
        for offset, host_bits in rng.integers(0, [1024, 11], (60, 2)).tolist():
            term = f"{first_address + offset}/{first_address.max_prefixlen - host_bits}"
            assert find_ids(database, term) == {
                incident_id
                for incident_id, offsets in offsets_by_id.items()
                if any(other >> host_bits == offset >> host_bits for other in offsets)
            }
            expected_ids = {
                incident_id for incident_id, offsets in offsets_by_id.items() if offset in offsets
            }
            assert find_ids(database, f"{offset}/tcp") == expected_ids
            assert find_ids(database, f"{offset}/udp") == set()


def test_the_released_database_migrates_whole_and_is_indexed(tmp_path):
    path = copyfile(Path(__file__).parents[1] / "daemon/released/1/incidents.db", tmp_path / "incidents.db")
    with closing(sqlite3.connect(path)) as connection:
        assert schema.get_version(connection) == 1
        rows = connection.execute("SELECT id, subject, acknowledged, body FROM incidents").fetchall()
        alerts = connection.execute("SELECT number, incident, raised, body FROM alerts").fetchall()
    assert rows
    with closing(Database(path, Incidents())) as database, database.open_connection() as connection:
        assert connection.execute("SELECT id, subject, acknowledged, body FROM incidents").fetchall() == rows
        assert connection.execute("SELECT number, incident, raised, body FROM alerts").fetchall() == alerts
        for incident_id, subject, *_ in rows:
            assert incident_id in find_ids(database, subject)


def test_retention_removes_the_keys_of_an_incident(tmp_path):
    with closing(Database(tmp_path / "incidents.db", Incidents(max_stored=100))) as database:
        for index in range(150):
            database.record_change(build_incident(str(index)), "opened")
        database.flush()
        with database.open_connection() as connection:
            assert connection.execute("SELECT count(*) FROM incident_keys").fetchone() == (100,)
