"""The contingency table of two labelings, and the scores computed from it."""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, Self

import numpy as np
import scipy.sparse
import sklearn
from sklearn.utils import check_array

from ...algorithms.scores.contingency import (
    EMPTY_CELLS,
    ContingencyCells,
    append_batch,
    build_contingency_cells,
    check_label_lengths,
    merge_cells,
)
from ...backend import compute_expected_mutual_info, get_backend
from ...backend.interop import is_dask, to_numpy
from ...data.streaming import plan_label_batches
from ...dispatch import select_backend
from ...workloads import estimate_scan

_AVERAGES: dict[str, Callable[[float, float], float]] = {
    "arithmetic": lambda a, b: (a + b) / 2,
    "geometric": lambda a, b: a if a == b else math.sqrt(a * b),
    "max": max,
    "min": min,
}


def _get_average_function(method: str) -> Callable[[float, float], float]:
    if not isinstance(method, str) or method not in _AVERAGES:
        raise ValueError(f"average_method must be one of {', '.join(_AVERAGES)}; got {method!r}.")
    return _AVERAGES[method]


def _check_non_negative(value: object, name: str) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number of at least 0; got {value!r}.")


def _count_ordered_pairs(sizes: np.ndarray) -> int:
    """Count the ordered pairs of distinct rows within groups of `sizes`, without overflow."""
    if sizes.sum() >= 2**31:
        sizes = sizes.astype(object)
    return int((sizes * (sizes - 1)).sum())


def _compute_entropy(sizes: np.ndarray) -> float:
    n_samples = float(sizes.sum())
    return float((sizes * np.log(n_samples / sizes)).sum()) / n_samples if n_samples else 0.0


class Contingency:
    """The contingency table of two labelings, and all scores that are computed from it.

    Rows are counted once, on the device. The table is stored on the host, and holds only the
    nonzero cells.

    Parameters
    ----------
    labels_true, labels_pred : array of shape (n,), default=None
        The reference labels and the cluster labels: numbers, strings or categoricals. Omit both to
        start with an empty table.
    device : str, default=None
        "auto", "cpu", "cuda" or "cuda:N". `None` uses `GPUCLUSTER_DEVICE`, or "auto" if unset.

    Examples
    --------
    >>> table = Contingency(["a", "a"], [7, 7]).update(["b", "b"], [7, -1])
    >>> table.matrix()
    array([[0, 2],
           [1, 1]])
    >>> table.rand()
    0.5
    """

    def __init__(
        self, labels_true: Any = None, labels_pred: Any = None, *, device: str | None = None
    ) -> None:
        self.device = device
        self._parts: list[ContingencyCells] = []
        if labels_true is not None or labels_pred is not None:
            self.update(labels_true, labels_pred)

    @classmethod
    def from_matrix(cls, counts: Any) -> Self:
        """Create a table from a dense or sparse matrix of counts, with true labels in rows.

        Parameters
        ----------
        counts : array or sparse matrix of shape (n_classes, n_clusters)
            Non-negative counts.

        Returns
        -------
        table : Contingency
            Its labels are the indices of the nonzero rows and columns.
        """
        counts = check_array(to_numpy(counts), accept_sparse=True, input_name="contingency")
        entries = scipy.sparse.coo_array(counts.astype(np.int64))
        if entries.nnz and entries.data.min() < 0:
            raise ValueError("contingency contains a negative count.")
        entries.sum_duplicates()
        entries.eliminate_zeros()
        rows, columns = (
            np.unique(indices, return_inverse=True) for indices in (entries.row, entries.col)
        )
        table = cls()
        table._parts = [ContingencyCells(rows[0], columns[0], rows[1], columns[1], entries.data)]
        return table

    def update(self, labels_true: Any, labels_pred: Any) -> Self:
        """Add a batch of rows, which may contain new labels. An invalid batch changes nothing.

        Parameters
        ----------
        labels_true : array of shape (n,)
            The reference label of each row.
        labels_pred : array of shape (n,)
            The cluster label of each row.

        Returns
        -------
        self : Contingency
            The updated table.
        """
        parts = self._parts
        for cells in self._iter_batch_cells(labels_true, labels_pred):
            parts = append_batch(parts, cells) if len(cells.counts) else parts
        self._parts = parts
        return self

    def _iter_batch_cells(self, labels_true: Any, labels_pred: Any) -> Iterator[ContingencyCells]:
        if is_dask(labels_true) or is_dask(labels_pred):
            from ...distributed import count_cells_by_chunk

            yield count_cells_by_chunk(labels_true, labels_pred, self.device)
            return
        backend = select_backend(self.device, estimate_scan("labels", labels_true, labels_pred))
        if batches := plan_label_batches(labels_true, labels_pred, backend):
            check_label_lengths(labels_true.shape[0], labels_pred.shape[0])
        for pair in (
            ((labels_true[rows], labels_pred[rows]) for rows in batches)
            if batches
            else [(labels_true, labels_pred)]
        ):
            with backend.activate_device():
                cells = build_contingency_cells(*pair, backend)
            yield cells

    @property
    def _cells(self) -> ContingencyCells:
        if len(self._parts) > 1:
            self._parts = [merge_cells(self._parts)]
        return self._parts[0] if self._parts else EMPTY_CELLS

    @property
    def classes(self) -> np.ndarray:
        """The distinct true labels, sorted: the rows of the table."""
        return self._cells.row_names.copy()

    @property
    def clusters(self) -> np.ndarray:
        """The distinct predicted labels, sorted: the columns of the table."""
        return self._cells.column_names.copy()

    @property
    def n_samples(self) -> int:
        """The number of rows counted."""
        return int(self._cells.counts.sum())

    def matrix(
        self, *, eps: float | None = None, sparse: bool = False, dtype: Any = np.int64
    ) -> Any:
        """Return the counts as a NumPy array, plus `eps` if given, or as CSR if `sparse`.

        Parameters
        ----------
        eps : float, default=None
            A constant added to every cell. Not allowed with `sparse=True`.
        sparse : bool, default=False
            Whether to return a SciPy CSR matrix instead of a NumPy array.
        dtype : NumPy dtype, default=np.int64
            The dtype of the counts.

        Returns
        -------
        counts : array or sparse matrix of shape (n_classes, n_clusters)
            Rows correspond to `classes`, and columns to `clusters`.
        """
        cells = self._cells
        shape = (len(cells.row_names), len(cells.column_names))
        counts = cells.counts.astype(dtype)
        if eps is not None:
            _check_non_negative(eps, "eps")
            if sparse:
                raise ValueError("Cannot set 'eps' when sparse=True: it would fill every cell.")
        if counts.dtype.kind in "iu" and (counts != cells.counts).any():
            raise ValueError(f"dtype={counts.dtype} cannot hold a count of {cells.counts.max()}.")
        if sparse:
            uses_sparse_arrays = sklearn.get_config().get("sparse_interface") == "sparray"
            sparse_class = scipy.sparse.csr_array if uses_sparse_arrays else scipy.sparse.csr_matrix
            return sparse_class((counts, (cells.rows, cells.columns)), shape)
        description = f"A dense table of {shape[0]:,} x {shape[1]:,} counts (try sparse=True)"
        get_backend("cpu").check_available_memory(math.prod(shape) * counts.itemsize, description)
        table = np.zeros(shape, dtype)
        table[cells.rows, cells.columns] = counts
        return table if eps is None else table + eps

    def _compute_marginals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sizes of the classes and of the clusters."""
        cells = self._cells
        sizes = (np.bincount(indices, cells.counts) for indices in (cells.rows, cells.columns))
        return next(sizes).astype(np.int64), next(sizes).astype(np.int64)

    def _count_pairs(self) -> tuple[int, int, int, int]:
        """Count the ordered pairs that share no label, only a cluster, only a class, and both."""
        n_samples = self.n_samples
        both = _count_ordered_pairs(self._cells.counts)
        in_class, in_cluster = map(_count_ordered_pairs, self._compute_marginals())
        return (
            n_samples * (n_samples - 1) - in_class - in_cluster + both,
            in_cluster - both,
            in_class - both,
            both,
        )

    def pair_confusion(self) -> np.ndarray:
        """Count ordered pairs of rows by whether they share a class (row) and a cluster (column).

        Returns
        -------
        counts : array of shape (2, 2)
            Index 1 means that the pair has equal labels.
        """
        pairs = self._count_pairs()
        return np.array(pairs, np.int64 if max(pairs) < 2**63 else object).reshape(2, 2)

    def rand(self) -> float:
        """Compute the Rand index: the fraction of pairs on which the labelings agree.

        Returns
        -------
        score : float
            From 0 to 1.
        """
        neither, cluster_only, class_only, both = pairs = self._count_pairs()
        return (neither + both) / sum(pairs) if cluster_only or class_only else 1.0

    def adjusted_rand(self) -> float:
        """Compute the Rand index, rescaled so that its expectation for random labels is 0.

        Returns
        -------
        score : float
            1 for equal partitions; may be negative.
        """
        neither, cluster_only, class_only, both = self._count_pairs()
        if not (cluster_only or class_only):
            return 1.0
        denominator = (both + class_only) * (neither + class_only)
        denominator += (both + cluster_only) * (neither + cluster_only)
        return 2 * (both * neither - class_only * cluster_only) / denominator

    def fowlkes_mallows(self) -> float:
        """Compute the geometric mean of the pairwise precision and recall.

        Returns
        -------
        score : float
            From 0 to 1.
        """
        _, cluster_only, class_only, both = self._count_pairs()
        return math.sqrt(both**2 / ((both + class_only) * (both + cluster_only))) if both else 0.0

    def _compute_information(self) -> tuple[float, float, float]:
        """Return the mutual information, and the entropies of the classes and the clusters."""
        cells = self._cells
        class_sizes, cluster_sizes = self._compute_marginals()
        entropies = _compute_entropy(class_sizes), _compute_entropy(cluster_sizes)
        if len(cells.counts) == len(class_sizes) == len(cluster_sizes):
            return (entropies[0],) * 3
        if len(cells.counts) in (len(class_sizes), len(cluster_sizes)):  # one refines the other
            return min(entropies), *entropies
        n_samples = float(self.n_samples)
        products = class_sizes.astype(np.float64)[cells.rows] * cluster_sizes[cells.columns]
        mutual_info = (
            float((cells.counts * np.log(cells.counts * n_samples / products)).sum()) / n_samples
        )
        return min(max(mutual_info, 0.0), *entropies), *entropies

    def mutual_info(self) -> float:
        """Compute the mutual information of the two labelings, in nats.

        Returns
        -------
        score : float
            At least 0.
        """
        return self._compute_information()[0]

    def normalized_mutual_info(self, *, average_method: str = "arithmetic") -> float:
        """Compute the mutual information divided by an average of the two entropies.

        Parameters
        ----------
        average_method : {"arithmetic", "geometric", "min", "max"}, default="arithmetic"
            How the two entropies are combined into the normalizer.

        Returns
        -------
        score : float
            From 0 to 1.
        """
        average = _get_average_function(average_method)
        mutual_info, *entropies = self._compute_information()
        return mutual_info / average(*entropies) if mutual_info else float(not any(entropies))

    def adjusted_mutual_info(self, *, average_method: str = "arithmetic") -> float:
        """Compute the normalized mutual information, rescaled to expect 0 for random labels.

        Parameters
        ----------
        average_method : {"arithmetic", "geometric", "min", "max"}, default="arithmetic"
            How the two entropies are combined into the normalizer.

        Returns
        -------
        score : float
            1 for equal partitions; may be negative.
        """
        average = _get_average_function(average_method)
        sizes = self._compute_marginals()
        if len(self._cells.counts) == len(sizes[0]) == len(sizes[1]):
            return 1.0
        if {1, self.n_samples} & set(map(len, sizes)):  # all permutations score equally
            return 0.0
        mutual_info, *entropies = self._compute_information()
        expected_mutual_info = compute_expected_mutual_info(*sizes)
        return (mutual_info - expected_mutual_info) / (average(*entropies) - expected_mutual_info)

    def homogeneity_completeness_v_measure(
        self, *, beta: float = 1.0
    ) -> tuple[float, float, float]:
        """Compute the homogeneity, the completeness and the V-measure in one call.

        Parameters
        ----------
        beta : float, default=1.0
            The weight of completeness relative to homogeneity.

        Returns
        -------
        homogeneity, completeness, v_measure : float
            Each from 0 to 1.
        """
        _check_non_negative(beta, "beta")
        mutual_info, *entropies = self._compute_information()
        homogeneity, completeness = (
            mutual_info / entropy if entropy else 1.0 for entropy in entropies
        )
        if beta == 0:
            return homogeneity, completeness, homogeneity
        return (
            homogeneity,
            completeness,
            float(
                (1 + beta) * homogeneity * completeness / (beta * homogeneity + completeness or 1.0)
            ),
        )

    def homogeneity(self) -> float:
        """Compute the homogeneity, which is 1 if each cluster contains a single class.

        Returns
        -------
        score : float
            From 0 to 1.
        """
        return self.homogeneity_completeness_v_measure()[0]

    def completeness(self) -> float:
        """Compute the completeness, which is 1 if each class lies in a single cluster.

        Returns
        -------
        score : float
            From 0 to 1.
        """
        return self.homogeneity_completeness_v_measure()[1]

    def v_measure(self, *, beta: float = 1.0) -> float:
        """Compute the harmonic mean of homogeneity (weight 1) and completeness (weight `beta`).

        Parameters
        ----------
        beta : float, default=1.0
            The weight of completeness relative to homogeneity.

        Returns
        -------
        score : float
            From 0 to 1.
        """
        return self.homogeneity_completeness_v_measure(beta=beta)[2]
