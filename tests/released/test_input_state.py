"""Pending flows and unpaired NetFlow records that format 1 saved still become connections."""

import pytest

from cisa.inputs.reader import InputStats
from cisa.inputs.tracker import ConnectionTracker
from cisa.records import Outcome, concatenate_rows
from tests.released.samples import normalize_state, read_checkpoint, read_continuation

FLOW_CAPACITY = 1024
CAPTURE_INPUT = "stdin"
NETFLOW_INPUT = "netflow:127.0.0.1:2055"


def read_tracker_state(daemon_samples, input_name):
    inputs = read_checkpoint(daemon_samples / "checkpoint")["inputs"]
    (state,) = (saved["tracker"] for saved in inputs if saved["name"] == input_name)
    return state


def restore_tracker(daemon_samples, input_name) -> ConnectionTracker:
    tracker = ConnectionTracker(FLOW_CAPACITY, 3, InputStats(), needs_end_events=True)
    tracker.restore_state(read_tracker_state(daemon_samples, input_name))
    return tracker


def collect_connections(tracker: ConnectionTracker, records):
    """Track `records`, end the input, and return the end event of every connection."""
    end_events = tracker.track_records(records).end_events.copy()
    return concatenate_rows([end_events, tracker.flush().end_events])


@pytest.mark.parametrize("input_name", [CAPTURE_INPUT, NETFLOW_INPUT])
def test_state_saved_again_equals_sample(daemon_samples, input_name):
    saved_state = restore_tracker(daemon_samples, input_name).save_state(FLOW_CAPACITY)
    sample_state = read_tracker_state(daemon_samples, input_name)
    for state in (saved_state, sample_state):
        state["table"]["flows"]["tag"] = 0  # a hash with a random key, which is recomputed on restore
    assert normalize_state(saved_state) == normalize_state(sample_state)


def test_pending_flow_is_matched_with_its_reply(daemon_samples):
    reset = read_continuation(daemon_samples, "capture")
    connections = collect_connections(restore_tracker(daemon_samples, CAPTURE_INPUT), reset)
    outcome_by_port = dict(connections[["dst_port", "outcome"]].tolist())
    assert outcome_by_port.keys() == {22, 23, 25}
    assert outcome_by_port[25] == Outcome.REFUSED


def test_unpaired_netflow_record_is_paired_with_its_reverse_direction(daemon_samples):
    reverse_record = read_continuation(daemon_samples, "netflow")
    connections = collect_connections(restore_tracker(daemon_samples, NETFLOW_INPUT), reverse_record)
    volumes = connections[["dst_port", "src_bytes", "dst_bytes"]].tolist()
    assert sorted(volumes) == [(80, 500, 900), (443, 40, 0)]
