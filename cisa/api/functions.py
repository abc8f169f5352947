"""The functions that the `cisa` package exports."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zoneinfo import available_timezones

import polars as pl

from cisa.api.frame_input import write_frame
from cisa.api.frames import (
    INCIDENT_COLUMNS,
    VERDICT_COLUMNS,
    append_features,
    build_report_frame,
    build_typed_connection_frame,
)
from cisa.config import Config, convert_section, load_config
from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE
from cisa.learning.data.traffic import build_traffic_table, find_nearest_records
from cisa.learning.model.costs import format_names
from cisa.offline.analysis import Analysis, iter_events
from cisa.offline.connections import select_listed_connections
from cisa.offline.reading import OfflineReader
from cisa.offline.report import render_offline_incident
from cisa.offline.totals import iter_connections_with_totals
from cisa.offline.warm_up import compile_in_parallel
from cisa.records import concatenate_rows

log = logging.getLogger(__name__)

type Source = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame
type ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class AnalysisResult:
    """The result of `analyze`."""

    verdicts: pl.DataFrame  # a row per line of `cisa analyze --json`
    incidents: pl.DataFrame  # a row per incident, in the order in which they were opened


def _load_config(config: ConfigSource) -> Config:
    if isinstance(config, Mapping):
        return convert_section(dict(config), Config)
    return load_config(None if config is None else Path(config))


@contextmanager
def _resolve_sources(sources: Sequence[Source]) -> Iterator[dict[str, str]]:
    """Yield the name for messages of each path to read. A frame's path is a temporary file."""
    if not sources:
        raise TypeError("expected at least one path or DataFrame")
    with TemporaryDirectory(prefix="cisa-") as directory:
        names_by_path = {}
        for number, source in enumerate(sources, 1):
            if isinstance(source, pl.DataFrame | pl.LazyFrame):
                path = Path(directory, f"{number}.csv")
                write_frame(source.lazy().collect(), path)
                names_by_path[str(path)] = f"the DataFrame in argument {number}"
            elif isinstance(source, str | os.PathLike):
                names_by_path[os.fspath(source)] = os.fspath(source)
            else:
                raise TypeError(
                    f"argument {number} must be a path or a polars DataFrame, got {type(source).__name__};"
                    " unpack a list with *, and convert other tables with polars.DataFrame"
                )
        yield names_by_path


def _create_reader(
    names_by_path: dict[str, str], config: Config, timezone: str | None, year: int | None
) -> OfflineReader:
    if timezone is not None and timezone not in available_timezones():
        raise CisaError(f"timezone must be a name like Europe/Paris or UTC, got {timezone!r}")
    if year is not None and not 1970 <= year <= 9999:
        raise CisaError(f"year must be between 1970 and 9999, got {year}")
    reader = OfflineReader(list(names_by_path), config, timezone, year)
    for file in reader.file_set.files:
        file.name = names_by_path.get(file.name, file.name)
    return reader


def _check_reader(reader: OfflineReader) -> None:
    """Raise `CisaError` if a named file could not be read. Otherwise log the warnings and rejections."""
    if reader.file_set.has_failed:
        raise CisaError("; ".join(reader.file_set.iter_warnings()))
    reader.log_warnings()
    has_rejections = any(stats.rejected for stats in reader.get_file_stats().values())
    log.log(logging.WARNING if has_rejections else logging.INFO, "%s", reader.format_counts())


def _get_feature_names(features: bool | Sequence[str]) -> list[str]:
    if isinstance(features, bool):
        return list(CATALOGUE) if features else []
    names = [features] if isinstance(features, str) else list(dict.fromkeys(features))
    if unknown_names := set(names) - CATALOGUE.keys():
        raise CisaError(f"features: {format_names(unknown_names)} not among {format_names(CATALOGUE, 60)}")
    return names


def analyze(
    *sources: Source,
    config: ConfigSource = None,
    include_all: bool = False,
    timezone: str | None = None,
    year: int | None = None,
) -> AnalysisResult:
    """Run the algorithms on `sources`, merged by time, as `cisa analyze` does.

    `sources` are paths of captures, logs, flow records or directories, or DataFrames of connections.
    `config` is the path of a TOML configuration, or a mapping with its content. `include_all` is `--all`.
    `timezone` and `year` apply to timestamps that lack them. Raise `CisaError` for unreadable input.
    """
    loaded_config = _load_config(config)
    with _resolve_sources(sources) as names_by_path:
        reader = _create_reader(names_by_path, loaded_config, timezone, year)
        analysis = Analysis(loaded_config, include_all=include_all)
        with compile_in_parallel():
            analysis.run(reader.iter_batches(), reader.stats)
    _check_reader(reader)
    report = analysis.report
    return AnalysisResult(
        verdicts=build_report_frame(report.iter_verdicts(include_all=include_all), VERDICT_COLUMNS),
        incidents=build_report_frame(
            map(render_offline_incident, report.incidents.values()), INCIDENT_COLUMNS
        ),
    )


def read_connections(
    *sources: Source,
    features: bool | Sequence[str] = False,
    config: ConfigSource = None,
    timezone: str | None = None,
    year: int | None = None,
) -> pl.DataFrame:
    """Return a row per line of `cisa connections --json` for `sources`.

    `features` appends the connection features that models use: all if it is True, or those that it names.
    The other parameters are those of `analyze`.
    """
    loaded_config = _load_config(config)
    feature_names = _get_feature_names(features)
    with _resolve_sources(sources) as names_by_path:
        reader = _create_reader(names_by_path, loaded_config, timezone, year)
        if feature_names and any(file.size is None for file in reader.file_set.files):
            raise CisaError("features: the input is read twice, so it cannot be a pipe")
        batches = iter_connections_with_totals(reader.iter_batches(), loaded_config, reader.stats)
        connections = concatenate_rows(list(map(select_listed_connections, batches)))
        _check_reader(reader)
        frame = build_typed_connection_frame(connections)
        if not feature_names:
            return frame
        reader = _create_reader(names_by_path, loaded_config, timezone, year)
        event_pairs = iter_events(reader.iter_batches(), loaded_config, reader.stats, needs_end_events=True)
        event_batches = (events for events, _ in event_pairs)
        table, table_connections = build_traffic_table(
            event_batches, loaded_config.answer_seconds, feature_names
        )
    rows = pl.Series(find_nearest_records(connections, table_connections)).replace(-1, None)
    return append_features(frame, table, feature_names, rows)
