"""Detections, false alarms and probes until detection: CISA, Suricata's rate rules and two baselines.

The baselines get the same connections as CISA, so replies and retries are removed from their input too.
Each `detect_*` function returns the detection time of every source that it flags.
"""

import argparse
import gzip
import json
import math
import os
import re
import secrets
import shutil
import statistics
import subprocess
import tempfile
from collections import Counter, defaultdict
from datetime import datetime
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cisa.actors.pipeline import Pipeline
from cisa.addresses import format_address
from cisa.config import Config
from cisa.incidents.tracker import IncidentSettings, IncidentTracker, subscribe_to_incidents
from cisa.inputs.reader import InputStats
from cisa.inputs.table.flows import Events
from cisa.offline.analysis import iter_events
from cisa.records import (
    NO_EVIDENCE,
    REVISION,
    SECOND,
    Outcome,
    concatenate_rows,
    create_empty_records,
    take_rows,
)
from cisa.synthetic.pcap import write_pcap
from tests.benchmarks import suricata
from tests.benchmarks.neighbourhood import generate_labelled_traffic
from tests.benchmarks.timing import print_table
from tests.support import decode_records

FAILED_OUTCOMES = (Outcome.REFUSED, Outcome.UNANSWERED, Outcome.DROPPED)
UNBATCHED_PROBE_COUNT = 60  # CISA classifies after each of this many first probes of a scanner


class Attempt(NamedTuple):
    """The first contact of a source with a target."""

    record_index: int
    time: int
    source: str
    target: tuple[int, int, int]
    outcome: int


def decode_connections(data):
    batches = iter_events([decode_records(data)], Config(), InputStats())
    records = concatenate_rows([events.outcome_events for events, _ in batches])
    return take_rows(records, records["time"].argsort(kind="stable"))


def iter_attempts(records):
    for index in np.flatnonzero(records["marks"] & (NO_EVIDENCE | REVISION) == 0).tolist():
        time, src_hi, src_lo, dst_hi, dst_lo, _, port = records[index].item()[:7]
        outcome = int(records["outcome"][index])
        yield Attempt(index, time, format_address(src_hi, src_lo), (dst_hi, dst_lo, port), outcome)


def detect_with_random_walk(attempts):
    """Run the threshold random walk of Jung et al. 2004, with error rates of 1%.

    It assumes that 80% of a benign source's targets respond, and 20% of a scanner's.
    """
    scores = Counter()
    seen_pairs = set()
    decision_times = {}
    threshold = math.ceil(math.log(99) / math.log(4))
    for _, time, source, target, outcome in attempts:
        if source in decision_times or (source, target) in seen_pairs or outcome == Outcome.UNKNOWN:
            continue
        seen_pairs.add((source, target))
        scores[source] += 1 if outcome in FAILED_OUTCOMES else -1
        if abs(scores[source]) >= threshold:
            decision_times[source] = time
    return {source: time for source, time in decision_times.items() if scores[source] > 0}


def detect_with_counter(attempts):
    """Flag a source that has 25 failed targets within 15 minutes."""
    failure_times = defaultdict(dict)  # by source, then target
    detection_times = {}
    for _, time, source, target, outcome in attempts:
        if outcome in FAILED_OUTCOMES and source not in detection_times:
            window_start = time - 900 * SECOND
            recent_failures = {
                failed_target: failure_time
                for failed_target, failure_time in failure_times[source].items()
                if failure_time > window_start
            }
            recent_failures[target] = time
            failure_times[source] = recent_failures
            if len(recent_failures) >= 25:
                detection_times[source] = time
    return detection_times


def detect_with_cisa(records, split_indices):
    """Run the pipeline on `records`, split into batches at `split_indices`."""
    pipeline = Pipeline(Config())
    detection_times = {}
    clock = 0

    def record_incident(incident, _change):
        if incident.finding.kind != "target":
            for source in incident.finding.members or [incident.finding.subject]:
                detection_times.setdefault(source, clock)

    IncidentTracker(pipeline.bus, IncidentSettings.from_config(Config()))
    subscribe_to_incidents(pipeline.bus, record_incident)
    for batch in filter(len, np.split(records, split_indices)):
        clock = int(batch["time"][-1])
        for _ in pipeline.publish_batch(Events(batch, create_empty_records()), 0, clock):
            pipeline.run_until_idle()
        pipeline.run_until_idle()
    for final in (False, True):
        pipeline.publish_tick(0, clock, final=final)
        pipeline.run_until_idle()
    return detection_times


def detect_with_suricata(capture):
    command = [*suricata.build_command(capture.parent), "-r", capture, "--runmode", "single"]
    subprocess.run(command, check=True, capture_output=True)
    detection_times = {}
    for line in (capture.parent / "eve.json").read_text().splitlines():
        alert = json.loads(line)
        time = datetime.fromisoformat(alert["timestamp"]).timestamp() * SECOND + 1
        detection_times.setdefault(str(ip_address(alert["src_ip"])), time)
    return detection_times


def format_detections(scanners, detection_times, probes):
    """Format the number of detected `scanners`, and their median number of probes until detection."""
    probe_counts = [
        sum(probe.time <= detection_times[source] for probe in probes[source])
        for source in scanners
        if source in detection_times
    ]
    if not probe_counts:
        return "0"
    return f"{len(probe_counts)} ({statistics.median_low(probe_counts)})"


def count_flagged(sources, results):
    """Return the number of `sources` that each detector flagged."""
    return [len(sources & detection_times.keys()) for detection_times in results]


def compare_on_generated_traffic(seed):
    traffic, scanner_groups, benign_groups = generate_labelled_traffic(np.random.default_rng(seed))
    suricata_results = {}
    with tempfile.TemporaryDirectory() as directory:
        capture = write_pcap(Path(directory, "traffic.pcap"), traffic)
        records = decode_connections(capture.read_bytes())
        if shutil.which("suricata"):
            suricata_results["Suricata's rate rules"] = detect_with_suricata(capture)
    attempts = list(iter_attempts(records))
    probes = {source: [] for scanners in scanner_groups.values() for source in scanners}
    for attempt in attempts:
        if attempt.source in probes:
            probes[attempt.source].append(attempt)
    split_indices = []
    for source_probes in probes.values():
        split_indices += [probe.record_index + 1 for probe in source_probes[:UNBATCHED_PROBE_COUNT]]
    results = {
        "CISA": detect_with_cisa(records, sorted(split_indices)),
        **suricata_results,
        "Random walk": detect_with_random_walk(attempts),
        "Counter": detect_with_counter(attempts),
    }
    rows = []
    for name, sources in scanner_groups.items():
        cells = [format_detections(sources, detection_times, probes) for detection_times in results.values()]
        rows.append((f"{name}: {len(sources)}", *cells))
    for name, sources in benign_groups.items():
        rows.append((f"{name}: {len(sources)}", *count_flagged(sources, results.values())))
    print_table((f"Sources flagged (median probes needed), seed {seed}", *results), rows)


def label_scanners(log_text, target_field):
    """Return the sources that send SYNs to 20 or more values of `target_field` (DPT or DST) in one day."""
    daily_targets = defaultdict(set)  # by source and date
    for line in log_text.splitlines():
        fields = dict(re.findall(r"\b(SRC|DST|DPT)=(\S+)", line))
        if " SYN " in line and " ACK " not in line and target_field in fields:
            daily_targets[fields["SRC"], line[:6]].add(fields[target_field])
    return {str(ip_address(source)) for (source, _), targets in daily_targets.items() if len(targets) >= 20}


def iter_log_rows(path, target_field):
    """Yield the table rows that compare the detectors on the firewall log at `path`."""
    data = gzip.decompress(path.read_bytes())
    scanners = label_scanners(data.decode(errors="replace"), target_field)
    records = decode_connections(data)
    attempts = list(iter_attempts(records))
    targets_by_source = defaultdict(set)
    for attempt in attempts:
        targets_by_source[attempt.source].add(attempt.target)
    results = [
        detect_with_cisa(records, []),
        detect_with_random_walk(attempts),
        detect_with_counter(attempts),
    ]
    name = path.name.partition("-")[0]
    yield f"{name}: its {len(scanners)} scanners", *count_flagged(scanners, results)
    other_sources = targets_by_source.keys() - scanners
    active_sources = {source for source in other_sources if len(targets_by_source[source]) >= 10}
    groups = {"10 or more targets": active_sources, "fewer": other_sources - active_sources}
    for description, sources in groups.items():
        yield f"{name}: {len(sources):,} others with {description}", *count_flagged(sources, results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    compare_on_generated_traffic(parser.parse_args().seed)
    if corpus := os.environ.get("CISA_CORPUS"):
        rows = []
        for name, target_field in (("ufw-server-week", "DPT"), ("honeynet-sotm34", "DST")):
            rows += iter_log_rows(Path(corpus, f"firewall/{name}.log.gz"), target_field)
        print_table(("Sources flagged", "CISA", "Random walk", "Counter"), rows)


if __name__ == "__main__":
    main()
