"""`Points`: a matrix under a metric, with the cached data that the primitives derive from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from .matrix import Array, CsrMatrix, Matrix, get_working_dtype, take_dense_rows, take_rows
from .metric import COSINE, HAVERSINE, MINKOWSKI, Metric
from .packing import (
    SUM_BLOCK_SIZE,
    PackingParams,
    compute_absolute_error,
    compute_refinement_margins,
    get_unexpanded_op,
    is_packing_lossless,
    make_power_of_two,
)
from .statistics import MagnitudeRange, Statistics, compute_coordinates

if TYPE_CHECKING:
    from .protocols.backend import Backend

T = TypeVar("T")


class cached_property(Generic[T]):
    """`functools.cached_property` without the lock that Python 3.11 shares among instances."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = self.compute(instance)
        setattr(instance, self.compute.__name__, value)
        return value


class Points:
    """Rows on a device. The first scan of the values raises `ValueError` for NaN and infinity.

    Subsets and repacked views share the `statistics` of their source, so all of them have the
    same `scale` at any time, whether they were created before or after `validate_operand`.
    """

    def __init__(
        self,
        backend: Backend,
        matrix: Matrix,
        metric: Metric,
        name: str = "X",
        statistics: Statistics | None = None,
    ) -> None:
        self.backend = backend
        self.matrix = matrix
        self.metric = metric
        self.name = name
        self.n_samples, self.n_features = matrix.shape
        self.is_sparse = isinstance(matrix, CsrMatrix)
        self.dtype = get_working_dtype(matrix.dtype)
        self.statistics = statistics or Statistics(backend, matrix, metric, name)
        self.parent: Points | None = None
        """For a streamed block, which is reloaded in each pass: the dataset's reference points."""
        self._cache: dict[tuple[Hashable, ...], Any] = {}

    @property
    def values_per_row(self) -> float:
        """The mean number of stored values per row, and at least 1."""
        if self.is_sparse:
            return max(1.0, len(self.matrix.data) / self.n_samples)
        return self.n_features

    @property
    def magnitude_range(self) -> MagnitudeRange:
        return self.statistics.get_magnitude_range()

    @property
    def max_operand_magnitude(self) -> float:
        return self.statistics.max_operand_magnitude

    @property
    def scale(self) -> float:
        """The power of two by which coordinates are multiplied before rdists are computed."""
        return self.statistics.get_scale()

    @property
    def center_and_spread(self) -> tuple[np.ndarray, float]:
        """An estimate from a sample of the coordinates. No result depends on it."""
        return self.statistics.get_center_and_spread()

    def wrap_operand(self, matrix: Matrix, name: str = "Y") -> Points:
        """The second operand of a distance call, known to be finite and within this range."""
        operand = Points(self.backend, matrix, self.metric, name)
        operand.packing = self.packing
        return operand

    def validate_operand(self, matrix: Matrix, name: str) -> Points:
        """`wrap_operand` for unchecked rows. It calls `extend_range` with their magnitude."""
        operand = self.wrap_operand(matrix, name)
        self.extend_range(operand.magnitude_range.max_abs)
        return operand

    def extend_range(self, magnitude: float) -> None:
        """Make `scale` cover values up to `magnitude`. This invalidates earlier rdists."""
        self.statistics.extend_range(magnitude)

    def take_rows(self, rows: Array) -> Points:
        """The subset with the indices `rows`."""
        return self.wrap_subset(take_rows(self.backend.xp, self.matrix, rows))

    def slice_rows(self, start: int, stop: int) -> Points:
        """A view of dense rows with its own packed copy; or `self`, if it covers all rows."""
        if start == 0 and stop >= self.n_samples:
            return self
        return self._share_statistics(self.matrix[start:stop], self.packing)

    def wrap_subset(self, matrix: Matrix) -> Points:
        """Wrap a `matrix` that the caller has gathered from these rows."""
        self.check_finite()
        return self._share_statistics(matrix, self.packing)

    def with_packing(self, packing: PackingParams) -> Points:
        """The same rows, to be packed with other parameters."""
        return self._share_statistics(self.matrix, packing)

    def _share_statistics(self, matrix: Matrix, packing: PackingParams) -> Points:
        other = Points(self.backend, matrix, self.metric, self.name, self.statistics)
        other.packing = packing
        return other

    def set_statistics(
        self,
        magnitude_range: MagnitudeRange,
        min_inverse_norm: float,
        center_and_spread: tuple[np.ndarray, float],
    ) -> None:
        """Make these rows represent a larger dataset with the given statistics."""
        self.statistics = Statistics(self.backend, self.matrix, self.metric, self.name)
        self.statistics.magnitude_range = magnitude_range
        self.statistics.center_and_spread = center_and_spread
        self.min_inverse_norm = min_inverse_norm

    def inherit_statistics(self, reference: Points) -> None:
        """Make these rows a subset of the dataset that `reference` represents."""
        self.statistics = reference.statistics
        self.min_inverse_norm = reference.min_inverse_norm
        self.packing = reference.packing

    def take_dense_rows(self, rows: Array) -> Array:
        return take_dense_rows(self.backend.xp, self.matrix, rows)

    def take_unit_rows(self, rows: Array) -> Array:
        """Return dense L2-normalized rows, for the cosine metric. A zero row stays zero."""
        return (self.take_dense_rows(rows) * self.inverse_norms[rows][:, None]).astype(self.dtype)

    def get_cached(self, compute: Callable[..., T], *arguments: Hashable, **context: Any) -> T:
        """`compute(self, *arguments, **context)`, cached by `compute` and `arguments`.

        `compute` must not be a closure, which would be a new key on each call. `context` is not
        part of the key, so it must be equivalent in all calls with the same key.
        """
        key = (compute, *arguments)
        if key not in self._cache:
            self._cache[key] = compute(self, *arguments, **context)
        return self._cache[key]

    def check_finite(self) -> None:
        """Raise `ValueError` now if the values contain NaN or infinity."""
        self.statistics.get_magnitude_range()

    @cached_property
    def inverse_norms(self) -> Array:
        """Each row's inverse L2 norm, or 0 for a zero row. Empty unless the metric is cosine."""
        if self.metric.code != COSINE:
            return self.backend.empty_array
        return self.backend.distance.compute_inverse_norms(self.matrix)

    @cached_property
    def min_inverse_norm(self) -> float:
        """The minimum nonzero value of `inverse_norms`."""
        norms = self.inverse_norms
        return float(self.backend.xp.where(norms > 0, norms, np.inf).min())

    @cached_property
    def coordinates(self) -> Array:
        """The dense rows to pack. Under haversine, latitude and longitude become unit vectors."""
        return compute_coordinates(self.backend.xp, self.matrix, self.metric)

    @cached_property
    def packing(self) -> PackingParams:
        """The packing for the approximate pass, in the device's lowest supported precision."""
        if self.is_sparse:
            max_abs = 1.0 if self.metric.is_spherical else self.magnitude_range.max_abs
            packing_scale = make_power_of_two(-math.frexp(max_abs)[1])
            return PackingParams(
                None, packing_scale, get_unexpanded_op(self.metric), np.dtype(np.float64), 0.0
            )
        distance_op = self.backend.distance.select_approx_distance_op(self)
        return self._make_packing(distance_op, np.dtype(np.float32), centered=True)

    def with_pairwise_packing(self, dtype: np.dtype, by_differences: bool = False) -> Points:
        """Return the same rows, packed for pairwise distances that are accurate in `dtype`.

        `by_differences` computes the same differences as the exact distance, which preserves its
        ties.
        """
        if self.is_sparse:
            return self.with_packing(self.packing)
        if self.metric.code in (HAVERSINE, MINKOWSKI) or self.n_features > 16 * SUM_BLOCK_SIZE:
            dtype = np.dtype(np.float64)
        distance_op = self.backend.distance.select_pairwise_distance_op(
            self.metric, self.n_features, dtype
        )
        # Differences of uncentered rows have no packing error at all.
        centered = self.metric.is_spherical or distance_op != get_unexpanded_op(self.metric)
        if by_differences:
            distance_op = get_unexpanded_op(self.metric)
            centered = self.metric.code == HAVERSINE
        return self.with_packing(self._make_packing(distance_op, dtype, centered))

    def _make_packing(self, distance_op: int, dtype: np.dtype, centered: bool) -> PackingParams:
        origin, spread = self.center_and_spread
        if not centered or not spread:
            spread = max(spread, float(np.abs(origin).max()))
        packing_scale = make_power_of_two(
            -math.frexp(spread)[1], 120 if self.dtype == np.float32 else 1000
        )
        if self.dtype == np.float32 and not self.metric.is_spherical:
            origin = origin.astype(np.float32).astype(np.float64)  # exactly representable
        origin = self.backend.to_device(origin if centered else np.zeros_like(origin))
        return PackingParams(
            origin,
            packing_scale,
            distance_op,
            dtype,
            compute_absolute_error(self.metric, packing_scale, dtype),
        )

    @cached_property
    def packed(self) -> Any:
        """The packed rows, in a backend-specific format."""
        return self.backend.distance.pack_rows(self)

    @cached_property
    def csr_matrix(self) -> CsrMatrix:
        return self.matrix if self.is_sparse else self.backend.distance.dense_to_csr(self.matrix)


def get_refinement_margins(X: Points, Y: Points) -> tuple[float, float]:
    """`compute_refinement_margins`, or 0 if packing is lossless, to avoid refining duplicates."""
    packing = X.packing
    maxima, minima = zip(X.magnitude_range, Y.magnitude_range, strict=True)
    is_uncentered = packing.distance_op == get_unexpanded_op(X.metric) and not X.metric.is_spherical
    if is_uncentered and is_packing_lossless(
        packing.dtype, packing.packing_scale, max(maxima), min(minima)
    ):
        return 0.0, 0.0
    return compute_refinement_margins(packing, X.n_features)
