import numpy as np
import pytest
from sklearn.cluster import KMeans

from cisa.algorithms.clusters.algorithm import Clusters
from cisa.algorithms.clusters.space import FEATURES, format_profile
from cisa.bus import wire
from cisa.records import DAY
from cisa.synthetic import scenarios
from cisa.synthetic.traffic import hosts, packets
from cisa.testing import replay
from tests.algorithms.populations import (
    add_noise,
    build_sources,
    compute_inertia,
    create_clusterer,
    iter_drifting_batches,
)

CLIENT = np.array([0, 0.2, 0.1, 0.3, 0.1, 0.1, 0.7, 0.3])
SWEEPER = np.array([1, 1, 0, 0.7, 0, 0.5, 0.2, 0.4])
PORT_SCANNER = np.array([1, 0, 1, 0, 0.7, 0.5, 0.2, 0.4])


def classify_near(algorithm, slots, centre, time=0, deviation=0.03):
    """Classify `slots` at random coordinates near `centre`, run one review, and return the opinions."""
    coordinates = add_noise(np.random.default_rng(slots[0]), np.tile(centre, (len(slots), 1)), deviation)
    opinions = algorithm.judge(build_sources(np.array(slots), coordinates, time=time))
    algorithm.review(time, False)
    return opinions


def get_cluster_sizes(algorithm):
    return {cluster["id"]: cluster["sources"] for cluster in algorithm.monitor()["clusters"]}


def get_events(algorithm):
    return [(event["kind"], event["cluster"], event["time"]) for event in algorithm.monitor()["events"]]


@pytest.fixture
def two_clusters():
    """An algorithm with 1,000 clients in cluster 1 and 200 sweepers in cluster 2."""
    algorithm = create_clusterer()
    classify_near(algorithm, range(1000), CLIENT)
    classify_near(algorithm, range(1000, 1200), SWEEPER)
    return algorithm


def test_behaviour_injected_midway_forms_a_new_cluster():
    algorithm = create_clusterer()
    for step, (slots, coordinates) in enumerate(iter_drifting_batches(np.random.default_rng(1), 20_000)):
        algorithm.judge(build_sources(slots, coordinates, time=step))
        if step == 15:
            existing_ids = set(get_cluster_sizes(algorithm))
            (injected_id,) = set(classify_near(algorithm, range(20_000, 20_020), PORT_SCANNER, step).detail)
        algorithm.review(step, False)
    assert injected_id not in existing_ids | {0}
    assert get_cluster_sizes(algorithm)[injected_id] == 20
    assert ("birth", injected_id, 15) in get_events(algorithm)


def test_changed_source_is_reassigned(two_clusters):
    classify_near(two_clusters, range(100), SWEEPER)
    assert get_cluster_sizes(two_clusters) == {1: 900, 2: 300}


def test_removed_sources_are_subtracted_from_their_clusters(two_clusters):
    classify_near(two_clusters, range(100), SWEEPER)
    two_clusters.forget(np.r_[0:100, 1000:1200, 5000])
    assert get_cluster_sizes(two_clusters) == {1: 900}
    (cluster,) = two_clusters.monitor()["clusters"]
    assert [cluster[name] for name in FEATURES] == pytest.approx(
        two_clusters.model.points[100:1000].mean(0) / 255, abs=1e-4
    )
    assert cluster["share_of_sources"] == cluster["share_of_attempts"] == 1
    assert {point["cluster"] for point in two_clusters.monitor()["points"]} == {1}


def test_isolated_source_is_an_outlier_and_is_listed_first(two_clusters):
    assert classify_near(two_clusters, [2000], PORT_SCANNER).detail.tolist() == [0]
    assert get_cluster_sizes(two_clusters) == {0: 1, 1: 1000, 2: 200}
    farthest = two_clusters.monitor()["points"][0]
    assert (farthest["source"], farthest["cluster"]) == ("10.0.7.208", 0)
    assert farthest["distance"] > 1


def test_scattered_outliers_do_not_prevent_a_new_cluster():
    algorithm = create_clusterer()
    corners = np.arange(256)[:, None] >> np.arange(8) & 1
    algorithm.judge(build_sources(np.arange(256), corners))
    assert get_cluster_sizes(algorithm) == {0: 256}
    for time in range(3):
        classify_near(algorithm, range(300, 340), np.full(8, 0.5), time)
    assert get_cluster_sizes(algorithm) == {0: 256, 1: 40}
    assert len(algorithm.monitor()["points"]) == 100 + 16


def test_drifting_cluster_keeps_its_id_until_a_larger_cluster_absorbs_it(two_clusters):
    for time, fraction in enumerate(np.linspace(0, 1, 30)):
        classify_near(two_clusters, range(1000, 1200), SWEEPER + fraction * (CLIENT - SWEEPER), time)
    assert get_cluster_sizes(two_clusters) == {1: 1200}
    events = [(kind, cluster) for kind, cluster, _ in get_events(two_clusters)]
    assert events[:2] == [("birth", 1), ("birth", 2)]
    assert set(events[2:-1]) == {("drift", 2)}
    assert two_clusters.monitor()["events"][-1]["text"].startswith("Cluster 1 absorbed cluster 2. ")


def test_cluster_with_high_variance_along_an_axis_is_split(two_clusters):
    classify_near(two_clusters, range(400), CLIENT + np.eye(8)[0] * 0.35)
    assert get_cluster_sizes(two_clusters) == {1: 600, 2: 200, 3: 400}


def test_cluster_with_high_variance_along_a_diagonal_is_split(two_clusters):
    classify_near(two_clusters, range(400), CLIENT + np.eye(8)[:6].sum(axis=0) * 0.15)
    assert get_cluster_sizes(two_clusters) == {1: 600, 2: 200, 3: 400}


def test_projection_rotates_smoothly_to_the_principal_components():
    algorithm = create_clusterer()
    previous_axes = None
    for step, (slots, coordinates) in enumerate(iter_drifting_batches(np.random.default_rng(2), 20_000)):
        algorithm.judge(build_sources(slots, coordinates))
        algorithm.review(step, False)
        algorithm.monitor()
        axes = algorithm.save()["axes"]
        assert previous_axes is None or ((axes * previous_axes).sum(axis=0) > 0.5).all()
        previous_axes = axes
    algorithm.review(step, True)
    axes = algorithm.save()["axes"]
    centroids = algorithm.model.centroids[algorithm.model.occupied_rows]
    assert (centroids @ axes).var(axis=0).sum() == pytest.approx(
        np.linalg.eigvalsh(np.cov(centroids.T, ddof=0))[-2:].sum()
    )


def test_priority_is_incomplete_then_few_attempts_then_distance(two_clusters):
    few_attempts = CLIENT.copy()
    few_attempts[-1] = 0.1
    distant = CLIENT.copy()
    distant[0] = 0.4
    coordinates = [CLIENT, few_attempts, distant, CLIENT]
    opinions = two_clusters.judge(build_sources(np.arange(3000, 3004), coordinates, level=[2, 4, 4, 4]))
    assert (np.diff(opinions.priority) < 0).all()
    assert [two_clusters.classes[label] for label in opinions.label] == [
        "incomplete",
        "clustered",
        "clustered",
        "clustered",
    ]


def test_restored_clusters_keep_their_ids_and_expire_if_empty(two_clusters):
    restored = create_clusterer()
    restored.load(wire.decode_state(wire.encode_state(two_clusters.save())))
    restored.review(1, False)
    classify_near(restored, range(300), SWEEPER)
    assert get_cluster_sizes(restored) == {2: 300}
    restored.review(2 * DAY, False)
    classify_near(restored, range(300, 400), CLIENT)
    assert get_cluster_sizes(restored) == {2: 300, 3: 100}


def test_sources_beyond_capacity_are_labelled_but_not_stored():
    algorithm = create_clusterer(memory_bytes=5000)
    assert set(classify_near(algorithm, range(400), CLIENT).detail) == {1}
    assert set(classify_near(algorithm, range(400, 900), CLIENT).detail) == {1}
    algorithm.forget(np.array([800]))
    assert get_cluster_sizes(algorithm) == {1: 500}


@pytest.mark.parametrize("seed", range(3))
def test_refinement_converges_near_the_inertia_of_batch_k_means(seed):
    algorithm = create_clusterer()
    for slots, coordinates in iter_drifting_batches(np.random.default_rng(seed), 20_000):
        algorithm.judge(build_sources(slots, coordinates))
        algorithm.review(0, False)
    inertia, cluster_count, coordinates = compute_inertia(algorithm)
    assert inertia <= 1.1 * KMeans(cluster_count, n_init=3, random_state=0).fit(coordinates).inertia_
    for _ in range(50):
        algorithm.review(0, False)
    algorithm.model.reassign_points = None  # another refinement round would raise TypeError
    algorithm.review(0, False)


def test_profile_describes_the_centroid():
    assert format_profile(SWEEPER) == (
        "Moves across hosts, failing: about 251 attempts on 1 service of 338 hosts in 16 seconds, "
        "up to 100 a second"
    )


def test_botnet_that_starts_midway_through_a_replay_forms_a_new_cluster():
    rng = np.random.default_rng(1)
    indices = np.arange(150)
    bots = packets(
        30_000 + indices, hosts("240.0.0.1", 999 * (indices % 30)), "10.2.0.5", 40000 + indices, 23
    )
    monitor = replay(Clusters, scenarios.generate_browsing(rng, 4000, 100, 60_000), bots).monitor
    (botnet,) = [cluster for cluster in monitor["clusters"] if cluster["failure_share"] > 0.5]
    assert botnet["sources"] == 30
    assert botnet["profile"].startswith("Keeps to a target or two, failing: about 5 attempts")
    (birth,) = [
        event for event in monitor["events"] if event["kind"] == "birth" and event["cluster"] == botnet["id"]
    ]
    assert birth["time"] >= bots["time"][0]
