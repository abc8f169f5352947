"""The self-contained HTML report of an offline analysis, which has the same views as the console."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from markupsafe import Markup
from msgspec.structs import replace

from cisa.incidents import export, search, search_keys
from cisa.incidents.database import Database
from cisa.incidents.membership import add_group_incidents
from cisa.incidents.search import Search
from cisa.incidents.source_details import SourceDetails
from cisa.incidents.verdicts import RenderedIncident, Verdict
from cisa.monitoring.status import AlgorithmStatus
from cisa.web import charts, contents, parameters
from cisa.web.monitors import build_algorithms_context
from cisa.web.rendering import render_template

# These limits bound the file to about ten megabytes for any input size.
MAX_INCIDENTS = 1000
MAX_SOURCES = 300

_INDENTATION = re.compile(r"\n\s+")


@dataclass
class ReportData:
    """The contents of a report, except for the incidents, which are read from a database."""

    input_names: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    read_count: int = 0  # records
    rejected_count: int = 0  # records
    evicted_count: int = 0  # sources
    sources_by_level: list[int] = field(default_factory=list)  # sources
    sources_by_class: dict[str, int] = field(default_factory=dict)  # sources
    traffic_chart: charts.LineChart | None = None
    traffic_unit: str = ""
    algorithms: list[AlgorithmStatus] = field(default_factory=list)
    monitors: dict[str, dict[str, Any]] = field(default_factory=dict)
    sources: list[Verdict] = field(default_factory=list)  # the first MAX_SOURCES
    source_count: int = 0  # sources, including those that are not listed
    source_details: dict[str, SourceDetails] = field(default_factory=dict)  # for each source that has a page


class _ReportLinks:
    """The URL builder that templates use in a report, where every URL is a fragment."""

    def __init__(self, sources: Collection[str], incident_ids: Collection[str]) -> None:
        """Store the `sources` and `incident_ids` that have a page. Any other link leads to a search."""
        self._sources = sources
        self._incident_ids = incident_ids

    def get_page_url(self, name: str, /, **query: object) -> str:
        query_string = urlencode({key: value for key, value in query.items() if value})
        return f"#{name}?{query_string}" if query_string else f"#{name}"

    def get_source_url(self, subject: str) -> str:
        return f"#source-{subject}" if subject in self._sources else self.get_page_url("incidents", q=subject)

    def get_target_url(self, subject: str) -> str:
        return self.get_page_url("incidents", q=f"target:{subject}")

    def get_incident_url(self, incident_id: str) -> str:
        if incident_id in self._incident_ids:
            return f"#incident-{quote(incident_id, '')}"
        return self.get_page_url("incidents", q=incident_id)

    def get_cluster_url(self, cluster_id: int) -> str:
        return f"#cluster-{cluster_id}"


def load_report_incidents(database: Database) -> tuple[list[RenderedIncident], int]:
    """Return the MAX_INCIDENTS most severe incidents, and the number of stored incidents."""
    return search.find_incidents(database, Search(), 0, MAX_INCIDENTS)


def _build_overview_context(data: ReportData, database: Database) -> dict[str, Any]:
    return {
        "input_names": data.input_names,
        "warnings": data.warnings,
        "read_count": data.read_count,
        "rejected_count": data.rejected_count,
        "evicted_count": data.evicted_count,
        **contents.build_queue_context(database),
        "sources_by_level": data.sources_by_level,
        "sources_by_class": data.sources_by_class,
        "traffic_chart": data.traffic_chart,
        "traffic_unit": data.traffic_unit,
    }


def _build_search_data(database: Database, incidents: list[RenderedIncident]) -> dict[str, Any]:
    """Build the input of `search.js`: the search's grammar and limits, and each incident's index entry."""
    entries = search.export_search_index(database, [incident["id"] for incident in incidents])
    for incident in incidents:
        entries[incident["id"]] |= {
            "severity": incident["severity"],
            "class": incident["class"],
            "csv": export.format_csv_rows([incident]),
            "json": msgspec.json.encode(incident).decode(),
        }
    return {
        "patterns": search_keys.PATTERNS,
        "roles": search_keys.ROLES_BY_QUALIFIER,
        "serviceRole": search_keys.SERVICE_ROLE,
        "protocols": search_keys.PORT_PROTOCOLS,
        "maxWords": parameters.MAX_WORDS,
        "csvHeader": export.CSV_HEADER,
        "incidents": entries,
    }


def render_report(data: ReportData, database: Database) -> str:
    incidents, incident_count = load_report_incidents(database)
    incident_ids = dict.fromkeys(incident["id"] for incident in incidents)
    links = _ReportLinks(data.source_details, incident_ids)
    shared_context = {"standalone": True, "links": links, "query": {}, "offset": 0}

    def render_view(name: str, context: dict[str, Any] | None) -> str:
        html = render_template(f"views/{name}.html", **shared_context | context) if context else ""
        return Markup(_INDENTATION.sub("\n", html))

    cluster_monitor = data.monitors.get("clusters")
    failure_counts = {algorithm.name: algorithm.failures for algorithm in data.algorithms}
    contexts: dict[str, dict[str, Any]] = {
        "overview": _build_overview_context(data, database),
        "incidents": {
            "incidents": incidents,
            "total_count": incident_count,
            "classes": search.get_stored_classes(database),
            "export_urls": dict.fromkeys(export.FORMATS, "#incidents"),  # the script exports the matches
        },
        "sources": {"sources": add_group_incidents(database, data.sources), "total_count": data.source_count},
        "clusters": contents.build_clusters_context(cluster_monitor),
        "algorithms": build_algorithms_context(
            data.algorithms, data.monitors, data.sources_by_class, failure_counts
        ),
    }
    views = {name: render_view(name, context) for name, context in contexts.items()}
    for incident_id in incident_ids:
        incident_context = contents.build_incident_context(database, incident_id)
        views[f"incident-{incident_id}"] = render_view("incident", incident_context)
    verdicts = add_group_incidents(database, [details.verdict for details in data.source_details.values()])
    for (subject, details), verdict in zip(data.source_details.items(), verdicts, strict=True):
        context = contents.build_source_context(
            database, subject, replace(details, verdict=verdict), cluster_monitor
        )
        views[f"source-{subject}"] = render_view("source", context)
    search_data = _build_search_data(database, incidents)
    return render_template(
        "report.html", title="Report", views=views, search_data=search_data, **shared_context
    )
