"""The `clusters` algorithm, which labels sources and schedules refinement. docs/groups.md describes it."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from cisa.algorithms.clusters.model import BYTES_PER_SOURCE, ClusterModel
from cisa.algorithms.clusters.projection import Projection
from cisa.algorithms.clusters.space import FEATURES, encode_points
from cisa.algorithms.contract import Algorithm, Context, Finding, Opinion, Opinions, Section, Sources
from cisa.records import Array

INCOMPLETE, CLUSTERED, OUTLIER = range(3)
MIN_RELIABLE_ATTEMPTS = 10
# This algorithm raises no alerts, so its priorities stay below those of the rules' suspected scanners.
MAX_PRIORITY = 0.3
MAX_PRIORITY_UNDER_LOAD = 0.03
CHANGES_PER_ROUND = 1 << 15  # also the maximum number of sources that a round reassigns
MAX_FINAL_ROUNDS = 30
CONVERGENCE_FRACTION = 0.002  # of the sources, moved by a full pass


def explain_membership(cluster_id: int) -> str:
    if cluster_id:
        return f"It behaves like the sources of cluster {cluster_id}."
    return "Too few sources behaved like it to form a cluster."


class ClusterOptions(Section, frozen=True):
    radius: Annotated[float, Meta(ge=0.05, le=2)] = 0.5
    min_sources: Annotated[int, Meta(ge=2)] = 5
    max_clusters: Annotated[int, Meta(ge=2, le=40)] = 16


class Clusters(Algorithm):
    """Groups sources by behaviour, so that a new behaviour shows as a new cluster or as outliers."""

    name = "clusters"
    key = "global"
    classes = ("incomplete", "clustered", "outlier")
    features = FEATURES
    nested = True
    Options = ClusterOptions
    options: ClusterOptions

    def __init__(self, options: ClusterOptions, context: Context) -> None:
        super().__init__(options, context)
        capacity = min(context.slots, context.memory // (BYTES_PER_SOURCE + 1))
        self.model = ClusterModel(capacity, options.radius, options.min_sources, options.max_clusters)
        self._projection = Projection(self.model)
        self._change_count = 0  # since the last refinement round
        self._restore_time: int | None = None

    def judge(self, sources: Sources) -> Opinions:
        model = self.model
        is_complete = sources.level == 4
        indices = np.flatnonzero(is_complete)
        slots = sources.slots[indices]
        model.now = max(model.now, int(sources.identities["last_seen"].max()))
        rows, distances, _ = model.assign_points(slots, encode_points(sources).take(indices, axis=0))
        self._change_count += len(slots)
        if self._change_count >= CHANGES_PER_ROUND or len(model.promotable_rows):
            self._refine_clusters()
            is_tracked = slots < len(model.row_by_slot)
            rows[is_tracked] = model.row_by_slot[slots[is_tracked]]
        identities = sources.identities
        self._projection.sample_sources(slots, identities["hi"][indices], identities["lo"][indices], rows)

        cluster_ids = np.zeros(len(sources))
        cluster_ids[indices] = model.rows["id"][rows]
        relative_distances = np.ones(len(sources))
        relative_distances[indices] = np.minimum(distances / self.options.radius, 1)
        relative_distances[cluster_ids == 0] = 1
        # Priority order: incomplete features, then few attempts, then distance from the centroid.
        has_few_attempts = sources["attempts"] < MIN_RELIABLE_ATTEMPTS
        relative_priority = np.where(is_complete, has_few_attempts + 0.99 * relative_distances, 3) / 3
        max_priority = MAX_PRIORITY_UNDER_LOAD if self.context.pressure else MAX_PRIORITY
        return Opinions(
            label=np.where(is_complete, np.where(cluster_ids > 0, CLUSTERED, OUTLIER), INCOMPLETE),
            confidence=1 - relative_distances / 2,
            priority=relative_priority * max_priority,
            detail=cluster_ids,
        )

    def forget(self, slots: Array) -> None:
        if removed_count := self.model.remove_sources(slots):
            self._change_count += removed_count
            self._projection.drop_removed_sources()

    def review(self, now: int, final: bool) -> Iterable[Finding]:
        self.model.now = max(self.model.now, now)
        if self._restore_time is not None and self.model.now > self._restore_time + self.context.window:
            self.model.unpin_centroids()
            self._restore_time = None
        if final:
            self._refine_until_converged()
        elif self._change_count:
            self._refine_clusters()
        return ()

    def _refine_clusters(self) -> None:
        """Run one round. Its work is proportional to the change count, so stable sources cost nothing."""
        moved_count = self.model.reassign_points(min(2 * self._change_count, CHANGES_PER_ROUND))
        is_restructured = self.model.restructure_clusters()
        self._change_count = min(len(self.model) if is_restructured else moved_count, CHANGES_PER_ROUND // 2)

    def _refine_until_converged(self) -> None:
        source_count = len(self.model)
        for _ in range(MAX_FINAL_ROUNDS):
            moved_count = self.model.reassign_points(source_count)
            is_restructured = self.model.restructure_clusters()
            if not is_restructured and moved_count <= CONVERGENCE_FRACTION * source_count:
                break
        self._projection.update_axes(smooth=False)

    def explain(self, features: Mapping[str, float], opinion: Opinion) -> str:
        if opinion.label == "incomplete":
            return "Its features are not complete yet."
        return explain_membership(int(opinion.detail))

    def monitor(self) -> dict[str, Any]:
        self._projection.update_axes()
        return {
            "clusters": self._projection.describe_clusters(),
            "points": self._projection.describe_points(),
            "events": list(self.model.events),
            "features": list(FEATURES),
            "radius": self.options.radius,
        }

    def save(self) -> Any:
        return {"solution": self.model.save(), "axes": self._projection.axes}

    def load(self, state: Any) -> None:
        self.model.load(state["solution"])
        self._projection.axes = np.array(state["axes"], np.float64).reshape(self._projection.axes.shape)
        self._restore_time = self.model.now
