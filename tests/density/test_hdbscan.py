"""`HDBSCAN` against an exact reference, and against scikit-learn where no edges tie."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import cluster as sklearn_cluster

from gpucluster import HDBSCAN
from gpucluster.algorithms.density import cluster_centers
from gpucluster.algorithms.neighbors.search import NeighborSearch
from gpucluster.backend import get_backend
from tests.support import hdbscan_reference, reference
from tests.support.datasets import make_data, make_uniform_blobs
from tests.support.hdbscan import (
    assert_hdbscan_matches_reference,
    make_noisy_blobs,
    make_rounded_blobs,
)
from tests.support.labels import assert_same_partition, canonicalize_labels

SELECTION_OPTIONS = [
    {},
    {"cluster_selection_method": "leaf"},
    {"allow_single_cluster": True},
    {"max_cluster_size": 12},
]


def make_duplicated_blobs(n, d=2, seed=0):
    return make_noisy_blobs(n // 4, d, seed)[
        np.random.default_rng(seed).geometric(8 / n, n) % (n // 4)
    ]


def list_selection_options(heights):
    """Include values of `cluster_selection_epsilon` that equal an edge weight."""
    epsilons = [{"cluster_selection_epsilon": heights[len(heights) * k // 10]} for k in (7, 9)]
    return SELECTION_OPTIONS + [
        selection | epsilon for selection in SELECTION_OPTIONS[:3] for epsilon in epsilons
    ]


def convert_to_tree_records(condensed_tree, n):
    """Convert to the format of `list_tree_records`, with densities in place of distances."""
    members = {row: frozenset([row]) for row in range(n)}
    for parent, child, _, cluster_size in condensed_tree[::-1].tolist():
        assert len(members[child]) == cluster_size
        members[parent] = members.get(parent, frozenset()) | members[child]
    return {
        (members[parent], members[child], value)
        for parent, child, value, _ in condensed_tree.tolist()
    }


@pytest.mark.parametrize("make_rows", [make_noisy_blobs, make_rounded_blobs, make_duplicated_blobs])
@pytest.mark.parametrize("cluster_size, min_samples", [(2, 1), (4, 3), (6, 9)])
def test_fit_and_cuts_match_reference(make_rows, cluster_size, min_samples):
    X = make_rows(130, seed=cluster_size)
    model, root = assert_hdbscan_matches_reference(
        X, reference.compute_distances(X, X), cluster_size, min_samples
    )
    assert_array_equal(model.predict(X), model.labels_)
    expected = {
        (*row_sets, 1 / d if d else np.inf)
        for *row_sets, d in hdbscan_reference.list_tree_records(root)
    }
    assert convert_to_tree_records(model.condensed_tree_, len(X)) == expected
    for selection in list_selection_options(model.minimum_spanning_tree_[:, 2]):
        assert_array_equal(
            model.cut(**selection),
            hdbscan_reference.compute_labels(root, **selection)[0],
            str(selection),
        )


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", range(12))
def test_selection_options_match_reference_with_ties(seed):
    X = np.round(make_noisy_blobs(60, 1 + seed % 2, seed) * (1 + seed % 3))
    distances = cdist(X, X, "cityblock")
    cluster_size = 2 + seed % 4
    min_samples = 1 + seed // 3
    graph = hdbscan_reference.compute_mutual_reachability(distances, min_samples)
    root = hdbscan_reference.build_condensed_tree(graph, cluster_size)
    for selection in list_selection_options(hdbscan_reference.compute_spanning_tree_weights(graph)):
        model = HDBSCAN(cluster_size, min_samples, metric="manhattan", **selection).fit(X)
        labels, probabilities, _ = hdbscan_reference.compute_labels(root, **selection)
        assert_array_equal(model.labels_, labels, str(selection))
        assert_array_equal(model.probabilities_, probabilities)
        assert_array_equal(model.predict(X), labels)


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "minkowski", "cosine", "haversine"])
def test_native_metrics_match_reference(metric):
    X = make_noisy_blobs(90, 2 if metric == "haversine" else 3) / 20
    options = {"p": 3} if metric == "minkowski" else {}
    distances = reference.compute_distances(X, X, metric, **options)
    model, _ = assert_hdbscan_matches_reference(X, distances, metric=metric, metric_params=options)
    assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize("kind", ["far", "outlier", "skewed", "tight"])
def test_degenerate_float32_rows_match_reference(kind):
    X = make_data(kind, 80, 12, np.float32)
    assert_hdbscan_matches_reference(X, reference.compute_distances(X, X))


@pytest.mark.parametrize(
    "make_rows, alpha",
    [
        (make_noisy_blobs, 0.6),
        (make_noisy_blobs, 1.7),
        (make_rounded_blobs, 2),
        (make_duplicated_blobs, 3),
    ],
)
def test_alpha_shrinks_distances_but_not_core_distances(make_rows, alpha):
    X = make_rows(90)
    model, _ = assert_hdbscan_matches_reference(X, reference.compute_distances(X, X), alpha=alpha)
    assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize("min_samples", [1, 3])
def test_zero_row_is_its_own_neighbor_under_cosine(min_samples):
    X = make_noisy_blobs(60, 3)
    X[::9] = 0
    distances = reference.compute_distances(X, X, "cosine")
    assert_hdbscan_matches_reference(X, distances, min_samples=min_samples, metric="cosine")


@pytest.mark.parametrize("make_rows", [make_rounded_blobs, make_duplicated_blobs])
def test_results_are_permutation_invariant(make_rows):
    X = make_rows(160)
    order = np.random.default_rng(0).permutation(160)
    model = HDBSCAN(3).fit(X)
    shuffled = HDBSCAN(3).fit(X[order])
    assert_array_equal(shuffled.labels_, canonicalize_labels(model.labels_[order]))
    assert_array_equal(shuffled.probabilities_, model.probabilities_[order])
    assert_array_equal(*(np.sort(m.condensed_tree_["lambda_val"]) for m in (model, shuffled)))


@pytest.mark.cpu_only
def test_stability_sum_is_independent_of_child_order():
    """The stabilities of the six leaves sum to their parent's, up to rounding error."""
    gaps = np.array([0.4, 0.6, 0.45, 0.8, 0.7, 0.85])
    birth = 1 / (2 - np.mean(1 / gaps))
    max_labels = set()
    for order in itertools.islice(itertools.permutations(range(6)), 0, None, 31):
        distances = np.full((14, 14), birth)
        distances[:12, :12] = 1
        for pair, gap in enumerate([*gaps[list(order)], 1]):
            distances[2 * pair : 2 * pair + 2, 2 * pair : 2 * pair + 2] = gap
        max_labels.add(HDBSCAN(2, 1, metric="precomputed").fit(distances).labels_.max())
    assert len(max_labels) == 1


@pytest.mark.parametrize("scale", [2.0**1015, 2.0**-1015])
def test_labels_are_scale_invariant(scale):
    X = make_rounded_blobs(90)
    assert_array_equal(HDBSCAN().fit_predict(X * scale), HDBSCAN().fit_predict(X))


def test_identical_rows_are_noise_unless_single_cluster_is_allowed():
    X = np.ones((40, 3))
    assert_array_equal(HDBSCAN().fit_predict(X), -1)
    model = HDBSCAN(allow_single_cluster=True).fit(X)
    assert_array_equal(model.labels_, 0)
    assert_array_equal(model.probabilities_, 1)
    assert_array_equal(model.predict([[1, 1, 1], [1, 1, 2]]), [0, -1])


def test_single_cluster_keeps_rows_within_epsilon():
    X = np.array([[0], [4], [8], [13], [17], [21], [27.0]])
    model = HDBSCAN(3, 1, 4.5, allow_single_cluster=True).fit(X)
    assert_array_equal(model.labels_, [0, 0, 0, 0, 0, 0, -1])
    assert_array_equal(model.predict([[-4.5], [-4.6]]), [0, -1])


def test_fewer_rows_than_min_cluster_size_are_noise():
    model = HDBSCAN(10**12, 2, store_centers="both").fit([[0, 0], [1, 1]])
    assert_array_equal(model.labels_, -1)
    assert model.centroids_.shape == model.medoids_.shape == (0, 2)
    assert_array_equal(model.predict([[0, 0]]), -1)


@pytest.mark.large
def test_hierarchy_of_linear_depth_is_condensed():
    """Each pair of rows splits from all preceding rows, so the depth is linear in `n_pairs`."""
    n_pairs = 20_000
    steps = np.column_stack([2.0 + np.arange(n_pairs), np.ones(n_pairs)])
    model = HDBSCAN(2, 1, cluster_selection_method="leaf").fit(np.cumsum(steps)[:, None])
    assert_array_equal(model.labels_, np.arange(2 * n_pairs) // 2)
    assert len(model.condensed_tree_) == 4 * n_pairs - 2
    assert model.cut(cluster_selection_epsilon=1000.5).max() == n_pairs - 999


@pytest.mark.parametrize("selection", [*SELECTION_OPTIONS, {"alpha": 1.3}], ids=str)
def test_fit_matches_sklearn_without_tied_edges(selection):
    X = make_noisy_blobs(120)
    options = {"min_samples": 1, "store_centers": "both", "copy": True, **selection}
    actual = HDBSCAN(**options).fit(X)
    expected = sklearn_cluster.HDBSCAN(**options).fit(X)
    assert_array_equal(actual.labels_, canonicalize_labels(expected.labels_))
    assert_allclose(actual.probabilities_, expected.probabilities_, rtol=1e-12)
    label_order = list(dict.fromkeys(expected.labels_[expected.labels_ >= 0]))
    assert_allclose(actual.centroids_, expected.centroids_[label_order], rtol=1e-12)
    assert_array_equal(actual.medoids_, expected.medoids_[label_order])


def test_dbscan_clustering_matches_sklearn():
    X = make_rounded_blobs(120)
    actual = HDBSCAN(4).fit(X)
    expected = sklearn_cluster.HDBSCAN(4, copy=True).fit(X)
    for arguments in itertools.product([0, 1, 1.2, 2, 3.5, np.inf], [1, 2, 9]):
        assert_array_equal(
            actual.dbscan_clustering(*arguments),
            canonicalize_labels(expected.dbscan_clustering(*arguments)),
        )


def test_cut_matches_refit_and_does_not_modify_model():
    X = make_noisy_blobs(120)
    model = HDBSCAN(3, cluster_selection_method="leaf").fit(X)
    labels = model.labels_.copy()
    refitted = HDBSCAN(12, 3, cluster_selection_method="leaf").fit(X)
    assert_array_equal(model.cut(min_cluster_size=12), refitted.labels_)
    assert refitted.labels_.max() < labels.max()
    assert_array_equal(model.labels_, labels)
    assert_array_equal(model.cut(), labels)


@pytest.mark.parametrize(
    "make_rows, alpha",
    [
        (make_noisy_blobs, 1.0),
        (make_noisy_blobs, 0.3),
        (make_duplicated_blobs, 1.0),
        (make_rounded_blobs, 1),
    ],
)
def test_predict_matches_reference(make_rows, alpha):
    X = make_rows(120)
    queries = make_rounded_blobs(70, seed=1) / 2
    model, root = assert_hdbscan_matches_reference(
        X, reference.compute_distances(X, X), 5, 6, alpha
    )
    births = np.array([cluster.birth for cluster in hdbscan_reference.compute_labels(root)[2]])
    distances = reference.compute_distances(queries, X)
    labels = model.labels_[distances.argmin(axis=1)]
    reachability = np.maximum(
        hdbscan_reference.compute_core_distances(distances, 6), distances.min(axis=1) / alpha
    )
    expected = np.where(reachability < births[labels], labels, -1)
    assert (expected >= 0).any() and (expected != labels).any()
    assert_array_equal(model.predict(queries), expected)
    assert_array_equal(model.predict(queries[:3]), expected[:3])
    assert_array_equal(model.predict(sparse.csr_array(queries)), expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "canberra"])
@pytest.mark.parametrize("n_copies", [1, 3])
def test_centroids_and_medoids_match_reference(metric, n_copies):
    X, _ = make_uniform_blobs(0, [[20, 9], [9, 20], [-9, -20]], [300, 30, 20], 1.0)
    X = X[np.random.default_rng(0).permutation(np.repeat(np.arange(350), [n_copies, 1] * 175))]
    model = HDBSCAN(15, 8, 0.5, metric=metric, store_centers="both").fit(X.astype(np.float32))
    assert np.bincount(model.labels_).max() >= 300
    for label, centers in enumerate(zip(model.centroids_, model.medoids_, strict=True)):
        rows, weights = (array[model.labels_ == label] for array in (X, model.probabilities_))
        assert_allclose(centers[0], reference.compute_exact_mean(rows, weights), rtol=1e-14)
        assert_array_equal(centers[1], rows[(cdist(rows, rows, metric) @ weights).argmin()])


@pytest.mark.parametrize("kind", ["normal", "far", "outlier", "skewed", "tight"])
def test_high_dimensional_medoid_search_prunes_most_rows(kind, monkeypatch):
    X = make_data(kind, 600, 24)
    weights = np.linspace(0.1, 1, 600)
    backend = get_backend(None)
    row_counts = []
    iter_distance_sums = cluster_centers._ClusterBatch._iter_distance_sums
    monkeypatch.setattr(
        cluster_centers._ClusterBatch,
        "_iter_distance_sums",
        lambda batch, indices: (
            row_counts.append(len(indices)) or iter_distance_sums(batch, indices)
        ),
    )
    rows = NeighborSearch(backend, backend.to_device(X))
    actual = cluster_centers.compute_medoids(rows, "euclidean", np.zeros(600, int), weights)
    sums = cdist(X, X) @ weights
    assert_array_equal(backend.to_host(actual)[0], X[np.argmax(sums <= sums.min() * (1 + 1e-8))])
    assert kind not in ("normal", "far") or sum(row_counts) <= 32


@pytest.mark.parametrize("method", ["eom", "leaf"])
def test_selection_epsilon_merges_close_clusters(method):
    """Clusters that only separate below cluster_selection_epsilon are reported as one."""
    coarse_centers = np.array([[0, 0], [100, 0], [30, 170]])
    fine_offsets = np.array([[0, 0], [1, 0], [0, 1.75]])
    X, groups = make_uniform_blobs(
        17, (coarse_centers[:, None] + fine_offsets).reshape(-1, 2), 9, 0.05
    )
    model = HDBSCAN(
        min_cluster_size=5, cluster_selection_epsilon=5.0, cluster_selection_method=method
    )
    assert_same_partition(model.fit(X).labels_, groups // 3)
