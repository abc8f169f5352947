"""The Jinja filters and tests. Templates refer to a filter by the name of its function."""

import ipaddress
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from cisa.algorithms.formatting import format_duration
from cisa.incidents.verdicts import format_time
from cisa.records import SECOND

_YEAR_2000_MICROSECONDS = 946_684_800 * SECOND
_MIN_BAR_PERCENT = 1.5
_MIN_SKEW_SECONDS = 2  # timestamps often have whole seconds, and a record takes time to arrive
_ADDRESS_CANDIDATE = re.compile(
    r"((?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?:/\d{1,2})?(?!\.?\w)"
    r"|(?<![\w:])(?:[0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{0,4}(?:/\d{1,3})?(?!\.?\w))"
)


def _encode_unsupported(value: object) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def to_builtins(value: object) -> Any:
    """Convert `value` to JSON-serialisable types. A plugin's monitor can contain numpy or any other types."""
    return msgspec.to_builtins(value, enc_hook=_encode_unsupported)


def format_number(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)


def format_compact(count: int) -> str:
    return f"{count / 1e6:,.1f}M" if count >= 1e6 else format_number(count)


def format_percent(fraction: float) -> str:
    if 0 < fraction < 0.001:
        return "<0.1%"
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_bar_width(fraction: float) -> str:
    """Return a CSS width. Any positive `fraction` gets at least _MIN_BAR_PERCENT, so that it is visible."""
    if fraction > 0 and math.isfinite(fraction):
        return f"{min(max(100 * fraction, _MIN_BAR_PERCENT), 100):.1f}%"
    return "0"


def format_timestamp(time: str | int) -> str:
    """Format an RFC 3339 string, or microseconds since the epoch, as `YYYY-MM-DD HH:MM:SS`."""
    iso_time = time if isinstance(time, str) else format_time(time)
    return iso_time[:19].replace("T", " ")


def format_end_time(end_time: str, start_time: str) -> str:
    """Format `end_time`, omitting its date if `start_time` has the same date."""
    return format_timestamp(end_time).removeprefix(f"{start_time[:10]} ")


def format_label(identifier: object) -> str:
    """Convert a snake_case identifier to a label: `ip_scan` becomes `IP scan`."""
    text = " ".join("IP" if word == "ip" else word for word in str(identifier).split("_"))
    return text[:1].upper() + text[1:]


def format_origin(origin: Mapping[str, Any]) -> str:
    owner = origin.get("owner")
    if not owner and "asn" in origin:
        owner = f"AS{origin['asn']}"
    return " · ".join(filter(None, (origin.get("country"), owner)))


def format_skew(seconds: float) -> str:
    if abs(seconds) < _MIN_SKEW_SECONDS:
        return "in step"
    return f"{format_duration(abs(seconds))} {'ahead' if seconds > 0 else 'behind'}"


def split_addresses(text: str) -> Iterator[tuple[str, bool]]:
    """Yield the consecutive parts of `text`, each with whether it is an address or a prefix."""
    for index, part in enumerate(_ADDRESS_CANDIDATE.split(text)):
        yield part, index % 2 == 1 and is_address(part)


def is_pending(incident: Mapping[str, Any]) -> bool:
    """Return whether `incident` has the status `new` of a search."""
    return not (incident.get("acknowledged") or incident.get("suppressed") or "withdrawn" in incident)


def is_address(value: object) -> bool:
    try:
        return isinstance(value, str) and bool(ipaddress.ip_network(value, strict=False))
    except ValueError:
        return False


def is_timestamp(value: object, field_name: object) -> bool:
    """Infer from `field_name` and the magnitude of `value` whether it is microseconds since the epoch."""
    has_time_suffix = str(field_name).endswith(("time", "seen", "since"))
    return has_time_suffix and isinstance(value, int) and value > _YEAR_2000_MICROSECONDS


def is_table(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


FILTERS = {
    function.__name__: function
    for function in (
        to_builtins,
        format_bar_width,
        format_compact,
        format_duration,
        format_end_time,
        format_label,
        format_number,
        format_origin,
        format_percent,
        format_skew,
        format_timestamp,
        split_addresses,
    )
}
TESTS = {
    "address": is_address,
    "timestamp": is_timestamp,
    "table": is_table,
    "list": is_list,
    "pending": is_pending,
}
