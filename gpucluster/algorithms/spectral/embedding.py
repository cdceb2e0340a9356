"""The spectral embedding: the lowest eigenpairs of `L u = value * D u`."""

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ...backend import Backend
from ...backend.matrix import Array, CsrMatrix
from ...backend.protocols.spectral import get_padded_width
from ...data.labels import read_codes
from .affinities import DenseAffinity
from .laplacians import DenseLaplacian, Laplacian, SparseLaplacian
from .lobpcg import MIN_RESIDUAL, ConvergenceCriteria, Eigenpairs
from .multigrid import MAX_COARSEST_NODES

_WORKSPACE_BLOCK_COUNT = 12
_LOW_DEGREE_FRACTION = 1e-4  # of the mean degree
_LOW_DEGREE_STEPS = 3
_RITZ_ERROR = 1e-8  # relative to the block's highest eigenvalue: the default tolerance squared


class Embedding(NamedTuple):
    values: np.ndarray  # (k,) ascending
    rows: Array  # (n, k); the columns have unit norm when rows are weighted by degree


def compute_embedding(
    backend: Backend,
    affinity: CsrMatrix | DenseAffinity,
    criteria: ConvergenceCriteria,
    rng: np.random.Generator,
) -> Embedding:
    """A sparse `affinity` must be a graph as defined in graphs.py."""
    k = criteria.n_requested
    n_samples = affinity.shape[0] if isinstance(affinity, CsrMatrix) else affinity.n_samples
    width = get_padded_width(k + max(3, k // 4))
    # For so few rows, LOBPCG's subspace would be most of the space.
    uses_direct_solver = n_samples <= max(MAX_COARSEST_NODES, 4 * width)
    values_per_row = 5 * n_samples if uses_direct_solver else _WORKSPACE_BLOCK_COUNT * width
    byte_count = 8 * n_samples * values_per_row
    backend.check_available_memory(byte_count, f"Finding {k:,} eigenvectors of {n_samples:,} rows")
    laplacian: Laplacian
    if isinstance(affinity, CsrMatrix):
        laplacian = SparseLaplacian(backend, affinity, rng)
    else:
        laplacian = DenseLaplacian(affinity, rng, allow_float32=not uses_direct_solver)
    null_vectors, component_count = _compute_null_vectors(backend, laplacian, k)
    if component_count >= k:
        values = np.zeros(k)
        vectors = null_vectors
    else:
        if uses_direct_solver:
            eigenpairs = _solve_directly(backend, laplacian, n_samples)
        else:
            initial_block = backend.to_device(rng.random((n_samples, width)) - 0.5)
            initial_block[:, :component_count] = null_vectors
            eigenpairs = laplacian.find_eigenpairs(initial_block, criteria)
        if not eigenpairs.converged:
            warnings.warn(
                f"The eigenvectors have not converged: a residual is {eigenpairs.residual:.1e}. "
                "The affinity may be nearly disconnected: lower gamma, or raise n_neighbors.",
                ConvergenceWarning,
                stacklevel=2,
            )
        _warn_if_numerically_disconnected(eigenpairs.values, k, laplacian.noise)
        values = eigenpairs.values[:k]
        vectors = _refine_low_degree_rows(backend, laplacian, eigenpairs)[:, :k]
    return Embedding(values, vectors * laplacian.inverse_sqrt_degrees)


def _warn_if_numerically_disconnected(values: np.ndarray, k: int, noise: float) -> None:
    """If more than `k` eigenvalues are 0 within rounding, any `k` of their vectors are valid."""
    resolution = max(10 * MIN_RESIDUAL, noise, _RITZ_ERROR * values[-1])
    if (zero_count := np.count_nonzero(values < resolution)) > k:
        warnings.warn(
            f"Graph is not fully connected within rounding: at least {zero_count:,} groups of rows "
            f"have negligible affinity to the rest, so the {k:,} eigenvectors and the clusters are "
            "arbitrary. Scale X, lower gamma, or use affinity='nearest_neighbors'.",
            stacklevel=3,
        )


def _compute_null_vectors(
    backend: Backend, laplacian: Laplacian, max_count: int
) -> tuple[Array, int]:
    """Return a null vector for each of the largest components with edges, and their count."""
    xp = backend.xp
    degrees = laplacian.degrees
    components = read_codes(laplacian.find_components(), backend)
    if components.n_clusters > 1:
        warnings.warn(
            f"Graph is not fully connected: it has {components.n_clusters:,} connected "
            "components, which take precedence over all other structure in the clustering.",
            stacklevel=2,
        )
    volumes = backend.primitives.sum_by_label(degrees, components.codes, components.n_clusters)
    size_order = np.argsort(-components.sizes, kind="stable")
    selected = size_order[: min(max_count, np.count_nonzero(volumes))]
    members = components.codes[:, None] == backend.to_device(selected)
    sqrt_volumes = backend.to_device(np.sqrt(volumes[selected]))
    return members * xp.sqrt(degrees)[:, None] / sqrt_volumes, len(selected)


def _solve_directly(backend: Backend, laplacian: Laplacian, n_samples: int) -> Eigenpairs:
    identity = np.eye(n_samples, get_padded_width(n_samples))
    averages = backend.to_host(laplacian.multiply_normalized_affinity(backend.to_device(identity)))
    values, vectors = np.linalg.eigh((identity - averages)[:, :n_samples])
    values = np.concatenate([values, np.ones(get_padded_width(n_samples) - n_samples)])
    return Eigenpairs(values, backend.to_device(vectors @ identity), 0.0, True)


def _refine_low_degree_rows(
    backend: Backend, laplacian: Laplacian, eigenpairs: Eigenpairs
) -> Array:
    """Recompute rows of very low degree from their neighbors.

    Their errors do not show in the residuals, but the embedding divides them by `sqrt(degree)`.
    """
    xp = backend.xp
    degrees = laplacian.degrees
    vectors = eigenpairs.vectors
    is_low_degree = (degrees > 0) & (degrees < _LOW_DEGREE_FRACTION * degrees.sum() / len(degrees))
    if bool(is_low_degree.any()):
        is_stable = eigenpairs.values < 0.99
        update_mask = is_low_degree[:, None] & backend.to_device(is_stable)
        factors = backend.to_device(1 / np.where(is_stable, 1 - eigenpairs.values, 1))
        for _ in range(_LOW_DEGREE_STEPS):
            vectors = xp.where(
                update_mask, laplacian.multiply_normalized_affinity(vectors) * factors, vectors
            )
    return vectors
