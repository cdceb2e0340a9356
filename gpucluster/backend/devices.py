"""Resolution of the `device` parameter to a backend, and detection of CUDA availability."""

import ctypes
import functools
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .cpu.backend import CpuBackend
from .kernel_cache import check_kernel_cache
from .protocols.backend import Backend

_CPU = CpuBackend()
_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# Status codes, which the driver and the runtime share.
_OUT_OF_MEMORY = 2
_NOT_INITIALIZED = 3

FORK_ERROR_MESSAGE = (
    "this process was forked after its parent had initialized CUDA, which does not work in a "
    "forked child. Start workers with the 'spawn' or 'forkserver' method of multiprocessing."
)

_cuda_process_id: int | None = None
"""The process that initialized CUDA. A forked child inherits this value."""


class CudaUnavailableError(RuntimeError):
    """Raised when a CUDA device is requested but this process cannot use it."""


def resolve_device(device: str | None) -> str:
    """Return "auto", "cpu", "cuda" or "cuda:N". `device=None` reads `GPUCLUSTER_DEVICE`."""
    name = (os.environ.get("GPUCLUSTER_DEVICE") or "auto") if device is None else device
    if isinstance(name, str) and (name in ("auto", "cpu") or re.fullmatch("cuda(:[0-9]+)?", name)):
        return name
    setting_name = _get_setting_name(device)
    raise ValueError(f"{setting_name} must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {name!r}.")


def _get_setting_name(device: str | None) -> str:
    return "GPUCLUSTER_DEVICE" if device is None else "device"


def describe_device_setting(device: str | None) -> str:
    """The parameter or environment variable with its value, for error messages."""
    return f"{_get_setting_name(device)}={resolve_device(device)!r}"


def check_device(device: str | None) -> None:
    """Raise if `device` is invalid or names an unusable GPU. "auto" initializes nothing."""
    if resolve_device(device) != "auto":
        get_backend(device)


def get_backend(device: str | None, default_index: int | None = None) -> Backend:
    """Return the backend for `device`, where "auto" selects a GPU if one is usable.

    A name without an index means GPU `default_index`, or else the current GPU. Entry points call
    `dispatch.select_backend` instead.
    """
    name = resolve_device(device)
    if name == "cpu" or (name == "auto" and not _auto_uses_cuda()):
        return _CPU
    if reason := get_cuda_unavailable_reason():
        raise CudaUnavailableError(f"{describe_device_setting(device)} cannot be used: {reason}")
    import cupy

    from .cuda.backend import get_cuda_backend

    device_count = cupy.cuda.runtime.getDeviceCount()
    index = int(name.removeprefix("cuda:")) if ":" in name else default_index
    if index is None:
        index = cupy.cuda.runtime.getDevice()
    if index >= device_count:
        setting = describe_device_setting(device)
        raise CudaUnavailableError(f"{setting} cannot be used: {device_count} GPU(s) found.")
    return get_cuda_backend(index)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Activate the device of `backend`, and release its cached memory on exit."""
    with backend.activate_device():
        try:
            yield
        finally:
            backend.release_cached_memory()


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return False
    return True


@functools.cache
def get_cuda_unavailable_reason() -> str | None:
    """Why CUDA is unavailable, or `None` if a kernel compiles and runs."""
    global _cuda_process_id
    if _is_forked_after_cuda():
        return FORK_ERROR_MESSAGE
    if "cupy" not in sys.modules and not has_nvidia_driver():
        return "no NVIDIA driver is installed."
    try:
        check_kernel_cache()
        import cupy
    except OSError as error:
        return f"CuPy has no directory for its kernel cache ({error})."
    except ImportError as error:
        if error.name != "cupy":
            return f"CuPy fails to load ({str(error).strip()})."
        return "CuPy is not installed. Install gpucluster with its extra [cuda12] or [cuda13]."
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            return "the driver finds no GPU."
        _cuda_process_id = os.getpid()
        if (capability := int(cupy.cuda.Device().compute_capability)) < 75:
            return f"the GPU has compute capability {capability / 10}; the minimum is 7.5."
        (cupy.zeros(1, "float32") + 1).get()
    except Exception as error:  # a missing NVRTC and a driver mismatch have no common base class
        reason = f"CuPy cannot use the GPU ({type(error).__name__}: {str(error).strip()})."
        if getattr(error, "status", None) == _NOT_INITIALIZED:  # forked before our import
            return f"{reason} The usual cause is that {FORK_ERROR_MESSAGE}"
        return reason
    return None


@functools.cache
def _auto_uses_cuda() -> bool:
    reason = get_cuda_unavailable_reason()
    are_devices_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if reason and has_nvidia_driver() and not are_devices_hidden:
        warnings.warn(
            f"An NVIDIA driver is installed, but gpucluster runs on the CPU: {reason} "
            "Set device='cpu' or GPUCLUSTER_DEVICE=cpu to silence this.",
            stacklevel=2,
        )
    return reason is None


def get_gpu_identity(backend: Backend) -> dict[str, str]:
    """Identify the GPU and its driver, compiler and CuPy versions. Launches no kernel."""
    import cupy

    index = int(backend.name.removeprefix("cuda:"))
    properties = cupy.cuda.runtime.getDeviceProperties(index)
    cuda_version = cupy.cuda.runtime.driverGetVersion()
    return {
        "card": properties["name"].decode(),
        "compute_capability": str(int(cupy.cuda.Device(index).compute_capability) / 10),
        # Distinguishes GPUs of the same model, since one of them may be defective.
        "card_id": hashlib.sha256(properties.get("uuid", b"")[:16]).hexdigest()[:8],
        "driver": _get_driver_version(),
        "cuda": f"{cuda_version // 1000}.{cuda_version % 1000 // 10}",
        "nvrtc": ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
        "cupy": cupy.__version__,
    }


@functools.cache
def _get_driver_version() -> str:
    """From NVML, since CUDA reports only an API version that many driver releases share."""
    version = ctypes.create_string_buffer(80)
    with suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
    return version.value.decode() or "unknown"


def is_out_of_memory(error: Exception) -> bool:
    """Whether the driver or the runtime failed to allocate, such as when it loads a module."""
    return getattr(error, "status", None) == _OUT_OF_MEMORY


def _is_forked_after_cuda() -> bool:
    if _cuda_process_id not in (None, os.getpid()):
        return True
    # PyTorch keeps its own record, which also covers a fork before gpucluster was imported.
    return getattr(sys.modules.get("torch.cuda"), "_is_in_bad_fork", lambda: False)()


def _is_driver_initialized() -> bool:
    """Whether any library in this process has called `cuInit`. Loads and initializes nothing."""
    try:
        driver = ctypes.CDLL(_DRIVER_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _record_cuda_process() -> None:
    global _cuda_process_id
    if _cuda_process_id is None and _is_driver_initialized():
        _cuda_process_id = os.getpid()


def _clear_cuda_status() -> None:
    if _cuda_process_id is not None:
        get_cuda_unavailable_reason.cache_clear()
        _auto_uses_cuda.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_cuda_process, after_in_child=_clear_cuda_status)
