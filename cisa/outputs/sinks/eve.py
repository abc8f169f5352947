"""Alerts in Suricata's EVE JSON format, and the sink that appends them to a file."""

import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from cisa.bus.messages import Finding
from cisa.config import Incidents
from cisa.incidents.database import Alert
from cisa.incidents.incident import SCANS
from cisa.incidents.verdicts import render_incident, to_datetime
from cisa.outputs.sinks.community_id import compute_community_id
from cisa.records import SECOND

MAX_DISK_FRACTION = 0.1  # of the file system, for each of the two files

_FIRST_SIGNATURE_ID = 9_470_001
# A class's position determines its signature id, so new classes go at the end.
_BUILT_IN_CLASSES = (
    *SCANS,
    "flood",
    "novelty",
    "brute_force",
    "beacon",
    "tunnel",
    "exfiltration",
    "lateral_movement",
    "watchlist",
)
_SIGNATURE_IDS = {
    label: signature_id for signature_id, label in enumerate(_BUILT_IN_CLASSES, _FIRST_SIGNATURE_ID)
}
_HASHED_SIGNATURE_IDS = range(9_471_000, 9_480_000)
_EVE_SEVERITIES = {"high": 1, "medium": 2, "low": 3}
_SCAN_CATEGORY = "Detection of a Network Scan"
_CATEGORIES = {
    **dict.fromkeys(SCANS, _SCAN_CATEGORY),
    "flood": "Detection of a Denial of Service Attack",
    "brute_force": "Attempted User Privilege Gain",
    "beacon": "Malware Command and Control Activity Detected",
    "tunnel": "Malware Command and Control Activity Detected",
    "exfiltration": "Large Scale Information Leak",
    "lateral_movement": "Attempted Administrator Privilege Gain",
    "watchlist": "Misc Attack",
}
_MITRE_TECHNIQUES = {
    "ip_scan": ["T1595.001"],
    "port_scan": ["T1046"],
    "ip_and_port_scan": ["T1595.001", "T1046"],
    "flood": ["T1498.001"],
    "brute_force": ["T1110"],
    "beacon": ["T1071"],
    "tunnel": ["T1572"],
    "exfiltration": ["T1048"],
    "lateral_movement": ["T1021"],
    "watchlist": ["T1071"],
}
_REFLECTION_TECHNIQUES = ["T1498.002"]
_EVENT_TYPES = {"alert": "alert", "closed": "cisa_closed", "blocked": "cisa_blocked"}
_EVE_PROTOCOL_NAMES = {"icmpv6": "IPv6-ICMP"}


def _get_signature_id(label: str) -> int:
    """Return the fixed id of a built-in class, or a stable hash of any other `label`."""
    if label in _SIGNATURE_IDS:
        return _SIGNATURE_IDS[label]
    return _HASHED_SIGNATURE_IDS[zlib.crc32(label.encode()) % len(_HASHED_SIGNATURE_IDS)]


def _get_techniques(finding: Finding) -> list[str]:
    if finding.label == "flood" and "reflection" in str(finding.features.get("vector")).lower():
        return _REFLECTION_TECHNIQUES
    return _MITRE_TECHNIQUES.get(finding.label, [])


def get_event_time(alert: Alert) -> int:
    """Return the time of a block, or else of the incident's latest evidence, in microseconds."""
    return int(alert.raised_time * SECOND) if alert.event == "blocked" else alert.incident.finding.last_seen


def build_eve_record(alert: Alert) -> dict[str, Any]:
    """Build the EVE record of `alert`. The key `cisa` holds the whole rendered incident."""
    incident = alert.incident
    finding = incident.finding
    status = [] if alert.event == "alert" else [str(alert.event)]
    if incident.withdrawn is not None and not status:
        status = ["withdrawn"]
    rendered = render_incident(incident)
    if alert.blocks:
        rendered["blocks"] = list(alert.blocks)
    subject = finding.members[0] if finding.members else finding.subject
    if alert.event == "blocked" and alert.blocks:
        subject = alert.blocks[0]["source"]
    address = subject.partition("/")[0]  # an EVE address field cannot hold a prefix
    flow_fields = {
        "src_ip": None if finding.kind == "target" else address,
        "src_port": finding.src_port if finding.dest_port is not None else None,
        "dest_ip": address if finding.kind == "target" else finding.dest_ip,
        "dest_port": finding.dest_port,
        "proto": finding.proto and _EVE_PROTOCOL_NAMES.get(finding.proto, finding.proto.upper()),
        "community_id": compute_community_id(finding),
    }
    metadata = {
        "incident_id": [incident.id],
        "class": [finding.label],
        "source": [finding.subject],
        "level": [str(finding.level)],
        "severity": [incident.severity],
        "status": status,
        "modifiers": rendered["modifiers"],
        "mitre_technique_id": _get_techniques(finding),
    }
    return {
        "timestamp": to_datetime(get_event_time(alert)).strftime("%Y-%m-%dT%H:%M:%S.%f%z"),
        "event_type": _EVENT_TYPES[alert.event],
        **{name: value for name, value in flow_fields.items() if value is not None},
        "alert": {
            "action": "blocked" if alert.enforced_blocks else "allowed",
            "gid": 1,
            "signature_id": _get_signature_id(finding.label),
            "rev": 1,
            "signature": " ".join(["CISA", finding.label, *status]),
            "category": _CATEGORIES.get(finding.label, "Potentially Bad Traffic"),
            "severity": _EVE_SEVERITIES[incident.severity],
            "metadata": {name: values for name, values in metadata.items() if values},
        },
        "cisa": rendered,
    }


class EveFile:
    """A sink that reopens its file for each batch, so log rotation works with or without a signal.

    At its size limit the file is renamed to `NAME.previous`, which replaces the older file of that name.
    """

    name = "eve"

    def __init__(self, path: Path, max_size_mb: int = Incidents().max_eve_mb) -> None:
        self.max_size_mb = max_size_mb
        self._path = path

    def reopen_file(self) -> None:
        self._path.touch()

    def send_alerts(self, alerts: Sequence[Alert]) -> None:
        lines = msgspec.json.Encoder().encode_lines([build_eve_record(alert) for alert in alerts])
        self._rotate_if_full(len(lines))
        with self._path.open("ab") as file:
            is_regular_file = self._path.is_file()
            if is_regular_file and file.tell() and not self._ends_in_newline():
                lines = b"\n" + lines  # a crash or a full disk truncated the last line
            file.write(lines)
            file.flush()
            if is_regular_file:
                os.fsync(file.fileno())

    def _rotate_if_full(self, added_bytes: int) -> None:
        if not self._path.is_file():
            return
        path = self._path.resolve()
        max_bytes = min(self.max_size_mb << 20, shutil.disk_usage(path).total * MAX_DISK_FRACTION)
        size = path.stat().st_size
        if size and size + added_bytes > max_bytes:
            path.replace(path.with_name(f"{path.name}.previous"))

    def _ends_in_newline(self) -> bool:
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() == b"\n"
