"""Undocumented scikit-learn usage that existing scripts rely on."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.cluster.hierarchy import is_valid_linkage, linkage
from scipy.spatial.distance import cdist, cityblock

from gpucluster import DBSCAN, HDBSCAN
from tests.support.datasets import make_data

X = make_data("normal", 50, 3)


def fit_mst_weights(model, data=X):
    return model.set_params(gen_min_span_tree=True).fit(data).minimum_spanning_tree_[:, 2]


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_slightly_negative_distances_are_treated_as_zero(convert):
    exact = cdist(X[np.arange(50) % 20], X[np.arange(50) % 20], "cityblock")
    rounded = convert(np.where(exact == 0, -2e-16, exact))
    original = rounded.copy()
    model = HDBSCAN(2, metric="precomputed")
    assert_array_equal(
        fit_mst_weights(model, rounded), fit_mst_weights(HDBSCAN(2, metric="precomputed"), exact)
    )
    assert_array_equal(model.predict(rounded), model.labels_)
    assert not (rounded != original).sum()


def test_sklearn_tree_metric_names_and_parameters():
    wrapped = HDBSCAN(metric="pyfunc", metric_params={"func": cityblock})
    assert_allclose(fit_mst_weights(wrapped), fit_mst_weights(HDBSCAN(metric="manhattan")))
    with pytest.raises(ValueError, match="needs a function"):
        HDBSCAN(metric="pyfunc").fit(X)
    by_covariance = DBSCAN(0.4, metric="mahalanobis", metric_params={"V": 4 * np.eye(3)})
    assert_array_equal(by_covariance.fit(X).labels_, DBSCAN(0.8).fit(X).labels_)
    assert by_covariance.labels_.max() >= 0


def test_callable_metric_receives_none_parameter():
    model = DBSCAN(0.8, metric=lambda a, b, w: cityblock(a, b, w), metric_params={"w": None})
    assert_array_equal(model.fit(X).labels_, DBSCAN(0.8, metric="manhattan").fit(X).labels_)


def test_integral_float_is_valid_cluster_size():
    model = HDBSCAN().fit(X)
    assert_array_equal(model.dbscan_clustering(1, 5.0), model.dbscan_clustering(1, 5))


@pytest.mark.parametrize("nan_indices", [[], [0, 7]])
def test_hdbscan_single_linkage_tree_matches_scipy(nan_indices):
    rows = X.copy()
    rows[nan_indices] = np.nan
    table = HDBSCAN(min_samples=1).fit(rows)._single_linkage_tree_
    actual = np.array(table.tolist())
    finite_indices = np.delete(np.arange(50), nan_indices)
    expected = linkage(X[finite_indices])
    n_merges = len(finite_indices) - 1
    expected[:, :2] = np.append(finite_indices, 50 + np.arange(n_merges))[
        expected[:, :2].astype(int)
    ]
    assert_allclose(actual[:n_merges], expected)
    assert is_valid_linkage(actual)
    assert (
        actual[n_merges:].tolist() == [[0, 96, np.inf, 49], [7, 97, np.inf, 50]][: len(nan_indices)]
    )
