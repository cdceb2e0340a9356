"""The arrays of the CuPy mock. They support only the calls in use, and reject NumPy operands.

Add a name here only after checking that CuPy 14 has it, with the same semantics. Where it
differs, add a validator to rules.py.
"""

import functools
import operator
from types import SimpleNamespace

import numpy as np

from . import devices, rules
from .memory import Buffer

FUNCTIONS = (
    "abs arange arcsin argsort bincount concatenate cos count_nonzero cumsum exp flatnonzero full "
    "maximum minimum negative ones power rint searchsorted sin sort sqrt stack tanh unique where "
    "zeros"
)
_METHODS = "all any argmax argmin astype copy fill max min partition reshape sum take view"
_PROPERTIES = "dtype flags itemsize nbytes ndim shape size"
_OPERATORS = "add sub mul truediv floordiv lshift rshift and or xor matmul"
_IN_PLACE_OPERATORS = {f"i{name}" for name in _OPERATORS.split()}

_exposed_buffers = []


def pop_exposed_buffers():
    """Yield the buffers whose address was taken since the last call."""
    while _exposed_buffers:
        yield _exposed_buffers.pop()


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values, buffer):
        self._values = values
        self._buffer = buffer

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed: use .get()")

    @property
    def __cuda_array_interface__(self):
        return self._values.__array_interface__

    @property
    def T(self):
        return _call_numpy("transpose", np.transpose, self)

    @property
    def device(self):
        return devices.Device(self._buffer.device)

    @property
    def data(self):
        _exposed_buffers.append(self._buffer)
        return SimpleNamespace(ptr=self._values.ctypes.data if self.size else 0)

    def __dlpack__(self, **options):
        return self._values.__dlpack__()

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    def get(self):
        devices.synchronize_device(self._buffer.device)
        devices.operation_counts["downloaded_bytes"] += self.nbytes
        return self._values.copy()

    def set(self, array, stream=None):
        assert type(array) is np.ndarray and (array.shape, array.dtype) == (self.shape, self.dtype)
        devices.operation_counts["uploaded_bytes"] += self.nbytes
        if stream is None:
            self._values[...] = array
        else:
            stream.copy(self._values, array)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        raise TypeError("iteration over a device array is not allowed")

    def __reduce__(self):
        raise TypeError("a pickled device array could not be loaded without CuPy")

    def __getitem__(self, key):
        keys = key if isinstance(key, tuple) else (key,)
        if all(isinstance(item, int | np.integer) for item in keys):
            key = (*keys, ...)  # in CuPy even a single value is a view
        return _call_numpy("__getitem__", operator.getitem, self, key)


def empty(shape, dtype=np.float64):
    dtype = np.dtype(dtype)
    if dtype.kind not in "biuf" or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")
    buffer = Buffer(int(np.prod(shape)) * dtype.itemsize)
    return ndarray(buffer.bytes.view(dtype).reshape(shape), buffer)


def asarray(array, order=None):
    if not isinstance(array, ndarray):
        devices.operation_counts["uploaded_bytes"] += np.asarray(array).nbytes
        return _copy_to_device(array, order)
    if array._buffer.device == devices.get_current_device():
        return array if order is None or array.flags.c_contiguous else array.copy()
    is_ready = array._buffer.device not in devices.busy_devices and array.flags.forc
    assert is_ready, "CuPy's copy would not synchronize with the source device"
    return _copy_to_device(array._values, order)


def _copy_to_device(array, order=None):
    array = np.asarray(array)
    if order is None and array.flags.fnc:
        transposed = _copy_to_device(array.T)
        return ndarray(transposed._values.T, transposed._buffer)
    result = empty(array.shape, array.dtype)
    result._values[...] = array
    return result


def from_dlpack(tensor):
    assert tensor.is_cuda, "CuPy rejects CPU tensors"
    return _copy_to_device(np.from_dlpack(tensor))


def _unwrap_arrays(value, sources):
    if isinstance(value, ndarray):
        sources.append(value)
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was mixed with device arrays")
    if isinstance(value, tuple | list):
        return type(value)(_unwrap_arrays(item, sources) for item in value)
    return value


def _call_numpy(name, function, *args, **options):
    sources = []
    args = _unwrap_arrays(args, sources)
    options = {k: _unwrap_arrays(v, sources) for k, v in options.items()}
    with np.errstate(all="ignore"):
        rules.validate_call(name, args, options)
        result = function(*args, **options)
    view_base = next((source for source in sources if _is_view(result, source._values)), None)
    if view_base is None or "out" in options or name[2:-2] in _IN_PLACE_OPERATORS:
        is_on_current_device = all(
            source._buffer.device == devices.get_current_device() for source in sources
        )
        assert is_on_current_device, f"{name} got an array that is not on the current device"
        if count := rules.count_synchronizations(name, args, options):
            devices.synchronize_device(count=count)
        devices.enqueue_operation("operations")
    if view_base is not None:
        return view_base if result is view_base._values else ndarray(result, view_base._buffer)
    if isinstance(result, tuple):
        return tuple(map(_copy_to_device, result))
    return None if result is None else _copy_to_device(result)  # also for reductions


def _is_view(result, source):
    return result is source or (
        isinstance(result, np.ndarray) and np.may_share_memory(result, source)
    )


def wrap_function(name):
    return functools.partial(_call_numpy, name, operator.attrgetter(name)(np))


def _wrap_method(name):
    return lambda *args, **options: _call_numpy(name, getattr(np.ndarray, name), *args, **options)


for _name in _METHODS.split():
    setattr(ndarray, _name, _wrap_method(_name))
for _name in _PROPERTIES.split():
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name in [prefix + name for name in _OPERATORS.split() for prefix in ("", "r", "i")]:
    setattr(ndarray, f"__{_name}__", _wrap_method(f"__{_name}__"))
for _name in "lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "setitem":
    setattr(ndarray, f"__{_name}__", _wrap_method(f"__{_name}__"))
for _scalar_type in bool, int, float:
    setattr(
        ndarray,
        f"__{_scalar_type.__name__}__",
        lambda self, cast=_scalar_type: cast(self.get().item()),
    )
