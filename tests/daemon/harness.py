"""A live scheduler that the test advances cycle by cycle, on a clock that never waits."""

from threading import Event

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.actors.verdict_history import VerdictHistory
from cisa.bus.local import Bus
from cisa.bus.messages import Finding
from cisa.config import Config
from cisa.daemon.scheduling.actor_workload import ActorWorkload
from cisa.daemon.scheduling.algorithm_thread import AlgorithmThread
from cisa.daemon.scheduling.clock import Clock
from cisa.daemon.scheduling.live_input import BatchSource
from cisa.daemon.scheduling.scheduler import LiveScheduler, Signals
from cisa.inputs.reader import InputStats
from cisa.inputs.timelines import InputTimelines
from tests.support import TIMEOUT_SECONDS, build_records, format_port_scan_log

SCANNER_ADDRESS = "203.0.113.9"


class ManualClock(Clock):
    """Advances only when the test changes `now`."""

    def __init__(self):
        self.now = 1000.0

    def get_time(self):
        return self.now

    def sleep_for(self, seconds):
        pass

    def wait_for(self, event, timeout):
        pass


class ScanSource(BatchSource):
    """An input whose batches are port scans from `SCANNER_ADDRESS`."""

    def __init__(self, pipeline, clock, *, supports_backpressure):
        super().__init__(supports_backpressure=supports_backpressure)
        self.is_losing_input = False
        self._pipeline = pipeline
        self._clock = clock
        self._timelines = InputTimelines(range(1), 1024, 3, InputStats(), needs_end_events=False)
        self._batches = []

    def enqueue_scan(self, port_count, lag=0.0):
        records = build_records(format_port_scan_log(SCANNER_ADDRESS, range(1, port_count + 1)))
        self._batches.append((records, self._clock.now - lag))

    @property
    def has_batch(self):
        return bool(self._batches)

    def start_batch(self, now, level, heavy_sources):
        if not self._batches:
            return None
        records, ready_time = self._batches.pop(0)
        self.processed_count += len(records)
        ((_, events),) = self._timelines.track_records(records)
        self.remaining_steps = self._pipeline.publish_batch(events, 0, int(records["time"][-1]), ready_time)
        return ready_time

    def publish_tick(self):
        if self.processed_count:
            (timeline,) = self._timelines
            self._pipeline.publish_tick(0, timeline.tracker.table.clock)

    def measure_loss(self, elapsed):
        return self.is_losing_input


class SchedulerHarness:
    def __init__(self, *, supports_backpressure=False, config=None):
        config = config or Config()
        algorithms = AlgorithmSet(config, Budget(8 * MIB))
        bus = Bus()
        self.clock = ManualClock()
        self.signals = Signals()
        self.findings = []
        bus.subscribe(Finding, self.findings.append)
        self.threads = {
            actor.name: AlgorithmThread(actor, bus, self.signals.wake, self.clock)
            for actor in algorithms.actors
        }
        self.pipeline = Pipeline(
            config, algorithms, bus=bus, mailboxes=self.threads, history=VerdictHistory()
        )
        self.source = ScanSource(self.pipeline, self.clock, supports_backpressure=supports_backpressure)
        self.workload = ActorWorkload(
            self.pipeline, list(self.threads.values()), [self.source], self.signals, clock=self.clock
        )
        self.scheduler = LiveScheduler([self.source], self.workload, self.signals, self.clock)

    def run_cycle(self, elapsed=0.0):
        """Advance the clock by `elapsed` seconds, run one cycle, and wait for the algorithm threads."""
        self.clock.now += elapsed
        self.scheduler.run_cycle()
        for thread in self.threads.values():
            if len(thread):
                flush_mailbox(thread)

    def run_until_idle(self):
        """Run enough cycles, each with a tick, for a verdict to reach the deepest feature level."""
        for _ in range(20):
            self.run_cycle(elapsed=1.0)
        for _ in range(20):
            self.run_cycle()

    def run_until_done(self, future):
        """Run cycles until `future`, whose thread submits calls to the scheduler, has a result."""
        while not future.done():
            self.run_cycle()
            self.signals.wake.wait(0.01)
        return future.result()

    def get_finding_labels(self):
        return {finding.label for finding in self.findings if finding.subject == SCANNER_ADDRESS}


def flush_mailbox(thread):
    """Wait until `thread` has handled every queued job."""
    thread.submit_call(lambda: None).result(TIMEOUT_SECONDS)


class BlockingCall:
    """A job that occupies an algorithm thread until `release` is set."""

    def __init__(self, thread):
        self.release = Event()
        self._started = Event()
        self.future = thread.submit_call(self._wait_for_release)
        assert self._started.wait(TIMEOUT_SECONDS)

    def _wait_for_release(self):
        try:
            self._started.set()
            self.release.wait(TIMEOUT_SECONDS)
        except SystemExit:
            pass  # raised by `check_stall`; pytest would report it as an unhandled thread exception
