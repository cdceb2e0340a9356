"""Agglomerative clustering."""

from collections.abc import Callable
from functools import cached_property
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted, check_memory

from .._sklearn_compat import HasMethods, Interval, StrOptions
from ..algorithms.hierarchy.agglomerative import LINKAGE_METHODS, HierarchyFit, build_hierarchy
from ..algorithms.hierarchy.connectivity import ConnectivityGraph
from ..algorithms.neighbors.search import METRICS
from ..backend import Backend
from ..backend.host.merge_tree import MergeTree
from ..backend.interop import convert_host_output, copy_for_callback, read_matrix
from ..backend.matrix import Matrix
from ..state.codecs import HIERARCHY_CODEC
from ..workloads import Workload, estimate_hierarchy
from ._base import DeviceEstimator
from ._linkage import (
    apply_matrix_metric,
    check_hierarchy_sizes,
    count_reported_merges,
    warn_if_distance_matrix,
)


class AgglomerativeClustering(ClusterMixin, DeviceEstimator):
    """Repeatedly merge the two nearest clusters, exactly and in linear memory.

    Parameters
    ----------
    n_clusters : int or None, default=2
        The number of clusters at which the hierarchy is cut. It must be `None` if
        `distance_threshold` is set.
    metric : str or callable, default="euclidean"
        As for `DBSCAN`; Ward linkage accepts only "euclidean". "precomputed" reads the upper
        triangle of a square matrix. A callable takes two rows; without `connectivity`, a callable
        that accepts `X` alone must return the square distance matrix.
    memory : str or joblib.Memory, default=None
        Caches the hierarchy on disk. To try several cuts of one hierarchy, `cut` is simpler.
    connectivity : matrix of shape (n, n) or callable, default=None
        A graph that restricts merges to adjacent clusters. Except with Ward linkage, cluster
        distances then use only the pairs of rows that are edges. A callable builds the matrix from
        `X`.
    compute_full_tree : "auto" or bool, default="auto"
        With `connectivity`, `False` truncates `children_` and `distances_` at `n_clusters`. "auto"
        truncates them if `n_clusters >= max(100, n / 50)`.
    linkage : {"ward", "single", "average", "complete"}, default="ward"
        The distance between two clusters: derived from the increase in the sum of squares (ward),
        or the minimum (single), mean (average) or maximum (complete) distance between their rows.
    distance_threshold : float, default=None
        Clusters at this distance or greater are not merged.
    compute_distances : bool, default=False
        Whether to set `distances_`. It is always set if `distance_threshold` is given.
    verbose : int, default=0
        1 shows a progress bar.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Attributes
    ----------
    labels_ : array of shape (n,)
        The cluster index of each row.
    n_clusters_ : int
        The number of clusters in `labels_`.
    children_ : array of shape (n - 1, 2)
        Row `i` holds the two children of node `n + i`, in ascending order.
    distances_ : float64 array of shape (n - 1,)
        The linkage distance of each merge in `children_`.
    linkage_matrix_ : NumPy array of shape (n - 1, 4)
        The full hierarchy in SciPy's format.
    n_leaves_ : int
        The number of rows that were clustered.
    n_connected_components_ : int
        The number of components of `connectivity`, or 1 without it.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the fit, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> model = AgglomerativeClustering(2).fit([[0.0], [1.0], [8.0], [10.0]])
    >>> model.labels_, model.cut(n_clusters=3)
    (array([1, 1, 0, 0]), array([0, 0, 2, 1]))
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **DeviceEstimator._parameter_constraints,
        "n_clusters": [Interval(Integral, 1, None, closed="left"), None],
        "metric": [StrOptions({*METRICS}), callable],
        "memory": [str, HasMethods("cache"), None],
        "connectivity": "no_validation",  # any array type is accepted
        "compute_full_tree": [StrOptions({"auto"}), "boolean"],
        "linkage": [StrOptions({*LINKAGE_METHODS})],
        "distance_threshold": [Interval(Real, 0, None, closed="left"), None],
        "compute_distances": ["boolean"],
        "verbose": ["verbose"],
    }
    _item_name: ClassVar[str] = "sample"
    _state_codec = HIERARCHY_CODEC
    _fit: HierarchyFit

    def __init__(
        self,
        n_clusters: int | None = 2,
        *,
        metric: str | Callable[..., Any] = "euclidean",
        memory: Any = None,
        connectivity: Any = None,
        compute_full_tree: bool | str = "auto",
        linkage: str = "ward",
        distance_threshold: float | None = None,
        compute_distances: bool = False,
        verbose: int = 0,
        device: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.memory = memory
        self.connectivity = connectivity
        self.compute_full_tree = compute_full_tree
        self.linkage = linkage
        self.distance_threshold = distance_threshold
        self.compute_distances = compute_distances
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Build the hierarchy of `X` and cut it into clusters.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d), or array of shape (n, n)
            The input rows, or their distances if `metric` is "precomputed".
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        self : AgglomerativeClustering
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            self._check_cut_parameters()
            self._build_tree(self._read_items(X, backend), backend, X)
            self._set_cut_attributes(
                self._count_clusters(self.n_clusters, self.distance_threshold), X
            )
        return self

    def cut(self, n_clusters: int | None = None, *, distance: float | None = None) -> Any:
        """Return the labels that a fit with another `n_clusters` or `distance_threshold` gives.

        The model is not modified. Pass exactly one of the two arguments.

        Parameters
        ----------
        n_clusters : int, default=None
            The number of clusters.
        distance : float, default=None
            The distance threshold.

        Returns
        -------
        labels : array of shape (n,)
            The cluster index of each training row.
        """
        check_is_fitted(self)
        if (n_clusters is None) == (distance is None):
            raise ValueError("cut takes exactly one of n_clusters and distance.")
        if distance is None and not (isinstance(n_clusters, Integral) and int(n_clusters) > 0):
            raise ValueError(f"n_clusters must be a positive integer; got {n_clusters!r}.")
        if n_clusters is None and not (isinstance(distance, Real) and float(distance) >= 0):
            raise ValueError(f"distance must be a number >= 0; got {distance!r}.")
        cluster_count = self._count_clusters(n_clusters, distance)
        stops_early = distance is None and cluster_count >= self._fit.min_clusters_for_early_stop
        return convert_host_output(
            self._fit.tree.compute_labels(cluster_count, stops_early), self.labels_
        )

    @cached_property
    def linkage_matrix_(self) -> np.ndarray:
        """The full hierarchy as `gpucluster.cluster.linkage` returns it, built on first access."""
        check_is_fitted(self)
        return self._fit.tree.to_linkage_matrix()

    def _estimate_fit(self, X: Any) -> Workload:
        return estimate_hierarchy(X, self.linkage, self.metric, self.connectivity is not None)

    def _estimate_row_bytes(self, n_features: int) -> int:
        return 50 + 12 * n_features if self.linkage == "ward" else 0  # float64 centroids

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        precomputed = self.metric == "precomputed"
        tags.input_tags.sparse = self.linkage != "ward" and not precomputed
        tags.input_tags.pairwise = tags.input_tags.positive_only = precomputed
        return tags

    def _read_items(self, X: Any, backend: Backend) -> Matrix:
        """Return a matrix with one row for each item to cluster."""
        return self._read_input(X, backend, reset=True)

    def _check_cut_parameters(self) -> None:
        if (self.n_clusters is None) == (self.distance_threshold is None):
            raise ValueError(
                "Exactly one of n_clusters and distance_threshold must be None; got "
                f"{self.n_clusters} and {self.distance_threshold}."
            )
        if self.distance_threshold is not None and not self.compute_full_tree:
            raise ValueError("compute_full_tree must be True if distance_threshold is set.")

    def _build_tree(self, matrix: Matrix, backend: Backend, output_template: Any) -> None:
        n_samples = matrix.shape[0]
        connectivity = self.connectivity
        metric = self.metric
        graph = None
        check_hierarchy_sizes(n_samples, int(self.n_clusters or 1), self._item_name)
        warn_if_distance_matrix(matrix, metric, backend)
        if connectivity is not None:
            if callable(connectivity):
                connectivity = connectivity(copy_for_callback(matrix, backend, output_template))
            graph = ConnectivityGraph.from_matrix(connectivity, n_samples)
        elif self.linkage != "ward":
            matrix, metric = apply_matrix_metric(matrix, metric, backend, output_template)
        arguments = self.linkage, metric, graph, self.verbose
        if self.memory is None:
            tree = build_hierarchy(backend, matrix, *arguments)
        else:
            build_cached = check_memory(self.memory).cache(
                _build_hierarchy_from_input, ignore=["backend", "verbose"]
            )
            tree = build_cached(backend, copy_for_callback(matrix, backend, None), *arguments)
        if graph is None or isinstance(self.compute_full_tree, str):
            min_clusters_for_early_stop = np.inf if graph is None else max(100, 0.02 * n_samples)
        else:
            min_clusters_for_early_stop = np.inf if self.compute_full_tree else 1
        self._fit = HierarchyFit(tree, self.linkage, min_clusters_for_early_stop)
        self.n_leaves_ = n_samples
        self.n_connected_components_ = graph.component_count if graph else 1

    def _count_clusters(self, n_clusters: int | None, distance: float | None) -> int:
        if n_clusters is None:
            return 1 + int(np.count_nonzero(self._fit.tree.nodes.heights >= distance))
        check_hierarchy_sizes(self._fit.tree.n_samples, int(n_clusters), self._item_name)
        return int(n_clusters)

    def _set_cut_attributes(self, cluster_count: int, output_template: Any) -> None:
        """Set the attributes that depend on the cut."""
        tree, method, min_clusters_for_early_stop = self._fit
        cuts_by_count = self.distance_threshold is None
        stops_early = cuts_by_count and cluster_count >= min_clusters_for_early_stop
        merge_count = count_reported_merges(tree, method, cluster_count if stops_early else 1)
        for name in "distances_", "linkage_matrix_":
            self.__dict__.pop(name, None)
        self.n_clusters_ = cluster_count
        self.labels_ = convert_host_output(
            tree.compute_labels(cluster_count, stops_early), output_template
        )
        # Copy: the user may modify these attributes, and kernels do not validate the tree.
        self.children_ = convert_host_output(tree.children[:merge_count].copy(), output_template)
        if self.compute_distances or not cuts_by_count:
            self.distances_ = convert_host_output(
                tree.nodes.heights[:merge_count].copy(), output_template
            )

    def _copy_with_n_clusters(self, n_clusters: int) -> Self:
        """Return the model that a fit with `n_clusters` gives, sharing this model's tree."""
        model: Self = object.__new__(type(self))  # `copy.copy` would rebuild the tree
        model.__dict__ = dict(vars(self))
        model.set_params(n_clusters=n_clusters, distance_threshold=None)
        model._set_cut_attributes(self._count_clusters(n_clusters, None), self.labels_)
        return model


def _build_hierarchy_from_input(
    backend: Backend,
    X: Any,
    method: str,
    metric: Any,
    graph: ConnectivityGraph | None,
    verbose: int,
) -> MergeTree:
    return build_hierarchy(backend, read_matrix(X, backend), method, metric, graph, verbose)
