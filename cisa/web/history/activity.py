"""The summaries that the API, the target page and the source page build from one selection of connections."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from starlette.requests import Request

from cisa.addresses import Network
from cisa.history import summaries
from cisa.history.filters import ConnectionFilter
from cisa.history.queries import HistoryQueries
from cisa.history.summaries import HOST, PORT, SERVICE, SOURCE, Table
from cisa.incidents.verdicts import Verdict, format_time
from cisa.web import parameters
from cisa.web.history.criteria import build_incident_filter, build_subject_filter, format_network
from cisa.web.view import View

TABLE_PAGE_SIZE = 20

# By name: the keys of a table's groups, and whether it has only the connections that reached their target.
TABLES = {
    "sources": (SOURCE, False),
    "hosts": (HOST, False),
    "ports": (PORT, False),
    "services": (SERVICE, False),
    "reached": (SERVICE, True),
    "answers": ((*SERVICE, *SOURCE), True),
}


class Activity:
    """The newest connections that match `criteria`."""

    def __init__(self, queries: HistoryQueries, criteria: ConnectionFilter) -> None:
        selection = queries.select_newest(criteria)
        self.frame = summaries.add_state_counts(selection.frame)
        self.cutoff = None if selection.cutoff is None else format_time(selection.cutoff)
        self.totals = summaries.compute_totals(self.frame)

    def build_table(self, name: str, offset: int, limit: int) -> Table:
        keys, is_reached_only = TABLES[name]
        frame = self.frame.filter(summaries.match_reached()) if is_reached_only else self.frame
        return summaries.group_connections(frame, keys, offset, limit)

    def build_context(
        self, request: Request, filters: Mapping[str, str], *table_names: str
    ) -> dict[str, Any]:
        """Build the context of `history/macros.html`. `filters` selects the same connections in a URL."""
        tables = {}
        for name in table_names:
            offset = parameters.parse_integer(request, f"{name}_offset", 0, parameters.MAX_OFFSET)
            table = self.build_table(name, offset, TABLE_PAGE_SIZE)
            tables[name] = {**table._asdict(), "name": name, "offset": offset, "limit": TABLE_PAGE_SIZE}
        return {
            "filters": dict(filters),
            "row_count": len(self.frame),
            "cutoff": self.cutoff,
            "totals": self.totals,
            "timeline": self._build_bars(),
            "tables": tables,
        }

    def _build_bars(self) -> dict[str, Any] | None:
        timeline = summaries.build_timeline(self.frame)
        if timeline is None:
            return None
        bars = []
        for index, bucket in enumerate(timeline.buckets):
            start_time = timeline.start_time + index * timeline.bucket_width
            end_time = start_time + timeline.bucket_width - 1
            bars.append({**bucket, "since": format_time(start_time), "until": format_time(end_time)})
        return {"bars": bars, "bucket_microseconds": timeline.bucket_width}


def find_history_url(view: View, network: Network) -> str | None:
    """Return the URL of a page on `network`, which is not a tracked source, if it has stored connections."""
    if view.history is None:
        return None
    subject = quote(format_network(network), "/:")
    for criteria, url in (
        (ConnectionFilter(targets=(network,)), f"/targets/{subject}"),
        (ConnectionFilter(sources=(network,)), f"/connections?src_ip={subject}"),
    ):
        if len(view.history.find_connections(criteria, 0, 1)):
            return url
    return None


def build_source_activity(view: View, request: Request, verdict: Verdict) -> dict[str, Any] | None:
    """Build the history's part of the page on `verdict`. Return None if it has no stored connection.

    The page of an incident covers its time range, and that of a source all stored connections.
    """
    if view.history is None:
        return None
    if incident_id := verdict.get("id"):
        criteria = build_incident_filter(verdict)
        filters = {"incident": str(incident_id)}
    else:
        criteria = build_subject_filter(verdict)
        filters = {"src_ip": verdict["source"]}
    activity = Activity(view.history, criteria)
    if activity.frame.is_empty():
        return None
    table_names = ("sources", "services") if criteria.targets else ("reached", "hosts", "ports")
    return activity.build_context(request, filters, *table_names)
