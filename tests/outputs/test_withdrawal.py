"""A withdrawal, from the traffic that causes it to the offline report."""

import numpy as np

from cisa.config import Config
from cisa.incidents.tracker import subscribe_to_incidents
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from tests.support import build_records, format_log_line

POLLER = "10.0.0.2"


def test_poller_is_withdrawn_and_reported_as_normal():
    lines = [
        format_log_line(
            300 * cycle + index / 10,
            POLLER,
            f"10.0.{index % 5}.{1 + 37 * index % 250}",
            161,
            sport=2000 + 20 * cycle + index,
        )
        for cycle in range(30)
        for index in range(20)
    ]
    analysis = Analysis(Config(), include_all=True)
    changes = []
    subscribe_to_incidents(analysis.pipeline.bus, lambda incident, change: changes.append((change, incident)))
    analysis.run(np.array_split(build_records("".join(lines)), 30), InputStats())
    assert [change for change, _ in changes if change != "updated"] == ["opened", "withdrawn"]
    assert list(analysis.report.iter_verdicts(include_all=False)) == []
    (verdict,) = analysis.report.iter_verdicts(include_all=True)
    assert (verdict["class"], verdict["reason"], verdict["incidents"]) == (
        "normal",
        changes[-1][1].withdrawn,
        [],
    )
