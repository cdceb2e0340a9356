"""The lowest eigenpairs of a symmetric operator, by Knyazev's block method LOBPCG.

Each step searches the span of the vectors, their preconditioned residuals and the previous search
directions. Only the projections on that span are copied to the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array
from ...backend.progress import ProgressCallback

MIN_RESIDUAL = 1e-13
"""Smaller residuals, and so smaller eigenvalue gaps, are below float64 rounding."""

_MIN_GRAM_EIGENVALUE = 1e-5  # below this, one orthogonalization pass is not accurate enough
_SINGULAR_GRAM_EIGENVALUE = 1e-13


class Operator(NamedTuple):
    matmat: Callable[[Array], Array]
    preconditioner: Callable[[Array], Array] | None = None
    is_cheap: bool = False  # `matmat` is faster than combining earlier products
    noise: float = 0.0  # the error of `matmat` on a unit vector, if above `MIN_RESIDUAL`
    min_eigenvalue: float = 0.0  # if nonzero, stop once all of the block's eigenvalues are below it


class ConvergenceCriteria(NamedTuple):
    n_requested: int  # a block's other columns speed up convergence, and estimate the gap
    tolerance: float
    on_progress: ProgressCallback

    def compute_residual_limits(self, values: np.ndarray) -> np.ndarray:
        """Return the residual norms that the requested eigenpairs must reach.

        `residual / gap` bounds the angle to the true subspace. If the gap is tiny, the residual
        consists of high-frequency errors, and the angle is closer to `residual / sqrt(gap)`.
        """
        gaps = np.maximum(values[-1] - values[: self.n_requested], 0)
        return np.maximum(np.minimum(self.tolerance * np.sqrt(gaps), 0.1 * gaps), MIN_RESIDUAL)


class Eigenpairs(NamedTuple):
    values: np.ndarray  # ascending
    vectors: Array  # an orthonormal block
    residual: float  # the maximum over the requested eigenpairs
    converged: bool


def run_lobpcg(
    backend: Backend, operator: Operator, X: Array, criteria: ConvergenceCriteria, max_iter: int
) -> Eigenpairs:
    """Iterate from the initial block `X`, whose columns must be linearly independent."""
    width = X.shape[1]

    def compute_gram(blocks: list[Array], other: Array) -> np.ndarray:
        return backend.to_host(backend.spectral.compute_gram_matrix(blocks, other))

    def combine_blocks(blocks: list[Array], coefficients: np.ndarray) -> Array:
        return backend.spectral.multiply_blocks(blocks, backend.to_device(coefficients))

    def orthogonalize_block(
        basis: list[Array], W: Array, is_active: np.ndarray
    ) -> tuple[Array, np.ndarray]:
        """Return `W`, possibly reconditioned, and `C` with `[*basis, W] @ C` orthonormal."""
        for is_last_attempt in False, False, True:
            C, min_eigenvalue = _compute_orthonormalizer(
                compute_gram([*basis, W], W), is_active, drop_dependent=is_last_attempt
            )
            if is_last_attempt or min_eigenvalue >= _MIN_GRAM_EIGENVALUE:
                break
            W = combine_blocks([*basis, W], _pad_columns(C, width))
            is_active = np.arange(width) < C.shape[1]
        return W, C

    X, C = orthogonalize_block([], X, np.ones(width, bool))
    AX = operator.matmat(X)
    values, rotation = np.linalg.eigh(C.T @ compute_gram([X], AX) @ C)
    basis = [combine_blocks([X], C @ rotation)]
    images = [combine_blocks([AX], C @ rotation)]
    del X, AX
    projected = np.diag(values)  # on the columns of `basis` that are in use, which come first
    for step in range(max_iter + 1):
        W = combine_blocks([images[0], basis[0]], np.vstack([np.eye(width), -np.diag(values)]))
        norms = np.sqrt(compute_gram([W], W).diagonal())
        limits = criteria.compute_residual_limits(values)
        has_converged = (norms[: criteria.n_requested] <= np.maximum(limits, operator.noise)).all()
        if has_converged or step == max_iter or abs(values[-1]) < operator.min_eigenvalue:
            break
        if operator.preconditioner:
            W = operator.preconditioner(W)
        W, C = orthogonalize_block(basis, W, norms > max(MIN_RESIDUAL, operator.noise) / 4)
        blocks = [*basis, W]
        AW = operator.matmat(W)
        values, coefficient_blocks, projected = _run_rayleigh_ritz(
            projected, compute_gram(blocks, AW), C
        )
        basis = [combine_blocks(blocks, part) for part in coefficient_blocks]
        del blocks, W
        if operator.is_cheap:
            images = [operator.matmat(basis[0])]
        else:
            images = [combine_blocks([*images, AW], part) for part in coefficient_blocks]
        del AW
        criteria.on_progress(1)
    norms = norms[: criteria.n_requested]
    converged = bool((np.maximum(norms, operator.noise) <= limits).all())
    return Eigenpairs(values, basis[0], float(norms.max()), converged)


def _pad_columns(columns: np.ndarray, width: int) -> np.ndarray:
    padded = np.zeros((len(columns), width))
    padded[:, : columns.shape[1]] = columns
    return padded


def _compute_orthonormalizer(
    products: np.ndarray, is_active: np.ndarray, drop_dependent: bool
) -> tuple[np.ndarray, float]:
    """Return coefficients that extend the basis, and the minimum Gram eigenvalue of `W`.

    `products` is `[basis, W].T @ W`. Nearly dependent directions are dropped if `drop_dependent`,
    and otherwise amplified for the next attempt.
    """
    overlap = products[: -len(is_active)]
    gram = products[-len(is_active) :]
    is_active = is_active & (gram.diagonal() > 0)
    normalizers = np.eye(len(is_active))[:, is_active] / np.sqrt(gram.diagonal()[is_active])
    values, vectors = np.linalg.eigh(normalizers.T @ (gram - overlap.T @ overlap) @ normalizers)
    kept = values > (_MIN_GRAM_EIGENVALUE if drop_dependent else -np.inf)
    C = (
        normalizers
        @ vectors[:, kept]
        / np.sqrt(np.maximum(values[kept], _SINGULAR_GRAM_EIGENVALUE))
    )
    return np.vstack([-overlap @ C, C]), float(values.min(initial=1))


def _run_rayleigh_ritz(
    projected: np.ndarray, products: np.ndarray, C: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Return the Ritz values, the coefficients of the new basis, and the projection on it.

    The new basis is the Ritz vectors and the search directions. `projected` is the operator
    projected on the old basis, which `C` extends. `products` is `[basis, W].T @ A @ W`.
    """
    size, width = products.shape
    basis_size = len(projected)
    full_projection = np.zeros((size, size))
    full_projection[:basis_size, :basis_size] = projected
    full_projection[-width:] = products.T
    full_projection[:, -width:] = products
    span = np.hstack([np.eye(size, basis_size), C])
    values, vectors = np.linalg.eigh(span.T @ full_projection @ span)
    # The directions span the component of the old vectors that is orthogonal to the new ones.
    directions = np.linalg.qr(vectors[:width, width:].T)[0]
    projected = np.diag(np.concatenate([values[:width], np.zeros(directions.shape[1])]))
    projected[width:, width:] = directions.T * values[width:] @ directions
    coefficient_blocks = [
        span @ vectors[:, :width],
        _pad_columns(span @ vectors[:, width:] @ directions, width),
    ]
    return values[:width], coefficient_blocks, projected
