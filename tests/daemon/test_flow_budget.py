"""The flow tables of a daemon's inputs follow its memory budget."""

from threading import Event

from cisa.actors.budget import MIB, Budget
from cisa.config import Config, Input
from cisa.daemon.feeds import create_live_inputs, open_feeds
from tests.daemon.harness import SchedulerHarness


def test_flow_capacity_comes_from_the_budget_that_the_other_tables_use(tmp_path):
    config = Config(inputs=[Input(follow=str(tmp_path / "ufw.log"))])
    budget = Budget(2 * MIB)
    pipeline = SchedulerHarness().workload.pipeline
    [live_input] = create_live_inputs(config, open_feeds(config, {}), pipeline, Event(), budget)
    [timeline] = live_input.timelines
    assert len(timeline.tracker.table._flows) == budget.flow_capacity
