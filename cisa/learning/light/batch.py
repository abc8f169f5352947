"""Labelled rows grouped by attack type, on which light models are trained and evaluated."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from cisa.features.connections.columns import Column
from cisa.learning.data.columnar import encode_text_column
from cisa.learning.data.table import Table
from cisa.learning.light.ensemble import create_light_detector
from cisa.learning.model.costs import NORMAL, Costs
from cisa.learning.model.schema import Feature, LightModel
from cisa.records import Array

# No feature can have these column names. The first two are stored in the model file.
TYPE_COLUMN = "attack type"
BATCH_COLUMN = "batch number"
_ROW_INDEX_COLUMN = " "


class Performance(NamedTuple):
    recalls: dict[str, float]  # for each of the model's attack types that the batch contains
    false_positive_rate: float  # as a fraction of the normal rows


def build_frame(table: Table, costs: Costs, batch_number: int) -> pl.DataFrame:
    """Convert `table` to a frame. `TYPE_COLUMN` is the lowercase label, or NORMAL for any normal label."""
    assert table.labels and table.labels.categories
    types = [
        NORMAL if costs.get_class(label) == NORMAL else label.lower() for label in table.labels.categories
    ]
    columns = table.columns | {TYPE_COLUMN: Column(table.labels.values, tuple(types))}
    frame_columns = []
    for name, (values, categories) in columns.items():
        series = pl.Series(name, values, nan_to_null=True)
        if categories is not None:
            series = pl.Series(name, categories).gather(series.cast(int))
        frame_columns.append(series)
    return pl.DataFrame(frame_columns).with_columns(pl.lit(batch_number, pl.Int64).alias(BATCH_COLUMN))


def downsample_frame(frame: pl.DataFrame, max_normal_rows: int, max_attack_rows: int) -> pl.DataFrame:
    """Sample each type down to its row limit, which is divided equally among the batches that contain it."""
    type_limit = pl.when(pl.col(TYPE_COLUMN) == NORMAL).then(max_normal_rows).otherwise(max_attack_rows)
    batch_limit = (type_limit / pl.col(BATCH_COLUMN).n_unique().over(TYPE_COLUMN)).ceil()
    random_rank = pl.int_range(pl.len()).shuffle(seed=0).over(TYPE_COLUMN, BATCH_COLUMN)
    return frame.filter(random_rank < batch_limit)


class Batch:
    """A frame from `build_frame`, with a cache of each light model's predictions on it."""

    def __init__(self, frame: pl.DataFrame, features: Mapping[str, Feature]) -> None:
        self.frame = frame
        self.features = features
        self._predictions: dict[LightModel, Array] = {}

    @cached_property
    def table(self) -> Table:
        columns = {}
        for name, feature in self.features.items():
            series = self.frame[name]
            columns[name] = encode_text_column(series) if feature.categorical else Column(series.to_numpy())
        levels = {name: feature.level for name, feature in self.features.items()}
        return Table(columns, levels, encode_text_column(self.frame[TYPE_COLUMN]))

    @cached_property
    def rows_by_type(self) -> dict[str, Array]:
        """The row indices of each type. NORMAL is always the first key."""
        indexed = self.frame.with_row_index(_ROW_INDEX_COLUMN)
        groups = indexed.group_by(TYPE_COLUMN).agg(_ROW_INDEX_COLUMN).sort(TYPE_COLUMN)
        return {NORMAL: np.arange(0)} | {type_name: np.array(rows) for type_name, rows in groups.rows()}

    @property
    def attacks(self) -> list[str]:
        return list(self.rows_by_type)[1:]

    def build_training_table(self, attacks: Collection[str], feature_names: Collection[str]) -> Table:
        """Return the normal rows and those of `attacks`, with the columns in `feature_names`."""
        rows = np.concatenate([self.rows_by_type[type_name] for type_name in (NORMAL, *attacks)])
        return self.table.select_columns([name for name in self.features if name in feature_names]).take_rows(
            rows
        )

    def predict_classes(self, light_model: LightModel) -> Array:
        """Return for each row an index into `light_model.classes`."""
        if light_model not in self._predictions:
            detector = create_light_detector(light_model, self.features)
            self._predictions[light_model] = detector.predict(self.table).decision
        return self._predictions[light_model]

    def evaluate_model(self, light_model: LightModel) -> Performance:
        is_alarm = self.predict_classes(light_model) > 0
        recalls = {
            attack: float(is_alarm[self.rows_by_type[attack]].mean())
            for attack in light_model.attacks
            if attack in self.rows_by_type
        }
        normal_rows = self.rows_by_type[NORMAL]
        return Performance(recalls, float(is_alarm[normal_rows].sum() / max(len(normal_rows), 1)))

    def build_meta_table(
        self, light_models: Mapping[str, LightModel], feature_names: Collection[str]
    ) -> Table:
        """Return the columns in `feature_names`, and one column of verdicts for each of `light_models`."""
        verdict_columns = {
            name: Column(self.predict_classes(light_model).astype(float), light_model.classes)
            for name, light_model in light_models.items()
        }
        return replace(
            self.table, columns=self.table.select_columns(list(feature_names)).columns | verdict_columns
        )
