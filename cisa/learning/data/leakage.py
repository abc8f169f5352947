"""Detection of target leakage: columns of a training table that restate its label."""

import logging

import numpy as np

from cisa.features.connections.columns import Column
from cisa.learning.data.kdd import LABEL_NAMES
from cisa.learning.data.table import Table
from cisa.learning.model.costs import NORMAL, format_names
from cisa.records import Array

log = logging.getLogger(__name__)

MIN_ASSOCIATION = 0.9  # Goodman and Kruskal's lambda, in either direction
MAX_DISTINCT_VALUES = 1000
MIN_ROWS_PER_VALUE = 5  # with fewer, any column predicts the label by chance
_IDENTIFIER_NAMES = {"id", "index", "row", "row_id", "unnamed:_0"}
_LABEL_WORDS = {*LABEL_NAMES, "cat", "subcategory", "malicious", "benign", "anomaly", "threat", "y"}
_NORMAL_VALUES = {NORMAL, "benign", "background"}


def _compute_lambda(counts: Array) -> float:
    """Return the fraction of errors in predicting the column of `counts` that knowing the row removes."""
    baseline_errors = counts.sum() - counts.sum(axis=0).max()
    errors = counts.sum() - counts.max(axis=1).sum()
    return float(1 - errors / baseline_errors) if baseline_errors else 0


def _count_pairs(column: Column, labels: Column) -> Array | None:
    """Return the contingency table of values (rows) by labels, or None if there are too many values."""
    distinct_values = np.unique(column.values)  # NaN is one value, and sorts last.
    if len(distinct_values) > min(MAX_DISTINCT_VALUES, len(column.values) / MIN_ROWS_PER_VALUE):
        return None
    label_codes = labels.values.astype(np.intp)
    label_count = label_codes.max() + 1
    cell_indices = distinct_values.searchsorted(column.values) * label_count + label_codes
    return np.bincount(cell_indices, minlength=len(distinct_values) * label_count).reshape(-1, label_count)


def _resembles_label(name: str, column: Column) -> bool:
    """Return whether the name or the values of `column` are those of a label."""
    words = "".join(character if character.isalnum() else " " for character in name).split()
    values = {category.lower() for category in column.categories or ()}
    return bool(_LABEL_WORDS.intersection(words) or "label" in name or values & _NORMAL_VALUES)


def drop_leaking_columns(table: Table) -> Table:
    """Return `table`, whose rows all have a label, without row numbers and columns that restate the label.

    A real feature can also separate the classes, so a column is dropped only if it resembles a label too.
    Any other column that determines the label is named in a warning.
    """
    assert table.labels is not None
    leaking_names = []
    determining_names = []
    for name, column in table.columns.items():
        if name in _IDENTIFIER_NAMES:
            leaking_names.append(name)  # Data sets are usually sorted by class.
        elif (counts := _count_pairs(column, table.labels)) is not None:
            association = max(_compute_lambda(counts), _compute_lambda(counts.T))
            if association >= MIN_ASSOCIATION and _resembles_label(name, column):
                leaking_names.append(name)
            elif _compute_lambda(counts) == 1:
                determining_names.append(name)
    if leaking_names:
        log.warning("columns left out because they reveal the label: %s", format_names(leaking_names))
    if determining_names:
        log.warning(
            "each of these columns alone determines the label; --drop any that is derived from it: %s",
            format_names(determining_names),
        )
    return table.select_columns([name for name in table.columns if name not in leaking_names])
