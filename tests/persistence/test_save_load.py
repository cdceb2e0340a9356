"""Loaded models match the saved ones, for new files and for the version 1 fixtures."""

import copy
import pickle

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

import gpucluster as gc
from gpucluster.backend.host.cf_tree import FeatureTree
from gpucluster.backend.interop import is_on_gpu, is_tensor
from gpucluster.persistence import load_with_extras
from tests.support.saved_models import (
    CASES,
    ESTIMATORS,
    MODEL_DIRECTORY,
    PICKLE_DIRECTORY,
    X_NEW,
    X,
    collect_outputs,
    make_rows,
    to_dense_array,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gpucluster"


def assert_same_state(original, restored, attribute_path="model"):
    """Compare recursively, private attributes included, to detect state that is not saved."""
    if isinstance(original, BaseEstimator):
        assert type(original) is type(restored)
        assert_same_state(vars(original), vars(restored), attribute_path)
    elif isinstance(original, FeatureTree):  # `collect_outputs` compares its renumbered nodes
        assert vars(original).keys() == {"scale", "rows_seen", "tables"}
        assert len(original.tables) == 6 and len(original.tables.state) == 5
        assert (original.scale, original.rows_seen) == (restored.scale, restored.rows_seen)
    elif isinstance(original, np.random.RandomState):
        assert_same_state(
            original.get_state(legacy=False), restored.get_state(legacy=False), attribute_path
        )
    elif isinstance(original, dict):
        assert original.keys() == restored.keys(), (
            f"persistence/_estimators.py does not cover {attribute_path}"
        )
        for key in original:
            assert_same_state(original[key], restored[key], f"{attribute_path}.{key}")
    elif isinstance(original, tuple):
        assert type(original) is type(restored)
        assert_same_state(dict(enumerate(original)), dict(enumerate(restored)), attribute_path)
    else:
        assert is_on_gpu(original) or is_tensor(original) or type(original) is type(restored), (
            attribute_path
        )
        assert_array_equal(
            to_dense_array(restored), to_dense_array(original), attribute_path, strict=True
        )


def assert_same_outputs(original, restored, X_new=X_NEW):
    expected = collect_outputs(original, X_new)
    actual = collect_outputs(restored, X_new)
    assert expected.keys() == actual.keys()
    for name in expected:
        assert_array_equal(actual[name], expected[name], name, strict=True)


def assert_matches_recorded_outputs(model, case):
    actual = collect_outputs(model)
    tolerance = 1e-5 if "Birch-nested" in case else 1e-9
    with np.load(MODEL_DIRECTORY / f"{case}.npz") as expected:
        for name in expected.keys() - {"continued device_"}:
            if expected[name].dtype.kind == "f":
                assert_allclose(actual[name], expected[name], tolerance, 1e-15, err_msg=name)
            else:
                assert_array_equal(actual[name], expected[name], name)


def save_and_load(model, path):
    gc.save(model, path)
    return gc.load(path)


@pytest.mark.cpu_only
def test_every_estimator_has_case_and_fixture():
    classes = [getattr(gc, name) for name in gc.__all__ if name[0].isupper()]
    classes += [getattr(gc.cluster, name) for name in gc.cluster.__all__ if name[0].isupper()]
    assert {cls.__name__ for cls in classes if issubclass(cls, BaseEstimator)} == set(ESTIMATORS)
    assert {file.stem for file in MODEL_DIRECTORY.glob("*.gpucluster")} == set(CASES)


@pytest.mark.cpu_only
@pytest.mark.parametrize("case", CASES)
def test_round_trip_preserves_state_and_outputs(case, path):
    model = CASES[case]()
    loaded = save_and_load(model, path)
    assert_same_state(model, loaded)
    saved_bytes = path.read_bytes()
    gc.save(loaded, path)
    assert path.read_bytes() == saved_bytes
    assert_same_outputs(model, loaded)
    assert_same_outputs(model, save_and_load(model, path))  # with lazily computed state


@pytest.mark.parametrize("case", CASES)
def test_version_1_files_match_recorded_outputs(case):
    model, extras = load_with_extras(MODEL_DIRECTORY / f"{case}.gpucluster")
    assert extras == {"case": case}
    assert_matches_recorded_outputs(model, case)


@pytest.mark.cpu_only
@pytest.mark.parametrize("case", CASES)
def test_released_pickles_match_recorded_outputs(case, path):
    models = pickle.loads((PICKLE_DIRECTORY / f"{case}.pickle").read_bytes())
    saved_model = gc.load(MODEL_DIRECTORY / f"{case}.gpucluster")
    for model in models["fitted"], models["used"]:
        assert model.get_params().keys() == saved_model.get_params().keys()
        assert_matches_recorded_outputs(save_and_load(model, path), case)
        assert_matches_recorded_outputs(model, case)


@pytest.mark.cuda_path
@pytest.mark.parametrize("name", ESTIMATORS)
def test_model_fitted_on_cupy_loads_on_cpu(name, path):
    import cupy

    model = ESTIMATORS[name]().fit(cupy.asarray(X))
    assert_same_state(model, save_and_load(model, path))
    loaded = gc.load(path, device="cpu")
    assert (loaded.device, loaded.device_) == ("cpu", "cuda:0")
    if hasattr(model, "predict"):
        assert_array_equal(loaded.predict(X_NEW), model.predict(X_NEW))


@pytest.mark.cuda_path
def test_device_sparse_input_and_parameters_round_trip(path):
    import cupy

    X_train = pytest.importorskip("cupyx.scipy.sparse").csr_matrix(sparse.csr_matrix(X))
    for model in gc.DBSCAN(0.8).fit(X_train), gc.KMeans(3, init=cupy.asarray(X[:3])).fit(X):
        assert_same_state(model, save_and_load(model, path))


@pytest.mark.cpu_only
@pytest.mark.parametrize("input_type", ["sparse", "pandas", "torch"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_input_type_round_trips(name, input_type, path):
    if input_type == "sparse":
        X_train = sparse.coo_array(X)
        X_new = sparse.csr_matrix(X_NEW)
    elif input_type == "pandas":
        make_frame = pytest.importorskip("pandas").DataFrame
        X_train, X_new = (make_frame(rows, columns=["größe", "$a$", "b"]) for rows in (X, X_NEW))
    else:
        torch = pytest.importorskip("torch")
        X_train, X_new = (torch.tensor(rows, dtype=torch.bfloat16) for rows in (X, X_NEW))
    model = ESTIMATORS[name]()
    if input_type != "sparse" or model.__sklearn_tags__().input_tags.sparse:
        assert_same_outputs(model, save_and_load(model.fit(X_train), path), X_new)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "model, X_train, X_new",
    [
        (gc.HDBSCAN(4, copy=False), X.tolist(), X_NEW),
        (gc.HDBSCAN(4, copy=False), np.asfortranarray(8 * X, ">i2"), 8 * X_NEW),
        (gc.HDBSCAN(40, store_centers="both"), X, X_NEW),
        (gc.HDBSCAN(4, metric="precomputed"), cdist(X, X), cdist(X_NEW, X)),
        (gc.DBSCAN(1, metric="precomputed"), cdist(X, X), cdist(X_NEW, X)),
        (gc.DBSCAN(1e-3), X, X_NEW),
        (gc.MiniBatchKMeans(3, compute_labels=False, max_iter=1, random_state=1), X, X_NEW),
        (
            gc.SpectralClustering(2, affinity="precomputed"),
            sparse.lil_array(cdist(X, X) < 6),
            X_NEW,
        ),
        (gc.FeatureAgglomeration(pooling_func=np.median).set_output(transform="default"), X, X_NEW),
        (gc.Birch(n_clusters=None, threshold=100), X, 1e3 * X_NEW),
        (gc.Birch(threshold=0.05, branching_factor=2), make_rows(2, 300), make_rows(3, 300)),
        (gc.Birch(threshold=0.05, branching_factor=16), make_rows(2, 900), make_rows(3, 900)),
    ],
)
def test_edge_case_fits_round_trip(model, X_train, X_new, path):
    assert_same_outputs(model, save_and_load(model.fit(X_train), path), X_new)


@pytest.mark.cpu_only
def test_parameters_changed_after_fit_round_trip(path):
    birch = gc.Birch(threshold=0.05, branching_factor=24).fit(make_rows(2, 900))
    minibatch = gc.MiniBatchKMeans(5, metric="cosine", random_state=0).fit(X)
    for model in (
        birch.set_params(branching_factor=3, n_clusters=gc.AgglomerativeClustering(2)),
        minibatch.set_params(metric="euclidean", n_clusters=2).fit(X),
        gc.HDBSCAN(4).fit(X).set_params(min_cluster_size=9, metric="cosine"),
    ):
        assert_same_outputs(model, save_and_load(model, path))


@pytest.mark.cpu_only
@pytest.mark.parametrize("bit_generator", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_random_state_resumes_and_stays_shared(bit_generator, path):
    random_state = np.random.RandomState(getattr(np.random, bit_generator)(5))
    random_state.normal()
    model = gc.MiniBatchKMeans(3, random_state=random_state).partial_fit(X)
    loaded = save_and_load(model, path)
    assert_same_outputs(model.partial_fit(X_NEW).fit(X), loaded.partial_fit(X_NEW).fit(X))
    assert loaded.random_state.normal() == random_state.normal()


@pytest.mark.cpu_only
def test_extras_round_trip(path):
    extras = {
        "columns": ["a/b", "", "\udce9", "line\nbreak"],
        "array": {"array": 1, "dict": {"float": "nan"}},
        "numbers": (np.nan, -np.inf, -0.0, 2**70, True, None, np.float32(0.1), np.uint8(3)),
        "a b": np.arange(6).reshape(2, 3).T,
        "a_b": np.zeros((0, 2), np.float16),
    }
    model = CASES["KMeans"]()
    gc.save(model, path, extras=extras)
    assert_same_state(extras, load_with_extras(path)[1])
    gc.save(model, str(path))
    assert load_with_extras(str(path))[1] == {}
    with np.load(path) as archive:
        assert_array_equal(archive["cluster_centers_"], model.cluster_centers_)


@pytest.mark.cpu_only
def test_cache_directory_is_not_saved(path, tmp_path):
    model = gc.AgglomerativeClustering(memory=str(tmp_path / "cache")).fit(X)
    assert save_and_load(model, path).memory is None


class KMeansSubclass(gc.KMeans):
    pass


def make_modified_model(**attributes):
    model = copy.copy(CASES["KMeans"]())
    vars(model).update(attributes)
    return model


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "make_model, extras, message",
    [
        (lambda: gc.DBSCAN(metric=lambda a, b: 1.0).fit(X), None, "metric is a function"),
        (lambda: gc.Birch(n_clusters=sklearn.cluster.KMeans(2)).fit(X), None, "got sklearn"),
        (lambda: sklearn.cluster.KMeans(2).fit(X), None, "gpucluster's own"),
        (lambda: KMeansSubclass(2).fit(X), None, "KMeansSubclass"),
        (lambda: make_modified_model(names=["a"]), None, "names was added"),
        (
            lambda: make_modified_model(cluster_centers_=np.eye(2)),
            None,
            "cluster_centers_ does not match",
        ),
        (lambda: make_modified_model(n_clusters=0), None, "n_clusters"),
        (make_modified_model, {"when": {1, 2}}, "extras/when is of the type set"),
        (make_modified_model, {"names": {1: "a"}}, "extras/names has the key 1"),
        (make_modified_model, {"z": np.array([1j])}, "complex128"),
        (make_modified_model, ["a"], "must be a dict"),
    ],
)
def test_unserializable_value_raises_and_keeps_old_file(make_model, extras, message, path):
    path.write_text("old")
    with pytest.raises(ValueError, match=message):
        gc.save(make_model(), path, extras=extras)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.cpu_only
def test_unfitted_model_raises(path):
    with pytest.raises(NotFittedError):
        gc.save(gc.KMeans(), path)
