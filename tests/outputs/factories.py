"""Factories for findings, incidents and MMDB files."""

from mmdb_writer import MMDBWriter
from netaddr import IPSet

from cisa.bus.messages import Finding
from cisa.incidents.database import Alert
from cisa.incidents.incident import Incident
from cisa.records import SECOND
from cisa.synthetic.traffic import BASE_TIME_SECONDS


def build_finding(subject="203.0.113.9", label="port_scan", offset_seconds=0, **overrides):
    """Build a finding whose evidence is `offset_seconds` after `BASE_TIME_SECONDS`."""
    timestamp = (BASE_TIME_SECONDS + offset_seconds) * SECOND
    fields = {"reason": "Tried 20 services.", "confidence": 0.9, "algorithm": "rules"} | overrides
    return Finding(subject=subject, label=label, first_seen=timestamp, last_seen=timestamp, **fields)


def build_incident(incident_id, severity="low", **finding_fields):
    return Incident(incident_id, severity, build_finding(**finding_fields))


def build_alert(incident, event="alert"):
    return Alert(1, BASE_TIME_SECONDS, incident, event)


def write_mmdb(path, records, ip_version=6):
    writer = MMDBWriter(ip_version=ip_version, ipv4_compatible=ip_version == 6)
    for network, record in records.items():
        writer.insert_network(IPSet([network]), record)
    writer.to_db_file(str(path))
    return path
