import getpass
import grp
import os
import re
import shutil
import subprocess

import msgspec
import pytest

from cisa.algorithms.registry import load_factories
from cisa.config import Config, load_config
from tests.support import ROOT, Daemon, append_text, format_port_scan_log, wait_until

DEPLOY = ROOT / "deploy"


def test_example_configuration_loads_with_every_line_uncommented(tmp_path):
    assert load_config(DEPLOY / "cisa.toml").inputs[0].follow == "/var/log/ufw.log"
    uncommented_path = tmp_path / "cisa.toml"
    uncommented_path.write_text(re.sub(r"(?m)^#(?=\S)", "", (DEPLOY / "cisa.toml").read_text()))
    config = load_config(uncommented_path)
    assert len(config.inputs) == 4
    assert "curiosity" in load_factories(config.algorithms)
    for key in ("home_networks", "window_hours", "memory_mb", "listen"):
        assert getattr(config, key) == getattr(Config(), key)


def test_every_top_level_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = [field.encode_name for field in msgspec.structs.fields(Config)]
    assert [key for key in keys if not re.search(rf"`\[*{key}\b", page)] == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit_and_finds_it_confined(tmp_path):
    unit = tmp_path / "cisa.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/cisa/bin/cisa", "/bin/true"))
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, unit.name in verified.stderr) == (0, False), verified.stderr
    rating = ["systemd-analyze", "security", "--offline=true", "--threshold=25", unit]
    assert subprocess.run(rating, capture_output=True).returncode == 0


@pytest.mark.skipif(not shutil.which("logrotate"), reason="needs logrotate")
def test_alerts_continue_after_logrotate(tmp_path):
    log = tmp_path / "ufw.log"
    rules = tmp_path / "logrotate.conf"
    log.write_text(format_port_scan_log("203.0.113.1", range(1, 20)))
    with Daemon(tmp_path, "--follow", log) as daemon:
        wait_until(daemon.read_alerts)
        text = (DEPLOY / rules.name).read_text().replace("/var/lib/cisa", str(daemon.state))
        rules.write_text(
            text.replace("cisa cisa", f"{getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name}")
        )
        rules.chmod(0o644)
        subprocess.run(["logrotate", "--force", "--state", tmp_path / "rotated", rules], check=True)
        append_text(log, format_port_scan_log("203.0.113.2", range(1, 20), start=1))
        assert [alert["src_ip"] for alert in wait_until(daemon.read_alerts)] == ["203.0.113.2"]
        assert "203.0.113.1" in (daemon.state / "eve.json.1").read_text()


def test_the_image_has_the_configuration_of_its_default_command():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    config_path = re.search(r'CMD .*"--config", "(.+)"', dockerfile)[1]
    source_path = re.search(rf"COPY (\S+) {config_path}", dockerfile)[1]
    assert load_config(ROOT / source_path).inputs


@pytest.mark.parametrize(
    ("interpreter_mode", "expected"), [(0o755, "python3-capture -P -m cisa run\n"), (0o644, "cisa run\n")]
)
def test_the_image_starts_whether_or_not_it_may_capture(tmp_path, interpreter_mode, expected):
    for name, mode in (("python3-capture", interpreter_mode), ("cisa", 0o755)):
        (tmp_path / name).write_text(f'#!/bin/sh\n[ "$1" = -c ] || echo {name} "$@"\n')
        (tmp_path / name).chmod(mode)
    command = [DEPLOY / "docker/entrypoint.sh", "run"]
    assert subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True) == expected
