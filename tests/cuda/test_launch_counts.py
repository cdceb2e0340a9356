"""Bounds on a fit's kernel launches, host synchronizations, and bytes copied in each direction.

The bounds per iteration are tight; those per fit have a margin of about a third.
"""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from scipy import sparse

from gpucluster import cluster
from gpucluster.backend import get_backend
from gpucluster.metrics import silhouette_score
from tests.support.datasets import make_data

pytestmark = [
    pytest.mark.emulator_only,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

N_SAMPLES = 400
X = make_data("normal", N_SAMPLES, 3, np.float32)
# Lloyd's iteration needs many steps to spread centers from one end of a line.
COLLINEAR_ROWS = np.float32([[i, N_SAMPLES, 0] for i in range(N_SAMPLES)])
SPARSE_ROWS = sparse.csr_array(COLLINEAR_ROWS)


@pytest.fixture
def count_operations():
    from gpucluster.backend.cuda.distance.argmin import has_tensor_cores
    from tests.emulator import operation_counts

    def count_call(function):
        before = operation_counts.copy()
        function()
        return operation_counts - before

    assert has_tensor_cores(get_backend(None))  # excludes this first-use check from the counts
    return count_call


def assert_counts_within(counts, **bounds):
    assert not {
        name: counts[name] for name, max_count in bounds.items() if counts[name] > max_count
    }


def run_lloyd(n_iter, rows=COLLINEAR_ROWS, **options):
    model = cluster.KMeans(8, init=COLLINEAR_ROWS[:8], max_iter=n_iter, tol=0, **options)
    assert model.fit(rows).n_iter_ == n_iter


def run_minibatch(n_iter):
    model = cluster.MiniBatchKMeans(
        8, init=X[:8], batch_size=N_SAMPLES, max_iter=n_iter, random_state=0
    )
    assert model.set_params(max_no_improvement=None).fit(X).n_steps_ == n_iter


def run_affinity_propagation(n_iter):
    cluster.AffinityPropagation(max_iter=4 * n_iter, convergence_iter=99, random_state=0).fit(
        X[:40]
    )


def run_mean_shift(n_iter):
    assert cluster.MeanShift(bandwidth=1, seeds=X[:40], max_iter=n_iter).fit(X).n_iter_ == n_iter


COUNTER_NAMES = (
    "launches",
    "operations",
    "allocations",
    "synchronizations",
    "stalls",
    "uploaded_bytes",
    "downloaded_bytes",
)
# A function of `n_iter`, and the bounds per additional iteration in the order of COUNTER_NAMES.
ITERATION_CASES = {
    "Lloyd": (run_lloyd, 3, 0, 0, 1 / 8, 1 / 8, 0, 10),
    "cosine": (partial(run_lloyd, metric="cosine"), 3, 0, 0, 1 / 8, 1 / 8, 0, 10),
    "Manhattan": (partial(run_lloyd, metric="manhattan"), 4, 19, 30, 1 / 8, 1 / 8, 0, 128),
    "sparse": (partial(run_lloyd, rows=SPARSE_ROWS), 9, 9, 20, 1 / 8, 1 / 8, 0, 128),
    "mini-batch": (run_minibatch, 7, 8, 20, 1 / 8, 1 / 8, 8 * N_SAMPLES + 8, 192),
    "affinity propagation x4": (run_affinity_propagation, 8, 1, 5, 0.25, 0.25, 0, 4 * 8 * 40),
    "mean shift": (run_mean_shift, 7, 56, 70, 3, 2, 0, np.inf),
}


@pytest.mark.parametrize("name", ITERATION_CASES)
def test_counts_per_iteration_are_bounded(count_operations, name):
    fit, *bounds = ITERATION_CASES[name]
    short_counts = count_operations(lambda: fit(8))
    long_counts = count_operations(lambda: fit(16))
    per_iteration = Counter(
        {counter_name: total / 8 for counter_name, total in (long_counts - short_counts).items()}
    )
    assert per_iteration["launches"]
    assert_counts_within(per_iteration, **dict(zip(COUNTER_NAMES, bounds, strict=True)))


def make_agglomerative(method):
    return cluster.AgglomerativeClustering(3, linkage=method)


def make_spectral(affinity):
    return cluster.SpectralClustering(3, affinity=affinity, n_init=1, random_state=0)


# A model, and bounds on: launches plus CuPy operations, synchronizations, and the bytes uploaded
# and downloaded per row.
FIT_CASES = {
    "KMeans": (cluster.KMeans(8, max_iter=8, random_state=0), 170, 24, 16, 12),
    "MiniBatchKMeans": (cluster.MiniBatchKMeans(8, max_iter=8, random_state=0), 190, 30, 100, 12),
    "DBSCAN": (cluster.DBSCAN(0.4), 65, 10, 16, 22),
    "HDBSCAN": (cluster.HDBSCAN(), 110, 18, 16, 40),
    "MeanShift": (cluster.MeanShift(bandwidth=1, bin_seeding=True, max_iter=8), 750, 65, 20, 220),
    "ward": (make_agglomerative("ward"), 210, 45, 16, 22),
    "single": (make_agglomerative("single"), 125, 16, 16, 24),
    "average": (make_agglomerative("average"), 100, 20, 18, 36),
    "complete": (make_agglomerative("complete"), 100, 20, 18, 36),
    "FeatureAgglomeration": (cluster.FeatureAgglomeration(2), 65, 22, 280, 240),
    "Birch": (cluster.Birch(), 170, 44, 26, 32),
    "spectral by neighbors": (make_spectral("nearest_neighbors"), 800, 130, 300, 330),
    "spectral by rbf": (make_spectral("rbf"), 600, 100, 290, 120),
}


@pytest.mark.parametrize("name", FIT_CASES)
def test_counts_per_fit_are_bounded(count_operations, name):
    model, max_work, max_synchronizations, max_uploaded, max_downloaded = FIT_CASES[name]
    counts = count_operations(lambda: model.fit(X))
    counts["work"] = counts["launches"] + counts["operations"]
    assert counts["uploaded_bytes"] >= X.nbytes
    assert_counts_within(
        counts,
        work=max_work,
        synchronizations=max_synchronizations,
        uploaded_bytes=max_uploaded * N_SAMPLES,
        downloaded_bytes=max_downloaded * N_SAMPLES,
    )


def test_every_estimator_has_bounds():
    covered_names = {type(model).__name__ for model, *_ in FIT_CASES.values()} | {
        "AffinityPropagation"
    }
    assert covered_names >= {
        name for name in cluster.__all__ if hasattr(getattr(cluster, name), "fit")
    }


def test_affinity_propagation_copies_only_noise_and_matrix(count_operations):
    counts = count_operations(
        lambda: cluster.AffinityPropagation(max_iter=16, random_state=0).fit(X[:100])
    )
    assert_counts_within(
        counts,
        launches=50,
        synchronizations=30,
        uploaded_bytes=9 * 100**2,
        downloaded_bytes=6 * 100**2,
    )


def test_silhouette_counts_are_bounded(count_operations):
    counts = count_operations(lambda: silhouette_score(X, np.arange(N_SAMPLES) % 4))
    assert_counts_within(
        counts,
        launches=4,
        operations=45,
        synchronizations=12,
        uploaded_bytes=22 * N_SAMPLES,
        downloaded_bytes=512,
    )


@pytest.mark.parametrize("name", ["KMeans", "DBSCAN"])
def test_device_input_is_not_copied_to_host(count_operations, name):
    rows = get_backend(None).to_device(make_data("normal", 10 * N_SAMPLES, 3, np.float32) * 4)
    counts = count_operations(lambda: FIT_CASES[name][0].fit(rows))
    assert_counts_within(counts, uploaded_bytes=N_SAMPLES * 10, downloaded_bytes=N_SAMPLES * 15)


def test_duplicate_search_does_not_synchronize(count_operations):
    rows = get_backend(None).to_device(X)
    counts = count_operations(lambda: get_backend(None).primitives.find_first_duplicates(rows))
    assert counts - Counter(stalls=1) == Counter(launches=2, operations=1, allocations=3)
