"""The flow tables of all timelines of an input fit in that input's capacity."""

import numpy as np
import pytest

from cisa.inputs.flows.pairing import FlowPairer
from cisa.inputs.reader import InputStats
from cisa.inputs.sender_clocks import MAX_TIMELINES
from cisa.inputs.table.flows import FlowTable
from cisa.inputs.timelines import InputTimelines, get_timeline_ids
from cisa.records import ACK, RECORD, RST, SECOND, SYN, TCP, Outcome, RecordType, concatenate_rows
from tests.inputs.test_sender_clocks import DAY_SECONDS, format_host_line
from tests.support import build_records

CAPACITY = 960


def build_segments(ports, seconds, form, *, is_reset=False):
    """Build a SYN to each of `ports`, or the reset that refuses it."""
    records = np.zeros(len(ports), RECORD)
    client, server = ("dst", "src") if is_reset else ("src", "dst")
    records[f"{client}_lo"], records[f"{client}_port"] = 1, 50_000
    records[f"{server}_lo"], records[f"{server}_port"] = 2, ports
    records["time"] = (1000 + seconds) * SECOND
    records["flags"] = RST | ACK if is_reset else SYN
    records["form"] = form
    records["proto"] = TCP
    records["count"] = records["src_packets"] = 1
    return records


def test_capacities_of_all_timelines_add_up_to_that_of_the_input():
    timelines = InputTimelines(get_timeline_ids(0, 1), CAPACITY, 3, InputStats(), needs_end_events=False)
    for index in range(MAX_TIMELINES):
        timelines.track_records(build_records(format_host_line(f"host{index}", -2 * index * DAY_SECONDS)))
        trackers = [timeline.tracker for timeline in timelines]
        assert len(trackers) == index + 1
        assert sum(len(tracker.table._flows) for tracker in trackers) <= CAPACITY
        assert sum(len(tracker._pairer._uniflows) for tracker in trackers) <= CAPACITY // 2


@pytest.mark.parametrize("flow_count", [0, 30, 80, 250, 20_000])
def test_reduced_table_reports_every_flow_once_and_matches_the_newest(flow_count):
    ports = np.arange(1, flow_count + 1)
    table = FlowTable(max(100, flow_count // 2 + 1), 3, needs_end_events=True)
    batches = [
        table.track_records(build_segments(ports, 0, RecordType.PACKET)),
        table.reduce_capacity(50),
        table.track_records(build_segments(ports[-50:], 1, RecordType.PACKET, is_reset=True)),
        table.flush(),
    ]
    for events in map(concatenate_rows, map(list, zip(*batches, strict=True))):
        assert sorted(events["dst_port"]) == ports.tolist()
        assert sorted(events["dst_port"][events["outcome"] == Outcome.REFUSED]) == ports[-50:].tolist()


@pytest.mark.parametrize("uniflow_count", [0, 30, 80, 250])
def test_reduced_pairer_returns_every_uniflow_once_and_pairs_the_newest(uniflow_count):
    ports = np.arange(1, uniflow_count + 1)
    form = RecordType.UNIDIRECTIONAL_FLOW
    pairer = FlowPairer(100)
    unpaired = concatenate_rows(
        [pairer.pair_records(build_segments(ports, 0, form)), pairer.reduce_capacity(50)]
    )
    paired = pairer.pair_records(build_segments(ports[-49:], 1, form, is_reset=True))
    assert unpaired["dst_port"].tolist() == ports[:-49].tolist()
    assert paired["dst_port"].tolist() == ports[-49:].tolist()
    assert not pairer.pending_count
