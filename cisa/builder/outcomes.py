"""Reads the incidents of a time range, with their resolutions, while a daemon may be writing them."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from cisa.bus.messages import Finding
from cisa.errors import CisaError
from cisa.incidents import schema
from cisa.incidents.database import decode_incident

# A resolution has a copy of its incident. Evidence that arrived after it counts as unresolved.
_SELECT_OUTCOMES = """
SELECT body, resolution FROM resolutions
WHERE CASE WHEN json_valid(body) THEN
    json_extract(body, '$.finding.last_seen') >= :since
    AND json_extract(body, '$.finding.first_seen') <= :until
END
UNION ALL
SELECT body, NULL FROM incidents WHERE last_seen >= :since AND first_seen <= :until AND NOT withdrawn
"""


def iter_outcomes(state_directory: Path, since: int, until: int) -> Iterator[tuple[Finding, bool | None]]:
    """Yield each finding that overlaps the range, and whether it is a true positive (None if unresolved)."""
    path = state_directory / "incidents.db"
    benign_findings = {}
    try:
        with closing(schema.open_reader(path)) as connection:
            for body, resolution in connection.execute(_SELECT_OUTCOMES, {"since": since, "until": until}):
                with suppress(ValueError):  # the daemon quarantines and counts a corrupt row
                    incident = decode_incident(body)
                    if resolution == "false_positive":
                        benign_findings[incident.id] = incident.finding
                    if resolution:
                        yield incident.finding, resolution == "true_positive"
                    elif incident.finding != benign_findings.get(incident.id):
                        yield incident.finding, None
    except sqlite3.Error as error:
        raise CisaError(f"{path}: {error}") from None
