"""Mapping of a table's labels to the classes of a model."""

from collections.abc import Sequence

import numpy as np

from cisa.errors import CisaError
from cisa.features.connections.columns import Column
from cisa.learning.data.table import Table
from cisa.learning.model.costs import MAX_CLASSES, NORMAL, Costs, format_names
from cisa.records import Array


def _decode_labels(table: Table, costs: Costs) -> tuple[Array, dict[int, tuple[str, str]]]:
    """Return each row's label code, and the (label, class name) of each code that occurs."""
    if table.labels is None or table.labels.categories is None:
        raise CisaError("the data has no labels: give it a `label` column, or name a file with --labels")
    row_codes = table.labels.values.astype(np.intp)
    names_by_code = {}
    for code in np.flatnonzero(np.bincount(row_codes)):
        label = table.labels.categories[code]
        names_by_code[int(code)] = (label, costs.get_class(label))
    return row_codes, names_by_code


def validate_label_costs(table: Table, costs: Costs) -> None:
    """Raise `CisaError` if `costs` defines no cost for the class of a label in `table`."""
    _, names_by_code = _decode_labels(table, costs)
    unknown_labels = [
        label for label, class_name in names_by_code.values() if costs.find_missing_classes([class_name])
    ]
    if unknown_labels:
        raise CisaError(
            f"unknown labels: {format_names(unknown_labels)} (no cost is defined for them);"
            " list them under [categories] in --costs"
        )


def get_classes(table: Table, costs: Costs) -> tuple[str, ...]:
    """Return the classes of a model trained on `table`: normal, then the attacks in sorted order."""
    validate_label_costs(table, costs)
    _, names_by_code = _decode_labels(table, costs)
    classes = {class_name for _, class_name in names_by_code.values()}
    if len(classes) < 2:
        raise CisaError(
            f"the data has a single class, {format_names(classes)}; training needs normal and an attack"
        )
    if len(classes) > MAX_CLASSES:
        raise CisaError(
            f"the data has {len(classes)} classes; group them into {MAX_CLASSES} under [categories]"
        )
    if NORMAL not in classes:
        raise CisaError(
            f"none of the labels {format_names(classes)} means normal; name one under [categories] in --costs"
        )
    return NORMAL, *sorted(classes - {NORMAL})


def find_unknown_classes(table: Table, costs: Costs, classes: Sequence[str]) -> list[str]:
    """Return the classes of the labels in `table` that are not in `classes`, sorted."""
    _, names_by_code = _decode_labels(table, costs)
    return sorted({class_name for _, class_name in names_by_code.values()}.difference(classes))


def get_true_classes(table: Table, costs: Costs, classes: Sequence[str]) -> Array:
    """Return each row's true class as an index into `classes`, which must contain it."""
    row_codes, names_by_code = _decode_labels(table, costs)
    class_index_by_code = np.zeros(row_codes.max() + 1, np.intp)
    for code, (_, class_name) in names_by_code.items():
        class_index_by_code[code] = classes.index(class_name)
    return np.asarray(class_index_by_code[row_codes])


def get_label_masks(labels: Column, costs: Costs) -> tuple[Array, Array]:
    """Return the masks of the normal rows and of the attacks. An unlabelled row is in neither."""
    normal_codes = [
        code for code, label in enumerate(labels.categories or ()) if costs.get_class(label) == NORMAL
    ]
    is_normal = np.isin(labels.values, normal_codes)
    return is_normal, ~is_normal & ~np.isnan(labels.values)
