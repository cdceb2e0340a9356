"""A deterministic order for tied edges, at a cost that depends only on their number."""

import numpy as np

from ...backend import Backend
from ...backend.protocols.neighbors import Edges


def sort_tied_edges(backend: Backend, edges: Edges) -> None:
    """Sort ties in the ascending host `edges` by lower row, then by higher row, in place."""
    xp = backend.xp
    equals_previous = np.zeros(len(edges.rdists) + 1, bool)
    equals_previous[1:-1] = edges.rdists[1:] == edges.rdists[:-1]
    tied_indices = np.flatnonzero(equals_previous[1:] | equals_previous[:-1])
    if not len(tied_indices):
        return
    first, second, starts_group = (
        backend.to_device(array.take(tied_indices)) for array in (*edges[:2], ~equals_previous)
    )
    pairs = xp.minimum(first, second).astype(np.int64) << 31 | xp.maximum(first, second)
    # Positive floats sort in the same order as their bit patterns.
    order = backend.primitives.sort_with_indices(pairs.view(np.float64))[0]
    group_ids = xp.cumsum(starts_group, dtype=np.float64).take(order)
    order = order.take(backend.primitives.sort_with_indices(group_ids)[0])
    edges.first[tied_indices] = backend.to_host(first.take(order))
    edges.second[tied_indices] = backend.to_host(second.take(order))
