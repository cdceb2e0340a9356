"""The range and the scale of a matrix, which all of its subsets share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .matrix import Array, CsrMatrix, Matrix, upcast_half
from .metric import COSINE, HAVERSINE, Metric
from .packing import compute_center_and_spread, make_power_of_two

if TYPE_CHECKING:
    from .protocols.backend import Backend

MAX_SCALED_EXPONENT = 480
"""The maximum magnitude is scaled to about 2**480, so that sums of squares stay finite."""

_MIN_SCALED_SPREAD = 2.0**-460


class MagnitudeRange(NamedTuple):
    max_abs: float
    min_abs: float  # of the nonzero magnitudes; infinite if there are none


class Statistics:
    """Each value is computed from `matrix` on first use, unless it was assigned before.

    It has no reference to a `Points`: a cycle would delay the release of device memory.
    """

    def __init__(self, backend: Backend, matrix: Matrix, metric: Metric, name: str) -> None:
        self._backend = backend
        self._matrix = matrix
        self._metric = metric
        self._name = name
        self.magnitude_range: MagnitudeRange | None = None
        self.center_and_spread: tuple[np.ndarray, float] | None = None
        self.max_operand_magnitude = 0.0
        self.scale: float | None = None

    def extend_range(self, magnitude: float) -> None:
        """Make the scale cover operands with values up to `magnitude`."""
        if magnitude > self.max_operand_magnitude:
            self.max_operand_magnitude = magnitude
            self.scale = None

    def get_magnitude_range(self) -> MagnitudeRange:
        """Raises `ValueError` if the matrix contains NaN or infinity."""
        if self.magnitude_range is None:
            values = self._matrix.data if isinstance(self._matrix, CsrMatrix) else self._matrix
            max_abs, min_abs = self._backend.primitives.compute_magnitude_range(values)
            if not math.isfinite(max_abs):
                kind = "NaN" if math.isnan(max_abs) else "infinity"
                raise ValueError(f"Input {self._name} contains {kind}: drop or fill those values.")
            self.magnitude_range = MagnitudeRange(max_abs, min_abs)
        return self.magnitude_range

    def get_center_and_spread(self) -> tuple[np.ndarray, float]:
        if self.center_and_spread is None:
            sample = self._matrix[:: get_sampling_step(*self._matrix.shape)]
            self.center_and_spread = estimate_center_and_spread(self._backend, sample, self._metric)
        return self.center_and_spread

    def get_scale(self) -> float:
        scale = self.scale
        if scale is None:
            scale = self._compute_scale()
            self.scale = scale
        return scale

    def _compute_scale(self) -> float:
        max_abs, min_abs = self.get_magnitude_range()
        max_abs = max(max_abs, self.max_operand_magnitude)
        if self._metric.is_spherical:
            return 1.0
        scale = make_power_of_two(MAX_SCALED_EXPONENT - math.frexp(max_abs)[1])
        # Skip the sample, which is slow for many features, if the range excludes so small a spread.
        if isinstance(self._matrix, CsrMatrix) or min_abs * scale > 1e-90:
            return scale
        spread = self.get_center_and_spread()[1]
        if spread and spread * scale < _MIN_SCALED_SPREAD:
            raise ValueError(
                f"The input contains a value of {max_abs:.3g} where most rows differ by about "
                f"{spread:.3g}. Distances cannot span over 280 orders of magnitude: remove the "
                "value if it is a sentinel for missing or infinite data."
            )
        return scale


def get_sampling_step(n_samples: int, n_features: int) -> int:
    """The stride between the rows that `estimate_center_and_spread` receives."""
    return max(1, n_samples // min(255, 7 + n_samples // (256 + n_features))) | 1


def compute_coordinates(xp: Any, rows: Array, metric: Metric) -> Array:
    """Under haversine, latitude and longitude become unit vectors. Other rows are unchanged."""
    if metric.code != HAVERSINE:
        return rows
    angles = upcast_half(rows).astype(np.float64)
    with np.errstate(invalid="ignore"):
        sin = xp.sin(angles)
        cos = xp.cos(angles)
    return xp.stack([cos[:, 0] * cos[:, 1], cos[:, 0] * sin[:, 1], sin[:, 0]], axis=1)


def estimate_center_and_spread(
    backend: Backend, rows: Array, metric: Metric
) -> tuple[np.ndarray, float]:
    """The trimmed mean and the median radius of the coordinates of a sample of dense `rows`."""
    coordinates = compute_coordinates(backend.xp, rows, metric)
    sample = upcast_half(backend.to_host(coordinates)).astype(np.float64)
    if metric.code == COSINE:
        with np.errstate(all="ignore"):
            sample /= np.abs(sample).max(axis=1, keepdims=True)
            sample /= np.sqrt((sample * sample).sum(axis=1, keepdims=True))
        sample[np.isnan(sample)] = 0.0
    return compute_center_and_spread(sample)
