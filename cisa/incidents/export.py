"""Streaming export of incidents as CSV or JSON."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import msgspec

from cisa.incidents.verdicts import RenderedNote, Verdict

COLUMNS = (
    "id",
    "severity",
    "status",
    "source",
    "kind",
    "class",
    "modifiers",
    "level",
    "confidence",
    "first_seen",
    "last_seen",
    "attempts",
    "country",
    "asn",
    "owner",
    "reason",
    "answered",
    "members",
    "acknowledged",
    "suppressed",
    "resolution",
    "blocked_until",
    "notes",
)
# Without a byte order mark, Excel decodes non-ASCII characters incorrectly.
CSV_HEADER = f"\ufeff{','.join(COLUMNS)}\r\n"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # ASCII and full-width


def export_csv(batches: Iterable[Sequence[Verdict]]) -> Iterator[bytes]:
    """Yield the header, then one chunk of rows per batch."""
    yield CSV_HEADER.encode()
    for batch in batches:
        yield format_csv_rows(batch).encode()


def format_csv_rows(incidents: Sequence[Verdict]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(map(_format_row, incidents))
    return buffer.getvalue()


def export_json(batches: Iterable[Sequence[Verdict]]) -> Iterator[bytes]:
    """Yield the chunks of one JSON array with an incident per line."""
    yield b"["
    separator = b""
    for batch in batches:
        if batch:
            yield separator + b",\n".join(map(msgspec.json.encode, batch))
            separator = b",\n"
    yield b"]\n"


def _format_row(incident: Verdict) -> list[str]:
    fields = {**incident, **incident.get("origin", {}), "attempts": incident["features"].get("attempts")}
    enforced_blocks = [block for block in incident.get("blocks", ()) if not block["dry_run"]]
    fields["blocked_until"] = max((block["until"] for block in enforced_blocks), default=None)
    notes = cast("list[RenderedNote]", fields.get("notes", ()))
    fields["notes"] = "\n".join(note["text"] for note in notes)
    return [_format_cell(fields.get(column)) for column in COLUMNS]


def _format_cell(value: object) -> str:
    """Format `value`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if value is None:
        return ""
    text = " ".join(value) if isinstance(value, list) else str(value)
    if text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text


# The encoder and the media type of each file extension.
FORMATS = {"csv": (export_csv, "text/csv"), "json": (export_json, "application/json")}
