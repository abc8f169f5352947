"""Benchmark of distributed scan detection: recall, false positives and CPU cost.

`python -m tests.benchmarks.campaigns [detection|cost] [SEED]`
"""

import sys
import time
from collections import Counter
from functools import partial

import numpy as np

from cisa.cli.reading import FileReader
from cisa.config import Config
from cisa.offline.analysis import Analysis
from tests.algorithms.campaign_traffic import (
    COMMON_PORTS,
    PARTITION_SCHEMES,
    detect_member_sets,
    generate_adjacent_sources,
    generate_campaign,
    generate_noise,
    generate_scattered_sources,
)
from tests.benchmarks import workloads
from tests.benchmarks.timing import print_table

TRIAL_COUNT = 100
NOISE_SOURCE_COUNTS = (0, 2000, 20_000)


def generate_random_campaign(rng, layout):
    if layout == "neighbours":
        sources = generate_adjacent_sources(rng, rng.integers(5, 21), rng.integers(1, 5))
        targets_per_source = rng.integers(2, 7)
    else:
        sources = generate_scattered_sources(rng, rng.integers(10, 41))
        targets_per_source = rng.integers(3, 9)
    seconds = 10 ** rng.uniform(0, 4)
    start = rng.uniform(0, 60_000)
    port = rng.choice(COMMON_PORTS)
    scheme = rng.choice(PARTITION_SCHEMES)
    scan_ports = rng.random() < 0.25
    return generate_campaign(
        rng,
        sources,
        targets_per_source,
        scheme,
        scan_ports=scan_ports,
        start=start,
        seconds=seconds,
        port=port,
    )


def generate_random_noise(rng):
    source_count = int(10 ** rng.uniform(1, 4.3))
    host_count = rng.choice([24, 254, 1024, 65_000])
    address_pool_size = rng.choice([1 << 27, 1 << 16, 20 * source_count])
    sources = generate_scattered_sources(rng, source_count)
    sources[:, 1] = sources[0, 1] + rng.choice(address_pool_size, source_count, replace=False)
    ports = COMMON_PORTS[: rng.choice([1, 7])]
    seconds = 10 ** rng.uniform(1, 4.9)
    max_targets = rng.choice([1, 3, 8])
    return generate_noise(
        rng, sources, host_count, max_targets, seconds, ports, contiguous=rng.random() < 0.3
    )


def run_trials(rng, layout, noise_source_count):
    """Return detection counts summed over TRIAL_COUNT random campaigns."""
    totals = Counter()
    for _ in range(TRIAL_COUNT):
        campaign, expected = generate_random_campaign(rng, layout)
        traffic = [campaign]
        if noise_source_count:
            traffic.append(generate_noise(rng, generate_scattered_sources(rng, noise_source_count), 254))
        groups = detect_member_sets(*traffic)
        matches = [group for group in groups if 2 * len(group & expected) > len(group)]
        totals["other_groups"] += len(groups) - len(matches)
        if len(matches) == 1:
            totals["detected"] += 1
            totals["expected_members"] += len(expected)
            totals["correct_members"] += len(matches[0] & expected)
            totals["listed_members"] += len(matches[0])
    return totals


def measure_detection(seed):
    print("campaign    noise on the /24    found as one  members listed  non-members listed  other groups")
    for layout in ("neighbours", "scattered"):
        for noise_source_count in NOISE_SOURCE_COUNTS:
            totals = run_trials(np.random.default_rng(seed), layout, noise_source_count)
            noise_text = f"{noise_source_count:,} sources"
            detection_rate = totals["detected"] / TRIAL_COUNT
            recall = totals["correct_members"] / totals["expected_members"]
            precision = totals["correct_members"] / totals["listed_members"]
            print(
                f"{layout:11} {noise_text:19} {detection_rate:12.0%} {recall:15.1%}"
                f" {1 - precision:19.1%} {totals['other_groups']:13}"
            )
    rng = np.random.default_rng(seed)
    stream_count = 10 * TRIAL_COUNT
    false_positives = 0
    for _ in range(stream_count):
        false_positives += len(detect_member_sets(generate_random_noise(rng), batch_count=10))
    print(f"{false_positives} groups in {stream_count:,} streams of noise alone, each searched in 10 batches")


def measure_cost(seed):
    inputs = {
        "mixed": workloads.generate_mixed_capture(5_000_000, seed),
        "flood": workloads.generate_flood_capture(5_000_000, seed)[0],
        "ufw": workloads.generate_ufw_log(2_000_000, seed=seed),
    }
    measure_workload("warm-up", workloads.generate_mixed_capture(2000))
    header = ("Workload", "CPU seconds", "In `campaigns`", "In `clusters`")
    print_table(header, (measure_workload(name, path) for name, path in inputs.items()))


def measure_workload(name, path):
    """Return a table row with each algorithm's fraction of the CPU time of one run.

    Comparing separate runs would not work: their variation exceeds the cost of either algorithm.
    """
    cpu_seconds = Counter()
    start_time = time.process_time()
    reading = FileReader([str(path)], Config())
    analysis = Analysis(Config())
    for host in analysis.pipeline.algorithm_actors:
        host.handle_message = partial(call_timed, host.handle_message, cpu_seconds, host.name)
    analysis.run(reading.iter_batches(progress=False), reading.stats)
    total_seconds = time.process_time() - start_time
    fractions = [f"{cpu_seconds[algorithm] / total_seconds:.1%}" for algorithm in ("campaigns", "clusters")]
    return name, f"{total_seconds:.1f}", *fractions


def call_timed(handler, cpu_seconds, name, message):
    """Call `handler(message)`, and add its thread CPU time to `cpu_seconds[name]`."""
    start_time = time.thread_time()
    results = handler(message)
    cpu_seconds[name] += time.thread_time() - start_time
    return results


def main():
    selected = sys.argv[1] if len(sys.argv) > 1 else None
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else 1
    if selected in (None, "detection"):
        measure_detection(seed)
    if selected in (None, "cost"):
        measure_cost(seed)


if __name__ == "__main__":
    main()
