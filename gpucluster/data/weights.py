"""Validation of `sample_weight`, weighted sums and weighted sampling."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from sklearn.utils import check_array

from ..backend import Backend
from ..backend.interop import to_numpy
from ..backend.matrix import Array
from ..backend.metric import COSINE
from ..backend.points import Points, cached_property
from .shards import RowBlock


def read_weights(
    sample_weight: Any, n_samples: int, allow_negative: bool = False
) -> np.ndarray | None:
    """Return validated float64 weights on the host, or `None` if all are 1."""
    if sample_weight is None:
        return None
    values = convert_weights(sample_weight, n_samples)
    return values if check_weight_range(values.min(), values.max(), allow_negative) else None


def convert_weights(sample_weight: Any, n_samples: int) -> np.ndarray:
    if np.ma.is_masked(sample_weight):
        raise ValueError("sample_weight has masked values: fill them, with 0 to ignore their rows.")
    try:
        values = np.asarray(to_numpy(sample_weight)).astype(np.float64, casting="same_kind")
    except TypeError:
        values = check_array(sample_weight, ensure_2d=False, dtype=np.float64)
    if values.ndim == 0:
        values = np.full(n_samples, values)
    if values.shape != (n_samples,):
        raise ValueError(f"sample_weight has the shape {values.shape}, but X has {n_samples} rows.")
    return values


def check_weight_range(min_weight: float, max_weight: float, allow_negative: bool = False) -> bool:
    """Raise `ValueError` for invalid weights. Return whether any weight differs from 1."""
    if not np.isfinite([min_weight, max_weight]).all():
        raise ValueError("sample_weight contains NaN or infinity.")
    if min_weight < 0 and not allow_negative:
        raise ValueError(f"sample_weight contains a negative weight, {min_weight}.")
    if min_weight == max_weight == 0:
        raise ValueError("sample_weight must contain a weight above zero.")
    return not min_weight == max_weight == 1


class Weights:
    """Weights divided by `2**exponent`, so that none exceeds 1. `host=None` means unit weights."""

    def __init__(
        self, backend: Backend, n_samples: int, host: np.ndarray | None, exponent: int = 0
    ) -> None:
        self.backend = backend
        self.n_samples = n_samples
        self.host = host
        self.exponent = exponent

    @staticmethod
    def from_input(sample_weight: Any, backend: Backend, n_samples: int) -> "Weights":
        values = read_weights(sample_weight, n_samples)
        if values is None:
            return Weights(backend, n_samples, None)
        return Weights.from_values(backend, values, math.frexp(values.max())[1])

    @staticmethod
    def from_values(backend: Backend, values: np.ndarray, exponent: int) -> "Weights":
        return Weights(backend, len(values), np.ldexp(values + 0.0, -exponent), exponent)  # no -0.0

    @cached_property
    def device(self) -> Array | None:
        return None if self.host is None else self.backend.to_device(self.host)

    def get_block_weights(self, block: RowBlock) -> "Weights":
        """Return the weights of the rows in `block`."""
        return self if block.n_samples == self.n_samples else self.take_rows(block.rows)

    def exclude_zero_rows(self, X: Points) -> "Weights":
        """Under cosine, give zero rows the weight 0: they have no direction to define a center."""
        if X.metric.code != COSINE or float(X.inverse_norms.min()) > 0:
            return self
        return self.apply_mask(self.backend.to_host(X.inverse_norms) > 0)

    def apply_mask(self, mask: np.ndarray) -> "Weights":
        """Set the weights outside `mask` to 0, unless no positive weight would remain."""
        host = self.to_array() * mask
        return Weights(self.backend, self.n_samples, host, self.exponent) if host.any() else self

    def take_rows(self, rows: np.ndarray | slice) -> "Weights":
        host = None if self.host is None else self.host[rows]
        n_samples = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return Weights(self.backend, n_samples, host, self.exponent)

    def to_array(self) -> np.ndarray:
        return np.ones(self.n_samples) if self.host is None else self.host

    @cached_property
    def total(self) -> float:
        return self.n_samples if self.host is None else float(self.host.sum())

    @cached_property
    def positive_count(self) -> int:
        """The number of rows with a positive weight."""
        return self.n_samples if self.host is None else int(np.count_nonzero(self.host))

    @cached_property
    def min_weight(self) -> float | None:
        return None if self.host is None else float(self.host[self.host > 0].min(initial=1.0))

    def to_fixed_point(self, rows: np.ndarray | slice) -> Array | None:
        """Return int64 values proportional to the weights, with an exact sum. Only 0 maps to 0."""
        if self.host is None:
            return None
        bits = 61 - self.n_samples.bit_length()
        integers = np.ceil(np.ldexp(self.host[rows], bits)).astype(np.int64)
        return self.backend.to_device(integers)

    @cached_property
    def fixed_point_weights(self) -> Array | None:
        return self.to_fixed_point(slice(None))

    @cached_property
    def _cumulative(self) -> np.ndarray:
        cumulative = np.cumsum(self.to_array())
        return cumulative / cumulative[-1]

    def sample_rows(self, random_state: np.random.RandomState, count: int) -> np.ndarray:
        """Equivalent to `random_state.choice(n_samples, count, p=...)`, with a cached CDF."""
        return self.find_quantile_rows(random_state.random_sample(count))

    def find_quantile_rows(
        self, quantiles: np.ndarray, excluded_rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the rows at which the cumulative weight exceeds `quantiles` of the total.

        The ascending `excluded_rows` count as weight 0.
        """
        if self.host is None or not self.total:
            if excluded_rows is None:
                return (quantiles * self.n_samples).astype(np.int64)
            ranks = (quantiles * (self.n_samples - len(excluded_rows))).astype(np.int64)
            excluded_ranks = excluded_rows - np.arange(len(excluded_rows))
            return ranks + excluded_ranks.searchsorted(ranks, side="right")
        if excluded_rows is None or not len(excluded_rows):
            return self._cumulative.searchsorted(quantiles, side="right")
        return self.exclude_rows(excluded_rows).find_quantile_rows(quantiles)

    def exclude_rows(self, rows: np.ndarray) -> "Weights":
        host = self.to_array().copy()
        host[rows] = 0
        return Weights(self.backend, self.n_samples, host, self.exponent)

    def compute_weighted_sum(self, costs: Array) -> float:
        partial_sums = self.backend.primitives.compute_partial_sums(costs, self.device)
        return math.fsum(self.backend.to_host(partial_sums).tolist())

    def to_inertia(self, X: Points, weighted_sum: float) -> Fraction:
        """Convert a `weighted_sum` of rdists to the units of the user's rows and weights.

        A `Fraction` still orders initializations where a float would overflow or underflow.
        """
        power = 2 if X.metric.has_squared_rdist else 1
        exponent = self.exponent - power * (math.frexp(X.scale)[1] - 1) - (X.metric.code == COSINE)
        numerator, denominator = weighted_sum.as_integer_ratio()
        return Fraction(numerator << max(exponent, 0), denominator << max(-exponent, 0))


def to_float_or_inf(inertia: Fraction) -> float:
    try:
        return float(inertia)
    except OverflowError:
        return math.inf
