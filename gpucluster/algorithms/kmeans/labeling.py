"""Nearest-center labels, updated incrementally with Hamerly bounds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...backend.matrix import Array
from ...backend.points import Points
from ...backend.protocols.distance import HamerlyBounds
from ...data.shards import RowBlock, Shard


class AssignmentState:
    """A shard's Hamerly bounds, and the centers for which they are valid."""

    def __init__(self, shard: Shard) -> None:
        self.bounds = [
            HamerlyBounds.allocate_empty(shard.backend.xp, block.n_samples)
            for block in shard.blocks
        ]
        self.centers: Points | None = None


class NearestLabeling(NamedTuple):
    """Nearest-center labels. Instances with the same `cache_key` share their Hamerly bounds.

    Any sequence of centers is valid; labeling is fast if the centers change little.
    """

    cache_key: int
    centers: Array
    relocations: tuple[np.ndarray, np.ndarray] | None = None  # ascending rows, and new labels

    def iter_block_labels(self, shard: Shard) -> Iterator[tuple[RowBlock, Array]]:
        backend = shard.backend
        X = shard.reference_points
        state = shard.get_or_compute("bounds", self.cache_key, lambda: AssignmentState(shard))
        if is_new := state.centers is None or state.centers.matrix is not self.centers:
            # Only the values of the previous centers are needed, so drop their cached arrays.
            previous = state.centers and X.wrap_operand(state.centers.matrix)
            state.centers = X.wrap_operand(backend.to_device(self.centers))
        for block, bounds in zip(shard.iter_blocks(), state.bounds, strict=True):
            if is_new:
                backend.distance.update_labels_and_bounds(block.X, state.centers, previous, bounds)
            if self.relocations:
                yield block, self._apply_relocations(block, bounds.labels)
            else:
                yield block, bounds.labels

    def _apply_relocations(self, block: RowBlock, labels: Array) -> Array:
        assert self.relocations
        rows, new_labels = self.relocations
        local_range = block.locate_rows(rows)
        to_device = block.backend.to_device
        labels = labels.copy()
        labels[to_device(rows[local_range] - block.start)] = to_device(new_labels[local_range])
        return labels
