"""Running Python programs in child processes."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

MEMORY_LIMIT_BYTES = 3 * 2**30
TIMEOUT_SECONDS = 120
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def get_resident_bytes(pid):
    """Return the peak resident size of process `pid`, or 0 if it has exited."""
    try:
        with open(f"/proc/{pid}/status") as status:
            rows = [row.split() for row in status if row.startswith(("VmHWM", "VmRSS"))]
    except OSError:
        return 0
    return max((int(row[1]) * 1024 for row in rows), default=0)


def run_with_memory_limit(directory, body, n_threads=None, **arrays):
    """Run `body` in a new interpreter, with `arrays` as variables; return its `out` dict.

    The limit is on resident memory, since GPU drivers reserve far more address
    space than they use. The timeout only catches hangs.
    """
    if not os.path.exists("/proc/self/status"):
        pytest.skip("the memory limit needs /proc")
    env = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path))
    script = ["import os, sys"]
    if n_threads is not None:
        env.update(dict.fromkeys(THREAD_VARIABLES, str(n_threads)))
        script.append(f"os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{n_threads}])")
    script += [
        "import numpy as np",
        "from gpucluster import cluster, metrics",
        "globals().update(np.load(sys.argv[1]))",
        textwrap.dedent(body),
        "np.savez(sys.argv[2], **out)",
    ]
    source = directory / "in.npz"
    result = directory / "out.npz"
    log = directory / "log.txt"
    np.savez(source, **arrays)
    with open(log, "w") as log_file:
        command = [sys.executable, "-c", "\n".join(script), str(source), str(result)]
        child = subprocess.Popen(command, env=env, stdout=log_file, stderr=log_file)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while child.poll() is None:
                assert get_resident_bytes(child.pid) <= MEMORY_LIMIT_BYTES, "used more than 3 GB"
                assert time.monotonic() < deadline, f"still running after {TIMEOUT_SECONDS} s"
                time.sleep(0.02)
        finally:
            child.kill()
            child.wait()
    assert child.returncode == 0, log.read_text()[-2000:]
    with np.load(result) as saved:
        return dict(saved)


REPOSITORY_ROOT = Path(__file__).parents[2]


def make_environment(*paths, **variables):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths or sys.path)), **variables}


def run_python(*args, env=None, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, env=env or make_environment(), text=True, capture_output=True, **options
    )
