"""The scheduler for finite input. It applies backpressure instead of degrading, and serves every request."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from cisa.actors.algorithm_actor import FaultPolicy
from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import Budget
from cisa.actors.pipeline import Pipeline
from cisa.actors.publisher import MIN_TICKS_PER_WINDOW
from cisa.actors.verdict_history import VerdictHistory
from cisa.algorithms.rules import Rules
from cisa.bus.messages import FinalVerdicts, Message, Verdicts
from cisa.compiled.threads import get_thread_count
from cisa.config import Config
from cisa.incidents.suppression import warn_about_unknown_classes
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.inputs.reader import InputStats
from cisa.inputs.table.flows import Events
from cisa.inputs.timelines import InputTimelines, get_timeline_ids
from cisa.offline.observers import ObserverQueue
from cisa.offline.prefetch import prefetch_in_thread
from cisa.offline.report import Report
from cisa.offline.time_jumps import defer_time_jumps
from cisa.offline.verdict_store import ROWS_PER_BATCH
from cisa.records import Records, drop_address_resolution, drop_marked

MIN_CORES_FOR_PARSER_THREAD = 4  # on two cores, a thread apart from the flow table's is slower


def iter_events(
    batches: Iterable[Records],
    config: Config,
    stats: InputStats,
    *,
    needs_end_events: int = 0,
    has_end_deadline: bool = True,
    connections_only: bool = True,
) -> Iterator[tuple[Events, int]]:
    """Yield the connection events of each batch and timeline, with the timeline's clock after that batch.

    With `connections_only`, ARP, neighbour discovery and volume samples are left out.
    """
    timelines = InputTimelines(
        get_timeline_ids(0, 1),  # all files are merged into one input
        Budget.from_config(config).flow_capacity,
        config.answer_seconds,
        stats,
        needs_end_events=needs_end_events,
        has_end_deadline=has_end_deadline,
    )
    for records in batches:
        tracked_records = drop_address_resolution(records) if connections_only else records
        for timeline, events in timelines.track_records(tracked_records):
            if connections_only:
                events = events._replace(outcome_events=drop_marked(events.outcome_events))
            yield events, timeline.tracker.table.clock
    for timeline in timelines:
        yield timeline.tracker.flush(), timeline.tracker.table.clock


class InputFinished(Message, frozen=True):
    """Published after the final tick, while the sources of the last window are still in the table."""


class Analysis:
    """A pipeline, an incident tracker and a report, connected to one bus."""

    def __init__(
        self,
        config: Config,
        *,
        include_all: bool = False,
        history: VerdictHistory | None = None,
        contain_faults: bool = True,
    ) -> None:
        """Create the actors. With `include_all`, the report also collects unreportable sources."""
        policy = FaultPolicy(config.stall_seconds, is_offline=True, contains_faults=contain_faults)
        algorithms = AlgorithmSet(config, policy=policy)
        warn_about_unknown_classes(config.suppress, [actor.algorithm for actor in algorithms.actors])
        self._observers = ObserverQueue(algorithms)
        self.pipeline = Pipeline(config, algorithms, mailboxes=self._observers.mailboxes, history=history)
        self.pipeline.data_manager.queue.combines_deep_levels = True
        bus = self.pipeline.bus
        self.tracker = IncidentTracker(bus, IncidentSettings.from_config(config))
        self.report = Report(self.pipeline.classifiers, self.tracker.settings.geoip)
        self.summaries: dict[str, dict[str, Any]] = {}  # the result of `monitor`, by algorithm name
        self._include_all = include_all
        subscribe_to_incidents(bus, self.report.add_incident)
        bus.subscribe(Verdicts, self.report.add_verdicts)
        bus.subscribe(FinalVerdicts, self._add_final_verdicts)
        if not include_all:
            self.pipeline.sources.final_verdict_filter = self.report.match_candidates
        if not include_all and history is None and len(algorithms.classifiers.entries) == 1:
            # Only reportable verdicts of the rules are visible, and deep features cannot make the others so.
            rules = cast(Rules, algorithms.classifiers.primary.actor.algorithm)
            self.pipeline.sources.min_deep_unproven = rules.min_reportable_targets

    def run(self, batches: Iterable[Records], stats: InputStats) -> None:
        """Process all of `batches`, leaving the results in `report` and `summaries`."""
        clock = self._publish_batches(batches, stats)
        self._publish_final_ticks(clock)
        self.tracker.expire_all_incidents(self.pipeline.get_read_clocks())
        self.summaries = {actor.name: actor.get_summary() for actor in self.pipeline.algorithm_actors}
        self.pipeline.bus.publish(InputFinished())
        self.pipeline.bus.deliver_messages()
        if self._include_all:
            self.pipeline.sources.remove_all_sources()
            self._run_until_idle()
        else:
            self._update_tracked_sources()

    def _run_until_idle(self) -> None:
        self._observers.run_until_idle(self.pipeline)

    def _update_tracked_sources(self) -> None:
        queries = self.pipeline.queries
        for start in range(0, queries.used_slot_count, ROWS_PER_BATCH):
            slots = np.arange(start, min(start + ROWS_PER_BATCH, queries.used_slot_count))
            self.report.update_verdicts(queries.get_verdicts(self.pipeline.sources.select_final_slots(slots)))

    def _publish_batches(self, batches: Iterable[Records], stats: InputStats) -> int:
        """Run the pipeline on each batch, and return the input's clock after the last."""
        pipeline = self.pipeline
        if get_thread_count() >= MIN_CORES_FOR_PARSER_THREAD:
            batches = prefetch_in_thread(batches)
        event_batches = iter_events(
            defer_time_jumps(batches, pipeline.window // MIN_TICKS_PER_WINDOW),
            pipeline.config,
            stats,
            needs_end_events=pipeline.needs_end_events,
            connections_only=False,
        )
        clock = 0
        for events, clock in prefetch_in_thread(event_batches):
            input_id = int(events.outcome_events["input"][:1].max(initial=0))  # unused without outcome events
            for _ in pipeline.publish_batch(events, input_id, clock):
                self._run_until_idle()
            self._run_until_idle()
        return clock

    def _publish_final_ticks(self, clock: int) -> None:
        """Refresh the features of every source with one tick, so that the final tick sees current values."""
        last_ticks = dict(self.pipeline.clocks) or {0: clock}
        for input_id, last_tick in last_ticks.items():
            self.pipeline.publish_tick(input_id, last_tick)
        self._run_until_idle()
        for number, (input_id, last_tick) in enumerate(last_ticks.items(), 1):
            self.pipeline.publish_tick(input_id, last_tick, final=number == len(last_ticks))
        self._run_until_idle()

    def _add_final_verdicts(self, message: FinalVerdicts) -> None:
        """Record removed sources. A listed source's later activity counts even if it was not reportable."""
        if self._include_all:
            self.report.add_verdicts(message.verdicts)
        else:
            self.report.update_verdicts(message.verdicts)
