"""Time every public interface against its baselines on the CPU. See docs/benchmarks/sweep.md."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

if not __package__:  # run as a script, from a checkout that is not installed
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.harness.model import Suite
from benchmarks.harness.ranking import make_interface_table, make_slow_case_table
from benchmarks.harness.storage import describe_environment, parse_json_path, save_tables
from benchmarks.harness.sweep import Sweep
from benchmarks.harness.tables import render_table
from benchmarks.sweep.table import SUITES

_SMOKE_ROWS = 200


def main(arguments: Sequence[str] | None = None, suites: Sequence[Suite] = SUITES) -> int:
    """Return 1 if gpucluster raised or gave invalid output."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression for 'interface: case'")
    parser.add_argument("--saved", type=Path, help="a JSON file that caches the baselines' times")
    parser.add_argument("--resume", action="store_true", help="reuse gpucluster's times too")
    parser.add_argument("--cap", type=float, default=2.5, help="stop a baseline at this ratio")
    parser.add_argument("--below", type=float, default=1.0, help="list cases under this ratio")
    parser.add_argument("--again", type=float, default=0.0, help="time twice under this ratio")
    parser.add_argument("--toy", action="store_true", help="a smoke test on tiny inputs")
    parser.add_argument("--json", type=parse_json_path, help="a file to store the tables in")
    options = parser.parse_args(arguments)
    if options.json and options.saved and options.json.resolve() == options.saved.resolve():
        parser.error("--json and --saved must be different files")

    selected_suites = []
    for suite in suites:
        cases = [case for case in suite.cases if re.search(options.match, f"{suite.name}: {case}")]
        if options.toy:
            cases = list(dict.fromkeys(case.make_smoke_case(_SMOKE_ROWS) for case in cases))
        selected_suites.append(replace(suite, cases=cases))
    timeout_factor = None if options.toy else options.cap
    sweep = Sweep(options.saved, options.resume, timeout_factor, options.again)
    rows = sweep.run_suites(selected_suites)
    tables = {
        "interfaces": make_interface_table(rows),
        "slow-cases": make_slow_case_table(rows, options.below),
    }
    print(*map(render_table, tables.values()), sep="\n\n")
    if options.json and rows:
        save_tables(options.json, describe_environment(options.toy), tables)
    return int(any(row.result.error for row in rows))


if __name__ == "__main__":
    sys.exit(main())
