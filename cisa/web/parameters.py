"""Parsing of request parameters. An invalid parameter raises a 400 whose message starts with its name."""

import ipaddress
import re
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from starlette.exceptions import HTTPException
from starlette.requests import Request

from cisa.addresses import Network
from cisa.incidents.incident import SEVERITIES
from cisa.incidents.search import SORTS, STATUSES, Search

MAX_PAGE_SIZE = 1000
MAX_OFFSET = 10_000_000
MAX_TEXT_LENGTH = 200
MAX_WORDS = 8

PAGING_PARAMETERS = ("offset", "limit")
SEARCH_PARAMETERS = ("q", "severity", "class", "status", "sort", "since", "until")

_EPOCH = datetime.fromtimestamp(0, UTC)


def validate_names(request: Request, *allowed_names: str) -> None:
    """Reject unknown and repeated parameters. Ignoring a misspelt filter would return every row."""
    for name in request.query_params:
        if name not in allowed_names:
            raise HTTPException(
                400, f"{name[:MAX_TEXT_LENGTH]}: no such parameter; there are {', '.join(allowed_names)}"
            )
        value_count = len(request.query_params.getlist(name))
        if value_count > 1:
            raise HTTPException(400, f"{name}: must have one value, got {value_count}")


def parse_integer(request: Request, name: str, default: int, maximum: int) -> int:
    raw_value = request.query_params.get(name, str(default))
    is_integer = raw_value.isascii() and raw_value.isdigit() and len(raw_value) < 20
    if not is_integer or int(raw_value) > maximum:
        raise HTTPException(
            400, f"{name}: must be an integer from 0 to {maximum}, got {raw_value[:MAX_TEXT_LENGTH]!r}"
        )
    return int(raw_value)


def parse_text(request: Request, name: str) -> str:
    """Return the parameter `name` with normalised whitespace, or an empty string if it is absent."""
    words = request.query_params.get(name, "").split()
    text = " ".join(words)
    if len(words) > MAX_WORDS:
        raise HTTPException(400, f"{name}: must have at most {MAX_WORDS} words, got {len(words)}")
    if len(text) > MAX_TEXT_LENGTH:
        raise HTTPException(400, f"{name}: must have at most {MAX_TEXT_LENGTH} characters, got {len(text)}")
    return text


def parse_choice(request: Request, name: str, choices: Collection[str]) -> str | None:
    value = parse_text(request, name).lower()
    if value and value not in choices:
        raise HTTPException(400, f"{name}: must be one of {', '.join(choices)}")
    return value or None


def parse_paging(request: Request, default_limit: int = MAX_PAGE_SIZE) -> tuple[int, int]:
    """Return the parameters `offset` and `limit`."""
    offset = parse_integer(request, "offset", 0, MAX_OFFSET)
    limit = parse_integer(request, "limit", default_limit, MAX_PAGE_SIZE)
    return offset, limit


def to_microseconds(time: datetime) -> int:
    """Convert `time`, which is in UTC unless it has a zone, to microseconds since the epoch."""
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def parse_time(request: Request, name: str) -> int | None:
    """Return the RFC 3339 parameter `name` in microseconds, or None if it is absent. The zone is optional."""
    return parse_time_text(name, parse_text(request, name))


def parse_time_text(name: str, text: str) -> int | None:
    """Return the time `text` in microseconds, or None if it is empty. Errors name the parameter `name`."""
    if not text:
        return None
    # A plus sign that was not percent-encoded arrives as a space.
    iso_text = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:\d\d)$", r"\1+\2", text.upper())
    try:
        return to_microseconds(datetime.fromisoformat(iso_text))
    except ValueError:
        raise HTTPException(
            400, f"{name}: must be a time like 2026-01-31T23:00:00Z, got {text[:MAX_TEXT_LENGTH]!r}"
        ) from None


def parse_search(request: Request) -> Search:
    reversed_sorts = [f"-{name}" for name in SORTS]
    sort = parse_choice(request, "sort", [*SORTS, *reversed_sorts]) or "severity"
    since = parse_time(request, "since")
    until = parse_time(request, "until")
    if since is not None and until is not None and until < since:
        raise HTTPException(400, f"until: must not be before since, got {parse_text(request, 'until')!r}")
    return Search(
        since=since,
        until=until,
        text=refang_addresses(parse_text(request, "q")),
        severity=parse_choice(request, "severity", SEVERITIES),
        label=parse_text(request, "class") or None,
        status=parse_choice(request, "status", STATUSES),
        sort=sort.removeprefix("-"),
        reverse=sort.startswith("-"),
    )


def parse_subject(address: str, name: str = "address") -> Network:
    try:
        return ipaddress.ip_network(refang_addresses(address.strip()), strict=False)
    except ValueError:
        raise HTTPException(
            400, f"{name}: must be an IP address or prefix, got {address[:MAX_TEXT_LENGTH]!r}"
        ) from None


def refang_addresses(text: str) -> str:
    """Convert the defanged notation of threat reports, `192.0.2[.]1`, to `192.0.2.1`."""
    return text.replace("[.]", ".")
