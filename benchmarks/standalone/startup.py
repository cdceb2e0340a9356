"""The time of a fit in a new interpreter, with and without compiled kernels on disk."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness.checks import verify_kmeans_fits
from benchmarks.harness.model import Case, Implementation, Inputs, Output, Suite

COLD_CACHE = "first process"
WARM_CACHE = "later process"

_PROGRAM = """
import pickle, sys, time
import numba, numpy, scipy.sparse, sklearn.base, sklearn.utils.validation
X, k = pickle.load(sys.stdin.buffer)
began = time.perf_counter()
from gpucluster import KMeans
model = KMeans(k, random_state=0, device="cpu").fit(X)
seconds = time.perf_counter() - began
fits = [(model.cluster_centers_, model.labels_)]
pickle.dump({"fits": fits, "seconds": seconds}, sys.stdout.buffer)
"""


def prepare_subprocess_fit(case: Case, inputs: Inputs) -> Callable[[], Output]:
    """`COLD_CACHE` times the whole process; `WARM_CACHE` excludes importing the dependencies."""

    def run_algorithm(**variables: str) -> Output:
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
        payload = pickle.dumps((inputs.X, case.k))
        return pickle.loads(
            subprocess.check_output([sys.executable, "-c", _PROGRAM], input=payload, env=env)
        )

    def run_with_empty_cache() -> Output:
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            output = run_algorithm(NUMBA_CACHE_DIR=str(Path(directory, "kernels")))
            return {**output, "seconds": time.perf_counter() - start_time}

    return (
        run_with_empty_cache
        if case.call == COLD_CACHE and case != case.make_warm_up_case()
        else run_algorithm
    )


SUITES = [
    Suite(
        "startup",
        "Import and fit in a new process",
        [
            Case("photo", 60_000, 27, 16, call=WARM_CACHE, max_seconds=1),
            Case("photo", 60_000, 27, 16, call=COLD_CACHE, max_seconds=10),
        ],
        [Implementation("gpucluster", prepare_subprocess_fit)],
        verify_kmeans_fits,
    ),
]
