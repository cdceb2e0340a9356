"""The scatter plot of a clustering."""

from typing import Any

import numpy as np
import scipy.sparse
from matplotlib.patheffects import withStroke

from ..algorithms.scores.centroid_scores import check_label_length
from ..backend import get_backend
from ..backend.interop import read_matrix
from ..backend.metric import EUCLIDEAN, Metric
from ..backend.points import Points
from ..data.labels import Labels, read_labels
from .style import PLAIN_TEXT_OPTIONS, Legend, resolve_axes, truncate_name

_MAX_ROWS_FOR_FULL_SCATTER = 20_000
_GRID_SIZE = 240
_PCA_SAMPLE_ELEMENTS = 2**21  # the size of the sample that the PCA is fitted on


def plot_clusters(X: Any, labels: Any, *, ax: Any = None, noise_label: Any = -1) -> Any:
    """Draw a scatter plot of the rows, colored by cluster and annotated with the labels.

    More than two features are projected onto the first two principal components. Above 20,000 rows,
    one random row is drawn for each cell of a grid, so outliers stay visible.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The input rows.
    labels : array of shape (n,)
        The cluster label of each row.
    ax : matplotlib Axes, default=None
        The Axes to draw on. `None` creates a figure.
    noise_label : object, default=-1
        Rows with this label are drawn in gray, behind the others.

    Returns
    -------
    ax : matplotlib Axes
        The Axes drawn on.
    """
    encoded_labels = read_labels(labels, get_backend("cpu"))
    xy, titles = project_rows(X, encoded_labels)
    (ax,) = resolve_axes(ax, (1, 1), (7, 6))
    draw_clusters(ax, xy, titles, encoded_labels, Legend(encoded_labels, noise_label))
    return ax


def project_rows(X: Any, labels: Labels) -> tuple[np.ndarray, list[str]]:
    """Return two coordinates for each row, and the axis titles."""
    backend = labels.backend
    points = Points(backend, read_matrix(X, backend), Metric(EUCLIDEAN))
    check_label_length(points.n_samples, labels)
    max_magnitude = points.magnitude_range.max_abs
    if points.n_features > 2:
        return _compute_principal_components(points, 1 / max(max_magnitude, 2.0**-1000))
    names = getattr(X, "columns", ["feature 0", "feature 1"])
    xy = points.take_dense_rows(np.arange(points.n_samples)).astype(np.float64)
    titles = [*map(truncate_name, names)]
    if points.n_features == 2:
        return xy, titles
    jittered_codes = labels.codes + np.random.default_rng(0).uniform(-0.3, 0.3, points.n_samples)
    return np.column_stack([xy, jittered_codes]), [titles[0], "cluster"]


def _compute_principal_components(X: Points, scale: float) -> tuple[np.ndarray, list[str]]:
    """Project by subspace iteration on a sample, which also handles wide sparse rows."""
    rng = np.random.default_rng(0)
    rows = X.matrix
    if X.is_sparse:
        rows = scipy.sparse.csr_array((rows.data, rows.indices, rows.indptr), rows.shape)
    sample_size = min(X.n_samples, max(2000, int(_PCA_SAMPLE_ELEMENTS / X.values_per_row)))
    sample = (
        rows[np.sort(rng.choice(X.n_samples, sample_size, replace=False))].astype(np.float64)
        * scale
    )
    mean = shift = sample.mean(axis=0)
    if not X.is_sparse:  # centering first avoids cancellation for rows far from the origin
        sample = sample - mean
        shift = 0 * mean
    axes = rng.standard_normal((X.n_features, min(X.n_features, 10)))
    for _ in range(8):
        projected = sample @ axes - shift @ axes
        axes = np.linalg.qr(sample.T @ projected - np.outer(shift, projected.sum(axis=0)))[0]
    projected = sample @ axes - shift @ axes
    variances, rotation = np.linalg.eigh(projected.T @ projected)
    axes = axes @ rotation[:, :-3:-1]
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    total = (sample * sample).sum() - sample_size * shift @ shift
    variance_ratios = variances[:-3:-1] / total if total > 0 else np.zeros(2)
    titles = [
        f"component {i + 1} ({abs(ratio):.0%} of the variance)"
        for i, ratio in enumerate(variance_ratios)
    ]
    return rows @ axes.astype(X.dtype) - mean @ axes / scale, titles


def _subsample_on_grid(xy: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Select one row for each cell of a grid: the last in `order`."""
    cells = np.zeros(len(xy), np.int64)
    for column in xy.T / 2:
        # Most cells cover the central quantiles, so an outlier cannot reduce them to a few points.
        low, high = np.quantile(column[order[:: len(order) // 4096]], [0.002, 0.998])
        min_value = column.min()
        max_value = column.max()
        tails = (
            _GRID_SIZE
            * np.array([low - min_value, max_value - high])
            / (max_value - min_value or 1.0)
            + 1
        )
        cell_edges = np.cumsum([0, tails[0], _GRID_SIZE, tails[1]])
        cells = cells * 3 * _GRID_SIZE + np.interp(
            column, [min_value, low, high, max_value], cell_edges
        ).astype(int)
    last = np.full(9 * _GRID_SIZE**2, -1)
    np.maximum.at(last, cells[order], np.arange(len(order)))
    return order[np.sort(last[last >= 0])]


def draw_clusters(
    ax: Any, xy: np.ndarray, titles: list[str], labels: Labels, legend: Legend
) -> None:
    codes = labels.codes
    shuffled = np.random.default_rng(0).permutation(labels.n_samples)
    is_noise = legend.is_noise[codes[shuffled]]
    rows = np.concatenate([shuffled[is_noise], shuffled[~is_noise]])
    if labels.n_samples > _MAX_ROWS_FOR_FULL_SCATTER:
        rows = _subsample_on_grid(xy, rows)
    area = float(np.clip(15_000 / len(rows), 4, 30))
    style = {"s": area, "linewidths": 0, "rasterized": len(rows) > 2000}
    ax.scatter(*xy[rows].T, c=legend.colors[codes[rows]], **style)
    text_outline = [withStroke(linewidth=2.2, foreground="white")]
    for code in legend.select_named_codes():
        if legend.is_noise[code]:
            ax.scatter([], [], color=legend.colors[code], label="noise")
            ax.legend(loc="upper right", fontsize="small", handletextpad=0)
            continue
        members = labels.order[labels.offsets[code] : labels.offsets[code + 1]]
        member_coordinates = xy[members[:: 1 + len(members) // 500]]
        # Anchor the text at a member: the center of a ring-shaped cluster lies outside it.
        anchor = member_coordinates[
            np.abs(member_coordinates - np.median(member_coordinates, axis=0)).sum(axis=1).argmin()
        ]
        font_size = 10 if labels.n_clusters <= 20 else 8
        text_options = {"ha": "center", "va": "center", "clip_on": True}
        ax.text(
            *anchor,
            legend.format_name(code),
            fontsize=font_size,
            path_effects=text_outline,
            **text_options,
            **PLAIN_TEXT_OPTIONS,
        )
    ax.set_xlabel(titles[0], **PLAIN_TEXT_OPTIONS)
    ax.set_ylabel(titles[1], **PLAIN_TEXT_OPTIONS)
