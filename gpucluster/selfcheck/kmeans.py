"""The check of k-means: seeding, Lloyd's iteration and mini-batches."""

import numpy as np

from ..algorithms.kmeans import minibatch
from ..algorithms.kmeans.initialization import (
    MAX_ROWS_FOR_EXACT_SEEDING,
    select_kmeans_plusplus_indices,
)
from ..algorithms.kmeans.lloyd import compute_labels_and_inertia, compute_shift_tolerance, run_lloyd
from ..backend import Backend
from ..backend.metric import parse_metric
from ..backend.points import Points
from ..data.dataset import InMemoryDataset
from .reference import (
    ALL_FORMATS,
    HIGH_DIMENSIONAL,
    LOW_DIMENSIONAL,
    RowFormat,
    compare_values,
    compute_distances,
    label_mismatches,
    make_stall_guard,
)

_STEP_COUNT = 10
_BATCH_SIZE = 150
_SEED_COUNT = 6
_TRIAL_COUNT = 3


def check_kmeans(backend: Backend) -> None:
    for row_format in ALL_FORMATS:
        with label_mismatches(row_format):
            _check_seeding(backend, row_format)
            _check_lloyd(
                backend, row_format, "euclidean", 70 if row_format is HIGH_DIMENSIONAL else 7
            )
            _check_minibatch(backend, row_format)
            _check_norms(backend, row_format)
    with label_mismatches(LOW_DIMENSIONAL):
        _check_lloyd(backend, LOW_DIMENSIONAL, "manhattan", 7)
        _check_sampled_seeding(backend)


def _open_rows(
    backend: Backend,
    row_format: RowFormat,
    X: np.ndarray,
    metric: str = "euclidean",
    sample_weight: np.ndarray | None = None,
) -> InMemoryDataset:
    points = Points(backend, row_format.upload_rows(X, backend), parse_metric(metric))
    return InMemoryDataset(points, sample_weight)


def _check_norms(backend: Backend, row_format: RowFormat) -> None:
    """Cosine k-means runs the Euclidean kernels on rows that these factors normalize."""
    X = row_format.make_rows(100)
    actual = _open_rows(backend, row_format, X, "cosine").reference_points.inverse_norms
    compare_values("inverse norms", actual, 1 / np.linalg.norm(X, axis=1), 1e-12)


def _check_seeding(backend: Backend, row_format: RowFormat) -> None:
    X = row_format.make_rows(300)
    random_state = np.random.RandomState(0)
    expected = [int(random_state.random_sample() * len(X))]
    costs = compute_distances(X[expected], X)[0] ** 2
    while len(expected) < _SEED_COUNT:
        draws = random_state.random_sample(_TRIAL_COUNT)
        candidates = np.searchsorted(np.cumsum(costs), draws * costs.sum())
        candidate_costs = np.minimum(costs, compute_distances(X[candidates], X) ** 2)
        best_index = candidate_costs.sum(axis=1).argmin()
        expected.append(candidates[best_index])
        costs = candidate_costs[best_index]
    actual = _select_seeds(_open_rows(backend, row_format, X))
    compare_values("k-means++ seeds", actual, expected)


def _check_sampled_seeding(backend: Backend) -> None:
    """Large input is seeded from a sample, which must include each small, distant cluster."""
    X = LOW_DIMENSIONAL.make_rows(MAX_ROWS_FOR_EXACT_SEEDING + 1)
    clusters = np.zeros(len(X), int)
    clusters[5000::10_000] = np.arange(1, _SEED_COUNT)
    X[:, 0] += 1e5 * clusters
    seeds = _select_seeds(_open_rows(backend, LOW_DIMENSIONAL, X))
    actual = np.sort(clusters.take(seeds, mode="clip"))
    compare_values("clusters of the sampled seeds", actual, np.arange(_SEED_COUNT))


def _select_seeds(data: InMemoryDataset) -> np.ndarray:
    options = _SEED_COUNT, np.random.RandomState(0), make_stall_guard(), _TRIAL_COUNT
    return data.backend.to_host(select_kmeans_plusplus_indices(data, data.load_weights(), *options))


def _check_lloyd(backend: Backend, row_format: RowFormat, metric: str, n_clusters: int) -> None:
    X = row_format.make_rows(400)
    is_manhattan = metric == "manhattan"
    sample_weight = np.ones(len(X)) if row_format.dtype is np.float32 else 1 + np.abs(X[:, 0])
    centers = X[:n_clusters]
    for _ in range(_STEP_COUNT):
        labels = compute_distances(X, centers, metric).argmin(axis=1)
        members = [labels == label for label in range(n_clusters)]
        if is_manhattan:
            updates = [np.median(X[mask], axis=0) for mask in members]
        else:
            updates = [np.average(X[mask], 0, sample_weight[mask]) for mask in members]
        centers = row_format.round_values(np.array(updates))
    distances = compute_distances(X, centers, metric)
    inertia = sample_weight @ distances.min(axis=1) ** (1 if is_manhattan else 2)

    data = _open_rows(backend, row_format, X, metric, sample_weight)
    weights = data.load_weights()
    initial_centers = backend.to_device(X[:n_clusters].astype(row_format.dtype))
    options = _STEP_COUNT, compute_shift_tolerance(data, 1e-12), make_stall_guard()
    result = run_lloyd(data, (weights, weights), initial_centers, *options)
    tolerance = row_format.tolerance
    compare_values(f"{metric} k-means labels", result.labels, distances.argmin(axis=1))
    compare_values(f"{metric} k-means centers", result.centers, centers, atol=tolerance)
    compare_values(f"{metric} k-means inertia", float(result.inertia), inertia, tolerance)
    variance = compute_shift_tolerance(data, 1) / data.reference_points.scale**2
    compare_values("mean variance", variance, X.var(axis=0).mean(), 1e-5)


def _check_minibatch(backend: Backend, row_format: RowFormat) -> None:
    X = row_format.make_rows(300)
    random_state = np.random.RandomState(0)
    centers = X[:7]
    counts = np.zeros((len(centers), 1))
    for _ in range(3):
        batch = X[(random_state.random_sample(_BATCH_SIZE) * len(X)).astype(int)]
        labels = compute_distances(batch, centers).argmin(axis=1)
        is_member = labels == np.arange(len(centers))[:, None]
        sums = centers * counts + is_member @ batch
        counts = counts + is_member.sum(axis=1, keepdims=True)
        centers = row_format.round_values(np.where(counts, sums / np.maximum(counts, 1), centers))

    data = _open_rows(backend, row_format, X)
    weights = data.load_weights()
    initial_centers = backend.to_device(X[: len(centers)].astype(row_format.dtype))
    state = minibatch.MiniBatchState(initial_centers, np.zeros(len(centers)))
    schedule = minibatch.MiniBatchSchedule(_BATCH_SIZE, 3, 0.0, None, 0.0)
    options = schedule, np.random.RandomState(0), make_stall_guard()
    minibatch.run_batches(state, data, weights, *options)
    compare_values("mini-batch centers", state.centers, centers, atol=row_format.tolerance)
    actual = compute_labels_and_inertia(data, weights, state.centers)[0]
    compare_values("mini-batch labels", actual, compute_distances(X, centers).argmin(axis=1))
