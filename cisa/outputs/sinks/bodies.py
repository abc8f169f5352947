"""The request bodies of the webhook sink, one per value of its key `format`."""

import html
import socket
from collections.abc import Callable
from typing import Any

from cisa.incidents.database import Alert
from cisa.incidents.incident import Incident
from cisa.incidents.verdicts import format_seconds, format_time
from cisa.outputs.sinks.eve import build_eve_record, get_event_time
from cisa.outputs.sinks.summary import format_description, format_title
from cisa.records import SECOND

type BodyBuilder = Callable[[Alert], object]

# Alertmanager resolves an alert that is not sent again before its `endsAt`. Closing resolves it sooner.
MAX_FIRING_SECONDS = 7 * 86400
CLOSED_FIRING_SECONDS = (
    600  # for an incident that escalates after it closed, so that no closing event follows
)


def build_text_body(alert: Alert) -> dict[str, str]:
    """Build a body with only `text`. It is escaped, as chat services parse <...> as a link or mention."""
    return {"text": html.escape(f"{format_title(alert)}: {format_description(alert)}", quote=False)}


def build_eve_body(alert: Alert) -> dict[str, Any]:
    return build_text_body(alert) | build_eve_record(alert)


def build_splunk_body(alert: Alert) -> dict[str, Any]:
    """Build an event for the endpoint /services/collector/event. The token determines the index."""
    return {
        "time": round(get_event_time(alert) / SECOND, 3),
        "host": socket.gethostname(),
        "source": "cisa",
        "sourcetype": "cisa:eve",
        "event": build_eve_record(alert),
    }


def build_alertmanager_body(
    read_earlier_states: Callable[[Alert], list[Incident]], alert: Alert
) -> list[dict[str, Any]]:
    """Build the alerts for the endpoint /api/v2/alerts.

    Labels identify an alert, so one whose severity or class has changed resolves those that it replaces.
    """
    incident = alert.incident
    labels = _build_labels(incident)
    start_time = min(incident.finding.first_seen / SECOND, alert.raised_time)
    entry: dict[str, Any] = {
        "labels": labels,
        "annotations": {
            "summary": format_title(alert),
            "description": format_description(alert),
            "source": incident.finding.subject,
            "last_seen": format_time(incident.finding.last_seen),
        },
        "startsAt": format_seconds(start_time),
        "endsAt": format_seconds(alert.raised_time),
    }
    if alert.event == "blocked":
        end_time = max((block["until"] for block in alert.blocks), default=entry["endsAt"])
        return [entry | {"labels": labels | {"alertname": "CisaBlock"}, "endsAt": end_time}]
    earlier_states = read_earlier_states(alert)
    replaced = {(state.severity, state.finding.label): _build_labels(state) for state in earlier_states}
    resolved = [entry | {"labels": old_labels} for old_labels in replaced.values() if old_labels != labels]
    if alert.event == "alert" and incident.withdrawn is None:
        duration = MAX_FIRING_SECONDS if incident.is_open else CLOSED_FIRING_SECONDS
        entry["endsAt"] = format_seconds(alert.raised_time + duration)
    return [*resolved, entry]


def _build_labels(incident: Incident) -> dict[str, str]:
    return {
        "alertname": "CisaIncident",
        "class": incident.finding.label,
        "severity": incident.severity,
        "incident_id": incident.id,
    }
