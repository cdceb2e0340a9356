"""The scikit-learn API and the supported array types of `DBSCAN` and `MeanShift`."""

import gc
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone

from gpucluster import DBSCAN, MeanShift, kneighbors
from gpucluster.cluster import estimate_bandwidth, get_bin_seeds
from tests.support.datasets import make_data

X = make_data("normal", 60, 2, np.float32)

each_model = pytest.mark.parametrize(
    "model", [DBSCAN(0.4), MeanShift(bandwidth=0.8, max_iter=2)], ids=["DBSCAN", "MeanShift"]
)


@each_model
def test_data_frames_lists_and_views_match_arrays(model):
    model = clone(model)
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "b"])
    labels = model.fit_predict(X)
    view = np.asfortranarray(X)
    view.setflags(write=False)
    for data in X.tolist(), view, frame:
        assert_array_equal(model.fit_predict(data), labels)
    assert_array_equal(model.predict(frame), labels)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["b", "a"]])


@each_model
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensor_input_gives_tensor_output(model, dtype, device):
    torch = pytest.importorskip("torch")

    class EmulatedCudaTensor(torch.Tensor):
        is_cuda = True

    host = torch.tensor(X, dtype=getattr(torch, dtype))
    data = {"cpu": host.cpu, "cuda": host.cuda}.get(
        device, lambda: host.as_subclass(EmulatedCudaTensor)
    )()
    labels = clone(model).fit_predict(host.float().numpy())
    model = clone(model).fit(data)
    assert model.labels_.device == data.device
    assert_array_equal(model.labels_.cpu().numpy(), labels)
    assert_array_equal(model.predict(data).cpu().numpy(), labels)


@each_model
@pytest.mark.cuda_path
def test_device_arrays_stay_on_device_until_pickled(model):
    import cupy

    data = cupy.asarray(X)
    labels = clone(model).set_params(device="cpu").fit_predict(X)
    model = clone(model).fit(data)
    results = model.labels_, model.predict(data), get_bin_seeds(data, 1.0), *kneighbors(data)
    assert all(isinstance(result, cupy.ndarray) for result in results)
    assert_array_equal(results[0].get(), labels)
    assert_array_equal(data.get(), X)
    unpickled = pickle.loads(pickle.dumps(model)).set_params(device="cpu")
    assert_array_equal(unpickled.predict(X), labels)


@pytest.mark.cuda_path
def test_sparse_device_input_matches_dense():
    from cupyx.scipy.sparse import csr_matrix

    data = csr_matrix(sparse.csr_matrix(X))
    model = DBSCAN(0.4).fit(data)
    assert_array_equal(model.predict(data).get(), DBSCAN(0.4).fit_predict(X))


@pytest.mark.cuda_path
def test_cuda_path_calls_no_cpu_backend_code():
    modules = set()
    sys.setprofile(lambda frame, *event: modules.add(frame.f_globals.get("__name__")))
    try:
        for data in X, np.tile(X[:5], (30, 1)), sparse.csr_array(X):
            DBSCAN().fit(data).predict(data)
            kneighbors(data)
        MeanShift(bin_seeding=True, max_iter=1).fit(X)
    finally:
        sys.setprofile(None)
    assert "gpucluster.backend.cuda.launch" in modules
    assert not [
        name
        for name in modules
        if str(name).startswith(("gpucluster.backend.cpu", "gpucluster.backend.jit"))
    ]


@each_model
@pytest.mark.emulator_only
def test_fit_releases_device_workspace(model):
    import cupy

    def count_device_bytes():
        return sum(o.nbytes for o in gc.get_objects() if type(o) is cupy.ndarray)

    clone(model).fit(X)
    gc.collect()
    gc.disable()  # a reference cycle would retain device memory until the next collection
    try:
        initial_bytes = count_device_bytes()
        clone(model).fit(make_data("normal", 600, 2))
        assert count_device_bytes() <= initial_bytes
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "title, call",
    [
        ("DBSCAN", lambda **verbose: DBSCAN(**verbose).fit(X)),
        ("Mean shift", lambda **verbose: MeanShift(bandwidth=3, **verbose).fit(X)),
        ("Bandwidth", lambda **verbose: estimate_bandwidth(X, **verbose)),
        ("Neighbors", lambda **verbose: kneighbors(X, **verbose)),
    ],
)
def test_progress_bars_require_verbose(title, call, capsys):
    call()
    assert capsys.readouterr() == ("", "")
    call(verbose=1)
    assert f"{title}: 100%" in capsys.readouterr().err
