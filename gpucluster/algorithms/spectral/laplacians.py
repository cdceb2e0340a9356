"""The normalized Laplacian `I - W / sqrt(d d')` of a sparse or dense affinity, and its solvers.

A row without edges counts as having degree 1, so it is an eigenvector for the eigenvalue 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from ...backend import Backend
from ...backend.matrix import Array, CsrMatrix
from ...backend.points import Points
from ...backend.protocols.spectral import COLUMN_ALIGNMENT
from .affinities import DenseAffinity
from .graphs import CooEntries, build_symmetric_graph, get_upper_edges, invert_permutation
from .lobpcg import ConvergenceCriteria, Eigenpairs, Operator, run_lobpcg
from .multigrid import Multigrid

MAX_STORED_BYTES = 2**30
"""A kernel's matrix is stored up to this size, unless tiles compute it faster than it is read."""

MAX_RESTARTS = 8
STEPS_PER_RESTART = 40
"""A restart from the current vectors clears the accumulated rounding errors."""

_MAX_FEATURES_FOR_TILES = 64
_MIN_DIAGONAL_SHIFT = 1e-12  # keeps the multigrid matrices invertible
_MAX_UNPRECONDITIONED_STEPS = 50
_MIN_UNPRECONDITIONED_EIGENVALUE = 0.02  # more steps or lower eigenvalues need a preconditioner
MAX_SOLVER_STEPS = _MAX_UNPRECONDITIONED_STEPS + (MAX_RESTARTS + 1) * STEPS_PER_RESTART
_FLOAT32_NOISE = 5e-7
_FLOAT32_MIN_DEGREE = 1e-20
_RANDOM_RANGE = 2**30  # an edge's random number is the XOR of those of its endpoints
_MIN_EDGE_THRESHOLD = 1e-17  # relative to a degree
_MIN_EDGE_BUDGET = 2**19
_EDGE_BUDGET_PER_ROW = 64


class Laplacian(ABC):
    backend: Backend
    noise = 0.0  # the eigenvalue error from float32 weights

    @abstractmethod
    def multiply_affinity(self, block: Array) -> Array:
        """`W @ block`."""

    @abstractmethod
    def find_components(self) -> Array:
        """Return the lowest row index of each row's connected component, as int32."""

    @abstractmethod
    def find_eigenpairs(
        self, initial_block: Array, criteria: ConvergenceCriteria
    ) -> Eigenpairs: ...

    def compute_degrees(self, n_samples: int) -> None:
        xp = self.backend.xp
        self.degrees = self.multiply_affinity(xp.ones((n_samples, COLUMN_ALIGNMENT)))[:, 0].copy()
        self.inverse_sqrt_degrees = 1 / xp.sqrt(self.degrees + (self.degrees == 0))[:, None]

    def multiply_normalized_affinity(self, block: Array) -> Array:
        """Return `block - L @ block`, computed without cancellation."""
        return self.multiply_affinity(block * self.inverse_sqrt_degrees) * self.inverse_sqrt_degrees

    def compute_diagonal_shift(self, shift: float) -> Array:
        """Return the values that the multigrid adds to the degrees."""
        return shift * self.degrees + (self.degrees == 0)


def _run_with_restarts(
    backend: Backend,
    make_operator: Callable[[Eigenpairs], Operator],
    eigenpairs: Eigenpairs,
    criteria: ConvergenceCriteria,
) -> Eigenpairs:
    for _ in range(MAX_RESTARTS):
        if not eigenpairs.converged:
            eigenpairs = run_lobpcg(
                backend, make_operator(eigenpairs), eigenpairs.vectors, criteria, STEPS_PER_RESTART
            )
    return eigenpairs


class SparseLaplacian(Laplacian):
    def __init__(self, backend: Backend, graph: CsrMatrix, rng: np.random.Generator) -> None:
        self.backend = backend
        self.graph = graph
        self.rng = rng
        self.edges = get_upper_edges(backend.xp, graph)
        self.compute_degrees(graph.shape[0])

    def multiply_affinity(self, block: Array) -> Array:
        return self.backend.spectral.multiply_sparse(self.graph, block, 1.0)

    def find_components(self) -> Array:
        component_labels = self.backend.xp.arange(len(self.degrees), dtype=np.int32)
        self.backend.primitives.union_pairs(component_labels, self.edges.rows, self.edges.columns)
        return component_labels

    def build_multigrid(self, diagonal_shift: Array) -> Multigrid:
        return Multigrid(
            self.backend, self.graph, self.edges, self.degrees, diagonal_shift, self.rng
        )

    def find_eigenpairs(self, initial_block: Array, criteria: ConvergenceCriteria) -> Eigenpairs:
        """Solve in the multigrid's row order, with its adjacency corrected for the shift."""
        backend = self.backend
        multigrid = self.build_multigrid(self.compute_diagonal_shift(_MIN_DIAGONAL_SHIFT))

        def apply_laplacian(block: Array) -> Array:
            return backend.spectral.multiply_sparse(
                multigrid.adjacency, block, -1 - _MIN_DIAGONAL_SHIFT, (1.0, block)
            )

        operator = Operator(apply_laplacian, multigrid.run_cycle, is_cheap=True)
        eigenpairs = run_lobpcg(
            backend,
            operator,
            initial_block.take(multigrid.order, axis=0),
            criteria,
            STEPS_PER_RESTART,
        )
        eigenpairs = _run_with_restarts(backend, lambda _: operator, eigenpairs, criteria)
        inverse = invert_permutation(backend.xp, multigrid.order)
        return eigenpairs._replace(vectors=eigenpairs.vectors.take(inverse, axis=0))


class DenseLaplacian(Laplacian):
    """Wide kernels converge in a few unpreconditioned steps, in float32 if they are Gaussian.

    Other kernels continue with a multigrid preconditioner on sampled edges, and then in float64.
    """

    def __init__(
        self, affinity: DenseAffinity, rng: np.random.Generator, allow_float32: bool
    ) -> None:
        self.affinity = affinity
        self.backend = affinity.backend
        self.rng = rng
        n_samples = affinity.n_samples
        self.fits_in_memory = (
            affinity.is_precomputed or 8 * n_samples * n_samples <= MAX_STORED_BYTES
        )
        self.stored_strips: list[tuple[int, Array]] = []
        self._set_precision(np.float32 if allow_float32 else np.float64)
        if self.noise and float(self.degrees.min()) < _FLOAT32_MIN_DEGREE:
            self._set_precision(np.float64)

    def _set_precision(self, dtype: type) -> None:
        backend = self.backend
        affinity = self.affinity
        n_samples = self.affinity.n_samples
        self.rbf_points: Points | None = None
        if affinity.rbf and not (
            self.fits_in_memory and affinity.rbf[0].n_features > _MAX_FEATURES_FOR_TILES
        ):
            self.rbf_points = affinity.make_rbf_points(dtype) or affinity.make_rbf_points(
                np.float64
            )
        if self.rbf_points is None and self.fits_in_memory:
            backend.check_available_memory(
                8 * n_samples * n_samples, f"A matrix of {n_samples:,} x {n_samples:,} affinities"
            )
            self.stored_strips = list(affinity.iter_strips())
        is_float32 = self.rbf_points is not None and self.rbf_points.packing.dtype == np.float32
        self.noise = _FLOAT32_NOISE * is_float32
        self.compute_degrees(n_samples)

    def multiply_affinity(self, block: Array) -> Array:
        if self.rbf_points is not None:
            return self.backend.spectral.multiply_rbf_kernel(self.rbf_points, block)
        strips = self.stored_strips or self.affinity.iter_strips()
        parts = [self.backend.spectral.compute_gram_matrix([strip], block) for _, strip in strips]
        return self.backend.xp.concatenate(parts)[: len(block)]

    def find_components(self) -> Array:
        """Stops early: most kernels connect all rows within their first few columns."""
        xp = self.backend.xp
        n_samples = self.affinity.n_samples
        component_labels = xp.arange(n_samples, dtype=np.int32)
        connected = xp.flatnonzero(self.degrees > 0)
        for start, strip in self.affinity.iter_strips(increase_width=True):
            width = strip.shape[1]
            column_labels = component_labels.take(
                xp.minimum(xp.arange(start, start + width), n_samples - 1)
            )
            flat_indices = xp.flatnonzero(
                (strip > 0) & (component_labels[:, None] != column_labels)
            )
            self.backend.primitives.union_pairs(
                component_labels, *_unravel_strip_indices(flat_indices, start, width)
            )
            connected_labels = component_labels.take(connected)
            if bool((connected_labels == component_labels.take(connected[:1])).all()):
                break
        return component_labels

    def find_eigenpairs(self, initial_block: Array, criteria: ConvergenceCriteria) -> Eigenpairs:
        backend = self.backend
        unpreconditioned = Operator(
            self._apply_laplacian, noise=self.noise, min_eigenvalue=_MIN_UNPRECONDITIONED_EIGENVALUE
        )
        first_result = run_lobpcg(
            backend, unpreconditioned, initial_block, criteria, _MAX_UNPRECONDITIONED_STEPS
        )
        if first_result.converged:
            return first_result
        graph, threshold = self._sample_edges()
        sample = SparseLaplacian(backend, graph, self.rng)
        if threshold == _MIN_EDGE_THRESHOLD:
            self.degrees = sample.degrees
            self.inverse_sqrt_degrees = sample.inverse_sqrt_degrees  # these are float64
            self.noise = sample.noise
            return sample.find_eigenpairs(first_result.vectors, criteria)

        def make_operator(eigenpairs: Eigenpairs) -> Operator:
            if self.noise and eigenpairs is not first_result:
                self._set_precision(np.float64)
            # The shift compensates for the weak edges that the sample omits.
            shift = max(_MIN_DIAGONAL_SHIFT, min(threshold, 0.1 * float(eigenpairs.values[-1])))
            return Operator(
                self._apply_laplacian, self._make_preconditioner(sample, shift), noise=self.noise
            )

        return _run_with_restarts(backend, make_operator, first_result, criteria)

    def _apply_laplacian(self, block: Array) -> Array:
        return block - self.multiply_normalized_affinity(block)

    def _make_preconditioner(
        self, sample: SparseLaplacian, shift: float
    ) -> Callable[[Array], Array]:
        xp = self.backend.xp
        multigrid = sample.build_multigrid(self.compute_diagonal_shift(shift))
        order = multigrid.order
        inverse = invert_permutation(xp, multigrid.order)
        scales = 1 / (self.inverse_sqrt_degrees * xp.sqrt(multigrid.diagonal)[:, None])

        def apply_preconditioner(block: Array) -> Array:
            return (
                multigrid.run_cycle((block * scales).take(order, axis=0)).take(inverse, axis=0)
                * scales
            )

        return apply_preconditioner

    def _sample_edges(self) -> tuple[CsrMatrix, float]:
        """Return a graph whose expected Laplacian is this one, and the sampling threshold.

        An edge is kept if its weight is at least that fraction of its endpoints' degrees. A lighter
        edge is kept with a proportional probability, and its weight is divided by that probability.
        """
        backend = self.backend
        xp = backend.xp
        n_samples = self.affinity.n_samples
        max_edges = max(_MIN_EDGE_BUDGET, _EDGE_BUDGET_PER_ROW * n_samples)
        threshold = _MIN_EDGE_THRESHOLD
        inverse_degrees = (self.inverse_sqrt_degrees * self.inverse_sqrt_degrees)[:, 0]
        random_keys = backend.to_device(
            self.rng.integers(_RANDOM_RANGE, dtype=np.int32, size=n_samples)
        )

        def is_drawn(rows: Array, columns: Array, weights: Array) -> Array:
            scaled_probabilities = inverse_degrees.take(rows) + inverse_degrees.take(columns)
            scaled_probabilities *= weights
            scaled_probabilities *= _RANDOM_RANGE / threshold
            return (scaled_probabilities > random_keys.take(rows) ^ random_keys.take(columns)) & (
                rows < columns
            )

        parts: list[CooEntries] = []
        for start, strip in self.stored_strips or self.affinity.iter_strips():
            width = strip.shape[1]
            upper = strip[: start + width]
            strip_columns = xp.minimum(
                xp.arange(start, start + width, dtype=np.int32), n_samples - 1
            )
            strip_rows = xp.arange(len(upper), dtype=np.int32)[:, None]
            flat_indices = xp.flatnonzero(is_drawn(strip_rows, strip_columns, upper))
            parts.append(
                CooEntries(
                    *_unravel_strip_indices(flat_indices, start, width), upper.take(flat_indices)
                )
            )
            while sum(len(part.rows) for part in parts) > max_edges:
                threshold *= 4 if threshold > 1e-5 else 100
                parts = [part.apply_mask(xp, is_drawn(*part)) for part in parts]
        rows, columns, weights = map(xp.concatenate, zip(*parts, strict=True))
        weights = xp.maximum(
            weights, threshold / (inverse_degrees.take(rows) + inverse_degrees.take(columns))
        )
        graph = build_symmetric_graph(backend, CooEntries(rows, columns, weights), n_samples)
        return graph, threshold


def _unravel_strip_indices(flat_indices: Array, start: int, width: int) -> tuple[Array, Array]:
    """Convert flat indices into a strip to int32 row and column indices."""
    rows = flat_indices // width
    return rows.astype(np.int32), (flat_indices - rows * width + start).astype(np.int32)
