"""The request handlers for connections, targets and exposed services. They block, so they run in threads."""

from collections.abc import Iterator
from dataclasses import replace
from threading import BoundedSemaphore
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cisa.history import export, summaries
from cisa.history.exposure import Exposure, compute_exposure
from cisa.history.filters import ConnectionFilter
from cisa.history.summaries import SERVICE, Table
from cisa.web import parameters
from cisa.web.api import build_json_response
from cisa.web.history.activity import Activity
from cisa.web.history.criteria import (
    FILTER_PARAMETERS,
    TIME_PARAMETERS,
    format_network,
    get_queries,
    parse_filter,
    parse_paging,
    parse_time_range,
)
from cisa.web.history.exposure_cache import ExposureCache
from cisa.web.pages import DEFAULT_PAGE_SIZE, ConsoleLinks, render_page
from cisa.web.parameters import MAX_PAGE_SIZE, PAGING_PARAMETERS
from cisa.web.view import View

MAX_CONCURRENT_EXPORTS = 2  # each holds one segment's matches in memory
EXPOSURE_TIMEOUT_SECONDS = 20.0
TARGET_TABLES = ("services", "sources")
EXPOSURE_PARAMETERS = ("dest_ip", "dest_port", "proto", *PAGING_PARAMETERS)


def _get_filters(request: Request, names: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name in names if (value := request.query_params.get(name))}


def _parse_target(request: Request) -> tuple[str, ConnectionFilter]:
    network = parameters.parse_subject(request.path_params["address"])
    return format_network(network), replace(parse_time_range(request), targets=(network,))


class HistoryRoutes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._export_slots = BoundedSemaphore(MAX_CONCURRENT_EXPORTS)
        self._exposure_cache = ExposureCache(
            lambda: compute_exposure(get_queries(view), view.database, view.get_home_networks())
        )

    def build_routes(self) -> list[Route]:
        return [
            Route("/api/connections", self.list_connections),
            Route("/api/connections.{format}", self.export_connections),
            Route("/api/targets/{address:path}", self.get_target),
            Route("/api/exposed", self.list_exposed_services),
            Route("/connections", self.show_connections),
            Route("/targets/{address:path}", self.show_target),
            Route("/exposed", self.show_exposed_services),
        ]

    def list_connections(self, request: Request) -> Response:
        parameters.validate_names(request, *FILTER_PARAMETERS, *PAGING_PARAMETERS)
        queries = get_queries(self._view)
        criteria = parse_filter(request, self._view)
        page = queries.find_connections(criteria, *parse_paging(request, MAX_PAGE_SIZE))
        headers = {"X-Total-Count": str(queries.count_connections(criteria))}
        return Response(export.format_connections(page).write_json(), 200, headers, "application/json")

    def export_connections(self, request: Request) -> Response:
        suffix = request.path_params["format"]
        if suffix not in export.FORMATS:
            raise HTTPException(400, f"format: must be one of {', '.join(export.FORMATS)}, got {suffix!r}")
        parameters.validate_names(request, *FILTER_PARAMETERS)
        encode, media_type = export.FORMATS[suffix]
        chunks = encode(get_queries(self._view).iter_frames(parse_filter(request, self._view)))
        if not self._export_slots.acquire(blocking=False):
            raise HTTPException(429, f"{MAX_CONCURRENT_EXPORTS} exports are running, which is the limit")
        headers = {"Content-Disposition": f'attachment; filename="connections.{suffix}"'}
        return _Export(chunks, self._export_slots, headers, media_type)

    def get_target(self, request: Request) -> Response:
        parameters.validate_names(request, *TIME_PARAMETERS, *PAGING_PARAMETERS)
        address, criteria = _parse_target(request)
        offset, limit = parameters.parse_paging(request)
        activity = Activity(get_queries(self._view), criteria)
        result: dict[str, Any] = {"target": address, **activity.totals, "cutoff": activity.cutoff}
        for name in (*TARGET_TABLES, "answers"):
            table = activity.build_table(name, offset, limit)
            result[f"{name.removesuffix('s')}_count"] = table.total_count
            result[name] = table.rows
        return build_json_response(result)

    def list_exposed_services(self, request: Request) -> Response:
        criteria = self._parse_exposure_filter(request)
        offset, limit = parameters.parse_paging(request)
        exposure = self._exposure_cache.get_exposure(EXPOSURE_TIMEOUT_SECONDS)
        if exposure is None:
            raise HTTPException(503, "the exposed services are still being computed")
        table = _build_exposure_table(exposure, criteria, offset, limit)
        headers = {"X-Total-Count": str(table.total_count), "X-Truncated": str(exposure.is_truncated).lower()}
        return build_json_response(table.rows, headers=headers)

    def show_connections(self, request: Request) -> Response:
        parameters.validate_names(request, *FILTER_PARAMETERS, *PAGING_PARAMETERS)
        queries = get_queries(self._view)
        criteria = parse_filter(request, self._view)
        offset, limit = parse_paging(request, DEFAULT_PAGE_SIZE)
        activity = Activity(queries, criteria)
        # The summary has the times of the page's rows, so only their segments are read again.
        times = np.sort(activity.frame["time"].to_numpy())[::-1]
        page_times = times[offset : offset + limit].tolist()
        connections = []
        if page_times:
            page_criteria = replace(criteria, since=page_times[-1], until=page_times[0])
            page_offset = offset - int(np.count_nonzero(times > page_times[0]))
            page = queries.find_connections(page_criteria, page_offset, limit)
            connections = export.format_connections(page).to_dicts()
        context = {
            "activity": activity.build_context(request, _get_filters(request, FILTER_PARAMETERS)),
            "connections": connections,
            "export_formats": list(export.FORMATS),
            "offset": offset,
            "limit": limit,
        }
        return render_page(request, "connections", context)

    def show_target(self, request: Request) -> Response:
        parameters.validate_names(request, *TIME_PARAMETERS, *(f"{name}_offset" for name in TARGET_TABLES))
        address, criteria = _parse_target(request)
        if self._view.history is None:
            return RedirectResponse(ConsoleLinks.get_page_url("incidents", q=f"target:{address}"), 303)
        filters = {"dest_ip": address, **_get_filters(request, TIME_PARAMETERS)}
        activity = Activity(get_queries(self._view), criteria).build_context(request, filters, *TARGET_TABLES)
        return render_page(request, "target", {"title": address, "activity": activity})

    def show_exposed_services(self, request: Request) -> Response:
        criteria = self._parse_exposure_filter(request)
        offset, limit = parameters.parse_paging(request, DEFAULT_PAGE_SIZE)
        exposure = self._exposure_cache.get_exposure()
        context = {
            "title": "Exposed services",
            "exposure": exposure,
            "table": exposure and _build_exposure_table(exposure, criteria, offset, limit),
            "offset": offset,
            "limit": limit,
        }
        return render_page(request, "exposed", context)

    def _parse_exposure_filter(self, request: Request) -> ConnectionFilter:
        parameters.validate_names(request, *EXPOSURE_PARAMETERS)
        get_queries(self._view)
        return parse_filter(request, self._view)


def _build_exposure_table(exposure: Exposure, criteria: ConnectionFilter, offset: int, limit: int) -> Table:
    table = summaries.group_connections(
        exposure.frame.filter(criteria.build_expression()), SERVICE, offset, limit
    )
    names = ("dest_ip", "service", "dest_port", "proto", "accepted", "permitted", "last_seen")
    rows = [
        {name: row[name] for name in names}
        | {"scanner_count": row["reached_count"], "scanners": row["reached_by"]}
        for row in table.rows
    ]
    return Table(rows, table.total_count)


class _Export(StreamingResponse):
    """A streaming response that releases one of `slots` when it ends, even by a disconnection."""

    def __init__(
        self, chunks: Iterator[bytes], slots: BoundedSemaphore, headers: dict[str, str], media_type: str
    ) -> None:
        super().__init__(chunks, headers=headers, media_type=media_type)
        self._slots = slots

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._slots.release()
