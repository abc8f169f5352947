"""The routes that list, add and lift blocks."""

from functools import partial
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cisa.config import MAX_BLOCK_MINUTES, Section
from cisa.web import parameters
from cisa.web.api import build_json_response
from cisa.web.pages import DEFAULT_PAGE_SIZE, render_page
from cisa.web.parameters import PAGING_PARAMETERS
from cisa.web.triage.actions import read_body, run_action
from cisa.web.view import View


class _BlockBody(Section, frozen=True):
    source: str
    reason: str
    minutes: Annotated[float, Meta(gt=0, le=MAX_BLOCK_MINUTES)] | None = None
    incident: str = ""


def _parse_dry_run(request: Request) -> bool:
    parameters.validate_names(request, "dry_run")
    return parameters.parse_choice(request, "dry_run", ("true", "false")) == "true"


class BlockRoutes:
    def __init__(self, view: View) -> None:
        self._active_blocks = view.database.blocks
        self._manual_blocks = view.manual_blocks

    def build_routes(self) -> list[Route]:
        return [
            Route("/api/blocks", self.list_blocks),
            Route("/api/blocks", self.add_block, methods=["POST"]),
            Route("/api/blocks/{source:path}", self.remove_block, methods=["DELETE"]),
            Route("/api/response", self.get_response_mode),
            Route("/blocks", self.show_blocks),
        ]

    def list_blocks(self, request: Request) -> Response:
        parameters.validate_names(request, *PAGING_PARAMETERS)
        blocks, total_count = self._active_blocks.list_blocks(*parameters.parse_paging(request))
        return build_json_response(blocks, headers={"X-Total-Count": str(total_count)})

    async def add_block(self, request: Request) -> Response:
        is_dry_run = _parse_dry_run(request)
        body = await read_body(request, _BlockBody)
        source = parameters.parse_subject(body.source, "source")
        action = partial(
            self._manual_blocks.add_block,
            minutes=body.minutes,
            incident_id=body.incident,
            is_dry_run=is_dry_run,
        )
        return build_json_response(
            await run_action(request, action, source, body.reason), 200 if is_dry_run else 201
        )

    async def remove_block(self, request: Request) -> Response:
        source = parameters.parse_subject(request.path_params["source"], "source")
        action = partial(self._manual_blocks.remove_block, is_dry_run=_parse_dry_run(request))
        return build_json_response(await run_action(request, action, source))

    async def get_response_mode(self, _request: Request) -> Response:
        return build_json_response(self._describe_response())

    def show_blocks(self, request: Request) -> Response:
        parameters.validate_names(request, "source", "incident", *PAGING_PARAMETERS)
        offset, limit = parameters.parse_paging(request, DEFAULT_PAGE_SIZE)
        blocks, total_count = self._active_blocks.list_blocks(offset, limit)
        context = {
            "blocks": blocks,
            "response": self._describe_response(),
            "offset": offset,
            "limit": limit,
            "total_count": total_count,
        }
        return render_page(request, "blocks", context)

    def _describe_response(self) -> dict[str, object]:
        plan = self._manual_blocks.responder.plan
        settings = plan.settings
        mode = "enforcing" if settings.enabled else "off"
        return {
            "mode": "dry_run" if settings.dry_run else mode,
            "minutes": settings.minutes,
            "priced_classes": plan.priced_classes,
            "warning": plan.format_warning(),
        }
