"""The window features of one timeline do not depend on the events or ticks of another."""

import numpy as np
import pytest

from cisa.actors.algorithm_actor import AlgorithmActor, FaultPolicy
from cisa.algorithms.contract import Algorithm
from cisa.bus.messages import Tick
from cisa.bus.wire import decode_state, encode_state
from cisa.features.catalogue import Catalogue
from cisa.features.connections.timeline_streams import MAX_STREAMS, TimelineStreams
from cisa.records import DAY, HOUR, SECOND, concatenate_rows
from tests.algorithms.test_input_clocks import copy_to_other_timeline, create_context
from tests.history.traffic import build_events

EVENTS = build_events(200, gap=0.125)
# As with response timeouts, every second event is reported one batch late.
BATCHES = [
    concatenate_rows([EVENTS[max(start - 7, 1) : start : 2], EVENTS[start : start + 8 : 2]])
    for start in range(0, len(EVENTS) + 1, 8)
]


def add_events(streams, events, input_id):
    """Add `events`, tick their input, and return the resulting rows."""
    streams.add_outcome_events(events)
    streams.add_end_events(events)
    return collect_rows(streams.iter_ready_batches(int(events["time"].max()), input_id))


def collect_rows(batches):
    """Return the input ID, the source port and two window features of each connection."""
    rows = []
    for batch in batches:
        counts = [
            batch.fetch_column(name, np.arange(len(batch))).values for name in ("count", "dst_host_count")
        ]
        rows += zip(batch.records["input"], batch.records["src_port"], *counts, strict=True)
    return rows


def compute_rows(skew=None, restart_index=None):
    """Return the rows of input 0. With `skew`, input 1 reports a shifted copy of each batch first."""
    streams = TimelineStreams({}, 3)
    rows = []
    for index, events in enumerate(BATCHES):
        if index == restart_index:
            saved = decode_state(encode_state(streams.save_state()))
            streams = TimelineStreams({}, 3)
            streams.restore_state(saved)
        if skew is not None:
            rows += add_events(streams, copy_to_other_timeline(events, skew), 1)
        rows += add_events(streams, events, 0)
    rows += collect_rows(streams.iter_ready_batches(final=True))
    return [row for row in rows if row[0] == 0]


@pytest.mark.parametrize("skew", [60 * SECOND, 6 * HOUR, -2 * DAY])
@pytest.mark.parametrize("restart_index", [None, 10])
def test_features_do_not_depend_on_a_skewed_timeline(skew, restart_index):
    expected = compute_rows()
    assert [row[3] for row in expected] == list(range(1, len(EVENTS) + 1))
    assert compute_rows(skew, restart_index) == expected


def test_inputs_whose_clocks_agree_share_their_windows():
    assert compute_rows(skew=-1)[10][3] == 22


def test_tick_of_an_input_without_events_releases_nothing():
    streams = TimelineStreams({}, 3)
    add_events(streams, EVENTS[:8], 0)
    assert not collect_rows(streams.iter_ready_batches(int(EVENTS["time"][0]) + DAY, 1))


def test_stream_count_is_bounded_and_no_event_is_lost():
    streams = TimelineStreams({}, 3)
    rows = []
    for input_id in range(2 * MAX_STREAMS):
        events = copy_to_other_timeline(EVENTS, input_id * DAY)
        events["input"] = input_id
        rows += add_events(streams, events, input_id)
    rows += collect_rows(streams.iter_ready_batches(final=True))
    assert len(streams.save_state()["stream_inputs"]) == MAX_STREAMS
    assert len(rows) == 2 * MAX_STREAMS * len(EVENTS)


def test_algorithm_gets_the_input_id_of_each_tick():
    context = create_context()
    algorithm = Algorithm(None, context)
    actor = AlgorithmActor(
        "sample", algorithm, None, context, Catalogue([]), FaultPolicy(60), classifier_index=None
    )
    actor.handle_message(Tick(7, DAY))
    assert algorithm.context.tick_input_id == 7
