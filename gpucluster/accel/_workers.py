"""Apply the patch in multiprocessing and joblib workers, so that `n_jobs` changes no result.

A forked worker inherits the patch. A spawned worker is a new interpreter that first unpickles its
preparation data. An extra entry in that dictionary applies the patch before the user's program is
imported.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_SPAWN_MODULES = "multiprocessing.spawn", "joblib.externals.loky.backend.spawn"
_STARTUP_CODE = "import sys; sys.path[:0] = path; import gpucluster; gpucluster.patch_sklearn()"
_originals: dict[ModuleType, Callable[..., dict[str, Any]]] = {}


class _PatchWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_STARTUP_CODE, {"path": list(sys.path)})


def patch_new_workers() -> None:
    for spawn_module in map(importlib.import_module, _SPAWN_MODULES):
        _originals[spawn_module] = spawn_module.get_preparation_data
        vars(spawn_module)["get_preparation_data"] = _wrap_preparation_data(
            spawn_module.get_preparation_data
        )
    _invalidate_joblib_workers()


def unpatch_new_workers() -> None:
    while _originals:
        spawn_module, original = _originals.popitem()
        vars(spawn_module)["get_preparation_data"] = original
    _invalidate_joblib_workers()


def _wrap_preparation_data(
    get_preparation_data: Callable[..., dict[str, Any]],
) -> Callable[..., dict[str, Any]]:
    return lambda *args, **kwargs: {
        **get_preparation_data(*args, **kwargs),
        __name__: _PatchWhenUnpickled(),
    }


def _invalidate_joblib_workers() -> None:
    """Force new workers: joblib reuses them until the executor arguments change."""
    vars(importlib.import_module("joblib.executor"))["_executor_args"] = {}
