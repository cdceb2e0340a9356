"""Pairwise distance matrices and nearest-row search."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..algorithms.distance.host_metrics import HostDistanceFunction
from ..algorithms.distance.host_pairwise import compute_host_argmin, compute_host_distance_matrix
from ..algorithms.distance.pairwise import (
    compute_assigned_distances,
    compute_distance_matrix,
    make_metric,
    wrap_operands,
)
from ..backend import Backend, use_backend
from ..backend.interop import (
    convert_host_output,
    convert_output,
    copy_for_callback,
    import_array,
    read_matrix,
)
from ..backend.matrix import Array, CsrMatrix, Matrix, take_dense_rows, upcast_half
from ..backend.metric import COSINE, HAVERSINE, Metric
from ..data.streaming import check_resident_memory, plan_stream, split_rows, stream_blocks
from ..dispatch import select_backend
from ..workloads import estimate_distance_matrix, estimate_pairs

_NAN_TOLERANT_METRICS = "sqeuclidean", "chebyshev", "minkowski"
"""The native metrics for which scikit-learn honors `ensure_all_finite`."""


def pairwise_distances(
    X: Any,
    Y: Any = None,
    metric: str | Callable[..., float] = "euclidean",
    *,
    n_jobs: int | None = None,
    ensure_all_finite: bool | str = True,
    device: str | None = None,
    **kwds: Any,
) -> Any:
    """Compute the distance from every row of `X` to every row of `Y`.

    For the metrics that run on the device, the relative error from the float64 definition is at
    most 1e-5 for float32 input and 1e-9 for float64, even for rows that are close together and far
    from the origin.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d), or array of shape (b, n, d)
        The first set of rows, or a batch of `b` sets.
    Y : array or sparse matrix of shape (m, d), or array of shape (b, m, d), default=None
        The second set of rows. `None` means `X`. With three axes, `X[i]` is compared only with
        `Y[i]`.
    metric : str or callable, default="euclidean"
        On the device: "euclidean" ("l2"), "sqeuclidean", "manhattan" ("l1", "cityblock"), "cosine",
        "chebyshev", "minkowski", or "haversine" (latitude and longitude in radians). On the host,
        and without batches: SciPy's other metrics, any metric with feature weights `w`,
        "nan_euclidean", or a function of two rows, which may be of any type, such as strings.
        "precomputed" validates the distances `X` and returns them.
    n_jobs
        Accepted and unused: see `gpucluster.set_num_threads`.
    ensure_all_finite : bool or "allow-nan", default=True
        `True` rejects NaN and infinity, "allow-nan" only infinity, and `False` neither. Non-finite
        input is processed on the host. "euclidean", "manhattan", "cosine" and "haversine" always
        reject both.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.
    **kwds
        Keyword arguments of the metric, such as `p` for "minkowski" and `squared` for "euclidean".

    Returns
    -------
    distances : array of shape (n, m) or (b, n, m)
        float32 if both inputs are float32 or narrower; float64 otherwise, and for SciPy's other
        metrics.
    """
    if ensure_all_finite not in (True, False, "allow-nan"):
        raise ValueError(
            f"ensure_all_finite must be True, False or 'allow-nan'; got {ensure_all_finite!r}."
        )
    backend = select_backend(device, estimate_distance_matrix(X, Y, metric))
    is_self_distance = Y is None or Y is X

    def compute_on_host(resolved_metric: HostDistanceFunction) -> Any:
        result = compute_host_distance_matrix(
            X, None if is_self_distance else Y, resolved_metric, ensure_all_finite
        )
        return convert_host_output(result, X)

    with use_backend(backend):
        if metric == "precomputed":
            return _validate_precomputed(X, Y, backend, ensure_all_finite)
        resolved_metric = make_metric(metric, kwds)
        if isinstance(resolved_metric, HostDistanceFunction):
            return compute_on_host(resolved_metric)
        batch_count, rows = _read_batches(X, backend, "X")
        other_batch_count, other_rows = (
            (batch_count, rows) if is_self_distance else _read_batches(Y, backend, "Y")
        )
        if batch_count != other_batch_count:
            raise ValueError(
                "X and Y must both be matrices, or batches of equally many; got the shapes "
                f"{tuple(np.shape(X))} and {tuple(np.shape(Y))}."
            )
        allows_non_finite = (
            ensure_all_finite in (False, "allow-nan") and metric in _NAN_TOLERANT_METRICS
        )
        if allows_non_finite and not all(
            math.isfinite(_compute_max_magnitude(operand, backend))
            for operand in (rows, other_rows)
        ):
            return compute_on_host(
                HostDistanceFunction(metric, {k: v for k, v in kwds.items() if v is not None})
            )
        rows, other_rows = _densify_for_haversine(resolved_metric, rows, other_rows, backend)
        out = compute_distance_matrix(backend, rows, other_rows, resolved_metric, batch_count or 1)
        if is_self_distance and resolved_metric.code == COSINE:  # zero rows too
            out.reshape(len(out), -1)[:, :: out.shape[1] + 1] = 0
        return convert_output(out if batch_count else out[0], backend, X)


def pairwise_distances_argmin(
    X: Any,
    Y: Any,
    *,
    axis: int = 1,
    metric: str | Callable[..., float] = "euclidean",
    metric_kwargs: dict[str, Any] | None = None,
    device: str | None = None,
) -> Any:
    """Find the nearest row of `Y` for each row of `X`. Ties go to the lowest index.

    No distance matrix is stored. An undefined distance ranks after all others.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The query rows.
    Y : array or sparse matrix of shape (m, d)
        The reference rows.
    axis : {0, 1}, default=1
        0 swaps the roles of `X` and `Y`.
    metric, metric_kwargs, device
        As `metric`, `**kwds` and `device` in `pairwise_distances`.

    Returns
    -------
    indices : int64 array of shape (n,)
        Row indices into `Y`.
    """
    return _compute_argmin(X, Y, axis, make_metric(metric, metric_kwargs), device, False)[0]


def pairwise_distances_argmin_min(
    X: Any,
    Y: Any,
    *,
    axis: int = 1,
    metric: str | Callable[..., float] = "euclidean",
    metric_kwargs: dict[str, Any] | None = None,
    device: str | None = None,
) -> tuple[Any, Any]:
    """Find the nearest row of `Y` for each row of `X`, and the distance to it.

    Parameters
    ----------
    X, Y, axis, metric, metric_kwargs, device
        As in `pairwise_distances_argmin`.

    Returns
    -------
    indices : int64 array of shape (n,)
        Row indices into `Y`.
    distances : array of shape (n,)
        The distance from each row of `X` to its nearest row.
    """
    return _compute_argmin(X, Y, axis, make_metric(metric, metric_kwargs), device, True)


def _compute_argmin(
    X: Any,
    Y: Any,
    axis: int,
    resolved_metric: Metric | HostDistanceFunction,
    device: str | None,
    return_distances: bool,
) -> tuple[Any, Any]:
    """Return the indices and the distances, which may be `None` unless `return_distances`."""
    if axis not in (0, 1):
        raise ValueError(f"axis must be 0 or 1; got {axis!r}.")
    backend = select_backend(device, estimate_pairs("distances", X, Y, resolved_metric))
    operands, names = ((X, Y), ("X", "Y")) if axis else ((Y, X), ("Y", "X"))
    if isinstance(resolved_metric, HostDistanceFunction):
        indices, distances = compute_host_argmin(*operands, resolved_metric, names)
        return convert_host_output(indices, X), convert_host_output(distances, X)

    def search_block(queries: Matrix, references: Matrix) -> list[Array]:
        queries, references = _densify_for_haversine(resolved_metric, queries, references, backend)
        rows, other_rows = wrap_operands(backend, queries, references, resolved_metric, names)
        indices = backend.distance.compute_argmin(rows, other_rows)
        distances = (
            [compute_assigned_distances(rows, other_rows, indices)] if return_distances else []
        )
        return [indices.astype(np.int64), *distances]

    with use_backend(backend):
        check_resident_memory(operands[1], backend, 0, f"A search among the rows of {names[1]}")
        references = read_matrix(operands[1], backend, names[1])
        if plan := plan_stream([operands[0]], backend, 16):
            blocks = stream_blocks(split_rows(operands[0], plan), plan, backend)
            block_results = [
                list(map(backend.to_host, search_block(block, references))) for block in blocks
            ]
            result = [
                convert_host_output(np.concatenate(values), X)
                for values in zip(*block_results, strict=True)
            ]
        else:
            results = search_block(read_matrix(operands[0], backend, names[0]), references)
            result = [convert_output(values, backend, X) for values in results]
        return result[0], result[1] if return_distances else None


def _densify_for_haversine(
    metric: Metric, X: Matrix, Y: Matrix, backend: Backend
) -> tuple[Matrix, Matrix]:
    """Densify sparse operands for haversine, whose two columns also take less memory dense."""

    def densify_operand(operand: Matrix) -> Matrix:
        if metric.code == HAVERSINE and isinstance(operand, CsrMatrix) and operand.shape[1] == 2:
            return take_dense_rows(backend.xp, operand, backend.xp.arange(operand.shape[0]))
        return operand

    return densify_operand(X), densify_operand(Y)


def _compute_max_magnitude(matrix: Matrix, backend: Backend) -> float:
    """Return the maximum absolute value, or NaN if the matrix contains one."""
    values = matrix.data if isinstance(matrix, CsrMatrix) else matrix
    return backend.primitives.compute_magnitude_range(values)[0]


def _read_batches(data: Any, backend: Backend, name: str) -> tuple[int | None, Any]:
    """Return the batch count (`None` for a 2D matrix), and all rows as one matrix."""
    if isinstance(data, list | tuple):
        data = np.asarray(data)
    data = import_array(data)
    shape: Any = getattr(data, "shape", ())
    if len(shape) != 3:
        return None, read_matrix(data, backend, name)
    return shape[0], read_matrix(data.reshape(shape[0] * shape[1], shape[2]), backend, name)


def _validate_precomputed(X: Any, Y: Any, backend: Backend, ensure_all_finite: bool | str) -> Any:
    matrix = read_matrix(X, backend)
    shape = matrix.shape[0], matrix.shape[0] if Y is None else np.shape(Y)[0]
    if tuple(matrix.shape) != shape:
        raise ValueError(f"Precomputed distances must have the shape {shape}; got {matrix.shape}.")
    values = upcast_half(matrix.data if isinstance(matrix, CsrMatrix) else matrix)
    if ensure_all_finite and not math.isfinite(_compute_max_magnitude(matrix, backend)):
        if bool((backend.xp.abs(values) == np.inf).any()):
            raise ValueError("Input X contains infinity: drop or impute those values.")
        if ensure_all_finite != "allow-nan":
            raise ValueError("Input X contains NaN: drop or impute those values.")
    if bool((values < 0).any()):
        raise ValueError("Precomputed distances need non-negative values; X has a negative one.")
    if isinstance(matrix, CsrMatrix):
        return copy_for_callback(matrix, backend, X)
    return convert_output(values, backend, X)
