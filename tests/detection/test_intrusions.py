"""The detectors in the whole pipeline, on packets: long connections, load shedding and the demo."""

import numpy as np
import pytest

from cisa.algorithms.registry import DETECTORS
from cisa.cluster.nats.end_events import format_end_events, parse_end_events
from cisa.config import Config
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.inputs.packets.capture import CaptureReader
from cisa.inputs.reader import InputStats
from cisa.inputs.shedding import SHED_REASONS, SamplerState, shed_records
from cisa.inputs.table.flows import FlowTable
from cisa.inputs.table.ring import EndEvents
from cisa.offline.analysis import Analysis
from cisa.records import ACK, FIN, PSH, REVISION, concatenate_rows
from cisa.synthetic import scenarios
from cisa.synthetic.intrusions import COMPROMISED_SERVER, WATCHLIST, generate_intrusions
from cisa.synthetic.pcap import iter_pcap_chunks
from cisa.synthetic.traffic import build_replies, build_sessions, merge_by_time, packets

EXPECTED_INCIDENTS = {
    ("203.0.113.60", "brute_force"),
    (COMPROMISED_SERVER, "beacon"),
    (COMPROMISED_SERVER, "lateral_movement"),
    (COMPROMISED_SERVER, "exfiltration"),
    ("10.1.8.31", "tunnel"),
    ("10.1.8.32", "tunnel"),
    ("10.1.8.33", "watchlist"),
}


def decode_packets(*parts):
    capture = bytearray().join(iter_pcap_chunks([merge_by_time(*parts)]))
    return CaptureReader().parse_records(memoryview(capture), True)[0]


def collect_end_events(records, flags):
    table = FlowTable(1024, 3, needs_end_events=flags)
    return concatenate_rows([table.track_records(records).end_events, table.flush().end_events])


def find_incidents(tmp_path, records, batch_count=1, pressure=0):
    path = tmp_path / "watchlist.txt"
    path.write_text(WATCHLIST)
    config = Config(memory_mb=384, algorithms={"watchlist": {"files": [str(path)]}})
    analysis = Analysis(config, contain_faults=False)
    for actor in analysis.pipeline.algorithm_actors:
        actor.context.pressure = pressure
    analysis.run(np.array_split(records, batch_count), InputStats())
    findings = (incident.finding for incident in analysis.report.incidents.values())
    return {(finding.subject, finding.label) for finding in findings if finding.algorithm in DETECTORS}


@pytest.fixture(scope="module")
def demo_records():
    return decode_packets(scenarios.generate_demo_traffic(), generate_intrusions())


@pytest.mark.parametrize("batch_count", [1, 50])
def test_demo_has_exactly_its_planted_intrusions(tmp_path, demo_records, batch_count):
    assert find_incidents(tmp_path, demo_records.copy(), batch_count) == EXPECTED_INCIDENTS


def test_intrusions_are_found_while_data_packets_are_shed(tmp_path, demo_records):
    records = demo_records.copy()
    sampler = SamplerState.from_heavy_sources(np.empty((0, 2), np.int64))
    retained_count = shed_records(records, sampler, np.zeros(len(SHED_REASONS), np.int64))
    assert retained_count < 0.8 * len(records)
    incidents = find_incidents(tmp_path, records[:retained_count], 10, DegradationLevel.SKIP_ESTABLISHED)
    assert incidents == EXPECTED_INCIDENTS


def test_progress_events_account_for_the_volume_of_a_long_connection():
    endpoints = ("10.0.0.1", "203.0.113.9", 40000, 443)
    handshake = build_sessions(packets(0, *endpoints))[:3]
    segments = packets(1 + np.arange(1000), *endpoints, flags=PSH | ACK, payload=1000)
    client_fin = packets(1001, *endpoints, flags=FIN | ACK)
    closing = [client_fin, build_replies(client_fin, FIN | ACK)]
    records = decode_packets(handshake, segments, build_replies(segments, ACK), *closing)

    events = collect_end_events(records, EndEvents.SESSIONS)
    assert (events["marks"] & REVISION != 0).tolist() == [False] + [True] * (len(events) - 1)
    assert int(events["src_packets"].sum() + events["dst_packets"].sum()) == len(records)
    assert int(events["src_bytes"].sum() + events["dst_bytes"].sum()) == pytest.approx(
        int(records["src_bytes"].sum()), rel=0.001
    )
    assert len(collect_end_events(records, EndEvents.ALL)) == 1


def test_failed_tcp_attempts_have_no_session_event():
    records = decode_packets(scenarios.generate_spoofed_syns(np.random.default_rng(0), 100, 1))
    assert len(collect_end_events(records, EndEvents.SESSIONS)) == 0
    assert len(collect_end_events(records, EndEvents.SESSIONS | EndEvents.ALL)) == 100


@pytest.mark.parametrize("flags", range(4))
def test_sensor_learns_the_end_events_that_a_worker_needs(flags):
    assert parse_end_events([format_end_events([flags, 0]), ""]) == flags
    assert parse_end_events([]) == EndEvents.SESSIONS | EndEvents.ALL
