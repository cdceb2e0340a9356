"""Searches are exact and take linear work on groups that float32 cannot resolve from one origin."""

import numpy as np
import pytest
from scipy.spatial import KDTree

import gpucluster
from gpucluster.backend import get_backend
from gpucluster.backend.cpu.neighbors import batches
from gpucluster.backend.cpu.neighbors.query import TOTAL_LEAVES, TOTAL_REFINED
from gpucluster.backend.metric import parse_metric
from gpucluster.backend.points import Points
from gpucluster.backend.progress import ignore_progress
from tests.support.datasets import make_data
from tests.support.neighbors import (
    F32,
    F64,
    SEARCH_ASSERTIONS,
    SMALL_SEARCH_CASES,
    SearchProblem,
    format_case_id,
)
from tests.support.tight_clusters import SENTINEL, TIGHT_KINDS, make_tight_rows

pytestmark = pytest.mark.kernels

CASES = [
    ("euclidean", "two-sentinels", 260, 2, F64),
    ("euclidean", "distant-groups", 400, 40, F64),
    ("cubic", "huge-sentinel", 260, 3, F32),
]
LARGE_CASES = [
    *(("euclidean", kind, 400, d, F64) for kind in TIGHT_KINDS for d in (3, 24)),
    *(
        ("cosine", kind, 400, d, F64)
        for kind in ("one-sentinel", "distant-groups")
        for d in (3, 24)
    ),
    *(
        (metric, kind, 300, 3, dtype)
        for metric in ("manhattan", "chebyshev", "cubic", "root")
        for kind, dtype in [("two-sentinels", F32), ("distant-groups", F64)]
    ),
    ("haversine", "dense-core", 400, 2, F64),
]


@pytest.fixture(autouse=True)
def force_float64_boxes(monkeypatch, device):
    if device != "cpu":
        monkeypatch.setattr("gpucluster.backend.cuda.neighbors.tree.MIN_ROWS_FOR_FLOAT64_BOXES", 0)


@pytest.mark.parametrize(
    "case",
    [*CASES, *(pytest.param(case, marks=pytest.mark.large) for case in LARGE_CASES)],
    ids=format_case_id,
)
def test_searches_match_exact_distances(case):
    problem = SearchProblem(*case)
    for assertion_name in SEARCH_ASSERTIONS:
        getattr(problem, assertion_name)()


@pytest.mark.cpu_only
@pytest.mark.parametrize("case", SMALL_SEARCH_CASES[2:], ids=format_case_id)
def test_fallback_matches_exact_distances(monkeypatch, case):
    run_batch = batches._run_batch

    def run_with_fallback(parallel_for, kernel, context, query, fallback, *arguments):
        run_batch(
            parallel_for,
            kernel,
            fallback(context) if fallback else context,
            query,
            None,
            *arguments,
        )

    monkeypatch.setattr(batches, "_run_batch", run_with_fallback)
    problem = SearchProblem(*case)
    for assertion_name in SEARCH_ASSERTIONS:
        getattr(problem, assertion_name)()


@pytest.mark.cuda_path
@pytest.mark.parametrize(
    "case", [SMALL_SEARCH_CASES[index] for index in (4, 6, 10, 11)], ids=format_case_id
)
def test_aborted_gpu_traversals_restart_with_float64_boxes(monkeypatch, case):
    from gpucluster.backend.cuda.neighbors.tree import Tree

    run_jobs = Tree._run_jobs

    def abort_all(tree, name, queries, tables, job_count, args, on_progress=None, max_refined=None):
        if on_progress is None:
            return run_jobs(tree, name, queries, tables, job_count, args)
        on_progress(queries[1].n_samples)
        return tree.points.backend.xp.arange(job_count)

    monkeypatch.setattr(Tree, "_run_jobs", abort_all)
    problem = SearchProblem(*case)
    for assertion_name in SEARCH_ASSERTIONS:
        getattr(problem, assertion_name)()


@pytest.mark.cuda_path
@pytest.mark.parametrize("kind, is_query", [("two-sentinels", False), ("huge-sentinel", True)])
def test_gpu_traversals_with_float64_boxes_refine_few_rows(monkeypatch, kind, is_query):
    """The kernels count their exact distances, and report the traversals that exceed a limit."""
    from gpucluster.backend.cuda.neighbors.tree import MAX_REFINED_ROWS, Tree

    outcomes = []
    run_jobs = Tree._run_jobs

    def limit_all(
        tree, name, queries, tables, job_count, args, on_progress=ignore_progress, max_refined=None
    ):
        aborted = run_jobs(
            tree, name, queries, tables, job_count, args, on_progress, MAX_REFINED_ROWS
        )
        outcomes.append((tables.boxes is not None, aborted is not None))
        return aborted

    monkeypatch.setattr(Tree, "_run_jobs", limit_all)
    X = make_tight_rows(kind, 1100, 2)
    arguments = (X[:200], make_data("normal", 1100, 2)) if is_query else (X,)
    actual = gpucluster.kneighbors(*arguments)
    assert outcomes == [(False, True)] * is_query + [(True, False)]
    np.testing.assert_array_equal(actual, gpucluster.kneighbors(*arguments, device="cpu"))


@pytest.mark.parametrize("kind, d", [("normal", 1), ("normal", 3), ("normal", 64), ("grid", 2)])
def test_resolved_rows_keep_one_origin(kind, d):
    backend = get_backend(None)
    X = Points(backend, backend.to_device(make_data(kind, 2000, d)), parse_metric("euclidean"))
    assert backend.neighbors.build_tree(X).local_origins is None


@pytest.mark.large
def test_many_rows_match_a_k_d_tree_in_float64():
    """Enough rows for the upper levels of both trees, which are split separately."""
    X = make_tight_rows("two-sentinels", 70_000, 2)
    expected = KDTree(X).query(X[::50], 5)[1]
    np.testing.assert_array_equal(gpucluster.kneighbors(X)[1][::50], expected)


@pytest.fixture
def counters(monkeypatch):
    """The work counters of each kernel call of the CPU's tree."""
    arrays = []
    make_batch = batches.QueryBatch

    def record_counters(**fields):
        batch = make_batch(**fields)
        arrays.append(batch.counters)
        return batch

    monkeypatch.setattr(batches, "QueryBatch", record_counters)
    return arrays


def count_work(counters, function, X):
    """Return the mean numbers of visited leaves and of exact distances per row."""
    counters.clear()
    function(X)
    return np.concatenate(counters).sum(axis=0)[[TOTAL_LEAVES, TOTAL_REFINED]] / len(X)


def predict_from_normal_rows(X):
    gpucluster.kneighbors(X, np.random.default_rng(1).standard_normal(X.shape))


SEARCHES = {
    "kneighbors": gpucluster.kneighbors,
    "minkowski": lambda X: gpucluster.HDBSCAN(metric="minkowski", metric_params={"p": 3}).fit(X),
    "dbscan": lambda X: gpucluster.DBSCAN(0.02).fit(X),
    "hdbscan": lambda X: gpucluster.HDBSCAN().fit(X),
    "ward": lambda X: gpucluster.AgglomerativeClustering().fit(X),
    "predict": predict_from_normal_rows,
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("kind", TIGHT_KINDS)
def test_work_per_row_is_bounded(counters, kind, search):
    """With one float32 origin, a row of a group has thousands of exact distances."""
    leaf_count, refined_count = count_work(
        counters, SEARCHES[search], make_tight_rows(kind, 8000, 2)
    )
    assert leaf_count < 60
    assert refined_count < 150


@pytest.mark.cpu_only
@pytest.mark.parametrize("search", ["kneighbors", "hdbscan", "ward"])
@pytest.mark.parametrize("kind", ["one-sentinel", "two-sentinels", "distant-groups", "many-groups"])
def test_high_dimensional_rows_refine_few_pairs(counters, kind, search):
    assert count_work(counters, SEARCHES[search], make_tight_rows(kind, 3000, 32))[1] < 150


@pytest.mark.cpu_only
def test_resolved_groups_at_nearly_equal_distances_refine_few_pairs(counters):
    """Float32 resolves each group, but not the edges between them."""
    X = np.random.default_rng(0).standard_normal((6000, 5))
    X[:, 0] = np.where(np.arange(len(X)) % 2, -9999, 9999)
    assert count_work(counters, SEARCHES["hdbscan"], X)[1] < 150


@pytest.mark.cpu_only
def test_kernel_call_stops_at_its_work_limit(counters, monkeypatch):
    """`KeyboardInterrupt` is delivered between calls, so their work must be bounded."""
    X = np.random.default_rng(0).standard_normal((3000, 2))
    X[::2, 0] = SENTINEL
    expected = gpucluster.kneighbors(X)
    counters.clear()
    monkeypatch.setattr(batches, "MAX_CALL_NANOSECONDS", 1e4)
    np.testing.assert_array_equal(gpucluster.kneighbors(X), expected)
    assert np.concatenate(counters)[:, TOTAL_LEAVES].max() < 1000 < len(X)
