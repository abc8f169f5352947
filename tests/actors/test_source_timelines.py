"""A timeline does not expire the evidence that another timeline has about the same source."""

import pytest

from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.budget import MIB, Budget
from cisa.actors.pipeline import Pipeline
from cisa.addresses import split_address
from cisa.config import Config
from cisa.records import DAY, HOUR, SECOND, Outcome
from tests.actors.test_protocol import FIRST_SOURCE, START_TIME, build_attempts, build_connections

SCANNED_PORTS = range(1, 31)
SKEWS = [6 * HOUR, 23 * HOUR, 30 * HOUR, 400 * DAY, -6 * HOUR, -400 * DAY]


def create_pipeline():
    config = Config(window_hours=24)
    return Pipeline(config, AlgorithmSet(config, Budget(8 * MIB)))


def publish_attempts(pipeline, ports, input_id, time):
    connections = build_connections(build_attempts(1, ports, Outcome.DROPPED), time)
    connections.records["input"] = input_id
    pipeline.bus.publish(connections)
    pipeline.run_until_idle()


def publish_ticks(pipeline, now, skew):
    for input_id, clock in [(1, now + skew), (0, now)] * 2:
        pipeline.publish_tick(input_id, clock)
        pipeline.run_until_idle()


def get_ports(pipeline):
    slot = pipeline.sources.table.find_slot(*split_address(FIRST_SOURCE), False)
    return set() if slot is None else set(pipeline.save_sources(slot, 1)["contacts"]["port"].tolist())


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("is_skewed_first", [False, True])
def test_evidence_lasts_for_the_window_of_its_own_timeline(skew, is_skewed_first):
    pipeline = create_pipeline()
    if is_skewed_first:
        publish_attempts(pipeline, [443], 1, START_TIME + skew)
    publish_attempts(pipeline, SCANNED_PORTS, 0, START_TIME)
    publish_attempts(pipeline, [443], 1, START_TIME + skew + SECOND)
    publish_ticks(pipeline, START_TIME + 23 * HOUR, skew)
    assert get_ports(pipeline) >= set(SCANNED_PORTS)
    publish_ticks(pipeline, START_TIME + 2 * DAY, skew)
    assert not len(pipeline.sources.table)


def test_inputs_whose_clocks_agree_share_one_window():
    pipeline = create_pipeline()
    for port in SCANNED_PORTS:
        publish_attempts(pipeline, [port], port % 2, START_TIME + port * SECOND)
    assert get_ports(pipeline) == set(SCANNED_PORTS)


def test_source_leaves_a_timeline_that_has_stopped():
    pipeline = create_pipeline()
    publish_attempts(pipeline, [443], 1, START_TIME)
    for port in range(1, 6):
        publish_attempts(pipeline, [port], 0, START_TIME + port * 20 * HOUR)
    pipeline.publish_tick(0, START_TIME + 100 * HOUR)
    pipeline.run_until_idle()
    assert get_ports(pipeline) == {4, 5}


def test_checkpoint_restores_the_window_of_each_timeline():
    pipeline = create_pipeline()
    publish_attempts(pipeline, [443], 1, START_TIME + 400 * DAY)
    publish_attempts(pipeline, SCANNED_PORTS, 0, START_TIME)
    restored = create_pipeline()
    restored.restore_sources(pipeline.save_sources(0, 10))
    assert len(restored.sources.table) == 2
    assert get_ports(restored) == set(SCANNED_PORTS)
