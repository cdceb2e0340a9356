"""Ward's merges against SciPy and a greedy reference, and the number of merge rounds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import linkage

from gpucluster import set_num_threads
from gpucluster.algorithms.hierarchy.reciprocal import merge_in_rounds
from gpucluster.backend import get_backend
from gpucluster.backend.host import centroid_chain
from gpucluster.backend.protocols.hierarchy import Merges
from gpucluster.data.duplicates import has_many_duplicates
from tests.support.datasets import DATA_KINDS, make_data
from tests.support.tight_clusters import TIGHT_KINDS, make_curve, make_tight_rows
from tests.support.ward import (
    assert_same_merges,
    assert_ward_matches_reference,
    assert_ward_merges_are_greedy,
    force_tree_search,
    run_ward,
)


def count_merges_per_round(X):
    merge_counts = []
    run_ward(X, on_progress=merge_counts.append)
    assert sum(merge_counts) == len(X) - 1
    return merge_counts


def set_dense_work_limit(patch, max_work):
    patch.setattr("gpucluster.backend.cpu.hierarchy.ward.MAX_WORK_FOR_DENSE", max_work)


@pytest.fixture
def tree_search(monkeypatch, device):
    """Lower the size thresholds, so that small inputs use the tree search."""
    monkeypatch.setattr("gpucluster.backend.cpu.hierarchy.ward.MAX_WORK_FOR_UNPROJECTED", 10_000)
    monkeypatch.setattr("gpucluster.backend.cpu.hierarchy.ward.MIN_INACTIVE_FOR_REBUILD", 40)
    set_dense_work_limit(monkeypatch, 1000)
    if device != "cpu":
        force_tree_search(monkeypatch)


@pytest.mark.kernels
@pytest.mark.parametrize("n, d", [(2, 1), (3, 2), (33, 1), (700, 2), (500, 7), (300, 40)])
def test_heights_match_scipy(tree_search, n, d):
    X = make_data("normal", n, d)
    assert_allclose(np.sort(run_ward(X).heights), linkage(X, "ward")[:, 2], rtol=1e-9)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("d, dtype", [(2, np.float64), (7, np.float32), (40, np.float64)])
def test_degenerate_rows_match_reference(tree_search, kind, d, dtype):
    assert_ward_matches_reference(make_data(kind, 200, d, dtype))


@pytest.mark.kernels
@pytest.mark.parametrize("n, d", [(300, 3), (60, 35)])
@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_brute_force_search_matches_reference(n, d, dtype):
    assert_ward_matches_reference(make_data("grid", n, d, dtype))


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("d, dtype", [(1, np.float64), (3, np.float32), (21, np.float64)])
def test_dense_final_rounds_match_tree_search(monkeypatch, kind, d, dtype):
    X = make_data(kind, 300, d, dtype)
    set_dense_work_limit(monkeypatch, 0)
    expected = run_ward(X)
    for max_work in 10**5, 10**7:
        set_dense_work_limit(monkeypatch, max_work)
        assert_same_merges(run_ward(X), expected)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("n, dtype", [(2, np.float64), (9, np.float32), (16, np.float64)])
def test_few_high_dimensional_rows_match_reference(kind, n, dtype):
    assert_ward_matches_reference(make_data(kind, n, 101, dtype))


@pytest.mark.parametrize("d", [2, 40])
def test_distant_tight_groups_preserve_precision(tree_search, d):
    rng = np.random.default_rng(d)
    assert_ward_matches_reference(
        rng.standard_normal((150, d)) * 1e-4 + 1e9 * rng.integers(-2, 3, (150, 1))
    )


@pytest.mark.parametrize("exponent", [-1000, 1000])
def test_merges_are_scale_invariant(tree_search, exponent):
    X = make_data("normal", 150, 2)
    baseline = run_ward(X)
    scaled = baseline._replace(heights=np.ldexp(baseline.heights, exponent))
    assert_same_merges(run_ward(np.ldexp(X, exponent)), scaled)


@pytest.mark.parametrize("n", [1, 2, 100])
def test_equal_rows_merge_at_zero(n):
    assert_array_equal(run_ward(np.full((n, 3), 0.1)).heights, np.zeros(n - 1))


def test_duplicates_missed_by_sampling_merge_in_first_round():
    X = make_data("normal", 400, 12)
    X[200:215] = np.copysign(0.0, X[200:215])
    assert not has_many_duplicates(get_backend("cpu"), X)
    assert count_merges_per_round(X)[0] == 14
    assert_ward_matches_reference(X)


@pytest.mark.parametrize("shape", [(509,), (23, 23), (8, 8, 8)])
def test_lattice_takes_few_rounds(tree_search, shape):
    X = np.indices(shape, float).reshape(len(shape), -1).T
    assert len(count_merges_per_round(X)) <= 30
    assert len(count_merges_per_round(np.random.default_rng(0).permutation(X))) <= 30


def test_growing_gaps_merge_sequentially(tree_search):
    X = np.arange(120.0)[:, None] ** 2
    assert count_merges_per_round(X)[0] == 1
    assert_ward_matches_reference(X)


@pytest.mark.parametrize("kind", TIGHT_KINDS)
@pytest.mark.parametrize("d", [2, pytest.param(20, marks=pytest.mark.large)])
def test_tight_groups_match_reference(tree_search, kind, d):
    assert_ward_matches_reference(make_tight_rows(kind, 300, d))


@pytest.mark.kernels
def test_high_dimensional_tight_groups_match_reference(tree_search):
    assert_ward_matches_reference(make_tight_rows("distant-groups", 400, 20))


@pytest.mark.parametrize("d, dtype", [(2, np.float64), (19, np.float32)])
@pytest.mark.parametrize("kind", ["spiral", "geometric", "squares", "distant-spirals"])
def test_curve_matches_reference(tree_search, kind, d, dtype):
    assert_ward_matches_reference(make_curve(kind, 400, d).astype(dtype))


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("d", [2, 9])
def test_chain_matches_reference_on_degenerate_rows(tree_search, monkeypatch, kind, d):
    monkeypatch.setattr("gpucluster.algorithms.hierarchy.reciprocal.MAX_SPARSE_ROUNDS", 0)
    monkeypatch.setattr("gpucluster.algorithms.hierarchy.reciprocal.MIN_CLUSTERS_FOR_SEQUENTIAL", 2)
    monkeypatch.setattr(
        "gpucluster.algorithms.hierarchy.reciprocal._CLUSTERS_PER_SPARSE_QUERY", 0.5
    )
    monkeypatch.setattr(centroid_chain, "_CALL_NANOSECONDS", 3000)
    X = make_data(kind, 300, d)
    assert_ward_merges_are_greedy(X, run_ward(X))


@pytest.mark.cpu_only
def test_chain_is_skipped_when_tree_pruning_is_ineffective(monkeypatch):
    X = make_data("normal", 1500, 40)
    expected = run_ward(X)
    monkeypatch.setattr("gpucluster.algorithms.hierarchy.reciprocal.MAX_SPARSE_ROUNDS", 0)
    monkeypatch.setattr(
        "gpucluster.algorithms.hierarchy.reciprocal.MIN_CLUSTERS_FOR_SEQUENTIAL", 1000
    )
    monkeypatch.setattr(
        "gpucluster.algorithms.hierarchy.reciprocal._CLUSTERS_PER_SPARSE_QUERY", 0.5
    )
    assert_same_merges(run_ward(X), expected)


@pytest.mark.large
@pytest.mark.parametrize("d", [2, 40])
@pytest.mark.parametrize("kind", ["spiral", "geometric", "squares", "distant-spirals"])
def test_curve_takes_few_parallel_rounds_and_linear_work(monkeypatch, kind, d):
    """Without the chain, about `row_count / 2` parallel rounds would each scan all clusters."""
    leaf_counts = []
    follow_chain = centroid_chain._follow_chain

    def count_leaves(*arguments):
        leaf_counts.append(follow_chain(*arguments))
        return leaf_counts[-1]

    monkeypatch.setattr(centroid_chain, "_follow_chain", count_leaves)
    row_count = 20_000
    assert len(count_merges_per_round(make_curve(kind, row_count, d))) < 150
    assert sum(leaf_counts) < 12 * row_count


def test_nearest_neighbor_cycle_does_not_stall_merging():
    backend = get_backend(None)

    class CyclicLinkage:
        def find_nearest_clusters(self, query_ids, active_ids):
            query_ids = backend.to_host(query_ids)
            active_ids = backend.to_host(active_ids)
            successors = np.roll(active_ids, -1)[np.searchsorted(active_ids, query_ids)]
            return backend.to_device(successors), backend.to_device(1.0 + (query_ids != 2))

        def merge_clusters(self, kept, absorbed):
            pass

    merges = Merges(
        *map(
            backend.to_host, merge_in_rounds(backend, 5, CyclicLinkage(), lambda n_completed: None)
        )
    )
    assert (merges.first[0], merges.second[0], merges.heights[0]) == (2, 3, 1.0)
    assert sorted(merges.second) == [1, 2, 3, 4]


@pytest.mark.parametrize("value, name", [(np.nan, "NaN"), (np.inf, "infinity")])
def test_non_finite_values_raise(value, name):
    with pytest.raises(ValueError, match=name):
        run_ward(np.array([[0.0, 1.0], [value, 2.0], [3.0, 4.0]]))


@pytest.mark.large
@pytest.mark.parametrize("d, rank", [(3, 3), (8, 2), (16, 16), (30, 5), (200, 6)])
def test_large_input_matches_scipy_for_any_thread_count(d, rank):
    """A low `rank` makes the tree project the rows; at large `d` it filters by projection first."""
    rng = np.random.default_rng(d)
    X = rng.lognormal(0, 1, (4200, rank)) @ rng.standard_normal((rank, d))
    X += 0.01 * rng.standard_normal(X.shape)
    merges = run_ward(X)
    assert_allclose(np.sort(merges.heights), linkage(X, "ward")[:, 2], rtol=1e-9)
    try:
        set_num_threads(3)
        assert_same_merges(merges, run_ward(X, "cpu"))
    finally:
        set_num_threads(None)
