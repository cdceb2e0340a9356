"""A strict CuPy mock whose kernels run on a CUDA emulator, for machines without a GPU."""

import functools
import sys
from types import ModuleType, SimpleNamespace

from . import arrays, devices, memory, sparse, streams
from .devices import operation_counts
from .kernels import KernelFault, RawKernel

__all__ = ["KernelFault", "install_cupy_mock", "operation_counts"]


@functools.cache
def install_cupy_mock():
    """Make `import cupy` return the mock for the rest of this process."""
    from gpucluster.backend import get_cuda_unavailable_reason

    assert "cupy" not in sys.modules, "the real CuPy is already in use"
    runtime = SimpleNamespace(
        driverGetVersion=lambda: 13000,
        getDevice=devices.get_current_device,
        getDeviceCount=lambda: devices.DEVICE_COUNT,
        getDeviceProperties=lambda index: {
            "name": b"emulator",
            "totalGlobalMem": memory.DEVICE_MEMORY_BYTES,
        },
        memGetInfo=lambda: (memory.DEVICE_MEMORY_BYTES, memory.DEVICE_MEMORY_BYTES),
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
    )
    pool = memory.Pool()
    cupy = ModuleType("cupy")
    vars(cupy).update(
        {name: arrays.wrap_function(name) for name in arrays.FUNCTIONS.split()},
        __version__="14.0.0",
        ndarray=arrays.ndarray,
        asarray=arrays.asarray,
        empty=arrays.empty,
        from_dlpack=arrays.from_dlpack,
        add=SimpleNamespace(at=arrays.wrap_function("add.at")),
        RawKernel=RawKernel,
        cuda=SimpleNamespace(
            Device=devices.Device,
            Stream=streams.Stream,
            alloc_pinned_memory=bytearray,
            get_allocator=lambda: pool.malloc,
            get_current_stream=streams.CurrentStream,
            memory=SimpleNamespace(OutOfMemoryError=memory.OutOfMemoryError),
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            runtime=runtime,
        ),
        get_default_pinned_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
        get_default_memory_pool=lambda: pool,
    )
    cupy.minimum.at = arrays.wrap_function("minimum.at")
    sys.modules.update({"cupy": cupy, "cupyx.scipy.sparse": sparse})
    get_cuda_unavailable_reason.cache_clear()
