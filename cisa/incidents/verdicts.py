"""The JSON form of verdicts and incidents, rendered from source rows and findings.

Keys are serialized in insertion order, which is part of the output format. The cluster decodes these types
with msgspec, which drops any key that they do not declare.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NotRequired, TypedDict

from cisa.actors.classifiers import ClassifierSet
from cisa.actors.findings import decode_features, decode_opinions, format_subject
from cisa.algorithms.contract import Opinion
from cisa.algorithms.formatting import format_count
from cisa.bus.messages import PRIMARY_INDEX, PRIMARY_NAME, Finding, Severity, Verdicts
from cisa.incidents.geoip import RenderedGeoInfo, add_geo_info
from cisa.incidents.incident import Incident, IncidentStatus, Resolution, get_class_key
from cisa.records import SECOND

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_TIMESTAMP_MICROSECONDS = 253_402_300_799_000_000  # the end of year 9999
_TOO_EARLY = Opinion("too_early", 0.5, 0, (), 0)

_ClassField = TypedDict("_ClassField", {"class": str})  # a keyword cannot be declared in a class body


class Classification(_ClassField):
    """The keys that a verdict and an opinion have in common."""

    level: int
    modifiers: list[str]
    confidence: float
    reason: str


class RenderedOpinion(Classification):
    """One algorithm's classification of a subject."""

    algorithm: str


class RenderedNote(TypedDict):
    id: int
    time: str
    author: str
    text: str


class RenderedBlock(TypedDict):
    source: str  # an address or an IPv6 /64
    until: str
    incident: str | None
    manual: bool
    reason: str | None  # of a manual block
    dry_run: bool  # whether it is only simulated


class _OptionalVerdictFields(TypedDict):
    """A separate type, so that a literal can unpack an optional key at its position in the key order."""

    kind: NotRequired[Literal["source", "group", "target"]]  # present if rendered from a finding
    members: NotRequired[list[str]]  # present for a group
    origin: NotRequired[RenderedGeoInfo]
    incident: NotRequired[str]  # the id of the subject's most severe incident
    severity: NotRequired[Severity]
    group: NotRequired[str]  # the prefix of its group, if `incident` is the group's
    suppressed: NotRequired[str]  # the reason why the incident raises no alert
    blocks: NotRequired[list[RenderedBlock]]  # on the source or the group's members
    incidents: NotRequired[list[RenderedIncident]]  # present in the result of an offline analysis


class Verdict(Classification, _OptionalVerdictFields):
    """The leading classification of a subject, with its features and every algorithm's opinion."""

    source: str  # the subject: an address or a prefix
    first_seen: str
    last_seen: str
    features: dict[str, Any]
    opinions: list[RenderedOpinion]


class _OptionalIncidentFields(_OptionalVerdictFields):
    acknowledged: NotRequired[str | None]  # present if read from the database
    resolution: NotRequired[Resolution]
    notes: NotRequired[list[RenderedNote]]
    withdrawn: NotRequired[str]  # the reason why it was retracted
    progression: NotRequired[str]
    feedback: NotRequired[str]  # why resolutions changed the severity
    detected_severity: NotRequired[Severity]
    related: NotRequired[list[str]]  # incident ids


class RenderedIncident(Verdict, _OptionalIncidentFields):
    """An incident with the verdict of its finding. It always has `kind` and `severity`."""

    id: str
    status: IncidentStatus
    revision: int
    answered: list[str]


def to_datetime(timestamp: int) -> datetime:
    """Convert microseconds since the epoch to UTC, clamped to the years 1970 to 9999."""
    return _EPOCH + timedelta(microseconds=min(max(timestamp, 0), _MAX_TIMESTAMP_MICROSECONDS))


def format_time(timestamp: int) -> str:
    return to_datetime(timestamp).isoformat(timespec="microseconds")


def format_seconds(seconds: float) -> str:
    """Format a time in seconds since the epoch."""
    return format_time(int(seconds * SECOND))


def render_verdicts(classifiers: ClassifierSet, verdicts: Verdicts) -> Iterator[Verdict]:
    """Yield a verdict per source. It takes the class of the first alerting opinion, or else of the first."""
    rows = zip(
        verdicts.identities.tolist(), verdicts.features.tolist(), verdicts.opinions.tolist(), strict=True
    )
    for identity, feature_values, opinion_rows in rows:
        hi, lo, first_seen, last_seen, attempts, is_prefix, _ = identity
        features = decode_features(classifiers, feature_values) or {"attempts": attempts}
        opinions = []
        alerting_opinions = []
        for classifier, opinion in decode_opinions(classifiers, opinion_rows):
            reason = classifier.actor.explain_opinion(features, opinion)
            rendered = _render_opinion(classifier.actor.name, opinion, reason)
            opinions.append(rendered)
            if opinion.label in classifier.actor.algorithm.alerts:
                alerting_opinions.append(rendered)
        primary_label = opinion_rows[PRIMARY_INDEX][0]
        if not primary_label:
            reason = f"{format_count(attempts, 'attempt')}: too few to tell."
            opinions.insert(0, _render_opinion(PRIMARY_NAME, _TOO_EARLY, reason))
        leading_opinion = (alerting_opinions or opinions)[0]
        yield {
            "source": format_subject(hi, lo, is_prefix),
            "class": leading_opinion["class"],
            "level": leading_opinion["level"],
            "modifiers": leading_opinion["modifiers"],
            "confidence": leading_opinion["confidence"],
            "first_seen": format_time(first_seen),
            "last_seen": format_time(last_seen),
            "features": features,
            "reason": leading_opinion["reason"],
            "opinions": opinions,
        }


def render_finding(finding: Finding) -> Verdict:
    """Render the verdict on a group, a target, or a source reported by a connection-level algorithm."""
    members: _OptionalVerdictFields = {"members": list(finding.members)} if finding.kind == "group" else {}
    return {
        "source": finding.subject,
        "kind": finding.kind,
        "class": finding.label,
        "level": finding.level,
        "modifiers": list(finding.modifiers),
        "confidence": finding.confidence,
        **members,
        "first_seen": format_time(finding.first_seen),
        "last_seen": format_time(finding.last_seen),
        "features": finding.features,
        "reason": finding.reason,
        "opinions": [_render_finding_opinion(finding)],
    }


def render_incident(incident: Incident) -> RenderedIncident:
    optional: _OptionalIncidentFields = {}
    if incident.suppressed:
        optional["suppressed"] = incident.suppressed
    if incident.withdrawn is not None:
        optional["withdrawn"] = incident.withdrawn
    if incident.progression:
        optional["progression"] = incident.progression
    if incident.feedback and incident.detected_severity:
        optional["feedback"] = incident.feedback
        optional["detected_severity"] = incident.detected_severity
    if incident.related:
        optional["related"] = list(incident.related)
    return {
        "id": incident.id,
        "severity": incident.severity,
        "status": incident.status,
        "revision": incident.revision,
        **_render_incident_finding(incident),
        **optional,
        "answered": list(incident.finding.answered),
    }


def add_incidents(classifiers: ClassifierSet, verdict: Verdict, incidents: Sequence[Incident]) -> Verdict:
    """Return `verdict` with the most severe of `incidents` and the opinions of connection-level algorithms.

    That incident determines the class, unless it is a classifier's, whose current opinion `verdict` has.
    """
    if not incidents:
        return verdict
    classifier_names = {entry.actor.name for entry in classifiers.entries}
    finding_by_class = {
        (incident.finding.algorithm, incident.finding.label): incident.finding
        for incident in sorted(incidents, key=get_precedence)
        if incident.finding.algorithm not in classifier_names
    }
    top_incident = max(
        incidents,
        key=lambda incident: (get_precedence(incident), incident.finding.algorithm in classifier_names),
    )
    finding = top_incident.finding

    result = verdict.copy()
    result["opinions"] = verdict["opinions"] + list(map(_render_finding_opinion, finding_by_class.values()))
    if finding.algorithm not in classifier_names:
        _set_classification(result, _render_finding_opinion(finding))
    if finding.label == result["class"]:
        result["reason"] = top_incident.reason  # a finding can name targets, which an opinion cannot
    _set_incident_fields(result, top_incident)
    return result


def apply_withdrawals(verdict: Verdict, withdrawn: Sequence[Incident]) -> Verdict:
    """Return `verdict` with the class `normal` in place of each opinion that a withdrawal retracted."""
    result = verdict.copy()
    result["opinions"] = verdict["opinions"].copy()
    reasons = {
        (incident.finding.algorithm, get_class_key(incident.finding.label)): incident.reason
        for incident in withdrawn
    }
    for index, opinion in enumerate(verdict["opinions"]):
        reason = reasons.get((opinion["algorithm"], get_class_key(opinion["class"])))
        if reason is not None:
            normal = Opinion("normal", opinion["confidence"], opinion["level"], (), 0)
            result["opinions"][index] = _render_opinion(opinion["algorithm"], normal, reason)
            if opinion["class"] == result["class"]:
                _set_classification(result, result["opinions"][index])
    return result


def get_precedence(incident: Incident) -> tuple[bool, tuple[int, bool]]:
    """Return the sort key by which one of a subject's incidents represents it."""
    return not incident.suppressed, incident.rank


def build_incident_verdict(incident: Incident) -> Verdict:
    """Build the verdict on a subject that has an incident but no row in the source table."""
    verdict = _render_incident_finding(incident)
    _set_incident_fields(verdict, incident)
    return verdict


def _render_incident_finding(incident: Incident) -> Verdict:
    verdict = add_geo_info(render_finding(incident.finding), incident.origin)
    verdict["reason"] = incident.reason
    return verdict


def _set_classification(verdict: Verdict, opinion: RenderedOpinion) -> None:
    verdict["class"] = opinion["class"]
    verdict["level"] = opinion["level"]
    verdict["modifiers"] = opinion["modifiers"]
    verdict["confidence"] = opinion["confidence"]
    verdict["reason"] = opinion["reason"]


def _set_incident_fields(verdict: Verdict, incident: Incident) -> None:
    verdict["incident"] = incident.id
    verdict["severity"] = incident.severity
    if incident.suppressed:
        verdict["suppressed"] = incident.suppressed


def _render_opinion(algorithm: str, opinion: Opinion, reason: str) -> RenderedOpinion:
    return {
        "algorithm": algorithm,
        "class": opinion.label,
        "level": opinion.level,
        "modifiers": list(opinion.modifiers),
        "confidence": opinion.confidence,
        "reason": reason,
    }


def _render_finding_opinion(finding: Finding) -> RenderedOpinion:
    opinion = Opinion(finding.label, finding.confidence, finding.level, finding.modifiers, 0)
    return _render_opinion(finding.algorithm, opinion, finding.reason)
