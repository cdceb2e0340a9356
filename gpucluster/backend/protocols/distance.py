"""Distance primitives: row packing, pairwise distances, argmin and exact distances of pairs."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ..matrix import Array, CsrMatrix, Matrix
from ..metric import Metric
from ..points import Points


class HamerlyBounds(NamedTuple):
    """Labels with Hamerly's distance bounds, which are float32 in packed coordinates."""

    labels: Array  # (n,) int32
    upper: Array  # upper bound on the distance to the assigned center
    lower: Array  # lower bound on the distance to every other center

    @classmethod
    def allocate_empty(cls, xp: Any, n_samples: int) -> "HamerlyBounds":
        return cls(
            xp.empty(n_samples, np.int32),
            xp.empty(n_samples, np.float32),
            xp.empty(n_samples, np.float32),
        )


class DistancePrimitives(Protocol):
    """`Backend.distance`."""

    def compute_inverse_norms(self, matrix: Matrix) -> Array: ...

    def dense_to_csr(self, dense: Array) -> CsrMatrix: ...

    def select_approx_distance_op(self, X: Points) -> int: ...

    def select_pairwise_distance_op(
        self, metric: Metric, n_features: int, dtype: np.dtype
    ) -> int: ...

    def pack_rows(self, X: Points) -> Any: ...

    def compute_pairwise_distances(self, X: Points, Y: Points, n_batches: int) -> Array:
        """Return `(n_batches, n, m)` distances in `X.packing.dtype`.

        `X` and `Y` each consist of `n_batches` equal batches. Rounding depends on the device.
        """

    def compute_argmin(self, X: Points, Y: Points) -> Array:
        """Return the int32 index of each row's nearest row of `Y`; the lowest index on ties."""

    def update_labels_and_bounds(
        self, X: Points, Y: Points, previous: Points | None, bounds: HamerlyBounds
    ) -> None:
        """`compute_argmin` into `bounds`, skipping rows whose bounds prove the label unchanged.

        `previous` holds the centers for which `bounds` are valid on entry, or is `None`.
        """

    def compute_assigned_rdists(self, X: Points, Y: Points, labels: Array) -> Array:
        """Return the rdist from each row `X[i]` to `Y[labels[i]]`."""

    def compute_paired_rdists(self, X: Points, rows: Array, Y: Points, columns: Array) -> Array:
        """Return the exact rdist of each pair `X[rows[i]]`, `Y[columns[i]]`.

        The indices are int32. `Y` must be dense if `X` is.
        """
