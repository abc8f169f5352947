"""The scan labels of the corpus's manifests: every labelled scanner is found, and no benign source."""

import pytest

from tests.benchmarks.real_traces import read_manifest, score_trace


@pytest.mark.parametrize("name", ["detection-cases", "benchmark"])
def test_scans_match_the_manifest(corpus, name):
    directory = corpus / name
    rows = [row for row in read_manifest(directory) if not row["name"].startswith("format-")]
    results = {row["name"]: score_trace(directory, row) for row in rows}
    errors = [
        (trace_name, address)
        for trace_name, result in results.items()
        for address, class_name in result.missed + result.false_alarms
        if class_name == "scan"
    ]
    assert errors == []
    assert sum(result.detected.count("scan") for result in results.values()) >= 10
