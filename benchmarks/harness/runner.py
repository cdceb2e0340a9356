"""Runs each implementation in its own process, one at a time, and caches the results."""

import importlib.util
import json
import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from scipy import sparse

from benchmarks.harness.checks import cross_check_results
from benchmarks.harness.inputs import is_available, make_inputs
from benchmarks.harness.model import Case, Implementation, Result, Suite
from benchmarks.harness.worker import CALL_STARTED, Task, Timing, run_worker_loop

TIMED_OUT = "capped"
"""The `error` of a call that exceeded its timeout. Its `seconds` are a lower bound."""

_BLAS_OVERRIDE_VARIABLES = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"  # can slow the baselines
_COOLDOWN_SECONDS = 0.25  # OpenMP and BLAS threads spin-wait after their work
_EXIT_TIMEOUT = 10


class CaseResults(NamedTuple):
    case: Case
    results: list[Result]  # in the order of `Suite.implementations`
    input_bytes: int


class InputFile(NamedTuple):
    path: Path
    input_bytes: int


def is_installed(implementation: Implementation) -> bool:
    return importlib.util.find_spec(implementation.module) is not None


def get_input_key(case: Case) -> tuple[int, str, int, str, int]:
    """Cases with equal keys have equal inputs."""
    return case.n_samples, case.dataset, case.n_features, case.dtype, case.k


def get_result_key(suite: Suite, implementation: Implementation, case: Case) -> str:
    seeds = f", {case.n_seeds} seeds" if case.n_seeds > 1 else ""
    return f"{suite.name}: {case}{seeds} | {implementation.name}"


class ResultCache:
    """Results by `get_result_key`. With a `path`, they persist in that JSON file."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        stored = json.loads(path.read_text()) if path and path.exists() else {}
        self.results = {key: Result(*fields) for key, fields in stored.items()}

    def store_result(self, key: str, result: Result) -> None:
        self.results[key] = result
        if self.path:
            from gpucluster.files import write_atomically

            self.path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(self.path) as temporary_path:
                temporary_path.write_text(json.dumps(self.results))


class _WorkerProcess:
    def __init__(self, context: Any, environment: dict[str, str]) -> None:
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=run_worker_loop, args=(child_connection, environment))
        self.process.start()
        child_connection.close()

    def run_task(self, task: Task, timeout: float | None) -> Result:
        try:
            self.connection.send(task)
            while not isinstance(message := self.connection.recv(), Result):
                if message == CALL_STARTED and not self.connection.poll(timeout):
                    self.process.kill()
                    return Result(timeout, error=TIMED_OUT)
        except (EOFError, ConnectionError):
            return Result(error="failed: the worker process died")
        return message

    def stop_process(self) -> None:
        self.connection.close()
        self.process.join(_EXIT_TIMEOUT)
        self.process.kill()
        self.process.join()


class Runner:
    """A context manager that owns the worker processes and their input files.

    `environment` is set in each worker. With `preload`, workers fork from a server that has
    imported those modules, where the platform supports it, so a restart after a timeout is cheap.
    """

    def __init__(
        self,
        cache_path: Path | None = None,
        data_directory: Path | None = None,
        environment: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        self.cache = ResultCache(cache_path)
        self._data_directory = data_directory
        self._environment = dict(environment or {})
        self._workers: dict[str, _WorkerProcess] = {}
        self._input_files: dict[tuple[Any, ...], InputFile] = {}
        self._context: Any = multiprocessing.get_context("spawn")
        if preload and "forkserver" in multiprocessing.get_all_start_methods():
            self._context = multiprocessing.get_context("forkserver")
            self._context.set_forkserver_preload(list(preload))

    def __enter__(self) -> Self:
        for name in _BLAS_OVERRIDE_VARIABLES:
            os.environ.pop(name, None)
        self._input_directory = tempfile.TemporaryDirectory()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_workers()
        self._input_directory.cleanup()

    def stop_workers(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop_process()

    def measure_case(
        self,
        suite: Suite,
        implementation: Implementation,
        case: Case,
        timing: Timing,
        timeout: float | None = None,
    ) -> Result:
        """`timeout` limits the first timed call, in seconds. The result is not cross-checked."""
        name = implementation.name
        path = self._get_input_file(case).path
        if name not in self._workers:
            self._workers[name] = _WorkerProcess(self._context, self._environment)
        task = Task(suite.name, implementation, suite.verify, case, path, timing)
        result = self._workers[name].run_task(task, timeout)
        if result.error.startswith(("failed", TIMED_OUT)):  # a CUDA error persists in its process
            self._workers.pop(name).stop_process()
        return result

    def run_suite(
        self, suite: Suite, budget: float, is_smoke: bool = False
    ) -> Iterator[CaseResults]:
        """Yield the cross-checked results of each case whose dataset is available."""
        timing = Timing(0.0 if is_smoke else budget)
        for case in suite.cases:
            if not is_available(case, self._data_directory):
                continue
            case = case.make_smoke_case() if is_smoke else case
            input_bytes = self._get_input_file(case).input_bytes
            results = [
                self._get_result(suite, implementation, case, timing)
                for implementation in suite.implementations
            ]
            self._input_files.pop(get_input_key(case)).path.unlink()
            yield CaseResults(case, cross_check_results(suite, results), input_bytes)

    def _get_result(
        self, suite: Suite, implementation: Implementation, case: Case, timing: Timing
    ) -> Result:
        if not is_installed(implementation):
            return Result(error="missing")
        key = get_result_key(suite, implementation, case)
        is_cacheable = self.cache.path is not None and implementation.module != "gpucluster"
        if is_cacheable and key in self.cache.results:
            return self.cache.results[key]
        result = self.measure_case(suite, implementation, case, timing)
        if is_cacheable:
            self.cache.store_result(key, result)
        if timing.budget > 0:
            time.sleep(_COOLDOWN_SECONDS)
        return result

    def _get_input_file(self, case: Case) -> InputFile:
        key = get_input_key(case)
        if key not in self._input_files:
            inputs = make_inputs(case, self._data_directory)
            path = Path(self._input_directory.name, "-".join(map(str, key)))
            with path.open("wb") as file:
                pickle.dump(inputs, file, protocol=4)  # 5 would load unaligned buffers
            X = inputs.X
            input_bytes = X.data.nbytes + X.indices.nbytes if sparse.issparse(X) else X.nbytes
            self._input_files[key] = InputFile(path, input_bytes)
        return self._input_files[key]
