"""The template contexts that the console and the report share, so that both show the same facts."""

from typing import Any

from msgspec.structs import replace

from cisa.incidents import search
from cisa.incidents.database import Database
from cisa.incidents.search import Search
from cisa.incidents.source_details import MAX_CHANGES, SourceDetails, VerdictChange
from cisa.incidents.verdicts import RenderedIncident, render_incident
from cisa.web import charts
from cisa.web.descriptions import CLASS_DESCRIPTIONS
from cisa.web.evidence import build_range_lists
from cisa.web.monitors import locate_source

MAX_OVERVIEW_INCIDENTS = 5
MAX_SOURCE_INCIDENTS = 20


def build_queue_context(database: Database) -> dict[str, Any]:
    """Build the overview's counts and list of incidents that nobody has acknowledged, open or closed."""
    criteria = Search(status="new")
    incidents, total_count = search.find_incidents(database, criteria, 0, MAX_OVERVIEW_INCIDENTS)
    return {
        "incidents": incidents,
        "queue_length": total_count,
        "incidents_by_severity": search.count_by_severity(database, criteria),
    }


def _find_subject_incidents(database: Database, subject: str) -> tuple[list[RenderedIncident], int]:
    return search.find_incidents(database, Search(subject=subject, sort="last_seen"), 0, MAX_SOURCE_INCIDENTS)


def build_incident_context(database: Database, incident_id: str) -> dict[str, Any] | None:
    """Build the context of an incident's page from what it recorded, not from its source's current state."""
    stored = search.load_incident(database, incident_id)
    if stored is None:
        return None
    incident = search.get_incident(database, incident_id) or render_incident(stored)
    subject_incidents, subject_count = _find_subject_incidents(database, incident["source"])
    other_incidents = [other for other in subject_incidents if other["id"] != incident_id]
    step_ids = stored.related if stored.progression else ()
    steps = filter(None, (search.get_incident(database, step_id) for step_id in step_ids))
    return {
        "title": incident["source"],
        "incident": incident,
        "finding": stored.finding,
        "class_descriptions": CLASS_DESCRIPTIONS,
        "range_lists": build_range_lists(stored.finding),
        "steps": sorted([*steps, incident], key=lambda step: step["first_seen"]),
        "history": search.get_alert_history(database, incident_id),
        "other_incidents": other_incidents,
        "other_count": max(subject_count - 1, len(other_incidents)),
    }


def build_source_context(
    database: Database,
    subject: str,
    details: SourceDetails | None,
    cluster_monitor: dict[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Build the context of the page on `subject`. Return None if it has neither details nor incidents.

    `details` is None for a source that has left the window; its page is built from its stored incidents.
    """
    if details:
        subject = details.verdict["source"]
    matches, match_count = _find_subject_incidents(database, subject)
    if details is None and not matches:
        return None
    own_incidents = [incident for incident in matches if incident["source"] == subject]
    is_untracked = details is None
    if details is None:
        details = SourceDetails((own_incidents or matches)[0])
    verdict, cluster_id = locate_source(details.verdict, cluster_monitor)
    return {
        "title": subject,
        "details": replace(details, verdict=verdict),
        "cluster_id": cluster_id,
        "is_untracked": is_untracked,
        "incidents": matches,
        "incident_count": match_count,
        "own_incidents": own_incidents,
        "groups": [incident for incident in matches if "group" in verdict and incident["kind"] == "group"],
        "answered_targets": own_incidents[0]["answered"] if own_incidents else [],
        "history": _merge_history(database, own_incidents, details.history),
    }


def _merge_history(
    database: Database, incidents: list[RenderedIncident], recent_changes: list[VerdictChange]
) -> list[VerdictChange]:
    """Prepend the stored alerts of `incidents` that are older than `recent_changes`.

    The in-memory history is more detailed, but only alerts survive a restart or eviction from that history.
    """
    stored_changes = []
    for incident in incidents:
        stored_changes += search.get_alert_history(database, incident["id"])
    if recent_changes:
        stored_changes = [change for change in stored_changes if change.time < recent_changes[0].time]
    stored_changes.sort(key=lambda change: change.time)
    return (stored_changes + recent_changes)[-MAX_CHANGES:]


def build_clusters_context(monitor: dict[str, Any] | None) -> dict[str, Any]:
    if not monitor:
        return {"empty_message": "The clusters algorithm is switched off, or is not answering."}
    # ID 0 is the set of outliers, which is listed last.
    clusters = sorted(monitor["clusters"], key=lambda cluster: (not cluster["id"], cluster["id"]))
    axes = charts.build_axes([*clusters, *monitor["points"]])
    return monitor | {
        "empty_message": "No source has made enough attempts yet.",
        "clusters": clusters,
        "axes": axes,
        "labelled_sources": charts.select_labelled_sources(monitor["points"], axes),
        "iter_profile_bars": charts.iter_profile_bars,
    }
