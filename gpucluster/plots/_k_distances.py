"""The k-distance plot, for choosing DBSCAN's `eps`."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from ..algorithms.neighbors.knn import compute_kth_rdists
from ..algorithms.neighbors.search import NeighborSearch
from ..backend import use_backend
from ..backend.interop import read_matrix
from ..dispatch import select_backend
from ..workloads import estimate_search
from .style import resolve_axes

_MAX_VERTICES = 4000
_Y_LIMIT_FACTOR = 2


def plot_k_distances(
    X: Any,
    min_samples: int = 5,
    *,
    eps: float | None = None,
    metric: str | Callable[..., float] = "euclidean",
    ax: Any = None,
    device: str | None = None,
    **kwds: Any,
) -> Any:
    """Draw the `eps` at which each row becomes a core row of `DBSCAN`, in ascending order.

    That is the exact distance to the row's `min_samples`-th nearest neighbor, counting itself. A
    good `eps` lies at the knee of the curve. The largest 1% of the distances may exceed the axis
    limits.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, d)
        The input rows.
    min_samples, metric, device
        As in `DBSCAN`.
    eps : float, default=None
        A radius to mark with a horizontal line.
    ax : matplotlib Axes, default=None
        The Axes to draw on. `None` creates a figure.
    **kwds
        Keyword arguments of the metric.

    Returns
    -------
    ax : matplotlib Axes
        The Axes drawn on.
    """
    backend = select_backend(device, estimate_search("neighbors", X, metric=metric))
    with use_backend(backend):
        neighbor_search = NeighborSearch(backend, read_matrix(X, backend), metric, kwds)
        if (
            not isinstance(min_samples, Integral)
            or not 1 <= min_samples <= neighbor_search.n_samples
        ):
            raise ValueError(
                f"min_samples must be an integer from 1 to {neighbor_search.n_samples:,}; "
                f"got {min_samples!r}."
            )
        distances = np.sort(
            backend.to_host(
                neighbor_search.rdist_to_dist(compute_kth_rdists(neighbor_search, int(min_samples)))
            )
        )
    vertex_indices = (
        np.linspace(0, neighbor_search.n_samples - 1, min(neighbor_search.n_samples, _MAX_VERTICES))
        .round()
        .astype(np.int64)
    )
    ax = resolve_axes(ax, (1, 1), (6.5, 4.5))[0]
    ax.plot((vertex_indices + 1) / neighbor_search.n_samples, distances[vertex_indices])
    if eps is not None:
        label = f"eps={eps:g}: {np.mean(distances <= eps):.1%} core rows"
        ax.axhline(eps, color="C3", linestyle="--", linewidth=1, label=label)
        ax.legend(fontsize="small", loc="upper left")
    # A few outliers would flatten the rest of the curve.
    y_limit = _Y_LIMIT_FACTOR * max(
        distances[int(0.99 * (neighbor_search.n_samples - 1))], eps or 0
    )
    if 0 < y_limit < distances[-1]:
        ax.set_ylim(0, y_limit)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlim=(0, 1.01), xlabel="Core rows", ylabel="eps")
    ax.set_title(f"Distance that holds {min_samples} rows (look for a bend)", fontsize="medium")
    ax.grid(alpha=0.3)
    return ax
