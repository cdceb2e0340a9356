"""Exact nearest neighbors."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from ..algorithms.neighbors.knn import find_nearest_rows
from ..algorithms.progress import track_progress
from ..backend import use_backend
from ..backend.interop import convert_output, read_matrix
from ..backend.matrix import get_working_dtype
from ..data.streaming import check_resident_memory
from ..dispatch import select_backend
from ..workloads import estimate_search


def kneighbors(
    X: Any,
    Y: Any = None,
    k: int = 5,
    metric: str | Callable[..., float] = "euclidean",
    *,
    verbose: int = 0,
    device: str | None = None,
    **kwds: Any,
) -> tuple[Any, Any]:
    """Find the `k` nearest rows of `Y` for each row of `X`, ordered by distance, then by index.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The query rows.
    Y : array or sparse matrix of shape (m, d), default=None
        The reference rows. `None` means `X`, so each row also finds itself.
    k : int, default=5
        The number of neighbors.
    metric : str or callable, default="euclidean"
        As in `DBSCAN`, except for "precomputed". Data-dependent metric parameters are estimated
        from `Y`.
    verbose : int, default=0
        1 shows a progress bar.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.
    **kwds
        Keyword arguments of the metric, such as `p` for "minkowski".

    Returns
    -------
    distances : array of shape (n, k)
        float64 if either input is float64 or holds integers; otherwise float32.
    indices : int64 array of shape (n, k)
        The row indices of the neighbors in `Y`.

    Examples
    --------
    >>> kneighbors([[2.0]], [[0.0], [3.0], [1.0]], k=2)
    (array([[1., 1.]]), array([[1, 2]]))
    """
    if metric == "precomputed":
        raise ValueError("kneighbors requires feature rows; metric cannot be 'precomputed'.")
    backend = select_backend(device, estimate_search("neighbors", X, Y, metric))
    with use_backend(backend):
        for operand in X, Y:
            check_resident_memory(operand, backend, 0, "kneighbors")
        queries = read_matrix(X, backend)
        references = queries if Y is None or Y is X else read_matrix(Y, backend, "Y")
        if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= references.shape[0]:
            raise ValueError(
                f"k must be an integer from 1 to the {references.shape[0]:,} rows searched; "
                f"got {k!r}."
            )
        with track_progress(verbose, "Neighbors", queries.shape[0], "row") as on_progress:
            distances, indices = find_nearest_rows(
                backend, queries, references, int(k), metric, kwds, on_progress
            )
        dtype = np.promote_types(
            get_working_dtype(queries.dtype), get_working_dtype(references.dtype)
        )
        with np.errstate(over="ignore"):
            distances = distances.astype(dtype, copy=False)
        indices = indices.astype(np.int64)
        return convert_output(distances, backend, X), convert_output(indices, backend, X)
