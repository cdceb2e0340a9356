"""A process that is forked after CUDA was initialized, by gpucluster or by another library."""

import ctypes
import multiprocessing
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gpucluster import CudaUnavailableError, KMeans
from gpucluster.backend import devices
from tests.support.forked_child import fit_on_each_device
from tests.support.processes import make_environment

pytestmark = [
    pytest.mark.cuda_path,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]

MOCK_DRIVER_SOURCE = """
static bool is_initialized;
extern "C" int cuInit(unsigned) { is_initialized = true; return 0; }
extern "C" int cuDeviceGetCount(int* count) { *count = 1; return is_initialized ? 0 : 3; }
"""

# The child prints the device of a job above the threshold, and the outcome of device="cuda".
FORKING_PROGRAM = """
import os, numpy as np
{before_fork}
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
from tests.support.forked_child import fit_on_each_device
print(*fit_on_each_device(), sep="\\n", flush=True)
os._exit(0)
"""


def run_in_forked_child(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(300)


def assert_only_cpu_works(outcomes):
    assert outcomes[0] == "cpu"
    assert "device='cuda' cannot be used" in outcomes[1]
    assert "forked" in outcomes[1]
    assert "'spawn'" in outcomes[1]


@pytest.fixture
def uninitialized_cuda(monkeypatch):
    """Reset `devices` to its state before the first query for a GPU."""
    monkeypatch.setattr(devices, "_cuda_process_id", None)
    caches = devices.get_cuda_unavailable_reason, devices._auto_uses_cuda
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_child_uses_cpu_after_gpu_fit(uninitialized_cuda):
    rows = [[0.0], [1.0], [5.0]]
    assert devices.get_backend("auto").name == "cuda:0"
    model = KMeans(2, device="cuda").fit(rows)
    assert_only_cpu_works(run_in_forked_child(fit_on_each_device))
    with pytest.raises(CudaUnavailableError, match="forked"):
        run_in_forked_child(model.predict, rows)
    assert model.fit(rows).device_ == "cuda:0"


@pytest.mark.emulator_only
def test_child_uses_gpu_until_driver_is_initialized(uninitialized_cuda, monkeypatch, tmp_path):
    library_path = str(tmp_path / "driver.so")
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library_path]
    subprocess.run(command, input=MOCK_DRIVER_SOURCE, text=True, check=True)
    monkeypatch.setattr(devices, "_DRIVER_LIBRARY", library_path)
    driver = ctypes.CDLL(library_path)
    assert run_in_forked_child(fit_on_each_device) == ["cuda:0", "cuda:0"]
    driver.cuInit(0)
    assert_only_cpu_works(run_in_forked_child(fit_on_each_device))


def test_fork_recorded_only_by_torch_is_detected(uninitialized_cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(_is_in_bad_fork=lambda: True))
    assert devices.get_cuda_unavailable_reason() == devices.FORK_ERROR_MESSAGE


@pytest.mark.large
@pytest.mark.parametrize("imports_first", [True, False])
@pytest.mark.parametrize(
    "initialization",
    ["import torch; torch.zeros(1).cuda()", "import cupy; cupy.zeros(1).get()"],
    ids=["torch", "cupy"],
)
def test_child_uses_cpu_after_other_library_used_gpu(initialization, imports_first):
    if "torch" in initialization and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("torch has no CUDA support")
    before_fork = "import gpucluster.backend\n" * imports_first + initialization
    assert_only_cpu_works(run_forking_program(before_fork))


@pytest.mark.large
def test_child_can_use_gpu_after_small_job():
    before_fork = "import gpucluster; gpucluster.KMeans(2, device='auto').fit(np.eye(3))"
    assert run_forking_program(before_fork) == ["cuda:0", "cuda:0"]


def run_forking_program(before_fork):
    command = [sys.executable, "-c", FORKING_PROGRAM.format(before_fork=before_fork)]
    return subprocess.check_output(
        command, env=make_environment(), text=True, timeout=300
    ).splitlines()
