"""The CPU thread pool: thread count, concurrent fits, forks and `KeyboardInterrupt`."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpucluster
from gpucluster import KMeans
from tests.support.datasets import make_data
from tests.support.processes import make_environment, run_python


@pytest.fixture
def set_num_threads():
    yield gpucluster.set_num_threads
    gpucluster.set_num_threads(None)


def fit_centers(n_samples=60_000):
    X = make_data("normal", n_samples, 8, np.float32)
    return KMeans(20, max_iter=5, random_state=0).fit(X).cluster_centers_


@pytest.mark.cpu_only
def test_thread_count_precedence_is_setting_variable_core_count(set_num_threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert 1 <= gpucluster.get_num_threads() <= os.cpu_count()
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert gpucluster.get_num_threads() == 5
    set_num_threads(3)
    assert gpucluster.get_num_threads() == 3
    with pytest.raises(ValueError, match="positive integer"):
        set_num_threads(0)


@pytest.mark.cpu_only
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_one_usable_core_starts_no_thread():
    program = """
import os, threading
os.environ.pop("OMP_NUM_THREADS", None)
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
import numpy as np, gpucluster
gpucluster.KMeans(20, max_iter=3).fit(np.random.rand(100_000, 8).astype("float32"))
print(gpucluster.get_num_threads(), threading.active_count())
"""
    assert run_python("-c", program, check=True).stdout.split() == ["1", "1"]


def test_concurrent_fits_match_serial_fit(device):
    n_samples = 500 if device == "emulator" else 60_000
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(fit_centers, [n_samples] * 4):
            assert_array_equal(actual, fit_centers(n_samples))


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_forked_child_restarts_thread_pool(set_num_threads):
    set_num_threads(3)
    expected = fit_centers()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit_centers).get(120), expected)


@pytest.mark.cpu_only
def test_fit_runs_after_main_thread_exits():
    program = """
import threading, numpy as np, gpucluster
def fit_model():
    threading.main_thread().join()
    print(gpucluster.KMeans(20, max_iter=3).fit(np.random.rand(100_000, 8).astype("f")).n_iter_)
gpucluster.set_num_threads(3)
threading.Thread(target=fit_model).start()
"""
    result = run_python("-c", program)
    assert result.stdout == "3\n", result.stderr


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigint_stops_fit_and_leaves_model_unfitted():
    # Without SIGINT, this fit takes many minutes.
    program = """
import signal, threading, numpy as np, gpucluster
signal.signal(signal.SIGINT, signal.default_int_handler)
X = np.random.rand(400_000, 64).astype("float32")
gpucluster.KMeans(2, init=X[:2]).fit(X[:100])
model = gpucluster.KMeans(100_000, init=X[:100_000], tol=0)
threading.Timer(1, print, ["running"], {"flush": True}).start()
try:
    model.fit(X)
except KeyboardInterrupt:
    print("fitted" if hasattr(model, "labels_") else "stopped")
"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(
        command, env=make_environment(), stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0] == "stopped\n"
        finally:
            child.kill()
