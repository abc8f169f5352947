"""Generators of sources with synthetic features, for the clustering tests and benchmark."""

import numpy as np

from cisa.algorithms.clusters.algorithm import ClusterOptions, Clusters
from cisa.algorithms.clusters.space import COUNT_UPPER_BOUNDS, FEATURES, QUANTIZATION_STEPS
from cisa.algorithms.contract import Context, Sources
from cisa.bus.messages import IDENTITY, OPINION
from cisa.records import DAY, IPV4_MAPPED

COLUMNS = {name: column for column, name in enumerate(FEATURES)}


def create_clusterer(slot_count=200_000, memory_bytes=1 << 24, **options):
    return Clusters(ClusterOptions(**options), Context([], DAY, slot_count, memory_bytes))


def add_noise(rng, coordinates, deviation=0.03):
    return np.clip(coordinates + rng.normal(0, deviation, coordinates.shape), 0, 1)


def build_sources(slots, coordinates, level=4, time=0):
    """Return sources with the addresses 10.0.0.0 + slot, whose features encode to `coordinates`."""
    values = np.array(coordinates, np.float32)
    for name, ceiling in COUNT_UPPER_BOUNDS.items():
        values[:, COLUMNS[name]] = ceiling ** values[:, COLUMNS[name]]
    identities = np.zeros(len(slots), IDENTITY)
    identities["lo"] = IPV4_MAPPED + (10 << 24) + np.asarray(slots)
    identities["level"] = level
    identities["last_seen"] = time
    return Sources(np.asarray(slots), identities, np.zeros(len(slots), OPINION), values, COLUMNS)


def iter_drifting_batches(rng, source_count, round_count=3, component_count=10, batch_size=2000):
    """Yield (slots, coordinates) from a Gaussian mixture.

    In each round the component means drift, and a fifth of the sources draw a new component.
    """
    means = rng.uniform(0.1, 0.9, (component_count, len(FEATURES)))
    deviations = rng.uniform(0.02, 0.1, component_count)
    weights = rng.dirichlet(np.ones(component_count))
    components = rng.choice(component_count, source_count, p=weights)
    for _ in range(round_count):
        means = add_noise(rng, means)
        is_redrawn = rng.random(source_count) < 0.2
        components = np.where(is_redrawn, rng.choice(component_count, source_count, p=weights), components)
        for slots in np.array_split(rng.permutation(source_count), max(1, source_count // batch_size)):
            yield slots, add_noise(rng, means[components[slots]], deviations[components[slots], None])


def compute_inertia(algorithm):
    """Return the inertia, the cluster count and the coordinates of all sources, outliers included."""
    model = algorithm.model
    coordinates = model.points[model.row_by_slot > 0] / QUANTIZATION_STEPS
    centroids = model.centroids[model.cluster_rows]
    squared_distances = [((coordinates - centroid) ** 2).sum(axis=1) for centroid in centroids]
    return np.min(squared_distances, axis=0).sum(), len(centroids), coordinates
