"""`gpucluster info`."""

import argparse
import platform
from importlib.metadata import version

from ... import __version__
from ...backend import get_backend, get_cuda_unavailable_reason
from ...backend.devices import resolve_device


def run_command(options: argparse.Namespace) -> None:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "scikit-learn"))
    print(f"gpucluster {__version__} on Python {platform.python_version()} ({libraries})")
    reason = get_cuda_unavailable_reason()
    print(
        f"CUDA:   {f'unavailable: {reason}' if reason else get_backend('cuda').describe_device()}"
    )
    backend = get_backend(options.device)
    is_size_dependent = backend.name != "cpu" and resolve_device(options.device) == "auto"
    print(
        f"device: {backend.describe_device()}{'; the CPU for small host input' * is_size_dependent}"
    )
