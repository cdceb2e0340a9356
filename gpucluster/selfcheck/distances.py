"""The checks of distance matrices, the arg-min, the scores and label counts."""

import numpy as np

from ..algorithms.distance.pairwise import (
    compute_assigned_distances,
    compute_distance_matrix,
    wrap_operands,
)
from ..algorithms.scores.centroid_scores import CentroidStatistics
from ..algorithms.scores.contingency import build_contingency_cells
from ..algorithms.scores.silhouette import compute_silhouettes
from ..backend import Backend
from ..backend.metric import parse_metric
from ..backend.points import Points
from ..data.labels import read_labels
from .reference import (
    ALL_FORMATS,
    HIGH_DIMENSIONAL,
    LOW_DIMENSIONAL,
    SPARSE,
    RowFormat,
    compare_values,
    compute_distances,
    label_mismatches,
)


def check_distances(backend: Backend) -> None:
    for row_format in ALL_FORMATS:
        _check_distances(backend, row_format, "euclidean", 150, 70)
    for row_format in HIGH_DIMENSIONAL, SPARSE:
        _check_distances(backend, row_format, "cosine", 150, 70)
    _check_distances(backend, HIGH_DIMENSIONAL, "manhattan", 150, 70)
    # With few rows in X, Y is split among thread blocks.
    _check_distances(backend, LOW_DIMENSIONAL, "euclidean", 20, 600)


def _check_distances(
    backend: Backend, row_format: RowFormat, metric: str, x_count: int, y_count: int
) -> None:
    X = row_format.make_rows(x_count)
    Y = row_format.make_rows(y_count, seed=1)
    # Ties and near ties, which only the exact refinement can decide.
    Y[-10:] = Y[:10]
    Y[-20:-10, 0] = row_format.round_values(Y[10:20, 0] * (1 + 1e-6))
    Y[-20:-10, 1:] = Y[10:20, 1:]
    expected = compute_distances(X, Y, metric)
    operands = row_format.upload_rows(X, backend), row_format.upload_rows(Y, backend)
    if row_format.is_sparse and metric == "cosine":  # a dense X is compressed on the device
        operands = row_format._replace(is_sparse=False).upload_rows(X, backend), operands[1]
    tolerance = row_format.tolerance
    with label_mismatches(row_format):
        matrix = compute_distance_matrix(backend, *operands, parse_metric(metric))[0]
        compare_values(f"{metric} distances", matrix, expected, tolerance)
        points = wrap_operands(backend, *operands, parse_metric(metric))
        indices = backend.distance.compute_argmin(*points)
        compare_values(f"{metric} arg-min", indices, expected.argmin(axis=1))
        minima = compute_assigned_distances(*points, indices)
        compare_values(f"{metric} minima", minima, expected.min(axis=1), tolerance)


def check_scores(backend: Backend) -> None:
    for row_format in ALL_FORMATS:
        with label_mismatches(row_format):
            _check_scores(backend, row_format)


def _check_scores(backend: Backend, row_format: RowFormat) -> None:
    X = row_format.make_rows(200)
    codes = (X[:, 0] > 1) + 2 * (X[:, 1] > 1)
    points = Points(backend, row_format.upload_rows(X, backend), parse_metric("euclidean"))
    labels = read_labels(codes, backend)
    is_member = codes[:, None] == np.arange(4)
    sizes = is_member.sum(axis=0)

    mean_distances = compute_distances(X, X) @ is_member / (sizes - is_member)
    intra = mean_distances[is_member]
    inter = np.where(is_member, np.inf, mean_distances).min(axis=1)
    expected = (inter - intra) / np.maximum(intra, inter)
    actual = compute_silhouettes(points, labels)
    compare_values("silhouettes", actual, expected, atol=2 * row_format.tolerance)

    means = is_member.T @ X / sizes[:, None]
    radii = np.linalg.norm(X - means[codes], axis=1)
    spreads = radii @ is_member / sizes
    center_distances = compute_distances(means, means) + np.diag(np.full(4, np.inf))
    ratios = ((spreads[:, None] + spreads) / center_distances).max(axis=1)
    centroids = CentroidStatistics(points, labels)
    compare_values("inertia", centroids.compute_inertia(), radii @ radii, 1e-8)
    compare_values("Davies-Bouldin ratios", centroids.compute_davies_bouldin_ratios(), ratios, 1e-8)


def check_labels(backend: Backend) -> None:
    """Contingency tables, and the search for duplicate rows."""
    codes = np.random.RandomState(0).randint(7, size=(700, 2))
    expected = np.zeros((7, 7))
    np.add.at(expected, tuple(codes.T), 1)
    cells = build_contingency_cells(3.0 * codes[:, 0], codes[:, 1] - 1, backend)
    compare_values("label names", cells.row_names, 3 * np.arange(7))
    order = np.lexsort((cells.columns, cells.rows))
    actual = np.array([cells.rows, cells.columns, cells.counts])[:, order]
    compare_values("label counts", actual, [*np.nonzero(expected), expected[expected > 0]])

    first_indices = (codes[:, None] == codes).all(axis=2).argmax(axis=1)
    for dtype in np.float32, np.float64:
        actual = backend.primitives.find_first_duplicates(backend.to_device(codes.astype(dtype)))
        compare_values(f"duplicate {np.dtype(dtype)} rows", actual, first_indices)
