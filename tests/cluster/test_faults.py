"""A sequence of faults in one cluster, on the shipped server configuration, in a private network.

It is one test because every process takes seconds to start.
"""

import itertools
import signal
import socket
import ssl
import subprocess
import time
from collections import Counter

import anyio
import msgspec
import pytest

from cisa.addresses import split_address
from cisa.bus.partitions import compute_partitions
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.cluster.support import Cluster, Server, get_members, wait_until_joined
from tests.namespaces import create_veth_pairs, enter_network_namespace, require_programs, run_ip
from tests.support import (
    ROOT,
    append_text,
    format_log_line,
    format_port_scan_log,
    get_flagged_sources,
    run_cli,
    wait_until,
)

nats = pytest.importorskip("nats")

SERVER_HOST = "10.77.0.1"
REMOTE_SYSLOG_ADDRESS = ("10.78.0.2", 5514)
OUTAGE_SECONDS = 30
CONFIG = """
checkpoint_seconds = 2
memory_mb = 400
[cluster]
user = "ROLE"
password_file = "{0}/ROLE.password"
ca_file = "{0}/server.pem"
buffer_mb = 0.03
"""


def get_log_time():
    return time.time() - BASE_TIME_SECONDS


def iter_source_addresses(partitions):
    """Yield addresses in `partitions`, far enough apart not to form a group."""
    for index in range(256):
        address = f"100.{64 + index % 64}.{index}.7"
        hi, lo = split_address(address)
        if compute_partitions([hi], [lo])[0] in partitions:
            yield address


class ClusterFixture:
    def __init__(self, directory, cluster, remote_prefix, syslog):
        self.directory = directory
        self.cluster = cluster
        self.server = cluster.server
        self._syslog = syslog
        self.low_sources = iter_source_addresses(range(8))
        self.high_sources = iter_source_addresses(range(8, 16))
        self.logs = [directory / "a.log", directory / "b.log"]
        self.expected = set()  # the subjects that must have exactly one alert
        self.remote_prefix = remote_prefix
        for log in self.logs:
            log.touch()
        self.console, self.first_worker, self.second_worker, *self.sensors = wait_until_joined(
            cluster.launch_role("console", "console"),
            cluster.launch_role("worker", "first", "--partitions", "0-7"),
            cluster.launch_role("worker", "second", "--partitions", "8-15"),
            cluster.launch_role("sensor", "a", "--follow", self.logs[0]),
            cluster.launch_role("sensor", "b", "--follow", self.logs[1]),
            cluster.launch_role(
                "sensor", "far", "--syslog", "{}:{}".format(*REMOTE_SYSLOG_ADDRESS), prefix=remote_prefix
            ),
        )

    def send_log_text(self, sensor, text):
        if sensor < 2:
            append_text(self.logs[sensor], text)
        else:
            self._syslog.sendall("".join(f"<4>{line}" for line in text.splitlines(True)).encode())

    def send_scan(self, sensor, source, ports, skew=0):
        # Each source scans distinct ports, so that they do not form a distributed scan.
        base = 1000 + 100 * int(source.split(".")[2])
        self.send_log_text(
            sensor, format_port_scan_log(source, [base + port for port in ports], start=get_log_time() + skew)
        )

    def has_verdict(self, source, attempts, label="port_scan"):
        if label == "port_scan":
            self.expected.add(source)
        verdict = self.console.get_verdict(source)
        is_stored = ("incident" in verdict) == (label == "port_scan")
        return (
            is_stored
            and verdict["features"].get("attempts") == attempts
            and label in (verdict["class"], None)
        )

    def run_client(self, role, action, **options):
        password = (self.directory / f"{role}.password").read_text().strip()
        tls = ssl.create_default_context(cafile=self.directory / "server.pem")
        return self.server.run_client(
            action, user=role, password=password, tls=tls, inbox_prefix=f"_INBOX_{role}", **options
        )


@pytest.fixture
def deployment(tmp_path):
    require_programs("openssl")
    subprocess.run(
        [ROOT / "deploy/nats/make-secrets.sh", SERVER_HOST], cwd=tmp_path, check=True, capture_output=True
    )
    shipped = (ROOT / "deploy/nats/nats-server.conf").read_text()
    config = shipped.replace("/etc/cisa/nats", str(tmp_path)).replace(
        "/var/lib/cisa-nats", f"{tmp_path}/store"
    )
    with (
        enter_network_namespace(),
        create_veth_pairs("bus", "lan") as remote_prefix,
        socket.socket() as syslog,
    ):
        for number, name in enumerate(("bus", "lan")):
            run_ip(f"address add 10.{77 + number}.0.1/24 dev {name}")
            run_ip(f"address add 10.{77 + number}.0.2/24 dev far{number}", remote_prefix)
        run_ip("link set lo up", remote_prefix)
        with (
            Server(tmp_path, config, SERVER_HOST) as server,
            Cluster(tmp_path, server, CONFIG.format(tmp_path)) as cluster,
        ):
            deployment = ClusterFixture(tmp_path, cluster, remote_prefix, syslog)
            syslog.connect(REMOTE_SYSLOG_ADDRESS)
            yield deployment
            print(*(f"{log}:\n{log.read_text()}" for log in tmp_path.glob("*/daemon.log")), sep="\n")


def check_scan_across_three_skewed_sensors(deployment):
    source = next(deployment.high_sources)
    assert get_flagged_sources(format_port_scan_log(source, range(1, 5))) == {}
    for sensor, skew in enumerate((-3, 0, 4)):
        deployment.send_scan(sensor, source, range(4 * sensor, 4 * sensor + 4), skew)
    wait_until(lambda: deployment.has_verdict(source, 12))


def check_shared_algorithms_see_every_worker(deployment):
    """Send a flood that is below the threshold for each sensor and each worker alone."""
    start = get_log_time()
    for sensor in range(2):
        spoofed = (f"240.{sensor}.{number >> 8}.{number & 255}" for number in range(3000))
        deployment.send_log_text(
            sensor, "".join(format_log_line(start, source, "192.0.2.80", 80) for source in spoofed)
        )
    wait_until(lambda: deployment.console.get_verdict("192.0.2.80")["class"] == "flood")
    deployment.expected.add("192.0.2.80")
    source = next(deployment.low_sources)
    deployment.send_scan(0, source, range(15))
    wait_until(lambda: deployment.has_verdict(source, 15))
    wait_until(lambda: count_clustered_sources(deployment) == 2)
    wait_until(lambda: len(deployment.console.get("/api/sources?offset=6001")) == 1)
    ranked = deployment.console.get("/api/sources?limit=3")
    assert [verdict["features"]["attempts"] for verdict in ranked] == [15, 12, 1]
    assert deployment.console.get("/api/sources?limit=1&offset=1") == ranked[1:2]
    assert len({verdict["source"] for verdict in deployment.console.get("/api/sources?offset=5500")}) == 502
    assert all(
        "clusters"
        in {opinion["algorithm"] for opinion in deployment.console.get_verdict(verdict["source"])["opinions"]}
        for verdict in ranked[:2]
    )
    assert deployment.console.get(f"/api/sources/{source}/dossier")["targets"]["service_count"] == 15


def count_clustered_sources(deployment):
    return sum(
        cluster["sources"]
        for cluster in (deployment.console.get("/api/clusters") or {"clusters": []})["clusters"]
    )


def check_backlog_causes_degradation(deployment):
    source = next(deployment.high_sources)
    deployment.second_worker.process.send_signal(signal.SIGSTOP)
    deployment.send_scan(2, source, range(15))
    time.sleep(1.5)
    deployment.second_worker.process.send_signal(signal.SIGCONT)
    wait_until(lambda: deployment.second_worker.get_metric("cisa_degradation") > 0)
    wait_until(
        lambda: (
            deployment.has_verdict(source, 15)
            and deployment.second_worker.get_metric("cisa_degradation") == 0
        )
    )


def check_killed_worker_is_replaced(deployment):
    """Kill a worker with one scan half done and one reported but not checkpointed, then send a third."""
    standby = deployment.cluster.launch_role("worker", "spare", "--partitions", "0-7").__enter__()
    wait_until(lambda: "standing by" in standby.log)
    half_scanned, reported, during_outage = itertools.islice(deployment.low_sources, 3)
    deployment.send_scan(0, half_scanned, range(6))
    wait_until(lambda: deployment.has_verdict(half_scanned, 6, None))
    scan_time = time.time()
    wait_until(lambda: deployment.first_worker.get_metric("cisa_checkpoint_timestamp_seconds") > scan_time)
    deployment.send_scan(0, reported, range(15))
    wait_until(lambda: deployment.has_verdict(reported, 15))
    deployment.first_worker.kill_process()
    deployment.send_scan(1, half_scanned, range(6, 12))
    deployment.send_scan(1, during_outage, range(15))
    wait_until(
        lambda: (
            deployment.has_verdict(half_scanned, 12)
            and deployment.has_verdict(during_outage, 15)
            and deployment.has_verdict(reported, 15)
        )
    )
    wait_until(lambda: count_clustered_sources(deployment) == len(deployment.expected) - 1)
    deployment.first_worker = standby


def check_server_and_sensor_restart(deployment):
    source = next(deployment.high_sources)
    deployment.send_scan(0, source, range(5))
    deployment.server.__exit__()
    deployment.send_scan(1, source, range(5, 11))
    wait_until(lambda: deployment.console.send_request(f"/api/sources/{source}")[0] == 503)
    assert "not connected to the bus" in run_cli("status", "--listen", deployment.console.address).stdout
    sensor = deployment.sensors[1]
    write_time = time.time()
    deployment.send_scan(1, source, [11])
    wait_until(lambda: sensor.get_metric("cisa_checkpoint_timestamp_seconds") > write_time)
    sensor.kill_process()  # what it has read is now only in its own checkpoint
    assert deployment.console.send_request("/")[0] == 200
    deployment.server.__enter__()
    deployment.cluster.start_role("sensor", "b", "--follow", deployment.logs[1])
    wait_until(lambda: deployment.has_verdict(source, 12))


def check_invalid_messages_are_counted(deployment):
    async def publish_invalid_messages(client):
        newer = msgspec.msgpack.encode({"version": 2, "body": {"anything": 1}})
        for data in (b"\xdd\xff\xff\xff\xff", b"", bytes(900_000), newer):
            await client.jetstream().publish("cisa.connections.9", data)
        await client._send_command(b"HPUB cisa.connections.9 8 8\r\nNATS/1.0\r\n")  # a header cut short
        await client.flush()

    deployment.run_client("sensor", publish_invalid_messages)
    counts = {"malformed": 3, "oversized": 1, "newer version": 1}
    wait_until(lambda: get_members(deployment.console)["second"]["rejected"] == counts)
    assert deployment.console.get_metric("cisa_bus_rejected_total", member="second", reason="oversized") == 1


def check_permissions_and_credentials(deployment):
    errors = []

    async def record_error(error):
        errors.append(str(error))

    async def attempt_forbidden_operations(client):
        for subject in ("cisa.connections.*", "_INBOX_worker.>"):
            await client.subscribe(subject)
        await client.publish("$JS.API.STREAM.PURGE.cisa-connections")
        with anyio.fail_after(30):
            while len(errors) < 3:
                await anyio.sleep(0.01)

    deployment.run_client("sensor", attempt_forbidden_operations, error_cb=record_error)
    assert sum("permissions violation" in error for error in errors) == 3
    config = deployment.directory / "stranger.toml"
    config.write_text(f"[cluster]\nuser = 'console'\nca_file = '{deployment.directory}/server.pem'")
    arguments = (
        "--config",
        config,
        "--state-dir",
        deployment.directory / "stranger",
        "--listen",
        "127.0.0.1:0",
    )
    result = run_cli(
        "run", "--bus", deployment.server.url.replace("//", "//x:guess@"), "--role", "console", *arguments
    )
    assert result.returncode == 1
    assert "refused the credentials" in result.stderr
    assert "guess" not in result.stderr


def check_two_workers_merge_into_one(deployment):
    """Purge the stream in between, so that the new worker's state can come only from the checkpoints."""
    half_scanned = next(deployment.low_sources), next(deployment.high_sources)
    for source in half_scanned:
        deployment.send_scan(0, source, range(6))
        wait_until(lambda source=source: deployment.has_verdict(source, 6, None))
    assert (deployment.first_worker.stop_process(), deployment.second_worker.stop_process()) == (0, 0)

    async def purge_connections(client):
        consumers = await client.jsm().consumers_info("cisa-connections")
        await client.jsm().purge_stream("cisa-connections")
        return sum(consumer.num_ack_pending for consumer in consumers)

    assert deployment.run_client("worker", purge_connections) == 0
    deployment.cluster.start_role("worker", "lone")
    for source in half_scanned:
        deployment.send_scan(1, source, range(6, 12))
        wait_until(lambda source=source: deployment.has_verdict(source, 12))
    assert deployment.console.get_verdict("240.1.0.1")["features"] == {"attempts": 1}


def test_fault_recovery(deployment):
    check_scan_across_three_skewed_sensors(deployment)
    check_shared_algorithms_see_every_worker(deployment)
    check_backlog_causes_degradation(deployment)

    run_ip("link set far0 down", deployment.remote_prefix)
    outage_start_time = time.monotonic()
    buffered_source = next(deployment.high_sources)
    busy_source = "100.127.255.1"
    deployment.send_scan(2, buffered_source, range(15))
    for burst in range(3):
        ports = range(1024 + 3000 * burst, 4024 + 3000 * burst)
        lines = (
            format_log_line(get_log_time(), busy_source, "192.0.2.25", 25, sport=port, prefix="[UFW ALLOW]")
            for port in ports
        )
        deployment.send_log_text(2, "".join(lines))
        time.sleep(0.5)
    check_killed_worker_is_replaced(deployment)
    check_server_and_sensor_restart(deployment)
    check_invalid_messages_are_counted(deployment)
    check_permissions_and_credentials(deployment)
    time.sleep(max(0.0, outage_start_time + OUTAGE_SECONDS - time.monotonic()))
    assert "sensor far is away" in deployment.console.get("/api/status")["warnings"]
    run_ip("link set far0 up", deployment.remote_prefix)
    wait_until(lambda: deployment.has_verdict(buffered_source, 15))
    lost = wait_until(lambda: get_members(deployment.console)["far"]["lost"]["sensor buffer full"])
    wait_until(lambda: deployment.has_verdict(busy_source, 9000 - lost, None))

    check_two_workers_merge_into_one(deployment)
    wait_until(
        lambda: (
            "lone" in get_members(deployment.console)
            and not deployment.console.get("/api/status")["warnings"]
        )
    )
    assert not any(get_members(deployment.console)["lone"]["lost"].values())
    assert deployment.console.stop_process() == 0
    opened = Counter(alert["cisa"]["source"] for alert in deployment.console.read_alerts())
    assert opened == Counter(deployment.expected)
