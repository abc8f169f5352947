"""Selection of a reader from the first bytes of a stream."""

import re
from dataclasses import dataclass, field
from typing import Any
from zoneinfo import ZoneInfo

# Lazy, so that reading a capture does not pay their import time.
lazy from tzlocal import get_localzone

from cisa.inputs.packets.capture import CaptureReader, is_capture
from cisa.inputs.reader import Reader, TimestampDefaults
from cisa.records import SECOND
lazy from cisa.inputs.logs.text import LineObserver, TextReader

# `dataclass` evaluates annotations but not aliases, so this one keeps the import lazy.
type _OptionalLineObserver = LineObserver | None

_CONVERSION_ADVICE = {
    rb"LPKSHHRH": "a binary journal; pipe it through `journalctl -o json --file`",
    rb"\x0c\xa5": "an nfcapd file; pipe it through `nfdump -o csv -r`",
    rb"\s*\[\s*\{": "a JSON array; put each record on a line with `jq -c '.[]'`",
    rb'\s*\{\s*\n\s*"': "JSON over several lines; put each record on a line with `jq -c .`",
}


def get_conversion_advice(head: bytes) -> str | None:
    """Return conversion instructions if `head` starts a known but unsupported format, otherwise None."""
    return next((advice for pattern, advice in _CONVERSION_ADVICE.items() if re.match(pattern, head)), None)


@dataclass(frozen=True)
class Formats:
    """Parsing settings: user-declared log formats, and defaults for incomplete timestamps."""

    declared: dict[str, dict[str, Any]] = field(default_factory=dict)
    timezone: str | None = None  # for timestamps without a zone; defaults to the host's
    year: int | None = None
    line_observer: _OptionalLineObserver = None  # receives the line of each record of a text format

    def create_reader(self, head: bytes, modified_time: float) -> Reader:
        return CaptureReader() if is_capture(head) else self.create_text_reader(modified_time)

    def create_text_reader(self, modified_time: float) -> TextReader:
        zone = ZoneInfo(self.timezone) if self.timezone else get_localzone()
        timestamp_defaults = TimestampDefaults(int(modified_time * SECOND), zone, self.year)
        return TextReader(timestamp_defaults, self.declared, self.line_observer)
