"""Streaming export of stored connections. No column holds free text, so no cell can be a formula."""

from collections.abc import Iterable, Iterator

lazy import polars as pl

from cisa.history.frames import build_connection_frame, build_stored_frame, convert_to_records

BATCH_ROWS = 1 << 14


def format_connections(stored_frame: pl.DataFrame) -> pl.DataFrame:
    """Return the public columns. A stored row already includes its revisions."""
    return build_connection_frame(convert_to_records(stored_frame)).drop("revision")


def _iter_batches(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    for frame in frames:
        order = frame["time"].arg_sort(descending=True)
        for offset in range(0, len(frame), BATCH_ROWS):
            yield format_connections(frame[order.slice(offset, BATCH_ROWS)])


def export_csv(frames: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    yield format_connections(build_stored_frame(None)).write_csv().encode()
    for batch in _iter_batches(frames):
        yield batch.write_csv(include_header=False).encode()


def export_json(frames: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    """Yield the chunks of one JSON array."""
    yield b"["
    separator = b""
    for batch in _iter_batches(frames):
        yield separator + batch.write_json().encode()[1:-1]
        separator = b",\n"
    yield b"]\n"


# The encoder and the media type of each file extension.
FORMATS = {"csv": (export_csv, "text/csv"), "json": (export_json, "application/json")}
