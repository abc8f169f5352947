"""Property tests of the compiled tables, with Python sets as the reference model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cisa.bus.partitions import sort_by_partition
from cisa.features.catalogue import BUILT_IN_FEATURES, view_as_rows
from cisa.features.store import WindowStore
from cisa.inputs.table.flows import FlowTable
from cisa.records import (
    ACK,
    FIN,
    HAS_FLAGS,
    IPV4_MAPPED,
    RECORD,
    RST,
    SECOND,
    SYN,
    TCP,
    UDP,
    Outcome,
    concatenate_rows,
)

SLOT_COUNT = 3

small_integers = st.integers(0, 5)
attempt_tuples = st.tuples(
    st.integers(0, SLOT_COUNT - 1),  # slot
    small_integers,  # time
    small_integers,  # host
    small_integers,  # port
    st.booleans(),  # whether it failed
)
packet_tuples = st.tuples(
    st.integers(0, 50),  # seconds since the previous packet
    st.booleans(),  # whether it is in the forward direction
    small_integers,  # offset of the server port
    st.sampled_from([SYN, SYN | ACK, ACK, RST, FIN | ACK, 0]),
    st.sampled_from([TCP, UDP]),
    st.integers(0, 3),  # record type
)


def compute_features(store, slot):
    features = {}
    for level, names in BUILT_IN_FEATURES.items():
        (row,) = view_as_rows(store.compute_features(level, level, np.array([slot])))
        features |= {name: row[name] for name in names}
    return features


@given(st.lists(attempt_tuples, min_size=1, max_size=200), small_integers)
def test_window_counts_match_python_sets(attempts, cutoff):
    slots, times, hosts, ports, failed_mask = np.array(attempts, np.int64).T.copy()
    records = np.zeros(len(attempts), RECORD)
    records["time"] = times
    records["dst_lo"] = hosts
    records["dst_port"] = ports
    records["count"] = 1
    records["outcome"] = np.where(failed_mask, Outcome.DROPPED, Outcome.ACCEPTED)
    store = WindowStore(SLOT_COUNT, 1000)
    order, partitions = sort_by_partition((7 * slots).astype(np.uint8))
    store.add_records(records, order, slots[order], partitions)
    store.expire_contacts(np.arange(SLOT_COUNT), np.full(SLOT_COUNT, cutoff), 10)

    for slot in range(SLOT_COUNT):
        slot_attempts = [attempt[1:] for attempt in attempts if attempt[0] == slot]
        retained = {(host, port) for time, host, port, _ in slot_attempts if time >= cutoff}
        accepted = {(host, port) for _, host, port, has_failed in slot_attempts if not has_failed}
        features = compute_features(store, slot)
        assert features["targets"] == len(retained)
        assert features["failed_targets"] == len(retained - accepted)
        assert features["distinct_hosts"] == len({host for host, _ in retained})
        assert features["distinct_services"] == len({port for _, port in retained})
        assert features["attempts"] == sum((host, port) in retained for _, host, port, _ in slot_attempts)

    store.clear_windows(np.arange(SLOT_COUNT))
    assert len(store) == 0


def build_packet_records(packets):
    intervals, is_forward, port_offsets, flags, protocols, record_types = np.array(packets, np.int64).T
    server_ports = 2000 + port_offsets
    records = np.zeros(len(packets), RECORD)
    records["time"] = SECOND * (1 + intervals.cumsum())
    records["proto"] = protocols
    records["form"] = record_types
    records["flags"] = np.where(protocols == TCP, flags, 0)
    records["marks"] = HAS_FLAGS
    records["count"] = 1
    records["src_lo"] = IPV4_MAPPED + np.where(is_forward, 1, 0)
    records["dst_lo"] = IPV4_MAPPED + np.where(is_forward, 0, 1)
    records["src_port"] = np.where(is_forward, 5000, server_ports)
    records["dst_port"] = np.where(is_forward, server_ports, 5000)
    return records


def collect_end_events(batches, capacity):
    table = FlowTable(capacity, 3, needs_end_events=True)
    end_events = [table.track_records(batch).end_events for batch in batches]
    end_events.append(table.flush().end_events)
    return concatenate_rows(end_events).tolist()


@given(st.lists(packet_tuples, min_size=1, max_size=150), st.integers(1, 20), st.sampled_from([3, 1000]))
def test_end_events_do_not_depend_on_batches_or_the_hash_key(packets, batch_count, capacity):
    records = build_packet_records(packets)
    expected = collect_end_events([records], capacity)
    assert collect_end_events(np.array_split(records, batch_count), capacity) == expected
