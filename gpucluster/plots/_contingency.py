"""The heat map of a contingency table."""

from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, Normalize

from ..metrics import Contingency
from .style import (
    MAX_NAMED_CLUSTERS,
    PLAIN_TEXT_OPTIONS,
    get_noise_mask,
    resolve_axes,
    truncate_name,
)

_MAX_LABELS_FOR_ANNOTATIONS = 15


def plot_contingency(
    labels_true: Any,
    labels_pred: Any = None,
    *,
    ax: Any = None,
    noise_label: Any = -1,
    device: str | None = None,
) -> Any:
    """Draw a heat map of the row counts for each true label (row) and predicted label (column).

    Columns are sorted by their most frequent true label, so a good clustering appears as a
    diagonal. Empty cells are white. On an axis with more than 60 labels, the least frequent ones
    are merged into one row or column.

    Parameters
    ----------
    labels_true, labels_pred, device
        As in `Contingency`; or pass a `Contingency` alone.
    ax : matplotlib Axes, default=None
        The Axes to draw on. `None` creates a figure.
    noise_label : object, default=-1
        The predicted label whose column is drawn last.

    Returns
    -------
    ax : matplotlib Axes
        The Axes drawn on.
    """
    table = labels_true
    if not isinstance(table, Contingency):
        table = Contingency(device=device).update(labels_true, labels_pred)
    if not table.n_samples:
        raise ValueError("There are no labels to plot.")
    cells = table.matrix(sparse=True).tocoo()
    rows, row_names = _merge_small_labels(table.classes, cells.row, cells.data)
    columns, column_names = _merge_small_labels(table.clusters, cells.col, cells.data)
    counts = np.zeros((len(row_names), len(column_names)), np.int64)
    np.add.at(counts, (rows, columns), cells.data)
    named_counts = counts[:MAX_NAMED_CLUSTERS, :MAX_NAMED_CLUSTERS]
    noise_columns = columns[get_noise_mask(table.clusters, noise_label)[cells.col]]
    is_noise = np.isin(np.arange(named_counts.shape[1]), noise_columns)
    order = np.lexsort([-named_counts.max(axis=0), named_counts.argmax(axis=0), is_noise])
    order = np.r_[order, MAX_NAMED_CLUSTERS : counts.shape[1]]
    counts = counts[:, order]
    column_names = [column_names[i] for i in order]

    side_length = float(np.clip(0.16 * max(counts.shape), 5, 9))
    (ax,) = resolve_axes(ax, (1, 1), (side_length + 1.5, side_length))
    min_count = counts[counts > 0].min()
    max_count = counts.max()
    norm = LogNorm(min_count, max_count) if max_count > 100 * min_count else Normalize(0, max_count)
    image = ax.imshow(np.ma.masked_equal(counts, 0), cmap="YlGnBu", norm=norm, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="rows")
    font_size = 10 if max(counts.shape) <= 20 else 7
    max_name_length = max(map(len, column_names))
    rotation = 90 if max_name_length * len(column_names) > 50 else 0
    ax.set_xticks(
        range(len(column_names)),
        column_names,
        fontsize=font_size,
        rotation=rotation,
        **PLAIN_TEXT_OPTIONS,
    )
    ax.set_yticks(range(len(row_names)), row_names, fontsize=font_size, **PLAIN_TEXT_OPTIONS)
    ax.set(xlabel="predicted label", ylabel="true label")
    if (
        max(counts.shape) <= _MAX_LABELS_FOR_ANNOTATIONS
        and len(f"{max_count:,}") * counts.shape[1] <= 64
    ):
        for row, column in np.argwhere(counts):
            count = counts[row, column]
            color = "white" if norm(count) > 0.55 else "black"
            ax.text(column, row, f"{count:,}", ha="center", va="center", fontsize=8, color=color)
    return ax


def _merge_small_labels(
    names: np.ndarray, label_indices: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Merge all but the most frequent labels. Return each cell's new index, and the names."""
    largest_indices = np.sort(
        np.argsort(-np.bincount(label_indices, counts), kind="stable")[:MAX_NAMED_CLUSTERS]
    )
    merged_indices = np.full(len(names), len(largest_indices))
    merged_indices[largest_indices] = np.arange(len(largest_indices))
    merged_count = len(names) - len(largest_indices)
    return merged_indices[label_indices], [
        *map(truncate_name, names[largest_indices]),
        *[f"{merged_count:,} more"] * (merged_count > 0),
    ]
