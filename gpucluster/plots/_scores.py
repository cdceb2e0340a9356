"""Clustering scores as a function of k."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from .style import resolve_axes

if TYPE_CHECKING:
    from ..selection import KChoice

_TITLES = {
    "silhouette": "Silhouette (higher is better)",
    "inertia": "Inertia (look for a bend)",
    "calinski_harabasz": "Calinski-Harabasz (higher is better)",
    "davies_bouldin": "Davies-Bouldin (lower is better)",
}


def plot_scores(result: "KChoice", *, ax: Any = None) -> Any:
    """Draw the scores of `choose_k` against k, and mark the suggested k.

    Parameters
    ----------
    result : KChoice
        The result of `choose_k`.
    ax : four matplotlib Axes, or one for the silhouette alone, default=None
        The Axes to draw on. `None` creates a figure.

    Returns
    -------
    axes : array of matplotlib Axes
        The Axes drawn on.
    """
    axes = resolve_axes(ax, (2, 2), (10, 6.5))
    table = result.table
    for ax, (name, title) in zip(axes, _TITLES.items(), strict=False):
        ax.plot(table["k"], table[name], marker="o", markersize=4)
        ax.axvline(result.k, color="C3", linestyle="--", linewidth=1, label=f"k={result.k}")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_title(title, fontsize="medium")
        ax.set_xlabel("k")
        ax.grid(alpha=0.3)
    if np.any((margin := 2 * table["silhouette_error"]) > 0):
        band = table["silhouette"] - margin, table["silhouette"] + margin
        axes[0].fill_between(table["k"], *band, alpha=0.2, label="sampled: 2 standard errors")
    axes[0].legend(fontsize="small")
    return axes
