"""CPU and bytes per connection for each role, beside one process on the same input.

    python -m tests.benchmarks.cluster [--packets N] [--workers N...] [--repeats N] [WORKLOAD...]

CPU is counted from the moment that a process is ready until every connection is judged. The checkpoint that
it then writes as it stops is counted apart, since its cost follows the sources and not the connections.
"""

import argparse
import json
import os
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

from cisa.bus.partitions import PARTITION_COUNT
from tests.benchmarks import workloads
from tests.benchmarks.timing import get_cpu_seconds, print_table
from tests.cluster.support import Cluster, Server, wait_until_joined
from tests.support import Daemon

LIVE_SECONDS = 20
LIVE_RATE = 100_000
WORKLOADS = {
    "mixed": lambda packets: [workloads.generate_mixed_capture(packets)],
    "live": lambda _: [workloads.generate_mixed_capture(LIVE_SECONDS * LIVE_RATE), "--rate", LIVE_RATE],
    "20-inputs": lambda _: build_replay_arguments(20),
    "50-inputs": lambda _: build_replay_arguments(50),
    "ufw": lambda packets: [workloads.generate_ufw_log(packets // 5)],
    "flood": lambda packets: [workloads.generate_flood_capture(packets // 2)[0]],
}
CONFIG = "checkpoint_seconds = 100000"
FLOW_TIMEOUT_SECONDS = 4  # the last flows wait this long for a response
ROLES = ("sensor", "worker", "console", "server")


def build_replay_arguments(count):
    """Return arguments for `count` inputs, whose small batches load the cluster like `count` sensors."""
    rate = LIVE_RATE // count
    paths = [workloads.generate_mixed_capture(LIVE_SECONDS * rate, seed) for seed in range(count)]
    return [*(argument for path in paths for argument in ("--replay", path)), "--rate", rate][1:]


def measure_startup_cpu(daemon):
    while "ready at" not in daemon.log:
        assert daemon.process.poll() is None, daemon.log
        time.sleep(0.002)
    cpu_seconds = get_cpu_seconds(daemon.process.pid)
    daemon.__enter__()
    return cpu_seconds


def wait_until_finished(daemon):
    """Return the status once the input has ended and all queues are empty."""
    while True:
        time.sleep(1)
        status = daemon.get("/api/status")
        counts = Counter()
        for member in status["members"]:
            counts[member["role"]] += member["connections"]
        idle_times = [feed["received"] and feed["silent_seconds"] for feed in status["inputs"]]
        has_ended = min(idle_times, default=0) > FLOW_TIMEOUT_SECONDS
        has_backlog = any(status["queues"].values()) or any(
            member["backlog_bytes"] for member in status["members"]
        )
        if has_ended and not has_backlog and counts["sensor"] == counts["worker"]:
            return status


def measure_shutdown_cpu(daemon):
    before = get_cpu_seconds(daemon.process.pid)
    daemon.process.terminate()
    _, _, usage = os.wait4(daemon.process.pid, 0)
    daemon.process.returncode = 0
    return usage.ru_utime + usage.ru_stime - before


def measure_single_process(directory, arguments):
    daemon = Daemon(directory, "--replay", *arguments, config=CONFIG)
    try:
        before = measure_startup_cpu(daemon)
        wait_until_finished(daemon)
        return get_cpu_seconds(daemon.process.pid) - before, measure_shutdown_cpu(daemon)
    finally:
        daemon.kill_process()


def measure_cluster(directory, arguments, count):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    config = f"http: '127.0.0.1:{port}'\njetstream {{ store_dir: '{directory}/store' }}"
    partition_ranges = [
        f"{PARTITION_COUNT * n // count}-{PARTITION_COUNT * (n + 1) // count - 1}" for n in range(count)
    ]
    with Server(directory, config) as server, Cluster(directory, server, CONFIG) as cluster:
        console, *workers = wait_until_joined(
            cluster.launch_role("console", "console"),
            *(
                cluster.launch_role("worker", f"worker-{partition_range}", "--partitions", partition_range)
                for partition_range in partition_ranges
            ),
        )
        sensor = cluster.launch_role("sensor", "sensor", "--replay", *arguments)
        cpu = Counter(sensor=-measure_startup_cpu(sensor))
        others = [("console", console), ("server", server), *(("worker", worker) for worker in workers)]
        for role, process_owner in others:
            cpu[role] -= get_cpu_seconds(process_owner.process.pid)
        status = wait_until_finished(console)
        for role, process_owner in (("sensor", sensor), *others):
            cpu[role] += get_cpu_seconds(process_owner.process.pid)
        traffic = Counter()
        with urlopen(f"http://127.0.0.1:{port}/connz") as response:
            for client in json.load(response)["connections"]:
                traffic[client["name"].partition("-")[0]] += client["in_bytes"] + client["out_bytes"]
        server_cpu_before = get_cpu_seconds(server.process.pid)
        checkpoint_cpu = (
            sum(map(measure_shutdown_cpu, workers)) + get_cpu_seconds(server.process.pid) - server_cpu_before
        )
        connections = next(
            member["connections"] for member in status["members"] if member["role"] == "sensor"
        )
        return sum(cpu.values()), cpu, traffic, connections, sum(status["sources_by_level"]), checkpoint_cpu


def measure_best_run(repeats, run, *arguments):
    results = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory:
            results.append(run(Path(directory), *arguments))
    return min(results, key=lambda result: result[0])


def iter_rows(options):
    for name in options.workloads or WORKLOADS:
        arguments = WORKLOADS[name](options.packets)
        single_cpu, single_checkpoint_cpu = measure_best_run(
            options.repeats, measure_single_process, arguments
        )
        for count in options.workers:
            total, cpu, traffic, connections, sources, checkpoint_cpu = measure_best_run(
                options.repeats, measure_cluster, arguments, count
            )
            cpu_seconds = [single_cpu, *(cpu[role] for role in ROLES)]
            row = [name, count, f"{connections:,}"]
            row += [f"{1e6 * seconds / connections:.2f}" for seconds in cpu_seconds]
            row.append(f"{total / single_cpu - 1:+.0%}")
            row += [f"{traffic[role] / connections:.1f}" for role in ROLES[:3]]
            row += [f"{sources:,}", f"{single_checkpoint_cpu:.2f} / {checkpoint_cpu:.2f}"]
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--packets", type=int, default=10_000_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=2)
    header = ["Input", "Workers", "Connections", "One process, µs"]
    header += [f"{role}, µs" for role in ROLES]
    header.append("More CPU")
    header += [f"{role}, bytes" for role in ROLES[:3]]
    header += ["Sources", "Checkpoint, s: one / cluster"]
    print_table(header, iter_rows(parser.parse_args()))


if __name__ == "__main__":
    main()
