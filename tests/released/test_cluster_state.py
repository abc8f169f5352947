"""Each cluster role continues from its format 1 checkpoint, and accepts format 1 messages."""

import asyncio
import json
import shutil
import subprocess

import msgspec
import pytest

from tests.cluster.support import Cluster, Server, get_members
from tests.released.samples import CLUSTER_SCANNER_ADDRESS, CLUSTER_SCANNER_PARTITION, assert_contains
from tests.support import wait_until

nats = pytest.importorskip("nats")

REQUEST_TIMEOUT_SECONDS = 30
SAMPLE_ATTEMPT_COUNT = 20
UNSENT_ATTEMPT_COUNT = 5


@pytest.fixture
def cluster(tmp_path):
    with Server(tmp_path) as server, Cluster(tmp_path, server) as cluster:
        yield cluster


@pytest.fixture
def subjects(cluster_samples):
    """The NATS subject of each sample message, by name."""
    return json.loads((cluster_samples / "subjects.json").read_text())


def upload_worker_checkpoints(server, cluster_samples):
    async def upload_objects(client):
        for shard_name in (CLUSTER_SCANNER_PARTITION, "shared"):
            store = await client.jetstream().create_object_store(f"cisa-{shard_name}")
            await store.put("checkpoint", (cluster_samples / f"worker-{shard_name}.checkpoint").read_bytes())

    server.run_client(upload_objects)


def send_request(server, subject, data):
    """Return the decoded reply, or None if no worker has subscribed to `subject` yet."""
    try:
        reply = server.run_client(lambda client: client.request(subject, data, REQUEST_TIMEOUT_SECONDS))
    except nats.errors.NoRespondersError:
        return None
    return msgspec.msgpack.decode(reply.data)


def wait_for_scanner_verdict(server, subjects, messages, attempt_count):
    """Wait until the worker has classified the scanner with every algorithm, at `attempt_count` attempts."""

    def has_verdict():
        reply = send_request(server, subjects["source"], messages["source"])
        if reply is None or not reply["body"].get("value"):
            return False
        verdict = reply["body"]["value"]["verdict"]
        levels = {opinion["algorithm"]: opinion["level"] for opinion in verdict.get("opinions", [])}
        return verdict["features"].get("attempts") == attempt_count and levels.get("clusters") == 4

    wait_until(has_verdict)


@pytest.fixture
def restored_worker(cluster, cluster_samples, subjects, messages):
    """A worker on an empty stream, so that everything it knows comes from the sample checkpoints."""
    upload_worker_checkpoints(cluster.server, cluster_samples)
    worker = cluster.start_role(
        "worker", "worker", "--partitions", str(CLUSTER_SCANNER_PARTITION), "--shared"
    )
    wait_for_scanner_verdict(cluster.server, subjects, messages, SAMPLE_ATTEMPT_COUNT)
    return worker


def test_worker_restores_checkpoints_and_replies_to_requests(cluster, restored_worker, messages, subjects):
    assert restored_worker.get_metric("cisa_damaged_files") == 0
    for name in ("who", "ranks", "monitor", "page", "source"):
        expected = msgspec.msgpack.decode(messages[f"{name}_reply"])
        assert_contains(send_request(cluster.server, subjects[name], messages[name]), expected, name)


@pytest.mark.usefixtures("restored_worker")
def test_sensor_sends_unsent_batch_from_checkpoint(cluster, cluster_samples, messages, subjects, tmp_path):
    state_directory = tmp_path / "sensor" / "state"
    state_directory.mkdir(parents=True)
    shutil.copyfile(cluster_samples / "sensor.checkpoint", state_directory / "checkpoint")
    sensor = cluster.start_role("sensor", "sensor", "--follow", "-", stdin=subprocess.PIPE)
    with sensor.process.stdin:  # nothing is written to it
        wait_for_scanner_verdict(
            cluster.server, subjects, messages, SAMPLE_ATTEMPT_COUNT + UNSENT_ATTEMPT_COUNT
        )


def test_console_accepts_report_and_statuses(cluster, messages, subjects):
    console = cluster.start_role("console", "console")

    async def publish_messages(client):
        await client.jetstream().publish(subjects["report"], messages["report"])
        for name in ("sensor_status", "worker_status"):
            await client.publish(subjects[name], messages[name])
        await client.flush()

    cluster.server.run_client(publish_messages)
    wait_until(lambda: {"sensor", "partitions"} <= get_members(console).keys())
    wait_until(lambda: console.get("/api/incidents"))
    (incident,) = console.get("/api/incidents")
    assert incident["source"] == CLUSTER_SCANNER_ADDRESS
    assert incident["class"] == "port_scan"


def test_console_accepts_value_and_failure_replies(cluster, messages, subjects):
    console = cluster.start_role("console", "console")

    def request_source_details(reply_name):
        """Query the console's API while a mock worker replies with the sample `reply_name`."""

        async def serve_request(client):
            async def send_reply(request):
                await request.respond(messages[reply_name])

            await client.subscribe(subjects["source"], cb=send_reply)
            await client.flush()
            return await asyncio.to_thread(
                console.send_request, f"/api/sources/{CLUSTER_SCANNER_ADDRESS}/dossier"
            )

        return cluster.server.run_client(serve_request)

    status, body = request_source_details("source_reply")
    assert status == 200
    assert_contains(json.loads(body), msgspec.msgpack.decode(messages["source_reply"])["body"]["value"])

    status, body = request_source_details("failure_reply")
    assert status == 503
    assert "the algorithm is not answering" in body
