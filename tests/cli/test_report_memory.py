"""An offline report that exceeds its caches: the same result, without memory per source."""

import gc
import tracemalloc

import numpy as np
import pytest

from cisa.actors import pipeline
from cisa.config import Config
from cisa.incidents import store
from cisa.inputs.reader import InputStats
from cisa.offline import incident_archive, verdict_store
from cisa.offline.analysis import Analysis
from cisa.synthetic import scenarios
from cisa.synthetic.traffic import hosts, packets
from tests.support import build_records, run_analysis


def shrink_caches(monkeypatch):
    monkeypatch.setattr(verdict_store, "MAX_CACHED_ROWS", 8)
    monkeypatch.setattr(verdict_store, "ROWS_PER_BATCH", 7)
    monkeypatch.setattr(incident_archive, "MAX_PENDING_INCIDENTS", 5)
    monkeypatch.setattr(pipeline, "MAX_FINDINGS_IN_FLIGHT", 3)
    monkeypatch.setattr(store, "MAX_CACHED_SUBJECTS", 16)


@pytest.mark.parametrize("unflagged_limit", [None, 9])
def test_spilling_does_not_change_the_report(monkeypatch, unflagged_limit):
    def build_report():
        report = run_analysis(scenarios.generate_demo_traffic(), batches=12).report
        omitted_counts = unflagged_limit and report.limit_unflagged(unflagged_limit)
        return omitted_counts, list(report.iter_verdicts(include_all=True))

    expected = build_report()
    assert len(expected[1]) > 2 * 8
    shrink_caches(monkeypatch)
    assert build_report() == expected


def test_memory_does_not_grow_with_the_number_of_incidents(monkeypatch):
    shrink_caches(monkeypatch)
    monkeypatch.setattr(verdict_store, "MAX_CACHED_ROWS", 128)
    others = {name: {"enabled": False} for name in ("flood", "campaigns", "clusters", "curiosity")}

    def measure_retained_bytes(scanner_count):
        scanners = np.arange(scanner_count).repeat(12)
        ports = 100 + scanners + np.tile(np.arange(12), scanner_count)
        records = build_records(
            packets(scanners / 10, hosts("32.0.0.1", scanners * 4099), "10.0.0.5", 40000, ports)
        )
        analysis = Analysis(Config(memory_mb=384, algorithms=others))
        tracemalloc.start()
        try:
            analysis.run(np.array_split(records, 8), InputStats())
            gc.collect()
            # numpy has a domain of its own, and the tables in it have a fixed capacity.
            snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, 0)])
        finally:
            tracemalloc.stop()
        assert len(analysis.report.incidents) == scanner_count
        return sum(trace.size for trace in snapshot.traces)

    measure_retained_bytes(20)  # loads the kernels
    bytes_per_incident = (measure_retained_bytes(1200) - measure_retained_bytes(200)) / 1000
    assert bytes_per_incident < 300  # an incident takes about 3,000
