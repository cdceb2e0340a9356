"""Schedules the sweep on the runner: one library after another, with a timeout for baselines."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.checks import cross_check_results
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.model import Call, Case, Implementation, Inputs, Result, Suite
from benchmarks.harness.runner import TIMED_OUT, Runner, get_input_key, get_result_key, is_installed
from benchmarks.harness.worker import Task, Timing

_FIRST_PASS_SECONDS = 0.03
_SECOND_PASS_SECONDS = 0.25  # outlasts the BLAS threads that spin-wait after a verification
_MIN_TIMEOUT = 0.1
_WARM_UP_ROWS = 200
_PRELOADED_MODULES = "sklearn.cluster", "numba", "psutil"

_warmed_up: set[tuple[str, str, str]] = set()  # per worker process

Job = tuple[Suite, Case]


class SweepRow(NamedTuple):
    interface: str
    case: Case
    result: Result  # gpucluster's
    baseline: str  # the fastest valid baseline, or ""
    baseline_result: Result

    @property
    def speedup(self) -> float:
        if not self.baseline or self.result.error:
            return math.nan
        return self.baseline_result.seconds / self.result.seconds


def _warm_up_baseline(task: Task, inputs: Inputs, call: Call) -> None:
    """Keep a baseline's imports and compilation out of its timeout."""
    key = task.suite_name, task.case.dtype, task.case.dataset
    if task.implementation.module != "gpucluster" and key not in _warmed_up:
        _warmed_up.add(key)
        case = task.case.make_smoke_case(_WARM_UP_ROWS)
        small_inputs = make_inputs(case)
        task.implementation.prepare(case.resolve_radius(small_inputs), small_inputs)()


def _is_reusable(result: Result, timeout: float | None) -> bool:
    """Timings drift, so a lower bound of 80% of `timeout` is accepted."""
    return result.error != TIMED_OUT or result.seconds >= 0.8 * (timeout or math.inf)


def _make_row(runner: Runner, suite: Suite, case: Case) -> SweepRow:
    results = {
        implementation.name: result
        for implementation in suite.implementations
        if (result := runner.cache.results.get(get_result_key(suite, implementation, case)))
    }
    result, *baselines = cross_check_results(suite, list(results.values()))
    timed = [pair for pair in zip(list(results)[1:], baselines, strict=True) if pair[1].seconds]
    fastest = min(timed, key=lambda pair: pair[1].seconds, default=("", Result()))
    return SweepRow(suite.name, case, result, *fastest)


@dataclass
class Sweep:
    cache_path: Path | None
    resume: bool  # reuse gpucluster's cached results as well as the baselines'
    timeout_factor: float | None  # a baseline's timeout, as a multiple of gpucluster's time
    repeat_below: float = 0.0  # cases under this speedup get a second, longer pass

    def run_suites(self, suites: Sequence[Suite]) -> list[SweepRow]:
        jobs = [(suite, case) for suite in suites for case in suite.cases]
        environment = {"GPUCLUSTER_DEVICE": "cpu"}
        with Runner(self.cache_path, environment=environment, preload=_PRELOADED_MODULES) as runner:
            self._run_pass(runner, jobs, is_repeat=False)
            # Background load can slow every call of a short measurement.
            slow_jobs = [job for job in jobs if _make_row(runner, *job).speedup < self.repeat_below]
            self._run_pass(runner, slow_jobs, is_repeat=True)
            return [_make_row(runner, *job) for job in jobs]

    def _run_pass(self, runner: Runner, jobs: list[Job], is_repeat: bool) -> None:
        jobs = sorted(jobs, key=lambda job: get_input_key(job[1]))
        names = (baseline.name for suite, _ in jobs for baseline in suite.implementations)
        for name in dict.fromkeys(names):
            for suite, case in jobs:
                for implementation in suite.implementations:
                    if implementation.name == name and is_installed(implementation):
                        self._run_job(runner, suite, implementation, case, is_repeat)
            runner.stop_workers()

    def _run_job(
        self,
        runner: Runner,
        suite: Suite,
        implementation: Implementation,
        case: Case,
        is_repeat: bool,
    ) -> None:
        is_baseline = implementation.module != "gpucluster"
        timeout = None
        if is_baseline and self.timeout_factor is not None:
            reference = runner.cache.results[get_result_key(suite, suite.implementations[0], case)]
            timeout = max(_MIN_TIMEOUT, self.timeout_factor * reference.seconds)
        key = get_result_key(suite, implementation, case)
        cached = runner.cache.results.get(key)
        if cached and is_repeat and cached.error:
            return
        may_reuse = not is_repeat and (self.resume or is_baseline)
        if cached and may_reuse and _is_reusable(cached, timeout):
            return
        budget = _SECOND_PASS_SECONDS if is_repeat else _FIRST_PASS_SECONDS
        timing = Timing(budget, 2, math.inf, _warm_up_baseline, measures_memory=False)
        result = runner.measure_case(suite, implementation, case, timing, timeout)
        print(key, f"{1e3 * result.seconds:.3g} ms", result.error, file=sys.stderr)
        if not (is_repeat and cached and (result.error or cached.seconds < result.seconds)):
            runner.cache.store_result(key, result)
