"""Logs through the daemon's own listener, and the declarations that the docs show."""

import re
import socket

from tests.inputs.vendors import BROWSER, FORMATTERS, SCANNER, generate_attempts
from tests.support import ROOT, Daemon, wait_until


def test_vendors_and_declared_formats_over_syslog(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    declarations = re.search(r"```toml\n(.*?)```", (ROOT / "docs/inputs.md").read_text(), re.DOTALL)[1]
    examples = [*re.findall(r"# (.*)", declarations), "06/07/2025 12:00;192.0.2.1;10.0.0.1;23"]
    writers = [FORMATTERS[name] for name in ("asa", "fortigate", "filterlog", "zeek", "suricata")]
    lines = [writers[i % len(writers)](attempt) for i, attempt in enumerate(generate_attempts())]
    options = "--syslog", port, "--timezone", "UTC", "--year", 2025
    with Daemon(tmp_path, *options, config="window_hours = 2000\n" + declarations) as daemon:
        with socket.create_connection(("127.0.0.1", port)) as sender:
            sender.sendall("\n".join(examples[:2] + lines + examples[2:]).encode())
        wait_until(lambda: daemon.get_verdict(SCANNER)["class"] == "port_scan")
        wait_until(lambda: daemon.get_verdict(BROWSER)["class"] == "normal")
        wait_until(lambda: daemon.get_verdict("192.0.2.1")["features"].get("attempts") == 3)
