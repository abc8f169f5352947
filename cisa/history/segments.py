"""The Parquet files of the history: their names, their row order, and the choice of those to delete."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import polars as pl

from cisa.errors import CisaError
from cisa.files import replace_atomically
from cisa.history.frames import build_stored_frame
from cisa.records import Array, Records, take_rows

VERSION = 1
ROW_GROUP_ROWS = 1 << 14
MAX_FLOOD_FRACTION = 0.25  # of the size limit, once the history is full

_NAME_PATTERN = re.compile(r"(\d+)_(\d+)_(-?\d+)_(-?\d+)_(\d+)(_flood)?\.parquet(\.damaged)?")


class Segment(NamedTuple):
    """An immutable file. Its name holds the fields from `sequence_number` to `is_flood`."""

    path: Path
    byte_count: int
    sequence_number: int  # of the journal that it was made from
    write_time: int  # seconds, by the wall clock
    min_time: int
    max_time: int
    row_count: int
    is_flood: bool
    is_corrupt: bool


def validate_version(directory: Path) -> None:
    """Raise `CisaError` if a newer release wrote the history in `directory`."""
    with suppress(OSError, ValueError):
        version = int((directory / "version").read_text())
        if version > VERSION:
            raise CisaError(f"{directory}: has version {version}, and this release reads up to {VERSION}")


def read_segment(path: Path) -> Segment | None:
    """Return the segment at `path`, or None if its name is not that of a segment."""
    match = _NAME_PATTERN.fullmatch(path.name)
    if not match:
        return None
    sequence_number, write_time, min_time, max_time, row_count = map(int, match.groups()[:5])
    return Segment(
        path=path,
        byte_count=path.stat().st_size,
        sequence_number=sequence_number,
        write_time=write_time,
        min_time=min_time,
        max_time=max_time,
        row_count=row_count,
        is_flood=bool(match[6]),
        is_corrupt=bool(match[7]),
    )


def list_segments(directory: Path) -> list[Segment]:
    """Return the segments in `directory`, oldest first."""
    segments = []
    for path in sorted(directory.glob("*.parquet*")):
        with suppress(FileNotFoundError):
            if segment := read_segment(path):
                segments.append(segment)
    return segments


def _split_into_tiles(indices: Array, src_keys: Array, dst_keys: Array) -> list[Array]:
    """Split `indices` into tiles of ROW_GROUP_ROWS, each with a narrow range of sources and of targets.

    This is sort-tile-recursive packing. By the statistics of the row groups, a query on either address reads
    about the square root of their number.
    """
    tile_count = math.ceil(len(indices) / ROW_GROUP_ROWS)
    slab_rows = math.ceil(math.sqrt(tile_count)) * ROW_GROUP_ROWS
    tiles = []
    for slab in _partition_by_key(indices, src_keys, slab_rows):
        tiles += _partition_by_key(slab, dst_keys, ROW_GROUP_ROWS)
    return [np.sort(tile) for tile in tiles]  # gathering rows in their order is faster


def _partition_by_key(indices: Array, keys: Array, part_size: int) -> list[Array]:
    boundaries = np.arange(part_size, len(indices), part_size)
    return np.split(indices.take(keys.take(indices).argpartition(boundaries)), boundaries)


def write_segment(
    path_prefix: Path, rows: Records, indices: Array, src_keys: Array, dst_keys: Array, *, is_flood: bool
) -> Segment:
    """Write the `rows` at `indices`. `path_prefix` ends with the sequence number and the write time."""
    tiles = _split_into_tiles(indices, src_keys, dst_keys)
    frame = pl.concat([build_stored_frame(take_rows(rows, tile)) for tile in tiles], rechunk=False)
    min_time, max_time = frame.select(min=pl.col("time").min(), max=pl.col("time").max()).row(0)
    suffix = "_flood" if is_flood else ""
    path = Path(f"{path_prefix}_{min_time}_{max_time}_{len(frame)}{suffix}.parquet")
    with replace_atomically(path) as file:
        try:
            # zstd would save a third of what dictionary encoding leaves, but double the time of a query.
            frame.write_parquet(file, compression="uncompressed", row_group_size=ROW_GROUP_ROWS)
        except pl.exceptions.PolarsError as error:  # it wraps the error of a full disk
            raise OSError(str(error)) from None
    segment = read_segment(path)
    assert segment
    return segment


def select_expired(segments: Sequence[Segment], max_bytes: int, min_write_time: float) -> list[Segment]:
    """Return those of `segments` (oldest first) to delete, so that the rest is within both limits."""
    expired = [segment for segment in segments if segment.write_time < min_write_time]
    retained = [segment for segment in segments if segment.write_time >= min_write_time]
    while retained and sum(segment.byte_count for segment in retained) > max_bytes:
        floods = [segment for segment in retained if segment.is_flood]
        exceeds_fraction = sum(segment.byte_count for segment in floods) > MAX_FLOOD_FRACTION * max_bytes
        expired.append(floods[0] if exceeds_fraction else retained[0])
        retained.remove(expired[-1])
    return expired
