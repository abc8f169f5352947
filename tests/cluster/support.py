"""A private NATS server for a test, and the roles that connect to it."""

import re
import shutil
import subprocess
from contextlib import ExitStack

import anyio
import numpy as np
import pytest
lazy import nats

from cisa.records import RECORD
from tests.support import Daemon, wait_until

SERVER_PROGRAM = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")


class Server:
    def __init__(self, directory, config=None, host="127.0.0.1"):
        if not SERVER_PROGRAM:
            pytest.skip("nats-server is not installed")
        self.host = host
        self.port = -1  # a free port at first, and the same one after a restart
        self._log_path = directory / "nats.log"
        self._config_path = directory / "nats.conf"
        self._config_path.write_text(config or f"jetstream {{ store_dir: '{directory}/store' }}")

    def __enter__(self):
        command = [SERVER_PROGRAM, "-c", self._config_path, "-a", self.host, "-p", str(self.port)]
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log)
        wait_until(lambda: "Server is ready" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.port = int(re.search(r"client connections on \S+:(\d+)", self.log)[1])
        self.url = f"nats://{self.host}:{self.port}"
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log_path.read_text()

    def run_client(self, action, **options):
        """Return `await action(client)`, with a new client."""

        async def connect_and_run():
            client = await nats.connect(self.url, allow_reconnect=False, **options)
            try:
                return await action(client)
            finally:
                await client.close()

        return anyio.run(connect_and_run)


class Cluster(ExitStack):
    def __init__(self, directory, server, config=""):
        super().__init__()
        self.directory = directory
        self.server = server
        self._config = config

    def launch_role(self, role, name, *arguments, config="", **options):
        """Start a process without waiting until it is ready."""
        (self.directory / name).mkdir(exist_ok=True)
        arguments = ("--bus", self.server.url, "--role", role, "--name", name, *arguments)
        config = config + "\n" + self._config.replace("ROLE", role)
        daemon = Daemon(self.directory / name, *arguments, config=config, **options)
        self.callback(daemon.kill_process)
        return daemon

    def start_role(self, role, name, *arguments, **options):
        return wait_until_joined(self.launch_role(role, name, *arguments, **options))[0]


def generate_connections(count, seed=0):
    """Return valid records whose other fields are random bytes."""
    rng = np.random.default_rng(seed)
    records = np.frombuffer(bytearray(rng.bytes(count * RECORD.itemsize)), RECORD)
    records["time"] = np.arange(count)
    records["outcome"] = 3
    records["form"] = 0
    records["count"] = 1
    records["duration"] = 0
    records["input"] = 0
    return records


def wait_until_joined(*daemons):
    for daemon in daemons:
        daemon.__enter__()
        wait_until(lambda member=daemon: "connected to" in member.log or member.process.poll() is not None)
        assert daemon.process.poll() is None, daemon.log
    return daemons


def get_members(console):
    return {member["name"]: member for member in console.get("/api/status")["members"]}


def fetch_all_pages(daemon, path):
    items = []
    while page := daemon.get(f"{path}?offset={len(items)}&limit=1000"):
        items += page
    return items
