"""Data generators and assertions for HDBSCAN."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from gpucluster import HDBSCAN
from tests.support import hdbscan_reference


def make_noisy_blobs(n, d=2, seed=0):
    """Groups of different spreads, with noise between them."""
    rng = np.random.default_rng(seed)
    group = rng.integers(0, 7, n)
    spreads = np.array([0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 4.0])
    return 3 * rng.standard_normal((7, d))[group] + spreads[group, None] * rng.normal(size=(n, d))


def make_rounded_blobs(n, d=2, seed=0):
    return np.round(2 * make_noisy_blobs(n, d, seed))


def assert_hdbscan_matches_reference(
    X, distances, min_cluster_size=4, min_samples=3, alpha=1.0, **options
):
    model = HDBSCAN(
        min_cluster_size, min_samples, alpha=alpha, gen_min_span_tree=True, **options
    ).fit(X)
    graph = hdbscan_reference.compute_mutual_reachability(distances, min_samples, alpha)
    root = hdbscan_reference.build_condensed_tree(graph, min_cluster_size)
    edges = model.minimum_spanning_tree_
    assert_allclose(edges[:, 2], hdbscan_reference.compute_spanning_tree_weights(graph), rtol=1e-12)
    assert_allclose(edges[:, 2], graph[tuple(edges[:, :2].astype(int).T)], rtol=1e-12)
    labels, probabilities, _ = hdbscan_reference.compute_labels(root)
    assert_array_equal(model.labels_, labels)
    assert_allclose(model.probabilities_, probabilities, rtol=1e-12)
    return model, root
