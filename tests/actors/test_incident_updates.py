"""A tick updates a bounded number of incidents, and starves none."""

from cisa.actors import sources
from tests.support import format_port_scan_log, run_analysis

SCANNERS = [f"198.51.100.{index}" for index in range(1, 21)]


def test_every_incident_gets_its_final_counts_despite_the_limit(monkeypatch):
    monkeypatch.setattr(sources, "MAX_INCIDENT_UPDATES_PER_TICK", 3)
    logs = [
        format_port_scan_log(scanner, ports, start + index)
        for start, ports in ((0, range(1, 31)), (600, range(31, 36)))
        for index, scanner in enumerate(SCANNERS)
    ]
    incidents = run_analysis(*logs, batches=14).report.incidents.values()
    actual = sorted(
        (incident.finding.subject, incident.finding.features["attempts"]) for incident in incidents
    )
    assert actual == sorted((scanner, 35) for scanner in SCANNERS)
