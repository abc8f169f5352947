"""The Starlette application: its routes and its error handler."""

import sqlite3
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cisa.web.access import AccessPolicy
from cisa.web.api import Api, build_json_response
from cisa.web.history.routes import HistoryRoutes
from cisa.web.models import ModelRoutes
from cisa.web.pages import Pages, render_page
from cisa.web.rendering import templates
from cisa.web.sign_in import build_sign_in_routes
from cisa.web.trend import Trend
from cisa.web.triage.blocks import BlockRoutes
from cisa.web.triage.incidents import IncidentActionRoutes
from cisa.web.triage.silences import SilenceRoutes
from cisa.web.view import View


def _to_http_exception(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, TimeoutError):
        return HTTPException(503, str(error) or "the algorithm is not answering")
    return HTTPException(503, f"incidents: {error}")


async def _handle_error(request: Request, error: Exception) -> Response:
    """Respond with JSON to an API request, and with an error page to any other request."""
    http_error = _to_http_exception(error)
    status = http_error.status_code
    if request.scope["path"].startswith("/api/"):
        return build_json_response({"error": http_error.detail}, status, http_error.headers)
    context = {"title": HTTPStatus(status).phrase.capitalize(), "message": http_error.detail}
    return render_page(request, "error", context, status)


def create_application(view: View, access: AccessPolicy, trend: Trend) -> Starlette:
    # Compile the templates now: compiling during a request would delay both the response and the verdicts.
    for name in templates.list_templates():
        templates.get_template(name)
    routes = [
        *Api(view).build_routes(),
        *HistoryRoutes(view).build_routes(),
        *IncidentActionRoutes(view).build_routes(),
        *ModelRoutes(view).build_routes(),
        *SilenceRoutes(view).build_routes(),
        *BlockRoutes(view).build_routes(),
        *Pages(view, trend).build_routes(),
        *build_sign_in_routes(access),
    ]
    handlers = dict.fromkeys((HTTPException, TimeoutError, sqlite3.Error), _handle_error)
    return Starlette(routes=routes, exception_handlers=handlers)
