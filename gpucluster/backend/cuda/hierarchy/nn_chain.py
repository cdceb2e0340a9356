"""Nearest-neighbor chains in a linkage matrix (cuda_kernels/hierarchy/nn_chain.cu)."""

import cupy
import numpy as np

from ...matrix import Array
from ...protocols.linkage_matrix import LinkageMatrixState
from ..launch import get_kernel
from ..structs import ceil_power_of_two

_MIRROR_TILE_SIZE = 32


def run_nn_chain(
    totals: Array, state: LinkageMatrixState, complete_linkage: bool
) -> tuple[Array, Array, Array]:
    n_clusters, pitch = totals.shape
    assert n_clusters <= 64 * 1024, "run_nn_chain has 1024 threads with a 64-bit column mask each"
    tiles_per_side = -(-n_clusters // _MIRROR_TILE_SIZE)
    thread_count = tiles_per_side * tiles_per_side * 256
    get_kernel("mirror_linkages")(
        thread_count, totals, n_clusters, pitch, state.sizes, complete_linkage
    )
    kept, absorbed, chain = (cupy.empty(n_clusters, np.int32) for _ in range(3))
    heights = cupy.empty(n_clusters)
    merge_count = cupy.empty(1, np.int32)
    block_size = max(32, ceil_power_of_two(-(-n_clusters // 8), 1024))
    out = kept, absorbed, heights, merge_count
    args = totals, n_clusters, pitch, state, complete_linkage, chain, *out
    get_kernel("run_nn_chain")(block_size, *args, block_size=block_size)
    n_merges = int(merge_count.get()[0])
    return kept[:n_merges], absorbed[:n_merges], heights[:n_merges]
