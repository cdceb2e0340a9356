"""The metrics that both backends compute natively."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any, NamedTuple

# kernel_source.py defines these codes as macros in the CUDA kernels.
EUCLIDEAN, COSINE, HAVERSINE, MANHATTAN, CHEBYSHEV, MINKOWSKI = range(6)

_METRIC_CODES = {
    "euclidean": EUCLIDEAN,
    "l2": EUCLIDEAN,
    "sqeuclidean": EUCLIDEAN,
    "cosine": COSINE,
    "haversine": HAVERSINE,
    "manhattan": MANHATTAN,
    "cityblock": MANHATTAN,
    "l1": MANHATTAN,
    "chebyshev": CHEBYSHEV,
    "minkowski": MINKOWSKI,
}
NATIVE_METRICS = frozenset(_METRIC_CODES)
METRIC_ALIASES: dict[Any, str] = {"p": "minkowski", "infinity": "chebyshev"}
"""Metric aliases that scikit-learn's neighbor searches accept."""

_CODES_BY_ORDER = {1.0: MANHATTAN, 2.0: EUCLIDEAN, math.inf: CHEBYSHEV}


def is_squared_metric(code: int) -> bool:
    """Whether the rdist is the square of a distance that obeys the triangle inequality."""
    return code in (EUCLIDEAN, COSINE, HAVERSINE)


class DistanceEpilogue(NamedTuple):
    """The conversion from an rdist to the returned distance."""

    applies_sqrt: bool
    is_squared: bool
    weight: float
    is_arc: bool


class Metric(NamedTuple):
    """A metric, and how its distances follow from the reduced distances that kernels compare.

    The reduced distance (`rdist`) is the squared distance for Euclidean, the squared chord between
    unit vectors for cosine and haversine, and the distance itself for the other metrics.
    """

    code: int
    p: float = 2.0
    returns_squared: bool = False

    @property
    def has_squared_rdist(self) -> bool:
        return is_squared_metric(self.code)

    @property
    def is_spherical(self) -> bool:
        return self.code in (COSINE, HAVERSINE)

    @property
    def epilogue(self) -> DistanceEpilogue:
        applies_sqrt = self.has_squared_rdist and not self.returns_squared
        weight = 0.5 if self.code == COSINE else 1.0
        return DistanceEpilogue(applies_sqrt, self.returns_squared, weight, self.code == HAVERSINE)


def resolve_metric(metric: object, names: Collection[str], allows_callable: bool = True) -> Any:
    """Validate `metric` against `names`, and return it with an alias replaced by its name."""
    if allows_callable and callable(metric):
        return metric
    if not isinstance(metric, str) or metric not in names:
        alternative = ", or a callable" if allows_callable else ""
        raise ValueError(
            f"metric must be one of {', '.join(sorted(names))}{alternative}; got {metric!r}."
        )
    return METRIC_ALIASES.get(metric, metric)


def parse_metric(name: object, **options: object) -> Metric:
    """Look up a metric by any of its scikit-learn names; options are its keyword arguments."""
    code = _METRIC_CODES[resolve_metric(name, _METRIC_CODES, allows_callable=False)]
    p = 2.0
    squared = name == "sqeuclidean" or (code == EUCLIDEAN and bool(options.pop("squared", False)))
    if code == MINKOWSKI:
        order = options.pop("p", 2.0)
        if not isinstance(order, Real) or not float(order) > 0:
            raise ValueError(f"p of the Minkowski metric must be a positive number; got {order!r}.")
        p = float(order)
        code = _CODES_BY_ORDER.get(p, MINKOWSKI)
    if options:
        raise ValueError(f"metric={name!r} takes no option named {', '.join(sorted(options))}.")
    return Metric(code, p, squared or code == COSINE)
