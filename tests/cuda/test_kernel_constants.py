"""Constants that are defined both in a kernel and in Python have the same value."""

import re
from pathlib import Path

import pytest

from gpucluster.backend import kernel_source
from gpucluster.backend.cpu.hierarchy import knn_linkage

pytestmark = pytest.mark.cpu_only

WRAPPER_DIRECTORY = Path(kernel_source.__file__).parent / "cuda"
DUPLICATED_CONSTANTS = [
    "LEAF_SIZE",
    "MAX_BLOCK_WIDTH",
    "MAX_BRUTE_FORCE_BLOCK_SIZE",
    "MIRROR_TILE_SIZE",
    "PANEL_PITCH",
    "PREFETCH_COUNT",
    "THREADS_PER_COLUMN",
    "TILE_COLUMNS",
    "TILE_ROWS",
    "TRAVERSAL_BLOCK_SIZE",
]


def find_definitions(pattern, paths):
    texts = (path.read_text(encoding="utf-8") for path in paths)
    return [match.strip() for text in texts for match in re.findall(pattern, text, re.MULTILINE)]


@pytest.mark.parametrize("name", DUPLICATED_CONSTANTS)
def test_wrapper_constant_matches_kernel(name):
    kernel_paths = kernel_source.get_source_paths().values()
    expected = find_definitions(rf"^constexpr int {name} = ([^;]+);", kernel_paths)
    actual = find_definitions(rf"^_?{name} = ([^#\n]+)", WRAPPER_DIRECTORY.rglob("*.py"))
    assert len(expected) == 1
    assert actual == expected


@pytest.mark.parametrize("name", ["RELATIVE_MARGIN", "MIN_RADIUS"])
def test_knn_linkage_constant_matches_cpu(name):
    kernel_path = kernel_source.get_source_paths()["knn_linkage.cu"]
    (literal,) = find_definitions(rf"^constexpr double {name} = ([^;]+);", [kernel_path])
    assert float.fromhex(literal) == getattr(knn_linkage, f"_{name}")
