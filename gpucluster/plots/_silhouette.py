"""Silhouette profiles."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import PolyCollection

from ..algorithms.distance.pairwise import make_metric
from ..algorithms.scores.silhouette import MIN_SAMPLE_SIZE, estimate_pairs_per_second
from ..backend import get_backend, use_backend
from ..backend.interop import to_numpy
from ..backend.matrix import Array
from ..data.dataset import InMemoryDataset
from ..data.labels import Labels, read_labels
from ..dispatch import select_backend
from ..metrics import Silhouette
from ..workloads import estimate_pairs
from .scatter import draw_clusters, project_rows
from .style import PLAIN_TEXT_OPTIONS, Legend, resolve_axes

_MAX_PROFILE_STEPS = 200  # per cluster


class SilhouetteSample(NamedTuple):
    codes: np.ndarray
    values: np.ndarray
    reference_count: int  # the number of rows that each value was computed against


def plot_silhouette(
    X: Any,
    labels: Any,
    *,
    ax: Any = None,
    metric: str = "euclidean",
    values: Any = None,
    noise_label: Any = -1,
    device: str | None = None,
    **kwds: Any,
) -> Any:
    """Draw each cluster's sorted silhouettes and their mean, next to a scatter plot.

    If scoring all rows would be slow, a random sample of each cluster is scored, and the title
    states its size. The height of a profile increases with the size of its cluster.

    Parameters
    ----------
    X, labels, metric, device, **kwds
        As in `silhouette_samples`. The scatter plot is omitted for precomputed distances.
    ax : two matplotlib Axes, or one for the profiles alone, default=None
        The Axes to draw on. `None` creates a figure.
    values : array of shape (n,), default=None
        Silhouettes to draw instead of computing them.
    noise_label : object, default=-1
        Rows with this label are excluded from the silhouette, and drawn gray in the scatter plot.

    Returns
    -------
    axes : array of matplotlib Axes
        The Axes drawn on.
    """
    encoded_labels = read_labels(labels, get_backend("cpu"))
    legend = Legend(encoded_labels, noise_label)
    if values is None:
        noise_code = int(legend.is_noise.argmax()) if legend.is_noise.any() else None
        scorer = Silhouette(metric, metric_params=kwds, ignore_label=noise_code, device=device)
        sample = _score_rows(scorer, X, encoded_labels)
    else:
        codes = encoded_labels.codes
        values = np.asarray(to_numpy(values), np.float64)
        row_mask = ~legend.is_noise[codes]
        if (
            values.shape != codes.shape
            or not row_mask.any()
            or not (np.abs(values[row_mask]) <= 1).all()
        ):
            raise ValueError(
                "values must hold a silhouette, from -1 to 1, for all "
                f"{encoded_labels.n_samples} rows."
            )
        sample = SilhouetteSample(codes[row_mask], values[row_mask], int(row_mask.sum()))
    has_scatter = metric != "precomputed" and (ax is None or np.size(ax) > 1)
    projection = project_rows(X, encoded_labels) if has_scatter else None
    height = float(np.clip(0.17 * encoded_labels.n_clusters, 5, 9))
    axes = resolve_axes(ax, (1, 1 + has_scatter), (6 + height * has_scatter, height))
    _draw_profiles(axes[0], sample, legend)
    if projection:
        draw_clusters(axes[1], *projection, encoded_labels, legend)
    return axes


def _score_rows(scorer: Silhouette, X: Any, labels: Labels) -> SilhouetteSample:
    backend = select_backend(scorer.device, estimate_pairs("scores", X, metric=scorer.metric))
    with use_backend(backend):
        data, reference_labels, _ = scorer.read_input(X, labels.codes, backend)
        rows = None
        max_pairs = np.inf
        if scorer.metric != "precomputed":
            metric = make_metric(scorer.metric, scorer.metric_params)
            max_pairs = estimate_pairs_per_second(data.reference_points, metric) / 2
        if reference_labels.n_samples**2 > 2 * max_pairs:
            if reference_labels.n_samples * MIN_SAMPLE_SIZE > max_pairs:
                columns = _sample_by_cluster(reference_labels, max_pairs / MIN_SAMPLE_SIZE)
                data = InMemoryDataset(data.take_rows(columns))
                reference_labels = reference_labels.take_rows(columns)
            rows = _sample_by_cluster(
                reference_labels, max(MIN_SAMPLE_SIZE, max_pairs / reference_labels.n_samples)
            )
        codes = reference_labels.classes[
            backend.to_host(
                reference_labels.codes if rows is None else reference_labels.codes[rows]
            )
        ]
        return SilhouetteSample(
            codes,
            to_numpy(scorer.compute_row_scores(data, reference_labels, rows)),
            reference_labels.n_samples,
        )


def _sample_by_cluster(labels: Labels, sample_size: float) -> Array:
    """Allocate half of `sample_size` by cluster size and half evenly, to cover small clusters."""
    backend = labels.backend
    sizes = labels.sizes
    rng = np.random.default_rng(0)
    quotas = (
        np.ceil(sample_size / 2 * (sizes / labels.n_samples + 1 / labels.n_clusters))
        .clip(2, sizes)
        .astype(int)
    )
    positions = [
        start + rng.choice(size, quota, replace=False)
        for start, size, quota in zip(np.cumsum(sizes) - sizes, sizes, quotas, strict=True)
    ]
    return labels.order[backend.to_device(np.concatenate(positions))]


def _draw_profiles(ax: Any, sample: SilhouetteSample, legend: Legend) -> None:
    codes, values, reference_count = sample
    cluster_codes, counts = np.unique(codes, return_counts=True)
    profiles = np.split(values[np.argsort(codes, kind="stable")], np.cumsum(counts)[:-1])
    sizes = legend.sizes[cluster_codes]
    heights = sizes / sizes.sum() + 1 / len(cluster_codes)  # the minimum height fits a tick label
    tops = np.cumsum(heights + 0.15 / len(cluster_codes)) - heights
    polygons = []
    for profile, top, height in zip(profiles, tops, heights, strict=True):
        step_count = min(_MAX_PROFILE_STEPS, len(profile))
        widths = np.sort(profile)[::-1][np.linspace(0, len(profile) - 1, step_count).astype(int)]
        edges = np.linspace(top, top + height, step_count + 1)
        polygons.append(np.column_stack([np.r_[0, np.repeat(widths, 2), 0], np.repeat(edges, 2)]))
    ax.add_collection(
        PolyCollection(polygons, facecolors=legend.colors[cluster_codes], linewidths=0)
    )

    mean = float(np.average([profile.mean() for profile in profiles], weights=sizes))
    ax.axvline(mean, color="black", linestyle="--", linewidth=1)
    ax.axvline(0, color="black", linewidth=0.5)
    is_named = np.isin(cluster_codes, legend.select_named_codes())
    names = [legend.format_name(code) for code in cluster_codes[is_named]]
    ax.set_yticks(
        (tops + heights / 2)[is_named],
        names,
        fontsize=10 if len(names) <= 20 else 7,
        **PLAIN_TEXT_OPTIONS,
    )
    title = f"Mean silhouette {mean:.3f} (dashed)"
    if len(values) < sizes.sum():
        reference_text = "all" if reference_count == sizes.sum() else f"{reference_count:,} of"
        title += f"\nfrom {len(values):,} rows, each against {reference_text} {sizes.sum():,}"
    if legend.is_noise.any():
        title += f"\nwithout {legend.sizes[legend.is_noise].sum():,} rows of noise"
    ax.set_title(title, fontsize="medium")
    ax.set(xlim=(min(-0.1, values.min() - 0.02), 1), ylim=(tops[-1] + heights[-1] + tops[0], 0))
    ax.set(xlabel="silhouette", ylabel="cluster")
