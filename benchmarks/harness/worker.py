"""The worker side of the runner: measures one implementation on one case."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import re
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from joblib.externals.loky import get_reusable_executor

from benchmarks.harness.model import (
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    Result,
    SkipCase,
    Verifier,
)

LOCK_VARIABLE = "GPUCLUSTER_BENCHMARK_LOCK"
"""The environment variable that names a lock file shared by concurrent benchmark runs."""

CALL_STARTED = "started"
CALL_FINISHED = "finished"
"""Messages sent around the first timed call, to which the runner applies its timeout."""


def warm_up_on_subsample(task: "Task", inputs: Inputs, call: Call) -> None:
    """Run the implementation once, on a subsample unless it compiles for each input shape."""
    if not task.implementation.compiles_per_shape:
        case = task.case.make_warm_up_case()
        if task.implementation.module != "gpucluster":
            case = case.make_smoke_case(task.case.baseline_warm_up_rows)
        rows = inputs.X[:: task.case.n_samples // case.n_samples][: case.n_samples].copy()
        call = task.implementation.prepare(case, Inputs(rows, inputs.initial_centers[: case.k]))
    call()


class Timing(NamedTuple):
    """How a call is warmed up and repeated. The minimum time over all calls is reported."""

    budget: float  # seconds after which the call is not repeated
    min_calls: int = 1
    max_calls: float = 26
    warm_up: Callable[["Task", Inputs, Call], None] = warm_up_on_subsample
    measures_memory: bool = True


class Task(NamedTuple):
    suite_name: str
    implementation: Implementation
    verify: Verifier
    case: Case
    input_path: Path
    timing: Timing


def _read_process_status(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(match[1]) if match else 0


def _reset_peak_memory() -> int | None:
    """Reset the peak resident size to the current one and return it; `None` outside Linux."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # reused free pages would not count toward the peak
        Path("/proc/self/clear_refs").write_text("5")
        return _read_process_status("VmRSS")
    return None


def _time_call(call: Call) -> tuple[float, Output]:
    start_time = time.perf_counter()
    output = call()
    return output.get("seconds", time.perf_counter() - start_time), output


@contextlib.contextmanager
def _lock_machine(exclusive: bool) -> Iterator[None]:
    """Concurrent runs warm up together, but time one call at a time."""
    if not (path := os.environ.get(LOCK_VARIABLE)):
        yield
        return
    import fcntl

    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def measure_task(task: Task, notify: Callable[[str], None]) -> Result:
    """Warm up, time the call repeatedly, and verify the output of the first timed call."""
    warnings.simplefilter("ignore")
    timing = task.timing
    with task.input_path.open("rb") as file:
        inputs = pickle.load(file)
    case = task.case.resolve_radius(inputs)
    with _lock_machine(exclusive=False):
        call = task.implementation.prepare(case, inputs)
        timing.warm_up(task, inputs, call)
    resident_bytes = _reset_peak_memory() if timing.measures_memory else None
    with _lock_machine(exclusive=True):
        notify(CALL_STARTED)
        deadline = time.perf_counter() + timing.budget
        min_seconds, output = _time_call(call)
        notify(CALL_FINISHED)
        peak = None if resident_bytes is None else _read_process_status("VmHWM") - resident_bytes
        call_count = 1
        while call_count < timing.min_calls or (
            call_count < timing.max_calls and time.perf_counter() <= deadline
        ):
            min_seconds = min(min_seconds, _time_call(call)[0])
            call_count += 1
        profile = output["profile"]() if "profile" in output else ""
    cost = task.verify(case, inputs, output)
    return Result(min_seconds, output.get("peak_bytes", peak), cost, kernel_profile=profile)


def run_worker_loop(connection: Connection, environment: dict[str, str]) -> None:
    """Reply to each task with a `Result`, until the runner closes the connection."""
    os.environ.update(environment)
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        try:
            result = measure_task(task, connection.send)
        except SkipCase as reason:
            result = Result(error=f"skipped: {reason}")
        except InvalidOutputError as reason:
            result = Result(error=f"wrong: {reason}")
        except Exception as error:  # one library's failure must not end the run
            message = " ".join(str(error).split())
            result = Result(error=f"failed: {type(error).__name__}: {message}")
        if multiprocessing.active_children():  # joblib's idle workers would delay the exit
            get_reusable_executor().shutdown()
        connection.send(result)
