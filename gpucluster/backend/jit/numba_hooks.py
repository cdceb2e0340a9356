"""All uses of Numba's private interfaces, for which pyproject.toml caps the Numba version."""

import contextlib
import gc
import hashlib
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite.binding import parse_assembly
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.serialize import dumps

_FAST_PIPELINE_RELEASES = {(0, 68)}
"""The tested Numba releases for the code libraries below. Others use Numba's default pipeline.

The libraries reduce compile time by overriding private methods.
"""


_DIGEST_EXCLUDED_MODULES = {
    "__init__",
    "cuda",
    "devices",
    "interop",
    "kernel_cache",
    "kernel_source",
    "memory",
    "prefetch",
}
"""The modules and packages of `backend` that define no constant or type used by a CPU kernel."""


def _compute_source_digest(backend_directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(backend_directory.rglob("*.py")):
        if (
            path.relative_to(backend_directory).parts[0].removesuffix(".py")
            not in _DIGEST_EXCLUDED_MODULES
        ):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_SOURCE_DIGEST = _compute_source_digest(Path(__file__).parents[1])


class _VerifiedCacheFile:
    """Stores each entry of Numba's cache with its key and a checksum.

    Numba writes the index before the data, and reuses the names of data files. After a failed or
    concurrent write, the index can therefore name the code for another signature or source.
    """

    def __init__(self, cache_file: Any) -> None:
        self._cache_file = cache_file
        self.flush = cache_file.flush

    def load(self, key: Any) -> Any:
        if (entry := self._cache_file.load(key)) is None:
            return None
        stored_key, checksum, payload = entry
        is_valid = stored_key == key and checksum == zlib.crc32(payload)
        return pickle.loads(payload) if is_valid else None

    def save(self, key: Any, data: Any) -> None:
        payload = dumps(data)
        entry = key, zlib.crc32(payload), payload
        try:
            self._cache_file.save(key, entry)
        except Exception:  # it reads the index first, so replace a corrupt one
            self.flush()
            self._cache_file.save(key, entry)


class _BackendCache(FunctionCache):
    """Any failure to read or write is a miss: unpickling a corrupt file can raise anything."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _VerifiedCacheFile(self._cache_file)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with contextlib.suppress(Exception):
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Add `_SOURCE_DIGEST`: Numba's key misses the callees and constants in other files."""
        return *super()._index_key(sig, codegen), _SOURCE_DIGEST


class _KernelLibrary(JITCodeLibrary):
    """Optimizes once, with all helpers linked in."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        # Hot loops use explicit vectors, so unrolling the others would only slow compilation.
        for function in module.functions:
            if not function.is_declaration:
                function.add_function_attribute("optsize")

    def _optimize_final_module(self) -> None:
        # Skip Numba's first pass, which only prunes reference counting.
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _FunctionLibrary(_KernelLibrary):
    """Only provides IR to link into kernels. Compiling it separately would double compile time."""

    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # caches the linkable module
        self._finalized = False
        # Numba stores a pointer in each function's environment variable, so those must exist.
        variables = [v for v in self._final_module.global_variables if "NumbaEnv" in v.name]
        self._final_module = parse_assembly("\n".join(map(str, variables)))


def _make_fast_pipeline(library: type[JITCodeLibrary]) -> type[Compiler]:
    class Pipeline(Compiler):
        def compile_extra(self, function: Any) -> Any:
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            was_gc_enabled = gc.isenabled()
            gc.disable()  # scanning all imported modules would add a second to the first fit
            try:
                return super().compile_extra(function)
            finally:
                if was_gc_enabled:
                    gc.enable()

    return Pipeline


def _make_options(library: type[JITCodeLibrary], **extra_options: Any) -> dict[str, Any]:
    # Kernels allocate nothing, so they need no reference counts.
    common = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
    if numba.version_info.short in _FAST_PIPELINE_RELEASES:
        extra_options["pipeline_class"] = _make_fast_pipeline(library)
    return {**common, "no_rewrites": True, **extra_options}


KERNEL_OPTIONS = _make_options(_KernelLibrary)
FUNCTION_OPTIONS = _make_options(_FunctionLibrary, no_cpython_wrapper=True)


def enable_disk_cache(dispatcher: Any) -> None:
    """Like `cache=True`, with a key that covers all backend sources."""
    with contextlib.suppress(RuntimeError, OSError):  # no writable directory: never cache
        dispatcher._cache = _BackendCache(dispatcher.py_func)


def get_kernel_arguments(function: Any) -> tuple[Any, Any]:
    """The LLVM arguments of `function`: Numba's result and error pointers, then the others."""
    return function.args[:2], function.args[2:]
