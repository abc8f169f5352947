"""What a daemon does before it is ready."""

import os
import signal
import socket
import subprocess
import sys

from tests.support import Daemon, append_text, format_port_scan_log, wait_until

# Replaces the warm-up of the actors by a wait for standard input, as a slow compilation.
BLOCKED_DAEMON = """
import sys
from cisa.__main__ import main
from cisa.daemon import backend

def wait_for_input():
    print("compiling", file=sys.stderr, flush=True)
    sys.stdin.read()

backend.warm_up_actors = wait_for_input
del sys.argv[1:4]
main()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_input_and_probes_are_served_during_compilation(tmp_path):
    http_port = find_free_port()
    syslog_address = ("127.0.0.1", find_free_port())
    daemon = Daemon(
        tmp_path,
        "--syslog",
        syslog_address[1],
        listen=f"127.0.0.1:{http_port}",
        prefix=(sys.executable, "-c", BLOCKED_DAEMON),
        stdin=subprocess.PIPE,
    )
    try:
        wait_until(lambda: "compiling\n" in daemon.log, 180)
        daemon.port = http_port
        assert daemon.send_request("/readyz")[0] == 503
        with socket.create_connection(syslog_address) as stream:
            stream.sendall(format_port_scan_log("203.0.113.1", range(1, 20)).encode())
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(format_port_scan_log("203.0.113.2", [1]).encode(), syslog_address)
        daemon.process.stdin.close()
        with daemon:
            assert daemon.send_request("/readyz")[0] == 200
            wait_until(lambda: daemon.get_metric("cisa_records_processed_total", input="syslog:1") == 20)
            assert "127.0.0.1" not in daemon.send_request("/metrics")[1]
    finally:
        daemon.kill_process()


def test_a_sighup_during_start_up_reloads_later(tmp_path):
    config_path = tmp_path / "config.pipe"
    os.mkfifo(config_path)
    daemon = Daemon(tmp_path, "--config", config_path, "--follow", tmp_path / "none.log")
    with config_path.open("w"):  # returns once the daemon reads its configuration
        daemon.process.send_signal(signal.SIGHUP)
        config_path.unlink()
        config_path.touch()
    with daemon:
        wait_until(lambda: daemon.get_metric("cisa_reloads_total", result="applied") == 1)


def test_lines_rotated_after_a_crash_at_the_first_start_are_read(tmp_path):
    log = tmp_path / "ufw.log"
    log.touch()
    with Daemon(tmp_path, "--follow", log):
        pass
    append_text(log, format_port_scan_log("203.0.113.1", range(1, 20)))
    log.rename(tmp_path / "ufw.log.1")
    log.touch()
    with Daemon(tmp_path, "--follow", log) as daemon:
        assert [alert["src_ip"] for alert in wait_until(daemon.read_alerts)] == ["203.0.113.1"]
