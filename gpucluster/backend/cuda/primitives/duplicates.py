"""Duplicate rows, found by sorting their hashes (cuda_kernels/primitives/duplicates.cu)."""

from typing import Any

import cupy
import numpy as np

from ...matrix import Array
from ..launch import get_kernel
from ..structs import ceil_power_of_two

_WORDS_PER_LANE = 8


def find_first_duplicates(rows: Array) -> Array:
    rows = cupy.asarray(rows, order="C")
    hashes = _hash_rows(rows)
    first_duplicates = cupy.empty(len(rows), np.int32)
    _launch_row_kernel(
        "find_first_duplicates", rows, hashes, cupy.argsort(hashes, kind="stable"), first_duplicates
    )
    return first_duplicates


def _hash_rows(rows: Array) -> Array:
    hashes = cupy.empty(len(rows), np.uint64)
    _launch_row_kernel("hash_rows", rows, hashes)
    return hashes


def _launch_row_kernel(name: str, rows: Array, *args: Any) -> None:
    n_samples, n_features = rows.shape
    is_half = rows.itemsize == 2
    word_count = n_features if is_half else n_features * rows.itemsize // 4
    lanes = ceil_power_of_two(-(-word_count // _WORDS_PER_LANE), 32)
    kernel = get_kernel(name, WORD_TYPE="unsigned short" if is_half else "unsigned")
    kernel(n_samples * lanes, rows, n_samples, word_count, lanes, *args)
