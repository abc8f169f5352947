import re
import subprocess

import msgspec
import pytest

from cisa.cluster.console.status import ClusterStatusAggregator
from cisa.config import Cluster
from cisa.monitoring.status import MemberStatus, Status
from tests.namespaces import require_programs
from tests.support import ROOT


@pytest.mark.parametrize("name", ["cisa@worker.service", "cisa-nats.service"])
def test_systemd_accepts_the_units(tmp_path, name):
    require_programs("systemd-analyze")
    text = (ROOT / "deploy/nats" / name.replace("worker", "")).read_text()
    (tmp_path / name).write_text(re.sub(r"ExecStart=\S+", "ExecStart=/bin/true", text))
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / name], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert name not in result.stderr


def test_every_key_is_documented():
    page = (ROOT / "docs/cluster.md").read_text()
    assert [key.name for key in msgspec.structs.fields(Cluster) if f"`{key.name}`" not in page] == []


@pytest.mark.parametrize(
    ("subject", "is_allowed"),
    [
        ("$JS.ACK.cisa-findings.console-1.1.2.3.4.0", True),
        ("$JS.ACK._.HASH.cisa-findings.console-1.1.2.3.4.0", True),
        ("$JS.ACK.cisa-connections.history.1.2.3.4.0", True),
        ("$JS.ACK._.HASH.cisa-connections.history.1.2.3.4.0", True),
        ("$JS.ACK.cisa-connections.0-1.1.2.3.4.0", False),
        ("$JS.ACK._.HASH.cisa-connections.0-1.1.2.3.4.0", False),
    ],
)
def test_the_console_may_acknowledge_only_its_own_consumers_in_both_subject_formats(subject, is_allowed):
    permissions = (ROOT / "deploy/nats/nats-server.conf").read_text().partition("user: console")[2]
    patterns = [
        re.escape(pattern).replace(r"\*", "[^.]+").replace(">", ".+")
        for pattern in re.findall(r'"(\$JS[^"]+)"', permissions)
    ]
    assert any(re.fullmatch(pattern, subject) for pattern in patterns) == is_allowed


def test_the_console_counts_partitions_without_a_worker():
    def build_status(role, partitions):
        return Status("", 0, 0, "", members=[MemberStatus(role, role, partitions, True, 0, 0, 0, 0, {}, {})])

    aggregator = ClusterStatusAggregator()
    console_status = build_status("console", "")
    assert aggregator.aggregate_status(console_status).unassigned_partitions == 17
    aggregator.record_status("worker", build_status("worker", "0-11,shared"))
    assert aggregator.aggregate_status(console_status).unassigned_partitions == 4
