"""JSON encoding of Python values. A non-JSON value becomes an object whose key names its kind."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from ..backend.interop import to_numpy
from ._archive import UnknownNameError
from ._estimators import deserialize_model, serialize_model
from ._fields import check_format, check_range, is_portable

_POOLING_FUNCTIONS = {
    "amax": np.amax,
    "amin": np.amin,
    "average": np.average,
    "max": np.max,
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "prod": np.prod,
    "ptp": np.ptp,
    "std": np.std,
    "sum": np.sum,
    "var": np.var,
}
"""The values of `pooling_func` that can be saved."""

_BIT_GENERATORS = {
    "MT19937": np.random.MT19937,
    "PCG64": np.random.PCG64,
    "PCG64DXSM": np.random.PCG64DXSM,
    "Philox": np.random.Philox,
    "SFC64": np.random.SFC64,
}
_SPARSE_TYPES = {"csr_array": sparse.csr_array, "csr_matrix": sparse.csr_matrix}


class Encoder:
    """`value_path` locates a value in the model; it names the value in errors and in the file."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._random_states: list[np.random.RandomState] = []

    def encode_estimator(self, model: Any, prefix: str = "") -> dict[str, Any]:
        name, parameters, state = serialize_model(model)
        record = {
            "estimator": name,
            "parameters": self.encode_dict(parameters, prefix),
            "state": self.encode_dict(state, prefix),
        }
        deserialize_model(name, parameters, state)  # never write a file that cannot load
        return record

    def encode_dict(self, values: dict[Any, Any], prefix: str) -> dict[str, Any]:
        for key in values:
            check_format(
                isinstance(key, str), f"{prefix[:-1]} has the key {key!r}, which is not a string"
            )
        return {key: self._encode_value(value, prefix + key) for key, value in values.items()}

    def _encode_value(self, value: Any, value_path: str) -> Any:
        if isinstance(value, np.generic) and is_portable(value.dtype):
            return {"scalar": [value.dtype.name, self._encode_value(value.item(), value_path)]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, list | tuple):
            items = [self._encode_value(item, f"{value_path}/{i}") for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": self.encode_dict(value, f"{value_path}/")}
        if isinstance(value, np.random.RandomState):
            return {"random_state": self._encode_random_state(value, value_path)}
        if isinstance(value, BaseEstimator):
            return {"estimator": self.encode_estimator(value, f"{value_path}/")}
        if callable(value):
            names = [name for name, function in _POOLING_FUNCTIONS.items() if function is value]
            check_format(names, f"{value_path} is a function, and a model file holds no code")
            return {"function": names[0]}
        value = to_numpy(value)
        if sparse.issparse(value):
            return self._encode_sparse(value, value_path)
        kind = type(value).__name__
        check_format(
            hasattr(value, "__array__"),
            f"{value_path} is of the type {kind}, which is not supported",
        )
        check_format(not np.ma.is_masked(value), f"{value_path} has masked values")
        array = np.asarray(value)
        if array.dtype.kind in "OU" and array.ndim == 1 and all(isinstance(s, str) for s in array):
            return {"strings": array.tolist()}
        return {"array": self._encode_array(array, value_path)}

    def _encode_random_state(self, random_state: np.random.RandomState, value_path: str) -> Any:
        """Encode the state, or its index if already encoded, so a shared one stays shared."""
        if random_state in self._random_states:
            return self._random_states.index(random_state)
        self._random_states.append(random_state)
        state: Any = random_state.get_state(legacy=False)
        check_format(
            state["bit_generator"] in _BIT_GENERATORS,
            f"{value_path} has an unsupported bit generator",
        )
        return self.encode_dict(state, f"{value_path}/")

    def _encode_sparse(self, matrix: Any, value_path: str) -> dict[str, Any]:
        check_format(matrix.ndim == 2, f"{value_path} is sparse but not 2D")
        rows = matrix.tocsr()
        parts = ("data", "indices", "indptr")
        record = {
            part: self._encode_array(getattr(rows, part), f"{value_path}/{part}") for part in parts
        }
        kind = "csr_array" if isinstance(matrix, sparse.sparray) else "csr_matrix"
        return {kind: {"shape": [int(size) for size in rows.shape], **record}}

    def _encode_array(self, array: np.ndarray, value_path: str) -> str:
        check_format(
            is_portable(array.dtype), f"{value_path} holds {array.dtype}, not plain numbers"
        )
        name = re.sub(r"[^\w/]", "_", value_path, flags=re.ASCII)[:200]
        name += f"-{len(self.arrays)}.npy" if f"{name}.npy" in self.arrays else ".npy"
        self.arrays[name] = array
        return name


class Decoder:
    """Resolves the names in a file only through this package's lookup tables."""

    def __init__(self, read_array: Callable[[str], np.ndarray], device: str | None) -> None:
        self._read_array = read_array
        self._device = device
        self._random_states: list[np.random.RandomState] = []

    def decode_estimator(self, record: dict[str, Any]) -> Any:
        parameters = self.decode_dict(record["parameters"])
        state = self.decode_dict(record["state"])
        if self._device is not None:
            parameters["device"] = self._device
        return deserialize_model(record["estimator"], parameters, state)

    def decode_dict(self, record: dict[str, Any]) -> dict[str, Any]:
        return {key: self._decode_value(value) for key, value in record.items()}

    def _decode_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._decode_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        check_format(len(value) == 1, "a value does not name its kind")
        ((kind, content),) = value.items()
        match kind:
            case "array":
                return self._read_array(content)
            case "csr_array" | "csr_matrix":
                return self._decode_sparse(_SPARSE_TYPES[kind], content)
            case "dict":
                return self.decode_dict(content)
            case "estimator":
                return self.decode_estimator(content)
            case "float":
                return float(content)
            case "function":
                return _look_up_name(_POOLING_FUNCTIONS, "function", content)
            case "random_state":
                if isinstance(content, int):
                    return self._random_states[content]
                return self._decode_random_state(content)
            case "scalar":
                dtype = np.dtype(content[0])
                check_format(is_portable(dtype), f"a number has the type {dtype}")
                return dtype.type(self._decode_value(content[1]))
            case "strings":
                check_format(
                    all(isinstance(item, str) for item in content), "a name is not a string"
                )
                return np.array(content, object)
            case "tuple":
                return tuple(self._decode_value(content))
        raise UnknownNameError(f"kind of value {kind!r}")

    def _decode_random_state(self, record: dict[str, Any]) -> np.random.RandomState:
        state = self.decode_dict(record)
        # NumPy uses these two as indices without a bounds check.
        is_in_range = (
            0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4
        )
        check_format(is_in_range, "a random state's position is out of range")
        random_state = np.random.RandomState(
            _look_up_name(_BIT_GENERATORS, "generator", state["bit_generator"])(0)
        )
        random_state.set_state(state)
        self._random_states.append(random_state)
        return random_state

    def _decode_sparse(self, sparse_class: Any, record: dict[str, Any]) -> Any:
        data, indices, indptr = (self._read_array(record[k]) for k in ("data", "indices", "indptr"))
        row_count, column_count = record["shape"]
        check_format(
            indices.dtype.kind == indptr.dtype.kind == "i", "sparse indices are not integers"
        )
        check_range("a sparse matrix's row lengths", np.diff(indptr), 0, len(data))
        check_range("a sparse matrix's row starts", indptr, 0, len(data))
        check_range("a sparse matrix's columns", indices[: indptr[-1]], 0, column_count - 1)
        return sparse_class((data, indices, indptr), shape=(row_count, column_count))


def _look_up_name(table: dict[str, Any], kind: str, name: str) -> Any:
    if name not in table:
        raise UnknownNameError(f"{kind} {name!r}")
    return table[name]
