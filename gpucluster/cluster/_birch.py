"""BIRCH: clustering of the subclusters of a clustering-feature (CF) tree."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from .._sklearn_compat import HasMethods, Interval
from ..algorithms.distance.pairwise import compute_distance_matrix
from ..algorithms.hierarchy.agglomerative import build_hierarchy
from ..algorithms.hierarchy.birch import (
    QueuedBatch,
    build_cf_tree,
    enqueue_batch,
    find_nearest_subclusters,
    insert_queue,
)
from ..backend import Backend
from ..backend.host.cf_insertion import NULL_INDEX
from ..backend.host.cf_tree import FeatureTree, Node
from ..backend.interop import convert_any_output, convert_host_output, read_matrix, to_numpy
from ..backend.matrix import Array, Matrix
from ..backend.metric import EUCLIDEAN, Metric
from ..data.dataset import Dataset, to_result_array
from ..inputs import open_local_dataset
from ..state.codecs import BIRCH_CODEC
from ..workloads import Workload, estimate_pairs, estimate_search
from ._base import DeviceEstimator

_MIN_SUBCLUSTERS_PER_DEFERRED_ROW = 2
"""Copying the tree and clustering its leaves are deferred until enough rows amortize them."""

_RESULT_NAMES = "subcluster_centers_", "subcluster_labels_", "labels_"


class _DeferredFit(NamedTuple):
    """Work that small `partial_fit` batches deferred, with the parameters of the last call."""

    queue: QueuedBatch | None
    subcluster_count: int  # of `Birch._tree`, which lacks the rows of `queue`
    last_rows: np.ndarray
    output_template: Any  # an empty array of the output type
    n_clusters: int | None
    compute_labels: bool


class _DeferredResult:
    """A non-data descriptor that completes a deferred fit when its attribute is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: "Birch | None", owner: type | None = None) -> Any:
        if model is not None:
            model._complete_fit()
            if self.name in vars(model):
                return vars(model)[self.name]
        raise AttributeError(f"This Birch has no attribute {self.name!r}.")


class Birch(ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin, DeviceEstimator):
    """Summarize the rows as small subclusters in one pass, then cluster the subclusters.

    Rows are inserted into a CF tree sequentially, on the host, so the result depends on their
    order. It does not depend on how `partial_fit` batches them. After a batch that is small
    relative to the tree, the fitted attributes are computed on first access.

    Parameters
    ----------
    threshold : float, default=0.5
        The maximum radius of a subcluster: the root mean square distance from its rows to their
        mean.
    branching_factor : int, default=50
        The maximum number of entries in a tree node. A node that exceeds it is split in two.
    n_clusters : int, clusterer or None, default=3
        The number of clusters into which Ward linkage groups the subclusters. `None` keeps each
        subcluster as a cluster. A clusterer groups them with its `fit_predict`.
    compute_labels : bool, default=True
        Whether a fit sets `labels_`.
    verbose : int, default=0
        1 shows progress bars.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Attributes
    ----------
    subcluster_centers_ : array of shape (m, d)
        The mean of each leaf subcluster.
    subcluster_labels_ : array of shape (m,)
        The cluster label of each subcluster.
    labels_ : array of shape (n,)
        The label of the nearest subcluster, for the rows of the last call.
    root_, dummy_leaf_ : read-only nodes
        The root of the tree, and a sentinel leaf whose `next_leaf_` is the first leaf.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names. Set only by a fit on a data frame with named columns.
    device_ : str
        The device that ran the final clustering and the labeling, such as "cpu" or "cuda:0".

    Examples
    --------
    >>> Birch(n_clusters=None).fit([[0.0], [0.5], [8.0], [8.5]]).subcluster_centers_
    array([[0.25],
           [8.25]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **DeviceEstimator._parameter_constraints,
        "threshold": [Interval(Real, 0, None, closed="neither")],
        "branching_factor": [Interval(Integral, 2, None, closed="left")],
        "n_clusters": [Interval(Integral, 1, None, closed="left"), HasMethods("fit_predict"), None],
        "compute_labels": ["boolean"],
        "verbose": ["verbose"],
    }
    _state_codec = BIRCH_CODEC
    _tree: FeatureTree
    _deferred: _DeferredFit | None = None
    subcluster_centers_: Any = _DeferredResult()
    subcluster_labels_: Any = _DeferredResult()
    labels_: Any = _DeferredResult()

    def __init__(
        self,
        *,
        threshold: float = 0.5,
        branching_factor: int = 50,
        n_clusters: Any = 3,
        compute_labels: bool = True,
        verbose: int = 0,
        device: str | None = None,
    ) -> None:
        self.threshold = threshold
        self.branching_factor = branching_factor
        self.n_clusters = n_clusters
        self.compute_labels = compute_labels
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Build a new CF tree from `X` and cluster its subclusters.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        self : Birch
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            self._insert_rows(X, backend, None)
        return self

    def partial_fit(self, X: Any = None, y: Any = None) -> Self:
        """Insert the rows of `X`, if given, and cluster all subclusters again.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d), default=None
            The next batch. `None` repeats only the clustering of the subclusters.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        self : Birch
            The fitted estimator.
        """
        if X is None:
            check_is_fitted(self)
        with self._enter_fit(X) as backend:
            if X is None:
                self._cluster_subclusters(backend)
            else:
                self._insert_rows(X, backend, getattr(self, "_tree", None))
        return self

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Fit the model to `X` and return the label of each row.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        labels : array of shape (n,)
            Computed even if `compute_labels` is false.
        """
        self.fit(X)
        return self.labels_ if self.compute_labels else self.predict(X)

    def predict(self, X: Any) -> Any:
        """Return the label of each row's nearest subcluster. Ties go to the lowest index.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        labels : array of shape (n,)
            Values of `subcluster_labels_`.
        """
        return self._apply_rowwise(X, self._predict_labels, np.int64)

    def transform(self, X: Any) -> Any:
        """Compute the `(n, m)` Euclidean distances from the rows to the subcluster centers.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        distances : array of shape (n, m)
            One column for each row of `subcluster_centers_`.
        """
        self._check_fitted()
        return self._apply_rowwise(X, self._compute_distances, self._dtype, self._n_features_out)

    @property
    def root_(self) -> Node:
        """The read-only root node of the CF tree."""
        check_is_fitted(self)
        self._complete_fit()
        return self._tree.root

    @property
    def dummy_leaf_(self) -> Node:
        """A read-only sentinel leaf whose `next_leaf_` is the first leaf."""
        check_is_fitted(self)
        self._complete_fit()
        return Node(self._tree, NULL_INDEX)

    def __getstate__(self) -> dict[str, Any]:
        self._complete_fit()
        state = super().__getstate__()
        state.pop("_deferred", None)
        return state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.subcluster_centers_)

    def _estimate_fit(self, X: Any) -> Workload:
        """Use the row count as an upper bound of the subcluster count, which is not yet known."""
        rows = self.subcluster_centers_ if X is None else X
        return estimate_search("ward", rows).add_families("distances", "neighbors")

    def _estimate_prediction(self, X: Any) -> Workload:
        return estimate_pairs("distances", X, self.subcluster_centers_).add_families("neighbors")

    def _insert_rows(self, X: Any, backend: Backend, previous_tree: FeatureTree | None) -> None:
        data = open_local_dataset(X, backend, Metric(EUCLIDEAN))
        self._check_features(X, data.n_features, reset=previous_tree is None)
        tree_parameters = float(self.threshold), int(self.branching_factor)
        self._dtype: np.dtype = np.promote_types(
            data.reference_points.dtype, self._dtype if previous_tree else "f4"
        )
        deferred = self.__dict__.pop("_deferred", None)
        for name in _RESULT_NAMES:
            self.__dict__.pop(name, None)
        if previous_tree is not None:
            queue = deferred.queue if deferred else None
            subcluster_count = (
                deferred.subcluster_count if deferred else len(previous_tree.list_subclusters())
            )
            if data.resident_points and self._can_defer(data.n_samples, subcluster_count):
                self._defer_batch(
                    enqueue_batch(queue, data.resident_points, *tree_parameters),
                    subcluster_count,
                    X,
                )
                return
            previous_tree = insert_queue(previous_tree, queue)
        self._tree = build_cf_tree(data, previous_tree, *tree_parameters, self.verbose)
        self._export_centers(X)
        self._compute_labels(data, backend, X)

    def _can_defer(self, row_count: int, subcluster_count: int) -> bool:
        """Never defer a clustering that could warn, or that fits a user-supplied clusterer."""
        if hasattr(self.n_clusters, "fit_predict") or (self.n_clusters or 0) > subcluster_count:
            return False
        return row_count * _MIN_SUBCLUSTERS_PER_DEFERRED_ROW < subcluster_count

    def _defer_batch(self, batch: QueuedBatch, subcluster_count: int, X: Any) -> None:
        queue: QueuedBatch | None = batch
        if batch.total_row_count * _MIN_SUBCLUSTERS_PER_DEFERRED_ROW >= subcluster_count:
            self._tree = insert_queue(self._tree, batch)
            queue = None
            subcluster_count = len(self._tree.list_subclusters())
        template = convert_host_output(np.empty(0), X)
        parameters = (self.n_clusters, self.compute_labels)
        self._deferred = _DeferredFit(queue, subcluster_count, batch.rows, template, *parameters)

    def _complete_fit(self) -> None:
        """Run deferred work on a copy: an interrupt or concurrent reader sees no partial state."""
        if self._deferred is None:
            return
        model = object.__new__(Birch)
        model.__dict__.update(vars(self))
        if (deferred := model.__dict__.pop("_deferred", None)) is None:
            return
        model.n_clusters = deferred.n_clusters
        model.compute_labels = deferred.compute_labels
        model._tree = insert_queue(model._tree, deferred.queue)
        model._export_centers(deferred.output_template)
        with model._enter_prediction(deferred.last_rows, model._estimate_fit(None)) as backend:
            data = open_local_dataset(deferred.last_rows, backend, Metric(EUCLIDEAN))
            model._compute_labels(data, backend, deferred.output_template)
        for name in vars(model).keys() & _RESULT_NAMES:
            self.__dict__.setdefault(name, vars(model)[name])
        self.__dict__.update(_tree=model._tree, _deferred=None)

    def _export_centers(self, output_template: Any) -> None:
        self.subcluster_centers_ = convert_host_output(
            self._tree.get_leaf_means().astype(self._dtype), output_template
        )

    def _compute_labels(self, data: Dataset, backend: Backend, output_template: Any) -> None:
        self._cluster_subclusters(backend)
        if self.compute_labels:
            block_labels = data.map_blocks(
                lambda b: to_result_array(b, self._predict_labels(b.X.matrix, backend))
            )
            self.labels_ = convert_any_output(
                data.concatenate_results(block_labels), backend, output_template
            )

    def _cluster_subclusters(self, backend: Backend) -> None:
        centers = self.subcluster_centers_
        n_clusters = self.n_clusters
        labels = np.arange(len(centers))
        if hasattr(n_clusters, "fit_predict"):
            clusterer_input = (
                centers if isinstance(n_clusters, DeviceEstimator) else to_numpy(centers)
            )
            labels = np.asarray(to_numpy(n_clusters.fit_predict(clusterer_input)))
            if labels.shape != (len(centers),):
                raise ValueError(
                    f"n_clusters.fit_predict returned shape {labels.shape} for {len(centers)} "
                    "subclusters."
                )
        elif n_clusters is not None and n_clusters > len(centers):
            warnings.warn(
                f"Number of subclusters found ({len(centers)}) by BIRCH is less than "
                f"n_clusters={n_clusters}. Decrease the threshold.",
                ConvergenceWarning,
                stacklevel=2,
            )
        elif n_clusters is not None and len(centers) > 1:
            tree = build_hierarchy(
                backend, self._read_centers(backend), "ward", "l2", verbose=self.verbose
            )
            labels = tree.compute_labels(int(n_clusters))
        self.subcluster_labels_ = convert_host_output(labels, centers)

    def _read_centers(self, backend: Backend) -> Array:
        return read_matrix(self.subcluster_centers_, backend, "subcluster_centers_")

    def _compute_distances(self, matrix: Matrix, backend: Backend) -> Array:
        centers = self._read_centers(backend)
        return compute_distance_matrix(backend, matrix, centers, Metric(EUCLIDEAN))[0]

    def _predict_labels(self, matrix: Matrix, backend: Backend) -> Array:
        labels = backend.to_device(to_numpy(self.subcluster_labels_))
        return labels.take(find_nearest_subclusters(backend, matrix, self._read_centers(backend)))
