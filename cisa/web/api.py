"""The JSON API."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from cisa.incidents import export, search
from cisa.incidents.verdicts import Verdict
from cisa.web import parameters
from cisa.web.formatting import to_builtins
from cisa.web.parameters import PAGING_PARAMETERS, SEARCH_PARAMETERS
from cisa.web.probes import build_probe_routes
from cisa.web.view import View

UNKNOWN_SOURCE_MESSAGE = "no attempt from this address is in the window"


def build_json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, media_type="application/json")


async def query_sources(view: View, request: Request, default_limit: int) -> tuple[list[Verdict], int]:
    """Return the page of verdicts that `request` selects, most severe first, and the number of matches."""
    parameters.validate_names(request, "class", *PAGING_PARAMETERS)
    label = parameters.parse_text(request, "class") or None
    offset, limit = parameters.parse_paging(request, default_limit)
    try:
        return await view.list_sources(label, offset, limit)
    except LookupError as error:
        raise HTTPException(400, f"class: {error}") from None


def _build_list_response(items: Sequence[Verdict], total_count: int) -> Response:
    return build_json_response(items, headers={"X-Total-Count": str(total_count)})


def _build_item_response(item: object, not_found_message: str) -> Response:
    """Encode `item`, or raise a 404 if it is None."""
    if item is None:
        raise HTTPException(404, not_found_message)
    return build_json_response(item)


class Api:
    """The API's request handlers. The synchronous ones block on disk I/O; Starlette runs them in threads."""

    def __init__(self, view: View) -> None:
        self._view = view

    def build_routes(self) -> list[Route]:
        return [
            *build_probe_routes(self._view.get_status, self._view.is_healthy, self._view.is_ready),
            Route("/api/status", self.get_status),
            Route("/api/sources", self.list_sources),
            Route("/api/sources/{address:path}/dossier", self.get_source_details),
            Route("/api/sources/{address:path}", self.get_verdict),
            Route("/api/incidents", self.list_incidents),
            Route("/api/incidents.{format}", self.export_incidents),
            Route("/api/incidents/{id}", self.get_incident),
            Route("/api/clusters", self.get_monitor),
            Route("/api/monitors/{algorithm}", self.get_monitor),
        ]

    async def get_status(self, _request: Request) -> Response:
        return build_json_response(self._view.get_status())

    async def get_verdict(self, request: Request) -> Response:
        subject = parameters.parse_subject(request.path_params["address"])
        return _build_item_response(await self._view.get_verdict(subject), UNKNOWN_SOURCE_MESSAGE)

    async def get_source_details(self, request: Request) -> Response:
        subject = parameters.parse_subject(request.path_params["address"])
        return _build_item_response(await self._view.get_source_details(subject), UNKNOWN_SOURCE_MESSAGE)

    async def list_sources(self, request: Request) -> Response:
        verdicts, total_count = await query_sources(self._view, request, parameters.MAX_PAGE_SIZE)
        return _build_list_response(verdicts, total_count)

    def list_incidents(self, request: Request) -> Response:
        parameters.validate_names(request, *SEARCH_PARAMETERS, *PAGING_PARAMETERS)
        criteria = parameters.parse_search(request)
        offset, limit = parameters.parse_paging(request)
        incidents, total_count = search.find_incidents(self._view.database, criteria, offset, limit)
        return _build_list_response(incidents, total_count)

    def export_incidents(self, request: Request) -> Response:
        suffix = request.path_params["format"]
        if suffix not in export.FORMATS:
            raise HTTPException(400, f"format: must be one of {', '.join(export.FORMATS)}, got {suffix!r}")
        parameters.validate_names(request, *SEARCH_PARAMETERS)
        encode, media_type = export.FORMATS[suffix]
        batches = search.iter_incident_batches(self._view.database, parameters.parse_search(request))
        headers = {"Content-Disposition": f'attachment; filename="incidents.{suffix}"'}
        return StreamingResponse(encode(batches), headers=headers, media_type=media_type)

    def get_incident(self, request: Request) -> Response:
        incident_id = request.path_params["id"]
        incident = search.get_incident(self._view.database, incident_id)
        return _build_item_response(incident, f"no such incident: {incident_id!r}")

    async def get_monitor(self, request: Request) -> Response:
        algorithm = request.path_params.get("algorithm", "clusters")
        summary = await self._view.get_summary(algorithm)
        return _build_item_response(to_builtins(summary), f"no such algorithm is running: {algorithm!r}")
