import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import count
from urllib.parse import urlencode

import pytest

from cisa.monitoring.metrics import build_registry
from cisa.monitoring.status import HistoryStatus, MemberStatus, Status
from tests.support import ROOT, append_text, format_log_line, wait_until

CONFIG_DIRECTORY = ROOT / "deploy/prometheus"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs prometheus")


def test_the_docs_list_exactly_the_exported_metrics():
    member = MemberStatus("w", "worker", "0", True, 0, 0, 0, 0, {}, {})
    history = HistoryStatus(0, 0, 0, 0, 0, {})
    families = build_registry(lambda: Status("", 0, 0, "", members=[member], history=history)).collect()
    exported = set()
    for family in families:
        suffix = "_total" if family.type == "counter" else ""
        exported.add((family.name + suffix, family.type))
    documented = re.findall(
        r"^\| `(\w+_\w+)` \| (\w+) \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE
    )
    assert set(documented) == exported


@needs_prometheus
@pytest.mark.parametrize(
    "command", ["check metrics", "check config prometheus.yml", "test rules cisa.rules.test.yml"]
)
def test_promtool_accepts_the_metrics_config_and_rules(daemon, command):
    metrics = daemon.send_request("/metrics")[1]
    result = subprocess.run(
        ["promtool", *command.split()], input=metrics, cwd=CONFIG_DIRECTORY, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_rules_use_only_exported_metrics(daemon):
    metric_names = set(re.findall(r"cisa_\w+", (CONFIG_DIRECTORY / "cisa.rules.yml").read_text()))
    member = MemberStatus("c", "console", "", True, 0, 0, 0, 0, {}, {})
    cluster_families = build_registry(lambda: Status("", 0, 0, "", members=[member])).collect()
    samples = [*daemon.get_samples(), *(sample for family in cluster_families for sample in family.samples)]
    assert metric_names <= {sample.name for sample in samples}


@pytest.fixture
def query_prometheus(daemon, tmp_path):
    """Run Prometheus with the shipped config, the daemon's port and a 1 s interval. Yield `run_query`."""
    shutil.copy(CONFIG_DIRECTORY / "cisa.rules.yml", tmp_path)
    config = (CONFIG_DIRECTORY / "prometheus.yml").read_text()
    (tmp_path / "prometheus.yml").write_text(
        config.replace("127.0.0.1:9470", daemon.address).replace("15s", "1s")
    )
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        address = f"127.0.0.1:{free_socket.getsockname()[1]}"

    def run_query(expression):
        with suppress(OSError), closing(HTTPConnection(address, timeout=30)) as connection:
            connection.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
            response = connection.getresponse()
            results = json.load(response)["data"]["result"] if response.status == 200 else []
            return [result for result in results if math.isfinite(float(result["value"][1]))]

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=error"], cwd=tmp_path) as process:
        try:
            yield run_query
        finally:
            process.kill()


@needs_prometheus
def test_prometheus_scrapes_the_daemon_and_every_dashboard_query_has_data(daemon, query_prometheus):
    timestamps = count(70_000)

    def generate_and_query_lag():
        append_text(daemon.followed_log, format_log_line(next(timestamps), "192.0.2.99", "192.0.2.10", 25))
        return query_prometheus("rate(cisa_verdict_lag_seconds_count[1m]) > 0")

    wait_until(generate_and_query_lag)
    dashboard = json.loads((ROOT / "deploy/grafana/cisa.json").read_text())
    query_templates = [target["expr"] for chart in dashboard["panels"] for target in chart["targets"]]
    queries = [
        template.replace("$instance", daemon.address).replace("$__rate_interval", "1m")
        for template in query_templates
    ]
    assert len(queries) > 20
    assert [query for query in queries if not query_prometheus(query)] == []
    wait_until(lambda: query_prometheus('ALERTS{alertname="CisaHighSeverityIncident", alertstate="firing"}'))
