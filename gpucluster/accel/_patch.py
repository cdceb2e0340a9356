"""Replace scikit-learn's public names with gpucluster's, and restore them."""

import importlib
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from . import _workers
from ._hooks import PATCH_HOOKS, check_hook

_MIRRORED_MODULES = "cluster", "metrics", "metrics.cluster"
_lock = threading.RLock()


class PatchEntry(NamedTuple):
    """A public name that both libraries have."""

    original: Any
    replacement: Any
    module_name: str  # the module of scikit-learn that defines it

    @property
    def has_public_module(self) -> bool:
        return "._" not in self.module_name


patch_entries: dict[str, PatchEntry] = {}
"""Empty unless scikit-learn is patched."""


def patch_sklearn() -> None:
    """Replace each public class and function of scikit-learn that gpucluster also provides.

    Call it before importing those names: an earlier `from sklearn.cluster import KMeans` stays
    bound to the original. scikit-learn's other estimators, its string scorers and new worker
    processes then use gpucluster too. Existing scikit-learn models, pickled or not, keep their
    classes. Repeated calls have no effect.
    """
    with _lock:
        if patch_entries:
            return
        for hook in PATCH_HOOKS:  # before anything is replaced
            check_hook(*hook)
        patch_entries.update(dict(_iter_patch_entries()))
        _replace_references(
            {id(entry.original): entry.replacement for entry in patch_entries.values()}
        )
        for entry in patch_entries.values():
            if entry.has_public_module:  # pickle would find the replacement there
                entry.original.__module__ = __name__
        _workers.patch_new_workers()


def unpatch_sklearn() -> None:
    """Restore the names that `patch_sklearn` replaced. Has no effect without an active patch.

    Names imported and models created while the patch was active still refer to gpucluster.
    """
    with _lock:
        if not patch_entries:
            return
        _workers.unpatch_new_workers()
        _replace_references(
            {id(entry.replacement): entry.original for entry in patch_entries.values()}
        )
        for entry in patch_entries.values():
            entry.original.__module__ = entry.module_name
        patch_entries.clear()


def __getattr__(name: str) -> Any:
    """Let pickle resolve scikit-learn's original functions while they are replaced."""
    if name.startswith("_") or not (
        entry := patch_entries.get(name) or dict(_iter_patch_entries()).get(name)
    ):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return entry.original


def _iter_patch_entries() -> Iterator[tuple[str, PatchEntry]]:
    for module in _MIRRORED_MODULES:
        sklearn_module, gpucluster_module = (
            importlib.import_module(f"{package}.{module}") for package in ("sklearn", "gpucluster")
        )
        for name in set(gpucluster_module.__all__).intersection(sklearn_module.__all__):
            original = getattr(sklearn_module, name)
            yield name, PatchEntry(original, getattr(gpucluster_module, name), original.__module__)


def _replace_references(replacements: dict[int, Any]) -> None:
    """Update all loaded scikit-learn modules and scorers, as if imported after the replacement.

    The private modules that define the names are excluded, because pickles refer to them.
    """
    from .._sklearn_compat import get_builtin_scorers  # the runner's --help needs no scikit-learn

    excluded_modules = {
        entry.module_name for entry in patch_entries.values() if not entry.has_public_module
    }
    scorers = get_builtin_scorers()
    modules = (
        module
        for name, module in sys.modules.copy().items()
        if name.startswith("sklearn.")
        and name not in excluded_modules
        and isinstance(module, ModuleType)
    )
    for namespace in map(vars, (*modules, *scorers)):
        for name, value in namespace.copy().items():
            if id(value) in replacements:
                namespace[name] = replacements[id(value)]
