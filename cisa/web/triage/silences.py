"""The routes that list, add and remove silences."""

import difflib
import time
from datetime import datetime
from typing import Annotated, Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cisa.config import Suppress
from cisa.incidents import search
from cisa.incidents.incident import SCANS
from cisa.incidents.silences import MAX_DURATION_DAYS, MAX_SCOPE_VALUES, Silence
from cisa.incidents.suppression import format_scope
from cisa.incidents.verdicts import format_seconds
from cisa.records import SECOND
from cisa.web import parameters
from cisa.web.api import build_json_response
from cisa.web.pages import render_page
from cisa.web.triage.actions import parse_number, read_body, run_action
from cisa.web.view import View


class _SilenceBody(Suppress, frozen=True):
    minutes: Annotated[float, msgspec.Meta(gt=0, le=MAX_DURATION_DAYS * 24 * 60)] | None = None
    expires: datetime | None = None

    def compute_expiry_time(self) -> float:
        if self.minutes is not None and self.expires is None:
            return time.time() + 60 * self.minutes
        if self.expires is not None and self.minutes is None:
            return parameters.to_microseconds(self.expires) / SECOND
        raise HTTPException(400, "expires: give exactly one of expires and minutes")


def _render_silence(silence: Silence) -> dict[str, Any]:
    return {
        "id": silence.id,
        **msgspec.structs.asdict(silence.rule),
        "scope": format_scope(silence.rule),
        "created": format_seconds(silence.created),
        "expires": format_seconds(silence.expires),
        "author": silence.author,
    }


class SilenceRoutes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._silences = view.silences

    def build_routes(self) -> list[Route]:
        return [
            Route("/api/silences", self.list_silences),
            Route("/api/silences", self.add_silence, methods=["POST"]),
            Route("/api/silences/{id}", self.remove_silence, methods=["DELETE"]),
            Route("/silences", self.show_silences),
        ]

    async def list_silences(self, request: Request) -> Response:
        parameters.validate_names(request)
        return build_json_response(list(map(_render_silence, self._silences.list_silences())))

    async def add_silence(self, request: Request) -> Response:
        body = await read_body(request, _SilenceBody)
        rule = Suppress(**{name: getattr(body, name) for name in Suppress.__struct_fields__})
        expiry_time = body.compute_expiry_time()

        def add_validated_silence(actor: str) -> tuple[Silence, int]:
            self._validate_classes(rule)
            return self._silences.add_silence(actor, rule, expiry_time)

        silence, incident_count = await run_action(request, add_validated_silence)
        return build_json_response(_render_silence(silence) | {"incident_count": incident_count}, 201)

    async def remove_silence(self, request: Request) -> Response:
        silence_id = parse_number(request, "id")
        silence, incident_count = await run_action(request, self._silences.remove_silence, silence_id)
        return build_json_response(_render_silence(silence) | {"incident_count": incident_count})

    def show_silences(self, request: Request) -> Response:
        parameters.validate_names(request, "incident")
        context = {
            "silences": list(map(_render_silence, self._silences.list_silences())),
            "classes": self._get_classes(),
            "defaults": self._suggest_scope(parameters.parse_text(request, "incident")),
        }
        return render_page(request, "silences", context)

    def _get_classes(self) -> list[str]:
        return sorted({*self._view.get_known_classes(), *search.get_stored_classes(self._view.database)})

    def _validate_classes(self, rule: Suppress) -> None:
        """Refuse a class that no algorithm declares and no incident has, since it would match nothing."""
        classes = self._get_classes()
        for name in rule.classes:
            if name not in classes:
                [nearest] = difflib.get_close_matches(name[:100].lower(), classes, n=1, cutoff=0)
                raise HTTPException(400, f"classes: {name[:100]!r} is not known; the nearest is {nearest!r}")

    def _suggest_scope(self, incident_id: str) -> dict[str, str]:
        """Return the form's values for silencing an incident: its subject and its class."""
        incident = search.load_incident(self._view.database, incident_id) if incident_id else None
        if incident is None:
            return {}
        finding = incident.finding
        classes = SCANS if finding.label in SCANS else [finding.label]  # one scan can become another
        subjects = (
            finding.members
            if 0 < len(finding.members) <= MAX_SCOPE_VALUES - len(classes)
            else [finding.subject]
        )
        return {
            "targets" if finding.kind == "target" else "sources": " ".join(subjects),
            "classes": " ".join(classes),
        }
