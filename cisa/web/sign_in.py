"""The login and logout routes, where a browser exchanges the token for a session cookie."""

from contextlib import suppress
from urllib.parse import parse_qs

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from cisa.web.access import SESSION_SECONDS, AccessPolicy, get_cookie_name
from cisa.web.rendering import render_template

MAX_FORM_BYTES = 8192


async def _read_submitted_token(request: Request) -> str:
    body = b""
    with suppress(ClientDisconnect):  # as after the listener's request timeout
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_FORM_BYTES:
                raise HTTPException(413, f"token: the form exceeds {MAX_FORM_BYTES} bytes")
    return parse_qs(body.decode(errors="replace")).get("token", [""])[0]


def _get_redirect_path(request: Request) -> str:
    """Return the parameter `next` if it is a local path, and `/` otherwise."""
    path = request.query_params.get("next", "")
    # Browsers parse a second slash, or a backslash, as the start of a host name.
    return path if path[:1] == "/" and path[1:2].isalpha() else "/"


def _render_login_form(*, is_rejected: bool) -> Response:
    page = render_template("login.html", title="Sign in", is_rejected=is_rejected)
    return HTMLResponse(page, 403 if is_rejected else 200)


def build_sign_in_routes(access: AccessPolicy) -> list[Route]:
    async def handle_login(request: Request) -> Response:
        response = RedirectResponse(_get_redirect_path(request), 303)
        if request.method == "POST":
            token = await _read_submitted_token(request)
        elif "token" in request.query_params:  # a sign-in link, such as the demo prints
            token = request.query_params["token"]
        else:
            return _render_login_form(is_rejected=False)
        if not access.is_valid_token(token):
            return _render_login_form(is_rejected=True)
        is_secure = request.headers.get("origin", "").startswith("https:")  # true behind a TLS proxy
        response.set_cookie(
            get_cookie_name(request),
            access.create_session(),
            SESSION_SECONDS,
            secure=is_secure,
            httponly=True,
        )
        return response

    async def handle_logout(request: Request) -> Response:
        access.end_session(request.cookies.get(get_cookie_name(request), ""))
        response = RedirectResponse("/login", 303)
        response.delete_cookie(get_cookie_name(request))
        return response

    return [
        Route("/login", handle_login, methods=["GET", "POST"]),
        Route("/logout", handle_logout, methods=["POST"]),
    ]
