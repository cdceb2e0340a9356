"""Device arrays as input and output, several GPUs, and the launcher's argument checks."""

import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from gpucluster import CudaUnavailableError, KMeans, MiniBatchKMeans, cluster
from gpucluster.backend import get_backend
from gpucluster.backend.interop import read_matrix, to_numpy
from gpucluster.backend.metric import parse_metric
from gpucluster.backend.packing import L2_EXPANDED_16BIT
from gpucluster.backend.points import Points
from gpucluster.cluster import kmeans_plusplus
from gpucluster.metrics import pairwise_distances, pairwise_distances_argmin_min
from tests.support.datasets import make_data
from tests.support.neighbors import (
    SEARCH_ASSERTIONS,
    assert_enclosed_node_is_linked,
    assert_search_correct_in_many_launches,
)

pytestmark = pytest.mark.cuda_path

X = make_data("normal", 150, 20, np.float32)


@pytest.fixture
def cupy(device):
    import cupy

    return cupy


@pytest.mark.parametrize("estimator_class", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("device_name", ["cuda", "cpu"])
@pytest.mark.parametrize("input_format", ["plain", "fortran", "strided", "uint16", "sparse"])
def test_device_input_returns_device_output(cupy, input_format, device_name, estimator_class):
    host = (np.abs(X) * 100).astype(np.uint16) if input_format == "uint16" else X
    data = cupy.asarray(np.asfortranarray(host) if input_format == "fortran" else host)
    if input_format == "strided":
        host = host[::2, 1:]
        data = data[::2, 1:]
    if input_format == "sparse":
        from cupyx.scipy.sparse import csr_matrix

        host = sparse.csr_matrix(np.maximum(X, 0))
        data = csr_matrix(host)
    weights = np.arange(host.shape[0]) % 3
    model = estimator_class(4, max_iter=3, random_state=0, device=device_name)
    expected = model.fit(host, sample_weight=weights).labels_
    model.fit(data, sample_weight=cupy.asarray(weights))
    for result in model.cluster_centers_, model.labels_, model.transform(data):
        assert isinstance(result, cupy.ndarray)
    assert_array_equal(model.predict(data).get(), expected)
    assert_array_equal(model.predict(host), expected)
    assert model.score(data, sample_weight=weights) == -model.inertia_


def test_functions_return_device_arrays(cupy):
    data = cupy.asarray(X)
    results = *kmeans_plusplus(data, 3), *pairwise_distances_argmin_min(data, X[:5])
    results += (pairwise_distances(data.reshape(5, 30, 20)),)
    assert all(isinstance(result, cupy.ndarray) for result in results)
    assert_array_equal(data.get(), X)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_tensors_are_not_upcast(device, dtype, metric):
    torch = pytest.importorskip("torch")

    class EmulatedCudaTensor(torch.Tensor):
        is_cuda = True

    host = torch.tensor(X, dtype=getattr(torch, dtype))
    data = host.cuda() if device == "cuda" else host.as_subclass(EmulatedCudaTensor)
    backend = get_backend(None)
    points = Points(backend, read_matrix(data, backend), parse_metric(metric))
    assert points.matrix.itemsize == points.packed.words.itemsize == 2
    model, expected = (
        KMeans(4, metric=metric, random_state=0, device=device_name).fit(rows)
        for device_name, rows in (("cuda", data), ("cpu", host.float().numpy()))
    )
    assert model.labels_.device == data.device
    assert_array_equal(model.cluster_centers_.cpu().numpy(), expected.cluster_centers_)
    assert_array_equal(model.predict(data).cpu().numpy(), expected.labels_)


def test_gpu_model_unpickles_and_predicts_without_cupy(cupy):
    model = KMeans(3, init=cupy.asarray(X[:3]), device="cuda").fit(cupy.asarray(X))
    program = (
        "import pickle, sys; sys.modules['cupy'] = None\n"
        "model, X = pickle.load(sys.stdin.buffer); print(*model.predict(X))"
    )
    process = subprocess.run(
        [sys.executable, "-c", program],
        input=pickle.dumps((model, X)),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
    )
    assert list(map(int, process.stdout.split())) == model.labels_.get().tolist()
    assert b"runs on cpu" in process.stderr


def test_device_is_selected_by_index():
    assert KMeans(2, device="cuda:0").fit(X).device_ == "cuda:0"
    with pytest.raises(CudaUnavailableError, match=r"GPU\(s\) found"):
        KMeans(2, device="cuda:99").fit(X)


@pytest.fixture
def two_gpus(cupy, device, monkeypatch):
    if device == "emulator":
        monkeypatch.setattr("tests.emulator.devices.DEVICE_COUNT", 2)
    elif cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")


ESTIMATORS = [name for name in cluster.__all__ if hasattr(getattr(cluster, name), "fit")]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_fit_on_non_current_device_matches_device_zero(cupy, two_gpus, name):
    def fit_and_predict(rows, device_name):
        model = getattr(cluster, name)(device=device_name)
        if "random_state" in model.get_params():
            model.set_params(random_state=0)
        labels = model.fit(rows).labels_
        return map(to_numpy, (labels, model.predict(rows) if hasattr(model, "predict") else labels))

    rows = X[:60, :3]
    for actual, expected in zip(
        fit_and_predict(rows, "cuda:1"), fit_and_predict(rows, "cuda:0"), strict=True
    ):
        assert_array_equal(actual, expected)
    assert cupy.cuda.runtime.getDevice() == 0


@pytest.mark.parametrize("device_name", ["cuda:0", "cpu"])
@pytest.mark.parametrize("input_format", ["integers", "sparse"])
def test_input_on_other_device_matches_host_input(cupy, two_gpus, input_format, device_name):
    from cupyx.scipy.sparse import csr_matrix

    host = np.rint(X * 9).astype(np.int32)
    with cupy.cuda.Device(1):
        rows = (
            cupy.asarray(host) + 0
            if input_format == "integers"
            else csr_matrix(sparse.csr_matrix(X))
        )
        weights = cupy.arange(len(X)) + 1
    model = KMeans(3, max_iter=2, random_state=0, device="cuda:0")
    expected = model.fit(
        host if input_format == "integers" else X, sample_weight=weights.get()
    ).labels_
    with cupy.cuda.Device(1):
        weights += 0  # enqueues work on device 1
    actual = model.set_params(device=device_name).fit(rows, sample_weight=weights).labels_
    assert_array_equal(actual.get(), expected)


def test_copy_from_other_device_synchronizes_source(cupy, two_gpus):
    with cupy.cuda.Device(1):
        rows = (cupy.asarray(X) * 2)[::2]
    copy = get_backend("cuda:0").to_device(rows)
    assert copy.device.id == 0
    assert_array_equal(copy.get(), X[::2] * 2)


def test_tensor_core_check_passes():
    backend = get_backend(None)
    points = Points(backend, backend.to_device(X), parse_metric("euclidean"))
    assert backend.distance.select_approx_distance_op(points) == L2_EXPANDED_16BIT


def test_kmeans_does_not_call_cpu_backend():
    modules = set()

    def record_module(frame, event, argument):
        modules.add(frame.f_globals.get("__name__"))

    sys.setprofile(record_module)
    try:
        for metric in "euclidean", "manhattan", "cosine":
            for data in X, sparse.csr_array(X):
                KMeans(3, metric=metric, max_iter=2).fit_transform(data)
                MiniBatchKMeans(3, metric=metric).partial_fit(data).predict(data)
    finally:
        sys.setprofile(None)
    assert "gpucluster.backend.cuda.launch" in modules
    cpu_packages = "gpucluster.backend.cpu", "gpucluster.backend.jit"
    assert not [name for name in modules if str(name).startswith(cpu_packages)]


def test_fit_releases_scratch_memory(cupy, device):
    def get_used_bytes():
        if device == "cuda":
            return cupy.get_default_memory_pool().used_bytes()
        return sum(item.nbytes for item in gc.get_objects() if type(item) is cupy.ndarray)

    data = make_data("normal", 100_000 if device == "cuda" else 2000, 20)
    for estimator_class in KMeans, MiniBatchKMeans:
        estimator_class(3, max_iter=1).fit(X)
        gc.collect()
        gc.disable()  # a reference cycle would hold device memory until a later collection
        try:
            before = get_used_bytes()
            estimator_class(3, max_iter=2).fit(data)
            assert get_used_bytes() <= before
        finally:
            gc.enable()


@pytest.mark.parametrize(
    "change, error",
    [
        (lambda args, cupy: args[:-1], "takes 5 arguments"),
        (lambda args, cupy: [np.ones(4), *args[1:]], "values of compute_partial_sums"),
        (lambda args, cupy: [cupy.ones(4, np.float32), *args[1:]], "CuPy double array"),
        (lambda args, cupy: [cupy.ones(8)[::2], *args[1:]], "C-ordered"),
        (lambda args, cupy: [*args[:2], 4.5, *args[3:]], "integer"),
        (lambda args, cupy: [*args[:2], 2**63, *args[3:]], "range|too large"),
    ],
)
def test_invalid_kernel_argument_raises(cupy, change, error):
    from gpucluster.backend.cuda.launch import get_kernel

    args = [cupy.ones(4), None, 4, 8, cupy.zeros(8)]
    get_kernel("compute_partial_sums")(8, *args)
    assert args[-1].get().sum() == 4
    with pytest.raises(Exception, match=error):
        get_kernel("compute_partial_sums")(8, *change(args, cupy))


@pytest.mark.kernels
@pytest.mark.parametrize("assertion_name", SEARCH_ASSERTIONS)
def test_search_in_many_launches_matches_reference(assertion_name):
    assert_search_correct_in_many_launches(assertion_name)


def test_single_component_node_inside_radius_is_connected():
    assert_enclosed_node_is_linked()
