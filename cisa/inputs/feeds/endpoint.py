"""Parser for the `HOST:PORT` addresses that listeners bind to."""

import re

from cisa.errors import CisaError

_ENDPOINT_PATTERN = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]:|(?P<host>[^:\[\]\s]*):)?(?P<port>[0-9]{1,5})")


def parse_endpoint(text: str) -> tuple[str, int]:
    """Split `HOST:PORT` or `[IPV6]:PORT` into host and port. The host defaults to the loopback address."""
    match = _ENDPOINT_PATTERN.fullmatch(text.strip())
    if not match or int(match["port"]) > 0xFFFF:
        raise CisaError(f"{text!r} is not an address like 5514, 0.0.0.0:5514 or [::]:5514")
    host = match["ipv6"] or match["host"] or "127.0.0.1"
    return host, int(match["port"])
