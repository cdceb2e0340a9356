"""Dask collections as chunks of whole rows."""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import dask
import dask.array as da
import numpy as np

from ..backend.interop import get_dask_meta, is_dask, is_on_gpu, is_sparse, read_host_rows, to_numpy

_CHECKSUM_ROWS = 16  # rows sampled per chunk


def as_dask_array(data: Any) -> da.Array:
    if not hasattr(data, "to_dask_array"):
        return da.asarray(data)
    if data.ndim == 1:  # Dask also converts pandas extension dtypes to object, but warns
        return (data if isinstance(data.dtype, np.dtype) else data.astype(object)).to_dask_array()
    dtypes = set(data.dtypes)
    example = get_dask_meta(data, nonempty=True)
    has_one_numpy_dtype = len(dtypes) == 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes)
    if dtypes and not has_one_numpy_dtype and all(dtype.kind in "biuf" for dtype in dtypes):
        example = example.to_pandas() if hasattr(example, "to_pandas") else example  # cuDF
        data = data.astype(read_host_rows(example, "X").dtype)
    return data.to_dask_array()


def as_row_chunks(data: Any) -> da.Array:
    """Return a Dask matrix that is chunked only by rows. The chunk sizes may be unknown."""
    X = as_dask_array(data)
    if X.ndim != 2:
        raise ValueError(f"X must have the shape (rows, features); got {X.shape}.")
    if math.isnan(X.shape[1]):
        X = resolve_chunk_sizes(X)
    if not X.shape[1]:
        raise ValueError(f"X is empty: its shape is {X.shape}.")
    if X.numblocks[1] == 1:
        return X
    # Unlike rechunk, this needs no row counts.
    new_axes = {"k": X.shape[1]}
    return da.blockwise(
        _return_chunk, "ik", X, "ij", new_axes=new_axes, concatenate=True, meta=get_dask_meta(X)
    )


def _return_chunk(chunk: Any) -> Any:
    return chunk


def cast_chunk(chunk: Any, dtype: np.dtype) -> Any:
    """Cast `chunk` to the precision of `dtype`, which Dask declares but does not enforce."""
    if not (isinstance(chunk, np.ndarray) or is_on_gpu(chunk) or is_sparse(chunk)):
        type_name = f"{type(chunk).__module__}.{type(chunk).__name__}"
        raise ValueError(f"The chunks of X must be NumPy or CuPy arrays; got a {type_name}.")
    expected_dtype, actual_dtype = (
        candidate if candidate in ("f2", "f4") else "f8" for candidate in (dtype, chunk.dtype)
    )
    if expected_dtype == actual_dtype or chunk.dtype.kind not in "biuf":
        return chunk
    return chunk.astype(expected_dtype)


def check_chunk_shape(chunk: Any, shape: tuple[int, ...]) -> Any:
    if chunk.shape != shape:
        raise ValueError(
            f"A Dask array declares the shape {shape} where its chunks have {chunk.shape}. "
            "Call its compute_chunk_sizes() first."
        )
    return chunk


def compute_checksum(chunks: Iterable[Any]) -> int:
    """Checksum a sample of rows, to detect that an unseeded graph was recomputed differently."""
    checksum = 0
    for chunk in chunks:
        if not is_sparse(chunk) and chunk.dtype.kind != "O":
            sample = to_numpy(chunk[:: max(1, len(chunk) // _CHECKSUM_ROWS)])
            checksum = zlib.crc32(sample.tobytes(), checksum)
    return checksum


def check_deterministic(is_same: bool) -> None:
    if not is_same:
        raise RuntimeError(
            "Chunks of a Dask array were recomputed and returned other values. "
            "Set a seed for its random operations, or store the array and read it back."
        )


def resolve_chunk_sizes(array: da.Array) -> da.Array:
    """Compute unknown chunk sizes on a copy, since Dask would modify the user's array in place."""
    return array.copy().compute_chunk_sizes() if math.isnan(array.size) else array


def as_row_values(data: Any, sizes: tuple[int, ...], name: str) -> da.Array:
    """Return one value per row as a Dask array with the chunk `sizes`."""
    values = resolve_chunk_sizes(as_dask_array(data)) if is_dask(data) else to_numpy(data)
    if not is_dask(values):
        values = np.asanyarray(values)
    if values.ndim == 0:
        return da.full(sum(sizes), values[()], chunks=(sizes,))
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.shape != (sum(sizes),):
        raise ValueError(
            f"Found inconsistent numbers of samples: {name} has the shape {values.shape}, for "
            f"{sum(sizes)} rows."
        )
    return values.rechunk((sizes,)) if is_dask(values) else da.from_array(values, (sizes,), False)


def map_row_chunks(
    X: da.Array, row_function: Callable[[Any], Any], dtype: np.dtype, n_outputs: int | None
) -> da.Array:
    """Lazily apply `row_function` to each chunk. It returns one or `n_outputs` values per row."""
    trailing_shape = () if n_outputs is None else (n_outputs,)
    delayed_function = dask.delayed(row_function, traverse=False)
    meta = np.empty_like(
        get_dask_meta(X) if is_on_gpu(get_dask_meta(X)) else [],
        dtype,
        shape=(0,) * (1 + len(trailing_shape)),
    )
    chunk_options: dict[str, Any] = (
        {"chunks": (X.chunks[0], trailing_shape)} if trailing_shape else {"drop_axis": 1}
    )
    return X.map_blocks(
        _apply_to_chunk,
        delayed_function,
        X.dtype,
        dtype,
        trailing_shape,
        meta=meta,
        **chunk_options,
    )


def _apply_to_chunk(
    chunk: Any,
    row_function: Callable[[Any], Any],
    input_dtype: np.dtype,
    dtype: np.dtype,
    trailing_shape: tuple[int],
) -> Any:
    if not chunk.shape[0]:
        return np.empty_like(chunk if is_on_gpu(chunk) else [], dtype, shape=(0, *trailing_shape))
    return row_function(cast_chunk(chunk, input_dtype)).astype(dtype, copy=False)


def chunk_like_rows(values: np.ndarray, X: Any) -> da.Array:
    """Convert local per-row `values` to a Dask array with the row chunks of `X`."""
    sizes = as_dask_array(X).chunks[0]
    return da.from_array(values, "auto" if math.isnan(sum(sizes)) else (sizes,), False)
