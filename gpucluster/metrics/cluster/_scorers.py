"""Unsupervised scores as objects that store their options and can be passed as `scoring=`."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.utils import check_random_state

from ...algorithms.distance.host_metrics import HostDistanceFunction
from ...algorithms.distance.pairwise import make_metric
from ...algorithms.scores.centroid_scores import (
    CentroidStatistics,
    check_cluster_count,
    check_label_length,
)
from ...algorithms.scores.silhouette import (
    compute_host_silhouettes,
    compute_precomputed_silhouettes,
    compute_silhouettes,
)
from ...backend import Backend, use_backend
from ...backend.interop import convert_any_output, is_dask, read_matrix, to_numpy
from ...backend.matrix import Array, take_dense_rows, take_rows
from ...backend.metric import EUCLIDEAN, Metric
from ...backend.points import Points
from ...data.dataset import Dataset, InMemoryDataset, StreamingDataset
from ...data.labels import Labels
from ...inputs import open_dataset, select_client_backend
from ...workloads import Workload, estimate_sampled_pairs, estimate_scan

_MAX_ROWS_FOR_PERMUTATION = 2**27  # a longer permutation may exceed a Dask client's memory


@dataclass(frozen=True, kw_only=True)
class BaseScorer(ABC):
    """Base class of the scores that are computed from rows and their cluster labels."""

    ignore_label: Any = None
    device: str | None = None

    greater_is_better: ClassVar[bool] = True

    @abstractmethod
    def compute_score(self, data: Dataset, labels: Labels) -> float:
        """Compute the score of validated input."""

    def score(self, X: Any, labels: Any) -> float:
        """Compute the score of a labeling, with its conventional sign.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.
        labels : array of shape (n,)
            The cluster label of each row.

        Returns
        -------
        score : float
            Never negated, unlike the result of calling the object.
        """
        backend = select_client_backend(X, self.device, self._estimate_workload(X))
        with use_backend(backend):
            return self.compute_score(*self.read_input(X, labels, backend)[:2])

    def __call__(self, estimator: Any, X: Any, y: Any = None) -> float:
        """Score a fitted model on `X`, with the sign chosen so that higher is better.

        Parameters
        ----------
        estimator : estimator
            A pipeline is scored on the input of its last step. A model without `predict` is cloned
            and fitted to `X`.
        X : array or sparse matrix of shape (n, d)
            The input rows.
        y : object, default=None
            Ignored; accepted for compatibility with pipelines.

        Returns
        -------
        score : float
            Negated if `greater_is_better` is false.
        """
        while hasattr(estimator, "steps"):
            X = estimator[:-1].transform(X) if len(estimator) > 1 else X
            estimator = estimator[-1]
        predict = getattr(estimator, "predict", None) or clone(estimator).fit_predict
        value = self.score(X, predict(X))
        return value if self.greater_is_better else -value

    def read_input(self, X: Any, labels: Any, backend: Backend) -> tuple[Dataset, Labels, Any]:
        """Return the rows and labels without `ignore_label`, and their mask (`None` for all)."""
        row_mask = None
        if is_dask(X) and self.ignore_label is not None:
            from ...distributed import drop_label

            X, labels, row_mask = drop_label(X, labels, self.ignore_label)
        data = self._open_dataset(X, labels, backend)
        encoded_labels = data.load_labels()
        check_label_length(data.n_samples, encoded_labels)
        classes = [] if self.ignore_label is None else encoded_labels.classes.tolist()
        if self.ignore_label in classes:
            row_mask = encoded_labels.codes != classes.index(self.ignore_label)
            rows = backend.xp.flatnonzero(row_mask)
            check_cluster_count(encoded_labels := encoded_labels.take_rows(rows))
            data = (
                data.select_rows(rows)
                if isinstance(data, StreamingDataset)
                else self._take_rows(data, rows)
            )
        check_cluster_count(encoded_labels)
        return data, encoded_labels, row_mask

    def _estimate_workload(self, X: Any) -> Workload:
        return estimate_scan("scores", X)

    def _open_dataset(self, X: Any, labels: Any, backend: Backend) -> Dataset:
        return open_dataset(
            X, backend, Metric(EUCLIDEAN), labels, self.device, "labels", self._estimate_workload
        )

    def _take_rows(self, data: Dataset, rows: Array) -> Dataset:
        """Return a subset of the rows, with its own scale."""
        X = data.resident_points
        matrix = take_rows(X.backend.xp, X.matrix, rows) if X else data.take_rows(rows).matrix
        return InMemoryDataset(Points(data.backend, matrix, data.metric))


@dataclass(frozen=True)
class Silhouette(BaseScorer):
    """The silhouette as a scorer object; see `silhouette_samples` and `silhouette_score`.

    `score(X, labels)` returns the mean, and `samples(X, labels)` the value of each row. The object
    can be passed as `scoring=` to `GridSearchCV`.

    Parameters
    ----------
    metric, sample_size, random_state, device
        As in `silhouette_score`.
    metric_params : dict, default=None
        Keyword arguments of the metric, such as `{"p": 3}`.
    ignore_label : object, default=None
        Rows with this label, such as -1 for noise, are excluded. `samples` returns NaN for them.
    """

    metric: str | Callable[..., float] = "euclidean"
    sample_size: int | None = None
    random_state: Any = None
    metric_params: dict[str, Any] | None = None

    def samples(self, X: Any, labels: Any) -> Any:
        """Compute the silhouette of every row, regardless of `sample_size`.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d)
            The input rows.
        labels : array of shape (n,)
            The cluster label of each row.

        Returns
        -------
        values : array of shape (n,)
            From -1 to 1, or NaN for rows with `ignore_label`.
        """
        if self.sample_size is not None:  # the workload estimate must ignore it too
            return replace(self, sample_size=None).samples(X, labels)
        backend = select_client_backend(X, self.device, self._estimate_workload(X))
        with use_backend(backend):
            data, encoded_labels, row_mask = self.read_input(X, labels, backend)
            values = self.compute_row_scores(data, encoded_labels).astype(
                data.reference_points.dtype, copy=False
            )
            if row_mask is not None:
                xp, row_mask = (
                    (backend.xp, row_mask)
                    if data.resident_points
                    else (np, np.asarray(to_numpy(row_mask)))
                )
                included_values = values
                values = xp.full(len(row_mask), np.nan, values.dtype)
                values[xp.flatnonzero(row_mask)] = included_values
            if not is_dask(X):
                return convert_any_output(values, backend, X)
        from ...distributed import chunk_like_rows

        return chunk_like_rows(values, X)

    def compute_score(self, data: Dataset, labels: Labels) -> float:
        if self.sample_size is not None:
            if not isinstance(self.sample_size, Integral) or self.sample_size < 1:
                raise ValueError(
                    f"sample_size must be a positive integer; got {self.sample_size!r}."
                )
            data.check_finite()  # outside the sample too
            rows = data.backend.to_device(self._sample_rows(data, int(self.sample_size)))
            data = self._take_rows(data, rows)
            labels = labels.take_rows(rows)
            check_cluster_count(labels)
        return float(self.compute_row_scores(data, labels).sum()) / data.n_samples

    def compute_row_scores(self, data: Dataset, labels: Labels, rows: Array | None = None) -> Array:
        """Compute the silhouettes of `rows` (`None` for all) against all rows of `data`."""
        metric = self._resolve_metric()
        if isinstance(metric, Metric):
            return compute_silhouettes(data, labels, rows)
        assert data.resident_points
        if metric is None:
            return compute_precomputed_silhouettes(data.resident_points, labels, rows)
        return compute_host_silhouettes(data.resident_points, labels, rows, metric)

    def _estimate_workload(self, X: Any) -> Workload:
        return estimate_sampled_pairs("scores", X, self.sample_size, self.metric)

    def _sample_rows(self, data: Dataset, sample_size: int) -> np.ndarray:
        random_state = check_random_state(self.random_state)
        if data.is_local or data.n_samples <= _MAX_ROWS_FOR_PERMUTATION:
            return random_state.permutation(data.n_samples)[:sample_size]
        return np.random.default_rng(random_state.randint(2**31)).choice(
            data.n_samples, min(sample_size, data.n_samples), False
        )

    def _resolve_metric(self) -> Metric | HostDistanceFunction | None:
        precomputed = self.metric == "precomputed"
        return None if precomputed else make_metric(self.metric, self.metric_params)

    def _open_dataset(self, X: Any, labels: Any, backend: Backend) -> Dataset:
        if isinstance(metric := self._resolve_metric(), Metric):
            return open_dataset(
                X, backend, metric, labels, self.device, "labels", self._estimate_workload
            )
        points = Points(backend, read_matrix(X, backend), Metric(EUCLIDEAN))
        if metric is None and points.n_samples != points.n_features:
            raise ValueError(
                "Precomputed distances must be square; got "
                f"{(points.n_samples, points.n_features)}."
            )
        return InMemoryDataset(points, labels)

    def _take_rows(self, data: Dataset, rows: Array) -> Dataset:
        if self.metric != "precomputed":
            return super()._take_rows(data, rows)
        assert data.resident_points
        square = take_dense_rows(data.backend.xp, data.resident_points.matrix, rows).take(
            rows, axis=1
        )
        return InMemoryDataset(Points(data.backend, square, data.metric))


@dataclass(frozen=True)
class CalinskiHarabasz(BaseScorer):
    """`calinski_harabasz_score` as a scorer object, which can be passed as `scoring=`.

    Parameters
    ----------
    ignore_label, device
        As in `Silhouette`.
    """

    def compute_score(self, data: Dataset, labels: Labels) -> float:
        return CentroidStatistics(data, labels).compute_calinski_harabasz()


@dataclass(frozen=True)
class DaviesBouldin(BaseScorer):
    """`davies_bouldin_score` as a scorer object, which can be passed as `scoring=`.

    Lower is better, so calling the object returns the negated score.

    Parameters
    ----------
    ignore_label, device
        As in `Silhouette`.
    """

    greater_is_better: ClassVar[bool] = False

    def compute_score(self, data: Dataset, labels: Labels) -> float:
        ratios = CentroidStatistics(data, labels).compute_davies_bouldin_ratios()
        if len(coincident_labels := labels.classes[np.isinf(ratios)]):
            warnings.warn(
                "The Davies-Bouldin score is infinite: clusters "
                f"{coincident_labels[:10].tolist()} share their centroid with another.",
                UndefinedMetricWarning,
                stacklevel=4,
            )
        return math.fsum(ratios / labels.n_clusters)
