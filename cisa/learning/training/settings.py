"""Training options, kept apart from the learners so that the CLI can import them quickly."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

MAX_RETIRED_MODELS = 256
MAX_BATCHES = 1000


class Method(StrEnum):
    CASCADE = "cascade"
    ADACOST = "adacost"
    RIPPER = "ripper"
    LIGHT = "light"


class Base(StrEnum):
    TREE = "tree"
    RIPPER = "ripper"


@dataclass(frozen=True)
class Settings:
    """Training hyperparameters.

    The defaults come from validation on KDD's training set, with whole attack types held out.
    """

    method: Method = Method.CASCADE
    base: Base = Base.TREE  # the base learner of AdaCost
    rounds: int = 12
    leaves: int = 48  # per tree
    precision: float = 0.95  # the minimum for a cascade stage to decide a row
    # Per cascade stage: a feature level, and the maximum number of features to add from that level.
    steps: tuple[tuple[int, int], ...] = ((1, 64), (2, 8), (2, 12), (3, 2), (3, 4))
    cost_exponent: float = 0.1  # of feature cost in RIPPER's gain, unless the costs file sets `cost_exponent`
    max_false_alarm_rate: float = (
        0.005  # the fraction of normal records that may reach an attack's exit threshold
    )


class Eviction(StrEnum):
    LRU = "lru"
    LFU = "lfu"
    SCORE = "score"


class Policy(Struct, frozen=True, forbid_unknown_fields=True):
    """The options for training and retiring light models. Durations are in batches."""

    similarity: Annotated[float, Meta(ge=0, le=1)] | None = None  # the threshold for clustering models
    cost_exponent: Annotated[float, Meta(ge=0, le=1)] = field(default=Settings.cost_exponent, name="thrift")
    period: Annotated[int, Meta(ge=1, le=MAX_BATCHES)] = 7  # batches whose models are merged
    patience: Annotated[int, Meta(ge=1, le=MAX_BATCHES)] = 30  # idle batches before a model is retired
    bin_size: Annotated[int, Meta(ge=0, le=MAX_RETIRED_MODELS)] = 32  # the maximum number of retired models
    eviction: Eviction = Eviction.SCORE
