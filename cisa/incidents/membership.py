"""The link from a source's verdict to the incident of a group that it is a member of."""

import sqlite3
from collections.abc import Sequence

from cisa.incidents.database import Database
from cisa.incidents.search_keys import MEMBER_ROLE, KeyQuery, iter_subject_keys
from cisa.incidents.verdicts import Verdict, format_time

MAX_GROUPS = 100  # per call, the most recent

_SELECT_GROUPS = """
SELECT incidents.rowid, body FROM incident_keys CROSS JOIN incidents ON incidents.rowid = incident_keys.rowid
WHERE incident_keys MATCH ? AND is_group AND NOT withdrawn ORDER BY last_seen DESC LIMIT ?
"""


def add_group_incidents(database: Database, verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Give each verdict that has no incident that of its group, if the group was active since it was seen."""
    results = list(verdicts)
    indices = {verdict["source"]: index for index, verdict in enumerate(results) if "incident" not in verdict}
    if not indices:
        return results
    query = KeyQuery([key for source in indices for key in iter_subject_keys(MEMBER_ROLE, source)], [])
    try:
        with database.open_connection() as connection:
            rows = connection.execute(_SELECT_GROUPS, [query.format_match(), MAX_GROUPS]).fetchall()
    except sqlite3.Error:
        return results  # verdicts stay available while the database is not
    for row_id, body in rows:
        group = database.decode_row("incidents", row_id, body)
        if group is None:
            continue
        for source in indices.keys() & group.finding.members:
            verdict = results[indices[source]]
            if "incident" not in verdict and format_time(group.finding.last_seen) >= verdict["first_seen"]:
                verdict = results[indices[source]] = verdict.copy()
                verdict["incident"] = group.id
                verdict["severity"] = group.severity
                verdict["group"] = group.finding.subject
                if group.suppressed:
                    verdict["suppressed"] = group.suppressed
    return results
