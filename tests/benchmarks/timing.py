"""Time and memory measurement of whole processes."""

import subprocess
import sys
import time
from typing import NamedTuple

from tests.support import ENVIRONMENT

# A child inherits its parent's peak RSS, so each command is started by a small launcher process.
_LAUNCHER = """
import os, subprocess, sys, time
start_time = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
seconds = time.perf_counter() - start_time
print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=sys.stderr)
sys.exit(bool(status))
"""


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float  # peak RSS
    output: bytes


def time_command(command, repeats=3) -> Run:
    """Run `command` `repeats` times, and return the run with the shortest wall time."""
    runs = []
    for _ in range(repeats):
        launcher_command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        result = subprocess.run(launcher_command, capture_output=True, check=True, env=ENVIRONMENT)
        runs.append(Run(*map(float, result.stderr.split()), result.stdout))
    return min(runs)


def get_cpu_seconds(pid):
    """Return the user and system CPU time of all threads of the running process `pid`."""
    return time.clock_gettime(~pid << 3 | 2)  # the clock ID that clock_getcpuclockid(3) returns


def print_table(header, rows):
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
