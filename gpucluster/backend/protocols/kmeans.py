"""k-means primitives: center updates, k-means++, importance sampling and fused Lloyd steps."""

from typing import NamedTuple, Protocol

import numpy as np

from ..matrix import Array
from ..points import Points
from ..progress import ProgressCallback
from .distance import HamerlyBounds
from .fixed_point import FixedPointSums

N_EXPONENTS = 2048
"""The number of values of a float64 exponent field."""


class KMeansPlusPlusState(NamedTuple):
    """The state of greedy k-means++."""

    weights: Array  # (n,)
    costs: Array  # (n,): the rdist to the nearest center selected so far
    rows: Array  # (k,) int64: the row indices of the centers
    count: Array  # (1,) int64: the number of centers selected so far
    n_local_trials: int  # the number of candidates evaluated for each center


class SamplingRates(NamedTuple):
    """The parameters of importance sampling.

    A row of weight `w` is drawn with probability
    `min(1, w * cost * cost_rate + w * weight_rate + label_rates[label])`.
    """

    cost_rate: float
    weight_rate: float
    label_rates: Array
    key: np.uint64  # the SplitMix64 state at the first row, so blocks are sampled independently

    def skip_rows(self, row_count: int) -> "SamplingRates":
        return self._replace(
            key=np.uint64((int(self.key) + row_count * 0x9E3779B97F4A7C15) % 2**64)
        )


class KMeansPrimitives(Protocol):
    """`Backend.kmeans`."""

    def compute_moments(self, X: Points, origin: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the column sums and the sum of squares of the scaled dense rows minus `origin`.

        Rounding depends on the device.
        """

    def update_cluster_sums(
        self,
        X: Points,
        weights: Array | None,
        labels: Array,
        summed_labels: Array,
        sums: FixedPointSums,
    ) -> None:
        """Move row `i` from sum `summed_labels[i]` (-1: none) to sum `labels[i]`.

        `summed_labels` is updated to `labels`.
        """

    def compute_cluster_means(
        self,
        X: Points,
        sums: FixedPointSums,
        centers: Array,
        iteration_stats: Array,
        prior_weights: Array | None,
    ) -> Array:
        """Return the new centers. Clusters with unchanged sums or zero weight keep their center.

        `iteration_stats[0]` receives each changed cluster's weight, and `iteration_stats[1]` each
        cluster's squared center shift. With `prior_weights`, the old center enters the mean with
        that weight, and `sums` is reset to zero.
        """

    def compute_cluster_medians(
        self, X: Points, fixed_point_weights: Array | None, labels: Array, centers: Array
    ) -> tuple[Array, Array]:
        """Return each cluster's weighted median of dense rows, and its total int64 weight.

        Rows with the label `n_clusters` are ignored. If `fixed_point_weights` split evenly between
        two values, the median is their midpoint.
        """

    def run_kmeans_plusplus_rounds(
        self, X: Points, state: KMeansPlusPlusState, uniforms: np.ndarray
    ) -> None:
        """Run one k-means++ round, a pass over `X`, per `(2, pool_size)` block of `uniforms`.

        The first row of a block samples the candidate pool in proportion to weighted cost. The
        second rejects candidates in proportion to how much their cost has decreased since. Of every
        `n_local_trials` accepted candidates, the one that minimizes the total cost becomes a
        center.
        """

    def compute_cost_histogram(
        self, costs: Array, weights: Array | None, labels: Array, n_clusters: int
    ) -> np.ndarray:
        """Count rows of positive weight by the exponent of their weighted cost, then by label."""

    def draw_importance_sample(
        self, costs: Array, weights: Array | None, labels: Array, rates: SamplingRates
    ) -> tuple[Array, Array]:
        """Return the ascending sampled indices, and their weights divided by their probability."""


class LloydState(NamedTuple):
    """The arguments of the assignment and update primitives that persist between Lloyd steps."""

    bounded_centers: Points | None  # the centers for which `bounds` are valid, if any
    bounds: HamerlyBounds
    weights: Array | None
    summed_labels: Array
    sums: FixedPointSums
    iteration_stats: Array


class LloydSteps(NamedTuple):
    """The result of consecutive steps. Only the last can have emptied a cluster or converged."""

    step_count: int
    centers_before: Array  # the input of the last step
    centers_after: Array
    iteration_stats: np.ndarray  # of the last step


class SupportsLloydSteps(Protocol):
    """Optional for `Backend.kmeans`: several Lloyd steps without a host synchronization."""

    def run_lloyd_steps(
        self,
        X: Points,
        centers: Array,
        state: LloydState,
        max_steps: int,
        tolerance: float,
        on_progress: ProgressCallback,
    ) -> LloydSteps:
        """Run between 1 and `max_steps` Lloyd steps on dense rows.

        A step is `update_labels_and_bounds`, `update_cluster_sums` and `compute_cluster_means`. The
        run ends after a step that leaves a cluster empty or whose squared center shifts sum to at
        most `tolerance`, and may end at a sum slightly above it. `state.bounds` are then valid for
        `centers_before`. `centers` is not modified.
        """
