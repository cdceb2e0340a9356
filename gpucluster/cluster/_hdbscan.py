"""HDBSCAN: hierarchical density-based clustering."""

from collections.abc import Callable
from functools import cached_property
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from .._sklearn_compat import Hidden, Interval, StrOptions, validate_parameter_constraints
from ..algorithms.density import hdbscan
from ..algorithms.density.cluster_centers import compute_centroids, compute_medoids
from ..algorithms.neighbors.search import METRICS, NeighborSearch
from ..backend import Backend
from ..backend.interop import (
    convert_host_output,
    convert_output,
    copy_for_callback,
    is_tensor,
    read_matrix,
)
from ..backend.matrix import CsrMatrix, Matrix
from ..backend.metric import METRIC_ALIASES
from ..data.finite_rows import NonFiniteRows
from ..state.codecs import HDBSCAN_CODEC
from ..workloads import Workload, estimate_search
from ._base import DeviceEstimator
from ._index_cache import evict_cached_search, get_cached_search

_OPTIONAL_ATTRIBUTES = "centroids_", "medoids_", "minimum_spanning_tree_", "condensed_tree_"
_SELECTION_CONSTRAINTS: dict[str, Any] = {
    "min_cluster_size": [Interval(Integral, 2, None, closed="left")],
    "cluster_selection_epsilon": [Interval(Real, 0, None, closed="left")],
    "max_cluster_size": [Interval(Integral, 1, None, closed="left"), None],
    "cluster_selection_method": [StrOptions({"eom", "leaf"})],
    "allow_single_cluster": ["boolean"],
}


class HDBSCAN(ClusterMixin, DeviceEstimator):
    """Find clusters of varying density from an exact minimum spanning tree, in linear memory.

    Edges of equal weight are removed together, so the clusters do not depend on the row order.

    Parameters
    ----------
    min_cluster_size : int, default=5
        The minimum number of rows in a cluster.
    min_samples : int, default=None
        A row's core distance is the radius that contains this many rows, including itself. `None`
        means `min_cluster_size`.
    cluster_selection_epsilon : float, default=0.0
        Clusters that split at a smaller distance are merged again.
    max_cluster_size : int, default=None
        The "eom" method does not select clusters with more rows than this.
    metric : str or callable, default="euclidean"
        As for `DBSCAN`. "precomputed" takes a square matrix, or a sparse graph.
    metric_params : dict, default=None
        Keyword arguments of the metric, such as `p`. For a sparse graph, `max_distance` is the
        distance that connects otherwise disconnected components.
    alpha : float, default=1.0
        Divides the distances between rows, but not the core distances.
    algorithm, leaf_size, n_jobs
        Accepted and unused: they cannot affect the result. `gpucluster.set_num_threads` sets the
        thread count.
    cluster_selection_method : {"eom", "leaf"}, default="eom"
        "eom" selects the clusters with the maximum total stability, and "leaf" the leaves of the
        condensed tree.
    allow_single_cluster : bool, default=False
        Whether the root of the hierarchy may be selected as a cluster.
    store_centers : {"centroid", "medoid", "both"}, default=None
        Whether to compute `centroids_`, `medoids_` or both. `None` computes neither.
    copy : bool, default=True
        Whether the model stores a copy of `X` for `predict`, or a reference. `X` is never modified.
    prediction_data : bool, default=False
        Accepted and unused: `predict` is always available.
    gen_min_span_tree : bool, default=False
        Whether to set `minimum_spanning_tree_`.
    verbose : int, default=0
        1 shows progress bars.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Attributes
    ----------
    labels_ : array of shape (n,)
        The cluster index of each row; clusters are numbered by their first row. Noise is -1, a row
        with infinity -2, and a row with NaN -3.
    probabilities_ : array of shape (n,)
        The membership strength: the distance at which the cluster ends, divided by the distance at
        which the row leaves it. 0 for the labels -1 and -2, and NaN for -3.
    centroids_, medoids_ : float64 arrays of shape (clusters, d)
        Set according to `store_centers`. Rows are weighted by `probabilities_`.
    condensed_tree_ : NumPy record array
        The edges of the condensed hierarchy.
    minimum_spanning_tree_ : NumPy array of shape (n - 1, 3)
        Each edge as two row indices and their mutual reachability distance, by ascending distance.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the fit, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> HDBSCAN(2).fit([[0.0], [1.0], [8.0], [9.0], [30.0]]).labels_
    array([ 0,  0,  1,  1, -1])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **DeviceEstimator._parameter_constraints,
        **_SELECTION_CONSTRAINTS,
        "min_samples": [Interval(Integral, 1, None, closed="left"), None],
        "metric": [StrOptions({*METRICS, *METRIC_ALIASES, "pyfunc"}), callable],
        "metric_params": [dict, None],
        "alpha": [Interval(Real, 0, None, closed="neither")],
        "algorithm": [StrOptions({"auto", "brute", "kd_tree", "ball_tree"})],
        "leaf_size": [Interval(Integral, 1, None, closed="left")],
        "n_jobs": [Integral, None],
        "store_centers": [StrOptions({"centroid", "medoid", "both"}), None],
        "copy": ["boolean", Hidden(StrOptions({"warn"}))],  # saved models hold "warn"
        "prediction_data": ["boolean"],
        "gen_min_span_tree": ["boolean"],
        "verbose": ["verbose"],
    }
    _state_codec = HDBSCAN_CODEC

    def __init__(
        self,
        min_cluster_size: int = 5,
        min_samples: int | None = None,
        cluster_selection_epsilon: float = 0.0,
        max_cluster_size: int | None = None,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 40,
        n_jobs: int | None = None,
        cluster_selection_method: str = "eom",
        allow_single_cluster: bool = False,
        store_centers: str | None = None,
        copy: bool | str = True,
        *,
        prediction_data: bool = False,
        gen_min_span_tree: bool = False,
        verbose: int = 0,
        device: str | None = None,
    ) -> None:
        self.min_cluster_size = min_cluster_size
        self.min_samples = min_samples
        self.cluster_selection_epsilon = cluster_selection_epsilon
        self.max_cluster_size = max_cluster_size
        self.metric = metric
        self.metric_params = metric_params
        self.alpha = alpha
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.cluster_selection_method = cluster_selection_method
        self.allow_single_cluster = allow_single_cluster
        self.store_centers = store_centers
        self.copy = copy
        self.prediction_data = prediction_data
        self.gen_min_span_tree = gen_min_span_tree
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Build the cluster hierarchy of `X` and select the clusters.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d) or (n, n)
            The input rows, or their distances if `metric` is "precomputed".
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        self : HDBSCAN
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            for name in _OPTIONAL_ATTRIBUTES:
                self.__dict__.pop(name, None)
            evict_cached_search(self)
            self._run_fit(X, backend)
        return self

    def predict(self, X: Any) -> Any:
        """Assign each row the label of its nearest training row, or -1 if it is too distant.

        A row gets that label if its core distance among the training rows, and its distance to the
        nearest one divided by `alpha`, are both below the distance at which the cluster splits from
        its parent. The training rows get `labels_`. With "precomputed", `X` holds the distances to
        the training rows.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        labels : array of shape (n,)
            Encoded as in `labels_`.
        """
        return self._apply_rowwise(X, self._predict_labels, np.intp)

    def cut(self, min_cluster_size: int | None = None, **selection_params: Any) -> Any:
        """Return the labels that a fit with another `min_cluster_size` gives.

        `min_samples` keeps its fitted value. `cluster_selection_method`,
        `cluster_selection_epsilon`, `max_cluster_size` and `allow_single_cluster` may be overridden
        too. The model is not modified.

        Parameters
        ----------
        min_cluster_size : int, default=None
            The minimum number of rows in a cluster. `None` keeps the fitted value.
        **selection_params
            New values of the other selection parameters.

        Returns
        -------
        labels : array of shape (n,)
            Encoded as in `labels_`.
        """
        check_is_fitted(self)
        if unknown := selection_params.keys() - _SELECTION_CONSTRAINTS:
            raise ValueError(
                f"cut cannot change {', '.join(sorted(unknown))}; it takes "
                f"{', '.join(_SELECTION_CONSTRAINTS)}."
            )
        if min_cluster_size is not None:
            selection_params["min_cluster_size"] = min_cluster_size
        validate_parameter_constraints(_SELECTION_CONSTRAINTS, selection_params, "cut")
        labels = hdbscan.select_clusters(
            self._fit.tree, {**self._fit.selection_params, **selection_params}
        ).labels
        return convert_host_output(
            self._fit.non_finite_rows.expand_to_all_rows(labels), self.labels_
        )

    def dbscan_clustering(self, cut_distance: float, min_cluster_size: int = 5) -> Any:
        """Label the components that mutual reachability distances below `cut_distance` connect.

        These are DBSCAN's clusters without their border rows. Components with fewer than
        `min_cluster_size` rows are noise.

        Parameters
        ----------
        cut_distance : float
            The distance at which the spanning tree is cut.
        min_cluster_size : int, default=5
            The minimum number of rows in a cluster.

        Returns
        -------
        labels : array of shape (n,)
            Encoded as in `labels_`.
        """
        check_is_fitted(self)
        if not isinstance(cut_distance, Real) or not float(cut_distance) >= 0:
            raise ValueError(f"cut_distance must be a number >= 0; got {cut_distance!r}.")
        is_integer = isinstance(min_cluster_size, Real) and float(min_cluster_size).is_integer()
        if not is_integer or min_cluster_size < 1:
            raise ValueError(
                f"min_cluster_size must be a positive integer; got {min_cluster_size!r}."
            )
        labels = hdbscan.cut_at_distance(self._fit.tree, float(cut_distance), int(min_cluster_size))
        return convert_host_output(
            self._fit.non_finite_rows.expand_to_all_rows(labels), self.labels_
        )

    @cached_property
    def condensed_tree_(self) -> np.ndarray:
        """Records of `parent`, `child`, `lambda_val` and `child_size`, built on first access.

        A child leaves its parent at the distance `1 / lambda_val`. IDs below `n` are row indices,
        and `n` is the root.
        """
        check_is_fitted(self)
        return hdbscan.build_condensed_table(self._fit, len(self.labels_))

    @property
    def _single_linkage_tree_(self) -> np.ndarray:
        """Private in scikit-learn too, but the only source of a dendrogram there."""
        check_is_fitted(self)
        return hdbscan.build_merge_table(self._fit)

    def _estimate_fit(self, X: Any) -> Workload:
        workload = estimate_search("spanning_tree", X, metric=self._resolve_metric()[0])
        return workload.add_families("scores", "distances") if self.store_centers else workload

    def _estimate_prediction(self, X: Any) -> Workload:
        return estimate_search("neighbors", X, self._rows, self._fit.metric)

    def _estimate_row_bytes(self, n_features: int) -> int:
        return 50

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        precomputed = self.metric == "precomputed"
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = not precomputed
        tags.input_tags.pairwise = tags.input_tags.positive_only = precomputed
        return tags

    def _run_fit(self, X: Any, backend: Backend) -> None:
        metric, options = self._resolve_metric()
        precomputed = metric == "precomputed"
        if precomputed and self.store_centers:
            raise ValueError("store_centers is not supported with metric='precomputed'.")
        matrix = self._read_input(X, backend, reset=True)
        max_distance = _pop_max_distance(options, matrix) if precomputed else 0.0
        non_finite_rows = (
            NonFiniteRows() if precomputed else NonFiniteRows.from_matrix(backend, matrix)
        )
        finite_matrix = non_finite_rows.drop_non_finite(backend, matrix)
        alpha = float(self.alpha)
        min_samples = self._resolve_min_samples(finite_matrix.shape[0], non_finite_rows)

        neighbor_search = NeighborSearch(backend, finite_matrix, metric, options)
        selection_params = {name: getattr(self, name) for name in _SELECTION_CONSTRAINTS}
        self._fit, selection, edges = hdbscan.fit_hdbscan(
            neighbor_search,
            non_finite_rows,
            metric,
            min_samples,
            alpha,
            max_distance,
            selection_params,
            self.verbose,
        )
        labels, probabilities, _ = selection
        self._rows = None if precomputed else _copy_input(X, matrix, backend) if self.copy else X
        self.labels_ = convert_host_output(non_finite_rows.expand_to_all_rows(labels), X)
        self.probabilities_ = convert_host_output(
            non_finite_rows.expand_to_all_rows(probabilities, 0.0, np.nan), X
        )
        if self.store_centers in ("centroid", "both"):
            self.centroids_ = convert_output(
                compute_centroids(backend, finite_matrix, labels, probabilities), backend, X
            )
        if self.store_centers in ("medoid", "both"):
            self.medoids_ = convert_output(
                compute_medoids(neighbor_search, metric, labels, probabilities), backend, X
            )
        if self.gen_min_span_tree:
            self.minimum_spanning_tree_ = hdbscan.build_edge_table(
                edges, non_finite_rows.get_finite_indices(neighbor_search.n_samples)
            )

    def _resolve_metric(self) -> tuple[Any, dict[str, Any]]:
        """Return the metric and its options, resolving the aliases of scikit-learn's trees."""
        metric = self.metric
        options = dict(self.metric_params or {})
        if metric != "pyfunc":
            return metric if callable(metric) else METRIC_ALIASES.get(metric, metric), options
        if not callable(options.get("func")):
            raise ValueError("metric='pyfunc' needs a function as metric_params['func'].")
        return options.pop("func"), options

    def _resolve_min_samples(self, n_samples: int, non_finite_rows: NonFiniteRows) -> int:
        qualifier = "" if non_finite_rows.codes is None else " without NaN or infinity"
        if n_samples < 2:
            raise ValueError(
                f"HDBSCAN needs at least 2 rows{qualifier}; got n_samples={n_samples}."
            )
        min_samples = int(self.min_cluster_size if self.min_samples is None else self.min_samples)
        if min_samples > n_samples:
            origin = " (taken from min_cluster_size)" if self.min_samples is None else ""
            raise ValueError(
                f"min_samples={min_samples}{origin} exceeds the {n_samples} rows{qualifier}."
            )
        return min_samples

    def _predict_labels(self, matrix: Matrix, backend: Backend) -> np.ndarray:
        fit = self._fit

        def build_index(backend: Backend) -> NeighborSearch:
            return hdbscan.build_fitted_index(backend, fit, read_matrix(self._rows, backend))

        def get_index(queries: Matrix) -> NeighborSearch:
            if self._rows is None:
                return NeighborSearch.for_precomputed_queries(backend, len(fit.labels))
            return get_cached_search(self, (fit,), build_index, backend, queries)

        return hdbscan.predict_labels(backend, fit, matrix, get_index)


def _pop_max_distance(options: dict[str, Any], distances: Matrix) -> float:
    """Remove and return `options["max_distance"]`. As in scikit-learn, dense input ignores it."""
    value = options.pop("max_distance", 0.0)
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"max_distance must be a finite number >= 0; got {value!r}.")
    return float(value) if isinstance(distances, CsrMatrix) else 0.0


def _copy_input(X: Any, matrix: Matrix, backend: Backend) -> Any:
    """Copy the rows, preserving the device and the precision of `X`."""
    if is_tensor(X):
        return X.detach().clone()
    if isinstance(matrix, CsrMatrix):
        return copy_for_callback(matrix, backend, X)
    return convert_output(matrix.copy(), backend, X)
