"""The live schedule of the source actors and the data manager.

Each cycle serves every level-1 request. The deeper levels get the remaining time, or a reserved fraction
of it while input is waiting.
"""

from collections.abc import Sequence

from cisa.actors.algorithm_actor import AlgorithmActor
from cisa.actors.pipeline import Pipeline
from cisa.actors.publisher import InputBacklogs
from cisa.bus.messages import LEVELS, PRIMARY_INDEX, ClassificationResult, InputClocks
from cisa.daemon.scheduling.algorithm_thread import AlgorithmThread
from cisa.daemon.scheduling.clock import SYSTEM_CLOCK, Clock
from cisa.daemon.scheduling.degradation import MIN_PRIORITIES, DegradationLevel
from cisa.daemon.scheduling.live_input import BatchSource
from cisa.daemon.scheduling.scheduler import Signals, Workload, has_live_input
from cisa.history.recorder import Recorder
from cisa.monitoring.lag import LagMeter

MAX_SERVICE_SECONDS = 0.05
DEEP_FEATURE_FRACTION = 0.3  # of the time spent on input
DEGRADED_UPDATE_INTERVAL_SECONDS = 2.0  # between updates of optional algorithms
MAX_FILE_DELAY_SECONDS = 1.0  # a file waits this long for the actors to catch up
CONTACTS_REFRESHED_PER_SECOND = 100_000
MIN_TICK_INTERVAL_SECONDS = 1.0
MAX_TICK_INTERVAL_SECONDS = 10.0
MIN_HEAVY_ATTEMPTS = 1000
MAX_HEAVY_SOURCES = 1024


class ActorWorkload(Workload):
    def __init__(
        self,
        pipeline: Pipeline,
        threads: Sequence[AlgorithmThread],
        sources: Sequence[BatchSource],
        signals: Signals,
        *,
        update_interval: float = 0.0,
        recorder: Recorder | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Schedule `pipeline`, whose algorithms run in `threads`.

        `update_interval` is the number of seconds between updates of optional algorithms at full precision.
        Files are read no faster than `recorder` stores their connections.
        """
        self.pipeline = pipeline
        self.threads = threads
        self.lag = LagMeter()
        self.stall_seconds = pipeline.config.stall_seconds
        self._sources = sources
        self._signals = signals
        self._update_interval = update_interval
        self._recorder = recorder
        self._clock = clock
        self._requests = pipeline.data_manager.queue
        self._level = DegradationLevel.FULL
        self._may_read_files = True
        self._last_file_read_time = 0.0
        self._last_tick_time = 0.0
        self._last_full_tick_time = 0.0
        self._last_optional_update_time = 0.0
        pipeline.bus.subscribe(ClassificationResult, self._measure_lag)

    def add_observer(self, actor: AlgorithmActor) -> None:
        """Start a thread for `actor`, which classifies no sources. Call it in the scheduler's thread."""
        thread = AlgorithmThread(actor, self.pipeline.bus, self._signals.wake, self._clock)
        self.threads = [*self.threads, thread]
        self.pipeline.algorithm_actors.append(actor)
        self.pipeline.subscribe_actor(actor, thread)

    def remove_observer(self, thread: AlgorithmThread) -> None:
        """Undo `add_observer`. Call it in the scheduler's thread."""
        self.pipeline.bus.unsubscribe_handler(thread)
        self.pipeline.algorithm_actors.remove(thread.actor)
        self.threads = [other for other in self.threads if other is not thread]
        thread.stop_thread()

    def start_cycle(self, now: float) -> None:
        is_ready = self.is_idle() and not self._is_history_behind()
        self._may_read_files = is_ready or now - self._last_file_read_time > MAX_FILE_DELAY_SECONDS
        if self._may_read_files:
            self._last_file_read_time = now

    def may_read_files(self) -> bool:
        return self._may_read_files

    def is_ready_for_files(self) -> bool:
        return self._is_first_level_idle() and not self._is_history_behind()

    def _is_history_behind(self) -> bool:
        return self._recorder is not None and self._recorder.should_delay_files()

    def _is_first_level_idle(self) -> bool:
        return not (len(self.pipeline.bus) or self._requests.get_depth(1) or any(map(len, self.threads)))

    def is_idle(self) -> bool:
        return self._is_first_level_idle() and not any(map(self._requests.get_depth, LEVELS))

    def process_input(self, input_seconds: float) -> bool:
        bus = self.pipeline.bus
        delivery_start_time = self._clock.get_time()
        bus.deliver_messages()
        start_time = self._clock.get_time()
        reserved_seconds = DEEP_FEATURE_FRACTION * (input_seconds + start_time - delivery_start_time)
        while has_more_requests := self.pipeline.data_manager.serve_next_batch():
            bus.deliver_messages()
            elapsed = self._clock.get_time() - start_time
            yields_to_input = elapsed >= reserved_seconds and has_live_input(self._sources)
            if (yields_to_input or elapsed >= MAX_SERVICE_SECONDS) and not self._requests.get_depth(1):
                break
        self._send_updates(start_time)
        bus.deliver_messages()
        return has_more_requests or self._requests.get_depth(1) > 0

    def run_periodic_tasks(self, now: float) -> None:
        # A tick refreshes the deep features of every changed source, so a large state ticks less often.
        refresh_seconds = len(self.pipeline.data_manager.windows) / CONTACTS_REFRESHED_PER_SECOND
        interval = min(max(MIN_TICK_INTERVAL_SECONDS, refresh_seconds), MAX_TICK_INTERVAL_SECONDS)
        if now - self._last_tick_time < interval:
            return
        self._last_tick_time = now
        is_full_tick = now - self._last_full_tick_time >= MAX_TICK_INTERVAL_SECONDS
        if is_full_tick:
            self._last_full_tick_time = now
        self.publish_ticks(refresh_busy_sources=is_full_tick)

    def publish_ticks(self, *, refresh_busy_sources: bool = True) -> None:
        """Publish the clock of every input, and deliver the resulting messages."""
        pipeline = self.pipeline
        pipeline.sources.refreshes_busy_sources = refresh_busy_sources
        for source in self._sources:
            source.publish_tick()
        pipeline.bus.deliver_messages()
        pipeline.sources.refreshes_busy_sources = True
        pipeline.bus.publish(InputBacklogs(pipeline.get_backlogs()))
        pipeline.bus.publish(InputClocks(tuple(pipeline.clocks.values())))
        pipeline.bus.deliver_messages()
        if self._level >= DegradationLevel.SKIP_ESTABLISHED:
            self.heavy_sources = pipeline.sources.table.get_heavy_sources(
                MIN_HEAVY_ATTEMPTS, MAX_HEAVY_SOURCES
            )
        self._signals.wake.set()

    def apply_level(self, level: DegradationLevel, now: float) -> None:
        self._level = level
        self._requests.min_priority = MIN_PRIORITIES[level]
        self._requests.combines_deep_levels = level == DegradationLevel.FULL
        for thread in self.threads:
            thread.actor.context.pressure = int(level)
            thread.check_stall(now, self.stall_seconds)

    def _send_updates(self, now: float) -> None:
        is_degraded = self._level != DegradationLevel.FULL
        interval = DEGRADED_UPDATE_INTERVAL_SECONDS if is_degraded else self._update_interval
        includes_optional = now - self._last_optional_update_time >= interval
        if includes_optional:
            self._last_optional_update_time = now
        self.pipeline.sources.send_updates(optional=includes_optional)

    def _measure_lag(self, result: ClassificationResult) -> None:
        if result.classifier_index == PRIMARY_INDEX:
            now = self._clock.get_time()
            self.lag.record_lags(now, now - result.pending_since[result.pending_since > 0])
