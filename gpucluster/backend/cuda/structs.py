"""Tuples for the structs that several kernels take, with fields in their C++ order."""

from typing import NamedTuple

from ..kernel_source import KERNEL_DTYPES
from ..matrix import Array, CsrMatrix, Matrix
from ..metric import EUCLIDEAN
from ..points import Points

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(KERNEL_DTYPES.values())}

Step = tuple[Array | None, int]
"""The `Progress` buffer of queued Lloyd steps, and a step index (distance/steps.cuh)."""

NO_STEP: Step = None, 0


class RowView(NamedTuple):
    data: Array
    indices: Array | None
    indptr: Array | None
    inverse_norms: Array | None
    n_samples: int
    n_features: int
    type: int
    code: int
    p: float
    scale: float


def make_plain_row_view(matrix: Matrix, scale: float = 1.0) -> RowView:
    """Return a view for kernels that do not use the metric."""
    is_sparse = isinstance(matrix, CsrMatrix)
    data, indices, indptr = (
        (matrix.data, matrix.indices, matrix.indptr) if is_sparse else (matrix, None, None)
    )
    n_samples, n_features = matrix.shape
    return RowView(
        data,
        indices,
        indptr,
        None,
        n_samples,
        n_features,
        _DTYPE_CODES[matrix.dtype],
        EUCLIDEAN,
        2.0,
        scale,
    )


def make_row_view(points: Points, scale: float, matrix: Matrix | None = None) -> RowView:
    """`matrix`, if given, replaces `points.matrix` with the same rows in another format."""
    rows = make_plain_row_view(points.matrix if matrix is None else matrix, scale)
    metric = points.metric
    if metric.code == EUCLIDEAN:
        return rows
    return rows._replace(inverse_norms=points.inverse_norms, code=metric.code, p=metric.p)


def ceil_power_of_two(value: int, max_value: int) -> int:
    """Return the smallest power of two that is at least `value`, capped at `max_value`."""
    return min(max_value, 1 << (value - 1).bit_length())
