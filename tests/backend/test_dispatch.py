"""The device that `device="auto"` selects for each entry point."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import gpucluster as gc
from gpucluster import dispatch, workloads
from tests.support.entry_points import ENTRY_POINTS, X, record_backends
from tests.support.processes import make_environment

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def default_device(device, monkeypatch):
    monkeypatch.delenv("GPUCLUSTER_DEVICE")
    gc.backend.devices._auto_uses_cuda.cache_clear()
    yield
    gc.backend.devices._auto_uses_cuda.cache_clear()


def make_placeholder(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def set_threshold(monkeypatch, work):
    monkeypatch.setattr(dispatch, "MIN_GPU_WORK", work)
    monkeypatch.setattr(dispatch, "WORK_PER_TRANSFERRED_BYTE", 0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "model",
    [gc.KMeans(64), gc.DBSCAN(), gc.HDBSCAN(), gc.AgglomerativeClustering(), gc.MeanShift()],
    ids=repr,
)
@pytest.mark.parametrize("feature_count", [2, 32, 768])
def test_only_large_fits_select_gpu(model, feature_count):
    assert not dispatch.is_gpu_faster(model._estimate_fit(make_placeholder(150, feature_count)))
    assert dispatch.is_gpu_faster(model._estimate_fit(make_placeholder(10**6, feature_count)))


@pytest.mark.cpu_only
def test_transfer_bound_calls_select_cpu_at_any_size():
    rows = make_placeholder(10**8, 64)
    for workload in (
        workloads.estimate_scan("scores", rows),
        workloads.estimate_scan("labels", rows[:, 0], rows[:, 0]),
        workloads.estimate_pairs("distances", rows, rows[:4]),
        workloads.estimate_distance_matrix(rows[:50_000, :2]),
        gc.DBSCAN(metric="precomputed")._estimate_fit(make_placeholder(10**5, 10**5)),
        gc.DBSCAN(metric="jaccard")._estimate_fit(rows),
        gc.metrics.Silhouette(sample_size=1000)._estimate_workload(rows),
    ):
        assert not dispatch.is_gpu_faster(workload)


@pytest.mark.cpu_only
def test_sparse_work_estimate_counts_stored_values():
    rows = sparse.eye_array(200, 10**7, format="csr")
    assert not dispatch.is_gpu_faster(gc.KMeans()._estimate_fit(rows))


@pytest.mark.cpu_only
@pytest.mark.parametrize("data", [None, "text", 3.0, [], [[]], [[1], [1, 2]], {}, np.zeros(())])
def test_invalid_input_raises_same_error_as_cpu(data):
    for model in gc.KMeans(), gc.DBSCAN(), gc.FeatureAgglomeration(), gc.VectorQuantizer():
        with pytest.raises((TypeError, ValueError)) as expected:
            model.set_params(device="cpu").fit(data)
        with pytest.raises(expected.type) as actual:
            model.set_params(device="auto").fit(data)
        assert str(actual.value) == str(expected.value)


@pytest.mark.cpu_only
def test_small_jobs_do_not_import_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("import os; os._exit(7)")
    np.save(tmp_path / "rows.npy", X)
    program = """
import gpucluster.cli
from gpucluster.backend import devices
from tests.support import entry_points
devices.has_nvidia_driver = lambda: True
for call in entry_points.ENTRY_POINTS.values():
    call(entry_points.X)
assert gpucluster.cli.main(["fit", "kmeans", "rows.npy", "-k", "2"]) == 0
"""
    command = [sys.executable, "-c", program]
    environment = make_environment(tmp_path, *sys.path, MPLBACKEND="Agg")
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "device:   cpu" in result.stdout


@pytest.mark.cuda_path
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_call_above_threshold_runs_on_gpu(name, monkeypatch):
    set_threshold(monkeypatch, -1)
    backend_names = record_backends(monkeypatch)
    ENTRY_POINTS[name](X)
    assert set(backend_names) == {"cuda:0"}


@pytest.mark.cuda_path
def test_small_device_input_stays_on_its_gpu(device, monkeypatch):
    import cupy

    if device == "emulator":
        monkeypatch.setattr("tests.emulator.devices.DEVICE_COUNT", 2)
    index = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(index):
        rows = cupy.asarray(X)
    model = gc.KMeans(2, random_state=0).fit(rows)
    assert model.device_ == f"cuda:{index}"
    assert model.labels_.device.id == index
    backend_names = record_backends(monkeypatch)
    model.predict(X)  # the centers are device input too
    gc.metrics.adjusted_rand_score(model.labels_.get(), model.labels_)
    assert backend_names == [f"cuda:{index}"] * 2


@pytest.mark.cuda_path
def test_each_model_call_is_dispatched_by_its_input(monkeypatch):
    set_threshold(monkeypatch, 2 * 10**4)
    many_rows = np.tile(X, (4, 1))
    options = {"n_clusters": 2, "random_state": 0}
    model = gc.MiniBatchKMeans(**options)
    expected = gc.MiniBatchKMeans(**options, device="cpu")
    for rows, expected_device in (X[:9], "cpu"), (many_rows, "cuda:0"), (X[:9], "cpu"):
        assert model.partial_fit(rows).device_ == expected_device
        assert_array_equal(model.cluster_centers_, expected.partial_fit(rows).cluster_centers_)
    expected_labels = expected.predict(many_rows)
    backend_names = record_backends(monkeypatch)
    assert_array_equal(model.predict(many_rows), expected_labels)
    assert_array_equal(model.predict(X[:1]), expected_labels[:1])
    assert backend_names == ["cuda:0", "cpu"]


@pytest.mark.cuda_path
def test_choose_k_runs_all_fits_on_one_device(monkeypatch):
    set_threshold(monkeypatch, gc.KMeans(3)._estimate_fit(X).work)
    assert gc.KMeans(3).fit(X).device_ == "cpu"
    backend_names = record_backends(monkeypatch)
    choice = gc.choose_k(X, iter([2, 3]), verbose=0)
    assert set(backend_names) == {"cuda:0"}
    assert choice.estimator.device is None


@pytest.mark.cuda_path
def test_dask_dispatch_uses_total_array_size(monkeypatch):
    dask_array = pytest.importorskip("dask.array")
    rows = dask_array.from_array(X, chunks=(10, -1))
    model = gc.KMeans(2, max_iter=2, random_state=0)
    assert model.fit(rows).device_ == "cpu"
    set_threshold(monkeypatch, model._estimate_fit(X).work - 1)
    assert model.fit(rows).device_ == "cuda:0"
