"""Scores and cluster means of a labeling. The silhouette is sampled for large inputs."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from ..algorithms.distance.pairwise import make_metric
from ..algorithms.kmeans.centers import compute_exact_means
from ..algorithms.scores.centroid_distances import has_closed_form
from ..algorithms.scores.centroid_scores import CentroidStatistics, check_label_length
from ..algorithms.scores.silhouette import MIN_SAMPLE_SIZE, estimate_pairs_per_second
from ..backend import Backend, use_backend
from ..backend.interop import read_matrix, to_numpy
from ..backend.metric import EUCLIDEAN, Metric
from ..backend.points import Points
from ..data.dataset import Dataset, InMemoryDataset, StreamingDataset
from ..data.labels import Labels, read_labels
from ..dispatch import select_backend
from ..inputs import open_local_dataset
from ..metrics import Silhouette
from ..workloads import estimate_pairs, estimate_scan


class LabelingScorer:
    """Scores all labelings on one sample of rows, so that sampling noise favors no k."""

    def __init__(
        self,
        rows: Any,
        backend: Backend,
        silhouette: Silhouette,
        silhouette_rows: int | str | None,
        random_state: np.random.RandomState,
        euclidean_rows: Any = None,
    ) -> None:
        """Sample `silhouette_rows` rows. The other scores use `euclidean_rows`, if given."""
        if silhouette_rows not in ("auto", None) and not (
            isinstance(silhouette_rows, Integral) and int(silhouette_rows) > 1
        ):
            raise ValueError(
                f"silhouette_rows must be 'auto', None or at least 2; got {silhouette_rows!r}."
            )
        metric = make_metric(silhouette.metric, silhouette.metric_params)
        if isinstance(metric, Metric):
            X = open_local_dataset(rows, backend, metric)
        else:  # the metric is evaluated on the host
            X = InMemoryDataset(Points(backend, read_matrix(rows, backend), Metric(EUCLIDEAN)))
        X.check_finite()
        self.X = X
        self.euclidean_data = _make_euclidean_view(X, euclidean_rows)
        self.silhouette = silhouette
        if silhouette_rows == "auto":
            sample_size = max(
                MIN_SAMPLE_SIZE,
                int(estimate_pairs_per_second(X.reference_points, metric) / X.n_samples),
            )
            # Scoring all rows computes each pair once, so it costs as much as sampling half.
            silhouette_rows = sample_size if 2 * sample_size < X.n_samples else None
        row_count = int(silhouette_rows or X.n_samples)
        indices = (
            random_state.choice(X.n_samples, row_count, replace=False)
            if row_count < X.n_samples
            else None
        )
        self.sample_indices = None if indices is None else X.backend.to_device(np.sort(indices))

    def compute_scores(self, raw_labels: Any, model: Any = None) -> dict[str, Any]:
        labels = read_labels(raw_labels, self.X.backend)
        check_label_length(self.X.n_samples, labels)
        centroids = CentroidStatistics(self.euclidean_data, labels)
        has_scores = labels.n_clusters > 1
        mean, error, row_count = (
            self._estimate_silhouette(labels) if has_scores else (np.nan, np.nan, 0)
        )
        return {
            "inertia": model.inertia_
            if hasattr(model, "inertia_")
            else centroids.compute_inertia(),
            "silhouette": mean,
            "silhouette_error": error,
            "silhouette_rows": row_count,
            "calinski_harabasz": centroids.compute_calinski_harabasz() if has_scores else np.nan,
            "davies_bouldin": centroids.compute_davies_bouldin_ratios().mean()
            if has_scores
            else np.nan,
            "sizes": labels.sizes,
        }

    def _estimate_silhouette(self, labels: Labels) -> tuple[float, float, int]:
        is_closed_form = has_closed_form(self.X.reference_points, labels.n_clusters)
        sample = None if is_closed_form else self.sample_indices
        values = to_numpy(self.silhouette.compute_row_scores(self.X, labels, sample))
        unsampled_fraction = 1 - len(values) / labels.n_samples
        return (
            values.mean(),
            math.sqrt(values.var(ddof=1) / len(values) * unsampled_fraction),
            len(values),
        )


def _make_euclidean_view(data: Dataset, rows: Any) -> Dataset:
    """Return `data` with the Euclidean metric, or a dataset of `rows` if that is not `None`."""
    metric = Metric(EUCLIDEAN)
    if rows is not None:
        return open_local_dataset(rows, data.backend, metric)
    if isinstance(data, StreamingDataset):
        return StreamingDataset(data.source, data.backend, metric, data.plan)
    return InMemoryDataset(Points(data.backend, data.reference_points.matrix, metric))


def estimate_scores(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    metric_params: dict[str, Any] | None = None,
    euclidean_rows: Any = None,
    random_state: Any = 0,
    device: str | None = None,
) -> dict[str, Any]:
    """Compute the scores of one row of `choose_k`'s table, for any labeling.

    All scores except the silhouette are Euclidean, and use `euclidean_rows` if `X` holds angles.
    """
    backend = select_backend(device, estimate_pairs("scores", X, metric=metric))
    rng = check_random_state(random_state)
    silhouette = Silhouette(metric, metric_params=metric_params)
    with use_backend(backend):
        scorer = LabelingScorer(X, backend, silhouette, "auto", rng, euclidean_rows)
        row = scorer.compute_scores(labels)
        del scorer  # lets use_backend release its device memory
    return {name: np.asarray(row[name]).item() for name in row if name not in ("sizes", "inertia")}


def compute_cluster_means(X: Any, labels: np.ndarray, device: str | None = None) -> np.ndarray:
    """Compute the float64 mean of the rows with each distinct label, in ascending label order."""
    backend = select_backend(device, estimate_scan("scores", X))
    with use_backend(backend):
        data = open_local_dataset(X, backend, Metric(EUCLIDEAN))
        means, _ = compute_exact_means(
            data, read_labels(labels, backend), data.get_uniform_weights()
        )
        return backend.to_host(means)
