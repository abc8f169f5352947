"""Adaptation of a model without light models: it is trained again on a batch and a sample of earlier rows."""

from dataclasses import replace

import msgspec
import polars as pl
from msgspec import Struct, field

from cisa.errors import CisaError
from cisa.learning.data.labels import validate_label_costs
from cisa.learning.data.table import Table
from cisa.learning.light.adaptation import (
    MAX_STORED_ATTACK_ROWS,
    MAX_STORED_NORMAL_ROWS,
    REFERENCE_COLUMN_COUNT,
    select_model_inputs,
)
from cisa.learning.light.batch import BATCH_COLUMN, TYPE_COLUMN, Batch, build_frame, downsample_frame
from cisa.learning.light.history import Count, History
from cisa.learning.model.costs import Costs, format_names
from cisa.learning.model.schema import Model
from cisa.learning.training.settings import Method, Policy, Settings
from cisa.learning.training.trainer import train_model

MAX_TOTAL_ATTACK_ROWS = 12_000  # stored rows of all attack types, which bounds the size of the model file
_ROW_INDEX_COLUMN = "row index"


class TrainingHistory(Struct, forbid_unknown_fields=True):
    """The `history` of a model file without light models."""

    settings: Settings
    period: Count = Policy().period  # the number of batches from which each type's examples are retained
    batch_count: Count = field(default=1, name="batches")
    examples: dict[str, list[float | str | None]] = field(default_factory=dict)  # by column


def _sample_rows(frame: pl.DataFrame, feature_count: int) -> pl.DataFrame:
    scale = min(1, REFERENCE_COLUMN_COUNT / feature_count)
    attack_limit = min(MAX_STORED_ATTACK_ROWS, MAX_TOTAL_ATTACK_ROWS / frame[TYPE_COLUMN].n_unique())
    return downsample_frame(frame, int(MAX_STORED_NORMAL_ROWS * scale), max(int(attack_limit * scale), 1))


def _store_history(model: Model, history: TrainingHistory, examples: pl.DataFrame) -> Model:
    history = msgspec.structs.replace(history, examples=examples.to_dict(as_series=False))
    return msgspec.structs.replace(model, history=msgspec.Raw(msgspec.json.encode(history)))


def attach_history(model: Model, table: Table, settings: Settings) -> Model:
    """Return `model` with the `settings` and a sample of the `table` that it was trained on."""
    types = build_frame(table.select_columns([]), model.costs, 1).with_row_index(_ROW_INDEX_COLUMN)
    rows = _sample_rows(types, len(model.features))[_ROW_INDEX_COLUMN].to_numpy()
    examples = build_frame(table.select_columns(list(model.features)).take_rows(rows), model.costs, 1)
    return _store_history(model, TrainingHistory(settings), examples)


def decode_training_history(model: Model) -> TrainingHistory:
    """Decode the history of `model`. A file without one gets the default settings and no examples."""
    try:
        history = msgspec.json.decode(model.history, type=TrainingHistory | None)
        return history or TrainingHistory(Settings(method=Method(model.learner)))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise CisaError(f"the model's history is damaged: {error}") from None


def retrain_model(model: Model, table: Table, costs: Costs, period: int | None = None) -> Model:
    """Train `model` again on the batch `table` and its stored examples. `period` replaces the stored one."""
    history = decode_training_history(model)
    history.batch_count += 1
    history.period = period or history.period
    validate_label_costs(table, costs)
    table = select_model_inputs(model, table)
    stored_rows = History(Policy(), examples=history.examples).load_examples(model.features)
    rows = pl.concat([stored_rows, build_frame(table, costs, history.batch_count)], how="vertical_relaxed")
    recency_rank = pl.col(BATCH_COLUMN).rank("dense", descending=True).over(TYPE_COLUMN)
    rows = rows.filter(recency_rank <= history.period)
    if lost_classes := set(model.classes) - set(map(costs.get_class, rows[TYPE_COLUMN].unique())):
        raise CisaError(
            f"the model would forget {format_names(lost_classes)}, of which neither it nor the batch has"
            " examples; add some to the batch, or run `cisa train` again"
        )
    training_table = replace(Batch(rows, model.features).table, delays=table.delays)
    retrained = train_model(training_table, costs, history.settings).with_definitions(model.constructed)
    return _store_history(retrained, history, _sample_rows(rows, len(model.features)))
