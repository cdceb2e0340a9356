"""The CPU backend: the primitives of `backend/protocols/` on NumPy arrays."""

import contextlib
import functools
import mmap
import platform
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..jit.threads import get_num_threads
from ..jit.vector import AVX512
from ..memory import MAX_UNCHECKED_BYTES, check_allocation_size, get_available_host_memory
from ..metric import CHEBYSHEV, EUCLIDEAN, HAVERSINE, MANHATTAN, MINKOWSKI
from ..points import Points
from ..prefetch import prefetch_blocks
from ..protocols.affinity_propagation import AffinityPropagationPrimitives
from ..protocols.distance import DistancePrimitives
from ..protocols.hierarchy import HierarchyPrimitives
from ..protocols.kmeans import KMeansPrimitives
from ..protocols.neighbors import NeighborPrimitives, SupportsBruteForce
from ..protocols.primitives import CommonPrimitives
from ..protocols.scores import ScorePrimitives
from ..protocols.spectral import SpectralPrimitives
from .affinity_propagation import interface as affinity_propagation_interface
from .distance import interface as distance_interface
from .distance.tile import HAS_INT16_DOT, PANEL
from .hierarchy import interface as hierarchy_interface
from .kmeans import interface as kmeans_interface
from .neighbors import brute_force
from .neighbors import interface as neighbors_interface
from .primitives import interface as primitives_interface
from .primitives.reductions import EMPTY_ARRAY
from .scores import interface as scores_interface
from .spectral import interface as spectral_interface

_MAX_K_FOR_BRUTE_FORCE = 128


class CpuBackend(SupportsBruteForce):
    name = "cpu"
    xp: Any = np
    empty_array = EMPTY_ARRAY
    queue_depth = 1
    max_stored_elements = 2**20
    can_cache_index = True
    max_block_bytes = 2**29
    cluster_distance_metrics: tuple[int, ...] = (
        EUCLIDEAN,
        MANHATTAN,
        CHEBYSHEV,
        MINKOWSKI,
        HAVERSINE,
    )

    primitives: CommonPrimitives = primitives_interface
    distance: DistancePrimitives = distance_interface
    kmeans: KMeansPrimitives = kmeans_interface
    neighbors: NeighborPrimitives = neighbors_interface
    hierarchy: HierarchyPrimitives = hierarchy_interface
    scores: ScorePrimitives = scores_interface
    affinity_propagation: AffinityPropagationPrimitives = affinity_propagation_interface
    spectral: SpectralPrimitives = spectral_interface

    def describe_device(self) -> str:
        instruction_set = "AVX-512" if AVX512 else "AVX2" if HAS_INT16_DOT else platform.machine()
        return f"cpu ({instruction_set}, {get_num_threads()} threads)"

    def activate_device(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def release_cached_memory(self) -> None:
        """NumPy has no memory pool to release."""

    def get_available_memory(self) -> int:
        return get_available_host_memory(with_swap=False)

    def check_available_memory(self, n_bytes: int, operation: str) -> None:
        if n_bytes > MAX_UNCHECKED_BYTES:
            check_allocation_size(
                n_bytes, get_available_host_memory(with_swap=True), operation, "this machine"
            )

    def to_device(self, array: Any) -> np.ndarray:
        dtype = np.float32 if array.dtype == np.float16 else None
        array = np.asarray(array, dtype=dtype, order="C")
        return array if array.flags.aligned else array.copy()

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def stream_to_device(
        self, block_loaders: Iterable[Callable[[], np.ndarray]], max_block_bytes: int
    ) -> Iterator[np.ndarray]:
        def load_and_prefault(load: Callable[[], np.ndarray]) -> np.ndarray:
            block = self.to_device(load())
            # Read one byte of each page, so that a memory map is loaded from disk here.
            block.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()
            return block

        return prefetch_blocks(functools.partial(load_and_prefault, load) for load in block_loaders)

    def supports_brute_force(self, X: Points, n_queries: int, k: int) -> bool:
        return n_queries <= PANEL and k <= _MAX_K_FOR_BRUTE_FORCE and X.metric.code != MINKOWSKI

    def search_brute_force(
        self, X: Points, queries: Points, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return brute_force.search_brute_force(queries, X, k, X.scale)
