"""Conversion of input arrays to device matrices, and of results to the input's array type."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from .devices import get_backend
from .matrix import BFLOAT16, Array, CsrMatrix, Matrix, upcast_half
from .protocols.backend import Backend

MAX_ROWS = 2**31 - 1024
"""Row and column indices are int32. Offsets are int64, so the element count has no such limit."""

_FLOAT_DTYPES = np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.float16)
# With a float dtype, these need no conversion.
_NATIVE_TYPES = np.ndarray, sparse.csr_matrix, sparse.csr_array
_DLPACK_CPU_TYPE = 1
_DLPACK_CUDA_TYPES = 2, 13  # device memory and managed memory
_device_cache: ContextVar[tuple[Any, Backend, Matrix] | None] = ContextVar(
    "device_cache", default=None
)


def is_tensor(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_device_sparse(data: Any) -> bool:
    module = sys.modules.get("cupyx.scipy.sparse")
    return module is not None and module.issparse(data)


def get_dask_meta(collection: Any, nonempty: bool = False) -> Any:
    """Return Dask's private `_meta`, which has a chunk's type, dtype and column names."""
    return collection._meta_nonempty if nonempty else collection._meta


def is_dask(data: Any) -> bool:
    dask = sys.modules.get("dask")
    return dask is not None and type(data) is not np.ndarray and dask.is_dask_collection(data)


def is_sparse(data: Any) -> bool:
    return sparse.issparse(data) or _is_device_sparse(data)


def is_cudf(data: Any) -> bool:
    cudf = sys.modules.get("cudf")
    return cudf is not None and isinstance(data, cudf.DataFrame | cudf.Series | cudf.Index)


def _is_cupy(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _has_cupy() -> bool:
    return sys.modules["cupy"] is not None if "cupy" in sys.modules else bool(find_spec("cupy"))


def _get_dlpack_gpu_index(data: Any) -> int | None:
    """Return `None` unless CuPy can share the array. Sharded arrays are copied via the host."""
    try:
        device_type, index = data.__dlpack_device__()
    except (BufferError, TypeError):  # JAX for several devices, and Arrow for text or nulls
        return None
    return int(index) if device_type in _DLPACK_CUDA_TYPES and _has_cupy() else None


def is_on_gpu(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return False
    if is_tensor(data):
        return data.is_cuda
    if _is_cupy(data) or is_cudf(data) or _is_device_sparse(data):
        return True
    if hasattr(data, "__dlpack_device__"):
        return _get_dlpack_gpu_index(data) is not None
    return hasattr(data, "__cuda_array_interface__")


def get_gpu_index(data: Any) -> int | None:
    """Return the index of the GPU that holds `data`, or `None` if `data` does not expose it."""
    if is_tensor(data):
        return data.device.index
    if _is_cupy(data) or _is_device_sparse(data):
        return (data if _is_cupy(data) else data.data).device.id
    return _get_dlpack_gpu_index(data) if hasattr(data, "__dlpack_device__") else None


def import_array(data: Any) -> Any:
    """Convert a cuDF object or foreign array to CuPy or NumPy, without a copy if possible.

    A cuDF object with text, categories or nulls becomes its pandas equivalent. Tensors and all
    other input are returned unchanged.
    """
    if isinstance(data, np.ndarray) or is_tensor(data) or _is_cupy(data):
        return data
    if is_cudf(data):
        return data.to_cupy() if _has_only_numbers(data) else data.to_pandas()
    if is_on_gpu(data) and not _is_device_sparse(data):
        import cupy

        # DLPack orders the producer's stream before CuPy's; the array interface may not.
        array = cupy.from_dlpack(data) if hasattr(data, "__dlpack__") else cupy.asarray(data)
        if array.dtype.name != "bfloat16":
            return array
        with array.device:
            return upcast_half(array.view(BFLOAT16))
    if not hasattr(data, "__dlpack__"):
        return data
    if hasattr(data, "__array__"):  # also gathers shards, and supports more dtypes than DLPack
        array = np.asarray(data)
    elif data.__dlpack_device__()[0] == _DLPACK_CPU_TYPE:
        array = np.from_dlpack(data)
    else:
        array = np.from_dlpack(data, device="cpu")
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _has_only_numbers(frame: Any) -> bool:
    dtypes = frame.dtypes if frame.ndim == 2 else [frame.dtype]
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return False
    is_null = frame.isna()  # a CuPy array if `frame` is an index
    return not (is_null.to_cupy() if is_cudf(is_null) else is_null).any()


def to_native_array(data: Any, backend: Backend) -> Any:
    """Convert tensors and foreign arrays to NumPy, CuPy or their sparse matrices.

    bfloat16 is upcast. `read_matrix` handles the tensors that can stay bfloat16 on the GPU.
    """
    data = import_array(data)
    on_gpu = is_on_gpu(data) and backend.name != "cpu"
    if is_tensor(data):
        torch = sys.modules["torch"]
        if data.layout != torch.strided:
            raise ValueError("Sparse tensors are not supported: pass a SciPy or CuPy CSR matrix.")
        data = data.detach().float() if data.dtype == torch.bfloat16 else data.detach()
        return backend.to_device(backend.xp.from_dlpack(data)) if on_gpu else data.cpu().numpy()
    if not is_on_gpu(data):
        return data
    import cupy

    # CuPy computes only on the current GPU, and its peer copy does not synchronize with the source.
    if _is_device_sparse(data):
        is_on_current_device = data.data.device.id == cupy.cuda.runtime.getDevice()
        return data if on_gpu and is_on_current_device else data.get()
    return backend.to_device(data) if on_gpu else data.get()


def to_numpy(data: Any) -> Any:
    """Copy a tensor or device array to the host. Other input is returned unchanged."""
    return to_native_array(data, get_backend("cpu"))


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2:
        raise ValueError(f"{name} must have the shape (rows, features); got {tuple(shape)}.")
    if 0 in shape:
        raise ValueError(f"{name} is empty: its shape is {tuple(shape)}.")
    if max(shape) > MAX_ROWS:
        raise ValueError(
            f"{name} has the shape {tuple(shape)}; the limit is {MAX_ROWS:,} per axis."
        )


def _resolve_float_dtype(dtype: np.dtype, name: str) -> np.dtype:
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers; got {dtype}.")
    return dtype if dtype in _FLOAT_DTYPES else np.dtype(np.float64)


@contextmanager
def cache_on_device(data: Any, backend: Backend) -> Iterator[Matrix]:
    """Within this context, `read_matrix` returns one cached matrix for the object `data`."""
    matrix = read_matrix(data, backend)
    token = _device_cache.set((data, backend, matrix))
    try:
        yield matrix
    finally:
        _device_cache.reset(token)


def get_cached_backend(data: Any) -> Backend | None:
    """The backend on which an enclosing `cache_on_device` holds `data`, if any."""
    cached = _device_cache.get()
    return cached[1] if cached is not None and cached[0] is data else None


def is_cached_on_device(data: Any) -> bool:
    return get_cached_backend(data) is not None


def _validate_matrix(data: Any, backend: Backend, name: str) -> Any:
    """Return `data` as a NumPy, SciPy or CuPy matrix with a valid shape."""
    if type(data) is np.memmap:
        data = np.asarray(data)
    is_native = (
        type(data) in _NATIVE_TYPES and data.ndim == 2 and data.size and data.dtype in _FLOAT_DTYPES
    )
    if not is_native:
        if is_dask(data):
            raise ValueError(
                f"{name} is a Dask collection, but this operation has no distributed "
                f"implementation. Pass {name}.compute() or a sample of it. KMeans.fit, "
                "predict, transform and the scores accept Dask arrays."
            )
        if np.ma.is_masked(data):
            raise ValueError(f"{name} has masked values: drop or fill them.")
        polars_frame: Any = getattr(sys.modules.get("polars"), "DataFrame", ())
        if isinstance(data, polars_frame):
            data = data.to_numpy()  # check_array finds no dtype, and would upcast float32
        data = to_native_array(data, backend)
        if not is_on_gpu(data):
            options = {"accept_sparse": "csr", "ensure_all_finite": False, "input_name": name}
            data = check_array(data, dtype=list(_FLOAT_DTYPES), **options)
    _check_shape(data.shape, name)
    return data


def read_host_rows(data: Any, name: str) -> np.ndarray:
    """Validate dense rows and return them as floats on the host, in any memory layout."""
    return _validate_matrix(data, get_backend("cpu"), name)


def read_matrix(data: Any, backend: Backend, name: str = "X") -> Matrix:
    """Return a float matrix on the device, copied only if necessary. `Points` checks the values."""
    if (cached := _device_cache.get()) and cached[0] is data and cached[1] is backend:
        return cached[2]
    if is_tensor(data) and data.is_cuda and backend.name != "cpu":
        torch = sys.modules["torch"]
        if data.dtype == torch.bfloat16:
            _check_shape(data.shape, name)
            bits = backend.xp.from_dlpack(data.detach().contiguous().view(torch.int16))
            return backend.to_device(bits.view(BFLOAT16))
    data = _validate_matrix(data, backend, name)
    dtype = _resolve_float_dtype(data.dtype, name)
    if not is_sparse(data):
        return backend.to_device(data.astype(dtype, copy=False))
    data = data.tocsr()
    if not data.has_canonical_format:
        data = data.copy()
        data.sum_duplicates()
    nnz = int(data.indptr[-1])
    indices = data.indices[:nnz]
    if nnz and not 0 <= int(indices.min()) <= int(indices.max()) < data.shape[1]:
        raise ValueError(f"{name} is not a valid sparse matrix: a column index is out of range.")
    return CsrMatrix(
        upcast_half(backend.to_device(data.data[:nnz].astype(dtype, copy=False))),
        backend.to_device(indices.astype(np.int32, copy=False)),
        backend.to_device(data.indptr.astype(np.int64, copy=False)),
        data.shape,
    )


def convert_output(array: Array, backend: Backend, like: Any) -> Any:
    """Convert `array` to the type of the input `like`: a tensor, CuPy array or NumPy array."""
    if is_tensor(like):
        torch = sys.modules["torch"]
        convert = torch.from_numpy if backend.name == "cpu" else torch.from_dlpack
        tensor = convert(array)
        if tensor.dtype == torch.float64 and like.device.type == "mps":  # MPS has no float64
            tensor = tensor.float()
        return tensor.to(like.device)
    if not is_on_gpu(like):
        return backend.to_host(array)
    import cupy

    return cupy.asarray(array)


def convert_any_output(array: Array, backend: Backend, like: Any) -> Any:
    """`convert_output` for an `array` that is on either the device or the host."""
    if isinstance(array, np.ndarray):
        return convert_host_output(array, like)
    return convert_output(array, backend, like)


def convert_host_output(array: np.ndarray, like: Any) -> Any:
    """`convert_output` for an `array` that is on the host."""
    return convert_output(array, get_backend("cpu"), like)


def copy_for_callback(matrix: Matrix, backend: Backend, like: Any) -> Any:
    """Copy `matrix` to the array type of `like`, so that a user's callback may modify it."""
    if not isinstance(matrix, CsrMatrix):
        return convert_output(upcast_half(matrix).copy(), backend, like)
    parts = (
        convert_output(part.copy(), backend, like)
        for part in (matrix.data, matrix.indices, matrix.indptr)
    )
    module = sys.modules["cupyx.scipy.sparse"] if is_on_gpu(like) else sparse
    return module.csr_matrix(tuple(parts), shape=matrix.shape)
