"""End-to-end throughput of `cisa analyze`, compared with Suricata, DuckDB and regular expressions.

The steady rate excludes the start-up time, which is measured by running the same command on a tiny input.
"""

import argparse
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks import suricata, workloads
from tests.benchmarks.timing import Run, print_table, time_command
from tests.support import CISA, parse_json_lines

REGEX_SCRIPT = """
import re, sys
search = re.compile(sys.argv[1]).search
for line in open(sys.argv[2]):
    search(line)
"""
# Lists the sources that tried at least ten distinct targets. The delimiter never occurs, so a row is a line.
DUCKDB_SCRIPT = r"""
import duckdb, sys
query = r'''
    WITH attempts AS (
        SELECT regexp_extract(text, ' SRC=(\S+)', 1) AS source_address,
               regexp_extract(text, ' DST=(\S+)', 1) AS target_address,
               regexp_extract(text, ' DPT=(\d+)', 1) AS target_port
        FROM read_csv($path, columns = {'text': 'VARCHAR'}, delim = $delimiter, quote = '',
                      header = false, auto_detect = false)
    )
    SELECT source_address FROM attempts
    GROUP BY source_address
    HAVING count(DISTINCT (target_address, target_port)) >= 10
'''
print(duckdb.execute(query, {"path": sys.argv[1], "delimiter": chr(31)}).fetchall())
"""
REGEXES = {
    "a regex for five fields": r"SRC=(\S+) DST=(\S+) .*?PROTO=(\S+) SPT=(\d+) DPT=(\d+)",
    "a regex for the fields that CISA reads": (
        r"^(\w+ +\d+ \S+) .*?\[UFW (\w+)\] .*?MAC=(\S*) SRC=(\S+) DST=(\S+) LEN=(\d+) .*?TTL=(\d+) "
        r".*?PROTO=(\S+) SPT=(\d+) DPT=(\d+) .*?RES=\S+ ([A-Z ]*)URGP"
    ),
}


class Measurement(NamedTuple):
    full_run: Run
    startup_run: Run

    def compute_steady_rate(self, record_count):
        return record_count / (self.full_run.seconds - self.startup_run.seconds)

    def format_cell(self, record_count):
        rate = self.compute_steady_rate(record_count)
        return f"{rate / 1e6:.2f}M/s + {self.startup_run.seconds:.2f} s, {self.full_run.mebibytes:,.0f} MiB"


def time_analyze(path, repeats=3):
    return time_command([*CISA, "analyze", path], repeats)


def measure_suricata(path, tiny_path, repeats):
    """Measure Suricata in the run mode that is fastest on `path`."""
    with tempfile.TemporaryDirectory() as directory:
        command = [*suricata.build_command(Path(directory)), "--runmode"]
        runs = {mode: time_command([*command, mode, "-r", path], repeats) for mode in ("single", "autofp")}
    fastest_mode = min(runs, key=runs.get)
    with tempfile.TemporaryDirectory() as directory:
        command = [*suricata.build_command(Path(directory)), "--runmode", fastest_mode, "-r", tiny_path]
        return Measurement(runs[fastest_mode], time_command(command))


def format_row(workload, record_count, cisa_result, baseline_result, baseline_name):
    steady_rate = cisa_result.compute_steady_rate(record_count)
    steady_speedup = steady_rate / baseline_result.compute_steady_rate(record_count)
    total_speedup = baseline_result.full_run.seconds / cisa_result.full_run.seconds
    return (
        workload,
        cisa_result.format_cell(record_count),
        f"{baseline_name}: {baseline_result.format_cell(record_count)}",
        f"{steady_speedup:.1f}x",
        f"{total_speedup:.1f}x",
    )


def print_flood_detections(flood_path, scanners):
    verdicts = parse_json_lines(time_command([*CISA, "analyze", "--json", flood_path], 1).output)
    flagged = {
        verdict["source"] for verdict in verdicts if "incident" in verdict and verdict["class"] != "flood"
    }
    detected_count = len(flagged & scanners.keys())
    print(f"In the flood: {detected_count} of 100 scanners, {len(flagged) - detected_count} others")


def print_startup_time(seconds):
    numba_seconds = time_command([sys.executable, "-c", "import numba"], 5).seconds
    print(
        f"Start-up: {seconds:.2f} s, {seconds / numba_seconds:.1f}x importing numba ({numba_seconds:.2f} s)"
    )


def iter_capture_rows(packet_count, include_ipv6_and_udp, is_quick):
    tiny_path = workloads.generate_mixed_capture(2000)
    time_analyze(tiny_path, 1)  # compiles the kernels before timing
    startup_run = time_analyze(tiny_path, 5)
    flood_count = packet_count * 2 // 5 if is_quick else packet_count  # Suricata is slowest on the flood
    flood_path, scanners = workloads.generate_flood_capture(flood_count)
    captures = {
        "Mixed capture": workloads.generate_mixed_capture(packet_count),
        "Heavy-tailed capture": workloads.generate_heavy_tailed_capture(packet_count),
        "Forged SYNs": flood_path,
    }
    if include_ipv6_and_udp:
        captures["IPv6 capture"] = workloads.generate_ipv6_capture(packet_count)
        captures["UDP capture"] = workloads.generate_udp_capture(packet_count)
    for name, path in captures.items():
        repeats = 1 if is_quick or path == flood_path else 2
        suricata_result = measure_suricata(path, tiny_path, repeats)
        cisa_result = Measurement(time_analyze(path), startup_run)
        record_count = flood_count if path == flood_path else packet_count
        workload = f"{name}, {record_count:,} packets"
        yield format_row(workload, record_count, cisa_result, suricata_result, "Suricata")
    print_flood_detections(flood_path, scanners)
    print_startup_time(startup_run.seconds)


def iter_log_rows(line_count, is_quick):
    path = workloads.generate_ufw_log(line_count)
    tiny_path = workloads.generate_ufw_log(100)
    time_analyze(tiny_path, 1)  # compiles the kernels before timing
    cisa_result = Measurement(time_analyze(path), time_analyze(tiny_path, 5))
    commands = {}
    if importlib.util.find_spec("duckdb"):
        commands["a DuckDB query"] = [sys.executable, "-c", DUCKDB_SCRIPT]
    else:
        print("DuckDB is not installed, so its query is skipped; it is in the `bench` extra")
    if not is_quick:
        commands |= {name: [sys.executable, "-c", REGEX_SCRIPT, regex] for name, regex in REGEXES.items()}
    for name, command in commands.items():
        peer_result = Measurement(time_command([*command, path]), time_command([*command, tiny_path]))
        yield format_row(f"ufw log, {line_count:,} lines", line_count, cisa_result, peer_result, name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplier for 5M packets and 2M lines")
    parser.add_argument("--more", action="store_true", help="add IPv6 and UDP captures")
    parser.add_argument("--quick", action="store_true", help="fewer Suricata runs, a smaller flood, no regex")
    options = parser.parse_args()
    rows = []
    if shutil.which("suricata"):
        rows += iter_capture_rows(int(5e6 * options.scale), options.more, options.quick)
    else:
        print("Suricata is not installed, so the captures are skipped")
    rows += iter_log_rows(int(2e6 * options.scale), options.quick)
    print_table(("Work", "CISA: steady rate + start-up", "Peer", "Steady", "Whole run"), rows)


if __name__ == "__main__":
    main()
