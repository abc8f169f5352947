"""Authentication and request validation. Metrics and health checks contain no addresses and need no token."""

import hmac
import os
import re
import secrets
import time
from pathlib import Path
from urllib.parse import urlencode

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cisa.addresses import is_loopback
from cisa.errors import CisaError
from cisa.files import read_secret

PUBLIC_PATHS = ("/metrics", "/healthz", "/readyz", "/login", "/static/console.css")
SESSION_SECONDS = 12 * 3600
MAX_SESSIONS = 4096

_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    b"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def read_token(path: str | Path | None) -> str | None:
    """Read the token from `path`, or from the environment variable CISA_TOKEN if there is no path."""
    if not path:
        return os.environ.get("CISA_TOKEN", "").strip() or None
    try:
        return read_secret(path)
    except OSError as error:
        raise CisaError(f"{path}: {error.strerror}") from None


def is_cross_site(request: HTTPConnection) -> bool:
    """Check Sec-Fetch-Site, or else Origin. A page cannot forge them, and other clients send neither."""
    fetch_site = request.headers.get("sec-fetch-site")
    if fetch_site is not None:
        return fetch_site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def get_cookie_name(request: HTTPConnection) -> str:
    """Return a name that includes the server's port, since browsers share cookies among a host's ports."""
    return f"cisa_{request.scope['server'][1]}"


def _is_loopback_host(host_header: str) -> bool:
    match = re.fullmatch(r"(?:\[([^]]+)]|([^:]+))(?::\d+)?", host_header.lower())
    return bool(match and is_loopback(match[1] or match[2]))


class AccessPolicy:
    """The access policy of a listener. Without a token, only `PUBLIC_PATHS` are served."""

    def __init__(self, on_loopback: bool, token: str | None = None) -> None:
        self.on_loopback = on_loopback
        self.token = token
        self._expiry_times: dict[str, float] = {}  # by session ID, oldest first

    def set_token(self, token: str) -> None:
        """Adopt `token`. If it differs from the current one, end every session."""
        if token != self.token:
            self.token = token
            self._expiry_times = {}

    def is_valid_token(self, candidate: str) -> bool:
        return self.token is not None and hmac.compare_digest(candidate.strip().encode(), self.token.encode())

    def create_session(self) -> str:
        """Return the ID of a session that lasts `SESSION_SECONDS`. Above `MAX_SESSIONS`, end the oldest."""
        session_id = secrets.token_urlsafe(32)
        self._expiry_times[session_id] = time.time() + SESSION_SECONDS
        if len(self._expiry_times) > MAX_SESSIONS:
            self.end_session(next(iter(self._expiry_times)))
        return session_id

    def end_session(self, session_id: str) -> None:
        self._expiry_times.pop(session_id, None)

    def check_request(self, request: HTTPConnection) -> Response | None:
        """Return the response that rejects `request`, or None if the request is allowed."""
        # DNS rebinding: another site can resolve its name to 127.0.0.1, but cannot forge the Host header.
        host = request.headers.get("host", "localhost")
        if self.on_loopback and not _is_loopback_host(host):
            return JSONResponse({"error": f"Host: only localhost is served on loopback, got {host!r}"}, 400)
        method = request.scope["method"]
        if method not in ("GET", "HEAD") and is_cross_site(request):
            return JSONResponse({"error": f"Origin: {method} is not allowed from another site"}, 403)
        path = request.scope["path"]
        if path in PUBLIC_PATHS:
            return None
        cookie = request.cookies.get(get_cookie_name(request), "")
        request.scope["has_session"] = self._expiry_times.get(cookie, 0) > time.time()
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if request.scope["has_session"] or (scheme.lower() == "bearer" and self.is_valid_token(credentials)):
            return None
        if method == "GET" and "text/html" in request.headers.get("accept", ""):
            next_url = f"{path}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
            return RedirectResponse(f"/login?{urlencode({'next': next_url})}", 303)
        return JSONResponse({"error": "a valid token is needed"}, 401, {"WWW-Authenticate": "Bearer"})


class AccessMiddleware:
    """ASGI middleware that enforces an access policy and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        rejection = self._access.check_request(HTTPConnection(scope))
        handler = rejection or self._app
        await handler(scope, receive, send_with_headers)
