"""Reads a time range of the history from its directory. A daemon may be writing it meanwhile."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from os import PathLike
from pathlib import Path

import polars as pl

from cisa.errors import CisaError
from cisa.history.filters import ConnectionFilter
from cisa.history.frames import STORED_COLUMNS, build_connection_frame, build_stored_frame, convert_to_records
from cisa.history.journal import iter_saved_rows
from cisa.history.open_segment import SAVED_ROWS, OpenSegment
from cisa.history.queries import filter_rows, scan_segments, select_segments
from cisa.history.segments import list_segments, validate_version
from cisa.history.store import list_journals
from cisa.records import SECOND, Records, concatenate_rows


def read_records(
    state_directory: str | PathLike[str], since: datetime | None = None, until: datetime | None = None
) -> Records:
    """Return the stored connections that began from `since` to `until`, inclusive, in timestamp order.

    Each is a row of `cisa.records.RECORD`, with its final outcome and the totals of its end event.
    """
    criteria = ConnectionFilter(
        since=round(since.timestamp() * SECOND) if since else None,
        until=round(until.timestamp() * SECOND) if until else None,
    )
    frames = [build_stored_frame(None), *_iter_frames(Path(state_directory) / "history", criteria)]
    return convert_to_records(pl.concat(frames).sort("time", maintain_order=True))


def read_frame(
    state_directory: str | PathLike[str], since: datetime | None = None, until: datetime | None = None
) -> pl.DataFrame:
    """Return the result of `read_records` with the columns of `GET /api/connections`."""
    return build_connection_frame(read_records(state_directory, since, until)).drop("revision")


def _read_open_rows(directory: Path) -> tuple[int | None, Records]:
    """Return the sequence number of the valid journal, if there is one, and its rows."""
    while paths := list_journals(directory):
        with suppress(FileNotFoundError):  # it was sealed meanwhile
            try:
                saved_rows = concatenate_rows(list(iter_saved_rows(paths[0])))
            except ValueError as error:
                raise CisaError(f"{paths[0]}: {error}") from None
            segment = OpenSegment(len(saved_rows))
            segment.merge_events(saved_rows, SAVED_ROWS)
            return int(paths[0].stem), segment.rows
    return None, concatenate_rows([])


def _iter_frames(directory: Path, criteria: ConnectionFilter) -> Iterator[pl.DataFrame]:
    if not directory.is_dir():
        raise CisaError(f"{directory}: no connection history is stored there")
    validate_version(directory)
    sequence_number, open_rows = _read_open_rows(directory)
    for segment in reversed(select_segments(list_segments(directory), criteria)):
        is_in_journal = sequence_number is not None and segment.sequence_number >= sequence_number
        if not (segment.is_corrupt or is_in_journal):
            with suppress(FileNotFoundError):  # it has expired meanwhile
                yield scan_segments([segment], criteria).collect()
    yield filter_rows(open_rows, criteria, STORED_COLUMNS)
