"""Kernel compilation and launch, with argument checks. Every launch goes through this module.

CuPy does not validate kernel arguments. `Kernel` checks each against the kernel's declaration: the
dtype and layout of an array, and the range of a scalar. A tuple is passed as a struct, and `None`
as a null pointer.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from .. import kernel_source
from ..kernel_cache import disable_kernel_cache
from ..kernel_source import Declaration
from ..points import cached_property

# NumPy and `struct` use the same codes for these types.
_TYPE_CODES = {"int": "i", "unsigned": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
_DEFAULT_SHARED_BYTES = 32 * 1024  # the limit without opt-in is 48 KB, including static memory

MAX_RESIDENT_BLOCKS = 0
"""The value of `blocks_per_sm` that selects `Kernel.count_resident_blocks`."""

_REGISTERS_PER_SM = 2**16
_RESERVED_SHARED_BYTES = 1024  # per block, by the driver


class DeviceLimits(NamedTuple):
    sm_count: int
    max_shared_bytes: int  # per block, with opt-in
    has_watchdog: bool  # whether the driver aborts a long kernel, as on a GPU with a display


@functools.cache
def _query_device_limits(device: int) -> DeviceLimits:
    attributes = cupy.cuda.Device(device).attributes
    return DeviceLimits(
        attributes["MultiProcessorCount"],
        attributes["MaxSharedMemoryPerBlockOptin"],
        bool(attributes.get("KernelExecTimeout", True)),
    )


def get_device_limits() -> DeviceLimits:
    return _query_device_limits(cupy.cuda.runtime.getDevice())


def synchronize_stream() -> None:
    """Wait for the current stream. Between long launches, this delivers `KeyboardInterrupt`."""
    cupy.cuda.get_current_stream().synchronize()


class Kernel:
    def __init__(self, device: int, name: str, constants: dict[str, object]) -> None:
        self.name = name
        self.constants = constants
        self.sm_count = _query_device_limits(device).sm_count
        self.source = kernel_source.inline_includes(
            kernel_source.get_kernel_files()[name], constants
        )
        self.raw_kernel = cupy.RawKernel(self.source, name, options=kernel_source.NVRTC_OPTIONS)
        try:
            self.raw_kernel.compile()
        except OSError:  # the disk has filled up since the cache was checked
            disable_kernel_cache()
            self.raw_kernel.compile()
        self.converters = list(
            map(self._make_converter, kernel_source.parse_parameters(self.source, name))
        )
        self.allowed_shared_bytes = _DEFAULT_SHARED_BYTES

    def __call__(self, thread_count: int, *args: Any, **options: int) -> None:
        """Launch with the options of `bind`."""
        self.bind(thread_count, *args, **options)()

    def bind(
        self,
        thread_count: int,
        *args: Any,
        block_size: int = 256,
        shared_bytes: int = 0,
        blocks_per_sm: int = 16,
    ) -> Callable[..., None]:
        """Convert the leading `args` once; return a function of the remaining ones that launches.

        The grid covers `thread_count` threads, but has at most `blocks_per_sm` blocks per
        multiprocessor. Kernels use grid-stride loops for the remainder.
        """
        leading_values = [convert(arg) for convert, arg in zip(self.converters, args, strict=False)]
        converters = self.converters[len(args) :]
        if shared_bytes > self.allowed_shared_bytes:
            # CuPy may share one function among its RawKernels, so always request the maximum.
            static_bytes = self.raw_kernel.shared_size_bytes
            max_dynamic_bytes = get_device_limits().max_shared_bytes - static_bytes
            self.raw_kernel.max_dynamic_shared_size_bytes = max_dynamic_bytes
            self.allowed_shared_bytes = max_dynamic_bytes
        blocks_per_sm = blocks_per_sm or self.count_resident_blocks(block_size, shared_bytes)
        block_count = min(-(-thread_count // block_size), blocks_per_sm * self.sm_count)

        def launch_kernel(*trailing_args: Any) -> None:
            # The reference to `args` also keeps alive the arrays that packed structs point to.
            if (arg_count := len(args) + len(trailing_args)) != len(self.converters):
                raise TypeError(
                    f"{self.name} takes {len(self.converters)} arguments; got {arg_count}."
                )
            values = [convert(arg) for convert, arg in zip(converters, trailing_args, strict=True)]
            if block_count:
                self.raw_kernel(
                    (block_count,),
                    (block_size,),
                    (*leading_values, *values),
                    shared_mem=shared_bytes,
                )

        return launch_kernel

    def count_resident_blocks(self, block_size: int, shared_bytes: int = 0) -> int:
        """Return the occupancy in blocks per multiprocessor; `shared_bytes` is dynamic memory."""
        register_count, static_bytes = self._resource_usage
        register_limit = _REGISTERS_PER_SM // (block_size * -(-register_count // 8) * 8)
        shared_per_sm = get_device_limits().max_shared_bytes + _RESERVED_SHARED_BYTES
        shared_per_block = shared_bytes + static_bytes + _RESERVED_SHARED_BYTES
        shared_memory_limit = shared_per_sm // shared_per_block
        return max(1, min(register_limit, shared_memory_limit, 1024 // block_size))

    @cached_property
    def _resource_usage(self) -> tuple[int, int]:
        return self.raw_kernel.num_regs, self.raw_kernel.shared_size_bytes

    def _resolve_type_name(self, declaration: Declaration) -> str:
        return str(self.constants.get(declaration.type_name, declaration.type_name))

    def _make_converter(self, parameter: Declaration) -> Callable[[Any], Any]:
        if parameter.is_pointer:
            get_address = self._make_address_getter(parameter)
            return lambda array: array if get_address(array) else None
        if type_code := _TYPE_CODES.get(self._resolve_type_name(parameter)):
            scalar_type = np.dtype(type_code).type
            check_range = struct.Struct(type_code).pack
            return lambda value: check_range(value) and scalar_type(value)
        pack_struct, size, _ = self._make_struct_packer(parameter.type_name)
        void_dtype = np.dtype((np.void, size))
        # CuPy passes a NumPy array of one element by value.
        return lambda field_values: np.frombuffer(pack_struct(field_values), void_dtype)

    def _make_struct_packer(self, type_name: str) -> tuple[Callable[[Any], bytes], int, str]:
        """Return a function that packs the struct, its size, and its widest field's type code."""
        formats = []
        type_codes = []
        converters: list[tuple[int, Callable[[Any], Any]]] = []
        for i, field in enumerate(kernel_source.parse_fields(self.source, type_name)):
            if field.is_pointer or field.type_name in _TYPE_CODES:
                type_code = "Q" if field.is_pointer else _TYPE_CODES[field.type_name]
                formats.append(type_code)
            else:
                pack_nested, size, type_code = self._make_struct_packer(field.type_name)
                formats.append(f"0{type_code}{size}s")
                converters.append((i, pack_nested))
            if field.is_pointer:
                converters.append((i, self._make_address_getter(field)))
            type_codes.append(type_code)
        widest_code = max(type_codes, key=struct.calcsize)
        struct_format = struct.Struct(f"{''.join(formats)}0{widest_code}")

        def pack_struct(field_values: tuple[Any, ...]) -> bytes:
            values = list(field_values)
            for i, convert in converters:
                values[i] = convert(values[i])
            return struct_format.pack(*values)

        return pack_struct, struct_format.size, widest_code

    def _make_address_getter(self, pointer: Declaration) -> Callable[[Any], int]:
        type_name = self._resolve_type_name(pointer)
        dtype = None if type_name == "void" else np.dtype(_TYPE_CODES[type_name])

        def get_address(array: Any) -> int:
            if array is None:
                return 0
            if (
                isinstance(array, cupy.ndarray)
                and (dtype is None or array.dtype == dtype)
                and array.flags.c_contiguous
            ):
                return array.data.ptr
            raise TypeError(
                f"{pointer.name} of {self.name} must be a C-ordered CuPy {type_name} array."
            )

        return get_address


@functools.cache
def _compile_kernel(device: int, name: str, constants: tuple[tuple[str, object], ...]) -> Kernel:
    return Kernel(device, name, dict(constants))


def get_kernel(name: str, **constants: object) -> Kernel:
    """Return the kernel for the current device, compiled with `constants` defined as macros."""
    return _compile_kernel(cupy.cuda.runtime.getDevice(), name, tuple(constants.items()))
