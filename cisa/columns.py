"""Search for columns by name in a table's header, for traffic and for labelled data."""

import csv
import functools
import re
from collections.abc import Mapping, Sequence

_PUNCTUATION_PATTERN = re.compile(r"[\W_]+")


@functools.lru_cache(1024)
def strip_punctuation(column_name: str) -> str:
    """Remove case and punctuation, so that `Source IP`, `source_ip` and `"source.ip"` are equal."""
    return _PUNCTUATION_PATTERN.sub("", column_name).lower()


def split_header(header: str, delimiter: str) -> list[str]:
    """Split `header` into column names, which may be quoted. Return none if it is not valid CSV."""
    try:
        return next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def find_column_indices(header_names: Sequence[str], fields_by_column: Mapping[str, str]) -> dict[str, int]:
    """Map field names to indices in `header_names`, regardless of case and punctuation.

    If several columns match one field, use the one that `fields_by_column` lists first.
    """
    unused_indices: dict[str, int] = {}
    for index, name in enumerate(header_names):
        unused_indices.setdefault(strip_punctuation(name), index)
    column_indices: dict[str, int] = {}
    for column_name, field_name in fields_by_column.items():
        name = strip_punctuation(column_name)
        if name in unused_indices and field_name not in column_indices:
            column_indices[field_name] = unused_indices.pop(name)
    return column_indices
