"""`AlgorithmThread` around a stub actor: stalls, restarts, disabling and the mailbox limits."""

from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest

from cisa.bus.local import Bus
from cisa.bus.messages import ConnectionEnds, Connections, SourcesRemoved, Tick, Update
from cisa.daemon.scheduling import algorithm_thread
from cisa.daemon.scheduling.algorithm_thread import (
    KEY_SAMPLING_INTERVAL,
    MAX_QUEUED_MESSAGES,
    MAX_STALLS,
    AlgorithmThread,
)
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.records import RECORD
from tests.daemon.harness import BlockingCall, ManualClock, flush_mailbox

STALL_SECONDS = 10
BATCH = Connections(np.zeros(10, RECORD), 0.0)
REPLY = Tick(0, 1)
UNCHANGED_RESULT = Tick(0, 2)


class StubActor:
    name = "stub"

    def __init__(self):
        self.algorithm = SimpleNamespace(optional=False)
        self.context = SimpleNamespace(pressure=0)
        self.messages = []
        self.restart_count = 0

    def handle_message(self, message):
        self.messages.append(message)
        return [REPLY]

    def build_unchanged_result(self, update):
        return UNCHANGED_RESULT

    def restart_algorithm(self):
        self.restart_count += 1


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def bus():
    return Bus()


@pytest.fixture
def thread(bus, clock):
    return AlgorithmThread(StubActor(), bus, Event(), clock)


def receive_replies(bus):
    replies = []
    bus.subscribe(Tick, replies.append)
    bus.deliver_messages()
    return replies


def force_stall(thread, clock, *queued_messages):
    call = BlockingCall(thread)
    for message in queued_messages:
        thread(message)
    clock.now += STALL_SECONDS + 1
    thread.check_stall(clock.now, STALL_SECONDS)
    call.release.set()
    return call.future


def test_messages_are_handled_in_order_and_replies_are_published(thread, bus):
    ticks = [Tick(0, now) for now in range(3)]
    for tick in ticks:
        thread(tick)
    flush_mailbox(thread)
    assert thread.actor.messages == ticks
    assert receive_replies(bus) == [REPLY] * 3


def test_job_within_the_timeout_is_not_a_stall(thread, clock):
    call = BlockingCall(thread)
    thread.check_stall(clock.now + STALL_SECONDS, STALL_SECONDS)
    call.release.set()
    assert thread.stall_count == 0


def test_idle_time_is_not_a_stall(thread, clock):
    thread.check_stall(clock.now + 100 * STALL_SECONDS, STALL_SECONDS)
    assert thread.stall_count == 0


def test_compilation_is_not_a_stall(thread, clock, monkeypatch):
    monkeypatch.setattr(algorithm_thread, "compilation_listener", True)
    force_stall(thread, clock)
    assert thread.stall_count == 0


def test_stall_rejects_pending_jobs_and_restarts_the_algorithm(thread, bus, clock):
    future = force_stall(thread, clock, BATCH, Update(*[np.empty(0)] * 6))
    flush_mailbox(thread)
    assert isinstance(future.exception(0), TimeoutError)
    assert thread.skipped_count == len(BATCH.records)
    assert receive_replies(bus) == [UNCHANGED_RESULT]
    assert thread.actor.restart_count == 1


def test_repeated_stalls_disable_the_algorithm_until_reset(thread, clock):
    for _ in range(MAX_STALLS):
        assert not thread.is_disabled
        force_stall(thread, clock)
    assert thread.is_disabled
    assert isinstance(thread.submit_call(list).exception(0), TimeoutError)
    thread(BATCH)
    assert thread.skipped_count == len(BATCH.records)
    thread.reset_stall_count()
    force_stall(thread, clock)
    assert not thread.is_disabled
    assert thread.stall_count == MAX_STALLS + 1


def test_mailbox_limits_queued_messages(thread):
    call = BlockingCall(thread)
    for now in range(MAX_QUEUED_MESSAGES + 5):
        thread(Tick(0, now))
    assert len(thread) == MAX_QUEUED_MESSAGES + 1  # including the running job
    assert isinstance(thread.submit_call(list).exception(0), TimeoutError)
    call.release.set()


def test_mailbox_limits_queued_connections(thread, monkeypatch):
    monkeypatch.setattr(algorithm_thread, "MAX_QUEUED_CONNECTIONS", 2 * len(BATCH.records))
    call = BlockingCall(thread)
    for _ in range(5):
        thread(BATCH)
    call.release.set()
    flush_mailbox(thread)
    assert len(thread.actor.messages) == 2
    assert thread.skipped_count == 3 * len(BATCH.records)


def test_backlog_of_removals_counts_as_a_stall(thread, clock):
    call = BlockingCall(thread)
    for _ in range(2 * MAX_QUEUED_MESSAGES + 1):
        thread(SourcesRemoved(np.empty(0)))
    thread.check_stall(clock.now, STALL_SECONDS)
    call.release.set()
    assert thread.stall_count == 1


def test_required_algorithm_is_not_sampled_under_load(thread):
    thread.actor.context.pressure = DegradationLevel.FEWER_UPDATES
    thread(BATCH)
    flush_mailbox(thread)
    assert thread.actor.messages[0] is BATCH


@pytest.mark.parametrize(("key", "field"), [("source", "src_lo"), ("target", "dst_lo"), ("global", "dst_lo")])
def test_optional_algorithm_receives_every_event_of_the_sampled_keys(thread, key, field):
    thread.actor.algorithm = SimpleNamespace(optional=True, key=key)
    thread.actor.context.pressure = DegradationLevel.FEWER_UPDATES
    records = np.zeros(4000, RECORD)
    records[field] = np.arange(len(records))
    for round_index in range(3):
        records["src_port"] = round_index
        thread(Connections(records.copy(), 0.0))
        thread(ConnectionEnds(records.copy()))
    flush_mailbox(thread)
    samples = [message.records[field].tolist() for message in thread.actor.messages]
    assert samples == [samples[0]] * 6
    assert len(samples[0]) == pytest.approx(len(records) / KEY_SAMPLING_INTERVAL, rel=0.1)
    assert thread.skipped_count == 6 * (len(records) - len(samples[0]))
