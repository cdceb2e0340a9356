"""The affinities, input formats, input validation and scikit-learn API of `SpectralClustering`."""

import pickle

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph

from gpucluster import SpectralClustering
from tests.support.datasets import make_uniform_blobs
from tests.support.labels import assert_same_partition

X, GROUP = make_uniform_blobs(0, [[4, 1, 1], [1, 4, 1], [1, 1, 4]], 12, 0.3)
X = np.abs(X)
DISTANCES = cdist(X, X)
AFFINITY = np.exp(-DISTANCES)
BASE_OPTIONS = {"n_clusters": 3, "assign_labels": "cluster_qr"}


def fit_model(data, **options):
    return SpectralClustering(**BASE_OPTIONS | options).fit(data)


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def assert_matches_sklearn(data, **options):
    actual = fit_model(data, **options)
    expected = sklearn.cluster.SpectralClustering(**BASE_OPTIONS, **options).fit(data)
    assert sparse.issparse(actual.affinity_matrix_) == sparse.issparse(expected.affinity_matrix_)
    assert_allclose(
        to_dense(actual.affinity_matrix_), to_dense(expected.affinity_matrix_), rtol=1e-8
    )
    assert_same_partition(actual.labels_, expected.labels_)


@pytest.mark.parametrize(
    "affinity", ["rbf", "laplacian", "cosine", "linear", "poly", "sigmoid", "nearest_neighbors"]
)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_affinities_match_sklearn(affinity, convert):
    options = {"gamma": 0.05, "degree": 2.5, "coef0": 0.1, "n_neighbors": 14}
    assert_matches_sklearn(convert(X), affinity=affinity, **options)


def test_chi2_and_callable_affinities_match_sklearn():
    assert_matches_sklearn(X * (X > 0.8), affinity="chi2", gamma=0.5)

    def compute_overlap(x, y, power):
        return np.minimum(x, y).sum() ** power

    assert_matches_sklearn(X, affinity=compute_overlap, kernel_params={"power": 3})
    labels = fit_model(sparse.csr_matrix(X), affinity=lambda x, y: x.multiply(y).sum()).labels_
    assert_same_partition(labels, GROUP)


def test_precomputed_neighbors_match_sklearn():
    options = {"affinity": "precomputed_nearest_neighbors", "n_neighbors": 14}
    assert_matches_sklearn(DISTANCES, **options)
    assert_matches_sklearn(kneighbors_graph(X, 20, mode="distance"), **options)


def test_precomputed_formats_match_and_are_not_modified():
    int64_indexed = sparse.csr_array(AFFINITY)
    int64_indexed.indices = int64_indexed.indices.astype(np.int64)
    int64_indexed.indptr = int64_indexed.indptr.astype(np.int64)
    extreme_diagonal = AFFINITY - np.diag(np.linspace(-1e30, 5, len(X)))
    counts = (1000 * AFFINITY).astype(np.int32)
    for matrix in (
        int64_indexed,
        sparse.coo_matrix(extreme_diagonal),
        extreme_diagonal,
        counts,
        AFFINITY.astype("f"),
    ):
        original = to_dense(matrix).copy()
        model = fit_model(matrix, affinity="precomputed")
        assert_same_partition(model.labels_, GROUP)
        assert_array_equal(to_dense(matrix), original)
        assert_array_equal(to_dense(model.affinity_matrix_), original)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_asymmetric_affinity_warns_and_is_averaged(convert):
    with pytest.warns(UserWarning, match="not symmetric"):
        model = fit_model(convert(np.triu(AFFINITY)), affinity="precomputed")
    assert_array_equal(model.labels_, fit_model(AFFINITY / 2, affinity="precomputed").labels_)


def test_input_formats_give_same_partition():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=[*"abc"])
    view = np.asfortranarray(X)
    view.setflags(write=False)
    for data in X.tolist(), view, X.astype(np.float16), X + 1e9, frame:
        model = fit_model(data, gamma=0.3)
        assert_same_partition(model.labels_, GROUP)
    assert list(model.feature_names_in_) == [*"abc"]


def test_lazy_affinity_matrix_uses_fitted_rows_and_parameters():
    rows = X.copy()
    assert not hasattr(SpectralClustering(), "affinity_matrix_")
    model = fit_model(rows, gamma=0.3).set_params(gamma=9)
    rows[:] = 0
    model._repr_html_()
    assert len(pickle.dumps(model)) < AFFINITY.nbytes / 2
    for fitted_model in pickle.loads(pickle.dumps(model)), model, model:
        assert_allclose(fitted_model.affinity_matrix_, np.exp(-0.3 * DISTANCES**2))


@pytest.mark.cuda_path
def test_device_arrays_stay_on_device_until_pickled():
    import cupy

    model = fit_model(cupy.asarray(X), gamma=0.3, assign_labels="kmeans", n_init=1)
    unpickled = pickle.loads(pickle.dumps(model))
    assert_same_partition(model.labels_.get(), GROUP)
    assert_allclose(
        model.affinity_matrix_.get(), unpickled.set_params(device="cpu").affinity_matrix_
    )
    model = fit_model(cupy.asarray(X), affinity="nearest_neighbors", n_neighbors=14)
    assert_array_equal(model.affinity_matrix_.get().diagonal(), 1)


@pytest.mark.cpu_only
def test_tensor_input_gives_tensor_output():
    torch = pytest.importorskip("torch")
    model = fit_model(torch.tensor(X), gamma=0.3)
    assert_same_partition(model.labels_.numpy(), GROUP)
    assert_allclose(model.affinity_matrix_.numpy(), np.exp(-0.3 * DISTANCES**2))


def test_n_clusters_can_be_one_or_n_samples():
    assert sorted(fit_model(X[::9], n_clusters=4, gamma=0.1).labels_) == [0, 1, 2, 3]
    assert not fit_model(X, n_clusters=1, assign_labels="discretize").labels_.any()


def test_square_features_warn():
    with pytest.warns(UserWarning, match="precomputed"):
        fit_model(AFFINITY)


@pytest.mark.parametrize(
    "data, options, message",
    [
        (X, {"affinity": "precomputed"}, "square"),
        (X, {"affinity": "precomputed_nearest_neighbors"}, "square"),
        (AFFINITY - 0.1, {"affinity": "precomputed"}, "Negative"),
        (sparse.csr_matrix(-AFFINITY), {"affinity": "precomputed"}, "Negative"),
        (AFFINITY * np.nan, {"affinity": "precomputed"}, "NaN"),
        (AFFINITY * 1e308, {"affinity": "precomputed"}, "overflow"),
        (X * np.inf, {}, "infinity"),
        (X - 2, {"affinity": "linear"}, "Negative"),
        (X, {"affinity": "additive_chi2"}, "Negative"),
        (X - 2, {"affinity": "chi2"}, "negative values"),
        (sparse.csr_matrix(X), {"affinity": "chi2"}, "dense"),
        (X, {"affinity": "poly", "degree": 1000}, "infinity"),
        (X, {"affinity": lambda x, y: np.nan}, "NaN"),
        (X, {"affinity": "nearest_neighbors", "n_neighbors": 99}, "n_neighbors"),
        (kneighbors_graph(X, 3), {"affinity": "precomputed_nearest_neighbors"}, "fewer"),
        (X, {"n_clusters": 99}, "too few rows"),
        (X, {"n_components": 99}, "too few rows"),
        (X[:1], {"n_clusters": 1}, "1 sample"),
        (X, {"eigen_solver": "qr"}, "eigen_solver"),
    ],
)
def test_invalid_input_raises(data, options, message):
    model = SpectralClustering(**BASE_OPTIONS | options)
    with pytest.raises(ValueError, match=message):
        model.fit(data)
    assert not hasattr(model, "affinity_matrix_")


@pytest.mark.cpu_only
def test_too_many_eigenvectors_raise_memory_error():
    with pytest.raises(MemoryError, match="GiB"):
        fit_model(np.zeros((10**6, 1)), n_clusters=10**5)
