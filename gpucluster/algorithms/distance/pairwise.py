"""Pairwise distances between two matrices on one device."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, CsrMatrix, Matrix, get_working_dtype, slice_rows
from ...backend.metric import (
    EUCLIDEAN,
    HAVERSINE,
    METRIC_ALIASES,
    NATIVE_METRICS,
    Metric,
    parse_metric,
    resolve_metric,
)
from ...backend.points import Points
from ...data.blocks import iter_block_ranges
from .host_metrics import HOST_METRICS, HostDistanceFunction
from .rdist import rdist_to_dist

_METRICS = frozenset({*NATIVE_METRICS, *HOST_METRICS, *METRIC_ALIASES})

_IGNORED_OPTIONS = (
    "X_norm_squared",
    "Y_norm_squared",
    "ensure_all_finite",
    "n_jobs",
    "working_memory",
)
"""Keywords that scikit-learn accepts as metric options, but that do not affect a distance."""


def make_metric(metric: Any, options: dict[str, Any] | None) -> Metric | HostDistanceFunction:
    """Return a native `Metric` if the backends support it, and otherwise a host function."""
    options = {key: value for key, value in (options or {}).items() if key not in _IGNORED_OPTIONS}
    if callable(metric):
        return HostDistanceFunction(metric, options)
    name = resolve_metric(metric, _METRICS)
    options = {key: value for key, value in options.items() if value is not None}
    if name in HOST_METRICS or (np.ndim(options.get("w", 0)) and name != "haversine"):
        return HostDistanceFunction(name, options)
    return parse_metric(name, **options)


def check_feature_counts(first: int, second: int, names: tuple[str, str] = ("X", "Y")) -> None:
    if first != second:
        raise ValueError(
            f"{names[0]} has {first} features and {names[1]} has {second}; they must have the "
            "same number."
        )


def check_operand_shapes(X: Matrix, Y: Matrix, metric: Metric) -> None:
    check_feature_counts(X.shape[1], Y.shape[1])
    any_sparse = isinstance(X, CsrMatrix) or isinstance(Y, CsrMatrix)
    if metric.code == HAVERSINE and (X.shape[1] != 2 or any_sparse):
        raise ValueError(
            "The haversine metric needs 2 dense columns, latitude and longitude in radians; got "
            f"{X.shape[1]} {'sparse' if any_sparse else 'dense'} ones."
        )


def _wrap_first_operand(
    backend: Backend, X: Matrix, Y: Matrix, metric: Metric, name: str = "X"
) -> Points:
    check_operand_shapes(X, Y, metric)
    only_y_is_sparse = isinstance(Y, CsrMatrix) and not isinstance(X, CsrMatrix)
    return Points(
        backend, backend.distance.dense_to_csr(X) if only_y_is_sparse else X, metric, name
    )


def wrap_operands(
    backend: Backend, X: Matrix, Y: Matrix, metric: Metric, names: tuple[str, str] = ("X", "Y")
) -> tuple[Points, Points]:
    """Return both operands, validated for `compute_argmin` and `compute_assigned_rdists`."""
    rows = _wrap_first_operand(backend, X, Y, metric, names[0])
    return rows, rows.validate_operand(Y, names[1])


def compute_distance_matrix(
    backend: Backend, X: Matrix, Y: Matrix, metric: Metric, batch_count: int = 1
) -> Array:
    """Return `(batch_count, n, m)` distances, in float32 unless an operand is float64."""
    rows = _wrap_first_operand(backend, X, Y, metric)
    dtype = np.promote_types(rows.dtype, get_working_dtype(Y.dtype))
    rows = rows.with_pairwise_packing(dtype)
    shape = rows.n_samples, Y.shape[0] // batch_count
    byte_count = shape[0] * shape[1] * dtype.itemsize
    if not rows.is_sparse and rows.packing.dtype != dtype:
        byte_count *= 3
    backend.check_available_memory(byte_count, f"A matrix of {shape[0]:,} x {shape[1]:,} distances")
    out = backend.distance.compute_pairwise_distances(
        rows, rows.validate_operand(Y, "X" if Y is X else "Y"), batch_count
    )
    return out.astype(dtype, copy=False)


def compute_assigned_distances(X: Points, Y: Points, labels: Array) -> Array:
    """Return the distance from each row `X[i]` to `Y[labels[i]]`."""
    values = rdist_to_dist(X, X.backend.distance.compute_assigned_rdists(X, Y, labels))
    with np.errstate(over="ignore"):
        return values.astype(np.promote_types(X.dtype, Y.dtype), copy=False)


def iter_center_distances(backend: Backend, centers: Matrix) -> Iterator[tuple[slice, Array]]:
    """Yield blocks of the Euclidean distances between centers, with an infinite diagonal."""
    n_clusters = centers.shape[0]
    for start, stop in iter_block_ranges(n_clusters, n_clusters):
        rows = slice_rows(centers, start, stop)
        distances = compute_distance_matrix(backend, rows, centers, Metric(EUCLIDEAN))[0]
        distances.reshape(-1)[start :: n_clusters + 1] = np.inf
        yield slice(start, stop), distances
