"""The components between a sensor's flow table and the console's incident tracker, without a server."""

import random
from collections import Counter
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("nats")

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.bus.local import Bus
from cisa.bus.messages import Connections, Finding
from cisa.bus.partitions import compute_partitions
from cisa.cluster.console.reports import ReportSource
from cisa.cluster.nats.layout import ALL_PARTITIONS
from cisa.cluster.nats.outbox import Outbox
from cisa.cluster.nats.packing import unpack_records, validate_part
from cisa.cluster.nats.schema import MAX_MESSAGE_BYTES, BatchPart, Rejections, decode_message
from cisa.cluster.nats.streams import Delivery
from cisa.cluster.reports import Reporter, read_report
from cisa.cluster.sensor.pacing import FilePacer
from cisa.cluster.sensor.sender import Sender
from cisa.cluster.worker import assembler as assembler_module
from cisa.cluster.worker.assembler import BatchAssembler
from cisa.cluster.worker.checkpointer import split_by_partition
from cisa.cluster.worker.clocks import PRESENT, get_timeline_name
from cisa.cluster.worker.slot_mapper import SlotMapper
from cisa.config import Config, Incidents
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.daemon.state.validation import validate_sources
from cisa.incidents.database import Database
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.inputs.table.flows import Events
from cisa.records import DAY, SECOND, concatenate_rows, create_empty_records
from tests.cluster.support import generate_connections
from tests.outputs.factories import build_finding


def create_member(session="session"):
    return SimpleNamespace(name="name", session=session, lost=Counter(), rejected=Rejections())


def create_outbox():
    return Outbox(SimpleNamespace(call_soon=lambda _callback: None), 1 << 30)


def create_pipeline():
    return Pipeline(Config(), AlgorithmSet(Config(), Budget(32 * MIB)))


def publish_batches(*batches):
    """Send `batches` through a `Sender`, and return the messages as (partition, sequence, part)."""
    member = create_member()
    outbox = create_outbox()
    sender = Sender(member, outbox)
    sender.add_input("input", supports_backpressure=True)
    for records in batches:
        sender.publish_batch(Events(records, create_empty_records()), 0, 1, 0)
        sender.send_all()
    messages = [pair for batch in outbox.get_unsent_batches() for pair in batch.messages.items()]
    return [
        (int(subject.split(".")[2]), index, decode_message(data, BatchPart))
        for index, (subject, data) in enumerate(messages, 1)
    ]


def read_stream(assembler, stream, rng, stop_after=None):
    """Deliver the messages after the assembler's cursors, interleaving the partitions at random."""
    queues = [[] for _ in range(16)]
    for partition, sequence, part in stream:
        if sequence > assembler.get_received_sequence(partition):
            queues[partition].append((partition, sequence, part))
    for partition, queue in enumerate(queues):
        assembler.set_pending_count(partition, len(queue))
    assembler.is_connected = True
    consumed = []
    while any(queues) and (stop_after is None or len(consumed) < stop_after):
        queue = rng.choice([queue for queue in queues if queue])
        partition, sequence, part = queue.pop(0)
        validate_part(part, partition)
        assembler.add_delivery(partition, Delivery(b"", sequence, 0, 0, len(queue)), part, PRESENT)
        while batches := assembler.dequeue_batches(supports_backpressure=True):
            consumed += [unpack_records(batch.parts, 0) for batch in batches]
    return consumed


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.integers(0, 8), st.integers(0, 99))
def test_batches_arrive_complete_in_order_and_once_despite_duplicates_and_a_restart(sizes, stop_after, seed):
    batches = [generate_connections(size, index) for index, size in enumerate(sizes)]
    rng = random.Random(seed)
    stream = publish_batches(*batches)
    duplicates = [
        (partition, len(stream) + index, part) for index, (partition, _, part) in enumerate(stream[-5:], 1)
    ]
    first = BatchAssembler(ALL_PARTITIONS)
    second = BatchAssembler(ALL_PARTITIONS)
    consumed = read_stream(first, stream + duplicates, rng, stop_after)
    for partition, cursor in first.get_cursors().items():
        second.restore_cursor(partition, cursor)
    consumed += read_stream(second, stream + duplicates, rng)
    assert [batch.tobytes() for batch in consumed] == [batch.tobytes() for batch in batches]
    assert first.lost_count == second.lost_count == 0


def test_connections_dropped_by_a_full_stream_are_counted():
    stream = publish_batches(generate_connections(300), generate_connections(500, 1))
    assembler = BatchAssembler(ALL_PARTITIONS)
    assert [len(batch) for batch in read_stream(assembler, stream[16:], random.Random(0))] == [500]
    assert assembler.lost_count == 300


def test_incomplete_batch_is_released_after_the_timeout(monkeypatch):
    assembler = BatchAssembler(ALL_PARTITIONS)
    assert read_stream(assembler, publish_batches(generate_connections(300))[:8], random.Random(0)) == []
    monkeypatch.setattr(assembler_module, "BATCH_TIMEOUT_SECONDS", 0)
    assert len(assembler.dequeue_batches(supports_backpressure=True)[0].parts) == 8


def test_large_batch_of_one_source_is_split_to_fit_in_messages():
    records = generate_connections(70_000)
    records["src_hi"] = 5
    stream = publish_batches(records)
    assert max(len(part.cells) for _, _, part in stream) < MAX_MESSAGE_BYTES
    assert (
        concatenate_rows(read_stream(BatchAssembler(ALL_PARTITIONS), stream, random.Random(0))).tobytes()
        == records.tobytes()
    )


def test_real_time_inputs_share_a_timeline():
    part = publish_batches(generate_connections(1))[0][2]
    part.clock = 1000 * DAY
    names = [get_timeline_name(part, part.clock / SECOND + skew, DAY) for skew in (-5, 5, 7200)]
    assert names == [PRESENT, PRESENT, "name/input"]


def test_global_slots_are_unique_and_released_with_their_worker():
    mapper = SlotMapper(5)
    mapper.register_worker("low", 1)
    mapper.register_worker("high", 2)
    low = mapper.assign_slots("low", np.array([0, 1, 19])).tolist()
    high = mapper.assign_slots("high", np.array([0, 1, 19])).tolist()
    assert sorted(low + high) == [-1, 0, 1, 2, 3, 4]
    assert mapper.release_slots("low", np.array([1, 7, 5000])).tolist() == low[1:2]
    assert mapper.assign_slots("high", np.array([19, 0, 1 << 28])).tolist() == [low[1], high[0], -1]
    assert sorted(mapper.register_worker("replacement", 1)) == [low[0], low[2]]


@pytest.fixture
def saved_sources():
    records = generate_connections(9000)
    records["marks"] = 0
    # One source has enough targets for a sketch.
    records["src_hi"][:6000] = 1
    records["src_lo"][:6000] = 1
    records["src_hi"][6000:] %= 50
    pipeline = create_pipeline()
    pipeline.bus.publish(Connections(records, 0))
    pipeline.run_until_idle()
    return pipeline.save_sources(0, pipeline.budget.source_capacity)


def test_checkpoint_splits_by_partition_without_loss(saved_sources):
    assert len(saved_sources["sketches"]) == 1
    pipeline = create_pipeline()
    for partition, tables in split_by_partition(saved_sources):
        validate_sources(tables)
        assert set(compute_partitions(tables["sources"]["hi"], tables["sources"]["lo"])) == {partition}
        pipeline.restore_sources(tables)
    merged = pipeline.save_sources(0, pipeline.budget.source_capacity)
    for key in ("sources", "contacts"):
        assert sorted(merged[key].tolist()) == sorted(saved_sources[key].tolist())


def test_checkpoint_with_inconsistent_row_counts_is_rejected(saved_sources):
    saved_sources["windows"]["targets"][0] += 1
    with pytest.raises(ValueError, match=r"lengths|row counts"):
        validate_sources(saved_sources)


def test_report_carries_severity_and_withdrawal():
    outbox = create_outbox()
    reporter = Reporter(create_member(), ALL_PARTITIONS, outbox, list)
    findings = [build_finding(severity="high"), build_finding(label="normal", withdrawn=True)]
    for finding in findings:
        reporter.add_finding(finding)
    reporter.send_reports()
    [batch] = outbox.get_unsent_batches()
    assert read_report(*batch.messages.values(), pytest.fail)[1] == findings


def test_replacement_worker_that_rereads_the_stream_causes_no_duplicate_alert(tmp_path):
    bus = Bus()
    changes = []
    IncidentTracker(bus, IncidentSettings.from_config(Config()))
    database = Database(tmp_path / "incidents.db", Incidents())
    subscribe_to_incidents(bus, database.record_change)
    subscribe_to_incidents(bus, lambda _incident, change: changes.append(change))
    source = ReportSource(bus, create_member(), Event())
    for session in ("killed", "replacement"):
        member = create_member(session)
        outbox = create_outbox()
        reporter = Reporter(member, ALL_PARTITIONS, outbox, lambda: [30 * DAY])
        for day in (1, 10, 20):
            times = {"first_seen": day * DAY, "last_seen": day * DAY + 1}
            reporter.add_finding(
                Finding(subject="192.0.2.1", label="ip_scan", reason="", confidence=1, **times)
            )
        reporter.send_reports()
        for batch in outbox.get_unsent_batches() * 2:  # the server's acknowledgement was lost
            source.enqueue_report(
                Delivery(*batch.messages.values(), source.received_sequence + 1, 0, 0, 0), ""
            )
        while source.has_batch:
            source.start_batch(float("inf"), DegradationLevel.FULL, None)
        source.publish_tick()
        bus.deliver_messages()
        database.flush()
    database.close()
    assert Counter(changes) == {"opened": 3, "closed": 3}


def test_another_clock_does_not_close_an_incident_in_the_backlog_of_a_worker():
    bus = Bus()
    tracker = IncidentTracker(bus, IncidentSettings.from_config(Config()))
    source = ReportSource(bus, create_member(), Event())
    member = create_member()
    outbox = create_outbox()
    finding = build_finding()
    clocks = [finding.last_seen - DAY // 8, finding.last_seen + DAY // 2]
    backlogs = [(clocks[0], finding.last_seen)]
    reporter = Reporter(member, ALL_PARTITIONS, outbox, clocks.copy, backlogs.copy)

    def count_open_after_report():
        reporter.send_reports()
        batch = outbox.get_unsent_batches()[-1]
        source.enqueue_report(Delivery(*batch.messages.values(), source.received_sequence + 1, 0, 0, 0), "")
        source.start_batch(float("inf"), DegradationLevel.FULL, None)
        source.publish_tick()
        bus.deliver_messages()
        return sum(tracker.open_counts.values())

    reporter.add_finding(finding)
    assert count_open_after_report() == 1
    clocks[0] = finding.last_seen + DAY // 8
    backlogs.clear()
    assert count_open_after_report() == 0


@pytest.mark.parametrize(
    ("backlog_mib", "consumer_count", "expected"),
    [(10, 16, True), (100, 16, False), (100, 0, True), (600, 0, False)],
)
def test_files_pause_for_slow_workers_or_a_half_full_stream(backlog_mib, consumer_count, expected):
    state = SimpleNamespace(bytes=backlog_mib * MIB, messages=backlog_mib, last_seq=backlog_mib)
    stream = SimpleNamespace(state=state, config=SimpleNamespace(max_bytes=1024 * MIB))
    consumers = [
        SimpleNamespace(name=str(partition), num_pending=1, delivered=SimpleNamespace(stream_seq=0))
        for partition in range(consumer_count)
    ]
    assert (FilePacer().compute_byte_allowance(stream, consumers) > 0) == expected
