"""Shared plotting utilities: axes, colors and plain-text labels."""

from typing import Any

import matplotlib
import numpy as np

from ..data.labels import Labels

NOISE_COLOR = (0.72, 0.72, 0.72, 1.0)
MAX_NAMED_CLUSTERS = 60
"""Beyond this many clusters, only the largest are named."""

PLAIN_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text options that render dollar signs and backslashes in labels literally."""

_MAX_NAME_LENGTH = 24


def resolve_axes(ax: Any, shape: tuple[int, int], figure_size: tuple[float, float]) -> Any:
    """Return `ax` as a flat array, or the axes of a new figure if it is `None`."""
    if ax is None:
        from matplotlib import pyplot  # selecting a GUI backend is slow, and only needed here

        ax = pyplot.subplots(*shape, figsize=figure_size, layout="constrained")[1]
    axes = np.ravel(ax)
    count = shape[0] * shape[1]
    if len(axes) not in (1, count) or not all(hasattr(candidate, "plot") for candidate in axes):
        raise ValueError(
            f"ax must be one matplotlib Axes{f' or {count}' * (count > 1)}; got {ax!r}."
        )
    return axes


def truncate_name(name: object) -> str:
    text = " ".join(str(name).split())
    return text if len(text) <= _MAX_NAME_LENGTH else text[: _MAX_NAME_LENGTH - 1] + "…"


def get_noise_mask(names: np.ndarray, noise_label: Any) -> np.ndarray:
    return np.array([name == noise_label for name in names.tolist()], bool)


class Legend:
    """The color and name of each label. Gray is reserved for noise."""

    def __init__(self, labels: Labels, noise_label: Any) -> None:
        self.names = labels.classes
        self.sizes = labels.sizes
        self.is_noise = get_noise_mask(self.names, noise_label)
        base_colors = np.array(matplotlib.colormaps["tab20"].colors)  # type: ignore[attr-defined]
        base_colors = np.delete(base_colors, [14, 15], axis=0)
        saturated_colors = base_colors[::2]
        palette = np.vstack([saturated_colors, base_colors[1::2] * 0.95, saturated_colors * 0.6])
        # Rotating the RGB channels doubles the number of colors.
        palette = np.vstack([palette, palette[:, [2, 0, 1]]])
        self.colors = np.ones((labels.n_clusters, 4))
        self.colors[:, :3] = palette[(np.cumsum(~self.is_noise) - 1) % len(palette)]
        self.colors[self.is_noise] = NOISE_COLOR

    def select_named_codes(self) -> np.ndarray:
        return np.sort(np.argsort(-self.sizes, kind="stable")[:MAX_NAMED_CLUSTERS])

    def format_name(self, code: int) -> str:
        return "noise" if self.is_noise[code] else truncate_name(self.names[code])
