"""Estimates of a call's work, from the shapes of its inputs and its parameters alone.

The unit of work is one term of a dense distance, about one multiply-add. An estimate has to be
right only within a small factor: near the threshold in `dispatch`, both devices are as fast.
"""

import math
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .backend.interop import import_array, is_sparse
from .backend.metric import NATIVE_METRICS, Metric

_WORK_PER_PAIR = 16  # in addition to the work per feature
_WORK_PER_STORED_VALUE = 8  # of a sparse row
_PAIRS_PER_ROW_READ = 16  # reading a row costs as much as this many of its distances
_MIN_PAIRS_PER_QUERY = 1000  # of a tree search; doubles with every two features
_KMEANS_PASS_COUNT = 20  # seeding and Lloyd steps
_MINIBATCH_STEP_COUNT = 100
_SOLVER_PASS_COUNT = 30  # of mean shift, affinity propagation and the eigensolver
_UNKNOWN_LENGTH = 2.0**31  # of a Dask collection, whose shape may hold NaN or a delayed value


class Workload(NamedTuple):
    """What `dispatch.select_backend` needs to know about a call."""

    families: tuple[str, ...]  # the kernel families that it may launch: keys of `selfcheck.CHECKS`
    work: float
    inputs: tuple[Any, ...] = ()  # the arrays that must be on the device; `None` is ignored
    result_bytes: float = 0  # set where the result can be larger than the input

    def add_families(self, *families: str) -> "Workload":
        return self._replace(families=(*self.families, *families))

    def scale_work(self, count: float) -> "Workload":
        return self._replace(work=self.work * count)


class InputSize(NamedTuple):
    row_count: float
    pair_work: float  # of one distance between such rows
    byte_count: float


def get_size(data: Any) -> InputSize:
    """Accepts any object: invalid input raises later, where it is read."""
    if type(data) is np.ndarray and data.ndim == 2:  # saves a one-row prediction microseconds
        return InputSize(len(data), data.shape[1] + _WORK_PER_PAIR, data.nbytes)
    if isinstance(data, InputSize):
        return data
    shape = getattr(data, "shape", None)
    if hasattr(data, "__dlpack__") and not isinstance(shape, tuple):  # DLPack requires no shape
        data = import_array(data)
        shape = data.shape
    elif isinstance(data, list | tuple) and data:
        first_row = data[0]
        is_list = isinstance(first_row, list | tuple)
        shape = len(data), *([len(first_row)] if is_list else getattr(first_row, "shape", ()))
    if not isinstance(shape, tuple) or not shape:
        return InputSize(0, 0, 0)
    lengths = [
        float(length) if isinstance(length, Integral) else _UNKNOWN_LENGTH for length in shape
    ]
    feature_count = lengths.pop() if len(lengths) > 1 else 1
    row_count = math.prod(lengths)
    item_size = getattr(getattr(data, "dtype", None), "itemsize", 8)
    if is_sparse(data):
        row_work = _WORK_PER_STORED_VALUE * data.nnz / max(1, row_count)
        return InputSize(row_count, row_work + _WORK_PER_PAIR, data.nnz * (item_size + 4))
    return InputSize(
        row_count, feature_count + _WORK_PER_PAIR, row_count * feature_count * item_size
    )


def get_transposed_size(data: Any) -> InputSize:
    """Return the size of `data.T`. Every estimate accepts an `InputSize` instead of an array."""
    size = get_size(data)
    return InputSize(
        max(0, size.pair_work - _WORK_PER_PAIR), size.row_count + _WORK_PER_PAIR, size.byte_count
    )


def _estimate_pass(X: Any, pairs_per_row: float, metric: Any = "euclidean") -> float:
    """A GPU saves no work on precomputed distances, or on those that the host computes."""
    if not (isinstance(metric, Metric) or (isinstance(metric, str) and metric in NATIVE_METRICS)):
        return 0
    size = get_size(X)
    return size.row_count * (pairs_per_row + _PAIRS_PER_ROW_READ) * size.pair_work


def estimate_scan(family: str, *inputs: Any) -> Workload:
    """A pass with no pairwise distances, which the CPU runs as fast as it transfers the rows."""
    return Workload((family,), 0, inputs)


def estimate_pairs(family: str, X: Any, Y: Any = None, metric: Any = "euclidean") -> Workload:
    """A reduction over all distances from the rows of `X` to those of `Y`, or of `X`."""
    row_count = get_size(X if Y is None else Y).row_count
    return Workload((family,), _estimate_pass(X, row_count, metric), (X, None if Y is X else Y))


def estimate_distance_matrix(X: Any, Y: Any = None, metric: Any = "euclidean") -> Workload:
    """Also for batches of shape `(batch_count, row_count, feature_count)`."""
    shape: Any = getattr(X, "shape", ())
    batch_count = max(1, shape[0]) if len(shape) == 3 else 1
    element_count = get_size(X).row_count * get_size(X if Y is None else Y).row_count / batch_count
    workload = estimate_pairs("distances", X, Y, metric).scale_work(1 / batch_count)
    return workload._replace(result_bytes=4 * element_count)


def estimate_search(family: str, X: Any, Y: Any = None, metric: Any = "euclidean") -> Workload:
    """A neighbor search for each row of `X` among the rows of `Y`, or of `X`."""
    size = get_size(X if Y is None else Y)
    feature_count = math.inf if is_sparse(X) else size.pair_work - _WORK_PER_PAIR
    pairs_per_row = min(size.row_count, _MIN_PAIRS_PER_QUERY * 2 ** min(32, feature_count / 2))
    families = family, "labels"  # duplicate rows are merged first
    return Workload(families, _estimate_pass(X, pairs_per_row, metric), (X, None if Y is X else Y))


def estimate_kmeans(X: Any, n_clusters: int, n_init: int = 1) -> Workload:
    return estimate_kmeans_step(X, n_clusters).scale_work(_KMEANS_PASS_COUNT * n_init)


def estimate_kmeans_step(X: Any, n_clusters: int, centers: Any = None) -> Workload:
    return Workload(("kmeans",), _estimate_pass(X, int(n_clusters)), (X, centers))


def estimate_seeding(X: Any, n_clusters: int) -> Workload:
    return estimate_kmeans_step(X, n_clusters).scale_work(2 + math.log(n_clusters))


def estimate_minibatch(X: Any, n_clusters: int, batch_size: int) -> Workload:
    """The batches, and one pass that labels all rows."""
    batch_fraction = min(1, int(batch_size) / max(1, get_size(X).row_count))
    return estimate_kmeans_step(X, n_clusters).scale_work(
        1 + _MINIBATCH_STEP_COUNT * batch_fraction
    )


def estimate_quantization(X: Any, n_codes: int) -> Workload:
    """Finding the distinct rows, k-means on those, and the search for each row's code."""
    size = get_size(X)
    max_distinct_rows = 256.0 ** min(8, size.byte_count / max(1, size.row_count))
    distinct_size = size._replace(row_count=min(size.row_count, max_distinct_rows))
    stages = estimate_scan("labels", X), estimate_kmeans(distinct_size, n_codes)
    return combine_workloads(*stages).add_families("distances")


def estimate_hierarchy(X: Any, method: str, metric: Any, has_connectivity: bool) -> Workload:
    if has_connectivity:  # the host merges
        return estimate_scan("distances", X).add_families("neighbors")
    if method in ("ward", "single"):
        return estimate_search("ward" if method == "ward" else "spanning_tree", X, metric=metric)
    return estimate_pairs("linkage", X, metric=metric).add_families("labels")


def estimate_solver(family: str, X: Any, is_sparse_graph: bool = False) -> Workload:
    """Iterations over all pairs of rows, or over the edges of a graph."""
    row_count = get_size(X).row_count
    pair_count = row_count * min(row_count, _MIN_PAIRS_PER_QUERY if is_sparse_graph else math.inf)
    return Workload((family,), _SOLVER_PASS_COUNT * pair_count * _WORK_PER_PAIR, (X,))


def estimate_mean_shift(X: Any) -> Workload:
    return estimate_search("neighbors", X).scale_work(_SOLVER_PASS_COUNT).add_families("distances")


def estimate_sampled_pairs(
    family: str, X: Any, sample_size: Any, metric: Any = "euclidean"
) -> Workload:
    """All distances among `sample_size` rows of `X`, or with `None` among all rows."""
    workload = estimate_pairs(family, X, metric=metric)
    if isinstance(sample_size, Integral):
        return workload.scale_work(min(1, int(sample_size) / max(1, get_size(X).row_count)) ** 2)
    return workload


def combine_workloads(*workloads: Workload) -> Workload:
    """For stages that run on one device, with the inputs of the first."""
    families = dict.fromkeys(family for workload in workloads for family in workload.families)
    work = sum(workload.work for workload in workloads)
    return workloads[0]._replace(families=tuple(families), work=work)
