"""Construction and coarsening of weighted graphs."""

import numpy as np
from scipy import sparse

from ...jit.decorators import jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import offset_pointer
from ...jit.threads import ParallelFor
from ...matrix import CsrMatrix
from ..distance.exact_distance import make_read_only
from ..primitives.union_find import as_index_array


def coo_to_csr(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> CsrMatrix:
    matrix = sparse.coo_matrix((values, (rows, columns)), shape).tocsr()
    columns = matrix.indices.astype(np.int32, copy=False)
    return CsrMatrix(matrix.data, columns, matrix.indptr.astype(np.int64), shape)


@jit_kernel
def _find_max_rank_neighbors(
    work_range: WorkRange,
    values: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    rows: np.ndarray,
    ranks: np.ndarray,
    min_fraction: float,
    out: np.ndarray,
) -> None:
    if dispatch_parallel(work_range):
        return
    weights = offset_pointer(values, 0)
    neighbors = offset_pointer(indices, 0)
    offsets = offset_pointer(indptr, 0)
    node_ranks = offset_pointer(ranks, 0)
    for i in range(work_range.start, work_range.stop):
        row = offset_pointer(rows, i)[0]
        max_weight = 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            max_weight = weights[entry] if weights[entry] > max_weight else max_weight
        best = row
        best_rank = -1
        best_weight = 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            neighbor = neighbors[entry]
            weight = weights[entry]
            rank = node_ranks[neighbor]
            is_better = (rank > best_rank) | (rank == best_rank) & (weight > best_weight)
            if is_better & (weight >= min_fraction * max_weight):
                best = neighbor
                best_rank = rank
                best_weight = weight
        offset_pointer(out, i)[0] = best


def find_max_rank_neighbors(
    graph: CsrMatrix, rows: np.ndarray, ranks: np.ndarray, min_weight_fraction: float
) -> np.ndarray:
    out = np.empty(len(rows), np.int32)
    arrays = map(make_read_only, (graph.data, graph.indices, graph.indptr))
    if len(rows):
        parallel_for = ParallelFor(len(rows), 10 + 3 * len(graph.data) / graph.shape[0])
        parallel_for.run_kernel(
            _find_max_rank_neighbors, *arrays, as_index_array(rows), ranks, min_weight_fraction, out
        )
    return out
