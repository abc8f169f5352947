"""CPU per packet and loss of `cisa run` and of Suricata, on a veth pair between two network namespaces."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks import suricata, workloads
from tests.benchmarks.timing import get_cpu_seconds, print_table
from tests.namespaces import create_veth_pairs, enter_network_namespace
from tests.support import Daemon, wait_until

PACKET_COUNT = 5_000_000
RATES = (20_000, 100_000, 300_000, None)  # packets per second; None is unlimited
MAX_REPLAY_SECONDS = 15
DRAIN_SECONDS = 1.5
# Suricata's fastest configuration in this benchmark: one worker on a TPACKET_V3 ring.
AF_PACKET_SETTINGS = {
    "interface": "sensor",
    "threads": 1,
    "use-mmap": "yes",
    "tpacket-v3": "yes",
    "ring-size": 20_000,
    "block-size": 1 << 17,
    "block-timeout": 20,
    "checksum-checks": "no",
}


class Measurement(NamedTuple):
    offered_rate: float
    cpu_seconds_per_packet: float
    loss_rate: float

    def __str__(self):
        return (
            f"{self.offered_rate:,.0f}/s, {self.cpu_seconds_per_packet * 1e9:,.0f} ns, {self.loss_rate:.2%}"
        )


def replay_capture(peer_prefix, capture, rate, pid):
    """Return the number of packets sent, their actual rate, and the CPU seconds that process `pid` used."""
    count = min(PACKET_COUNT, (rate or PACKET_COUNT) * MAX_REPLAY_SECONDS)
    rate_flags = [f"--pps={rate}", "--pps-multi=64", "--timer=nano"] if rate else ["--topspeed"]
    initial_cpu_seconds = get_cpu_seconds(pid)
    command = [
        *peer_prefix,
        "tcpreplay",
        "-qi",
        "far0",
        "--no-flow-stats",
        f"--limit={count}",
        *rate_flags,
        capture,
    ]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    time.sleep(DRAIN_SECONDS)
    sent_count, seconds = re.search(r"Actual: (\d+) packets .* in ([\d.]+) seconds", report).groups()
    return int(sent_count), int(sent_count) / float(seconds), get_cpu_seconds(pid) - initial_cpu_seconds


def measure_cisa(peer_prefix, capture, rate, directory):
    with Daemon(directory, "--interface", "sensor") as daemon:
        sent_count, offered_rate, cpu_seconds = replay_capture(peer_prefix, capture, rate, daemon.process.pid)
        processed_count = daemon.get_metric("cisa_records_processed_total")
        return Measurement(offered_rate, cpu_seconds / sent_count, 1 - processed_count / sent_count)


def measure_suricata(peer_prefix, capture, rate, directory):
    command = [
        *suricata.build_command(directory, {"af-packet": [AF_PACKET_SETTINGS]}),
        "--runmode=workers",
        "--af-packet=sensor",
    ]
    log = directory / "suricata.out"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: "Engine started" in log.read_text())
            sent_count, offered_rate, cpu_seconds = replay_capture(peer_prefix, capture, rate, process.pid)
        finally:
            process.terminate()
    captured_count, dropped_count = map(
        int, re.search(r"packets: (\d+), drops: (\d+)", log.read_text()).groups()
    )
    processed_count = captured_count - dropped_count
    return Measurement(offered_rate, cpu_seconds / processed_count, 1 - processed_count / sent_count)


def iter_rows(peer_prefix, capture, rates):
    for rate in rates:
        with tempfile.TemporaryDirectory() as directory:
            cisa_result = measure_cisa(peer_prefix, capture, rate, Path(directory))
            suricata_result = measure_suricata(peer_prefix, capture, rate, Path(directory))
        cpu_ratio = cisa_result.cpu_seconds_per_packet / suricata_result.cpu_seconds_per_packet
        yield cisa_result, suricata_result, f"{cpu_ratio:.2f}"


def main():
    rates = [int(rate) or None for rate in sys.argv[1:]] or RATES
    header = "CISA: offered, CPU per packet, shed or lost", "Suricata: the same", "CPU ratio"
    capture = workloads.generate_mixed_capture(PACKET_COUNT)
    with enter_network_namespace(), create_veth_pairs("sensor") as peer_prefix:
        print_table(header, iter_rows(peer_prefix, capture, rates))


if __name__ == "__main__":
    main()
