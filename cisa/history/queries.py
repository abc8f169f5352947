"""Queries on stored connections. Each one's memory is bounded, however many connections match."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import NamedTuple

import numpy as np
lazy import polars as pl

from cisa.history.filters import ConnectionFilter
from cisa.history.frames import STORED_COLUMNS, build_stored_frame
from cisa.history.segments import Segment
from cisa.history.store import HistoryStore
from cisa.records import Records

MAX_SUMMARY_ROWS = 100_000
MAX_SCAN_SEGMENTS = 64
CACHED_RESULT_COUNT = 4

# Newest first. The other columns make the order total, so that pages neither repeat nor skip a row.
SORT_COLUMNS = ("time", "src_lo", "dst_lo", "dst_port", "src_port", "src_hi", "dst_hi", "proto", "ident")
SUMMARY_COLUMNS = (
    "time",
    "src_hi",
    "src_lo",
    "dst_hi",
    "dst_lo",
    "dst_port",
    "proto",
    "outcome",
    "marks",
    "count",
)


class Selection(NamedTuple):
    frame: "pl.DataFrame"  # noqa: UP037 - NamedTuple evaluates annotations, which would import polars
    cutoff: int | None  # if not None, the matches up to this time are not all in `frame`


def filter_rows(
    rows: Records, criteria: ConnectionFilter, columns: Sequence[str], max_count: int | None = None
) -> pl.DataFrame:
    """Copy the `columns` of the `rows` that match `criteria`: all, or the newest `max_count` with ties."""
    expression = criteria.build_expression()
    indices = np.arange(len(rows))
    if filter_columns := set(expression.meta.root_names()):
        indices = np.flatnonzero(
            build_stored_frame(rows, filter_columns).select(expression).to_series().to_numpy()
        )
    if max_count and len(indices) > max_count:
        times = rows["time"][indices]
        indices = indices[times >= np.partition(times, -max_count)[-max_count]]
    return pl.DataFrame({name: rows[name][indices] for name in columns})


def scan_segments(segments: Sequence[Segment], criteria: ConnectionFilter) -> pl.LazyFrame:
    paths = [segment.path for segment in segments]
    return pl.scan_parquet(paths, glob=False).filter(criteria.build_expression())


def select_segments(segments: Sequence[Segment], criteria: ConnectionFilter) -> tuple[Segment, ...]:
    """Return the segments whose time range can match `criteria`, newest first."""
    matches = (segment for segment in segments if criteria.overlaps_range(segment.min_time, segment.max_time))
    return tuple(sorted(matches, key=lambda segment: segment.max_time, reverse=True))


def _retain_newest(frame: pl.DataFrame, row_count: int) -> pl.DataFrame:
    """Return the first `row_count` rows of `frame` in the order of SORT_COLUMNS, but unsorted."""
    if len(frame) <= row_count:
        return frame
    cutoff = int(np.partition(frame["time"].to_numpy(), -row_count)[-row_count])
    newer = frame.filter(pl.col("time") > cutoff)
    tie_columns = [name for name in SORT_COLUMNS if name in frame.columns]
    ties = frame.filter(pl.col("time") == cutoff).top_k(row_count - len(newer), by=tie_columns)
    return pl.concat([newer, ties])


def _read_newest(
    segments: tuple[Segment, ...], criteria: ConnectionFilter, columns: tuple[str, ...], row_count: int
) -> pl.DataFrame:
    """Return the newest `row_count` matches. Read no more of `segments` (newest first) than those need."""
    frame = build_stored_frame(None, columns)
    scan_size = 1
    while segments:
        matches = scan_segments(segments[:scan_size], criteria).select(columns)
        # One segment has a bounded size. Several are read together only if they have few matches.
        new_rows = (matches if scan_size == 1 else matches.head(2 * MAX_SUMMARY_ROWS)).collect()
        if scan_size > 1 and len(new_rows) == 2 * MAX_SUMMARY_ROWS:
            scan_size = 1
            continue
        frame = _retain_newest(pl.concat([frame, new_rows]), row_count)
        segments = segments[scan_size:]
        if len(frame) == row_count:
            criteria = replace(criteria, since=int(frame["time"].to_numpy().min()))
            segments = select_segments(segments, criteria)
        expected_size = scan_size * (row_count - len(frame)) // max(len(new_rows), 1)
        scan_size = min(expected_size + 1, 8 * scan_size, MAX_SCAN_SEGMENTS)
    return frame


class HistoryQueries:
    """The read interface of a running history. Its methods block, and run one at a time."""

    def __init__(self, store: HistoryStore) -> None:
        self._store = store
        self._lock = Lock()
        # A page is polled, and the sealed segments rarely change.
        self._read_newest = lru_cache(CACHED_RESULT_COUNT)(_read_newest)

    def select_newest(self, criteria: ConnectionFilter) -> Selection:
        """Return the SUMMARY_COLUMNS of the matches, or of about the newest MAX_SUMMARY_ROWS."""
        frame = self._find_newest(criteria, SUMMARY_COLUMNS, MAX_SUMMARY_ROWS + 1)
        if len(frame) <= MAX_SUMMARY_ROWS:
            return Selection(frame, None)
        cutoff = int(frame["time"].to_numpy().min())
        newer = frame.filter(pl.col("time") > cutoff)
        return Selection(newer, cutoff) if len(newer) else Selection(frame, cutoff - 1)

    def find_connections(self, criteria: ConnectionFilter, offset: int, limit: int) -> pl.DataFrame:
        """Return a page of the matches, newest first, with the stored columns."""
        frame = self._find_newest(criteria, STORED_COLUMNS, max(offset + limit, 1))
        return frame.sort(SORT_COLUMNS, descending=True).slice(offset, limit)

    def count_connections(self, criteria: ConnectionFilter) -> int:
        def count_matches() -> int:
            segments, open_rows = self._take_snapshot(criteria, ("time",))
            if not segments:
                return len(open_rows)
            sealed_count = (
                scan_segments(segments, criteria).select(pl.len()).collect(engine="streaming").item()
            )
            return len(open_rows) + int(sealed_count)

        return self._run_query(count_matches)

    def iter_frames(
        self, criteria: ConnectionFilter, columns: Sequence[str] = STORED_COLUMNS
    ) -> Iterator[pl.DataFrame]:
        """Yield all matches, one segment at a time, newest first. Other queries can run in between."""
        segments, frame = self._run_query(partial(self._take_snapshot, criteria, columns))
        yield frame
        for segment in segments:
            try:
                with self._lock:
                    frame = scan_segments([segment], criteria).select(columns).collect()
            except _get_read_errors():
                if self._is_readable(segment):
                    raise
            else:
                yield frame

    def _find_newest(
        self, criteria: ConnectionFilter, columns: tuple[str, ...], row_count: int
    ) -> pl.DataFrame:
        def find_rows() -> pl.DataFrame:
            segments, open_rows = self._take_snapshot(criteria, columns, row_count)
            open_rows = _retain_newest(open_rows, row_count)
            if len(open_rows) == row_count:
                min_time = int(open_rows["time"].to_numpy().min())
                segments = select_segments(segments, replace(criteria, since=min_time))
            sealed_rows = self._read_newest(segments, criteria, columns, row_count)
            return _retain_newest(pl.concat([sealed_rows, open_rows]), row_count)

        return self._run_query(find_rows)

    def _take_snapshot(
        self, criteria: ConnectionFilter, columns: Sequence[str], max_count: int | None = None
    ) -> tuple[tuple[Segment, ...], pl.DataFrame]:
        criteria.build_expression()  # imports polars, which must not happen under the store's lock
        segments, open_rows = self._store.take_snapshot(
            lambda rows: filter_rows(rows, criteria, columns, max_count)
        )
        return select_segments(segments, criteria), open_rows

    def _run_query[T](self, query: Callable[[], T]) -> T:
        """Run `query`, and repeat it if it failed on a segment that has expired or is corrupt."""
        with self._lock:
            while True:
                segments, _ = self._store.take_snapshot(len)
                try:
                    return query()
                except _get_read_errors():
                    has_expired = not set(segments) <= set(self._store.segments)
                    if not has_expired and all(map(self._is_readable, segments)):
                        raise

    def _is_readable(self, segment: Segment) -> bool:
        """Return whether all of `segment` can be read. Quarantine it if it is missing or corrupt."""
        try:
            segment.path.open("rb").close()  # any other error of the system says nothing about the file
        except FileNotFoundError as error:
            self._store.quarantine_segment(segment, error)
            return False
        try:
            pl.read_parquet(segment.path, columns=list(STORED_COLUMNS), glob=False)
        except _get_read_errors() as error:
            self._store.quarantine_segment(segment, error)
            return False
        return True


def _get_read_errors() -> tuple[type[BaseException], ...]:
    return OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException
