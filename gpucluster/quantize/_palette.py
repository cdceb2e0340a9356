"""Palette selection from a histogram of unique colors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ._jobs import QuantizationContext
from ._quantizer import get_code_dtype

_MIN_COLORS_PER_ALPHA = 4
"""All alpha values are preserved if the palette has at least this many entries for each."""


class ColorHistogram(NamedTuple):
    """`values` are unique float rows from 0 to `peak`. The last of 2 or 4 channels is alpha."""

    values: np.ndarray
    counts: np.ndarray
    peak: float
    round_values: Callable[[np.ndarray], np.ndarray]  # to values that the output can store

    @property
    def has_alpha(self) -> bool:
        return self.values.shape[1] % 2 == 0

    def premultiply_alpha(self, values: np.ndarray) -> np.ndarray:
        """Multiply the colors by their opacity, so that errors are weighted by visibility."""
        if not self.has_alpha:
            return values
        alpha = values[:, -1:].astype(np.float64)
        return np.hstack([values[:, :-1] * (alpha / self.peak), alpha])

    def unpremultiply_alpha(self, points: np.ndarray) -> np.ndarray:
        if not self.has_alpha:
            return points
        opacity = points[:, -1:] / self.peak
        colors = points[:, :-1] / np.where(opacity > 0, opacity, 1)
        return np.hstack([np.minimum(colors, self.peak), points[:, -1:]])

    def take_rows(self, rows: np.ndarray) -> "ColorHistogram":
        return self._replace(values=self.values[rows], counts=self.counts[rows])

    def compute_mse(self, palette: np.ndarray, codes: np.ndarray) -> float:
        entries = self.premultiply_alpha(palette)
        differences = entries.take(codes, axis=0) - self.premultiply_alpha(self.values)
        is_opaque = self.has_alpha and self.values[:, -1].min() == self.peak
        errors = np.einsum("ij,ij,i->", differences, differences, self.counts)
        return float(errors / self.counts.sum() / (differences.shape[1] - is_opaque))


def choose_palette(
    context: QuantizationContext, colors: ColorHistogram, max_colors: int, exact_alpha: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return unique float64 palette entries, all of them used, and the code of each color."""
    if not colors.has_alpha:
        palette, codes = _fit_palette(context, colors, max_colors)
    elif exact_alpha:
        palette, codes = _fit_palette_with_exact_alpha(context, colors, max_colors)
    else:
        palette, codes = _fit_palette_by_opacity(context, colors, max_colors)
    used = np.flatnonzero(np.bincount(codes))
    entries, inverse = np.unique(palette[used], axis=0, return_inverse=True)
    new_codes = np.zeros(len(palette), get_code_dtype(len(entries)))
    new_codes[used] = inverse.ravel()
    return entries, new_codes.take(codes)


def _fit_palette(
    context: QuantizationContext, colors: ColorHistogram, max_colors: int
) -> tuple[np.ndarray, np.ndarray]:
    if len(colors.values) <= max_colors:
        return colors.round_values(colors.values.astype(np.float64)), np.arange(len(colors.values))
    points = colors.premultiply_alpha(colors.values)
    palette = colors.round_values(
        colors.unpremultiply_alpha(context.fit_codebook(points, colors.counts, max_colors))
    )
    return palette, context.encode_rows(
        points, colors.premultiply_alpha(palette).astype(points.dtype)
    )


def _fit_palette_by_opacity(
    context: QuantizationContext, colors: ColorHistogram, max_colors: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit one palette for each alpha group, so opaque and transparent pixels keep their alpha."""
    alpha = colors.values[:, -1]
    if (visible := np.count_nonzero(alpha)) + (visible < len(alpha)) <= max_colors:
        values = colors.values * (alpha > 0)[:, None]
        return colors.round_values(values.astype(np.float64)), np.arange(len(values))
    group_keys, groups = np.unique(alpha, return_inverse=True)
    if len(group_keys) > max_colors // _MIN_COLORS_PER_ALPHA:
        group_keys, groups = np.unique(
            (alpha > 0) + 2 * (alpha == colors.peak), return_inverse=True
        )
    if len(group_keys) > max_colors:
        raise ValueError(
            f"This image needs at least {len(group_keys)} colors to keep its opaque, translucent "
            f"and transparent parts apart; got {max_colors}."
        )
    palettes: list[np.ndarray] = []
    codes = np.empty(len(alpha), np.intp)
    entry_counts = _allocate_entries(context, colors, groups, max_colors, bool(group_keys[0] == 0))
    for group, entry_count in enumerate(entry_counts):
        members = np.flatnonzero(groups == group)
        palette, group_codes = _fit_palette(context, colors.take_rows(members), entry_count)
        codes[members] = group_codes.astype(np.intp) + sum(map(len, palettes))
        palettes.append(palette * (palette[:, -1:] > 0))
    return np.vstack(palettes), codes


def _allocate_entries(
    context: QuantizationContext,
    colors: ColorHistogram,
    groups: np.ndarray,
    max_colors: int,
    has_transparent_group: bool,
) -> list[int]:
    """Give each group one entry, and the rest in proportion to its use of a joint palette."""
    group_count = int(groups.max()) + 1
    if has_transparent_group:  # the transparent group needs one entry
        visible = np.flatnonzero(groups)
        visible_counts = _allocate_entries(
            context, colors.take_rows(visible), groups[visible] - 1, max_colors - 1, False
        )
        return [1, *visible_counts]
    if group_count == 1:
        return [max_colors]
    codes = _fit_palette(context, colors, max_colors)[1]
    entry_fractions = colors.counts / np.bincount(codes, colors.counts)[codes]
    cumulative_entries = np.cumsum(np.bincount(groups, entry_fractions))
    boundaries = np.rint(cumulative_entries / cumulative_entries[-1] * (max_colors - group_count))
    return (1 + np.diff(boundaries, prepend=0)).astype(int).tolist()


def _fit_palette_with_exact_alpha(
    context: QuantizationContext, colors: ColorHistogram, max_colors: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit `max_colors` colors, and emit one entry for each (color, alpha) pair that occurs."""
    alpha = colors.values[:, -1].astype(np.float64)
    visible = np.flatnonzero(alpha)
    color_codes = np.zeros(len(alpha), np.intp)
    base_colors = np.zeros((1, colors.values.shape[1] - 1))
    if len(visible):
        values, _, inverse = context.find_unique_values(colors.values[visible, :-1])
        inverse = context.backend.to_host(inverse)
        weights = colors.counts * np.square(alpha)
        colors_without_alpha = colors._replace(
            values=values, counts=np.bincount(inverse, weights[visible])
        )
        base_colors, codes = _fit_palette(context, colors_without_alpha, max_colors)
        color_codes[visible] = codes[inverse]
    levels, level_codes = np.unique(colors.round_values(alpha), return_inverse=True)
    pairs, codes = np.unique(color_codes * len(levels) + level_codes, return_inverse=True)
    return np.column_stack([base_colors[pairs // len(levels)], levels[pairs % len(levels)]]), codes
