"""Sentinels, tight groups, curves and small batches, each against a call on normal rows."""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import gpucluster

MAX_RATIO = 3
"""The target: a degenerate input's time over that of normal rows."""

_SENTINEL = -999_999_999
_WARM_UP_ROWS = 5000
_BIRCH_FEATURES = 20
_BIRCH_BATCH_ROWS = 100


def replace_values(X: np.ndarray, *sentinels: float, column_count: int = 1) -> np.ndarray:
    """Each sentinel takes as large a random part of the first columns as the original values."""
    choices = np.random.default_rng(1).integers(0, len(sentinels) + 1, (len(X), column_count))
    X = X.copy()
    for index, sentinel in enumerate(sentinels):
        X[:, :column_count][choices == index] = sentinel
    return X


def displace_groups(X: np.ndarray, group_count: int) -> np.ndarray:
    rng = np.random.default_rng(1)
    return X + 1e9 * rng.standard_normal((group_count, X.shape[1]))[np.arange(len(X)) % group_count]


def make_spiral(X: np.ndarray) -> np.ndarray:
    angles = np.linspace(0, 30, len(X))
    spiral = np.zeros_like(X)
    spiral[:, 0] = angles * np.cos(angles)
    spiral[:, 1] = angles * np.sin(angles)
    return spiral


INPUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sentinel": lambda X: replace_values(X, _SENTINEL),
    "float32 sentinel": lambda X: replace_values(X, _SENTINEL).astype(np.float32),
    "two sentinels": lambda X: replace_values(X, _SENTINEL, -888_888_888),
    "two columns": lambda X: replace_values(X, _SENTINEL, column_count=2),
    "1e30": lambda X: replace_values(X, 1e30),
    "timestamps": lambda X: replace_values(X + 1.7e9 * np.eye(1, X.shape[1]), 0),
    "3 groups": lambda X: displace_groups(X, 3),
    "1,000 groups": lambda X: displace_groups(X, 1000),
    "spiral": make_spiral,
}


def make_calls(normal_rows: np.ndarray, device: str) -> dict[str, Callable[[np.ndarray], Any]]:
    kneighbors = functools.partial(gpucluster.kneighbors, device=device)
    eps = float(np.median(kneighbors(normal_rows[:200], normal_rows)[0][:, -1]))
    return {
        "kneighbors": kneighbors,
        "queries": lambda X: kneighbors(X, normal_rows),
        "DBSCAN": gpucluster.DBSCAN(eps, device=device).fit,
        "HDBSCAN": gpucluster.HDBSCAN(device=device).fit,
        "Ward": gpucluster.AgglomerativeClustering(device=device).fit,
        "single": gpucluster.AgglomerativeClustering(linkage="single", device=device).fit,
    }


def fit_batches(X: np.ndarray, device: str) -> Any:
    model = gpucluster.Birch(n_clusters=None, compute_labels=False, device=device)
    for start in range(0, len(X), _BIRCH_BATCH_ROWS):
        model.partial_fit(X[start : start + _BIRCH_BATCH_ROWS])
    return model.subcluster_centers_


def measure_seconds(call: Callable[[np.ndarray], Any], X: np.ndarray) -> float:
    call(X[:_WARM_UP_ROWS])
    start = time.perf_counter()
    call(X)
    return time.perf_counter() - start


def main(arguments: list[str] | None = None) -> int:
    """Print a Markdown table. The exit status is 1 if a ratio misses its target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    rng = np.random.default_rng(0)
    ratios = []
    normal_rows = rng.standard_normal((options.rows, options.features))

    print(f"| Call | Normal rows, s | {' | '.join(INPUTS)} |\n|---|{'--:|' * (1 + len(INPUTS))}")
    for name, call in make_calls(normal_rows, options.device).items():
        seconds = measure_seconds(call, normal_rows)
        row = [measure_seconds(call, make(normal_rows)) / seconds for make in INPUTS.values()]
        cells = (f"**{ratio:.1f}**" if ratio > MAX_RATIO else f"{ratio:.1f}" for ratio in row)
        print(f"| {name} | {seconds:.3f} | {' | '.join(cells)} |", flush=True)
        ratios += row

    X = rng.standard_normal((options.rows // 10, _BIRCH_FEATURES))
    call = functools.partial(fit_batches, device=options.device)
    small, large = (measure_seconds(call, rows) for rows in (X[: len(X) // 10], X))
    ratios.append(large / small / 10)
    print(
        f"\nBirch.partial_fit, {len(X):,} rows: {large:.2f} s, {large / small:.1f} times a tenth."
    )
    return int(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
