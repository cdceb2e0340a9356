"""Validation, device operations and size reporting shared by image and audio quantization."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backend import Backend, use_backend
from ..backend.interop import read_matrix, to_numpy
from ..backend.matrix import Array
from ..cluster import KMeans
from ..dispatch import select_backend
from ..files import FilePath, check_writable, is_same_file
from ..workloads import estimate_quantization
from ._quantizer import find_nearest_codes
from ._unique_values import UniqueValues, find_unique_values, look_up_values


class Sizes(NamedTuple):
    """The byte counts of an image or a recording, before and after quantization.

    Attributes
    ----------
    raw : int
        The size of the uncompressed pixels or samples.
    coded : int
        The size of the codes, packed at the minimum bit width, plus the palette or levels.
    input_file, output_file : int or None
        The sizes of the files on disk, or `None` if there is no file.
    """

    raw: int
    coded: int
    input_file: int | None
    output_file: int | None

    @classmethod
    def from_counts(
        cls, codes: int, entries: int, entry_bytes: int, source: Any, output: FilePath | None
    ) -> "Sizes":
        """Compute the sizes from the numbers of codes and of codebook entries.

        Parameters
        ----------
        codes : int
            The number of pixels or samples.
        entries : int
            The number of palette entries or levels.
        entry_bytes : int
            The size of one uncompressed pixel or sample.
        source : object
            The input. If it is a path, it determines `input_file`.
        output : path or None
            The file that was written.

        Returns
        -------
        sizes : Sizes
            The byte counts.
        """
        coded = -(-codes * (entries - 1).bit_length() // 8) + entries * entry_bytes
        input_bytes = os.path.getsize(source) if is_path(source) else None
        output_bytes = None if output is None else os.path.getsize(output)
        return cls(codes * entry_bytes, coded, input_bytes, output_bytes)


class QuantizationContext(NamedTuple):
    """Device operations that take and return host arrays."""

    backend: Backend
    random_state: Any
    verbose: int

    def find_unique_values(self, rows: np.ndarray) -> UniqueValues:
        """Deduplicate `rows`. `inverse` stays on the device, for `expand_duplicates`."""
        unique_rows, counts, inverse = find_unique_values(
            self.backend, self.backend.to_device(rows)
        )
        return UniqueValues(
            self.backend.to_host(unique_rows), self.backend.to_host(counts), inverse
        )

    def expand_duplicates(self, values: np.ndarray, inverse: Array) -> np.ndarray:
        """Expand one value for each unique row to one for each original row."""
        backend = self.backend
        return backend.to_host(look_up_values(backend.xp, backend.to_device(values), inverse))

    def fit_codebook(
        self, rows: np.ndarray, weights: np.ndarray, n_codes: int, **options: Any
    ) -> np.ndarray:
        """Return float64 k-means centers. `rows` must have more than `n_codes` unique rows."""
        options |= {"verbose": self.verbose, "random_state": self.random_state}
        model = KMeans(n_codes, device=self.backend.name, **options)
        return model.fit(rows, sample_weight=weights).cluster_centers_.astype(np.float64)

    def encode_rows(self, rows: np.ndarray, codebook: np.ndarray) -> np.ndarray:
        operands = (read_matrix(operand, self.backend) for operand in (rows, codebook))
        return self.backend.to_host(find_nearest_codes(self.backend, *operands))


@contextmanager
def open_context(
    rows: np.ndarray, n_codes: int, device: str | None, random_state: Any, verbose: int
) -> Iterator[QuantizationContext]:
    backend = select_backend(device, estimate_quantization(rows, n_codes))
    with use_backend(backend):
        yield QuantizationContext(backend, random_state, verbose)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def as_numeric_array(source: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(source):
        raise ValueError(f"{name} has masked values: fill them.")
    array = np.asarray(to_numpy(source))
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a path or an array of real numbers; got {array.dtype}.")
    if not array.size:
        raise ValueError(f"{name} is empty: its shape is {array.shape}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def check_count(name: str, count: Any) -> int:
    if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
        raise ValueError(f"{name} must be a positive integer; got {count!r}.")
    return int(count)


def check_output(output: FilePath | None, suffix: str, source: Any) -> None:
    """Validate the `output` path before the quantization starts."""
    if output is None:
        return
    if is_path(source) and os.path.exists(output) and is_same_file(source, output):
        raise ValueError(f"{os.fspath(output)} is the input: write the result to another file.")
    if Path(output).suffix.lower() != suffix:
        raise ValueError(f"The output must be a {suffix} file; got {os.fspath(output)}.")
    check_writable(output)


def to_decibels(signal: float, noise: float) -> float:
    return 10 * (math.log10(signal) - math.log10(noise)) if noise else math.inf
