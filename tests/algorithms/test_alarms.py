"""Behaviour common to all anomaly models: calibration, alarms, and the priority boost for near misses."""

import numpy as np
import pytest

from cisa.actors.sources import BOOST_DURATION, BOOST_PRIORITY
from cisa.algorithms.anomalies.alarms import AlarmTracker
from cisa.bus.messages import Attention
from cisa.daemon.scheduling.degradation import MIN_PRIORITIES
from cisa.errors import CisaError
from cisa.learning.anomalies.calibration import Calibration
from cisa.records import DAY, Outcome
from tests.actors.test_protocol import START_TIME, PipelineHarness, build_connections

UNIFORM_CALIBRATION = Calibration.from_scores(np.arange(1, 1000.0), 0.01)


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.2])
def test_new_normal_scores_exceed_the_threshold_at_the_configured_rate(rate):
    held_out_scores, new_scores = np.random.default_rng(0).lognormal(size=(2, 300_000))
    threshold = Calibration.from_scores(held_out_scores, rate).threshold
    assert (new_scores > threshold).mean() == pytest.approx(rate, rel=0.15)


def test_tied_scores_do_not_exceed_the_threshold():
    assert Calibration.from_scores(np.repeat([1.0, 2.0], 500), 0.1).threshold == 2


def test_threshold_is_the_maximum_score_if_the_sample_is_too_small_for_the_rate():
    assert Calibration.from_scores(np.arange(30.0), 0.0001).threshold == 29


def test_calibration_rejects_too_few_scores():
    with pytest.raises(CisaError, match="5 normal records are too few"):
        Calibration.from_scores(np.array([1, 2, 3, 4, 5, np.nan]), 0.01)


@pytest.mark.parametrize(("rate", "expected_sources"), [(None, [1]), (0.04, [1, 2])])
def test_alarm_creates_a_finding_and_near_miss_only_boosts_priority(rate, expected_sources):
    tracker = AlarmTracker(UNIFORM_CALIBRATION, rate, DAY)
    records = build_connections([(source, 80, Outcome.ACCEPTED) for source in (1, 2, 3, 4)]).records
    (boost,) = tracker.add_scores(records, np.array([995, 970, 500, np.nan]), lambda row: f"is number {row}")
    findings = tracker.collect_findings(START_TIME, True)
    assert boost.records.tolist() == records[:2].tolist()
    assert [finding.subject for finding in findings] == [f"203.0.113.{source}" for source in expected_sources]
    assert "the strangest is number 0 (score 995.00, threshold 9" in findings[0].reason


def test_boosted_source_gets_expensive_features_under_load_until_the_boost_expires():
    harness = PipelineHarness()
    rows = harness.pipeline.sources.table.rows
    queue = harness.pipeline.data_manager.queue
    harness.apply_action([(source, port, Outcome.ACCEPTED) for source in (1, 2) for port in range(1, 11)])
    harness.run_to_completion()
    queue.min_priority = MIN_PRIORITIES[-1]
    harness.apply_action([(source, port, Outcome.ACCEPTED) for source in (1, 2) for port in range(11, 41)])
    harness.run_to_completion()
    assert queue.get_depth(4) == 2

    boosted_records = build_connections([(2, 80, Outcome.ACCEPTED), (9, 80, Outcome.ACCEPTED)]).records
    harness.bus.publish(Attention(boosted_records))
    harness.run_to_completion()
    assert queue.get_depth(4) == 1
    other_row, boosted_row = (rows[harness.get_slot(source)] for source in (1, 2))
    assert (
        other_row["priority"] < MIN_PRIORITIES[-1] < boosted_row["priority"] == pytest.approx(BOOST_PRIORITY)
    )

    harness.apply_action([(2, 41, Outcome.ACCEPTED)], START_TIME + BOOST_DURATION)
    harness.run_to_completion(START_TIME + BOOST_DURATION)
    assert boosted_row["priority"] < MIN_PRIORITIES[-1]
