"""The results, input formats and input validation of `AffinityPropagation`."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import cluster as sklearn_cluster
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from gpucluster import AffinityPropagation
from gpucluster.cluster import affinity_propagation
from tests.support.datasets import make_data, make_uniform_blobs

X = make_uniform_blobs(23, [[0, 0], [8, 1], [2, 9]], 8, 1.0)[0]
S = -cdist(X, X, "sqeuclidean")
MODEL = AffinityPropagation(convergence_iter=5, random_state=0)


def fit_model(data, **options):
    return clone(MODEL).set_params(**options).fit(data)


def assert_matches_sklearn(data, **options):
    actual = AffinityPropagation(random_state=3, **options).fit(data)
    expected = sklearn_cluster.AffinityPropagation(random_state=3, **options).fit(data)
    assert_array_equal(actual.cluster_centers_indices_, expected.cluster_centers_indices_)
    assert_array_equal(actual.labels_, expected.labels_)
    assert actual.n_iter_ == expected.n_iter_
    assert actual.affinity_matrix_.dtype == expected.affinity_matrix_.dtype
    assert_allclose(actual.affinity_matrix_, expected.affinity_matrix_, rtol=1e-6, atol=1e-9)
    return actual, expected


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fit_and_predict_match_sklearn(convert, dtype):
    data = convert(np.rint(100 * make_data("normal", 45, 3)).astype(dtype))
    actual, expected = assert_matches_sklearn(data)
    assert_array_equal(actual.affinity_matrix_, expected.affinity_matrix_)
    assert sparse.issparse(actual.cluster_centers_) == sparse.issparse(data)
    assert not (actual.cluster_centers_ != expected.cluster_centers_).sum()
    queries = 100 * make_data("normal", 30, 3, dtype)
    for converted in queries, sparse.csr_array(queries):
        assert_array_equal(actual.predict(converted), expected.predict(converted))


@pytest.mark.parametrize(
    "options",
    [
        {"damping": 0.8, "preference": -30},
        {"convergence_iter": 1},
        {"preference": -np.arange(40.0)},
        {"preference": 5.0},
    ],
)
def test_asymmetric_similarities_match_sklearn(options):
    data = make_data("normal", 40, 2)
    similarity = np.random.default_rng(0).random((40, 40)) - cdist(data, data, "sqeuclidean")
    assert_matches_sklearn(similarity, affinity="precomputed", **options)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["grid", "duplicates", "skewed"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cpu_tie_breaking_matches_sklearn(kind, dtype):
    data = make_data(kind, 200, 4)
    similarity = -cdist(data, data, "sqeuclidean").astype(dtype)
    assert_matches_sklearn(similarity, affinity="precomputed")


@pytest.mark.large
def test_high_dimensional_blocks_match_sklearn():
    assert_matches_sklearn(make_data("normal", 700, 50, np.float32))


def test_function_matches_sklearn():
    expected = sklearn_cluster.affinity_propagation(S, random_state=0, return_n_iter=True)
    actual = affinity_propagation(S, random_state=0, return_n_iter=True)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_array_equal(actual_part, expected_part)
    assert len(affinity_propagation(S.tolist(), convergence_iter=2)) == 2


@pytest.mark.parametrize("max_iter", [1, 8])
def test_unconverged_fit_warns_and_labels_match_exemplars(max_iter):
    """An unconverged fit warns, and either has no clusters or labels that match its exemplars."""
    X, _ = make_uniform_blobs(23, [[0, 0], [8, 1], [2, 9]], 15, 1.0)
    model = AffinityPropagation(max_iter=max_iter, convergence_iter=15, random_state=0)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        model.fit(X)
    exemplars = model.cluster_centers_indices_
    assert model.n_iter_ == max_iter
    assert model.cluster_centers_.shape == (len(exemplars), 2)
    assert_array_equal(model.cluster_centers_, X[exemplars])
    nearest = cdist(X, X[exemplars]).argmin(axis=1) if len(exemplars) else np.full(len(X), -1)
    assert_array_equal(model.labels_, nearest)


def test_predict_without_exemplars_returns_minus_one():
    with pytest.warns(ConvergenceWarning, match="all labels are -1"):
        model = fit_model(X, max_iter=1)
    with pytest.warns(ConvergenceWarning, match="any cluster centers"):
        assert_array_equal(model.predict(X[:3]), [-1, -1, -1])


@pytest.mark.parametrize("preference", [None, -5, 5])
@pytest.mark.parametrize("data", [np.ones((1, 2)), np.ones((5, 2)), np.eye(2), np.eye(4)])
def test_equal_similarities_warn_and_match_sklearn(data, preference):
    with pytest.warns(UserWarning, match="mutually equal similarities"):
        assert_matches_sklearn(data, preference=preference)


@pytest.mark.parametrize(
    "dtype, power", [(np.float64, 700), (np.float64, -700), (np.float32, 100), (np.float32, -100)]
)
def test_labels_are_scale_invariant(dtype, power):
    data = np.ldexp(X, power).astype(dtype)
    model = fit_model(data)
    assert_array_equal(model.labels_, fit_model(X).labels_)
    assert_array_equal(model.predict(data), model.labels_)


def test_preference_is_rescaled_with_rows():
    model = fit_model(X * 2.0**400, preference=-(2.0**800))
    baseline = fit_model(X, preference=-1)
    assert_array_equal(model.labels_, baseline.labels_)
    assert_array_equal(model.affinity_matrix_, baseline.affinity_matrix_ * 2.0**800)


@pytest.mark.parametrize("affinity, data", [("euclidean", X), ("precomputed", S)])
def test_input_formats_match_and_are_not_modified(affinity, data):
    data = np.rint(16 * data)
    frame = pytest.importorskip("pandas").DataFrame(data).add_prefix("c")
    matrix = data.copy()
    view = np.asfortranarray(data)
    view.setflags(write=False)
    labels = fit_model(matrix, affinity=affinity, copy=False).labels_
    assert_array_equal(matrix, data)
    for converted in data.tolist(), data.astype(int), data.astype(np.float16), view, frame:
        model = fit_model(converted, affinity=affinity)
        assert_array_equal(model.labels_, labels)
        assert model.n_features_in_ == data.shape[1]
    assert list(model.feature_names_in_) == list(frame.columns)


@pytest.mark.parametrize("affinity, data", [("euclidean", X), ("precomputed", S)])
def test_tensor_input_gives_tensor_output(affinity, data):
    torch = pytest.importorskip("torch")
    model = fit_model(
        torch.tensor(data), affinity=affinity, preference=torch.full((len(X),), -50.0)
    )
    assert_array_equal(model.labels_.numpy(), fit_model(X, preference=-50).labels_)


@pytest.mark.cuda_path
def test_device_arrays_stay_on_device_until_pickled():
    import cupy

    labels = fit_model(X, device="cpu").labels_
    model = fit_model(cupy.asarray(X))
    assert isinstance(model.affinity_matrix_, cupy.ndarray)
    assert_array_equal(model.predict(cupy.asarray(X)).get(), labels)
    unpickled = pickle.loads(pickle.dumps(model)).set_params(device="cpu")
    assert_array_equal(unpickled.predict(X), labels)
    matrix = cupy.asarray(S)
    assert_array_equal(fit_model(matrix, affinity="precomputed").labels_.get(), labels)
    assert_array_equal(matrix.get(), S)


@pytest.mark.cuda_path
def test_cuda_fit_uses_cpu_only_for_noise():
    data = np.concatenate([X, X + 30])
    modules = set()
    fit_model(data)  # compiles the noise generator
    sys.setprofile(lambda frame, *event: modules.add(frame.f_globals.get("__name__")))
    try:
        fit_model(data).predict(data)
    finally:
        sys.setprofile(None)
    assert "gpucluster.backend.cuda.affinity_propagation.messages" in modules
    cpu_modules = {
        name
        for name in modules
        if str(name).startswith(("gpucluster.backend.cpu", "gpucluster.backend.jit"))
    }
    assert cpu_modules <= {"gpucluster.backend.jit.threads"}


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("affinity", ["euclidean", "precomputed"])
def test_peak_memory_is_three_matrices(affinity):
    data = make_data("normal", 2000, 2)
    data = data if affinity == "euclidean" else np.asfortranarray(-cdist(data, data))
    fit_model(data[:100, :100], affinity=affinity)
    tracemalloc.start()
    try:
        fit_model(data, affinity=affinity, max_iter=3)
        assert tracemalloc.get_traced_memory()[1] < 3.1 * 8 * 2000**2
    finally:
        tracemalloc.stop()


def test_oversized_input_raises_memory_error():
    message = r"1,000,000 rows needs 22,351\.7 GiB.*KMeans"
    with pytest.raises(MemoryError, match=message):
        fit_model(np.zeros((10**6, 1)))
    with pytest.raises(MemoryError, match=message):
        fit_model(np.broadcast_to(0.0, (10**6, 10**6)), affinity="precomputed")


@pytest.mark.parametrize(
    "data, options, message",
    [
        (X, {"affinity": "precomputed"}, "must be square"),
        (S[:0, :0], {"affinity": "precomputed"}, "0 sample"),
        (np.where(S < -50, -np.inf, S), {"affinity": "precomputed"}, "infinity"),
        (np.where(S < -50, np.nan, S), {"affinity": "precomputed"}, "NaN"),
        (S * 1e305, {"affinity": "precomputed"}, "too large"),
        (np.where(X > 8, np.nan, X), {}, "NaN"),
        (X, {"preference": [1, 2]}, "one for each of the 24 rows"),
        (X, {"preference": np.full(24, np.nan)}, "preference contains NaN"),
        (X.astype(np.float32), {"preference": -1e60}, "too large"),
        (X, {"damping": 1}, "damping"),
    ],
)
def test_invalid_input_raises(data, options, message):
    with pytest.raises(ValueError, match=message):
        fit_model(data, **options)


def test_precomputed_rejects_sparse_input_and_predict():
    model = fit_model(X).set_params(affinity="precomputed")
    with pytest.raises(TypeError, match="must be dense"):
        model.fit(sparse.csr_array(S))
    with pytest.raises(ValueError, match="precomputed"):
        model.fit(S).predict(S)


def test_progress_bar_requires_verbose(capsys):
    fit_model(X)
    assert capsys.readouterr() == ("", "")
    fit_model(X, verbose=True)
    assert "Affinity propagation: 100%" in capsys.readouterr().err
