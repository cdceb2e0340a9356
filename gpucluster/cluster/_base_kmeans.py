"""The base of `KMeans` and `MiniBatchKMeans`: initialization, prediction and scoring."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import NotFittedError

from .._sklearn_compat import Interval, StrOptions
from ..algorithms.distance.pairwise import compute_distance_matrix, wrap_operands
from ..algorithms.kmeans.centers import make_centers_from_rows, normalize_centers
from ..algorithms.kmeans.initialization import select_kmeans_plusplus_indices, select_random_indices
from ..algorithms.kmeans.lloyd import compute_labels_and_inertia
from ..algorithms.progress import track_progress
from ..backend import Backend
from ..backend.interop import copy_for_callback, is_dask, read_matrix
from ..backend.matrix import Array, Matrix, take_dense_rows
from ..backend.metric import parse_metric
from ..data.dataset import Dataset
from ..data.weights import Weights, to_float_or_inf
from ..inputs import open_dataset
from ..workloads import Workload, estimate_kmeans, estimate_kmeans_step, estimate_pairs
from ._center_estimator import CenterEstimator

KMEANS_METRICS = StrOptions({"euclidean", "manhattan", "cosine"})
POSITIVE_INTEGER = Interval(Integral, 1, None, closed="left")


def check_sample_count(X: Dataset, n_clusters: int) -> None:
    if X.n_samples < n_clusters:
        raise ValueError(
            f"n_samples={X.n_samples} should be >= n_clusters={n_clusters}: X has too few "
            "rows for that many clusters."
        )


class BaseKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, CenterEstimator):
    """Base class of the k-means estimators."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **CenterEstimator._parameter_constraints,
        "n_clusters": [POSITIVE_INTEGER],
        "metric": [KMEANS_METRICS],
        "init": [StrOptions({"k-means++", "random"}), callable, "array-like"],
        "n_init": [StrOptions({"auto"}), POSITIVE_INTEGER],
        "max_iter": [POSITIVE_INTEGER],
        "tol": [Interval(Real, 0, None, closed="left")],
        "verbose": ["verbose"],
        "random_state": ["random_state"],
    }
    _auto_n_init: ClassVar[int] = 10
    n_clusters: int
    metric: str
    init: Any
    n_init: int | str
    tol: float
    verbose: int
    labels_: Any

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
            The value of `labels_`.
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit the model to `X` and return the distance from each row to each center.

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
        distances : array of shape (n, n_clusters)
            Distances in the model's `metric`.
        """
        return self.fit(X, sample_weight=sample_weight)._transform_input(X)

    def predict(self, X: Any) -> Any:
        """Assign each row to its nearest center, as int32. Ties go to the lowest index.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        labels : int32 array of shape (n,)
            Row indices into `cluster_centers_`.
        """
        return self._apply_rowwise(X, self._predict_labels, np.int32)

    def transform(self, X: Any) -> Any:
        """Compute the `(n, n_clusters)` distances from the rows to the centers.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.

        Returns
        -------
        distances : array of shape (n, n_clusters)
            Distances in the model's `metric`.
        """
        return self._transform_input(X)

    def _transform_input(self, X: Any) -> Any:
        self._check_fitted()
        dtype_name = str(getattr(self.cluster_centers_, "dtype", ""))
        is_single_or_half = dtype_name.endswith(("float32", "float16"))
        return self._apply_rowwise(
            X, self._compute_distances, "f4" if is_single_or_half else "f8", self._n_features_out
        )

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative inertia of `X` for the fitted centers, so that higher is better.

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
        score : float
            At most 0.
        """
        self._check_fitted()
        with self._enter_prediction(X, self._estimate_score(X)) as backend:
            data = self._open_dataset(X, sample_weight, backend, reset=False)
            centers = data.reference_points.validate_operand(
                self._read_dense_centers(backend), "cluster_centers_"
            )
            return -to_float_or_inf(
                compute_labels_and_inertia(data, data.load_weights(), centers.matrix)[1]
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_clusters(self) -> int:
        """`n_clusters` as a Python int: arithmetic on a NumPy scalar could overflow."""
        return int(self.n_clusters)

    @property
    def _n_features_out(self) -> int:
        return self._get_centers_shape()[0]

    def _estimate_fit(self, X: Any) -> Workload:
        return estimate_kmeans(X, self._n_clusters, self._n_init)

    def _estimate_prediction(self, X: Any) -> Workload:
        return estimate_pairs("distances", X, self.cluster_centers_)

    def _estimate_score(self, X: Any) -> Workload:
        return estimate_kmeans_step(X, self._n_features_out, self.cluster_centers_)

    def _check_fitted(self) -> None:
        if not hasattr(self, "cluster_centers_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")

    def _open_dataset(
        self, X: Any, sample_weight: Any, backend: Backend, *, reset: bool
    ) -> Dataset:
        metric = parse_metric(self.metric)
        estimate_workload = self._estimate_fit if reset else self._estimate_score
        data = open_dataset(
            X, backend, metric, sample_weight, self.device, "sample_weight", estimate_workload
        )
        return self._validate_dataset(X, data, reset=reset)

    def _validate_dataset(self, X: Any, data: Dataset, *, reset: bool) -> Dataset:
        self._check_features(X, data.n_features, reset=reset)
        data.check_finite()
        if reset:
            check_sample_count(data, self._n_clusters)
        return data

    def _predict_labels(self, matrix: Matrix, backend: Backend) -> Array:
        operands = (matrix, self._read_dense_centers(backend))
        names = ("X", "cluster_centers_")
        return backend.distance.compute_argmin(
            *wrap_operands(backend, *operands, parse_metric(self.metric), names)
        )

    def _compute_distances(self, matrix: Matrix, backend: Backend) -> Array:
        operands = matrix, self._read_dense_centers(backend)
        return compute_distance_matrix(backend, *operands, parse_metric(self.metric))[0]

    @property
    def _n_init(self) -> int:
        """The number of initializations."""
        if not (isinstance(self.init, str) or callable(self.init)):
            return 1
        if isinstance(self.n_init, str):
            return 1 if self.init == "k-means++" else self._auto_n_init
        return int(self.n_init)

    def _resolve_n_init(self) -> int:
        if self.n_init not in ("auto", self._n_init):
            warnings.warn(
                f"Explicit initial center position passed: {type(self).__name__} starts once, not "
                f"n_init={self.n_init} times.",
                RuntimeWarning,
                stacklevel=3,
            )
        return self._n_init

    def _init_centers(
        self, user_input: Any, data: Dataset, weights: Weights, random_state: np.random.RandomState
    ) -> Array:
        """Return initial centers. May reduce the scale of `data` to cover a user's `init`."""
        n_clusters = self._n_clusters
        backend = data.backend
        init = self.init
        X = data.reference_points
        if isinstance(init, str):
            if init == "random":
                indices = select_random_indices(weights, n_clusters, random_state)
                return make_centers_from_rows(data, backend.to_device(indices))
            with track_progress(self.verbose, "Seeding", n_clusters, "center") as on_progress:
                indices = select_kmeans_plusplus_indices(
                    data, weights, n_clusters, random_state, on_progress
                )
                return make_centers_from_rows(data, indices)
        if callable(init):
            rows = (
                copy_for_callback(X.matrix, backend, user_input)
                if data.resident_points
                else _as_read_only(user_input)
            )
            init = init(rows, n_clusters, random_state=random_state)
        if is_dask(init) and len(init) == n_clusters:  # small enough to gather
            init = init.compute()
        initial_centers = read_matrix(init, backend, "init")
        if initial_centers.shape != (n_clusters, X.n_features):
            raise ValueError(
                f"The shape of the initial centers {tuple(initial_centers.shape)} does not match "
                "the number "
                + (
                    f"of clusters {n_clusters}."
                    if initial_centers.shape[0] != n_clusters
                    else f"of features of the data {X.n_features}."
                )
            )
        with np.errstate(over="ignore"):
            centers = take_dense_rows(backend.xp, initial_centers, backend.xp.arange(n_clusters))
            centers = centers.astype(X.dtype, copy=False)
        X.validate_operand(centers, "init")
        return normalize_centers(X, centers)


def _as_read_only(rows: Any) -> Any:
    """Return input that is too large to copy for a callback, as a read-only view if possible."""
    return np.broadcast_to(rows, rows.shape, subok=True) if isinstance(rows, np.ndarray) else rows
