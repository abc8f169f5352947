"""Measure the peak memory of a model beside the history: `train FILE`, then `flood FILE [RATE]`.

`train` writes a model that reports forged SYNs. `flood` runs it on RATE forged connections a second, after a
history segment has loaded polars, and prints how far the peak resident size rises.
"""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from cisa.algorithms.contract import Context
from cisa.daemon.history_service import MAX_POLARS_THREADS
from cisa.history.open_segment import warm_up_history
from cisa.history.segments import write_segment
from cisa.inputs.table.flows import Events
from cisa.records import DAY, Outcome
from tests.history.traffic import build_events, generate_office_events
lazy from cisa.algorithms.model.algorithm import ModelOptions, TrainedModel
lazy from cisa.features.connections.columns import Column
lazy from cisa.features.connections.definitions import Definition
lazy from cisa.learning.data.traffic import build_traffic_table
lazy from cisa.learning.model.costs import load_default_costs
lazy from cisa.learning.model.schema import save_model
lazy from cisa.learning.training.retraining import attach_history
lazy from cisa.learning.training.settings import Settings
lazy from cisa.learning.training.trainer import train_model

BATCH_SIZE = 1 << 14
BATCH_COUNT = 60


def generate_flood_events(rng, count, start, gap, target_count):
    events = build_events(count, "240.0.0.0", "10.9.0.0", start=start, gap=gap, outcome=Outcome.UNANSWERED)
    events["src_lo"] += rng.integers(0, 1 << 27, count)
    events["dst_lo"] += rng.integers(0, target_count, count)
    return events


def write_model(path):
    rng = np.random.default_rng(0)
    parts = [generate_office_events(rng, 1000, 0, 0.1), generate_flood_events(rng, 1000, 200, 0.001, 1)]
    definitions = {"ssh_count": Definition("count", ("service",), 2, flag=("S0",))}
    table, _ = build_traffic_table([Events(part, part) for part in parts], 3, ["count"], definitions)
    table = replace(table, labels=Column(np.repeat([0.0, 1.0], 1000), ("normal", "flood")))
    model = attach_history(train_model(table, load_default_costs(), Settings()), table, Settings())
    save_model(model.with_definitions(definitions), path)


def read_memory_megabytes(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) >> 10


def measure_flood(path, rate=1_000_000):
    os.environ.setdefault("POLARS_MAX_THREADS", str(MAX_POLARS_THREADS))
    rng = np.random.default_rng(0)
    rows = generate_office_events(rng, BATCH_SIZE, 0, 1)
    with tempfile.TemporaryDirectory() as directory:
        keys = rows["src_lo"], rows["dst_lo"]
        write_segment(Path(directory, "1_1"), rows, np.arange(len(rows)), *keys, is_flood=False)
    warm_up_history()  # loads numba, as every daemon does
    gap = 1 / int(rate)
    base_megabytes = read_memory_megabytes("VmRSS")
    algorithm = TrainedModel(ModelOptions(str(path)), Context((), DAY, slots=1, memory=1 << 20))
    print(f"loaded: +{read_memory_megabytes('VmHWM') - base_megabytes} MiB")
    for index in range(BATCH_COUNT):
        # The first half has one target. The second has so many that each source gets a detection group.
        target_count = 1 if index < BATCH_COUNT // 2 else 1 << 24
        events = generate_flood_events(rng, BATCH_SIZE, index * BATCH_SIZE * gap, gap, target_count)
        algorithm.observe(events)
        algorithm.observe_ends(events.copy())
        algorithm.review(int(events["time"][-1]), final=False)
    print(f"flood: +{read_memory_megabytes('VmHWM') - base_megabytes} MiB", algorithm.monitor()["classes"])
    algorithm.save()
    print(f"checkpoint: +{read_memory_megabytes('VmHWM') - base_megabytes} MiB")


if __name__ == "__main__":
    {"train": write_model, "flood": measure_flood}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
