"""Check and time gpucluster on this machine's GPU, within a time limit and without a network.

Compiles the kernels in parallel, runs the CUDA tests and compute-sanitizer side by side, and then
the GPU benchmarks. It continues after a failure, and rewrites one report after each step.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

if not __package__:  # run as a script, from a checkout that is not installed
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.gpu.common import EMULATOR_VARIABLE
from benchmarks.harness.storage import load_runs, parse_json_path, save_tables
from benchmarks.harness.worker import LOCK_VARIABLE

ROOT = Path(__file__).resolve().parent.parent
STEPS = "suite", "sanitizer", "benchmarks"
SANITIZERS = "memcheck", "racecheck", "synccheck", "initcheck"

_CHECK_FRACTION = 0.4  # of the time limit, if the benchmarks follow
_INTERRUPT_TIMEOUT = 8  # seconds for an interrupted pytest to print its failures
_MAX_REPORT_LINES = 400
_CORE_COUNT = os.cpu_count() or 1


class Selection(NamedTuple):
    tests: list[str]
    benchmarks: list[str]


SMOKE_TESTS = ["cuda/test_selfcheck.py", "cuda/test_kernel_boundary_sizes.py"]
"""A check of each family, then a launch of every kernel. These run first."""

# In priority order. Tests that never touch a GPU are not listed.
FAMILIES = {
    "kmeans": Selection(
        [
            "cuda/test_cpu_parity.py",
            "kmeans/test_kmeans.py",
            "distance/test_near_ties.py",
            "kmeans/test_minibatch.py",
            "kmeans/test_initialization.py",
            "kmeans/test_estimator_api.py",
            "kmeans/test_edge_cases.py",
            "kmeans/test_input_formats.py",
        ],
        ["lloyd", "from-numpy", "lloyd-limit"],
    ),
    "density": Selection(
        [
            "neighbors/test_tree.py",
            "density/test_dbscan.py",
            "density/test_hdbscan.py",
            "neighbors/test_kneighbors.py",
            "neighbors/test_neighbor_search.py",
            "neighbors/test_tight_clusters.py",
            "density/test_mean_shift.py",
        ],
        ["dbscan", "hdbscan", "neighbors", "meanshift"],
    ),
    "metrics": Selection(
        [
            "scores/test_silhouette.py",
            "scores/test_internal_scores.py",
            "scores/test_contingency.py",
            "selection/test_choose_k.py",
        ],
        ["silhouette", "scores"],
    ),
    "devices": Selection(
        [
            "cuda/test_device_arrays.py",
            "cuda/test_resources.py",
            "backend/test_dispatch.py",
            "backend/test_fork.py",
            "data/test_foreign_arrays.py",
            "data/test_streaming.py",
            "estimators/test_common.py",
            "estimators/test_sklearn_checks.py",
        ],
        [],
    ),
    "hierarchy": Selection(
        [
            "hierarchy/test_ward.py",
            "hierarchy/test_pairwise_linkage.py",
            "hierarchy/test_agglomerative.py",
            "hierarchy/test_birch.py",
        ],
        ["linkage"],
    ),
    "pairwise": Selection(["distance/test_pairwise.py"], ["distances", "distances-limit"]),
    "spectral": Selection(
        [
            "spectral/test_matmul.py",
            "spectral/test_spectral.py",
            "spectral/test_spectral_input.py",
        ],
        ["sparse-product", "spectral"],
    ),
    "affinity": Selection(
        [
            "affinity_propagation/test_messages.py",
            "affinity_propagation/test_affinity_propagation.py",
        ],
        ["affinity"],
    ),
    "interfaces": Selection(
        [
            "density/test_estimator_api.py",
            "density/test_hdbscan_input.py",
            "hierarchy/test_estimator_api.py",
            "distance/test_host_pairwise.py",
            "density/test_dbscan_edge_cases.py",
            "quantize/test_quantizer.py",
            "quantize/test_image.py",
            "persistence/test_save_load.py",
            "plots/test_plots.py",
        ],
        [],
    ),
}


class StepResult(NamedTuple):
    title: str
    status: str
    seconds: float = 0.0
    output: str = ""


def run_step(
    title: str, command: Sequence[str], deadline: float, env: dict[str, str]
) -> StepResult:
    """Run `command` until `deadline`. A timeout kills its process group and keeps its output."""
    if not shutil.which(command[0]):
        return StepResult(title, f"not run: {command[0]} is not on the PATH")
    start_time = time.monotonic()
    if start_time >= deadline:
        return StepResult(title, "not run: no time was left")
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            code = child.wait(deadline - start_time)
            status = f"FAILED with status {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            status = "UNFINISHED at its time limit"
        finally:
            _stop_process_group(child)
        log.seek(0)
        return StepResult(
            title, status, time.monotonic() - start_time, log.read().decode(errors="replace")
        )


def _stop_process_group(child: subprocess.Popen) -> None:
    if child.poll() is None and hasattr(os, "killpg"):
        os.killpg(child.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_INTERRUPT_TIMEOUT)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()


def render_report(results: Sequence[StepResult]) -> str:
    lines = ["# GPU check", "", "| Step | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {result.title} | {result.status} | {result.seconds:.0f} |" for result in results]
    for result in results:
        text = result.output.strip().splitlines()
        if len(text) > _MAX_REPORT_LINES:
            text = [*text[: _MAX_REPORT_LINES // 2], "[...]", *text[-_MAX_REPORT_LINES // 2 :]]
        is_table = result.title.startswith("benchmark") and result.status == "passed"
        if text:
            lines += ["", f"## {result.title}", "", *(text if is_table else ["```", *text, "```"])]
    return "\n".join(lines) + "\n"


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--step", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--seconds", type=float, default=520, help="the time limit")
    parser.add_argument("--data", type=Path, help="a directory with inputs.DATASET_FILES")
    parser.add_argument("--report", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--json", type=parse_json_path, help="a file to store the tables in")
    parser.add_argument(
        "--emulator", action="store_true", help="no GPU: a smoke test on the emulator"
    )
    options = parser.parse_args(arguments)
    if not options.report.resolve().parent.is_dir():
        parser.error(f"the directory of --report {options.report} does not exist")
    return options


def list_check_commands(options: argparse.Namespace) -> dict[str, list[str]]:
    names = [name for family in options.family for name in FAMILIES[family].tests]
    if len(options.family) == len(FAMILIES):
        names = SMOKE_TESTS + names
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["--device", "emulator" if options.emulator else "cuda"]
    pytest += [f"tests/{name}" for name in names]
    commands = {}
    if "suite" in options.step:
        worker_count = max(1, min(12, _CORE_COUNT - len(SANITIZERS)))
        parallel = ["-n", str(worker_count), "--maxschedchunk", "4"]  # keeps the priority order
        commands["suite"] = pytest + parallel * bool(find_spec("xdist"))
    if "sanitizer" in options.step and not options.emulator:
        for tool in SANITIZERS:
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            commands[tool] = [*sanitizer, *pytest, "--no-pool", "-m", "kernels and not large"]
    return commands


def list_benchmark_commands(options: argparse.Namespace, is_parallel: bool) -> dict[str, list[str]]:
    command = [sys.executable, "-m", "benchmarks.gpu.table", "--budget", "0.3"]
    command += ["--toy"] * options.emulator
    if options.data:
        command += ["--data", str(options.data.resolve())]
    names = [name for family in options.family for name in FAMILIES[family].benchmarks]
    if is_parallel:
        return {f"benchmark {name}": [*command, "--family", name] for name in names}
    return {"benchmarks": [*command, "--family", *names]} if names else {}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse_arguments(arguments)
    start_time = time.monotonic()
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    env[EMULATOR_VARIABLE] = "1" if options.emulator else ""
    results: list[StepResult] = []

    def run_steps(commands: dict[str, list[str]], fraction: float, process_count: int) -> None:
        deadline = start_time + fraction * options.seconds
        with ThreadPoolExecutor(process_count) as pool:
            steps = [pool.submit(run_step, *step, deadline, env) for step in commands.items()]
            for result in (step.result() for step in as_completed(steps)):
                results.append(result)
                options.report.write_text(render_report(results), encoding="utf-8")
                print(f"{result.title}: {result.status} ({result.seconds:.0f} s)", flush=True)

    check_fraction = _CHECK_FRACTION if "benchmarks" in options.step else 1.0
    if not options.emulator:
        device = [sys.executable, "-m", "gpucluster", "info", "--device", "cuda"]
        compilation = [sys.executable, "-m", "benchmarks.gpu.compile"]
        run_steps({"device": device, "compilation": compilation}, check_fraction, 2)
    run_steps(list_check_commands(options), check_fraction, 1 + len(SANITIZERS))
    if "benchmarks" in options.step:
        # Families generate inputs, compile and verify concurrently. A file lock serializes timing.
        process_count = max(1, _CORE_COUNT // 2) if os.name == "posix" else 1
        with tempfile.TemporaryDirectory() as directory:
            if process_count > 1:
                env[LOCK_VARIABLE] = str(Path(directory, "lock"))
            commands = list_benchmark_commands(options, process_count > 1)
            # Concurrent processes must not write one file, so each gets its own.
            json_paths = {title: Path(directory, f"{title}.json") for title in commands}
            if options.json:
                for title, path in json_paths.items():
                    commands[title] += ["--json", str(path)]
            run_steps(commands, 1.0, process_count)
            for path in filter(Path.exists, json_paths.values()):
                for run in load_runs(path):
                    save_tables(options.json, run["environment"], run["tables"])
    print(f"Report: {options.report}")
    return int(any(result.status != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
