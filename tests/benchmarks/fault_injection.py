"""Seeded fault injection: a daemon under random faults must end with the incidents of a clean run.

python -m tests.benchmarks.fault_injection [--rounds 200] [--seed 1]

Each round appends traffic to a followed log, and injects one to three faults. The seed fixes the traffic and
the faults, but not what the daemon is doing when one arrives. The exit status is 1 if an incident is lost,
doubled, wrongly closed, wrongly open or without an alert. The faulty plugin's incidents are not compared.
"""

import argparse
import gzip
import ipaddress
import os
import random
import resource
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from cisa.config import Incidents
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.benchmarks import faulty_plugin
from tests.support import Daemon, append_text, format_log_line, wait_until

ROUND_SECONDS = 130  # of data time
QUIET_SECONDS = 60 * Incidents().quiet_minutes
STATUS_MARGIN_SECONDS = (
    2 * ROUND_SECONDS
)  # this close to its idle timeout, an incident may have either status
SLOW_SCAN_ROUNDS = 40
STORM_SCANNERS = 600
STORM_PROBABILITY = 0.1
CLOCK_ERRORS_SECONDS = (600, 2 * 3600, 12 * 3600, 365 * 86400, -2 * 86400, -365 * 86400)
FULL_DISK_FILE_BYTES = 16384  # RLIMIT_FSIZE: a write beyond this offset fails
SETTLE_TIMEOUT_SECONDS = 60

FAULT_WEIGHTS = {
    "write_bad_clock": 20,
    "poison_plugin": 20,
    "reload_config": 16,
    "rotate_log": 16,
    "fill_disk": 8,
    "free_disk": 12,
    "kill_daemon": 6,
    "corrupt_checkpoint": 1.5,
    "corrupt_incident": 1.5,
}
CLEAN_CONFIG = "checkpoint_seconds = 1\nstall_seconds = 2\n"
FAULTY_CONFIG = f"{CLEAN_CONFIG}[algorithms.faulty]\nimport = '{faulty_plugin.__name__}:FaultyPlugin'\n"


class Traffic:
    """The log text of each round: a fast scan, slow scans that span many rounds, and sometimes a storm."""

    def __init__(self, round_count, seed):
        self.scanners = set()
        self._rng = random.Random(seed)
        self._slow_scans = []
        self.rounds = [self._generate_round(index, round_count) for index in range(round_count)]

    def _create_scan(self, probe_count):
        """Return the probes of a new scanner. Its target and ports are random, so it joins no group."""
        index = len(self.scanners)
        scanner = str(ipaddress.ip_address("20.0.0.1") + index * 66_049)
        self.scanners.add(scanner)
        target = str(ipaddress.ip_address("10.0.0.1") + self._rng.randrange(1 << 23))
        return [(scanner, target, port) for port in self._rng.sample(range(1024, 30_000), probe_count)]

    def _generate_round(self, index, round_count):
        # A slow scan is detected late, so none starts so late that a lost checkpoint could hide it.
        if index % 5 == 0 and index + SLOW_SCAN_ROUNDS // 2 <= round_count:
            self._slow_scans.append(self._create_scan(3 * SLOW_SCAN_ROUNDS))
        probes = [scan.pop() for scan in self._slow_scans for _ in range(3) if scan]
        if self._rng.random() < STORM_PROBABILITY:
            probes += [probe for _ in range(STORM_SCANNERS) for probe in self._create_scan(12)]
        probes += self._create_scan(13)
        last_scanner = probes[-1][0]
        start = index * ROUND_SECONDS + 1
        lines = (format_log_line(start + offset / 1000, *probe) for offset, probe in enumerate(probes))
        return "".join(lines), last_scanner


def get_incidents(daemon, query=""):
    return [
        incident
        for incident in daemon.get(f"/api/incidents.json{query}")
        if incident["class"] != faulty_plugin.LABEL
    ]


def get_idle_seconds(incident, round_index):
    """Return the time from the last evidence of `incident` to the start of a round."""
    last_seen = datetime.fromisoformat(incident["last_seen"]).timestamp() - BASE_TIME_SECONDS
    return round_index * ROUND_SECONDS - last_seen


def count_identities(incidents):
    return Counter((incident["kind"], incident["source"], incident["class"]) for incident in incidents)


def wait_until_caught_up(daemon, last_scanner):
    """Wait for the incident of the log's last scanner, and then for empty queues."""
    wait_until(lambda: get_incidents(daemon, f"?q={last_scanner}"), SETTLE_TIMEOUT_SECONDS)
    wait_until(lambda: not daemon.get("/api/status")["queues"]["data_manager"], SETTLE_TIMEOUT_SECONDS)


def run_clean(directory, traffic):
    """Return the incidents of a daemon that reads the same traffic without any fault."""
    log = directory / "ufw.log"
    log.write_text("".join(text for text, _ in traffic.rounds))
    with Daemon(directory, "--follow", log, config=CLEAN_CONFIG) as daemon:
        wait_until_caught_up(daemon, traffic.rounds[-1][1])
        wait_until(lambda: traffic.scanners <= {incident["source"] for incident in get_incidents(daemon)})
        return get_incidents(daemon)


class FaultyRun:
    """A daemon with a method for each key of `FAULT_WEIGHTS`."""

    def __init__(self, directory, seed):
        self.fault_counts = Counter()
        self.quarantined_sources = set()
        self.wrongly_closed_sources = set()
        self._directory = directory
        self._rng = random.Random(f"faults {seed}")
        self._log = directory / "ufw.log"
        self._fault_file = directory / "plugin_fault"
        self._round_index = 0
        self._last_scanner = None
        self._is_disk_full = False
        self._log.touch()
        self._fault_file.touch()
        self._start_daemon()

    def run_round(self, index, text, last_scanner):
        self._round_index = index
        self._last_scanner = last_scanner
        append_text(self._log, text)
        for fault in self._rng.choices(
            list(FAULT_WEIGHTS), FAULT_WEIGHTS.values(), k=self._rng.randint(1, 3)
        ):
            time.sleep(self._rng.uniform(0, 0.2))
            self.fault_counts[fault] += 1
            getattr(self, fault)()
        assert self.daemon.process.poll() is None, self.daemon.log
        # A wrong closure could be hidden by the end, since later evidence opens the incident again.
        for incident in self.daemon.get("/api/incidents?status=closed&sort=last_seen&limit=5"):
            if incident["class"] != faulty_plugin.LABEL and self.is_wrongly_closed(incident):
                self.wrongly_closed_sources.add(incident["source"])

    def is_wrongly_closed(self, incident):
        idle_seconds = get_idle_seconds(incident, self._round_index)
        return incident["status"] != "open" and idle_seconds < QUIET_SECONDS - STATUS_MARGIN_SECONDS

    def is_wrongly_open(self, incident):
        idle_seconds = get_idle_seconds(incident, self._round_index)
        return incident["status"] == "open" and idle_seconds > QUIET_SECONDS + STATUS_MARGIN_SECONDS

    def write_bad_clock(self):
        """Append permitted connections from another firewall, whose clock is wrong."""
        error = self._rng.choice(CLOCK_ERRORS_SECONDS)
        seconds = self._round_index * ROUND_SECONDS + error
        for offset in range(8):
            line = format_log_line(seconds + offset, "10.200.0.1", "10.200.0.2", 443, prefix="[UFW ALLOW]")
            append_text(self._log, line.replace(" gate ", f" skewed{CLOCK_ERRORS_SECONDS.index(error)} "))

    def poison_plugin(self):
        self._fault_file.write_text(self._rng.choice(faulty_plugin.FAULTS))

    def reload_config(self):
        self.daemon.process.send_signal(signal.SIGHUP)

    def rotate_log(self):
        """Rotate as logrotate does with `compress` and `delaycompress`."""
        log = self._log
        for number in range(len(list(self._directory.glob("ufw.log.*.gz"))) + 1, 1, -1):
            Path(f"{log}.{number}.gz").rename(f"{log}.{number + 1}.gz")
        previous = Path(f"{log}.1")
        if previous.exists():
            compressed = Path(f"{log}.2.gz")
            compressed.write_bytes(gzip.compress(previous.read_bytes(), 1))
            status = previous.stat()
            os.utime(compressed, ns=(status.st_atime_ns, status.st_mtime_ns))
            previous.unlink()
        log.rename(previous)
        log.touch()

    def fill_disk(self):
        self._is_disk_full = True
        self._limit_file_size(FULL_DISK_FILE_BYTES)

    def free_disk(self):
        self._is_disk_full = False
        self._limit_file_size(resource.RLIM_INFINITY)

    def kill_daemon(self):
        self.daemon.kill_process()
        self._start_daemon()

    def corrupt_checkpoint(self):
        self._stop_daemon()
        path = self.daemon.state / "checkpoint"
        data = path.read_bytes()
        offset = int(self._rng.random() * len(data))
        tail = self._rng.choice((b"", bytes([data[offset] ^ 1]) + data[offset + 1 :]))
        path.write_bytes(data[:offset] + tail)
        self._start_daemon()

    def corrupt_incident(self):
        """Make one row undecodable. Its incident is quarantined, so its source is no longer compared."""
        self._stop_daemon()
        with closing(sqlite3.connect(self.daemon.state / "incidents.db")) as connection, connection:
            rows = connection.execute("SELECT id, body ->> '$.finding.subject' FROM incidents").fetchall()
            incident_id, source = rows[int(self._rng.random() * len(rows))]
            connection.execute("UPDATE incidents SET body = '{\"id\": 1}' WHERE id = ?", [incident_id])
        self.quarantined_sources.add(source)
        self._start_daemon()

    def _limit_file_size(self, max_bytes):
        resource.prlimit(self.daemon.process.pid, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))

    def _start_daemon(self):
        self.daemon = Daemon(
            self._directory,
            "--follow",
            self._log,
            config=FAULTY_CONFIG,
            env={faulty_plugin.FAULT_FILE_VARIABLE: str(self._fault_file)},
        )
        if self._is_disk_full:
            self.fill_disk()
        self.daemon.__enter__()

    def _stop_daemon(self):
        """Stop with all input stored. Nothing else records which rotated files are unread."""
        self.free_disk()
        wait_until_caught_up(self.daemon, self._last_scanner)
        assert self.daemon.stop_process() == 0, self.daemon.log


def find_errors(run, expected_incidents):
    """Compare the incidents of `run` with `expected_incidents`. Return the sources by kind of error."""
    incidents = get_incidents(run.daemon)
    expected = count_identities(expected_incidents)
    actual = count_identities(incidents)
    alerted_ids = {alert["cisa"]["id"] for alert in run.daemon.read_alerts()}
    errors = {
        "lost": {source for _, source, _ in expected - actual},
        "doubled or invented": {source for _, source, _ in actual - expected},
        "wrongly closed": {incident["source"] for incident in filter(run.is_wrongly_closed, incidents)},
        "wrongly open": {incident["source"] for incident in filter(run.is_wrongly_open, incidents)},
        "without an alert": {
            incident["source"] for incident in incidents if incident["id"] not in alerted_ids
        },
    }
    errors["wrongly closed"] |= run.wrongly_closed_sources
    return {kind: sorted(sources - run.quarantined_sources) for kind, sources in errors.items()}


def run_benchmark(directory, round_count, seed):
    """Return the errors of the faulty run, as `find_errors` does."""
    traffic = Traffic(round_count, seed)
    for name in ("clean", "faulty"):
        (directory / name).mkdir()
    expected_incidents = run_clean(directory / "clean", traffic)
    run = FaultyRun(directory / "faulty", seed)
    try:
        for index, (text, last_scanner) in enumerate(traffic.rounds):
            run.run_round(index, text, last_scanner)
        run.free_disk()
        deadline = time.monotonic() + SETTLE_TIMEOUT_SECONDS
        with suppress(AssertionError):  # the comparison reports what is missing
            wait_until_caught_up(run.daemon, traffic.rounds[-1][1])
        while any((errors := find_errors(run, expected_incidents)).values()) and time.monotonic() < deadline:
            time.sleep(3)
    finally:
        run.daemon.kill_process()
    print(f"{round_count} rounds, seed {seed}: {len(expected_incidents):,} incidents in the clean run")
    print("Faults:", ", ".join(f"{count} {fault}" for fault, count in run.fault_counts.most_common()))
    return errors


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", action="store_true", help="keep the logs and the state directories")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="cisa-faults-", delete=not options.keep) as directory:
        if options.keep:
            print(f"Files are in {directory}")
        errors = run_benchmark(Path(directory), options.rounds, options.seed)
    for kind, sources in errors.items():
        print(f"{kind}: {len(sources)}", *sources[:5])
    sys.exit(any(errors.values()))


if __name__ == "__main__":
    main()
