"""The GPU check script: its steps, family selection and report."""

import os
import sys
import time

import pytest

from benchmarks import gpu_check
from benchmarks.gpu import table as gpu_table
from benchmarks.gpu.profile import summarize_kernels
from benchmarks.harness.storage import load_tables
from benchmarks.harness.tables import render_table


@pytest.mark.emulator_only
def test_gpu_benchmarks_pass_smoke_run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_CORE_COUNT", 2)
    pytest.importorskip("PIL")
    report = tmp_path / "report.md"
    json_path = tmp_path / "gpu.json"
    paths = ["--report", str(report), "--json", str(json_path)]
    status = gpu_check.main(["--emulator", "--step", "benchmarks", *paths])
    text = report.read_text()
    assert status == 0, text
    assert all(suite.title in text for suite in gpu_table.SUITES)
    assert "failed" not in text
    assert "wrong" not in text
    tables = load_tables(json_path)
    assert set(tables) == {suite.name for suite in gpu_table.SUITES}
    assert all(render_table(table) in text for table in tables.values())


@pytest.mark.cpu_only
def test_main_continues_after_failure_and_selects_family(tmp_path, monkeypatch):
    commands = {}

    def run_step(title, command, deadline, env):
        commands[title] = command
        return gpu_check.StepResult(title, "FAILED" if title == "suite" else "passed", 1, title * 2)

    monkeypatch.setattr(gpu_check, "run_step", run_step)
    monkeypatch.setattr(gpu_check, "_CORE_COUNT", 2)
    assert gpu_check.main(["--family", "pairwise", "--report", str(tmp_path / "report.md")]) == 1
    assert set(commands) == {"device", "compilation", "suite", *gpu_check.SANITIZERS, "benchmarks"}
    assert all(title * 2 in (tmp_path / "report.md").read_text() for title in commands)
    assert [word for word in commands["suite"] if "test_" in word] == [
        "tests/distance/test_pairwise.py"
    ]
    assert commands["benchmarks"][-3:] == ["--family", "distances", "distances-limit"]


@pytest.mark.cpu_only
def test_families_name_real_tests_and_all_benchmarks():
    families = gpu_check.FAMILIES.values()
    for name in (name for family in families for name in family.tests):
        assert (gpu_check.ROOT / "tests" / name).exists()
    named = {name for family in families for name in family.benchmarks}
    assert named == {suite.name for suite in gpu_table.SUITES}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "program, status", [("", "passed"), ("exit(3)", "FAILED"), ("time.sleep(999)", "UNFINISHED")]
)
def test_step_keeps_output_for_every_status(program, status):
    command = [sys.executable, "-uc", f"import time; print('started'); {program}"]
    seconds = 3 if status == "UNFINISHED" else 100
    result = gpu_check.run_step("step", command, time.monotonic() + seconds, dict(os.environ))
    assert result.status.startswith(status)
    assert result.output.splitlines()[0] == "started"


@pytest.mark.cpu_only
def test_interrupted_step_prints_its_summary():
    program = "import time\ntry: time.sleep(999)\nexcept KeyboardInterrupt: print('summary')"
    command = [sys.executable, "-uc", program]
    result = gpu_check.run_step("step", command, time.monotonic() + 3, dict(os.environ))
    assert result.output.strip() == "summary"


@pytest.mark.cpu_only
def test_profile_sums_launches_by_kernel():
    launches = [
        ("assign_rows", 0.002),
        ("void cub::sort<int>(int*)", 0.001),
        ("assign_rows", 0.003),
    ]
    assert summarize_kernels(launches, 0.008) == "25%; assign_rows 5 (2), sort 1 (1)"
