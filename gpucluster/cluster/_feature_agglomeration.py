"""Agglomerative clustering of features."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ..algorithms.kmeans.centers import compute_exact_means
from ..backend import Backend
from ..backend.interop import convert_host_output, import_array, is_on_gpu, is_tensor, to_numpy
from ..backend.matrix import Array, CsrMatrix, Matrix, upcast_half
from ..backend.metric import EUCLIDEAN, Metric
from ..backend.points import Points
from ..data.blocks import iter_block_ranges
from ..data.labels import read_codes
from ..data.weights import Weights
from ..workloads import Workload, estimate_scan, get_transposed_size
from ._agglomerative import AgglomerativeClustering


class FeatureAgglomeration(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, AgglomerativeClustering
):
    """Cluster the columns of a dense matrix, and pool each cluster into one column.

    The other parameters, the attributes and `cut` are those of `AgglomerativeClustering`, applied
    to features instead of rows.

    Parameters
    ----------
    pooling_func : callable, default=numpy.mean
        Reduces the columns of a cluster to one. `numpy.mean` is computed on the device. Any other
        function is called on the host, with a NumPy array of one cluster's columns and `axis=1`.

    Examples
    --------
    >>> FeatureAgglomeration(2).fit_transform([[0.0, 1.0, 9.0], [2.0, 3.0, 7.0]])
    array([[0.5, 9. ],
           [2.5, 7. ]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **AgglomerativeClustering._parameter_constraints,
        "pooling_func": [callable],
    }
    _item_name: ClassVar[str] = "feature"
    _predicts_from_labels = True

    def __init__(
        self,
        n_clusters: int | None = 2,
        *,
        metric: str | Callable[..., Any] = "euclidean",
        memory: Any = None,
        connectivity: Any = None,
        compute_full_tree: bool | str = "auto",
        linkage: str = "ward",
        pooling_func: Callable[..., Any] = np.mean,
        distance_threshold: float | None = None,
        compute_distances: bool = False,
        verbose: int = 0,
        device: str | None = None,
    ) -> None:
        super().__init__(
            n_clusters,
            metric=metric,
            memory=memory,
            connectivity=connectivity,
            compute_full_tree=compute_full_tree,
            linkage=linkage,
            distance_threshold=distance_threshold,
            compute_distances=compute_distances,
            verbose=verbose,
            device=device,
        )
        self.pooling_func = pooling_func

    @available_if(lambda self: False)
    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Not available: `labels_` describes the features, not the rows."""

    def transform(self, X: Any) -> Any:
        """Pool the columns of each cluster into an `(n, n_clusters_)` array.

        Parameters
        ----------
        X : array of shape (n, d)
            The input rows.

        Returns
        -------
        pooled : array of shape (n, n_clusters_)
            The result of `pooling_func` for each row and cluster.
        """
        self._check_fitted()
        return self._apply_rowwise(X, self._pool_features, np.float32, self.n_clusters_)

    def _pool_features(self, matrix: Matrix, backend: Backend) -> Array:
        labels = to_numpy(self.labels_)
        points = Points(backend, _check_dense(matrix), Metric(EUCLIDEAN))
        points.check_finite()
        if self.pooling_func is np.mean:
            return _average_columns(points, labels)
        rows = upcast_half(backend.to_host(points.matrix))
        groups = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        return np.stack(
            [self.pooling_func(rows[:, column_indices], axis=1) for column_indices in groups],
            axis=1,
        )

    def inverse_transform(self, X: Any) -> Any:
        """Copy each pooled value to all features of its cluster. `X` may be a single row.

        Parameters
        ----------
        X : array of shape (n, n_clusters_) or (n_clusters_,)
            Pooled values, as `transform` returns them.

        Returns
        -------
        expanded : array of shape (n, d) or (d,)
            One column for each original feature.
        """
        check_is_fitted(self)
        pooled = import_array(X)
        if not (is_tensor(pooled) or is_on_gpu(pooled)):
            pooled = np.asarray(pooled)
        if tuple(pooled.shape[-1:]) != (self.n_clusters_,):
            raise ValueError(
                f"X must have a column for each of the {self.n_clusters_} clusters; got the shape "
                f"{tuple(pooled.shape)}."
            )
        return pooled[..., convert_host_output(np.array(to_numpy(self.labels_)), pooled)]

    def _estimate_fit(self, X: Any) -> Workload:
        return super()._estimate_fit(get_transposed_size(X))._replace(inputs=(X,))

    def _estimate_prediction(self, X: Any) -> Workload:
        return estimate_scan("scores", X)

    def _estimate_row_bytes(self, n_features: int) -> int:
        return 8 * n_features  # the transposed copy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self.n_clusters_

    def _read_items(self, X: Any, backend: Backend) -> Matrix:
        rows = _check_dense(self._read_input(X, backend, reset=True))
        n_samples, n_features = rows.shape
        columns = backend.xp.empty(rows.shape[::-1], rows.dtype)
        block_rows = max(64, backend.max_stored_elements // (16 * n_features))  # fits in the cache
        for start in range(0, n_samples, block_rows):
            columns[:, start : start + block_rows] = rows[start : start + block_rows].T
        return columns


def _check_dense(matrix: Matrix) -> Array:
    if isinstance(matrix, CsrMatrix):
        raise ValueError("FeatureAgglomeration needs dense data, but X is sparse: use X.toarray().")
    return matrix


def _average_columns(X: Points, labels: np.ndarray) -> Array:
    """Compute the mean of each cluster of columns, as the centroids of the transposed matrix."""
    backend = X.backend
    codes = read_codes(backend.to_device(labels), backend)
    means = backend.xp.empty((X.n_samples, codes.n_clusters), X.dtype)
    weights = Weights(backend, X.n_features, None)
    for start, stop in iter_block_ranges(X.n_samples, 16 * X.n_features):
        columns = Points(backend, X.matrix[start:stop].T.copy(), X.metric)
        means[start:stop] = compute_exact_means(columns, codes, weights)[0].T
    return means
