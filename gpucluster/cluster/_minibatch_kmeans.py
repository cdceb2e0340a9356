"""Mini-batch k-means."""

import math
import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state

from .._sklearn_compat import Interval
from ..algorithms.kmeans import minibatch
from ..algorithms.kmeans.centers import normalize_centers
from ..algorithms.kmeans.lloyd import compute_labels_and_inertia, compute_shift_tolerance
from ..algorithms.kmeans.minibatch import MiniBatchSchedule, MiniBatchState
from ..algorithms.progress import track_progress
from ..backend import Backend
from ..backend.interop import convert_any_output, convert_output
from ..backend.matrix import Array
from ..backend.metric import parse_metric
from ..backend.points import Points
from ..data.dataset import Dataset, InMemoryDataset
from ..data.weights import Weights, to_float_or_inf
from ..inputs import open_local_dataset
from ..state.codecs import MINIBATCH_CODEC
from ..workloads import Workload, estimate_kmeans_step, estimate_minibatch
from ._base_kmeans import POSITIVE_INTEGER, BaseKMeans, check_sample_count


class MiniBatchKMeans(BaseKMeans):
    """K-means that updates its centers after each mini-batch, and supports incremental fitting.

    Parameters
    ----------
    n_clusters, init, verbose, random_state, device
        As in `KMeans`. The initialization uses `init_size` random rows.
    max_iter : int, default=100
        The maximum number of epochs. An epoch samples as many rows as `X` has.
    batch_size : int, default=1024
        The number of rows in a batch. With the Manhattan metric, `fit` uses at least 32 rows per
        cluster.
    compute_labels : bool, default=True
        Whether to label all rows at the end. If false, `inertia_` is estimated from the batches.
    tol : float, default=0.0
        If positive, stop when the center shift of a batch is within this tolerance, defined as in
        `KMeans`.
    max_no_improvement : int or None, default=10
        Stop after this many consecutive batches that do not decrease the smoothed inertia.
    init_size : int, default=None
        The number of rows sampled for the initialization. `None` means `3 * batch_size`, or
        `3 * n_clusters` if the former is less than `n_clusters`.
    n_init : int or "auto", default="auto"
        The number of initializations to compare on a sample; only the best is run. "auto" is 3 for
        "random" or a callable, and otherwise 1.
    reassignment_ratio : float, default=0.01
        A center whose weight is below this fraction of the maximum center weight is reassigned to a
        random row.
    metric : {"euclidean", "manhattan", "cosine"}, default="euclidean"
        As in `KMeans`. A Manhattan center is the running average of its batches' medians.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_features_in_, feature_names_in_, device_
        As in `KMeans`. After `partial_fit`, labels and inertia are those of the last batch.
    n_steps_ : int
        The number of batches processed.
    n_iter_ : int
        The number of epochs that `fit` ran, rounded up.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **BaseKMeans._parameter_constraints,
        "batch_size": [POSITIVE_INTEGER],
        "compute_labels": ["boolean"],
        "max_no_improvement": [Interval(Integral, 0, None, closed="left"), None],
        "init_size": [POSITIVE_INTEGER, None],
        "reassignment_ratio": [Interval(Real, 0, None, closed="left")],
    }
    _state_codec = MINIBATCH_CODEC
    _auto_n_init: ClassVar[int] = 3

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        metric: str = "euclidean",
        device: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.metric = metric
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`, sampling batches in proportion to `sample_weight`.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.
        sample_weight : array of shape (n,), default=None
            The weight of each row. `None` gives every row the weight 1.

        Returns
        -------
        self : MiniBatchKMeans
            The fitted estimator.
        """
        with self._enter_fit(X) as backend:
            self._run_fit(X, sample_weight, backend)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the centers with `X` as one batch. The first call also initializes them.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.
        sample_weight : array of shape (n,), default=None
            The weight of each row. `None` gives every row the weight 1.

        Returns
        -------
        self : MiniBatchKMeans
            The fitted estimator.
        """
        with self._enter_fit(X, self._estimate_partial_fit) as backend:
            self._run_partial_fit(X, sample_weight, backend)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the model to `X` and return the cluster index of each row.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.
        sample_weight : array of shape (n,), default=None
            The weight of each row. `None` gives every row the weight 1.

        Returns
        -------
        labels : int32 array of shape (n,)
            Computed even if `compute_labels` is false.
        """
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if self.compute_labels else self.predict(X)

    def _estimate_fit(self, X: Any) -> Workload:
        return estimate_minibatch(X, self._n_clusters, self.batch_size)

    def _estimate_partial_fit(self, X: Any) -> Workload:
        """Estimate the update step plus the pass that labels the batch."""
        centers = getattr(self, "cluster_centers_", None)
        return estimate_kmeans_step(X, self._n_clusters, centers).scale_work(2)

    def _run_fit(self, X: Any, sample_weight: Any, backend: Backend) -> None:
        points = open_local_dataset(X, backend, parse_metric(self.metric), sample_weight)
        weights = self._validate_dataset(X, points, reset=True).load_weights()
        center_weights = points.get_center_weights(weights)
        random_state = check_random_state(self.random_state)
        init_size = self._resolve_init_size(points.n_samples)
        validation_indices = random_state.randint(0, points.n_samples, init_size)
        candidate_centers = [
            self._init_centers_from_sample(X, points, center_weights, init_size, random_state)
            for _ in range(self._resolve_n_init())
        ]
        if len(candidate_centers) > 1:
            validation_set = (
                InMemoryDataset(points.take_rows(backend.to_device(validation_indices))),
                center_weights.take_rows(validation_indices),
            )
            candidate_centers.sort(
                key=lambda centers: compute_labels_and_inertia(*validation_set, centers)[1]
            )
        state = MiniBatchState(candidate_centers[0], np.zeros(self._n_clusters))

        batch_size = minibatch.resolve_batch_size(points, self._n_clusters, self.batch_size)
        n_steps = int(self.max_iter) * points.n_samples // batch_size
        tolerance = compute_shift_tolerance(points, self.tol)
        schedule = MiniBatchSchedule(
            batch_size, n_steps, tolerance, self.max_no_improvement, self.reassignment_ratio
        )
        with track_progress(self.verbose, "Mini-batch k-means", n_steps, "batch") as on_progress:
            n_steps, cost = minibatch.run_batches(
                state, points, center_weights, schedule, random_state, on_progress
            )
        self.n_steps_ = n_steps
        self.n_iter_ = math.ceil(n_steps * batch_size / points.n_samples)
        self.inertia_ = to_float_or_inf(
            weights.to_inertia(points.reference_points, cost * center_weights.total)
        )
        self.__dict__.pop("_random_state", None)
        labels = self._set_fitted_attributes(state, X, points, weights)
        if minibatch.reassign_empty_clusters(state, points, center_weights, labels):
            self._set_fitted_attributes(state, X, points, weights)

    def _run_partial_fit(self, X: Any, sample_weight: Any, backend: Backend) -> None:
        is_first_batch = not hasattr(self, "cluster_centers_")
        points = Points(
            backend, self._read_input(X, backend, reset=is_first_batch), parse_metric(self.metric)
        )
        data = InMemoryDataset(points, sample_weight)
        data.check_finite()
        weights = data.load_weights()
        center_weights = weights.exclude_zero_rows(points)
        if not hasattr(self, "_random_state"):
            self._random_state = check_random_state(self.random_state)
        if is_first_batch:
            check_sample_count(data, self._n_clusters)
            init_size = self._resolve_init_size(points.n_samples)
            initial_centers = self._init_centers_from_sample(
                X, data, center_weights, init_size, self._random_state
            )
            state = MiniBatchState(initial_centers, np.zeros(self._n_clusters))
        else:
            state = self._restore_state(points)
            self.n_features_in_ = points.n_features
        sums = minibatch.allocate_batch_sums(
            points, len(state.counts), points.n_samples, center_weights
        )
        minibatch.run_minibatch_step(
            state, points, center_weights, sums, self.reassignment_ratio, self._random_state
        )
        self.n_steps_ = 1 if is_first_batch else getattr(self, "n_steps_", 0) + 1
        self._set_fitted_attributes(state, X, data, weights)

    def _restore_state(self, points: Points) -> MiniBatchState:
        backend = points.backend
        centers = self._read_dense_centers(backend)
        if len(centers) != len(getattr(self, "_counts", ())):  # user-assigned centers
            centers = centers.astype(points.dtype)
            points.validate_operand(centers, "cluster_centers_")
            return MiniBatchState(normalize_centers(points, centers), np.zeros(len(centers)))
        if self.metric == "cosine":
            centers = (centers * backend.to_device(self._lengths)[:, None]).astype(centers.dtype)
        points.validate_operand(centers, "cluster_centers_")
        return MiniBatchState(centers, self._counts, self._rows_since_restart)

    def _resolve_init_size(self, n_samples: int) -> int:
        init_size = int(self.init_size or 3 * min(int(self.batch_size), n_samples))
        if init_size < self._n_clusters:
            if self.init_size:
                warnings.warn(
                    f"init_size={init_size} should be larger than n_clusters={self._n_clusters}, "
                    "so three rows per cluster are used.",
                    RuntimeWarning,
                    stacklevel=4,
                )
            init_size = 3 * self._n_clusters
        return min(init_size, n_samples)

    def _init_centers_from_sample(
        self,
        user_input: Any,
        X: Dataset,
        weights: Weights,
        init_size: int,
        random_state: np.random.RandomState,
    ) -> Array:
        if init_size == X.n_samples:
            return self._init_centers(user_input, X, weights, random_state)
        indices = random_state.randint(0, X.n_samples, init_size)
        sample_weights = weights.take_rows(indices)
        if np.count_nonzero(sample_weights.to_array()) < self._n_clusters:
            # Nearly all weights are zero, so sample by weight instead.
            indices = weights.sample_rows(random_state, init_size)
            sample_weights = Weights(X.backend, init_size, None)
        sample = InMemoryDataset(X.take_rows(X.backend.to_device(indices)))
        centers = self._init_centers(user_input, sample, sample_weights, random_state)
        X.reference_points.validate_operand(centers, "init")
        return centers

    def _set_fitted_attributes(
        self, state: MiniBatchState, user_input: Any, data: Dataset, weights: Weights
    ) -> Array | None:
        """Set the fitted attributes, and return the labels if they were computed."""
        X = data.reference_points
        backend = X.backend
        centers = normalize_centers(X, state.centers)
        self._counts = state.counts
        self._rows_since_restart = state.rows_since_reassignment
        if self.metric == "cosine":  # the next batch continues from the means, not their directions
            inverse_norms = backend.to_host(X.wrap_operand(state.centers).inverse_norms)
            self._lengths = 1 / np.where(inverse_norms > 0, inverse_norms, 1.0)
        self.cluster_centers_ = convert_output(centers, backend, user_input)
        self.__dict__.pop("labels_", None)
        if not self.compute_labels:
            return None
        labels, inertia = compute_labels_and_inertia(data, weights, centers)
        self.labels_ = convert_any_output(labels, backend, user_input)
        self.inertia_ = to_float_or_inf(inertia)
        return labels
