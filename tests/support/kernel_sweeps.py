"""The registry of sweeps: each runs a set of kernels at a given size and asserts the result."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist
from sklearn.cluster import kmeans_plusplus as sklearn_kmeans_plusplus

from gpucluster.algorithms.hierarchy import knn_linkage, pairwise_linkage
from gpucluster.backend import get_backend
from gpucluster.backend.protocols.kmeans import N_EXPONENTS, SamplingRates
from gpucluster.cluster import kmeans_plusplus
from gpucluster.metrics import pairwise_distances, pairwise_distances_argmin_min
from tests.support import reference
from tests.support.affinity_propagation import (
    assert_messages_match_reference,
    make_similarity_matrix,
)
from tests.support.datasets import make_data
from tests.support.distance import assert_pairwise_matches_reference
from tests.support.kmeans import assert_kmeans_matches_reference
from tests.support.neighbors import (
    SEARCH_ASSERTIONS,
    SearchProblem,
    assert_first_occurrences_match_numpy,
    compute_component_minima,
    compute_exact_rdists,
    make_points,
)
from tests.support.pairwise_linkage import assert_merges_match_scipy, compute_linkage_merges
from tests.support.scores import assert_silhouettes_match_reference
from tests.support.spectral import (
    assert_dense_products_match_numpy,
    assert_rbf_product_matches_numpy,
)
from tests.support.tight_clusters import make_tight_rows
from tests.support.ward import run_ward

FLOAT32 = np.float32


class Sweep(NamedTuple):
    function: Callable  # takes a size and a MonkeyPatch
    kernel_names: set[str]  # the kernels that it launches at every size
    boundaries: tuple[int, ...]


SWEEPS = {}


def register_sweep(kernel_names, *boundaries):
    def register_function(function):
        SWEEPS[function.__name__] = Sweep(function, set(kernel_names.split()), boundaries)
        return function

    return register_function


def assert_distances_correct(n, m, d, metric="euclidean", convert=np.asarray):
    data = make_data("grid", n + m, d, FLOAT32)
    assert_pairwise_matches_reference(data[:n], data[n:], metric, convert)


def assert_lloyd_correct(n, d, k, metric="euclidean", convert=np.asarray):
    X = make_data("normal", n, d, FLOAT32)
    assert_kmeans_matches_reference(X, k, 2, metric, convert=convert)


def assert_seeding_correct(n, n_local_trials, convert=np.asarray):
    X = make_data("normal", n, 3)
    options = {"random_state": 0, "n_local_trials": n_local_trials}
    assert_array_equal(
        kmeans_plusplus(convert(X), 4, **options)[1], sklearn_kmeans_plusplus(X, 4, **options)[1]
    )


def upload_arrays(*arrays):
    return map(get_backend(None).to_device, arrays)


def make_generator(size):
    return np.random.default_rng(size)


def assert_neighbors_correct(n, d, rows=None):
    X = make_points(make_data("normal", n, d, FLOAT32) if rows is None else rows, "euclidean")
    queries = X.take_rows(*upload_arrays(np.linspace(0, n - 1, 5).astype(int)))
    expected = np.argsort(compute_exact_rdists(queries, X), kind="stable")[:, :3]
    assert_array_equal(
        X.backend.neighbors.build_tree(X).find_k_nearest(3, queries)[0].get(), expected
    )


def assert_ward_correct(n, d):
    X = make_data("normal", n, d)
    heights = np.sort(run_ward(X).heights)
    assert_allclose(heights, hierarchy.linkage(X, "ward")[:, 2], rtol=1e-9)


def assert_average_linkage_correct(n):
    X = make_data("normal", n, 3)
    assert_merges_match_scipy(compute_linkage_merges(X, "average"), pdist(X), "average")


def assert_silhouettes_correct(n, k, metric="euclidean", convert=np.asarray):
    assert_silhouettes_match_reference(
        make_data("normal", n, 3, FLOAT32), np.arange(n) % k, metric, convert
    )


TILE_KERNELS = (
    "compute_magnitude_range pack_rows compute_pairwise_distances assign_rows "
    "compute_assigned_rdists"
)


SPARSE_KERNELS = (
    "compute_row_norm_terms fill_dense_tile assign_sparse_rows "
    "compute_sparse_pairwise_distances compute_sparse_assigned_rdists "
    "compute_sparse_inverse_norms"
)


LLOYD_KERNELS = "compute_center_shift assign_rows update_cluster_sums update_centers"


TREE_BUILD_KERNELS = (
    "sort_blocks compute_leaf_boxes reduce_tree_levels find_k_nearest compute_paired_rdists"
)


WARD_ROUND_KERNELS = "merge_centroids scatter_nearest count_cluster_states compact_cluster_lists"


@register_sweep(TILE_KERNELS, 32, 128, 256)
def sweep_tile_rows(size, monkeypatch):
    assert_distances_correct(size, 9, 3)
    assert_distances_correct(size, 9, 17)


@register_sweep(TILE_KERNELS, 8, 16, 32, 64)
def sweep_tile_columns(size, monkeypatch):
    assert_distances_correct(9, size, 3)
    assert_distances_correct(9, size, 17)


@register_sweep(f"{TILE_KERNELS} compute_dense_inverse_norms", 4, 8, 16, 32, 64, 128)
def sweep_tile_features(size, monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.distance.pack._MIN_SHARED_BYTES_FOR_WHOLE_ROWS", 0)
    assert_distances_correct(9, 9, size)
    assert_distances_correct(33, 9, size, "cosine")


@register_sweep("compute_test_tile")
def sweep_tensor_core_check(size, monkeypatch):
    from gpucluster.backend.cuda.distance.argmin import check_tensor_cores

    assert check_tensor_cores(get_backend(None))


@register_sweep("compute_split_argmin reduce_split_argmin", 512, 32 * 128)
def sweep_split_argmin_columns(size, monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.distance.argmin._BLOCKS_PER_SM", 64)
    X = make_data("grid", 5, 3, FLOAT32)
    Y = make_data("grid", size, 3, FLOAT32)
    X[0] = Y[-1] = 9
    assert_array_equal(pairwise_distances_argmin_min(X, Y)[0], compute_nearest_indices(X, Y))


@register_sweep("compute_split_argmin reduce_split_argmin", 8, 128)
def sweep_split_argmin_rows(size, monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.distance.argmin._BLOCKS_PER_SM", 8)
    X = make_data("grid", size, 17, FLOAT32)
    Y = make_data("grid", 520, 17, FLOAT32)
    assert_array_equal(pairwise_distances_argmin_min(X, Y)[0], compute_nearest_indices(X, Y))


def compute_nearest_indices(X, Y):
    return reference.compute_rdists(X, Y).argmin(axis=1)


@register_sweep("compute_minkowski_distances", 4, 256)
def sweep_minkowski_pairs(size, monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.work.MAX_WORK_PER_SM", 1)  # 256 pairs
    X = make_data("normal", 2 * size, 4, FLOAT32)
    Y = make_data("normal", 2, 4, FLOAT32)
    actual = pairwise_distances(X.reshape(2, -1, 4), Y[:, None], "minkowski", p=3)
    expected = reference.compute_distances(X, Y, "minkowski", 3)
    assert_allclose(actual[..., 0], [expected[:size, 0], expected[size:, 1]], rtol=1e-5)


@register_sweep(SPARSE_KERNELS, 8, 32, 256)
def sweep_sparse_operands(size, monkeypatch):
    for shape in (size, 3, 5), (3, size, 5), (3, 3, size):
        assert_distances_correct(*shape, "cosine", sparse.csr_array)


@register_sweep("dense_to_csr", 32, 1024)
def sweep_dense_to_csr_columns(size, monkeypatch):
    dense = make_data("grid", 9, size, FLOAT32)
    actual = get_backend(None).distance.dense_to_csr(*upload_arrays(dense))
    expected = sparse.csr_array(dense)
    assert_array_equal(actual.data.get(), expected.data)
    assert_array_equal(actual.indices.get(), expected.indices)
    assert_array_equal(actual.indptr.get(), expected.indptr)


@register_sweep("hash_rows find_first_duplicates", 8, 32, 256)
def sweep_duplicate_rows(size, monkeypatch):
    assert_first_occurrences_match_numpy(size, 3, FLOAT32)
    assert_first_occurrences_match_numpy(40, size, FLOAT32)
    assert_first_occurrences_match_numpy(40, size, np.float16)


@register_sweep(LLOYD_KERNELS, 32, 256)
def sweep_lloyd_rows(size, monkeypatch):
    assert_lloyd_correct(size, 3, 4)


@register_sweep(LLOYD_KERNELS, 640, 2048)
def sweep_lloyd_queues(size, monkeypatch):
    """Rows on a grid have tied distances, which also fill the refinement queue."""
    assert_kmeans_matches_reference(make_data("grid", size, 2, FLOAT32), 4, 3, "euclidean")


@register_sweep(
    "compute_center_shift select_active_rows update_cluster_sums compute_cluster_means", 32, 256
)
def sweep_sparse_lloyd_rows(size, monkeypatch):
    assert_lloyd_correct(size, 3, 4, convert=sparse.csr_array)
    assert_lloyd_correct(20, size, 2, convert=sparse.csr_array)


@register_sweep(LLOYD_KERNELS, 32)
def sweep_lloyd_centers(size, monkeypatch):
    assert_lloyd_correct(300, 3, size)


@register_sweep(LLOYD_KERNELS, 8, 31, 256)
def sweep_lloyd_features(size, monkeypatch):
    assert_lloyd_correct(20, size, 2)
    assert_lloyd_correct(20, size, 2, "cosine")


@register_sweep("compute_cluster_medians", 8, 32, 128, 1024)
def sweep_median_members(size, monkeypatch):
    assert_lloyd_correct(size, 5, 1, "manhattan")
    assert_lloyd_correct(9, min(size, 33), 1, "manhattan")


@register_sweep("compute_moments", 32, 256)
def sweep_moment_columns(size, monkeypatch):
    rows = make_data("normal", 40, size, FLOAT32)
    X = make_points(rows, "euclidean")
    sums, squares = X.backend.kmeans.compute_moments(X, np.zeros(size))
    assert_allclose(sums / X.scale, rows.sum(axis=0, dtype=float), atol=1e-12)
    assert_allclose(squares / X.scale / X.scale, np.square(rows, dtype=float).sum())


@register_sweep("compute_partial_sums compute_cost_histogram draw_importance_sample", 256, 4096)
def sweep_weighted_costs(size, monkeypatch):
    backend = get_backend(None)
    labels = np.arange(size, dtype=np.int32) % 3
    costs, weights = make_generator(size).integers(1, 99, (2, size)) / 128
    state = list(upload_arrays(costs, weights, labels))
    assert backend.primitives.compute_partial_sums(*state[:2]).get().sum() == costs @ weights
    exponents = np.bincount(np.frexp(costs * weights)[1] + 1022, minlength=N_EXPONENTS)
    assert_array_equal(
        backend.kmeans.compute_cost_histogram(*state, 3), [*exponents, *np.bincount(labels)]
    )
    rows, sample_weights = backend.kmeans.draw_importance_sample(
        *state, SamplingRates(0, 0, *upload_arrays(np.array([1.0, 0, 1])), 7)
    )
    assert_array_equal(rows.get(), np.flatnonzero(labels != 1))
    assert_array_equal(sample_weights.get(), weights[labels != 1])


@register_sweep(
    "select_and_sample_candidates filter_candidates_dense filter_candidates_sparse", 32, 128, 1024
)
def sweep_seeding_rows(size, monkeypatch):
    assert_seeding_correct(size, 2)
    assert_seeding_correct(size, 2, sparse.csr_array)


@register_sweep("select_and_sample_candidates filter_candidates_dense", 32, 64)
def sweep_seeding_candidates(size, monkeypatch):
    assert_seeding_correct(90, size)


@register_sweep("accumulate_cluster_distances", 96, 128, 192, 256)
def sweep_silhouette_rows(size, monkeypatch):
    assert_silhouettes_correct(size, 3)
    monkeypatch.setattr(
        "gpucluster.backend.cuda.scores.cluster_distances.MIN_ROWS_FOR_SYMMETRIC", 0
    )
    monkeypatch.setattr(
        "gpucluster.backend.cuda.scores.cluster_distances.SYMMETRIC_BLOCK_ROWS", 128
    )
    assert_silhouettes_correct(size, 3)


@register_sweep("accumulate_cluster_distances", 384)
def sweep_symmetric_blocks(size, monkeypatch):
    monkeypatch.setattr(
        "gpucluster.backend.cuda.scores.cluster_distances.MIN_ROWS_FOR_SYMMETRIC", 0
    )
    monkeypatch.setattr(
        "gpucluster.backend.cuda.scores.cluster_distances.SYMMETRIC_BLOCK_ROWS", 128
    )
    assert_silhouettes_correct(size, 5)


@register_sweep("reduce_distances_by_cluster sum_by_label", 8, 32)
def sweep_label_segments(size, monkeypatch):
    assert_silhouettes_correct(2 * size, 2, convert=sparse.csr_array)
    assert_silhouettes_correct(70, size, convert=sparse.csr_array)
    values = make_generator(size).random(size * size)
    labels = np.arange(size * size, dtype=np.int32) % size
    actual = get_backend(None).primitives.sum_by_label(*upload_arrays(values, labels), size)
    assert_allclose(actual, np.bincount(labels, values))


@register_sweep(
    "compute_leaf_ranges sum_weights_in_radius find_min_in_radius connect_core_points "
    "sum_values_in_radius find_k_nearest compute_kth_rdists "
    "init_component_bounds find_min_edges select_component_edges compact_selected_edges "
    "flatten_sets relabel_roots union_pairs",
    32,
    64,
)
def sweep_traversal_leaves(size, monkeypatch):
    problem = SearchProblem("euclidean", "grid", size, 3, FLOAT32)
    for assertion_name in SEARCH_ASSERTIONS:
        getattr(problem, assertion_name)()


@register_sweep(
    "compute_leaf_ranges connect_core_points flatten_sets relabel_roots union_pairs "
    "init_component_bounds find_min_edges select_component_edges compact_selected_edges",
    256,
)
def sweep_union_find_blocks(size, monkeypatch):
    X = make_points(make_data("normal", size, 3, FLOAT32), "euclidean")
    tree = X.backend.neighbors.build_tree(X)
    parents, is_core = upload_arrays(np.arange(size, dtype=np.int32), np.ones(size, bool))
    order = tree.order.get()
    rdists = compute_exact_rdists(X, X)[np.ix_(order, order)] + np.diag(np.full(size, np.inf))
    edges = tree.create_min_edge_finder(None)(parents)
    X.backend.primitives.union_pairs(parents, edges.first, edges.second)
    adjacency = rdists == rdists.min(axis=1, keepdims=True)
    assert_array_equal(parents.get(), compute_component_minima(adjacency, np.arange(size)))
    radius_rdist = float(np.median(rdists.min(axis=1))) * 4
    expected = compute_component_minima(rdists <= radius_rdist, order)
    assert_array_equal(tree.connect_core_points(radius_rdist, is_core).get(), expected)


@register_sweep(TREE_BUILD_KERNELS, 1024)
def sweep_block_sort_rows(size, monkeypatch):
    assert_neighbors_correct(size, 3)


@register_sweep(f"{TREE_BUILD_KERNELS} choose_splits compute_sort_ranks", 2048)
def sweep_device_sort_rows(size, monkeypatch):
    assert_neighbors_correct(size, 3)


@register_sweep(f"{TREE_BUILD_KERNELS} choose_splits compute_sort_ranks", 2048)
def sweep_float64_sort_rows(size, monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.neighbors.tree.MIN_ROWS_FOR_FLOAT64_BOXES", 0)
    assert_neighbors_correct(size, 3, make_tight_rows("two-sentinels", size, 3))


@register_sweep(TREE_BUILD_KERNELS, 4, 8)
def sweep_unprojected_dims(size, monkeypatch):
    assert_neighbors_correct(40, size)


@register_sweep(f"{TREE_BUILD_KERNELS} project_rows", 16, 32)
def sweep_projected_dims(size, monkeypatch):
    assert_neighbors_correct(48 + size, size)


@register_sweep(f"{WARD_ROUND_KERNELS} find_ward_neighbors_brute_force", 32)
def sweep_ward_brute_force(size, monkeypatch):
    assert_ward_correct(size, 3)
    assert_ward_correct(9, size)


@register_sweep(f"{WARD_ROUND_KERNELS} find_ward_neighbors_tree", 32, 64, 256)
def sweep_ward_tree(size, monkeypatch):
    monkeypatch.setattr("gpucluster.backend.cuda.hierarchy.ward.MAX_TERMS_FOR_BRUTE_FORCE", 0)
    assert_ward_correct(size, 3)


@register_sweep("reduce_rows reduce_columns mirror_linkages run_nn_chain", 16, 32, 256)
def sweep_linkage_clusters(size, monkeypatch):
    assert_average_linkage_correct(size)


@register_sweep("find_nearest_clusters_from_knn", 33)
def sweep_knn_list_length(size, monkeypatch):
    monkeypatch.setattr(pairwise_linkage, "MAX_ROWS_FOR_DIRECT_MATRIX", 2)
    monkeypatch.setattr(knn_linkage, "KNN_LIST_LENGTH", size)
    assert_average_linkage_correct(40)


@register_sweep("update_messages reduce_message_sums sum_cluster_similarities", 16, 64, 128)
def sweep_message_columns(size, monkeypatch):
    S = make_similarity_matrix("normal", size)
    order = make_generator(size).permutation(size)
    assert_messages_match_reference(S, n_iter=2)
    actual = (
        get_backend(None)
        .affinity_propagation.sum_cluster_similarities(
            *upload_arrays(S, order, np.array([0, 5, size]))
        )
        .get()
    )
    expected = [S[np.ix_(members, members)].sum(axis=0) for members in np.split(order, [5])]
    assert_allclose(actual, np.concatenate(expected))


@register_sweep("multiply_blocks compute_gram_matrix", 4, 64, 512)
def sweep_dense_product_rows(size, monkeypatch):
    assert_dense_products_match_numpy(get_backend(None), make_generator(size), size, 2, 8, 8)


@register_sweep("multiply_rbf_kernel", 64, 128, 256)
def sweep_rbf_rows(size, monkeypatch):
    assert_rbf_product_matches_numpy(
        get_backend(None), make_generator(size), size, 3, 8, FLOAT32, 3e-5
    )


@register_sweep("sum_segments multiply_sparse find_max_rank_neighbors", 4, 64, 256)
def sweep_graph_rows(size, monkeypatch):
    """Each row has one duplicated edge, and one edge of lower weight."""
    backend = get_backend(None)
    rows = np.arange(size, dtype=np.int32)
    coordinates = np.tile(rows, 3), np.concatenate([rows[::-1], rows[::-1], rows * 0])
    values = np.repeat([2.0, 2, 1], size)
    block = make_generator(size).random((size, 8))
    graph = backend.spectral.coo_to_csr(*upload_arrays(*coordinates, values), (size, size))
    actual = backend.spectral.multiply_sparse(graph, *upload_arrays(block), 1.0)
    assert_allclose(actual.get(), sparse.coo_array((values, coordinates)) @ block)
    neighbors = backend.spectral.find_max_rank_neighbors(
        graph, *upload_arrays(rows, np.zeros(size, np.int64)), 0.5
    )
    assert_array_equal(neighbors.get(), rows[::-1])


def run_with_race_detector(name, size, device):
    """Run sweep `name` at `size`, and return the names of the kernels that it launches."""
    from gpucluster.backend.cuda.launch import Kernel

    launched_names = set()
    bind = Kernel.bind

    def record_bind(kernel, thread_count, *args, **options):
        launched_names.update([kernel.name] * bool(thread_count))
        return bind(kernel, thread_count, *args, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Kernel, "bind", record_bind)
        if device == "emulator":
            monkeypatch.setattr("tests.emulator.kernels.RawKernel.detects_races", True)
        SWEEPS[name].function(size, monkeypatch)
    return launched_names
