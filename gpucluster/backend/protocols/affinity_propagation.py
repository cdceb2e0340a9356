"""Affinity propagation primitives (Frey and Dueck, 2007). The message layout is backend-specific.

One iteration computes, in float64, with `mix(old, new) = old * damping + new * (1 - damping)`:

    r[i, k] = mix(r[i, k], s[i, k] - max(a[i, j] + s[i, j] for j != k))
    sums[k] = r[k, k] + sum(max(r[i, k], 0) for i != k)
    a[i, k] = mix(a[i, k], min(sums[k] - max(r[i, k], 0), 0))
    a[k, k] = mix(a[k, k], sums[k] - r[k, k])

The third line is deferred to the next iteration, so that an iteration reads each row once.
"""

from typing import Protocol

from ..matrix import Array

BYTES_PER_PAIR = 16


class MessageState(Protocol):
    def update_messages(self) -> Array:
        """Run one iteration without a host synchronization. Return `a[k, k] + r[k, k]` for all `k`.

        The summation order of `sums`, and so the rounding, depends on the device.
        """


class AffinityPropagationPrimitives(Protocol):
    """`Backend.affinity_propagation`."""

    def create_message_state(
        self, S: Array, max_abs: float, damping: float, max_iter: int
    ) -> MessageState:
        """Allocate zero messages for the square similarity matrix `S`, with `abs(S) <= max_abs`."""

    def sum_cluster_similarities(self, S: Array, order: Array, offsets: Array) -> Array:
        """For each row in `order`, sum its column of `S` over the rows of the same cluster.

        Cluster `c` is `order[offsets[c]:offsets[c + 1]]`, summed in that order in `S.dtype`.
        """
