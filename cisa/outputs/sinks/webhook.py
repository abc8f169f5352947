"""The webhook sink. The URL is often a secret, so error messages quote neither it nor the response."""

import hmac
import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec

from cisa import __version__, config
from cisa.errors import CisaError
from cisa.files import read_secret
from cisa.incidents.database import Alert
from cisa.outputs.delivery import AlertRejectedError, RetryLaterError
from cisa.outputs.sinks.bodies import BodyBuilder, build_eve_body
from cisa.outputs.sinks.deadline import DeadlineHandler
from cisa.outputs.sinks.tls import create_tls_context

TIMEOUT_SECONDS = 10  # for a whole request
MAX_RETRY_AFTER_SECONDS = 3600
# Statuses that reject one alert, as opposed to those that indicate an unavailable server.
_REJECTION_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.CONFLICT,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)


class _NoRedirectHandler(HTTPRedirectHandler):
    """A handler that refuses redirects, which would drop the body and leak credentials to another server."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _parse_retry_after(header: str) -> float:
    """Return the seconds that `header` requests, as a number or a date, or 0 if it is invalid."""
    header = header.strip()
    seconds = 0.0
    if header.isdecimal():
        seconds = float(header)
    elif date := parsedate_tz(header):
        with suppress(ValueError, OverflowError):
            seconds = mktime_tz(date) - time.time()
    return min(max(seconds, 0.0), MAX_RETRY_AFTER_SECONDS)


def _is_valid_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        host = (url.hostname or "").encode("idna")
        has_safe_characters = (
            text.isascii() and text.isprintable() and " " not in text and "@" not in url.netloc
        )
        return url.scheme in ("http", "https") and bool(host) and url.port != 0 and has_safe_characters
    except ValueError:
        return False


def _read_secret_file(config_key: str, path: str) -> str:
    """Read the secret in `path`. An error names `config_key`, since `path` may be a misplaced secret."""
    try:
        return read_secret(path)
    except OSError as error:
        raise OSError(f"{config_key}: {error.strerror}") from None


def _get_idempotency_key(alert: Alert) -> str:
    """Return the id and revision. An incident can close and be blocked many times in one revision."""
    key = f"{alert.incident.id}-{alert.incident.revision}"
    return key if alert.event == "alert" else f"{key}-{alert.event}-{alert.sequence_number}"


class Webhook:
    """A sink that POSTs each alert. It reads its secrets every time, so rotation needs no restart."""

    batch_size = 1

    def __init__(self, name: str, options: config.Sink, build_body: BodyBuilder = build_eve_body) -> None:
        self.name = name
        self._options = options
        self._build_body = build_body
        self._url = (options.webhook or "").strip()
        if not _is_valid_url(self._url):
            raise CisaError("webhook: must be an http or https URL; a password goes in authorization_file")
        self._build_auth_headers(b"")  # fail at start-up if a secret file is unreadable
        self._opener = build_opener(_NoRedirectHandler, DeadlineHandler(context=create_tls_context(options)))

    def send_alerts(self, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            body = msgspec.json.encode(self._build_body(alert))
            headers = {
                "Content-Type": "application/json",
                "User-Agent": f"cisa/{__version__}",
                "Idempotency-Key": _get_idempotency_key(alert),
            }
            self._send_request(Request(self._url, body, headers | self._build_auth_headers(body)))

    def _build_auth_headers(self, body: bytes) -> dict[str, str]:
        headers = {}
        if path := self._options.authorization_file:
            headers["Authorization"] = _read_secret_file("authorization_file", path)
        if path := self._options.secret_file:
            signature = hmac.digest(_read_secret_file("secret_file", path).encode(), body, "sha256")
            headers["X-Cisa-Signature"] = f"sha256={signature.hex()}"
        return headers

    def _send_request(self, request: Request) -> None:
        try:
            self._opener.open(request, timeout=TIMEOUT_SECONDS).close()
        except HTTPError as error:
            error.close()
            status_text = f"HTTP {error.code}"
            if error.code in _REJECTION_STATUSES:
                raise AlertRejectedError(status_text) from None
            delay_seconds = _parse_retry_after(error.headers.get("Retry-After", ""))
            raise RetryLaterError(status_text, delay_seconds) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            # `str(cause)` is avoided, because a certificate error includes the host name.
            message = getattr(cause, "reason", None) or getattr(cause, "strerror", None)
            raise OSError(message or type(cause).__name__) from None
