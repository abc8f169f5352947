"""Wall time and peak memory of each command that reads traffic, and of each algorithm, by input size."""

import argparse
import contextlib
import gzip
import secrets
import shlex
import sys
import tempfile
from compression import zstd
from pathlib import Path

import numpy as np

from cisa.algorithms.registry import DEFAULT_ALGORITHMS
from cisa.synthetic.office import generate_office_traffic, generate_password_guessing
from cisa.synthetic.pcap import write_pcap
from cisa.synthetic.traffic import merge_by_time
from tests.benchmarks.timing import print_table, time_command
from tests.support import CISA

PAGES_PER_HOUR = 1500
CONNECTIONS_PER_PAGE = 3
ANOMALY_ALGORITHMS = {  # by the value of --anomaly
    "patterns": "pattern_anomalies",
    "services": "service_anomalies",
    "sequences": "sequence_anomalies",
}
COMMANDS = (
    "analyze mixed.pcap",
    "analyze mixed.pcap --json --all",
    "analyze mixed.pcap --html report.html",
    "analyze mixed.pcap.gz",
    "analyze mixed.pcap.zst",
    "connections mixed.pcap",
    "connections mixed.pcap --json",
    "mine mixed.pcap",
    "mine mixed.pcap --baseline normal.pcap",
    "train mixed.pcap --labels labels.csv --out site.model",
    "train mixed.pcap --labels labels.csv --learner ripper --out ripper.model",
    "train mixed.pcap --labels labels.csv --learner light --out light.model",
    "train mixed.pcap --labels labels.csv --auto --out auto.model",
    *(f"train normal.pcap --anomaly {name} --out {name}.model" for name in ANOMALY_ALGORITHMS),
    "predict site.model mixed.pcap",
    "predict site.model mixed.pcap --json",
    "evaluate site.model mixed.pcap --labels labels.csv",
    "adapt light.model mixed.pcap --labels labels.csv",
    "export site.model --to suricata",
    "analyze mixed.pcap --config rules.toml",
    "analyze mixed.pcap --config model.toml",
    *(f"analyze mixed.pcap --config {name}.toml" for name in ANOMALY_ALGORITHMS),
)
PYTHON_CALLS = (
    "cisa.analyze('mixed.pcap')",
    "cisa.read_connections('mixed.pcap')",
    "cisa.read_connections('mixed.pcap', features=True)",
)


def write_inputs(rng, connection_count):
    """Write office traffic with and without password guessing, its labels, and the configuration files."""
    page_count = connection_count // CONNECTIONS_PER_PAGE
    seconds = min(3600 * page_count / PAGES_PER_HOUR, 20 * 3600)
    attack = generate_password_guessing(rng, "10.1.0.66", "10.3.0.80", seconds / 4, connection_count // 50, 1)
    write_pcap(Path("normal.pcap"), merge_by_time(generate_office_traffic(rng, page_count, seconds)))
    write_pcap(Path("mixed.pcap"), merge_by_time(generate_office_traffic(rng, page_count, seconds), attack))
    capture = Path("mixed.pcap").read_bytes()
    Path("mixed.pcap.gz").write_bytes(gzip.compress(capture, 1))
    Path("mixed.pcap.zst").write_bytes(zstd.compress(capture))
    Path("labels.csv").write_text("source,label\n10.1.0.66,guessing\n")
    disabled = "".join(f"{name}.enabled = false\n" for name in DEFAULT_ALGORITHMS if name != "rules")
    Path("rules.toml").write_text(f"[algorithms]\n{disabled}")
    Path("model.toml").write_text("[algorithms.model]\nfile = 'site.model'\n")
    for name, algorithm in ANOMALY_ALGORITHMS.items():
        Path(f"{name}.toml").write_text(f"[algorithms.{algorithm}]\nfile = '{name}.model'\n")


def measure_commands(rng, connection_count, repeats):
    """Return a table cell for each of COMMANDS and PYTHON_CALLS."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_inputs(rng, connection_count)
        runs = [time_command([*CISA, *shlex.split(command)], repeats) for command in COMMANDS]
        runs += [
            time_command([sys.executable, "-c", f"import cisa; {call}"], repeats) for call in PYTHON_CALLS
        ]
    return [f"{run.seconds:.1f} s, {run.mebibytes:,.0f} MiB" for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--connections", type=int, nargs="+", default=[5_000, 500_000])
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    columns = []
    for index, connection_count in enumerate(options.connections):
        repeats = 2 if index == 0 else 1  # the first run may compile kernels
        columns.append(measure_commands(rng, connection_count, repeats))
    header = (f"Command, seed {options.seed}", *(f"{count:,} connections" for count in options.connections))
    print_table(
        header, zip((f"`{command}`" for command in (*COMMANDS, *PYTHON_CALLS)), *columns, strict=True)
    )


if __name__ == "__main__":
    main()
