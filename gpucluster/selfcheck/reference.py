"""The inputs of the checks, their float64 distances, and the comparison of results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..backend import Backend
from ..backend.interop import read_matrix, to_numpy
from ..backend.matrix import Matrix
from ..backend.progress import ProgressCallback

_MAX_STALLED_STEPS = 20


class MismatchError(Exception):
    """A result differs from its reference."""


class RowFormat(NamedTuple):
    """The properties of an input that select a kernel variant."""

    feature_count: int
    dtype: type
    is_sparse: bool = False

    def describe_format(self) -> str:
        layout = "sparse" if self.is_sparse else "dense"
        return f"{layout} {np.dtype(self.dtype)} rows of {self.feature_count} features"

    @property
    def tolerance(self) -> float:
        """The documented relative error of a returned distance."""
        return 1e-5 if self.dtype is np.float32 else 1e-9

    def make_rows(self, row_count: int, seed: int = 0) -> np.ndarray:
        """Four overlapping Gaussian clusters, as float64 values that `dtype` holds exactly."""
        random_state = np.random.RandomState(seed)  # its stream is the same in all NumPy versions
        rows = random_state.standard_normal((row_count, self.feature_count))
        rows[:, :2] += 2 * random_state.randint(2, size=(row_count, 2))
        if self.is_sparse:
            rows[:, 2:] *= random_state.random_sample(rows[:, 2:].shape) < 0.2
        return self.round_values(rows)

    def round_values(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype).astype(np.float64)

    def upload_rows(self, rows: np.ndarray, backend: Backend) -> Matrix:
        rows = rows.astype(self.dtype)
        return read_matrix(sparse.csr_array(rows) if self.is_sparse else rows, backend)


LOW_DIMENSIONAL = RowFormat(2, np.float32)
LOW_DIMENSIONAL_FLOAT64 = RowFormat(2, np.float64)
# Uses tensor cores, several chunks per tile, and a projected tree.
HIGH_DIMENSIONAL = RowFormat(72, np.float32)
SPARSE = RowFormat(40, np.float32, is_sparse=True)
DENSE_FORMATS = LOW_DIMENSIONAL, LOW_DIMENSIONAL_FLOAT64, HIGH_DIMENSIONAL
ALL_FORMATS = (*DENSE_FORMATS, SPARSE)


@contextmanager
def label_mismatches(row_format: RowFormat) -> Iterator[None]:
    """Add the input format to the message of a mismatch."""
    try:
        yield
    except MismatchError as error:
        raise MismatchError(f"{error}, on {row_format.describe_format()}") from None


def compute_distances(X: np.ndarray, Y: np.ndarray, metric: str = "euclidean") -> np.ndarray:
    if metric == "cosine":
        X, Y = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (X, Y))
        return compute_distances(X, Y) ** 2 / 2
    order = 1 if metric == "manhattan" else 2
    return np.array([np.linalg.norm(Y - row, order, axis=1) for row in X])


def compare_values(
    name: str, actual: Any, expected: Any, rtol: float = 0.0, atol: float = 0.0
) -> None:
    """Raise `MismatchError` unless all values agree. NaN agrees with nothing."""
    actual = np.asarray(to_numpy(actual))
    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        raise MismatchError(f"{name}: expected the shape {expected.shape}, got {actual.shape}")
    differs = ~np.isclose(actual, expected, rtol, atol)
    if differs.any():
        raise MismatchError(
            f"{name}: {np.count_nonzero(differs)} of {differs.size} values differ; the first is "
            f"{actual[differs][0]:.9g}, expected {expected[differs][0]:.9g}"
        )


def make_stall_guard() -> ProgressCallback:
    """A progress callback that ends a loop which a wrong kernel would make infinite."""
    stalled_step_count = 0

    def record_progress(count: int) -> None:
        nonlocal stalled_step_count
        stalled_step_count = 0 if count > 0 else stalled_step_count + 1
        if stalled_step_count > _MAX_STALLED_STEPS:
            raise MismatchError(f"no progress in {_MAX_STALLED_STEPS} consecutive steps")

    return record_progress
