"""Results depend neither on the number of threads, nor on which features are combined or deferred."""

import os

import numpy as np
import pytest

from cisa.actors.budget import MIB, Budget
from cisa.bus.messages import Features
from cisa.compiled import threads
from cisa.config import Config
from cisa.features.connections.constructed import FeatureConstructor
from cisa.features.connections.definitions import Definition
from cisa.features.connections.history import ConnectionHistory, Window
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.records import HOUR, SECOND
from cisa.synthetic import scenarios
from cisa.synthetic.traffic import RESET, build_probes, hosts, packets
from tests.support import build_records

WITHOUT_CLUSTERS = Config(algorithms={"clusters": {"enabled": False}})


@pytest.fixture(scope="module")
def records():
    """Two days of traffic that overflows small tables, with IPv6 sources and a window that needs a sketch."""
    rng = np.random.default_rng(1)
    scans, _ = scenarios.generate_scans(rng, 40, 60, 48 * 3600)
    ports = 1 + np.arange(5000)
    long_scan = packets(100 + ports / 100, "203.0.113.9", "10.0.0.5", 40000, ports)
    rotating_scan = packets(
        200 + ports[:300], hosts("2001:db8::1", ports[:300]), "2001:db8:1::5", 40000, ports[:300]
    )
    return build_records(
        scans,
        build_probes(long_scan, RESET),
        build_probes(rotating_scan, RESET),
        scenarios.generate_demo_traffic(),
        scenarios.generate_browsing(rng, 6000, 500, 48 * 3600),
        scenarios.generate_spoofed_syns(rng, 20_000, 10),
    )


@pytest.fixture
def set_thread_count(monkeypatch):
    """Return a function that sets the core count. Every batch, however small, is then divided."""
    monkeypatch.setattr(threads, "MIN_PARALLEL_ROWS", 1)
    return lambda count: monkeypatch.setattr(os, "process_cpu_count", lambda: count)


def run_batches(analysis, records):
    analysis.run(np.array_split(records.copy(), 40), InputStats())
    return analysis


def test_output_is_identical_for_any_thread_count(records, set_thread_count, monkeypatch):
    monkeypatch.setattr(Budget, "from_config", lambda _config: Budget(4 * MIB))
    outputs = []
    for thread_count in (1, 2, 3, 16):
        set_thread_count(thread_count)
        analysis = run_batches(Analysis(Config(), include_all=True, contain_faults=False), records)
        assert analysis.pipeline.queries.count_evictions()["sources"] > 0
        assert analysis.pipeline.queries.count_evictions()["contacts"] > 0
        assert len(analysis.pipeline.data_manager.windows) == len(analysis.pipeline.sources.table) == 0
        outputs.append(list(analysis.report.iter_verdicts(include_all=True)))
    assert {"ip_scan", "port_scan", "flood", "normal"} <= {verdict["class"] for verdict in outputs[0]}
    assert all(output == outputs[0] for output in outputs)


def test_connection_windows_are_identical_for_any_thread_count(records, set_thread_count):
    connections = records[:5000]
    history = ConnectionHistory()
    history.append_records(connections)
    constructor = FeatureConstructor({"same_service": Definition("count", ("service",), 60)}, history)
    outputs = []
    for thread_count in (1, 3, 16):
        set_thread_count(thread_count)
        counts = history.count_windows(connections, Window(True, 2 * SECOND, 511))
        values = constructor.compute_values("same_service", history.find_positions(connections))
        assert counts["all"].min() >= 1
        assert values.max() > 1
        outputs.append((counts.tolist(), values.tolist()))
    assert all(output == outputs[0] for output in outputs)


def test_sources_are_restored_with_another_thread_count(records, set_thread_count):
    first_hour = records[records["time"] < records["time"][0] + HOUR]
    set_thread_count(3)
    saved = run_batches(Analysis(Config()), first_hour).pipeline.save_sources(0, 1 << 30)
    set_thread_count(5)
    pipeline = Analysis(Config()).pipeline
    pipeline.restore_sources(saved)
    slots = [pipeline.queries.find_slot(key) for key in saved["sources"][["hi", "lo", "is_prefix"]].tolist()]
    restored = pipeline.data_manager.windows.save_windows(np.array(slots))
    assert restored["windows"]["targets"].tolist() == saved["windows"]["targets"].tolist()
    assert restored["contacts"].tolist() == saved["contacts"].tolist()
    assert restored["sketches"].tobytes() == saved["sketches"].tobytes() != b""
    pipeline.sources.remove_all_sources()
    pipeline.run_until_idle()
    assert len(pipeline.data_manager.windows) == 0


def test_combined_and_deferred_levels_do_not_change_the_report(records):
    def get_report(*, is_exhaustive):
        analysis = Analysis(WITHOUT_CLUSTERS)
        if is_exhaustive:
            analysis.pipeline.data_manager.queue.combines_deep_levels = False
            analysis.pipeline.sources.min_deep_unproven = 0
        replies = []
        analysis.pipeline.bus.subscribe(Features, replies.append)
        verdicts = list(run_batches(analysis, records).report.iter_verdicts(include_all=False))
        return verdicts, sum(len(reply.slots) for reply in replies if reply.last_level == 4)

    expected_verdicts, exhaustive_count = get_report(is_exhaustive=True)
    verdicts, count = get_report(is_exhaustive=False)
    assert verdicts == expected_verdicts
    assert count < exhaustive_count
