"""Input from other libraries: DLPack arrays such as JAX's, cuDF objects, and Apple MPS tensors."""

import importlib
import pickle
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpucluster as gc
from gpucluster import metrics, workloads
from gpucluster.backend.interop import to_numpy
from tests.support.entry_points import ENTRY_POINTS, LABELS, X

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

COLUMNS = ["x", "y", "z"]


class DLPackArray:
    """Has the DLPack protocol and no other array attribute."""

    def __init__(self, array, device_type):
        self._array = array
        self._device_type = device_type
        self.is_cuda = device_type == 2  # the CuPy mock reads this

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device_type, 0


class MockCudfObject:
    """cuDF's public conversions, over a pandas object. As in cuDF, `__array__` raises."""

    def __init__(self, *arguments, **options):
        self._data = getattr(pd, type(self).__name__)(*arguments, **options)

    def __getattr__(self, name):
        if name in ("shape", "ndim", "dtype", "dtypes", "columns"):
            return getattr(self._data, name)
        raise AttributeError(name)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed")

    def head(self, row_count):
        return type(self)(self._data.head(row_count))

    def isna(self):
        return type(self)(self._data.isna())

    def to_pandas(self):
        return self._data.copy()

    def to_cupy(self):
        import cupy

        assert not self._data.isna().to_numpy().any(), "cuDF's result depends on its version"
        return cupy.asarray(np.asfortranarray(self._data.to_numpy()))


@pytest.fixture
def cudf(device, monkeypatch):
    """The real library where it can run, and otherwise a mock."""
    if device == "cuda":
        with suppress(ImportError):
            return importlib.import_module("cudf")
    names = "DataFrame", "Series", "Index"
    module = SimpleNamespace(**{name: type(name, (MockCudfObject,), {}) for name in names})
    monkeypatch.setitem(sys.modules, "cudf", module)
    return module


@pytest.fixture
def jax(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


def convert_to_jax(jax, device, array):
    try:
        target = jax.devices("gpu" if device == "cuda" else "cpu")[0]
    except RuntimeError:
        pytest.skip("JAX has no GPU support")
    return jax.device_put(array, target)


def convert_to_dlpack(device, array):
    if device == "cpu":
        return DLPackArray(array, 1)
    import cupy

    return DLPackArray(cupy.asarray(array), 2)


def assert_results_equal(actual, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_results_equal(*pair)
    else:
        assert_array_equal(to_numpy(actual), expected)


def assert_labels_and_weights_work(convert):
    weights = np.arange(len(X), dtype=np.float32) % 3
    for model in gc.KMeans(2, random_state=0), gc.DBSCAN(1.5):
        expected = model.fit_predict(X, sample_weight=weights)
        assert_array_equal(model.fit_predict(X, sample_weight=convert(weights)), expected)
    assert metrics.silhouette_score(X, convert(LABELS)) == metrics.silhouette_score(X, LABELS)
    assert metrics.adjusted_rand_score(convert(LABELS), convert(1 - LABELS)) == 1


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_dlpack_input_matches_numpy_input(device, name):
    assert_results_equal(ENTRY_POINTS[name](convert_to_dlpack(device, X)), ENTRY_POINTS[name](X))


def test_dlpack_labels_and_weights(device):
    assert_labels_and_weights_work(lambda array: convert_to_dlpack(device, array))


def test_dlpack_input_has_size_and_device(device):
    rows = convert_to_dlpack(device, X)
    assert workloads.get_size(rows) == workloads.get_size(X)
    model = gc.KMeans(2, device="auto").fit(rows)
    assert model.device_ == ("cpu" if device == "cpu" else "cuda:0")
    assert isinstance(model.labels_, np.ndarray) == (device == "cpu")


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_sharded", [True, False])
def test_gpu_array_that_cupy_cannot_wrap_is_copied_to_host(monkeypatch, is_sharded):
    class GpuArray(DLPackArray):
        def __array__(self, dtype=None, copy=None):
            return self._array

        def __dlpack_device__(self):
            if is_sharded:
                raise BufferError("__dlpack__ only supported for unsharded arrays.")
            return super().__dlpack_device__()

    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_array_equal(gc.DBSCAN().fit_predict(GpuArray(X, 2)), gc.DBSCAN().fit_predict(X))


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_jax_input_matches_numpy_input(jax, device, name):
    assert_results_equal(ENTRY_POINTS[name](convert_to_jax(jax, device, X)), ENTRY_POINTS[name](X))


def test_jax_labels_and_weights(jax, device):
    assert_labels_and_weights_work(lambda array: convert_to_jax(jax, device, array))


def test_jax_bfloat16_is_read_as_float32(jax, device):
    rows = convert_to_jax(jax, device, X).astype("bfloat16")
    actual = gc.KMeans(2, random_state=0, device="auto").fit(rows)
    expected = gc.KMeans(2, random_state=0).fit(np.asarray(rows, np.float32))
    assert actual.device_ == ("cuda:0" if device == "cuda" else "cpu")
    assert_array_equal(to_numpy(actual.cluster_centers_), expected.cluster_centers_, strict=True)


@pytest.mark.cuda_path
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_cudf_frame_matches_numpy_input(cudf, name):
    frame = cudf.DataFrame(X, columns=COLUMNS)
    assert_results_equal(ENTRY_POINTS[name](frame), ENTRY_POINTS[name](X))


@pytest.mark.cuda_path
@pytest.mark.parametrize("requested_device", ["auto", "cpu"])
def test_cudf_frame_gives_feature_names_and_device_results(cudf, requested_device):
    import cupy

    frame = cudf.DataFrame(X, columns=COLUMNS)
    model = gc.FeatureAgglomeration(3, device=requested_device).fit(frame)
    assert model.device_ == ("cpu" if requested_device == "cpu" else "cuda:0")
    assert isinstance(model.inverse_transform(frame), cupy.ndarray)
    assert pickle.loads(pickle.dumps(model)).feature_names_in_.tolist() == COLUMNS
    with pytest.raises(ValueError, match="feature names"):
        model.transform(cudf.DataFrame(X, columns=COLUMNS[::-1]))


@pytest.mark.cuda_path
def test_cudf_labels_and_weights(cudf):
    assert_labels_and_weights_work(cudf.Series)
    names = np.array(["a", "b"])[LABELS].tolist()
    for labels in cudf.Series(names), cudf.Series(names, dtype="category"):
        assert metrics.cluster.Contingency(labels, LABELS).classes.tolist() == ["a", "b"]


@pytest.mark.cuda_path
def test_cudf_nulls_are_missing_values(cudf):
    frame = cudf.DataFrame({"x": [1.0, None, 3.0], "y": [1, 2, 3]})
    with pytest.raises(ValueError, match="contains NaN"):
        gc.KMeans(2).fit(frame)
    for labels in [1, None, 2], ["a", None, "b"]:
        with pytest.raises(ValueError, match="missing value"):
            metrics.rand_score(cudf.Series(labels), [0, 1, 1])


@pytest.fixture
def convert_to_mps(monkeypatch):
    """Real MPS tensors on a Mac, and elsewhere a mock that rejects float64 as they do."""
    torch = pytest.importorskip("torch")
    if not torch.backends.mps.is_available():

        class MpsTensor(torch.Tensor):
            device = torch.device("mps")

            def cpu(self):
                return self.as_subclass(torch.Tensor)

        def move_tensor(tensor, target):
            if target.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return tensor.as_subclass(MpsTensor if target.type == "mps" else torch.Tensor)

        monkeypatch.setattr(torch.Tensor, "to", move_tensor)
    return lambda array: torch.from_numpy(array).to(torch.device("mps"))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("model", "attribute", "rows"),
    [
        (gc.HDBSCAN(), "probabilities_", X),
        (gc.AgglomerativeClustering(compute_distances=True), "distances_", X),
        (gc.KMeans(2, random_state=0), "cluster_centers_", (10 * X).astype(np.int32)),
    ],
)
def test_float64_results_are_float32_on_mps(convert_to_mps, model, attribute, rows):
    expected = getattr(model.fit(rows), attribute)
    actual = getattr(model.fit(convert_to_mps(rows)), attribute)
    assert expected.dtype == np.float64
    assert actual.device.type == "mps"
    assert_array_equal(to_numpy(actual), expected.astype(np.float32), strict=True)
