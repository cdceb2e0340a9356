"""Field types of the saved-model state. Kernels do not check bounds, so loading must."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..backend import get_backend
from ..backend.interop import copy_for_callback, is_dask, is_sparse, read_matrix, to_numpy

INTEGERS = "integers"
FLOATS = "floats"
ROWS = "dense or sparse rows"
NAMES = "names"
_DTYPE_KINDS = {INTEGERS: "iu", FLOATS: "f", ROWS: "biuf", NAMES: "O"}

ModelState = dict[str, Any]
AxisSizes = dict[str, int]


class Field(NamedTuple):
    """The schema of one state entry: one of the four array kinds, or a Python type.

    `shape` has one token for each axis: a number, or a letter that denotes the same size throughout
    the model, optionally followed by "-1". For an integer field, it is the letter whose size the
    value equals.
    """

    kind: str | type
    shape: str = ""
    optional: bool = False

    def to_host_value(self, value: Any) -> Any:
        """Convert an attribute of any array type to the form in which a file returns it."""
        if not isinstance(self.kind, str):
            return value
        value = to_numpy(value.compute() if is_dask(value) else value)
        if is_sparse(value):
            return value.tocsr()
        if self.kind != ROWS or (isinstance(value, np.ndarray) and is_portable(value.dtype)):
            return np.asarray(value, object if self.kind == NAMES else None)
        backend = get_backend("cpu")
        return copy_for_callback(read_matrix(value, backend), backend, None)

    def check_value(self, name: str, value: Any, sizes: AxisSizes) -> None:
        if isinstance(self.kind, str):
            is_array = isinstance(value, np.ndarray) or (
                self.kind == ROWS and sparse.issparse(value)
            )
            has_expected_dtype = is_array and value.dtype.kind in _DTYPE_KINDS[self.kind]
            check_format(has_expected_dtype, f"{name} must be an array of {self.kind}")
            shape = value.shape
        else:
            expected_type = {int: Integral, float: Real}.get(self.kind, self.kind)
            check_format(
                isinstance(value, expected_type), f"{name} must be of the type {self.kind.__name__}"
            )
            check_format(self.kind is not int or value >= 0, f"{name} is negative")
            shape = (value,) if self.shape else ()
        axes = self.shape.split()
        shape_matches = len(shape) == len(axes) and all(
            map(_matches_axis, axes, shape, [sizes] * len(axes))
        )
        check_format(
            shape_matches, f"the size {shape} of {name} does not match the rest of the model"
        )


def _matches_axis(axis: str, size: int, sizes: AxisSizes) -> bool:
    if axis.isdigit():
        return size == int(axis)
    size += axis.endswith("-1")
    return sizes.setdefault(axis[0], size) == size


def check_format(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(f"{message}.")


def check_range(name: str, values: np.ndarray, min_value: float, max_value: float) -> None:
    """Require `min_value <= values <= max_value`, which NaN fails."""
    is_in_range = (
        not values.size or min_value <= values.min().item() <= values.max().item() <= max_value
    )
    check_format(is_in_range, f"{name} has a value outside {min_value} to {max_value}")


def is_portable(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8
