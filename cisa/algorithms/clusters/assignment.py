"""Kernels for incremental nearest-centroid assignment.

Each row of the table holds integer sums over its members, so removing a source causes no rounding drift.
A row with id 0 is a seed: it is too small to be a cluster, and its members are outliers.
"""

from typing import NamedTuple

import numpy as np

from cisa.compiled.kernels import inline, kernel
from cisa.records import Array

DIMENSIONS = 8
ROW_COUNT = 64
ABSENT_ROW = 0  # the slot holds no source
OVERFLOW_ROW = 1  # sources that are far from all centroids when no row is free
FIRST_CENTROID_ROW = 2
FREE_COORDINATE = 1e6  # every coordinate of a free row's centroid

ROW = np.dtype(
    [
        ("id", "i8"),
        ("size", "i8"),
        ("unpin_size", "i8"),  # a restored centroid is pinned until `size` reaches this; 0 if not pinned
        ("attempts", "i8"),
        ("sums", "i8", DIMENSIONS),
        ("squares", "i8", DIMENSIONS),
    ]
)


class ClusterTable(NamedTuple):
    rows: Array
    centroids: Array  # shape (DIMENSIONS, ROW_COUNT), so that the distance loop vectorises
    squared_distances: Array  # scratch space: from one source to each centroid
    points: Array  # indexed by slot
    row_by_slot: Array
    attempts_by_step: Array  # decodes the last coordinate of a point to an attempt count


@inline
def _update_row(table: ClusterTable, slot: int, sign: int) -> None:
    """Add (`sign` 1) or subtract (`sign` -1) the point of `slot` in its row, and update the centroid."""
    row_index = table.row_by_slot[slot]
    row = table.rows[row_index]
    row.size += sign
    row.attempts += sign * table.attempts_by_step[table.points[slot, DIMENSIONS - 1]]
    if row.size >= row.unpin_size:
        row.unpin_size = 0
    for axis in range(DIMENSIONS):
        value = np.int64(table.points[slot, axis])
        row.sums[axis] += sign * value
        row.squares[axis] += sign * value * value
    if row_index == OVERFLOW_ROW or row.unpin_size:
        return
    inverse_size = 1 / max(row.size, 1)
    for axis in range(DIMENSIONS):
        table.centroids[axis, row_index] = row.sums[axis] * inverse_size if row.size else FREE_COORDINATE
    if not row.size:
        row.id = 0


@inline
def _find_nearest_row(table: ClusterTable, points: Array, point_index: int) -> int:
    """Fill `table.squared_distances` for `points[point_index]`, and return the nearest row."""
    for row_index in range(ROW_COUNT):
        total = np.float32(0)
        for axis in range(DIMENSIONS):
            difference = table.centroids[axis, row_index] - np.float32(points[point_index, axis])
            total += difference * difference
        table.squared_distances[row_index] = total
    # Packing the row index into the low bits gives a branch-free argmin.
    min_key = np.int32(1 << 30)
    for row_index in range(ROW_COUNT):
        distance = np.int32(min(table.squared_distances[row_index], np.float32(1 << 20)))
        min_key = min(min_key, np.int32(distance * ROW_COUNT + row_index))
    return int(min_key % ROW_COUNT)


@inline
def _find_free_row(table: ClusterTable) -> int:
    for row_index in range(FIRST_CENTROID_ROW, ROW_COUNT):
        if table.centroids[0, row_index] == FREE_COORDINATE:
            return row_index
    return OVERFLOW_ROW


@kernel
def assign_points(
    table: ClusterTable,
    slots: Array,
    points: Array,
    radius: float,
    out_rows: Array,
    out_squared_distances: Array,
) -> int:
    """Store each point and assign it to the nearest centroid within `radius`, or else to a free row.

    Slots beyond the table's capacity get a result but are not stored. Return the number of sources whose
    row changed.
    """
    moved_count = 0
    for i in range(len(slots)):
        slot = slots[i]
        nearest_row = _find_nearest_row(table, points, i)
        out_squared_distances[i] = table.squared_distances[nearest_row]
        out_rows[i] = nearest_row if out_squared_distances[i] <= radius * radius else OVERFLOW_ROW
        if slot >= len(table.row_by_slot):
            continue
        previous_row = table.row_by_slot[slot]
        is_unchanged = previous_row == out_rows[i] and out_rows[i] != OVERFLOW_ROW
        for axis in range(DIMENSIONS):
            is_unchanged &= table.points[slot, axis] == points[i, axis]
        if is_unchanged:
            continue
        if previous_row != ABSENT_ROW:
            _update_row(table, slot, -1)
        if out_rows[i] == OVERFLOW_ROW:
            out_rows[i] = _find_free_row(table)
        for axis in range(DIMENSIONS):
            table.points[slot, axis] = points[i, axis]
        table.row_by_slot[slot] = out_rows[i]
        _update_row(table, slot, 1)
        moved_count += previous_row != out_rows[i]
    return moved_count


@kernel
def remove_points(table: ClusterTable, slots: Array) -> int:
    """Remove the sources in `slots` from their rows. Return the number that were present."""
    removed_count = 0
    for slot in slots:
        if slot < len(table.row_by_slot) and table.row_by_slot[slot] != ABSENT_ROW:
            _update_row(table, slot, -1)
            table.row_by_slot[slot] = ABSENT_ROW
            removed_count += 1
    return removed_count
