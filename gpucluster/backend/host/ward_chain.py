"""Ward's linkage of condensed distances, by nearest-neighbor chains and Lance-Williams updates.

Without coordinates there are no centroids to search, and each step depends on the one before.
"""

from typing import NamedTuple

import numpy as np

from ..jit.decorators import jit_inline, jit_kernel
from ..jit.simd import prefetch_l1
from ..progress import ProgressCallback
from ..protocols.hierarchy import Merges

_ELEMENTS_PER_CALL = 2**24  # between deliveries of KeyboardInterrupt
_PREFETCH_DISTANCE = 24  # in clusters; the cost to each lower cluster is in another cache line


class _ChainState(NamedTuple):
    """A cluster's ID is the index of its highest row."""

    costs: np.ndarray  # condensed squared distances between the clusters
    offsets: np.ndarray  # the cost of the pair `i < j` is `costs[offsets[i] + j]`
    sizes: np.ndarray
    last_merge_costs: np.ndarray
    active_ids: np.ndarray  # ascending; one fewer after each merge
    chain: np.ndarray


@jit_inline
def _get_pair_index(offsets: np.ndarray, first: int, second: int) -> int:
    return offsets[first] + second if first < second else offsets[second] + first


@jit_inline
def _prefetch_cost(state: _ChainState, active_count: int, position: int, cluster: int) -> None:
    other = state.active_ids[min(position + _PREFETCH_DISTANCE, active_count - 1)]
    prefetch_l1(state.costs, _get_pair_index(state.offsets, cluster, other))


@jit_inline
def _find_nearest(state: _ChainState, active_count: int, cluster: int, previous: int) -> int:
    """`previous` (-1: none) wins a tie, so that a chain cannot form a cycle."""
    costs = state.costs
    offsets = state.offsets
    nearest = previous
    min_cost = costs[_get_pair_index(offsets, cluster, previous)] if previous >= 0 else np.inf
    for position in range(active_count):
        other = state.active_ids[position]
        if other < cluster:
            _prefetch_cost(state, active_count, position, cluster)
        if other != cluster:
            cost = costs[_get_pair_index(offsets, cluster, other)]
            if cost < min_cost:
                nearest = other
                min_cost = cost
    return nearest


@jit_inline
def _merge_pair(state: _ChainState, active_count: int, low: int, high: int) -> None:
    """Merge cluster `low` into `high`, and remove it from `active_ids`."""
    costs = state.costs
    offsets = state.offsets
    pair_cost = costs[offsets[low] + high]
    low_size = state.sizes[low]
    high_size = state.sizes[high]
    for position in range(active_count):
        other = state.active_ids[position]
        if other < high:
            _prefetch_cost(state, active_count, position, high)
            _prefetch_cost(state, active_count, position, low)
        if other > low:
            state.active_ids[position - 1] = other
        if other != low and other != high:
            size = state.sizes[other]
            index = _get_pair_index(offsets, other, high)
            total = (size + low_size) * costs[_get_pair_index(offsets, other, low)]
            total += (size + high_size) * costs[index] - size * pair_cost
            costs[index] = total / (size + low_size + high_size)
    state.sizes[high] = low_size + high_size
    # Rounding must not put a merge below its children.
    child_cost = max(state.last_merge_costs[low], state.last_merge_costs[high])
    state.last_merge_costs[high] = max(pair_cost, child_cost)


@jit_kernel
def _run_chain(state: _ChainState, merges: Merges, start: int, stop: int, length: int) -> int:
    """Write the merges `start:stop`. Take and return the length of `state.chain`."""
    chain = state.chain
    for merge in range(start, stop):
        active_count = state.sizes.size - merge
        if length == 0:
            chain[0] = state.active_ids[0]
            length = 1
        while True:
            previous = chain[length - 2] if length > 1 else -1
            nearest = _find_nearest(state, active_count, chain[length - 1], previous)
            if nearest == previous:
                break
            chain[length] = nearest
            length += 1
        length -= 2
        low = min(chain[length], chain[length + 1])
        high = max(chain[length], chain[length + 1])
        _merge_pair(state, active_count, low, high)
        merges.first[merge] = low
        merges.second[merge] = high
        merges.heights[merge] = state.last_merge_costs[high]
    return length


def merge_condensed_costs(
    costs: np.ndarray, row_count: int, on_progress: ProgressCallback
) -> Merges:
    """`costs` are finite float64 squared distances, and are overwritten. Heights are costs too."""
    rows = np.arange(row_count, dtype=np.int64)
    offsets = rows * (2 * row_count - rows - 3) // 2 - 1
    chain = np.empty(row_count, np.int64)
    state = _ChainState(
        costs=costs,
        offsets=offsets,
        sizes=np.ones(row_count),
        last_merge_costs=np.zeros(row_count),
        active_ids=rows,
        chain=chain,
    )
    merges = Merges.allocate_empty(np, row_count)
    merges_per_call = max(1, _ELEMENTS_PER_CALL // (4 * row_count))
    length = 0
    for start in range(0, row_count - 1, merges_per_call):
        stop = min(start + merges_per_call, row_count - 1)
        length = _run_chain(state, merges, start, stop, length)
        on_progress(stop - start)
    return merges
