"""The status of inputs and actors. It reads counters without waiting, so that it answers under any load."""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from cisa import __version__
from cisa.daemon.process import Process
from cisa.daemon.scheduling.actor_workload import ActorWorkload
from cisa.daemon.scheduling.algorithm_thread import AlgorithmThread
from cisa.daemon.scheduling.degradation import DegradationLevel
from cisa.daemon.scheduling.live_input import LiveInput
from cisa.daemon.state.checkpoints import Checkpointer
from cisa.monitoring.status import AlgorithmStatus, InputStatus, SenderStatus, Status
from cisa.records import SECOND, Array

MAX_LISTED_SENDERS = 256  # per input


def build_process_status(
    process: Process, checkpointer: Checkpointer, level: DegradationLevel, inputs: Sequence[LiveInput]
) -> Status:
    now = time.monotonic()
    timelines = [timeline for live_input in inputs for timeline in live_input.timelines]
    return Status(
        version=__version__,
        uptime_seconds=round(now - process.start_time, 3),
        degradation=int(level),
        degradation_name=level.name.lower(),
        queues={"sources": sum(live_input.reader.queued_count for live_input in inputs)},
        evictions={"flows": sum(timeline.tracker.table.early_eviction_count for timeline in timelines)},
        inputs=[_build_input_status(live_input, now) for live_input in inputs],
        storage_failures={"checkpoint": checkpointer.failure_count},
        last_checkpoint=checkpointer.last_save_time,
        reloads=dict(process.reload_counts),
    )


def build_actor_status(
    process: Process,
    checkpointer: Checkpointer,
    level: DegradationLevel,
    inputs: Sequence[LiveInput],
    workload: ActorWorkload,
) -> Status:
    """Extend the process status with the counters of the sources, the data manager and the algorithms."""
    status = build_process_status(process, checkpointer, level, inputs)
    pipeline = workload.pipeline
    counts = pipeline.queries.count_sources()
    feature_failures = pipeline.data_manager.feature_failures
    return replace(
        status,
        lag_seconds=round(workload.lag.get_recent_max(time.monotonic()), 4),
        lag_counts=workload.lag.counts.tolist(),
        lag_total_seconds=workload.lag.total_seconds,
        sources_by_level=counts.by_level,
        sources_by_class=counts.by_class,
        source_capacity=pipeline.budget.source_capacity,
        queues={
            **status.queues,
            "data_manager": pipeline.queries.count_queued_requests(),
            **{f"algorithm:{thread.actor.name}": len(thread) for thread in workload.threads},
        },
        evictions=pipeline.queries.count_evictions() | status.evictions,
        algorithms=[_build_algorithm_status(thread, feature_failures) for thread in workload.threads],
    )


def _build_input_status(live_input: LiveInput, now: float) -> InputStatus:
    stats = live_input.feed.stats
    reader = live_input.reader
    # Copies, since the feed's thread updates these counters.
    rejected = dict(stats.rejected)
    lost = dict(stats.lost)
    senders = live_input.timelines.sender_clocks.get_senders()
    return InputStatus(
        name=live_input.feed.name,
        received=stats.read + stats.ignored + sum(rejected.values()) + sum(lost.values()),
        processed=live_input.processed_count + stats.ignored,
        ignored=stats.ignored,
        queued=reader.queued_count,
        shed={
            "input": lost,
            "queue": {"overload": reader.dropped_count},
            "flows": reader.load_shedder.shed_counts,
        },
        rejected=rejected,
        failures=reader.failure_count,
        silent_seconds=round(now - reader.last_arrival, 3),
        skew_seconds=round(live_input.skew_seconds, 3),
        one_way=any(timeline.tracker.table.is_one_way for timeline in live_input.timelines),
        sender_count=len(senders),
        senders=_build_sender_statuses(live_input, senders),
        warnings=list(stats.warnings),
    )


def _build_sender_statuses(live_input: LiveInput, senders: Array) -> list[SenderStatus]:
    order = senders["skew"].argsort()
    side_count = MAX_LISTED_SENDERS // 2
    listed_senders = senders[np.delete(order, slice(side_count, -side_count))]
    return [
        SenderStatus(live_input.get_sender_name(key), round(skew / SECOND, 3), timeline)
        for key, skew, timeline in listed_senders[["key", "skew", "timeline"]].tolist()
    ]


def _build_algorithm_status(thread: AlgorithmThread, feature_failures: Counter[str]) -> AlgorithmStatus:
    actor = thread.actor
    failures = actor.failure_count + sum(
        feature_failures[getattr(feature, "name", "")] for feature in actor.algorithm.features
    )
    return AlgorithmStatus(
        name=actor.name,
        running=not (thread.is_disabled or actor.is_disabled),
        failures=failures,
        stalls=thread.stall_count + actor.stall_count,
        skipped_connections=thread.skipped_count,
        last_failure=actor.last_failure,
    )
