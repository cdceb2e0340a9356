"""Each estimator in scikit-learn's tools, in other processes and in threads."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpucluster
from gpucluster.metrics import Silhouette

# A parameter of each estimator, and two values for it.
GRIDS = {
    "AffinityPropagation": ("damping", [0.8, 0.9]),
    "Birch": ("threshold", [0.2, 0.4]),
    "DBSCAN": ("eps", [0.8, 1.0]),
    "HDBSCAN": ("min_cluster_size", [4, 6]),
    "MeanShift": ("bandwidth", [1.0, 1.5]),
}
ESTIMATOR_CLASSES = [
    member
    for member in (getattr(gpucluster.cluster, name) for name in gpucluster.cluster.__all__)
    if isinstance(member, type) and issubclass(member, BaseEstimator)
]
for_each_estimator = pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)


def get_grid(estimator_class):
    return GRIDS.get(estimator_class.__name__, ("n_clusters", [3, 2]))


def make_estimator(estimator_class):
    name, values = get_grid(estimator_class)
    model = estimator_class(**{name: values[0]})
    return model.set_params(random_state=0) if hasattr(model, "random_state") else model


def make_scaled_blobs(n_samples=90):
    X, y = make_blobs(n_samples, 4, centers=3, cluster_std=0.7, random_state=1)
    return StandardScaler().fit_transform(X), y


def fit_labels(estimator_class, n_samples):
    return make_estimator(estimator_class).fit(make_scaled_blobs(n_samples)[0]).labels_


@for_each_estimator
def test_cloned_pipeline_pickles(estimator_class):
    X = make_scaled_blobs()[0] * [1, 10, 100, 1000]
    pipeline = pickle.loads(
        pickle.dumps(clone(make_pipeline(StandardScaler(), make_estimator(estimator_class))).fit(X))
    )
    scaled = StandardScaler().fit_transform(X)
    standalone = make_estimator(estimator_class).fit(scaled)
    assert_array_equal(pipeline[-1].labels_, standalone.labels_)
    for method in "predict", "transform", "fit_predict":
        assert hasattr(pipeline, method) == hasattr(standalone, method)
        if hasattr(standalone, method):
            assert_array_equal(getattr(pipeline, method)(X), getattr(standalone, method)(scaled))


@pytest.mark.cpu_only
@for_each_estimator
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_pipeline_accepts_and_returns_data_frames(estimator_class, library):
    X = make_scaled_blobs()[0]
    module = pytest.importorskip(library)
    frame = module.DataFrame(dict(zip("abcd", X.T, strict=True)))
    pipeline = make_pipeline(StandardScaler(), make_estimator(estimator_class))
    array_pipeline = clone(pipeline).fit(X)
    frame_pipeline = pipeline.set_output(transform=library).fit(frame)
    assert list(frame_pipeline[-1].feature_names_in_) == list("abcd")
    assert_array_equal(frame_pipeline[-1].labels_, array_pipeline[-1].labels_)
    if hasattr(estimator_class, "transform"):
        for actual in frame_pipeline.transform(frame), clone(frame_pipeline).fit_transform(frame):
            assert isinstance(actual, module.DataFrame)
            assert list(actual.columns) == list(frame_pipeline.get_feature_names_out())
            np.testing.assert_allclose(actual.to_numpy(), array_pipeline.transform(X), atol=1e-9)


@pytest.mark.cpu_only
@for_each_estimator
def test_parallel_grid_search_matches_serial(estimator_class):
    name, values = get_grid(estimator_class)
    steps = [make_estimator(estimator_class)]
    if not hasattr(steps[0], "fit_predict"):
        steps.append(make_estimator(gpucluster.KMeans))
    pipeline = make_pipeline(*steps)
    scoring = {"silhouette": Silhouette()}
    if hasattr(pipeline, "predict"):
        scoring["rand"] = "adjusted_rand_score"
    grid = {f"{pipeline.steps[0][0]}__{name}": values}
    search = GridSearchCV(pipeline, grid, scoring=scoring, refit=False, cv=2, error_score="raise")
    serial, parallel = (
        clone(search).set_params(n_jobs=n_jobs).fit(*make_scaled_blobs()).cv_results_
        for n_jobs in (1, 2)
    )
    for score in scoring:
        assert serial[f"mean_test_{score}"].max() > 0.5
        assert_array_equal(parallel[f"mean_test_{score}"], serial[f"mean_test_{score}"])


@pytest.fixture
def three_threads():
    gpucluster.set_num_threads(3)
    yield
    gpucluster.set_num_threads(None)


def get_multithreaded_sample_count(estimator_class):
    return 600 if estimator_class is gpucluster.AffinityPropagation else 3000


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@for_each_estimator
def test_fit_in_forked_child_matches_parent(estimator_class, three_threads):
    arguments = estimator_class, get_multithreaded_sample_count(estimator_class)
    expected = fit_labels(*arguments)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit_labels, arguments).get(300), expected)


@for_each_estimator
def test_concurrent_fits_match_serial_fits(estimator_class, device, three_threads):
    max_samples = 60 if device == "emulator" else get_multithreaded_sample_count(estimator_class)
    sizes = range(max_samples - 3, max_samples)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(fit_labels, [estimator_class] * 3, sizes))
    for actual, n_samples in zip(results, sizes, strict=True):
        assert_array_equal(actual, fit_labels(estimator_class, n_samples))
