"""Calinski-Harabasz, Davies-Bouldin, and the scorer API that they share with the silhouette."""

import pickle

import numpy as np
import pytest
import sklearn.cluster
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpucluster import KMeans, metrics
from gpucluster.data import blocks
from gpucluster.metrics import calinski_harabasz_score, davies_bouldin_score
from tests.support.datasets import make_data, make_uniform_blobs
from tests.support.reference import compute_davies_bouldin, compute_distances, compute_silhouettes

SCORERS = (metrics.Silhouette, metrics.CalinskiHarabasz, metrics.DaviesBouldin)
FUNCTIONS = (metrics.silhouette_score, calinski_harabasz_score, davies_bouldin_score)


@pytest.mark.kernels
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["normal", "far", "grid", "skewed"])
@pytest.mark.parametrize("d, k", [(1, 2), (9, 60), (60, 5)])
def test_scores_match_float64_reference(d, k, kind, dtype, convert, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ELEMENTS", 1000)
    X = make_data(kind, 200, d, dtype)
    labels = np.random.default_rng(k).integers(0, k, 200)
    labels = np.unique(labels, return_inverse=True)[1]
    X_float64 = X.astype(np.float64)
    expected = sklearn.metrics.calinski_harabasz_score(X_float64, labels)
    assert calinski_harabasz_score(convert(X), labels) == pytest.approx(expected, 1e-9)
    expected = compute_davies_bouldin(X_float64, labels)
    assert davies_bouldin_score(convert(X), labels) == pytest.approx(expected, 1e-9)


@pytest.mark.parametrize("score", FUNCTIONS[1:])
@pytest.mark.parametrize("scale", [2.0**1000, 2.0**-1000])
def test_scores_are_scale_invariant(score, scale):
    X = make_data("normal", 50, 3)
    labels = np.arange(50) % 4
    assert score(X * scale, labels) == score(X, labels)


def test_identical_rows_have_zero_dispersion_despite_rounding():
    X = np.repeat([[0.1], [0.1], [0.7]], [3, 7, 3], axis=0)
    labels = np.repeat([0, 1, 2], [3, 7, 3])
    assert calinski_harabasz_score(X, labels) == 1
    assert davies_bouldin_score(X, labels) == 0
    X = np.array([[0.0], [2], [10], [12], *[[0.1 * 2**100]] * 3])
    assert davies_bouldin_score(X, [0, 0, 1, 1, 2, 2, 2]) == pytest.approx(0.4 / 3)


@pytest.mark.parametrize("center", [0.0, 0.1, 1e6 + 0.3])
def test_concentric_clusters_give_infinite_davies_bouldin(center):
    angles = np.concatenate([np.arange(7) / 7, np.arange(12) / 12]) * 2 * np.pi
    labels = np.repeat(["inner", "outer"], [7, 12])
    X = np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.repeat([1, 3], [7, 12])[:, None]
    with pytest.warns(UndefinedMetricWarning, match="'inner', 'outer'.* share"):
        assert davies_bouldin_score(X + center, labels) == np.inf


@pytest.mark.parametrize("scorer_class, function", list(zip(SCORERS, FUNCTIONS, strict=True)))
def test_scorers_select_n_clusters_in_grid_search(scorer_class, function):
    X, group = make_uniform_blobs(0, [[0, 0], [9, 0], [0, 9], [9, 9]], 30, 1)
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    scorer = pickle.loads(pickle.dumps(scorer_class()))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 4, 6]}, scoring=scorer, cv=2).fit(X)
    assert search.best_params_ == {"kmeans__n_clusters": 4}
    sign = -1 if scorer_class is metrics.DaviesBouldin else 1
    assert search.score(X) == pytest.approx(
        sign * function(StandardScaler().fit_transform(X), group)
    )
    without_predict = sklearn.cluster.AgglomerativeClustering(4).fit(X[::-1])
    assert scorer(without_predict, X) == pytest.approx(sign * function(X, group))


@pytest.mark.parametrize("scorer_class, function", list(zip(SCORERS, FUNCTIONS, strict=True)))
def test_ignore_label_excludes_rows(scorer_class, function):
    X = make_data("normal", 60, 2)
    labels = np.array(["a", "b", "noise"] * 20)
    mask = labels != "noise"
    assert scorer_class(ignore_label="noise").score(X, labels) == function(X[mask], labels[mask])
    assert scorer_class(ignore_label=-1).score(X, labels) == function(X, labels)


@pytest.mark.cuda_path
@pytest.mark.parametrize("score", [*FUNCTIONS, metrics.adjusted_mutual_info_score])
def test_device_arrays_match_host_arrays(score):
    import cupy

    X = make_data("normal", 60, 2)
    labels = np.arange(60) % 3 * -1000
    data = np.arange(60) // 7 if score is metrics.adjusted_mutual_info_score else X
    for device_name in "cuda", "cpu":
        actual = score(cupy.asarray(data), cupy.asarray(labels), device=device_name)
        assert actual == pytest.approx(score(data, labels, device="cpu"), 1e-12)
    assert isinstance(metrics.silhouette_samples(cupy.asarray(X), labels), cupy.ndarray)


@pytest.mark.parametrize("score", FUNCTIONS)
@pytest.mark.parametrize(
    "X, labels, message",
    [
        (np.eye(4), [0, 0, 1], "X has 4 rows and labels has 3"),
        (np.eye(4), [5] * 4, "a single cluster"),
        (np.eye(4), range(4), "its own cluster"),
        (np.eye(4), [0, 0, 1, np.nan], "labels contains NaN"),
        (np.eye(4), np.eye(4), "must be 1D"),
        (np.eye(4) * np.nan, [0, 0, 1, 1], "X contains NaN"),
        (np.arange(4), [0, 0, 1, 1], "2D"),
        (np.eye(4)[:0], [], "0 sample"),
    ],
)
def test_invalid_input_raises(score, X, labels, message):
    with pytest.raises(ValueError, match=message):
        score(X, labels)


def test_silhouette_handles_singletons_and_string_labels():
    """A singleton cluster has silhouette 0, and labels may be strings."""
    X, group = make_uniform_blobs(
        12, [[0, 0], [3, 1], [1, 4], [9, 9], [2, 2]], [12, 9, 2, 1, 1], 1.5
    )
    names = np.array(["pine", "ash", "10", "9", "oak"])[group]
    expected = compute_silhouettes(compute_distances(X, X), group)
    for labels in (group, names, names.astype(object), names.tolist()):
        assert_allclose(metrics.silhouette_samples(X, labels), expected, rtol=0, atol=1e-10)
        assert metrics.silhouette_score(X, labels) == pytest.approx(expected.mean(), abs=1e-10)
    table = [[np.sum((names == s) & (group == g)) for g in range(5)] for s in sorted(set(names))]
    assert_array_equal(metrics.cluster.contingency_matrix(names, group), table)


@pytest.mark.parametrize("scale", [1.0, 2.0**-40], ids=["1", "1e-12"])
def test_davies_bouldin_matches_reference_at_small_scale(scale):
    """Davies-Bouldin is a ratio of lengths, so it is independent of `scale`."""
    X, group = make_uniform_blobs(13, [[0, 0], [4, 1], [1, 5]], 20, 1.5)
    expected = compute_davies_bouldin(X, group)
    assert metrics.davies_bouldin_score(X * scale, group) == pytest.approx(expected, rel=1e-10)
