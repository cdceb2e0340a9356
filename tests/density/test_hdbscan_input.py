"""The input formats, input validation and third-party call sequences of `HDBSCAN`."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import kneighbors_graph

from gpucluster import HDBSCAN
from tests.support.hdbscan import (
    assert_hdbscan_matches_reference,
    make_noisy_blobs,
    make_rounded_blobs,
)

X = make_noisy_blobs(70)
DISTANCES = cdist(X, X)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        np.int16,
        np.float16,
        sparse.csr_array,
        sparse.lil_matrix,
    ],
)
def test_input_formats_match_dense_array(convert):
    rows = make_rounded_blobs(70)
    baseline, model = (HDBSCAN(store_centers="both").fit(array) for array in (rows, convert(rows)))
    for name in "labels_", "probabilities_", "centroids_", "medoids_", "condensed_tree_":
        assert_array_equal(getattr(model, name), getattr(baseline, name))
    assert_array_equal(model.predict(convert(rows)), baseline.labels_)
    assert_array_equal(model.predict(rows), baseline.labels_)


@pytest.mark.parametrize("metric", ["seuclidean", "infinity", lambda x, y: np.abs(x - y).sum()])
def test_other_metrics_match_reference(metric):
    options = {"V": X.var(axis=0, ddof=1)} if metric == "seuclidean" else {}
    distances = cdist(X, X, "chebyshev" if metric == "infinity" else metric, **options)
    model, _ = assert_hdbscan_matches_reference(X, distances, metric=metric)
    assert_array_equal(model.predict(X[:20]), model.labels_[:20])


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_precomputed_distances_match_reference(convert):
    matrix = convert(DISTANCES)
    model, _ = assert_hdbscan_matches_reference(matrix, DISTANCES, metric="precomputed", copy=False)
    assert_array_equal(sparse.csr_array(matrix).toarray(), DISTANCES)
    queries = np.vstack([X, make_noisy_blobs(30, seed=1)])
    assert_array_equal(model.predict(cdist(queries, X)), HDBSCAN(4, 3).fit(X).predict(queries))


def test_negative_zero_distance_equals_zero():
    distances = cdist(*[make_rounded_blobs(70)] * 2)
    assert_hdbscan_matches_reference(
        np.where(distances, distances, -0.0), distances, 2, 1, metric="precomputed"
    )


def test_disconnected_graph_warns_and_matches_reference():
    rows = np.vstack([X, X[:30] + 100])
    graph = kneighbors_graph(rows, 4, mode="distance").tolil()
    graph[7] = 0
    graph[:, 7] = 0
    stored_distances = graph.maximum(graph.T).toarray()
    distances = np.where(stored_distances > 0, stored_distances, np.inf)
    np.fill_diagonal(distances, 0)
    for matrix in graph, distances:
        with pytest.warns(UserWarning, match="components with no finite edge between them"):
            model, _ = assert_hdbscan_matches_reference(matrix, distances, metric="precomputed")
    assert_array_equal(model.predict(sparse.csr_array((2, 100))), -1)
    options = {"metric": "precomputed", "metric_params": {"max_distance": 50}}
    assert_hdbscan_matches_reference(graph, np.minimum(distances, 50), **options)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_non_finite_rows_get_outlier_labels(convert):
    non_finite_rows = [[np.inf, 0], [np.nan, 1], [np.inf, -np.inf], [-np.inf, np.nan]]
    rows = np.insert(X, [0, 9, 9, 70], non_finite_rows, axis=0)
    outlier_labels = [-2, -3, -2, -3]
    is_finite = np.isfinite(rows).all(axis=1)
    options = {"store_centers": "both", "gen_min_span_tree": True}
    model = HDBSCAN(**options).fit(convert(rows))
    finite_model = HDBSCAN(**options).fit(X)
    for labels, expected in [
        (model.labels_, finite_model.labels_),
        (model.predict(convert(rows)), finite_model.labels_),
        (model.cut(9), finite_model.cut(9)),
        (model.dbscan_clustering(1.0), finite_model.dbscan_clustering(1.0)),
    ]:
        assert_array_equal(labels[is_finite], expected)
        assert_array_equal(labels[~is_finite], outlier_labels)
    assert_array_equal(model.predict(convert(non_finite_rows)), outlier_labels)
    assert_array_equal(model.probabilities_[~is_finite], [0, np.nan, 0, np.nan])
    assert_array_equal(model.medoids_, finite_model.medoids_)
    assert_allclose(model.centroids_, finite_model.centroids_)
    children = model.condensed_tree_["child"]
    assert_array_equal(np.sort(children[children < len(rows)]), np.flatnonzero(is_finite))
    assert_array_equal(np.unique(model.minimum_spanning_tree_[:, :2]), np.flatnonzero(is_finite))


def test_predict_ignores_mutated_input_labels_and_parameters():
    rows = X.copy()
    model = HDBSCAN().fit(rows)
    labels = model.labels_.copy()
    rows[:] = 0
    model.labels_[:] = 0
    assert_array_equal(model.set_params(metric="cosine", min_samples=30).predict(X), labels)


def test_refit_removes_stale_attributes():
    model = HDBSCAN(store_centers="both", gen_min_span_tree=True).fit(X)
    previous_tree = model.condensed_tree_
    model.set_params(store_centers=None, gen_min_span_tree=False).fit(X[:40])
    assert len(model.condensed_tree_) < len(previous_tree)
    assert not {"centroids_", "medoids_", "minimum_spanning_tree_"} & set(vars(model))


@pytest.mark.cuda_path
@pytest.mark.parametrize("input_format", ["dense", "sparse"])
@pytest.mark.parametrize("copy", [True, False])
def test_device_results_stay_on_device_until_pickled(input_format, copy):
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    rows = (
        make_rounded_blobs(70)
        if input_format == "dense"
        else sparse.csr_matrix(make_rounded_blobs(70))
    )
    matrix = cupy.asarray(rows) if input_format == "dense" else csr_matrix(rows)
    options = {"store_centers": "both", "gen_min_span_tree": True, "copy": copy}
    model = HDBSCAN(**options).fit(matrix)
    cpu_model = HDBSCAN(device="cpu", **options).fit(rows)
    for name in "labels_", "probabilities_", "centroids_", "medoids_":
        assert_array_equal(getattr(model, name).get(), getattr(cpu_model, name))
    for name in "condensed_tree_", "minimum_spanning_tree_":
        assert_array_equal(getattr(model, name), getattr(cpu_model, name))
    assert_array_equal(model.cut().get(), model.predict(matrix).get())
    unpickled = pickle.loads(pickle.dumps(model)).set_params(device="cpu")
    assert_array_equal(unpickled.predict(X), cpu_model.set_params(device="cuda").predict(X))


@pytest.mark.emulator_only
def test_fit_on_host_input_releases_device_memory():
    import cupy

    def count_device_bytes():
        return sum(array.nbytes for array in gc.get_objects() if type(array) is cupy.ndarray)

    HDBSCAN(store_centers="both").fit(X).predict(X)
    gc.collect()
    gc.disable()  # a reference cycle would retain device memory until the next collection
    try:
        initial_bytes = count_device_bytes()
        model = HDBSCAN(store_centers="both").fit(make_rounded_blobs(70))
        model.predict(X)
        model.predict(X[:2])
        assert count_device_bytes() <= initial_bytes
    finally:
        gc.enable()


def test_tensor_input_gives_tensor_output(device):
    torch = pytest.importorskip("torch")
    rows = torch.tensor(
        make_rounded_blobs(70), dtype=torch.bfloat16, device=device.replace("emulator", "cpu")
    )
    model = HDBSCAN().fit(rows)
    for labels in model.labels_, model.predict(rows), model.cut():
        assert labels.device == rows.device
        assert_array_equal(labels.cpu().numpy(), HDBSCAN().fit_predict(make_rounded_blobs(70)))


def test_bertopic_call_sequence_is_supported():
    pandas = pytest.importorskip("pandas")
    model = HDBSCAN(
        min_cluster_size=6,
        metric="euclidean",
        cluster_selection_method="eom",
        prediction_data=True,
        gen_min_span_tree=True,
    )
    assert "cuml" not in str(type(model)).lower()  # BERTopic would call cuML's functions
    embeddings = make_noisy_blobs(90, 5).astype(np.float32)
    model.fit(embeddings, y=np.arange(90) % 2)
    documents = pandas.DataFrame({"Topic": model.labels_})
    assert model.probabilities_.shape == (90,)
    topics = {label: label for label in documents.Topic.value_counts().index}
    assert set(topics) - {-1} == set(range(model.labels_.max() + 1)) != set()
    loaded = pickle.loads(pickle.dumps(model))
    assert [topics[label] for label in loaded.predict(embeddings)] == documents.Topic.tolist()
    assert loaded.predict(embeddings[:1]).shape == (1,)


def test_progress_bars_require_verbose(capsys):
    pytest.importorskip("tqdm")
    HDBSCAN().fit(X)
    assert capsys.readouterr() == ("", "")
    HDBSCAN(verbose=1).fit(X)
    stderr = capsys.readouterr().err
    assert "Core distances: 100%" in stderr and "Spanning tree: 100%" in stderr


@pytest.mark.cpu_only
def test_memory_does_not_grow_with_min_samples():
    rows = make_noisy_blobs(6000)
    peaks = []
    HDBSCAN(5, 2000).fit(rows).predict(rows[:50])  # exclude compilation from the peaks
    for min_samples in 5, 2000:
        tracemalloc.start()
        try:
            HDBSCAN(5, min_samples).fit(rows).predict(rows)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] - peaks[0] < 6000 * 2000  # less than one byte per neighbor


@pytest.mark.parametrize(
    "rows, options, message",
    [
        (X[:1], {"min_samples": 1}, "at least 2 rows"),
        (X * np.nan, {}, "2 rows without NaN or infinity"),
        (X[:4], {}, r"min_samples=5 \(taken from min_cluster_size\) exceeds the 4 rows"),
        (X[:, 0], {}, "Expected 2D array"),
        (X, {"min_cluster_size": 1}, "min_cluster_size"),
        (X, {"alpha": 0}, "alpha"),
        (X, {"alpha": 1e200}, "alpha=1e.200 is too large"),
        (X, {"cluster_selection_epsilon": np.nan}, "cluster_selection_epsilon"),
        (X, {"metric": "nearness"}, "metric"),
        (X, {"metric_params": {"q": 1}}, "no option named q"),
        (X * 10, {"metric": "haversine"}, "degrees"),
        (X, {"metric": "precomputed"}, "square"),
        (-DISTANCES, {"metric": "precomputed"}, "Negative"),
        (DISTANCES * np.nan, {"metric": "precomputed"}, "NaN"),
        (DISTANCES, {"metric": "precomputed", "store_centers": "medoid"}, "store_centers"),
        (DISTANCES, {"metric": "precomputed", "metric_params": {"max_distance": -1}}, "max_dist"),
    ],
)
def test_invalid_input_raises_and_leaves_model_unfitted(rows, options, message):
    model = HDBSCAN(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(rows)
    assert vars(model) == vars(HDBSCAN(**options))
    for call in model.cut, lambda: model.condensed_tree_, lambda: model.dbscan_clustering(1):
        with pytest.raises(NotFittedError):
            call()


def test_invalid_method_arguments_raise():
    model = HDBSCAN().fit(X)
    for call, message in [
        (lambda: model.cut(1), "min_cluster_size"),
        (lambda: model.cut(min_samples=3), "cannot change min_samples"),
        (lambda: model.dbscan_clustering(np.nan), "cut_distance"),
        (lambda: model.dbscan_clustering(1.0, 0), "min_cluster_size"),
        (lambda: model.predict(np.eye(3)), "expecting 2 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
