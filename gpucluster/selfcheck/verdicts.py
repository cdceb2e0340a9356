"""Runs the checks, and caches their results in the process and on disk."""

import functools
import hashlib
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..backend import Backend, kernel_source, use_backend
from ..backend.devices import get_gpu_identity, is_out_of_memory
from ..backend.kernel_cache import get_kernel_cache_directory
from ..files import write_atomically
from .distances import check_distances, check_labels, check_scores
from .kmeans import check_kmeans
from .neighbors import check_linkage, check_neighbors, check_spanning_tree, check_ward
from .reference import MismatchError
from .solvers import check_affinity, check_spectral

CHECKS: dict[str, Callable[[Backend], None]] = {
    "distances": check_distances,
    "kmeans": check_kmeans,
    "neighbors": check_neighbors,
    "spanning_tree": check_spanning_tree,
    "ward": check_ward,
    "linkage": check_linkage,
    "spectral": check_spectral,
    "affinity": check_affinity,
    "scores": check_scores,
    "labels": check_labels,
}
"""The check of each kernel family. None compiles a Numba kernel when it runs on a GPU."""

_MAX_MESSAGE_LENGTH = 2000  # a compiler's log can be long
_HOST_SOURCE_PATTERNS = (
    "selfcheck/*.py",
    "backend/*.py",
    "backend/protocols/*.py",
    "data/*.py",
    "backend/cuda/**/*.py",
    "algorithms/**/*.py",
)


class CheckResult(NamedTuple):
    status: str  # "passed", "mismatch", or "error" if the check raised before it could compare
    message: str = ""


_cached_results: dict[tuple[str, str], CheckResult] = {}
_lock = threading.Lock()


def get_failure(backend: Backend, family: str) -> str | None:
    """Return why `family` must not run on this GPU, or `None`. Runs its check unless cached."""
    if os.environ.get("GPUCLUSTER_SELF_CHECK") == "0":
        return None
    key = backend.name, family
    if key not in _cached_results:
        with _lock:
            if key not in _cached_results:
                _cached_results[key] = _read_result(backend, family) or run_check(backend, family)
    result = _cached_results[key]
    return None if result.status == "passed" else result.message


def run_check(backend: Backend, family: str) -> CheckResult:
    """Run a check even if its result is cached, and replace the cached result.

    `MemoryError` and `KeyboardInterrupt` say nothing about the kernels, so they propagate.
    """
    try:
        with use_backend(backend), np.errstate(all="ignore"):
            CHECKS[family](backend)
        result = CheckResult("passed")
    except MismatchError as error:
        result = CheckResult("mismatch", str(error))
    except (MemoryError, Warning):  # a warning that the user's filter turned into an exception
        raise
    except Exception as error:  # compiler, launch and driver errors have no common base class
        if is_out_of_memory(error):
            raise MemoryError(f"{backend.name} ran out of memory: {error}") from error
        result = CheckResult(
            "error", f"{type(error).__name__}: {error}".strip()[:_MAX_MESSAGE_LENGTH]
        )
    if backend.xp is not np:
        _cached_results[backend.name, family] = result
        _write_result(backend, family, result)
    return result


def _read_result(backend: Backend, family: str) -> CheckResult | None:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        result = CheckResult(**json.loads(_get_cache_path(backend, family).read_bytes()))
        if result.status in ("passed", "mismatch") and isinstance(result.message, str):
            return result
    return None


def _write_result(backend: Backend, family: str, result: CheckResult) -> None:
    path = _get_cache_path(backend, family)
    with suppress(OSError):
        if result.status == "error":  # its cause, such as a full disk, may be outside the key
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(result._asdict()), encoding="utf-8")


def _get_cache_directory() -> Path:
    """A subdirectory of CuPy's kernel cache, so that one setting relocates both."""
    return get_kernel_cache_directory() / "gpucluster"


def _get_cache_path(backend: Backend, family: str) -> Path:
    key = json.dumps([_compute_source_digest(), get_gpu_identity(backend)])
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    return _get_cache_directory() / f"{family}-{digest}.json"


@functools.cache
def _compute_source_digest() -> str:
    """Hash the kernels, the code that launches them, and the checks."""
    digest = hashlib.sha256(repr(kernel_source.SHARED_CONSTANTS).encode())
    for path in kernel_source.get_source_paths().values():
        digest.update(kernel_source.read_source(path.name).encode())
    for pattern in _HOST_SOURCE_PATTERNS:
        for path in sorted(Path(__file__).parents[1].glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
