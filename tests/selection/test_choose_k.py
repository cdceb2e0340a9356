"""`choose_k`: its score table, refinement, silhouette sampling and input validation."""

import numpy as np
import pytest
import sklearn.cluster
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline

from gpucluster import (
    AgglomerativeClustering,
    KMeans,
    MiniBatchKMeans,
    SpectralClustering,
    choose_k,
)
from gpucluster.backend import get_backend
from tests.support.datasets import make_data, make_uniform_blobs
from tests.support.labels import assert_same_partition

X, GROUP = make_uniform_blobs(0, [[1, 9], [9, 1], [9, 9], [-8, 2]], 30, 1)


def test_table_matches_scores_of_each_fit(capsys):
    estimator = KMeans(random_state=1)
    result = choose_k(X, [5, 1, 3, 4, 3], estimator, refine=False)
    table = result.table
    assert "Choosing k: 100%" in capsys.readouterr().err
    assert not hasattr(estimator, "labels_")
    assert table["k"].tolist() == [1, 3, 4, 5]
    assert np.isnan(table["silhouette"][0])
    assert not table["silhouette_error"][1:].any()
    for i, k in enumerate(table["k"][1:], 1):
        model = KMeans(k, random_state=1).fit(X)
        assert table["inertia"][i] == model.inertia_
        assert_array_equal(table["sizes"][i], np.bincount(model.labels_))
        for name in "silhouette", "calinski_harabasz", "davies_bouldin":
            expected = getattr(sklearn.metrics, f"{name}_score")(X, model.labels_)
            assert table[name][i] == pytest.approx(expected)
    assert result.k == result.estimator.n_clusters == 4
    assert_array_equal(result.estimator.predict(X), result.labels)
    assert result.reason.startswith("k=4 has the highest silhouette")
    assert "Davies-Bouldin agrees" in result.reason
    assert "*4" in str(result)
    assert "random rows" not in str(result)


@pytest.mark.parametrize(
    "estimator, convert",
    [
        (None, sparse.csr_array),
        (KMeans(metric="cosine"), np.float32),
        (KMeans(metric="manhattan"), np.ndarray.tolist),
        (MiniBatchKMeans(max_iter=5, compute_labels=False), np.asarray),
        (sklearn.cluster.AgglomerativeClustering(), np.asarray),
        (AgglomerativeClustering(metric="seuclidean", linkage="average"), np.asarray),
        (GaussianMixture(), np.asarray),
    ],
)
def test_supported_estimators_and_inputs_recover_groups(estimator, convert):
    result = choose_k(convert(X), range(3, 6), estimator, verbose=0)
    assert_same_partition(result.labels, GROUP)
    metric = getattr(estimator, "metric", "euclidean")
    expected = sklearn.metrics.silhouette_score(X, GROUP, metric=metric)
    assert result.table["silhouette"][1] == pytest.approx(expected, abs=1e-6)
    assert (np.diff(result.table["inertia"]) < 0).all()


@pytest.mark.large
@pytest.mark.parametrize("seed", range(5))
def test_adjacent_groups_are_counted_for_every_seed(seed):
    centers = 4.5 * np.array([(i, j + i % 2 / 2) for i in range(6) for j in range(5)])
    data = np.repeat(centers, 80, axis=0) + 0.8 * make_data("normal", 2400, 2)
    assert choose_k(data, range(27, 34), random_state=seed, verbose=0).k == 30


def test_refinement_escapes_local_minimum():
    poorly_initialized = KMeans(
        init=lambda *_, random_state: np.array([[1, 8.5], [1, 9.5], [9, 5], [-8, 2]])
    )
    unrefined, refined = (
        choose_k(X, [4], poorly_initialized, refine=flag, verbose=0) for flag in (False, True)
    )
    assert refined.table["inertia"][0] < unrefined.table["inertia"][0] / 5
    assert_same_partition(refined.labels, GROUP)


def test_sampled_silhouette_reports_standard_error():
    data = make_data("normal", 900, 2)
    exact = choose_k(data, [3, 4], refine=False, verbose=0)
    result = choose_k(data, [3, 4], refine=False, silhouette_rows=300, verbose=0)
    values = sklearn.metrics.silhouette_samples(data, result.labels)
    assert result.table["silhouette_rows"].tolist() == [300, 300]
    assert_allclose(result.table["silhouette_error"], values.std() * (2 / 900) ** 0.5, rtol=0.2)
    errors = np.abs(result.table["silhouette"] - exact.table["silhouette"])
    assert ((errors > 0) & (errors < 4 * result.table["silhouette_error"])).all()
    assert "300 random rows against all 900" in str(result)
    assert "end of the range" in result.reason


@pytest.mark.large
def test_large_input_is_sampled_by_default():
    result = choose_k(make_data("normal", 200_000, 20, np.float32), [2], verbose=0)
    assert 1000 <= result.table["silhouette_rows"][0] < 100_000
    assert "clusters overlap" in result.reason


def test_data_is_transferred_once(monkeypatch):
    backend = get_backend(None)
    transferred_shapes = []
    to_device = backend.to_device
    monkeypatch.setattr(
        backend, "to_device", lambda a: (transferred_shapes.append(a.shape), to_device(a))[1]
    )
    choose_k(X, range(2, 6), verbose=0)
    assert transferred_shapes.count(X.shape) == 1


def test_data_frame_keeps_feature_names():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "b"])
    assert choose_k(frame, [4], verbose=0).estimator.feature_names_in_.tolist() == ["a", "b"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "data, ks, options, message",
    [
        (X, 5, {}, "ks must list integers"),
        (X, [], {}, "ks must list integers"),
        (X, [2.5], {}, "ks must list integers"),
        (X, [1], {}, "reach 2"),
        (X, [0, 3], {}, "between 1 and 119"),
        (X, [120], {}, "between 1 and 119"),
        (X * np.nan, [2], {}, "NaN"),
        (X * 0, [2, 3], {}, "single cluster"),
        (X, [2], {"silhouette_rows": 1}, "silhouette_rows"),
        (X, [2], {"estimator": sklearn.cluster.DBSCAN()}, "n_clusters"),
        (X, [2], {"estimator": make_pipeline(KMeans())}, "pipeline"),
        (X, [2], {"estimator": KMeans}, "estimator needs"),
        (X @ X.T, [2], {"estimator": SpectralClustering(affinity="precomputed")}, "need rows"),
        (X @ X.T, [2], {"estimator": AgglomerativeClustering(metric="precomputed")}, "need rows"),
        (X, [2], {"estimator": AgglomerativeClustering(metric=np.dot)}, "must be a name"),
    ],
)
def test_invalid_input_raises(data, ks, options, message):
    with pytest.raises(ValueError, match=message):
        choose_k(data, ks, verbose=0, **options)
