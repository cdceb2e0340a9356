"""Pairwise distances and the arg-min under metrics that are computed on the host."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array

from ...backend import get_backend
from ...backend.interop import to_numpy
from ...data.blocks import iter_block_ranges
from .host_metrics import HostDistanceFunction
from .pairwise import check_feature_counts


class _Operand(NamedTuple):
    rows: Any  # for a callable, a list
    shape: tuple[int, ...]
    is_low_precision: bool


def compute_host_distance_matrix(
    X: Any, Y: Any | None, distance_function: HostDistanceFunction, ensure_all_finite: bool | str
) -> np.ndarray:
    """If `Y` is `None`, each pair of rows is computed once, and the matrix is symmetric."""
    first, second, dtype = _read_operands(X, Y, distance_function, ("X", "Y"), ensure_all_finite)
    n = first.shape[0]
    m = second.shape[0]
    get_backend("cpu").check_available_memory(
        n * m * dtype.itemsize, f"A matrix of {n:,} x {m:,} distances"
    )
    out = np.empty((n, m), dtype)
    if Y is not None:
        for start, stop in iter_block_ranges(n, 4 * m):
            out[start:stop] = distance_function.compute_distances(
                first.rows[start:stop], second.rows
            )
        return out
    for start in range(0, n, distance_function.strip_rows):
        stop = min(n, start + distance_function.strip_rows)
        strip = distance_function.compute_distances(first.rows[start:stop], first.rows[start:])
        diagonal_block = strip[:, : stop - start]
        lower_mask = np.tri(stop - start, k=-1, dtype=bool)
        diagonal_block[lower_mask] = diagonal_block.T[lower_mask]
        out[start:stop, start:] = strip
        out[start:, start:stop] = strip.T
    if _is_scipy_metric(distance_function):
        np.fill_diagonal(out, 0)
    return out


def compute_host_argmin(
    X: Any, Y: Any, distance_function: HostDistanceFunction, names: tuple[str, str]
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `X`, return the lowest index of a nearest row of `Y`, and the distance."""
    first, second, dtype = _read_operands(X, None if Y is X else Y, distance_function, names, True)
    n = first.shape[0]
    indices = np.empty(n, np.int64)
    distances = np.empty(n, dtype)
    for start, stop in iter_block_ranges(n, 4 * second.shape[0]):
        block = distance_function.compute_distances(first.rows[start:stop], second.rows)
        indices[start:stop] = np.fmin(block, np.inf).argmin(axis=1)
        distances[start:stop] = block[np.arange(stop - start), indices[start:stop]]
    return indices, distances


def _is_scipy_metric(distance_function: HostDistanceFunction) -> bool:
    return isinstance(distance_function.metric, str) and distance_function.metric != "nan_euclidean"


def _read_operands(
    X: Any,
    Y: Any | None,
    distance_function: HostDistanceFunction,
    names: tuple[str, str],
    ensure_all_finite: bool | str,
) -> tuple[_Operand, _Operand, np.dtype]:
    """Return both operands and the dtype of their distances."""
    if distance_function.metric == "nan_euclidean":
        missing_values = distance_function.options.get("missing_values", np.nan)
        ensure_all_finite = "allow-nan" if np.isnan(missing_values) else True
    first = _read_operand(X, distance_function, names[0], ensure_all_finite)
    second = (
        first if Y is None else _read_operand(Y, distance_function, names[1], ensure_all_finite)
    )
    if not callable(distance_function.metric):
        check_feature_counts(first.shape[1], second.shape[1], names)
    distance_function.check_options(first.shape[-1])
    distance_function.estimate_options(first.rows if Y is None else None)
    is_low_precision = (
        first.is_low_precision
        and second.is_low_precision
        and not _is_scipy_metric(distance_function)
    )
    return first, second, np.dtype(np.float32 if is_low_precision else np.float64)


def _read_operand(
    data: Any, distance_function: HostDistanceFunction, name: str, ensure_all_finite: bool | str
) -> _Operand:
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked values: drop or fill them.")
    is_callable = callable(distance_function.metric)
    rows = check_array(
        to_numpy(data),
        accept_sparse="csr",
        dtype=None if is_callable else "numeric",
        ensure_2d=not is_callable,
        ensure_all_finite=ensure_all_finite,
        input_name=name,
    )
    shape = rows.shape
    is_low_precision = rows.dtype in (np.float16, np.float32)
    if is_callable:
        row_list = [rows[[i]] for i in range(shape[0])] if sparse.issparse(rows) else list(rows)
        return _Operand(row_list, shape, is_low_precision)
    values = rows.data if sparse.issparse(rows) else rows
    if distance_function.is_boolean and ((values != 0) & (values != 1)).any():
        message = (
            f"Data was converted to boolean for metric {distance_function.metric}: "
            f"{name} != 0 is used."
        )
        warnings.warn(message, DataConversionWarning, stacklevel=2)
    return _Operand(distance_function.convert_rows(rows), shape, is_low_precision)
