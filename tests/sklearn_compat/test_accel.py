"""`patch_sklearn`: replaced names, dependent estimators, pickles and joblib workers."""

import pickle
import sys
from importlib import import_module

import joblib
import numpy as np
import pytest
import sklearn.cluster
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.covariance import EmpiricalCovariance
from sklearn.datasets import make_blobs
from sklearn.feature_selection import mutual_info_classif
from sklearn.impute import KNNImputer
from sklearn.manifold import TSNE, trustworthiness
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestCentroid, NearestNeighbors
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer

import gpucluster
from gpucluster import patch_sklearn, unpatch_sklearn
from tests.support.processes import run_python

pytestmark = pytest.mark.cpu_only

X, y = make_blobs(60, 3, centers=3, cluster_std=0.5, random_state=1)
X_WITH_NAN = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)


@pytest.fixture(autouse=True)
def restore_sklearn():
    yield
    unpatch_sklearn()


def get_sklearn_bindings():
    """Return `{(module name, attribute name): value}` for the loaded scikit-learn modules."""
    modules = {name: m for name, m in sys.modules.items() if name.startswith("sklearn.")}
    return {(name, key): value for name, m in modules.items() for key, value in vars(m).items()}


def test_every_shared_name_is_replaced_and_restored():
    import_module("gpucluster.cluster"), import_module("gpucluster.metrics")
    before = get_sklearn_bindings()
    replaced = set()
    for _ in range(2):
        patch_sklearn()
    for path in "cluster", "metrics", "metrics.cluster", "metrics.pairwise":
        sklearn_module, gpucluster_module = (
            import_module(f"{library}.{path}") for library in ("sklearn", "gpucluster")
        )
        for name in getattr(gpucluster_module, "__all__", gpucluster.metrics.__all__):
            assert hasattr(sklearn_module, name) == ((sklearn_module.__name__, name) in before)
            if hasattr(sklearn_module, name):
                assert getattr(sklearn_module, name) is getattr(gpucluster_module, name)
                replaced.add(name)
    assert {"HDBSCAN", "ward_tree", "contingency_matrix", "pairwise_distances"} < replaced
    for _ in range(2):
        unpatch_sklearn()
    after = get_sklearn_bindings()
    assert all(after[key] is value for key, value in before.items())
    assert sklearn.metrics.pairwise_distances.__module__ == "sklearn.metrics.pairwise"


def test_patch_is_independent_of_import_order():
    program = """
import gpucluster, sklearn.manifold._t_sne as early
def print_libraries():
    print(*(f.__module__.split(".")[0] for f in (early.pairwise_distances, late.kmeans_plusplus)))
gpucluster.patch_sklearn()
import sys; assert "sklearn.mixture" not in sys.modules
import sklearn.mixture._base as late
print_libraries(); gpucluster.unpatch_sklearn(); print_libraries()
"""
    result = run_python("-c", program)
    assert result.stdout.split() == ["gpucluster"] * 2 + ["sklearn"] * 2, result.stderr


def make_neighbor_query(metric, **options):
    model = NearestNeighbors(algorithm="brute", metric=metric, **options)
    return lambda: model.fit(X).kneighbors()[0]


DEPENDENT_CALLS = {
    "bins": lambda: KBinsDiscretizer(3, encode="ordinal", strategy="kmeans").fit_transform(X),
    "mixture": lambda: GaussianMixture(3, random_state=0).fit(X).means_,
    "seeded": lambda: GaussianMixture(3, init_params="k-means++", random_state=0).fit(X).means_,
    "bisecting": lambda: sklearn.cluster.BisectingKMeans(3, random_state=0).fit(X).labels_,
    "biclusters": lambda: sklearn.cluster.SpectralBiclustering(2, random_state=0).fit(X).rows_,
    "optics": lambda: sklearn.cluster.OPTICS(metric="correlation").fit(X).core_distances_,
    "t-sne": lambda: (
        trustworthiness(X, TSNE(metric="canberra", max_iter=300).fit_transform(X)) > 0.8
    ),
    "imputer": lambda: KNNImputer().fit_transform(X_WITH_NAN),
    "covariance": lambda: EmpiricalCovariance().fit(X).mahalanobis(X),
    "centroids": lambda: NearestCentroid().fit(X, y).decision_function(X),
    "information": lambda: mutual_info_classif(X > 0, y, discrete_features=True),
    "cosine": make_neighbor_query("cosine"),
    "mahalanobis": make_neighbor_query("mahalanobis", metric_params={"VI": np.eye(3)}),
    "callable": make_neighbor_query(lambda a, b: abs(a - b).max()),
    "fractional": make_neighbor_query("minkowski", p=0.5),
}


@pytest.mark.filterwarnings("ignore:Mind that for 0 < p < 1")
@pytest.mark.parametrize("name", DEPENDENT_CALLS)
def test_dependent_sklearn_results_are_unchanged(name):
    expected = DEPENDENT_CALLS[name]()
    patch_sklearn()
    assert_allclose(DEPENDENT_CALLS[name](), expected, rtol=1e-6, atol=1e-12)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", [n for n in gpucluster.cluster.__all__ if n[0].isupper()])
def test_models_created_before_patch_keep_class(name):
    if not hasattr(sklearn.cluster, name):
        pytest.skip("scikit-learn has no such estimator")
    model = getattr(sklearn.cluster, name)().fit(X)
    saved = pickle.dumps(model)
    patch_sklearn()
    for restored in pickle.loads(saved), pickle.loads(saved_under_patch := pickle.dumps(model)):
        assert type(restored) is type(model) is type(clone(restored).fit(X))
        assert_array_equal(restored.labels_, model.labels_)
        if hasattr(model, "predict"):
            assert_array_equal(restored.predict(X), model.labels_)
    assert b"gpucluster" not in saved_under_patch


def test_model_pickled_under_patch_loads_after_unpatch():
    patch_sklearn()
    saved = pickle.dumps(sklearn.cluster.KMeans(3).fit(X))
    unpatch_sklearn()
    model = pickle.loads(saved)
    assert type(model) is gpucluster.KMeans
    assert_array_equal(model.predict(X), model.labels_)


def test_original_function_pickles_under_patch():
    original = sklearn.metrics.pairwise_distances
    patch_sklearn()
    saved = pickle.dumps(FunctionTransformer(original))
    assert pickle.loads(saved).func is original
    unpatch_sklearn()
    assert pickle.loads(saved).func is original


def test_string_scorers_follow_patch():
    def get_scorer_library():
        return sklearn.metrics.get_scorer("v_measure_score")._score_func.__module__.split(".")[0]

    patch_sklearn()
    assert get_scorer_library() == "gpucluster"
    unpatch_sklearn()
    assert get_scorer_library() == "sklearn"


def test_joblib_workers_follow_patch():
    def is_patched(*arguments):
        from sklearn.cluster import KMeans

        return float(KMeans.__module__.startswith("gpucluster"))

    def get_worker_patch_states():
        return set(joblib.Parallel(2)(joblib.delayed(is_patched)() for _ in range(4)))

    assert get_worker_patch_states() == {0}
    patch_sklearn()
    scoring = {"rand": "adjusted_rand_score", "patched": is_patched}
    model = sklearn.cluster.KMeans(random_state=0)
    grid = {"n_clusters": [2, 3, 6]}
    search = GridSearchCV(model, grid, scoring=scoring, refit="rand", cv=2, n_jobs=2).fit(X, y)
    assert (search.best_params_, search.best_score_) == ({"n_clusters": 3}, 1)
    assert_array_equal(search.cv_results_["mean_test_patched"], 1)
    unpatch_sklearn()
    assert get_worker_patch_states() == {0}
