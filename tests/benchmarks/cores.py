"""The gain of `cisa analyze` from a second core, and the time of a first run on an empty kernel cache."""

import os
import tempfile
from unittest.mock import patch

from tests.benchmarks import workloads
from tests.benchmarks.timing import print_table, time_command
from tests.support import CISA, ENVIRONMENT

PROJECTED_CORE_COUNT = 16
ROUNDS = 5


def measure_steady_seconds(path, tiny_path):
    """Return the shortest times on one and on two cores, without start-up. The runs alternate."""
    cores = sorted(os.sched_getaffinity(0))
    commands = [
        ["taskset", "--cpu-list", ",".join(map(str, cores[:core_count])), *CISA, "analyze", input_path]
        for core_count in (1, 2)
        for input_path in (path, tiny_path)
    ]
    rounds = [[time_command(command, 1).seconds for command in commands] for _ in range(ROUNDS)]
    one_core, one_core_start_up, two_cores, two_cores_start_up = map(min, zip(*rounds, strict=True))
    return one_core - one_core_start_up, two_cores - two_cores_start_up


def format_row(name, one_core_seconds, two_core_seconds):
    speedup = one_core_seconds / two_core_seconds
    serial_fraction = max(2 / speedup - 1, 0)  # Amdahl's law, solved for two cores
    projection = 1 / (serial_fraction + (1 - serial_fraction) / PROJECTED_CORE_COUNT)
    seconds = (f"{one_core_seconds:.2f} s", f"{two_core_seconds:.2f} s")
    return name, *seconds, f"{speedup:.2f}x", f"{serial_fraction:.0%}", f"{projection:.1f}x"


def main():
    tiny_capture = workloads.generate_mixed_capture(2000)
    inputs = {
        "Heavy-tailed capture": (workloads.generate_heavy_tailed_capture(5_000_000), tiny_capture),
        "Forged SYNs": (workloads.generate_flood_capture(5_000_000)[0], tiny_capture),
        "ufw log": (workloads.generate_ufw_log(2_000_000), workloads.generate_ufw_log(100)),
    }
    header = ("Work", "One core", "Two cores", "Speedup", "Serial share", "Projection to 16 cores")
    print_table(header, (format_row(name, *measure_steady_seconds(*paths)) for name, paths in inputs.items()))
    log_path = workloads.generate_ufw_log(100_000)
    with tempfile.TemporaryDirectory() as directory, patch.dict(ENVIRONMENT, XDG_CACHE_HOME=directory):
        print(f"A log on an empty cache: {time_command([*CISA, 'analyze', log_path], 1).seconds:.0f} s")


if __name__ == "__main__":
    main()
