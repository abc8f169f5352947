"""Compare the default agent with river's HalfSpaceTrees, and measure its overhead in `cisa analyze`."""

import os
import time
from pathlib import Path

import numpy as np
import polars as pl
from river.anomaly import HalfSpaceTrees

from cisa.algorithms.curiosity.agents import get_agent_parameters
from cisa.algorithms.curiosity.evaluation import TABLE_HEADER, TUNING_RECORD_COUNT, iter_result_tables
from cisa.algorithms.curiosity.kdd import compute_distance_to_previous, iter_observations, score_records
from cisa.cli.printing import print_table
from cisa.learning.data.kdd import LABEL, read_kdd
from tests.benchmarks import workloads
from tests.benchmarks.timing import time_command
from tests.support import CISA


def score_with_half_space_trees(records):
    """Score the agent's observations, scaled in advance to [0, 1]. Return the scores and river's CPU time."""
    rows = np.concatenate(list(iter_observations(records)))
    minimums = rows[:TUNING_RECORD_COUNT].min(axis=0)
    ranges = np.ptp(rows[:TUNING_RECORD_COUNT], axis=0)
    rows = ((rows - minimums)[:, ranges > 0] / ranges[ranges > 0]).clip(0, 1)
    model = HalfSpaceTrees(seed=0)
    scores = []
    cpu_seconds = 0
    for batch in np.array_split(rows, 200):
        examples = [dict(enumerate(row)) for row in batch.tolist()]
        start_time = time.process_time()
        for example in examples:
            scores.append(model.score_one(example))
            model.learn_one(example)
        cpu_seconds += time.process_time() - start_time
    return np.array(scores), cpu_seconds


def benchmark_kdd(directory):
    records = pl.concat(read_kdd(directory / name) for name in ("kddcup.data_10_percent.gz", "corrected.gz"))
    parameters = get_agent_parameters("kmeans-c")
    score_records(records.head(10), parameters)  # loads the kernel
    start_time = time.process_time()
    scores = {"kmeans-c": score_records(records, parameters)}
    agent_seconds = time.process_time() - start_time
    scores["distance to previous"] = compute_distance_to_previous(records)
    scores["HalfSpaceTrees"], river_seconds = score_with_half_space_trees(records)
    for title, rows in iter_result_tables(records[LABEL], scores):
        print(title)
        print_table(TABLE_HEADER, rows)
    agent_rate = len(records) / agent_seconds
    river_rate = len(records) / river_seconds
    print(f"Records a second: kmeans-c {agent_rate:,.0f}, HalfSpaceTrees {river_rate:,.0f}")


def benchmark_analyze_overhead():
    disabled_config = workloads.get_cached_file(
        "curiosity-off.toml", [b"[algorithms.curiosity]\nenabled = false\n"]
    )
    for path in (
        workloads.generate_mixed_capture(5_000_000),
        workloads.generate_flood_capture(2_000_000)[0],
        workloads.generate_ufw_log(1_000_000),
    ):
        enabled_command = [*CISA, "analyze", path]
        commands = [enabled_command, [*enabled_command, "--config", disabled_config]]
        runs = [[time_command(command, repeats=1).cpu_seconds for command in commands] for _ in range(5)]
        enabled_seconds, disabled_seconds = np.min(runs, axis=0)
        print(f"{path.name} {enabled_seconds:.2f} s of CPU with it, {disabled_seconds:.2f} s without")


if __name__ == "__main__":
    benchmark_analyze_overhead()
    benchmark_kdd(Path(os.environ["CISA_CORPUS"], "kdd"))
