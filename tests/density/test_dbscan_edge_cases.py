"""`DBSCAN` with large offsets, distances of exactly `eps`, and dense neighborhoods."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from gpucluster import cluster
from tests.support.labels import assert_same_partition
from tests.support.processes import run_with_memory_limit


def assert_valid_dbscan_labels(model, distances, eps, min_samples):
    """Check DBSCAN's invariants. A border point may have the label of any core neighbor."""
    is_neighbor = distances <= eps
    core = is_neighbor.sum(axis=1) >= min_samples
    labels = np.asarray(model.labels_)
    assert_array_equal(np.sort(model.core_sample_indices_), np.flatnonzero(core))
    assert_array_equal(labels == -1, ~is_neighbor[:, core].any(axis=1))
    _, component = connected_components(sparse.csr_matrix(is_neighbor[core][:, core]))
    assert_same_partition(labels[core], component)
    for i in np.flatnonzero(~core & (labels != -1)):
        assert labels[i] in labels[core & is_neighbor[i]]


@pytest.mark.parametrize("algorithm", ["auto", "brute"])
def test_unix_timestamps_match_reference(algorithm):
    """Neighborhoods depend on the differences between timestamps, not on their offset."""
    gaps = np.random.RandomState(14).choice([0.125, 0.25, 3.0], 90, p=[0.4, 0.35, 0.25])
    seconds = np.cumsum(gaps)[:, None]
    model = cluster.DBSCAN(eps=0.4, min_samples=3, algorithm=algorithm).fit(1.7e9 + seconds)
    assert_valid_dbscan_labels(model, cdist(seconds, seconds), 0.4, 3)


@pytest.mark.parametrize("algorithm", ["auto", "brute", "kd_tree", "ball_tree"])
def test_points_at_exactly_eps_are_neighbors(algorithm):
    """Points exactly eps apart are neighbors; with the next smaller eps they are not."""
    X = np.arange(40)[:, None] * np.array([3.0, 4.0])
    model = cluster.DBSCAN(eps=5.0, min_samples=3, algorithm=algorithm).fit(X)
    assert_array_equal(model.labels_, np.zeros(40))
    assert_array_equal(model.core_sample_indices_, np.arange(1, 39))
    model = cluster.DBSCAN(eps=np.nextafter(5.0, 0), min_samples=3, algorithm=algorithm).fit(X)
    assert_array_equal(model.labels_, np.full(40, -1))


@pytest.mark.large
def test_dense_lattice_fits_in_memory_limit(tmp_path):
    """A million points with over a thousand neighbors each are clustered within 3 GB."""
    X = np.indices((1000, 1000)).reshape(2, -1).T.astype(np.float64)
    side = (X[:, 0] >= 400).astype(int)
    X[:, 0] += 20 * side  # the two sides are now 21 apart
    X = np.vstack([X, [[-50.0, -50.0]]])
    body = "out = dict(labels=cluster.DBSCAN(eps=20.0, min_samples=10).fit(X).labels_)"
    assert_same_partition(run_with_memory_limit(tmp_path, body, X=X)["labels"], np.append(side, -1))
