"""The adaptation state between batches. It is stored in the model file, so both are replaced atomically."""

from collections.abc import Callable, Mapping
from typing import Annotated

import msgspec
import polars as pl
from msgspec import Meta, Struct, field

from cisa.errors import CisaError
from cisa.learning.light.batch import BATCH_COLUMN, TYPE_COLUMN
from cisa.learning.model.schema import MAX_LIGHT_MODELS, Feature, LightModel, Model, Name, UnitInterval
from cisa.learning.training.settings import MAX_RETIRED_MODELS, Eviction, Policy

type Count = Annotated[int, Meta(ge=0, le=1 << 40)]


class ModelEntry(Struct, forbid_unknown_fields=True):
    """A light model and its usage statistics."""

    light_model: LightModel = field(name="light")
    created_batch: Count = field(name="born")
    last_hit_batch: Count = field(
        name="last_needed"
    )  # the last batch in which it detected one of its attacks
    last_active_batch: Count = field(default=0, name="last_active")
    active_batch_count: Count = field(default=0, name="uses")
    score: UnitInterval = 1  # an exponential moving average of its recall per batch


# Functions of an entry and the current batch number. The entry with the lowest value is evicted first.
_RETENTION_PRIORITIES: dict[Eviction, Callable[[ModelEntry, int], float]] = {
    Eviction.LRU: lambda entry, _: entry.last_active_batch,
    Eviction.LFU: lambda entry, batch_number: (
        entry.active_batch_count / max(batch_number - entry.created_batch + 1, 1)
    ),
    Eviction.SCORE: lambda entry, _: entry.score,
}


class History(Struct, forbid_unknown_fields=True):
    """The adaptation policy, the active and retired models by name, and a sample of earlier rows."""

    policy: Policy
    batch_count: Count = field(default=0, name="batches")
    active: Annotated[dict[Name, ModelEntry], Meta(max_length=MAX_LIGHT_MODELS)] = field(default_factory=dict)
    retired: Annotated[dict[Name, ModelEntry], Meta(max_length=MAX_RETIRED_MODELS)] = field(
        default_factory=dict, name="bin"
    )
    examples: dict[str, list[float | str | None]] = field(default_factory=dict)  # by column

    def load_examples(self, features: Mapping[str, Feature]) -> pl.DataFrame:
        """Return `examples` as a frame with the columns of `features`, the type and the batch number."""
        dtypes = {
            name: pl.String if feature.categorical else pl.Float64 for name, feature in features.items()
        }
        schema = {**dtypes, TYPE_COLUMN: pl.String, BATCH_COLUMN: pl.Float64}
        try:
            frame = pl.DataFrame(self.examples or None, schema)
            frame = frame.with_columns(pl.col(BATCH_COLUMN).cast(pl.Int64))
            return frame.drop_nulls([TYPE_COLUMN, BATCH_COLUMN])
        except KeyError, TypeError, ValueError, pl.exceptions.PolarsError:
            raise CisaError("the model is damaged: history.examples does not match its features") from None

    def evict_retired_models(self) -> list[str]:
        """Delete the retired models in excess of `policy.bin_size`, and return their names."""
        get_priority = _RETENTION_PRIORITIES[self.policy.eviction]

        def get_sort_key(name: str) -> tuple[float, int]:
            entry = self.retired[name]
            return get_priority(entry, self.batch_count), entry.created_batch

        excess_count = max(len(self.retired) - self.policy.bin_size, 0)
        evicted_names = sorted(self.retired, key=get_sort_key)[:excess_count]
        for name in evicted_names:
            del self.retired[name]
        return evicted_names


def decode_history(model: Model) -> History:
    """Decode and validate the history that is stored in `model`."""
    if not model.light_models:
        raise CisaError("only light models can adapt; make one with `cisa train --learner light`")
    try:
        history = msgspec.json.decode(model.history, type=History)
        for entry in (*history.active.values(), *history.retired.values()):
            model.validate_light_model(entry.light_model)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise CisaError(f"the model's history is damaged: {error}") from None
    return history
