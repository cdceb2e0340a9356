"""Single-pass reductions: magnitude range, norms, assigned rdists, moments and partial sums."""

import math

import cupy
import numpy as np

from ...matrix import Array, CsrMatrix, Matrix
from ...points import Points
from ...protocols.primitives import PARTIAL_SUM_CHUNK, PARTIAL_SUM_LANES
from ..launch import get_kernel
from ..structs import ceil_power_of_two, make_plain_row_view, make_row_view


def compute_magnitude_range(values: Array) -> tuple[float, float]:
    # `values.size` is a separate argument, since it can overflow the 32-bit `n_features`.
    rows = make_plain_row_view(values.reshape(1, values.size))._replace(n_features=0)
    range_bits = cupy.zeros(2, np.uint64)
    get_kernel("compute_magnitude_range", INPUT_DTYPE=rows.type)(
        values.size, rows, values.size, range_bits
    )
    words = range_bits.get()
    words[1:] = -words[1:]
    max_abs, min_abs = words.view(np.float64).tolist()
    return max_abs, min_abs or math.inf


def compute_inverse_norms(matrix: Matrix) -> Array:
    rows = make_plain_row_view(matrix)
    out = cupy.empty(matrix.shape[0])
    is_sparse = isinstance(matrix, CsrMatrix)
    name = "compute_sparse_inverse_norms" if is_sparse else "compute_dense_inverse_norms"
    get_kernel(name, INPUT_DTYPE=rows.type)(8 * rows.n_samples, rows, out)
    return out


def compute_assigned_rdists(X: Points, Y: Points, labels: Array) -> Array:
    rows = make_row_view(X, X.scale)
    lanes = 8 if X.n_features >= 8 else 1
    out = cupy.empty(X.n_samples)
    kernel = get_kernel("compute_assigned_rdists", INPUT_DTYPE=rows.type)
    kernel(lanes * X.n_samples, rows, make_row_view(Y, X.scale), labels, lanes, out)
    return out


def compute_moments(X: Points, origin: np.ndarray) -> tuple[np.ndarray, float]:
    rows = make_row_view(X, X.scale)
    threads_per_row = ceil_power_of_two(X.n_features, 256)
    block_count = max(1, min(1024, X.n_samples * threads_per_row // 4096, 2**22 // X.n_features))
    partial_sums = cupy.zeros((block_count, 2, X.n_features))
    get_kernel("compute_moments", INPUT_DTYPE=rows.type)(
        256 * block_count, rows, cupy.asarray(origin), threads_per_row, partial_sums
    )
    sums, squares = partial_sums.sum(axis=0).get()
    return sums, float(squares.sum())


def compute_partial_sums(values: Array, weights: Array | None) -> Array:
    out = cupy.empty(math.ceil(len(values) / PARTIAL_SUM_CHUNK) * PARTIAL_SUM_LANES)
    get_kernel("compute_partial_sums")(
        len(out), values, weights, len(values), len(out), out, block_size=32
    )
    return out
