"""The duration and volume fields of `cisa connections --json`."""

import io

import numpy as np
import pytest
from scapy.layers.inet import IP, TCP

from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.offline import totals
from cisa.offline.connections import write_connections
from cisa.records import SECOND
from tests.inputs.netflow_exports import read_packets
from tests.support import build_records, format_port_scan_log, parse_json_lines

FIELDS = ["dest_port", "duration", "src_packets", "src_bytes", "dest_packets", "dest_bytes"]


def list_totals(batches):
    output = io.BytesIO()
    connections = totals.iter_connections_with_totals(batches, Config(), InputStats())
    write_connections(connections, output, as_json=True)
    return [[connection[name] for name in FIELDS] for connection in parse_json_lines(output.getvalue())]


@pytest.mark.parametrize("batch_count", [1, 12])
def test_totals_cover_the_whole_of_a_long_connection(monkeypatch, batch_count):
    monkeypatch.setattr(totals, "_MIN_JOIN_EVENTS", 1)
    client = IP(src="192.0.2.1", dst="192.0.2.2")
    server = IP(src="192.0.2.2", dst="192.0.2.1")
    packets = [
        client / TCP(sport=40000, dport=22, flags="S"),
        server / TCP(sport=22, dport=40000, flags="SA"),
        client / TCP(sport=40001, dport=23, flags="S"),
        server / TCP(sport=23, dport=40001, flags="RA"),
        *[client / TCP(sport=40000, dport=22, flags="PA") / bytes(960)] * 8,
    ]
    records, _ = read_packets(packets)
    records["time"][4:] += 60 * SECOND * np.arange(8)
    expected = [[22, 420.0, 9, 8040, 1, 40], [23, 0.0, 1, 40, 1, 40]]
    assert list_totals(np.array_split(records, batch_count)) == expected


def test_duration_that_a_log_lacks_is_null():
    ((port, duration, *_),) = list_totals([build_records(format_port_scan_log("192.0.2.1", [22]))])
    assert (port, duration) == (22, None)
