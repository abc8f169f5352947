"""`LiveScheduler` with `ActorWorkload`, and reloading, in this process."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cisa.config import Config, parse_networks
from cisa.daemon.reload import reload_actors
from cisa.daemon.scheduling.degradation import MIN_PRIORITIES, DegradationLevel
from cisa.daemon.scheduling.plugin_features import PluginFeatureRunner
from cisa.daemon.scheduling.scheduler import HEARTBEAT_TIMEOUT_SECONDS
from cisa.errors import CisaError
from tests.daemon.harness import BlockingCall, SchedulerHarness


@pytest.fixture
def harness():
    return SchedulerHarness()


def reload_config(harness, config, feature_runner=None):
    arguments = harness.scheduler, harness.workload, feature_runner or PluginFeatureRunner(), config
    with ThreadPoolExecutor(1) as executor:
        harness.run_until_done(executor.submit(reload_actors, *arguments))


def test_scan_produces_a_finding_and_the_scheduler_drains(harness):
    harness.source.enqueue_scan(20)
    assert not harness.scheduler.is_drained()
    harness.run_until_idle()
    assert harness.get_finding_labels() == {"port_scan"}
    assert harness.scheduler.is_drained()
    assert harness.workload.lag.counts.sum() > 0


def test_submitted_calls_run_in_the_next_cycle(harness):
    failing = harness.scheduler.submit_call(lambda: 1 / 0)
    succeeding = harness.scheduler.submit_call(lambda: 42)
    assert not succeeding.done()
    harness.run_cycle()
    assert isinstance(failing.exception(0), ZeroDivisionError)
    assert succeeding.result(0) == 42


def test_cancelled_call_does_not_run(harness):
    calls = []
    harness.scheduler.submit_call(lambda: calls.append(1)).cancel()
    harness.run_cycle()
    assert calls == []


def test_scheduler_is_unhealthy_without_a_recent_cycle(harness):
    harness.clock.now += HEARTBEAT_TIMEOUT_SECONDS
    assert not harness.scheduler.is_healthy()
    harness.run_cycle()
    assert harness.scheduler.is_healthy()


@pytest.mark.parametrize(("supports_backpressure", "expected_count"), [(True, 0), (False, 5)])
def test_pause_files_stops_only_inputs_with_backpressure(supports_backpressure, expected_count):
    harness = SchedulerHarness(supports_backpressure=supports_backpressure)
    harness.source.enqueue_scan(5)
    harness.signals.pause_files.set()
    harness.run_until_idle()
    assert harness.source.processed_count == expected_count
    harness.signals.pause_files.clear()
    harness.run_until_idle()
    assert harness.source.processed_count == 5


@pytest.mark.parametrize(
    ("supports_backpressure", "expected_level"),
    [(True, DegradationLevel.FULL), (False, DegradationLevel.FEWER_UPDATES)],
)
def test_only_live_lag_raises_the_degradation_level(supports_backpressure, expected_level):
    harness = SchedulerHarness(supports_backpressure=supports_backpressure)
    harness.source.enqueue_scan(5, lag=0.5)
    harness.run_cycle()
    assert harness.scheduler.degradation.level == expected_level


def test_input_loss_degrades_the_actors_until_it_ends(harness):
    harness.source.is_losing_input = True
    harness.run_cycle()
    assert harness.threads["rules"].actor.context.pressure == DegradationLevel.LOSING_INPUT
    assert harness.pipeline.data_manager.queue.min_priority == MIN_PRIORITIES[DegradationLevel.LOSING_INPUT]
    harness.source.is_losing_input = False
    harness.run_until_idle()
    assert harness.threads["rules"].actor.context.pressure == DegradationLevel.FULL
    assert harness.pipeline.data_manager.queue.min_priority == 0


def test_cycle_restarts_a_stalled_algorithm(harness):
    thread = harness.threads["rules"]
    call = BlockingCall(thread)
    harness.run_cycle(elapsed=harness.workload.stall_seconds + 1)
    call.release.set()
    assert thread.stall_count == 1
    harness.source.enqueue_scan(20)
    harness.run_until_idle()
    assert harness.get_finding_labels() == {"port_scan"}


def test_reload_reclassifies_sources_with_the_new_threshold(harness):
    harness.source.enqueue_scan(7)
    harness.run_until_idle()
    assert harness.get_finding_labels() == set()
    reload_config(harness, Config(algorithms={"rules": {"failed_targets": 5}}))
    harness.run_until_idle()
    assert harness.get_finding_labels() == {"port_scan"}


def test_reload_with_invalid_options_changes_nothing(harness):
    algorithm = harness.threads["rules"].actor.algorithm
    with pytest.raises(CisaError, match="failed_target"):
        reload_config(harness, Config(stall_seconds=99, algorithms={"rules": {"failed_target": 5}}))
    assert harness.threads["rules"].actor.algorithm is algorithm
    assert harness.workload.stall_seconds == Config().stall_seconds


def test_reload_enables_disabled_algorithms_and_features(harness):
    harness.threads["rules"].is_disabled = True
    feature_runner = PluginFeatureRunner()
    feature_runner.stalled.add("blocking")
    reload_config(harness, Config(), feature_runner)
    assert not harness.threads["rules"].is_disabled
    assert feature_runner.stalled == set()


def test_reload_applies_live_keys_and_warns_of_restart_keys(harness, caplog):
    home_networks = ("192.0.2.0/24",)
    reload_config(harness, Config(home_networks=home_networks, stall_seconds=99, memory_mb=500))
    assert harness.threads["rules"].actor.context.home_networks == parse_networks(home_networks)
    assert harness.workload.stall_seconds == 99
    assert "a change of memory_mb takes effect at the next restart" in caplog.text
