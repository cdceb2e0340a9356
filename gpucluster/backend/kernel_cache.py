"""CuPy's disk cache of compiled kernels, which must never make a call fail. Needs no CuPy."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

_PROBE_BYTES = 2**20  # more than the largest compiled file


def get_kernel_cache_directory() -> Path:
    return Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))


def disable_kernel_cache() -> None:
    """CuPy reads this variable in each compilation, and raises `OSError` if a write fails."""
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"


def check_kernel_cache() -> None:
    """Disable the cache if its directory is read-only or full. Call before importing CuPy."""
    directory = get_kernel_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError:
        disable_kernel_cache()
        if not directory.is_dir():  # CuPy's import would fail to create it
            fallback = tempfile.mkdtemp(prefix="gpucluster-")
            atexit.register(shutil.rmtree, fallback, ignore_errors=True)
            os.environ["CUPY_CACHE_DIR"] = fallback
