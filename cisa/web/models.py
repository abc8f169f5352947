"""The page and the API of the model builder and of the feedback classifier."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from cisa.config import Section
from cisa.errors import NotFoundError
from cisa.incidents.audit import Action, record_action
from cisa.incidents.verdicts import format_time
from cisa.web.api import build_json_response
from cisa.web.pages import render_page
from cisa.web.parameters import parse_time_text
from cisa.web.triage.actions import parse_number, read_body, run_action
from cisa.web.view import View


class MiningRequest(Section, frozen=True):
    since: str | None = None
    until: str | None = None


class TrainingRequest(Section, frozen=True):
    features: list[str] | None = None


class ModelRoutes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._builder = view.builder

    def build_routes(self) -> list[Route]:
        return [
            Route("/models", self.show_page),
            Route("/api/models", self.get_state),
            Route("/api/models/mine", self.start_mining, methods=["POST"]),
            Route("/api/models/train", self.start_training, methods=["POST"]),
            Route("/api/models/cancel", self.cancel_job, methods=["POST"]),
            Route("/api/models/rollback", self.roll_back_model, methods=["POST"]),
            Route("/api/models/{id}/activate", self.activate_model, methods=["POST"]),
            Route("/api/models/{id}/file", self.download_model),
            Route("/api/feedback", self.get_feedback),
            Route("/api/feedback/reset", self.reset_feedback, methods=["POST"]),
        ]

    async def show_page(self, request: Request) -> Response:
        context = {"state": self._render_state(), "feedback": self._view.feedback.summarize_examples()}
        return render_page(request, "models", context)

    async def get_state(self, _request: Request) -> Response:
        return build_json_response(self._render_state())

    async def get_feedback(self, _request: Request) -> Response:
        return build_json_response(self._view.feedback.summarize_examples())

    def download_model(self, request: Request) -> Response:
        model_id = parse_number(request, "id")
        try:
            path = self._builder.get_model_path(model_id)
        except NotFoundError as error:
            raise HTTPException(404, str(error)) from None
        return FileResponse(path, filename=f"model-{model_id}.json")

    async def start_mining(self, request: Request) -> Response:
        body = await read_body(request, MiningRequest)
        since = parse_time_text("since", body.since or "")
        until = parse_time_text("until", body.until or "")
        await run_action(request, lambda _actor: self._builder.start_mining(since, until))
        return await self.get_state(request)

    async def start_training(self, request: Request) -> Response:
        body = await read_body(request, TrainingRequest)
        await run_action(request, lambda _actor: self._builder.start_training(body.features))
        return await self.get_state(request)

    async def cancel_job(self, request: Request) -> Response:
        await run_action(request, lambda _actor: self._builder.cancel_job())
        return await self.get_state(request)

    async def activate_model(self, request: Request) -> Response:
        model_id = parse_number(request, "id")
        activate = partial(self._builder.activate_model, model_id)
        await run_action(request, self._run_audited, activate, "activate_model", f"model {model_id}")
        return await self.get_state(request)

    async def roll_back_model(self, request: Request) -> Response:
        subject = self._builder.get_state().running or ""
        await run_action(
            request, self._run_audited, self._builder.roll_back_model, "roll_back_model", subject
        )
        return await self.get_state(request)

    async def reset_feedback(self, request: Request) -> Response:
        await run_action(request, self._run_audited, self._view.reset_feedback, "reset_feedback", "feedback")
        return await self.get_feedback(request)

    def _run_audited(self, actor: str, call: Callable[[], None], action: Action, subject: str) -> None:
        call()
        with self._view.database.open_connection() as connection:
            record_action(connection, actor, action, subject)

    def _render_state(self) -> dict[str, Any]:
        state: dict[str, Any] = msgspec.to_builtins(self._builder.get_state())
        for entry in filter(None, (state["draft"], *state["models"])):
            entry["since"] = format_time(entry["since"])
            entry["until"] = format_time(entry["until"])
        return state
