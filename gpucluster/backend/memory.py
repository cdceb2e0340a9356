"""The memory budget, available host memory, and the check that an allocation fits."""

import os
import re
from contextlib import suppress
from numbers import Real
from pathlib import Path

MAX_UNCHECKED_BYTES = 2**28
"""Allocations up to this size skip the query of available memory."""

_SIZE_PREFIXES = "KMGT"
_NO_LIMIT = 2**63
# By controller name (v2, v1): the mount directory, the limit file and the usage counters.
_CGROUP_FILES = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_budget: int | None = None


def set_memory_budget(size: float | str | None) -> None:
    """Limit the working memory of all later calls in this process.

    Input that needs more is streamed in blocks. An estimator that cannot stream raises
    `MemoryError`.

    Parameters
    ----------
    size : float, str or None
        A number of bytes, at least 1024, or a size such as "4 GB". `None` restores the default:
        `GPUCLUSTER_MEMORY_BUDGET` if it is set, else three quarters of the available device memory.
    """
    global _budget
    _budget = None if size is None else _parse_size(size, "The memory budget")


def get_memory_budget() -> int | None:
    """Return the memory budget.

    Returns
    -------
    size : int or None
        The budget in bytes, or `None` if it is derived from the available memory.
    """
    if _budget is not None:
        return _budget
    text = os.environ.get("GPUCLUSTER_MEMORY_BUDGET")
    return _parse_size(text, "GPUCLUSTER_MEMORY_BUDGET") if text else None


def _parse_size(size: object, name: str) -> int:
    value = float(size) if isinstance(size, Real) and not isinstance(size, bool) else 0.0
    pattern = rf"(\d+\.?\d*(?:E\d+)?) *(?:([{_SIZE_PREFIXES}])(I?))?B?"
    if isinstance(size, str) and (match := re.fullmatch(pattern, size.strip().upper())):
        power = _SIZE_PREFIXES.index(match[2]) + 1 if match[2] else 0
        value = float(match[1]) * (1024 if match[3] else 1000) ** power
    if not 1024 <= value < 2**63:
        raise ValueError(
            f"{name} must be a number of bytes >= 1024, or a size such as '4 GB'; got {size!r}."
        )
    return int(value)


def format_size(n_bytes: float) -> str:
    power = min(max(int(n_bytes).bit_length() - 1, 10) // 10, 3)
    return f"{n_bytes / 1024**power:,.1f} {_SIZE_PREFIXES[power - 1]}iB"


def get_available_host_memory(with_swap: bool) -> int:
    import psutil

    available_bytes = psutil.virtual_memory().available
    if with_swap:
        with suppress(RuntimeError, OSError):  # Windows with its performance counters disabled
            available_bytes += psutil.swap_memory().free
    return max(
        0, min(available_bytes, _get_cgroup_available_bytes(), _get_rlimit_available_bytes())
    )


def _get_cgroup_available_bytes(root: Path = Path("/")) -> int:
    """Return the bytes available under this process's cgroup limits, as set by Docker or Slurm.

    psutil reports only the host's memory. As in psutil, the page cache counts as available.
    """
    available_bytes = _NO_LIMIT
    cgroup_lines = []
    with suppress(OSError):
        cgroup_lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in cgroup_lines):
        if controllers in _CGROUP_FILES:
            mount, limit_file, counters = _CGROUP_FILES[controllers]
            cgroup_path = Path(path.lstrip("/"))
            for ancestor in (cgroup_path, *cgroup_path.parents):
                directory = root / "sys/fs/cgroup" / mount / ancestor
                with suppress(OSError, ValueError):  # the cgroup is not mounted or has no limit
                    limit = int((directory / limit_file).read_text())
                    stat_lines = (directory / "memory.stat").read_text().splitlines()
                    usage = dict(map(str.split, stat_lines))
                    used_bytes = sum(int(usage.get(name, 0)) for name in counters)
                    available_bytes = min(available_bytes, limit - used_bytes)
    return available_bytes


def _get_rlimit_available_bytes() -> int:
    """Return the bytes available under `ulimit -v` and `ulimit -d`, where supported."""
    import psutil

    process = psutil.Process()
    available_bytes = _NO_LIMIT
    if hasattr(process, "rlimit"):
        usage = process.memory_info()
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                available_bytes = min(available_bytes, limit - used_bytes)
    return available_bytes


def check_allocation_size(n_bytes: int, available_bytes: int, operation: str, device: str) -> None:
    if n_bytes > available_bytes:
        raise MemoryError(
            f"{operation} needs {format_size(n_bytes)}, but {format_size(available_bytes)} "
            f"are free on {device}."
        )
