"""Scores against reference labels. To compute several, build one `Contingency` instead.

Labels may be numbers, strings, categoricals or device arrays, and only their equality matters.
"""

from typing import Any

import numpy as np

from ._contingency import Contingency


def _build_contingency(labels_true: Any, labels_pred: Any, device: str | None) -> Contingency:
    return Contingency(device=device).update(labels_true, labels_pred)


def contingency_matrix(
    labels_true: Any,
    labels_pred: Any,
    *,
    eps: float | None = None,
    sparse: bool = False,
    dtype: Any = np.int64,
    device: str | None = None,
) -> Any:
    """Count the rows with each true label (row) and each predicted label (column).

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    eps : float, default=None
        A constant added to every cell. Not allowed with `sparse=True`.
    sparse : bool, default=False
        Whether to return a SciPy CSR matrix instead of a NumPy array.
    dtype : NumPy dtype, default=np.int64
        The dtype of the counts.
    device
        As in `Contingency`.

    Returns
    -------
    counts : array or sparse matrix of shape (n_classes, n_clusters)
        Both axes are in sorted label order.
    """
    return _build_contingency(labels_true, labels_pred, device).matrix(
        eps=eps, sparse=sparse, dtype=dtype
    )


def pair_confusion_matrix(
    labels_true: Any, labels_pred: Any, *, device: str | None = None
) -> np.ndarray:
    """Count ordered pairs of rows by whether each labeling puts them in the same group.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    device
        As in `Contingency`.

    Returns
    -------
    counts : array of shape (2, 2)
        The row index is 1 if the true labels are equal, and the column index is 1 if the predicted
        labels are equal.
    """
    return _build_contingency(labels_true, labels_pred, device).pair_confusion()


def rand_score(labels_true: Any, labels_pred: Any, *, device: str | None = None) -> float:
    """Compute the fraction of pairs of rows that both labelings group or both separate.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        From 0 to 1.
    """
    return _build_contingency(labels_true, labels_pred, device).rand()


def adjusted_rand_score(labels_true: Any, labels_pred: Any, *, device: str | None = None) -> float:
    """Compute the Rand index, corrected for the agreement expected of random labels.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        Near 0 for random labels, and 1 for equal partitions.
    """
    return _build_contingency(labels_true, labels_pred, device).adjusted_rand()


def fowlkes_mallows_score(
    labels_true: Any, labels_pred: Any, *, device: str | None = None
) -> float:
    """Compute the geometric mean of the pairwise precision and recall.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        From 0 to 1.
    """
    return _build_contingency(labels_true, labels_pred, device).fowlkes_mallows()


def normalized_mutual_info_score(
    labels_true: Any,
    labels_pred: Any,
    *,
    average_method: str = "arithmetic",
    device: str | None = None,
) -> float:
    """Compute the mutual information divided by an average of the two entropies.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    average_method : {"arithmetic", "geometric", "min", "max"}, default="arithmetic"
        How the two entropies are combined into the normalizer.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        From 0 to 1.
    """
    return _build_contingency(labels_true, labels_pred, device).normalized_mutual_info(
        average_method=average_method
    )


def adjusted_mutual_info_score(
    labels_true: Any,
    labels_pred: Any,
    *,
    average_method: str = "arithmetic",
    device: str | None = None,
) -> float:
    """Compute the normalized mutual information, corrected for its expectation under permutation.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    average_method : {"arithmetic", "geometric", "min", "max"}, default="arithmetic"
        How the two entropies are combined into the normalizer.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        Near 0 for random labels, and 1 for equal partitions.
    """
    return _build_contingency(labels_true, labels_pred, device).adjusted_mutual_info(
        average_method=average_method
    )


def homogeneity_score(labels_true: Any, labels_pred: Any, *, device: str | None = None) -> float:
    """Measure the extent to which each cluster contains a single true label.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        From 0 to 1.
    """
    return _build_contingency(labels_true, labels_pred, device).homogeneity()


def completeness_score(labels_true: Any, labels_pred: Any, *, device: str | None = None) -> float:
    """Measure the extent to which the rows of each true label lie in a single cluster.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        From 0 to 1.
    """
    return _build_contingency(labels_true, labels_pred, device).completeness()


def v_measure_score(
    labels_true: Any, labels_pred: Any, *, beta: float = 1.0, device: str | None = None
) -> float:
    """Compute the weighted harmonic mean of homogeneity and completeness.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    beta : float, default=1.0
        The weight of completeness relative to homogeneity.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        From 0 to 1.
    """
    return _build_contingency(labels_true, labels_pred, device).v_measure(beta=beta)


def homogeneity_completeness_v_measure(
    labels_true: Any, labels_pred: Any, *, beta: float = 1.0, device: str | None = None
) -> tuple[float, float, float]:
    """Compute the homogeneity, the completeness and the V-measure from one contingency table.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    beta : float, default=1.0
        The weight of completeness relative to homogeneity.
    device
        As in `Contingency`.

    Returns
    -------
    homogeneity, completeness, v_measure : float
        Each from 0 to 1.
    """
    return _build_contingency(labels_true, labels_pred, device).homogeneity_completeness_v_measure(
        beta=beta
    )


def mutual_info_score(
    labels_true: Any, labels_pred: Any, *, contingency: Any = None, device: str | None = None
) -> float:
    """Compute the mutual information of two labelings.

    Parameters
    ----------
    labels_true : array of shape (n,)
        The reference label of each row.
    labels_pred : array of shape (n,)
        The cluster label of each row.
    contingency : array or sparse matrix of shape (n_classes, n_clusters), default=None
        Precomputed counts. If given, `labels_true` and `labels_pred` are ignored.
    device
        As in `Contingency`.

    Returns
    -------
    score : float
        In nats; at least 0.
    """
    if contingency is not None:
        return Contingency.from_matrix(contingency).mutual_info()
    return _build_contingency(labels_true, labels_pred, device).mutual_info()
