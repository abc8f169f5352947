"""Transport sessions, NAT, reverse counters, sequence gaps and fragments of flow exports."""

import ipaddress
import random
import struct
from collections import Counter

import pytest
from scapy.layers.inet import IP, fragment
from scapy.layers.inet import UDP as UdpHeader
from scapy.layers.inet6 import IPv6, fragment6

from cisa.inputs.reader import SEQUENCE_GAP, InputStats
from cisa.inputs.timelines import InputTimelines
from cisa.records import ACK, RST, SAMPLED, SYN, TCP, UDP, Outcome, RecordType, concatenate_rows
from tests.inputs.netflow_exports import (
    EXPORT_TIME_SECONDS,
    V9_TEMPLATE_SET,
    build_flow_set,
    build_ipfix_message,
    build_template_set,
    build_v9_message,
    decode_exports,
    read_packets,
)

KEY_FIELDS = [(8, 4), (12, 4), (7, 2), (11, 2), (4, 1), (6, 1), (2, 4), (1, 4)]
NAT_FIELDS = [(225, 4), (226, 4), (227, 2), (228, 2)]
OUT_FIELDS = [(24, 4), (23, 4)]
CLIENT, GATEWAY, SERVER = (
    int(ipaddress.ip_address(text)) for text in ("10.0.0.7", "192.0.2.1", "203.0.113.1")
)
QUERY = (CLIENT, SERVER, 50000, 53, UDP, 0, 1, 70)
REPLY = (SERVER, CLIENT, 53, 50000, UDP, 0, 1, 180)


def build_sets(flows, extra_fields=(), **options):
    fields = [*KEY_FIELDS, *extra_fields]
    body = b"".join(
        value.to_bytes(size) for flow in flows for value, (_, size) in zip(flow, fields, strict=True)
    )
    return build_template_set(256, fields, **options), build_flow_set(256, body)


def decode_flows(flows, extra_fields=()):
    records, _ = decode_exports([build_ipfix_message(*build_sets(flows, extra_fields))])
    return records


def count_outcomes(*batches):
    timelines = InputTimelines(range(1), 1024, 5, InputStats(), needs_end_events=False)
    events = [batch for records in batches for _, batch in timelines.track_records(records.copy())]
    events += [timeline.tracker.flush() for timeline in timelines]
    connections = concatenate_rows([batch.outcome_events for batch in events])
    assert not connections["opening"].any()
    return Counter(connections["outcome"].tolist())


def test_exporting_processes_on_one_address_have_separate_templates():
    template_set, data_set = build_sets([QUERY])
    other_template_set = build_template_set(256, KEY_FIELDS[::-1])
    payloads = [build_ipfix_message(flow_set) for flow_set in (template_set, other_template_set, data_set)]
    records, stats = decode_exports([*payloads, payloads[2]], ports=[40000, 40001, 40000, 40002])
    assert records[["src_port", "dst_port"]].tolist() == [(50000, 53)]
    assert stats.rejected == {"flow data before its template": 1}


@pytest.mark.parametrize(
    "flows",
    [
        [
            (*QUERY, GATEWAY, SERVER, 20000, 53),
            (SERVER, GATEWAY, 53, 20000, UDP, 0, 1, 180, SERVER, CLIENT, 53, 50000),
        ],
        [
            (SERVER, GATEWAY, 50000, 5353, UDP, 0, 1, 70, SERVER, CLIENT, 50000, 53),
            (CLIENT, SERVER, 53, 50000, UDP, 0, 1, 180, GATEWAY, SERVER, 5353, 50000),
        ],
        [(*QUERY, GATEWAY, 0, 20000, 0), (*REPLY, 0, GATEWAY, 0, 20000)],
        [(*QUERY, 0, 0, 0, 0), (*REPLY, 0, 0, 0, 0)],
    ],
    ids=["source NAT", "destination NAT", "reply with its real destination first", "no NAT"],
)
def test_flows_are_paired_through_nat(flows):
    assert count_outcomes(decode_flows(flows, NAT_FIELDS)) == {Outcome.ACCEPTED: 1}


def test_nat_session_creation_is_permitted_and_other_events_are_ignored():
    records = decode_flows([(*QUERY[:6], 0, 0, event) for event in (4, 5, 3, 16)], [(230, 1)])
    assert records[["form", "outcome"]].tolist() == [(RecordType.LOGGED, Outcome.PERMITTED)]


def test_out_counters_that_differ_are_the_reverse_direction():
    flows = [
        (*QUERY, 1, 180),
        (CLIENT, SERVER, 50001, 22, TCP, 0, 1, 44, 0, 0),
        (CLIENT, SERVER, 50002, 23, TCP, SYN | RST | ACK, 1, 44, 1, 40),
    ]
    expected = {Outcome.ACCEPTED: 1, Outcome.UNANSWERED: 1, Outcome.REFUSED: 1}
    assert count_outcomes(decode_flows(flows, OUT_FIELDS)) == expected


def test_out_counters_that_repeat_or_reduce_the_in_counters_are_no_response():
    flows = [(CLIENT, SERVER, 50001, 22, TCP, SYN, 1, 44, 1, 44), (*QUERY[:6], 4, 280, 3, 210)]
    assert decode_flows(flows, OUT_FIELDS)["dst_port"].tolist() == [22, 53]


@pytest.mark.parametrize("float_format", [">d", ">f"])
@pytest.mark.parametrize(("probability", "expected_mark"), [(0.001, SAMPLED), (0.5, SAMPLED), (1.0, 0)])
def test_sampling_probability_below_one_marks_a_flow_as_sampled(float_format, probability, expected_mark):
    encoded = struct.pack(float_format, probability)
    (record,) = decode_flows([(*QUERY, int.from_bytes(encoded))], [(311, len(encoded))])
    assert record["marks"] & SAMPLED == expected_mark


def build_message(version, sequence, record_count):
    if version == 5:
        header = struct.pack(">HHIIII4x", 5, record_count, 0, EXPORT_TIME_SECONDS, 0, sequence)
        return header + bytes(48 * record_count)
    if version == 9:
        return build_v9_message(
            *build_sets([QUERY] * record_count, set_id=V9_TEMPLATE_SET), sequence=sequence
        )
    return build_ipfix_message(*build_sets([QUERY] * record_count), sequence=sequence)


@pytest.mark.parametrize(
    ("version", "sequences", "expected_loss"),
    [
        (10, [0, 5, 15], 0),
        (10, [0, 5, 45], 30),
        (10, [2**32 - 5, 0, 40], 30),
        (10, [5, 15, 20], 0),  # includes the message's own records
        (10, [0, 0, 0], 0),
        (10, [5000, 0, 10], 0),  # restart
        (10, [0, 10, 5], 0),  # reordered
        (5, [0, 5, 45], 30),
        (9, [1, 2, 3], 0),
        (9, [1, 2, 5], 20),
        (9, [0, 5, 15], 0),  # numbered by records
    ],
)
def test_sequence_gaps_are_counted_as_lost_records(version, sequences, expected_loss):
    messages = zip(sequences, (5, 10, 5), strict=True)
    _, stats = decode_exports([build_message(version, *message) for message in messages])
    assert stats.lost[SEQUENCE_GAP] == expected_loss


@pytest.mark.parametrize(
    ("proto", "flags", "lost_count", "expected_failures"),
    [(UDP, 0, 0, 20), (UDP, 0, 20, 5), (TCP, SYN, 20, 20)],
)
def test_loss_discounts_missing_responses_except_after_a_syn(proto, flags, lost_count, expected_failures):
    probes = [(CLIENT, SERVER + index, 40000, 53, proto, flags, 1, 60) for index in range(20)]
    records, _ = decode_exports(
        [
            build_ipfix_message(*build_sets([QUERY, REPLY, *probes])),
            build_ipfix_message(*build_sets([QUERY, REPLY]), sequence=22 + lost_count),
        ]
    )
    assert count_outcomes(records)[Outcome.UNANSWERED] == expected_failures
    assert count_outcomes(records[:22], records[22:]) == count_outcomes(records)


def build_fragments(version, identifier):
    flows = [(CLIENT, SERVER, identifier, port, TCP, SYN, 1, 44) for port in range(200)]
    datagram = UdpHeader(sport=40000, dport=2055) / build_ipfix_message(*build_sets(flows))
    if version == 4:
        return fragment(IP(src="192.0.2.1", dst="192.0.2.2", id=identifier) / datagram, 1200)
    return fragment6(IPv6(src="2001:db8::1", dst="2001:db8::2") / datagram, 1280)


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("chunk_bytes", [700, 1 << 20])
def test_interleaved_fragments_are_reassembled_in_any_order(version, chunk_bytes):
    fragments = build_fragments(version, 1) + build_fragments(version, 2)
    random.Random(chunk_bytes).shuffle(fragments)
    records, stats = read_packets([fragments[0], *fragments], chunk_bytes=chunk_bytes)
    flows = records[records["form"] == RecordType.UNIDIRECTIONAL_FLOW]
    expected = [(identifier, port) for identifier in (1, 2) for port in range(200)]
    assert sorted(flows[["src_port", "dst_port"]].tolist()) == expected
    assert stats.warnings == []


def test_export_with_a_missing_fragment_is_reported():
    records, stats = read_packets(build_fragments(4, 1)[:-1])
    assert records["form"].tolist() == [RecordType.PACKET]
    assert stats.warnings == ["flow exports skipped for a missing fragment: 1"]
