"""The `Backend` protocol: device and memory management, and one attribute per primitive family.

Conventions of all primitives:

- Reduced distances (`rdist`, see `Metric`) are float64, between rows multiplied by `X.scale`.
- `weights=None` means unit weights. Otherwise weights are float64 and at most 1.
- Results are bitwise identical on both backends, unless a method states otherwise.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from ..matrix import Array
from .affinity_propagation import AffinityPropagationPrimitives
from .distance import DistancePrimitives
from .hierarchy import HierarchyPrimitives
from .kmeans import KMeansPrimitives
from .neighbors import NeighborPrimitives
from .primitives import CommonPrimitives
from .scores import ScorePrimitives
from .spectral import SpectralPrimitives


class Backend(Protocol):
    name: str
    xp: Any  # numpy or cupy
    empty_array: Array  # an empty float64 array
    queue_depth: int  # iterations to launch per host synchronization
    max_stored_elements: int  # the maximum size of a temporary float64 distance block
    can_cache_index: bool  # whether a `NeighborIndex` may outlive a call; false on a GPU
    max_block_bytes: int  # the working memory above which larger streamed blocks are no faster
    cluster_distance_metrics: tuple[int, ...]  # metric codes of `accumulate_cluster_distances`

    primitives: CommonPrimitives
    distance: DistancePrimitives
    kmeans: KMeansPrimitives
    neighbors: NeighborPrimitives
    hierarchy: HierarchyPrimitives
    scores: ScorePrimitives
    affinity_propagation: AffinityPropagationPrimitives
    spectral: SpectralPrimitives

    def describe_device(self) -> str:
        """Return the device name and a hardware summary, for display."""

    def activate_device(self) -> AbstractContextManager[Any]:
        """Make this the current device."""

    def release_cached_memory(self) -> None:
        """Release unused pooled memory, except for a small cache for the next call."""

    def get_available_memory(self) -> int: ...

    def check_available_memory(self, n_bytes: int, operation: str) -> None:
        """Raise a `MemoryError` that names `operation`, unless `n_bytes` are available."""

    def to_device(self, array: Any) -> Array:
        """Convert to a C-ordered device array of a dtype that the kernels support."""

    def to_host(self, array: Array) -> np.ndarray: ...

    def stream_to_device(
        self, block_loaders: Iterable[Callable[[], np.ndarray]], max_block_bytes: int
    ) -> Iterator[Array]:
        """Yield each loader's block on the device, while prefetching the next block.

        A block has at most `max_block_bytes`, and is valid until the iterator advances.
        """
