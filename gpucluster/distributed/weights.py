"""Weights that stay with their rows on the workers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..data.dataset import Dataset, get_nonzero_row_mask
from ..data.shards import RowBlock
from ..data.weights import Weights, check_weight_range, convert_weights

_EMPTY_INDICES = np.empty(0, np.int64)


class DaskWeights(Weights):
    """A pickled copy omits the dataset, and supports only `get_block_weights`."""

    def __init__(
        self,
        data: Dataset,
        exponent: int,
        has_sample_weight: bool,
        excludes_zero_rows: bool = False,
    ) -> None:
        super().__init__(data.backend, data.n_samples, None, exponent)
        self.data = data
        self.has_sample_weight = has_sample_weight
        self.excludes_zero_rows = excludes_zero_rows
        self.is_uniform = not (has_sample_weight or excludes_zero_rows)
        if not self.is_uniform:
            totals, positive_counts, min_weights = zip(
                *self._map_blocks(_summarize_weights, _EMPTY_INDICES), strict=True
            )
            self.total = sum(totals)
            self.positive_count = sum(positive_counts)
            self.min_weight = min(min_weights)

    @classmethod
    def from_dataset(cls, data: Dataset) -> Weights:
        if data.row_values is not None:
            ranges = np.array(data.map_blocks(_compute_weight_range, reads_rows=False))
            if check_weight_range(ranges.min(), ranges.max()):
                return cls(data, math.frexp(ranges.max())[1], has_sample_weight=True)
        return data.get_uniform_weights()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "data": None, "backend": None}

    def get_block_weights(self, block: RowBlock) -> Weights:
        def read_block_weights() -> Weights:
            block_weights = Weights(block.backend, block.n_samples, None)
            if self.has_sample_weight:
                block_weights = Weights.from_values(
                    block.backend, _read_block_weights(block), self.exponent
                )
            if self.excludes_zero_rows:
                return block_weights.exclude_rows(np.flatnonzero(~get_nonzero_row_mask(block)))
            return block_weights

        return block.get_or_compute(f"weights {self.excludes_zero_rows}", None, read_block_weights)

    def take_rows(self, rows: np.ndarray | slice) -> Weights:
        if self.is_uniform:
            return super().take_rows(rows)
        unique_rows, inverse = np.unique(np.r_[rows], return_inverse=True)
        host = np.concatenate(self._map_blocks(_gather_weights, unique_rows))[inverse]
        return Weights(self.backend, len(host), host, self.exponent)

    def find_quantile_rows(
        self, quantiles: np.ndarray, excluded_rows: np.ndarray | None = None
    ) -> np.ndarray:
        if self.is_uniform:
            return super().find_quantile_rows(quantiles, excluded_rows)
        excluded_rows = _EMPTY_INDICES if excluded_rows is None else excluded_rows
        totals = np.array(
            [summary[0] for summary in self._map_blocks(_summarize_weights, excluded_rows)]
        )
        end_quantiles = np.cumsum(totals) / np.cumsum(totals)[-1]
        block_indices = end_quantiles.searchsorted(quantiles, side="right")
        start_quantiles = np.append(0, end_quantiles)[block_indices]
        local_quantiles = np.minimum(
            (quantiles - start_quantiles) / (end_quantiles[block_indices] - start_quantiles),
            1 - 2.0**-53,
        )
        all_starts = np.array(self.data.map_blocks(_get_block_start, reads_rows=False))
        block_starts = all_starts[block_indices]
        return np.add.reduce(
            self._map_blocks(_find_quantile_rows, block_starts, local_quantiles, excluded_rows)
        )

    def _map_blocks(self, task: Any, *args: Any) -> list[Any]:
        return self.data.map_blocks(task, self, *args, reads_rows=self.excludes_zero_rows)


def _read_block_weights(block: RowBlock) -> np.ndarray:
    return convert_weights(block.row_values, block.n_samples)


def _compute_weight_range(block: RowBlock) -> tuple[float, float]:
    values = _read_block_weights(block)
    return values.min(), values.max()


def _get_block_start(block: RowBlock) -> int:
    return block.start


def _exclude_block_rows(block: RowBlock, weights: Weights, excluded_rows: np.ndarray) -> Weights:
    return weights.get_block_weights(block).exclude_rows(block.to_local_indices(excluded_rows))


def _summarize_weights(
    block: RowBlock, weights: Weights, excluded_rows: np.ndarray
) -> tuple[float, int, Any]:
    block_weights = _exclude_block_rows(block, weights, excluded_rows)
    return block_weights.total, block_weights.positive_count, block_weights.min_weight


def _gather_weights(block: RowBlock, weights: Weights, rows: np.ndarray) -> np.ndarray:
    return weights.get_block_weights(block).to_array()[block.to_local_indices(rows)]


def _find_quantile_rows(
    block: RowBlock,
    weights: Weights,
    block_starts: np.ndarray,
    quantiles: np.ndarray,
    excluded_rows: np.ndarray,
) -> np.ndarray:
    """Return the rows of the quantiles that fall in `block`, and 0 for the others."""
    rows = np.zeros(len(quantiles), np.int64)
    is_in_block = block_starts == block.start
    if is_in_block.any():
        block_weights = _exclude_block_rows(block, weights, excluded_rows)
        rows[is_in_block] = block.start + block_weights.find_quantile_rows(quantiles[is_in_block])
    return rows
