"""Measures the connection history: `pages [MILLIONS]` or `cpu [RATE]`.

`pages` writes segments directly, and times the first and the repeated request of each page on a daemon.
`cpu` replays one log at RATE records a second (0 for no limit), with the history on and off.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cisa.history.floods import get_host_keys
from cisa.history.journal import Journal
from cisa.history.segments import write_segment
from cisa.history.store import MAX_SEGMENT_ROWS
from cisa.records import SECOND
from tests.history.traffic import generate_office_events
from tests.support import Daemon, format_log_line, format_port_scan_log, wait_until

GAP_SECONDS = 0.01
PAGE_PATHS = (
    "/connections",
    "/connections?src_ip=10.1.0.77",
    "/connections?dest_ip=10.9.0.77&dest_port=443",
    "/connections?dest_port=9",
    "/sources/10.1.9.9",
    "/targets/10.9.40.7",
    "/targets/10.9.0.0",
    "/targets/10.9.7.0/24",
    "/targets/192.0.2.1",
    "/api/connections?src_ip=10.1.3.3&limit=50",
    "/exposed",
    "/api/exposed",
)
CPU_CONNECTION_COUNT = 600_000


def read_usage(daemon):
    """Return the CPU seconds of `daemon`, and its peak memory in MiB."""
    directory = Path(f"/proc/{daemon.process.pid}")
    user_ticks, system_ticks = (directory / "stat").read_text().rpartition(")")[2].split()[11:13]
    peak_kilobytes = int((directory / "status").read_text().partition("VmHWM:")[2].split()[0])
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK"), peak_kilobytes >> 10


def write_history(directory, row_count):
    directory.mkdir(parents=True)
    rows = generate_office_events(np.random.default_rng(0), MAX_SEGMENT_ROWS, 0, GAP_SECONDS)
    src_keys = get_host_keys(rows["src_hi"], rows["src_lo"])
    dst_keys = get_host_keys(rows["dst_hi"], rows["dst_lo"])
    for index in range(-(-row_count // MAX_SEGMENT_ROWS)):
        path_prefix = directory / f"{index:010}_{int(time.time())}"
        write_segment(path_prefix, rows, np.arange(len(rows)), src_keys, dst_keys, is_flood=False)
        rows["time"] += int(MAX_SEGMENT_ROWS * GAP_SECONDS * SECOND)
    Journal(directory / f"{index + 1:010}.journal", time.time(), rows[:-1000])


def time_request(daemon, path):
    start_cpu_seconds, _ = read_usage(daemon)
    start_time = time.perf_counter()
    status, body = daemon.send_request(path)
    assert status == 200, body
    milliseconds = 1000 * (time.perf_counter() - start_time)
    return f"{milliseconds:5.0f} ms ({1000 * (read_usage(daemon)[0] - start_cpu_seconds):4.0f} ms CPU)"


def measure_pages(directory, millions=50):
    write_history(directory / "state" / "history", millions * 10**6)
    log = directory / "ufw.log"
    # With a scan at each end, the exposed services need every segment.
    end_seconds = millions * 10**6 * GAP_SECONDS
    scans = (("10.1.9.8", 0), ("10.1.9.9", end_seconds))
    log.write_text("".join(format_port_scan_log(src, range(1, 200), start) for src, start in scans))
    with Daemon(directory, "--replay", log) as daemon:
        wait_until(lambda: len(daemon.get("/api/incidents")) >= len(scans))
        print(daemon.get("/api/status")["history"], f"peak {read_usage(daemon)[1]} MiB")
        print("importing polars", time_request(daemon, "/connections?until=2000-01-01"))
        for path in PAGE_PATHS:
            print(
                f"{path:48} first {time_request(daemon, path)}, again {time_request(daemon, path)}",
                read_usage(daemon)[1],
            )
        print(f"peak {read_usage(daemon)[1]} MiB")


def measure_replay(directory, log, rate, is_enabled):
    shutil.rmtree(directory / "state", ignore_errors=True)
    arguments = ("--replay", log, *(("--rate", rate) if rate else ()))
    with Daemon(directory, *arguments, config=f"history.enabled = {str(is_enabled).lower()}") as daemon:
        start_cpu_seconds, _ = read_usage(daemon)
        while (status := daemon.get("/api/status"))["inputs"][0]["silent_seconds"] < 3 or (
            status["inputs"][0]["processed"] < CPU_CONNECTION_COUNT
        ):
            time.sleep(1)
        cpu_seconds, peak_megabytes = read_usage(daemon)
    print(
        f"{cpu_seconds - start_cpu_seconds:.2f} CPU seconds, peak {peak_megabytes} MiB, {status['history']}"
    )


def measure_cpu(directory, rate=20_000):
    rng = np.random.default_rng(0)
    log = directory / "ufw.log"
    with log.open("w") as file:
        for index, (client, server) in enumerate(rng.integers(0, 5000, (CPU_CONNECTION_COUNT, 2)).tolist()):
            src = f"10.1.{client >> 8}.{client & 255}"
            dst = f"10.9.{client % 16}.{server % 8}"
            sport = 1024 + index % 60_000
            file.write(format_log_line(index * GAP_SECONDS, src, dst, 443, sport=sport, prefix="[UFW ALLOW]"))
    for is_enabled in (False, True):
        measure_replay(directory, log, rate, is_enabled)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure = {"pages": measure_pages, "cpu": measure_cpu}[sys.argv[1]]
        measure(Path(temporary_directory), *map(int, sys.argv[2:]))
