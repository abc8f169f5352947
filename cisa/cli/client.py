"""The HTTP client of the commands that query a running daemon."""

import getpass
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote
lazy from http import HTTPStatus
lazy from http.client import HTTPConnection, HTTPException

from typer import Option
lazy from platformdirs import user_state_path

from cisa.errors import CisaError
lazy from cisa.addresses import is_loopback
lazy from cisa.config import Config, load_config
lazy from cisa.files import read_secret
lazy from cisa.inputs.feeds.endpoint import parse_endpoint
lazy from cisa.web.access import read_token

DaemonAddress = Annotated[
    str | None,
    Option("--listen", metavar="ADDR", help="Where the daemon listens.", show_default="127.0.0.1:9470"),
]
TokenFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="The daemon's token, if it is not found."),
]

PAGE_SIZE = 1000  # the API's maximum
_TIMEOUT_SECONDS = 10
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_SERVICE_STATE_DIRECTORIES = (Path("/var/lib/cisa"), Path("/var/lib/cisa/console"))  # as in deploy/


def _read_generated_tokens(config: Config) -> list[str]:
    """Return the readable tokens that daemons on this host generated in their state directories."""
    configured_path = config.state_dir or os.environ.get("STATE_DIRECTORY")
    default_directories = [user_state_path("cisa"), *_SERVICE_STATE_DIRECTORIES]
    tokens = []
    for directory in [Path(configured_path)] if configured_path else default_directories:
        with suppress(OSError):
            tokens.append(read_secret(directory / "token"))
    return tokens


def fetch_json(
    path: str,
    config_file: Path | None,
    listen: str | None,
    token_file: Path | None,
    method: str = "GET",
    request_body: object = None,
) -> Any:
    """Fetch `path` from the daemon and decode it. `listen` and `token_file` override the config."""
    config = load_config(config_file)
    address = listen or config.listen
    host, port = parse_endpoint(address)
    host = _LOOPBACK_BY_WILDCARD.get(host, host)
    tokens = [read_token(token_file or config.token_file)]
    if tokens == [None] and (is_loopback(host) or address == config.listen):  # never sent to another host
        tokens = [*_read_generated_tokens(config)] or tokens
    try:
        for token in tokens:
            connection = HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            with suppress(OSError):  # a container's user may have no name
                headers["X-Cisa-User"] = quote(getpass.getuser())
            connection.request(
                method, path, None if request_body is None else json.dumps(request_body), headers
            )
            response = connection.getresponse()
            body = json.load(response)
            connection.close()
            if response.status != HTTPStatus.UNAUTHORIZED:
                break
    except OSError as error:
        raise CisaError(f"cannot reach a daemon at {address}: {error.strerror or error}") from None
    except HTTPException, ValueError:
        raise CisaError(f"the server at {address} is not a CISA daemon: its response is not JSON") from None
    if response.status == HTTPStatus.UNAUTHORIZED:
        raise CisaError(
            f"the daemon at {address} requires its token: "
            "pass --token-file STATE_DIR/token, or set CISA_TOKEN"
        )
    if response.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise CisaError(str(body.get("error", response.reason)))
    return body


def iter_pages(
    path: str, max_count: int, config_file: Path | None, listen: str | None, token_file: Path | None
) -> Iterator[Any]:
    """Yield the first `max_count` items of the paged list at `path`, which must have a query string."""
    for offset in range(0, max_count, PAGE_SIZE):
        page_path = f"{path}&offset={offset}&limit={min(PAGE_SIZE, max_count - offset)}"
        page = fetch_json(page_path, config_file, listen, token_file)
        yield from page
        if len(page) < PAGE_SIZE:
            return
