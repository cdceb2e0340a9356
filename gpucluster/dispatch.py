"""The backend of a call: from `device=`, its work, the location of its input, and self-checks."""

import warnings

from .backend import Backend, CudaUnavailableError, get_backend
from .backend.devices import describe_device_setting, resolve_device
from .backend.interop import get_cached_backend, get_gpu_index, is_on_gpu
from .workloads import Workload, get_size

MIN_GPU_WORK = 1e9
"""The work that the CPU completes during the launches and synchronizations of a small GPU job."""

WORK_PER_TRANSFERRED_BYTE = 20
"""The work that the CPU completes while one byte moves between the host and the GPU."""


class SelfCheckError(CudaUnavailableError):
    """A kernel family failed its check on the GPU that was requested."""


def is_gpu_faster(workload: Workload) -> bool:
    """The cost rule for host input. It uses no timing, so a call always gets the same device."""
    byte_count = workload.result_bytes + sum(get_size(data).byte_count for data in workload.inputs)
    return workload.work > MIN_GPU_WORK + WORK_PER_TRANSFERRED_BYTE * byte_count


def select_backend(device: str | None, workload: Workload) -> Backend:
    """Every public entry point gets its backend here. A small job does not import CuPy."""
    is_automatic = resolve_device(device) == "auto"
    backend = _select_automatically(workload) if is_automatic else get_backend(device)
    if backend.name == "cpu" or not (problem := _find_failed_check(backend, workload)):
        return backend
    if not is_automatic:
        raise SelfCheckError(f"{describe_device_setting(device)} cannot be used: {problem}")
    warnings.warn(f"This call runs on the CPU: {problem}", RuntimeWarning, stacklevel=2)
    return get_backend("cpu")


def _select_automatically(workload: Workload) -> Backend:
    for data in workload.inputs:
        if backend := get_cached_backend(data):  # an enclosing call has chosen the device
            return backend
        if is_on_gpu(data):
            return get_backend("auto", get_gpu_index(data))
    return get_backend("auto" if is_gpu_faster(workload) else "cpu")


def _find_failed_check(backend: Backend, workload: Workload) -> str | None:
    from .selfcheck import get_failure  # imports every algorithm, which a CPU job does not need

    for family in workload.families:
        if (failure := get_failure(backend, family)) is not None:
            return (
                f"the {family!r} kernels failed their self-check on {backend.describe_device()} "
                f"({failure}). Run `gpucluster selftest` to repeat the check and to get a report "
                "for the bug tracker."
            )
    return None
