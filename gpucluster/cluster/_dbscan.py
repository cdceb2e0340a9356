"""DBSCAN: clusters as connected regions of high density."""

import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClusterMixin

from .._sklearn_compat import Interval, StrOptions
from ..algorithms.density.dbscan import compute_dbscan_labels, predict_dbscan_labels
from ..algorithms.neighbors.search import METRICS, NeighborSearch
from ..backend import Backend
from ..backend.interop import convert_output, copy_for_callback, read_matrix, to_native_array
from ..backend.matrix import BFLOAT16, Array, CsrMatrix, Matrix, take_rows
from ..data.weights import read_weights
from ..state.codecs import DBSCAN_CODEC
from ..workloads import Workload, estimate_search
from ._base import DeviceEstimator
from ._index_cache import evict_cached_search, get_cached_search


class DBSCAN(ClusterMixin, DeviceEstimator):
    """Density-based clustering with scikit-learn's labels, in memory independent of `eps`.

    A row is a *core* row if at least `min_samples` rows lie within `eps` of it. Core rows within
    `eps` of each other form a cluster, together with the other rows within `eps` of them. All
    remaining rows are noise.

    Parameters
    ----------
    eps : float, default=0.5
        The radius of a neighborhood, boundary included. See `gpucluster.plots.plot_k_distances`.
    min_samples : int, default=5
        The minimum row count, or total weight, in the neighborhood of a core row, including the row
        itself.
    metric : str or callable, default="euclidean"
        A name from `gpucluster.metrics.pairwise_distances` runs on the device; "haversine" takes
        latitude, longitude and `eps` in radians. SciPy's other metrics, "nan_euclidean" and a
        function of two rows are evaluated for all pairs on the host. With "precomputed", `X` is a
        square distance matrix, or a sparse graph whose missing entries are not neighbors.
    metric_params : dict, default=None
        Keyword arguments of the metric.
    algorithm, leaf_size, n_jobs
        Accepted and unused: they cannot affect the result. `gpucluster.set_num_threads` sets the
        thread count.
    p : float, default=None
        The order of "minkowski", unless `metric_params` has one. `None` means 2.
    verbose : int, default=0
        1 shows a progress bar.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Attributes
    ----------
    labels_ : int64 array of shape (n,)
        The cluster index of each row, or -1 for noise. Clusters are numbered by their first core
        row. A border row of several clusters gets the lowest index.
    core_sample_indices_ : int64 array of shape (cores,)
        The indices of the core rows, ascending.
    components_ : array or sparse matrix of shape (cores, d)
        A copy of the core rows.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the fit, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> DBSCAN(eps=1.0, min_samples=2).fit_predict([[0.0], [1.0], [5.0], [8.0], [9.0]])
    array([ 0,  0, -1,  1,  1])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **DeviceEstimator._parameter_constraints,
        "eps": [Interval(Real, 0, None, closed="neither")],
        "min_samples": [Interval(Integral, 1, None, closed="left")],
        "metric": [StrOptions(set(METRICS)), callable],
        "metric_params": [dict, None],
        "algorithm": [StrOptions({"auto", "ball_tree", "brute", "kd_tree"})],
        "leaf_size": [Interval(Integral, 1, None, closed="left")],
        "p": [Interval(Real, 0, np.inf, closed="both"), None],
        "n_jobs": [Integral, None],
        "verbose": ["verbose"],
    }
    _state_codec = DBSCAN_CODEC
    _predicts_from_labels = True

    def __init__(
        self,
        eps: float = 0.5,
        *,
        min_samples: int = 5,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        device: str | None = None,
    ) -> None:
        self.eps = eps
        self.min_samples = min_samples
        self.metric = metric
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`.

        A weight is equivalent to that many copies of its row. A negative weight reduces the total
        of every neighborhood that contains the row.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d) or (n, n)
            The input rows, or their distances if `metric` is "precomputed".
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.
        sample_weight : array of shape (n,), default=None
            The weight of each row. `None` gives every row the weight 1.

        Returns
        -------
        self : DBSCAN
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            self._run_fit(X, sample_weight, backend)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the model to `X` and return `labels_`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        labels : int64 array of shape (n,)
            The cluster index of each row, or -1 for noise.
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def predict(self, X: Any) -> Any:
        """Assign each row the lowest cluster index that has a core row within `eps`, or -1.

        With "precomputed", `X` holds the distances to all training rows.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        labels : int64 array of shape (n,)
            The cluster index of each row, or -1 for noise.
        """
        return self._apply_rowwise(X, self._predict_labels, np.int64)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags

    def _estimate_fit(self, X: Any) -> Workload:
        return estimate_search("neighbors", X, metric=self.metric)

    def _estimate_prediction(self, X: Any) -> Workload:
        return estimate_search("neighbors", X, self.components_, self.metric)

    def _run_fit(self, X: Any, sample_weight: Any, backend: Backend) -> None:
        evict_cached_search(self)
        matrix = self._read_input(X, backend, reset=True)
        weights = read_weights(sample_weight, matrix.shape[0], allow_negative=True)
        if self.p is not None and (self.metric_params or {}).get("p", self.p) != self.p:
            message = f"Parameter p is found in metric_params, so p={self.p} is ignored."
            warnings.warn(message, SyntaxWarning, stacklevel=3)
        options = {"p": self.p} if self.metric == "minkowski" else {}
        neighbor_search = NeighborSearch(
            backend, matrix, self.metric, options | (self.metric_params or {})
        )
        labels, core_mask = compute_dbscan_labels(
            neighbor_search, float(self.eps), int(self.min_samples), weights, self.verbose
        )
        self._metric_options = neighbor_search.options
        del neighbor_search
        core_indices = backend.xp.flatnonzero(core_mask)
        self.labels_ = convert_output(labels, backend, X)
        self.core_sample_indices_ = convert_output(core_indices, backend, X)
        self.components_ = _export_rows(matrix, core_indices, backend, X)

    def _predict_labels(self, matrix: Matrix, backend: Backend) -> Array:
        xp = backend.xp
        labels, core_indices = (
            backend.to_device(to_native_array(array, backend))
            for array in (self.labels_, self.core_sample_indices_)
        )
        if self.metric == "precomputed":
            neighbor_search = NeighborSearch.for_precomputed_queries(backend, len(labels))
        elif len(core_indices):
            dependencies = self.components_, self.labels_, self.metric
            neighbor_search = get_cached_search(
                self, dependencies, self._build_core_search, backend, matrix
            )
        else:
            # Constructed only to validate the values.
            NeighborSearch(
                backend, matrix, self.metric, self._metric_options, merge_duplicates=False
            )
            return xp.full(matrix.shape[0], -1, np.int64)
        return predict_dbscan_labels(
            neighbor_search,
            labels,
            core_indices,
            float(self.eps),
            neighbor_search.validate_operand(matrix),
        )

    def _build_core_search(self, backend: Backend) -> NeighborSearch:
        components = read_matrix(self.components_, backend, "components_")
        return NeighborSearch(backend, components, self.metric, self._metric_options)


def _export_rows(matrix: Matrix, indices: Array, backend: Backend, output_template: Any) -> Any:
    if not len(indices):
        return convert_output(backend.xp.empty((0, matrix.shape[1])), backend, output_template)
    selected_rows = take_rows(backend.xp, matrix, indices)
    if isinstance(selected_rows, CsrMatrix):
        return copy_for_callback(selected_rows, backend, output_template)
    if selected_rows.dtype == BFLOAT16:  # only PyTorch tensors have this dtype
        bit_patterns = convert_output(selected_rows.view(np.int16), backend, output_template)
        return bit_patterns.view(output_template.dtype)
    return convert_output(selected_rows, backend, output_template)


def dbscan(
    X: Any,
    eps: float = 0.5,
    *,
    min_samples: int = 5,
    metric: str | Callable[..., float] = "minkowski",
    metric_params: dict[str, Any] | None = None,
    algorithm: str = "auto",
    leaf_size: int = 30,
    p: float | None = 2,
    sample_weight: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    device: str | None = None,
) -> tuple[Any, Any]:
    """Run `DBSCAN` and return the core rows and the labels.

    Parameters
    ----------
    X, sample_weight
        As in `DBSCAN.fit`.
    eps : float, default=0.5
        A constant added to every cell. Not allowed with `sparse=True`.
    min_samples, metric, metric_params, algorithm, leaf_size, p, n_jobs, verbose, device
        As in `DBSCAN`.

    Returns
    -------
    core_sample_indices : int64 array of shape (cores,)
        The indices of the core rows, ascending.
    labels : int64 array of shape (n,)
        The cluster index of each row, or -1 for noise.
    """
    model = DBSCAN(
        eps,
        min_samples=min_samples,
        metric=metric,
        metric_params=metric_params,
        algorithm=algorithm,
        leaf_size=leaf_size,
        p=p,
        n_jobs=n_jobs,
        verbose=verbose,
        device=device,
    ).fit(X, sample_weight=sample_weight)
    return model.core_sample_indices_, model.labels_
