"""Assertions on the neighbor search primitives, against the full matrix of exact rdists."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gpucluster.backend import get_backend
from gpucluster.backend.metric import parse_metric
from gpucluster.backend.points import Points
from gpucluster.backend.protocols.neighbors import SENTINEL
from tests.support.datasets import make_data
from tests.support.tight_clusters import TIGHT_KINDS, make_tight_rows

F32 = np.float32
F64 = np.float64


MINKOWSKI_ORDERS = {"cubic": 3, "root": 0.5, "steep": 9}


def make_search_rows(kind, n, d, dtype, seed=0):
    rng = np.random.default_rng([seed, n, d])
    if kind == "timestamps":  # bursts that float32 cannot resolve
        X = 1.7e9 + 1e7 * rng.integers(0, 3, (n, 1)) + rng.integers(0, 40, (n, d))
    elif kind == "flat":  # few intrinsic dimensions
        mixing = np.random.default_rng(d).standard_normal((3, d))
        X = rng.standard_normal((n, 3)) @ mixing + 0.02 * rng.standard_normal((n, d))
    elif kind == "zeros":
        X = (rng.standard_normal((n, d)) + 1) * (rng.random((n, 1)) < 0.9)
    elif kind == "clamped":  # the outliers also have neighbors
        X = rng.standard_normal((n, d))
        X[::9] = 1e20 * rng.integers(-2, 3, X[::9].shape)
    elif kind == "globe":
        X = rng.uniform(-1, 1, (n, 2)) * [np.pi / 2, np.pi]
    elif kind == "city":
        X = 1e-5 * rng.integers(0, 30, (n, 2)) + [0.9, -1.3]
    elif kind in TIGHT_KINDS:
        return make_tight_rows(kind, n, d, dtype, seed)
    else:
        return make_data(kind, n, d, dtype, seed)
    return X.astype(dtype)


def make_points(X, metric):
    backend = get_backend(None)
    parsed = (
        parse_metric("minkowski", p=MINKOWSKI_ORDERS[metric])
        if metric in MINKOWSKI_ORDERS
        else None
    )
    return Points(backend, backend.to_device(X), parsed or parse_metric(metric))


def compute_exact_rdists(X, Y):
    backend = X.backend
    rows, columns = map(
        backend.to_device, np.indices((X.n_samples, Y.n_samples), np.int32).reshape(2, -1)
    )
    return backend.to_host(backend.distance.compute_paired_rdists(X, rows, Y, columns)).reshape(
        X.n_samples, Y.n_samples
    )


def compute_component_minima(adjacency, ids):
    count, labels = connected_components(sparse.csr_array(adjacency), directed=False)
    min_ids = np.full(count, SENTINEL)
    np.minimum.at(min_ids, labels, ids)
    return min_ids[labels]


class SearchProblem:
    """A tree, query rows, and the exact rdists in tree order that determine each search result."""

    def __init__(self, metric, kind, n, d, dtype):
        X = make_points(make_search_rows(kind, n, d, dtype), metric)
        self.backend = X.backend
        self.n_samples = n
        self.rng = np.random.default_rng(n)
        self.to_device = X.backend.to_device
        self.to_host = X.backend.to_host
        self.tree = X.backend.neighbors.build_tree(X)
        others = make_search_rows(kind, 3 + n // 5, d, dtype, seed=1)
        others[0] = make_search_rows(kind, n, d, dtype)[0]
        others[1] *= 1 if metric == "haversine" else 64  # changes the scale of the rdists
        self.queries = X.validate_operand(self.to_device(others), "Y")
        self.order = self.to_host(self.tree.order)
        assert sorted(self.order) == list(range(n))
        self.pairwise_rdists = compute_exact_rdists(X, X)[np.ix_(self.order, self.order)]
        self.query_rdists = compute_exact_rdists(X, self.queries).T[:, self.order]
        # Each radius equals a pair's rdist, and covers from a few neighbors to half of all rows.
        ranks = np.minimum([3 * n, 12 * n, n * n // 2], n * n - 1)
        self.radius_rdists = [
            0.0,
            *np.sort(self.pairwise_rdists, axis=None)[ranks].tolist(),
            np.inf,
        ]
        self.query_cases = (None, self.pairwise_rdists), (self.queries, self.query_rdists)

    def assert_weights_within(self):
        large_weights = self.rng.integers(0, 2**40, self.n_samples)
        for rdist, weights, stop_count in zip(
            self.radius_rdists * 2,
            [
                None,
                large_weights,
                None,
                large_weights - 2**39,
                None,
                large_weights,
                None,
                large_weights,
                None,
                large_weights,
            ],
            [None, None, None, None, 9, 2**41, 4, 2**42, self.n_samples // 2, None],
            strict=True,
        ):
            progress_updates = []
            device_values = None if weights is None else self.to_device(weights)
            actual = self.to_host(
                self.tree.sum_weights_in_radius(
                    rdist, device_values, stop_count, progress_updates.append
                )
            )
            sums = (self.pairwise_rdists <= rdist) @ (
                np.ones(self.n_samples, np.int64) if weights is None else weights
            )
            np.testing.assert_array_equal(
                actual, sums if stop_count is None else sums.clip(max=stop_count)
            )
            assert sum(progress_updates) == self.n_samples

    def assert_core_components(self):
        for rdist, fraction in zip(
            [*self.radius_rdists, self.radius_rdists[2]], [1, 1, 0.6, 0.1, 0.5, 0], strict=True
        ):
            core = self.rng.random(self.n_samples) < fraction
            min_ids = compute_component_minima(
                (self.pairwise_rdists <= rdist) & core & core[:, None], self.order
            )
            actual = self.to_host(self.tree.connect_core_points(rdist, self.to_device(core)))
            np.testing.assert_array_equal(actual, np.where(core, min_ids, SENTINEL))

    def assert_min_in_radius(self):
        for rdist in self.radius_rdists:
            values = self.rng.integers(0, self.n_samples, self.n_samples, np.int32)
            values[self.rng.random(self.n_samples) < 0.5] = SENTINEL
            mask = self.rng.random(self.n_samples) < 0.4
            expected_self, expected_queries = (
                np.where(c <= rdist, values, SENTINEL).min(axis=1) for _, c in self.query_cases
            )
            actual = self.to_host(
                self.tree.find_min_in_radius(rdist, self.to_device(values), self.to_device(mask))
            )
            np.testing.assert_array_equal(actual, np.where(mask, expected_self, values))
            actual = self.to_host(
                self.tree.find_min_in_radius(rdist, self.to_device(values), self.queries)
            )
            np.testing.assert_array_equal(actual, expected_queries)

    def assert_sums_in_radius(self):
        for rdist, columns in zip(self.radius_rdists, [2, 1, 19, 8, 3], strict=True):
            table = self.rng.integers(-(2**62), 2**62, (self.n_samples, columns))
            prefix_sums = np.cumsum(np.vstack([0 * table[:1], table]), axis=0)
            actual = self.to_host(
                self.tree.sum_values_in_radius(rdist, self.to_device(prefix_sums), self.queries)
            )
            np.testing.assert_array_equal(actual, (self.query_rdists <= rdist) @ table)

    def assert_nearest_neighbors(self):
        for k in {1, min(self.n_samples, 7), 1 + self.n_samples // 3}:
            for queries, rdists in self.query_cases:
                nearest_positions = np.lexsort((np.broadcast_to(self.order, rdists.shape), rdists))[
                    :, :k
                ]
                rows, actual = map(self.to_host, self.tree.find_k_nearest(k, queries))
                np.testing.assert_array_equal(rows, self.order[nearest_positions])
                np.testing.assert_array_equal(
                    actual, np.take_along_axis(rdists, nearest_positions, 1)
                )

    def assert_kth_rdists(self):
        multiplicities = np.where(
            self.rng.random(self.n_samples) < 0.1, self.rng.integers(1, 50, self.n_samples), 1
        )
        for counts in None, multiplicities:
            total, device_values = (
                (self.n_samples, None)
                if counts is None
                else (multiplicities.sum(), self.to_device(multiplicities))
            )
            for queries, rdists in self.query_cases:
                repeated = np.sort(np.repeat(rdists, 1 if counts is None else counts, axis=1))
                for k in {min(total, 5), 1 + 3 * total // 10, total}:
                    actual = self.to_host(
                        self.tree.compute_kth_rdists(int(k), device_values, queries)
                    )
                    np.testing.assert_array_equal(actual, repeated[:, k - 1])

    def assert_minimum_edges(self):
        n = self.n_samples
        low, high = np.sort(np.meshgrid(self.order, self.order), axis=0)
        for core_rdists in None, np.sort(self.pairwise_rdists)[:, min(n - 1, 4)].copy():
            rdists = self.pairwise_rdists
            if core_rdists is not None:
                rdists = np.maximum(rdists, np.maximum.outer(core_rdists, core_rdists))
            by_rank = np.lexsort((high.ravel(), low.ravel(), rdists.ravel()))
            ranks = np.argsort(by_rank).reshape(n, n)
            ranks = np.minimum(ranks, ranks.T)
            find_min_edges = self.tree.create_min_edge_finder(
                None if core_rdists is None else self.to_device(core_rdists)
            )
            parents = self.to_device(np.arange(n, dtype=np.int32))
            while (ids := self.to_host(parents).copy()).any():
                min_ranks = np.full(n, n * n)
                outgoing_ranks = np.where(ids == ids[:, None], n * n, ranks).min(axis=1)
                np.minimum.at(min_ranks, ids, outgoing_ranks)
                expected_ranks = set(min_ranks[np.unique(ids)].tolist())
                edges = find_min_edges(parents)
                first, second, actual = map(self.to_host, edges)
                actual_ranks = ranks[first, second].tolist()
                assert (
                    len(set(actual_ranks)) == len(actual_ranks) >= max(1, len(expected_ranks) - 1)
                )
                assert set(actual_ranks) <= expected_ranks
                np.testing.assert_array_equal(actual, rdists[first, second])
                self.backend.primitives.union_pairs(parents, edges.first, edges.second)


SEARCH_ASSERTIONS = [name for name in vars(SearchProblem) if name.startswith("assert_")]


SMALL_SEARCH_CASES = [
    ("euclidean", "normal", 1, 2, F64),
    ("euclidean", "normal", 2, 1, F32),
    ("euclidean", "grid", 150, 3, F32),
    ("euclidean", "timestamps", 100, 2, F64),
    ("euclidean", "clamped", 100, 3, F64),
    ("euclidean", "flat", 100, 70, F32),
    ("cosine", "zeros", 100, 3, F64),
    ("cosine", "zeros", 70, 40, F32),
    ("manhattan", "skewed", 100, 5, F32),
    ("chebyshev", "grid", 97, 9, F64),
    ("haversine", "globe", 100, 2, F64),
    ("cubic", "normal", 100, 3, F64),
]


def format_case_id(case):
    return "-".join(str(getattr(part, "__name__", part)) for part in case)


def assert_first_occurrences_match_numpy(n, d, dtype):
    backend = get_backend(None)
    rows = make_search_rows("duplicates", n, d, dtype)
    rows[::3, -1] = 0  # so that some rows differ only in the last column
    _, first_indices, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    actual = backend.to_host(backend.primitives.find_first_duplicates(backend.to_device(rows)))
    np.testing.assert_array_equal(actual, first_indices[inverse])


def assert_search_correct_in_many_launches(assertion_name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpucluster.backend.cuda.work.MAX_WORK_PER_SM", 1)
        patch.setattr("gpucluster.backend.cuda.neighbors.tree.FIRST_PASS_MAX_LEAVES", 1)
        getattr(SearchProblem("euclidean", "grid", 150, 3, np.float64), assertion_name)()


def assert_enclosed_node_is_linked():
    rows = make_points(make_data("normal", 150, 2, np.float64), "euclidean")
    tree = rows.backend.neighbors.build_tree(rows)
    core = np.arange(150) % 32 == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpucluster.backend.cuda.neighbors.tree.FIRST_PASS_MAX_LEAVES", 0)
        parents = tree.connect_core_points(np.inf, rows.backend.to_device(core)).get()
    assert_array_equal(parents[core], tree.order.get()[core].min())
