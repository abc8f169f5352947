"""The routes that acknowledge, resolve and annotate an incident, and those of the audit trail."""

from functools import partial

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cisa.config import Section
from cisa.incidents import search
from cisa.incidents.audit import AuditEntry, list_audit_entries
from cisa.incidents.incident import Resolution
from cisa.web import parameters
from cisa.web.api import build_json_response
from cisa.web.pages import DEFAULT_PAGE_SIZE, render_page
from cisa.web.triage.actions import parse_number, read_body, run_action
from cisa.web.view import View


class _ResolutionBody(Section, frozen=True):
    resolution: Resolution


class _NoteBody(Section, frozen=True):
    text: str


class IncidentActionRoutes:
    def __init__(self, view: View) -> None:
        self._database = view.database
        self._triage = view.triage

    def build_routes(self) -> list[Route]:
        return [
            Route("/api/incidents/{id}/acknowledge", self.acknowledge_incident, methods=["POST", "DELETE"]),
            Route("/api/incidents/{id}/resolution", self.resolve_incident, methods=["POST", "DELETE"]),
            Route("/api/incidents/{id}/notes", self.add_note, methods=["POST"]),
            Route("/api/incidents/{id}/notes/{note}", self.remove_note, methods=["DELETE"]),
            Route("/api/audit", self.list_audit_entries),
            Route("/audit", self.show_audit_trail),
        ]

    async def acknowledge_incident(self, request: Request) -> Response:
        action = partial(self._triage.acknowledge_incident, undo=request.method == "DELETE")
        await run_action(request, action, request.path_params["id"])
        return await self._build_incident_response(request)

    async def resolve_incident(self, request: Request) -> Response:
        resolution: Resolution | None = None
        if request.method == "POST":
            resolution = (await read_body(request, _ResolutionBody)).resolution
        await run_action(request, self._triage.resolve_incident, request.path_params["id"], resolution)
        return await self._build_incident_response(request)

    async def add_note(self, request: Request) -> Response:
        body = await read_body(request, _NoteBody)
        note = await run_action(request, self._triage.add_note, request.path_params["id"], body.text)
        return build_json_response(note, 201)

    async def remove_note(self, request: Request) -> Response:
        note_id = parse_number(request, "note")
        await run_action(request, self._triage.remove_note, request.path_params["id"], note_id)
        return await self._build_incident_response(request)

    def list_audit_entries(self, request: Request) -> Response:
        entries, total_count = self._query_audit_trail(request, parameters.MAX_PAGE_SIZE)
        return build_json_response(entries, headers={"X-Total-Count": str(total_count)})

    def show_audit_trail(self, request: Request) -> Response:
        entries, total_count = self._query_audit_trail(request, DEFAULT_PAGE_SIZE)
        offset, limit = parameters.parse_paging(request, DEFAULT_PAGE_SIZE)
        context = {"entries": entries, "offset": offset, "limit": limit, "total_count": total_count}
        return render_page(request, "audit", context | {"title": "Audit trail"})

    def _query_audit_trail(self, request: Request, default_limit: int) -> tuple[list[AuditEntry], int]:
        parameters.validate_names(request, "incident", *parameters.PAGING_PARAMETERS)
        offset, limit = parameters.parse_paging(request, default_limit)
        return list_audit_entries(self._database, offset, limit, parameters.parse_text(request, "incident"))

    async def _build_incident_response(self, request: Request) -> Response:
        incident_id = request.path_params["id"]
        return build_json_response(
            await anyio.to_thread.run_sync(search.get_incident, self._database, incident_id)
        )
