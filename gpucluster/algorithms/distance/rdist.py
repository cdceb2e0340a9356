"""Conversion between distances and reduced distances (rdists). Both preserve strict order."""

import math
import sys
from numbers import Real
from typing import Any

import numpy as np

from ...backend.matrix import Array
from ...backend.metric import COSINE, HAVERSINE
from ...backend.points import Points

_ANTIPODAL_RDIST = 4.0
"""The squared chord between antipodal points. Above it, the conversion is extended linearly."""


def dist_to_rdist(X: Points, distance: Any) -> Any:
    """Convert a scalar or a device array, in float64. A finite scalar gives a finite rdist."""
    if not isinstance(distance, Real):
        return _compute_rdists(X, X.backend.xp, distance.astype(np.float64, copy=False))
    number = float(distance)
    rdist = float(_compute_rdists(X, np, np.float64(number)))
    return min(rdist, sys.float_info.max) if math.isfinite(number) else rdist


def rdist_to_dist(X: Points, rdists: Any) -> Any:
    """Convert a scalar or a float64 device array."""
    if isinstance(rdists, Real):
        return float(_compute_distances(X, np, np.float64(rdists)))
    return _compute_distances(X, X.backend.xp, rdists)


def _compute_rdists(X: Points, xp: Any, distances: Array) -> Array:
    metric = X.metric
    if metric.code == HAVERSINE:
        chords = 2 * xp.sin(xp.minimum(distances, math.pi) / 2)
        return chords * chords + xp.maximum(distances - math.pi, 0.0)
    with np.errstate(over="ignore"):
        scaled = distances * X.scale
        if metric.returns_squared:
            return scaled * (2.0 if metric.code == COSINE else X.scale)
        return scaled * scaled if metric.has_squared_rdist else scaled


def _compute_distances(X: Points, xp: Any, rdists: Array) -> Array:
    metric = X.metric
    if metric.code == HAVERSINE:
        arcs = 2 * xp.arcsin(xp.sqrt(xp.minimum(rdists, _ANTIPODAL_RDIST)) / 2)
        return arcs + xp.maximum(rdists - _ANTIPODAL_RDIST, 0.0)
    with np.errstate(over="ignore"):
        if metric.returns_squared:
            return rdists / X.scale / (2.0 if metric.code == COSINE else X.scale)
        return (xp.sqrt(rdists) if metric.has_squared_rdist else rdists) / X.scale
