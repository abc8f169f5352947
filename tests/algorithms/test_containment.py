"""A faulty plugin beside the built-in algorithms, live and offline."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from cisa.actors import algorithm_set, explainer
from cisa.actors.plugin_calls import MAX_STALLS, PluginAbortError, PluginStallError
from cisa.algorithms.contract import Algorithm, Feature, Finding, Opinions
from cisa.bus.wire import decode_state, encode_state
from cisa.config import Config
from cisa.daemon.reload import prepare_algorithms, reload_actors
from cisa.daemon.scheduling.plugin_features import PluginFeatureRunner
from cisa.errors import CisaError
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.testing import check
from tests.daemon.harness import SCANNER_ADDRESS, SchedulerHarness
from tests.support import TIMEOUT_SECONDS, build_records, format_port_scan_log

METHODS = ("feature", "judge", "explain", "observe", "review", "monitor", "save", "load")


class UnprintableError(BaseException):
    def __str__(self):
        raise RuntimeError


def raise_interrupt():
    raise KeyboardInterrupt


def raise_unprintable():
    raise UnprintableError


@pytest.fixture
def stall():
    release = Event()
    yield lambda: release.wait(TIMEOUT_SECONDS)
    release.set()


@pytest.fixture
def plugin():
    class Faulty(Algorithm):
        """Calls `faults[name]` in the method `name`."""

        faults = {}  # noqa: RUF012
        classes = alerts = ("odd",)
        events = "early"

        def __init__(self, options, context):
            super().__init__(options, context)
            self.run_fault("__init__")
            self.features = (Feature("faulty", lambda _: self.run_fault("feature") or 0),)
            self.state = {"count": 1}

        def run_fault(self, method):
            return self.faults.get(method, lambda: None)()

        def judge(self, sources):
            return self.run_fault("judge") or Opinions(0)

        def explain(self, features, opinion):
            features["attempts"] = object()
            return self.run_fault("explain") or "It is odd."

        def observe(self, connections):
            return self.run_fault("observe") or ()

        def review(self, now, final):
            return self.run_fault("review") or ()

        def monitor(self):
            return self.run_fault("monitor") or {}

        def save(self):
            return self.run_fault("save") or self.state

        def load(self, state):
            self.run_fault("load")
            self.state = state

    return Faulty


def build_config(plugin, stall_seconds=60):
    return Config(memory_mb=384, stall_seconds=stall_seconds, algorithms={"faulty": {"import": plugin}})


def run_live_scan(harness):
    """Run a scan and a checkpoint's calls, and return the plugin's actor."""
    thread = harness.threads["faulty"]
    for call in (
        lambda: thread.actor.load_state({"count": 2}),
        thread.actor.save_state,
        thread.actor.get_summary,
    ):
        thread.submit_call(call).result(TIMEOUT_SECONDS)
    harness.source.enqueue_scan(20)
    harness.run_until_idle()
    assert "port_scan" in harness.get_finding_labels()
    return thread.actor


def run_offline_scan(analysis):
    analysis.run([build_records(format_port_scan_log(SCANNER_ADDRESS, range(1, 21)))], InputStats())
    assert [verdict["class"] for verdict in analysis.report.iter_verdicts(include_all=False)] == ["port_scan"]
    return analysis.pipeline.algorithms.find_actor("faulty")


def get_plugin_reasons(harness):
    return {finding.reason for finding in harness.findings if finding.algorithm == "faulty"}


@pytest.mark.parametrize(
    ("method", "fault"),
    [*((method, sys.exit) for method in METHODS), ("judge", raise_interrupt), ("review", raise_unprintable)],
)
def test_a_base_exception_is_counted_and_detection_continues(plugin, method, fault):
    harness = SchedulerHarness(config=build_config(plugin))
    plugin.faults = {method: fault, "__init__": fault}  # the restart fails too
    actor = run_live_scan(harness)
    assert actor.failure_count + harness.pipeline.data_manager.feature_failures.total() > 0


@pytest.mark.parametrize("method", ["feature", "judge", "explain", "review"])
@pytest.mark.parametrize("is_stall", [False, True])
def test_an_analysis_finishes_despite_a_stall_or_an_exit(plugin, stall, method, is_stall):
    plugin.faults = {method: stall if is_stall else sys.exit}
    analysis = Analysis(build_config(plugin, 0.1 if is_stall else 60))
    actor = run_offline_scan(analysis)
    assert actor.failure_count + analysis.pipeline.data_manager.feature_failures.total() > 0


def test_a_stall_in_explain_yields_the_generic_reason(plugin, stall):
    harness = SchedulerHarness(config=build_config(plugin, 0.2))
    harness.workload.stall_seconds = 60
    plugin.faults = {"explain": stall}
    assert 1 <= run_live_scan(harness).stall_count <= MAX_STALLS
    assert get_plugin_reasons(harness) == {"The faulty algorithm calls it odd."}


def test_explain_cannot_change_the_features_of_a_finding(plugin):
    harness = SchedulerHarness(config=build_config(plugin))
    run_live_scan(harness)
    assert get_plugin_reasons(harness) == {"It is odd."}
    assert {finding.features["attempts"] for finding in harness.findings} == {20}


def test_a_slow_explain_is_limited_to_a_fraction_of_the_time():
    now = 0.0

    def explain_slowly():
        nonlocal now
        now += 1
        return "reason"

    limited = explainer.Explainer(60, is_rate_limited=True, get_time=lambda: now)
    call_count = 0
    while now < 100:
        call_count += limited.get_reason(explain_slowly) is not None
        now += 0.1
    assert abs(call_count - 100 * explainer.MAX_TIME_FRACTION) <= explainer.MAX_CREDIT_SECONDS + 1


def test_explain_is_not_called_after_repeated_stalls(stall):
    unlimited = explainer.Explainer(0.01, is_rate_limited=False)
    for _ in range(MAX_STALLS):
        with pytest.raises(PluginStallError):
            unlimited.get_reason(stall)
    assert unlimited.get_reason(lambda: "reason") is None


@pytest.mark.parametrize("is_stall", [False, True])
def test_a_constructor_that_stalls_or_exits_leaves_only_its_plugin_off(plugin, stall, is_stall, caplog):
    plugin.faults = {"__init__": stall if is_stall else sys.exit}
    harness = SchedulerHarness(config=build_config(plugin, 0.1))
    harness.workload.stall_seconds = 60
    actor = run_live_scan(harness)
    assert actor.is_disabled
    assert "algorithms.faulty: the constructor failed" in caplog.text
    assert decode_state(encode_state(actor.saved_state)) == {"count": 2}  # retained for the next start


@pytest.mark.parametrize("is_stall", [False, True])
def test_a_constructor_that_stalls_or_exits_fails_the_reload_only(plugin, stall, is_stall):
    harness = SchedulerHarness(config=build_config(plugin))
    plugin.faults = {"__init__": stall if is_stall else sys.exit}
    arguments = harness.scheduler, harness.workload, PluginFeatureRunner(), build_config(plugin, 0.2)
    with ThreadPoolExecutor(1) as executor, pytest.raises(PluginAbortError):
        harness.run_until_done(executor.submit(reload_actors, *arguments))
    run_live_scan(harness)
    assert "odd" in harness.get_finding_labels()


def test_a_stall_in_load_discards_the_state(plugin, stall):
    actor = SchedulerHarness(config=build_config(plugin, 0.1)).threads["faulty"].actor
    plugin.faults = {"load": stall}
    actor.load_state({"count": 2})
    assert actor.last_failure.startswith("stalled")
    assert actor.saved_state is None


def test_an_invalid_finding_is_dropped_and_the_others_are_kept(plugin):
    harness = SchedulerHarness(config=build_config(plugin))
    algorithm = harness.threads["faulty"].actor.algorithm
    plugin.faults = {
        "observe": lambda: [
            Finding(
                subject=SCANNER_ADDRESS, label=label, reason="", confidence=value, first_seen=0, last_seen=0
            )
            for label, value in (("invalid", math.nan), ("valid", 1))
        ]
    }
    actor = run_live_scan(harness)
    assert harness.get_finding_labels() == {"port_scan", "odd", "valid"}
    assert "finding.confidence" in actor.last_failure
    assert actor.algorithm is algorithm


def test_an_unencodable_state_leaves_the_previous_one_in_the_checkpoint(plugin):
    actors = SchedulerHarness(config=build_config(plugin)).pipeline.algorithm_actors
    actors[-1].save_state()
    actors[-1].algorithm.state["count"] = 1 << 127
    states = decode_state(encode_state({actor.name: actor.save_state() for actor in actors}))
    assert states["faulty"] == {"count": 1}
    assert states["clusters"]
    assert "`save` cannot be stored" in actors[-1].last_failure


@pytest.mark.parametrize(
    ("method", "fault", "expected_error"),
    [
        ("__init__", sys.exit, "SystemExit"),
        ("explain", sys.exit, "SystemExit"),
        ("explain", lambda: 5, "`explain` must be a string"),
        ("judge", lambda: Opinions(0.5), "fraction"),
        ("save", lambda: 1 << 127, "cannot be stored"),
    ],
)
def test_check_raises_what_the_daemon_contains(plugin, method, fault, expected_error):
    plugin.faults = {method: fault}
    with pytest.raises((CisaError, ValueError), match=expected_error):
        check(plugin)


@pytest.mark.parametrize("statement", ["raise SystemExit(1)", "while True: time.sleep(0.01)"])
def test_an_import_that_stalls_or_exits_leaves_only_its_plugin_off(tmp_path, monkeypatch, caplog, statement):
    (tmp_path / "unimportable.py").write_text(f"import time\n{statement}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(algorithm_set, "MIN_IMPORT_TIMEOUT_SECONDS", 0)
    config = build_config("unimportable:Plugin", 0.1)
    harness = SchedulerHarness(config=config)
    harness.workload.stall_seconds = 60
    actor = run_live_scan(harness)
    assert actor.is_disabled
    assert "algorithms.faulty: the import failed" in caplog.text
    assert "rules" in prepare_algorithms(harness.workload.pipeline.algorithms, config)
