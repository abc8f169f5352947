"""Offline findings do not depend on where a batch ends after a gap in the input."""

import numpy as np
import pytest

from cisa.bus.messages import Finding
from cisa.config import Config
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.offline.time_jumps import defer_time_jumps
from cisa.records import DAY, HOUR, RECORD, SECOND
from cisa.synthetic.traffic import RESET, build_probes, hosts, packets
from tests.support import build_records


def generate_sweep(start_seconds):
    offsets = np.arange(1, 101)
    syns = packets(start_seconds + offsets / 10, "10.1.0.5", hosts("10.2.0.0", offsets), 40000, 9100)
    return build_probes(syns, RESET)


@pytest.mark.parametrize("split_offsets", [(2,), (3,), (1, 2, 3)])
def test_a_finding_excludes_the_next_scan_of_its_source(split_offsets):
    first_sweep = generate_sweep(0)
    records = build_records(first_sweep, generate_sweep(3 * DAY // SECOND))
    findings = []
    analysis = Analysis(Config(memory_mb=384), include_all=False)
    analysis.pipeline.bus.subscribe(Finding, findings.append)
    analysis.run(np.split(records, [len(first_sweep) + offset for offset in split_offsets]), InputStats())
    assert len({finding.first_seen // DAY for finding in findings}) == 2
    assert max(finding.last_seen - finding.first_seen for finding in findings) < HOUR


def test_deferral_preserves_every_record_and_the_order():
    rng = np.random.default_rng(0)
    records = np.zeros(500, RECORD)
    records["time"] = rng.choice([0, DAY, 9 * DAY], len(records)) + np.arange(len(records))
    records["time"][-1] = 99 * DAY
    batches = np.split(records, np.sort(rng.integers(0, len(records), 200)))
    assert np.array_equal(np.concatenate(list(defer_time_jumps(batches, HOUR))), records)
