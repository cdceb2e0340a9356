"""Spectral clustering's eigenvectors and labels, against dense float64 and scikit-learn."""

import warnings

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_info, threadpool_limits

import gpucluster
from gpucluster.algorithms.spectral import laplacians
from gpucluster.algorithms.spectral.affinities import (
    Kernel,
    build_kernel_affinity,
    build_precomputed_affinity,
)
from gpucluster.algorithms.spectral.embedding import compute_embedding
from gpucluster.algorithms.spectral.lobpcg import ConvergenceCriteria
from gpucluster.backend import get_backend
from gpucluster.backend.interop import read_matrix
from gpucluster.cluster import SpectralClustering, spectral_clustering
from tests.support.datasets import make_uniform_blobs
from tests.support.labels import assert_same_partition
from tests.support.processes import run_with_memory_limit

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

ASSIGNMENTS = "kmeans", "discretize", "cluster_qr"
large = pytest.mark.large
ignore_disconnected_warning = pytest.mark.filterwarnings("ignore:Graph is not fully connected")


def make_uniform_rows(n, d=2):
    return np.random.default_rng(n).random((n, d))


def make_cycle_graph(n):
    successors = np.roll(np.eye(n), 1, axis=1)
    return successors + successors.T


def make_knn_graph(X, k=8):
    distances = cdist(X, X)
    is_neighbor = 1.0 * (distances <= np.sort(distances, axis=1)[:, k : k + 1])
    return is_neighbor + is_neighbor.T


def make_weighted_grid_graph(side):
    """Edge weights span many orders of magnitude, as in the pixel graph of an image."""
    pixels = np.indices((side, side)).reshape(2, -1).T
    intensities = np.random.default_rng(0).normal(size=(side * side, 1))
    return (cdist(pixels, pixels) == 1) * np.exp(-5 * cdist(intensities, intensities))


def make_bridged_graph(sizes, weight):
    dense = sparse.block_diag([make_knn_graph(make_uniform_rows(size)) for size in sizes]).toarray()
    for end in np.cumsum(sizes)[:-1]:
        dense[end - 1, end] = dense[end, end - 1] = weight
    return dense


def make_star_graph(n):
    dense = np.zeros((n, n))
    dense[0, 1:] = dense[1:, 0] = 1
    return dense


def solve_embedding(affinity, k, tolerance=1e-4):
    """Return the eigenvalues, the embedding and the iteration count."""
    backend = get_backend(None)
    progress_updates = []
    if isinstance(affinity, tuple):
        rows, gamma = affinity
        affinity = build_kernel_affinity(
            backend, backend.to_device(rows), Kernel("rbf", gamma, 0, 0)
        )
    else:
        affinity = build_precomputed_affinity(backend, read_matrix(affinity, backend))
    embedding = compute_embedding(
        backend,
        affinity,
        ConvergenceCriteria(k, tolerance, progress_updates.append),
        np.random.default_rng(0),
    )
    return embedding.values, backend.to_host(embedding.rows), len(progress_updates)


def assert_lowest_eigenvectors(dense, values, rows, max_angle=2e-3, atol=1e-12):
    dense = dense * (1 - np.eye(len(dense)))
    k = len(values)
    sqrt_degrees = np.sqrt(dense.sum(axis=1) + ~dense.any(axis=1))[:, None]
    expected, vectors = np.linalg.eigh(np.eye(len(dense)) - dense / sqrt_degrees / sqrt_degrees.T)
    assert_allclose(values, expected[:k], rtol=1e-4, atol=1e-6 * expected[k] + atol)
    assert_allclose((rows * sqrt_degrees).T @ (rows * sqrt_degrees), np.eye(k), atol=1e-4)
    higher_vectors = vectors[:, expected > 1.01 * expected[k - 1] + 1e-11]
    assert (
        np.linalg.norm(higher_vectors.T @ (rows * sqrt_degrees), axis=0).max(initial=0) < max_angle
    )


@ignore_disconnected_warning
@pytest.mark.parametrize(
    "make_graph, k",
    [
        pytest.param(lambda: make_cycle_graph(30), 5, id="tiny"),
        pytest.param(lambda: make_cycle_graph(150), 5, id="double eigenvalues"),
        pytest.param(
            lambda: np.pad(make_bridged_graph([70, 50], 0), (0, 5)),
            4,
            id="components, isolated rows",
        ),
        pytest.param(lambda: make_star_graph(120), 3, id="star"),
        pytest.param(
            lambda: np.kron(np.eye(4), make_cycle_graph(150)),
            12,
            id="equal components",
            marks=large,
        ),
        pytest.param(lambda: make_knn_graph(make_uniform_rows(700)), 8, id="plane", marks=large),
        pytest.param(
            lambda: make_knn_graph(make_uniform_rows(600, 20)), 30, id="expander", marks=large
        ),
        pytest.param(lambda: make_weighted_grid_graph(25), 6, id="wide weight range", marks=large),
        pytest.param(
            lambda: make_bridged_graph([200, 150, 99], 1e-14), 5, id="weak bridges", marks=large
        ),
        pytest.param(
            lambda: make_bridged_graph([12] * 50, 1e-7), 4, id="many weak bridges", marks=large
        ),
        pytest.param(lambda: np.ones((200, 200)), 4, id="complete", marks=large),
        pytest.param(lambda: 1e-200 * make_cycle_graph(300), 3, id="tiny weights", marks=large),
    ],
)
@pytest.mark.parametrize("convert", [sparse.csr_matrix, pytest.param(np.asarray, marks=large)])
def test_graph_eigenvectors_match_reference(make_graph, k, convert):
    dense = make_graph()
    assert_lowest_eigenvectors(dense, *solve_embedding(convert(dense), k)[:2])


@ignore_disconnected_warning
@pytest.mark.parametrize(
    "n, d, gamma, tolerance",
    [
        (140, 3, 2.0, 1e-4),
        pytest.param(500, 3, 1e-3, 1e-4, marks=large),
        pytest.param(500, 3, 2.0, 0.0, marks=large),
        pytest.param(500, 2, 2000.0, 1e-4, marks=large),
        pytest.param(300, 80, 0.5, 1e-4, marks=large),
    ],
)
def test_rbf_eigenvectors_match_reference(n, d, gamma, tolerance):
    X = make_uniform_rows(n, d)
    values, rows, _ = solve_embedding((X, gamma), 4, tolerance)
    dense = np.exp(-gamma * cdist(X, X, "sqeuclidean"))
    assert_lowest_eigenvectors(dense, values, rows, 2e-3 if tolerance else 1e-10)


@pytest.mark.parametrize("n", [110, pytest.param(600, marks=large)])
def test_sampled_edges_precondition_narrow_kernel(monkeypatch, n):
    monkeypatch.setattr(laplacians, "_MIN_EDGE_BUDGET", 0)
    monkeypatch.setattr(laplacians, "_EDGE_BUDGET_PER_ROW", 8)
    X = np.arange(n)[:, None] + make_uniform_rows(n, 1)
    values, rows, n_iter = solve_embedding((X, 0.4), 2)
    assert_lowest_eigenvectors(np.exp(-0.4 * cdist(X, X, "sqeuclidean")), values, rows, atol=1e-7)
    assert n_iter < 60


@large
def test_iteration_count_is_bounded_for_small_eigengap():
    n = 30_000
    path = sparse.diags([np.ones(n - 1)] * 2, [-1, 1], format="csr")
    values, _, n_iter = solve_embedding(path, 4)
    assert_allclose(values, 1 - np.cos(np.pi * np.arange(4) / (n - 1)), rtol=1e-3, atol=1e-14)
    assert n_iter < 40


@pytest.mark.parametrize("assign_labels", ASSIGNMENTS)
@pytest.mark.parametrize(
    "n, options",
    [
        (60, {"gamma": 3.0}),
        pytest.param(800, {"gamma": 3.0}, marks=large),
        pytest.param(800, {"affinity": "nearest_neighbors"}, marks=large),
        pytest.param(400, {"affinity": "laplacian", "n_components": 10}, marks=large),
    ],
)
def test_labels_match_sklearn(n, options, assign_labels):
    X = make_uniform_rows(n) * [1.5, 1]
    options = {**options, "assign_labels": assign_labels, "n_init": 2}
    expected = sklearn.cluster.SpectralClustering(5, random_state=1, **options).fit_predict(X)
    actual = SpectralClustering(5, random_state=1, eigen_tol=1e-7, **options).fit_predict(X)
    assert_array_equal(actual, expected)


@large
@ignore_disconnected_warning
@pytest.mark.parametrize("options", [{"gamma": 200.0}, {"affinity": "nearest_neighbors"}])
def test_nested_circles_are_separated(options):
    X, circle = make_circles(1500, factor=0.4, noise=0.04, random_state=0)
    assert_same_partition(SpectralClustering(2, random_state=0, **options).fit_predict(X), circle)


def test_disconnected_graph_is_split_into_components():
    """With `n_clusters` connected components, each component becomes one cluster."""
    rng = np.random.RandomState(22)
    components = rng.permutation(np.repeat(np.arange(4), [70, 35, 20, 8]))
    affinity = np.zeros((len(components), len(components)))
    for component in range(4):
        members = np.flatnonzero(components == component)
        affinity[members, np.roll(members, 1)] = rng.uniform(0.5, 1.5, len(members))
    with pytest.warns(UserWarning, match="4 connected components"):
        labels = spectral_clustering(affinity + affinity.T, n_clusters=4, random_state=0)
    assert_same_partition(labels, components)


@ignore_disconnected_warning
@pytest.mark.parametrize("assign_labels", ASSIGNMENTS)
def test_extra_components_are_not_split_and_largest_are_separated(assign_labels):
    sizes = [5, 30, 1, 28, 4, 1, 29]
    graph = sparse.block_diag([np.ones((size, size)) for size in sizes])
    options = {"n_clusters": 3, "n_init": 1, "assign_labels": assign_labels, "random_state": 0}
    parts = np.split(spectral_clustering(graph, **options), np.cumsum(sizes)[:-1])
    assert all(len(set(part)) == 1 for part in parts)
    assert {parts[i][0] for i in (1, 3, 6)} == {0, 1, 2}


@ignore_disconnected_warning
@pytest.mark.parametrize("assign_labels", ASSIGNMENTS)
@pytest.mark.parametrize("n", [6, pytest.param(300, marks=large)])
def test_graph_without_edges_gets_labels(assign_labels, n):
    for empty in sparse.csr_matrix((n, n)), np.eye(n):
        labels = spectral_clustering(empty, n_clusters=2, n_init=1, assign_labels=assign_labels)
        assert set(labels) <= {0, 1}


@ignore_disconnected_warning
@pytest.mark.parametrize("size", [25, pytest.param(200, marks=large)])
def test_outliers_join_nearest_group(size):
    X, group = make_uniform_blobs(0, [[0, 0], [4, 0]], size, 0.4)
    X = np.vstack([X, [[-9, 0], [-22, 0], [15, 0], [1e4, 0]]])
    labels = SpectralClustering(2, n_init=1, random_state=0).fit_predict(X)
    assert_same_partition(labels[:-1], np.append(group, [0, 0, 1]))


def test_unconverged_fit_warns_and_returns_labels(monkeypatch):
    monkeypatch.setattr(laplacians, "MAX_RESTARTS", 1)
    monkeypatch.setattr(laplacians, "STEPS_PER_RESTART", 1)
    with pytest.warns(ConvergenceWarning, match="residual"):
        labels = spectral_clustering(
            sparse.csr_matrix(make_cycle_graph(200)), n_clusters=3, n_init=1
        )
    assert set(labels) == {0, 1, 2}


@pytest.mark.cpu_only
@pytest.mark.parametrize("n, options", [(6000, {"affinity": "nearest_neighbors"}), (900, {})])
def test_embedding_is_bitwise_identical_across_thread_counts(monkeypatch, n, options):
    X = make_uniform_rows(n, 3)
    embeddings = []
    initial_pools = threadpool_info()
    monkeypatch.setattr(SpectralClustering, "_assign_labels", lambda self, rows, *_: rows)
    try:
        for n_threads in 1, 3:
            gpucluster.set_num_threads(n_threads)
            with threadpool_limits(n_threads):
                embeddings.append(SpectralClustering(40, random_state=0, **options).fit_predict(X))
    finally:
        gpucluster.set_num_threads(None)
    assert_array_equal(*embeddings)
    SpectralClustering(2).fit(X[:20])
    assert threadpool_info()[: len(initial_pools)] == initial_pools


@large
def test_rbf_matrix_is_not_stored(tmp_path):
    """The matrix would take 4.6 GB, and the memory limit is 3 GB."""
    X, group = make_uniform_blobs(0, [[0, 0], [4, 0]], 12_000, 0.3)
    body = "out = dict(labels=cluster.SpectralClustering(2, gamma=0.3).fit(X).labels_)"
    assert_same_partition(run_with_memory_limit(tmp_path, body, X=X)["labels"], group)


@pytest.mark.parametrize("n", [30, pytest.param(300, marks=large)])
def test_unstored_kernel_gives_same_labels(monkeypatch, n):
    model = SpectralClustering(3, affinity="laplacian", assign_labels="cluster_qr", random_state=0)
    labels = model.fit_predict(make_uniform_rows(n))
    monkeypatch.setattr(laplacians, "MAX_STORED_BYTES", 0)
    with warnings.catch_warnings(action="error"):
        assert_array_equal(model.fit_predict(make_uniform_rows(n)), labels)
