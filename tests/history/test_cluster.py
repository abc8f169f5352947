import re

from tests.cluster.support import Cluster, Server, wait_until_joined
from tests.support import ROOT, append_text, format_port_scan_log, wait_until, wait_until_equal

CLIENT_CONFIG = 'cluster = {{ user = "ROLE", password_file = "{}" }}'


def build_server_config(directory):
    """Return the shipped users and permissions, with one password and without TLS."""
    shipped = (ROOT / "deploy/nats/nats-server.conf").read_text()
    users = re.sub(r"\$\w+_PASSWORD", "secret", shipped[shipped.index("authorization {") :])
    return f"jetstream {{ store_dir: '{directory}/store' }}\n{users}"


def test_a_restarted_console_stores_what_it_missed_with_the_shipped_permissions(tmp_path):
    def get_stored_count():
        return console.get("/api/status")["history"]["connections"]

    password_path = tmp_path / "password"
    password_path.write_text("secret")
    log = tmp_path / "ufw.log"
    log.write_text(format_port_scan_log("203.0.113.9", range(1, 31)))
    with (
        Server(tmp_path, build_server_config(tmp_path)) as server,
        Cluster(tmp_path, server, CLIENT_CONFIG.format(password_path)) as cluster,
    ):
        console, *_ = wait_until_joined(
            cluster.launch_role("console", "console"),
            cluster.launch_role("worker", "worker"),
            cluster.launch_role("sensor", "sensor", "--follow", log),
        )
        append_text(log, format_port_scan_log("203.0.113.10", range(1, 21), start=1))
        wait_until(lambda: len(console.get("/api/connections?src_ip=203.0.113.10")) == 20)
        stored_count = get_stored_count()
        assert console.stop_process() == 0
        assert (console.state / "history/position").exists()
        append_text(log, format_port_scan_log("203.0.113.11", range(1, 11), start=2))
        console = cluster.start_role("console", "console")
        wait_until_equal(get_stored_count, stored_count + 10)
        assert "violation" not in server.log.lower()
