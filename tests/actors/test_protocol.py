"""The actor protocol, under any interleaving of input, the data manager and a slow algorithm."""

from collections import Counter, deque
from functools import partial

import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.actors.queue import AGING_INTERVAL, MAX_RANK, REQUEST_TYPES, STARVATION_LIMIT, RequestQueue
from cisa.addresses import split_address
from cisa.bus import messages
from cisa.bus.messages import (
    PRIMARY_INDEX,
    PRIMARY_NAME,
    PURGE,
    Attention,
    ClassificationResult,
    ConnectionEnds,
    Connections,
    Features,
    FeaturesInvalidated,
    FinalVerdicts,
    InputClocks,
    Message,
    PriorityUpdate,
    PurgeResult,
    Request,
    SourcesRemoved,
    Update,
)
from cisa.bus.wire import decode_state, encode_state
from cisa.config import Config
from cisa.incidents.verdicts import render_verdicts
from cisa.records import DAY, HOUR, RECORD, TCP, Outcome

START_TIME = 1000 * DAY
FIRST_SOURCE = "203.0.113.1"

# An attempt is (last octet of the source address, destination port, outcome).
attempt_lists = st.lists(
    st.tuples(st.integers(1, 4), st.integers(1, 40), st.sampled_from([Outcome.DROPPED, Outcome.ACCEPTED])),
    min_size=1,
    max_size=30,
)
schedules = st.lists(attempt_lists | st.sampled_from(["serve", "update", "classify", "tick"]), max_size=60)


def build_attempts(source, ports, outcome):
    return [(source, port, outcome) for port in ports]


def build_connections(attempts, time=START_TIME):
    sources, ports, outcomes = np.array(attempts, np.int64).T
    records = np.zeros(len(attempts), RECORD)
    records["time"] = time
    records["src_lo"] = split_address("203.0.113.0")[1] + sources
    records["dst_lo"] = split_address("10.0.0.1")[1]
    records["dst_port"] = ports
    records["proto"] = TCP
    records["outcome"] = outcomes
    records["count"] = 1
    return Connections(records, 0.0)


def build_request(request_type, slots, priorities):
    slots = np.array(slots)
    return Request(request_type, slots, slots + 1, np.array(priorities, np.float32))


class PipelineHarness:
    """A pipeline whose algorithms receive their messages only on the action "classify"."""

    def __init__(self):
        self.pending_messages = deque()
        algorithms = AlgorithmSet(Config(), Budget(MIB))
        mailboxes = {actor.name: partial(self._enqueue_message, actor) for actor in algorithms.actors}
        self.pipeline = Pipeline(Config(), algorithms, mailboxes=mailboxes)
        self.bus = self.pipeline.bus
        self.table = self.pipeline.sources.table

    def apply_action(self, action, time=START_TIME):
        """Run one step, given by name, or publish a list of attempts."""
        match action:
            case "serve":
                self.pipeline.data_manager.serve_next_batch()
            case "update":
                self.pipeline.sources.send_updates()
            case "tick":
                self.pipeline.publish_tick(0, time)
            case "classify":
                self._run_algorithms()
            case attempts:
                self.bus.publish(build_connections(attempts, time))
        self.bus.deliver_messages()

    def classify_next_level(self):
        for action in ("serve", "update", "classify"):
            self.apply_action(action)

    def run_to_completion(self, time=START_TIME):
        """Finish all pending and deferred work, and return the verdicts by source."""
        for _ in range(4):
            self.apply_action("tick", time)
            self.pipeline.run_until_idle()
            while self.pending_messages:
                self.apply_action("classify")
                self.pipeline.run_until_idle()
        return self.get_verdicts()

    def get_verdicts(self):
        slots = np.flatnonzero(self.table.used_rows["serial"])
        verdicts = render_verdicts(self.pipeline.classifiers, self.table.get_verdicts(slots))
        return {verdict["source"]: verdict for verdict in verdicts}

    def get_slot(self, source):
        return self.table.find_slot(*split_address(f"203.0.113.{source}"), False)

    def intercept_messages(self, callback):
        """Call `callback(message, to)` when a message is published, before it is queued."""
        original_publish = self.bus.publish

        def publish_message(message, to=""):
            callback(message, to)
            original_publish(message, to)

        self.bus.publish = publish_message

    def _enqueue_message(self, actor, message):
        self.pending_messages.append((actor, message))

    def _run_algorithms(self):
        while self.pending_messages:
            actor, message = self.pending_messages.popleft()
            for reply in actor.handle_message(message):
                self.bus.publish(reply)


@given(schedules)
def test_a_source_has_at_most_one_request_of_each_type_in_flight(schedule):
    harness = PipelineHarness()
    in_flight_counts = Counter()

    def update_counts(request_type, message, delta):
        for serial in message.serials.tolist():
            in_flight_counts[request_type, serial] += delta
            assert 0 <= in_flight_counts[request_type, serial] <= 1

    def count_request(message, to):
        match message:
            case Request():
                update_counts(message.request_type, message, 1)
            case Update() if to == PRIMARY_NAME:
                update_counts(PRIMARY_NAME, message, 1)

    def count_reply(message):
        match message:
            case Features():
                for level in range(message.first_level, message.last_level + 1):
                    update_counts(level, message, -1)
            case PurgeResult():
                update_counts(PURGE, message, -1)
            case ClassificationResult() if message.classifier_index == PRIMARY_INDEX:
                update_counts(PRIMARY_NAME, message, -1)

    harness.intercept_messages(count_request)
    # Count a reply before the sources handle it, because they may send the next request immediately.
    for reply_type in (Features, PurgeResult, ClassificationResult):
        harness.bus._handlers[reply_type, ""].insert(0, count_reply)
    for step, action in enumerate(schedule):
        harness.apply_action(action, START_TIME + step * 3 * HOUR)
    harness.run_to_completion(START_TIME + len(schedule) * 3 * HOUR)
    assert not any(in_flight_counts.values())


@given(schedules)
def test_delays_do_not_change_the_final_verdicts(schedule):
    delayed = PipelineHarness()
    reference = PipelineHarness()
    for action in schedule:
        delayed.apply_action(action)
        if not isinstance(action, str):
            reference.apply_action(action)
            reference.run_to_completion()

    def get_final_state(harness):
        return {
            source: (verdict["class"], verdict["level"], verdict["features"])
            for source, verdict in harness.run_to_completion().items()
        }

    assert get_final_state(delayed) == get_final_state(reference)


@given(attempt_lists, attempt_lists)
def test_records_are_stored_before_queued_features_are_computed(first_attempts, second_attempts):
    harness = PipelineHarness()
    replies = []
    harness.bus.subscribe(Features, replies.append)
    harness.apply_action(first_attempts * 3)
    harness.apply_action(second_attempts)
    harness.apply_action("serve")
    first_sources = {source for source, _, _ in first_attempts}
    later_count = sum(source in first_sources for source, _, _ in second_attempts)
    assert replies[0].last_level == 1
    assert replies[0].values[:, 0].sum() >= 3 * len(first_attempts) + later_count


@given(
    st.lists(
        st.tuples(st.sampled_from(REQUEST_TYPES), st.sampled_from([0, 0.25, 0.5, 1])),
        max_size=STARVATION_LIMIT - 1,
    )
)
def test_requests_are_served_by_type_then_priority(requests):
    queue = RequestQueue(STARVATION_LIMIT)
    for slot, (request_type, priority) in enumerate(requests):
        queue.enqueue_request(build_request(request_type, [slot], [priority]))
    served = []
    while batch := queue.dequeue_batch(1, len):
        served.append(requests[batch.slots[0]])
    assert served == sorted(requests, key=lambda request: (request[0], -request[1]))


def test_min_priority_defers_deep_features_but_not_purges():
    queue = RequestQueue(4)
    queue.min_priority = 0.8
    queue.enqueue_request(build_request(PURGE, [1], [0]))
    queue.enqueue_request(build_request(4, [2], [0.05]))
    assert queue.dequeue_batch(9, len).request_type == PURGE
    assert queue.dequeue_batch(9, len) is None


def test_purges_and_low_priority_requests_are_not_starved():
    queue = RequestQueue(4)
    queue.min_priority = 0.8
    queue.enqueue_request(build_request(PURGE, [1], [0]))
    queue.enqueue_request(build_request(4, [2], [0.05]))
    served_types = set()
    for _ in range(AGING_INTERVAL * MAX_RANK):
        if not queue.get_depth(1):
            queue.enqueue_request(build_request(1, [0], [1]))
        served_types.add(queue.dequeue_batch(9, len).request_type)
    assert served_types == {1, 4, PURGE}


def test_queued_requests_follow_priority_updates_and_cancellations():
    queue = RequestQueue(4)
    queue.min_priority = 0.8
    queue.enqueue_request(build_request(3, [0, 1, 2], [0.5, 0.9, 0.9]))
    queue.update_priorities(PriorityUpdate(np.array([0, 1, 3]), np.array([1, 0.05, 1], np.float32)))
    queue.cancel_requests(np.array([2]))
    assert queue.dequeue_batch(9, len).slots.tolist() == [0]
    assert queue.dequeue_batch(9, len) is None
    assert queue.get_depth(3) == 1


def test_priority_increases_with_uncertainty():
    harness = PipelineHarness()
    harness.apply_action(build_attempts(1, range(30), Outcome.ACCEPTED))
    harness.apply_action([(2, port, Outcome.DROPPED if port % 2 else Outcome.ACCEPTED) for port in range(6)])
    harness.apply_action(build_attempts(3, range(7), Outcome.DROPPED))
    harness.run_to_completion()
    slots = [harness.get_slot(source) for source in (1, 2, 3)]
    priorities = harness.table.opinions["priority"][slots]
    normal_priority, mixed_priority, suspicious_priority = priorities[:, PRIMARY_INDEX]
    assert normal_priority < mixed_priority < suspicious_priority
    assert (harness.table.rows["priority"][slots] == priorities.max(axis=1)).all()


def test_a_change_from_normal_to_suspicious_purges_the_deep_features():
    harness = PipelineHarness()
    harness.apply_action(build_attempts(1, range(5), Outcome.ACCEPTED))
    assert harness.run_to_completion()[FIRST_SOURCE]["level"] == 4
    harness.apply_action(build_attempts(1, range(5, 40), Outcome.DROPPED))
    harness.classify_next_level()
    column = harness.pipeline.classifiers.catalogue.column_by_name["distinct_hosts"]
    assert harness.table.used_rows["level"][0] == 1
    assert np.isnan(harness.table.features[0, column])
    assert harness.run_to_completion()[FIRST_SOURCE]["class"] == "port_scan"


def test_each_level_refines_the_verdict():
    harness = PipelineHarness()
    harness.apply_action(build_attempts(1, range(40), Outcome.DROPPED))
    progression = []
    for _ in range(4):
        harness.classify_next_level()
        verdict = harness.get_verdicts()[FIRST_SOURCE]
        progression.append((verdict["level"], verdict["class"]))
    assert progression == [(1, "suspicious"), (2, "port_scan"), (3, "port_scan"), (4, "port_scan")]
    # The summary counts the source once, under its final class.
    summary_rows = harness.pipeline.algorithm_actors[0].get_summary()["classes"]
    assert {row["class"]: row["sources"] for row in summary_rows if row["sources"]} == {"port_scan": 1}


def test_an_idle_source_is_removed_and_its_window_freed():
    harness = PipelineHarness()
    removals = []
    harness.bus.subscribe(SourcesRemoved, removals.append)
    harness.apply_action(build_attempts(1, range(40), Outcome.DROPPED))
    harness.run_to_completion()
    assert harness.run_to_completion(START_TIME + 2 * DAY) == {}
    assert len(removals) == 1
    assert len(harness.pipeline.data_manager.windows) == 0


def test_a_full_contact_pool_evicts_from_normal_sources_first():
    harness = PipelineHarness()
    harness.apply_action(build_attempts(1, range(9), Outcome.DROPPED))
    for source in range(2, 200):
        harness.apply_action(build_attempts(source, range(50), Outcome.ACCEPTED))
    harness.apply_action([(1, 9, Outcome.DROPPED)])
    assert harness.run_to_completion()[FIRST_SOURCE]["class"] == "port_scan"
    assert harness.pipeline.data_manager.eviction_count > 0


def test_messages_round_trip_through_the_wire_encoding():
    harness = PipelineHarness()
    message_by_type = {}
    harness.intercept_messages(lambda message, _to: message_by_type.setdefault(type(message), message))
    harness.apply_action(build_attempts(1, range(40), Outcome.DROPPED))
    harness.apply_action(build_attempts(1, range(40, 80), Outcome.DROPPED), START_TIME + int(0.9 * DAY))
    harness.bus.publish(Attention(build_connections([(1, 80, Outcome.ACCEPTED)]).records))
    harness.bus.publish(PriorityUpdate(np.arange(1), np.ones(1, np.float32)))
    for day in (1, 1.5, 3):
        harness.run_to_completion(START_TIME + int(day * DAY))

    all_types = {cls for cls in Message.__subclasses__() if cls.__module__ == messages.__name__}
    unpublished_types = {ConnectionEnds, FeaturesInvalidated, FinalVerdicts, InputClocks}
    assert set(message_by_type) >= all_types - unpublished_types
    for message_type, message in message_by_type.items():
        decoded = msgspec.convert(decode_state(encode_state(message)), message_type)
        assert encode_state(decoded) == encode_state(message)
