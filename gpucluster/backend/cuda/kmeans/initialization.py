"""Greedy k-means++ rounds and coreset sampling (cuda_kernels/kmeans/initialization.cuh)."""

import cupy
import numpy as np

from ...matrix import Array
from ...points import Points
from ...protocols.kmeans import N_EXPONENTS, KMeansPlusPlusState, SamplingRates
from ..distance.pack import count_tiles, get_error_bounds, launch_tile_kernel
from ..distance.sparse import get_csr_operand
from ..launch import get_kernel
from ..structs import make_row_view


def run_kmeans_plusplus_rounds(X: Points, state: KMeansPlusPlusState, uniforms: np.ndarray) -> None:
    round_count, _, pool_size = uniforms.shape
    word_count = -(-X.n_samples // 32)
    X.backend.check_available_memory(
        8 * pool_size * X.n_samples, f"Comparing {pool_size:,} candidate seeds"
    )
    kernel_state = *state[:4], X.n_samples, len(state.rows), state.n_local_trials
    candidates = cupy.empty(pool_size, np.int32), cupy.empty(pool_size), cupy.empty(1)
    pool = (
        *candidates,
        cupy.empty((pool_size, word_count), np.uint32),
        cupy.empty((pool_size, X.n_samples)),
        pool_size,
        word_count,
    )

    def filter_candidates() -> None:
        if X.is_sparse:
            rows, norm_terms = get_csr_operand(X, X.scale)
            get_kernel("filter_candidates_sparse")(
                32 * word_count * pool_size, rows, (norm_terms, norm_terms), kernel_state, pool
            )
            return
        error_bounds = get_error_bounds(X.packing, X.packed, X.packed)
        rdist_to_packed_scale = X.packing.packing_scale / X.scale
        args = error_bounds, make_row_view(X, X.scale), rdist_to_packed_scale, kernel_state, pool
        launch_tile_kernel(
            "filter_candidates_dense",
            X.packing.distance_op,
            count_tiles(X.n_samples, pool_size),
            (X.packed,),
            *args,
        )

    device_uniforms = X.backend.to_device(uniforms)
    select_and_sample = get_kernel("select_and_sample_candidates")
    select_and_sample(1024, kernel_state, pool, None, device_uniforms[0, 0], block_size=1024)
    for round_index in range(round_count):
        filter_candidates()
        is_last_round = round_index + 1 == round_count
        sampling_uniforms = None if is_last_round else device_uniforms[round_index + 1, 0]
        args = kernel_state, pool, device_uniforms[round_index, 1], sampling_uniforms
        select_and_sample(1024, *args, block_size=1024)


def compute_cost_histogram(
    costs: Array, weights: Array | None, labels: Array, n_clusters: int
) -> np.ndarray:
    n_samples = len(costs)
    counts = cupy.zeros(N_EXPONENTS + n_clusters, np.uint64)
    launch_options = {"shared_bytes": 4 * len(counts), "blocks_per_sm": 4}
    get_kernel("compute_cost_histogram")(
        n_samples, costs, weights, labels, n_samples, n_clusters, counts, **launch_options
    )
    return counts.get().astype(np.int64)


def draw_importance_sample(
    costs: Array, weights: Array | None, labels: Array, rates: SamplingRates
) -> tuple[Array, Array]:
    n_samples = len(costs)
    sample_weights = cupy.empty(len(costs))
    get_kernel("draw_importance_sample")(
        n_samples, costs, weights, labels, n_samples, rates, sample_weights
    )
    rows = cupy.flatnonzero(sample_weights)
    return rows, sample_weights[rows]
