"""`Backend` on CuPy arrays (protocols/backend.py): device memory, transfers and the families."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from ..matrix import Array
from ..memory import MAX_UNCHECKED_BYTES, check_allocation_size
from ..metric import CHEBYSHEV, EUCLIDEAN, MANHATTAN
from ..protocols.affinity_propagation import AffinityPropagationPrimitives
from ..protocols.distance import DistancePrimitives
from ..protocols.hierarchy import HierarchyPrimitives
from ..protocols.kmeans import KMeansPrimitives
from ..protocols.neighbors import NeighborPrimitives
from ..protocols.primitives import CommonPrimitives
from ..protocols.scores import ScorePrimitives
from ..protocols.spectral import SpectralPrimitives
from . import memory, upload
from .affinity_propagation import interface as affinity_propagation_interface
from .distance import interface as distance_interface
from .hierarchy import interface as hierarchy_interface
from .kmeans import interface as kmeans_interface
from .launch import synchronize_stream
from .neighbors import interface as neighbors_interface
from .primitives import interface as primitives_interface
from .scores import interface as scores_interface
from .spectral import interface as spectral_interface


class CudaBackend:
    xp: Any = cupy
    queue_depth = 8
    max_stored_elements = 2**24
    can_cache_index = False
    max_block_bytes = 2**30
    cluster_distance_metrics: tuple[int, ...] = EUCLIDEAN, MANHATTAN, CHEBYSHEV

    primitives: CommonPrimitives = primitives_interface
    distance: DistancePrimitives = distance_interface
    kmeans: KMeansPrimitives = kmeans_interface
    neighbors: NeighborPrimitives = neighbors_interface
    hierarchy: HierarchyPrimitives = hierarchy_interface
    scores: ScorePrimitives = scores_interface
    affinity_propagation: AffinityPropagationPrimitives = affinity_propagation_interface
    spectral: SpectralPrimitives = spectral_interface

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cuda:{index}"
        with self.activate_device():
            self.empty_array = cupy.empty(0)
            self._total_bytes = cupy.cuda.runtime.memGetInfo()[1]

    def describe_device(self) -> str:
        properties = cupy.cuda.runtime.getDeviceProperties(self.index)
        total_gib = properties["totalGlobalMem"] / 2**30
        return f"{self.name} ({properties['name'].decode()}, {total_gib:.0f} GiB)"

    @contextmanager
    def activate_device(self) -> Iterator[None]:
        with cupy.cuda.Device(self.index):
            try:
                yield
            except cupy.cuda.memory.OutOfMemoryError as error:
                _clear_traceback(error)
                memory.release_idle_memory()
                raise MemoryError(
                    f"{self.describe_device()} ran out of memory. {error} Free device memory, "
                    "use device='cpu', or stream rows from the host with a lower set_memory_budget."
                ) from None

    def release_cached_memory(self) -> None:
        memory.trim_idle_memory(self._total_bytes)

    def get_available_memory(self) -> int:
        return memory.get_available_bytes()

    def check_available_memory(self, n_bytes: int, operation: str) -> None:
        if n_bytes > MAX_UNCHECKED_BYTES:
            check_allocation_size(n_bytes, memory.get_max_available_bytes(), operation, self.name)

    def to_device(self, array: Any) -> Array:
        if isinstance(array, cupy.ndarray) and array.device.id != self.index:
            return _copy_from_other_device(array)
        if not isinstance(array, np.ndarray):
            return cupy.asarray(array, order="C")
        self.check_available_memory(array.nbytes, f"An array of shape {array.shape}")
        return upload.copy_to_device(array)

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()

    def stream_to_device(
        self, block_loaders: Iterable[Callable[[], np.ndarray]], max_block_bytes: int
    ) -> Iterator[Array]:
        return upload.stream_to_device(self.index, block_loaders, max_block_bytes)


def _clear_traceback(error: BaseException) -> None:
    """Unlink the frames, which keep device arrays alive; a cleared frame retains its closure."""
    traceback = error.__traceback__
    while traceback:
        traceback.tb_next, traceback = None, traceback.tb_next


def _copy_from_other_device(array: Array) -> Array:
    """CuPy orders the copy neither after pending work on `array` nor before its memory's reuse."""
    with array.device:
        array = cupy.asarray(array, order="C")
        synchronize_stream()
    copy = cupy.asarray(array)
    synchronize_stream()
    return copy


@functools.cache
def get_cuda_backend(index: int) -> CudaBackend:
    return CudaBackend(index)
