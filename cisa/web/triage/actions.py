"""The common part of every request that changes something: its JSON body and its actor."""

from collections.abc import Callable
from urllib.parse import unquote

import anyio
import anyio.to_thread
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from cisa.config import convert_section
from cisa.errors import CisaError, NotFoundError

MAX_BODY_BYTES = 64 << 10
MAX_USER_LENGTH = 64
BODY_TIMEOUT_SECONDS = 10
USER_HEADER = "X-Cisa-User"


def describe_actor(request: Request) -> str:
    """Return the interface and the client's address, after the name in `USER_HEADER` if there is one."""
    interface = "console" if request.scope.get("has_session") else "API"
    origin = f"{interface} from {request.client.host}" if request.client else interface
    user = "".join(filter(str.isprintable, unquote(request.headers.get(USER_HEADER, ""))))[:MAX_USER_LENGTH]
    return f"{user} ({origin})" if user.strip() else origin


async def read_body[T](request: Request, body_type: type[T]) -> T:
    """Decode the JSON object in the body of `request`. An invalid one raises a 400 that names the key."""
    body = b""
    try:
        with anyio.fail_after(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"body: must have at most {MAX_BODY_BYTES} bytes")
        return convert_section(msgspec.json.decode(body, type=dict), body_type)
    except TimeoutError, ClientDisconnect:
        raise HTTPException(408, f"body: not complete within {BODY_TIMEOUT_SECONDS} s") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"body: must be a JSON object: {error}") from None
    except CisaError as error:
        raise HTTPException(400, str(error)) from None


async def run_action[T, *Ts](request: Request, action: Callable[[str, *Ts], T], *arguments: *Ts) -> T:
    """Call `action` in a thread with the actor and `arguments`. Convert its errors to HTTP statuses."""
    actor = describe_actor(request)
    try:
        return await anyio.to_thread.run_sync(lambda: action(actor, *arguments))
    except NotFoundError as error:
        raise HTTPException(404, str(error)) from None
    except CisaError as error:
        raise HTTPException(400, str(error)) from None
    except OSError as error:
        raise HTTPException(503, str(error) or type(error).__name__) from None


def parse_number(request: Request, name: str) -> int:
    """Return the integer path parameter `name`. One that SQLite cannot hold identifies nothing."""
    text = request.path_params[name]
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise HTTPException(404, f"{name}: must be an integer id, got {text[:100]!r}")
    return int(text)
