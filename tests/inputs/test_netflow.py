"""The NetFlow and IPFIX decoder and collector, on constructed exports."""

import socket
import struct
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cisa.errors import CisaError
from cisa.inputs.feeds.netflow import NetflowFeed
from cisa.inputs.flows.netflow_templates import MAX_EXPORTERS, MAX_TEMPLATES
from cisa.records import ACK, HAS_FLAGS, RST, SAMPLED, SECOND, SYN, TCP, Outcome, RecordType
from tests.inputs.netflow_exports import (
    EXPORT_TIME_SECONDS,
    IPFIX_OPTIONS_SET,
    IPFIX_TEMPLATE_SET,
    V9_TEMPLATE_SET,
    build_flow_set,
    build_ipfix_message,
    build_template_set,
    build_v9_message,
    decode_exports,
)
from tests.namespaces import enter_network_namespace

FLOW_KEY_FIELDS = [(8, 4), (12, 4), (7, 2), (11, 2), (4, 1)]
FLOW_KEY = bytes([192, 0, 2, 1, 192, 0, 2, 2]) + struct.pack(">HHB", 40000, 22, TCP)
TEMPLATE_SET = build_template_set(256, FLOW_KEY_FIELDS)
DATA_SET = build_flow_set(256, FLOW_KEY)
V5_MESSAGE = struct.pack(">HHIII8x", 5, 1, 0, EXPORT_TIME_SECONDS, 0) + bytes(48)
REVERSE_ENTERPRISE = 29305
START_SECONDS = EXPORT_TIME_SECONDS - 10
END_SECONDS = EXPORT_TIME_SECONDS - 8
START_NTP = (START_SECONDS + 2_208_988_800) << 32
LOOPBACK_HOSTS = ["127.0.0.1", "[::1]"]


def build_sets(*extra_fields, set_id=IPFIX_TEMPLATE_SET):
    """Build a template set and a data set: the flow key, then tuples (element, size, value[, enterprise])."""
    fields = list(FLOW_KEY_FIELDS)
    record = FLOW_KEY
    for element, size, value, *enterprise in extra_fields:
        fields.append((element, size, *enterprise))
        record += value.to_bytes(size)
    return build_template_set(256, fields, set_id), build_flow_set(256, record)


def decode_ipfix(*extra_fields):
    records, _ = decode_exports([build_ipfix_message(*build_sets(*extra_fields))])
    return records


def decode_v9(*extra_fields, uptime_ms=0):
    sets = build_sets(*extra_fields, set_id=V9_TEMPLATE_SET)
    records, _ = decode_exports([build_v9_message(*sets, uptime_ms=uptime_ms)])
    return records


def count_records(feed):
    """Drain `feed` and return the number of records."""
    record_count = 0
    while (batch := feed.poll_batch(0.1)) is not None:
        record_count += len(batch)
    return record_count


def send_datagrams(address, port, payloads):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as exporter:
        for payload in payloads:
            exporter.sendto(payload, (address, port))


@pytest.mark.parametrize(
    "time_fields",
    [
        [(150, 4, START_SECONDS), (151, 4, END_SECONDS)],
        [(152, 8, START_SECONDS * 1000), (153, 8, END_SECONDS * 1000)],
        [(156, 8, START_NTP), (157, 8, START_NTP + (2 << 32))],
        [(158, 4, 10 * SECOND), (159, 4, 8 * SECOND)],
        [(160, 8, (EXPORT_TIME_SECONDS - 60) * 1000), (22, 4, 50_000), (21, 4, 52_000)],
        [(323, 8, END_SECONDS * 1000), (161, 4, 2000)],
    ],
)
def test_every_timestamp_encoding_is_decoded(time_fields):
    assert decode_ipfix(*time_fields)[["time", "duration"]].tolist() == [(START_SECONDS * SECOND, 2.0)]


def test_uptime_wraparound_is_handled():
    records = decode_v9((22, 4, 2**32 - 3000), (21, 4, 500), uptime_ms=1000)
    assert records[["time", "duration"]].tolist() == [((EXPORT_TIME_SECONDS - 4) * SECOND, 3.5)]


def test_data_is_rejected_until_its_template_arrives():
    records, stats = decode_exports(
        [
            build_ipfix_message(DATA_SET),
            build_ipfix_message(DATA_SET),
            build_ipfix_message(TEMPLATE_SET),
            build_ipfix_message(DATA_SET),
        ]
    )
    assert len(records) == 1
    assert stats.rejected == {"flow data before its template": 2}
    assert len(stats.warnings) == 1


def test_templates_are_scoped_to_exporter_and_domain():
    swapped_ports = build_template_set(256, [(8, 4), (12, 4), (11, 2), (7, 2), (4, 1)])
    payloads = [
        build_ipfix_message(TEMPLATE_SET),
        build_ipfix_message(swapped_ports),
        build_ipfix_message(swapped_ports, domain=1),
        build_ipfix_message(DATA_SET),
        build_ipfix_message(DATA_SET),
        build_ipfix_message(DATA_SET, domain=1),
    ]
    records, _ = decode_exports(payloads, ["192.0.2.1", "192.0.2.2", "192.0.2.1"] * 2)
    assert records["dst_port"].tolist() == [22, 40000, 40000]


def test_templates_and_exporters_in_use_are_not_evicted():
    payloads = [build_ipfix_message(TEMPLATE_SET)]
    for index in range(1, 2 * max(MAX_EXPORTERS, MAX_TEMPLATES)):
        payloads.append(build_ipfix_message(build_template_set(256 + index, FLOW_KEY_FIELDS), DATA_SET))
        payloads.append(build_ipfix_message(TEMPLATE_SET, domain=index))
    evicted_payloads = [
        build_ipfix_message(build_flow_set(257, FLOW_KEY)),
        build_ipfix_message(DATA_SET, domain=1),
    ]
    records, stats = decode_exports(payloads + evicted_payloads)
    assert len(records) == len(payloads) // 2
    assert stats.rejected.total() == 2


def test_variable_length_and_enterprise_fields_are_skipped():
    fields = [(96, 0xFFFF), (1, 0xFFFF, 9), (8, 4, 9), *FLOW_KEY_FIELDS]
    record = b"\2ab" + b"\xff\1\0" + bytes(256) + b"\7\7\7\7" + FLOW_KEY
    records, _ = decode_exports(
        [build_ipfix_message(build_template_set(256, fields), build_flow_set(256, record * 2))]
    )
    assert records[["src_lo", "dst_port"]].tolist() == [(0xFFFF_C0000201, 22)] * 2


def test_options_record_marks_later_flows_as_sampled():
    options_template = build_template_set(300, [(149, 4), (305, 4), (306, 4)], IPFIX_OPTIONS_SET)
    options_data = build_flow_set(300, struct.pack(">3I", 0, 1, 99))
    records, _ = decode_exports(
        [
            build_ipfix_message(TEMPLATE_SET, DATA_SET),
            build_ipfix_message(options_template, options_data, DATA_SET),
        ]
    )
    assert (records["marks"] & SAMPLED).tolist() == [0, SAMPLED]


def test_sampling_interval_above_one_marks_a_flow_as_sampled():
    assert decode_ipfix((34, 4, 100))["marks"] & SAMPLED
    assert not decode_ipfix((34, 4, 1))["marks"] & SAMPLED


def test_biflow_is_split_into_two_uniflows():
    records = decode_ipfix(
        (2, 8, 1), (6, 1, SYN), (2, 8, 3, REVERSE_ENTERPRISE), (6, 1, RST | ACK, REVERSE_ENTERPRISE)
    )
    assert records[["dst_port", "flags", "src_packets"]].tolist() == [(22, SYN, 1), (40000, RST | ACK, 3)]


@pytest.mark.parametrize(
    ("fields", "form", "outcome"),
    [
        ([(233, 1, 3), (33002, 2, 1001)], RecordType.LOGGED, Outcome.DROPPED),
        ([(89, 1, 0x81)], RecordType.LOGGED, Outcome.DROPPED),
        ([(233, 1, 1), (33002, 2, 0)], RecordType.BIDIRECTIONAL_FLOW, Outcome.PERMITTED),
        (
            [(233, 1, 2), (33002, 2, 0), (231, 4, 9), (232, 4, 9)],
            RecordType.BIDIRECTIONAL_FLOW,
            Outcome.ACCEPTED,
        ),
        ([(233, 1, 1)], RecordType.LOGGED, Outcome.PERMITTED),
        ([(233, 1, 2)], RecordType.UNIDIRECTIONAL_FLOW, Outcome.PERMITTED),
    ],
)
def test_firewall_event_sets_form_and_outcome(fields, form, outcome):
    assert decode_v9(*fields)[["form", "outcome"]].tolist() == [(form, outcome)]


def test_non_syn_packet_denied_by_an_asa_gets_the_ack_flag():
    (record,) = decode_v9((233, 1, 3), (33002, 2, 1004))
    assert record["flags"] == ACK
    assert record["marks"] & HAS_FLAGS


def test_datagrams_with_minimal_records_fit_the_output_buffer():
    payload = build_ipfix_message(
        build_template_set(256, [(8, 1), (12, 1)]), build_flow_set(256, bytes(65000))
    )
    records, _ = decode_exports([payload] * 5)
    assert len(records) == 5 * 32500


VALID_MESSAGES = [
    V5_MESSAGE,
    build_v9_message(*build_sets((22, 4, 1), set_id=V9_TEMPLATE_SET)),
    build_ipfix_message(*build_sets((27, 16, 1), (96, 1, 0), (1, 8, 5, REVERSE_ENTERPRISE), (152, 8, 1))),
]


@settings(max_examples=300)
@given(
    st.sampled_from(VALID_MESSAGES),
    st.lists(st.tuples(st.integers(0, 200), st.sampled_from([0, 1, 3, 128, 255]))),
    st.integers(0, 200),
)
def test_corrupt_datagram_does_not_raise_or_affect_other_records(message, mutations, size):
    corrupt = bytearray(message)
    for offset, value in mutations:
        corrupt[offset % len(corrupt)] = value
    records, _ = decode_exports(
        [build_ipfix_message(TEMPLATE_SET, DATA_SET, domain=7), message, corrupt[:size]]
    )
    assert records[0]["dst_port"] == 22
    assert (records["time"] >= 0).all()


@pytest.mark.parametrize("host", LOOPBACK_HOSTS)
def test_feed_decodes_allowed_exporters(host):
    address = host.strip("[]")
    with enter_network_namespace(), closing(NetflowFeed(f"{host}:2055", (address,))) as feed:
        assert feed.poll_batch(0.01) is None
        send_datagrams(
            address, 2055, [build_ipfix_message(TEMPLATE_SET), b""] + [build_ipfix_message(DATA_SET)] * 600
        )
        assert count_records(feed) == 600
        assert feed.stats.rejected == {"not NetFlow v5, v9, IPFIX or sFlow v5": 1}


@pytest.mark.parametrize("host", LOOPBACK_HOSTS)
def test_feed_rejects_other_exporters(host):
    address = host.strip("[]")
    with enter_network_namespace(), closing(NetflowFeed(f"{host}:2055", ("192.0.2.0/24",))) as feed:
        send_datagrams(address, 2055, [V5_MESSAGE])
        assert len(feed.poll_batch(1)) == 0
        assert feed.stats.first_rejected == f"datagram from {address}: sender not allowed"


@pytest.mark.parametrize("host", LOOPBACK_HOSTS)
def test_feed_reports_a_port_in_use(host):
    endpoint = f"{host}:2055"
    with (
        enter_network_namespace(),
        closing(NetflowFeed(endpoint)),
        pytest.raises(CisaError, match="already in use"),
    ):
        NetflowFeed(endpoint)


def test_feed_counts_datagrams_dropped_by_the_kernel():
    with enter_network_namespace(), closing(NetflowFeed("2055")) as feed:
        send_datagrams("127.0.0.1", 2055, [V5_MESSAGE + bytes(60000)] * 2000)
        record_count = count_records(feed)
    assert 0 < feed.stats.lost["socket buffer full"] == 2000 - record_count
