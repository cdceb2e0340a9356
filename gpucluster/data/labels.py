"""Validation of user labels, and their encoding as indices into the sorted classes."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.devices import get_backend
from ..backend.interop import MAX_ROWS, is_on_gpu, to_native_array
from ..backend.matrix import Array, lengths_to_indptr
from ..backend.points import cached_property
from ..backend.protocols.backend import Backend


@dataclass
class Labels:
    backend: Backend
    codes: Array  # (n,) int32, each an index into `classes`
    classes: np.ndarray  # (k,) sorted
    first_indices: np.ndarray  # (k,) the index of the first row of each class

    @property
    def n_samples(self) -> int:
        return len(self.codes)

    @property
    def n_clusters(self) -> int:
        return len(self.classes)

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.backend.primitives.count_labels(self.codes, self.n_clusters)

    @cached_property
    def offsets(self) -> Array:
        """The start of each class in `order`."""
        return self.backend.to_device(lengths_to_indptr(np, self.sizes))

    @cached_property
    def order(self) -> Array:
        # NumPy uses a radix sort for 16-bit integers.
        codes = self.codes.astype(np.uint16) if self.n_clusters <= 2**16 else self.codes
        return self.backend.xp.argsort(codes, kind="stable")

    def get_block_codes(self, block: Any) -> Array:
        """Return the `codes` of the rows in `block`."""
        return self.codes if block.n_samples == self.n_samples else self.codes[block.rows]

    def take_rows(self, rows: Array) -> "Labels":
        """Return the labels of `rows`, without the classes that do not occur among them."""
        return self.wrap_subset(self.codes[rows])

    def wrap_subset(self, codes: Array) -> "Labels":
        subset = read_codes(codes, self.backend)
        return Labels(
            self.backend, subset.codes, self.classes[subset.classes], subset.first_indices
        )


def read_codes(values: Array, backend: Backend) -> Labels:
    """Encode `values`: numbers on the backend's device or, on the CPU, any fixed-width dtype."""
    if not len(values):
        empty_array = np.empty(0, np.int64)
        return Labels(backend, backend.xp.empty(0, np.int32), empty_array, empty_array)
    codes, first_indices = backend.primitives.factorize(values)
    return Labels(
        backend, codes, backend.to_host(values[backend.to_device(first_indices)]), first_indices
    )


def read_labels(data: Any, backend: Backend, name: str = "labels") -> Labels:
    data = to_native_array(data, backend)
    if getattr(getattr(data, "dtype", None), "name", None) == "category":
        categorical = getattr(data, "array", data)
        if (categorical.codes < 0).any():
            raise _make_missing_value_error(name)
        used_categories = read_codes(backend.to_device(categorical.codes), backend)
        return _replace_classes(
            used_categories, np.asarray(categorical.categories)[used_categories.classes], name
        )
    values = _to_label_array(data, name)
    kind = values.dtype.kind
    if kind in "OT":
        return _read_objects(values.tolist(), backend, name)
    if kind not in "biufUSMm":
        raise ValueError(f"{name} must be numbers or strings; got {values.dtype}.")
    if kind in "USMm":  # GPUs do not support these dtypes
        labels = read_codes(np.ascontiguousarray(values), get_backend("cpu"))
        if kind in "Mm" and np.isnat(labels.classes).any():
            raise _make_missing_value_error(name)
        return Labels(
            backend, backend.to_device(labels.codes), labels.classes, labels.first_indices
        )
    native_dtype = np.float64 if values.itemsize > 8 else values.dtype.newbyteorder("=")
    values = backend.to_device(values.astype(native_dtype, copy=False))
    if kind == "f" and len(values):
        values = values.astype(np.float64) + 0.0  # converts -0.0 to 0.0
        if not np.isfinite(backend.primitives.compute_magnitude_range(values)[0]):
            raise _make_missing_value_error(name)
    labels = read_codes(values, backend)
    if kind == "f" and (labels.classes % 1).any():
        warnings.warn(
            f"Clustering metrics expects discrete values, but {name} has fractions: each distinct "
            "value counts as a label.",
            stacklevel=2,
        )
    return labels


def _make_missing_value_error(name: str) -> ValueError:
    return ValueError(f"{name} contains NaN, infinity or a missing value: drop or fill those rows.")


def _to_label_array(data: Any, name: str) -> Any:
    if np.ma.is_masked(data):
        raise _make_missing_value_error(name)
    if is_on_gpu(data):
        values = data
    else:
        # NumPy would turn a number or NaN among strings into a string.
        has_text = isinstance(data, list | tuple) and not {str, bytes}.isdisjoint(map(type, data))
        values = np.asarray(data, object if has_text else None)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"{name} must be 1D: shape is {values.shape}, not one label for each row.")
    if len(values) > MAX_ROWS:
        raise ValueError(f"{name} has {len(values):,} rows; the limit is {MAX_ROWS:,}.")
    return values


def _read_objects(items: list[Any], backend: Backend, name: str) -> Labels:
    try:
        codes_by_item = {item: code for code, item in enumerate(dict.fromkeys(items))}
    except TypeError as error:
        raise ValueError(f"{name} must be numbers or strings: {error}.") from None
    # NaN, NaT and pandas' NA are not equal to themselves.
    if any(item is None or str(item == item) != "True" for item in codes_by_item):
        raise _make_missing_value_error(name)
    codes = np.fromiter(map(codes_by_item.__getitem__, items), np.int32, len(items))
    classes = np.fromiter(codes_by_item, object, len(codes_by_item))
    return _replace_classes(read_codes(backend.to_device(codes), backend), classes, name)


def sort_classes(classes: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted unique `classes` and the inverse indices."""
    try:
        return np.unique(classes, return_inverse=True)
    except TypeError:
        type_names = " and ".join(sorted({type(item).__name__ for item in classes}))
        raise ValueError(f"{name} mixes {type_names}, which have no common order.") from None


def _replace_classes(labels: Labels, classes: np.ndarray, name: str) -> Labels:
    """Replace the classes of `labels` by the unique `classes`, and encode in their sorted order."""
    backend = labels.backend
    classes, ranks = sort_classes(classes, name)
    codes = backend.to_device(ranks.astype(np.int32))[labels.codes]
    return Labels(backend, codes, classes, labels.first_indices[np.argsort(ranks)])
