"""Warnings have the same category and message prefix as those of scikit-learn and SciPy."""

import warnings

import numpy as np
import pytest
import sklearn.cluster
import sklearn.metrics
from scipy import sparse
from scipy.cluster.hierarchy import ClusterWarning
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning

import gpucluster
from gpucluster import cluster
from tests.support.datasets import make_data

X = make_data("normal", 12, 2)
DISTANCES = cdist(X, X)
TWO_CLIQUES = np.kron(np.eye(2), np.ones((6, 6)))

# Message prefix -> (category, function that triggers the warning in the given library).
CASES = {
    "Explicit initial center position passed": (
        RuntimeWarning,
        lambda library: library.cluster.KMeans(2, init=X[:2], n_init=3).fit(X),
    ),
    "Number of distinct clusters": (
        ConvergenceWarning,
        lambda library: library.cluster.KMeans(2).fit(np.ones((4, 2))),
    ),
    "init_size=2 should be larger than n_clusters=3": (
        RuntimeWarning,
        lambda library: library.cluster.MiniBatchKMeans(3, init_size=2, max_iter=1).fit(X),
    ),
    "Binning data failed": (
        UserWarning,
        lambda library: library.cluster.MeanShift(bandwidth=1e-3, bin_seeding=True).fit(X),
    ),
    "All samples have mutually equal similarities": (
        UserWarning,
        lambda library: library.cluster.AffinityPropagation().fit(np.ones((4, 2))),
    ),
    "Affinity propagation did not converge": (
        ConvergenceWarning,
        lambda library: library.cluster.AffinityPropagation(max_iter=1, random_state=0).fit(X),
    ),
    "This model does not have any cluster centers": (
        ConvergenceWarning,
        lambda library: (
            library.cluster.AffinityPropagation(max_iter=1, preference=-1e3).fit(X).predict(X)
        ),
    ),
    "the number of connected components of the connectivity matrix": (
        UserWarning,
        lambda library: library.cluster.ward_tree(X, connectivity=sparse.csr_array(TWO_CLIQUES)),
    ),
    "Partial build of the tree": (
        UserWarning,
        lambda library: library.cluster.ward_tree(X, n_clusters=2),
    ),
    "The symmetric non-negative hollow observation matrix": (
        ClusterWarning,
        lambda library: library.cluster.AgglomerativeClustering().fit(DISTANCES),
    ),
    "The minimum spanning tree contains edge weights": (
        UserWarning,
        lambda library: library.cluster.HDBSCAN(metric="precomputed", copy=True).fit(
            np.where(TWO_CLIQUES, DISTANCES, np.inf)
        ),
    ),
    "Parameter p is found in metric_params": (
        SyntaxWarning,
        lambda library: library.cluster.DBSCAN(metric="minkowski", p=1, metric_params={"p": 2}).fit(
            X
        ),
    ),
    "Graph is not fully connected": (
        UserWarning,
        lambda library: library.cluster.spectral_clustering(TWO_CLIQUES, n_clusters=2),
    ),
    "Array is not symmetric": (
        UserWarning,
        lambda library: library.cluster.spectral_clustering(np.triu(DISTANCES), n_clusters=2),
    ),
    "Clustering metrics expects discrete values": (
        UserWarning,
        lambda library: library.metrics.adjusted_rand_score(X[:, 0], X[:, 1]),
    ),
    "Data was converted to boolean for metric jaccard": (
        DataConversionWarning,
        lambda library: library.metrics.pairwise_distances(X, metric="jaccard"),
    ),
}


def record_warnings(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments)
    return [(warning.category, str(warning.message)) for warning in caught]


@pytest.mark.cpu_only
@pytest.mark.parametrize("prefix", CASES)
def test_warning_has_category_and_prefix_of_sklearn(prefix):
    expected_category, call = CASES[prefix]
    for library in sklearn, gpucluster:
        caught = record_warnings(call, library)
        categories = {category for category, message in caught if message.startswith(prefix)}
        assert categories == {expected_category}, (library.__name__, caught)


@pytest.mark.parametrize(
    "fit",
    [
        cluster.linkage,
        cluster.ward_tree,
        cluster.AgglomerativeClustering(linkage="average", metric="manhattan").fit,
        cluster.FeatureAgglomeration().fit,
    ],
    ids=["linkage", "ward_tree", "average", "features"],
)
def test_distance_matrix_passed_as_rows_warns(fit):
    unit_rows = (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32)
    for distances in DISTANCES, 1e-30 * DISTANCES, 1 - unit_rows @ unit_rows.T:
        with pytest.warns(ClusterWarning, match="uncondensed distance matrix"):
            fit(distances)


@pytest.mark.filterwarnings("error")
def test_other_square_input_does_not_warn():
    cluster.linkage(DISTANCES, metric="precomputed")
    for rows in np.triu(DISTANCES), -DISTANCES, DISTANCES + 1, 1e-30 * (DISTANCES + 1):
        cluster.linkage(rows)


def make_separated_groups(group_count, group_size):
    """Under `gamma=1`, affinities between the groups are positive but below 1e-30."""
    offsets = 10.0 * np.arange(group_count).repeat(group_size)
    return 0.1 * make_data("normal", len(offsets), 2) + offsets[:, None] * [1, 0]


@pytest.mark.parametrize("group_size", [8, pytest.param(100, marks=pytest.mark.large)])
@pytest.mark.parametrize("group_count", [3, 12])
def test_numerically_disconnected_graph_warns_if_clusters_are_arbitrary(group_count, group_size):
    rows = make_separated_groups(group_count, group_size)
    options = {"assign_labels": "cluster_qr", "random_state": 0}
    with pytest.warns(UserWarning, match="Graph is not fully connected within rounding"):
        cluster.SpectralClustering(2, **options).fit(rows)
    assert not record_warnings(cluster.SpectralClustering(group_count, **options).fit, rows)
