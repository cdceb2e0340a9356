"""Validates rows under any metric, and selects their neighbor index."""

import math
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, CsrMatrix, Matrix, upcast_half
from ...backend.metric import (
    COSINE,
    EUCLIDEAN,
    HAVERSINE,
    NATIVE_METRICS,
    Metric,
    parse_metric,
    resolve_metric,
)
from ...backend.points import Points, cached_property
from ...backend.protocols.neighbors import NeighborIndex
from ...data.duplicates import UniqueRows, has_many_duplicates
from ..distance import rdist
from ..distance.distance_blocks import make_native_source
from ..distance.host_metrics import HOST_METRICS, HostDistances
from ..distance.pairwise import check_operand_shapes
from ..distance.precomputed import check_distances, make_precomputed_source
from .brute_force import BruteForceIndex

METRICS = frozenset({*NATIVE_METRICS, *HOST_METRICS, "precomputed"})

_MAX_QUERIES_FOR_BRUTE_FORCE = 32
_FEATURES_PER_QUERY = 4
"""For so few queries, brute force is faster than building a tree."""

_QUERY_RANGE_FACTOR = 256.0
_ANGLE_TOLERANCE = 1e-3  # a pole or a full turn, rounded to 16 bits


class NeighborSearch:
    """A neighbor index, with the conversions between it and the user's rows and distances.

    If `merge_duplicates` is true and duplicates are frequent, only the unique rows are indexed.
    They are `points`, to which the row indices of `index` refer. `unique` is `None` if no rows were
    merged.
    """

    unique: UniqueRows | None = None

    def __init__(
        self,
        backend: Backend,
        matrix: Matrix,
        metric: str | Callable[..., float] = "euclidean",
        options: dict[str, Any] | None = None,
        *,
        merge_duplicates: bool = True,
        name: str = "X",
    ) -> None:
        metric = resolve_metric(metric, METRICS)
        self.backend = backend
        self.n_samples = matrix.shape[0]
        self._index: NeighborIndex | None = None
        option_items = (options or {}).items()
        self.options = {
            key: value for key, value in option_items if value is not None or callable(metric)
        }
        """Includes the options estimated from the rows, for reuse with other rows."""
        self.is_precomputed = metric == "precomputed"
        self.is_native = (
            not callable(metric) and metric in NATIVE_METRICS and "w" not in self.options
        )
        native_metric = (
            parse_metric(metric, **self.options) if self.is_native else Metric(EUCLIDEAN)
        )
        self.points = Points(backend, matrix, native_metric, name)
        if self.is_native:
            if (
                merge_duplicates
                and not self.points.is_sparse
                and has_many_duplicates(backend, matrix)
            ):
                self._merge_duplicates()
            _check_native_input(self.points, self.points)
        elif self.is_precomputed:
            check_distances(self.points)
        else:
            self.host_distances = HostDistances(self.points, metric, self.options)
            self.options = self.host_distances.options

    @classmethod
    def for_precomputed_queries(cls, backend: Backend, n_samples: int) -> "NeighborSearch":
        """Create a search for queries that hold precomputed distances to `n_samples` rows."""
        xp = backend.xp
        empty = CsrMatrix(
            xp.zeros(0),
            xp.zeros(0, np.int32),
            xp.zeros(n_samples + 1, np.int64),
            (n_samples, n_samples),
        )
        return cls(backend, empty, "precomputed")

    @property
    def index(self) -> NeighborIndex:
        """Built on first use."""
        if self._index is None:
            has_tree = self.is_native and not self.points.is_sparse
            self._index = (
                self.backend.neighbors.build_tree(self.points)
                if has_tree
                else self.brute_force_index
            )
        return self._index

    def release_index(self) -> None:
        self._index = None

    @cached_property
    def brute_force_index(self) -> NeighborIndex:
        if self.is_native:
            source = make_native_source(self.points)
        elif self.is_precomputed:
            source = make_precomputed_source(self.points)
        else:
            source = self.host_distances.make_source()
        return BruteForceIndex(self.backend, self.points.n_samples, source)

    def validate_operand(self, matrix: Matrix, name: str = "X") -> Points:
        """Validate external queries. This may change the rdist scale, so call it first."""
        if self.is_precomputed:
            queries = Points(self.backend, matrix, self.points.metric, name)
            check_distances(queries, self.n_samples)
            return queries
        check_operand_shapes(matrix, self.points.matrix, self.points.metric)
        if self.is_native:
            queries = self.points.validate_operand(matrix, name)
            _check_native_input(queries, self.points)
        else:
            queries = Points(self.backend, matrix, self.points.metric, name)
            self.host_distances.check_points(queries)
        return queries

    def prebuild_index(self) -> None:
        """Build the index with a scale that also fits typical queries, so threads can share it."""
        if self.is_native:
            self.points.extend_range(
                min(_QUERY_RANGE_FACTOR * self.points.magnitude_range.max_abs, sys.float_info.max)
            )
        _ = self.index

    def is_in_range(self, queries: Matrix) -> bool:
        """Return whether `validate_operand(queries)` would leave this search unchanged."""
        values = queries.data if isinstance(queries, CsrMatrix) else queries
        if not self.is_native or not values.size:
            return True
        max_abs = self.backend.primitives.compute_magnitude_range(values)[0]
        return max_abs <= self.points.max_operand_magnitude

    def select_index(self, queries: Points) -> NeighborIndex:
        """Return the index for validated queries. It and its `order` may differ from `index`."""
        max_queries = min(
            _MAX_QUERIES_FOR_BRUTE_FORCE, 1 + queries.n_features // _FEATURES_PER_QUERY
        )
        has_few_queries = queries.n_samples <= max_queries and self._index is None
        return self.brute_force_index if has_few_queries or queries.is_sparse else self.index

    def dist_to_rdist(self, distance: Any) -> Any:
        """Convert a scalar or a device array. Strictly increasing, unless float64 overflows."""
        if self.is_native:
            return rdist.dist_to_rdist(self.points, distance)
        return float(distance) if isinstance(distance, Real) else distance.astype(np.float64)

    def rdist_to_dist(self, rdists: Any) -> Any:
        """The inverse of `dist_to_rdist`, in float64."""
        return rdist.rdist_to_dist(self.points, rdists) if self.is_native else rdists

    @cached_property
    def zero_row_mask(self) -> Array | None:
        """Under cosine, the mask of zero rows, which are at distance 1 even from themselves."""
        return self.points.inverse_norms == 0 if self.points.metric.code == COSINE else None

    def expand_duplicates(self, values: Array) -> Array:
        """Expand one value per row of `points` to one value per input row."""
        return values if self.unique is None else values.take(self.unique.inverse, axis=0)

    def _merge_duplicates(self) -> None:
        xp = self.backend.xp
        all_points = self.points
        first_duplicates = self.backend.primitives.find_first_duplicates(all_points.matrix)
        if all_points.metric.code == COSINE:
            all_points.check_finite()
            first_duplicates = xp.where(
                all_points.inverse_norms == 0,
                xp.arange(self.n_samples, dtype=np.int32),
                first_duplicates,
            )
        self.unique = UniqueRows.from_first_duplicates(xp, first_duplicates)
        distinct = all_points.matrix.take(self.unique.indices, axis=0)
        self.points = Points(self.backend, distinct, all_points.metric, all_points.name)


def _check_native_input(points: Points, indexed_points: Points) -> None:
    check_operand_shapes(points.matrix, indexed_points.matrix, points.metric)
    max_abs = points.magnitude_range.max_abs
    if points.metric.code != HAVERSINE or max_abs <= math.pi / 2:
        return
    max_latitude = float(points.backend.xp.abs(upcast_half(points.matrix[:, 0].copy())).max())
    if max_abs > 2 * math.pi + _ANGLE_TOLERANCE:
        problem = f"an angle of {max_abs:g}, so it seems to be in degrees"
    elif max_latitude > math.pi / 2 + _ANGLE_TOLERANCE:
        problem = f"a latitude of {max_latitude:g}, so it is in degrees or has the longitude first"
    else:
        return
    raise ValueError(
        f"{points.name} holds {problem}. The haversine metric takes latitude, then longitude, in "
        "radians: use numpy.radians, and divide distances in kilometers by 6371."
    )
