"""The data model of a benchmark: cases, implementations, suites and results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

F32 = "float32"
F64 = "float64"


@dataclass(frozen=True)
class Case:
    dataset: str  # a key of `inputs.GENERATORS` or `inputs.DATASET_FILES`
    n_samples: int
    n_features: int
    k: int
    dtype: str = "float32"
    call: str = ""  # the method or function, where a suite has several
    metric: str = "euclidean"
    n_seeds: int = 1
    target_speedup: float | None = None  # the fastest baseline's time over gpucluster's
    max_seconds: float | None = None  # target for gpucluster's time
    radius: float | None = None  # `eps`, a bandwidth, or a quantile
    max_megabytes: float | None = None  # target for gpucluster's peak memory
    baseline_warm_up_rows: int = 60_000  # lower this for slow baselines

    def __str__(self) -> str:
        words = self.call, self.metric * (self.metric != "euclidean"), self.dataset
        settings = f"k={self.k:,}, " * (self.k > 0) + f"r={self.radius}, " * bool(self.radius)
        dtype = self.dtype.replace("float", "f")
        size = f"{self.n_samples:,} x {self.n_features:,}, {settings}{dtype}"
        return " ".join([*filter(None, words), size])

    def resolve_radius(self, inputs: "Inputs") -> "Case":
        """Return the case to run. A subclass may derive `radius` from `inputs`."""
        return self

    def make_smoke_case(self, rows: int = 600) -> "Case":
        return replace(self, n_samples=min(self.n_samples, rows), k=min(self.k, 8), n_seeds=1)

    def make_warm_up_case(self) -> "Case":
        """Return a cheap case with enough rows to reach the code paths of large inputs."""
        toy = self.make_smoke_case(60_000)
        return replace(toy, k=self.k) if self.radius else toy  # `min_samples` selects the kernels


class Inputs(NamedTuple):
    X: Any  # a NumPy array or a CSR matrix
    initial_centers: Any  # `k` distinct dense rows of `X`


Output: TypeAlias = dict[str, Any]
"""The argument of `Suite.verify`. "seconds" and "peak_bytes" override the measured values.

"profile" is a function that repeats the call under a profiler and returns a summary.
"""

Call: TypeAlias = Callable[[], Output]

Verifier: TypeAlias = Callable[[Case, Inputs, Output], float | None]
"""Checks an output in the worker process, and returns a cost to compare across implementations.

It returns `None` for an inexact baseline, whose cost is not comparable.
"""


class Implementation(NamedTuple):
    """`prepare` runs untimed in the worker process, and returns the call to time.

    It is pickled, so it must be a module-level function or a `functools.partial` of one.
    """

    name: str
    prepare: Callable[[Case, Inputs], Callable[[], Output]]
    module: str = "gpucluster"  # if not installed, the implementation is reported as missing
    compiles_per_shape: bool = False  # if true, the warm-up runs the case at full size


class SkipCase(Exception):
    """The implementation cannot run the case."""


class InvalidOutputError(Exception):
    """An output failed verification."""


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    cases: Sequence[Case]
    implementations: Sequence[Implementation]  # gpucluster, then the baselines
    verify: Verifier
    cost_tolerance: float | None = 1e-4  # relative; `None`: costs are not comparable
    max_cost_ratio: float | None = None  # gpucluster's cost over the first baseline's
    target_mean_speedup: float | None = None  # for the geometric mean
    limits_memory: bool = False
    max_growth: tuple[float, float] | None = None  # time and memory, last case over first


class Result(NamedTuple):
    """A verified measurement, or an `error` that explains why there is none."""

    seconds: float = 0.0
    peak_bytes: int | None = None  # excludes the input and the process after warm-up
    cost: float | None = 0.0
    error: str = ""
    kernel_profile: str = ""  # of a GPU call: the host share and the time by kernel
