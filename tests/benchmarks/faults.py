"""The daemon with default settings under SIGKILLs, a spoofed SYN flood, a simulated week and idle input."""

import argparse
import re
import tempfile
import time
from itertools import islice
from pathlib import Path

from tests.benchmarks import workloads
from tests.daemon.test_durability import survive_kills
from tests.support import Daemon, wait_until


def read_memory_mib(daemon, field):
    """Read `field`, such as VmRSS, from the daemon's /proc status file."""
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) // 1024


def measure_cpu_usage(daemon, seconds=30):
    """Return the fraction of one core that the daemon uses during the next `seconds`."""
    initial_cpu_seconds = daemon.get_metric("process_cpu_seconds_total")
    time.sleep(seconds)
    return (daemon.get_metric("process_cpu_seconds_total") - initial_cpu_seconds) / seconds


def wait_until_processed(daemon, record_count):
    while daemon.get_metric("cisa_records_received_total") < record_count or daemon.get_metric(
        "cisa_queue_depth"
    ):
        time.sleep(0.5)


def measure_kills(directory):
    line_count, incident_count, alert_count = survive_kills(directory, 100, seed=int(time.time()))
    print(
        f"100 kills: {line_count:,} lines each counted once, {incident_count} incidents, {alert_count} alerts"
    )


def measure_flood(directory):
    capture, scanners = workloads.generate_flood_capture(5_000_000)
    with Daemon(directory, "--replay", capture, "--rate", "1e6") as daemon:
        wait_until_processed(daemon, 5_000_000)
        time.sleep(5)
        wait_until(lambda: not daemon.get_metric("cisa_queue_depth"))
        incidents = daemon.get("/api/incidents")
        flagged = {incident["source"] for incident in incidents if incident["class"] != "flood"}
        shed_count = daemon.get_metric("cisa_records_shed_total")
        print(
            f"5M spoofed SYNs at 1M/s: {len(flagged & scanners.keys())} of 100 scanners found, "
            f"{len(flagged - scanners.keys())} false positives, "
            f"{len(incidents) - len(flagged)} flood incident, "
            f"{shed_count:,.0f} shed, peak {read_memory_mib(daemon, 'VmHWM')} MiB"
        )


def measure_week(directory, lines_per_day=300_000):
    log = directory / "ufw.log"
    log.touch()
    daily_memory_mib = []
    with (
        Daemon(directory, "--follow", log) as daemon,
        workloads.generate_ufw_log(7 * lines_per_day, days=7).open() as lines,
    ):
        print(f"Idle and empty: {measure_cpu_usage(daemon):.2%} of a core")
        for quarter_day in range(1, 7 * 4 + 1):
            with log.open("a") as file:
                file.writelines(islice(lines, lines_per_day // 4))
            wait_until_processed(daemon, quarter_day * lines_per_day // 4)
            if quarter_day % 4 == 0:
                daily_memory_mib.append(read_memory_mib(daemon, "VmRSS"))
        print(f"A week of {lines_per_day:,} lines a day, MiB after each day: {daily_memory_mib}")
        source_count = daemon.get_metric("cisa_sources")
        print(f"Idle with {source_count:,.0f} sources: {measure_cpu_usage(daemon):.2%} of a core")


def main():
    benchmarks = {"flood": measure_flood, "week": measure_week, "kills": measure_kills}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks)
    options = parser.parse_args()
    names = [options.only] if options.only else list(benchmarks)
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory))


if __name__ == "__main__":
    main()
