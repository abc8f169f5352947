"""What the pages derive from the algorithms' monitors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cisa.algorithms.clusters.algorithm import explain_membership
from cisa.algorithms.clusters.space import FEATURES, scale_features
from cisa.bus.messages import PRIMARY_NAME
from cisa.incidents.verdicts import Verdict
from cisa.monitoring.status import AlgorithmStatus
from cisa.web.descriptions import ALGORITHM_DESCRIPTIONS, COMMON_FIGURES, PLUGIN_SUMMARY, AlgorithmDescription
from cisa.web.formatting import format_label

type Monitor = dict[str, Any]


def build_algorithms_context(
    algorithms: Sequence[AlgorithmStatus],
    monitors: Mapping[str, Monitor | None],
    sources_by_class: Mapping[str, int],
    recent_failure_counts: Mapping[str, int],
) -> dict[str, Any]:
    """Build the context of the algorithms page. The counts by class are the source table's, as elsewhere."""
    class_rows = [{"class": label, "sources": count} for label, count in sources_by_class.items()]
    descriptions = {
        algorithm.name: ALGORITHM_DESCRIPTIONS.get(algorithm.name)
        or AlgorithmDescription(format_label(algorithm.name), PLUGIN_SUMMARY, {})
        for algorithm in algorithms
    }
    return {
        "algorithms": algorithms,
        "monitors": {**monitors, PRIMARY_NAME: {"classes": class_rows}},
        "descriptions": descriptions,
        "common_figures": COMMON_FIGURES,
        "recent_failure_counts": recent_failure_counts,
    }


def _find_cluster_id(verdict: Verdict, monitor: Monitor) -> int | None:
    """Return the cluster that `monitor` lists the source in, or else the nearest one. Outliers have 0."""
    source = verdict["source"]
    for point in monitor["points"]:
        if point["source"] == source:
            return int(point["cluster"])
    clusters = [cluster for cluster in monitor["clusters"] if cluster["id"]]
    for cluster in clusters:
        if source in cluster["members"].split():
            return int(cluster["id"])
    features = verdict["features"]
    if not features.keys() >= set(FEATURES):
        return None
    coordinates = scale_features(np.array([[features[name] for name in FEATURES]], np.float32))[0]
    candidates = [
        (float(np.linalg.norm(coordinates - [cluster[name] for name in FEATURES])), cluster["id"])
        for cluster in clusters
    ]
    return int(min([*candidates, (monitor["radius"], 0)])[1])


def locate_source(verdict: Verdict, monitor: Monitor | None) -> tuple[Verdict, int | None]:
    """Return `verdict` with the opinion of `clusters` updated from its `monitor`, and the cluster's id.

    An opinion dates from the source's last change, and clusters have formed, split and merged since.
    """
    has_opinion = any(opinion["algorithm"] == "clusters" for opinion in verdict["opinions"])
    cluster_id = _find_cluster_id(verdict, monitor) if monitor and has_opinion else None
    if cluster_id is None:
        return verdict, None
    result = verdict.copy()
    result["opinions"] = [opinion.copy() for opinion in verdict["opinions"]]
    for opinion in result["opinions"]:
        if opinion["algorithm"] == "clusters":
            opinion["class"] = "clustered" if cluster_id else "outlier"
            opinion["reason"] = explain_membership(cluster_id)
    return result, cluster_id
