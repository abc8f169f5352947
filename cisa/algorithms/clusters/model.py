"""The cluster model and its refinement steps: reassignment, merging, splitting and promotion of seeds."""

from collections import deque
from typing import Any, TypedDict

import numpy as np
from msgspec import convert

from cisa.algorithms.clusters import assignment
from cisa.algorithms.clusters.assignment import (
    DIMENSIONS,
    FIRST_CENTROID_ROW,
    FREE_COORDINATE,
    OVERFLOW_ROW,
    ROW,
    ROW_COUNT,
    ClusterTable,
)
from cisa.algorithms.clusters.space import QUANTIZATION_STEPS, build_attempts_table, format_profile
from cisa.records import Array

BYTES_PER_SOURCE = DIMENSIONS + 1
MAX_EVENTS = 100
MAX_UNPIN_SIZE = 100

# Fractions of the radius. The two parts of a split are further apart than MERGE_DISTANCE.
MERGE_DISTANCE = 0.4
SEED_MERGE_DISTANCE = 0.9  # a seed within this distance of a cluster is part of that cluster's tail
SPLIT_DEVIATION = 0.26  # splitting a normal distribution gives means 1.6 standard deviations apart
DRIFT_DISTANCE = 0.5

SPLIT_ERROR_FRACTION = 0.04  # of the total squared error, along one axis of one cluster
SPLIT_SAMPLE_SIZE = 256  # members

_ADDITIVE_FIELDS = ("size", "attempts", "sums", "squares")


class ClusterEvent(TypedDict):
    time: int
    kind: str
    cluster: int
    text: str


class ClusterModel:
    """An incremental k-means model with a variable number of clusters.

    Centroids and distances are returned on the scale 0 to 1. `points` holds quantised coordinates.
    """

    def __init__(self, capacity: int, radius: float, min_sources: int, max_clusters: int) -> None:
        self.rows = np.zeros(ROW_COUNT, ROW)
        self.points = np.zeros((capacity, DIMENSIONS), np.uint8)
        self.row_by_slot = np.zeros(capacity, np.uint8)
        self.events: deque[ClusterEvent] = deque(maxlen=MAX_EVENTS)
        self.now = 0
        self._raw_centroids = np.full((DIMENSIONS, ROW_COUNT), FREE_COORDINATE, np.float32)
        self._table = ClusterTable(
            rows=self.rows,
            centroids=self._raw_centroids,
            squared_distances=np.empty(ROW_COUNT, np.float32),
            points=self.points,
            row_by_slot=self.row_by_slot,
            attempts_by_step=build_attempts_table(),
        )
        self._radius = radius
        self._min_sources = min_sources
        self._max_clusters = max_clusters
        self._event_centroids = np.zeros((ROW_COUNT, DIMENSIONS))  # each cluster's centroid at its last event
        self._last_id = 0
        self._next_reassign_slot = 0
        self._slot_limit = 0  # exclusive upper bound of the slots ever used

    def __len__(self) -> int:
        return int(self.rows["size"].sum())

    @property
    def centroids(self) -> Array:
        return self._raw_centroids.T.astype(np.float64) / QUANTIZATION_STEPS

    @property
    def occupied_rows(self) -> Array:
        """The indices of the rows that have a centroid: clusters and seeds."""
        return np.flatnonzero(self._raw_centroids[0] != FREE_COORDINATE)

    @property
    def cluster_rows(self) -> Array:
        """The indices of the rows that have a cluster id."""
        return np.flatnonzero(self.rows["id"])

    @property
    def promotable_rows(self) -> Array:
        """The indices of the seeds that are large enough to become clusters."""
        return _select_centroid_rows((self.rows["id"] == 0) & (self.rows["size"] >= self._min_sources))

    def assign_points(self, slots: Array, points: Array) -> tuple[Array, Array, int]:
        """Return each source's row, its distance to the nearest centroid, and the number that moved."""
        rows = np.empty(len(slots), np.uint8)
        squared_distances = np.empty(len(slots), np.float32)
        radius = self._radius * QUANTIZATION_STEPS
        moved_count = assignment.assign_points(
            self._table, _copy_slots(slots), points, radius, rows, squared_distances
        )
        self._slot_limit = min(max(self._slot_limit, int(slots.max(initial=0)) + 1), len(self.row_by_slot))
        return rows, np.sqrt(squared_distances) / QUANTIZATION_STEPS, moved_count

    def remove_sources(self, slots: Array) -> int:
        return assignment.remove_points(self._table, _copy_slots(slots))

    def reassign_points(self, source_count: int) -> int:
        """Continue the k-means pass over about `source_count` sources. Return the number that moved."""
        is_resuming = self._next_reassign_slot < self._slot_limit and source_count < len(self)
        start = self._next_reassign_slot if is_resuming else 0
        slot_count = source_count * self._slot_limit // max(len(self), 1)
        self._next_reassign_slot = min(start + slot_count, self._slot_limit)
        slots = start + np.flatnonzero(self.row_by_slot[start : self._next_reassign_slot])
        return self.assign_points(slots, self.points.take(slots, axis=0))[2]

    def restructure_clusters(self) -> bool:
        """Merge, split, demote and promote rows. Return whether clusters were merged or split."""
        if len(self.occupied_rows) == ROW_COUNT - FIRST_CENTROID_ROW:
            self._evict_small_seeds()
        is_restructured = False
        while pair := self._find_pair_to_merge():
            is_restructured |= self._merge_pair(*pair)
        if not is_restructured:
            is_restructured = self._split_widest_cluster()

        is_too_small = (2 * self.rows["size"] < self._min_sources) & (self.rows["unpin_size"] == 0)
        self.rows["id"][is_too_small] = 0
        for row in self.promotable_rows.tolist():
            self._last_id += 1
            self.rows["id"][row] = self._last_id
            self._record_event("birth", row, "appeared")

        drift = np.linalg.norm(self.centroids - self._event_centroids, axis=1)
        has_drifted = (drift > DRIFT_DISTANCE * self._radius) & (self.rows["id"] > 0)
        for row in np.flatnonzero(has_drifted).tolist():
            self._record_event("drift", row, "changed")
        return is_restructured

    def unpin_centroids(self) -> None:
        """Recompute the restored centroids from their current members, and delete the empty clusters."""
        self.rows["id"][self.rows["size"] == 0] = 0
        for row in np.flatnonzero(self.rows["unpin_size"]).tolist():
            self.rows["unpin_size"][row] = 0
            self._update_centroid(row)

    def save(self) -> dict[str, Any]:
        indices = self.cluster_rows
        rows = self.rows[indices]
        return {
            "ids": rows["id"],
            "awaited": np.maximum(rows["unpin_size"], np.minimum(rows["size"] // 2 + 1, MAX_UNPIN_SIZE)),
            "centroids": self._raw_centroids[:, indices],
            "announced": self._event_centroids[indices],
            "last_id": self._last_id,
            "now": self.now,
            "events": list(self.events),
        }

    def load(self, state: dict[str, Any]) -> None:
        rows = slice(FIRST_CENTROID_ROW, FIRST_CENTROID_ROW + len(state["ids"]))
        self.rows["id"][rows] = state["ids"]
        self.rows["unpin_size"][rows] = state["awaited"]
        self._raw_centroids[:, rows] = state["centroids"]
        self._event_centroids[rows] = state["announced"]
        self._last_id = convert(state["last_id"], int)
        self.now = convert(state["now"], int)
        self.events.extend(convert(state["events"], list[ClusterEvent]))

    def _evict_small_seeds(self) -> None:
        """Free the rows of the seeds below `min_sources`, so that a new behaviour can get a row."""
        is_small_seed = (self.rows["id"] == 0) & (self.rows["size"] < self._min_sources)
        self._merge_rows(_select_centroid_rows(is_small_seed), OVERFLOW_ROW)

    def _find_pair_to_merge(self) -> tuple[int, int] | None:
        """Return two rows within merge distance or, above `max_clusters`, the pair with least added error."""
        rows = self.occupied_rows
        if len(rows) < 2:
            return None
        squared_distances = compute_squared_distances(self.centroids[rows], self.centroids[rows])
        np.fill_diagonal(squared_distances, np.inf)
        is_cluster = self.rows["id"][rows] > 0
        is_seed_and_cluster = is_cluster[:, None] ^ is_cluster
        thresholds = self._radius * np.where(is_seed_and_cluster, SEED_MERGE_DISTANCE, MERGE_DISTANCE)
        costs = squared_distances / thresholds**2
        if costs.min() > 1:
            sizes = np.maximum(self.rows["size"], self.rows["unpin_size"])[rows]
            counts_as_cluster = is_cluster | (sizes >= self._min_sources)
            if counts_as_cluster.sum() <= self._max_clusters:
                return None
            added_error = squared_distances * np.outer(sizes, sizes) / np.add.outer(sizes, sizes)
            costs = np.where(np.outer(counts_as_cluster, counts_as_cluster), added_error, np.inf)
        first, second = divmod(int(costs.argmin()), len(rows))
        return int(rows[first]), int(rows[second])

    def _merge_pair(self, first: int, second: int) -> bool:
        """Merge a seed into a cluster, or the smaller into the larger. Return whether both were clusters."""
        ids = self.rows["id"]
        sizes = self.rows["size"]
        absorbed_row, retained_row = sorted((first, second), key=lambda row: (ids[row] > 0, sizes[row]))
        absorbed_id = int(ids[absorbed_row])
        self._merge_rows(np.array([absorbed_row]), retained_row)
        if absorbed_id:
            self._record_event("merge", retained_row, f"absorbed cluster {absorbed_id}")
        return bool(absorbed_id)

    def _merge_rows(self, rows: Array, destination: int) -> None:
        """Move the members of `rows` to the row `destination`, and free `rows`."""
        row_mapping = np.arange(256, dtype=np.uint8)
        row_mapping[rows] = destination
        assignments = self.row_by_slot[: self._slot_limit]
        # `bytes.translate` is faster than NumPy indexing.
        assignments[:] = np.frombuffer(assignments.tobytes().translate(row_mapping.data), np.uint8)
        for field in _ADDITIVE_FIELDS:
            self.rows[field][destination] += self.rows[field][rows].sum(axis=0)
        self.rows[rows] = 0
        self._raw_centroids[:, rows] = FREE_COORDINATE
        if destination != OVERFLOW_ROW and not self.rows["unpin_size"][destination]:
            self._update_centroid(destination)

    def _update_centroid(self, row: int) -> None:
        size = self.rows["size"][row]
        self._raw_centroids[:, row] = self.rows["sums"][row] / size if size else FREE_COORDINATE

    def _split_widest_cluster(self) -> bool:
        """Split one cluster whose standard deviation in some direction exceeds `SPLIT_DEVIATION * radius`.

        The cut is at the mean, and the smaller side moves to a free row. Return whether a cluster was split.
        """
        cluster_rows = self.cluster_rows
        free_rows = _select_centroid_rows(self._raw_centroids[0] == FREE_COORDINATE)
        if not len(cluster_rows) or not len(free_rows):
            return False
        if len(cluster_rows) + len(self.promotable_rows) >= self._max_clusters:
            return False
        split = self._find_split(cluster_rows[self.rows["size"][cluster_rows] >= 4 * self._min_sources])
        if not split:
            return False
        row, direction = split
        new_row = int(free_rows[0])
        member_slots = np.flatnonzero(self.row_by_slot[: self._slot_limit] == row)
        projections = self.points[member_slots] @ direction
        is_above_mean = projections > projections.mean()
        is_moved = is_above_mean if 2 * is_above_mean.sum() < len(member_slots) else ~is_above_mean
        moved_slots = member_slots[is_moved]
        points = self.points[moved_slots].astype(np.int64)
        moved_totals = {
            "size": len(points),
            "attempts": self._table.attempts_by_step[points[:, -1]].sum(),
            "sums": points.sum(axis=0),
            "squares": (points * points).sum(axis=0),
        }
        for field in _ADDITIVE_FIELDS:
            self.rows[field][row] -= moved_totals[field]
            self.rows[field][new_row] = moved_totals[field]
        self.row_by_slot[moved_slots] = new_row
        self._update_centroid(row)
        self._update_centroid(new_row)
        return True

    def _find_split(self, candidates: Array) -> tuple[int, Array] | None:
        """Return a row of `candidates` whose variance is too high in some direction, and that direction."""
        if not len(candidates):
            return None
        rows = self.rows[candidates]
        max_variance = (SPLIT_DEVIATION * self._radius * QUANTIZATION_STEPS) ** 2
        sizes = rows["size"][:, None]
        errors = rows["squares"] - rows["sums"].astype(np.float64) ** 2 / sizes
        is_too_wide = (errors > sizes * max_variance) & (errors > SPLIT_ERROR_FRACTION * errors.sum())
        if is_too_wide.any():
            index, axis = divmod(int(np.where(is_too_wide, errors, 0).argmax()), DIMENSIONS)
            return int(candidates[index]), np.eye(DIMENSIONS)[axis]

        # Per-axis sums do not show covariance, so run PCA on a sample of the cluster with the highest error.
        index = int(errors.sum(axis=1).argmax())
        if errors[index].sum() <= sizes[index, 0] * max_variance:
            return None
        row = int(candidates[index])
        stride = (1 + int(sizes[index, 0]) // SPLIT_SAMPLE_SIZE) | 1
        sampled_slots = slice(0, self._slot_limit, stride)
        points = self.points[sampled_slots][self.row_by_slot[sampled_slots] == row].astype(np.float64)
        if len(points) < 2 * DIMENSIONS:
            return None
        points -= points.mean(axis=0)
        variances, directions = np.linalg.eigh(points.T @ points / len(points))
        return (row, directions[:, -1]) if variances[-1] > max_variance else None

    def _record_event(self, kind: str, row: int, description: str) -> None:
        centroid = self.centroids[row]
        cluster_id = int(self.rows["id"][row])
        self._event_centroids[row] = centroid
        text = f"Cluster {cluster_id} {description}. {format_profile(centroid)}."
        self.events.append({"time": self.now, "kind": kind, "cluster": cluster_id, "text": text})


def compute_squared_distances(first: Array, second: Array) -> Array:
    """Return the matrix of squared Euclidean distances from each row of `first` to each row of `second`."""
    squared: Array = (first**2).sum(axis=1)[:, None] - 2 * first @ second.T + (second**2).sum(axis=1)
    return squared.clip(0)


def _select_centroid_rows(mask: Array) -> Array:
    """Return the row indices at which `mask` is true, excluding the reserved rows."""
    return FIRST_CENTROID_ROW + np.flatnonzero(mask[FIRST_CENTROID_ROW:])


def _copy_slots(slots: Array) -> Array:
    """Return a writable copy. numba would compile each kernel a second time for a read-only array."""
    return np.array(slots, np.int64)
