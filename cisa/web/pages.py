"""The console's HTML pages. The browser updates a page by polling its URL."""

import logging
import time
from typing import Any
from urllib.parse import quote, urlencode

import anyio
import anyio.abc
import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from cisa.addresses import Network
from cisa.incidents import export, search
from cisa.incidents.search import Search
from cisa.web import contents, parameters
from cisa.web.api import query_sources
from cisa.web.formatting import is_address
from cisa.web.history.activity import build_source_activity, find_history_url
from cisa.web.history.criteria import format_network
from cisa.web.monitors import build_algorithms_context
from cisa.web.parameters import PAGING_PARAMETERS, SEARCH_PARAMETERS
from cisa.web.rendering import render_template
from cisa.web.server import get_task_group
from cisa.web.trend import Trend
from cisa.web.view import View

log = logging.getLogger(__name__)

DEFAULT_PAGE_SIZE = 50
MONITOR_TTL_SECONDS = 1.0
MONITOR_TIMEOUT_SECONDS = 0.15


class ConsoleLinks:
    """The URL builder that templates use in the console."""

    @staticmethod
    def get_page_url(name: str, /, **query: object) -> str:
        path = "/" if name == "overview" else f"/{name}"
        query_string = urlencode({key: value for key, value in query.items() if value})
        return f"{path}?{query_string}" if query_string else path

    @classmethod
    def get_source_url(cls, subject: str) -> str:
        return cls.get_page_url(f"sources/{quote(subject, '/:')}")

    @classmethod
    def get_target_url(cls, subject: str) -> str:
        return cls.get_page_url(f"targets/{quote(subject, '/:')}")

    @classmethod
    def get_incident_url(cls, incident_id: str) -> str:
        return cls.get_page_url(f"incidents/{quote(incident_id, '')}")

    @staticmethod
    def get_cluster_url(cluster_id: int) -> str:
        return f"/clusters#cluster-{cluster_id}"


def render_page(request: Request, view_name: str, context: dict[str, Any], status: int = 200) -> Response:
    """Render `views/{view_name}.html` inside the console's layout."""
    defaults = {
        "title": view_name.capitalize(),
        "view_name": view_name,
        "links": ConsoleLinks,
        "query": dict(request.query_params),
        "has_session": request.scope.get("has_session"),
    }
    return HTMLResponse(render_template("console.html", **defaults | context), status)


class MonitorCache:
    """The latest monitor of one algorithm, shared by all requests for MONITOR_TTL_SECONDS.

    An algorithm responds only after the messages already in its mailbox, and a page must not wait for them.
    """

    def __init__(self, view: View, algorithm: str) -> None:
        self._view = view
        self._algorithm = algorithm
        self._monitor: dict[str, Any] | None = None
        self._refresh_time: float | None = None
        self._refresh_done: anyio.Event | None = None  # None unless a refresh is in progress

    async def get_monitor(self, tasks: anyio.abc.TaskGroup) -> dict[str, Any] | None:
        """Return the monitor. If it has expired, start a refresh in `tasks`.

        Return the expired value if the refresh exceeds MONITOR_TIMEOUT_SECONDS. The first one has no timeout.
        """
        is_expired = self._refresh_time is None or time.monotonic() - self._refresh_time > MONITOR_TTL_SECONDS
        if is_expired and self._refresh_done is None:
            self._refresh_done = anyio.Event()
            tasks.start_soon(self._refresh_monitor, self._refresh_done)
        if self._refresh_done is not None:
            with anyio.move_on_after(None if self._refresh_time is None else MONITOR_TIMEOUT_SECONDS):
                await self._refresh_done.wait()
        return self._monitor

    async def _refresh_monitor(self, done: anyio.Event) -> None:
        monitor = None
        try:
            monitor = await self._view.get_summary(self._algorithm)
        except TimeoutError:
            pass  # the page reports that the algorithm is not answering
        except Exception:  # if it propagated, it would cancel the task group and stop the server
            log.exception("cannot get the monitor of algorithm %s", self._algorithm)
        finally:
            self._monitor = monitor
            self._refresh_time = time.monotonic()
            self._refresh_done = None
            done.set()


class Pages:
    """The pages' request handlers. The synchronous ones block on disk I/O; Starlette runs them in threads."""

    def __init__(self, view: View, trend: Trend) -> None:
        self._view = view
        self._database = view.database
        self._trend = trend
        self._monitor_caches: dict[str, MonitorCache] = {}

    def build_routes(self) -> list[BaseRoute]:
        return [
            Route("/", self.show_overview),
            Route("/incidents", self.show_incidents),
            Route("/incidents/{id}", self.show_incident),
            Route("/sources", self.show_sources),
            Route("/sources/{address:path}", self.show_source),
            Route("/clusters", self.show_clusters),
            Route("/algorithms", self.show_algorithms),
            Route("/search", self.redirect_search),
            Mount("/static", StaticFiles(packages=[("cisa.web", "static")])),
        ]

    async def show_overview(self, request: Request) -> Response:
        status = self._view.get_status()
        context = await anyio.to_thread.run_sync(contents.build_queue_context, self._database)
        context |= {
            "status": status,
            "sources_by_level": status.sources_by_level or [0] * 5,
            "sources_by_class": status.sources_by_class,
            "warnings": list(self._trend.iter_warnings(status)),
            "loss_rate": self._trend.compute_loss_rate(status),
            "traffic_chart": self._trend.build_traffic_chart(),
            "traffic_unit": "records a second",
        }
        return render_page(request, "overview", context)

    def show_incidents(self, request: Request) -> Response:
        parameters.validate_names(request, *SEARCH_PARAMETERS, *PAGING_PARAMETERS)
        criteria = parameters.parse_search(request)
        offset, limit = parameters.parse_paging(request, DEFAULT_PAGE_SIZE)
        incidents, total_count = search.find_incidents(self._database, criteria, offset, limit)
        classes = set(search.get_stored_classes(self._database))
        if criteria.label:
            classes.add(criteria.label)
        filters = {name: request.query_params.get(name) for name in SEARCH_PARAMETERS}
        export_urls = {
            suffix: ConsoleLinks.get_page_url(f"api/incidents.{suffix}", **filters)
            for suffix in export.FORMATS
        }
        context = {
            "incidents": incidents,
            "classes": sorted(classes),
            "export_urls": export_urls,
            "offset": offset,
            "limit": limit,
            "total_count": total_count,
        }
        return render_page(request, "incidents", context)

    def show_incident(self, request: Request) -> Response:
        incident_id = request.path_params["id"]
        context = contents.build_incident_context(self._database, incident_id)
        if context is None:
            raise HTTPException(
                404, f"No incident has the id {incident_id!r}. Retention may have removed it."
            )
        context["activity"] = build_source_activity(self._view, request, context["incident"])
        return render_page(request, "incident", context)

    async def show_sources(self, request: Request) -> Response:
        sources, total_count = await query_sources(self._view, request, DEFAULT_PAGE_SIZE)
        offset, limit = parameters.parse_paging(request, DEFAULT_PAGE_SIZE)
        context = {
            "sources": sources,
            "classes": list(self._view.get_status().sources_by_class),
            "offset": offset,
            "limit": limit,
            "total_count": total_count,
        }
        return render_page(request, "sources", context)

    async def show_source(self, request: Request) -> Response:
        network = parameters.parse_subject(request.path_params["address"])
        subject = format_network(network)
        details = await self._view.get_source_details(network)
        monitor = await self._get_monitor(request, "clusters") if details else None
        context = await anyio.to_thread.run_sync(
            contents.build_source_context, self._database, subject, details, monitor
        )
        if context is None and (url := await anyio.to_thread.run_sync(self._find_other_page, network)):
            return RedirectResponse(url, 303)
        if context is None:
            raise HTTPException(404, f"{subject} made no attempt in the window, and has no incident.")
        context["activity"] = await anyio.to_thread.run_sync(
            build_source_activity, self._view, request, context["details"].verdict
        )
        return render_page(request, "source", context)

    async def show_clusters(self, request: Request) -> Response:
        monitor = await self._get_monitor(request, "clusters")
        return render_page(request, "clusters", contents.build_clusters_context(monitor))

    async def show_algorithms(self, request: Request) -> Response:
        status = self._view.get_status()
        algorithms = status.algorithms
        monitors = {}

        async def collect_monitor(name: str) -> None:
            monitors[name] = await self._get_monitor(request, name)

        async with anyio.create_task_group() as tasks:
            for algorithm in algorithms:
                tasks.start_soon(collect_monitor, algorithm.name)
        failure_counts = self._trend.count_algorithm_failures(status)
        context = build_algorithms_context(algorithms, monitors, status.sources_by_class, failure_counts)
        return render_page(request, "algorithms", context)

    async def redirect_search(self, request: Request) -> Response:
        """Redirect to the source page if `q` is a single address, and to the incident search otherwise."""
        text = parameters.refang_addresses(parameters.parse_text(request, "q"))
        if is_address(text) and "/" not in text:
            return RedirectResponse(ConsoleLinks.get_source_url(text), 303)
        return RedirectResponse(ConsoleLinks.get_page_url("incidents", q=text), 303)

    def _find_other_page(self, network: Network) -> str | None:
        """Return the URL of the stored connections or the incidents of an address that is not a source."""
        if url := find_history_url(self._view, network):
            return url
        _, match_count = search.find_incidents(self._database, Search(str(network)), 0, 0)
        return ConsoleLinks.get_page_url("incidents", q=format_network(network)) if match_count else None

    async def _get_monitor(self, request: Request, algorithm: str) -> dict[str, Any] | None:
        cache = self._monitor_caches.setdefault(algorithm, MonitorCache(self._view, algorithm))
        return await cache.get_monitor(get_task_group(request))
