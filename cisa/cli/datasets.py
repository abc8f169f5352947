"""Loading of the DATA argument of `train`, `predict` and `evaluate` as a table, from any supported format."""

import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np

from cisa.cli.reading import FileReader
from cisa.config import load_config
from cisa.errors import CisaError
from cisa.features.connections.catalogue import CATALOGUE
from cisa.features.connections.columns import Column
from cisa.features.connections.definitions import Definitions
from cisa.inputs.files import STDIN, InputFile
from cisa.inputs.formats import Formats
from cisa.learning.data.columnar import read_table
from cisa.learning.data.delimited import CsvLayout, detect_csv_layout, normalize_column_name
from cisa.learning.data.kdd import FEATURES, is_kdd
from cisa.learning.data.labelling import read_labels_from_file
from cisa.learning.data.leakage import drop_leaking_columns
from cisa.learning.data.log_labels import read_labels_from_logs, read_log_files
from cisa.learning.data.table import Table
from cisa.learning.data.traffic import build_traffic_table, find_nearest_records
from cisa.learning.model.costs import format_names
from cisa.learning.model.schema import Model
from cisa.offline.analysis import iter_events
from cisa.records import Records, RecordType, concatenate_rows, take_rows

log = logging.getLogger(__name__)

_IP_ADDRESS_PATTERN = re.compile(r"\d\.\d+\.\d+\.\d|::|(:[0-9a-fA-F]{1,4}){7}")


@dataclass(frozen=True)
class Dataset:
    """An input of traffic or precomputed features, and the options for reading it."""

    name: str
    labels_file: Path | None = None
    config_file: Path | None = None
    timezone: str | None = None
    year: int | None = None
    as_table: bool = False
    constructed: Definitions | None = None  # extra features to compute; a model's definitions take precedence
    more_paths: tuple[str, ...] = ()  # read together with `name`
    label_column: str | None = None
    dropped_columns: tuple[str, ...] = ()

    @property
    def paths(self) -> tuple[str, ...]:
        return self.name, *self.more_paths

    def with_path(self, path: str) -> Dataset:
        """Return the dataset at `path`, with the same reader options and no `labels_file`."""
        return replace(self, name=path, more_paths=(), labels_file=None)

    def read_rows(
        self, model: Model | None = None, *, labelled: bool = False
    ) -> tuple[Table, Records | None]:
        """Return the table and, if the data is traffic, the connection of each row.

        Raise `CisaError` if the data cannot provide a feature that `model` requires.
        """
        connections = None
        if layouts := self.get_feature_file_layouts(model):
            table = self._read_feature_files(layouts, model)
        else:
            table, connections = self._read_traffic(model, labelled)
        if model:
            model.require_features(table.columns, self.name)
        return table, connections

    def read_labelled_rows(self, model: Model | None = None) -> Table:
        """Return the rows that have a label. Raise `CisaError` if there are none."""
        table, connections = self.read_rows(model, labelled=True)
        table = self.select_labelled_rows(table)
        if model is None and connections is None and not table.is_kdd:
            table = drop_leaking_columns(table)
        if not table.columns:
            raise CisaError(f"{self.name}: there is no feature column")
        return table

    def select_labelled_rows(self, table: Table) -> Table:
        """Return the rows of `table` that have a label. Raise `CisaError` if there are none."""
        if table.labels is None or np.isnan(table.labels.values).all():
            raise CisaError(
                f"{self.name}: no labels; it needs a `label` column, --label-column NAME"
                " or, for traffic, --labels FILE"
            )
        labelled_indices = np.flatnonzero(~np.isnan(table.labels.values))
        if len(labelled_indices) == len(table):
            return table
        log.warning(
            "records ignored because they have no label: %s", f"{len(table) - len(labelled_indices):,}"
        )
        return table.take_rows(labelled_indices)

    def get_feature_file_layouts(self, model: Model | None = None) -> list[CsvLayout]:
        """Return the layout of each file of precomputed features, or none if any file is traffic."""
        layouts = []
        for path in self._iter_files():
            layout = detect_csv_layout(path)
            if not self._is_feature_file(layout, model):
                return []
            layouts.append(layout)
        return layouts

    def read_labels(self, connections: Records, *, use_log_labels: bool) -> Column | None:
        """Label `connections` from `labels_file` or else, with `use_log_labels`, from the logs."""
        if self.labels_file and self.label_column:
            raise CisaError("--labels and --label-column are two sources of labels; give only one")
        if self.labels_file:
            timezone = ZoneInfo(self.timezone) if self.timezone else None
            return read_labels_from_file(self.labels_file, connections, timezone)
        labels = None
        if use_log_labels and STDIN not in self.paths:
            labels = read_labels_from_logs(self.paths, self._load_formats(), connections, self.label_column)
        if labels is None and self.label_column:
            raise CisaError(f"{self.name}: no record has a value in --label-column {self.label_column!r}")
        return labels

    def open_traffic(self) -> FileReader:
        """Return a reader of the traffic. Logs above the record limit are refused before they use memory."""
        if STDIN not in self.paths:
            read_log_files(self.paths, self._load_formats())
        return FileReader(self.paths, load_config(self.config_file), self.timezone, self.year)

    def _iter_files(self) -> Iterator[Path]:
        """Yield the named files, and the files in the named directories that are neither empty nor hidden."""
        if STDIN in self.paths:
            return
        for path in map(Path, self.paths):
            if path.is_dir():
                files = sorted(path.rglob("[!.]*"))
                yield from (file for file in files if file.is_file() and file.stat().st_size)
            elif path.exists() and not path.is_file():
                raise CisaError(f"{path}: the data is read more than once, so it cannot be a pipe")
            else:
                yield path

    def _get_dropped_names(self, available_names: Collection[str]) -> set[str]:
        dropped_names = set(map(normalize_column_name, self.dropped_columns))
        if unknown_names := dropped_names.difference(available_names):
            raise CisaError(
                f"--drop {format_names(unknown_names)}: not among {format_names(available_names, 60)}"
            )
        return dropped_names

    def _load_formats(self) -> Formats:
        return Formats(load_config(self.config_file).formats, self.timezone, self.year)

    def _is_feature_file(self, layout: CsvLayout, model: Model | None) -> bool:
        if self.as_table or is_kdd(layout):
            return True
        if layout.is_binary:
            return False
        # The model requires features outside the catalogue, and the file has all the required columns.
        if (
            model
            and model.get_required_features() - CATALOGUE.keys()
            and model.get_required_features() <= set(layout.header)
        ):
            return True
        if not any(_IP_ADDRESS_PATTERN.search(cell) for row in layout.sample_rows for cell in row):
            return True
        first_batch = next(InputFile(str(layout.path), self._load_formats()).iter_batches(), None)
        return first_batch is None

    def _read_feature_files(self, layouts: list[CsvLayout], model: Model | None) -> Table:
        if self.labels_file:
            raise CisaError(
                f"--labels requires traffic, but {self.name} contains features; give it a `label` column"
            )
        if self.constructed:
            raise CisaError(f"--features requires traffic, but {self.name} contains precomputed features")
        categorical_names = None
        if model:
            categorical_names = {name for name, feature in model.features.items() if feature.categorical}
        return read_table(
            *layouts,
            categorical_names=categorical_names,
            label_column=self.label_column,
            dropped_names=self._get_dropped_names(FEATURES if is_kdd(layouts[0]) else layouts[0].header),
        )

    def _read_traffic(self, model: Model | None, is_labelled: bool) -> tuple[Table, Records]:
        if model:
            model.require_features([*CATALOGUE, *model.constructed], "traffic")
        config = load_config(self.config_file)
        reading = self.open_traffic()
        log_record_chunks: list[Records] = []

        def iter_record_batches() -> Iterator[Records]:
            for records in reading.iter_batches():
                log_record_chunks.append(
                    take_rows(records, np.flatnonzero(records["form"] >= RecordType.LOGGED))
                )
                yield records

        event_pairs = iter_events(iter_record_batches(), config, reading.stats, needs_end_events=True)
        event_batches = (events for events, _ in event_pairs)
        dropped_names = self._get_dropped_names(CATALOGUE)
        names = [name for name in CATALOGUE if name not in dropped_names]
        if model and not is_labelled:
            required_names = model.get_required_features() | {"service"}
            names = [name for name in names if name in required_names]
        constructed = model.constructed if model else self.constructed
        table, connections = build_traffic_table(event_batches, config.answer_seconds, names, constructed)
        reading.report_stats()
        log_records = concatenate_rows(log_record_chunks)
        is_log = len(log_records) > 0
        if is_log:
            # Return one row per log record, in log order, even if several belong to one connection.
            indices = find_nearest_records(log_records, connections)
            is_matched = indices >= 0
            table = table.take_rows(indices[is_matched])
            connections = take_rows(log_records, np.flatnonzero(is_matched))
        labels = self.read_labels(connections, use_log_labels=is_labelled and is_log)
        return replace(table, labels=labels), connections
