"""The in-memory table of features for training and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cisa.features.connections.columns import Column, Level
from cisa.records import Array


@dataclass(frozen=True)
class Table:
    """A `FeatureSource` whose columns are already in memory."""

    columns: dict[str, Column]
    levels: dict[str, Level]
    labels: Column | None = None
    is_kdd: bool = False
    # Per feature, if measured: (waiting time, computation time) in milliseconds.
    delays: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())).values)

    def fetch_column(self, name: str, rows: Array) -> Column:
        return _take_column_rows(self.columns[name], rows)

    def take_rows(self, rows: Array) -> Table:
        columns = {name: _take_column_rows(column, rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, labels=self.labels and _take_column_rows(self.labels, rows))

    def select_columns(self, names: Sequence[str]) -> Table:
        return replace(self, columns={name: self.columns[name] for name in names})


def _take_column_rows(column: Column, rows: Array) -> Column:
    return Column(column.values[rows], column.categories)
