"""Labelling of connections from a file of addresses and times."""

import ipaddress
import logging
from datetime import datetime, tzinfo
from pathlib import Path

import numpy as np
import polars as pl

from cisa.addresses import is_in_networks
from cisa.columns import find_column_indices
from cisa.errors import CisaError
from cisa.features.connections.columns import Column
from cisa.learning.data.columnar import encode_text_column
from cisa.learning.data.delimited import (
    LINE_NUMBER,
    detect_csv_layout,
    is_number,
)
from cisa.learning.data.kdd import LABEL
from cisa.learning.model.costs import NORMAL, format_names
from cisa.records import SECOND, Array, Records

log = logging.getLogger(__name__)

MAX_LABEL_FILE_LINES = 10_000
_COLUMN_ALIASES = {
    "source": ("source", "src", "src_ip", "source_ip"),
    "target": ("target", "dst", "dst_ip", "dest_ip", "destination"),
    "address": ("address", "ip", "host"),
    "start": ("start", "start_time", "begin", "from"),
    "end": ("end", "end_time", "stop", "to"),
    LABEL: (LABEL, "class", "attack", "category", "expected"),
}
_COLUMN_BY_ALIAS = {alias: name for name, aliases in _COLUMN_ALIASES.items() for alias in aliases}
_ENDPOINTS_BY_COLUMN = {"source": ("src",), "target": ("dst",), "address": ("src", "dst")}


def _parse_timestamp(text: str, timezone: tzinfo | None) -> int:
    """Convert epoch seconds or an ISO 8601 time to epoch microseconds. `timezone` applies to naive times."""
    if is_number(text):
        return round(float(text.replace(",", ".")) * SECOND)
    try:
        parsed = datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        raise ValueError(
            f"{text[:40]!r} is neither epoch seconds nor a time like 2025-06-15T14:30:00Z"
        ) from None
    return round(parsed.replace(tzinfo=parsed.tzinfo or timezone).timestamp() * SECOND)


def _match_connections(row: dict[str, str], connections: Records, timezone: tzinfo | None) -> Array:
    """Return a mask of the `connections` within the time range and networks of one labels-file `row`."""
    mask = np.ones(len(connections), np.bool_)
    if row.get("start"):
        mask &= connections["time"] >= _parse_timestamp(row["start"], timezone)
    if row.get("end"):
        mask &= connections["time"] <= _parse_timestamp(row["end"], timezone)
    for column, endpoints in _ENDPOINTS_BY_COLUMN.items():
        if row.get(column) not in (None, "*"):
            networks = [ipaddress.ip_network(row[column], strict=False)]
            endpoint_masks = [
                is_in_networks(networks, connections[f"{endpoint}_hi"], connections[f"{endpoint}_lo"])
                for endpoint in endpoints
            ]
            mask &= np.any(endpoint_masks, axis=0)
    return mask


def read_labels_from_file(path: Path, connections: Records, timezone: tzinfo | None = None) -> Column:
    """Label each connection by the first matching row of `path`, or as normal if no row matches."""
    layout = detect_csv_layout(path)
    names = [""] * len(layout.header)
    for name, index in find_column_indices(layout.header, _COLUMN_BY_ALIAS).items():
        names[index] = name
    if LABEL not in names or not any(name and name != LABEL for name in names):
        raise CisaError(
            f"{path}: the header must name `label`, and any of source, target, address, start, end;"
            f" got {format_names(layout.header)}"
        )
    if unused_names := [cell for cell, name in zip(layout.header, names, strict=True) if cell and not name]:
        log.warning("%s: columns not used: %s", path, format_names(unused_names))
    frame = layout.read_rows(names, (), has_header=True)
    if len(frame) > MAX_LABEL_FILE_LINES:
        raise CisaError(
            f"{path}: {len(frame):,} lines exceed the limit of {MAX_LABEL_FILE_LINES:,}; use prefixes"
        )
    # The initial index selects the `NORMAL` entry that is appended to the labels below.
    first_match = np.full(len(connections), len(frame))
    unmatched_lines = []
    for index, row in enumerate(frame.to_dicts()):
        try:
            if not row[LABEL]:
                raise ValueError("no label")
            mask = _match_connections(row, connections, timezone)
        except (ValueError, OverflowError) as error:
            raise CisaError(f"{path}: line {row[LINE_NUMBER]}: {error}") from None
        first_match[mask & (first_match > index)] = index
        if not mask.any():
            unmatched_lines.append(str(row[LINE_NUMBER]))
    if unmatched_lines:
        log.warning(
            "%s: no connection matches line %s; check addresses and time zone",
            path,
            format_names(unmatched_lines),
        )
    row_labels = encode_text_column(pl.concat([frame[LABEL], pl.Series([NORMAL])]))
    return Column(row_labels.values[first_match], row_labels.categories)
