"""Clustering benchmark on 100,000 drifting sources, compared with batch k-means and river's DBSTREAM."""

import time

import numpy as np
from river.cluster import DBSTREAM
from sklearn.cluster import KMeans

from tests.algorithms.populations import (
    build_sources,
    compute_inertia,
    create_clusterer,
    iter_drifting_batches,
)

SOURCE_COUNT = 100_000
DBSTREAM_UPDATE_COUNT = 20_000


def run_clustering(batches, slot_count):
    """Cluster `batches`. Return the algorithm and its updates per CPU second."""
    algorithm = create_clusterer(slot_count)
    batches = [build_sources(*batch) for batch in batches]
    start_time = time.process_time()
    for sources in batches:
        algorithm.judge(sources)
        algorithm.review(0, False)
    return algorithm, sum(map(len, batches)) / (time.process_time() - start_time)


def measure_dbstream_rate(batches):
    """Return DBSTREAM's updates per CPU second. It only learns, whereas `Clusters` also labels sources."""
    coordinates = np.concatenate([points for _, points in batches])[:DBSTREAM_UPDATE_COUNT]
    rows = [dict(enumerate(row)) for row in coordinates.tolist()]
    dbstream = DBSTREAM(clustering_threshold=0.5)
    start_time = time.process_time()
    for row in rows:
        dbstream.learn_one(row)
    return len(rows) / (time.process_time() - start_time)


def main():
    run_clustering(iter_drifting_batches(np.random.default_rng(0), 100), 100)
    print("seed   k  error / k-means   updates/s  DBSTREAM's")
    for seed in range(100, 110):
        batches = list(iter_drifting_batches(np.random.default_rng(seed), SOURCE_COUNT))
        algorithm, rate = run_clustering(batches, SOURCE_COUNT)
        inertia, cluster_count, coordinates = compute_inertia(algorithm)
        k_means_inertia = KMeans(cluster_count, n_init=3, random_state=0).fit(coordinates).inertia_
        inertia_ratio = inertia / k_means_inertia
        dbstream_rate = measure_dbstream_rate(batches)
        print(f"{seed:4} {cluster_count:3} {inertia_ratio:16.3f} {rate:11,.0f} {dbstream_rate:11,.0f}")
    algorithm, _ = run_clustering(
        iter_drifting_batches(np.random.default_rng(0), 10 * SOURCE_COUNT, round_count=1), 10 * SOURCE_COUNT
    )
    start_time = time.process_time()
    algorithm.monitor()
    print(f"monitor() of a million sources: {1000 * (time.process_time() - start_time):.1f} ms")


if __name__ == "__main__":
    main()
