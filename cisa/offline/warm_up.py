"""The later stages of an analysis, which child processes compile while their parent compiles its parser.

They need no parser or flow table themselves, so none waits for another's kernels.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.addresses import split_address
from cisa.algorithms.registry import DEFAULT_ALGORITHMS
from cisa.bus.messages import PRIMARY_NAME, Connections, Tick
from cisa.compiled.cache import miss_handler
from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.inputs.timelines import InputTimelines
from cisa.records import DAY, RECORD, TCP, Outcome, Records
lazy from cisa.compiled.parallel import start_in_background

_BUDGET = Budget(2 * MIB)
_PORT_COUNT = 40


def _build_port_scan(time: int) -> Records:
    records = np.zeros(_PORT_COUNT, RECORD)
    records["time"] = time
    records["src_hi"], records["src_lo"] = split_address("203.0.113.1")
    records["dst_hi"], records["dst_lo"] = split_address("10.0.0.1")
    records["proto"] = TCP
    records["dst_port"] = 1 + np.arange(_PORT_COUNT)
    records["outcome"] = Outcome.DROPPED
    records["count"] = 1
    return records


def _warm_up_tracking() -> None:
    timelines = InputTimelines(range(1), _BUDGET.flow_capacity, 3, InputStats(), needs_end_events=True)
    timelines.track_records(_build_port_scan(DAY))


def _warm_up_sources() -> None:
    """Classify a scanner, purge its window, and remove it."""
    disabled = {name: {"enabled": False} for name in DEFAULT_ALGORITHMS if name != PRIMARY_NAME}
    config = Config(algorithms=disabled)
    pipeline = Pipeline(config, AlgorithmSet(config, _BUDGET))
    for message in (
        Connections(_build_port_scan(DAY), 0.0),
        Connections(_build_port_scan(3 * DAY // 2), 0.0),
        Tick(0, 9 * DAY // 4),
        Tick(0, 4 * DAY),
        Tick(0, 5 * DAY),
    ):
        pipeline.bus.publish(message)
        pipeline.run_until_idle()


def _warm_up_observers() -> None:
    for actor in AlgorithmSet(Config(), _BUDGET).actors:
        if Connections in actor.event_topics:
            actor.handle_message(Connections(_build_port_scan(DAY), 0.0))
            actor.handle_message(Tick(0, DAY, final=True))


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """At the first miss in the kernel cache during the block, start compiling the later stages."""
    steps = [_warm_up_sources, _warm_up_tracking, _warm_up_observers]
    with miss_handler.set(cache(lambda: start_in_background(steps))):
        yield
