"""The decorators that compile CPU kernels and their helpers."""

from collections.abc import Callable
from typing import Any

from numba import njit
from numba.extending import overload

from .numba_hooks import FUNCTION_OPTIONS, KERNEL_OPTIONS, enable_disk_cache

_INLINE_OPTIONS = {**FUNCTION_OPTIONS, "forceinline": True}


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point for Python, which releases the GIL and is cached on disk."""
    compiled: Any = njit(**KERNEL_OPTIONS)(function)
    enable_disk_cache(compiled)
    return compiled


def jit_function(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels can call."""
    return njit(**FUNCTION_OPTIONS)(function)


def jit_inline(function: Callable[..., Any]) -> Any:
    """Like `jit_function`, but always inlined."""
    return njit(**_INLINE_OPTIONS)(function)


def jit_inline_pruned(function: Callable[..., Any]) -> Any:
    """Like `jit_inline`, with dead-branch pruning for arguments that are `None`."""
    return njit(**{**_INLINE_OPTIONS, "no_rewrites": False})(function)


def jit_overload(stub: Callable[..., Any]) -> Any:
    """Decorate a function that selects the implementation of `stub` by argument types."""
    return overload(stub, jit_options=_INLINE_OPTIONS)  # type: ignore[arg-type]
