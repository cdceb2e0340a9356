"""The device-independent backend interface, which the layers above it use."""

from .devices import (
    CudaUnavailableError,
    check_device,
    get_backend,
    get_cuda_unavailable_reason,
    use_backend,
)
from .host.expected_mutual_info import compute_expected_mutual_info
from .jit.threads import get_num_threads, set_num_threads
from .memory import get_memory_budget, set_memory_budget
from .protocols.backend import Backend

__all__ = [
    "Backend",
    "CudaUnavailableError",
    "check_device",
    "compute_expected_mutual_info",
    "get_backend",
    "get_cuda_unavailable_reason",
    "get_memory_budget",
    "get_num_threads",
    "set_memory_budget",
    "set_num_threads",
    "use_backend",
]
