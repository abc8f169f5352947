"""Pairing of uniflows into connections."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cisa.inputs.flows.pairing import FlowPairer
from cisa.inputs.reader import InputStats
from cisa.inputs.tracker import ConnectionTracker
from cisa.records import (
    ACK,
    FIN,
    HAS_FLAGS,
    HAS_VOLUME,
    ICMP,
    IPV4_MAPPED,
    PSH,
    RECORD,
    RST,
    SAMPLED,
    SECOND,
    SYN,
    TCP,
    UDP,
    Outcome,
    RecordType,
    concatenate_rows,
)

CLIENT = IPV4_MAPPED + 1
SERVER = IPV4_MAPPED + 2
SESSION_FLAGS = SYN | ACK | PSH | FIN


def make_uniflow(
    flags=0, packet_count=1, packet_size=44, seconds=0, ports=(40000, 22), reverse=False, marks=0, **fields
):
    """Build a uniflow from `CLIENT` to `SERVER`, or in the opposite direction if `reverse` is set."""
    row = np.zeros(1, RECORD)
    if reverse:
        row["dst_lo"], row["src_lo"] = CLIENT, SERVER
        row["dst_port"], row["src_port"] = ports
    else:
        row["src_lo"], row["dst_lo"] = CLIENT, SERVER
        row["src_port"], row["dst_port"] = ports
    row["time"] = (1000 + seconds) * SECOND
    row["form"] = RecordType.UNIDIRECTIONAL_FLOW
    row["proto"] = TCP
    row["flags"] = flags
    row["src_packets"] = packet_count
    row["src_bytes"] = packet_size * packet_count
    row["marks"] = marks | HAS_VOLUME | (HAS_FLAGS if flags else 0)
    for name, value in fields.items():
        row[name] = value
    return row


def make_established(client_port, flags=SESSION_FLAGS, **options):
    """Build one direction of an established TCP session."""
    return make_uniflow(flags, 9, 400, ports=(client_port, 443), **options)


def pair_and_flush(*uniflows, capacity=64):
    pairer = FlowPairer(capacity)
    return concatenate_rows([pairer.pair_records(concatenate_rows(list(uniflows))), pairer.flush()])


COMPLETE_SESSION = (make_established(50000), make_established(50000, reverse=True))


@pytest.mark.parametrize(
    ("forward", "reverse", "outcome"),
    [
        (make_uniflow(SYN), make_uniflow(RST | ACK, packet_size=40, reverse=True), Outcome.REFUSED),
        (make_uniflow(SYN | RST, 2), make_uniflow(SYN | ACK, reverse=True), Outcome.HALF_OPEN),
        (
            make_uniflow(SYN, ports=(53, 50000)),
            make_uniflow(RST | ACK, ports=(53, 50000), reverse=True),
            Outcome.REFUSED,
        ),
        (make_uniflow(FIN), make_uniflow(RST | ACK, reverse=True, seconds=-1), Outcome.REFUSED),
        (make_established(40000), make_established(40000, reverse=True, seconds=-1), Outcome.ACCEPTED),
        # The exporter reports only the flags of the first packet.
        (make_established(40000, SYN), make_established(40000, SYN | ACK, reverse=True), Outcome.ACCEPTED),
        (make_uniflow(), make_uniflow(packet_size=40, reverse=True), Outcome.REFUSED),
        (make_established(40000, 0), make_established(40000, 0, reverse=True), Outcome.ACCEPTED),
        (make_uniflow(proto=UDP), make_uniflow(proto=UDP, reverse=True), Outcome.ACCEPTED),
        (
            make_uniflow(proto=ICMP, ports=(8, 0)),
            make_uniflow(proto=ICMP, ports=(0, 0), reverse=True),
            Outcome.ACCEPTED,
        ),
        (make_uniflow(), make_uniflow(packet_count=0, reverse=True), Outcome.UNKNOWN),
    ],
)
def test_initiator_and_outcome_do_not_depend_on_arrival_order(forward, reverse, outcome):
    for uniflows in ((forward, reverse), (reverse, forward)):
        rows = pair_and_flush(*uniflows)[["src_lo", "form", "outcome", "dst_bytes"]]
        assert rows.tolist() == [(CLIENT, RecordType.BIDIRECTIONAL_FLOW, outcome, reverse["src_bytes"][0])]


@pytest.mark.parametrize(
    ("uniflows", "form", "outcome"),
    [
        ([make_uniflow(SYN)], RecordType.BIDIRECTIONAL_FLOW, Outcome.UNANSWERED),
        (
            [make_uniflow(SYN), make_uniflow(SYN, seconds=3)],
            RecordType.BIDIRECTIONAL_FLOW,
            Outcome.UNANSWERED,
        ),
        ([make_uniflow(proto=UDP)], RecordType.BIDIRECTIONAL_FLOW, Outcome.UNANSWERED),
        ([make_uniflow(SYN, marks=SAMPLED)], RecordType.BIDIRECTIONAL_FLOW, Outcome.UNKNOWN),
        ([make_uniflow(proto=UDP, packet_count=50)], RecordType.LOGGED, Outcome.UNKNOWN),
        ([make_uniflow(proto=UDP, reverse=True)], RecordType.LOGGED, Outcome.UNKNOWN),
        ([make_established(40000)], RecordType.BIDIRECTIONAL_FLOW, Outcome.ACCEPTED),
        ([make_established(40000, reverse=True)], RecordType.LOGGED, Outcome.UNKNOWN),
        # Backscatter.
        ([make_uniflow(SYN | ACK, reverse=True), make_uniflow(RST)], RecordType.LOGGED, Outcome.UNKNOWN),
        ([make_uniflow(outcome=Outcome.DROPPED)], RecordType.LOGGED, Outcome.DROPPED),
        (
            [make_uniflow(proto=ICMP, ports=(0, 0), outcome=Outcome.DROPPED)],
            RecordType.BIDIRECTIONAL_FLOW,
            Outcome.DROPPED,
        ),
        ([make_uniflow(proto=ICMP, ports=(0, 0))], RecordType.LOGGED, Outcome.UNKNOWN),
    ],
)
def test_form_and_outcome_of_uniflows_without_a_response(uniflows, form, outcome):
    rows = pair_and_flush(*COMPLETE_SESSION, *uniflows)[1:]
    assert rows[["form", "outcome"]].tolist() == [(form, outcome)]


def test_one_way_export_counts_only_a_syn_as_unanswered():
    client_flows = [make_established(50000 + index) for index in range(5)]
    assert Outcome.UNANSWERED not in pair_and_flush(make_uniflow(proto=UDP), *client_flows)["outcome"]
    assert pair_and_flush(make_uniflow(SYN), *client_flows)[0]["outcome"] == Outcome.UNANSWERED


def test_undeclared_sampling_causes_no_false_failures():
    sampled_flows = [make_established(50000 + index, ACK) for index in range(5)]
    rows = pair_and_flush(make_uniflow(proto=UDP), make_uniflow(SYN), *COMPLETE_SESSION, *sampled_flows)
    assert Outcome.UNANSWERED not in rows["outcome"]


def test_timeout_uses_record_time_and_ignores_one_outlier():
    pairer = FlowPairer(64)
    later_flows = [
        make_uniflow(SYN, seconds=seconds, ports=(40000, port))
        for port, seconds in enumerate([1, 10**6, 2, 70, 71])
    ]
    assert len(pairer.pair_records(concatenate_rows([make_uniflow(SYN), *later_flows[:4]]))) == 0
    assert pairer.pair_records(later_flows[4])["dst_port"].tolist() == [22, 0, 1, 2]


def test_uniflows_evicted_from_a_full_table_are_not_failures():
    uniflows = [make_uniflow(proto=UDP, ports=(40000, port)) for port in range(10)]
    rows = pair_and_flush(*COMPLETE_SESSION, *uniflows, capacity=4)
    assert rows["outcome"][1:].tolist() == [Outcome.UNKNOWN] * 6 + [Outcome.UNANSWERED] * 4


UNIFLOW_STRATEGY = st.builds(
    make_uniflow,
    st.sampled_from([0, SYN, RST | ACK, SESSION_FLAGS]),
    seconds=st.integers(0, 300),
    ports=st.tuples(st.just(40000), st.integers(1, 9)),
    reverse=st.booleans(),
    form=st.sampled_from([RecordType.UNIDIRECTIONAL_FLOW, RecordType.UNIDIRECTIONAL_FLOW, RecordType.PACKET]),
)


@given(st.lists(UNIFLOW_STRATEGY, min_size=1, max_size=40))
def test_output_does_not_depend_on_batching(uniflows):
    pairer = FlowPairer(4)
    unbatched_rows = concatenate_rows([*map(pairer.pair_records, uniflows), pairer.flush()])
    assert unbatched_rows.tolist() == pair_and_flush(*uniflows, capacity=4).tolist()
    assert RecordType.UNIDIRECTIONAL_FLOW not in unbatched_rows["form"]
    assert pairer.pending_count == 0


def test_pending_uniflows_are_restored_and_expire_after_the_idle_timeout():
    original = ConnectionTracker(64, 5, InputStats(), needs_end_events=False)
    restored = ConnectionTracker(64, 5, InputStats(), needs_end_events=False)
    syns = concatenate_rows([make_uniflow(SYN), make_uniflow(SYN, ports=(40000, 23))])
    assert len(original.track_records(syns).outcome_events) == 0
    restored.restore_state(original.save_state(64))
    assert restored.track_records(make_uniflow(RST | ACK, reverse=True)).outcome_events[
        "outcome"
    ].tolist() == [Outcome.REFUSED]
    assert len(restored.advance_idle_time(FlowPairer.IDLE_TIMEOUT_SECONDS - 1).outcome_events) == 0
    expired = restored.advance_idle_time(FlowPairer.IDLE_TIMEOUT_SECONDS).outcome_events
    assert expired[["dst_port", "outcome"]].tolist() == [(23, Outcome.UNANSWERED)]
