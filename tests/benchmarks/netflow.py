"""CPU per flow record and loss of `cisa run --netflow`, and of nfcapd, on softflowd's exports.

nfcapd only decodes and stores. CISA is therefore measured twice: the collector alone, which decodes without
storing, and the whole daemon, which also pairs the records and classifies their sources.
Each `measure_*` function returns the CPU seconds used and the number of records processed.
"""

import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from tests.benchmarks import workloads
from tests.benchmarks.timing import get_cpu_seconds, print_table
from tests.inputs.netflow_exports import capture_softflowd_exports, decode_exports
from tests.namespaces import enter_network_namespace
from tests.support import ENVIRONMENT, Daemon

PACKET_COUNT = 5_000_000
RECORDS_PER_SECOND = 200_000
HOST = "127.0.0.1"
PORT = 2055
DRAIN_SECONDS = 1.5
DATAGRAMS_PER_BURST = 64

COLLECTOR_SCRIPT = f"""
import select, sys
from cisa.inputs.feeds.netflow import NetflowFeed
feed = NetflowFeed("{HOST}:{PORT}")
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    feed.poll_batch(0.25)
print(feed.stats.read)
"""


def load_exports(version):
    """Return softflowd's datagrams for the mixed capture, in the NetFlow `version`."""

    def iter_chunks():
        payloads = capture_softflowd_exports(workloads.generate_mixed_capture(PACKET_COUNT), "-v", version)
        yield msgspec.msgpack.encode(payloads)

    path = workloads.get_cached_file(f"exports-{PACKET_COUNT}-{version}", iter_chunks())
    return msgspec.msgpack.decode(path.read_bytes())


def send_datagrams(payloads, seconds, pid):
    """Send `payloads` evenly over `seconds`, and return the CPU seconds that process `pid` used."""
    initial_cpu_seconds = get_cpu_seconds(pid)
    start_time = time.monotonic()
    with socket.socket(type=socket.SOCK_DGRAM) as exporter:
        for start in range(0, len(payloads), DATAGRAMS_PER_BURST):
            send_time = start_time + seconds * start / len(payloads)
            time.sleep(max(send_time - time.monotonic(), 0))
            for payload in payloads[start : start + DATAGRAMS_PER_BURST]:
                exporter.sendto(payload, (HOST, PORT))
    time.sleep(DRAIN_SECONDS)
    return get_cpu_seconds(pid) - initial_cpu_seconds


def measure_collector(payloads, seconds, _directory):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", COLLECTOR_SCRIPT], env=ENVIRONMENT, **pipes) as process:
        process.stdout.readline()
        cpu_seconds = send_datagrams(payloads, seconds, process.pid)
        return cpu_seconds, int(process.communicate()[0])


def measure_daemon(payloads, seconds, directory):
    with Daemon(directory, "--netflow", f"{HOST}:{PORT}") as daemon:
        cpu_seconds = send_datagrams(payloads, seconds, daemon.process.pid)
        return cpu_seconds, daemon.get_metric("cisa_records_processed_total")


def measure_nfcapd(payloads, seconds, directory):
    command = ["nfcapd", "-b", HOST, "-p", str(PORT), "-w", directory, "-B", str(32 << 20)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            time.sleep(1)
            cpu_seconds = send_datagrams(payloads, seconds, process.pid)
        finally:
            process.terminate()
        return cpu_seconds, sum(map(int, re.findall(r"Flows: (\d+)", process.communicate()[0])))


def iter_rows(rate):
    for name, version in (("NetFlow v5", "5"), ("NetFlow v9", "9"), ("IPFIX", "10")):
        payloads = load_exports(version)
        cells = []
        sent_count = len(decode_exports(payloads)[0])
        for measure in (measure_nfcapd, measure_collector, measure_daemon):
            with enter_network_namespace(), tempfile.TemporaryDirectory() as directory:
                cpu_seconds, processed_count = measure(payloads, sent_count / rate, Path(directory))
            loss_rate = max(1 - processed_count / sent_count, 0)
            cells.append(f"{cpu_seconds / processed_count * 1e9:,.0f} ns, {loss_rate:.2%}")
        yield name, f"{sent_count:,}", *cells


def main():
    header = (
        "Format",
        "Records",
        "nfcapd: CPU per record, shed or lost",
        "CISA's collector",
        "CISA's whole daemon",
    )
    print_table(header, iter_rows(int(sys.argv[1]) if sys.argv[1:] else RECORDS_PER_SECOND))


if __name__ == "__main__":
    main()
