"""A truncated dendrogram."""

from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from sklearn.utils.validation import check_is_fitted

from ..backend import get_backend
from ..backend.interop import to_numpy
from ..data.labels import read_labels
from .style import MAX_NAMED_CLUSTERS, PLAIN_TEXT_OPTIONS, Legend, resolve_axes, truncate_name

_ABOVE_CUT_COLOR = (0.25, 0.25, 0.25, 1.0)


def plot_dendrogram(hierarchy: Any, *, leaves: int = 30, labels: Any = None, ax: Any = None) -> Any:
    """Draw the last merges of a hierarchy of any size.

    Parameters
    ----------
    hierarchy : fitted AgglomerativeClustering or FeatureAgglomeration, or a linkage matrix
        The clusters of a model get the same colors as in `plot_clusters`.
    leaves : int, default=30
        The maximum number of leaves drawn. A leaf with several rows shows its row count in
        parentheses.
    labels : sequence of length n, default=None
        The tick labels of single-row leaves. `None` uses the row indices.
    ax : matplotlib Axes, default=None
        The Axes to draw on. `None` creates a figure.

    Returns
    -------
    ax : matplotlib Axes
        The Axes drawn on.
    """
    if not isinstance(leaves, Integral) or leaves < 2:
        raise ValueError(f"leaves must be an integer >= 2; got {leaves!r}.")
    Z = _read_linkage_matrix(hierarchy)
    n_samples = len(Z) + 1
    is_model = hasattr(hierarchy, "fit")
    names = np.arange(n_samples) if labels is None else np.asarray(to_numpy(labels), dtype=object)
    if names.shape != (n_samples,):
        raise ValueError(
            f"labels must name each of the {n_samples} leaves; got the shape {names.shape}."
        )
    hidden_merge_count = max(0, n_samples - int(leaves))
    leaf_nodes = _find_truncated_leaves(Z, hidden_merge_count)
    points = {
        node: (x, Z[node - n_samples, 2] if node >= n_samples else 0.0)
        for x, node in enumerate(leaf_nodes)
    }
    lines = [[(x, 0.0), (x, height)] for x, height in points.values()]
    for merge in range(hidden_merge_count, n_samples - 1):
        (left, left_height), (right, right_height) = (points[int(child)] for child in Z[merge, :2])
        height = Z[merge, 2]
        points[n_samples + merge] = (left + right) / 2, height
        lines.append([(left, left_height), (left, height), (right, height), (right, right_height)])

    (ax,) = resolve_axes(ax, (1, 1), (9, 5))
    colors = _get_node_colors(hierarchy, Z, list(points)) if is_model else _ABOVE_CUT_COLOR
    ax.add_collection(LineCollection(lines, colors=colors, linewidths=1.2))
    ax.set(
        xlim=(-1, len(leaf_nodes)),
        ylim=(0, 1.05 * Z[hidden_merge_count:, 2].max() or 1),
        ylabel="Distance",
    )
    texts = [
        f"({Z[node - n_samples, 3]:,.0f})" if node >= n_samples else truncate_name(names[node])
        for node in (leaf_nodes if len(leaf_nodes) <= 2 * MAX_NAMED_CLUSTERS else [])
    ]
    ax.set_xticks(range(len(texts)), texts, rotation=90, fontsize="small", **PLAIN_TEXT_OPTIONS)
    if hidden_merge_count:
        ax.set_title(
            f"The last {n_samples - 1 - hidden_merge_count:,} of {n_samples - 1:,} merges",
            fontsize="medium",
        )
    return ax


def _read_linkage_matrix(hierarchy: Any) -> np.ndarray:
    if hasattr(hierarchy, "fit"):
        check_is_fitted(hierarchy)
        if not hasattr(hierarchy, "linkage_matrix_"):
            raise ValueError(f"This {type(hierarchy).__name__} has no linkage_matrix_ to draw.")
        return hierarchy.linkage_matrix_
    Z = np.asarray(to_numpy(hierarchy), np.float64)
    if Z.ndim != 2 or Z.shape[1] != 4 or not len(Z) or not np.isfinite(Z).all():
        raise ValueError(f"A linkage matrix must have 4 finite columns; got the shape {Z.shape}.")
    children = Z[:, :2].astype(np.intp)
    node_ids = len(Z) + 1 + np.arange(len(Z))[:, None]
    if ((children < 0) | (children >= node_ids)).any() or np.bincount(children.ravel()).max() > 1:
        raise ValueError("In a linkage matrix each node merges once, and only after it is made.")
    return Z


def _find_truncated_leaves(Z: np.ndarray, hidden_merge_count: int) -> list[int]:
    """Return the nodes that remain after `hidden_merge_count` merges, from left to right."""
    n_samples = len(Z) + 1
    leaf_nodes = []
    stack = [2 * len(Z)]
    while stack:
        node = stack.pop()
        if node < n_samples + hidden_merge_count:
            leaf_nodes.append(node)
        else:
            stack += int(Z[node - n_samples, 1]), int(Z[node - n_samples, 0])
    return leaf_nodes


def _get_node_colors(model: Any, Z: np.ndarray, nodes: list[int]) -> list[Any]:
    """Give each node that lies within one cluster the color of a descendant row."""
    n_samples = len(Z) + 1
    encoded_labels = read_labels(model.labels_, get_backend("cpu"))
    palette = Legend(encoded_labels, None).colors
    colors = []
    rows: dict[int, int] = {}
    for node in nodes:
        row = node
        while n_samples <= row < 2 * n_samples - model.n_clusters_ and row not in rows:
            row = int(Z[row - n_samples, 0])
        rows[node] = row = rows.get(row, row)
        colors.append(palette[encoded_labels.codes[row]] if row < n_samples else _ABOVE_CUT_COLOR)
    return colors
