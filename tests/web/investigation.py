"""A firewall log of four days, and plugins that add the incidents which a short log cannot raise."""

from cisa.algorithms.contract import Algorithm, Finding
from cisa.records import SECOND
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.support import format_log_line, format_port_scan_log

DAY = 86400
END_SECONDS = 3 * DAY + 20_000
NIGHT_SCANNERS = ("10.1.0.5", "10.1.0.6")
SSH_SCANNER = "203.0.113.22"
IPV6_SCANNER = "2001:db8:bad::1"
REPEAT_SCANNER = "203.0.113.7"  # a port scan, and three days later an IP scan
VICTIM = "10.9.0.4"
GROUP_PREFIX = "100.64.0.0/22"
GROUP_MEMBERS = ("100.64.1.1", "100.64.1.2", "100.64.2.1", "100.64.3.9")
WITHDRAWN_SOURCE = "203.0.113.99"
TRIGGER_PORT = 9
INCIDENT_COUNT = 19
CONFIG = """
    algorithms.scripted.import = "tests.web.investigation:ScriptedFindings"
    algorithms.always_failing.import = "tests.web.investigation:AlwaysFailing"
"""


def _build_finding(subject, label, seconds_before_end, reason, **fields):
    time = (BASE_TIME_SECONDS + END_SECONDS - seconds_before_end) * SECOND
    return Finding(
        subject=subject, label=label, reason=reason, confidence=0.9, first_seen=time, last_seen=time, **fields
    )


class ScriptedFindings(Algorithm):
    """Reports a fixed list of findings when it observes a connection to TRIGGER_PORT."""

    name = "scripted"
    events = "early"

    def observe(self, connections):
        if TRIGGER_PORT not in connections["dst_port"]:
            return ()
        ssh = {"dest_ip": VICTIM, "dest_port": 22, "proto": "tcp", "severity": "medium"}
        return [
            _build_finding(
                GROUP_PREFIX, "ip_scan", 0, "They divided a range.", kind="group", members=GROUP_MEMBERS
            ),
            _build_finding("198.51.100.8", "brute_force", 9000, f"80 short sessions with {VICTIM}.", **ssh),
            _build_finding(VICTIM, "beacon", 8000, "It calls 198.51.100.9 each minute.", severity="low"),
            _build_finding(WITHDRAWN_SOURCE, "tunnel", 7000, "Long names."),
            _build_finding(WITHDRAWN_SOURCE, "tunnel", 7000, "It is a reputation service.", withdrawn=True),
        ]


class AlwaysFailing(Algorithm):
    name = "always_failing"
    events = "early"

    def observe(self, connections):
        return ()

    def review(self, now, final):
        if now >= (BASE_TIME_SECONDS + END_SECONDS) * SECOND:  # later than the start-up test's sample data
            raise RuntimeError("the feed is unreachable")
        return ()


def format_sweep_log(source, port, start):
    return "".join(
        format_log_line(start + host / 100, source, f"10.9.0.{host}", port) for host in range(10, 50)
    )


def format_investigation_log():
    """Return the log. By its end, every scan has closed."""
    parts = [
        format_port_scan_log(REPEAT_SCANNER, range(7000, 7040)),
        format_log_line(DAY + 5000, "192.0.2.200", "192.0.2.10", 80),
        format_sweep_log(REPEAT_SCANNER, 445, 3 * DAY),
        format_port_scan_log(NIGHT_SCANNERS[0], range(2900, 2940), 3 * DAY + 100),
        format_port_scan_log(NIGHT_SCANNERS[1], range(5600, 5640), 3 * DAY + 200),
        format_port_scan_log(SSH_SCANNER, range(10, 50), 3 * DAY + 300),
    ]
    parts += [format_log_line(3 * DAY + 400, IPV6_SCANNER, "2001:db8::5", port) for port in range(800, 840)]
    for index in range(9):
        ports = range(10_000 + 100 * index, 10_040 + 100 * index)
        parts.append(format_port_scan_log(f"198.18.{20 * index}.1", ports, 3 * DAY + 500 + index))
    parts += [format_log_line(END_SECONDS, member, "10.9.1.1", 23) for member in GROUP_MEMBERS[:2]]
    parts.append(format_log_line(END_SECONDS, "192.0.2.201", "192.0.2.10", TRIGGER_PORT))
    # Lines that confirm the gap before END_SECONDS, so that the clock advances.
    parts += [format_log_line(END_SECONDS + index, "192.0.2.200", "192.0.2.10", 80) for index in range(40)]
    return "".join(parts)
