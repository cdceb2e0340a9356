"""Union-find (cuda_kernels/primitives/union_find.cuh)."""

import cupy
import numpy as np

from ...matrix import Array
from ...protocols.neighbors import SENTINEL
from ..launch import get_kernel


def flatten_sets(parents: Array) -> None:
    get_kernel("flatten_sets")(len(parents), parents, len(parents), None, None)


def union_pairs(component_labels: Array, first: Array, second: Array) -> None:
    pairs = cupy.asarray(first, order="C"), cupy.asarray(second, order="C")
    get_kernel("union_pairs")(len(first), component_labels, *pairs, len(first))
    flatten_sets(component_labels)


def label_by_min_row(parents: Array, rows: Array) -> None:
    """Replace each element of `parents` by the minimum of `rows` over its set."""
    n_samples = len(parents)
    min_rows = cupy.full(n_samples, SENTINEL, np.int32)
    get_kernel("flatten_sets")(n_samples, parents, n_samples, rows, min_rows)
    get_kernel("relabel_roots")(n_samples, parents, n_samples, min_rows)
