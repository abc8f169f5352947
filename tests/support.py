"""Running the product on generated traffic: in this process, as a command, and as a daemon."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from cisa.config import Config
from cisa.inputs.formats import Formats
from cisa.inputs.reader import InputStats
from cisa.offline.analysis import Analysis
from cisa.synthetic.pcap import iter_pcap_chunks
from cisa.synthetic.traffic import BASE_TIME_SECONDS, merge_by_time

ROOT = Path(__file__).parent.parent
CISA = [sys.executable, "-m", "cisa"]
TOKEN = "token-for-tests"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "TZ": "UTC", "CISA_TOKEN": TOKEN}
TIMEOUT_SECONDS = 180  # a first run compiles


def decode_records(data):
    reader = Formats(timezone="UTC").create_reader(data[:64], BASE_TIME_SECONDS)
    return reader.parse_records(memoryview(bytearray(data)), True)[0]


def build_records(*traffic):
    """Decode generated packets or log text with the real decoders."""
    if isinstance(traffic[0], str):
        return decode_records("".join(traffic).encode())
    return decode_records(b"".join(iter_pcap_chunks([merge_by_time(*traffic)])))


def run_analysis(*traffic, config=None, batches=1, stats=None):
    analysis = Analysis(config or Config(), include_all=True)
    analysis.run(np.array_split(build_records(*traffic), batches), stats or InputStats())
    return analysis


def get_verdicts(*traffic, **options):
    return {
        verdict["source"]: verdict
        for verdict in run_analysis(*traffic, **options).report.iter_verdicts(include_all=True)
    }


def get_flagged_sources(*traffic, **options):
    return {
        name: verdict["class"]
        for name, verdict in get_verdicts(*traffic, **options).items()
        if "incident" in verdict
    }


def format_log_line(
    seconds, src, dst, dport, *, sport=40000, prefix="[UFW BLOCK]", proto="TCP", flags="SYN", ttl=50
):
    timestamp = datetime.fromtimestamp(BASE_TIME_SECONDS + seconds, UTC).isoformat(timespec="microseconds")
    packet = f"SRC={src} DST={dst} LEN=40 TTL={ttl} ID=1 PROTO={proto} SPT={sport} DPT={dport}"
    tail = f"WINDOW=1024 RES=0x00 {flags} URGP=0" if proto == "TCP" else "LEN=20"
    return f"{timestamp} gate kernel: {prefix} IN=eth0 OUT= {packet} {tail}\n"


def format_port_scan_log(src, ports, start=0, gap=0.01):
    return "".join(format_log_line(start + gap * i, src, "192.0.2.10", port) for i, port in enumerate(ports))


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def run_cli(*arguments, **options):
    options = {"text": "input" not in options, "env": ENVIRONMENT} | options
    return subprocess.run(
        [*CISA, *map(str, arguments)], capture_output=True, timeout=TIMEOUT_SECONDS, **options
    )


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_until(predicate, seconds=60):
    """Poll `predicate` and return its first true result. After `seconds`, fail with its last result."""
    deadline = time.monotonic() + seconds
    while not (result := predicate()):
        if time.monotonic() >= deadline:
            name = getattr(predicate, "__qualname__", repr(predicate))
            raise AssertionError(f"{name} was not true within {seconds} s; last value: {result!r}")
        time.sleep(0.03)
    return result


def wait_until_equal(get_value, expected, seconds=60):
    """Poll `get_value` until it returns `expected`. After `seconds`, fail with its last result."""
    deadline = time.monotonic() + seconds
    while (actual := get_value()) != expected:
        if time.monotonic() >= deadline:
            raise AssertionError(f"expected {expected!r} within {seconds} s; last value: {actual!r}")
        time.sleep(0.03)


class Daemon:
    """`cisa run` on a free loopback port, with its state and its log in `directory`."""

    def __init__(
        self, directory, *arguments, config=None, listen="127.0.0.1:0", env=None, prefix=(), **options
    ):
        self.state = directory / "state"
        self.config = directory / "cisa.toml"
        self._log_path = directory / "daemon.log"
        if config is not None:
            self.config.write_text(config)
            arguments = ("--config", self.config, *arguments)
        command = [*prefix, *CISA, "run", "--state-dir", self.state, "--listen", listen, *arguments]
        with self._log_path.open("w") as log:
            environment = ENVIRONMENT | (env or {})
            self.process = subprocess.Popen(list(map(str, command)), stderr=log, env=environment, **options)

    def __enter__(self):
        try:
            self.port = int(wait_until(self._find_ready_message, TIMEOUT_SECONDS)[1])
        except BaseException:
            self.kill_process()
            raise
        self.address = f"127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self.kill_process()

    def _find_ready_message(self):
        assert self.process.poll() is None, self.log
        return re.search(r"ready at http://\S+:(\d+)", self.log)

    @property
    def log(self):
        return self._log_path.read_text()

    def send_request(self, path, method="GET", body=None, *, token=TOKEN, **headers):
        if token:
            headers.setdefault("Authorization", f"Bearer {token}")
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def get(self, path):
        status, body = self.send_request(path)
        return json.loads(body) if status == 200 else None

    def get_samples(self):
        return [
            sample
            for family in text_string_to_metric_families(self.send_request("/metrics")[1])
            for sample in family.samples
        ]

    def get_metric(self, name, **labels):
        values = [
            sample.value
            for sample in self.get_samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no metric {name}"
        return sum(values)

    def get_verdict(self, source):
        return self.get(f"/api/sources/{source}") or {"class": None, "features": {}}

    def read_alerts(self):
        return parse_json_lines((self.state / "eve.json").read_text().rpartition("\n")[0])

    def reload_config(self, config=None):
        if config is not None:
            self.config.write_text(config)
        reload_count = self.get_metric("cisa_reloads_total")
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.get_metric("cisa_reloads_total") > reload_count)

    def stop_process(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill_process(self):
        self.process.kill()
        self.process.wait()
