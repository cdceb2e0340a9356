"""Reading of the CUDA source files, and parsing of their kernel signatures. Needs no CuPy."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import matrix, metric, packing
from .protocols import hierarchy, kmeans, linkage_matrix, neighbors, primitives

NVRTC_OPTIONS = ("--std=c++17", "--fmad=false")

KERNEL_DTYPES = {
    "FLOAT64": np.dtype(np.float64),
    "FLOAT32": np.dtype(np.float32),
    "FLOAT16": np.dtype(np.float16),
    "BFLOAT16": matrix.BFLOAT16,
}
"""The input dtypes, widest first. A dtype's code in the kernels is its index."""

PROGRESS_BYTES = 80
"""`sizeof(Progress)`, which cuda_kernels/distance/steps.cuh checks by `static_assert`."""

_SHARED_NAMES = {
    metric: ("EUCLIDEAN", "COSINE", "HAVERSINE", "MANHATTAN", "CHEBYSHEV", "MINKOWSKI"),
    packing: ("L2_UNEXPANDED", "L1", "LINF", "L2_EXPANDED_16BIT", "CLAMP_LIMIT"),
    hierarchy: ("APPROX_RELATIVE_FACTOR", "APPROX_ROUNDING_ERROR"),
    kmeans: ("N_EXPONENTS",),
    linkage_matrix: ("MAX_KNN_CLUSTER_SIZE",),
    neighbors: ("SENTINEL",),
    primitives: ("PARTIAL_SUM_CHUNK", "PARTIAL_SUM_LANES"),
}
SHARED_CONSTANTS: dict[str, int | float] = {
    **{name: getattr(module, name) for module, names in _SHARED_NAMES.items() for name in names},
    **{name: code for code, name in enumerate(KERNEL_DTYPES)},
    "PROGRESS_BYTES": PROGRESS_BYTES,
}
"""Macros defined in every kernel. Python floats become float32 literals."""

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_INSTALLED_DIRECTORY = _PACKAGE_DIRECTORY / "cuda_kernels"
KERNEL_DIRECTORY = (
    _INSTALLED_DIRECTORY
    if _INSTALLED_DIRECTORY.is_dir()
    else _PACKAGE_DIRECTORY.parent / "cuda_kernels"
)

_KERNEL_PATTERN = re.compile(
    r'extern "C" __global__ void\s+(?:__launch_bounds__\(\w+\)\s+)?(\w+)\(([^)]*)\)'
)
_STRUCT_PATTERN = re.compile(r"^struct (\w+) \{([^{}]*)\};", re.MULTILINE)
_DECLARATION_PATTERN = re.compile(r"\s*(?:const )?(\w+)(\*?) (\w+)\s*")


class Declaration(NamedTuple):
    type_name: str
    is_pointer: bool
    name: str


@functools.cache
def get_source_paths() -> dict[str, Path]:
    """Map each source file's base name, which `#include` also uses, to its path."""
    paths: dict[str, Path] = {}
    for path in sorted(KERNEL_DIRECTORY.rglob("*.cu*")):
        if paths.setdefault(path.name, path) != path:
            raise ValueError(f"{paths[path.name]} and {path} have the same base name.")
    return paths


@functools.cache
def read_source(file: str) -> str:
    return get_source_paths()[file].read_text(encoding="utf-8")


@functools.cache
def get_kernel_files() -> dict[str, str]:
    """Map each kernel name to the base name of its file."""
    files = [name for name in get_source_paths() if name.endswith(".cu")]
    kernel_files: dict[str, str] = {}
    for file in files:
        for name, _ in _KERNEL_PATTERN.findall(read_source(file)):
            if kernel_files.setdefault(name, file) != file:
                raise ValueError(
                    f"{kernel_files[name]} and {file} both have a kernel named {name}."
                )
    return kernel_files


def inline_includes(file: str, constants: dict[str, object]) -> str:
    """Return `file` with its headers inlined, since CuPy's cache key ignores included files."""
    included_files = set()

    def expand_file(name: str) -> str:
        if name in included_files:
            return ""
        included_files.add(name)
        lines = [f'#line 1 "{name}"']
        for line_number, line in enumerate(read_source(name).splitlines(), 1):
            if included := re.fullmatch(r'#include "(.+)"', line):
                line = f'{expand_file(included[1])}\n#line {line_number + 1} "{name}"'
            lines.append("" if line == "#pragma once" else line)
        return "\n".join(lines)

    macros: dict[str, object] = {
        name: f"{value.hex()}f" if isinstance(value, float) else value
        for name, value in SHARED_CONSTANTS.items()
    }
    macros.update(sorted(constants.items()))
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return f"{definitions}{expand_file(file)}\n"


def _parse_declarations(text: str, separator: str) -> list[Declaration]:
    parts = re.sub(r"//.*", "", text).strip().rstrip(separator).split(separator)
    declarations = []
    for part in parts:
        if not (match := _DECLARATION_PATTERN.fullmatch(part)):
            raise ValueError(
                f"Unsupported kernel parameter or field declaration: {part.strip()!r}."
            )
        declarations.append(Declaration(match[1], bool(match[2]), match[3]))
    return declarations


def parse_parameters(source: str, kernel: str) -> list[Declaration]:
    return _parse_declarations(dict(_KERNEL_PATTERN.findall(source))[kernel], ",")


def parse_fields(source: str, struct: str) -> list[Declaration]:
    return _parse_declarations(dict(_STRUCT_PATTERN.findall(source))[struct], ";")
