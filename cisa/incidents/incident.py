"""The incident record, and the identity that decides which findings belong to one incident."""

import hashlib
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cisa.bus.messages import Finding, Severity
from cisa.incidents.geoip import GeoInfo

type Change = Literal["opened", "escalated", "updated", "closed", "withdrawn"]
type IncidentStatus = Literal["open", "closed", "withdrawn"]
type Resolution = Literal["true_positive", "false_positive"]

SEVERITIES: tuple[Severity, ...] = ("low", "medium", "high")
COMBINED_SCAN = "ip_and_port_scan"
SCANS = ("ip_scan", "port_scan", COMBINED_SCAN)


class Incident(Struct, frozen=True):
    """The state of one attack. The field names are stored in the incident database."""

    id: str
    severity: Severity
    finding: Finding  # the latest finding, merged with its predecessors
    is_open: bool = True
    revision: int = 1  # incremented by each escalation or withdrawal
    origin: GeoInfo | None = None
    suppressed: str | None = None  # the reason why it raises no alert
    alerted_before_suppression: bool = False
    alerts_on_reopening: bool = False  # it never alerted, and its silence was removed while it was closed
    withdrawn: str | None = None  # the reason why it was retracted
    related: tuple[str, ...] = ()  # the ids of other incidents that involve its subject
    progression: str | None = None  # a sentence on the attack stages that led to it
    feedback: str | None = None  # a sentence on why resolutions of similar incidents changed `severity`
    detected_severity: Severity | None = None  # with `feedback`, the severity before that change

    def without_feedback(self) -> Incident:
        if self.detected_severity is None:
            return self
        return replace(self, severity=self.detected_severity, detected_severity=None, feedback=None)

    @property
    def rank(self) -> tuple[int, bool]:
        """The sort key for severity. The incident escalates when it increases."""
        return SEVERITIES.index(self.severity), self.finding.label == COMBINED_SCAN

    @property
    def has_alerted(self) -> bool:
        return not self.alerts_on_reopening and (not self.suppressed or self.alerted_before_suppression)

    @property
    def status(self) -> IncidentStatus:
        if self.withdrawn is not None:
            return "withdrawn"
        return "open" if self.is_open else "closed"

    @property
    def reason(self) -> str:
        """The explanation of the current status."""
        if self.withdrawn is not None:
            return self.withdrawn
        return " ".join(filter(None, (self.finding.reason, self.progression, self.feedback)))


def raises_alert(incident: Incident, change: Change) -> bool:
    """Return whether sinks are notified of `change`. A withdrawal is sent if the incident ever alerted."""
    if change == "withdrawn":
        return incident.has_alerted
    return change in ("opened", "escalated") and not incident.suppressed


def get_subject_key(finding: Finding) -> str:
    """Return a stable identifier of the subject. A group's or a target's prefix can change over time."""
    return finding.subject if finding.kind == "source" else finding.key or finding.subject


def get_class_key(label: str) -> str:
    """Return `label`, or one shared value for the scan classes, which form a single incident."""
    return "" if label in SCANS else label


def get_identity(finding: Finding) -> tuple[str, str, str, str]:
    """Return the algorithm, subject key, source's own key and class key."""
    source_key = finding.key if finding.kind == "source" else ""
    return finding.algorithm, get_subject_key(finding), source_key, get_class_key(finding.label)


def compute_incident_id(finding: Finding) -> str:
    """Hash the identity and start time of `finding`, so that replaying an input yields the same id."""
    text = "|".join((*filter(None, get_identity(finding)), str(finding.first_seen)))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def is_within_window(old: Finding, new: Finding, window: int) -> bool:
    """Return whether at most `window` microseconds separate the evidence of two findings."""
    return max(new.first_seen - old.last_seen, old.first_seen - new.last_seen) <= window
