"""Lock-free concurrent union-find. The root of a set is its lowest index.

A parent's index never exceeds its child's, so a stale read still yields an ancestor, and the
resulting sets do not depend on the order of the operations.
"""

import numpy as np

from ...jit.atomics import atomic_cas, atomic_load
from ...jit.decorators import jit_function, jit_inline, jit_kernel
from ...jit.scheduler import WorkRange, dispatch_parallel
from ...jit.simd import offset_pointer
from ...jit.threads import ParallelFor
from ...jit.vector import Pointer
from ..distance.exact_distance import make_read_only


@jit_inline
def find_root(parents: Pointer, item: int) -> int:
    parent = atomic_load(parents, item)
    while True:
        grandparent = atomic_load(parents, parent)
        if grandparent == parent:
            return int(parent)
        parents[item] = grandparent
        item = parent
        parent = grandparent


@jit_function
def union_sets(parents: Pointer, a: int, b: int) -> int:
    """Merge the sets of `a` and `b`, and return the root."""
    while True:
        a = find_root(parents, a)
        b = find_root(parents, b)
        if a > b:
            a, b = b, a
        if a == b or atomic_cas(parents, b, b, a):
            return a


@jit_kernel
def _union_pairs(
    work_range: WorkRange, parents: np.ndarray, first: np.ndarray, second: np.ndarray
) -> None:
    if dispatch_parallel(work_range):
        return
    for i in range(work_range.start, work_range.stop):
        union_sets(
            offset_pointer(parents, 0),
            np.int64(offset_pointer(first, i)[0]),
            np.int64(offset_pointer(second, i)[0]),
        )


@jit_kernel
def compress_paths(parents: np.ndarray) -> None:
    """Set each item's parent to its root."""
    links = offset_pointer(parents, 0)
    for i in range(parents.size):
        links[i] = links[links[i]]


def as_index_array(items: np.ndarray) -> np.ndarray:
    return make_read_only(np.ascontiguousarray(items, np.int32))


def union_pairs(component_labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    if len(first):
        ParallelFor(len(first), 5.0).run_kernel(
            _union_pairs, component_labels, as_index_array(first), as_index_array(second)
        )
        compress_paths(component_labels)
