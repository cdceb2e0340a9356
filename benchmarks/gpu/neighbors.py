"""GPU benchmarks of exact nearest-neighbor search: each row against all rows."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.gpu.common import MAX_BLOCK_ELEMENTS, import_torch, load_cupy, time_on_gpu
from benchmarks.harness.inputs import compute_reference_distances
from benchmarks.harness.model import (
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    SkipCase,
    Suite,
)

_MAX_TORCH_ROWS = 200_000


def _time_search(search: Callable[[], Any], is_profiled: bool = False) -> Call:
    def run_once() -> Output:
        output, indices = time_on_gpu(search, is_profiled)
        return {**output, "indices": indices.get() if is_profiled else indices.cpu().numpy()}

    return run_once


def prepare_gpucluster_search(case: Case, inputs: Inputs) -> Call:
    X = load_cupy().asarray(inputs.X)
    from gpucluster import kneighbors

    return _time_search(lambda: kneighbors(X, k=case.k, device="cuda")[1], is_profiled=True)


def prepare_torch_search(case: Case, inputs: Inputs) -> Call:
    """Blocks of the expanded square in float16 on cuBLAS, then `topk`."""
    if case.n_samples > _MAX_TORCH_ROWS:
        raise SkipCase("too slow")
    torch = import_torch()
    X = torch.from_numpy(inputs.X).cuda().half()

    def search_neighbors() -> Any:
        bias = (X.float().square().sum(dim=1) / -2).half()
        blocks = X.split(max(1, 4 * MAX_BLOCK_ELEMENTS // case.n_samples))
        return torch.cat([torch.addmm(bias, block, X.T).topk(case.k).indices for block in blocks])

    return _time_search(search_neighbors)


def prepare_flashlib_search(case: Case, inputs: Inputs) -> Call:
    """Use float16 as its authors do, except below 16 features, where that is too imprecise."""
    X = import_torch().from_numpy(inputs.X).cuda()
    X = X.half() if case.n_features >= 16 else X
    flash_knn = importlib.import_module("flashlib").flash_knn
    return _time_search(lambda: flash_knn(X, X, case.k)[1])


def verify_neighbors(case: Case, inputs: Inputs, output: Output) -> float:
    """Return the mean neighbor distance of 16 rows, divided by its float64 minimum."""
    rows = np.linspace(0, case.n_samples - 1, 16).astype(int)
    distances = compute_reference_distances(inputs.X[rows], inputs.X)
    actual = np.take_along_axis(distances, output["indices"][rows].astype(np.int64), axis=1)
    ratio = actual.sum() / np.sort(distances)[:, : case.k].sum()
    if not abs(ratio - 1) < 0.01:
        raise InvalidOutputError(f"the neighbors are {ratio:.3g} times as far as the nearest rows")
    return float(ratio)


_make_case = partial(Case, k=10, target_speedup=2)


SUITES = [
    Suite(
        "neighbors",
        "The 10 nearest neighbors of each row, on the GPU",
        [
            _make_case("uniform", 1_000_000, 3),
            _make_case("blobs", 200_000, 32),
            _make_case("embeddings", 100_000, 768),
        ],
        [
            Implementation("gpucluster", prepare_gpucluster_search),
            Implementation("torch", prepare_torch_search, "torch"),
            Implementation(
                "FlashLib", prepare_flashlib_search, "flashlib", compiles_per_shape=True
            ),
        ],
        verify_neighbors,
        cost_tolerance=0.01,
    ),
]
