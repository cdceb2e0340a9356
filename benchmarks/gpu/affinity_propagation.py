"""GPU benchmarks of affinity propagation: one step against the device's copy bandwidth."""

from typing import Any

import numpy as np

from benchmarks.cpu.affinity_propagation import AffinityCase
from benchmarks.gpu.common import load_cupy, measure_seconds_per_byte, time_synchronized
from benchmarks.harness.model import (
    F64,
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    Suite,
)

_VERIFIED_STEP_COUNT = 3


def _count_steps(case: Case) -> int:
    return _VERIFIED_STEP_COUNT if case == case.make_smoke_case() else 30


def _create_message_state(device: str, case: AffinityCase, S: np.ndarray) -> Any:
    from gpucluster.backend import get_backend

    backend = get_backend(device)
    return backend.affinity_propagation.create_message_state(
        backend.to_device(S), -float(S.min()), case.damping, _count_steps(case)
    )


def _compute_similarities(inputs: Inputs) -> np.ndarray:
    from gpucluster.metrics import pairwise_distances

    S = -pairwise_distances(inputs.X, metric="sqeuclidean", device="cpu")
    np.fill_diagonal(S, np.median(S[::64]))
    return S


def prepare_step(case: AffinityCase, inputs: Inputs) -> Call:
    """Time the mean of the first steps, which have the most positive responsibilities to sum."""
    load_cupy()
    S = _compute_similarities(inputs)
    step_count = _count_steps(case)

    def run_once() -> Output:
        messages = _create_message_state("cuda", case, S)
        seconds, evidence = time_synchronized(
            lambda: [messages.update_messages() for _ in range(step_count)]
        )
        return {
            "evidence": evidence[_VERIFIED_STEP_COUNT - 1].get(),
            "seconds": seconds / step_count,
        }

    return run_once


def prepare_bandwidth_limit(case: Case, inputs: Inputs) -> Call:
    """A step reads the similarities, and reads and writes two matrices of float64."""
    byte_count = case.n_samples**2 * (inputs.X.itemsize + 4 * 8)
    return lambda: {"seconds": byte_count * measure_seconds_per_byte(case)}


def verify_messages(case: AffinityCase, inputs: Inputs, output: Output) -> float:
    if "evidence" in output:
        messages = _create_message_state("cpu", case, _compute_similarities(inputs))
        expected = [messages.update_messages() for _ in range(_VERIFIED_STEP_COUNT)][-1]
        if not np.abs(output["evidence"] - expected).max() <= 1e-9 * np.abs(expected).max():
            raise InvalidOutputError("the messages differ from the CPU's")
    return 0.0


SUITES = [
    Suite(
        "affinity",
        "A step of affinity propagation against copy bandwidth",
        [
            AffinityCase("uniform", 3000, 8, dtype=F64, target_speedup=0.7),
            AffinityCase("photo", 6000, 27, target_speedup=0.7),
            AffinityCase("blobs", 10_000, 32, dtype=F64, target_speedup=0.7),
            AffinityCase("photo", 20_000, 3, target_speedup=0.7),
        ],
        [
            Implementation("gpucluster", prepare_step),
            Implementation("limit", prepare_bandwidth_limit),
        ],
        verify_messages,
        cost_tolerance=None,
    ),
]
