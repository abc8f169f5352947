"""The times and statuses of an offline analysis."""

from datetime import datetime

from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.support import format_log_line, format_port_scan_log, parse_json_lines, run_cli

DAY = 86400


def test_last_seen_includes_activity_after_a_scan_has_left_the_window(tmp_path):
    sources = ("203.0.113.1", "198.51.100.1")
    lines = [format_port_scan_log(source, range(1, 40), start) for start, source in enumerate(sources)]
    expected_times = dict(zip(sources, (3 * DAY, 9 * DAY), strict=True))
    for day in range(1, 10):
        lines.append(format_log_line(day * DAY, f"192.0.2.{day}", "192.0.2.10", 80))
        lines += [
            format_log_line(time, source, "192.0.2.10", 80)
            for source, time in expected_times.items()
            if time == day * DAY
        ]
    log = tmp_path / "ufw.log"
    log.write_text("".join(lines))
    verdicts = parse_json_lines(run_cli("analyze", log, "--json").stdout)
    assert expected_times == {
        verdict["source"]: datetime.fromisoformat(verdict["last_seen"]).timestamp() - BASE_TIME_SECONDS
        for verdict in verdicts
    }
    assert [incident["status"] for verdict in verdicts for incident in verdict["incidents"]] == ["closed"] * 2
