"""Merging of file sets, and the errors reported for unreadable files."""

import gzip
import json
import random

import numpy as np
import pytest

from cisa.inputs.formats import Formats
from cisa.inputs.merge import FileSet
from cisa.records import concatenate_rows
from tests.inputs.vendors import FORMATTERS, SCANNER, format_log, generate_attempts
from tests.support import parse_json_lines, run_cli


def test_files_of_several_vendors_in_any_order_are_merged_by_time(tmp_path):
    attempts = list(generate_attempts(100))
    paths = []
    for index, name in enumerate(FORMATTERS):
        vendor_attempts = attempts[index :: len(FORMATTERS)]
        paths += [tmp_path / f"{name}.1.gz", tmp_path / name]
        paths[-2].write_bytes(gzip.compress(format_log(name, vendor_attempts[:5]).encode()))
        paths[-1].write_text(format_log(name, vendor_attempts[5:]))
    random.Random(1).shuffle(paths)
    files = FileSet([str(path) for path in paths], Formats(timezone="UTC", year=2025))
    times = concatenate_rows(list(files.iter_batches()))["time"]
    assert (np.diff(times) >= 0).all()
    assert len(set(times.tolist())) == len(attempts)


def test_directory_with_duplicate_and_unrecognised_files(tmp_path):
    for name in ("ufw.log", "kern.log"):
        (tmp_path / name).write_text(format_log("netfilter", generate_attempts()))
    (tmp_path / "bad.csv").write_text(format_log("csv", generate_attempts(1)).replace("TCP", "TPC"))
    (tmp_path / "notes.txt").write_text("nothing\n")
    result = run_cli("analyze", "--json", tmp_path)
    [verdict] = parse_json_lines(result.stdout)
    assert (result.returncode, verdict["source"], verdict["features"]["attempts"]) == (0, SCANNER, 30)
    assert "notes.txt: no traffic in a recognised format" in result.stderr
    assert "120 records read, 2 ignored, 2 rejected" in result.stderr
    assert "bad.csv, line 2: missing or unknown protocol" in result.stderr


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (
            json.dumps(parse_json_lines(format_log("zeek_json", generate_attempts(1)))).encode(),
            "a JSON array",
        ),
        (
            json.dumps(parse_json_lines(format_log("journal", generate_attempts(1)))[0], indent=2).encode(),
            "several lines",
        ),
        (b"PK\x03\x04", "not a zip file"),
        (format_log("zeek", []).encode(), "no traffic"),
    ],
    ids=range(4),
)
def test_file_without_records_reports_the_reason(tmp_path, content, reason):
    (tmp_path / "log").write_bytes(content)
    files = FileSet([str(tmp_path / "log")], Formats())
    assert not list(files.iter_batches())
    assert reason in files.files[0].error
