"""The text of an alert for people: chat messages, mail and pager notifications."""

from cisa.incidents.database import Alert

MAX_LISTED_BLOCKS = 5


def format_title(alert: Alert) -> str:
    incident = alert.incident
    finding = incident.finding
    tag: str = incident.severity
    if alert.event != "alert":
        tag = alert.event
    elif incident.withdrawn is not None:
        tag = "withdrawn"
    preposition = "on" if finding.kind == "target" else "from"
    return f"[{tag}] {finding.label} {preposition} {finding.subject}"


def format_description(alert: Alert) -> str:
    """Format the incident's reason, followed by the sources that are blocked."""
    sources = [block["source"] for block in alert.enforced_blocks]
    if not sources:
        return alert.incident.reason
    unlisted_count = len(sources[MAX_LISTED_BLOCKS:])
    unlisted_text = f" and {unlisted_count} more" if unlisted_count else ""
    return f"{alert.incident.reason} Blocked: {', '.join(sources[:MAX_LISTED_BLOCKS])}{unlisted_text}."
