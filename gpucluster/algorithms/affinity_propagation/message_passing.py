"""Affinity propagation: pass messages until the exemplars converge, then label the rows."""

import sys
from typing import NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, lengths_to_indptr
from ...backend.progress import ProgressCallback
from ...backend.protocols.affinity_propagation import MessageState
from ...data.blocks import iter_block_ranges
from ..progress import track_progress
from . import similarities

_MAX_QUEUED_STEPS = 16


class ExemplarResult(NamedTuple):
    exemplars: np.ndarray  # ascending
    n_iter: int
    converged: bool


class AffinityResult(NamedTuple):
    exemplars: Array
    labels: Array
    n_iter: int  # 0 if all similarities are equal, in which case no message is passed
    converged: bool


def propagate_affinity(
    backend: Backend,
    S: Array,
    preferences: np.ndarray,
    *,
    damping: float,
    max_iter: int,
    convergence_iter: int,
    random_state: np.random.RandomState,
    verbose: int,
) -> AffinityResult:
    """Cluster by the similarities `S`, to which `preferences` and noise are written in place."""
    xp = backend.xp
    n_samples = len(S)
    if (preferences == preferences[0]).all() and similarities.is_off_diagonal_constant(S):
        are_singletons = bool(preferences[0] > float(S[0, n_samples - 1]))
        labels = xp.arange(n_samples) * int(are_singletons)
        return AffinityResult(xp.arange(n_samples if are_singletons else 1), labels, 0, True)
    with np.errstate(over="ignore", invalid="ignore"):
        similarities.get_diagonal_view(S)[:] = backend.to_device(preferences.astype(S.dtype))
        similarities.add_noise(backend, S, random_state)
    max_abs = backend.primitives.compute_magnitude_range(S)[0]
    if not max_abs * 16 * n_samples < sys.float_info.max:
        raise ValueError(
            f"The similarities or the preference are too large: their sums overflow {S.dtype}."
        )
    with track_progress(verbose, "Affinity propagation", max_iter, "step") as on_progress:
        messages = backend.affinity_propagation.create_message_state(S, max_abs, damping, max_iter)
        exemplars, n_iter, converged = find_exemplars(
            backend, messages, max_iter, convergence_iter, on_progress
        )
        del messages
    return AffinityResult(*refine_exemplars(backend, S, exemplars), n_iter, converged)


def find_exemplars(
    backend: Backend,
    messages: MessageState,
    max_iter: int,
    convergence_iter: int,
    on_progress: ProgressCallback,
) -> ExemplarResult:
    """Iterate until a non-empty set of exemplars is unchanged for `convergence_iter` steps.

    Convergence also requires more than `convergence_iter` steps in total. The host reads the
    results of several steps at once, and discards those after convergence.
    """
    n_iter = 0
    unchanged_count = 0
    exemplar_mask = np.empty(0, bool)
    while n_iter < max_iter:
        step_count = max(
            backend.queue_depth, min(convergence_iter - unchanged_count, _MAX_QUEUED_STEPS)
        )
        queue = []
        for _ in range(min(step_count, max_iter - n_iter)):
            queue.append(messages.update_messages())
            on_progress(1)
        for current_mask in backend.to_host(backend.xp.stack(queue)) > 0:
            is_unchanged = np.array_equal(current_mask, exemplar_mask)
            unchanged_count = unchanged_count + 1 if is_unchanged else 1
            n_iter += 1
            exemplar_mask = current_mask
            is_stable = n_iter > convergence_iter and unchanged_count >= convergence_iter
            if is_stable and exemplar_mask.any():
                return ExemplarResult(np.flatnonzero(exemplar_mask), n_iter, True)
    return ExemplarResult(np.flatnonzero(exemplar_mask), n_iter, False)


def refine_exemplars(backend: Backend, S: Array, exemplars: np.ndarray) -> tuple[Array, Array]:
    """Replace each exemplar by the member with the highest total similarity from its cluster.

    Return the final exemplars in ascending order, and the labels.
    """
    xp = backend.xp
    if not len(exemplars):
        return xp.empty(0, np.int64), xp.full(len(S), -1, np.int64)
    labels = backend.to_host(_assign_to_exemplars(backend, S, exemplars))
    order = np.argsort(labels, kind="stable")
    offsets = lengths_to_indptr(np, np.bincount(labels))
    sums = backend.affinity_propagation.sum_cluster_similarities(
        S, backend.to_device(order), backend.to_device(offsets)
    )
    exemplars = order[np.lexsort((-backend.to_host(sums), labels[order]))[offsets[:-1]]]
    sorted_exemplars = np.sort(exemplars)
    sorted_labels = backend.to_device(np.searchsorted(sorted_exemplars, exemplars))
    device_exemplars = backend.to_device(sorted_exemplars)
    return device_exemplars, sorted_labels[_assign_to_exemplars(backend, S, exemplars)]


def _assign_to_exemplars(backend: Backend, S: Array, exemplars: np.ndarray) -> Array:
    """Return each row's most similar exemplar as an index into `exemplars`.

    An exemplar is always assigned to itself.
    """
    xp = backend.xp
    columns = backend.to_device(exemplars)
    labels = xp.empty(len(S), np.int64)
    for start, stop in iter_block_ranges(len(S), 4 * len(columns)):
        labels[start:stop] = S[start:stop].take(columns, axis=1).argmax(axis=1)
    labels[columns] = xp.arange(len(columns))
    return labels
