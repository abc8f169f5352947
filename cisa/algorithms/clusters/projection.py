"""The monitor's scatter plot: a 2-D projection of the clusters and a sample of sources with addresses."""

from typing import Any

import numpy as np

from cisa.addresses import format_address
from cisa.algorithms.clusters.assignment import ABSENT_ROW, DIMENSIONS, ROW_COUNT
from cisa.algorithms.clusters.model import ClusterModel, compute_squared_distances
from cisa.algorithms.clusters.space import FEATURES, QUANTIZATION_STEPS, format_profile
from cisa.records import Array

SAMPLES_PER_CLUSTER = 256
MAX_PLOTTED_MEMBERS = 16  # per cluster
RETAINED_OUTLIERS = 1000
MAX_PLOTTED_OUTLIERS = 100
EMPTY = -1


class Projection:
    """The projection plane and the sampled sources. A sample entry is a row of (slot, address hi, lo)."""

    def __init__(self, model: ClusterModel) -> None:
        self.axes = np.zeros((DIMENSIONS, 2))
        self._model = model
        self._sample = np.full((ROW_COUNT * SAMPLES_PER_CLUSTER, 3), EMPTY, np.int64)
        self._outliers = np.empty((0, 3), np.int64)

    def sample_sources(self, slots: Array, hi: Array, lo: Array, rows: Array) -> None:
        """Update the per-row samples and the outlier list with sources just assigned to `rows`."""

        def build_entries(indices: Array) -> Array:
            return np.column_stack((slots[indices], hi[indices], lo[indices]))

        is_tracked = slots < len(self._model.row_by_slot)
        buckets = rows.astype(np.int64) * SAMPLES_PER_CLUSTER + slots % SAMPLES_PER_CLUSTER
        index_by_bucket = np.full(len(self._sample), EMPTY)
        index_by_bucket[buckets[is_tracked]] = np.flatnonzero(is_tracked)
        is_updated = index_by_bucket != EMPTY
        self._sample[is_updated] = build_entries(index_by_bucket[is_updated])

        outlier_indices = np.flatnonzero(is_tracked & (self._model.rows["id"][rows] == 0))
        if len(outlier_indices):
            self._outliers = np.concatenate((self._outliers, build_entries(outlier_indices)))
            if len(self._outliers) > 2 * RETAINED_OUTLIERS:
                self._outliers = self._select_farthest(self._outliers, RETAINED_OUTLIERS)

    def drop_removed_sources(self) -> None:
        row_by_slot = self._model.row_by_slot
        self._sample[row_by_slot[self._sample[:, 0]] == ABSENT_ROW] = EMPTY
        self._outliers = self._outliers[row_by_slot[self._outliers[:, 0]] != ABSENT_ROW]

    def update_axes(self, *, smooth: bool = True) -> None:
        """Rotate `axes` to the plane of the centroids' first two principal components.

        Use the shortest rotation. If `smooth` is true, apply only half of it.
        """
        centroids = self._model.centroids[self._model.occupied_rows]
        if len(centroids) > 1:
            plane = np.linalg.eigh(np.cov(centroids.T))[1][:, :-3:-1]
            left, _, right = np.linalg.svd(plane.T @ self.axes)
            target_axes = plane @ left @ right
            if smooth:
                target_axes = target_axes + self.axes
            left, _, right = np.linalg.svd(target_axes, full_matrices=False)
            self.axes = left @ right

    def describe_clusters(self) -> list[dict[str, Any]]:
        """Return a summary of each non-empty cluster. Id 0 aggregates the outliers."""
        rows = self._model.rows
        total_sources = rows["size"].sum()
        total_attempts = max(rows["attempts"].sum(), 1)
        entries = _deduplicate_entries(self._get_entries())
        entry_cluster_ids = rows["id"][self._model.row_by_slot[entries[:, 0]]]
        summaries = []
        for cluster_id in np.unique(rows["id"][rows["size"] > 0]).tolist():
            cluster_rows = rows[rows["id"] == cluster_id]
            size = cluster_rows["size"].sum()
            centroid = cluster_rows["sums"].sum(axis=0) / size / QUANTIZATION_STEPS
            profile = format_profile(centroid) if cluster_id else "Outliers: too few alike to form a cluster"
            members = entries[entry_cluster_ids == cluster_id][:SAMPLES_PER_CLUSTER, 1:].tolist()
            x, y = self._project_coordinates(centroid).tolist()
            summaries.append(
                {
                    "id": cluster_id,
                    "sources": int(size),
                    "share_of_sources": round(float(size / total_sources), 6),
                    "share_of_attempts": round(float(cluster_rows["attempts"].sum() / total_attempts), 6),
                    "profile": profile,
                    "members": " ".join(format_address(hi, lo) for hi, lo in members),
                    "x": x,
                    "y": y,
                    **dict(zip(FEATURES, centroid.round(4).tolist(), strict=True)),
                }
            )
        return summaries

    def describe_points(self) -> list[dict[str, Any]]:
        """Return the sources to plot: the outliers by descending distance, then a sample of each cluster."""
        model = self._model
        entries = self._get_entries()
        cluster_ids = model.rows["id"][model.row_by_slot[entries[:, 0]]]
        outliers = self._select_farthest(entries[cluster_ids == 0], MAX_PLOTTED_OUTLIERS)
        members = _deduplicate_entries(entries[cluster_ids > 0])
        member_rows = model.row_by_slot[members[:, 0]]
        samples = [members[member_rows == row][:MAX_PLOTTED_MEMBERS] for row in model.cluster_rows]
        plotted = np.concatenate((outliers, *samples))
        slots = plotted[:, 0]
        coordinates = model.points[slots] / QUANTIZATION_STEPS
        columns = (
            plotted.tolist(),
            model.rows["id"][model.row_by_slot[slots]].tolist(),
            self._compute_distances(slots).round(4).tolist(),
            self._project_coordinates(coordinates).tolist(),
            coordinates.round(4).tolist(),
        )
        points = []
        for (_, hi, lo), cluster_id, distance, (x, y), values in zip(*columns, strict=True):
            point = {
                "source": format_address(hi, lo),
                "cluster": cluster_id,
                "distance": distance,
                "x": x,
                "y": y,
            }
            points.append(point | dict(zip(FEATURES, values, strict=True)))
        return points

    def _get_entries(self) -> Array:
        return np.concatenate((self._outliers, self._sample[self._sample[:, 0] != EMPTY]))

    def _project_coordinates(self, coordinates: Array) -> Array:
        projected: Array = ((coordinates - 0.5) @ self.axes).round(4)
        return projected

    def _compute_distances(self, slots: Array) -> Array:
        """Return the distance from each source in `slots` to the nearest cluster."""
        model = self._model
        if not len(model.cluster_rows):
            return np.zeros(len(slots))
        coordinates = model.points[slots] / QUANTIZATION_STEPS
        squared_distances = compute_squared_distances(coordinates, model.centroids[model.cluster_rows])
        distances: Array = np.sqrt(squared_distances.min(axis=1))
        return distances

    def _select_farthest(self, entries: Array, count: int) -> Array:
        entries = _deduplicate_entries(entries)
        return entries[np.argsort(-self._compute_distances(entries[:, 0]), kind="stable")[:count]]


def _deduplicate_entries(entries: Array) -> Array:
    return entries[np.unique(entries[:, 0], return_index=True)[1]]
