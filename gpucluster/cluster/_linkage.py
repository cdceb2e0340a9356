"""Functions that return a full hierarchy, in scikit-learn's or SciPy's format."""

import inspect
import math
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import squareform

from ..algorithms.hierarchy.agglomerative import LINKAGE_METHODS, build_hierarchy
from ..algorithms.hierarchy.condensed_ward import build_condensed_ward_tree
from ..algorithms.hierarchy.connectivity import ConnectivityGraph
from ..backend import Backend, get_backend, use_backend
from ..backend.host.merge_tree import MergeTree
from ..backend.interop import (
    convert_host_output,
    copy_for_callback,
    import_array,
    is_on_gpu,
    read_matrix,
    to_numpy,
)
from ..backend.matrix import CsrMatrix, Matrix, upcast_half
from ..data.blocks import iter_block_ranges
from ..data.streaming import check_resident_memory
from ..dispatch import select_backend
from ..workloads import estimate_hierarchy

_DISTANCE_TOLERANCE = 1e-5  # rounding error allowed, relative to the largest element


def linkage(
    X: Any,
    method: str = "single",
    metric: str | Callable[..., float] = "euclidean",
    *,
    verbose: int = 0,
    device: str | None = None,
) -> np.ndarray:
    """Compute the linkage matrix of the rows of `X`, for SciPy's `dendrogram` and `fcluster`.

    Parameters
    ----------
    X : array of shape (n, d)
        The input rows, or the `n * (n - 1) / 2` condensed distances from SciPy's `pdist`. Ward
        linkage of condensed distances runs on the host, and assumes that they are Euclidean.
    method : {"single", "ward", "average", "complete"}, default="single"
        The `linkage` of `AgglomerativeClustering`.
    metric : str or callable, default="euclidean"
        As for `AgglomerativeClustering`.
    verbose : int, default=0
        1 shows a progress bar.
    device : str, default=None
        As for `AgglomerativeClustering`.

    Returns
    -------
    Z : float64 NumPy array of shape (n - 1, 4)
        Row `i` describes node `n + i`: its two children, their distance, and the number of rows in
        the node.

    Examples
    --------
    >>> linkage([[0.0], [1.0], [5.0]], "complete")
    array([[0., 1., 1., 2.],
           [2., 3., 5., 3.]])
    """
    if _is_vector(X):
        condensed = np.asanyarray(to_numpy(X))
        row_count = _count_rows(condensed)
        if method == "ward":
            check_hierarchy_sizes(row_count, 1)
            return build_condensed_ward_tree(condensed, row_count, verbose).to_linkage_matrix()
        X = _to_square_form(np.asarray(condensed), row_count)
        metric = "precomputed"
    return _build_tree(X, method, metric, None, verbose, device)[0].to_linkage_matrix()


def ward_tree(
    X: Any,
    *,
    connectivity: Any = None,
    n_clusters: int | None = None,
    return_distance: bool = False,
    device: str | None = None,
) -> tuple[Any, ...]:
    """Run `linkage_tree` with Ward linkage.

    For a merge at distance `h`, the sum of squares increases by `h * h / 2`.

    Parameters
    ----------
    X : array of shape (n, d) or (n,)
        The input rows.
    connectivity, n_clusters, return_distance, device
        As in `linkage_tree`.

    Returns
    -------
    children, n_connected_components, n_leaves, parents, distances
        As in `linkage_tree`.
    """
    return linkage_tree(X, connectivity, n_clusters, "ward", "l2", return_distance, device=device)


def linkage_tree(
    X: Any,
    connectivity: Any = None,
    n_clusters: int | None = None,
    linkage: str = "complete",
    affinity: str | Callable[..., Any] = "euclidean",
    return_distance: bool = False,
    *,
    device: str | None = None,
) -> tuple[Any, ...]:
    """Compute the hierarchy of the rows of `X`, in scikit-learn's format.

    Parameters
    ----------
    X : array of shape (n, d) or (n,)
        The input rows.
    connectivity : matrix of shape (n, n), default=None
        A graph that restricts merges to adjacent clusters.
    n_clusters : int, default=None
        With `connectivity`, merging stops when this many clusters remain.
    linkage : {"complete", "average", "single", "ward"}, default="complete"
        As for `AgglomerativeClustering`.
    affinity : str or callable, default="euclidean"
        The `metric` of `AgglomerativeClustering`.
    return_distance : bool, default=False
        Whether to also return `distances`.
    device : str, default=None
        As for `AgglomerativeClustering`.

    Returns
    -------
    children : array of shape (merges, 2)
        Row `i` holds the two children of node `n + i`.
    n_connected_components : int
        The number of components of `connectivity`, or 1 without it.
    n_leaves : int
        The number of rows of `X`.
    parents : array of shape (n + merges,), or None without `connectivity`
        The parent of each node.
    distances : array of shape (merges,)
        The linkage distance of each merge. Returned only if `return_distance` is true.
    """
    if n_clusters is not None and (not isinstance(n_clusters, Integral) or n_clusters < 1):
        raise ValueError(f"n_clusters must be a positive integer or None; got {n_clusters!r}.")
    if _is_vector(X):
        X = import_array(X)
        X = X[:, None] if is_on_gpu(X) or hasattr(X, "detach") else np.asarray(X)[:, None]
    if connectivity is None and n_clusters is not None:
        warnings.warn(
            "Partial build of the tree needs connectivity: n_clusters is ignored, and the tree is "
            "built in full.",
            stacklevel=2,
        )
    cluster_count = 1 if connectivity is None else int(n_clusters or 1)
    tree, component_count = _build_tree(
        X, linkage, affinity, connectivity, 0, device, cluster_count
    )
    parents = None if connectivity is None else tree.compute_parents(tree.n_samples - cluster_count)
    merge_count = count_reported_merges(tree, linkage, cluster_count)
    children, heights = (
        convert_host_output(array[:merge_count], X) for array in (tree.children, tree.nodes.heights)
    )
    result = (
        children,
        component_count,
        tree.n_samples,
        None if parents is None else convert_host_output(parents, X),
    )
    return (*result, heights) if return_distance else result


def count_reported_merges(tree: MergeTree, method: str, cluster_count: int) -> int:
    """Return scikit-learn's merge count at `cluster_count`; its single linkage is always full."""
    return tree.n_samples - (1 if method == "single" else cluster_count)


def check_hierarchy_sizes(n_samples: int, cluster_count: int, item_name: str = "sample") -> None:
    if n_samples < 2:
        raise ValueError(f"X has {n_samples} {item_name}(s), and a hierarchy needs a minimum of 2.")
    if cluster_count > n_samples:
        raise ValueError(
            f"Cannot extract more clusters than {item_name}s: n_clusters={cluster_count}, with "
            f"{n_samples} {item_name}s."
        )


def warn_if_distance_matrix(matrix: Matrix, metric: Any, backend: Backend) -> None:
    """Emit SciPy's warning if rows that are read as features look like pairwise distances."""
    if metric == "precomputed" or not _is_distance_matrix(matrix, backend):
        return
    from scipy.cluster.hierarchy import ClusterWarning

    warnings.warn(
        "The symmetric non-negative hollow observation matrix X looks like an uncondensed distance "
        "matrix, but its rows are read as features. If it holds distances, set "
        "metric='precomputed', or pass scipy.spatial.distance.squareform(X) to linkage.",
        ClusterWarning,
        stacklevel=4,
    )


def _is_distance_matrix(matrix: Matrix, backend: Backend) -> bool:
    row_count, feature_count = matrix.shape
    if isinstance(matrix, CsrMatrix) or row_count != feature_count:
        return False
    xp = backend.xp
    tolerance = _DISTANCE_TOLERANCE * backend.primitives.compute_magnitude_range(matrix)[0]
    diagonal = upcast_half(matrix[xp.arange(row_count), xp.arange(row_count)])
    if not float(xp.abs(diagonal).max()) <= tolerance < math.inf:
        return False
    for start, stop in iter_block_ranges(row_count, row_count):
        rows = upcast_half(matrix[start:stop])
        columns = upcast_half(matrix[:, start:stop].copy())
        if float(rows.min()) < -tolerance or float(xp.abs(rows - columns.T).max()) > tolerance:
            return False
    return True


def apply_matrix_metric(
    matrix: Matrix, metric: Any, backend: Backend, output_template: Any
) -> tuple[Matrix, Any]:
    """Evaluate a `metric` that maps all rows to a distance matrix. Others are returned as is."""
    if not callable(metric):
        return matrix, metric
    try:
        inspect.signature(metric).bind(matrix)
    except (TypeError, ValueError):
        return matrix, metric
    distances = read_matrix(
        metric(copy_for_callback(matrix, backend, output_template)), backend, "metric(X)"
    )
    if distances.shape != (matrix.shape[0],) * 2:
        raise ValueError(
            f"metric(X) returned shape {distances.shape} for {matrix.shape[0]} rows. It must "
            "return their square matrix of distances, or require two rows as arguments."
        )
    return distances, "precomputed"


def _build_tree(
    X: Any,
    method: str,
    metric: Any,
    connectivity: Any,
    verbose: int,
    device: str | None,
    cluster_count: int = 1,
) -> tuple[MergeTree, int]:
    if method not in LINKAGE_METHODS:
        raise ValueError(
            f"Unknown linkage option {method!r}: use one of {', '.join(LINKAGE_METHODS)}."
        )
    workload = estimate_hierarchy(X, method, metric, connectivity is not None)
    backend = select_backend(device, workload)
    with use_backend(backend):
        if metric != "precomputed":
            check_resident_memory(X, backend, 0, "A linkage")
        matrix = read_matrix(X, backend)
        check_hierarchy_sizes(matrix.shape[0], cluster_count)
        warn_if_distance_matrix(matrix, metric, backend)
        graph = None
        if connectivity is not None:
            graph = ConnectivityGraph.from_matrix(connectivity, matrix.shape[0])
        if graph is None and method != "ward":
            matrix, metric = apply_matrix_metric(matrix, metric, backend, X)
        tree = build_hierarchy(backend, matrix, method, metric, graph, verbose)
        del matrix  # lets use_backend release its device memory
    return tree, graph.component_count if graph else 1


def _is_vector(X: Any) -> bool:
    return not sparse.issparse(X) and len(X.shape if hasattr(X, "shape") else np.shape(X)) == 1


def _count_rows(condensed: np.ndarray) -> int:
    n_samples = (1 + math.isqrt(1 + 8 * len(condensed))) // 2
    if n_samples * (n_samples - 1) != 2 * len(condensed):
        raise ValueError(
            f"X is a vector of {len(condensed)} values, which is not the number of pairs of any "
            "n rows. For rows of one feature, pass X.reshape(-1, 1)."
        )
    return n_samples


def _to_square_form(condensed: np.ndarray, row_count: int) -> np.ndarray:
    get_backend("cpu").check_available_memory(
        row_count**2 * condensed.itemsize, "The square form of X"
    )
    return squareform(condensed, "tomatrix")
