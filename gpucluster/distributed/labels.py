"""Labels that stay with their rows on the workers."""

import math
from typing import Any

import dask
import dask.array as da
import numpy as np

from ..algorithms.scores.contingency import (
    ContingencyCells,
    build_contingency_cells,
    merge_cells,
    merge_label_names,
)
from ..backend.interop import is_dask, to_numpy
from ..backend.matrix import Array
from ..backend.points import cached_property
from ..data.dataset import Dataset
from ..data.labels import Labels, read_labels
from ..data.shards import RowBlock
from ..dispatch import select_backend
from ..workloads import estimate_scan
from .chunks import as_dask_array, as_row_chunks, as_row_values, resolve_chunk_sizes

_MERGE_FAN_IN = 16


class DaskLabels(Labels):
    """The global classes and their sizes. Each block encodes its own labels."""

    def __init__(self, data: Dataset) -> None:
        classes, sizes, first_indices = zip(
            *data.map_blocks(_count_block_labels, reads_rows=False), strict=True
        )
        self.data = data
        self.backend = data.backend
        self._n = data.n_samples
        self.classes, class_indices = merge_label_names(list(classes), "labels")
        self.sizes = np.zeros(self.n_clusters, np.int64)
        self.first_indices = np.full(self.n_clusters, data.n_samples)
        np.add.at(self.sizes, np.concatenate(class_indices), np.concatenate(sizes))
        np.minimum.at(
            self.first_indices, np.concatenate(class_indices), np.concatenate(first_indices)
        )

    @property
    def n_samples(self) -> int:
        return self._n

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("classes", "sizes", "_n")}

    @cached_property
    def codes(self) -> Array:
        """All codes, gathered from the workers. Only the unsampled silhouette needs them."""
        return self.backend.to_device(self.data.concatenate_results(self._gather_codes(None)))

    def take_rows(self, rows: Array) -> Labels:
        unique_rows, inverse = np.unique(self.backend.to_host(rows), return_inverse=True)
        return self.wrap_subset(
            self.backend.to_device(np.concatenate(self._gather_codes(unique_rows))[inverse])
        )

    def _gather_codes(self, rows: np.ndarray | None) -> list[np.ndarray]:
        return self.data.map_blocks(_get_block_codes, self, rows, reads_rows=False)

    def get_block_codes(self, block: RowBlock) -> Array:
        def encode_labels() -> Array:
            block_labels = read_labels(block.row_values, block.backend)
            class_indices = merge_label_names([self.classes, block_labels.classes], "labels")[1][1]
            return block.backend.to_device(class_indices.astype(np.int32))[block_labels.codes]

        return block.get_or_compute("codes", None, encode_labels)


def _get_block_codes(block: RowBlock, labels: Labels, rows: np.ndarray | None) -> np.ndarray:
    codes = block.backend.to_host(labels.get_block_codes(block))
    return codes if rows is None else codes[block.to_local_indices(rows)]


def _count_block_labels(block: RowBlock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    block_labels = read_labels(block.row_values, block.backend)
    return block_labels.classes, block_labels.sizes, block_labels.first_indices + block.start


def drop_label(data: Any, labels: Any, ignored: Any) -> tuple[da.Array, da.Array, da.Array]:
    """Return the rows whose label is not `ignored`, their labels, and their mask."""
    X = resolve_chunk_sizes(as_row_chunks(data))
    labels = as_row_values(labels, X.chunks[0], "labels")
    mask = labels.map_blocks(_is_other_label, ignored, meta=np.empty(0, bool))
    return X[mask], labels[mask], mask


def _is_other_label(labels: Any, ignored: Any) -> np.ndarray:
    return np.asarray(to_numpy(labels) != ignored)


def count_cells_by_chunk(
    labels_true: Any, labels_pred: Any, device: str | None
) -> ContingencyCells:
    """Count on the workers and transfer only the counts. One input may be a local array."""
    reference = as_dask_array(labels_true if is_dask(labels_true) else labels_pred)
    if reference.ndim == 0:
        raise ValueError("Labels must be 1D, with one for each row; got shape ().")
    if math.isnan(reference.shape[0]):
        reference = resolve_chunk_sizes(reference)
    sizes = reference.chunks[0]
    # Optimizing the two graphs separately would compute their common dependencies twice.
    true = as_row_values(labels_true, sizes, "labels_true").to_delayed(optimize_graph=False)
    predicted = as_row_values(labels_pred, sizes, "labels_pred").to_delayed(optimize_graph=False)
    parts = [
        dask.delayed(_count_chunk_cells)(*pair, device)
        for pair in zip(true, predicted, strict=True)
    ]
    while len(parts) > 1:
        starts = range(0, len(parts), _MERGE_FAN_IN)
        parts = [dask.delayed(_merge_nonempty_cells)(*parts[i : i + _MERGE_FAN_IN]) for i in starts]
    return parts[0].compute()


def _count_chunk_cells(labels_true: Any, labels_pred: Any, device: str | None) -> ContingencyCells:
    backend = select_backend(device, estimate_scan("labels", labels_true, labels_pred))
    with backend.activate_device():
        return build_contingency_cells(labels_true, labels_pred, backend)


def _merge_nonempty_cells(*parts: ContingencyCells) -> ContingencyCells:
    nonempty_parts = [part for part in parts if len(part.counts)]
    return merge_cells(nonempty_parts) if nonempty_parts else parts[0]
