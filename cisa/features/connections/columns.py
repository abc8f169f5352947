"""The interface through which a model reads feature values from any source."""

from enum import IntEnum
from typing import NamedTuple, Protocol

from cisa.records import Array


class Level(IntEnum):
    """The data that a feature requires. Each level costs more than the one before."""

    FIRST_PACKET = 1
    CONNECTION = 2
    WINDOW = 3


class Column(NamedTuple):
    """The values of one feature for a batch of rows."""

    values: Array  # floats; NaN where the input has no value
    categories: tuple[str, ...] | None = None  # if set, `values` are indices into this tuple


class FeatureSource(Protocol):
    """Rows whose features are computed only when they are fetched."""

    def __len__(self) -> int: ...

    def fetch_column(self, name: str, rows: Array) -> Column: ...
