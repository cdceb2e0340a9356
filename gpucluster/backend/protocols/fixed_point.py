"""The exact fixed-point accumulator for centroid sums.

A sum is stored as int64 limbs, where limb `i` counts multiples of `2**(min_exponent + i *
limb_bits)`. Adding `1.5 * 2**52` such multiples to a float64 leaves the nearest multiple in its low
bits, so a value is split into limbs by float additions alone. Integer addition is associative, so
the sum does not depend on the order of additions and removals.
"""

import math
from typing import NamedTuple

import numpy as np

from ..matrix import Array
from ..metric import COSINE
from ..points import Points

LIMB_LANES = 8
"""Rows of limbs are padded to a multiple of this."""


class FixedPointSums(NamedTuple):
    """Each cluster's weighted sum of rows, with its total weight in column `n_features`."""

    limbs: Array  # (n_clusters, n_limbs, padded n_features + 1) int64
    limb_units: Array  # (n_limbs,) float64: the value of 1 in each limb
    limb_bits: int  # the exponent difference between consecutive limbs
    weight_scale: float  # multiplies the weights, to bring them into the range of the values
    changed: Array  # (n_clusters,) int32: nonzero if a row was added or removed since the last mean


def allocate_fixed_point_sums(
    points: Points, n_clusters: int, max_rows: int, min_weight: float | None
) -> FixedPointSums:
    """Allocate zero sums that are exact for up to `max_rows` rows of `points`.

    Weights must lie in `[min_weight, 1]`. `min_weight=None` means unit weights.
    """
    xp = points.backend.xp
    max_abs, min_abs = points.magnitude_range
    if points.metric.code == COSINE:
        max_abs = 1.0
        min_abs *= points.min_inverse_norm
    else:
        max_abs *= points.scale
        min_abs *= points.scale
    max_exponent = math.frexp(max_abs)[1]
    weight_scale = math.ldexp(1.0, max_exponent - 1)
    has_float32_terms = (
        points.dtype == np.float32 and points.metric.code != COSINE and min_weight is None
    )
    min_term = max(min(min_abs, weight_scale) * (min_weight or 1.0), math.ulp(0.0))
    min_exponent = max(-1074, math.frexp(min_term)[1] - (24 if has_float32_terms else 53))
    limb_bits = min(50, 60 - max_rows.bit_length())
    n_limbs = max(2, math.ceil((max_exponent + 1 - min_exponent) / limb_bits))
    shape = n_clusters, n_limbs, points.n_features + LIMB_LANES - points.n_features % LIMB_LANES
    points.backend.check_available_memory(8 * math.prod(shape), f"Summing {n_clusters:,} clusters")
    limb_units = points.backend.to_device(
        np.ldexp(1.0, min_exponent + limb_bits * np.arange(n_limbs))
    )
    return FixedPointSums(
        xp.zeros(shape, np.int64),
        limb_units,
        limb_bits,
        weight_scale,
        xp.zeros(n_clusters, np.int32),
    )
