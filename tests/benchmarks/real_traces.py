"""Detections and false alarms of the default algorithms on the labelled traces in `CISA_CORPUS`.

A manifest row has `required` (ADDRESS=CLASS, where `scan` is any scan class and `|` separates alternatives),
`benign` (addresses that must have no incident, or `*` for all others) and optionally `allowed`.
"""

import argparse
import csv
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from cisa.cli.reading import FileReader
from cisa.config import Config
from cisa.offline.analysis import Analysis
from tests.benchmarks.timing import print_table


class TraceResult(NamedTuple):
    detected: list[str]  # the class of each required address that was found
    missed: list[tuple[str, str]]  # address and class
    false_alarms: list[tuple[str, str]]


def read_manifest(directory):
    with (directory / "manifest.csv").open() as manifest:
        return list(csv.DictReader(manifest))


def find_incident_classes(path, home_networks):
    """Return the classes of the incidents in the trace at `path`, by address."""
    config = Config(home_networks=tuple(home_networks)) if home_networks else Config()
    reader = FileReader([str(path)], config, "UTC")
    analysis = Analysis(config)
    analysis.run(reader.iter_batches(progress=False), reader.stats)
    classes = defaultdict(set)
    for incident in analysis.report.incidents.values():
        finding = incident.finding
        for address in finding.members or [finding.subject]:
            classes[address].add("scan" if finding.label.endswith("_scan") else finding.label)
    return dict(classes)


def score_trace(directory, row):
    """Compare the incidents in the trace of the manifest's `row` with its labels."""
    actual = find_incident_classes(directory / row["name"], row.get("home_networks", "").split())
    required = dict(item.split("=") for item in row["required"].split())
    result = TraceResult([], [], [])
    for address, alternatives in required.items():
        names = alternatives.split("|")
        if actual.get(address, set()) & set(names):
            result.detected.append(names[0])
        else:
            result.missed.append((address, names[0]))
    benign = set(row["benign"].split())
    if benign == {"*"}:
        benign = actual.keys() - required.keys() - set(row.get("allowed", "").split())
    for address in sorted(benign & actual.keys()):
        result.false_alarms.extend((address, name) for name in sorted(actual[address]))
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", default="benchmark", help="relative to CISA_CORPUS")
    directory = Path(os.environ["CISA_CORPUS"], parser.parse_args().directory)
    detected = Counter()
    missed = Counter()
    false_alarms = Counter()
    for row in read_manifest(directory):
        result = score_trace(directory, row)
        detected.update(result.detected)
        missed.update(name for _, name in result.missed)
        false_alarms.update(name for _, name in result.false_alarms)
        if result.missed or result.false_alarms:
            print(f"{row['name']}: missed {result.missed}, false alarms {result.false_alarms}")
    rows = [
        (name, detected[name] + missed[name], detected[name], false_alarms[name])
        for name in sorted(detected | missed | false_alarms)
    ]
    print_table(("Class", "Labelled", "Found", "False alarms"), rows)


if __name__ == "__main__":
    main()
