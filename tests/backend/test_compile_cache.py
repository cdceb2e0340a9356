"""Results of CPU kernels do not depend on the state of the files in their disk cache."""

import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from gpucluster.backend.jit import decorators, numba_hooks

pytestmark = pytest.mark.cpu_only


def double_value(value):
    return value + value


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def run_new_kernel(value=1.25):
    """Check the result of a kernel that is not in memory, and return its number of cache hits."""
    compiled = decorators.jit_kernel(double_value)
    result = compiled(value)
    assert (result, type(result)) == (2 * value, type(value))
    return compiled.stats.cache_hits.total()


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed block": lambda data: data[:-200] + bytes(100) + data[-100:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_corrupt_file_is_replaced(cache_directory, pattern, corruption):
    run_new_kernel()
    (path,) = cache_directory.rglob(pattern)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert [run_new_kernel(), run_new_kernel()] == [0, 1]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_inaccessible_file_is_cache_miss(cache_directory, pattern):
    run_new_kernel()
    (path,) = cache_directory.rglob(pattern)
    path.unlink()
    path.mkdir()
    assert [run_new_kernel(), run_new_kernel()] == [0, 0]


def test_changed_digest_invalidates_cache(monkeypatch):
    assert [run_new_kernel(), run_new_kernel()] == [0, 1]
    monkeypatch.setattr(numba_hooks, "_SOURCE_DIGEST", "changed")
    assert [run_new_kernel(), run_new_kernel()] == [0, 1]


def test_full_disk_is_cache_miss(monkeypatch):
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert [run_new_kernel(), run_new_kernel()] == [0, 0]


def test_failed_write_does_not_expose_code_of_another_signature(cache_directory, monkeypatch):
    run_new_kernel(3)
    next(cache_directory.rglob("*.nbi")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", raise_disk_full)
        run_new_kernel(1.25)  # the index now maps floats to the code for integers
    assert run_new_kernel(1.25) == 0


@pytest.mark.parametrize(
    "name, is_compiled",
    [
        ("packing.py", True),
        ("cpu/__init__.py", True),
        ("cpu/neighbors/memory.py", True),
        ("new_package/nested/kernels.py", True),
        ("cuda/launch.py", False),
        ("memory.py", False),
    ],
)
def test_digest_covers_kernel_sources(tmp_path, name, is_compiled):
    before = numba_hooks._compute_source_digest(tmp_path)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("CONSTANT = 1")
    assert (numba_hooks._compute_source_digest(tmp_path) != before) == is_compiled
