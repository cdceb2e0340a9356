"""Affinity propagation's message updates (cuda_kernels/affinity_propagation/messages.cu)."""

import cupy
import numpy as np

from ...matrix import Array, indptr_to_rows
from ..distance.pack import C_TYPES
from ..launch import get_device_limits, get_kernel

_PREFETCH_COUNT = 4
_THREADS_PER_COLUMN = 8  # as in messages.cu
_THREADS_PER_SM = 1024
_RESERVED_SHARED_BYTES = 2048  # per block: static shared memory and the driver's reservation
_MIN_ROWS_PER_BLOCK = 8  # keeps the partial sums small relative to the messages


class DenseMessages:
    def __init__(self, S: Array, max_abs: float, damping: float, max_iter: int) -> None:
        n_samples = len(S)
        self.S = S
        self.c_type = C_TYPES[S.itemsize]
        sm_count, max_shared_bytes, _ = get_device_limits()
        # Two blocks per multiprocessor hide barrier latency, if both can cache a whole row.
        column_bytes = 8 + S.itemsize
        block_bytes = n_samples * column_bytes + _RESERVED_SHARED_BYTES
        blocks_per_sm = 2 if 2 * block_bytes <= max_shared_bytes else 1
        max_cached_count = (max_shared_bytes - _RESERVED_SHARED_BYTES) // column_bytes // 32 * 32
        self.cached_count = min(n_samples, max_cached_count)
        self.shared_bytes = self.cached_count * column_bytes
        warps_per_row = -(-n_samples // (32 * _PREFETCH_COUNT))
        self.block_size = min(_THREADS_PER_SM // blocks_per_sm, warps_per_row * 32)
        self.block_count = min(blocks_per_sm * sm_count, -(-n_samples // _MIN_ROWS_PER_BLOCK))
        width = -(-n_samples // 16) * 16
        matrix_shape = n_samples, width
        shapes = matrix_shape, matrix_shape, n_samples, n_samples, (self.block_count, width)
        self.state = *(cupy.zeros(shape, np.float64) for shape in shapes), width, n_samples, damping

    def update_messages(self) -> Array:
        out = cupy.empty(len(self.S))
        launch_options = {"block_size": self.block_size, "shared_bytes": self.shared_bytes}
        kernel = get_kernel("update_messages", REAL=self.c_type)
        thread_count = self.block_count * self.block_size
        kernel(thread_count, self.S, self.state, self.cached_count, **launch_options)
        kernel = get_kernel("reduce_message_sums", REAL=self.c_type)
        kernel(_THREADS_PER_COLUMN * len(out), self.state, self.block_count, out, block_size=128)
        return out


def sum_cluster_similarities(S: Array, order: Array, offsets: Array) -> Array:
    n_samples = len(S)
    kernel = get_kernel("sum_cluster_similarities", REAL=C_TYPES[S.itemsize])
    out = cupy.empty(n_samples, S.dtype)
    sorted_labels = indptr_to_rows(cupy, offsets, n_samples)
    kernel(n_samples, S, n_samples, order, offsets, sorted_labels, out, block_size=64)
    return out
