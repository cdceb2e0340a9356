"""The figure of `fit --plot`."""

from typing import Any

import numpy as np

from ...backend import get_backend
from ...data.labels import read_labels
from ..preprocessing.features import Features
from ..terminal import escape_control_characters, format_count
from .summary import NOISE, sample_rows

_TAIL_FRACTION = 0.005
_MIN_ZOOM = 4


def draw_fit(figure: Any, features: Features, X: Any, labels: np.ndarray, title: str) -> None:
    """Plot coordinates or up to two columns in the file's units, and more columns by PCA."""
    # matplotlib is slow to import.
    from ...plots.scatter import draw_clusters, project_rows
    from ...plots.style import PLAIN_TEXT_OPTIONS, Legend

    preprocessor = features.preprocessor
    ax = figure.subplots()
    rows, is_sampled = sample_rows(X, np.ones(len(X), bool), 0)
    names = preprocessor.numeric + [
        f"{column}: {value}"
        for column, categories in preprocessor.categories.items()
        for value in categories
    ]
    if len(names) <= 2 and not preprocessor.categories:
        row_indices = (
            np.flatnonzero(is_sampled)
            if features.row_indices is None
            else features.row_indices[is_sampled]
        )
        order = slice(None, None, -1 if preprocessor.places else 1)  # longitude on the x-axis
        rows = features.table.get_values(row_indices, features.selection.numeric)[:, order]
        names = names[order]
    labeling = read_labels(labels[is_sampled], get_backend("cpu"))
    xy, axis_labels = project_rows(rows, labeling)
    if len(names) <= 2:
        axis_labels[: len(names)] = map(escape_control_characters, names)
    draw_clusters(ax, xy, axis_labels, labeling, Legend(labeling, NOISE))
    if outlier_count := _zoom_to_inliers(ax, xy):
        title += f" ({format_count(outlier_count, 'outlier')} not shown)"
    if preprocessor.places:
        ax.set_aspect(1 / max(np.cos(np.radians(np.median(xy[:, 1]))), 0.1))
    ax.set_title(escape_control_characters(title), **PLAIN_TEXT_OPTIONS)


def _zoom_to_inliers(ax: Any, xy: np.ndarray) -> int:
    """Exclude extreme outliers from the axis limits, and return their count."""
    low, high = np.quantile(xy, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], axis=0, method="nearest")
    span = high - low
    if not (span > 0).all() or (np.ptp(xy, axis=0) < _MIN_ZOOM * span).all():
        return 0
    low = low - span / 8
    high = high + span / 8
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    return int(((xy < low) | (xy > high)).any(axis=1).sum())
