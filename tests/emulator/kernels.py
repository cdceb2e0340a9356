"""`RawKernel` on the emulator: g++ compiles the source, and runtime.cpp runs it."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import subprocess
import threading
from pathlib import Path

import numpy as np

from . import devices
from .arrays import ndarray, pop_exposed_buffers
from .devices import SHARED_MEMORY_BYTES, operation_counts
from .memory import Buffer

_SOURCE_DIRECTORY = Path(__file__).parent
_CACHE_DIRECTORY = _SOURCE_DIRECTORY / "__pycache__" / "kernels"
_COMPILER_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
_COMPILER_FLAGS += ["-U_FORTIFY_SOURCE", "-fno-math-errno"]
_KERNEL_FLAGS = ["-O1", "-fvisibility=hidden", "-fno-gnu-unique", "-nostartfiles"]
_KERNEL_FLAGS += [
    "-fsanitize=bounds,alignment,shift-exponent",
    "-fsanitize-undefined-trap-on-error",
]
_RACE_DETECTOR_FLAGS = ["-fsanitize=thread", "--param=tsan-distinguish-volatile=1"]
_RACE_DETECTOR_FLAGS += ["--param=tsan-instrument-func-entry-exit=0"]
# races.h replaces the sanitizer's runtime library
_RACE_DETECTOR_FLAGS += ["-nodefaultlibs", "-lm"]
_lock = threading.Lock()


class KernelFault(RuntimeError):
    """A launch is invalid, or its kernel has undefined behavior on a GPU."""


def _build_library(source, flags, mode=ctypes.DEFAULT_MODE):
    headers = [path.read_text() for path in sorted(_SOURCE_DIRECTORY.glob("*.h"))]
    key = repr([source, flags, headers, platform.machine()])
    library = _CACHE_DIRECTORY / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = library.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        command = [
            "g++",
            *_COMPILER_FLAGS,
            *flags,
            f"-I{_SOURCE_DIRECTORY}",
            "-xc++",
            "-",
            "-o",
            temporary_path,
        ]
        process = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        if process.returncode:
            raise RuntimeError(f"g++ failed:\n{process.stderr}")
        temporary_path.replace(library)
    return ctypes.CDLL(str(library), mode)


@functools.cache
def _load_launch_function():
    launch = _build_library(
        (_SOURCE_DIRECTORY / "runtime.cpp").read_text(), ["-O2"], ctypes.RTLD_GLOBAL
    ).launch
    pointer_type = ctypes.c_void_p
    unsigned_type = ctypes.c_uint
    shared_types = pointer_type, ctypes.c_size_t, pointer_type
    launch.argtypes = (
        pointer_type,
        pointer_type,
        unsigned_type,
        unsigned_type,
        *shared_types,
        unsigned_type,
        ctypes.c_bool,
    )
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def _load_kernel_library(code, detects_races):
    _load_launch_function()
    names = re.findall(r"__global__ void\s+(?:__launch_bounds__\(\w+\)\s+)?(\w+)", code)
    export_prefix = 'extern "C" __attribute__((visibility("default")))'
    source = [
        '#include "cuda.h"',
        code,
        '__attribute__((visibility("hidden"))) extern char __bss_start, _end;',
        f"{export_prefix} char* const statics[] = {{&__bss_start, &_end}};",
        *(
            f"{export_prefix} void enter_{name}(void** args, int* sizes) "
            f"{{ emulator::enter_kernel({name}, args, sizes); }}"
            for name in names
        ),
    ]
    return _build_library("\n".join(source), _KERNEL_FLAGS + _RACE_DETECTOR_FLAGS * detects_races)


def _serialize_argument(value):
    """Return the bytes that CuPy would pass. Reject Python scalars, whose width is implicit."""
    if value is None or isinstance(value, ndarray):
        return np.uint64(0 if value is None else value.data.ptr).tobytes()
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        return value.tobytes()
    raise TypeError(f"unsupported kernel argument of type {type(value).__name__}")


class RawKernel:
    detects_races = False  # whether races.h checks each access, which needs a separate build
    launch_count = 0  # seeds the order of the fibers
    num_regs = 128
    _last_synchronization_count = 0

    def __init__(self, code, name, options=()):
        self.code = code
        self.name = name
        self.max_dynamic_shared_size_bytes = None

    def compile(self):
        """g++ runs at the first launch, when `detects_races` is known."""

    @property
    def _library(self):
        return _load_kernel_library(self.code, self.detects_races)

    @property
    def _static_shared_range(self):
        return (ctypes.c_size_t * 2).in_dll(self._library, "statics")

    @property
    def shared_size_bytes(self):
        """The static shared memory of the whole file: an upper bound for this kernel."""
        return self._static_shared_range[1] - self._static_shared_range[0]

    def __call__(self, grid, block, args, shared_mem=0):
        (block_count,) = grid
        (block_size,) = block
        if not (0 < block_count < 2**31 and 0 < block_size <= 1024 and block_size % 32 == 0):
            raise KernelFault(f"{self.name}: invalid grid: {block_count} x {block_size} threads")
        static_bytes = self.shared_size_bytes
        requested_bytes = self.max_dynamic_shared_size_bytes
        allowed_bytes = 48 * 1024 - static_bytes if requested_bytes is None else requested_bytes
        # A race-detecting build has more static memory than the default build, for which
        # `requested_bytes` may have been computed.
        if (
            shared_mem > allowed_bytes
            or (shared_mem if self.detects_races else allowed_bytes)
            > SHARED_MEMORY_BYTES - static_bytes
        ):
            raise KernelFault(f"{self.name}: shared_mem={shared_mem} exceeds the limit")
        entry = getattr(self._library, f"enter_{self.name}")
        sizes = (ctypes.c_int * 64)()
        entry(None, sizes)
        values = [np.frombuffer(_serialize_argument(arg), np.uint8).copy() for arg in args]
        if [len(value) for value in values] != [size for size in sizes if size]:
            raise KernelFault(f"{self.name}: the arguments do not match the parameters")
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        dynamic_buffer = Buffer(shared_mem, is_global=False)
        with _lock:
            RawKernel.launch_count += 1
            devices.enqueue_operation("launches")
            operation_counts["stalls"] += (
                operation_counts["synchronizations"] > RawKernel._last_synchronization_count
            )
            RawKernel._last_synchronization_count = operation_counts["synchronizations"]
            shared_args = dynamic_buffer.bytes.ctypes.data, shared_mem, self._static_shared_range
            options = self.launch_count, self.detects_races
            error_message = _load_launch_function()(
                entry, pointers, block_count, block_size, *shared_args, *options
            )
        buffers = dynamic_buffer, *pop_exposed_buffers()
        if any(buffer.device != devices.get_current_device() for buffer in buffers):
            error_message = b"an argument is not on the current device"
        if not all(buffer.is_intact() for buffer in buffers):
            error_message = error_message or b"out-of-bounds write: a canary was overwritten"
        if error_message:
            raise KernelFault(f"{self.name}: {error_message.decode()}")
