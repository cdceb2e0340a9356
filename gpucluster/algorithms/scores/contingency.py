"""The contingency table: the row count of each pair of labels."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_consistent_length

from ...backend import Backend
from ...data.labels import Labels, read_labels, sort_classes


class ContingencyCells(NamedTuple):
    """The nonzero cells, on the host."""

    row_names: np.ndarray
    column_names: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    counts: np.ndarray  # int64


def count_cells(true: Labels, predicted: Labels) -> ContingencyCells:
    rows, columns, counts = true.backend.scores.count_label_pairs(
        true.codes, predicted.codes, (true.n_clusters, predicted.n_clusters)
    )
    return ContingencyCells(
        true.classes, predicted.classes, rows.copy(), columns.copy(), counts.astype(np.int64)
    )


EMPTY_CELLS = ContingencyCells(*[np.empty(0, np.int64)] * 5)


def build_contingency_cells(
    labels_true: Any, labels_pred: Any, backend: Backend
) -> ContingencyCells:
    true = read_labels(labels_true, backend, "labels_true")
    predicted = read_labels(labels_pred, backend, "labels_pred")
    check_label_lengths(true.n_samples, predicted.n_samples)
    return count_cells(true, predicted) if true.n_samples else EMPTY_CELLS


def check_label_lengths(true: int, predicted: int) -> None:
    """The message starts with scikit-learn's, which programs match on."""
    if true != predicted:
        try:
            check_consistent_length(range(true), range(predicted))
        except ValueError as error:
            details = f"labels_true has {true} and labels_pred has {predicted}"
            raise ValueError(f"{error}: {details}.") from None


def append_batch(parts: list[ContingencyCells], batch: ContingencyCells) -> list[ContingencyCells]:
    """Merging only tables of similar size keeps the total time near linear."""
    if parts:  # incompatible label types must raise now, not in a later merge
        merge_cells([_make_single_cell(parts[0]), _make_single_cell(batch)])
    parts = [*parts, batch]
    while len(parts) > 1 and len(parts[-2].counts) <= 2 * len(parts[-1].counts):
        parts[-2:] = [merge_cells(parts[-2:])]
    return parts


def _make_single_cell(cells: ContingencyCells) -> ContingencyCells:
    zero = np.zeros(1, np.int64)
    return ContingencyCells(cells.row_names[:1], cells.column_names[:1], zero, zero, zero)


def merge_cells(parts: list[ContingencyCells]) -> ContingencyCells:
    row_names, rows = _merge_axis([(p.row_names, p.rows) for p in parts], "labels_true")
    column_names, columns = _merge_axis([(p.column_names, p.columns) for p in parts], "labels_pred")
    cells, inverse = np.unique(rows * len(column_names) + columns, return_inverse=True)
    counts = np.zeros(len(cells), np.int64)
    np.add.at(counts, inverse, np.concatenate([part.counts for part in parts]))
    return ContingencyCells(row_names, column_names, *np.divmod(cells, len(column_names)), counts)


def _merge_axis(
    axes: list[tuple[np.ndarray, np.ndarray]], name: str
) -> tuple[np.ndarray, np.ndarray]:
    classes, part_inverses = merge_label_names([classes for classes, _ in axes], name)
    return classes, np.concatenate(
        [new[old] for new, (_, old) in zip(part_inverses, axes, strict=True)]
    )


def merge_label_names(
    class_arrays: list[np.ndarray], name: str
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the sorted unique classes, and for each input array its indices into them."""
    # NumPy's common dtype would lose precision.
    if len({classes.dtype.kind for classes in class_arrays}) > 1:
        class_arrays = [classes.astype(object) for classes in class_arrays]
    classes, inverse = sort_classes(np.concatenate(class_arrays), name)
    return classes, np.split(inverse, np.cumsum([len(array) for array in class_arrays])[:-1])
