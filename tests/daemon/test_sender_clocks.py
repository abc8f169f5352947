"""A live input whose senders have different clocks, in a single process and in a cluster's sensor."""

import time
from threading import Event

import pytest

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.bus.messages import InputClocks
from cisa.cluster.nats.schema import BatchPart, decode_message
from cisa.cluster.sensor.sender import Sender
from cisa.cluster.worker.clocks import PRESENT, get_timeline_name
from cisa.config import Config
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.daemon.scheduling.feed_reader import FeedReader
from cisa.daemon.scheduling.live_input import LiveInput
from cisa.daemon.scheduling.scheduler import LiveScheduler, Signals, Workload
from cisa.daemon.state import checkpoint_file
from cisa.daemon.state.checkpoints import restore_inputs
from cisa.daemon.state.validation import CHECKS
from cisa.daemon.status import _build_input_status
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.inputs.feeds.stream import TextStream
from cisa.inputs.formats import Formats
from cisa.inputs.reader import InputStats
from cisa.inputs.timelines import get_timeline_ids
from cisa.records import DAY, SECOND, Outcome, RecordType
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.cluster.test_delivery import create_member, create_outbox
from tests.daemon.harness import ManualClock
from tests.support import build_records, format_port_scan_log

SCANNER_ADDRESS = "198.51.100.66"
HOUR_SECONDS = 3600
DAY_SECONDS = 24 * HOUR_SECONDS


class TextFeed:
    """A feed whose next batch is `text`."""

    name = "syslog:test"

    def __init__(self, supports_backpressure):
        self.supports_backpressure = supports_backpressure
        self.stats = InputStats()
        self.text = ""
        self._stream = TextStream(lambda: Formats().create_text_reader(time.time()), self.stats)

    def poll_batch(self, timeout):
        return self._stream.parse_chunk(self.text.encode())

    def get_position(self):
        return None


def create_input(publisher, input_index=0, input_count=1, *, supports_backpressure=False):
    reader = FeedReader(TextFeed(supports_backpressure), Event())
    return LiveInput(get_timeline_ids(input_index, input_count), reader, publisher, 1024, 3)


def create_pipeline():
    return Pipeline(Config(), AlgorithmSet(Config(), Budget(8 * MIB)))


def create_sender():
    outbox = create_outbox()
    sender = Sender(create_member(), outbox)
    sender.add_input("syslog", supports_backpressure=False)
    return sender, outbox


def format_scan(host, skew, ports, source=SCANNER_ADDRESS):
    start = time.time() - BASE_TIME_SECONDS + skew
    return format_port_scan_log(source, ports, start).replace(" gate ", f" {host} ")


def send_text(live_input, text, pipeline=None):
    """Process `text` as one batch, followed by a tick."""
    live_input.feed.text = text
    live_input.reader._poll_feed(Event())
    live_input.start_batch(0, DegradationLevel.FULL, Workload.heavy_sources)
    while live_input.remaining_steps:
        live_input.run_step()
        if pipeline:
            pipeline.run_until_idle()
    live_input.publish_tick()
    if pipeline:
        pipeline.run_until_idle()
        pipeline.bus.publish(InputClocks(tuple(pipeline.clocks.values())))
        pipeline.run_until_idle()


@pytest.mark.parametrize(
    ("scan_skew", "other_skew"),
    [(0, 2 * HOUR_SECONDS), (0, 2 * DAY_SECONDS), (-2 * DAY_SECONDS, 0), (400 * DAY_SECONDS, 0)],
)
@pytest.mark.parametrize("is_other_first", [False, True])
def test_scan_is_found_and_stays_open_despite_another_clock(scan_skew, other_skew, is_other_first):
    pipeline = create_pipeline()
    IncidentTracker(pipeline.bus, IncidentSettings.from_config(Config()))
    changes = []
    subscribe_to_incidents(
        pipeline.bus, lambda incident, change: changes.append((incident.finding.subject, change))
    )
    live_input = create_input(pipeline)
    for port in range(100, 116):
        texts = [
            format_scan("gate", scan_skew, [port]),
            format_scan("other", other_skew, [80] * 6, "203.0.113.9"),
        ]
        for text in reversed(texts) if is_other_first else texts:
            send_text(live_input, text, pipeline)
    assert [pair for pair in changes if pair[1] in ("opened", "closed")] == [(SCANNER_ADDRESS, "opened")]


def test_status_has_the_skew_of_each_sender():
    live_input = create_input(create_sender()[0])
    send_text(live_input, format_scan("fast", 2 * HOUR_SECONDS, [1]) + format_scan("slow", -DAY_SECONDS, [2]))
    status = _build_input_status(live_input, time.monotonic())
    senders = [
        (sender.name, round(sender.skew_seconds / HOUR_SECONDS), sender.timeline) for sender in status.senders
    ]
    assert senders == [("slow", -24, 1), ("fast", 2, 0)]
    assert any("timestamps of fast are 2.0 hours ahead" in warning for warning in status.warnings)


def test_sensor_sends_each_timeline_with_its_own_clock():
    sender, outbox = create_sender()
    send_text(
        create_input(sender), format_scan("gate", 0, range(1, 9)) + format_scan("other", 7200, range(1, 9))
    )
    sender.send_all()
    parts = [
        decode_message(data, BatchPart)
        for batch in outbox.get_unsent_batches()
        for data in batch.messages.values()
    ]
    skews = {
        get_timeline_name(part, time.time(), DAY).rpartition("/")[2]: round(
            (part.clock / SECOND - time.time()) / HOUR_SECONDS
        )
        for part in parts
    }
    assert skews == {PRESENT: 0, "syslog#1": 2}


def test_timelines_are_restored_when_the_inputs_are_renumbered(tmp_path):
    original = create_input(create_sender()[0])
    send_text(original, format_scan("gate", 0, [1]) + format_scan("other", -7200, [2]))
    state = original.save_state()
    CHECKS["inputs"]([state])
    with checkpoint_file.write_checkpoint(tmp_path / "checkpoint") as add_part:
        add_part("inputs", [state])
    pipeline = create_pipeline()
    restored = create_input(pipeline, 1, 3)
    assert restore_inputs(tmp_path / "checkpoint", [restored])[:3].tolist() == [1, 4, 0]
    clocks = [timeline.tracker.table.clock for timeline in restored.timelines]
    assert clocks == [timeline.tracker.table.clock for timeline in original.timelines]
    send_text(restored, format_scan("other", -7200, [3]), pipeline)
    assert sorted(restored.timelines.sender_clocks.get_senders()["timeline"]) == [0, 1]
    assert len(list(restored.timelines)) == 2


class NoAllowanceWorkload(Workload):
    def may_read_files(self):
        return False


@pytest.mark.parametrize("is_paused", [False, True])
def test_idle_file_times_out_its_flows_without_an_allowance(is_paused):
    sender, outbox = create_sender()
    live_input = create_input(sender, supports_backpressure=True)
    unanswered_syn = build_records(format_port_scan_log(SCANNER_ADDRESS, [80]))
    unanswered_syn["form"] = RecordType.PACKET
    unanswered_syn["outcome"] = Outcome.UNKNOWN
    live_input.timelines.track_records(unanswered_syn)
    live_input.reader.drained_seconds = 10
    signals = Signals()
    if is_paused:
        signals.pause_files.set()
    LiveScheduler([live_input], NoAllowanceWorkload(), signals, ManualClock()).run_cycle()
    sender.send_all()
    assert bool(outbox.get_unsent_batches()) == (not is_paused)
